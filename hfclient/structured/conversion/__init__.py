"""Dates, times and numbers as people write them.

Each kind has a module with two functions. `spans` finds the passages of a text, and alone looks at what
surrounds them. `read` gives every value that one passage may mean. Names and conventions are CLDR's, through
Babel, which is imported on first use.
"""

from collections.abc import Callable, Sequence
from datetime import date, datetime, time
from decimal import Decimal
from typing import Literal, NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.conversion import dates, numbers, times
from hfclient.structured.conversion.locales import check_locale, fold
from hfclient.structured.conversion.spellings import DATE, DATETIME, TIME, ZONE

__all__ = [
    "SPELLINGS",
    "ZONE",
    "Kind",
    "Mention",
    "Value",
    "check_locale",
    "likeliest",
    "mentions",
    "readings",
]

Kind = Literal["number", "date", "time", "datetime"]
Value = Decimal | date | time | datetime

SPELLINGS: dict[Kind, str] = {"date": DATE, "time": TIME, "datetime": DATETIME}
"""Patterns for grammars. Whatever matches one has a reading under any locale."""

_LONGEST_PASSAGE = 200
_SPANS = {"number": numbers.spans, "date": dates.spans, "time": times.spans, "datetime": times.dated_spans}
_READ: dict[Kind, Callable[[str, str | None], tuple[Value, ...]]] = {
    "number": numbers.read,
    "date": dates.read,
    "time": times.read,
    "datetime": times.read_dated,
}


class Mention(NamedTuple):
    """A passage of a text, and every value that it may mean."""

    start: int
    end: int
    readings: tuple[Value, ...]


def readings(kind: Kind, passage: str, locale: str | None) -> tuple[Value, ...]:
    """Every distinct value that the whole passage may mean. `locale` comes from `check_locale`."""
    if len(passage) > _LONGEST_PASSAGE:
        return ()
    return _READ[kind](fold(passage, lower=kind != "number"), locale)


def mentions(kind: Kind, text: str, locale: str | None) -> list[Mention]:
    """The passages that have readings, by position. Longer and shorter forms of one mention overlap."""
    text, read = fold(text, lower=kind != "number"), _READ[kind]
    known: dict[str, tuple[Value, ...]] = {}
    found = []
    for start, end in sorted(_SPANS[kind](text, locale)):
        passage = text[start:end]
        values = known.get(passage)
        if values is None:
            check_time()
            values = known[passage] = read(passage, locale) if end - start <= _LONGEST_PASSAGE else ()
        if values:
            found.append(Mention(start, end, values))
    return found


def likeliest(
    kind: Kind, options: tuple[Value, ...], passage: str, found: Sequence[Mention], text: str
) -> Value:
    """A choice among the readings of `passage`, for a field that may not raise.

    It follows the style of the mentions in `text` that have one reading, and else convention.
    """
    if len(options) == 1 or kind == "time":
        return options[0]
    clear = [(text[one.start : one.end], one.readings[0]) for one in found if len(one.readings) == 1]
    if passage not in text:  # the model respelled a value, so the text's style says little
        values = {value for _, value in clear}
        if len(stated := [option for option in options if option in values]) == 1:
            return stated[0]
    if kind == "number":
        return numbers.likeliest(
            [option for option in options if isinstance(option, Decimal)],
            fold(passage),
            [fold(written) for written, _ in clear],
        )
    return dates.likeliest(
        [option for option in options if isinstance(option, date)],
        fold(passage),
        [(fold(written), value) for written, value in clear if isinstance(value, date)],
    )
