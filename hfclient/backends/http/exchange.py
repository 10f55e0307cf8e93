"""One HTTP request and its response, within a call's limits and in our own errors."""

import contextlib
import time
from collections.abc import Awaitable, Callable

import httpx

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.http.credentials import redactor, request_headers
from hfclient.backends.http.protocols import failures
from hfclient.backends.http.transport.base import Body, Transport
from hfclient.backends.http.transport.gzip import ACCEPTED, GzipDecoder
from hfclient.backends.http.urls import Endpoint

MAX_BODY_BYTES = 256 * 1024 * 1024
_MAX_ERROR_BYTES = 64 * 1024
_COURTESY_SECONDS = 0.25
_LASTING = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


class Exchange:
    def __init__(
        self, body: Body, endpoint: Endpoint, budget: CallContext, redact: Callable[[str], str]
    ) -> None:
        self._body = body
        self._can_sleep = not endpoint.is_shared
        self._budget = budget
        self.idle = 0.0
        """Seconds spent inside `read` since the caller last saw progress, and reset this."""
        self._inflater: GzipDecoder | None = None
        self._encoding = body.response.headers.get("content-encoding", "").strip().lower()
        if self._encoding == "identity" or body.response.is_stream_consumed:  # a mock transport's is decoded
            self._encoding = ""
        self.redact = redact
        self.headers = {name: redact(value) for name, value in body.response.headers.items()}

    async def _read_compressed(self) -> bytes:
        self._inflater = self._inflater or GzipDecoder(self._encoding)
        while not (piece := self._inflater.take()):
            self._inflater.feed(raw := await self._read_raw())
            if not raw:
                break
        return piece

    async def _read_raw(self) -> bytes:
        started = time.monotonic()
        try:
            return await self._body.read(self._budget.patience(self.idle))
        except (TimeoutError, httpx.TimeoutException):
            failure: Exception = self._budget.expired()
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

    def failure(self, text: str) -> errors.APIError:
        status = self._body.response.status_code
        return failures.read_failure(status, self.redact(text), self.headers, can_sleep=self._can_sleep)

    async def read_failure(self) -> errors.APIError:
        """The status is news enough if the body is cut or stalls."""
        data = b""
        with contextlib.suppress(errors.HFClientError):
            while len(data) < _MAX_ERROR_BYTES and (chunk := await self.read()):
                data += chunk
        return self.failure(data[:_MAX_ERROR_BYTES].decode(errors="replace"))

    async def finish(self) -> None:
        """Read the end of a body whose content is complete, so that its connection can be used again."""
        with contextlib.suppress(TimeoutError, httpx.HTTPError, httpx.StreamError):
            await self._body.read(_COURTESY_SECONDS)

    async def close(self) -> None:
        await self._body.close()


async def exchange(
    transport: Transport, endpoint: Endpoint, budget: CallContext, path: str, json: object = None
) -> Exchange:
    """GET `path`, or POST `json` to it. Any status but success raises."""
    url = endpoint.route(path)
    request = transport.build(
        "GET" if json is None else "POST", url, request_headers(url, budget.settings), json
    )
    request.headers["Accept-Encoding"] = ACCEPTED
    if budget.hold >= 1 and not endpoint.is_shared:
        request.headers.setdefault("X-Scale-Up-Timeout", str(int(budget.hold)))
    redact = redactor(request)
    seconds, started = budget.patience(), time.monotonic()
    try:
        body = await transport.send(request, seconds)
    except httpx.HTTPStatusError as error:  # from a hook on the user's own client
        response = error.response
        text = ""
        with contextlib.suppress(httpx.ResponseNotRead):
            text = redact(response.text)
        failure: Exception = failures.read_failure(
            response.status_code, text, response.headers, can_sleep=not endpoint.is_shared
        )
    except (TimeoutError, httpx.HTTPError) as error:
        connecting = isinstance(error, httpx.ConnectTimeout) and time.monotonic() - started < seconds - 0.01
        if isinstance(error, TimeoutError | httpx.TimeoutException) and not connecting:
            failure = budget.expired()
        else:
            failure = _unreachable(endpoint, redact(str(error) or type(error).__name__))
            failure._unreached = connecting or isinstance(error, httpx.ConnectError | httpx.ProxyError)
    else:
        opened = Exchange(body, endpoint, budget, redact)
        if body.response.is_success:
            return opened
        try:
            failure = await opened.read_failure()
        finally:
            await opened.close()
    raise failure


def _unreachable(endpoint: Endpoint, reason: str) -> errors.ConnectionFailed:
    error = errors.ConnectionFailed(
        f"No answer from {endpoint}: {reason.rstrip('.')}. "
        "Check base_url, and that the server is running and not paused."
    )
    error._lasting = any(sign in reason for sign in _LASTING)
    return error
