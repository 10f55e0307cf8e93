"""`hfclient serve`."""

import asyncio
import contextlib
import functools
import json
import logging
import signal
from typing import Any

import click

from hfclient import AsyncClient, HFClientError
from hfclient.cli.connection import client_options, fallback_options, make_clients
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.terminal import escape_controls
from hfclient.server.config import MIB, Config
from hfclient.server.embedded import import_server

_logger = logging.getLogger("hfclient.server")
_POSITIVE = click.IntRange(1)


def _json_object(context: click.Context, option: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise click.BadParameter("""It must be a JSON object, such as '{"max_tokens": 512}'.""")


@click.command(context_settings={"show_default": True})
@functools.partial(client_options, key_flag="--upstream-key")
@fallback_options
@click.option(
    "--defaults",
    metavar="JSON",
    callback=_json_object,
    help="""Generation settings for requests that leave them unset, as in '{"max_tokens": 512}'.""",
)
@click.option("--host", default=Config.host, metavar="ADDRESS", help="Where to listen.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=Config.port, metavar="N", help="0 picks a free one."
)
@click.option(
    "--api-key",
    "key",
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
    type=_POSITIVE,
    default=Config.max_requests,
    metavar="N",
    help="Requests running or queued. Further ones get a 429.",
)
@click.option(
    "--max-body",
    type=_POSITIVE,
    default=Config.max_body // MIB,
    metavar="MIB",
    help=f"The largest request. If it is not given, pictures may add {Config.picture_room // MIB} more.",
)
@click.option(
    "--drain-timeout",
    type=click.FloatRange(0),
    default=Config.drain_timeout,
    metavar="SECONDS",
    help="How long unfinished answers may take after SIGTERM or Ctrl-C.",
)
def serve(settings: dict[str, Any], max_body: int, defaults: dict[str, Any] | None, **config: Any) -> None:
    """Answer OpenAI's, Anthropic's and TGI's routes over any backend.

    With --local this is a small inference server. Otherwise it is a gateway, which waits out cold starts and
    turns any server's dialect into strictly valid replies.
    """
    import_server()
    from hfclient.server.running import Server

    try:
        clients = make_clients(AsyncClient, settings | {"defaults": defaults})
    except TypeError as error:
        raise CommandError(f"--defaults: {str(error).removeprefix('defaults() got ')}") from None
    if click.get_current_context().get_parameter_source("max_body") is not click.core.ParameterSource.DEFAULT:
        config["picture_room"] = 0
    server = Server(clients[0], Config(max_body=max_body * MIB, **config))
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        server.stop()

    async def run() -> None:
        async with contextlib.AsyncExitStack() as stack:
            for client in clients:
                await stack.enter_async_context(client)
            await server.serve()

    # uvicorn installs its own handlers while it runs, and raises the signal again once it has drained.
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
    _logger.info("Listening on %s", server.url)
    asyncio.run(run())
    if signal.SIGINT in received:
        raise KeyboardInterrupt


class _LogFormatter(logging.Formatter):
    """Gives logged errors the command line's hints, and escapes control characters."""

    def format(self, record: logging.LogRecord) -> str:
        if isinstance(record.args, tuple):
            args = (with_hint(arg) if isinstance(arg, HFClientError) else arg for arg in record.args)
            record.args = tuple(args)
        return escape_controls(super().format(record))
