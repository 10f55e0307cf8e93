"""Times of day, alone and with a date. All text here is folded and in lower case."""

# ruff: noqa: RUF001

import itertools
import re
from collections.abc import Iterator
from datetime import datetime, time, timedelta, timezone
from typing import NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.conversion import dates
from hfclient.structured.conversion.locales import EUROPEAN, GAP, LETTER, any_of, cldr, fold, loaded, variants

_Span = tuple[int, int]

# The first hour of the twelve in which each of CLDR's day periods puts a time.
_PERIODS = {"am": 0, "morning": 1, "noon": 6, "pm": 12, "afternoon": 11, "evening": 15, "night": 18}
_PERIODS["midnight"] = _PERIODS["night"]
_MERIDIEMS = ("{}m", "{}.m", "{}.m.", "{}. m", "{}. m.")

_CLOCK = (
    # Not the tail of a number, or the offset of a zone's name as in UTC-05:00.
    r"(?<![\d+])(?<!\d[.:])(?<!(?<!\d )(?<![\dm])(?<!\d [ap]m )(?:utc|gmt)-)(?P<hour>\d\d?)"
    r"(?::\d\d(?::\d\d(?:\.\d{1,9}|,\d{3}(?![.,]?\d))?)?"  # 14:30:05.25
    r"|(?<!\d,\d)(?<!\d,\d\d)(?:"
    r" ?(?:h|uhr) ?\d\d(?![.,:/]?\d|-\d\d-|\.? [^\W\d]+ \d{4})(?: ?min)?"  # 14h30, unless a date follows
    r"| ?[時时点點시](?![間间간])(?: ?\d\d? ?[分분](?: ?\d\d? ?[秒초])?| ?[半반])?+(?![\d一二三四五十])"
    r"|(?P<bare>(?:\.\d\d){0,2})(?![.:]?\d)))(?![.:]\d|(?<=\d)\d)"  # 2 or 2.30
    rf"(?P<word> ?(?:uhr|uur|heures?|h|o'clock)(?!{LETTER}|\d))?"
)
_OFFSET = r"(?:[+-]\d\d:\d\d|\+[01]\d{3}|-[01]\d(?:00|30|45))"
_ZONE = (
    rf"(?:{GAP}?(?P<paren>\()?(?:utc|gmt)"
    rf"(?:(?: ?{_OFFSET}|(?: ?\+ ?| ?-)\d\d?(?:[:.]\d\d)?)(?![\d:]*(?: ?[ap]m)? ?(?:utc|gmt)))?+(?(paren)\))"
    rf"|z| ?{_OFFSET}| ?\({_OFFSET}\)|(?:(?<=:\d\d:\d\d)|(?<=\d{{3}}))-\d\d|\+\d\d)(?!{LETTER}|[.:]?\d)"
)
_AT = r"at|um|à|a las?|às|alle(?: ore)?|ore|om|kl\.?|klo|в|о|o(?: godz\.)?|godz\.|@"
_ON = r"on(?: the)?|am|le|el|del|op"
_JOINER = re.compile(
    r"(?:\.?,? ?(?:\(.\)|.曜日|(?:星期|周).|.요일|\(?(?P<weekday>[^\W\d]{2,15})\.?\)?))??"
    rf"(?:t|_|\.?[,;\uff0c]?{GAP}?(?:(?:{_AT}|{_ON}|[|-]){GAP}?)?)"
)
_FIELD = re.compile(r"\d+")
_RELATIVE = re.compile(r"(?:past|quarter to|minutes to|halb|viertel vor|viertel nach) $")
_UNTIL_PM = re.compile(r" ?(?:-|to|and|or|until|till) ?(\d\d?)(?:[:.]\d\d)? ?p\.?m\b")
_CUE_BEFORE = re.compile(rf"(?<!{LETTER})(?:{_AT}) $")
_CUE_AFTER = re.compile(r" ?(?:-|bis|tot|to) ?\d\d?[.:]\d\d ?(?:uhr|uur|h|[ap]\.?m)\b")


class _Clock(NamedTuple):
    """How times are written under one locale."""

    time: re.Pattern[str]
    periods: dict[str, int]
    dotted: bool
    """Whether 14.30 is the usual spelling."""


