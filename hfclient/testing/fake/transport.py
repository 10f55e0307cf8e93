"""Carry a fake endpoint's responses: straight to httpx in this process, or over a loopback port."""

import contextlib
import http.client
import io
import re
import socket
import socketserver
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from http.server import BaseHTTPRequestHandler
from typing import Any

import anyio
import httpx

from hfclient.forks import after_fork, current_process, disown
from hfclient.testing.fake.raw import BodyPart, NetworkFault, RawResponse, document, plain_text

Application = Callable[[str, str, Mapping[str, str], bytes, int | None], RawResponse]
"""Takes a request's method, path, headers and body, and the port that it came from."""

_MAX_BODY_BYTES = 64 * 1024 * 1024
_MAX_REQUEST_LINE = 65536  # that of http.server
_BAD_BODY = f"The body must be whole, and at most {_MAX_BODY_BYTES:,} bytes"
_HEADER_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+")
_BAD_HEADER_VALUE = re.compile(rb"[\0\n\r\f\v]|\A[ \t]|[ \t]\Z")


class InProcessTransport(httpx.MockTransport):
    """An httpx transport, sync and async, that needs no socket. What would fail on the port fails here."""

    def __init__(self, app: Application) -> None:
        self._app = app

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        began, timeout = time.monotonic(), request.extensions.get("timeout", {}).get("read")
        path, data = request.url.raw_path.decode(), request.read()
        _check_headers(request.headers)
        response = _refuse_oversized(request) or self._app(request.method, path, request.headers, data, None)
        if timeout is not None and time.monotonic() - began > timeout:  # a scripted function was slow
            raise _httpx_error(stalled=True)
        if response.status is None:
            raise _httpx_error(stalled=NetworkFault.STALL in response.parts)
        stream = _PartStream([] if request.method == "HEAD" else response.parts, timeout)
        return httpx.Response(response.status, headers=response.headers, stream=stream)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        await request.aread()
        await anyio.sleep(0)  # other tasks get their turn, as they would on a network
        response = self.handle_request(request)
        if anyio.current_time() >= anyio.current_effective_deadline():
            await anyio.sleep_forever()  # the script blocked the loop, which has yet to cancel this task
        return response


def _check_headers(headers: httpx.Headers) -> None:
    """httpx leaves this to its own transport."""
    for name, value in headers.raw:
        if not _HEADER_NAME.fullmatch(name) or _BAD_HEADER_VALUE.search(value):
            raise httpx.LocalProtocolError(f"Illegal header {name!r}")


def _refuse_oversized(request: httpx.Request) -> RawResponse | None:
    if len(f"{request.method}  HTTP/1.1\r\n") + len(request.url.raw_path) > _MAX_REQUEST_LINE:
        return plain_text("The URL is too long", 414)
    try:
        http.client.parse_headers(io.BytesIO(b"".join(b"%s: %s\r\n" % pair for pair in request.headers.raw)))
    except http.client.HTTPException:
        return plain_text("The headers are too large", 431)
    return plain_text(_BAD_BODY, 400) if len(request.content) > _MAX_BODY_BYTES else None


class _PartStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    """A response body. Not a generator, because trio warns of an async one that is left unfinished."""

    def __init__(self, parts: list[BodyPart], timeout: float | None) -> None:
        self._parts = iter(parts)
        self._timeout = timeout

    def __iter__(self) -> Iterator[bytes]:
        while (part := self._next_part()) is not None:
            if isinstance(part, bytes):
                yield part
            else:
                time.sleep(part)

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        while (part := self._next_part()) is not None:
            if isinstance(part, bytes):
                return part
            await anyio.sleep(part)
        raise StopAsyncIteration

    def _next_part(self) -> bytes | float | None:
        part = next(self._parts, None)
        if isinstance(part, NetworkFault):
            raise _httpx_error(stalled=part is NetworkFault.STALL)
        if isinstance(part, int | float) and self._timeout is not None and part > self._timeout:
            self._parts = iter([NetworkFault.STALL])
            return self._timeout
        return part


def _httpx_error(*, stalled: bool) -> httpx.TransportError:
    if stalled:  # nothing more will come, so there is no need to wait for the timeout
        return httpx.ReadTimeout("The fake endpoint fell silent.")
    return httpx.RemoteProtocolError("peer closed connection without sending complete message body")


class LoopbackServer(socketserver.ThreadingTCPServer):
    """An HTTP server on a free loopback port, with a thread for each connection."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, app: Application) -> None:
        super().__init__(("127.0.0.1", 0), _LoopbackHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.app = app
        self.client_disconnects = threading.Semaphore(0)
        """Released when a client disconnects from an unfinished response."""
        self._connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        self._process = current_process()
        after_fork(self.socket, disown)
        threading.Thread(target=self.serve_forever, args=(0.01,), name="hfclient-fake", daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        after_fork(request, disown)
        super().process_request(request, client_address)

    def close(self) -> None:
        if self._process is not current_process():  # the parent goes on serving
            return
        self.shutdown()
        self.server_close()
        for connection in self._connections:
            with contextlib.suppress(OSError):  # it may be closed already
                connection.shutdown(socket.SHUT_RDWR)


class _LoopbackHandler(BaseHTTPRequestHandler):
    """Serves the requests of one connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: LoopbackServer

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # clients hang up on purpose
            super().handle()

    def do_POST(self) -> None:
        try:
            data = self._read_body()
        except ValueError:
            self.send_error(400, _BAD_BODY)
            return
        # http.server decodes headers as Latin-1, which gives their bytes back.
        raw = [(name.encode("latin-1"), text.encode("latin-1")) for name, text in self.headers.items()]
        port = self.client_address[1]
        path = re.sub("^http://[^/]*", "", self.path)  # as a client sends it to a proxy
        try:
            response = self.server.app(self.command, path, httpx.Headers(raw), data, port)
        except Exception as error:  # in process it would reach the test; 501 is a status that is not retried
            response = document({"error": {"message": f"The FakeEndpoint's script raised {error!r}"}}, 501)
        try:
            self._send(response)
        except OSError:
            self.server.client_disconnects.release()
            raise

    do_GET = do_HEAD = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_POST

    def _read_body(self) -> bytes:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            return self._read(int(self.headers.get("Content-Length", 0)), 0)
        data = bytearray()
        while size := int(self.rfile.readline(100).partition(b";")[0], 16):
            data += self._read(size, len(data))
            self.rfile.readline(2)
        self.rfile.readline(2)
        return bytes(data)

    def _read(self, size: int, so_far: int) -> bytes:
        if not 0 <= size <= _MAX_BODY_BYTES - so_far:
            raise ValueError(size)
        data = self.rfile.read(size)
        if len(data) < size:  # a request that its client never finished must not be recorded
            raise ValueError(size)
        return data

    def _send(self, response: RawResponse) -> None:
        if response.status is not None:
            self.send_response_only(response.status)
            for name, value in {**response.headers, "Transfer-Encoding": "chunked"}.items():
                self.send_header(name, value)
            self.end_headers()
        if self.command == "HEAD":
            return
        for part in response.parts:
            if isinstance(part, NetworkFault):
                if part is NetworkFault.STALL:
                    with contextlib.suppress(OSError):
                        self.connection.recv(1)
                    self.server.client_disconnects.release()
                self.close_connection = True
                return
            if not isinstance(part, bytes):
                time.sleep(part)
            elif part:  # an empty chunk would end the body
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass
