"""Match text against a user's pattern, with a time limit.

`re` can take exponential time, and nothing interrupts it. So our own backtracker does the matching, and `re`
gets only the patterns that it cannot take, in a worker process.
"""

import contextlib
import re

from hfclient.isolation import TooCostly, bounded, isolate
from hfclient.structured.caching import cached
from hfclient.structured.regex import syntax
from hfclient.structured.regex.backtracking import Backtracker, NotRegular
from hfclient.structured.regex.foreign import to_python

TIMEOUT = 1.0
_SECONDS_PER_CHARACTER = 2e-5  # so that no answer is rejected for its size alone


def time_limit(text: str) -> float:
    """The CPU time that the checking of `text` may take."""
    return round(TIMEOUT + _SECONDS_PER_CHARACTER * len(text), 1)


def matches(pattern: str, text: str, *, whole: bool = False, is_python: bool = False) -> bool:
    """Raises `TimeoutError`, with a message that reads as the reason for rejecting `text`."""
    match, seconds = matches_python if is_python else _matches_any_syntax, time_limit(text)
    try:
        return bounded(match, pattern, text, whole, subject="Matching", seconds=seconds)
    except TooCostly:
        raise TimeoutError(
            f"it could not be matched to {pattern[:200]!r} in {seconds:g} s, "
            "so write that pattern without a repeat inside a repeat"
        ) from None


def matches_in_time(pattern: str, text: str, *, whole: bool = False) -> bool:
    """A timeout counts as a mismatch, since catastrophic backtracking nearly always ends in one."""
    with contextlib.suppress(TimeoutError):
        return matches(pattern, text, whole=whole)
    return False


def matches_python(pattern: str, text: str, whole: bool = False) -> bool:
    """For a pattern in `re`'s syntax. Call it under `bounded`."""
    if (backtracker := _backtracker(pattern)) is not None:
        return backtracker.matches(text, whole=whole)
    isolate()
    return (re.fullmatch if whole else re.search)(pattern, text) is not None


def _matches_any_syntax(pattern: str, text: str, whole: bool) -> bool:
    return matches_python(to_python(pattern), text, whole)


@cached(500_000)
def _backtracker(pattern: str) -> Backtracker | None:
    syntax.measure(pattern)  # moves to a worker if the pattern is slow to compile
    try:
        return Backtracker(*syntax.parse(pattern))
    except NotRegular:
        return None
