"""Listen, serve, and drain."""

import asyncio
import socket
import time

import uvicorn

from hfclient.client.async_client import AsyncClient
from hfclient.errors import UsageError
from hfclient.server.app import App
from hfclient.server.config import Config
from hfclient.server.faults import logger
from hfclient.server.guard import check_exposure
from hfclient.server.model import Model

# Longer than clients and proxies keep an idle connection, so that we never close one as they reuse it.
_KEEP_ALIVE_SECONDS = 75
_FAREWELL_SECONDS = 2  # for the errors of answers that were cut off to reach their clients


class Server:
    """It listens from the moment that it is made, so a bad address fails before any model loads."""

    def __init__(self, client: AsyncClient, config: Config) -> None:
        self._config = config
        self._model = Model(client)
        self._app = App(self._model, config)
        self._socket = _listen(config)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                self._app,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )

    def stop(self) -> None:
        """Take no more requests, and let those in hand finish. Safe from any thread or a signal handler."""
        self._uvicorn.should_exit = True

    async def serve(self) -> None:
        """Until `stop`, SIGTERM or Ctrl-C. Raises if the model can never be loaded."""
        loading, draining = asyncio.create_task(self._load()), asyncio.create_task(self._limit_drain())
        try:
            await self._uvicorn.serve([self._socket])
        finally:
            self._app.cut_off()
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

    async def _limit_drain(self) -> None:
        """uvicorn's own limit would drop connections without a word."""
        while not self._uvicorn.should_exit:  # set in a signal handler, which can wake nothing
            await asyncio.sleep(0.1)
        if self._app.is_busy:
            logger.info("Stopping. Unfinished answers have %g s more.", self._config.drain_timeout)
        ends = time.monotonic() + self._config.drain_timeout
        while time.monotonic() < ends and not self._uvicorn.force_exit:  # a second Ctrl-C
            await asyncio.sleep(0.1)
        self._app.cut_off()
        await asyncio.sleep(_FAREWELL_SECONDS)
        self._uvicorn.force_exit = True
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()  # its client neither reads nor leaves


def _listen(config: Config) -> socket.socket:
    listener = None
    try:
        found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        # IPv4 first, as more clients reach it. asyncio turns off Nagle's delay only if the protocol is named.
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        check_exposure(config, str(address[0]))
        listener = socket.socket(family, kind, protocol)
        if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):  # on Windows it would share a port that is in use
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(2048)
    except (OSError, UnicodeError) as error:
        if listener is not None:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        raise UsageError(
            f"Cannot listen on {config.host!r}, port {config.port}: {reason}. Change --host or --port."
        ) from None
    return listener
