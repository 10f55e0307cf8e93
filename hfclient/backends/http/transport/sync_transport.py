"""HTTP for `Client`. These coroutines block, and never suspend."""

import contextlib
import math
from typing import cast

import httpx

from hfclient.backends.http.transport.base import CONNECT_SECONDS, Body, build_request, timeouts
from hfclient.backends.http.transport.pools import Pools
from hfclient.backends.http.transport.watchdog import Watchdog
from hfclient.errors import UsageError


class BlockingTransport:
    def __init__(self, theirs: object) -> None:
        if not isinstance(theirs, httpx.Client | None):
            raise UsageError(f"Client needs an httpx.Client as http_client, not {type(theirs).__name__}.")
        self._pools = Pools(httpx.Client, theirs)
        self._watchdog = Watchdog()

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        with self._pools.borrow() as client:
            return build_request(client, method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> Body:
        request.extensions["timeout"] = timeouts(min(CONNECT_SECONDS, seconds), seconds)
        with contextlib.ExitStack() as loan:
            response = loan.enter_context(self._pools.borrow()).send(
                request, stream=True, follow_redirects=False
            )
            return _Body(response, self._watchdog, loan.pop_all())

    async def close(self) -> None:
        self._watchdog.end_all()
        for client in self._pools.retire():
            client.close()


class _Body:
    def __init__(self, response: httpx.Response, watchdog: Watchdog, loan: contextlib.ExitStack) -> None:
        self.response = response
        self._loan = loan
        self._watch = watchdog.watch(response)
        # The stream itself: `iter_raw` only adds work for each chunk.
        raw = cast(httpx.SyncByteStream, response.stream)
        self._chunks = response.iter_bytes() if response.is_stream_consumed else iter(raw)

    async def read(self, seconds: float) -> bytes:
        if (watch := self._watch) is None:  # httpx's own timeout has to do
            return next(filter(None, self._chunks), b"")
        watch.arm(seconds)
        try:
            return next(self._chunks, b"")
        finally:
            watch.due = math.inf
            if watch.fired:  # whatever the read made of its socket being shut
                raise TimeoutError

    async def close(self) -> None:
        if self._watch is not None:
            self._watch.end()
        with self._loan:
            self.response.close()
