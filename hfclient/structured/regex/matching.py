"""Match an answer against a user's pattern, without waiting for ever.

A repeated group, as in `(a+ ?)+\\.`, can take `re` exponential time, and nothing interrupts it. Such patterns
go to the `regex` package, which has a time limit.
"""

import contextlib
import functools
import math
import re
from typing import Any

SECONDS = 1.0

_REPEATED_GROUP = re.compile(r"\)[*+{]")
_READ_OTHERWISE = re.compile(r"\[:\^?[a-z]+:\]|(?<!\\)\{[0-9<=]*[deis]")  # POSIX classes, fuzzy matching
_MOST_UNROLLED = 100_000  # `regex` writes a counted repeat out in memory


class TooSlow(Exception):
    def __init__(self, pattern: str) -> None:
        super().__init__(
            f"it could not be matched to {pattern[:200]!r} in {SECONDS:g} s, "
            "so write that pattern without a repeat inside a repeat"
        )


def matches(pattern: str, text: str, *, whole: bool) -> bool:
    if (timed := _timed(pattern)) is None:
        return (re.fullmatch if whole else re.search)(pattern, text) is not None
    try:
        return (timed.fullmatch if whole else timed.search)(text, timeout=SECONDS) is not None
    except TimeoutError:
        raise TooSlow(pattern) from None


@functools.lru_cache(maxsize=256)
def _timed(pattern: str) -> Any:
    if not _REPEATED_GROUP.search(pattern) or _READ_OTHERWISE.search(pattern):
        return None
    if math.prod(int(count) for count in re.findall(r"\{0*([1-9][0-9]{0,9})", pattern)) > _MOST_UNROLLED:
        return None
    import regex

    with contextlib.suppress(regex.error, RecursionError):
        return regex.compile(pattern, regex.VERSION0)
    return None
