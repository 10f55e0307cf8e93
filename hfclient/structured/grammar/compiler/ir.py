"""What a schema comes down to: a few options, each of one JSON type, with no combinators left.

What stands inside an array or object is not unfolded. It is named by a `Key`, so recursion costs nothing.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from hfclient.structured.regex.ecma import for_python


class Not(NamedTuple):
    key: Key
    keyword: str
    """What to report if this cannot be enforced."""


Key: TypeAlias = tuple[int | Not, ...]
"""Schemas that all apply, by their numbers, and those that must not."""
ANYTHING: Key = ()
NOTHING: Key = (0,)

Scalar: TypeAlias = str | Fraction | tuple[bool | None]
"""`true`, `false` and `null` are boxed, because Python holds `True` equal to 1."""


def both(*keys: Key) -> Key:
    parts = tuple(dict.fromkeys(part for key in keys for part in key))
    return NOTHING if 0 in parts else parts


def matches(pattern: str, text: str) -> bool:
    return re.search(for_python(pattern), text) is not None


@dataclass(frozen=True, kw_only=True)
class Option:
    loose: frozenset[str] = frozenset()
    """Keywords that this option admits too much for."""
    minus: tuple[Not, ...] = ()
    """Still to be taken away. That is left for last, when the most is known."""


@dataclass(frozen=True)
class Values(Option):
    values: tuple[Scalar, ...]


@dataclass(frozen=True, kw_only=True)
class Sized(Option):
    least: int = 0
    most: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Text(Sized):
    patterns: tuple[str, ...] = ()
    banned_patterns: tuple[str, ...] = ()
    banned: tuple[str, ...] = ()

    def admits(self, value: Scalar) -> bool:
        return (
            isinstance(value, str)
            and self.least <= len(value) <= self.most
            and value not in self.banned
            and all(matches(pattern, value) for pattern in self.patterns)
            and not any(matches(pattern, value) for pattern in self.banned_patterns)
        )


class Bound(NamedTuple):
    value: Fraction
    nudge: int = 0
    """1 for just above the value and -1 for just below, so that bounds compare as tuples."""


@dataclass(frozen=True, kw_only=True)
class Number(Option):
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    """1 for integers."""

    def admits(self, value: Scalar) -> bool:
        return (
            isinstance(value, Fraction)
            and (self.low is None or self.low <= Bound(value))
            and (self.high is None or self.high >= Bound(value))
            and not (self.step and value % self.step)
        )


@dataclass(frozen=True, kw_only=True)
class Array(Sized):
    prefix: tuple[Key, ...] = ()
    rest: Key = ANYTHING

    def item(self, position: int) -> Key:
        return self.prefix[position] if position < len(self.prefix) else self.rest


class Others(NamedTuple):
    """What one schema says of the keys that it does not list."""

    patterns: tuple[tuple[str, Key], ...]
    otherwise: Key

    def given(self, matched: Iterable[str]) -> Key:
        found = [key for wanted in matched for pattern, key in self.patterns if pattern == wanted]
        return both(*found) if found else self.otherwise


@dataclass(frozen=True, kw_only=True)
class Object(Sized):
    members: Mapping[str, Key] = field(default_factory=dict)
    """In the order in which they are generated."""
    required: tuple[str, ...] = ()
    others: tuple[Others, ...] = ()
    names: Key = ANYTHING
    lists: tuple[tuple[str, ...], ...] = ()
    """The keys of each `properties` that went into it."""
    speaks_of_others: bool = False

    @property
    def patterns(self) -> list[str]:
        return list(dict.fromkeys(pattern for rule in self.others for pattern, _ in rule.patterns))

    @property
    def is_ordered(self) -> bool:
        """Whether the schema's author put the required keys in an order."""
        required = set(self.required)
        orders = [[name for name in names if name in required] for names in self.lists]
        whole = [order for order in orders if len(order) == len(required)]
        if not whole or any(order != whole[0] for order in whole):
            return False
        # Keys in alphabetical order, against that of `required`, were sorted by a program.
        return whole[0] == list(self.required) or any(list(names) != sorted(names) for names in self.lists)

    def member(self, name: str) -> Key:
        if name in self.members:
            return self.members[name]
        return self.other([pattern for pattern in self.patterns if matches(pattern, name)])

    def other(self, matched: list[str]) -> Key:
        """What an unlisted key holds if it matches just these patterns."""
        return both(*(rule.given(matched) for rule in self.others))


EVERY_OPTION: list[Option] = [Values(((None,), (True,), (False,))), Text(), Number(), Array(), Object()]
