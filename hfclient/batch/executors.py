"""Where workers run: on threads for `Client`, and as tasks for `AsyncClient`."""

import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio

from hfclient.backends.base import Errand, Runtime
from hfclient.backends.runtimes import POLL_SECONDS, EventLoop, run_sync

_T = TypeVar("_T")
Work = Callable[[], Coroutine[Any, Any, None]]


class BatchStopped(BaseException):
    """Unwinds a worker whose batch has ended. Like a cancellation, it is not for a call to handle."""


class ThreadExecutor:
    """Threads cannot be cancelled, so their waits poll a stop flag. A request in flight runs to its end."""

    def __init__(self, runtime: Runtime) -> None:
        self._inner = runtime
        self.runtime: Runtime = self
        self._stopped = False

    def start(self, work: Work) -> None:
        run = contextvars.copy_context().run
        threading.Thread(target=lambda: run(run_sync, work()), name="hfclient-batch", daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    async def sleep(self, seconds: float) -> None:
        while seconds > 0:
            self._check()
            await self._inner.sleep(min(seconds, POLL_SECONDS))
            seconds -= POLL_SECONDS

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        while True:
            self._check()
            if await self._inner.wait(future, min(seconds, POLL_SECONDS)):
                return True
            if (seconds := seconds - POLL_SECONDS) <= 0:
                return False

    async def compute(self, work: Callable[[], _T]) -> _T:
        self._check()
        return await self._inner.compute(work)

    async def detach(self, errand: Errand) -> None:
        await self._inner.detach(errand)

    def _check(self) -> None:
        if self._stopped:
            raise BatchStopped


class TaskExecutor:
    """Independent tasks, because a task group would hold a cancel scope open in the caller's loop."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._scopes: dict[anyio.CancelScope, EventLoop] = {}
        self._stopped = False

    def start(self, work: Work) -> None:
        loop = EventLoop()

        async def guarded() -> None:
            with anyio.CancelScope() as scope:
                self._scopes[scope] = loop
                try:
                    if not self._stopped:
                        await work()
                finally:
                    del self._scopes[scope]

        loop.spawn_soon(guarded)

    def stop(self) -> None:
        """Cancel the workers, without waiting for them. May be called from any thread."""
        self._stopped = True
        for scope, loop in self._scopes.copy().items():
            loop.call_soon(scope.cancel)
