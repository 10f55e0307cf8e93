"""Our own httpx clients: as many small connection pools as the load needs.

httpcore looks through all of a pool's connections for every request, so one large pool costs quadratic time.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

import httpx

from hfclient.errors import UsageError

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
        self._closed = False

    @contextlib.contextmanager
    def borrow(self) -> Iterator[_HttpClient]:
        if self._closed or (self._user_client is not None and self._user_client.is_closed):
            raise UsageError("This client is closed.", code="client_closed", hint="Make a new one.")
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

    def _add(self) -> _HttpClient:
        idle = _POOL_SIZE if len(self._busy) < _MAX_KEEPALIVE_POOLS else 0
        try:
            if not self._busy:  # only now, because it reads the certificates from disk
                self._tls = httpx.create_ssl_context()
            client = self._kind(verify=self._tls, limits=httpx.Limits(max_keepalive_connections=idle))
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            # Not its text, which may quote a proxy's password.
            raise UsageError(
                f"httpx cannot use this environment's settings ({type(error).__name__}).",
                code="invalid_environment",
                hint="Check SSL_CERT_FILE and the *_PROXY variables (SOCKS needs httpx[socks]), "
                "or pass http_client=.",
            ) from None
        self._busy[client] = 0
        return client
