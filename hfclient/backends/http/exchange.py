"""One HTTP request and its response, within a call's limits and in our own errors."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Mapping

import httpx

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.http.credentials import redactor, request_headers
from hfclient.backends.http.protocols.errors import decode_error
from hfclient.backends.http.transport.gzip import ACCEPTED, GzipDecoder
from hfclient.backends.http.transport.transports import ResponseBody, Transport
from hfclient.backends.http.urls import Endpoint

MAX_BODY_BYTES = 256 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_DRAIN_SECONDS = 0.25
_TLS_FAILURES = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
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
        except (httpx.HTTPError, httpx.StreamError) as error:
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
        with contextlib.suppress(TimeoutError, httpx.HTTPError, httpx.StreamError):
            await self._body.read(_DRAIN_SECONDS)

    async def close(self) -> None:
        await self._body.close()


async def send(
    transport: Transport,
    endpoint: Endpoint,
    context: CallContext,
    path: str,
    json: object = None,
    constrained: bool = False,
) -> Exchange:
    """GET `path`, or POST `json` to it. Any status but success raises."""
    url = endpoint.route(path)
    headers = await request_headers(endpoint, context)
    request = transport.build("GET" if json is None else "POST", url, headers, json)
    request.headers["Accept-Encoding"] = ACCEPTED
    if context.proxy_hold >= 1 and not endpoint.is_hosted:
        request.headers.setdefault("X-Scale-Up-Timeout", str(int(context.proxy_hold)))
    redact = redactor(request)
    decode = functools.partial(
        decode_error, redact=redact, can_sleep=not endpoint.is_hosted, constrained=constrained
    )
    seconds, started = context.next_timeout(), time.monotonic()
    try:
        body = await transport.send(request, seconds)
    except httpx.HTTPStatusError as error:  # from a hook on the user's own client
        response = error.response
        text = ""
        with contextlib.suppress(httpx.ResponseNotRead):
            text = response.text
        failure: Exception = decode(response.status_code, text, response.headers)
    except (TimeoutError, httpx.HTTPError) as error:
        connecting = isinstance(error, httpx.ConnectTimeout) and time.monotonic() - started < seconds - 0.01
        if isinstance(error, TimeoutError | httpx.TimeoutException) and not connecting:
            failure = context.timeout_error()
        else:
            reason = redact(str(error) or type(error).__name__).rstrip(".")
            code = "disconnected"
            if any(sign in reason for sign in _TLS_FAILURES):  # which no retry can mend
                code = "tls_failed"
            elif connecting or isinstance(error, httpx.ConnectError | httpx.ProxyError):
                code = "unreachable"
            hint = "Check base_url, and that the server is running and not paused."
            failure = errors.ConnectionFailed(f"No answer from {endpoint}: {reason}.", code=code, hint=hint)
    else:
        opened = Exchange(body, context, redact, decode)
        if body.response.is_success:
            return opened
        try:
            failure = await opened.read_error()
        finally:
            await opened.close()
    raise failure
