"""Which text of a row is embedded."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from hfclient import UsageError
from hfclient.batch.cells import to_text
from hfclient.batch.template import list_columns, missing_names
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.rows.columns import get_field
from hfclient.cli.rows.openai_batch import RequestBody
from hfclient.cli.rows.template import PromptTemplate
from hfclient.client.plain_json import plain_json

_USUAL = ["text", "prompt"]  # the readers call a bare line or JSON string a prompt


class TextTemplate(PromptTemplate):
    """`--column` or `--template`. With neither, the row's `text`, or else its `prompt`."""

    def __init__(self, source: str | None, column: str | None) -> None:
        if source is not None and column is not None:
            raise CommandError("--column and --template both say what is embedded. Pass only one.")
        super().__init__(source)
        self._column = column
        if not self.text:
            self.names = _USUAL if column is None else [column]

    @property
    def read_names(self) -> list[str]:
        return self.names

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        if self.text:
            return super().describe_mismatch(columns, noun)
        if self._column is None:
            return f'no {noun} "text". {list_columns(columns)} Name the one to embed with --column.'
        nearest = difflib.get_close_matches(self._column, list(columns), n=1)
        hint = f'Did you mean "{nearest[0]}"?' if nearest else "Name one of those."
        return f'no {noun} "{self._column}", which --column names. {list_columns(columns)} {hint}'

    def render(self, fields: Mapping[str, Any], where: str) -> RequestBody:
        """Its source is the text, which is empty for a blank row."""
        if not self.matches(fields):
            raise CommandError(f"{where}: there is {self.describe_mismatch(fields, 'field')}")
        if self.text:
            text = self.text.fill({name: get_field(fields, name, where) for name in self.names})
        else:
            name = next(name for name in self.names if not missing_names([name], fields))
            text = to_text(get_field(fields, name, where))
        try:
            return RequestBody(plain_json("the text", text) if text.strip() else "", {}, None)
        except UsageError as error:
            raise CommandError(f"{where}: {with_hint(error)}") from None

    def _is_request(self, columns: Collection[str]) -> bool:
        return False
