"""A source with its quoted passages marked, as a compiler marks code.

The marks have lines of their own, so they can overlap, need no colour, and cannot be forged by the text.
"""

import bisect
import functools
import itertools
import os
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hfclient.cli.terminal import escape_controls, one_line

Span = tuple[int, int]

_COLOURS = (32, 36, 35, 33, 34, 31)
_MAX_WHOLE_ROWS = 20
_GAP = "[...]"


def mark_source(source: str, spans: Mapping[str, Span]) -> str:
    """`spans` are by their labels. The width and colour suit standard output."""
    width = max(shutil.get_terminal_size().columns - 1, 20)
    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    rows = list(_wrap(source, width))
    starts = [start for start, _ in rows]
    marks: dict[int, list[_Mark]] = {}
    for number, (label, (start, end)) in enumerate(sorted(spans.items(), key=lambda item: item[1])):
        colour = _COLOURS[number % len(_COLOURS)] if has_colour else 0
        first, last = (bisect.bisect_right(starts, at) - 1 for at in (start, max(start, end - 1)))
        for index in range(first, last + 1):
            left, right = max(start, rows[index][0]), min(end, rows[index][1])
            if left < right or index == last:
                shown = one_line(label) if index == last else ""
                marks.setdefault(index, []).append(_Mark(left, right, shown, colour))
    lines: list[str] = []
    for index, row in enumerate(rows):
        if len(rows) <= _MAX_WHOLE_ROWS or marks.keys() & {index - 1, index, index + 1}:
            lines.append(_highlight(source, row, marks.get(index, [])))
            lines += _underline(source, row, marks.get(index, []), width)
        elif lines[-1:] != [_GAP]:
            lines.append(_GAP)
    return "\n".join(lines)


class _Mark(NamedTuple):
    """The part of a passage that is in one row. Only the last part has the label."""

    start: int
    end: int
    label: str
    colour: int


def _wrap(source: str, width: int) -> Iterator[Span]:
    """The rows of the screen, as offsets. `textwrap` keeps no offsets, and counts a wide character as one."""
    for line in re.finditer(r"([^\r\n]*)(\r\n|\r|\n|\Z)", source):
        start, end = line.span(1)
        after_space, used = start, 0
        for at in range(start, end):
            used += _width(source[at])
            if used > width and source[at] != " ":
                cut = after_space if after_space > start else at
                yield start, cut
                start, used = cut, _width(source[cut : at + 1])
            if source[at] == " ":
                after_space = at + 1
        if line[0] or not source:
            yield start, end


def _highlight(source: str, row: Span, marks: list[_Mark]) -> str:
    edges = sorted({*row, *(edge for mark in marks for edge in mark[:2] if edge <= row[1])})
    pieces = []
    for start, end in itertools.pairwise(edges):
        colours = [mark.colour for mark in marks if mark.start <= start < mark.end]
        pieces.append(_paint(_visible(source[start:end]), colours[-1] if colours else 0))
    return "".join(pieces).rstrip(" ")


def _underline(source: str, row: Span, marks: list[_Mark], width: int) -> list[str]:
    """Each mark goes on the first line that has room for it."""
    lines: list[tuple[str, int]] = []  # with their widths
    for start, end, label, colour in marks:
        column, carets = _width(source[row[0] : start]), "^" * max(_width(source[start:end]), 1)
        text = f"{carets} {label}".rstrip()
        if column + _width(text) > width and column > _width(label):
            column, text = column - _width(label) - 1, f"{label} {carets}"
        index = next((index for index, (_, used) in enumerate(lines) if used + 1 < column), len(lines))
        line, used = lines.pop(index) if index < len(lines) else ("", 0)
        lines.insert(index, (line + " " * (column - used) + _paint(text, colour), column + _width(text)))
    return [line for line, _ in lines]


def _visible(text: str) -> str:
    return escape_controls(text.replace("\t", " "))


def _width(text: str) -> int:
    return sum(map(_cells, text))


@functools.lru_cache(maxsize=4096)
def _cells(character: str) -> int:
    if (shown := _visible(character)) != character:
        return len(shown)
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def _paint(text: str, colour: int) -> str:
    return f"\x1b[1;{colour}m{text}\x1b[0m" if colour else text
