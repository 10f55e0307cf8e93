"""The interface for sending requests through httpx, by blocking or on an event loop."""

from typing import Protocol

import httpx

from hfclient.errors import UsageError

CONNECT_SECONDS = 10.0
CLOSED_EXTENSION = "hfclient_closed"
"""A request's extension: a future that completes if its call is closed before the response's headers."""


class RequestAborted(httpx.TransportError):
    """The request's client or stream was closed, by another thread or task."""

    def __init__(self) -> None:
        super().__init__("it was closed on this side")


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
        """Wait `seconds` in all for the headers. Raises `TimeoutError` or one of httpx's errors."""

    async def close(self) -> None: ...


def create_transport(user_client: object, *, is_async: bool) -> Transport:
    # Each is imported only if it is used, so that a sync program does not pay for asyncio.
    if is_async and isinstance(user_client, httpx.AsyncClient | None):
        from hfclient.backends.http.transport.asynchronous import AsyncTransport

        return AsyncTransport(user_client)
    if not is_async and isinstance(user_client, httpx.Client | None):
        from hfclient.backends.http.transport.blocking import SyncTransport

        return SyncTransport(user_client)
    name = "AsyncClient" if is_async else "Client"
    raise UsageError(f"{name} needs an httpx.{name} as http_client, not {type(user_client).__name__}.")
