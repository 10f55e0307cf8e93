"""Dates, times and numbers as people write them."""

import random
import re
import subprocess
import sys
from datetime import date, datetime, time
from decimal import Decimal

import pytest
from babel.dates import format_date, format_time
from babel.numbers import format_currency, format_decimal
from hypothesis import given, settings
from hypothesis import strategies as st

from hfclient.errors import UsageError
from hfclient.structured.conversion import SPELLINGS, ZONE, check_locale, likeliest, mentions, readings

LOCALES = "en en_GB en_IN de de_CH fr es es_MX pt nl sv fi pl hr hu lt ru uk el tr he ar hi vi zh ja ko"


def values(kind, passage, locale=None):
    return {str(value) for value in readings(kind, passage, locale)}


def passages(kind, text, locale=None):
    found = mentions(kind, text, locale)
    for mention in found:
        passage = text[mention.start : mention.end]
        assert passage == passage.strip()
        assert readings(kind, passage, locale) == mention.readings != ()
    assert len(set(found)) == len(found)
    return [text[mention.start : mention.end] for mention in found]


def rows(table):
    return [(kind, written, value) for (kind, value), row in table.items() for written in row.split("|")]


ONE_READING = {
    ("number", "1542.24"): "1542.24|1.542,24|1,542.24|1 542,24|1\xa0542,24|1\u202f542,24|1'542.24|1’542.24"
    "|$1,542.24|1.542,24 €|EUR 1542,24|1542.24USD|R$ 1.542,24|+1542.24|١٬٥٤٢٫٢٤|１，５４２．２４|१,५४२.२४",
    ("number", "-45.00"): "-45.00|−45.00|–45,00|-$45.00|$-45.00|-45,00 €|CHF-45.00|$(45.00)|45.00-",
    ("number", "12.50"): "12.50|12,50|12.50%|12,50 %",
    ("number", "0.125"): "0.125|0,125|.125|$.125|1.25e-1",
    ("number", "1234567"): "1.234.567|1,234,567|1 234 567|12,34,567",
    ("number", "1234.567"): "1234.567|1234,567|1,234.567",
    ("number", "1500000"): "1.5 million|$1.5M|$1.5m|1,5 Mio. €|150万|15 lakh|1500k",
    (
        "date",
        "2025-03-04",
    ): "2025-03-04|2025/3/4|2025.03.04|2025. 3. 4|March 4, 2025|MARCH 4TH 2025|Mar. 4, '25"
    "|4th of March, 2025|04-Mar-2025|04-Mar-25|04MAR2025|4 Mar 25|Tuesday, March 4, 2025|Fri 4 March 2025"
    "|2025-Mar-04|March 4,\r\n2025|4. März 2025|4 de marzo de 2025|4 марта 2025 г.|4 marca 2025 r."
    "|2025. március 4|2025年3月4日|2025년 3월 4일|２０２５年３月４日|٢٠٢٥/٠٣/٠٤",
    ("date", "2025-04-17"): "17/04/2025|4/17/2025|17.04.2025|17. 4. 2025|17-04-2025|4/17/25|17.4.25",
    ("date", "2025-04-04"): "04/04/2025",
    ("date", "2025-09-01"): "Sept. 1, 2025|1er septembre 2025|1º de setembro de 2025",
    ("date", "2025-08-04"): "4 août 2025|4 aout 2025|4 AĞUSTOS 2025|4 ΑΥΓΟΥΣΤΟΥ 2025",
    ("date", "1969-12-31"): "12/31/69",
    ("date", "2068-12-31"): "12/31/68",
    (
        "time",
        "14:30:00",
    ): "14:30|2:30 PM|2:30pm|2.30 p.m.|2:30\u202fPM|14h30|14 h 30|14.30 Uhr|14 Uhr 30|14:30 PM"
    "|2:30 in the afternoon|下午2:30|午後2時半|오후 2시 30분|14時30分|١٤:٣٠",
    ("time", "14:00:00"): "2pm|2 P.M.|14h|14 Uhr",
    ("time", "00:00:00"): "12 am|12:00 midnight|0:00",
    ("time", "12:00:00"): "12 pm|12 noon",
    ("time", "20:00:00"): "8 Uhr abends|8 in the evening|8 at night|8 h du soir",
    ("time", "14:30:05.250000"): "14:30:05.25|14:30:05,250|14:30:05.250000999",
    ("time", "14:30:00+00:00"): "14:30Z|14:30 UTC|2:30 PM GMT|14:30 (UTC)|14.30 UTC|2:30 PMZ",
    ("time", "14:30:00+02:00"): "14:30+02:00|14:30 +0200|14:30+02|14:30 UTC+2|14:30 UTC +2|14:30 GMT+02:00",
    ("time", "14:30:00-03:30"): "14:30-03:30|14:30:00 −0330|14:30 GMT-3:30",
    ("datetime", "2025-03-04 14:30:00"): "2025-03-04T14:30|2025-03-04 14:30:00|March 4, 2025 at 2:30 PM"
    "|2:30pm on Tuesday, March 4, 2025|14:30, 4 March 2025|4. März 2025 um 14.30 Uhr|14:30 am 4. März 2025"
    "|4 mars 2025 à 14h30|2025年3月4日(火) 14:30|2025年3月4日下午2点30分|2025. 3. 4. 오후 2:30",
    ("datetime", "2025-03-04 03:00:00-05:00"): "2025-03-04T03:00-05:00|4 March 2025 03:00 -05:00",
    ("datetime", "2025-03-04 14:30:05-05:00"): "Tue, 04 Mar 2025 14:30:05 -0500|2025-03-04T14:30:05-05:00",
}


