"""Patterns in schemas are written for ECMAScript or, by Pydantic's users, for Rust. Rewrite them for `re`."""

import contextlib
import functools
import re
import sys

from hfclient.errors import UsageError
from hfclient.isolation import NotBrief, briefly, check_time
from hfclient.limits import Limit
from hfclient.structured.caching import cached
from hfclient.structured.grammar.measures import FORCED_TEXT, NESTING, REPETITIONS, run_bounded
from hfclient.structured.regex.syntax import (
    Ranges,
    Size,
    UnsupportedPattern,
    all_characters,
    code_points,
    compiles,
    difference,
    invert,
    measure,
    parse,
    python_category,
)

REWRITTEN_PATTERN = Limit(
    1_000_000,
    r"characters, with properties such as \p{L} written out",
    "Write a repeated class once, with a count.",
)
_EARLY_SECONDS = 0.1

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
_END_OF_UNION = re.compile(rf"\]|{_SET_OPERATOR}")
_TOKEN = re.compile(
    r"\\(?P<sign>[pP])(?:\{(?P<property>[\w=:! -]{1,100})\}|(?P<letter>[A-Z]))"
    r"|\\[ux]\{(?P<code>[0-9A-Fa-f]{1,6})\}"
    r"|\\c(?P<control>[A-Za-z])|\\k<(?P<group>\w++)>|\\.|\(\?<(?![=!])|\[\^\]|\[\^?\]?|.",
    re.DOTALL,
)


def check_pattern(pattern: str) -> None:
    """Raises `UsageError` for a `Regex` that does not parse, or is over a limit."""
    try:
        size = pattern_size(pattern)
    except UnsupportedPattern as error:
        raise UsageError(f"The pattern {pattern[:200]!r} is not one that `re` accepts: {error}.") from None
    check_counts(size, "The pattern")


def check_pattern_if_brief(pattern: str) -> None:
    """For a constructor, which may be on an event loop. A long pattern is checked by the call instead."""
    with contextlib.suppress(NotBrief):
        briefly(lambda: check_pattern(pattern), _EARLY_SECONDS)


def check_counts(size: Size, subject: str) -> None:
    FORCED_TEXT.check(size.forced, subject)
    REPETITIONS.check(size.repetitions, subject)


@cached(2_000_000)
def pattern_size(pattern: str) -> Size:
    """Raises as `measure` does."""
    REWRITTEN_PATTERN.check(len(pattern), "The pattern")
    return run_bounded(_measure_any_syntax, pattern, subject="The pattern")


def _measure_any_syntax(pattern: str) -> Size:
    rewritten = to_python(pattern)
    return measure(rewritten if compiles(rewritten) else pattern)  # an error's position is the writer's own


def is_valid_pattern(pattern: str) -> bool:
    """False also for one that is too costly to parse."""
    try:
        pattern_size(pattern)
    except (UnsupportedPattern, UsageError):
        return False
    return True


@cached(4_000_000)
def to_python(pattern: str) -> str:
    """The pattern in `re`'s syntax: `\\p{L}`, `(?<name>`, `[[:alpha:]]` and the like are rewritten.

    It is returned as it is if `re` takes it and reads its classes as Rust does.
    """
    REWRITTEN_PATTERN.check(len(pattern), "The pattern")
    is_python = compiles(pattern)
    if is_python and not _may_have_rust_class(pattern):
        return pattern
    return _rewrite(pattern, is_python, has_rust_classes=True)


def _rewrite(pattern: str, is_python: bool, *, has_rust_classes: bool) -> str:
    parts, in_class, at, length = list[str](), False, 0, 0
    while token := _TOKEN.match(pattern, at):
        check_time()
        text, at = token[0], token.end()
        if (
            has_rust_classes
            and not in_class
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
        REWRITTEN_PATTERN.check(length := length + len(text), "The pattern")
    return "".join(parts)


def _may_have_rust_class(pattern: str) -> bool:
    return re.search(r"\[[^\]\[]*+\[|&&|~~|--", re.sub(r"(?s)\\[^&~-]", "a", pattern)) is not None


def _members(ranges: Ranges) -> str:
    return "".join(f"\\U{low:08X}-\\U{high:08X}" for low, high in ranges)


def _rust_class(pattern: str, start: int, is_python: bool) -> tuple[str, int] | None:
    """The class at `start` and where it ends, if it has a POSIX class, a nested class or a set operation.

    `re` takes most of these without complaint, and reads `[[:upper:]]` as one of `[:uper` and then a `]`.
    """
    reader = _RustClassReader(pattern, start)
    try:
        ranges = reader.read()
    except UnsupportedPattern:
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

    def read(self, depth: int = 0) -> Ranges:
        if depth > NESTING.maximum:  # to `re` the inner brackets may be plain characters
            raise UnsupportedPattern("classes are nested too deeply")
        self._take(r"\[")
        negated = self._take(r"\^")
        ranges = self._union(depth)
        while operator := self._take(_SET_OPERATOR):
            other, self.is_rust = self._union(depth), True
            if operator[0] == "&&":
                ranges = difference(ranges, invert(other))
            else:
                ranges = difference(ranges, other) + (
                    difference(other, ranges) if operator[0] == "~~" else []
                )
        if not self._take(r"\]"):
            raise UnsupportedPattern("a class is not closed")
        return invert(ranges) if negated else invert(invert(ranges))

    def _union(self, depth: int) -> Ranges:
        ranges = set(self._item(depth))
        while not _END_OF_UNION.match(self._pattern, self.at):
            ranges.update(self._item(depth))
        return list(ranges)

    def _item(self, depth: int) -> Ranges:
        check_time()
        if posix := self._take(rf"\[:(\^?)({'|'.join(_POSIX)}):\]"):
            ranges, self.is_rust = _plain_class(_POSIX[posix[2]]), True
            return invert(ranges) if posix[1] else ranges
        if self._pattern.startswith("[", self.at):
            self.is_rust = True
            return self.read(depth + 1)
        item = self._take(rf"\\[dswDSW]|\\[pP](\{{[^}}]*\}}|\w)|{_CHARACTER}(-(?![-\]\[]){_CHARACTER})?")
        if item is None:
            raise UnsupportedPattern("a class is not closed")
        return _plain_class(f"\\{item[0]}" if item[0][0] in "^]" else item[0])

    def _take(self, expression: str) -> re.Match[str] | None:
        if found := re.compile(expression, re.DOTALL).match(self._pattern, self.at):
            self.at = found.end()
        return found


@functools.lru_cache(maxsize=256)
def _plain_class(members: str) -> Ranges:
    (node,), flags = parse(_rewrite(f"[{members}]", is_python=False, has_rust_classes=False))
    return code_points(str(node[0]), node[1], flags, lambda name, _: python_category(name, True))


@functools.lru_cache(maxsize=64)
def _named_property(name: str) -> Ranges:
    """What `\\p{name}` matches: a category, a script or any other property. Empty if it is unknown."""
    import regex

    escape = r"\P" if "!=" in name else r"\p"
    try:
        compiled = regex.compile(f"{escape}{{{name.replace('!=', '=')}}}+", cache_pattern=False)
    except regex.error:
        return []
    return [(run.start(), run.end() - 1) for run in compiled.finditer(all_characters())]
