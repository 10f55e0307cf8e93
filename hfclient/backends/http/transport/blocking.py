"""The transport of `Client`. A watchdog holds each phase of a request to its time limit."""

import contextlib
import math
import socket
import types
from typing import Any, cast

import httpx

from hfclient import forks
from hfclient.backends.http.transport import transports
from hfclient.backends.http.transport.connector import ConnectorThreads
from hfclient.backends.http.transport.pools import ClientPools
from hfclient.backends.http.transport.tracing import RequestTrace, TraceInfo, find_caller
from hfclient.backends.http.transport.transports import RequestAborted, ResponseBody
from hfclient.backends.http.transport.watchdog import SocketTimer, Watchdog

_MAX_TIMEOUT = 1e6  # sockets overflow not far above this


class SyncTransport:
    """The `Transport` of `Client`."""

    def __init__(self, user_client: httpx.Client | None) -> None:
        self._pools = ClientPools(httpx.Client, user_client)
        self._watchdog = Watchdog()
        self._connector = ConnectorThreads()

    def build(self, method: str, url: httpx.URL, headers: httpx.Headers, json: object) -> httpx.Request:
        return self._pools.build_request(method, url, headers, json)

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        # These are for the wait in a full pool, and for transports with no socket that we can reach.
        limit, connect = None if seconds > _MAX_TIMEOUT else seconds, min(transports.CONNECT_SECONDS, seconds)
        request.extensions["timeout"] = httpx.Timeout(limit, connect=connect).as_dict()
        with contextlib.ExitStack() as lease:
            client = lease.enter_context(self._pools.borrow())
            timer = self._watchdog.watch()
            lease.callback(self._watchdog.forget, timer)
            trace = _SyncTrace(request, timer, self._connector, self._watchdog)
            timer.arm(seconds)
            try:
                response = client.send(request, stream=True, follow_redirects=False)
            except BaseException as error:
                trace.let_go()
                if isinstance(error, httpx.TransportError):
                    trace.stop_if_ended()
                raise
            trace.open(response)
            if timer.socket is not None:
                self._watchdog.start()
            return _SyncBody(response, trace, lease.pop_all())

    async def close(self) -> None:
        clients = self._pools.retire()
        self._watchdog.close(RequestAborted)
        self._connector.close()
        for client in clients:
            client.close()


class _SyncTrace(RequestTrace):
    """Keeps the timer able to end a request while it connects, too."""

    def __init__(
        self, request: httpx.Request, timer: SocketTimer, connector: ConnectorThreads, watchdog: Watchdog
    ) -> None:
        super().__init__(request, timer)
        self._connector = connector
        self._watchdog = watchdog
        self._duplicate: socket.socket | None = None

    def __call__(self, event: str, info: TraceInfo) -> None:
        if not self.step:  # only now, since a mock transport needs no thread
            self._watchdog.start()
        if self.outer is not None:
            self.outer(event, info)
        self.record(event, info)
        if (orphan := self.take_orphan()) is not None:
            orphan.close()
        if self._duplicate is not None:  # the handshake is over
            self._duplicate.close()
            self._duplicate = None
        if self.step == "connect_tcp.started":
            self._connect_elsewhere()
        elif self.step == "start_tls.started" and self.timer.socket is not None:
            self._duplicate_socket()

    def _connect_elsewhere(self) -> None:
        """Stand in for the network backend of this one connection, for its next call."""
        if (connection := find_caller("_network_backend")) is None:
            return
        backend = connection._network_backend

        def connect_tcp(**arguments: Any) -> Any:
            connection._network_backend = backend
            return self._connector.connect(lambda: backend.connect_tcp(**arguments), self.timer)

        connection._network_backend = types.SimpleNamespace(connect_tcp=connect_tcp)

    def _duplicate_socket(self) -> None:
        """A handshake takes the descriptor away from the plain socket, and shows the new one only after."""
        with contextlib.suppress(OSError):  # with no descriptor to spare, the handshake has its own timeout
            self._duplicate = socket.socket(fileno=socket.dup(self.timer.socket.fileno()))
            forks.after_fork(self._duplicate, forks.disown)
            self.timer.attach(self._duplicate)


class _SyncBody:
    """A response's raw bytes. It holds its pool's lease until it is closed."""

    def __init__(self, response: httpx.Response, trace: RequestTrace, lease: contextlib.ExitStack) -> None:
        self.response = response
        self._lease = lease
        self._trace = trace
        self._timer = trace.timer
        self._has_socket = trace.timer.socket is not None
        # The stream itself: `iter_raw` only adds work for each chunk.
        raw = cast(httpx.SyncByteStream, response.stream)
        self._chunks = response.iter_bytes() if response.is_stream_consumed else iter(raw)

    async def read(self, seconds: float) -> bytes:
        if not self._has_socket:  # httpx's own timeout has to do
            self._trace.stop_if_ended()
            return next(filter(None, self._chunks), b"")
        timer = self._timer
        timer.arm(seconds)
        try:
            chunk = next(self._chunks)
        except StopIteration:
            chunk, self._trace.is_complete = b"", True
        except httpx.HTTPError:
            if timer.ended is None:
                raise
        finally:
            timer.due = math.inf
        if timer.ended is not None:
            raise timer.ended
        return chunk

    async def close(self) -> None:
        with self._lease:
            self._trace.close()
            self.response.close()
