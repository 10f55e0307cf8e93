"""Where workers run: on threads for `Client`, and as tasks for `AsyncClient`."""

import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

import anyio

from hfclient.backends.base import Runtime
from hfclient.backends.runtimes import Loop, finish

_T = TypeVar("_T")
Work = Callable[[], Coroutine[Any, Any, None]]

_SLICE = 0.25


class Stopped(BaseException):
    """Unwinds a worker whose batch has ended. Like a cancellation, it is not for a call to handle."""


class Crew(Protocol):
    @property
    def runtime(self) -> Runtime:
        """How its workers wait."""
        ...

    def start(self, work: Work) -> None: ...

    def stop(self) -> None:
        """Interrupt the workers, without waiting for them. May be called from any thread."""
        ...


class Threads:
    """A thread cannot be cancelled, so its waits look up now and then. One in a request sees it out."""

    def __init__(self, runtime: Runtime) -> None:
        self._inner = runtime
        self._stopped = False

    @property
    def runtime(self) -> Runtime:
        return self

    def start(self, work: Work) -> None:
        context = contextvars.copy_context()
        threading.Thread(
            target=lambda: context.run(finish, work()), name="hfclient-batch", daemon=True
        ).start()

    def stop(self) -> None:
        self._stopped = True

    async def sleep(self, seconds: float) -> None:
        while seconds > 0:
            self._check()
            await self._inner.sleep(min(seconds, _SLICE))
            seconds -= _SLICE

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        while True:
            self._check()
            if await self._inner.wait(future, min(seconds, _SLICE)):
                return True
            if (seconds := seconds - _SLICE) <= 0:
                return False

    async def compute(self, work: Callable[[], _T]) -> _T:
        self._check()
        return await self._inner.compute(work)

    def _check(self) -> None:
        if self._stopped:
            raise Stopped


class Tasks:
    """Each task stands alone, because a task group would hold a cancel scope open between two items."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._scopes: dict[anyio.CancelScope, Loop] = {}
        self._stopped = False

    def start(self, work: Work) -> None:
        loop = Loop()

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
        self._stopped = True
        for scope, loop in self._scopes.copy().items():
            loop.call_soon(scope.cancel)
