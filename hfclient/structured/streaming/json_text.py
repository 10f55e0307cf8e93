"""Find the JSON in an answer and the scalars in that, and tell whether it is finished."""

import json
import re
from typing import Any

import pydantic_core

from hfclient.isolation import check_time
from hfclient.structured.streaming.reasoning import strip_reasoning

Path = tuple[str | int, ...]

_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}:,]|[^\s\[\]{}:,"]+')
_FENCE = re.compile(r"```[A-Za-z0-9]*[ \t]*\r?\n|```(?:json)?")


def extract_json(text: str) -> str:
    """Remove a leading `<think>` block and a Markdown fence, finished or not. The inside is untouched."""
    text = strip_reasoning(text)
    if fence := _FENCE.match(text):
        text = text[fence.end() :].lstrip()
        if "\n```" in text:  # no JSON string holds a line break, so this ends the fence
            return text.partition("\n```")[0].rstrip()
        if text.rstrip().endswith("```") and not _ends_in_string(text):
            return text.rstrip().removesuffix("```").rstrip()
    return text if _ends_in_string(text) else text.rstrip()


def is_complete_json(text: str) -> bool:
    """Whether `text` is one JSON value that more text could not extend."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return not ends_in_number(text)


def ends_in_number(text: str) -> bool:
    """Such a text may parse and still be unfinished, because the number may have had more digits."""
    return text.rstrip()[-1:].isdigit()


def parse_partial(text: str, *, final: bool) -> Any:
    """The value in the beginning of an answer, without a number that may still grow. Raises `ValueError`."""
    body = extract_json(text)
    ends_at_value = text[-1:] == body[-1:]
    if not final and ends_at_value and not _ends_in_string(body) and not body.endswith(("true", "false")):
        body = body.rstrip("0123456789+-.eE")
    return pydantic_core.from_json(body.encode(), allow_partial="trailing-strings", allow_inf_nan=False)


def _ends_in_string(text: str) -> bool:
    return text.replace("\\\\", "").replace('\\"', "").count('"') % 2 == 1


def scalar_spans(text: str) -> dict[Path, tuple[int, int]]:
    """Where each scalar stands in a valid JSON text, with its quotes. Of duplicate keys, the last."""
    spans: dict[Path, tuple[int, int]] = {}
    path: list[str | int] = []
    previous = ""
    for token in _TOKEN.finditer(text):
        check_time()
        symbol = token[0]
        if symbol in ("[", "{"):
            path.append(0 if symbol == "[" else "")
        elif symbol in ("]", "}"):
            del path[-1:]
        elif symbol == "," and path and isinstance(path[-1], int):
            path[-1] += 1
        elif previous in ("{", ",") and path and isinstance(path[-1], str) and symbol.startswith('"'):
            path[-1] = json.loads(symbol)
        elif symbol not in (",", ":"):
            spans[tuple(path)] = token.span()
        previous = symbol
    return spans


def pointer_to(path: Path) -> str:
    """RFC 6901."""
    return "".join(f"/{str(step).replace('~', '~0').replace('/', '~1')}" for step in path)
