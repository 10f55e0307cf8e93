"""Text with {column} in it."""

import re
from collections.abc import Mapping
from typing import Any

from hfclient.cli.text import to_text

_TOKEN = re.compile(r"""(\{\{|\}\}|\{(?! *['}])[^{}"\n]+\})""")


class Placeholders:
    """A text in which each {column} stands for a row's value. A doubled brace is a plain one."""

    def __init__(self, source: str) -> None:
        self._parts = _TOKEN.split(source)
        self._columns = {
            index: part[1:-1].strip()
            for index, part in enumerate(self._parts)
            if index % 2 and part not in ("{{", "}}")
        }
        # In a template that shows JSON, a `}}` that closes no `{{` ends two objects and is not an escape.
        shows_json, depth = any("{" in text or "}" in text for text in self._parts[::2]), 0
        for index, part in enumerate(self._parts):
            if part == "{{" or (part == "}}" and (depth or not shows_json)):
                depth += 1 if part == "{{" else -1
                self._parts[index] = part[0]
        self.names = list(dict.fromkeys(self._columns.values()))

    def fill(self, values: Mapping[str, Any], *, even_if_blank: bool = False) -> str:
        """Empty if all the values are blank."""
        texts = {index: to_text(values[name]) for index, name in self._columns.items()}
        filled = "".join(texts.get(index, part) for index, part in enumerate(self._parts))
        return filled if even_if_blank or any(text.strip() for text in texts.values()) else ""
