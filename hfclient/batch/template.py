"""From a row's fields to its conversation, for `batch` and the command line alike."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from typing import Any

from hfclient.batch.cells import to_text
from hfclient.client.messages import check_messages
from hfclient.errors import UsageError
from hfclient.types.images import as_part

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
_ROLES = ("system", "developer", "user", "assistant", "tool")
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


class RowTemplate:
    """Without a template, rows bring a `prompt` or `messages`, and may bring a system message."""

    _setting = "template="
    """How errors name it."""

    def __init__(self, source: str | None) -> None:
        self.text = None if source is None else Placeholders(source)
        self.names = self.text.names if self.text else ["messages", "prompt"]

    @property
    def read_names(self) -> list[str]:
        """All the columns that a row's conversation is made of."""
        return self.names if self.text else [*self.names, *SYSTEM_FIELDS]

    def matches(self, columns: Collection[str]) -> bool:
        missing = missing_names(self.names, columns)
        return not missing if self.text else len(missing) < len(self.names)

    def describe_mismatch(self, columns: Collection[str], noun: str) -> str:
        return " ".join(self.explain_mismatch(columns, noun))

    def explain_mismatch(self, columns: Collection[str], noun: str) -> tuple[str, str]:
        """What is missing, to follow "The table has", and the next step."""
        listed, has = [column[:40] for column in columns if column.strip()], list_columns(columns)
        if not self.text:
            example = next((name for name in listed if re.search("(?i)text|prompt|quest", name)), "NAME")
            hint = f'Name one, as in {self._setting}"{{{example}}}".'
            return f'no {noun} "prompt" or "messages". {has}', hint
        name = missing_names(self.names, columns)[0]
        nearest = difflib.get_close_matches(name, listed, n=1)
        hint = f"Did you mean {{{nearest[0]}}}?" if nearest else "To keep a brace in the template, double it."
        return f'no {noun} "{name}", which {self._setting.strip()} names. {has}', hint

    def conversation(
        self,
        fields: Mapping[str, Any],
        pictures: list[Any],
        load_messages: Callable[[str], Any],
        *,
        is_shown: bool,
    ) -> list[dict[str, Any]]:
        """Empty if the row's prompt is. A row that `is_shown` may be all in its picture."""
        values = {name: find_field(fields, name) for name in self.names}
        if self.text:
            prompt: Any = self.text.fill(values, even_if_blank=is_shown)
        else:
            prompt = _own_prompt(values, load_messages)
        if is_shown and not prompt:
            prompt, pictures = [{"role": "user", "content": pictures}], []
        return self._messages(prompt, pictures, fields)

    def _messages(self, prompt: Any, pictures: list[Any], fields: Mapping[str, Any]) -> list[dict[str, Any]]:
        if not prompt:
            return []
        messages = check_messages(prompt)
        for message in messages:  # a chat template may silently skip a turn whose role is "User"
            if (role := normalize_name(message["role"]).rstrip(".:")) in _ROLES:
                message["role"] = role
        if pictures:
            _add_pictures(messages, pictures)
        for name in () if self.text else SYSTEM_FIELDS:
            system = find_field(fields, name)
            if system and isinstance(system, dict | list):
                raise UsageError(f'"{name}" is the system message, so it must be text.', code="invalid_cell")
            if system and to_text(system).strip() and messages[0] != {"role": "system", "content": system}:
                messages = with_system(messages, to_text(system))
        return messages


def with_system(turns: list[Any], text: str) -> list[Any]:
    """Many chat templates allow only one system message, so two are joined."""
    first = turns[0]
    if isinstance(first, Mapping) and first.get("role") == "system" and isinstance(first.get("content"), str):
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """A column's name without letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", unicodedata.normalize("NFKC", name).casefold())


def list_columns(columns: Collection[str]) -> str:
    listed = [column[:40] for column in columns if column.strip()]
    shown = ", ".join([*listed[:20], "..."] if len(listed) > 20 else listed)
    return f"It has: {shown}." if listed else "It has none."


def missing_names(names: list[str], columns: Collection[str]) -> list[str]:
    present = set(map(normalize_name, columns))
    return [name for name in names if normalize_name(name) not in present]


def find_column(columns: Collection[str], name: str) -> str | None:
    """The column with this name, or else the only one that is spelled alike."""
    if name in columns:
        return name
    alike = [column for column in columns if normalize_name(column) == normalize_name(name)]
    if len(alike) > 1:
        problem = f'both "{alike[0]}" and "{alike[1]}" could be "{name}".'
        raise UsageError(problem, code="ambiguous_column", hint="Rename one.")
    return alike[0] if alike else None


def find_field(fields: Mapping[str, Any], name: str) -> Any:
    column = find_column(fields, name)
    return None if column is None else fields[column]


def _add_pictures(messages: list[dict[str, Any]], pictures: list[Any]) -> None:
    """Before the text of the last user message, as most models were trained."""
    last = next((message for message in reversed(messages) if message["role"] == "user"), None)
    if last is None:  # only the command adds pictures to a row's own messages
        raise UsageError("there is no user message for --image to go with.")
    content = last["content"]
    last["content"] = [*pictures, *(content if isinstance(content, list) else [as_part(content)])]


def _own_prompt(values: dict[str, Any], load_messages: Callable[[str], Any]) -> str | list[Any] | None:
    """A list of messages comes before a `prompt`, and a `prompt` before text in `messages`."""
    messages, prompt = values["messages"], values["prompt"]
    if isinstance(messages, str) and messages.lstrip().startswith("["):  # JSON in a table's cell
        messages = load_messages(messages)
    if isinstance(messages, dict):
        hint = "Put the message in square brackets."
        raise UsageError('"messages" must be a list.', code="invalid_cell", hint=hint)
    for value in (messages, prompt) if isinstance(messages, list) else (prompt, messages):
        if isinstance(value, list):
            if value:
                return value
        elif to_text(value).strip():
            return to_text(value)
    return None
