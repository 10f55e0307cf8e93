"""Listen, serve with uvicorn, and drain at shutdown."""

import asyncio
import ipaddress
import re
import socket
import time

import anyio.to_thread
import uvicorn

from hfclient.client.base import get_handle
from hfclient.client.clients import AsyncClient
from hfclient.client.handle import ClientHandle
from hfclient.errors import UsageError
from hfclient.server.app import create_app
from hfclient.server.config import Config
from hfclient.server.errors import logger
from hfclient.server.model import ServedModel

# Longer than clients and proxies keep an idle connection, so that we never close one as they reuse it.
_KEEP_ALIVE_SECONDS = 75
_FLUSH_SECONDS = 2  # for the errors of cancelled generations to reach their clients


class _UvicornConfig(uvicorn.Config):
    """Leaves logging alone. The program around `hfclient.serve` may run a uvicorn of its own."""

    def configure_logging(self) -> None:
        pass


class Server:
    """The HTTP server. It listens as soon as it is made, so a bad address fails before any model loads."""

    def __init__(self, client: AsyncClient | ClientHandle, config: Config) -> None:
        """A handle must wait on the event loop, as an `AsyncClient`'s does."""
        handle = client if isinstance(client, ClientHandle) else get_handle(client)
        self._config = config
        self._model = ServedModel(handle, is_lazy=config.is_embedded)
        self._in_flight: set[anyio.CancelScope] = set()
        self._socket = _listen(config)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._uvicorn = uvicorn.Server(
            _UvicornConfig(
                create_app(self._model, config, self._in_flight),
                lifespan="off",
                ws="none",
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    def stop(self) -> None:
        """Take no more requests, and let running ones finish. Safe from any thread or a signal handler."""
        self._uvicorn.should_exit = True

    async def serve(self) -> None:
        """Serve until `stop`, SIGTERM or Ctrl-C. Raises if the model can never be loaded."""
        # A thread for each request, so that those which wait for a worker process hold up no other.
        anyio.to_thread.current_default_thread_limiter().total_tokens += self._config.max_requests
        loading, draining = asyncio.create_task(self._load()), asyncio.create_task(self._drain())
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            self._cancel_in_flight()
            self._socket.close()
            loading.cancel()
            draining.cancel()
            failure, _ = await asyncio.gather(loading, draining, return_exceptions=True)
        if isinstance(failure, Exception):
            raise failure

    async def _load(self) -> None:
        try:
            await self._model.load()
        except Exception:
            self.stop()
            raise

    async def _drain(self) -> None:
        """Enforce `drain_timeout`. uvicorn's own timeout would drop connections without sending an error."""
        while not self._uvicorn.should_exit:  # polled, because a signal handler sets it
            await asyncio.sleep(0.1)
        if self._in_flight:
            logger.info("Stopping. Unfinished answers have %g s more.", self._config.drain_timeout)
        deadline = time.monotonic() + self._config.drain_timeout
        while time.monotonic() < deadline and not self._uvicorn.force_exit:  # a second Ctrl-C
            await asyncio.sleep(0.1)
        self._cancel_in_flight()
        await asyncio.sleep(_FLUSH_SECONDS)
        self._uvicorn.force_exit = True
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()  # its client neither reads nor disconnects

    def _cancel_in_flight(self) -> None:
        for cancel_scope in self._in_flight:
            cancel_scope.cancel()


def check_auth_config(config: Config, address: str) -> None:
    """`address` is what the host resolved to."""
    if config.key is not None and not re.fullmatch(r"[!-~]+", config.key):
        raise UsageError("The server's key must be ASCII text without spaces, and not empty.")
    if config.key is not None and config.no_auth:
        message = "--no-auth contradicts the key in --api-key or HFCLIENT_SERVE_KEY."
        raise UsageError(message, hint="Drop one.")
    if config.key is None and not config.no_auth and not ipaddress.ip_address(address).is_loopback:
        hint = "Set a key with --api-key or HFCLIENT_SERVE_KEY, or pass --no-auth to serve without one."
        raise UsageError(f"Other machines could use the model through {address}.", hint=hint)


def _listen(config: Config) -> socket.socket:
    listener = None
    try:
        addresses = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        # IPv4 first, as more clients reach it. asyncio turns off Nagle's delay only if the protocol is named.
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        check_auth_config(config, str(address[0]))
        listener = socket.socket(family, kind, protocol)
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        message = f"Cannot listen on {config.host!r}, port {config.port}: {reason}."
        raise UsageError(message, hint="Change --host or --port.") from None
    return listener
