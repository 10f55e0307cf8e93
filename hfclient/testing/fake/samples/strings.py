"""Texts that are likely to match a pattern. Look-arounds are left to chance, so the caller checks each."""

import functools
import random
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

from hfclient.structured.regex import translation as patterns
from hfclient.structured.regex.translation import Ranges, UnsupportedPattern, Writer

LONGEST = 100_000
_TRIES = 400
_PLAIN = string.ascii_lowercase + "1234567890" + string.ascii_uppercase
_PRINTABLE = _PLAIN + string.punctuation + " "


class _TooLong(Exception):
    pass


def spellings(pattern: str, least: int = 0, chance: random.Random | None = None) -> Iterator[str]:
    """Aims at `least` characters or more. Without `chance`, the first are the plainest."""
    try:
        items, flags = patterns.parse(pattern)
    except UnsupportedPattern:
        return
    drawn = chance or random.Random(0)
    for attempt in range(_TRIES):
        is_random = chance is not None or attempt > 1
        speller = _Speller(drawn if is_random else None)
        try:
            text = speller.spell(items, flags, 0)
            extra = max(least, 1) - len(text) + (drawn.choice((0, 0, 1, 2, 4, 8, 16)) if is_random else 0)
            yield speller.spell(items, flags, extra) if extra > 0 and attempt != 1 else text
        except UnsupportedPattern:
            continue
        except _TooLong:
            return


class _Class(NamedTuple):
    ranges: Ranges
    plain: str
    printable: str


class _ClassReader(Writer):
    """Borrows the translator's reading of character classes."""

    def characters(self, ranges: Ranges) -> str:
        self.ranges = patterns.invert(patterns.invert(ranges) + patterns.SURROGATES)
        return ""


@functools.lru_cache(maxsize=1024)
def _read_class(kind: Any, value: Any, flags: int) -> _Class:
    reader = _ClassReader(search=False)
    reader.sequence([(kind, value)], flags, False, False)
    if not (ranges := reader.ranges):
        raise UnsupportedPattern("a class is empty")
    printable = "".join(one for one in _PRINTABLE if any(low <= ord(one) <= high for low, high in ranges))
    return _Class(ranges, "".join(filter(str.isalnum, printable)), printable)


class _Speller:
    def __init__(self, chance: random.Random | None) -> None:
        self._chance = chance
        self._groups: dict[int, str] = {}
        self._extra = self._repeats = 0
        self._wanted: list[str] = []
        """Characters that look-aheads ask for, to be worked in where a class allows."""

    def spell(self, items: list[Any], flags: int, extra: int) -> str:
        """`extra` is how many characters to add to the fewest, by repeating what may be repeated."""
        self._groups, self._extra, self._repeats, self._wanted = {}, extra, 0, []
        return self._sequence(items, flags)

    def _sequence(self, items: Any, flags: int) -> str:
        return "".join([self._item(kind, value, flags) for kind, value in items])

    def _item(self, kind: Any, value: Any, flags: int) -> str:
        match str(kind):
            case "LITERAL":
                return chr(value)
            case "NOT_LITERAL" | "IN" | "ANY":
                return self._character(_read_class(kind, tuple(value) if str(kind) == "IN" else value, flags))
            case "BRANCH":
                return self._sequence(self._chance.choice(value[1]) if self._chance else value[1][0], flags)
            case "SUBPATTERN":
                number, on, off, body = value
                self._groups[number] = self._sequence(body, (flags | on) & ~off)
                return self._groups[number]
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                low, high, body = value
                return self._repeat(low, high, body, flags)
            case "ATOMIC_GROUP":
                return self._sequence(value, flags)
            case "GROUPREF":
                return self._groups.get(value, "")
            case "GROUPREF_EXISTS":
                return self._sequence(value[1] if value[0] in self._groups else value[2] or (), flags)
            case "ASSERT" if value[0] > 0 and self._chance and self._chance.random() < 0.8:
                self._wanted += _Speller(self._chance).spell(value[1], flags, 0)
        return ""

    def _repeat(self, low: int, high: int, body: Any, flags: int) -> str:
        self._repeats += low
        if self._repeats > LONGEST:
            raise _TooLong
        parts = [self._sequence(body, flags) for _ in range(low)]
        passes = self._chance is not None and self._chance.random() < 0.3  # so that later repeats get a turn
        while len(parts) < high and (self._extra > 0 or self._wanted) and not passes:
            before, self._extra, wanted = self._extra, 0, len(self._wanted)
            parts.append(self._sequence(body, flags))
            self._extra = before - max(1, len(parts[-1]))
            passes = self._extra <= 0 and len(self._wanted) >= wanted
        return "".join(parts)

    def _character(self, allowed: _Class) -> str:
        if wanted := next((one for one in self._wanted if one in allowed.printable), None):
            self._wanted.remove(wanted)
            return wanted
        if (chance := self._chance) is None:
            return allowed.printable[:1] or chr(allowed.ranges[0][0])
        pool = (allowed.plain if chance.random() < 0.7 else "") or allowed.printable
        return chance.choice(pool) if pool else chr(chance.randint(*chance.choice(allowed.ranges)))