@loaded
def _clock(locale: str | None) -> _Clock:
    after = {form.format(half): _PERIODS[f"{half}m"] for half in "ap" for form in _MERIDIEMS}
    after["tonight"] = _PERIODS["night"]
    before: dict[str, int] = {}
    eastern = ("zh", "ja", "ko")
    for language in ("en", *([locale] if locale else EUROPEAN), *eastern):
        data = cldr(language)
        periods = [
            pair for width in ("wide", "abbreviated") for pair in data.day_periods["format"][width].items()
        ]
        # Where one word is both pm and the afternoon, it has pm's twelve hours.
        for period, name in sorted(periods, key=lambda pair: (len(pair[0]) > 2, pair)):
            usual = data.datetime_skeletons["hm" if len(period) == 2 else "Bhm"].pattern
            short = data.time_formats["short"].pattern
            leads = (short if len(period) == 2 and "h" in short else usual)[0] in "aB"
            # The short names of other languages are too often words.
            if language in ("en", locale, *eastern) or len(name.replace(".", "")) > 3:
                for variant in variants(name) | {fold(name, lower=True)}:
                    names = before if leads and (language == locale or variant not in after) else after
                    names.setdefault(variant, _PERIODS[period.rstrip("12")])
    pattern = (
        rf"(?=\w)(?:(?=\D)(?<!{LETTER})(?P<before>{any_of(before)}) ?)?{_CLOCK}"
        rf"(?:{GAP}?(?P<after>{any_of(after)})(?:(?!{LETTER})|(?<=\.)|(?=z\b)))?"
        r"(?(bare)(?(word)|(?(after)|(?<=\.\d\d))))"  # a number alone is no time
        rf"(?P<zone>{_ZONE})?"
    )
    dotted = "." in cldr(locale).time_formats["short"].pattern.partition("mm")[0][-1:]
    return _Clock(re.compile(pattern), before | after, dotted)


def _zone(written: str) -> timezone:
    offset = re.search(r"([+-]) ?(\d\d?):?(\d\d)?\)?$", written)
    sign, hours, minutes = offset.groups("0") if offset else ("+", "0", "0")
    if int(minutes) > 59 or "." in written:  # UTC+5.30 and UTC+5.50 are both India's
        raise ValueError(written)
    return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))


def _hours(hour: int, earliest: int | None) -> list[int]:
    """The hour on a 24-hour clock. `earliest` is from `_PERIODS`."""
    if earliest is None:
        return [hour]
    if hour == 12 and earliest == _PERIODS["morning"]:  # midnight in English, and noon in Spanish
        return [0, 12]
    if hour == 0:
        return [0] if earliest != _PERIODS["pm"] else [12]
    if hour > 12:
        return [hour] if earliest > _PERIODS["morning"] else []
    return [(earliest + (hour - earliest) % 12) % 24]


def read(passage: str, locale: str | None) -> tuple[time, ...]:
    clock = _clock(locale)
    match = clock.time.fullmatch(passage)
    if match is None:
        return ()
    written = passage[match.start("hour") : match.start("zone") if match["zone"] else None]
    fields = _FIELD.findall(written.replace("半", "30").replace("반", "30"))  # half past
    hour, minute, second, fraction = [*fields, "0", "0", "0"][:4]
    microsecond = int(fraction[:6].ljust(6, "0"))
    try:
        zone = _zone(match["zone"]) if match["zone"] else None
        hours = _hours(int(hour), clock.periods.get(match["before"] or match["after"]))
        return tuple(time(one, int(minute), int(second), microsecond, zone) for one in hours)
    except ValueError:
        return ()


def _starts_range(match: re.Match[str], text: str) -> bool:
    """Whether what looks like an offset is the end of a range, as in 09:00-10:00."""
    end = re.fullmatch(r" ?-(\d\d):\d\d", match["zone"] or "")
    if end is None or re.search(r"\dt$", text[max(0, match.start() - 2) : match.start()]):
        return False
    # No zone is further west than -12:00, and few ranges have seconds or last over twelve hours.
    if re.match(r" ?[ap]\.?m\b", text[match.end() : match.end() + 6]) or int(end[1]) > 12:
        return True
    return end[0][0] == "-" and match[0].count(":") < 3 and (int(end[1]) - int(match["hour"])) % 24 <= 12


def _misleads(match: re.Match[str], before: str, after: str) -> bool:
    """Whether the words round a time make it another, as in "quarter to 3 pm" and "2:30-3:30 pm"."""
    if _RELATIVE.search(before) or re.match(r"p\b| ?\(p\.?m", after):
        return True
    if match["after"] or match["before"]:
        return False
    last = _UNTIL_PM.match(after)
    return last is not None and int(match["hour"]) <= int(last[1]) % 12


def _is_german_am(match: re.Match[str], before: str, after: str) -> bool:
    """Whether a final "am" means "on"."""
    return bool(
        int(match["hour"]) > 12
        or match["word"] == " uhr"
        or re.search(r"\b(?:um|gegen) $", before)
        or re.match(r" (?:\d\d?\.|(?:mon|diens|donners|frei|sams|sonn)tag|mittwoch)", after)
    )


def _forms(text: str, locale: str | None, *, ranges: bool = True) -> Iterator[list[_Span]]:
    """The spans of each time, with and without a word such as "Uhr". The first is the longest."""
    clock, end = _clock(locale), 0
    while match := clock.time.search(text, end):
        check_time()
        start, end = match.span()
        if ranges and match["zone"] and _starts_range(match, text):
            end = match.start("zone")
        before, after = text[max(0, start - 16) : start], text[end : end + 20]
        if text.endswith(" am", 0, end) and _is_german_am(match, before, after):
            end -= 3
        # Alone, 14.30 is more often a price.
        if end == match.end("bare") and not (
            clock.dotted or match["before"] or _CUE_BEFORE.search(before) or _CUE_AFTER.match(after)
        ):
            continue
        if not _misleads(match, before, after):
            optional_word = match["bare"] is None and end == match.end("word")
            yield [(start, end), (start, match.start("word"))] if optional_word else [(start, end)]


def spans(text: str, locale: str | None) -> Iterator[_Span]:
    return itertools.chain.from_iterable(_forms(text, locale))


def _closeness(gap: str, locale: str | None) -> tuple[bool, ...] | None:
    """How far what lies between a date and a time sets them apart, if it joins them at all."""
    match = _JOINER.fullmatch(gap)
    if match is None or (match["weekday"] and match["weekday"] not in dates.calendar(locale).weekdays):
        return None
    return "\n" in gap, ";" in gap, gap.strip() in (",", "-", "|")


def _pairs(
    text: str, locale: str | None, *, ranges: bool = True
) -> Iterator[tuple[list[_Span], list[_Span]]]:
    """The forms of each date that has a time next to it, and those of the time."""
    days = [(forms, True) for forms in dates.forms(text, locale)]
    clocks = [(forms, False) for forms in _forms(text, locale, ranges=ranges)]
    items: list[tuple[list[_Span], bool]] = []
    for forms, is_date in sorted(days + clocks, key=_position):
        if not items or forms[0][0] >= items[-1][0][0][1]:  # 04.03.25 may look like both
            items.append((forms, is_date))
    joins = []
    for index, ((left, left_is_date), (right, right_is_date)) in enumerate(itertools.pairwise(items)):
        if left_is_date != right_is_date and (rank := _closeness(text[left[0][1] : right[0][0]], locale)):
            joins.append((rank, index))
    # A time between two dates belongs to the one that it is more closely joined to, and else to the first.
    taken: set[int] = set()
    for _, index in sorted(joins):
        if taken.isdisjoint((index, index + 1)):
            taken.update((index, index + 1))
            (left, left_is_date), (right, _) = items[index : index + 2]
            yield (left, right) if left_is_date else (right, left)


def _position(item: tuple[list[_Span], bool]) -> tuple[int, bool]:
    return item[0][0][0], not item[1]


def dated_spans(text: str, locale: str | None) -> set[_Span]:
    return {
        (min(day + clock), max(day + clock))
        for days, clocks in _pairs(text, locale)
        for day in days
        for clock in clocks
    }


def read_dated(passage: str, locale: str | None) -> tuple[datetime, ...]:
    # A passage that is given as one moment is no range, so 09:00-10:00 has an offset here.
    for (day, *_), (clock, *_) in _pairs(passage, locale, ranges=False):
        if min(day + clock) == 0 and max(day + clock) == len(passage):
            values = dates.read(passage[slice(*day)], locale), read(passage[slice(*clock)], locale)
            return tuple(itertools.starmap(datetime.combine, itertools.product(*values)))
    return ()
