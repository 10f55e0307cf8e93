"""The text that is quoted from, and what counts as a passage of it."""

import bisect
import functools
import itertools
import unicodedata
from collections.abc import Iterator

import regex

from hfclient.isolation import check_time
from hfclient.structured import conversion
from hfclient.structured.conversion import Kind, Mention

Span = tuple[int, int]

# These scripts put no space between words or, in Korean, between a word and its particle.
_UNSPACED = "".join(
    rf"\p{{scx={name}}}"
    for name in ("Han", "Hira", "Kana", "Bopo", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt", "Yiii")
)
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
_UNIT = regex.compile(rf"(?V1){_LETTER}[{_LETTER}\p{{M}}\u00ad\u200c\u200d]*|\X")


def units(text: str) -> list[str]:
    """Words, and single characters with their marks. They join to `text`."""
    found: list[str] = _UNIT.findall(text)
    return found


class Source:
    """A passage is a run of the text's `units`, with no white space at either end."""

    def __init__(self, text: str, locale: str | None = None) -> None:
        self.text = text
        self.locale = locale
        self._mentions: dict[Kind, list[Mention]] = {}
        self._spans: dict[Kind, dict[str, Span]] = {}

    @functools.cached_property
    def units(self) -> list[str]:
        return units(self.text)

    @functools.cached_property
    def _boundaries(self) -> set[int]:
        return set(itertools.accumulate(map(len, self.units), initial=0))

    @functools.cached_property
    def edges(self) -> tuple[list[int], list[int]]:
        """Where a passage may start, and where it may end."""
        placed = list(zip(itertools.accumulate(map(len, self.units), initial=0), self.units, strict=False))
        starts = [start for start, unit in placed if not unit[0].isspace()]
        return starts, [start + len(unit) for start, unit in placed if not unit[-1].isspace()]

    def mentions(self, kind: Kind) -> list[Mention]:
        """The passages that can be converted."""
        if kind not in self._mentions:
            self._mentions[kind] = conversion.mentions(kind, self.text, self.locale)
        return self._mentions[kind]

    def find(self, passage: str) -> Span | None:
        """The first place where it stands letter for letter."""
        if passage and passage == passage.strip():
            for start in _occurrences(self.text, passage):
                if self._boundaries.issuperset(span := (start, start + len(passage))):
                    return span
        return None

    def find_loosely(self, passage: str) -> Span | None:
        """As `find`, and else up to white space, letter case and Unicode's two spellings of an accent."""
        if (span := self.find(passage)) or not (wanted := _fold(passage)):
            return span
        folded, offsets, spans = self._folded
        for start in _occurrences(folded, wanted):
            first, end = bisect.bisect_left(offsets, start), bisect.bisect_left(offsets, start + len(wanted))
            if offsets[first] == start and offsets[end] == start + len(wanted):
                return spans[first][0], spans[end - 1][1]
        return None

    def find_mention(self, kind: Kind, passage: str) -> Span | None:
        """As `find_loosely`, for a whole date or number: "542" is no passage of "1,542.24"."""
        if kind not in self._spans:
            texts = [(self.text[one.start : one.end], (one.start, one.end)) for one in self.mentions(kind)]
            loose = {_fold(text): span for text, span in reversed(texts)}
            self._spans[kind] = loose | dict(reversed(texts))
        return self._spans[kind].get(passage) or self._spans[kind].get(_fold(passage))

    @functools.cached_property
    def _folded(self) -> tuple[str, list[int], list[Span]]:
        """The folded text, where each unit begins in it, and that unit's place in the source."""
        pieces, spans, start = [], [], 0
        for unit in self.units:
            check_time()
            if piece := _fold(unit):
                pieces.append(piece)
                spans.append((start, start + len(unit)))
            start += len(unit)
        return "".join(pieces), list(itertools.accumulate(map(len, pieces), initial=0)), spans


class LabelledSource(Source):
    """An example's input. A person may well label a part of a word, as where a space is missing."""

    def find_loosely(self, passage: str) -> Span | None:
        span, start = super().find_loosely(passage), self.text.find(passage := passage.strip())
        return span or ((start, start + len(passage)) if passage and start >= 0 else None)


def _fold(text: str) -> str:
    return "".join(unicodedata.normalize("NFD", text).casefold().split())


def _occurrences(text: str, part: str) -> Iterator[int]:
    start = -1
    while (start := text.find(part, start + 1)) >= 0:
        check_time()
        yield start
