"""Parse patterns, and work out the code points of their character classes."""

import contextlib
import functools
import importlib
import itertools
import math
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from hfclient.isolation import check_time, expect_delay, isolate, uncounted
from hfclient.limits import Limit
from hfclient.structured.caching import cached
from hfclient.structured.grammar.measures import NESTING

# `re` compiles a range one character at a time, and cannot be interrupted.
CLASS_CHARACTERS = Limit(
    10_000_000, "characters in all of its classes", "Write a repeated class once, with a count."
)
_WIDE_CLASS_COST = 2_000  # the table of a class beyond Latin-1 takes as long as this many characters
# Nor can its parser be interrupted, so a longer pattern is parsed off the event loop, or in a worker.
_BRIEF_LENGTH = 2_000
_INLINE_LENGTH = 30_000
_LAST_CASED = 0x1FFFF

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


class Size(NamedTuple):
    """How large a pattern is, with its counts written out."""

    shortest: int
    forced: int
    """The longest of the shortest texts of the pattern and of its parts."""
    repetitions: int
    """The greatest product of least counts that nest."""
    unrolled: int
    """Its characters and classes, each as many times as the counts round it allow."""
    class_characters: int


def parse(pattern: str) -> tuple[list[Any], int]:
    """The pattern's nodes, each a pair of opcode and argument, and its flags."""
    tree = _parse_tree(pattern)
    return list(tree), tree.state.flags


def _parse_tree(pattern: str) -> Any:
    check_time()
    if len(pattern) > _INLINE_LENGTH:
        isolate()
    elif len(pattern) > _BRIEF_LENGTH:
        expect_delay()
    with _calling_re():
        return _parser.parse(pattern)


@cached(2_000_000)
def measure(pattern: str) -> Size:
    """Raises `UnsupportedPattern` unless `re` would compile it, and `UsageError` if that is too costly."""
    tree = _parse_tree(pattern)
    forced = repetitions = unrolled = class_characters = 0
    pending = [(tree, 0, 1, 1)]
    while pending:
        check_time()
        nodes, depth, least, most = pending.pop()
        NESTING.check(depth, "The pattern")
        with _calling_re():
            forced, repetitions = max(forced, nodes.getwidth()[0]), max(repetitions, least)
        for opcode, value in nodes.data:
            if opcode is _parser.LITERAL:
                unrolled += most
            elif parts := _parts(name := str(opcode), value):
                if name.startswith("ASSERT") and value[0] < 0:
                    _check_lookbehind(value[1])
                low, high = value[:2] if name.endswith("_REPEAT") else (1, 1)
                counts = least * max(1, low), most * max(1, low if high == UNBOUNDED else high)
                pending += [(part, depth + 1, *counts) for part in parts]
            else:
                unrolled += most
                class_characters += _class_characters(value) if opcode is _parser.IN else 0
    CLASS_CHARACTERS.check(class_characters, "The pattern")
    return Size(tree.getwidth()[0], forced, repetitions, unrolled, class_characters)


def _check_lookbehind(nodes: Any) -> None:
    """The one check that `re` leaves to its compiler, which is far slower than its parser."""
    with _calling_re():
        low, high = nodes.getwidth()
    if low != high or low >= UNBOUNDED:
        raise UnsupportedPattern("look-behind requires fixed-width pattern")


def _parts(opcode: str, value: Any) -> list[Any]:
    match opcode:
        case "BRANCH":
            return list(value[1])
        case "SUBPATTERN" | "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT" | "ASSERT" | "ASSERT_NOT":
            return [value[-1]]
        case "ATOMIC_GROUP":
            return [value]
        case "GROUPREF_EXISTS":
            return [branch for branch in value[1:] if branch is not None]
    return []


def _class_characters(members: Any) -> int:
    ranges = [one for kind, one in members if kind is _parser.RANGE]
    ranges += [(one, one) for kind, one in members if kind is _parser.LITERAL]
    table = _WIDE_CLASS_COST if any(high > 0xFF for _, high in ranges) else 0
    return table + sum(max(1, min(high, 0xFFFF) - low) for low, high in ranges)


def width(nodes: Any) -> tuple[int, float]:
    """The fewest and the most characters that the nodes can match."""
    try:
        low, high = _parser.SubPattern(_parser.State(), list(nodes)).getwidth()
    except (IndexError, TypeError):  # a back-reference, whose group lies elsewhere
        return 0, math.inf
    return low, math.inf if high >= UNBOUNDED - 1 else high


@contextlib.contextmanager
def _calling_re() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # `re` warns that "[[" may change its meaning
            yield
    except (re.error, OverflowError, ValueError) as error:  # the last for flags that clash, or a long number
        raise UnsupportedPattern(str(error)[:200]) from None
    except RecursionError:
        raise NESTING.error("The pattern") from None


def compiles(pattern: str) -> bool:
    try:
        measure(pattern)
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
        check_time()
        if str(kind) == "CATEGORY":
            name, inverse = str(member).rpartition("_")[2], "_NOT_" in str(member)
            found = _ASCII[name] if flags & re.ASCII else category(name, inverse != negated)
            ranges += invert(found) if inverse else found
        elif str(kind) != "NEGATE":
            low, high = member if str(kind) == "RANGE" else (member, member)
            ranges += [(low, high), *(_other_cases(low, high, flags) if flags & re.IGNORECASE else ())]
    return invert(ranges) if negated else ranges


def _other_cases(low: int, high: int, flags: int) -> Ranges:
    high = min(high, 0x7F if flags & re.ASCII else _LAST_CASED)
    if high - low < 0x100:
        return [(other, other) for _, other in _case_pairs(low, high)]
    return [(other, other) for code, other in _all_case_pairs() if low <= code <= high]


def _case_pairs(low: int, high: int) -> list[tuple[int, int]]:
    swapped = ((one, one.swapcase()) for one in map(chr, range(low, high + 1)))
    return [
        (ord(one), ord(other))
        for one, other in swapped
        if len(other) == 1 and other.swapcase() == one != other
    ]


@functools.cache
def _all_case_pairs() -> list[tuple[int, int]]:
    with uncounted():
        return _case_pairs(0, _LAST_CASED)


@functools.cache
def python_category(name: str, excluded: bool) -> Ranges:
    """As `re` defines it, except that `\\d` generates only 0 to 9. Excluding it excludes every script."""
    if name == "DIGIT" and not excluded:
        return _ASCII[name]
    escape = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}[name]
    with uncounted():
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


@functools.cache
def all_characters() -> str:
    with uncounted():  # by planes, since a string for each character at once would take 90 MB
        planes = (range(start, start + 0x10000) for start in range(0, sys.maxunicode, 0x10000))
        return "".join("".join(map(chr, plane)) for plane in planes)


@functools.cache
def _general_categories() -> list[tuple[str, int, int]]:
    """All of Unicode, as runs of code points of one general category."""
    runs, start = [], 0
    with uncounted():
        for name, run in itertools.groupby(map(unicodedata.category, all_characters())):
            length = sum(1 for _ in run)
            runs.append((name, start, start + length - 1))
            start += length
    return runs
