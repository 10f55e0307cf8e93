"""`hfclient.serve`. `import hfclient` imports this, so the server itself is imported only on use."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Self

import anyio

from hfclient.backends.runtimes import AsyncRuntime
from hfclient.client.base import BaseClient, get_handle
from hfclient.errors import Unsupported, UsageError, install_hint

if TYPE_CHECKING:
    from hfclient.client.clients import AsyncClient, Client
    from hfclient.server.thread import ServerThread


def serve(client: Client | AsyncClient) -> EmbeddedServer:
    """Serve a client on loopback for the length of a `with` or `async with` block. The client stays open.

    Give its `base_url` and `api_key` to anything that speaks OpenAI's or Anthropic's API.
    """
    if not isinstance(client, BaseClient):
        raise UsageError(
            f"serve() takes a Client or an AsyncClient, not {type(client).__name__}.",
            hint="Make one first, as in serve(Client(model)).",
        )
    import_server()
    return EmbeddedServer(client)


def import_server() -> None:
    try:
        import hfclient.server.running  # noqa: F401
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in ("prometheus_client", "starlette", "uvicorn"):
            raise
        message = f"Serving needs {package}."
        raise Unsupported(message, code="serve_extra_missing", hint=install_hint("serve")) from None


class EmbeddedServer:
    """A server on a thread of its own, so that a blocking framework may be called from any event loop."""

    def __init__(self, client: Client | AsyncClient) -> None:
        self._client = client
        self._thread: ServerThread | None = None

    @property
    def base_url(self) -> str:
        """Ends in `/v1`. Anthropic's clients, which add a `/v1` of their own, may be given it as it is."""
        return f"{self._started().url}/v1"

    @property
    def api_key(self) -> str:
        """Random, and new for each block."""
        return self._started().key

    def __repr__(self) -> str:
        place = self.base_url if self._is_running else "not running"
        return f"<EmbeddedServer {place}>"

    def __enter__(self) -> Self:
        from hfclient.server.thread import ServerThread

        if self._is_running:
            raise UsageError(
                "This server is running already.", code="already_serving", hint="Call serve() for another."
            )
        self._thread = ServerThread(get_handle(self._client))
        return self

    def __exit__(self, *exception: object) -> None:
        thread = self._started()
        thread.stop()
        thread.join()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exception: object) -> None:
        thread = self._started()
        thread.stop()
        try:
            with anyio.CancelScope(shield=True):
                await AsyncRuntime().wait(thread.ended, math.inf)
        finally:
            thread.join()  # this blocks only after asyncio's own cancellation, which no shield stops

    @property
    def _is_running(self) -> bool:
        return self._thread is not None and not self._thread.ended.done()

    def _started(self) -> ServerThread:
        if self._thread is None:
            raise UsageError(
                "The server has not been started.",
                code="not_serving",
                hint="Use it in a block: with hfclient.serve(client) as server.",
            )
        return self._thread
