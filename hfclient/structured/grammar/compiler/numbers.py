"""Ranges of JSON numbers, as terminals of a Lark grammar.

llguidance's own admit `1e999`, which is no float, and digits that round onto an excluded bound.
"""

import json
import math
import sys
from decimal import Decimal
from fractions import Fraction

from hfclient.structured.grammar.compiler.ir import Bound, Number

_WHOLE = "(0|[1-9][0-9]{0,39})"
_FRACTION = r"(\.[0-9]{1,40})?"
_EXPONENTS = range(-307, 308)
_LARGEST_STEP = 10_000


def constant(value: Fraction) -> str:
    """A pattern for the ways to write `value`."""
    if value.denominator > 1:
        return repr(float(value)).replace(".", r"\.")
    short = repr(float(value)) if 10**16 <= abs(value) <= sys.float_info.max else f"{value}.0"
    exact = Fraction(float(short)) == value  # or reading it as a float would change it
    return f"{value}|{short}".replace(".", r"\.").replace("+", r"\+") if exact else str(value)


def terminal(number: Number) -> str:
    """For the range. Of the step it knows only whether that is whole."""
    whole = number.step is not None and number.step.denominator == 1
    low, high = (bound if whole else _inward(bound) for bound in (number.low, number.high))
    zero = Bound(Fraction(0))
    mirrored = [bound and Bound(-bound.value, -bound.nudge) for bound in (high, low)]
    # JSON's -0 is left out.
    sides = [("", low, high), ('"-" ', max(mirrored[0] or zero, Bound(zero.value, 1)), mirrored[1])]
    options = []
    for sign, least, most in sides:
        least = max(least or zero, zero)
        if most is not None and least > most:
            continue
        parts = [f"/{_WHOLE}{'' if whole else _FRACTION}/"]
        parts += [f"/{_from(least)}/"] if least > zero else []
        parts += [f"~/{_from(Bound(most.value, most.nudge + 1))}/"] if most and most.value < 10**40 else []
        options.append(f"{sign}({' & '.join(parts)})")
        if not whole and (exponents := _exponents(least, most)):
            options.append(rf"{sign}/[1-9]{_FRACTION}[eE]({exponents})/")
    return " | ".join(options)


def stepped(number: Number) -> str | None:
    """A rule that llguidance builds for a step other than 1, if it can."""
    assert number.step is not None
    digits = _decimal(number.step).as_tuple()
    places = -min(0, int(digits.exponent))
    if number.step * 10**places > _LARGEST_STEP or places > 8:
        return None
    # Within 15 digits, a float keeps every digit as it was written.
    limit = Fraction(10 ** (15 - places))
    low, high = (
        max(number.low or Bound(-limit), Bound(-limit)),
        min(number.high or Bound(limit), Bound(limit)),
    )
    first, last = math.ceil(low.value / number.step), math.floor(high.value / number.step)
    first += Bound(first * number.step) < low
    last -= Bound(last * number.step) > high
    if first > last:
        return None
    kind = float if places else int
    schema = {
        "type": "number" if places else "integer",
        "minimum": kind(first * number.step),
        "maximum": kind(last * number.step),
        "multipleOf": kind(number.step),
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"


def _inward(bound: Bound | None) -> Bound | None:
    """An excluded bound becomes the next float, or 0.99999999999999999 would pass for less than 1."""
    if bound is None or not bound.nudge or not 0 < abs(bound.value) < 10**40:
        return bound
    return Bound(Fraction(repr(math.nextafter(float(bound.value), bound.nudge * math.inf))))


def _decimal(value: Fraction) -> Decimal:
    return Decimal(value.numerator) if value.denominator == 1 else Decimal(repr(float(value)))


def _from(bound: Bound) -> str:
    """A pattern for the unsigned decimals that reach `bound`, which is not negative."""
    whole, _, fraction = f"{_decimal(bound.value):f}".partition(".")
    options = [rf"[0-9]{{{len(whole) + 1},}}(\.[0-9]*)?"]
    for at, digit in enumerate(whole):
        if digit != "9":
            options.append(rf"{whole[:at]}[{int(digit) + 1}-9][0-9]{{{len(whole) - at - 1}}}(\.[0-9]*)?")
    for at, digit in enumerate(fraction[:41]):
        if digit != "9":
            options.append(rf"{whole}\.{fraction[:at]}[{int(digit) + 1}-9][0-9]*")
    options.append(rf"{whole}\.{fraction}{'0*[1-9]' if bound.nudge > 0 else ''}[0-9]*")
    return "|".join(options if fraction or bound.nudge > 0 else [*options, whole])


def _exponents(least: Bound, most: Bound | None) -> str:
    """A pattern for the powers of ten whose whole decade lies in the range."""
    first = _EXPONENTS[0] if not least.value else _decimal(least.value).adjusted() + 1
    last = _EXPONENTS[-1] if most is None else _decimal(most.value).adjusted() - 1 if most.value else -999
    powers = range(max(first, _EXPONENTS[0]), min(last, _EXPONENTS[-1]) + 1)
    sides = {
        "-": [-power for power in powers if power < 0],
        r"\+?": [power for power in powers if power >= 0],
    }
    return "|".join(f"{sign}0?({_any_of(sizes)})" for sign, sizes in sides.items() if sizes)


def _any_of(sizes: list[int]) -> str:
    units: dict[str, str] = {}
    for size in map(str, sizes):
        units[size[:-1]] = units.get(size[:-1], "") + size[-1]
    return "|".join(f"{tens}[{digits}]" for tens, digits in units.items())
