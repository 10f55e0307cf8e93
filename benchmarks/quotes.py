"""How well dates and amounts are read in their common spellings, and what quotes and examples cost.

Every spelling here has one reading, so no `locale` is given. As a `str`, an answer is right if it is a copy.
"""

import argparse
import copy
import random
import re
import statistics
import time
from datetime import date, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import documents
from answers.common import MODEL, ask, load, messages, print_header, print_row, share, wrapper
from pydantic import create_model
from speed import workloads

from hfclient import Client
from hfclient.testing import FakeEndpoint, Reply

DAYS = [date(2025, 3, 4), date(2024, 11, 21), date(2026, 1, 2), date(2023, 8, 30), date(2025, 12, 13)]
# For spellings in which a day up to 12 could be taken for the month.
LATE_DAYS = [date(2025, 4, 17), date(2024, 11, 21), date(2026, 1, 28), date(2023, 8, 30), date(2025, 12, 13)]
MOMENTS = [
    datetime(2025, 4, 17, 9, 5),
    datetime(2024, 11, 21, 14, 30),
    datetime(2026, 1, 28, 18, 45),
    datetime(2023, 8, 30, 11, 0),
    datetime(2025, 12, 13, 23, 10),
]
AMOUNTS = [Decimal(text) for text in ("1542.24", "87.50", "23910.05", "6000.99", "1204377.18")]
ORDINALS = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd", 31: "st"}


class Kind(NamedTuple):
    """A type, and its values in each spelling."""

    type: type
    field: str
    sentences: list[str]
    spellings: list[dict[str, Any]]


def spell_dates(values: list[Any], *patterns: str) -> list[dict[str, Any]]:
    """The patterns are strftime's, and `{th}` is the day's ordinal suffix."""
    return [
        {value.strftime(pattern).format(th=ORDINALS.get(value.day, "th")): value for value in values}
        for pattern in patterns
    ]


def spell_amounts(pattern: str, group: str, point: str) -> dict[str, Decimal]:
    marks = str.maketrans({",": group, ".": point})
    return {pattern.format(f"{value:,}".translate(marks)): value for value in AMOUNTS}


KINDS = [
    Kind(
        date,
        "date",
        ["The invoice is due on {}.", "We shipped it on {} by road.", "Signed: {}", "On {} the lease ends."],
        [
            *spell_dates(DAYS, "%Y-%m-%d", "%Y/%m/%d", "%B %-d, %Y", "%b %-d, %Y", "%-d %B %Y", "%d-%b-%Y"),
            *spell_dates(DAYS, "%B %-d{th}, %Y", "%-d{th} of %B %Y", "%A, %-d %B %Y"),
            *spell_dates(LATE_DAYS, "%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y"),
        ],
    ),
    Kind(
        datetime,
        "date_and_time",
        ["The meeting starts on {}.", "It was delivered on {} to the side door.", "Logged: {}"],
        [
            *spell_dates(MOMENTS, "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%B %-d, %Y at %-I:%M %p"),
            *spell_dates(MOMENTS, "%-d %B %Y, %H:%M", "%m/%d/%Y %-I:%M %p", "%d.%m.%Y %H:%M"),
        ],
    ),
    Kind(
        Decimal,
        "amount",
        ["The total is {}.", "Please pay {} by bank transfer.", "Amount due: {}"],
        [
            spell_amounts("{}", "", "."),
            spell_amounts("{}", ",", "."),
            spell_amounts("${}", ",", "."),
            spell_amounts("USD {}", ",", "."),
            spell_amounts("{} €", "", ","),
            spell_amounts("{} EUR", ".", ","),
            spell_amounts("{}", " ", ","),
            spell_amounts("CHF {}", "'", "."),
        ],
    ),
]


def count_right(client: Client, kind: Kind, spelling: dict[str, Any], column: str) -> int:
    annotation = str if column == "str" else wrapper(column == "quoted")[kind.type]
    schema = create_model("Answer", **{kind.field: (annotation, ...)})
    texts = [kind.sentences[n % len(kind.sentences)].format(text) for n, text in enumerate(spelling)]
    system = f"Extract the {kind.field.replace('_', ' ')} from the user's text."
    results = ask(client, system, texts, response_format=schema, max_tokens=64)
    right = 0
    for (text, value), result in zip(spelling.items(), results, strict=True):
        found = getattr(result.parsed, kind.field) if result else None
        if column == "str":
            # An amount is copied with or without its currency.
            right += found in (text, re.sub(r"^\D+|\D+$", "", text) if kind.type is Decimal else text)
        else:
            # No text names a time zone, and one that the model adds is not held against it.
            right += (found.replace(tzinfo=None) if isinstance(found, datetime) else found) == value
    return right


def spellings(client: Client, arguments: argparse.Namespace) -> None:
    for kind in KINDS:
        name = kind.type.__name__
        titles = {"str": "Copied as `str`", "plain": f"`{name}`", "quoted": f"`Quoted[{name}]`"}
        print_header("Spelling", *(titles[column] for column in arguments.only))
        rows = []
        for spelling in kind.spellings:
            rows.append([count_right(client, kind, spelling, column) for column in arguments.only])
            print_row(next(iter(spelling)), *(f"{right} of {len(spelling)}" for right in rows[-1]))
        whole = sum(map(len, kind.spellings))
        print_row("All", *(share(sum(column), whole) for column in zip(*rows, strict=True)))


