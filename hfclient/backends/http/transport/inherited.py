"""Keeps a forked child off its parent's connections, which httpx knows nothing of.

httpx has no public way to empty a pool without closing it, so this reaches into httpcore. A pool of any
other shape counts as unknown, and is refused.
"""

import contextlib
import copy
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import httpx

from hfclient.backends.runtimes import EventLoop
from hfclient.forks import (
    Process,
    after_fork,
    current_process,
    disown,
    fork_safe_lock,
    inherited_error,
    keep_forever,
)

_AnyClient = httpx.Client | httpx.AsyncClient
_SENDERS = (httpx.Client, httpx.AsyncClient, httpx.BaseTransport, httpx.AsyncBaseTransport)
_WITHOUT_SOCKETS = (httpx.MockTransport, httpx.ASGITransport, httpx.WSGITransport)
_POOL_STATE = ("_connections", "_requests", "_optional_thread_lock")

_used_in: weakref.WeakKeyDictionary[object, Process] = weakref.WeakKeyDictionary()
_lock = fork_safe_lock()


def claim_event_loop() -> None:
    """Both processes would wait on one epoll descriptor, and take each other's wake-ups."""
    if _used_in.setdefault(EventLoop().native, current_process()) is not current_process():
        raise inherited_error("This event loop", "Start a new one here, as asyncio.run() does.")


def claim_user_client(client: _AnyClient) -> None:
    """Call before the first request. In a child, the client keeps its settings and gets empty pools."""
    process = current_process()
    with _lock:
        user = _used_in.get(client)
        if user is process:
            return
        if user is not None and (unknown := next(filter(_is_unknown, senders_of(client)), None)):
            raise inherited_error(
                f"What http_client's {type(unknown).__name__} has open",
                "Make the http_client and its Client after the fork.",
            )
        if process.is_fork:  # the parent may have used it without us
            renew_pools(client)
        _used_in[client] = process
        leave_behind_at_fork(client)


def leave_behind_at_fork(client: _AnyClient) -> None:
    """A child lets go of this client's sockets at once, so that they close when the parent's do."""
    after_fork(client, _leave_behind)


def _leave_behind(client: _AnyClient) -> None:
    for pool in filter(None, map(pool_of, senders_of(client))):
        keep_forever(pool)
        for connection in pool._connections:
            while hasattr(connection, "_connection"):  # a proxy's connection wraps another
                connection = connection._connection
            stream = getattr(connection, "_network_stream", None)
            with contextlib.suppress(OSError):
                socket = stream and stream.get_extra_info("socket")
                # uvloop's stand-in keeps its number after it closes, when that may be another file's.
                if socket is not None and "uvloop" not in type(socket).__module__:
                    disown(socket)
    renew_pools(client)


def renew_pools(client: _AnyClient) -> None:
    for sender in senders_of(client):
        if isinstance(sender, _AnyClient):
            sender.cookies.jar._cookies_lock = threading.RLock()  # type: ignore[attr-defined]
        elif (old := pool_of(sender)) is not None:
            new = copy.copy(old)
            new._connections, new._requests = [], []
            new._optional_thread_lock = type(old._optional_thread_lock)()
            sender._pool = new


def senders_of(client: _AnyClient) -> list[Any]:
    """The client and its transports: mounted ones too, and those inside a wrapper that retries, say."""
    found: list[Any] = [client]
    for sender in found:
        for inner in _inner_senders(sender):
            if not any(inner is known for known in found):
                found.append(inner)
    return found


def _inner_senders(sender: object) -> Iterator[object]:
    for value in list(vars(sender).values()):
        if isinstance(value, dict):
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, _SENDERS):
                yield item


def pool_of(sender: object) -> Any:
    pool = vars(sender).get("_pool")
    return pool if all(hasattr(pool, name) for name in _POOL_STATE) else None


def _is_unknown(sender: object) -> bool:
    """Whether it may hold connections that we cannot find."""
    return not (isinstance(sender, _WITHOUT_SOCKETS) or pool_of(sender) or any(_inner_senders(sender)))
