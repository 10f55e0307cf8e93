"""Our own server, in a thread, on a free loopback port."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from hfclient import AsyncClient
from hfclient.server.config import Config
from hfclient.server.running import Server


@contextlib.contextmanager
def served(client=None, /, *, config=None, wait=True, **keywords):
    """Serve an `AsyncClient`, or one made from these arguments, and give the URL, which has no `/v1`.

    A client that is passed in stays open. `config` is a dict of `Config`'s fields. With `wait`, the model is
    ready by the time that the block begins.
    """
    is_ours = not isinstance(client, AsyncClient)
    client = AsyncClient(client, **keywords) if is_ours else client
    server = Server(client, Config(**{"port": 0, "drain_timeout": 1, **(config or {})}))

    async def run():
        async with client if is_ours else contextlib.nullcontext():
            await server.serve()

    with ThreadPoolExecutor(1, "served") as pool:
        running = pool.submit(asyncio.run, run())
        try:
            deadline = time.monotonic() + 300
            while wait and not running.done() and not is_healthy(server.url):
                assert time.monotonic() < deadline, "the server never became healthy"
                time.sleep(0.01)
            if not running.done():
                yield server.url
        finally:
            server.stop()
            running.result()


def is_healthy(url):
    with contextlib.suppress(httpx.TransportError):
        # Plain HTTP, and loading the certificates would take longer than the request.
        return httpx.get(f"{url}/health", verify=False).is_success
    return False
