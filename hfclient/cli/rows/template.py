"""From a row's fields to its request."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from hfclient import UsageError
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.rows.columns import get_field, list_columns, normalize_name
from hfclient.cli.rows.openai_batch import REQUEST_FIELDS, RequestBody, read_body
from hfclient.cli.rows.pictures import RowPictures
from hfclient.cli.rows.placeholders import Placeholders
from hfclient.cli.text import load_json, to_text
from hfclient.client.parameters import check_call
from hfclient.types.images import as_part

_ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")


class PromptTemplate:
    """`--template` and `--system`. Without a template, rows bring a `prompt`, `messages` or `body`."""

    def __init__(
        self, source: str | None, system: str | None = None, pictures: RowPictures | None = None
    ) -> None:
        self._system = system
        self.pictures = pictures or RowPictures()
        self._text = None if source is None else Placeholders(source)
        if self._text and not (self._text.names or self.pictures.names):
            raise CommandError('--template names no column. Put one in single braces, as in "Rate: {text}".')
        self.names = self._text.names if self._text else ["messages", "prompt"]

    @property
    def only_column(self) -> str | None:
        """The column of a `--template` that names just one."""
        return self.names[0] if len(self.names) == 1 else None

    def matches(self, columns: Collection[str]) -> bool:
        if _missing(self.pictures.names, columns):
            return False
        if self._text:
            return not _missing(self.names, columns)
        return len(_missing(self.names, columns)) < len(self.names) or self._is_request(columns)

    def uses(self, column: str, columns: Collection[str] = ()) -> bool:
        """Whether the column is sent. Only all the `columns` can tell that of a "body"."""
        names = self.names if self._text else [*self.names, *SYSTEM_FIELDS]
        if self._is_request(columns):
            names = [*names, "body"]
        return normalize_name(column) in map(normalize_name, [*names, *self.pictures.names])

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        listed, has = [column[:40] for column in columns if column.strip()], list_columns(columns)
        if missing := _missing(self.pictures.names, columns):
            return f'no {noun} "{missing[0]}", which --image names. {has}'
        if not self._text:
            example = next((name for name in listed if re.search("(?i)text|prompt|quest", name)), "NAME")
            return f'no {noun} "prompt" or "messages". {has} Name one, as in --template "{{{example}}}".'
        name = _missing(self.names, columns)[0]
        nearest = difflib.get_close_matches(name, listed, n=1)
        hint = f"Did you mean {{{nearest[0]}}}?" if nearest else "To keep a brace in the template, double it."
        return f'no {noun} "{name}", which --template names. {has} {hint}'

    def render(self, fields: Mapping[str, Any], where: str) -> RequestBody:
        """The row's request, whose source is empty if its prompt or its picture is."""
        if not self.matches(fields):
            raise CommandError(f"{where}: there is {self.describe_mismatch(fields, 'field')}")
        try:
            if (pictures := self.pictures.parts(fields, where)) is None:
                return RequestBody([], {}, None)
            if not self._is_request(fields):
                values = {name: get_field(fields, name, where) for name in self.names}
                is_shown = bool(self.pictures.names)  # then a row may be all in its picture
                prompt = (
                    self._text.fill(values, even_if_blank=is_shown)
                    if self._text
                    else _own_prompt(values, where)
                )
                if is_shown and not prompt:
                    prompt, pictures = [{"role": "user", "content": pictures}], []
                return RequestBody(self._messages(prompt, pictures, fields, where), {}, None)
            body = read_body({name: get_field(fields, name, where) for name in REQUEST_FIELDS}, where)
            if isinstance(body.source, list):
                return body._replace(source=self._messages(body.source, pictures, fields, where))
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
        if self._text or "body" not in present or present.intersection(self.names):
            return False
        return "customid" in present or present >= {"method", "url"}

    def _messages(
        self, prompt: Any, pictures: list[Any], fields: Mapping[str, Any], where: str
    ) -> list[dict[str, Any]]:
        if not prompt:
            return []
        messages = check_call("chat", prompt, None, {}).request.messages or []
        for message in messages:  # a chat template may silently skip a turn whose role is "User"
            if (role := normalize_name(message["role"]).rstrip(".:")) in _ROLES:
                message["role"] = role
        if pictures:
            _add_pictures(messages, pictures, where)
        for name in () if self._text else SYSTEM_FIELDS:
            system = get_field(fields, name, where)
            if system and isinstance(system, dict | list):
                raise CommandError(f'{where}: "{name}" is the system message, so it must be text.')
            if system and to_text(system).strip() and messages[0] != {"role": "system", "content": system}:
                _prepend_system(messages, to_text(system))
        if self._system:
            _prepend_system(messages, self._system)
        return messages


def _missing(names: list[str], columns: Collection[str]) -> list[str]:
    present = set(map(normalize_name, columns))
    return [name for name in names if normalize_name(name) not in present]


def _add_pictures(messages: list[dict[str, Any]], pictures: list[Any], where: str) -> None:
    """Before the text of the last user message, as most models were trained."""
    last = next((message for message in reversed(messages) if message["role"] == "user"), None)
    if last is None:
        raise CommandError(f"{where}: there is no user message for --image to go with.")
    content = last["content"]
    last["content"] = [*pictures, *(content if isinstance(content, list) else [as_part(content)])]


def _own_prompt(values: dict[str, Any], where: str) -> str | list[Any] | None:
    """A list of messages comes before a `prompt`, and a `prompt` before text in `messages`."""
    messages, prompt = values["messages"], values["prompt"]
    if isinstance(messages, str) and messages.lstrip().startswith("["):  # JSON in a table's cell
        messages = load_json(messages, f"{where}, in the messages")
    if isinstance(messages, dict):
        raise CommandError(f'{where}: "messages" must be a list. Put the message in square brackets.')
    for value in (messages, prompt) if isinstance(messages, list) else (prompt, messages):
        if value != [] and to_text(value).strip():
            return value if isinstance(value, list) else to_text(value)
    return None


def _prepend_system(messages: list[dict[str, Any]], text: str) -> None:
    """Many chat templates allow only one system message, so two are joined."""
    if messages[0]["role"] == "system" and isinstance(messages[0].get("content"), str):
        messages[0]["content"] = f"{text}\n\n{messages[0]['content']}"
    else:
        messages.insert(0, {"role": "system", "content": text})
