"""Match text against a user's pattern, with a time limit.

A repeated group, as in `(a+ ?)+\\.`, can take `re` exponential time, and nothing interrupts it. Such patterns
go to the `regex` package, which takes a timeout.
"""

import contextlib
import functools
import math
import re
from typing import Any

from hfclient.structured.regex.foreign import to_python

TIMEOUT = 1.0

_REPEATED_GROUP = re.compile(r"\)[*+{]")
_ENGINES_DIFFER = re.compile(r"(?<!\\)\{[0-9<=]*[deis]")  # fuzzy matching
_MAX_UNROLLED = 100_000  # `regex` writes a counted repeat out in memory


def matches(pattern: str, text: str, *, whole: bool = False) -> bool:
    """Raises `TimeoutError`, with a message that reads as the reason for rejecting `text`."""
    pattern = to_python(pattern)
    if (compiled := _interruptible(pattern)) is None:
        return (re.fullmatch if whole else re.search)(pattern, text) is not None
    try:
        return (compiled.fullmatch if whole else compiled.search)(text, timeout=TIMEOUT) is not None
    except TimeoutError:
        raise TimeoutError(
            f"it could not be matched to {pattern[:200]!r} in {TIMEOUT:g} s, "
            "so write that pattern without a repeat inside a repeat"
        ) from None


def matches_in_time(pattern: str, text: str, *, whole: bool = False) -> bool:
    """A timeout counts as a mismatch, since catastrophic backtracking nearly always ends in one."""
    with contextlib.suppress(TimeoutError):
        return matches(pattern, text, whole=whole)
    return False


@functools.lru_cache(maxsize=256)
def _interruptible(pattern: str) -> Any:
    """The pattern compiled by `regex`, or `None` if `re` is safe or `regex` cannot stand in for it."""
    if not _REPEATED_GROUP.search(pattern) or _ENGINES_DIFFER.search(pattern):
        return None
    if math.prod(int(count) for count in re.findall(r"\{0*([1-9][0-9]{0,9})", pattern)) > _MAX_UNROLLED:
        return None
    import regex

    with contextlib.suppress(regex.error, RecursionError):
        return regex.compile(pattern, regex.VERSION0)
    return None
