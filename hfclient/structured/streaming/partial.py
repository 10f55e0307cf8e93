"""Snapshots of an answer that is still arriving."""

from collections.abc import Callable
from typing import Any

import pydantic_core

from hfclient.structured.streaming.json_text import parse_partial

# Past `_EAGER_LENGTH` characters, a snapshot waits until the part beyond that has grown by `_GROWTH`.
# Snapshot sizes then form a geometric series, so their total cost is linear.
_EAGER_LENGTH = 2048
_GROWTH = 1 / 32


class PartialParser:
    """Gives the value of a growing text, whenever that has changed."""

    def __init__(self, text_so_far: Callable[[], str], *, as_json: bool) -> None:
        self._text_so_far = text_so_far
        self._as_json = as_json
        self._length = 0
        self._last = b""

    def take(self, length: int, *, final: bool = False) -> list[Any]:
        """The value so far, in a list; an empty list if it is unchanged or not yet due."""
        if not final and length - self._length <= max(0, self._length - _EAGER_LENGTH) * _GROWTH:
            return []
        self._length = length
        text = self._text_so_far()
        try:
            value = parse_partial(text, final=final) if self._as_json else text
            # Compared as bytes, because the caller may change a snapshot.
            encoded = pydantic_core.to_json(value)
        except ValueError:  # nothing yet, or not JSON, which validation will report
            return []
        if encoded == self._last:
            return []
        self._last = encoded
        return [value]
