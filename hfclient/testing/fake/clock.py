"""A clock that jumps ahead whenever every call that runs on it is waiting."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from hfclient.backends.base import CallContext, Runtime

_T = TypeVar("_T")


class Clock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._offset = -time.monotonic()
        self._budgets: dict[int, CallContext] = {}
        self._alarms: dict[Future[None], float] = {}
        """One for each call that is waiting, with when it is due."""

    def now(self) -> float:
        return time.monotonic() + self._offset

    @contextlib.contextmanager
    def running(self, budget: CallContext) -> Iterator[None]:
        """Meanwhile a call waits on this clock, and its limits count the time that is skipped."""
        real, budget.runtime = budget.runtime, _Skipping(budget.runtime, self)
        with self._lock:
            self._budgets[id(budget)] = budget
        try:
            yield
        finally:
            budget.runtime = real
            with self._lock:
                del self._budgets[id(budget)]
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
            if not self._alarms or len(self._alarms) < len(self._budgets):
                return
            alarm = min(self._alarms, key=self._alarms.__getitem__)
            if (gap := max(0.0, self._alarms[alarm] - self.now())) < math.inf:
                self._offset += gap
                for budget in self._budgets.values():
                    budget.started -= gap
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
