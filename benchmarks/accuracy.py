"""Slot filling and the choice of an intent, adding one feature at a time, beside instructor. Linux.

FILE is {"tasks": {INTENT: {"examples": [...], "items": [...]}}}, and each example or item is
{"text": ..., "labels": {SLOT: VALUE}}. A schema has a string or null for each slot of the intent's examples.

Slot F1 is the micro average over (slot, value) pairs, which must match exactly, apart from letter case and
runs of white space. An empty string counts as null, and a failed call as missing every slot.

For fair seconds, first run: scripts/build-llama-server .cache/llama-native. conda-forge's build has no AVX.
"""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from answers import peer
from answers.common import MODEL, ask, fold, load, print_header, print_row, share, wrapper
from pydantic import create_model

from hfclient import Choice, Client

SLOTS_PROMPT = "Extract the fields from the user's text, and use null for those that it does not mention."
INTENT_PROMPT = "Name the intent of the user's text."
MAX_TOKENS = 256
SLOT_ROWS = {
    "plain": "The schema alone",
    "quoted": "+ `Quoted`",
    "fixed": "+ five fixed examples",
    "nearest": "+ the nearest of all examples instead",
    "confidence": '+ `confidence=True`, `on_limit="close"`',
    "hidden": "+ `show_schema=False`",
}
PEER_ROWS = {"peer": "instructor, the schema alone", "peer-fixed": "instructor, five fixed examples"}
INTENT_ROWS = {
    "choice": "`Choice` alone",
    "choice-shown": "+ `show_schema=True`",
    "choice-examples": "+ ten examples of each intent",
    "choice-confidence": "+ `confidence=True`",
}


class Task(NamedTuple):
    """One intent of the file."""

    slots: list[str]
    examples: list[tuple[str, dict[str, str | None]]]
    texts: list[str]
    labels: list[dict[str, str]]


class Value(NamedTuple):
    """What was found for one slot of one text, or for its intent."""

    text: str
    slot: str
    found: str | None
    wanted: str | None
    confidence: float | None

    @property
    def is_right(self) -> bool:
        return fold(self.found or "") == fold(self.wanted or "")


class Outcome(NamedTuple):
    """One row of a table."""

    values: list[Value]
    failed: int
    seconds: float


def read(path: Path, count: int | None) -> dict[str, Task]:
    tasks = {}
    for intent, task in json.loads(path.read_text(encoding="utf-8"))["tasks"].items():
        slots = list(dict.fromkeys(slot for one in task["examples"] for slot in one["labels"]))
        examples = [(one["text"], dict.fromkeys(slots) | one["labels"]) for one in task["examples"]]
        items = task["items"][:count]
        tasks[intent] = Task(
            slots, examples, [one["text"] for one in items], [one["labels"] for one in items]
        )
    return tasks


def compare(text: str, answer: dict[str, Any], labels: dict[str, str], evidence: Any = None) -> list[Value]:
    values = []
    for slot in answer | labels:
        pointer = "/" + slot.replace("~", "~0").replace("/", "~1")
        confidence = evidence[pointer].confidence if evidence and slot in answer else None
        values.append(
            Value(text, slot, (answer.get(slot) or "").strip() or None, labels.get(slot), confidence)
        )
    return values


def fill_slots(client: Client, tasks: dict[str, Task], row: str) -> Outcome:
    values, failed, started = [], 0, time.perf_counter()
    field = (wrapper(row != "plain")[str] | None, ...)
    for task in tasks.values():
        schema = create_model("Slots", **dict.fromkeys(task.slots, field))
        settings = {
            "fixed": {"examples": task.examples[:5], "max_examples": None},
            "nearest": {"examples": task.examples},
            "confidence": {"examples": task.examples, "confidence": True, "on_limit": "close"},
        }.get("confidence" if row == "hidden" else row, {})
        if row == "hidden":
            settings["show_schema"] = False
        results = ask(
            client, SLOTS_PROMPT, task.texts, response_format=schema, max_tokens=MAX_TOKENS, **settings
        )
        for text, labels, result in zip(task.texts, task.labels, results, strict=True):
            if result is None:
                failed += 1
                values += compare(text, {}, labels)
            else:
                evidence = result.evidence if "confidence" in settings else None
                values += compare(text, result.parsed.model_dump(), labels, evidence)
    return Outcome(values, failed, time.perf_counter() - started)


def fill_slots_with_instructor(url: str, mode: str, tasks: dict[str, Task], row: str) -> Outcome:
    values, failed, total = [], 0, 0.0
    for task in tasks.values():
        answers, seconds = peer.ask(
            url,
            mode=mode,
            system=SLOTS_PROMPT,
            slots=task.slots,
            examples=task.examples[:5] if row == "peer-fixed" else [],
            texts=task.texts,
            max_tokens=MAX_TOKENS,
        )
        for text, labels, answer in zip(task.texts, task.labels, answers, strict=True):
            values += compare(text, answer or {}, labels)
        failed += answers.count(None)
        total += seconds
    return Outcome(values, failed, total)


