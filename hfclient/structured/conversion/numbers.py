"""Numbers. All text here is folded."""

# ruff: noqa: RUF001

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.conversion.locales import LETTER, MARKS, any_of, cldr, loaded

_LONGEST = 40  # characters of digits and separators
_MOST_COLUMNS = 4  # in a longer row, only single cells and the whole are numbers

_SPACES = r" \xa0\u2009\u202f"
_SPACE = rf"{MARKS}[{_SPACES}]{{0,2}}{MARKS}"
_SYMBOL = r"[$¢-¥֏؋৳฿៛\u20a0-\u20c0]"
_MORE_DIGITS = r"(?:[.,\u066b]\d+|['\u066c]\d{3}(?!\d))*"
_DIGITS = rf"(?:[1-9]\d{{0,2}}(?:[{_SPACES}\uff0c]\d{{3}}(?!\d))++|\d++){_MORE_DIGITS}+"
_ANY_CURRENCY = rf"(?:{_SYMBOL}|[A-Z]{{3}})"
# A dash after a word, a number or a unit is a hyphen or a range.
_SIGN_MAY_START = rf"(?<![\d%°)+-])(?<!{LETTER})(?<!\+/)(?<!\d[^\s(,;:=/|*<>\[])(?<!\d\s{_SYMBOL})"
_IN_RANGE = rf"(?:(?<=\d)|(?<=\d\s)(?=\S{{1,3}}-[\d.,]{{1,20}}\s?{_ANY_CURRENCY}(?![\d(-])))"
_SIGN = rf"(?:[+-]|\u2212[{_SPACES}]?){MARKS}"
_FRACTIONS = frozenset("^½⅓⅔¼¾⅛⅜⅝⅞")
_SIMPLE = re.compile(r"(?:\d+|[1-9]\d{0,2}(?: \d{3})+)(?:\.\d\d?)?")  # most numbers, read the quick way
_CELL = re.compile(r"(?:[^ \uff0c]|[ \uff0c]0)+")
_ITEM = re.compile(r"(?:[^,]|,(?=0\d\d(?!\d)))+")
_GROUP = re.compile(r"\d{3}(?!\d)")

_SCALES = {
    word: power
    for power, words in {
        3: "k thousand tausend tsd 千 천 тыс",
        4: "万 萬 만",
        5: "lakh lakhs",
        6: "m mm mn mln mio million millions millionen millón millones milione milioni milhão milhões"
        " miljoen 百万 百萬 백만 млн",
        7: "crore crores 千万 千萬 천만",
        8: "億 亿 억",
        9: "b bn billion mrd mld milliard milliards milliarde milliarden miliardo miliardi miljard млрд",
        12: "tn trillion billionen 兆 万亿",
    }.items()
    for word in words.split()
}
_LETTERS = ("k", "m", "mm", "b")  # also units, unless a currency says otherwise


