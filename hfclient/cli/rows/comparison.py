"""Whether an answer's value is the one that a label gives. The value's type says how the label is read."""

import datetime
import re
import unicodedata
from decimal import Decimal
from typing import Any

import pydantic_core

from hfclient.batch.cells import to_text
from hfclient.structured.conversion import Kind, readings

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,4})?")
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# A JSON Schema's dates and times arrive as text.
_MOMENTS: list[tuple[Kind, re.Pattern[str], Any]] = [
    ("date", re.compile(r"\d{4}-\d\d-\d\d"), datetime.date),
    ("datetime", re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d.*"), datetime.datetime),
    ("time", re.compile(r"\d\d:\d\d:\d\d.*"), datetime.time),
]


class TwoReadings(Exception):
    """A label such as 03/04/2025, of which one reading is the value."""


def is_same(label: Any, value: Any, locale: str | None) -> bool:
    """`locale` comes from `check_locale`."""
    if label is None or value is None:
        return label is value
    if isinstance(value, dict) and isinstance(label, dict):
        return all(is_same(label.get(key), value.get(key), locale) for key in {*label, *value})
    if isinstance(value, list | tuple) and isinstance(label, list):
        return len(label) == len(value) and all(
            is_same(*pair, locale) for pair in zip(label, value, strict=True)
        )
    if isinstance(value, set | frozenset) and isinstance(label, list):
        return len(label) == len(value) and all(
            any(is_same(one, item, locale) for one in label) for item in value
        )
    if not isinstance(value, Decimal):
        value = pydantic_core.to_jsonable_python(value, fallback=str)  # an enum, a date, a UUID
    text = to_text(label).strip()
    if isinstance(value, bool):
        return _BOOLEANS.get(text.casefold()) is value
    if isinstance(value, int | float | Decimal):
        plain = [Decimal(text)] if _NUMBER.fullmatch(text) else []
        is_written = isinstance(label, str) and (locale or not plain)
        written = readings("number", text, locale) if is_written else []
        return _is_reading(Decimal(str(value)), [*written] or plain, text)
    shown = to_text(value).strip()
    if _fold(text) == _fold(shown):
        return True
    if not isinstance(label, str):  # a workbook stores the option "1.0" as 1
        return bool(_NUMBER.fullmatch(text) and _NUMBER.fullmatch(shown)) and Decimal(text) == Decimal(shown)
    for kind, pattern, moment in _MOMENTS:
        if pattern.fullmatch(shown) and (found := _from_iso(moment, shown)) is not None:
            exact = _from_iso(moment, text)
            return (
                found == exact
                if exact is not None
                else _is_reading(found, [*readings(kind, text, locale)], text)
            )
    return False


def _is_reading(value: Any, candidates: list[Any], text: str) -> bool:
    if len(candidates) > 1 and value in candidates:
        raise TwoReadings(text[:50])
    return value in candidates


def _from_iso(moment: Any, text: str) -> Any:
    try:
        return moment.fromisoformat(text)
    except ValueError:
        return None


def _fold(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
