"""Cut a stream of text at a stop string."""

import bisect
from collections.abc import Sequence


class StopFilter:
    """Holds back text that may be the start of a stop string, so that no part of one is delivered."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self.held = ""
        """The longest suffix so far that is a prefix of a stop string."""
        self.stopped = False
        self.rest = ""
        """What followed the stop string in the piece that completed it."""

    def feed(self, text: str) -> str:
        if self.stopped:
            return ""
        text = self.held + text
        # The match that ends first wins, so the result does not depend on how the text was cut up.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.stopped, self.held, self.rest = True, "", text[end:]
            return text[:start]
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        safe = next((at for at in starts if self._begins_a_stop(text[at:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the held text at the end of the stream."""
        held, self.held = self.held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        at = bisect.bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
