"""`hfclient serve`."""

import logging
import signal
import sys
from typing import TYPE_CHECKING, Any

import click

from hfclient.cli.failures import BadInput
from hfclient.cli.options import Target, target_options
from hfclient.cli.terminal import printable
from hfclient.cli.wording import reworded
from hfclient.client.async_client import AsyncClient
from hfclient.errors import AuthError
from hfclient.server.config import MIB, Config

if TYPE_CHECKING:
    from hfclient.server.running import Server

_logger = logging.getLogger("hfclient.server")


@click.command(context_settings={"show_default": True})
@target_options(key_flag="--upstream-key")
@click.option("--host", default=Config.host, metavar="ADDRESS", help="Where to listen.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=Config.port, metavar="N", help="0 picks a free one."
)
@click.option(
    "--api-key",
    "server_key",
    metavar="KEY",
    envvar="HFCLIENT_SERVE_KEY",
    help="The key that clients must send. Other users can see a command line, so prefer HFCLIENT_SERVE_KEY.",
)
@click.option("--no-auth", is_flag=True, help="Listen beyond loopback without a key.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A host name that clients may use without a key, besides localhost. May be repeated.",
)
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=Config.max_requests,
    metavar="N",
    help="Requests running or queued. Further ones get a 429.",
)
@click.option(
    "--max-body",
    type=click.IntRange(1),
    default=Config.max_body // MIB,
    metavar="MIB",
    help="The largest request.",
)
@click.option(
    "--drain-timeout",
    type=click.FloatRange(0),
    default=Config.drain_timeout,
    metavar="SECONDS",
    help="How long unfinished answers may take after SIGTERM or Ctrl-C.",
)
def command(target: Target, server_key: str | None, max_body: int, **settings: Any) -> None:
    """Answer OpenAI's and TGI's routes over any backend.

    With --local this is a small inference server. Otherwise it is a gateway, which waits out cold starts and
    turns any server's dialect into strictly valid replies.
    """
    import asyncio

    try:
        from hfclient.server.running import Server
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("starlette", "uvicorn"):
            raise
        raise BadInput('serve needs an extra. Install it with: pip install "hfclient[serve]"') from None

    client = target.async_client()
    server = Server(client, Config(key=server_key, max_body=max_body * MIB, **settings))
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        server.stop()

    # uvicorn has handlers of its own while it runs, and passes the signal on once it has drained.
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    _log_to_stderr()
    _logger.info("Listening on %s", server.url)
    asyncio.run(_serve(server, client))
    if signal.SIGINT in received:
        raise KeyboardInterrupt


async def _serve(server: "Server", client: AsyncClient) -> None:
    async with client:
        try:
            await server.serve()
        except AuthError as error:
            error.args = (_renamed(str(error)),)
            raise


def _renamed(advice: str) -> str:
    """In this command, --api-key is another key than the one that the library speaks of."""
    return advice.replace("api_key=", "--upstream-key")


class _Harmless(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(reworded(_renamed(super().format(record))))


def _log_to_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Harmless())
    _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