@pytest.mark.parametrize(("kind", "written", "value"), rows(ONE_READING))
def test_a_clear_spelling_has_one_reading_and_is_found(kind, written, value):
    assert values(kind, written) == {value}
    assert written in passages(kind, f"It says: {written}; no more.")


@pytest.mark.parametrize(
    ("kind", "written", "meanings"),
    [
        ("number", "1.542", {"en": "1.542", "de": "1542"}),
        ("number", "-$1,542", {"en": "-1542", "fr": "-1.542"}),
        ("date", "03/04/2025", {"en": "2025-03-04", "en_GB": "2025-04-03"}),
        ("date", "03.04.2025", {"en_US": "2025-03-04", "de": "2025-04-03"}),
        ("date", "17/04/25", {"ja": "2017-04-25", "en_US": "2025-04-17"}),
        ("date", "03/04/05", {"ja": "2003-04-05", "en": "2005-03-04", "fr": "2005-04-03"}),
        ("date", "4 listopada 2025", {"hr": "2025-10-04", "pl": "2025-11-04"}),
        ("datetime", "3/4/2025 2pm", {"en": "2025-03-04 14:00:00", "en_AU": "2025-04-03 14:00:00"}),
    ],
)
def test_a_locale_settles_an_ambiguous_spelling(kind, written, meanings):
    assert values(kind, written) == set(meanings.values())
    for locale, value in meanings.items():
        assert values(kind, written, locale) == {value}


@pytest.mark.parametrize(
    ("kind", "written", "locale", "expected"),
    [
        ("date", "17/04/2025", "en_US", {"2025-04-17"}),
        ("date", "March 4, 2025", "ru", {"2025-03-04"}),
        ("number", "1,542.24", "de", {"1542.24"}),
        ("number", "12.50", "de", {"12.50"}),
        ("number", "1.542", "fr", {"1.542", "1542"}),
        ("number", "2 Billion", "de", {"2000000000", "2000000000000"}),
        ("date", "03/04/2025", "sv", {"2025-03-04", "2025-04-03"}),
        ("date", "4/3/68", "th", set()),
    ],
)
def test_a_locale_settles_only_what_it_has_a_rule_for(kind, written, locale, expected):
    assert values(kind, written, locale) == expected


REFUSED = {
    ("number", None): f"|abc| 1|1 |1.2.3|1,2,3|1,54.24|1.542.24|12 34|--5|-$-5|(45.00)|1/2|NaN|1_000|1e99999"
    f"|12kg|5m|3万5000|{'9' * 41}|{'9' * 5000}",
    (
        "date",
        None,
    ): "|tomorrow|March 4|March 2025|4/2025|2025|30 February 2025|29.02.2100|13/13/2025|2025-17-04"
    "|3/4-2025|March 4, 25|4 Marchx 2025|0000-01-01|04/03/2568|1403/12/14|平成31年3月4日|4 March\n\n2025",
    (
        "time",
        None,
    ): "|14|24:00|14:60|23:59:60|14:30 AM|2:3|2:30 PM EST|14:30 CET|14:30+25:00|14:30 UTC+5.5|2時間",
    ("datetime", None): "2025-03-04|14:30|March 4 at 2pm|2025-02-30T14:30|2025-03-04 or 14:30|2025-03-04 14",
}


@pytest.mark.parametrize(("kind", "written", "_"), rows(REFUSED), ids=lambda value: str(value)[:30])
def test_what_is_incomplete_or_malformed_has_no_reading(kind, written, _):
    assert readings(kind, written, None) == ()


