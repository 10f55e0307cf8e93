"""The transport of `AsyncClient`.

asyncio may cancel a task again at every `await`, shielded or not, and httpcore's clean-up does not survive
that. So a request is sent, and its response closed, by a task of its own, which only we cancel. The body is
read by the caller's task, since that must be cheap.
"""

import contextlib
import itertools
import math
import threading
from collections.abc import Callable
from typing import Any, cast

import anyio
import httpx

from hfclient.backends.http.transport import transports
from hfclient.backends.http.transport.pools import ClientPools
from hfclient.backends.http.transport.tasks import DetachedTask, run_to_end
from hfclient.backends.http.transport.tracing import RequestTrace, TraceInfo
from hfclient.backends.http.transport.transports import RequestAborted, ResponseBody
from hfclient.backends.http.transport.watchdog import SocketTimer, Watchdog
from hfclient.backends.runtimes import EventLoop
from hfclient.errors import UsageError

_CONNECT_TICKS = 20
_CONNECTING = ("connect_tcp.started", "start_tls.started")
_CONNECTED = ("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete")


class AsyncTransport:
    """The `Transport` of `AsyncClient`."""

    def __init__(self, user_client: httpx.AsyncClient | None) -> None:
        self._user_client = user_client
        # Connections belong to the event loop that made them, so each loop gets pools of its own.
        self._by_loop: dict[object, tuple[EventLoop, ClientPools[httpx.AsyncClient]]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._watchdog = Watchdog()
        self._queue = _ConnectQueue()

    def _pools(self, loop: EventLoop) -> ClientPools[httpx.AsyncClient]:
        with self._lock:
            if loop.native not in self._by_loop:
                self._by_loop = {key: entry for key, entry in self._by_loop.items() if entry[0].is_alive()}
                self._by_loop[loop.native] = loop, ClientPools(httpx.AsyncClient, self._user_client)
            pools = self._by_loop[loop.native][1]
            if self._closed:
                pools.retire()
            return pools

    def open_guest_pools(
        self, copy_client: Callable[[httpx.AsyncClient], httpx.AsyncClient]
    ) -> ClientPools[httpx.AsyncClient]:
        """Pools for the running loop, on a copy of the user's client. Their caller closes them."""
        loop = EventLoop()
        pools = ClientPools(httpx.AsyncClient, self._user_client and copy_client(self._user_client))
        with self._lock:
            self._by_loop[loop.native] = loop, pools
        return pools

    def forget_loop(self) -> None:
        with self._lock:
            self._by_loop.pop(EventLoop().native, None)

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        return self._pools(EventLoop()).build_request(method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        request.extensions["timeout"] = httpx.Timeout(None, connect=transports.CONNECT_SECONDS).as_dict()
        loop, timer = EventLoop(), self._watchdog.watch()
        trace = _AsyncTrace(request, timer, self._queue)
        scope = anyio.CancelScope(deadline=anyio.current_time() + seconds)
        timer.on_end = lambda: loop.call_soon(scope.cancel)
        sending = DetachedTask(loop, lambda: self._send(loop, request, trace, scope))
        try:
            await self._limit_connecting(sending, trace)
            await sending.wait()
            return sending.result()
        except BaseException as error:
            timer.end(RequestAborted)
            self._watchdog.forget(timer)
            scope.cancel()
            if sending.value is not None:  # too late to stop it
                await sending.value.close()
            elif not isinstance(error, GeneratorExit):
                with anyio.CancelScope(shield=True):
                    await sending.wait()
            raise

    async def _limit_connecting(self, sending: DetachedTask[Any], trace: "_AsyncTrace") -> None:
        """Returns once the request has a connection. Raises if one step of connecting takes too long.

        It counts ticks and not seconds, so a turn of a starved loop is one tick however long it takes. Nor
        does a tick count in which an earlier request got through, as when a burst queues for the resolver.
        """
        ticks, step = 0, ""
        while not (sending.is_done or trace.has_connection):
            before = self._queue.latest
            with anyio.move_on_after(transports.CONNECT_SECONDS / _CONNECT_TICKS):
                await sending.wait()
            if trace.step != step:
                ticks, step = 0, trace.step
            is_queued = before != self._queue.latest < trace.place
            if step in _CONNECTING and not is_queued:
                ticks += 1
            if ticks == _CONNECT_TICKS:
                raise httpx.ConnectTimeout("timed out")

    async def _send(
        self, loop: EventLoop, request: httpx.Request, trace: "_AsyncTrace", scope: anyio.CancelScope
    ) -> "_AsyncBody":
        with contextlib.ExitStack() as lease:
            lease.callback(self._watchdog.forget, trace.timer)
            client = lease.enter_context(self._pools(loop).borrow())
            trace.stop_if_ended()
            response = None
            try:
                with scope, trace.gap:
                    response = await client.send(request, stream=True, follow_redirects=False)
            except (httpx.TransportError, OSError):
                trace.stop_if_ended()
                raise
            except RuntimeError as error:
                if "event loop" not in str(error).lower():
                    raise
                raise UsageError(
                    "http_client holds connections from another event loop.",
                    hint="Make it inside the loop that uses it.",
                ) from None
            if response is None:
                raise trace.timer.ended or TimeoutError
            trace.open(response)
            body = _AsyncBody(response, trace, lease.pop_all(), self._watchdog)
        if trace.timer.ended is not None:  # the caller has left, or is about to
            await body.close()
            raise trace.timer.ended
        return body

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            clients = [(loop, client) for loop, pools in self._by_loop.values() for client in pools.retire()]
        self._watchdog.close(RequestAborted)
        here = EventLoop()
        for loop, client in clients:
            if loop.native is not here.native:
                loop.spawn_soon(client.aclose)

        async def close_own() -> None:
            for loop, client in clients:
                if loop.native is here.native:
                    await client.aclose()

        await run_to_end(close_own)


class _ConnectQueue:
    """Numbers a client's new connections in the order that they were begun."""

    def __init__(self) -> None:
        self.places = itertools.count()
        self.latest = -1
        """The place of the one that last got through a step."""


class _AsyncTrace(RequestTrace):
    """Takes the timing of connections over from httpcore, and closes what a cancellation would leave open."""

    def __init__(self, request: httpx.Request, timer: SocketTimer, queue: _ConnectQueue) -> None:
        super().__init__(request, timer)
        self._queue = queue
        self.place = 0
        self.has_connection = False
        self.gap = anyio.CancelScope()
        """Shielded between a new connection and its first use, where httpcore would lose track of it."""

    async def __call__(self, event: str, info: TraceInfo) -> None:
        if self.gap.shield:
            self.gap.shield = False
        self.record(event, info)
        if (orphan := self.take_orphan()) is not None:
            await orphan.aclose()  # which has its effect before it first waits
        if self.step in _CONNECTING:
            info["timeout"] = None  # these are the arguments that httpcore is about to use
            self.place = next(self._queue.places)
        elif self.step in _CONNECTED:
            self._queue.latest, self.gap.shield = self.place, True
        elif self.step == "send_request_headers.started":
            self.has_connection = info["request"].method != b"CONNECT"
        if self.outer is not None:
            await self.outer(event, info)


class _AsyncBody:
    """A response's raw bytes. It holds its pool's lease until it is closed."""

    def __init__(
        self, response: httpx.Response, trace: RequestTrace, lease: contextlib.ExitStack, watchdog: Watchdog
    ) -> None:
        self.response = response
        self._lease = lease
        self._trace = trace
        self._timer = timer = trace.timer
        self._is_closed = False
        raw = cast(httpx.AsyncByteStream, response.stream)
        self._chunks = response.aiter_bytes() if response.is_stream_consumed else aiter(raw)
        self._has_socket = timer.socket is not None and "uvloop" not in type(timer.socket).__module__
        if self._has_socket:
            watchdog.start()

    async def read(self, seconds: float) -> bytes:
        if not self._has_socket:
            return await self._read_in_scope(seconds)
        timer = self._timer
        timer.arm(seconds)
        try:
            chunk = await self._chunks.__anext__()
        except StopAsyncIteration:
            chunk, self._trace.is_complete = b"", True
        except (httpx.HTTPError, OSError):
            if timer.ended is None:
                raise
        finally:
            timer.due = math.inf
        if timer.ended is not None:
            raise timer.ended
        return chunk

    async def _read_in_scope(self, seconds: float) -> bytes:
        """With no socket that we can shut down: under a mock transport, uvloop or HTTP/2."""
        with anyio.move_on_after(seconds) as scope:
            loop = EventLoop()
            self._timer.on_end = lambda: loop.call_soon(scope.cancel)
            self._trace.stop_if_ended()
            async for chunk in self._chunks:
                if chunk:
                    return chunk
            return b""
        raise self._timer.ended or TimeoutError

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._trace.close()
            await run_to_end(self._close)

    async def _close(self) -> None:
        with self._lease:
            is_unfinished = not (self._trace.is_complete or self.response.is_closed)
            if is_unfinished and "network_stream" in self.response.extensions:
                # httpx nests async generators and closes none of them, which trio warns about. A read that
                # is already cancelled unwinds them all, without waiting for the network.
                with anyio.CancelScope() as scope, contextlib.suppress(httpx.HTTPError, RuntimeError):
                    scope.cancel()
                    async for _ in self._chunks:
                        pass
            await self.response.aclose()
