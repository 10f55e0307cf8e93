"""Our own httpx clients: as many small connection pools as the load needs.

httpcore looks through all of a pool's connections for every request, so one large pool costs quadratic time.
"""

import contextlib
import functools
import os
import ssl
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

import certifi
import httpx

from hfclient.backends.http.transport import inherited
from hfclient.errors import UsageError
from hfclient.forks import PerProcess

_HttpClient = TypeVar("_HttpClient", httpx.Client, httpx.AsyncClient)

_POOL_SIZE = 4
_MAX_KEEPALIVE_POOLS = 32  # further pools serve a burst, and keep no idle connections


class ClientPools(Generic[_HttpClient]):
    """Lends each request an httpx client that has a free connection."""

    def __init__(self, kind: type[_HttpClient], user_client: _HttpClient | None) -> None:
        """The user's own client is used for everything, and is not ours to close."""
        self._kind: type[_HttpClient] = kind
        self._user_client: _HttpClient | None = user_client
        self._lock = threading.RLock()  # a stream's finalizer may run at any time
        self._busy: dict[_HttpClient, int] = {}
        self._closed = self._claimed = False

    @contextlib.contextmanager
    def borrow(self) -> Iterator[_HttpClient]:
        if self._closed or (self._user_client is not None and self._user_client.is_closed):
            raise UsageError("This client is closed.", code="client_closed", hint="Make a new one.")
        if not self._claimed:
            self._claim()
        if self._user_client is not None:
            yield self._user_client
            return
        with self._lock:
            client = next((one for one, busy in self._busy.items() if busy < _POOL_SIZE), None) or self._add()
            self._busy[client] += 1
        try:
            yield client
        finally:
            with self._lock:
                self._busy[client] -= 1

    def build_request(
        self, method: str, url: httpx.URL, headers: httpx.Headers, json: object
    ) -> httpx.Request:
        with self.borrow() as client:
            params = url.params if client.params else None  # or a client's own query would replace the URL's
            return client.build_request(method, url, headers=headers, json=json, params=params)

    def retire(self) -> list[_HttpClient]:
        """Lend no more. Returns the clients that are to be closed."""
        with self._lock:
            self._closed = True
            return list(self._busy)

    def _claim(self) -> None:
        """Make sure that nothing here is shared with the process that this one was forked from."""
        if issubclass(self._kind, httpx.AsyncClient):
            inherited.claim_event_loop()
        if self._user_client is not None:
            inherited.claim_user_client(self._user_client)
        self._claimed = True

    def _add(self) -> _HttpClient:
        idle = _POOL_SIZE if len(self._busy) < _MAX_KEEPALIVE_POOLS else 0
        try:
            if not self._busy:  # only now, because it reads the certificates from disk
                self._tls = _tls_context()
            client = self._kind(verify=self._tls, limits=httpx.Limits(max_keepalive_connections=idle))
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            # Not its text, which may quote a proxy's password.
            raise UsageError(
                f"httpx cannot use this environment's settings ({type(error).__name__}).",
                code="invalid_environment",
                hint="Check SSL_CERT_FILE and the *_PROXY variables (SOCKS needs httpx[socks]), "
                "or pass http_client=.",
            ) from None
        inherited.leave_behind_at_fork(client)
        self._busy[client] = 0
        return client


# For each process, because a context has locks of OpenSSL's.
_tls_contexts = PerProcess(lambda: functools.lru_cache(maxsize=4)(lambda _: httpx.create_ssl_context()))


def _tls_context() -> ssl.SSLContext:
    """Shared by all clients and event loops, until the certificates that httpx would load have changed."""
    path = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR") or certifi.where()
    version = None
    with contextlib.suppress(OSError):  # for httpx to judge
        status = os.stat(path)
        version = status.st_ino, status.st_size, status.st_mtime_ns
    return _tls_contexts.get()((path, version, os.environ.get("SSLKEYLOGFILE")))
