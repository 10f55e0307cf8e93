"""Lets all of a client's callers wait out one cold start with one series of polls.

There is no leader. Whichever caller wakes first claims the next poll, so a caller that is cancelled or times
out has nothing to hand over.
"""

import math
import threading
from concurrent.futures import Future
from typing import Literal

# A poll is the caller's own request or, while one of those is in flight, a warm-up request for one token.
Poll = Literal["request", "warmup"]

_SLOW_POLL = 1.0  # a poll that lasts this long may be generating, and the others should not wait for its end
_MIN_GAP = 0.25


class ColdStartGate:
    """Closed while the endpoint is cold. Times are readings of the callers' clock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._opened: Future[None] | None = None
        self._waiting = 0
        self._in_flight: set[Poll] = set()
        self._next_poll = self._not_before = -math.inf
        self.polls = 0

    def join(self) -> None:
        with self._lock:
            self._waiting += 1

    def leave(self) -> None:
        with self._lock:
            self._waiting -= 1
            if not self._waiting:
                self.open()

    def close(self) -> tuple[Future[None], bool]:
        """Returns a future that completes when the gate opens, and whether it was open until now."""
        with self._lock:
            was_open = self._opened is None
            self._opened = self._opened or Future()
            return self._opened, was_open

    def open(self) -> None:
        with self._lock:
            opened, self._opened = self._opened, None
            self.polls, self._next_poll, self._not_before = 0, -math.inf, -math.inf
        if opened is not None:
            opened.set_result(None)

    def schedule(self, next_poll: float) -> None:
        with self._lock:
            self.polls += 1
            self._next_poll = next_poll

    def postpone(self, until: float) -> None:
        """Apply one caller's Retry-After to all."""
        with self._lock:
            self._not_before = max(self._not_before, until)

    def until_next_poll(self, now: float) -> float:
        wait = max(self._next_poll, self._not_before) - now
        return wait if wait > 0 else _SLOW_POLL

    def claim_poll(self, now: float, *, early: bool) -> Poll | None:
        """A caller that is about to give up may poll `early`."""
        with self._lock:
            now += 0.005  # timers may fire a moment early
            if now < self._not_before or (now < self._next_poll and not early) or "warmup" in self._in_flight:
                return None
            poll: Poll = "warmup" if self._in_flight else "request"
            self._in_flight.add(poll)
            self._next_poll = now + _SLOW_POLL
            if early:
                self._not_before = now + _MIN_GAP
            return poll

    def end_poll(self, poll: Poll) -> None:
        with self._lock:
            self._in_flight.discard(poll)
