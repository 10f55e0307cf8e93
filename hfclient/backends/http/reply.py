"""Read a successful response, streamed or not, as events."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import pydantic_core

from hfclient.backends.base import Event
from hfclient.backends.http.exchange import Exchange
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.decoder import ChunkDecoder
from hfclient.backends.http.protocols.error_body import page_text
from hfclient.backends.http.protocols.errors import is_error, request_id
from hfclient.backends.http.protocols.unread import is_status_event
from hfclient.backends.http.transport.sse import ServerSentEvent, SSEDecoder
from hfclient.errors import HFClientError, ProtocolError, RequestTimeout, StreamInterrupted, summary
from hfclient.types.json import Json, objects_in
from hfclient.types.results import Meta

_ERROR_EVENT = re.compile(r"error|fail|exception", re.IGNORECASE)
_KEEP_ALIVES = ("ping", "keepalive", "keep-alive", "heartbeat")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_PING = re.compile(r'\{\s*"type":\s*"ping"\s*\}')
_MAX_PAGE_BYTES = 64 * 1024
_MAX_PREAMBLE = 16  # chunks with only a role, or with text that is being held back


class HttpReply:
    """The `BackendReply` of a server."""

    def __init__(
        self, exchange: Exchange, prepared: PreparedRequest, choices: int, name: str, *, repair: bool
    ) -> None:
        self.meta = Meta(name, request_id(exchange.headers), exchange.headers, unenforced=prepared.unenforced)
        self._exchange = exchange
        self._repair = repair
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
            if body := self._decode(await self._exchange.read_all(start), whole=True):
                self._opening.append(body)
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
                if name != "message" and _ERROR_EVENT.search(name):
                    raise exchange.error_from(data)
                data = data.strip()
                if data == "[DONE]":
                    await exchange.drain()
                    return self._end(marked=True)
                if not data or name in _KEEP_ALIVES or _PING.fullmatch(data):
                    continue
                if name != "message" and self._repair and is_status_event(name, data):
                    continue
                fast = decoder.decode_fast(data.encode())
                if event := fast or self._decode(data, whole=False):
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
        try:
            return self._decoder.end(marked=marked)
        except ProtocolError as error:
            failure = redacted(error, self._exchange.redact)
        raise failure

    def _decode(self, data: str | bytearray, *, whole: bool) -> Event | None:
        payload, has_surrogates = parse_payload(data, self._exchange, whole=whole)
        if whole and isinstance(payload, list) and len(payload) == 1:  # TGI's root route
            payload = payload[0]
        if not isinstance(payload, dict):
            raise ProtocolError(
                f"The server's reply should be a JSON object, and is a {type(payload).__name__}."
            )
        name = payload.get("type")
        if isinstance(name, str) and self._repair and not whole and is_status_event(name, _text(data)):
            return None
        if reported := _error_in_choices(payload):
            raise self._exchange.error_from(json.dumps({"error": reported}))
        try:
            return self._decoder.decode(payload, whole=whole, has_surrogates=has_surrogates)
        except ProtocolError as error:
            failure = redacted(error, self._exchange.redact)
        raise failure


def redacted(error: ProtocolError, redact: Callable[[str], str]) -> ProtocolError:
    """It quotes the server, which may echo a key. Raise it outside `except`, so as not to chain it."""
    return ProtocolError(redact(summary(error)), code=error.code, hint=error.hint)


def parse_payload(data: str | bytearray, exchange: Exchange, *, whole: bool) -> tuple[Any, bool]:
    """A body or an event as JSON, and whether it has a lone surrogate. Raises if it is an error."""
    try:
        payload, has_surrogates = _parse(data)
    except ValueError as error:
        redact = exchange.redact
        if page := page_text(redact(_text(data[:_MAX_PAGE_BYTES])), redact):
            raise ProtocolError(
                f"The server's reply is a web page, and not JSON: {page[:200]!r}.",
                hint="Check base_url, and that no proxy or login page stands in the way.",
            ) from None
        start = redact(_text(data[:1000]))[:80]
        kind: type[HFClientError] = StreamInterrupted if whole and "EOF" in str(error) else ProtocolError
        raise kind(
            f"The server's reply is not whole JSON ({error}). It begins {start!r}.",
            hint="Check base_url.",
        ) from None
    is_wrapped = whole and isinstance(payload, list) and len(payload) == 1
    if is_error(payload[0] if is_wrapped else payload):
        raise exchange.error_from(_text(data))
    return payload, has_surrogates


def _parse(data: str | bytearray) -> tuple[Any, bool]:
    """The JSON, and whether it has a lone surrogate, which only the standard library's parser takes."""
    try:
        return pydantic_core.from_json(data), False
    except ValueError:
        text = _text(data)
        if not _SURROGATE_ESCAPE.search(text):
            raise
        # With other escapes in their place, the strict parser finds any other fault, such as deep nesting.
        pydantic_core.from_json(_SURROGATE_ESCAPE.sub(r"\\u00", text))
        return json.loads(data if isinstance(data, str) else data.decode()), True


def _error_in_choices(payload: Json) -> object:
    """OpenRouter reports a provider's failure inside the choice, which may have no finish reason."""
    for choice in objects_in(payload.get("choices")):
        for holder in (choice, choice.get("delta"), choice.get("message")):
            error = holder.get("error") if isinstance(holder, dict) else None
            if any(error.values()) if isinstance(error, dict) else error:
                return error
    return None


def _text(data: str | bytearray) -> str:
    return data if isinstance(data, str) else data.decode(errors="replace")
