"""Ends reads on time, by shutting their socket down from another thread.

httpcore fixes its read timeout when a body starts, so it cannot follow a deadline, or a `timeout` that
keep-alives do not reset. A cancel scope round each async read could, but costs more than the read itself.
"""

import contextlib
import math
import selectors
import socket
import threading
import time
from typing import Any

import httpx

_CHECK_INTERVAL = 1.0  # every timer is checked this often, so a longer one need not wake the thread


class ReadTimer:
    """One response's read timeout. Call `arm` before a read; after it, reset `due` and check `fired`."""

    __slots__ = ("_connection", "_watchdog", "due", "fired")

    def __init__(self, watchdog: "Watchdog", connection: Any) -> None:
        self._watchdog = watchdog
        self._connection = connection
        self.due = math.inf
        self.fired = False

    def arm(self, seconds: float) -> None:
        self.due = time.monotonic() + seconds
        if seconds < 2 * _CHECK_INTERVAL:
            self._watchdog.alert(self.due)

    def end(self) -> None:
        if self.due < math.inf:  # someone else is reading, and closing the socket would not wake them
            self.shut_down()
        self._watchdog.forget(self)

    def has_data(self) -> bool:
        with contextlib.suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
            selector.register(self._connection.fileno(), selectors.EVENT_READ)
            return bool(selector.select(0))
        return False

    def shut_down(self) -> None:
        # Not a TLS socket's own method, which discards state that the reader is using.
        kind = socket.socket if isinstance(self._connection, socket.socket) else type(self._connection)
        with contextlib.suppress(OSError):
            kind.shutdown(self._connection, socket.SHUT_RDWR)


class Watchdog:
    """One thread for all of a client's reads, which lives only while there are any to watch."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._timers: set[ReadTimer] = set()
        self._next_check = math.inf
        self._thread: threading.Thread | None = None

    def watch(self, response: httpx.Response) -> ReadTimer | None:
        """`None` without a socket of the response's own: under a mock transport, uvloop or HTTP/2."""
        stream = response.extensions.get("network_stream")
        connection = stream.get_extra_info("socket") if stream else None
        if connection is None or "uvloop" in type(connection).__module__ or response.http_version == "HTTP/2":
            return None
        with self._changed:
            self._timers.add(timer := ReadTimer(self, connection))
            if self._thread is not None and self._thread.is_alive():
                return timer
            thread = self._thread = threading.Thread(target=self._run, name="hfclient-watchdog", daemon=True)
        # Outside the lock: `start` waits for the new thread, where a stream's finalizer may need it first.
        # Two callers may then each start one, which is harmless.
        thread.start()
        return timer

    def alert(self, due: float) -> None:
        with self._changed:
            if due < self._next_check:
                self._changed.notify()

    def forget(self, timer: ReadTimer) -> None:
        with self._changed:
            self._timers.discard(timer)
            if not self._timers:
                self._changed.notify()

    def end_all(self) -> None:
        with self._changed:
            for timer in tuple(self._timers):
                timer.end()

    def _run(self) -> None:
        with self._changed:
            while self._timers:
                now = time.monotonic()
                timers = tuple(self._timers)  # a stream's finalizer may change the set at any time
                for timer in timers:
                    # If data is waiting, it is the reader's event loop that is slow, and not the server.
                    if timer.due <= now and not timer.has_data():
                        timer.due, timer.fired = math.inf, True
                        timer.shut_down()
                self._next_check = min(
                    [now + _CHECK_INTERVAL, *(timer.due for timer in timers if timer.due > now)]
                )
                self._changed.wait(self._next_check - now)
            self._thread = None
