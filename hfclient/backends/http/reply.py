"""Read a successful response, streamed or not, as events."""

import re
from collections import deque
from collections.abc import Iterator

import pydantic_core

from hfclient.backends.base import Event
from hfclient.backends.http.exchange import Exchange
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.decoder import ChunkDecoder
from hfclient.backends.http.protocols.errors import is_error, request_id
from hfclient.backends.http.transport.sse import ServerSentEvent, SSEDecoder
from hfclient.errors import HFClientError, ProtocolError, RequestTimeout, StreamInterrupted, summary
from hfclient.types.results import Meta

_KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "heartbeat")
_PING = re.compile(r'\{\s*"type":\s*"ping"\s*\}')
_MAX_PREAMBLE = 16  # chunks with only a role, or with text that is being held back


class HttpReply:
    """The `BackendReply` of a server."""

    def __init__(
        self, exchange: Exchange, prepared: PreparedRequest, choices: int, name: str, *, repair: bool
    ) -> None:
        self.meta = Meta(name, request_id(exchange.headers), exchange.headers, unenforced=prepared.unenforced)
        self._exchange = exchange
        self._decoder = ChunkDecoder(prepared, choices, self.meta, repair=repair)
        self._json_lines = prepared.json_lines
        self._sse = SSEDecoder(json_lines=prepared.json_lines)
        self._pending: Iterator[ServerSentEvent] = iter(())
        self._opening: deque[Event] = deque()
        self._ended = False

    async def open(self, *, streamed: bool) -> None:
        """Read until the answer begins. Servers report overload inside a 200, and a retry is still safe."""
        start = await self._exchange.read()
        # The first byte tells a document from events: servers ignore `stream`, and mislabel replies.
        while start.isspace() and (more := await self._exchange.read()):
            start = start[-1:] + more
        is_document = not streamed if self._json_lines else start.lstrip()[:1] in (b"{", b"[", b"<")
        if is_document or not (streamed or "event-stream" in self._exchange.headers.get("content-type", "")):
            self._opening.append(self._decode(await self._exchange.read_all(start), whole=True))
            self._end(marked=True)
            return
        self._pending = self._sse.feed(start)
        opening: deque[Event] = deque()
        while len(opening) < _MAX_PREAMBLE and (event := await self.read()):
            opening.append(event)
            if event.has_content:
                break
        self._opening = opening

    async def read(self) -> Event | None:
        if self._opening:
            return self._opening.popleft()
        decoder, exchange = self._decoder, self._exchange
        if decoder.aborted is not None:
            raise decoder.aborted
        while not self._ended:
            for name, data in self._pending:
                if name == "error":
                    raise exchange.error_from(data)
                data = data.strip()
                if data == "[DONE]":
                    await exchange.drain()
                    return self._end(marked=True)
                if data and name not in _KEEP_ALIVES and not _PING.fullmatch(data):
                    fast = decoder.decode_fast(data.encode())
                    event = fast or self._decode(data, whole=False)
                    if fast or decoder.made_progress:
                        exchange.idle = 0.0
                    return event
            try:
                chunk = await exchange.read()
            except (StreamInterrupted, RequestTimeout):
                if not decoder.finished:
                    raise
                chunk = b""  # only the usage or the closing marker is lost
            if not chunk:
                return self._end(marked=False)
            if (single := self._sse.single_event(chunk)) and (fast := decoder.decode_fast(single)):
                exchange.idle = 0.0
                return fast
            self._pending = self._sse.feed(chunk)
        return None

    async def close(self) -> None:
        await self._exchange.close()

    def _end(self, *, marked: bool) -> Event | None:
        self._ended = True
        return self._decoder.end(marked=marked)

    def _decode(self, data: str | bytearray, *, whole: bool) -> Event:
        try:
            payload = pydantic_core.from_json(data)
        except ValueError as error:
            start = self._exchange.redact(_text(data[:1000]))[:80]
            kind: type[HFClientError] = StreamInterrupted if whole and "EOF" in str(error) else ProtocolError
            raise kind(
                f"The server's reply is not whole JSON ({error}). It begins {start!r}.",
                hint="Check base_url.",
            ) from None
        if whole and isinstance(payload, list) and len(payload) == 1:  # TGI's root route
            payload = payload[0]
        if is_error(payload):
            raise self._exchange.error_from(_text(data))
        if not isinstance(payload, dict):
            raise ProtocolError(
                f"The server's reply should be a JSON object, and is a {type(payload).__name__}."
            )
        try:
            return self._decoder.decode(payload, whole=whole)
        except ProtocolError as error:
            # It quotes the server, which may echo a key. Raised outside, so that the original is not chained.
            redacted = ProtocolError(self._exchange.redact(summary(error)), code=error.code, hint=error.hint)
        raise redacted


def _text(data: str | bytearray) -> str:
    return data if isinstance(data, str) else data.decode(errors="replace")
