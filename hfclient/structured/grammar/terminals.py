"""JSON's scalars, as terminals of a Lark grammar.

Each character of a string has one canonical escape, so terminals can be intersected (`&`) and negated (`~`).
llguidance's own numbers admit `1e999`, which overflows a float, and digits that round onto an excluded bound.
"""

import functools
import json
import math
import sys
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from hfclient.isolation import check_time, isolate, uncounted
from hfclient.structured.caching import cached
from hfclient.structured.grammar import ir
from hfclient.structured.grammar.ir import Bound
from hfclient.structured.grammar.measures import COMPILED_SCHEMA
from hfclient.structured.regex.string_formats import GENERATED
from hfclient.structured.regex.translation import JSON_CHARACTER, Translation, json_string_terminal

_MAX_COUNTED = 10**7  # no context window holds more characters, so a greater limit is treated as none
_INTEGER = "(0|[1-9][0-9]{0,39})"
_FRACTION = r"(\.[0-9]{1,40})?"
_MAX_EXPONENT = 307
_MAX_STEP = 10_000
# llguidance cannot be interrupted, and its fuel allows about half a second. Past these, it runs in a worker.
_MAX_INLINE_INTERSECTIONS = 8
_MAX_INLINE_TERMINAL = 100_000  # characters
_MAX_INLINE_PATTERNS = 1_000
_FORMATS = frozenset(GENERATED.values())


def constants(values: Iterable[ir.Scalar]) -> str:
    return " | ".join(map(_constant, values))


def _constant(value: ir.Scalar) -> str:
    check_time()
    if isinstance(value, tuple):
        return f'"{json.dumps(value[0])}"'
    if isinstance(value, str):
        # Half of a surrogate pair can only be written as an escape.
        quoted = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
        return json.dumps(quoted, ensure_ascii=False).replace("\x7f", r"\u007f")
    if value.denominator > 1:
        return f"/{float(value)!r}/".replace(".", r"\.")
    short = repr(float(value)) if 10**16 <= abs(value) <= sys.float_info.max else f"{value}.0"
    exact = float(short) == value  # or reading it as a float would change it
    return f"/{value}|{short}/".replace(".", r"\.").replace("+", r"\+") if exact else f"/{value}/"


def string(variant: ir.StringVariant) -> Translation:
    """The terminal for a string variant. It may match nothing: see `is_empty_string`."""
    parts = []
    if variant.min_size or variant.max_size < _MAX_COUNTED or not variant.patterns:
        limit = int(variant.max_size) if variant.max_size < _MAX_COUNTED else ""
        parts.append(f'/"{JSON_CHARACTER}{{{min(variant.min_size, _MAX_COUNTED)},{limit}}}"/')
    wanted, unwanted = (
        _translated(variant.patterns, wide=False),
        _translated(variant.excluded_patterns, wide=True),
    )
    parts += [one.expression for one in wanted]
    parts += [f"~({one.expression})" for one in unwanted if one.exact]
    if variant.excluded:
        parts.append(f"~({constants(variant.excluded)})")
    return Translation(" & ".join(parts), all(one.exact for one in wanted + unwanted))


def _translated(patterns: Iterable[str], *, wide: bool) -> list[Translation]:
    found, length = [], 0
    for pattern in patterns:
        found.append(json_string_terminal(pattern, wide=wide))
        COMPILED_SCHEMA.check(length := length + len(found[-1].expression), "The schema")
    return found


def is_empty_string(variant: ir.Variant) -> bool:
    """Whether it is a string variant that matches nothing. Always false if llguidance is not installed."""
    if not isinstance(variant, ir.StringVariant):
        return False
    restricted = variant.patterns or variant.excluded_patterns or (variant.excluded and not variant.max_size)
    return bool(restricted) and admits_any(variant) is False


def admits_any(variant: ir.StringVariant) -> bool | None:
    """Whether its terminal admits any text; `None` if llguidance finds it too costly."""
    check_time()
    expression = string(variant).expression
    if is_costly(variant, expression):
        isolate()
    return _admits_any(expression)


def is_costly(variant: ir.StringVariant, expression: str) -> bool:
    """Whether llguidance may try the variant's terminal only in a worker."""
    patterns = [one for one in (*variant.patterns, *variant.excluded_patterns) if one not in _FORMATS]
    is_long = len(expression) > _MAX_INLINE_TERMINAL or sum(map(len, patterns)) > _MAX_INLINE_PATTERNS
    return is_long or expression.count(" & ") > _MAX_INLINE_INTERSECTIONS


@cached(8_000_000)
def _admits_any(expression: str) -> bool | None:
    if (llguidance := _llguidance()) is None:
        return True
    # The other alternative makes an empty terminal show in the mask, and not as an error.
    matcher = llguidance.LLMatcher(
        _byte_tokenizer(llguidance), f'start: "a" | T\nT: {expression}', log_level=0
    )
    mask = matcher.compute_logit_bias()
    return None if matcher.is_error() else bool(mask[ord('"')])


