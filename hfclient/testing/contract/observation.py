"""One answer as the endpoint sent it, and the ways in which a check can end. No payload is assumed valid."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from typing import Any, Self

import httpx

from hfclient import errors
from hfclient.backends.http.credentials import redactor
from hfclient.backends.http.transport.gzip import GzipDecoder
from hfclient.backends.http.transport.sse import SSEDecoder
from hfclient.backends.http.transport.transports import ResponseBody
from hfclient.errors import ProtocolError
from hfclient.types.json import Json, objects_in

_MAX_BYTES = 4 * 1024 * 1024  # many times what any check asks for
_MAX_QUOTE = 120


class CheckFailed(Exception):
    """The endpoint accepted a request, and did not do what it asks."""


class CheckUnsupported(Exception):
    """The endpoint rejects the feature, or its model's answer is inconclusive."""


def quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_QUOTE else f"{text[:_MAX_QUOTE]}..."


class HttpRecording:
    """One request and its response, if one came. It wraps the response's body, to keep what is read."""

    def __init__(self, request: httpx.Request) -> None:
        self.path = request.url.path
        self.sent: dict[str, Any] = json.loads(request.content)
        self.redact = redactor(request)
        self.status: int | None = None
        self.content_type = self._encoding = ""
        self._data = bytearray()
        self._body: ResponseBody | None = None

    def wrap(self, body: ResponseBody, seconds: float) -> ResponseBody:
        self._body, self.response, self._seconds = body, body.response, seconds
        headers = self.response.headers
        self.status, self.content_type = self.response.status_code, headers.get("content-type", "")
        if not self.response.is_stream_consumed:  # a mock transport's body is already decoded
            self._encoding = headers.get("content-encoding", "").strip().lower()
        return self

    async def read(self, seconds: float) -> bytes:
        chunk = await self._body.read(seconds) if self._body else b""
        self._data += chunk
        if len(self._data) > _MAX_BYTES:
            raise ProtocolError(f"The reply to a request for a few tokens is past {_MAX_BYTES:,} bytes.")
        return chunk

    async def close(self) -> None:
        """The body stays open until `release`, for `read_rest`."""

    async def read_rest(self) -> bool:
        """Read on from where the client gave up. Returns whether the body ended within the call's timeout."""
        ends = time.monotonic() + self._seconds
        with contextlib.suppress(ProtocolError, TimeoutError, httpx.HTTPError, httpx.StreamError):
            while len(self._data) <= _MAX_BYTES and (left := ends - time.monotonic()) > 0:
                if not await self.read(left):
                    return True
        return False

    async def release(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            await body.close()

    def events(self) -> list[str]:
        """The data of each server-sent event, up to any that cannot be read."""
        found: list[str] = []
        with contextlib.suppress(ProtocolError):
            for event in SSEDecoder().feed(self._decompressed()):
                found.append(event.data.strip())
        return found

    def payloads(self, *, streamed: bool) -> list[Any]:
        """The chunks of a stream, or else the whole body."""
        texts = [data for data in self.events() if data not in ("", "[DONE]")] if streamed else []
        texts = texts or [self._decompressed().decode(errors="replace")]
        return [_json_or_text(self.redact(text)) for text in texts]

    def _decompressed(self) -> bytes:
        if self._encoding in ("", "identity"):
            return bytes(self._data)
        plain = b""
        with contextlib.suppress(ProtocolError):
            decoder = GzipDecoder(self._encoding)
            decoder.feed(bytes(self._data))
            while len(plain) < _MAX_BYTES and (piece := decoder.read()):
                plain += piece
        return plain


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text_in(content: object) -> str:
    if isinstance(content, str):
        return content
    return "".join(text for part in objects_in(content) if isinstance(text := part.get("text"), str))


@dataclass
class Observation:
    """What the endpoint sent for one call, and the result or error that the client made of it."""

    streamed: bool
    payloads: list[Any] = field(default_factory=list)
    """The body, or the chunks. One that is not JSON stays text."""
    recording: HttpRecording | None = None
    """`None` for a local model, whose results are used as the payloads."""
    error: errors.HFClientError | None = None
    result: Any = None
    is_unreadable: bool = False
    """Whether the whole answer came, and `error` is only the client's objection to its format."""

    @property
    def name(self) -> str:
        return "the stream" if self.streamed else "the reply"

    @property
    def choices(self) -> list[Json]:
        return [choice for one in objects_in(self.payloads) for choice in objects_in(one.get("choices"))]

    @property
    def has_error(self) -> bool:
        return any(one.get("error") for one in (*objects_in(self.payloads), *self.choices))

    @property
    def messages(self) -> list[Json]:
        return objects_in([choice.get("delta") or choice.get("message") for choice in self.choices])

    @property
    def text(self) -> str:
        if self.result is not None and not self.choices:  # a gateway's error, which quotes the answer
            return str(self.result.text)
        return "".join(_text_in(one.get("content")) for one in self.messages)

    @property
    def reasoning(self) -> str:
        return "".join(
            _text_in(one.get("reasoning") or one.get("reasoning_content")) for one in self.messages
        )

    @property
    def continuation(self) -> str:
        """The text that follows a plain prompt. Only the client can read that of a native route."""
        if self.result is not None:
            return str(self.result.text)
        return "".join(_text_in(choice.get("text")) for choice in self.choices)

    @property
    def finish_reasons(self) -> list[object]:
        return [reason for choice in self.choices if (reason := choice.get("finish_reason")) is not None]

    @property
    def hit_limit(self) -> bool:
        return "length" in (*self.finish_reasons[-1:], getattr(self.result, "finish_reason", None))

    @property
    def usage(self) -> Json | None:
        return next(reversed(objects_in([one.get("usage") for one in objects_in(self.payloads)])), None)

    def count(self, name: str) -> int | None:
        value = (self.usage or {}).get(name, getattr(getattr(self.result, "usage", None), name, None))
        return value if type(value) is int and value >= 0 else None

    @property
    def is_refusal(self) -> bool:
        """Whether the endpoint, or its dialect, says that it cannot do what was asked."""
        refused = isinstance(self.error, errors.Unsupported | errors.BadRequest | errors.NotFound)
        return refused or (self.recording is not None and self.recording.status == 501)

    def require_answer(self, *, may_refuse: bool = False) -> Self:
        """End the check if the call failed: as unsupported if it `may_refuse` and did, and else as failed."""
        if (error := self.error) is None:
            return self
        said = f"{error.status}: {quote(error.message)}" if isinstance(error, errors.APIError) else str(error)
        if may_refuse and self.is_refusal:
            reason = f"refused with {said}" if self.recording else errors.summary(error).removesuffix(".")
            raise CheckUnsupported(reason)
        raise self.failure(f"failed: {said}")

    def failure(self, problem: str) -> CheckFailed:
        return CheckFailed(f"{self.name} {problem}")
