"""The thread and the event loop on which `hfclient.serve` borrows a client."""

import asyncio
import contextvars
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from hfclient.backends.fallback import Route
from hfclient.backends.http.transport.guest import GuestConnections
from hfclient.backends.runtimes import AsyncRuntime
from hfclient.backends.threaded import ThreadedBackend
from hfclient.client.handle import ClientHandle
from hfclient.server.config import Config
from hfclient.server.running import Server

_T = TypeVar("_T")
_JOIN_SECONDS = 10  # a user's own transport, hook or validator cannot be interrupted


class ServerThread:
    """A server that listens once it is made, and frees what it opened before it has `ended`."""

    def __init__(self, handle: ClientHandle) -> None:
        self.key = secrets.token_urlsafe(32)
        self.ended: Future[None] = Future()
        config = Config(port=0, key=self.key, drain_timeout=0, is_embedded=True)
        # Twice the requests, for the threads of those that were cancelled and have yet to notice.
        self._runtime = _PooledRuntime(2 * config.max_requests)
        self._connections = GuestConnections()
        self._server = Server(self._borrow(handle), config)
        self.url = self._server.url
        self._thread = threading.Thread(target=self._run, name="hfclient-serve", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._server.stop()

    def join(self) -> None:
        """Raises what ended the server, if it was not `stop`."""
        if self._thread.is_alive() or self.ended.done():  # a forked child has no such thread
            self._thread.join()
            self.ended.result()

    def _borrow(self, handle: ClientHandle) -> ClientHandle:
        """The same backends, with their rate limits, cold starts and local model, for this thread's loop."""
        if isinstance(handle.runtime, AsyncRuntime):
            return handle.wrap_attempts(self._connections.adopt).replace(runtime=self._runtime)
        (backend, _), *fallbacks = map(_without_blocking, handle.routes)
        return handle.replace(backend=backend, fallbacks=tuple(fallbacks), runtime=self._runtime)

    def _run(self) -> None:
        try:
            try:
                asyncio.run(self._serve())
            finally:
                self._runtime.close()
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    async def _serve(self) -> None:
        try:
            await self._server.serve()
        finally:
            await self._connections.close()


def _without_blocking(route: Route) -> Route:
    """The local backend waits only through the runtime that it is given."""
    backend, settings = route
    return route if backend.info.is_local else Route(ThreadedBackend.around(backend), settings)


class _PooledRuntime(AsyncRuntime):
    """Computes on threads that can be joined, which anyio's cannot."""

    def __init__(self, size: int) -> None:
        self._threads: list[threading.Thread] = []
        self._pool = ThreadPoolExecutor(
            size, "hfclient-serve", initializer=lambda: self._threads.append(threading.current_thread())
        )

    async def compute(self, work: Callable[[], _T]) -> _T:
        run = contextvars.copy_context().run
        return await asyncio.wrap_future(self._pool.submit(run, work))

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        end = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, end - time.monotonic()))
