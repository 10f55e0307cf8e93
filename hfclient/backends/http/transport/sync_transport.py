"""HTTP for `Client`. These coroutines block, and never suspend."""

import contextlib
import math
from typing import cast

import httpx

from hfclient.backends.http.transport.base import CONNECT_SECONDS, ResponseBody, build_request, timeouts
from hfclient.backends.http.transport.pools import ClientPools
from hfclient.backends.http.transport.watchdog import Watchdog
from hfclient.errors import UsageError


class SyncTransport:
    """The `Transport` of `Client`."""

    def __init__(self, user_client: object) -> None:
        if not isinstance(user_client, httpx.Client | None):
            raise UsageError(
                f"Client needs an httpx.Client as http_client, not {type(user_client).__name__}."
            )
        self._pools = ClientPools(httpx.Client, user_client)
        self._watchdog = Watchdog()

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        with self._pools.borrow() as client:
            return build_request(client, method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        request.extensions["timeout"] = timeouts(min(CONNECT_SECONDS, seconds), seconds)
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
