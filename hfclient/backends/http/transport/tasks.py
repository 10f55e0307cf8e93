"""Tasks that their caller's cancellation does not reach.

An anyio shield is not enough on asyncio, where `Task.cancel()` goes through it. `asyncio.gather` inside an
anyio cancel scope, as under Starlette, calls that on every turn of the loop.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar, cast

import anyio

from hfclient.backends.http.transport.transports import RequestAborted
from hfclient.backends.runtimes import EventLoop

_T = TypeVar("_T")

# asyncio holds its tasks only weakly.
_running: set[object] = set()


class DetachedTask(Generic[_T]):
    """Work that goes on whatever becomes of the task that started it."""

    def __init__(self, loop: EventLoop, work: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        self.value: _T | None = None
        self.is_done = False
        self._error: BaseException | None = None
        self._done = anyio.Event()
        if isinstance(loop.native, asyncio.AbstractEventLoop):
            _running.add(task := loop.native.create_task(self._run(work)))
            task.add_done_callback(self._forget)
        else:
            import trio

            trio.lowlevel.spawn_system_task(self._run, work, context=contextvars.copy_context())

    async def wait(self) -> None:
        if not self.is_done:
            await self._done.wait()

    def result(self) -> _T:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or its traceback would be a cycle
        return cast(_T, self.value)

    async def _run(self, work: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        try:
            self.value = await work()
        except GeneratorExit:
            raise
        except anyio.get_cancelled_exc_class():  # as all tasks are when their loop ends
            self._end(RequestAborted())
            raise
        except BaseException as error:
            self._end(error)
        else:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        self.is_done, self._error = True, error
        self._done.set()

    def _forget(self, task: object) -> None:
        _running.discard(task)
        if not self.is_done:  # it was cancelled before it began
            self._end(RequestAborted())


async def run_to_end(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Finish `work` even if the caller is cancelled."""
    loop = EventLoop()
    with anyio.CancelScope(shield=True):
        if isinstance(loop.native, asyncio.AbstractEventLoop):
            task = DetachedTask(loop, work)
            await task.wait()
            with contextlib.suppress(RequestAborted):
                task.result()
        else:
            await work()
