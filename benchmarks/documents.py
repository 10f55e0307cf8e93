"""Field accuracy on twenty messy documents, which are fictional and model-labelled.

A field is right if it equals its label, apart from letter case, runs of white space and a list's order. A
failed call has every field wrong. An invented value is a string that is not in the text; dates and numbers
are converted, so a made-up one only counts as a wrong field.

For another checkout's figure: PYTHONPATH=CHECKOUT python benchmarks/documents.py --only plain
"""

import argparse
import json
import os
import time
import tomllib
from collections import Counter
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO, get_origin

from answers.common import MODEL, Plain, ask, fold, load, print_header, print_row, share, wrapper
from pydantic import BaseModel

from hfclient import Client

SYSTEM = "Extract the fields from the user's document, and use null for those that it does not give."
ROWS = {
    "plain": "Plain types",
    "quoted": "`Quoted`",
    "close": '+ `on_limit="close"`',
    "examples": "+ three examples",
}


def schemas(quoted: Any) -> dict[str, type[BaseModel]]:
    class Invoice(BaseModel):
        vendor: quoted[str]
        invoice_number: quoted[str]
        issue_date: quoted[date]
        due_date: quoted[date] | None
        purchase_order: quoted[str] | None
        total: quoted[Decimal]

    class Receipt(BaseModel):
        shop: quoted[str]
        purchase_date: quoted[date]
        items: list[quoted[str]]
        total: quoted[Decimal]
        payment: Literal["card", "cash"]
        cashier: quoted[str] | None

    class Ticket(BaseModel):
        customer_name: quoted[str]
        customer_email: quoted[str] | None
        customer_phone: quoted[str] | None
        order_number: quoted[str] | None
        products: list[quoted[str]]
        category: Literal["damaged", "late", "billing", "question"]

    class Booking(BaseModel):
        hotel: quoted[str]
        guest_name: quoted[str]
        reference: quoted[str] | None
        check_in: quoted[date]
        check_out: quoted[date]
        guests: quoted[int] | None
        total: quoted[Decimal] | None

    return {"invoice": Invoice, "receipt": Receipt, "ticket": Ticket, "booking": Booking}


PLAIN = schemas(Plain)


class Document(NamedTuple):
    """A text and its expected fields."""

    kind: str
    locale: str | None
    text: str
    labels: dict[str, Any]


def read(section: str) -> list[Document]:
    data = tomllib.loads((Path(__file__).parent / "answers/documents.toml").read_text(encoding="utf-8"))
    documents = []
    for one in data[section]:
        schema = PLAIN[one["kind"]]
        labels = schema.model_validate(dict.fromkeys(schema.model_fields) | one["labels"])
        documents.append(Document(one["kind"], one.get("locale"), one["text"].strip(), dict(labels)))
    return documents


def comparable(value: Any) -> Any:
    if isinstance(value, list):
        return sorted(map(comparable, value))
    return fold(value) if isinstance(value, str) else value


def strings(kind: str, answer: dict[str, Any]) -> list[str]:
    """The strings that should come from the text, which a `Literal`'s need not."""
    found = []
    for name, value in answer.items():
        if get_origin(PLAIN[kind].model_fields[name].annotation) is not Literal:
            found += value if isinstance(value, list) else [value]
    return [value for value in found if isinstance(value, str)]


def extract(client: Client, documents: list[Document], row: str) -> list[tuple[Document, Any]]:
    """One batch for each kind and locale."""
    answered, models = [], schemas(wrapper(row != "plain"))
    for kind, locale in dict.fromkeys((one.kind, one.locale) for one in documents):
        settings = {"response_format": models[kind], "max_tokens": 256}
        if locale and row != "plain":
            settings["locale"] = locale
        if row in ("close", "examples"):
            settings["on_limit"] = "close"
        if row == "examples":
            settings["examples"] = [(one.text, one.labels) for one in read("examples") if one.kind == kind]
        group = [one for one in documents if (one.kind, one.locale) == (kind, locale)]
        answered += zip(group, ask(client, SYSTEM, [one.text for one in group], **settings), strict=True)
    return answered


def measure(client: Client, documents: list[Document], row: str, dump: TextIO) -> None:
    count, started = Counter(), time.perf_counter()
    for document, result in extract(client, documents, row):
        answer = dict(result.parsed) if result else {}
        wrong = [
            name
            for name, label in document.labels.items()
            if name not in answer or comparable(answer[name]) != comparable(label)
        ]
        found = strings(document.kind, answer)
        count.update(
            fields=len(document.labels),
            right=len(document.labels) - len(wrong),
            whole=int(not wrong),
            strings=len(found),
            invented=sum(fold(value) not in fold(document.text) for value in found),
            failed=int(result is None),
        )
        record = {"row": row, "found": answer, "wanted": document.labels, "wrong": wrong}
        print(json.dumps(record, default=str), file=dump, flush=True)
    print_row(
        ROWS[row],
        share(count["right"], count["fields"]),
        f"{count['whole']} of {len(documents)}",
        share(count["invented"], count["strings"]),
        count["failed"],
        f"{time.perf_counter() - started:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--items", type=int, help="how many documents; by default all")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--dump", default=os.devnull, help="a file for a JSON line about each document")
    arguments = parser.parse_args()
    documents = read("documents")[: arguments.items]
    print(f"{arguments.model}, {len(documents)} documents")
    with open(arguments.dump, "w", encoding="utf-8") as dump, load(arguments.model) as client:
        print_header("", "Right fields", "Wholly right", "Invented values", "Failed calls", "Seconds")
        for row in arguments.only:
            measure(client, documents, row, dump)


if __name__ == "__main__":
    main()
