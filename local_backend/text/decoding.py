"""Turn generated tokens into text as they come."""

import codecs
from collections.abc import Mapping, Sequence

from hfclient.structured.streaming.stops import StopFilter
from local_backend.text.splitting import Layout, Parts, Splitter


class TextDecoder:
    """Delivers only whole characters, and no part of a stop string. Stop strings apply to content alone."""

    def __init__(self, layout: Layout, symbols: Mapping[int, str], stops: Sequence[str] = ()) -> None:
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._symbols = symbols
        self._stops = StopFilter(stops)
        self._tokens = 0
        self.splitter = Splitter(layout)
        self.reasoned = 0
        """How many tokens the thought took, with its markers."""
        self.called = False

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    @property
    def in_call(self) -> bool:
        """Whether a call has begun. Its frame is matched exactly, spaces included."""
        return self.splitter.in_call

    def feed(self, token: int, piece: bytes) -> Parts:
        was_thinking = self.splitter.stage == "thinking"
        parts = self.splitter.feed(self._characters.decode(piece) + self._symbols.get(token, ""))
        self._tokens += 1
        if was_thinking or self.splitter.stage == "thinking":
            self.reasoned = self._tokens
        return self._cut(parts, content_ends=bool(parts.calls))

    def flush(self) -> Parts:
        """The text held for a marker or stop string that never came. Half a character is dropped."""
        return self._cut(self.splitter.finish(), content_ends=True)

    def _cut(self, parts: Parts, *, content_ends: bool) -> Parts:
        parts.content = self._stops.feed(parts.content) + (self._stops.flush() if content_ends else "")
        if self.stopped:
            parts.calls = []
        self.called |= bool(parts.calls)
        return parts
