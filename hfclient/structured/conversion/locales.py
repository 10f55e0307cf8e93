"""Locales and their words, from CLDR, and the plain form of a text in which patterns look for them."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from hfclient.errors import UsageError
from hfclient.isolation import uncounted
from hfclient.limits import abridge

if TYPE_CHECKING:
    from babel import Locale

_T = TypeVar("_T")

EUROPEAN = ("de", "fr", "es", "it", "pt", "nl", "ru")
"""Languages that are read without a locale."""
MORE_EUROPEAN = ("pl", "cs", "hr", "uk", "sv", "da", "fi", "ro", "hu", "el", "tr")
"""Of these only whole month names are, since their abbreviations are often words elsewhere."""

LETTER = r"[^\W\d_\u0e00-\u0e7f\u2e80-\ud7ff]"
"""A letter of a script that puts spaces between words, so not Thai, Chinese, Japanese or Korean."""
MARKS = r"[\u200e\u200f\u061c]{0,2}"
"""The invisible direction marks of Arabic and Hebrew text."""
GAP = r"(?:[^\S\n]{0,4}\n[^\S\n]{0,20}|[^\S\n]{1,4})"
"""White space inside a passage: a line may wrap there, but a paragraph may not end."""

_TAG = r"([A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8}){0,3})(?:\.[A-Za-z0-9-]{1,15})?(?:@euro)?"
_ASCII = str.maketrans(
    "\u2010\u2011\u2012\u2013\uff0d\uff0b\uff0e\uff0f\uff1a\uff05\uff04\uffe5\uffe1\uff08\uff09\u2019\u066a\u060c",
    "-----+./:%$¥£()'%\uff0c",
)


def check_locale(locale: object) -> str:
    """The locale as CLDR names it, such as `de_DE`."""
    # Babel makes a file name of it, so only letters and digits may get that far.
    if isinstance(locale, str) and (tag := re.fullmatch(_TAG, locale)):
        name = _resolve(tag[1].replace("-", "_"))
        if name is not None:
            return name
    raise UsageError(
        f"locale must name a language, and perhaps a region, not {abridge(locale)}.",
        hint='Use a tag such as "en-US", "en-GB" or "de".',
    )


def loaded(build: Callable[[str | None], _T]) -> Callable[[str | None], _T]:
    """Keep what is built for a locale. Reading CLDR is slow once, which is no reason to take a worker."""

    @functools.lru_cache(maxsize=64)
    def load(locale: str | None) -> _T:
        with uncounted():
            return build(locale)

    return load


@loaded
def _resolve(tag: str | None) -> str | None:
    from babel import UnknownLocaleError

    try:
        return str(cldr(tag))
    except (UnknownLocaleError, ValueError):
        return None


def cldr(locale: str | None) -> "Locale":
    from babel import Locale

    return Locale.parse(locale or "en")


def fold(text: str, *, lower: bool = False) -> str:
    """The text with ASCII digits, and one form of each mark. Each character keeps its offset."""
    if text.isascii():
        return text.lower() if lower else text
    # Between full-width digits this comma is part of the number. Elsewhere it more often divides a list.
    text = re.sub(r"(?<=[\uff10-\uff19])\uff0c(?=[\uff10-\uff19])", ",", text)
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text.translate(_ASCII))
    if not lower:
        return text
    # Turkish and Greek letters whose case does not go and come back.
    text = text.replace("\u0130", "i").lower().replace("\u0131", "i").replace("\u03c2", "\u03c3")
    return re.sub(r"[\xa0\u2009\u202f\u3000]", " ", text).replace("\u2212", "-")


def variants(name: str) -> set[str]:
    """A name from CLDR as it is looked up: folded, without a final dot, and also without accents."""
    name = fold(name, lower=True).rstrip(".")
    return {name, re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFD", name))}


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words. It branches on the first letter, since there are hundreds."""
    ordered = sorted(words, key=lambda word: (word[0], -len(word)))
    branches = [
        f"{re.escape(first)}(?:{'|'.join(re.escape(word[1:]) for word in group)})"
        for first, group in itertools.groupby(ordered, key=lambda word: word[0])
    ]
    return f"(?:{'|'.join(branches)})"
