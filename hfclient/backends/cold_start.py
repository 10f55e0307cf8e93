"""Lets all of a client's callers wait out one cold start with one series of polls.

Nobody is appointed. Each poll is a turn that whichever caller is awake may take, so a caller that is
cancelled or runs out of time leaves nothing to hand over.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Literal

Turn = Literal["request", "knock"]

_SLOW_POLL = 1.0  # a poll that lasts this long may be generating, and the others should not wait for its end
_SHORTEST_GAP = 0.25


class ColdStartGate:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._lock = threading.RLock()
        self._awake: Future[None] | None = None
        self._waiting = 0
        self._in_flight: set[Turn] = set()
        self._next_poll = self._not_before = 0.0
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
        """Note a cold answer. Returns what completes when the endpoint is up, and whether this is news."""
        with self._lock:
            news = self._awake is None
            self._awake = self._awake or Future()
            return self._awake, news

    def open(self) -> None:
        with self._lock:
            awake, self._awake = self._awake, None
            self.polls, self._next_poll, self._not_before = 0, 0.0, 0.0
        if awake is not None:
            awake.set_result(None)

    def schedule(self, delay: float) -> None:
        """After a poll: the next is due in `delay` seconds."""
        with self._lock:
            self.polls += 1
            self._next_poll = self._now() + delay

    def postpone(self, seconds: float) -> None:
        """The server asked for a pause, which binds every caller."""
        with self._lock:
            self._not_before = max(self._not_before, self._now() + seconds)

    def until_turn(self) -> float:
        wait = max(self._next_poll, self._not_before) - self._now()
        return wait if wait > 0 else _SLOW_POLL

    def take_turn(self, *, early: bool) -> Turn | None:
        """A caller that is about to give up may poll `early`."""
        with self._lock:
            now = self._now() + 0.005  # timers may fire a moment early
            if now < self._not_before or (now < self._next_poll and not early) or "knock" in self._in_flight:
                return None
            turn: Turn = "knock" if self._in_flight else "request"
            self._in_flight.add(turn)
            self._next_poll = now + _SLOW_POLL
            if early:
                self._not_before = now + _SHORTEST_GAP
            return turn

    def end_turn(self, turn: Turn) -> None:
        with self._lock:
            self._in_flight.discard(turn)
