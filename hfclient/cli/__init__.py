"""The `hfclient` command."""

import importlib
from typing import Any

import click

from hfclient.cli.errors import handle_errors
from hfclient.cli.terminal import configure_streams

_COMMANDS = {
    "chat": "Answer a message.",
    "generate": "Continue a prompt, with no chat template.",
    "batch": "Answer each row of a file, resumably.",
    "embed": "Add a vector to each row of a file, resumably.",
    "wait": "Wake an endpoint, and wait until it is ready.",
    "serve": "Answer OpenAI's and TGI's routes over any backend.",
    "check": "Report what an endpoint really does.",
}


class _LazyGroup(click.Group):
    """Imports a subcommand only when it is used, and turns any exception into one line and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = f"{__name__}.{'chat' if cmd_name == 'generate' else cmd_name}"
        return getattr(importlib.import_module(module), cmd_name) if cmd_name in _COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with handle_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with handle_errors(), configure_streams():
            return super().invoke(ctx)


@click.group("hfclient", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hfclient", message="%(prog)s %(version)s")
def main() -> None:
    """Text generation that returns a complete, valid answer or a precise error."""
