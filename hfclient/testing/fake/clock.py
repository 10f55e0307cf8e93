"""Virtual time for a fake endpoint's own clients, and real time for every other client."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from hfclient.backends.base import (
    Backend,
    BackendReply,
    CallContext,
    Errand,
    Runtime,
    Stopwatch,
    WrapperBackend,
)
from hfclient.backends.resume import ResumeBackend
from hfclient.errors import RequestTimeout
from hfclient.forks import after_fork
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

CLOCK_HEADER = "x-hfclient-fake-clock"
"""Tells the endpoint that a request comes from a caller on its clock. It is not recorded."""

_T = TypeVar("_T")
_TICK = 2.0**-30


def _in_ticks(seconds: float) -> float:
    """Whole ticks add up exactly. Rounding is up, so that no time limit is left just short of its end."""
    return seconds if seconds == math.inf else (seconds // _TICK + 2) * _TICK


class VirtualClock:
    """Stands still while any call on it is busy, and jumps to the next timer when all of them are waiting."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._created = time.monotonic()
        self._now = 0.0
        self._calls = 0
        self._timers: dict[Future[None], float] = {}
        self._real_at_last_call = 0.0
        self._idle, self._idle_since = 0.0, self._created
        self.last_call_began = 0.0
        """When the latest call began, by `wall`."""
        after_fork(self, VirtualClock._forget_calls)

    def now(self) -> float:
        return self._now

    def for_clients(self) -> float:
        """Virtual time, and the real time in which no call was under way: a cooldown passes between calls."""
        return self._now + self._idle + (0.0 if self._calls else time.monotonic() - self._idle_since)

    def wall(self) -> float:
        """Virtual and real time together: the clock of a client that really sleeps."""
        return self._now + time.monotonic() - self._created

    def timestamp(self, *, virtual: bool) -> float:
        """When a request arrived. For a `virtual` caller, real time counts only between calls."""
        return self._now + self._real_at_last_call if virtual else self.wall()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Count a call as busy, except while it is in `wait`."""
        with self._lock:
            if not self._calls:
                self._idle += _in_ticks(time.monotonic() - self._idle_since)
            self._calls += 1
            self.last_call_began = self.wall()
            self._real_at_last_call = self.last_call_began - self._now
        try:
            yield
        finally:
            with self._lock:
                self._idle_since = time.monotonic()
                self._calls -= 1
                self._jump_if_idle()

    async def wait(self, real: Runtime, future: Future[Any], seconds: float) -> bool:
        timer: Future[None] = Future()
        with self._lock:
            self._timers[timer] = due = self._now + _in_ticks(seconds)
        try:
            future.add_done_callback(lambda _: self._fire(timer))
            self._jump_if_idle()
            # A busy call may be stalled, or waiting for this one, so no wait lasts longer than a real one.
            if not await real.wait(timer, seconds):
                with self._lock:
                    self._now = max(self._now, due)
        finally:
            self._fire(timer)
        return future.done()

    def _forget_calls(self) -> None:
        """The parent's calls never end in a child, and would keep the clock from jumping."""
        self._lock, self._calls, self._timers = threading.RLock(), 0, {}

    def _jump_if_idle(self) -> None:
        with self._lock:
            if len(self._timers) >= self._calls and min(self._timers.values(), default=math.inf) < math.inf:
                timer = min(self._timers, key=self._timers.__getitem__)
                self._now = max(self._now, self._timers[timer])
                self._fire(timer)

    def _fire(self, timer: Future[None]) -> None:
        with self._lock:
            if self._timers.pop(timer, None) is not None:
                timer.set_result(None)


class _VirtualRuntime:
    """A runtime that waits on a virtual clock."""

    def __init__(self, real: Runtime, clock: VirtualClock) -> None:
        self._real = real
        self._clock = clock

    async def sleep(self, seconds: float) -> None:
        await self.wait(Future(), seconds)

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        return await self._clock.wait(self._real, future, seconds)

    async def compute(self, work: Callable[[], _T]) -> _T:
        return await self._real.compute(work)

    async def detach(self, errand: Errand) -> None:
        await errand(self)  # it takes no virtual time, and a test should not have to wait for it


