"""Read a successful response, streamed or not, as events."""

import re
from collections import deque
from collections.abc import Iterator

import pydantic_core

from hfclient.backends.base import Event
from hfclient.backends.http.decoder import Decoder
from hfclient.backends.http.exchange import Exchange
from hfclient.backends.http.protocols import failures
from hfclient.backends.http.transport.sse import ServerEvent, SSEDecoder
from hfclient.errors import HFClientError, ProtocolError, RequestTimeout, StreamInterrupted

_KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "heartbeat")
_PING = re.compile(r'\{\s*"type":\s*"ping"\s*\}')
_LONGEST_PREAMBLE = 16  # chunks with only a role, or with text that is being held back


class HttpReply:
    def __init__(self, exchange: Exchange, decoder: Decoder, *, json_lines: bool) -> None:
        self._exchange = exchange
        self._decoder = decoder
        self._json_lines = json_lines
        self._framer = SSEDecoder(json_lines=json_lines)
        self._framed: Iterator[ServerEvent] = iter(())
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
        self._framed = self._framer.feed(start)
        opening: deque[Event] = deque()
        while len(opening) < _LONGEST_PREAMBLE and (event := await self.read()):
            opening.append(event)
            if event.has_substance:
                break
        self._opening = opening

    async def read(self) -> Event | None:
        if self._opening:
            return self._opening.popleft()
        decoder, exchange = self._decoder, self._exchange
        if decoder.aborted is not None:
            raise decoder.aborted
        while not self._ended:
            for name, data in self._framed:
                if name == "error":
                    raise exchange.failure(data)
                data = data.strip()
                if data == "[DONE]":
                    await exchange.finish()
                    return self._end(marked=True)
                if data and name not in _KEEP_ALIVES and not _PING.fullmatch(data):
                    plain = decoder.decode_plain(data.encode())
                    event = plain or self._decode(data, whole=False)
                    if plain or decoder.advanced:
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
            if (lone := self._framer.lone_data(chunk)) and (plain := decoder.decode_plain(lone)):
                exchange.idle = 0.0
                return plain
            self._framed = self._framer.feed(chunk)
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
                f"The server's reply is not whole JSON ({error}). It begins {start!r}. Check base_url."
            ) from None
        if whole and isinstance(payload, list) and len(payload) == 1:  # TGI's root route
            payload = payload[0]
        if failures.is_error(payload):
            raise self._exchange.failure(_text(data))
        if not isinstance(payload, dict):
            raise ProtocolError(
                f"The server's reply should be a JSON object, and is a {type(payload).__name__}."
            )
        try:
            return self._decoder.decode(payload, whole=whole)
        except ProtocolError as error:
            error.args = (self._exchange.redact(str(error)),)
            raise


def _text(data: str | bytearray) -> str:
    return data if isinstance(data, str) else data.decode(errors="replace")
