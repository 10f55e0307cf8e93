"""What `chat` and `generate` show beside an answer: its quotes, its confidence, and what was closed."""

from collections.abc import Mapping, Sequence
from typing import Any

from hfclient import Evidence
from hfclient.batch.cells import to_text
from hfclient.cli.marks import mark_source
from hfclient.cli.terminal import note, note_table
from hfclient.structured.schema.traversal import pointer_steps

_MAX_OPTIONS = 5


def show_quotes(source: str, evidence: Mapping[str, Evidence], answer: Any) -> None:
    """`answer` is JSON data. A value that was converted is shown beside its name."""
    spans = {}
    for pointer, one in evidence.items():
        if one.span:
            value = to_text(_value_at(answer, pointer))
            is_as_written = not value or value == source[slice(*one.span)]
            spans[_name(pointer) if is_as_written else f"{_name(pointer)} = {value[:40]}"] = one.span
    if spans:
        print(f"\n{mark_source(source, spans)}", flush=True)


def note_confidence(evidence: Mapping[str, Evidence]) -> None:
    if all(one.confidence is None and not one.options for one in evidence.values()):
        note("The confidence is unknown: the answer came with no probabilities that give it.")
        return
    note("Confidence:")
    table = []
    for pointer, one in evidence.items():
        likeliest = sorted((one.options or {}).items(), key=lambda item: -item[1])[:_MAX_OPTIONS]
        options = ", ".join(f"{to_text(option)} {share:.2f}" for option, share in likeliest)
        confidence = "unknown" if one.confidence is None else f"{one.confidence:.2f}"
        table.append([_name(pointer), confidence, options and f"(among the options: {options})"])
    note_table(table)


def note_closed(pointers: Sequence[str]) -> None:
    if pointers:
        names = ", ".join(map(_name, pointers))
        note(f"Closed at a loop or the token limit: {names}. The answer is valid, but may be incomplete.")


def _name(pointer: str) -> str:
    return pointer.removeprefix("/") or "answer"


def _value_at(answer: Any, pointer: str) -> Any:
    """`None` where a type's own serializer has moved the value."""
    try:
        for key in pointer_steps(pointer):
            answer = answer[int(key) if isinstance(answer, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return answer
