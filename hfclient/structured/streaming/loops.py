"""Recognise a text that ends in a loop: the same words, items or digits again and again, or counting.

The text is read as units: a run of digits, or any other character. It loops with a period of `p` units where
each unit equals the one `p` before it. Numbers need not be equal if they go up or down in equal steps.
"""

import re
from collections import defaultdict, deque
from typing import NamedTuple

from hfclient.isolation import check_time

_MAX_PERIOD = 600  # units
_MIN_REPEATS = 3  # after the first time
_MIN_CHARACTERS = 24
_MIN_DIGITS = 16  # the repeats in one number: real ones are shorter
_MAX_DIGITS = 256
_TAIL = 6_000  # characters
_DIGIT_CYCLE = re.compile(r"(\d{1,12}?)\1{3,}$")


class Repetition(NamedTuple):
    """Offsets in the text. The first cycle is `text[start:repeats]`, and the repeats go on to its end."""

    start: int
    repeats: int
    in_digits: bool = False


class LoopDetector:
    """Follows a growing text."""

    def __init__(self) -> None:
        self._length = 0
        self._starts: list[int] = []
        self._numbers: dict[int, int] = {}
        self._seen: defaultdict[str, deque[int]] = defaultdict(deque)
        self._runs: dict[int, int] = {}
        """For each period, how many of the last units repeat."""
        self._digits = ""

    def feed(self, text: str) -> None:
        for character in text:
            check_time()
            if character.isdecimal():
                self._digits += character
            else:
                if self._digits:
                    self._numbers[len(self._starts)] = int(self._digits[-_MAX_DIGITS:])
                    self._add("0", self._length - len(self._digits))
                    self._digits = ""
                self._add(character, self._length)
            self._length += 1

    @property
    def settled(self) -> int:
        """No loop that is found later has repeats before this offset."""
        longest = max(self._runs.values(), default=0)
        return self._starts[-longest] if longest else self._length - len(self._digits)

    def loop(self) -> Repetition | None:
        if len(self._digits) >= _MIN_DIGITS and (found := self._digit_loop()):
            return found
        periods = [(-run, period) for period, run in self._runs.items() if run >= _MIN_REPEATS * period]
        if not periods:
            return None
        run, period = min(periods)
        loop = Repetition(self._starts[run - period], self._starts[run])
        return loop if self._length - loop.repeats >= _MIN_CHARACTERS else None

    def _add(self, unit: str, start: int) -> None:
        index, earlier, before = len(self._starts), self._seen[unit], self._runs
        while earlier and index - earlier[0] > _MAX_PERIOD:
            earlier.popleft()
        self._runs = {index - other: before.get(index - other, 0) + 1 for other in earlier}
        if (number := self._numbers.get(index)) is not None:
            for period, run in self._runs.items():
                if run > period:
                    previous, first = self._numbers[index - period], self._numbers[index - 2 * period]
                    if number - previous != previous - first:
                        self._runs[period] = period
        earlier.append(index)
        self._starts.append(start)

    def _digit_loop(self) -> Repetition | None:
        digits = self._digits[-_MAX_DIGITS:]
        offset = self._length - len(digits)
        cycle = _DIGIT_CYCLE.search(digits)
        if cycle and len(digits) - cycle.end(1) >= _MIN_DIGITS:
            return Repetition(offset + cycle.start(), offset + cycle.end(1), in_digits=True)
        for start in range(len(digits) - _MIN_DIGITS):
            for end in range(start + 1, start + 5):
                if len(digits) - end >= _MIN_DIGITS and _counts_on(digits[start:end], digits[end:]):
                    return Repetition(offset + start, offset + end, in_digits=True)
        return None


def _counts_on(first: str, rest: str) -> bool:
    """As in 9101112."""
    number = int(first)
    while rest and str(number := number + 1).startswith(rest[: len(str(number))]):
        rest = rest[len(str(number)) :]
    return not rest


def ends_in_loop(text: str) -> bool:
    detector = LoopDetector()
    detector.feed(text[-_TAIL:])
    return detector.loop() is not None
