"""A clock that jumps ahead whenever every call that runs on it is waiting."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from hfclient.backends.base import CallContext, Runtime, Stopwatch

_T = TypeVar("_T")


class Clock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._offset = -time.monotonic()
        self._calls: set[Stopwatch] = set()
        self._alarms: dict[Future[None], float] = {}
        """One for each call that is waiting, with when it is due."""

    def now(self) -> float:
        return time.monotonic() + self._offset

    @contextlib.contextmanager
    def running(self, context: CallContext) -> Iterator[CallContext]:
        """Gives a context that waits on this clock. Meanwhile the call's limits count the skipped time."""
        stopwatch, real_now = context.stopwatch, context.stopwatch.now
        with self._lock:
            stopwatch.now, stopwatch.started = self.now, self.now() - context.elapsed
            self._calls.add(stopwatch)
        try:
            yield dataclasses.replace(context, runtime=_Skipping(context.runtime, self))
        finally:
            with self._lock:
                stopwatch.now, stopwatch.started = real_now, real_now() - context.elapsed
                self._calls.remove(stopwatch)
                self._skip()

    async def wait(self, real: Runtime, future: Future[Any], seconds: float) -> bool:
        alarm: Future[None] = Future()
        with self._lock:
            self._alarms[alarm] = self.now() + seconds
        try:
            future.add_done_callback(lambda _: self._ring(alarm))
            self._skip()
            await real.wait(alarm, seconds)
        finally:
            self._ring(alarm)
        return future.done()

    def _skip(self) -> None:
        with self._lock:
            # A call that is not waiting has a request in flight, whose answer the others must not outrun.
            if not self._alarms or len(self._alarms) < len(self._calls):
                return
            alarm = min(self._alarms, key=self._alarms.__getitem__)
            if (gap := max(0.0, self._alarms[alarm] - self.now())) < math.inf:
                self._offset += gap
                self._ring(alarm)

    def _ring(self, alarm: Future[None]) -> None:
        with self._lock:
            if self._alarms.pop(alarm, None) is not None:
                alarm.set_result(None)


class _Skipping:
    def __init__(self, real: Runtime, clock: Clock) -> None:
        self._real = real
        self._clock = clock

    async def sleep(self, seconds: float) -> None:
        await self.wait(Future(), seconds)

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        return await self._clock.wait(self._real, future, seconds)

    async def compute(self, work: Callable[[], _T]) -> _T:
        return await self._real.compute(work)
