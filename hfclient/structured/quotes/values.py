"""Between the dates and numbers of a source and the variants of a schema."""

import operator
from datetime import UTC, date, datetime, time
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

from hfclient.isolation import check_time
from hfclient.structured.conversion import Kind, Value
from hfclient.structured.grammar.ir import NumberVariant, StringVariant
from hfclient.structured.quotes.source import Source
from hfclient.structured.regex.string_formats import GENERATED

Leaf: TypeAlias = StringVariant | NumberVariant

_ZONES = ("", "-any", "-local")
TIME_PATTERNS: dict[str, Kind] = {
    GENERATED["date"]: "date",
    **{GENERATED[f"time{zone}"]: "time" for zone in _ZONES},
    **{GENERATED[f"date-time{zone}"]: "datetime" for zone in _ZONES},
}

TIME_READERS: dict[Kind, Any] = {
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
}
_LOCAL = {GENERATED["time-local"], GENERATED["date-time-local"]}


def kind_of(leaf: Leaf) -> Kind | None:
    """What a quoted leaf's passage is converted to; `None` for text."""
    if isinstance(leaf, NumberVariant) or leaf.quoted == "decimal":
        return "number"
    return next((TIME_PATTERNS[pattern] for pattern in leaf.patterns if pattern in TIME_PATTERNS), None)


def of_type(leaf: Leaf, readings: tuple[Value, ...]) -> tuple[Value, ...]:
    """An integer is not written with three decimal places, so "1,000" is a thousand. "12.00" is 12."""
    if not is_integer(leaf):
        return readings
    whole = [one for one in readings if isinstance(one, Decimal) and one == one.to_integral_value()]
    return tuple(one for one in whole if "." not in canonical(one)) or tuple(whole)


def is_integer(leaf: Leaf) -> bool:
    return isinstance(leaf, NumberVariant) and leaf.step is not None and leaf.step.denominator == 1


def canonical(value: Value) -> str:
    return f"{value:f}" if isinstance(value, Decimal) else value.isoformat()


def to_json(leaf: Leaf, value: Value) -> str:
    if isinstance(value, Decimal) and isinstance(leaf, NumberVariant):
        return str(int(value)) if is_integer(leaf) else canonical(value)
    return f'"{canonical(value)}"'


def fits(leaf: Leaf, value: Value) -> bool:
    """Whether a converted value is within the leaf's bounds."""
    if isinstance(leaf, NumberVariant):
        return isinstance(value, Decimal) and leaf.admits(Fraction(value))
    if isinstance(value, Decimal):
        return leaf.admits(canonical(value))
    if getattr(value, "tzinfo", None) is not None and not _LOCAL.isdisjoint(leaf.patterns):
        return False
    return all(_is_within(value, keyword, limit) for keyword, limit in leaf.time_bounds)


def _is_within(value: date | time, keyword: str, limit: str) -> bool:
    compare: Any = operator.ge if keyword == "formatMinimum" else operator.le
    try:
        if limit != "now":
            return bool(compare(value, type(value).fromisoformat(limit)))
        if isinstance(value, datetime):
            return bool(compare(value.astimezone(UTC), datetime.now(UTC)))
        return bool(compare(value, date.today()))
    except (TypeError, ValueError, OverflowError, OSError):  # only one has a zone, so validation decides
        return True


def convertible(leaf: Leaf, kind: Kind, source: Source) -> dict[str, int]:
    """The passages that may mean a value of the leaf, each with its number of readings."""
    readings = {source.text[one.start : one.end]: one.readings for one in source.mentions(kind)}
    passages = {}
    for passage, values in readings.items():
        check_time()
        if any(fits(leaf, value) for value in of_type(leaf, values)):
            passages[passage] = len(of_type(leaf, values))
    return passages