FOUND = {
    "number": {
        "Pay $1,542.24.": "$1,542.24|1,542.24",
        '-45.00, -$45.00, "-3" and $-7': "-45.00|-$45.00|-3|$-7|-7",
        "10-20, INV-2041, TOP-10, +/-5, 1%-2%, ב-45": "10|20|2041|10|5|1|1%|2|2%|45",
        "$1-$2; 3 €-4 €": "$1|1|$2|2|3|4|4 €",
        "-$      45.00": "-$      45.00",
        "7 $-8 $9": "7|$-8|-8|$9|9",
        "1,2,3 or 3, 400": "1|2|3|3|400",
        "bolt,12,450,19.99": "12|12,450|450|19.99",
        "2 100.00": "2|2 100.00|100.00",
        "2\xa0100.00 or 1 000 000": "2\xa0100.00|1 000 000",
        "12kg, No.5, 5m": "12|5|5",
        "$2.5bn and 3 million": "$2.5bn|2.5bn|3 million",
        "合计1,542.24元，温度-5度，3日-5日": "1,542.24|1,542.24元|-5|3|5",
        f"17.04.2025, 10.0.0.1, 1½, 3万5000, {'7' * 99}": "",
    },
    "date": {
        "On Tuesday, March 4, 2025.": "Tuesday, March 4, 2025|March 4, 2025",
        "4 March 2025, 2025-03-05T10:00Z": "4 March 2025|2025-03-05",
        "01.03.2025-05.03.2025": "01.03.2025|05.03.2025",
        "Item 12 March 14, 2025": "March 14, 2025",
        "In 2024 March 4, 2025 was far off": "March 4, 2025",
        "due 4\nMarch 2025": "4\nMarch 2025",
        "4 May, 10, 11 and 12 June; 3 May 14 - 16 June": "",
        "于2025年3月4日发出": "2025年3月4日",
        "On 4 March 20 people came, 4 March 14:30, 10.1.1.25, 117/04/2025, 4 March 20255, Q1 May 2025": "",
    },
    "time": {
        "2:30 PM, 14:30:05+02:00": "2:30 PM|14:30:05+02:00",
        "2:30 PM EST": "2:30 PM",
        "open 09:00-10:00, 22:00-06:00, 10:00 AM-11:00 AM": "09:00|10:00|22:00|06:00|10:00 AM|11:00 AM",
        "09:00 UTC-10:00 UTC": "09:00 UTC|10:00 UTC",
        "14:30-05:00, 2025-03-04T09:00-10:00": "14:30-05:00|09:00-10:00",
        "2:30-3:30 PM or 11:30-1:00 PM": "3:30 PM|11:30|1:00 PM",
        "14.30-15.30 Uhr, at 9.15": "14.30|15.30 Uhr|9.15",
        "um 12:30 am Bahnhof, 12:15 am Montag": "12:30|12:15",
        "2:30p, 2:30 (PM), 14:30 (+02:00)": "14:30 (+02:00)",
        "2:30 amber": "2:30",
        "12.50, 1,5h, 00:11:22:33, UTC+02:00, quarter to 3 pm, 5 amps, 下午2个": "",
    },
    "datetime": {
        "Mon, 3 Mar 2025 09:00 +0100 (CET)": "Mon, 3 Mar 2025 09:00 +0100|3 Mar 2025 09:00 +0100",
        "2025-03-04 14:30 2025-03-05 15:00": "2025-03-04 14:30|2025-03-05 15:00",
        "14:30 2025-03-04\n15:00 2025-03-05": "14:30 2025-03-04|15:00 2025-03-05",
        "Sent 3 May 2025, 2pm on 4 May 2025": "2pm on 4 May 2025",
        "04.03.2025 14.30 Gebühr": "",
    },
}


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind in FOUND for text in FOUND[kind]])
def test_mentions_are_whole_and_hold_no_misleading_fragment(kind, text):
    assert "|".join(passages(kind, text)) == FOUND[kind][text]