def _style(decimal: str, group: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{group}{_SPACES}'\u066c\uff0c])\d{{3}}(?:\2\d{{3}})*"
    indian = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if group == "," else ""
    return re.compile(rf"(\d*|{grouped}{indian})(?:[{decimal}](\d+))?")


class _Notation(NamedTuple):
    """The patterns for numbers, and a locale's own symbols."""

    number: re.Pattern[str]
    styles: dict[str, re.Pattern[str]]
    """How digits are written with each decimal mark."""
    decimal: str = ""
    group: str = ""
    long_scale: bool = False
    """Whether a billion is a million million in the locale's language."""


@loaded
def _notation(locale: str | None) -> _Notation:
    from babel.numbers import get_decimal_symbol, get_group_symbol, list_currencies

    word = rf"(?=[A-Z]{{3}}){any_of(list_currencies())}|(?:Rs|Rp|Fr|kr|zł|Kč|Ft|руб)\.?"
    currency = rf"(?:(?:(?<!{LETTER})[A-Z]{{1,3}})?{_SYMBOL}|(?<!{LETTER})(?:{word})(?!{LETTER}))"
    eastern = {word for word in _SCALES if not re.match(LETTER, word)}
    scale = (
        rf"[{_SPACES}-]?(?i:{any_of(_SCALES.keys() - eastern - set(_LETTERS))})(?!{LETTER})"
        rf"| ?(?![千兆][米克瓦卡]){any_of(eastern)}"  # but for kilometres, megawatts and the like
        r"|(?(currency)(?:(?i:mm|[kmb])| [KMB])|[kKM])(?!\w)"
    )
    number = re.compile(
        rf"(?=[\d.+\u2212A-Zkzр-]|{_SYMBOL})(?:{_SIGN_MAY_START}(?P<outer>{_SIGN}))?"
        rf"(?:(?!{_IN_RANGE})(?P<currency>{currency})"
        # A code before a dash may be that of a document, as in TOP-10, so the rest must look like money.
        r"(?!(?<=[A-Z]{3})(?<!USD|EUR|GBP|CHF|JPY)-\d+(?![.,']?\d))"
        rf"(?(outer) {{0,20}}){_SPACE}(?P<inner>{_SIGN}|(?P<bracket>\())?)?"
        rf"(?P<digits>{_DIGITS}|(?<![\w.)])\.\d+{_MORE_DIGITS})"
        rf"(?:(?P<exponent>[eE][+\u2212-]?\d+)(?!{LETTER})|(?P<scale>{scale})"
        r"|(?<=[.,]\d\d)(?P<trailing>-)(?![^\s,;.)|])(?! ?\d))?(?(bracket)\))"
        rf"(?=(?P<unit>(?(scale)\.?){_SPACE}(?:[%円元원]|{currency}(?![(-]?\d)))?)"
    )
    styles = {".": _style(r".\u066b", ","), ",": _style(",", ".")}
    if locale is None:
        return _Notation(number, styles)
    long_scale = cldr(locale).language in ("de", "fr", "da", "nb", "no")
    return _Notation(number, styles, get_decimal_symbol(locale), get_group_symbol(locale), long_scale)


def _plain(digits: str, notation: _Notation) -> dict[str, str]:
    """The digits as Python writes them, for each decimal mark under which they are well formed."""
    plain = {}
    for mark, style in notation.styles.items():
        if match := style.fullmatch(digits):
            whole, group, fraction = match.groups("")
            plain[mark] = f"{whole.replace(group or ',', '')}.{fraction}"
    return plain


def read(passage: str, locale: str | None) -> tuple[Decimal, ...]:
    if len(passage) <= _LONGEST and _SIMPLE.fullmatch(passage):
        return (Decimal(passage.replace(" ", "")),)
    notation = _notation(locale)
    match = notation.number.match(passage)
    if match is None or len(passage) not in (match.end(), match.end("unit")):
        return ()
    digits, exponent, scale = match.group("digits", "exponent", "scale")
    signs = [sign for sign in match.group("outer", "inner", "trailing") if sign]
    if len(digits) > _LONGEST or len(signs) > 1 or len(exponent or "") > 5:
        return ()
    plain = _plain(digits, notation)
    # A locale that has no use for the mark, as French has none for the dot, cannot settle it.
    if len(plain) > 1 and notation.decimal in plain and digits[-4:-3] in (notation.decimal, notation.group):
        plain = {notation.decimal: plain[notation.decimal]}
    sign = "-" if signs and signs[0][0] != "+" else ""
    if scale:
        word = scale.strip().lstrip("-").lower()
        powers = [9, 12] if word == "billion" and notation.long_scale else [_SCALES.get(word)]
        values = [f"{Decimal(f'{one}e{power}'):f}" for one in plain.values() for power in powers if power]
    else:
        values = [one + (exponent or "").replace("\u2212", "-") for one in plain.values()]
    return tuple(dict.fromkeys([Decimal(sign + value) for value in values]))


def _columns(digits: str, notation: _Notation) -> list[tuple[int, int]]:
    """Where numbers may start and end in digits that spaces or commas divide: a row, a list or one number."""
    cells = []
    # No column starts with a zero, and a no-break space is there to hold one number together.
    for cell in _CELL.finditer(digits):
        if "," not in cell[0] or _plain(cell[0], notation):
            cells.append(cell.span())
        else:
            cells += [item.span() for item in _ITEM.finditer(digits, *cell.span())]
    spans = cells.copy()
    if len(cells) <= _MOST_COLUMNS:
        for last in range(1, len(cells)):
            for first in reversed(range(last)):
                if not _GROUP.match(digits, cells[first + 1][0]):
                    break
                spans.append((cells[first][0], cells[last][1]))
    elif len(digits) <= _LONGEST:
        spans.append((0, len(digits)))
    return spans


def _starts(match: re.Match[str]) -> list[int]:
    """A shorter form may leave out a plus or a currency, but nothing that changes the value."""
    starts = []
    for part in ("outer", "currency", "inner", "digits"):
        if match[part]:
            starts.append(match.start(part))
            if match[part][0] in "-\u2212":
                break
    return starts[:1] if match["bracket"] else starts


def spans(text: str, locale: str | None) -> Iterator[tuple[int, int]]:
    notation, scale_end = _notation(locale), -1
    for match in notation.number.finditer(text):
        check_time()
        start, end = match.span()
        first, last = match.span("digits")
        digits, scale, unit_end = match["digits"], match["scale"], match.end("unit")
        # Fractions, powers and sums such as 3万5000 are not read, and neither are their parts.
        follows_sum, scale_end = first == scale_end, end if scale else -1
        if (
            follows_sum
            or (following := text[end : end + 1]) in _FRACTIONS
            or (scale and following.isdecimal())
        ):
            continue
        starts = _starts(match) if start < first else [first]
        ends = [end] if unit_end < 0 else [end, unit_end]
        if scale in ("k", "K", "M") and not match["currency"] and unit_end < 0:
            ends.append(last)
        whole = digits.isdecimal() or (" " not in digits and "," not in digits and "\uff0c" not in digits)
        for left, right in [(0, last - first)] if whole else _columns(digits, notation):
            for one in starts if left == 0 else (first + left,):
                for other in ends if first + right == last else (first + right,):
                    yield one, other


def likeliest(options: Sequence[Decimal], passage: str, clear: Sequence[str]) -> Decimal:
    notation = _notation(None)
    votes: Counter[str] = Counter()
    for written in clear:
        check_time()
        if match := notation.number.search(written):
            votes.update(_plain(match["digits"], notation).keys())
    decimal = "," if votes[","] > votes["."] else "."
    by_size = sorted(options, key=abs)
    return by_size[0] if re.search(rf"\d[{decimal}]\d", passage) else by_size[:2][-1]
