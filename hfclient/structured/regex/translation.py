"""Translate Python's regular expressions for grammar engines.

The output uses only character classes, groups, `|` and counts. In that subset one spelling is at once a
Rust regex (llguidance) and a GBNF expression (llama.cpp), and it means the same in both. What they cannot
express (look-arounds, back-references, word boundaries) is loosened, and validation catches the difference.
"""

import functools
import importlib
import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

# The parser behind `re` is private, but nothing else is certain to read a pattern as `re.fullmatch` will.
_parser: Any = importlib.import_module("re._parser")

Ranges = list[tuple[int, int]]

SURROGATES: Ranges = [(0xD800, 0xDFFF)]
_ESCAPED_IN_JSON: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0x7F, 0x7F)]
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_BEGINNINGS = {"AT_BEGINNING", "AT_BEGINNING_STRING"}
_ENDS = {"AT_END", "AT_END_STRING"}
_GROUPS = {"BRANCH", "SUBPATTERN"}


class Translation(NamedTuple):
    expression: str
    exact: bool
    """False if the expression admits text that the pattern does not."""


class UnsupportedPattern(ValueError):
    """The pattern is unreadable, or needs a character that cannot be generated here."""


def translate(
    pattern: str, *, search: bool = False, raw_json: bool = False, most: int = sys.maxsize
) -> Translation:
    """An expression for the whole text.

    With `search` the pattern may match anywhere, as in JSON Schema. With `raw_json` the text will stand
    between quotes as it is, so characters that JSON escapes are left out. Counts above `most` are loosened.
    """
    writer = Writer(search, _ESCAPED_IN_JSON if raw_json else [], most)
    try:
        return Translation(writer.sequence(*parse(pattern), True, True), writer.exact)
    except RecursionError as error:
        raise UnsupportedPattern(str(error)) from None