class Outage:
    """A cold start or a rate limit, which lasts `seconds` from now on each caller's own clock."""

    def __init__(self, clock: VirtualClock, seconds: float) -> None:
        self._clock = clock
        self._seconds = seconds
        self._began, self._ends_by_wall = clock.now(), clock.wall() + seconds

    def remaining(self, wall: float | None = None) -> float:
        """Seconds left at the time `wall`, or else for a caller in virtual time."""
        if wall is not None:
            return min(self._seconds, self._ends_by_wall - wall)
        if self._clock.last_call_began >= self._ends_by_wall:  # the caller's own code slept through it
            return 0.0
        return self._seconds - (self._clock.now() - self._began)


def with_virtual_time(backend: Backend, clock: VirtualClock, is_down: Callable[[], bool]) -> Backend:
    # Resuming is done outside the clock's wrapper, so that each resumed request passes through it too.
    backend = backend.wrap_attempts(lambda inner: _RealTimeBackend(inner, is_down))
    return ResumeBackend(_VirtualTimeBackend(backend, clock))


class _VirtualTimeBackend(WrapperBackend):
    """Runs the retries of `inner` in virtual time, with its own resuming turned off."""

    def __init__(self, inner: Backend, clock: VirtualClock) -> None:
        super().__init__(inner)
        self._clock = clock

    async def ready(self, context: CallContext) -> ServerInfo:
        with self._virtual(context) as virtual:
            return await self.inner.ready(virtual)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        with self._virtual(context) as virtual:
            return await self.inner.run(request, virtual)

    @contextlib.contextmanager
    def _virtual(self, context: CallContext) -> Iterator[CallContext]:
        headers = {**(context.settings.headers or {}), CLOCK_HEADER: str(id(self._clock))}
        with self._clock.call():
            virtual = dataclasses.replace(
                context,
                settings=dataclasses.replace(context.settings, headers=headers, resume=False),
                runtime=_VirtualRuntime(context.runtime, self._clock),
                stopwatch=_stopwatch(
                    self._clock.for_clients, context.elapsed if context.stats.attempts else 0.0
                ),
            )
            try:
                yield virtual
            finally:
                context.stopwatch.started -= virtual.elapsed - context.elapsed


class _RealTimeBackend(WrapperBackend):
    """Runs each attempt in real time, so that a deadline can end a slow reply."""

    def __init__(self, inner: Backend, is_down: Callable[[], bool]) -> None:
        super().__init__(inner)
        self._is_down = is_down

    async def ready(self, context: CallContext) -> ServerInfo:
        with self._timed(context) as timed:
            return await self.inner.ready(timed)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        with self._timed(context) as timed:
            return await self.inner.run(request, timed)

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Backend:
        return wrap(self)  # other wrappers must see the virtual clock

    @contextlib.contextmanager
    def _timed(self, context: CallContext) -> Iterator[CallContext]:
        if self._is_down():  # the refusal takes no virtual time, so no deadline can pass meanwhile
            yield dataclasses.replace(context, settings=dataclasses.replace(context.settings, deadline=None))
            return
        timed = dataclasses.replace(context, stopwatch=_stopwatch(time.monotonic, context.elapsed))
        # Only an attempt that is answered or times out adds to the call's elapsed time.
        try:
            yield timed
        except RequestTimeout:
            context.stopwatch.started -= timed.elapsed - context.elapsed
            raise
        context.stopwatch.started -= timed.elapsed - context.elapsed


def _stopwatch(now: Callable[[], float], elapsed: float) -> Stopwatch:
    stopwatch = Stopwatch(now)
    stopwatch.started -= elapsed
    return stopwatch
