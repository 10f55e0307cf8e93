"""Dates. All text here is folded and in lower case."""

# ruff: noqa: RUF001

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.conversion.locales import (
    EUROPEAN,
    GAP,
    LETTER,
    MARKS,
    MORE_EUROPEAN,
    any_of,
    cldr,
    fold,
    loaded,
    variants,
)

_PIVOT = 69  # as POSIX has it: 68 is 2068, and 69 is 1969
_ORDINAL = r"(?:st|nd|rd|th|er|\.?[º°ª]|:?e|-?го|\.)?"
_OF = rf"(?:{GAP}(?:day of|of|del?)(?=\s))?"
_YEAR = r"(?:\d{4}|'\d\d)(?![.:]?\d)"
# Two bare digits are a year only where they cannot be a count, an hour or the day of another date.
_SHORT_YEAR = (
    rf"(?<!, )\d\d(?!\w|%|[.:,/-]\d|(?:,| -) \d\d?(?![\d.:])| (?!at \d|um \d)[^\W\d]|,?{GAP}\d{{4}})"
)
_LAST_DAY = rf"\d\d?(?![.:]?\d)(?:st|nd|rd|th)?+(?!,?{GAP}\d{{4}})"
_CJK = rf"\d{{4}} ?[年년]{GAP}?\d\d? ?[月월]{GAP}?\d\d? ?[日号號일]"
_NUMERIC = "|".join(
    [
        *(
            rf"(?<!\d{mark})(?:\d{{4}}{sep}\d\d?{sep}\d\d?|\d\d?{sep}\d\d?{sep}(?:\d{{4}}|\d\d(?![:.]\d))"
            rf"|\d\d{sep}\d\d?{sep}\d(?![:.]\d))(?!{mark}?\d)"
            for mark, sep in (("[.]", "[.]"), ("/", f"{MARKS}/"), ("-", "-"))
        ),
        r"(?<!\d\.)(?:\d\d?\. ?\d\d?\. ?\d{4}|\d{4}\. ?\d\d?\. ?\d\d?|\d\d? / \d\d? / \d{4})(?![.:]?\d)",
    ]
)
_FIELD = re.compile(r"\d+")
_NAMELESS = re.compile(r"[\W\d年月日号號년월일]+")


class Calendar(NamedTuple):
    """How dates are written under one locale."""

    date: re.Pattern[str]
    month: re.Pattern[str]
    months: dict[str, set[int]]
    weekdays: set[str]
    order: str | None
    """Of the fields in a numeric date, such as "dmy"."""


def _own_forms(locale: str, month: str) -> tuple[list[str], list[str]]:
    """Patterns for the locale's dates with a named month, and for what may follow a date."""
    from babel.dates import tokenize_pattern

    forms, suffixes = [], []
    fields = {"y": r"\d{4}", "d": r"\d\d?", "M": rf"{month}\.?", "G": r"[^\s\d]{1,5}"}
    for width in ("short", "medium", "long"):
        pattern = cldr(locale).date_formats[width].pattern
        parts = [
            fields.get(value[0], "") if isinstance(value, tuple) else re.escape(fold(value, lower=True))
            for _, value in tokenize_pattern(pattern)
        ]
        if parts[-1] not in fields.values():
            suffixes.append(parts.pop())
        if pattern.startswith("yy. M. d"):  # elsewhere, this is more often a list
            forms.append(r"\d\d\. \d\d?\. \d\d?(?![.:]?\d)")
        elif "MMM" in pattern:
            forms.append("".join(parts) + r"(?![.:]?\d)")
    return list(dict.fromkeys(forms)), sorted(set(suffixes), key=len, reverse=True)


@loaded
def calendar(locale: str | None) -> Calendar:
    months: dict[str, set[int]] = defaultdict(set, sept={9})
    weekdays = {"tues", "thur", "thurs"}
    for language in ("en", locale) if locale else ("en", *EUROPEAN, *MORE_EUROPEAN):
        data, own = cldr(language), language in ("en", locale)
        if data.language == "de":
            months.update(mrz={3}, maerz={3}, jänner={1})
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated") if own or language in EUROPEAN else ("wide",):
                for number, name in data.months[context][width].items():
                    for variant in variants(name):
                        if not variant[0].isdecimal():
                            months[variant].add(number)
                if own or width == "wide":
                    weekdays.update(*map(variants, data.days[context][width].values()))
    month, weekday = any_of(months), any_of(weekdays)
    own_forms, suffixes = _own_forms(locale, month) if locale else ([], [])
    named = [
        rf"(?<!\d[.:])\d\d?(?:(?P<dash>[-/])|{_ORDINAL}{_OF}{GAP}?){month}\.?"
        rf"(?(dash)[-/](?:\d{{4}}|\d\d(?![.:]\d))(?!\d)|,?{_OF}(?:{GAP}?{_YEAR}| ?{_SHORT_YEAR}))",
        rf"(?<!{LETTER}){month}(?:\.?{GAP}?(?:the )?\d\d?{_ORDINAL}(?: ?,{GAP}?|{_OF}{GAP}){_YEAR}"
        r"|[-/]\d\d?[-/]\d{4}(?!\d))",
        rf"\d{{4}}(?:\.? |[-/]){month}\.?[-/ ]{_LAST_DAY}",
        *own_forms,
    ]
    suffix = "|".join([r" ?(?:года|року|[грr]\.)", *suffixes])
    pattern = (
        rf"(?=\w)(?:(?=\D)(?<!{LETTER}){weekday}\.?[,\uff0c]?{GAP}(?:(?:the|den|le|el) )?)?"
        rf"(?P<date>(?<!\d)(?:(?=\d)(?:{_NUMERIC}|{_CJK})|(?<![a-z])(?:{'|'.join(named)})))(?:{suffix})?"
    )
    order = None
    if locale:
        fields = re.sub("'.*?'", "", cldr(locale).date_formats["short"].pattern)
        order = "".join(dict.fromkeys(re.findall("[dmy]", fields.lower())))
    return Calendar(re.compile(pattern), re.compile(month), months, weekdays, order)


