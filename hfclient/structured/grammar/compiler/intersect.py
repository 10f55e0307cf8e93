"""What two options have in common."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

from hfclient.structured.grammar.compiler.ir import (
    Array,
    Bound,
    Number,
    Object,
    Option,
    Scalar,
    Sized,
    Text,
    Values,
    both,
)

_T = TypeVar("_T")


def meet(a: Option, b: Option) -> Option | None:
    """`None` if that is plainly nothing. Keys keep the order of `a`, then of `b`."""
    if isinstance(a, Values):
        found: Option = Values(admitted(a, b))
    elif isinstance(b, Values):
        found = Values(admitted(b, a))
    elif type(a) is type(b):
        found = replace(a, **_narrowed(a, b))
    else:
        return None
    if is_void(found):
        return None
    if a.loose or b.loose or a.minus or b.minus:
        return replace(found, loose=a.loose | b.loose, minus=_joined(a.minus, b.minus))
    return found


def admitted(values: Values, by: Option) -> tuple[Scalar, ...]:
    if isinstance(by, Values):
        known = set(by.values)
        return tuple(value for value in values.values if value in known)
    return tuple(filter(by.admits, values.values)) if isinstance(by, Text | Number) else ()


def is_void(option: Option) -> bool:
    """Whether its own bounds leave no value."""
    match option:
        case Values():
            return not option.values
        case Number(low=Bound() as low, high=Bound() as high, step=step):
            if not step:
                return low > high
            first = math.ceil(low.value / step) * step
            return Bound(first if Bound(first) >= low else first + step) > high
        case Object() if len(option.required) > option.most:
            return True
        case Text() if set(option.patterns) & set(option.banned_patterns):
            return True
    return isinstance(option, Sized) and option.least > option.most


def _narrowed(a: Option, b: Option) -> dict[str, Any]:
    if isinstance(a, Number) and isinstance(b, Number):
        return {
            "low": max(filter(None, (a.low, b.low)), default=None),
            "high": min(filter(None, (a.high, b.high)), default=None),
            "step": common_step(a.step, b.step),
        }
    assert isinstance(a, Sized)
    assert isinstance(b, Sized)
    fields: dict[str, Any] = {"least": max(a.least, b.least), "most": min(a.most, b.most)}
    if isinstance(a, Text) and isinstance(b, Text):
        fields["patterns"] = _joined(a.patterns, b.patterns)
        fields["banned_patterns"] = _joined(a.banned_patterns, b.banned_patterns)
        fields["banned"] = _joined(a.banned, b.banned)
    elif isinstance(a, Array) and isinstance(b, Array):
        length = max(len(a.prefix), len(b.prefix))
        fields["prefix"] = tuple(both(a.item(at), b.item(at)) for at in range(length))
        fields["rest"] = both(a.rest, b.rest)
    elif isinstance(a, Object) and isinstance(b, Object):
        fields["members"] = {
            name: both(a.member(name), b.member(name)) for name in {**a.members, **b.members}
        }
        fields["required"] = _joined(a.required, b.required)
        fields["others"] = _joined(a.others, b.others)
        fields["names"] = both(a.names, b.names)
        fields["lists"] = _joined(a.lists, b.lists)
        fields["speaks_of_others"] = a.speaks_of_others or b.speaks_of_others
    return fields


def common_step(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    if not (a and b):
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _joined(a: tuple[_T, ...], b: tuple[_T, ...]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b
