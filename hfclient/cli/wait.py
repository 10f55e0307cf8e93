"""`hfclient wait`."""

import sys
from typing import Any

import click

from hfclient import BadRequest, Client, EndpointFailed, NotFound
from hfclient.cli.connection import client_options, connect
from hfclient.cli.terminal import one_line


@click.command()
@client_options
def wait(settings: dict[str, Any]) -> None:
    """Wake an endpoint, and wait until it is ready. With --local, download and load the model.

    It gives up after 600 s, or after --timeout. An endpoint that is not listening yet is waited for too.

    \b
      hfclient wait --base-url "$URL" --timeout 900 && ./deploy
    """
    # This command only waits, so any of the time limits applies to the whole wait.
    limit = settings.get("timeout") or settings.get("deadline") or settings.get("cold_start_timeout") or 600.0
    defaults = {"cold_start_timeout": limit}
    if "local" not in settings:  # a server that is starting may fail in any way
        defaults |= {"max_retries": sys.maxsize, "deadline": limit + 1}
    with connect(defaults | settings, quiet_period=0) as (client, status):
        info = client.wait_until_ready()
        if info.dialect not in ("local", "router") and (settings["model"] or not info.model):
            _ask_for_a_token(client)
    server = " ".join(filter(None, [info.dialect, info.version]))
    click.echo(one_line(f"Ready after {status.elapsed:.1f} s: {info.model or 'an unnamed model'} ({server})"))


def _ask_for_a_token(client: Client) -> None:
    """A server that is awake may still lack this route or this model, which only a request shows."""
    try:
        try:
            client.chat("Hi", max_tokens=1)
        except NotFound:
            client.text_generation("Hi", max_tokens=1)
    except BadRequest as error:
        if isinstance(error, EndpointFailed):
            raise