def _date(year: str, month: int, day: str, earliest: int) -> date | None:
    number = int(year)
    if len(year) == 2:
        number += 1900 if number >= _PIVOT else 2000
    # Years outside these are those of the Islamic, Persian and Buddhist calendars, or no years at all.
    elif len(year) != 4 or (earliest and not earliest <= number < 2400 and number != 9999):
        return None
    try:
        return date(number, month, int(day))
    except ValueError:
        return None


def _by_order(written: str) -> dict[str, date]:
    """What a date in digits means under each order of its fields."""
    first, second, third = _FIELD.findall(written)
    earliest = 0 if len(written) == 10 and written[4::3] == "--" else 1500
    values = {"ymd": _date(first, int(second), third, earliest) if len(third) < 3 else None}
    if len(first) < 3:
        values["dmy"] = _date(third, int(second), first, earliest)
        values["mdy"] = _date(third, int(first), second, earliest)
    return {order: value for order, value in values.items() if value}


def read(passage: str, locale: str | None) -> tuple[date, ...]:
    names = calendar(locale)
    match = names.date.fullmatch(passage)
    if match is None:
        return ()
    written = match["date"]
    # There a short year is more likely of the Buddhist or the Persian calendar.
    if locale and locale.partition("_")[0] in ("th", "fa") and not re.search(r"\d{4}", written):
        return ()
    if _NAMELESS.fullmatch(written) and len(fields := _FIELD.findall(written)) == 3:
        values = _by_order(written)
        if names.order in values:
            return (values[names.order],)
        # Those who put a short year first also pad the month and the day.
        if len(fields[0]) == 2 and (len(fields[1] + fields[2]) < 4 or (names.order and len(values) > 1)):
            values.pop("ymd", None)
        return tuple(sorted(set(values.values())))
    name = max(names.month.finditer(written), key=lambda one: len(one[0]), default=None)
    if name is None:
        return ()
    fields = _FIELD.findall(f"{written[: name.start()]} {written[name.end() :]}")
    if len(fields) != 2:
        return ()
    year, day = fields if len(fields[0]) == 4 else fields[::-1]
    return tuple(value for month in sorted(names.months[name[0]]) if (value := _date(year, month, day, 1000)))


def forms(text: str, locale: str | None) -> Iterator[list[tuple[int, int]]]:
    """The spans of each date, with and without its weekday and its suffix. The first is the longest."""
    for match in calendar(locale).date.finditer(text):
        check_time()
        whole, core = match.span(), match.span("date")
        if whole == core:
            yield [whole]
        else:
            yield list(dict.fromkeys([whole, (whole[0], core[1]), (core[0], whole[1]), core]))


def spans(text: str, locale: str | None) -> Iterator[tuple[int, int]]:
    return itertools.chain.from_iterable(forms(text, locale))


def _numeric(passage: str) -> tuple[str, dict[str, date]]:
    """The separator of the date in digits that a passage holds, and its meanings."""
    match = re.search(rf"(?<!\d)(?:{_NUMERIC})", passage)
    if match is None:
        return "", {}
    return re.findall("[./-]", match[0])[0], _by_order(match[0])


def _day(value: date) -> date:
    return date(value.year, value.month, value.day)


def likeliest(options: Sequence[date], passage: str, clear: Sequence[tuple[str, date]]) -> date:
    separator, meanings = _numeric(passage)
    alike: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for written, value in clear:
        check_time()
        mark, values = _numeric(written)
        if not re.search(r"\d{4}[./-] ?\d", written):  # ISO's order says nothing of the others
            (alike if mark == separator else others).update(
                order for order in values if values[order] == _day(value)
            )
    convention = ("mdy", "dmy", "ymd") if separator == "/" else ("dmy", "mdy", "ymd")
    for order in sorted(convention, key=lambda order: (-alike[order], -others[order])):
        for option in options:
            if _day(option) == meanings.get(order):
                return option
    return options[0]
