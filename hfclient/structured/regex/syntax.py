"""Parse patterns, and work out the code points of their character classes."""

import functools
import importlib
import itertools
import math
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable
from typing import Any

# The parser behind `re` is private, but nothing else is certain to read a pattern as `re.fullmatch` will.
_parser: Any = importlib.import_module("re._parser")
UNBOUNDED: int = _parser.MAXREPEAT

Ranges = list[tuple[int, int]]
"""Code points, as inclusive ranges."""

SURROGATES: Ranges = [(0xD800, 0xDFFF)]
_ASCII: dict[str, Ranges] = {
    "DIGIT": [(0x30, 0x39)],
    "SPACE": [(0x9, 0xD), (0x20, 0x20)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
}
_JOINERS_AND_CIRCLED_LETTERS: Ranges = [(0x200C, 0x200D), (0x24B6, 0x24E9), (0x1F130, 0x1F189)]


class UnsupportedPattern(ValueError):
    """The pattern does not parse, or needs a character that cannot be generated."""


def parse(pattern: str) -> tuple[list[Any], int]:
    """The pattern's nodes, each a pair of opcode and argument, and its flags."""
    tree = _call_re(_parser.parse, pattern)
    return list(tree), tree.state.flags


def width(nodes: Any) -> tuple[int, float]:
    """The fewest and the most characters that the nodes can match."""
    try:
        low, high = _parser.SubPattern(_parser.State(), list(nodes)).getwidth()
    except (IndexError, TypeError):  # a back-reference, whose group lies elsewhere
        return 0, math.inf
    return low, math.inf if high >= UNBOUNDED - 1 else high


def _call_re(function: Callable[[str], Any], pattern: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # `re` warns that "[[" may change its meaning
            return function(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UnsupportedPattern(str(error)) from None


def compiles(pattern: str) -> bool:
    try:
        _call_re(re.compile, pattern)
    except UnsupportedPattern:
        return False
    return True


def invert(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return [*gaps, (start, sys.maxunicode)] if start <= sys.maxunicode else gaps


def difference(ranges: Ranges, removed: Ranges) -> Ranges:
    return invert(invert(ranges) + removed)


def code_points(opcode: str, value: Any, flags: int, category: Callable[[str, bool], Ranges]) -> Ranges:
    """What a node of one character matches. `category(name, excluded)` defines `\\d`, `\\s` and `\\w`."""
    if opcode == "ANY":
        return invert([] if flags & re.DOTALL else [(0xA, 0xA)])
    members = value if opcode == "IN" else [("LITERAL", value)]
    negated = opcode == "NOT_LITERAL" or str(members[0][0]) == "NEGATE"
    categories = [str(member) for kind, member in members if str(kind) == "CATEGORY"]
    if any("_NOT_" in name and name.replace("_NOT_", "_") in categories for name in categories):
        return [] if negated else invert([])  # as in `[\s\S]`, whatever `\s` is
    ranges: Ranges = []
    for kind, member in members:
        if str(kind) == "CATEGORY":
            name, inverse = str(member).rpartition("_")[2], "_NOT_" in str(member)
            found = _ASCII[name] if flags & re.ASCII else category(name, inverse != negated)
            ranges += invert(found) if inverse else found
        elif str(kind) != "NEGATE":
            low, high = member if str(kind) == "RANGE" else (member, member)
            ranges += [(low, high), *(_other_cases(low, high, flags) if flags & re.IGNORECASE else ())]
    return invert(ranges) if negated else ranges


def _other_cases(low: int, high: int, flags: int) -> Ranges:
    characters = map(chr, range(low, min(high, 0x7F if flags & re.ASCII else 0x1FFFF) + 1))
    swapped = (other for one in characters if (other := one.swapcase()) != one and other.swapcase() == one)
    return [(ord(other), ord(other)) for other in swapped if len(other) == 1]


@functools.cache
def python_category(name: str, excluded: bool) -> Ranges:
    """As `re` defines it, except that `\\d` generates only 0 to 9. Excluding it excludes every script."""
    if name == "DIGIT" and not excluded:
        return _ASCII[name]
    escape = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}[name]
    return [(run.start(), run.end() - 1) for run in re.finditer(escape + "+", all_characters())]


@functools.cache
def portable_category(name: str, wide: bool) -> Ranges:
    """What Python and Rust both include or, if `wide`, what any engine or a newer Unicode may include."""
    match name, wide:
        case "WORD", False:
            return _ASCII[name] + _property("L")
        case "WORD", True:
            return _JOINERS_AND_CIRCLED_LETTERS + _property("L", "M", "N", "Pc", "Cn")
        case "SPACE", True:
            return [(0x9, 0xD), (0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF), *_property("Z")]
        case "DIGIT", True:
            return _property("Nd", "Cn")
    return _ASCII[name]


def _property(*names: str) -> Ranges:
    return invert([(low, high) for name, low, high in _general_categories() if not name.startswith(names)])


def all_characters() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))


@functools.cache
def _general_categories() -> list[tuple[str, int, int]]:
    """All of Unicode, as runs of code points of one general category."""
    runs, start = [], 0
    for name, run in itertools.groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        length = len(list(run))
        runs.append((name, start, start + length - 1))
        start += length
    return runs
