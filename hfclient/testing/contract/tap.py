"""Keep a copy of what a server sends, before the client mends it."""

import contextlib
import json
from typing import Any

import httpx

from hfclient.backends.http.credentials import redactor
from hfclient.backends.http.transport.base import ResponseBody, Transport
from hfclient.backends.http.transport.gzip import GzipDecoder
from hfclient.backends.http.transport.sse import SSEDecoder
from hfclient.errors import ProtocolError

_MOST_BYTES = 4 * 1024 * 1024  # many times what any check asks for


class Capture:
    """One request, and its response if one came."""

    def __init__(self, request: httpx.Request) -> None:
        self.path = request.url.path
        self.sent: dict[str, Any] = json.loads(request.content)
        self.redact = redactor(request)
        self.status: int | None = None
        self.content_type = ""
        self.encoding = ""
        self.data = bytearray()

    @property
    def text(self) -> str:
        return self._inflated().decode(errors="replace")

    def events(self) -> list[str]:
        """The data of each server-sent event, up to any that cannot be read."""
        found: list[str] = []
        with contextlib.suppress(ProtocolError):
            for event in SSEDecoder().feed(self._inflated()):
                found.append(event.data.strip())
        return found

    def _inflated(self) -> bytes:
        if self.encoding in ("", "identity"):
            return bytes(self.data)
        plain = b""
        with contextlib.suppress(ProtocolError):
            inflater = GzipDecoder(self.encoding)
            inflater.feed(bytes(self.data))
            while len(plain) < _MOST_BYTES and (piece := inflater.read()):
                plain += piece
        return plain


class Tap:
    """A transport that passes everything on, for one call."""

    def __init__(self, inner: Transport) -> None:
        self._inner = inner
        self.last: Capture | None = None
        self.build, self.close = inner.build, inner.close

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        self.last = capture = Capture(request)
        try:
            body = await self._inner.send(request, seconds)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            self.last = None  # the server never saw it
            raise
        response = body.response
        capture.status, capture.content_type = response.status_code, response.headers.get("content-type", "")
        if not response.is_stream_consumed:  # a mock transport's is decoded
            capture.encoding = response.headers.get("content-encoding", "").strip().lower()
        return _TappedBody(body, capture)


class _TappedBody:
    def __init__(self, inner: ResponseBody, capture: Capture) -> None:
        self._inner = inner
        self._capture = capture
        self.response = inner.response

    async def read(self, seconds: float) -> bytes:
        chunk = await self._inner.read(seconds)
        self._capture.data += chunk
        if len(self._capture.data) > _MOST_BYTES:
            raise ProtocolError(f"The reply to a request for a few tokens is past {_MOST_BYTES:,} bytes.")
        return chunk

    async def close(self) -> None:
        await self._inner.close()
