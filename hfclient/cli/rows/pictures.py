"""`batch --image`: the pictures that go with each row."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from hfclient import Image
from hfclient.batch.template import Placeholders
from hfclient.cli.errors import CommandError
from hfclient.cli.rows.columns import get_field
from hfclient.types.images import as_part


class RowPictures:
    """Each `--image` is a file for all rows, a path with {column} in it, or the name of a column of paths."""

    def __init__(self, given: Sequence[str] = ()) -> None:
        sources = list(map(_source, given))
        self.are_given = bool(given)
        self._shared = [as_part(source) for source in sources if isinstance(source, Image)]
        self._paths = [source for source in sources if isinstance(source, Placeholders)]
        self.names = list(dict.fromkeys(name for path in self._paths for name in path.names))
        """The columns that they name."""

    def parts(self, fields: Mapping[str, Any], where: str) -> list[Any] | None:
        """`None` if the row should have a picture and has none, since a model would make one up."""
        own = self.own(fields, where)
        return [*self._shared, *map(as_part, own)] if own or not self._paths else None

    def own(self, fields: Mapping[str, Any], where: str) -> list[Image]:
        """A path whose cells are blank is left out."""
        values = {name: get_field(fields, name, where) for name in self.names}
        for name, value in values.items():
            if isinstance(value, dict | list):
                raise CommandError(f'{where}: "{name}", which --image names, must hold one path.')
        paths = [path.fill(values).strip() for path in self._paths]
        return [Image(path) for path in paths if path]


def _source(text: str) -> Image | Placeholders:
    if os.path.isfile(text):
        return Image(text)
    if (path := Placeholders(text)).names:
        return path
    if any(mark in text for mark in "./\\") or not text.strip():
        return Image(text)
    return Placeholders(f"{{{text}}}")
