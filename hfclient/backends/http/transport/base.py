"""What the sync and async sides must provide: moving bytes, each within a time limit."""

from typing import Protocol

import httpx

CONNECT_SECONDS = 10.0
_MAX_TIMEOUT = 1e6  # sockets overflow not far above this


class ResponseBody(Protocol):
    """The unread body of a response."""

    response: httpx.Response

    async def read(self, seconds: float) -> bytes:
        """Some raw bytes, or none at the end. Raises `TimeoutError` or one of httpx's errors."""
        ...

    async def close(self) -> None: ...


class Transport(Protocol):
    """Sends httpx requests, by blocking or on an event loop."""

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request: ...

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        """Wait for the response's headers. Raises `TimeoutError` or one of httpx's errors."""
        ...

    async def close(self) -> None: ...


def timeouts(connect: float, others: float) -> dict[str, float | None]:
    """The "timeout" extension of an httpx request."""
    limit = None if others > _MAX_TIMEOUT else others
    return httpx.Timeout(limit, connect=connect).as_dict()


def build_request(
    client: httpx.Client | httpx.AsyncClient,
    method: str,
    url: httpx.URL,
    headers: httpx.Headers,
    json: object,
) -> httpx.Request:
    # A client's own query would replace the URL's.
    params = url.params if client.params else None
    return client.build_request(method, url, headers=headers, json=json, params=params)
