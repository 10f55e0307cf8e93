"""Columns by name, and what a reader must know of them to find a table's header."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from hfclient import UsageError
from hfclient.batch.template import find_field
from hfclient.cli.errors import CommandError


class WantedColumns(Protocol):
    """The columns that a file is read for: those of a prompt, or of an example."""

    def matches(self, columns: Collection[str]) -> bool:
        """Whether a row with these cells may be the header."""

    def uses(self, column: str, columns: Collection[str] = ()) -> bool:
        """Whether the column is sent to the model."""

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        """What is missing and the next step, to follow "The file has"."""


class NoHeader(CommandError):
    """No row has the wanted columns."""


def get_field(fields: Mapping[str, Any], name: str, where: str) -> Any:
    try:
        return find_field(fields, name)
    except UsageError as error:
        raise CommandError(f"{where}: {error}") from None
