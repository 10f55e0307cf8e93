"""HTTP for `AsyncClient`."""

import contextlib
import math
import threading
from typing import cast

import anyio
import httpx

from hfclient.backends.http.transport.base import CONNECT_SECONDS, Body, build_request, timeouts
from hfclient.backends.http.transport.pools import Pools
from hfclient.backends.http.transport.watchdog import Watchdog
from hfclient.backends.runtimes import Loop
from hfclient.errors import UsageError


class AsyncTransport:
    def __init__(self, theirs: object) -> None:
        if not isinstance(theirs, httpx.AsyncClient | None):
            raise UsageError(
                f"AsyncClient needs an httpx.AsyncClient as http_client, not {type(theirs).__name__}."
            )
        self._theirs = theirs
        # Connections belong to the event loop that made them, so each loop gets pools of its own.
        self._by_loop: dict[object, tuple[Loop, Pools[httpx.AsyncClient]]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._watchdog = Watchdog()

    def _pools(self) -> Pools[httpx.AsyncClient]:
        loop = Loop()
        with self._lock:
            if loop.native not in self._by_loop:
                self._by_loop = {key: entry for key, entry in self._by_loop.items() if entry[0].is_alive()}
                self._by_loop[loop.native] = loop, Pools(httpx.AsyncClient, self._theirs)
            pools = self._by_loop[loop.native][1]
            if self._closed:
                pools.retire()
            return pools

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        with self._pools().borrow() as client:
            return build_request(client, method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> Body:
        request.extensions["timeout"] = timeouts(CONNECT_SECONDS, math.inf)
        try:
            with contextlib.ExitStack() as loan, anyio.fail_after(seconds):
                client = loan.enter_context(self._pools().borrow())
                response = await client.send(request, stream=True, follow_redirects=False)
                return _Body(response, self._watchdog, loan.pop_all())
        except RuntimeError as error:
            if "event loop" not in str(error).lower():
                raise
            raise UsageError(
                "http_client holds connections from another event loop. Make it inside the loop that uses it."
            ) from None

    async def close(self) -> None:
        with self._lock:
            self._closed = True
            clients = [(loop, client) for loop, pools in self._by_loop.values() for client in pools.retire()]
        here = Loop().native
        for loop, client in clients:
            if loop.native is here:
                with anyio.CancelScope(shield=True):
                    await client.aclose()
            else:
                loop.spawn_soon(client.aclose)


class _Body:
    def __init__(self, response: httpx.Response, watchdog: Watchdog, loan: contextlib.ExitStack) -> None:
        self.response = response
        self._loan = loan
        self._watch = watchdog.watch(response)
        raw = cast(httpx.AsyncByteStream, response.stream)
        self._chunks = response.aiter_bytes() if response.is_stream_consumed else aiter(raw)

    async def read(self, seconds: float) -> bytes:
        if (watch := self._watch) is None:
            with anyio.fail_after(seconds):
                async for chunk in self._chunks:
                    if chunk:
                        return chunk
                return b""
        watch.arm(seconds)
        try:
            chunk = await self._chunks.__anext__()
        except StopAsyncIteration:
            chunk = b""
        except httpx.HTTPError:
            if not watch.fired:
                raise
        finally:
            watch.due = math.inf
        if watch.fired:  # whatever the read made of its socket being shut
            raise TimeoutError
        return chunk

    async def close(self) -> None:
        if self._watch is not None:
            self._watch.end()
        with self._loan, anyio.CancelScope(shield=True):
            if not self.response.is_closed and "network_stream" in self.response.extensions:
                # httpx nests async generators and closes none of them, which trio warns about. A read that
                # is already cancelled unwinds them all, without waiting for the network.
                with anyio.CancelScope() as scope, contextlib.suppress(httpx.HTTPError, RuntimeError):
                    scope.cancel()
                    async for _ in self._chunks:
                        pass
            await self.response.aclose()