def parse(pattern: str) -> tuple[list[Any], int]:
    """The pattern's parts, and its flags."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of what "[[" may come to mean
            tree = _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UnsupportedPattern(str(error)) from None
    return list(tree), tree.state.flags


def is_beginning(item: Any) -> bool:
    return str(item[0]) == "AT" and str(item[1]) in _BEGINNINGS


def alternation(options: Iterable[str]) -> str:
    """A pattern for exactly these strings. `re.escape` also escapes spaces, which other engines refuse."""
    return "(" + "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", option) for option in options) + ")"


class Writer:
    """Each method is told whether its part begins (`first`) or ends (`last`) the pattern."""

    def __init__(self, search: bool, banned: Iterable[tuple[int, int]] = (), most: int = sys.maxsize) -> None:
        self.exact = True
        self.at_end = ""
        self._most = most
        self._unrolled = 0
        self._banned = [*SURROGATES, *banned]
        self._anything = self.characters([(0, sys.maxunicode)]) + "*"
        self._padding = self._anything if search else ""
        self._groups: dict[int, str] = {}

    def sequence(self, items: list[Any], flags: int, first: bool, last: bool) -> str:
        names = [str(value) if str(kind) == "AT" else str(kind) for kind, value in items]
        start, end = 0, len(items)
        while first and start < end and names[start] in _BEGINNINGS:
            start += 1
        while last and start < end and names[end - 1] in _ENDS:
            end -= 1
        opened, closed = start > 0, end < len(items)
        # A group at an edge may hold the anchor itself, as in `^a|b$`, so it adds its own padding.
        leads = first and start < end and names[start] in _GROUPS and not (opened and self._padding)
        trails = last and start < end and names[end - 1] in _GROUPS and not (closed and self._padding)
        body = "".join(
            self._item(items[at][0], items[at][1], flags, leads and at == start, trails and at == end - 1)
            for at in range(start, end)
        )
        before = self._padding * (first and not opened and not leads)
        return before + body + (self.at_end if closed else self._padding * (last and not trails))

    def _item(self, kind: Any, value: Any, flags: int, first: bool, last: bool) -> str:
        match str(kind):
            case "LITERAL":
                return self._class([(kind, value)], flags)
            case "NOT_LITERAL":
                return self._class([("NEGATE", None), ("LITERAL", value)], flags)
            case "IN":
                return self._class(value, flags)
            case "ANY":
                return self.characters(invert([] if flags & re.DOTALL else [(10, 10)]))
            case "BRANCH":
                return _either([self.sequence(list(option), flags, first, last) for option in value[1]])
            case "SUBPATTERN":
                number, on, off, body = value
                self._groups[number] = self.sequence(list(body), (flags | on) & ~off, first, last)
                return self._groups[number]
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                self.exact &= str(kind) != "POSSESSIVE_REPEAT"
                low, high, body = value
                before = self._unrolled
                text = self.sequence(list(body), flags, False, False)
                inner = max(1, self._unrolled - before)  # nested counts multiply
                if inner * (low if high == _parser.MAXREPEAT else high) > self._most:
                    low, high, self.exact = min(low, self._most // inner), _parser.MAXREPEAT, False
                self._unrolled = before + inner * max(1, low if high == _parser.MAXREPEAT else high)
                return (
                    f"({text}){{{low},{'' if high == _parser.MAXREPEAT else high}}}" if text and high else ""
                )
        self.exact = False
        match str(kind):
            case "ATOMIC_GROUP":
                return self.sequence(list(value), flags, False, False)
            case "GROUPREF":
                return self._groups.get(value, self._anything)
            case "GROUPREF_EXISTS":
                return _either([self.sequence(list(part or ()), flags, False, False) for part in value[1:]])
        return ""  # an assertion, which consumes nothing

    def _class(self, members: list[Any], flags: int) -> str:
        negated = str(members[0][0]) == "NEGATE"
        ranges: Ranges = []
        for kind, value in members[negated:]:
            if str(kind) == "CATEGORY":
                inverse = "_NOT_" in str(value)
                found = self.category(str(value).rpartition("_")[2], flags, excluded=inverse != negated)
                ranges += invert(found) if inverse else found
            else:
                low, high = value if str(kind) == "RANGE" else (value, value)
                ranges += [(low, high), *(_other_cases(low, high, flags) if flags & re.IGNORECASE else ())]
        return self.characters(invert(ranges) if negated else ranges)

    def category(self, name: str, flags: int, *, excluded: bool) -> Ranges:
        # Whoever asks for digits wants 0 to 9; whoever excludes them must exclude every kind.
        return _category(_CATEGORIES[name], bool(flags & re.ASCII) or (name == "DIGIT" and not excluded))

    def characters(self, ranges: Ranges) -> str:
        allowed = invert(invert(ranges) + self._banned)
        if not allowed:
            raise UnsupportedPattern("it needs a character that cannot be generated")
        return "[" + "".join(_spell(a) if a == b else f"{_spell(a)}-{_spell(b)}" for a, b in allowed) + "]"


def _either(options: list[str]) -> str:
    filled = [option for option in options if option]
    return f"({'|'.join(filled)}){'?' * (len(filled) < len(options))}" if filled else ""


def _spell(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"


def invert(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, sys.maxunicode)] if start <= sys.maxunicode else gaps


def _other_cases(low: int, high: int, flags: int) -> Ranges:
    characters = map(chr, range(low, min(high, 0x7F if flags & re.ASCII else 0x1FFFF) + 1))
    swapped = (other for one in characters if (other := one.swapcase()) != one and other.swapcase() == one)
    return [(ord(other), ord(other)) for other in swapped if len(other) == 1]


@functools.cache
def _category(escape: str, ascii_only: bool) -> Ranges:
    everything = "".join(map(chr, range(0x80 if ascii_only else sys.maxunicode + 1)))
    runs = re.finditer(escape + "+", everything, re.ASCII if ascii_only else 0)
    return [(run.start(), run.end() - 1) for run in runs]
