"""`hfclient check`."""

import json
import sys
from collections.abc import Callable
from typing import Any

import click

from hfclient.cli.connection import client_options, connect
from hfclient.cli.errors import FAILED
from hfclient.testing import ContractReport, run_contract
from hfclient.testing.contract.run import CHECKS, MAX_TOKENS

_FORMATS: dict[str, Callable[[ContractReport], str]] = {
    "table": str,
    "json": lambda report: json.dumps(report.to_dict(), indent=2),
    "junit": ContractReport.to_junit,
}
_CHECK = click.Choice(CHECKS)


@click.command(epilog=f"The checks: {', '.join(CHECKS)}.", context_settings={"show_default": True})
@client_options
@click.option("--format", type=click.Choice(_FORMATS), default="table", help="How to print the report.")
@click.option("--only", type=_CHECK, metavar="CHECK", multiple=True, help="Run this check. Repeatable.")
@click.option("--skip", type=_CHECK, metavar="CHECK", multiple=True, help="Leave this one out. Repeatable.")
@click.option(
    "--max-tokens",
    type=click.IntRange(16),
    metavar="N",
    default=MAX_TOKENS,
    help="The longest answer. A reasoning model needs more.",
)
def check(settings: dict[str, Any], format: str, **selection: Any) -> None:
    """Report what an endpoint really does, before hfclient's repairs. Exits with 1 if a check fails.

    \b
      hfclient check --base-url "$URL" --format junit > contract.xml
    """
    with connect(settings) as (client, _):
        report = run_contract(client, **selection)
    click.echo(_FORMATS[format](report))
    if not report.ok:
        sys.exit(FAILED)
