"""Parse patterns, and work out the code points of their character classes.

Patterns in schemas are written for ECMAScript or, by Pydantic's users, for Rust. `to_python` rewrites them.
"""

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
_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "digit": "0-9",
    "cntrl": r"\x00-\x1f\x7f",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "space": r"\t-\r ",
    "punct": r"!-/:-@\x5b-`{-~",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_SET_OPERATOR = r"(&&|~~|--)(?![\]-])"
_CHARACTER = r"(\\[uxU]\{\w+\}|\\x\w\w|\\u\w{4}|\\U\w{8}|\\.|.)"
_RUST_CLASS_SYNTAX = re.compile(r"\[(\\.|[^\\\]\[])*+\[|&&|~~|--", re.DOTALL)
_TOKEN = re.compile(
    r"\\(?P<sign>[pP])(?:\{(?P<property>[\w=:! -]+)\}|(?P<letter>[A-Z]))|\\[ux]\{(?P<code>[0-9A-Fa-f]{1,6})\}"
    r"|\\c(?P<control>[A-Za-z])|\\k<(?P<group>\w+)>|\\.|\(\?<(?![=!])|\[\^\]|\[\^?\]?|.",
    re.DOTALL,
)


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


def _compiles(pattern: str) -> bool:
    try:
        _call_re(re.compile, pattern)
    except UnsupportedPattern:
        return False
    return True


def is_valid_pattern(pattern: str) -> bool:
    return _compiles(to_python(pattern))


@functools.lru_cache(maxsize=1024)
def to_python(pattern: str) -> str:
    """The pattern in `re`'s syntax: `\\p{L}`, `(?<name>`, `[[:alpha:]]` and the like are rewritten.

    It is returned as it is if `re` takes it and reads its classes as Rust does.
    """
    is_python = _compiles(pattern)
    if is_python and not _RUST_CLASS_SYNTAX.search(pattern):
        return pattern
    parts, in_class, at = list[str](), False, 0
    while token := _TOKEN.match(pattern, at):
        text, at = token[0], token.end()
        if (
            not in_class
            and text.startswith("[")
            and (found := _rust_class(pattern, token.start(), is_python))
        ):
            text, at = found
        elif token["sign"] and (ranges := _named_property(token["property"] or token["letter"])):
            members = _members(invert(ranges) if token["sign"] == "P" else ranges)
            text = members if in_class else f"[{members}]"
        elif token["code"] or token["control"]:
            text = f"\\U{int(token['code'], 16) if token['code'] else ord(token['control']) % 32:08X}"
        elif token["group"]:
            text = f"(?P={token['group']})"
        elif in_class:
            in_class = not text.endswith("]") or text == r"\]"
            if text == "-" and parts[-1] in (r"\w", r"\d", r"\s"):
                text = r"\-"
        elif text == "[^]" and is_python:
            in_class = True
        else:
            in_class = text.startswith("[") and text != "[^]"
            text = {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}.get(text, text)
        parts.append(text)
    return "".join(parts)


def _members(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08X}-\\U{high:08X}" for low, high in ranges)


def _rust_class(pattern: str, start: int, is_python: bool) -> tuple[str, int] | None:
    """The class at `start` and where it ends, if it has a POSIX class, a nested class or a set operation.

    `re` takes most of these without complaint, and reads `[[:upper:]]` as one of `[:uper` and then a `]`.
    """
    reader = _RustClassReader(pattern, start)
    try:
        ranges = reader.read()
    except (UnsupportedPattern, RecursionError):
        return None
    text = pattern[start : reader.at]
    # In `[[][a-z]+[]]` the inner brackets are plain characters, and in `[0-9--_]` the hyphens begin a range.
    is_meant_for_python = is_python and re.search(r"(?<!\\)\[\^?\]|\A.[^\[]*--[^\[\\]", text)
    if is_meant_for_python or not (ranges and reader.is_rust):
        return None
    negated = ranges[-1][1] == sys.maxunicode and bool(invert(ranges))  # so that (?i) widens what is left out
    return f"[^{_members(invert(ranges))}]" if negated else f"[{_members(ranges)}]", reader.at


class _RustClassReader:
    """Reads one bracketed class in Rust's syntax. Set operations bind loosest, from the left."""

    def __init__(self, pattern: str, start: int) -> None:
        self._pattern = pattern
        self.at = start
        self.is_rust = False
        """Whether it used syntax that Python and ECMAScript lack."""

    def read(self) -> Ranges:
        self._take(r"\[")
        negated = self._take(r"\^")
        ranges = self._union()
        while operator := self._take(_SET_OPERATOR):
            other, self.is_rust = self._union(), True
            if operator[0] == "&&":
                ranges = difference(ranges, invert(other))
            else:
                ranges = difference(ranges, other) + (
                    difference(other, ranges) if operator[0] == "~~" else []
                )
        if not self._take(r"\]"):
            raise UnsupportedPattern("a class is not closed")
        return invert(ranges) if negated else invert(invert(ranges))

    def _union(self) -> Ranges:
        ranges = self._item()
        while not re.compile(rf"\]|{_SET_OPERATOR}").match(self._pattern, self.at):
            ranges = ranges + self._item()
        return ranges

    def _item(self) -> Ranges:
        if posix := self._take(rf"\[:(\^?)({'|'.join(_POSIX)}):\]"):
            ranges, self.is_rust = _plain_class(_POSIX[posix[2]]), True
            return invert(ranges) if posix[1] else ranges
        if self._pattern.startswith("[", self.at):
            self.is_rust = True
            return self.read()
        item = self._take(rf"\\[dswDSW]|\\[pP](\{{[^}}]*\}}|\w)|{_CHARACTER}(-(?![-\]\[]){_CHARACTER})?")
        if item is None:
            raise UnsupportedPattern("a class is not closed")
        return _plain_class(f"\\{item[0]}" if item[0][0] in "^]" else item[0])

    def _take(self, expression: str) -> re.Match[str] | None:
        if found := re.compile(expression, re.DOTALL).match(self._pattern, self.at):
            self.at = found.end()
        return found


def _plain_class(members: str) -> Ranges:
    (node,), flags = parse(to_python(f"[{members}]"))
    return code_points(str(node[0]), node[1], flags, lambda name, _: python_category(name, True))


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
    return [(run.start(), run.end() - 1) for run in re.finditer(escape + "+", _all_characters())]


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


@functools.lru_cache(maxsize=64)
def _named_property(name: str) -> Ranges:
    """What `\\p{name}` matches: a category, a script or any other property. Empty if it is unknown."""
    import regex

    escape = r"\P" if "!=" in name else r"\p"
    try:
        runs = regex.finditer(f"{escape}{{{name.replace('!=', '=')}}}+", _all_characters())
    except regex.error:
        return []
    return [(run.start(), run.end() - 1) for run in runs]


def _all_characters() -> str:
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
