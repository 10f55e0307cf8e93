"""Decompress a body a bounded piece at a time. httpx would expand each read whole, a thousandfold or more."""

import zlib

from hfclient.errors import ProtocolError, StreamInterrupted

ACCEPTED = "gzip"
_PIECE = 256 * 1024


class GzipDecoder:
    """An incremental decompressor. It also reads zlib's format, which is labelled deflate."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            raise ProtocolError(
                f"The reply's content-encoding is {encoding[:50]!r}, and we asked for {ACCEPTED}."
            )
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self._input = b""

    def feed(self, data: bytes) -> None:
        if not data and not self._stream.eof:
            raise StreamInterrupted("The compressed reply ended before it was complete.")
        self._input += data

    def read(self) -> bytes:
        """Some bytes, or none if more input is needed."""
        while True:
            if self._stream.eof:
                if not self._input:
                    return b""
                self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip members may follow each other
            try:
                piece = self._stream.decompress(self._input, _PIECE)
            except zlib.error as error:
                raise ProtocolError(f"The reply's content-encoding is corrupt: {error}.") from None
            self._input = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
            if piece or not self._input:
                return piece