@functools.cache
def _llguidance() -> Any:
    with uncounted():
        try:
            import llguidance
        except ImportError:
            return None
    return llguidance


@functools.cache
def _byte_tokenizer(llguidance: Any) -> Any:
    return llguidance.LLTokenizer("byte")


def number(variant: ir.NumberVariant) -> str:
    """The terminal for the variant's range. A whole step gives integers, and is not otherwise enforced."""
    integer = variant.step is not None and variant.step.denominator == 1
    low, high = (bound if integer else _inclusive(bound) for bound in (variant.low, variant.high))
    zero = Bound(Fraction(0))
    mirrored = [bound and Bound(-bound.value, -bound.offset) for bound in (high, low)]
    # Each sign has a range of magnitudes. JSON's -0 is left out.
    positive = "", max(low or zero, zero), high
    negative = '"-" ', max(mirrored[0] or zero, Bound(zero.value, 1)), mirrored[1]
    alternatives = []
    for sign, start, end in positive, negative:
        if end is not None and start > end:
            continue
        parts = [f"/{_INTEGER}{'' if integer else _FRACTION}/"]
        if start > zero:
            parts.append(f"/{_at_least(start)}/")
        if end and end.value < 10**40:
            parts.append(f"~/{_at_least(Bound(end.value, end.offset + 1))}/")
        alternatives.append(f"{sign}({' & '.join(parts)})")
        if not integer and (exponents := _exponents(start, end)):
            alternatives.append(rf"{sign}/[1-9]{_FRACTION}[eE]({exponents})/")
    return " | ".join(alternatives)


def multiple_of(step: Fraction, low: Bound | None, high: Bound | None) -> str | None:
    """A rule that llguidance builds for a step other than 1, if it can."""
    places = -min(0, int(_decimal(step).as_tuple().exponent))
    if step * 10**places > _MAX_STEP or places > 8:
        return None
    # Within 15 digits, a float keeps every digit as it was written.
    floor, ceiling = (Bound(Fraction(sign * 10 ** (15 - places))) for sign in (-1, 1))
    if not (factors := ir.multiples(step, max(low or floor, floor), min(high or ceiling, ceiling))):
        return None
    convert = float if places else int
    schema = {
        "type": "number" if places else "integer",
        "minimum": convert(factors[0] * step),
        "maximum": convert(factors[-1] * step),
        "multipleOf": convert(step),
        "x-guidance": {"whitespace_flexible": False},
    }
    return f"%json {json.dumps(schema)}"


def _inclusive(bound: Bound | None) -> Bound | None:
    """An exclusive bound becomes the next float, or 0.99999999999999999 would pass for less than 1."""
    if bound is None or not bound.offset or not 0 < abs(bound.value) < 10**40:
        return bound
    return Bound(Fraction(repr(math.nextafter(float(bound.value), bound.offset * math.inf))))


def _decimal(value: Fraction) -> Decimal:
    return Decimal(value.numerator) if value.denominator == 1 else Decimal(repr(float(value)))


def _at_least(bound: Bound) -> str:
    """A pattern for the unsigned decimals from `bound` upwards. `bound` is not negative."""
    whole, _, fraction = f"{_decimal(bound.value):f}".partition(".")
    branches = [rf"[0-9]{{{len(whole) + 1},}}(\.[0-9]*)?"]
    for at, digit in enumerate(whole):
        if digit != "9":
            branches.append(rf"{whole[:at]}[{int(digit) + 1}-9][0-9]{{{len(whole) - at - 1}}}(\.[0-9]*)?")
    for at, digit in enumerate(fraction[:41]):
        if digit != "9":
            branches.append(rf"{whole}\.{fraction[:at]}[{int(digit) + 1}-9][0-9]*")
    branches.append(rf"{whole}\.{fraction}{'0*[1-9]' if bound.offset > 0 else ''}[0-9]*")
    return "|".join(branches if fraction or bound.offset > 0 else [*branches, whole])


def _exponents(start: Bound, end: Bound | None) -> str:
    """A pattern for the exponents at which every number in scientific notation lies in the range."""
    if end and not end.value:
        return ""
    first = _decimal(start.value).adjusted() + 1 if start.value else -_MAX_EXPONENT
    last = _decimal(end.value).adjusted() - 1 if end else _MAX_EXPONENT
    powers = range(max(first, -_MAX_EXPONENT), min(last, _MAX_EXPONENT) + 1)
    by_sign = {"-": [-n for n in powers if n < 0], r"\+?": [n for n in powers if n >= 0]}
    return "|".join(f"{sign}0?({_any_of(numbers)})" for sign, numbers in by_sign.items() if numbers)


def _any_of(numbers: list[int]) -> str:
    units: dict[str, str] = {}
    for digits in map(str, numbers):
        units[digits[:-1]] = units.get(digits[:-1], "") + digits[-1]
    return "|".join(f"{tens}[{digits}]" for tens, digits in units.items())
