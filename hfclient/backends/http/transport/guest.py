"""Connections for an event loop that borrows an `AsyncClient`, and ends before it.

A connection belongs to the loop that made it. Our own pools are kept by loop already, but a user's
`http_client` has one pool for all, so the guest gets a copy of that client with an empty one.
"""

import copy
from typing import Any

import httpx
from httpcore._backends.auto import AutoBackend

from hfclient.backends.base import Backend, WrapperBackend
from hfclient.backends.http.transport.asynchronous import AsyncTransport
from hfclient.backends.http.transport.inherited import pool_of, renew_pools, senders_of
from hfclient.backends.http.transport.pools import ClientPools


class GuestConnections:
    """The pools that the running loop uses, in each transport that it has been shown."""

    def __init__(self) -> None:
        self._pools: dict[AsyncTransport, ClientPools[httpx.AsyncClient]] = {}
        self._copied_pools: list[Any] = []

    def adopt(self, backend: Backend) -> Backend:
        """For `wrap_attempts`. `wrap_transport` would miss detection and the management API."""
        innermost = backend
        while isinstance(innermost, WrapperBackend):
            innermost = innermost.inner
        transport = getattr(innermost, "_transport", None)
        if isinstance(transport, AsyncTransport) and transport not in self._pools:
            self._pools[transport] = transport.open_guest_pools(self._with_empty_pools)
        return backend

    async def close(self) -> None:
        for transport, pools in self._pools.items():
            transport.forget_loop()
            for client in pools.retire():
                await client.aclose()
        for pool in self._copied_pools:
            await pool.aclose()

    def _with_empty_pools(self, client: httpx.AsyncClient) -> httpx.AsyncClient:
        """Only what leads to a pool is copied. Hooks, auth and transports without sockets are shared."""
        copies = {id(one): copy.copy(one) for one in senders_of(client) if any(map(pool_of, senders_of(one)))}
        if not copies:
            return client
        for sender in copies.values():
            vars(sender).update({name: _replaced(value, copies) for name, value in vars(sender).items()})
        other: httpx.AsyncClient = copies[id(client)]
        other.cookies = client.cookies  # a jar of its own, since its lock is about to be replaced
        renew_pools(other)
        for pool in filter(None, map(pool_of, copies.values())):
            if isinstance(pool._network_backend, AutoBackend):  # which remembers the first loop's kind
                pool._network_backend = AutoBackend()
            self._copied_pools.append(pool)
        return other


def _replaced(value: Any, copies: dict[int, Any]) -> Any:
    """An attribute's value, with the copies in it."""
    if isinstance(value, dict) and any(id(item) in copies for item in value.values()):
        return {key: copies.get(id(item), item) for key, item in value.items()}
    if isinstance(value, list | tuple) and any(id(item) in copies for item in value):
        return [copies.get(id(item), item) for item in value]
    return copies.get(id(value), value)
