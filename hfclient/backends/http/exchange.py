"""One HTTP request and its response, within a call's limits and in our own errors."""

import contextlib
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping

import httpx

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.http.credentials import redactor, request_headers
from hfclient.backends.http.failures import connection_error, proxy_login_error
from hfclient.backends.http.protocols.errors import decode_error
from hfclient.backends.http.transport.gzip import ACCEPTED, GzipDecoder
from hfclient.backends.http.transport.transports import (
    CLOSED_EXTENSION,
    RequestAborted,
    ResponseBody,
    Transport,
)
from hfclient.backends.http.urls import Endpoint
from hfclient.types.json import Json

MAX_BODY_BYTES = 256 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_DRAIN_SECONDS = 0.25
_DecodeError = Callable[[int, str, Mapping[str, str]], errors.APIError]


class Exchange:
    """An open response, whose body is read within the call's time limits."""

    def __init__(
        self, body: ResponseBody, context: CallContext, redact: Callable[[str], str], decode: _DecodeError
    ) -> None:
        self._body = body
        self._context = context
        self._decode_error = decode
        self.idle = 0.0
        """Seconds spent inside `read` since the caller last saw progress, and reset this."""
        self._gzip: GzipDecoder | None = None
        self._encoding = body.response.headers.get("content-encoding", "").strip().lower()
        if self._encoding == "identity" or body.response.is_stream_consumed:  # a mock transport's is decoded
            self._encoding = ""
        self.redact = redact
        self.headers = {name: redact(value) for name, value in body.response.headers.items()}

    async def _read_compressed(self) -> bytes:
        self._gzip = self._gzip or GzipDecoder(self._encoding)
        while not (piece := self._gzip.read()):
            self._gzip.feed(raw := await self._read_raw())
            if not raw:
                break
        return piece

    async def _read_raw(self) -> bytes:
        started = time.monotonic()
        try:
            return await self._body.read(self._context.next_timeout(self.idle))
        except (TimeoutError, httpx.TimeoutException):
            failure: Exception = self._context.timeout_error()
        except (httpx.HTTPError, httpx.StreamError, ssl.SSLError) as error:
            reason = self.redact(str(error) or type(error).__name__)
            failure = errors.StreamInterrupted(
                f"The connection broke before the answer was complete: {reason}."
            )
        finally:
            self.idle += time.monotonic() - started
        # Raised out here so that httpx's error, which holds the key, is not chained to ours.
        raise failure

    def read(self) -> Awaitable[bytes]:
        """Some bytes, or none at the end."""
        return self._read_compressed() if self._encoding else self._read_raw()

    async def read_all(self, start: bytes = b"") -> bytearray:
        data, chunk = bytearray(), start or await self.read()
        while chunk:
            if not chunk.isspace():  # gateways keep a slow answer alive with blanks
                self.idle = 0.0
            if len(data) + len(chunk) > MAX_BODY_BYTES:
                raise errors.ProtocolError(f"The reply is past the limit of {MAX_BODY_BYTES:,} bytes.")
            data += chunk
            chunk = await self.read()
        return data

    def error_from(self, text: str) -> errors.APIError:
        return self._decode_error(self._body.response.status_code, text, self.headers)

    async def read_error(self) -> errors.APIError:
        """If the body is cut or stalls, the status alone decides."""
        data = b""
        with contextlib.suppress(errors.HFClientError):
            while len(data) < _MAX_ERROR_BYTES and (chunk := await self.read()):
                data += chunk
        return self.error_from(data[:_MAX_ERROR_BYTES].decode(errors="replace"))

    async def drain(self) -> None:
        """Read the end of a body whose content is complete, so that its connection can be used again."""
        with contextlib.suppress(TimeoutError, httpx.HTTPError, httpx.StreamError, ssl.SSLError):
            await self._body.read(_DRAIN_SECONDS)

    async def close(self) -> None:
        await self._body.close()


async def send(
    transport: Transport,
    endpoint: Endpoint,
    context: CallContext,
    path: str,
    json: Json | None = None,
    constrained: bool = False,
    method: str | None = None,
) -> Exchange:
    """By default GET `path`, or POST `json` to it. Any status but success raises."""
    url = endpoint.route(path)
    headers = await request_headers(endpoint, context)
    request = transport.build(method or ("GET" if json is None else "POST"), url, headers, json)
    request.headers["Accept-Encoding"] = ACCEPTED
    request.extensions[CLOSED_EXTENSION] = context.closed
    if context.proxy_hold >= 1 and not endpoint.is_hosted:
        request.headers.setdefault("X-Scale-Up-Timeout", str(int(context.proxy_hold)))
    redact = redactor(request)
    seconds, started = context.next_timeout(), time.monotonic()

    def decode(status: int, text: str, headers: Mapping[str, str]) -> errors.APIError:
        generating = time.monotonic() - started if _awaits_answer(path, json, context) else 0.0
        return decode_error(
            status,
            text,
            headers,
            redact=redact,
            can_sleep=not endpoint.is_hosted,
            constrained=constrained,
            sent=json,
            generating=generating,
        )

    try:
        body = await transport.send(request, seconds)
    except httpx.HTTPStatusError as error:  # from a hook on the user's own client
        response = error.response
        text = ""
        with contextlib.suppress(httpx.ResponseNotRead):
            text = response.text
        failure: Exception = decode(response.status_code, text, response.headers)
    except RequestAborted:
        failure = _closed_error(context)
    except (TimeoutError, ssl.SSLError, httpx.HTTPError) as error:  # async httpcore lets TLS alerts through
        connecting = isinstance(error, httpx.ConnectTimeout) and time.monotonic() - started < seconds - 0.01
        if isinstance(error, TimeoutError | httpx.TimeoutException) and not connecting:
            failure = context.timeout_error()
        else:
            failure = connection_error(error, request, endpoint, redact)
    else:
        opened = Exchange(body, context, redact, decode)
        if body.response.is_success:
            return opened
        try:
            failure = await opened.read_error()
        finally:
            await opened.close()
    if isinstance(failure, errors.APIError) and failure.status == 407:
        failure = proxy_login_error(endpoint)
    raise failure


def _awaits_answer(path: str, sent: Json | None, context: CallContext) -> bool:
    """Whether the response's headers come only once a whole answer has been generated."""
    if sent is None or sent.get("stream") or path.endswith("_stream"):
        return False
    # A warm-up request, or a poll that a proxy holds, waits for the model to load.
    return sent.get("max_tokens") != 1 and not context.proxy_hold


def _closed_error(context: CallContext) -> errors.HFClientError:
    if context.closed.done():
        return errors.StreamInterrupted(
            "The stream was closed before its answer began.", code="stream_closed"
        )
    return errors.UsageError(
        "This client was closed during the call.",
        code="client_closed",
        hint="Close it once its calls have ended.",
    )