@pytest.mark.parametrize(
    ("kind", "passage", "text", "expected"),
    [
        ("number", "1,542", "", "1542"),
        ("number", "1.542", "", "1.542"),
        ("number", "-1.542", "-1.542 and 12,50 €", "-1542"),
        ("number", "1,542", "1,542 and 1.000.000", "1.542"),
        ("date", "03/04/2025", "", "2025-03-04"),
        ("date", "03.04.25", "", "2025-04-03"),
        ("date", "03/04/2025", "03/04/2025, 17/04/2025, 2025-01-20", "2025-04-03"),
        ("date", "03.04.2025", "03.04.2025, 04.17.2025, 17/04/2025, 18/04/2025", "2025-03-04"),
        ("date", "03/04/2025", "sent on 3 April 2025", "2025-04-03"),
        ("datetime", "03/04/2025 2pm", "17/04/2025 09:00", "2025-04-03 14:00:00"),
    ],
)
def test_the_likeliest_reading_follows_the_text_and_else_convention(kind, passage, text, expected):
    options = readings(kind, passage, None)
    assert str(likeliest(kind, options, passage, mentions(kind, text, None), text)) == expected


def test_locales_are_normalised():
    tags = ["de-DE", "de_de", "de", "en_US.UTF-8", "zh-TW"]
    assert [check_locale(tag) for tag in tags] == ["de_DE", "de_DE", "de", "en_US", "zh_Hant_TW"]


@pytest.mark.parametrize(
    "locale", ["", "xx", "German", "../en", "en\n", "root", "C", "e" * 999, None, 5, b"en"]
)
def test_an_unknown_locale_is_a_usage_error(locale):
    with pytest.raises(UsageError, match="locale must") as caught:
        check_locale(locale)
    assert caught.value.hint
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("locale", LOCALES.split())
def test_what_babel_writes_is_read_back(locale):
    def found(kind, text):
        return {mention.readings for mention in mentions(kind, text, locale)}

    generator = random.Random(locale)
    for month in range(1, 13):
        day = date(generator.randint(1970, 2060), month, generator.randint(1, 28))
        for width in ("short", "medium", "long", "full"):
            assert found("date", format_date(day, width, locale)) == {(day,)}
        clock = time(month * 2 - generator.randint(1, 2), generator.randrange(60), generator.randrange(60))
        assert found("time", format_time(clock, "medium", locale=locale)) == {(clock,)}
        number = Decimal(generator.randint(-(10**month), 10**month)).scaleb(-generator.randrange(4))
        assert found("number", format_decimal(number, locale=locale)) == {(number,)}
        money = round(number, 2)
        assert found("number", format_currency(money, "EUR", locale=locale)) == {(money,)}


@pytest.mark.parametrize("kind", SPELLINGS)
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(data=st.data())
def test_every_spelling_has_a_reading(kind, data):
    written = data.draw(st.from_regex(SPELLINGS[kind], fullmatch=True))
    zone = "" if kind == "date" else data.draw(st.from_regex(f"{ZONE}?", fullmatch=True))
    for locale in (None, "de", "fi", "ja"):
        found = readings(kind, written + zone, locale)
        assert found
        assert all(bool(getattr(value, "tzinfo", None)) == bool(zone) for value in found)


def test_an_offset_that_looks_like_a_range_is_read_but_not_offered():
    assert values("datetime", "4 March 2025 09:00-10:00") == {"2025-03-04 09:00:00-10:00"}
    assert passages("datetime", "4 March 2025 09:00-10:00") == ["4 March 2025 09:00"]


def test_spellings_admit_exactly_the_days_that_exist():
    for year in (1900, 2000, 2024, 2025):
        for month in range(1, 13):
            name = date(year, month, 1).strftime("%b")
            for day in range(33):
                for written in (f"{name} {day}, {year}", f"{day:02}-{name}-{year}", f"{year}/{month}/{day}"):
                    assert bool(re.fullmatch(SPELLINGS["date"], written)) == bool(values("date", written))


def test_spellings_are_finite_and_portable():
    for pattern in (*SPELLINGS.values(), ZONE):
        assert pattern.isascii()
        assert not re.search(r'\(\?|[*^$"]|(?<!\[)\+|,\}|\\[^./]|(?<!\\)/', pattern)


@pytest.mark.parametrize("kind", FOUND)
def test_mentions_agree_with_readings_in_jumbled_text(kind):
    generator = random.Random(kind)
    pieces = [written for _, written, _ in rows(ONE_READING)] + list("-.,:/ \n$(İ") * 8
    for locale in (None, "de"):
        passages(kind, "".join(generator.choices(pieces, k=1500)), locale)


def test_a_datetime_is_no_date():
    assert [type(value) for value in readings("date", "2025-03-04", None)] == [date]
    assert [type(value) for value in readings("datetime", "2025-03-04 2pm", None)] == [datetime]


def test_babel_is_imported_only_when_needed():
    code = "import sys, hfclient.structured.conversion; sys.exit('babel' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