def choose_intents(client: Client, tasks: dict[str, Task], row: str) -> Outcome:
    examples = [(text, intent) for intent, task in tasks.items() for text, _ in task.examples[:10]]
    settings = {
        "choice-shown": {"show_schema": True},
        "choice-examples": {"show_schema": True, "examples": examples},
        "choice-confidence": {"show_schema": True, "examples": examples, "confidence": True},
    }.get(row, {})
    items = [(text, intent) for intent, task in tasks.items() for text in task.texts]
    texts, started = [text for text, _ in items], time.perf_counter()
    results = ask(
        client, INTENT_PROMPT, texts, response_format=Choice(list(tasks)), max_tokens=32, **settings
    )
    values = []
    for (text, intent), result in zip(items, results, strict=True):
        confidence = result.evidence[""].confidence if result and "confidence" in settings else None
        values.append(Value(text, "", result.parsed if result else None, intent, confidence))
    return Outcome(values, sum(result is None for result in results), time.perf_counter() - started)


def auroc(values: list[Value]) -> str:
    """The chance that a right value has more confidence than a wrong one. Nulls are left out."""
    scored = [value for value in values if value.found and value.confidence is not None]
    right = [value.confidence for value in scored if value.is_right]
    wrong = [value.confidence for value in scored if not value.is_right]
    wins = sum((high > low) + (high == low) / 2 for high in right for low in wrong)
    return f"{wins / (len(right) * len(wrong)):.3f}" if right and wrong else ""


def slot_scores(values: list[Value]) -> list[str]:
    found = [value for value in values if value.found]
    right, wanted = sum(value.is_right for value in found), sum(bool(value.wanted) for value in values)
    invented = sum(fold(value.found) not in fold(value.text) for value in found)
    return [f"{2 * right / (len(found) + wanted):.3f}", share(invented, len(found))]


def intent_scores(values: list[Value]) -> list[str]:
    return [f"{sum(value.is_right for value in values) / len(values):.3f}"]


def report(row: str, outcome: Outcome, dump: TextIO) -> None:
    title = (SLOT_ROWS | PEER_ROWS | INTENT_ROWS)[row]
    scores = intent_scores(outcome.values) if row in INTENT_ROWS else slot_scores(outcome.values)
    print_row(title, *scores, auroc(outcome.values), outcome.failed, f"{outcome.seconds:.0f}")
    for value in outcome.values:
        print(json.dumps({"row": row, **value._asdict(), "right": value.is_right}), file=dump, flush=True)


def main() -> None:
    rows = [*SLOT_ROWS, *PEER_ROWS, *INTENT_ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--items", type=int, help="how many of each intent; by default all")
    parser.add_argument("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument("--no-peer", action="store_true", help="leave instructor out")
    parser.add_argument(
        "--peer-mode", choices=["JSON_SCHEMA", "JSON", "MD_JSON", "TOOLS"], default="JSON_SCHEMA"
    )
    parser.add_argument("--llama-server", type=Path, default=peer.default_program())
    parser.add_argument("--dump", default=os.devnull, help="a file for a JSON line about each value")
    arguments = parser.parse_args()
    slot_rows, peer_rows, intent_rows = (
        [row for row in group if row in arguments.only] for group in (SLOT_ROWS, PEER_ROWS, INTENT_ROWS)
    )
    if arguments.no_peer:
        peer_rows = []
    if peer_rows and not arguments.llama_server.exists():
        parser.error(f"{arguments.llama_server} does not exist. Pass --llama-server or --no-peer.")
    tasks = read(arguments.file, arguments.items)
    print(
        f"{arguments.model}, {sum(len(task.texts) for task in tasks.values())} texts of {len(tasks)} intents"
    )
    with open(arguments.dump, "w", encoding="utf-8") as dump, load(arguments.model) as client:
        if slot_rows or peer_rows:
            print_header("Slots", "F1", "Values not in the text", "AUROC", "Failed calls", "Seconds")
        for row in slot_rows:
            report(row, fill_slots(client, tasks, row), dump)
        if peer_rows:
            with peer.serve(arguments.llama_server, arguments.model) as url:
                for row in peer_rows:
                    report(row, fill_slots_with_instructor(url, arguments.peer_mode, tasks, row), dump)
        if intent_rows:
            print_header("Intents", "Accuracy", "AUROC", "Failed calls", "Seconds")
        for row in intent_rows:
            report(row, choose_intents(client, tasks, row), dump)


if __name__ == "__main__":
    main()
