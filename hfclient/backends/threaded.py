"""A `Client`'s chain, for a caller on an event loop: what would block runs on other threads."""

import contextlib
import dataclasses
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

import httpx

from hfclient.backends.base import Backend, BackendReply, CallContext, Event, Runtime, WrapperBackend
from hfclient.backends.http.transport.transports import CLOSED_EXTENSION, ResponseBody, Transport
from hfclient.backends.runtimes import SyncRuntime, run_sync
from hfclient.batch.executors import ThreadExecutor
from hfclient.types.request import Request
from hfclient.types.results import Meta, ServerInfo

_T = TypeVar("_T")


class ThreadedBackend(WrapperBackend):
    """Runs `inner` through `runtime.compute`. A cancellation ends its waits and hangs up on its server."""

    @classmethod
    def around(cls, blocking: Backend) -> "ThreadedBackend":
        return cls(blocking.wrap_transport(_HangUpTransport))

    async def ready(self, context: CallContext) -> ServerInfo:
        return await _on_thread(self.inner.ready, context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        async def run(blocking: CallContext) -> BackendReply:
            reply = await self.inner.run(request, blocking)
            context.closed.add_done_callback(lambda _: run_sync(reply.close()))  # nobody else will have it
            return reply

        return _ThreadedReply(await _on_thread(run, context), context.runtime)


async def _on_thread(step: Callable[[CallContext], Coroutine[Any, Any, _T]], context: CallContext) -> _T:
    waits = ThreadExecutor(SyncRuntime())
    blocking = dataclasses.replace(context, runtime=waits)
    try:
        return await context.runtime.compute(lambda: run_sync(step(blocking)))
    except BaseException as error:
        if not isinstance(error, Exception):  # a cancellation, which the thread knows nothing of
            waits.stop()
            with contextlib.suppress(InvalidStateError):
                context.closed.set_result(None)
        raise


class _ThreadedReply:
    """A blocking reply. Closing it does not block, and ends a read that is under way."""

    def __init__(self, inner: BackendReply, runtime: Runtime) -> None:
        self._inner = inner
        self._runtime = runtime

    @property
    def meta(self) -> Meta:
        return self._inner.meta

    async def read(self) -> Event | None:
        return await self._runtime.compute(lambda: run_sync(self._inner.read()))

    async def close(self) -> None:
        await self._inner.close()


class _HangUpTransport:
    """Also ends a request whose headers have come, and whose answer has not yet begun."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        return self._inner.build(method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        closed: Future[None] = request.extensions[CLOSED_EXTENSION]
        body = await self._inner.send(request, seconds)
        closed.add_done_callback(lambda _: run_sync(body.close()))
        return body

    async def close(self) -> None:
        await self._inner.close()
