"""Follows one request through httpcore's `trace` extension, to know which connection is that request's.

httpx shows a socket only with the response's headers, which is too late to end an upload. And httpcore
leaves a connection open, and its slot in the pool taken, if a handshake or its own clean-up is interrupted.
Its events tell when a connection becomes a request's and when it goes back to the pool, whoever made the
pool. A connection of HTTP/2 is shared, and is never taken for one request's.
"""

import contextlib
import math
import socket
import struct
import sys
from typing import Any

import httpx

from hfclient.backends.http.transport.transports import CLOSED_EXTENSION, RequestAborted
from hfclient.backends.http.transport.watchdog import SocketTimer

TraceInfo = dict[str, Any]

_NO_LINGER = struct.pack("ii", 1, 0)
_SEARCHED_FRAMES = 8
_ORPHANING = ("start_tls.failed", "setup_socks5_connection.failed", "response_closed.failed")


class RequestTrace:
    """The state that the sync and async traces share. Subclasses are httpcore's callbacks."""

    def __init__(self, request: httpx.Request, timer: SocketTimer) -> None:
        earlier = request.extensions.get("trace")
        self.outer: Any = earlier.outer if isinstance(earlier, RequestTrace) else earlier
        request.extensions["trace"] = self
        self.timer = timer
        self.step = ""
        """The last event, such as `connect_tcp.started`."""
        self.peer: tuple[str, int] | None = None
        """The host and port of a new connection: the server's, or a proxy's."""
        self.held: Any = None
        """httpcore's stream or connection, while it is this request's to close."""
        self.is_complete = False
        self.is_open = False
        """Whether the response's headers have been handed over. From then on, closing the body ends it."""
        if (closed := request.extensions.pop(CLOSED_EXTENSION, None)) is not None:
            closed.add_done_callback(self._abort)

    def record(self, event: str, info: TraceInfo) -> None:
        protocol, _, step = event.partition(".")
        self.step = step
        if protocol == "http2":
            self._hold(None, None)
        elif step == "send_request_headers.started":
            self.is_complete = False
            connection = find_caller("_network_stream")
            self._hold(connection, connection and connection._network_stream)
            self.stop_if_ended()
        elif step == "receive_response_body.complete":
            self.is_complete = True
        elif step == "response_closed.started":
            self.let_go()
        elif step == "response_closed.complete":
            self.held = None
        elif step == "send_request_body.failed":
            self._discard_unsent()
        elif step == "connect_tcp.started":
            self.peer = info["host"], info["port"]
        elif step == "connect_tcp.complete":
            self._hold(info["return_value"], info["return_value"])
        elif step == "start_tls.complete":
            self._hold(None, None)

    def open(self, response: httpx.Response) -> None:
        """Takes the socket from the response, if a hook on the user's client displaced this trace."""
        self.is_open, self.is_complete = True, response.is_closed
        self.timer.due, self.timer.on_end, self.timer.spares_unread = math.inf, None, True
        stream = response.extensions.get("network_stream")
        is_own = not response.is_closed and response.http_version != "HTTP/2"
        if stream and is_own and self.timer.socket is None:
            self.timer.attach(stream.get_extra_info("socket"))

    def let_go(self) -> None:
        """Give the socket up before httpcore closes or reuses it. Hangs up on an unfinished response."""
        if not self.is_complete:
            self.timer.hang_up()
        self.timer.attach(None)

    def close(self) -> None:
        """Also ends a read on another thread or task."""
        self.let_go()
        self.timer.end(RequestAborted)

    def take_orphan(self) -> Any:
        """What httpcore would leave open after the last event, if anything. The caller closes it."""
        if self.step not in _ORPHANING:
            return None
        self.let_go()
        orphan, self.held = self.held, None
        return orphan

    def stop_if_ended(self) -> None:
        if self.timer.ended is not None:
            raise self.timer.ended

    def _abort(self, closed: object) -> None:
        if not self.is_open:
            self.timer.end(RequestAborted)

    def _hold(self, held: Any, stream: Any) -> None:
        self.held = held
        self.timer.attach(stream and stream.get_extra_info("socket"))

    def _discard_unsent(self) -> None:
        """Or the kernel would go on sending megabytes to a slow reader, ahead of the hang-up."""
        if self.timer.socket is not None:
            with contextlib.suppress(OSError):
                self.timer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)


def find_caller(attribute: str) -> Any:
    """The httpcore connection that is reporting an event, if it has `attribute`. Events do not name it."""
    frame: Any = sys._getframe(1)
    for _ in range(_SEARCHED_FRAMES):
        if (frame := frame.f_back) is None:
            break
        if frame.f_code.co_name in ("handle_request", "handle_async_request", "_connect"):
            caller = frame.f_locals.get("self")
            return caller if hasattr(caller, attribute) else None
    return None
