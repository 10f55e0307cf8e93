"""Ends a request's waits on time, by shutting its socket down from another thread.

httpcore's timeouts apply to one system call each, so a peer that trickles outlasts them, and they cannot
follow a deadline. A cancel scope round each async read could, but costs more than the read itself.
"""

import contextlib
import math
import selectors
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

IDLE_SECONDS = 3.0  # for which a thread waits for more work, so that a run of calls shares it
_CHECK_INTERVAL = 1.0  # every timer is checked this often, so a longer one need not wake the thread


class SocketTimer:
    """One request's time limit, and the socket that is that request's alone.

    Call `arm` before a wait; after it, reset `due` and check `ended`.
    """

    __slots__ = ("_watchdog", "due", "ended", "on_end", "socket", "spares_unread")

    def __init__(self, watchdog: "Watchdog") -> None:
        self._watchdog = watchdog
        self.socket: Any = None
        self.due = math.inf
        self.spares_unread = False
        """While a body is read: if data is waiting, it is the reader that is slow, and not the server."""
        self.ended: type[Exception] | None = None
        """Why the request was ended, after which a wait's own outcome means nothing."""
        self.on_end: Callable[[], object] | None = None
        """Ends a wait that has no socket."""

    def arm(self, seconds: float) -> None:
        self.due = time.monotonic() + seconds
        if seconds < 2 * _CHECK_INTERVAL:
            self._watchdog.alert(self.due)

    def attach(self, connection: Any) -> None:
        """Once this returns, the earlier socket is safe from the timer, and may serve another request."""
        with self._watchdog.lock:
            self.socket = connection
            if self.ended is not None:
                self.hang_up()

    def end(self, reason: type[Exception]) -> None:
        """May be called from any thread."""
        with self._watchdog.lock:
            self.due, self.ended = math.inf, self.ended or reason
            self.hang_up()
            if (on_end := self.on_end) is not None:
                on_end()

    def hang_up(self) -> None:
        """Closing would neither wake a reader, nor reach the server while a forked child has a copy."""
        with self._watchdog.lock, contextlib.suppress(OSError, TypeError):  # uvloop's sockets refuse
            if (connection := self.socket) is not None:
                # Not a TLS socket's own method, which discards state that the reader is using.
                kind = socket.socket if isinstance(connection, socket.socket) else type(connection)
                kind.shutdown(connection, socket.SHUT_RDWR)

    def has_data(self) -> bool:
        with contextlib.suppress(OSError, ValueError), selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(0))
        return False


class Watchdog:
    """One thread for all of a client's requests, which ends soon after the last of them."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # a stream's finalizer may run at any time
        self._changed = threading.Condition(self.lock)
        self._timers: set[SocketTimer] = set()
        self._next_check = math.inf
        self._last_used = 0.0
        self._is_running = False
        self._close_reason: type[Exception] | None = None

    def watch(self) -> SocketTimer:
        with self.lock:
            self._timers.add(timer := SocketTimer(self))
            timer.ended = self._close_reason
        return timer

    def start(self) -> None:
        """Call it after `watch`, for a timer that will be armed."""
        with self.lock:
            if self._is_running:
                return
        # Outside the lock: `start` waits for the new thread, where a stream's finalizer may need it first.
        threading.Thread(target=self._run, name="hfclient-watchdog", daemon=True).start()

    def alert(self, due: float) -> None:
        with self.lock:
            if due < self._next_check:
                self._changed.notify()

    def forget(self, timer: SocketTimer) -> None:
        with self.lock:
            self._timers.discard(timer)
            timer.socket = timer.on_end = None
            self._last_used = time.monotonic()

    def close(self, reason: type[Exception]) -> None:
        """End every request, those yet to begin included."""
        with self.lock:
            self._close_reason = reason
            for timer in tuple(self._timers):
                timer.end(reason)
            self._changed.notify()

    def _run(self) -> None:
        with self.lock:
            if self._is_running:  # several callers found none, and each started one
                return
            self._is_running = True
            try:
                while self._is_needed():
                    self._check()
                    self._changed.wait(self._next_check - time.monotonic())
            finally:
                self._is_running, self._next_check = False, math.inf

    def _is_needed(self) -> bool:
        is_in_use = bool(self._timers) or time.monotonic() < self._last_used + IDLE_SECONDS
        return is_in_use and self._close_reason is None

    def _check(self) -> None:
        now = time.monotonic()
        self._next_check = now + _CHECK_INTERVAL
        for timer in tuple(self._timers):  # a stream's finalizer may change the set at any time
            if (due := timer.due) > now:
                self._next_check = min(self._next_check, due)
            elif not (timer.spares_unread and timer.has_data()):
                timer.end(TimeoutError)
