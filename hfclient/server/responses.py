"""Sending responses: JSON, server-sent events, and errors before or inside a stream."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hfclient.server.errors import report_error

# The output is ASCII, because some clients split lines at characters such as U+2028.
_encode_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, default=lambda model: model.model_dump(exclude_unset=True)
).encode


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode_json(content), status, headers, media_type="application/json")


def _encode_event(data: object) -> bytes:
    return f"data: {data if isinstance(data, str) else _encode_json(data)}\n\n".encode()


class EventStreamResponse(StreamingResponse):
    """Server-sent events, each a string or JSON. The generator is closed as soon as sending stops."""

    def __init__(self, events: AsyncGenerator[object]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx buffers the events
        super().__init__((_encode_event(data) async for data in events), 200, headers, "text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The base class would also listen for a disconnect, which the endpoint does.
        async with contextlib.aclosing(self._events):
            await self.stream_response(send)


@dataclass
class ErrorMiddleware:
    """Sends any exception as an error. Starlette's exception handlers cannot, once a stream has begun."""

    app: ASGIApp
    stall_timeout: float

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ResponseWriter(send, self.stall_timeout)
        try:
            await self.app(scope, receive, writer.send)
        except ClientDisconnect:
            pass
        except Exception as exception:
            error = report_error(exception)
            status, body = error.render(scope["path"])
            with contextlib.suppress(ClientDisconnect):
                if writer.started:  # with no finish reason or [DONE], the stream cannot pass for complete
                    await writer.send({"type": "http.response.body", "body": _encode_event(body)})
                else:
                    await json_response(body, status, error.headers)(scope, receive, writer.send)


@dataclass
class ResponseWriter:
    """Holds the status back until the body begins, so that an error before the first event can replace it."""

    asgi_send: Send
    stall_timeout: float
    started: bool = False

    async def send(self, message: Message) -> None:
        """A client that reads nothing for `stall_timeout` seconds counts as disconnected."""
        if message["type"] == "http.response.start":
            message["headers"].append((b"x-content-type-options", b"nosniff"))
            self._start_message = message
            return
        try:
            async with asyncio.timeout(self.stall_timeout):
                if not self.started:
                    await self.asgi_send(self._start_message)
                    self.started = True
                await self.asgi_send(message)
        except TimeoutError:
            raise ClientDisconnect from None
