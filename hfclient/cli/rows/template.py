"""From a row's fields to its request."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from hfclient import UsageError
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.rows.columns import get_field, list_columns, normalize_name
from hfclient.cli.rows.openai_batch import REQUEST_FIELDS, RequestBody, read_body
from hfclient.cli.text import load_json, to_text
from hfclient.client.parameters import check_call

_TOKEN = re.compile(r"""(\{\{|\}\}|\{(?! *['}])[^{}"\n]+\})""")
_ROLES = ("system", "developer", "user", "assistant", "tool")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")


class PromptTemplate:
    """`--template` and `--system`. Without a template, rows bring a `prompt`, `messages` or `body`."""

    def __init__(self, source: str | None, system: str | None = None) -> None:
        self._system = system
        self._parts = _TOKEN.split(source or "")
        self._placeholders = {
            index: part[1:-1].strip()
            for index, part in enumerate(self._parts)
            if index % 2 and part not in ("{{", "}}")
        }
        if source is not None and not self._placeholders:
            raise CommandError('--template names no column. Put one in single braces, as in "Rate: {text}".')
        # In a template that shows JSON, a `}}` that closes no `{{` ends two objects and is not an escape.
        shows_json, depth = any("{" in text or "}" in text for text in self._parts[::2]), 0
        for index, part in enumerate(self._parts):
            if part == "{{" or (part == "}}" and (depth or not shows_json)):
                depth += 1 if part == "{{" else -1
                self._parts[index] = part[0]
        self.names = list(dict.fromkeys(self._placeholders.values())) or ["messages", "prompt"]

    @property
    def only_column(self) -> str | None:
        """The column of a `--template` that names just one."""
        return self.names[0] if len(self.names) == 1 else None

    def matches(self, columns: Collection[str]) -> bool:
        if self._placeholders:
            return not self._missing(columns)
        return len(self._missing(columns)) < len(self.names) or self._is_request(columns)

    def uses(self, column: str, columns: Collection[str] = ()) -> bool:
        """Whether the column is sent. Only all the `columns` can tell that of a "body"."""
        names = self.names if self._placeholders else [*self.names, *SYSTEM_FIELDS]
        if self._is_request(columns):
            names = [*names, "body"]
        return normalize_name(column) in map(normalize_name, names)

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        listed, has = [column[:40] for column in columns if column.strip()], list_columns(columns)
        if not self._placeholders:
            example = next((name for name in listed if re.search("(?i)text|prompt|quest", name)), "NAME")
            return f'no {noun} "prompt" or "messages". {has} Name one, as in --template "{{{example}}}".'
        name = self._missing(columns)[0]
        nearest = difflib.get_close_matches(name, listed, n=1)
        hint = f"Did you mean {{{nearest[0]}}}?" if nearest else "To keep a brace in the template, double it."
        return f'no {noun} "{name}", which --template names. {has} {hint}'

    def render(self, fields: Mapping[str, Any], where: str) -> RequestBody:
        """The row's request, whose source is empty if its prompt is. `where` names the row in errors."""
        if not self.matches(fields):
            raise CommandError(f"{where}: there is {self.describe_mismatch(fields, 'field')}")
        try:
            if not self._is_request(fields):
                values = {name: get_field(fields, name, where) for name in self.names}
                prompt = self._fill(values) if self._placeholders else _own_prompt(values, where)
                return RequestBody(self._messages(prompt, fields, where), {}, None)
            body = read_body({name: get_field(fields, name, where) for name in REQUEST_FIELDS}, where)
            if isinstance(body.source, list):
                return body._replace(source=self._messages(body.source, fields, where))
        except UsageError as error:
            raise CommandError(f"{where}: {with_hint(error)}") from None
        if self._system or any(get_field(fields, name, where) for name in SYSTEM_FIELDS):
            raise CommandError(f"{where}: /v1/completions takes no system message. Put it in the prompt.")
        return body

    def _is_request(self, columns: Collection[str]) -> bool:
        """Whether these are the columns of OpenAI's batch file."""
        present = set(map(normalize_name, columns))
        if self._placeholders or "body" not in present or present.intersection(self.names):
            return False
        return "customid" in present or present >= {"method", "url"}

    def _messages(self, prompt: Any, fields: Mapping[str, Any], where: str) -> list[dict[str, Any]]:
        if not prompt:
            return []
        messages = check_call("chat", prompt, None, {}).request.messages or []
        for message in messages:  # a chat template may silently skip a turn whose role is "User"
            if (role := normalize_name(message["role"]).rstrip(".:")) in _ROLES:
                message["role"] = role
        for name in () if self._placeholders else SYSTEM_FIELDS:
            system = get_field(fields, name, where)
            if system and isinstance(system, dict | list):
                raise CommandError(f'{where}: "{name}" is the system message, so it must be text.')
            if system and to_text(system).strip() and messages[0] != {"role": "system", "content": system}:
                _prepend_system(messages, to_text(system))
        if self._system:
            _prepend_system(messages, self._system)
        return messages

    def _fill(self, values: dict[str, Any]) -> str:
        texts = {index: to_text(values[name]) for index, name in self._placeholders.items()}
        filled = "".join(texts.get(index, part) for index, part in enumerate(self._parts))
        return filled if any(text.strip() for text in texts.values()) else ""

    def _missing(self, columns: Collection[str]) -> list[str]:
        present = set(map(normalize_name, columns))
        return [name for name in self.names if normalize_name(name) not in present]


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