def long_source(seed: int) -> str:
    """50,000 characters of the documents' lines. Each seed has other digits, so no grammar is reused."""
    rng = random.Random(seed)
    lines = [line for document in documents.read("documents") for line in document.text.splitlines()]
    text = "\n".join(rng.choices(lines, k=5000))[:50_000]
    return re.sub(r"(?<=\d)\d\b", lambda _: str(rng.randint(1, 8)), text)


def first_token(client: Client, quoted: bool, seed: int) -> float:
    """Seconds until the first value begins. The opening before it is forced, so it does not count."""
    wrap = wrapper(quoted)
    schema = create_model("Invoice", vendor=wrap[str], issued=wrap[date], total=wrap[Decimal])
    settings = {"source": long_source(seed)} if quoted else {}
    conversation = messages(documents.SYSTEM, f"Find invoice {seed}.")
    started = time.perf_counter()
    with client.chat_stream(conversation, response_format=schema, temperature=0, **settings) as stream:
        next(draft for draft in stream.partials() if draft.get("vendor"))
        return time.perf_counter() - started


def extract_tickets(client: Client, quoted: bool, callers: int, count: int, tag: str) -> tuple[float, float]:
    """Objects per second, and field accuracy. The tag keeps an earlier round's prompts from being reused."""
    work = workloads.tickets()
    schema, items = copy.deepcopy(work.schema), work.items[:count]
    for field in schema["properties"].values():
        if quoted and field.get("type") in ("string", "integer"):
            field["x-quoted"] = True
    # The workload's prompt spells out the plain schema. Without that, the engine shows each side its own.
    system = "Extract the facts of the support ticket."
    settings = {"response_format": schema, "max_tokens": work.max_tokens, "concurrency": callers}
    ask(client, system, [work.warm_up], **settings)
    started = time.perf_counter()
    results = ask(client, system, [f"[{tag}] {item.text}" for item in items], **settings)
    seconds = time.perf_counter() - started
    scores = [
        workloads.accuracy(result.parsed if result else None, item.labels)
        for result, item in zip(results, items, strict=True)
    ]
    return len(items) / seconds, statistics.mean(scores)


def call_with_examples() -> list[float]:
    """Seconds of seven calls to a server that answers at once: one without examples, then with 10,000."""
    rng = random.Random(0)
    lines = [line for document in documents.read("documents") for line in document.text.splitlines()]
    examples = [(f"No. {n}: {' '.join(rng.choices(lines, k=3))}", n) for n in range(10_000)]
    seconds = []
    with FakeEndpoint() as fake, Client(base_url=fake.url) as client:
        for shown in [], *[examples] * 6:
            fake.script(Reply("7"))
            text, started = f"No. 7: {' '.join(rng.choices(lines, k=3))}", time.perf_counter()
            client.chat(text, response_format=wrapper(True)[int], examples=shown)
            seconds.append(time.perf_counter() - started)
    return seconds


def speed(client: Client, arguments: argparse.Namespace) -> None:
    sides = [column == "quoted" for column in arguments.only if column != "str"]
    print_header("Seconds to the first token", "First call", "Median of five more")
    for quoted in sides:
        first, *others = (first_token(client, quoted, seed) for seed in range(6))
        title = "Quoted from 50,000 characters" if quoted else "Plain"
        print_row(title, f"{first:.2f}", f"{statistics.median(others):.2f}")
    if True in sides:
        _, first, *others = call_with_examples()
        print_row("With 10,000 examples, and no model", f"{first:.2f}", f"{statistics.median(others):.2f}")
    print_header("Tickets", "Callers", "Objects per second", "Field accuracy", "Speed ÷ the first row's")
    for callers, count, tag in (1, 8, "mail"), (32, 32, "web"):
        runs = {quoted: [] for quoted in sides}
        for number in range(arguments.rounds):
            for quoted in sides:
                runs[quoted].append(
                    extract_tickets(client, quoted, callers, count, f"{tag} {chr(65 + number)}")
                )
        medians = {quoted: statistics.median_low(found) for quoted, found in runs.items()}
        for quoted, (rate, accuracy) in medians.items():
            ratio = rate / medians[sides[0]][0]
            print_row(
                "Quoted" if quoted else "Plain", callers, f"{rate:.2f}", f"{accuracy:.3f}", f"{ratio:.2f}"
            )


def main() -> None:
    parts, columns = {"spellings": spellings, "speed": speed}, ["str", "plain", "quoted"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=columns, default=columns)
    parser.add_argument("--rounds", type=int, default=3, help="of the tickets, interleaved")
    arguments = parser.parse_args()
    print(arguments.model)
    with load(arguments.model) as client:
        parts[arguments.part](client, arguments)


if __name__ == "__main__":
    main()
