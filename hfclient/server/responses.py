"""Sending responses: JSON, server-sent events, and errors before or inside a stream."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hfclient.server.config import Config
from hfclient.server.errors import HTTPError, is_anthropic, report_error
from hfclient.types.json import Json

_HEADERS = {"X-Content-Type-Options": "nosniff"}
_STREAM_HEADERS = _HEADERS | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx buffers
# The output is ASCII, because some clients split lines at characters such as U+2028.
encode_json = json.JSONEncoder(
    separators=(",", ":"), allow_nan=False, default=lambda model: model.model_dump(exclude_unset=True)
).encode
_SLICE = 64  # items
_NAMED_EVENTS = "hfclient.named_events"  # in a scope: how many of them its stream has sent


async def encode_in_slices(data: object) -> str:
    """As `encode_json`, but other tasks run meanwhile. A long answer's logprobs take seconds to encode."""
    if isinstance(data, dict):
        fields = [f"{encode_json(name)}:{await encode_in_slices(value)}" for name, value in data.items()]
        return f"{{{','.join(fields)}}}"
    if not isinstance(data, list):
        return encode_json(data)
    slices = []
    for start in range(0, len(data), _SLICE):
        slices.append(encode_json(data[start : start + _SLICE])[1:-1])
        await asyncio.sleep(0)
    return f"[{','.join(slices)}]"


def json_response(content: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A string is taken to be JSON already."""
    return Response(_as_text(content), status, _HEADERS | (headers or {}), media_type="application/json")


def _as_text(data: object) -> str:
    return data if isinstance(data, str) else encode_json(data)


def _encode_event(data: Any, *, is_named: bool = False) -> bytes:
    name = f"event: {data['type']}\n" if is_named else ""
    return f"{name}data: {_as_text(data)}\n\n".encode()


def _error_event(body: Json, scope: Scope) -> bytes:
    if _NAMED_EVENTS not in scope:
        return _encode_event(body)
    if not is_anthropic(scope):
        # The Responses API's event is flat, but the openai package raises only on one that has `error`.
        flat = {name: body["error"][name] for name in ("code", "message", "param")}
        body = {"type": "error", "sequence_number": scope[_NAMED_EVENTS], **flat, **body}
    return _encode_event(body, is_named=True)


@dataclass
class EventStreamResponse:
    """Server-sent events, each a string or JSON. The generator is closed as soon as sending stops."""

    events: AsyncGenerator[object]
    names_events: bool = False
    """Each has an `event:` line, with its `type`."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.events):
            first = self._encode(await anext(self.events), scope)  # until here, an error keeps its own status
            response = StreamingResponse(self._body(first, scope), 200, _STREAM_HEADERS, "text/event-stream")
            await response.stream_response(send)  # calling it would also listen for a disconnect

    async def _body(self, first: bytes, scope: Scope) -> AsyncIterator[bytes]:
        yield first
        async for data in self.events:
            yield self._encode(data, scope)

    def _encode(self, data: object, scope: Scope) -> bytes:
        if self.names_events:
            scope[_NAMED_EVENTS] = scope.get(_NAMED_EVENTS, 0) + 1
        return _encode_event(data, is_named=self.names_events)


@dataclass
class ErrorMiddleware:
    """Sends any exception as an error. Starlette's exception handlers cannot, once a stream has begun."""

    app: ASGIApp
    config: Config
    on_error: Callable[[HTTPError], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def send_with_timeout(message: Message) -> None:
            nonlocal started
            try:
                async with asyncio.timeout(self.config.stall_timeout):
                    await send(message)
            except TimeoutError:  # a client that reads nothing counts as disconnected
                raise ClientDisconnect from None
            started = True

        try:
            await self.app(scope, receive, send_with_timeout)
        except ClientDisconnect:
            pass
        except Exception as exception:
            error = report_error(exception, in_full=self.config.is_embedded)
            self.on_error(error)
            status, body = error.render(scope)
            with contextlib.suppress(ClientDisconnect):
                if started:  # with no finish reason or [DONE], the stream cannot be taken for complete
                    await send_with_timeout({"type": "http.response.body", "body": _error_event(body, scope)})
                else:
                    await json_response(body, status, error.headers)(scope, receive, send_with_timeout)
