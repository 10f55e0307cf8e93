"""From a row's fields to its request."""

from collections.abc import Collection, Mapping
from typing import Any

from hfclient import UsageError
from hfclient.batch.template import (
    SYSTEM_FIELDS,
    RowTemplate,
    list_columns,
    missing_names,
    normalize_name,
    with_system,
)
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.rows.columns import get_field
from hfclient.cli.rows.openai_batch import REQUEST_FIELDS, RequestBody, read_body
from hfclient.cli.rows.pictures import RowPictures
from hfclient.cli.text import load_json


class PromptTemplate(RowTemplate):
    """`--template`, `--system` and `--image`. Rows may also be those of OpenAI's batch file."""

    _setting = "--template "

    def __init__(
        self, source: str | None, system: str | None = None, pictures: RowPictures | None = None
    ) -> None:
        super().__init__(source)
        self._system = system
        self.pictures = pictures or RowPictures()
        if not (self.names or self.pictures.names):
            raise CommandError('--template names no column. Put one in single braces, as in "Rate: {text}".')

    @property
    def only_column(self) -> str | None:
        """The column of a `--template` that names just one."""
        return self.names[0] if len(self.names) == 1 else None

    def matches(self, columns: Collection[str]) -> bool:
        if missing_names(self.pictures.names, columns):
            return False
        return super().matches(columns) or self._is_request(columns)

    def uses(self, column: str, columns: Collection[str] = ()) -> bool:
        """Whether the column is sent. Only all the `columns` can tell that of a "body"."""
        names = self.read_names
        if self._is_request(columns):
            names = [*names, "body"]
        return normalize_name(column) in map(normalize_name, [*names, *self.pictures.names])

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        if missing := missing_names(self.pictures.names, columns):
            return f'no {noun} "{missing[0]}", which --image names. {list_columns(columns)}'
        return super().describe_mismatch(columns, noun)

    def render(self, fields: Mapping[str, Any], where: str) -> RequestBody:
        """The row's request, whose source is empty if its prompt or its picture is."""
        if not self.matches(fields):
            raise CommandError(f"{where}: there is {self.describe_mismatch(fields, 'field')}")
        try:
            if (pictures := self.pictures.parts(fields, where)) is None:
                return RequestBody([], {}, None)
            if not self._is_request(fields):
                messages = self.conversation(
                    fields,
                    pictures,
                    lambda text: load_json(text, f"{where}, in the messages"),
                    is_shown=bool(self.pictures.names),
                )
                return RequestBody(self._with_system(messages), {}, None)
            body = read_body({name: get_field(fields, name, where) for name in REQUEST_FIELDS}, where)
            if isinstance(body.source, list):
                return body._replace(source=self._with_system(self._messages(body.source, pictures, fields)))
        except UsageError as error:
            raise CommandError(f"{where}: {with_hint(error)}") from None
        if pictures:
            raise CommandError(f"{where}: /v1/completions takes no picture. Drop --image.")
        if self._system or any(get_field(fields, name, where) for name in SYSTEM_FIELDS):
            raise CommandError(f"{where}: /v1/completions takes no system message. Put it in the prompt.")
        return body

    def _is_request(self, columns: Collection[str]) -> bool:
        """Whether these are the columns of OpenAI's batch file."""
        present = set(map(normalize_name, columns))
        if self.text or "body" not in present or present.intersection(self.names):
            return False
        return "customid" in present or present >= {"method", "url"}

    def _with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return with_system(messages, self._system) if messages and self._system else messages
