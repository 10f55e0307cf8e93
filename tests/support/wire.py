"""A server and proxy on bare sockets, which can stall in any phase and sees each hang-up."""

import contextlib
import json
import re
import socket
import ssl
import subprocess
import threading

import anyio
import anyio.from_thread
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream

from tests.support.fake import chunk, completion

PATIENCE = 60
_GONE = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, OSError)


def _event(value):
    return b"data: %s\n\n" % json.dumps(value).encode()


class WireServer:
    """Answers "ok", on connections that it never closes first. It is its own proxy, too."""

    def __init__(self, tls=None, *, tunnel=False):
        self._tls, self._tunnel = tls, tunnel
        self.stall = None
        """The phase in which to make no further progress."""
        self.stalled = threading.Semaphore(0)
        self.tunnel_status = b"200 OK"
        self.accepted = self.open = 0

    @contextlib.asynccontextmanager
    async def running(self):
        async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
            self.port = listener.extra(SocketAttribute.local_port)
            self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
            self.proxy = f"http://127.0.0.1:{self.port}" if self._tunnel else None
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(listener.serve, self._serve)
                try:
                    yield self
                finally:
                    tasks.cancel_scope.cancel()

    @contextlib.contextmanager
    def in_thread(self):
        with (
            anyio.from_thread.start_blocking_portal() as portal,
            portal.wrap_async_context_manager(self.running()),
        ):
            yield self

    async def _serve(self, stream):
        self.accepted += 1
        self.open += 1
        try:
            with contextlib.suppress(*_GONE):
                await self._talk(stream)
        finally:
            self.open -= 1
            await anyio.aclose_forcefully(stream)

    async def _talk(self, stream):
        if self._tunnel:
            await BufferedByteReceiveStream(stream).receive_until(b"\r\n\r\n", 9999)
            await self._trickle("tunnel", stream, b"HTTP/1.1 200 OK\r\nX: ")
            await stream.send(b"HTTP/1.1 %s\r\n\r\n" % self.tunnel_status)
        if self._tls:
            await self._trickle("handshake", stream, b"\x16\x03\x03\x3f\xff")
            stream = await TLSStream.wrap(stream, ssl_context=self._tls, standard_compatible=False)
        reader = BufferedByteReceiveStream(stream)
        while True:
            head = await reader.receive_until(b"\r\n\r\n", 9999)
            if self.stall == "upload":
                self.stalled.release()
                while True:
                    await reader.receive(16_384)
                    await anyio.sleep(0.005 if self.stall else 0)
            length = re.search(rb"(?i)content-length: (\d+)", head)
            body = await reader.receive_exactly(int(length[1])) if length else b""
            await self._answer(stream, streamed=b'"stream":true' in body)

    async def _answer(self, stream, *, streamed):
        start = b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n"
        first = _event(chunk("ok")) if streamed else b""
        await self._trickle("headers", stream, b"HTTP/1.1 200 OK\r\nX: ")
        await self._trickle("error", stream, start % (400, 10**6))
        await self._trickle("body", stream, start % (200, 10**6) + first)
        rest = _event(chunk(reason="stop")) + b"data: [DONE]\n\n"
        rest = rest if streamed else json.dumps(completion("ok")).encode()
        await stream.send(start % (200, len(first + rest)) + first)
        for _ in range(3):  # so that a client on this loop has to wait for the rest
            await anyio.lowlevel.checkpoint()
        await stream.send(rest)

    async def _trickle(self, phase, stream, start):
        """Bytes keep coming, so no timeout on a single read ever fires."""
        if self.stall == phase:
            await stream.send(start)
            self.stalled.release()
            while True:
                with anyio.move_on_after(0.02):
                    await stream.receive()
                await stream.send(b" ")


@contextlib.contextmanager
def deaf_port():
    """A loopback port whose queue is full, so that a connection to it neither succeeds nor fails."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        yield listener.getsockname()[1]


class Authority:
    """A private CA."""

    def __init__(self, folder):
        self._folder = folder
        self.bundle = str(folder / "ca.pem")
        key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        usage = "-addext keyUsage=keyCertSign"
        self._openssl(f"req -x509 {key} {usage} -subj /CN=ca -keyout ca.key -out ca.pem")
        self._openssl(f"req {key} -subj /CN=server -keyout server.key -out server.csr")
        self.trusting = ssl.create_default_context(cafile=self.bundle)
        self.valid = self.issue()

    def issue(self, name="IP:127.0.0.1", days=1):
        """A server's context."""
        (self._folder / "names").write_text(f"subjectAltName={name}\nauthorityKeyIdentifier=keyid")
        signed = "-CA ca.pem -CAkey ca.key -set_serial 1 -extfile names"
        self._openssl(f"x509 -req -in server.csr {signed} -days {days} -out server.pem")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._folder / "server.pem", self._folder / "server.key")
        context.num_tickets = 0  # or an idle connection would have something to read
        return context

    def _openssl(self, arguments):
        subprocess.run(["openssl", *arguments.split()], cwd=self._folder, check=True, capture_output=True)
