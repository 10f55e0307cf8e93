"""Times of day, alone and with a date. All text here is folded and in lower case."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time, timedelta, timezone
from typing import NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.conversion import dates
from hfclient.structured.conversion.locales import EUROPEAN, GAP, LETTER, any_of, cldr, loaded, variants

# The first hour of the twelve in which each of CLDR's day periods puts a time.
_PERIODS = {"am": 0, "morning": 1, "noon": 6, "pm": 12, "afternoon": 11, "evening": 13, "night": 18}
_PERIODS["midnight"] = _PERIODS["night"]

_CLOCK = (
    r"(?P<hour>\d\d?)(?:"
    r":\d\d(?::\d\d(?:\.\d{1,9}|,\d{3}(?![.,]?\d))?)?"
    r"|(?<!\d,\d)(?<!\d,\d\d)(?:"
    r" ?(?:h|uhr) ?\d\d(?![.,:]?\d|\. ?[^\W\d]+ \d{4})(?: ?min)?"
    r"| ?[時时点點시](?![間间간])(?: ?\d\d? ?[分분](?: ?\d\d? ?[秒초])?| ?[半반])?+(?! ?[\d一二三四五十])"
    r"|(?P<bare>(?:\.\d\d){0,2})"
    rf"))(?![.:]?\d)(?P<word> ?(?:uhr|uur|hrs|heures?|h|o'clock)(?![{LETTER}])(?! ?\d\d?(?![.:/\d-])))?"
)
_OFFSET = r"[+-](?:\d\d:\d\d|[01]\d(?:00|30|45))"
_ZONE = (
    rf"(?: ?(?P<paren>\()?(?:utc|gmt)(?: ?{_OFFSET}|[+-]\d\d?(?::\d\d)?)?(?(paren)\))|z"
    rf"| ?{_OFFSET}|(?:(?<=:\d\d:\d\d)|(?<=\d{{3}}))[+-]\d\d|\+\d\d)(?![{LETTER}]|[.:]?\d)"
)
_AT = r"at|um|à|a las?|às|as|alle(?: ore)?|ore|om|kl\.?|klo|в|о|o|godz\.|@"
_ON = r"on(?: the)?|am|le|el|del|op"
_JOINER = rf"t|_|\.?[,;\u060c\uff0c]?{GAP}?(?:(?:{_AT}|{_ON}|[|-]){GAP}?)?"


class _Clock(NamedTuple):
    """How times are written under one locale."""

    time: re.Pattern[str]
    periods: dict[str, int]
    dotted: bool
    """Whether 14.30 is the usual spelling."""


@loaded
def _clock(locale: str | None) -> _Clock:
    after = {"am": 0, "a.m": 0, "a. m": 0, "pm": 12, "p.m": 12, "p. m": 12, "tonight": 18}
    before: dict[str, int] = {}
    eastern = ("zh", "zh_Hant", "ja", "ko")
    for language in ("en", *([locale] if locale else EUROPEAN), *eastern):
        data = cldr(language)
        leads = data.datetime_skeletons["hm"].pattern[0] in "aB"
        for width in ("wide", "abbreviated"):
            for period, name in sorted(data.day_periods["format"][width].items()):
                for variant in variants(name):
                    # The short names of other languages are too often words.
                    if language in ("en", locale, *eastern) or len(variant) > 4:
                        names = before if leads and variant not in after else after
                        names.setdefault(variant, _PERIODS[period.rstrip("12")])
    pattern = (
        rf"(?:(?<![{LETTER}])(?P<before>{any_of(before)})\.? ?)?(?<![\d+])(?<!\d[.:])(?<!utc-|gmt-){_CLOCK}"
        rf"(?:{GAP}?(?P<after>{any_of(after)})(?![{LETTER}]))?(?:(?<=\.m)\.)?(?P<zone>{_ZONE})?"
        r"(?(bare)(?(before)|(?(word)|(?(after)|(?<=\.\d\d)))))"
    )
    dotted = "." in cldr(locale).time_formats["short"].pattern.partition("mm")[0]
    return _Clock(re.compile(pattern), before | after, dotted)


def _zone(written: str) -> timezone:
    offset = re.search(r"([+-])(\d\d?):?(\d\d)?\)?$", written)
    sign, hours, minutes = offset.groups("0") if offset else ("+", "0", "0")
    if int(minutes) > 59:
        raise ValueError(written)
    return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))


def _hours(hour: int, earliest: int | None) -> list[int]:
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
    hour, minute, second, fraction = [*re.findall(r"\d+", re.sub("[半반]", "30", written)), "0", "0", "0"][:4]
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
    if re.match(r" ?[ap]\.?m\b", text[match.end() : match.end() + 6]) or int(end[1]) > 12:
        return True
    return match[0].count(":") < 3 and (int(end[1]) - int(match["hour"])) % 24 <= 12


def _misleads(match: re.Match[str], before: str, after: str) -> bool:
    """Whether the words round a time make it another, as in "quarter to 3 pm" and "2:30-3:30 pm"."""
    if re.search(r"(?:past|quarter to|minutes to|halb|viertel vor|viertel nach) $", before):
        return True
    if match["after"] or match["before"]:
        return False
    last = re.match(r" ?(?:-|to|and|or|until|till) ?(\d\d?)(?:[:.]\d\d)? ?p\.?m\b", after)
    return last is not None and int(match["hour"]) <= int(last[1]) % 12


def spans(text: str, locale: str | None) -> Iterator[tuple[int, int]]:
    clock, end = _clock(locale), 0
    while match := clock.time.search(text, end):
        check_time()
        start, end = match.span()
        if match["zone"] and _starts_range(match, text):
            end = match.start("zone")
        before, after = text[max(0, start - 16) : start], text[end : end + 20]
        if text[end - 3 : end] == " am" and (
            int(match["hour"]) > 12
            or match["word"] == " uhr"
            or before.endswith((" um ", "gegen "))
            or re.match(r" (?:\d\d?\. |(?:mon|diens|donners|frei|sams|sonn)tag|mittwoch)", after)
        ):
            end -= 3  # German for "on"
        if match["bare"] is not None and end == match.end("bare") and not match["before"]:
            # Alone, 14.30 is more often a price.
            if not clock.dotted and not re.search(rf"(?<![{LETTER}])(?:{_AT}) $", before):
                continue
        if not _misleads(match, before, after):
            yield start, end
            if match["word"] and match["bare"] is None and end == match.end("word"):
                yield start, match.start("word")


@loaded
def _joiner(locale: str | None) -> re.Pattern[str]:
    weekday = rf"(?:{dates.calendar(locale).weekday}\.?|\(.\)|.曜日|(?:星期|周).|.요일)"
    return re.compile(rf"(?:\.?,? ?{weekday})?(?:{_JOINER})")


def _pairs(text: str, locale: str | None) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The span of each date that has a time next to it, and that of the time."""
    joiner = _joiner(locale)
    starting, ending = defaultdict(list), defaultdict(list)
    for span in spans(text, locale):
        starting[span[0]].append(span)
        ending[span[1]].append(span)
    if not starting:
        return
    days = list(dates.spans(text, locale))
    taken = set()
    for day in days:
        check_time()
        for at in range(day[1], day[1] + 24):
            if at in starting and joiner.fullmatch(text, day[1], at):
                taken.add(at)
                yield from ((day, clock) for clock in starting[at])
    for day in days:
        check_time()
        for at in range(day[0] - 24, day[0]):
            if at in ending and joiner.fullmatch(text, at, day[0]):
                # In a list of dates with times, each time belongs to the date before it.
                yield from ((day, clock) for clock in ending[at] if clock[0] not in taken)


def dated_spans(text: str, locale: str | None) -> set[tuple[int, int]]:
    return {(min(day + clock), max(day + clock)) for day, clock in _pairs(text, locale)}


def read_dated(passage: str, locale: str | None) -> tuple[datetime, ...]:
    values = [
        datetime.combine(day, clock)
        for day_span, time_span in _pairs(passage, locale)
        if min(day_span + time_span) == 0 and max(day_span + time_span) == len(passage)
        for day in dates.read(passage[slice(*day_span)], locale)
        for clock in read(passage[slice(*time_span)], locale)
    ]
    return tuple(dict.fromkeys(values))
