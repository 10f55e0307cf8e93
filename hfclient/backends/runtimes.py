"""The two ways to wait: by blocking a thread, and on an event loop (asyncio's or trio's)."""

import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar, cast

import anyio
import anyio.lowlevel
import anyio.to_thread

from hfclient.backends.base import CallContext, Errand, Runtime
from hfclient.isolation import NotBrief, briefly, until

_T = TypeVar("_T")


def run_sync(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Run a coroutine that only ever blocks, and so ends in its first step."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(_T, done.value)
    coroutine.close()
    raise RuntimeError("A blocking call tried to suspend. This is a bug in hfclient.")


POLL_SECONDS = 0.25


class SyncRuntime:
    """The `Runtime` of `Client`: it blocks the thread, and never suspends."""

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        # A bare lock is the cheapest to release, which the local engine does for every token of a stream.
        pending, end = threading.Lock(), time.monotonic() + seconds
        pending.acquire()
        future.add_done_callback(lambda _: pending.release())
        # Short waits, because a Ctrl-C that comes just as a wait begins stays pending until it ends.
        while not pending.acquire(timeout=max(0.0, min(POLL_SECONDS, end - time.monotonic()))):
            if time.monotonic() >= end:
                return future.done()
        return True

    async def compute(self, work: Callable[[], _T]) -> _T:
        return work()

    async def detach(self, errand: Errand) -> None:
        threading.Thread(target=lambda: run_sync(errand(self)), name="hfclient-errand", daemon=True).start()


# asyncio holds its tasks only weakly.
_background: set[object] = set()


class EventLoop:
    """The running event loop, as other threads and finalizers may use it."""

    def __init__(self) -> None:
        self.native: Any = anyio.lowlevel.current_token().native_token
        self._is_asyncio = hasattr(self.native, "call_soon_threadsafe")

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Returns false if the loop has ended."""
        schedule = self.native.call_soon_threadsafe if self._is_asyncio else self.native.run_sync_soon
        with contextlib.suppress(RuntimeError):
            schedule(callback)
            return True
        return False

    def is_alive(self) -> bool:
        return self.call_soon(lambda: None)

    def spawn_soon(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        context = contextvars.copy_context()  # asyncio passes it on by itself

        def spawn() -> None:
            if self._is_asyncio:
                task = self.native.create_task(work())
                _background.add(task)
                task.add_done_callback(_background.discard)
            else:
                import trio

                with contextlib.suppress(RuntimeError):  # the run is shutting down
                    trio.lowlevel.spawn_system_task(work, context=context)

        self.call_soon(spawn)


class AsyncRuntime:
    """The `Runtime` of `AsyncClient`."""

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        loop, done = EventLoop(), anyio.Event()
        future.add_done_callback(lambda _: loop.call_soon(done.set))
        with anyio.move_on_after(seconds):
            await done.wait()
        return future.done()

    async def compute(self, work: Callable[[], _T]) -> _T:
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True)

    async def detach(self, errand: Errand) -> None:
        EventLoop().spawn_soon(lambda: errand(self))


async def offload(runtime: Runtime, work: Callable[[], _T], context: CallContext | None = None) -> _T:
    """Run pure work that may be slow: here if it is brief, and else again through `runtime.compute`.

    The slow parts of `work` belong under `isolation.bounded`. Their worker is killed when the caller is
    cancelled, or at the deadline of `context`, which raises `RequestTimeout`.
    """
    seconds = context.remaining if context else math.inf
    if isinstance(runtime, SyncRuntime) and seconds == math.inf:
        return work()
    with contextlib.suppress(NotBrief):
        return briefly(work)
    end, has_left = time.monotonic() + seconds, threading.Event()
    outcome: Future[_T] = Future()

    def run() -> None:
        with contextlib.suppress(TimeoutError), until(lambda: has_left.is_set() or time.monotonic() >= end):
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    try:
        if isinstance(runtime, AsyncRuntime):
            with anyio.move_on_after(seconds):
                await runtime.compute(run)
        else:
            await runtime.compute(lambda: _run_for_at_most(run, seconds))
    finally:
        has_left.set()
    if not outcome.done():
        raise context.timeout_error() if context else TimeoutError
    return outcome.result()


def _run_for_at_most(work: Callable[[], None], seconds: float) -> None:
    """A user's validator cannot be interrupted, so under a deadline it gets a thread that can be left."""
    if seconds == math.inf:
        work()
        return
    run = contextvars.copy_context().run
    thread = threading.Thread(target=run, args=(work,), name="hfclient-deadline", daemon=True)
    thread.start()
    thread.join(min(seconds, threading.TIMEOUT_MAX))
