"""Sending requests through httpx, by blocking or on an event loop, each read within a time limit."""

import contextlib
import math
import threading
from typing import Protocol, cast

import anyio
import httpx

from hfclient.backends.http.transport.pools import ClientPools
from hfclient.backends.http.transport.watchdog import Watchdog
from hfclient.backends.runtimes import EventLoop
from hfclient.errors import UsageError

CONNECT_SECONDS = 10.0
_MAX_TIMEOUT = 1e6  # sockets overflow not far above this


class ResponseBody(Protocol):
    """The unread body of a response."""

    response: httpx.Response

    async def read(self, seconds: float) -> bytes:
        """Some raw bytes, or none at the end. Raises `TimeoutError` or one of httpx's errors."""

    async def close(self) -> None: ...


class Transport(Protocol):
    """Sends httpx requests, by blocking or on an event loop."""

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request: ...

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        """Wait for the response's headers. Raises `TimeoutError` or one of httpx's errors."""

    async def close(self) -> None: ...


def create_transport(user_client: object, *, is_async: bool) -> Transport:
    if is_async and isinstance(user_client, httpx.AsyncClient | None):
        return AsyncTransport(user_client)
    if not is_async and isinstance(user_client, httpx.Client | None):
        return SyncTransport(user_client)
    name = "AsyncClient" if is_async else "Client"
    raise UsageError(f"{name} needs an httpx.{name} as http_client, not {type(user_client).__name__}.")


class SyncTransport:
    """The `Transport` of `Client`."""

    def __init__(self, user_client: httpx.Client | None) -> None:
        self._pools = ClientPools(httpx.Client, user_client)
        self._watchdog = Watchdog()

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        return self._pools.build_request(method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        limit = None if seconds > _MAX_TIMEOUT else seconds
        request.extensions["timeout"] = httpx.Timeout(limit, connect=min(CONNECT_SECONDS, seconds)).as_dict()
        with contextlib.ExitStack() as lease:
            response = lease.enter_context(self._pools.borrow()).send(
                request, stream=True, follow_redirects=False
            )
            return _SyncBody(response, self._watchdog, lease.pop_all())

    async def close(self) -> None:
        self._watchdog.end_all()
        for client in self._pools.retire():
            client.close()


class _SyncBody:
    """A response's raw bytes. It holds its pool's lease until it is closed."""

    def __init__(self, response: httpx.Response, watchdog: Watchdog, lease: contextlib.ExitStack) -> None:
        self.response = response
        self._lease = lease
        self._timer = watchdog.watch(response)
        # The stream itself: `iter_raw` only adds work for each chunk.
        raw = cast(httpx.SyncByteStream, response.stream)
        self._chunks = response.iter_bytes() if response.is_stream_consumed else iter(raw)

    async def read(self, seconds: float) -> bytes:
        if (timer := self._timer) is None:  # httpx's own timeout has to do
            return next(filter(None, self._chunks), b"")
        timer.arm(seconds)
        try:
            return next(self._chunks, b"")
        finally:
            timer.due = math.inf
            if timer.fired:  # the socket was shut down, so the read's own outcome means nothing
                raise TimeoutError

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.end()
        with self._lease:
            self.response.close()


class AsyncTransport:
    """The `Transport` of `AsyncClient`."""

    def __init__(self, user_client: httpx.AsyncClient | None) -> None:
        self._user_client = user_client
        # Connections belong to the event loop that made them, so each loop gets pools of its own.
        self._by_loop: dict[object, tuple[EventLoop, ClientPools[httpx.AsyncClient]]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._watchdog = Watchdog()

    def _pools(self) -> ClientPools[httpx.AsyncClient]:
        loop = EventLoop()
        with self._lock:
            if loop.native not in self._by_loop:
                self._by_loop = {key: entry for key, entry in self._by_loop.items() if entry[0].is_alive()}
                self._by_loop[loop.native] = loop, ClientPools(httpx.AsyncClient, self._user_client)
            pools = self._by_loop[loop.native][1]
            if self._closed:
                pools.retire()
            return pools

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        return self._pools().build_request(method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        request.extensions["timeout"] = httpx.Timeout(None, connect=CONNECT_SECONDS).as_dict()
        try:
            with contextlib.ExitStack() as lease, anyio.fail_after(seconds):
                client = lease.enter_context(self._pools().borrow())
                response = await client.send(request, stream=True, follow_redirects=False)
                return _AsyncBody(response, self._watchdog, lease.pop_all())
        except RuntimeError as error:
            if "event loop" not in str(error).lower():
                raise
            raise UsageError(
                "http_client holds connections from another event loop.",
                hint="Make it inside the loop that uses it.",
            ) from None

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            clients = [(loop, client) for loop, pools in self._by_loop.values() for client in pools.retire()]
        here = EventLoop().native
        for loop, client in clients:
            if loop.native is here:
                with anyio.CancelScope(shield=True):
                    await client.aclose()
            else:
                loop.spawn_soon(client.aclose)


class _AsyncBody:
    """A response's raw bytes. It holds its pool's lease until it is closed."""

    def __init__(self, response: httpx.Response, watchdog: Watchdog, lease: contextlib.ExitStack) -> None:
        self.response = response
        self._lease = lease
        self._timer = watchdog.watch(response)
        raw = cast(httpx.AsyncByteStream, response.stream)
        self._chunks = response.aiter_bytes() if response.is_stream_consumed else aiter(raw)

    async def read(self, seconds: float) -> bytes:
        if (timer := self._timer) is None:
            with anyio.fail_after(seconds):
                async for chunk in self._chunks:
                    if chunk:
                        return chunk
                return b""
        timer.arm(seconds)
        try:
            chunk = await self._chunks.__anext__()
        except StopAsyncIteration:
            chunk = b""
        except httpx.HTTPError:
            if not timer.fired:
                raise
        finally:
            timer.due = math.inf
        if timer.fired:  # the socket was shut down, so the read's own outcome means nothing
            raise TimeoutError
        return chunk

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.end()
        with self._lease, anyio.CancelScope(shield=True):
            if not self.response.is_closed and "network_stream" in self.response.extensions:
                # httpx nests async generators and closes none of them, which trio warns about. A read that
                # is already cancelled unwinds them all, without waiting for the network.
                with anyio.CancelScope() as scope, contextlib.suppress(httpx.HTTPError, RuntimeError):
                    scope.cancel()
                    async for _ in self._chunks:
                        pass
            await self.response.aclose()
