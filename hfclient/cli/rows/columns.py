"""Columns by name, and what a reader must know of them to find a table's header."""

import functools
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any, Protocol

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


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """A column's name without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", unicodedata.normalize("NFKC", name).casefold())


def list_columns(columns: Collection[str]) -> str:
    listed = [column[:40] for column in columns if column.strip()]
    shown = ", ".join([*listed[:20], "..."] if len(listed) > 20 else listed)
    return f"It has: {shown}." if listed else "It has none."


def get_field(fields: Mapping[str, Any], name: str, where: str) -> Any:
    if name in fields:
        return fields[name]
    keys = [key for key in fields if normalize_name(key) == normalize_name(name)]
    if len(keys) > 1:
        raise CommandError(f'{where}: both "{keys[0]}" and "{keys[1]}" could be "{name}". Rename one.')
    return fields[keys[0]] if keys else None
