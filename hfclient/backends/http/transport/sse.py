"""Server-sent event framing: bytes in, events out.

It follows the WHATWG standard, except that bad UTF-8 is an error and not replaced, an event has a size
limit, and the `error:` field of older llama.cpp builds is kept. Lines are split as bytes, so neither a
character cut in two nor a raw U+2028 can confuse it.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hfclient.errors import ProtocolError

MAX_EVENT_BYTES = 16 * 1024 * 1024
_BOM = b"\xef\xbb\xbf"


class ServerSentEvent(NamedTuple):
    """One event's name and data."""

    name: str
    data: str


class SSEDecoder:
    """An incremental decoder of server-sent events, or of JSON lines."""

    def __init__(self, limit: int = MAX_EVENT_BYTES, *, json_lines: bool = False) -> None:
        """With `json_lines` there are no fields, and each line is an event."""
        self._json_lines = json_lines
        self._limit = limit
        self._line = bytearray()
        self._data = bytearray()
        self._name = b""
        self._at_start = True
        self._after_cr = False

    def feed(self, chunk: bytes) -> Iterator[ServerSentEvent]:
        """The events that `chunk` completes. One that the input ends inside is never dispatched."""
        if not chunk:
            return
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        for piece in chunk.splitlines(keepends=True):
            line = piece.rstrip(b"\r\n")
            if len(self._data) + len(self._line) + len(line) > self._limit:
                raise ProtocolError(f"One event of the stream is past the limit of {self._limit:,} bytes.")
            if len(line) == len(piece):
                self._line += line
                continue
            if self._line:
                line = bytes(self._line) + line
                self._line.clear()
            if self._at_start:
                line, self._at_start = line.removeprefix(_BOM), False
            if line:
                self._field(b"data:" + line if self._json_lines else line)
            if (self._json_lines or not line) and (event := self._dispatch()):
                yield event

    def single_event(self, chunk: bytes) -> bytes | None:
        """The fast path: the data of a chunk that is exactly one plain event, as most are."""
        if self._line or self._data or self._name or self._at_start or self._after_cr or self._json_lines:
            return None
        size = len(chunk)
        if chunk.find(10) != size - 2 or size > self._limit or chunk[-1] != 10 or 13 in chunk:  # LF and CR
            return None
        return chunk[6:-2] if chunk[:6] == b"data: " else None

    def _field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name in (b"data", b"error"):
            self._data += value + b"\n"
        if name in (b"event", b"error"):
            self._name = value if name == b"event" else name

    def _dispatch(self) -> ServerSentEvent | None:
        name, data = self._name, self._data
        self._name, self._data = b"", bytearray()
        try:
            return ServerSentEvent(name.decode() or "message", data[:-1].decode()) if data else None
        except UnicodeDecodeError as error:
            raise ProtocolError(f"An event of the stream is not UTF-8, at its byte {error.start}.") from None
