"""What is left of one option without another: a piece for each rule of the other that a value may break."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from hfclient.structured.grammar.compiler.intersect import admitted, is_void, meet
from hfclient.structured.grammar.compiler.ir import (
    ANYTHING,
    NOTHING,
    Array,
    Bound,
    Key,
    Not,
    Number,
    Object,
    Option,
    Sized,
    Text,
    Values,
    both,
)


class TooHard(Exception):
    """A grammar cannot say it, or not briefly."""


def subtract(a: Option, b: Option, keyword: str) -> list[Option]:
    """`a` and `b` overlap. The pieces may overlap too."""
    if b.loose:  # taking away too much would lose valid values
        raise TooHard
    if isinstance(a, Values):
        gone = set(admitted(a, b))
        pieces: list[Option | None] = [replace(a, values=tuple(v for v in a.values if v not in gone))]
    elif isinstance(b, Values):
        pieces = [meet(a, rest) for rest in _all_but(a, b)]
    else:
        pieces = list(_breaches(a, b, keyword))
    return [piece for piece in pieces if piece is not None and not is_void(piece)]


def _all_but(a: Option, b: Values) -> list[Option]:
    if isinstance(a, Text):
        return [Text(banned=tuple(value for value in b.values if isinstance(value, str)))]
    points = sorted(value for value in b.values if isinstance(value, Fraction))
    lows, highs = [None, *(Bound(at, 1) for at in points)], [*(Bound(at, -1) for at in points), None]
    return [Number(low=low, high=high) for low, high in zip(lows, highs, strict=True)]


def _breaches(a: Option, b: Option, keyword: str) -> Iterator[Option | None]:
    if isinstance(a, Sized) and isinstance(b, Sized):
        yield replace(a, most=min(a.most, b.least - 1))
        if b.most < math.inf:
            yield replace(a, least=max(a.least, int(b.most) + 1))
    if isinstance(a, Number) and isinstance(b, Number):
        if b.step and not (a.step and a.step % b.step == 0):
            raise TooHard
        yield b.low and meet(a, Number(high=Bound(b.low.value, b.low.nudge - 1)))
        yield b.high and meet(a, Number(low=Bound(b.high.value, b.high.nudge + 1)))
    elif isinstance(a, Text) and isinstance(b, Text):
        yield from (meet(a, Text(banned_patterns=(pattern,))) for pattern in b.patterns)
        yield from (meet(a, Text(patterns=(pattern,))) for pattern in b.banned_patterns)
        yield meet(a, Values(b.banned))
    elif isinstance(a, Array) and isinstance(b, Array):
        length = max(len(a.prefix), len(b.prefix))
        if a.most > length and not _implies(a.rest, b.rest):
            raise TooHard  # some item, anywhere
        for at in range(length):
            if not _implies(a.item(at), b.item(at)):
                yield meet(a, Array(prefix=(*[ANYTHING] * at, _negated(b.item(at), keyword)), least=at + 1))
    elif isinstance(a, Object) and isinstance(b, Object):
        yield from _object_breaches(a, b, keyword)


def _object_breaches(a: Object, b: Object, keyword: str) -> Iterator[Option]:
    closed = not a.patterns and a.other([]) == NOTHING
    if not _implies(a.names, b.names) or not (closed or set(b.others) <= set(a.others)):
        raise TooHard  # some key, with any name
    for name in b.required:
        if name not in a.required:
            yield replace(a, members={**a.members, name: NOTHING})
    for name in {**a.members, **b.members}:
        if not _implies(a.member(name), b.member(name)):
            wrong = both(a.member(name), _negated(b.member(name), keyword))
            required = a.required if name in a.required else (*a.required, name)
            yield replace(a, members={**a.members, name: wrong}, required=required)


def _implies(a: Key, b: Key) -> bool:
    return a == NOTHING or set(b) <= set(a)


def _negated(key: Key, keyword: str) -> Key:
    if any(isinstance(part, Not) for part in key):  # under recursion, such keys would nest without end
        raise TooHard
    return ANYTHING if key == NOTHING else (Not(key, keyword),)
