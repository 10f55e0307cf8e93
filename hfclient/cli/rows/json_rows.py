"""JSON Lines, and a JSON array, which is read an item at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from hfclient.batch.template import normalize_name
from hfclient.cli.errors import CommandError
from hfclient.cli.text import MAX_LINE_LENGTH, LineReader, load_json

_CHUNK = 1 << 16
_PANDAS_HINT = 'In pandas, use to_json(orient="records", lines=True).'
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff\x1a]")
_FIND_END = json.JSONDecoder(parse_int=str).raw_decode


def read_json(lines: LineReader) -> Iterator[tuple[str, dict[str, Any]]]:
    for place, value in _ArrayReader(lines) if lines.start().startswith("[") else _read_lines(lines):
        if not isinstance(value, dict | str):
            problem = 'a row must be an object, such as {"prompt": "Hi"}'
            if isinstance(value, list):
                problem += f". A list has no column names, so it is not JSON Lines or records. {_PANDAS_HINT}"
            raise CommandError(f"{lines.name}, {place}: {problem.rstrip('.')}.")
        yield place, value if isinstance(value, dict) else {"prompt": value}


def read_json_values(lines: LineReader) -> Iterable[tuple[str, Any]]:
    """For rows that may be lists. One that begins with a string is a row, and not the array of all."""
    return _ArrayReader(lines) if re.match(r'\[(?! *")', lines.start()) else _read_lines(lines)


def _read_lines(lines: LineReader) -> Iterator[tuple[str, Any]]:
    (number, first), *others = itertools.islice(lines.nonblank(), 2)
    if first.strip() == "{":
        problem = "this is not JSON Lines, with one whole object on each line, nor an array"
        raise lines.error(number, f"{problem}. `jq -c .` converts objects that span lines. {_PANDAS_HINT}")
    if not others and _is_whole_table(load_json(first.rstrip(), lines.name, number), first):
        raise lines.error(number, f"this is a whole table in one object, and not JSON Lines. {_PANDAS_HINT}")
    for number, line in lines.nonblank():
        yield f"line {number}", load_json(line.rstrip(), lines.name, number)


def _is_whole_table(value: Any, line: str) -> bool:
    """Whether it has lists as columns, or pandas' orient "split", "table", "columns" or "index"."""
    if not isinstance(value, dict) or not value:
        return False
    if isinstance(value.get("data"), list):
        others = value.keys() - {"index", "data"}
        if others in ({"columns"}, {"schema"}) or (
            others == {"name"} and isinstance(value.get("index"), list)
        ):
            return True
    first = next(iter(value.values()))
    if all(isinstance(part, list) and len(part) == len(first) > 1 for part in value.values()):
        return not any(isinstance(item, dict) for part in value.values() for item in part)  # as messages are
    if not all(isinstance(part, dict) and part.keys() == first.keys() for part in value.values()):
        return False
    # A lone nested object may well be an ordinary row's field. pandas writes no space and no line end.
    if '":{"' in line and not line.endswith("\n"):
        return True
    return len(value) > 1 or "prompt" in map(normalize_name, value) or any(map(str.isdigit, [*value, *first]))


class _ArrayReader:
    """Iterates over the place and value of each item. `json` parses the items, and this only the commas."""

    def __init__(self, lines: LineReader) -> None:
        self._lines = lines
        self._text = ""
        self._at = 0
        self._line = 1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        self._lines.rewind()
        self._expect("[")
        if self._peek() == "]":
            self._expect("]")
        else:
            for number in itertools.count(1):
                self._peek()
                place = f"item {number} (line {self._line})"
                yield place, self._item(number)
                if self._expect(",]") == "]":
                    break
        if self._peek():
            raise self._lines.error(
                self._line, "the array has ended, and more follows. Join the parts in one."
            )

    def _item(self, number: int) -> Any:
        while True:
            try:
                _, end = _FIND_END(self._text, self._at)
            except RecursionError:
                raise self._lines.error(self._line, f"item {number} is nested too deeply.") from None
            except json.JSONDecodeError as error:
                # The item may only be cut by the end of what has been read.
                is_too_long = len(self._text) - self._at > MAX_LINE_LENGTH
                if not is_too_long and self._read_more():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                if is_too_long:
                    cause += f", or it is over {MAX_LINE_LENGTH >> 20} MiB"
                line = self._line + self._text.count("\n", self._at, error.pos)
                raise self._lines.error(line, f"item {number} is not valid JSON ({cause}).") from None
            value = load_json(self._text[self._at : end], self._lines.name, self._line)
            self._move_to(end)
            return value

    def _expect(self, characters: str) -> str:
        if not (found := self._peek()):
            raise self._lines.error(self._line, "the array has no end. Is the file whole?")
        if found not in characters:
            expected = " or ".join(map(repr, characters))
            raise self._lines.error(self._line, f"not valid JSON (expected {expected}, and found {found!r}).")
        self._at += 1
        return found

    def _peek(self) -> str:
        """Skip space, and return the next character, or nothing at the end."""
        while (match := _NOT_SPACE.search(self._text, self._at)) is None:
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        if more := self._lines.read(max(_CHUNK, len(rest)), self._line + rest.count("\n")):
            self._text, self._at = rest + more, 0
        return bool(more)
