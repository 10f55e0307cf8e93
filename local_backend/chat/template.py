"""Run a model's chat template."""

import contextlib
import functools
import itertools
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from hfclient.limits import Limit
from local_backend.tokenizer.markers import any_of
from local_backend.tokenizer.vocabulary import Vocabulary

ChatMessage = dict[str, Any]
Tool = dict[str, Any]
IMAGE_MARK = f"image{secrets.token_hex(8)}"
"""Stands for a picture in a message's text, so that messages can be rewritten as strings."""
CONTINUATION_FLAGS = ("continue_final_message", "add_generation_prompt")
# Each is escaped at ten times its length, and encoded by itself.
SPECIAL_NAMES = Limit(50_000, "names of special tokens", "Remove them: they are read as plain text.")


def _with_content_parts(message: ChatMessage) -> ChatMessage:
    text = message.get("content")
    if not isinstance(text, str):
        return message
    first, *rest = re.split(f"\n?{IMAGE_MARK}\n?", text)  # the line breaks are those that joined the parts
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for after in rest:
        parts.append({"type": "image"})
        if after:
            parts.append({"type": "text", "text": after})
    return message | {"content": parts}


def _with_reasoning_content(message: ChatMessage) -> ChatMessage:
    return {"reasoning_content": message["reasoning"]} | message if "reasoning" in message else message


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, item) for key, item in value.items()}
    return [_map_strings(change, item) for item in value] if isinstance(value, list) else value


class ChatTemplate:
    """A Jinja or mistral-common chat template, under which users' text cannot become special tokens."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, replacement: str | None) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._replacement = replacement
        # mistral-common builds a chat from tokens, and has no Jinja.
        self._jinja = hasattr(tokenizer, "backend_tokenizer")
        if self._jinja:
            added = tokenizer.backend_tokenizer.get_added_tokens_decoder().items()
            names = {token.content: number for number, token in added}
            escaped = [token.content for _, token in added if token.special]
        else:
            names = {name: tokenizer.convert_tokens_to_ids(name) for name in tokenizer.all_special_tokens}
            escaped = list(names)
        self.special_tokens: dict[str, int] = {name: names[name] for name in escaped}
        self.end_names = [name for name, token in names.items() if token in vocabulary.end_tokens]
        self._added = frozenset(names)
        self._source = str(replacement or tokenizer.chat_template or "") if self._jinja else ""
        self.exists = bool(self._source) or not self._jinja
        self._special = any_of(escaped)
        self._sentinel = secrets.token_hex(8)

    def mentions(self, marker: str) -> bool:
        """Whether the template or the tokenizer has this marker."""
        return marker in self._source or marker in self._added

    def escape(self, value: Any) -> Any:
        """Hide the names of special tokens in users' data from the template. `encode` makes them text."""
        counter = itertools.count(1)

        def hide(name: re.Match[str]) -> str:
            SPECIAL_NAMES.check(next(counter), "The prompt")
            return self._sentinel + name[0].encode().hex() + self._sentinel

        return _map_strings(functools.partial(self._special.sub, hide), value)

    def unescape(self, text: str) -> str:
        pieces = text.split(self._sentinel)
        pieces[1::2] = [bytes.fromhex(name).decode() for name in pieces[1::2]]
        return "".join(pieces)

    def render(
        self,
        messages: list[ChatMessage],
        tools: list[Tool],
        variables: Mapping[str, Any],
        *,
        continues: bool = False,
    ) -> str:
        """If it `continues` the last message, no new turn is begun. Raises whatever the template does."""
        if continues:
            flag = {"add_generation_prompt": False} if self._jinja else {"continue_final_message": True}
            variables = {**variables, **flag}
        if "reasoning_content" in self._source:
            messages = list(map(_with_reasoning_content, messages))
        if self._needs_content_parts or any(IMAGE_MARK in str(turn.get("content")) for turn in messages):
            messages = list(map(_with_content_parts, messages))
        return self._render(messages, tools, variables)

    @functools.cached_property
    def reads_messages(self) -> bool:
        return self._needs_content_parts or self._shows({"role": "user", "content": self._sentinel})

    @functools.cached_property
    def _needs_content_parts(self) -> bool:
        """Some vision models' templates drop a message that is a plain string."""
        message = {"role": "user", "content": self._sentinel}
        return not self._shows(message) and self._shows(_with_content_parts(message))

    def _shows(self, message: ChatMessage) -> bool:
        with contextlib.suppress(Exception):
            return self._sentinel in self._render([message], [], {})
        return False

    def _render(self, messages: list[ChatMessage], tools: list[Tool], variables: Mapping[str, Any]) -> str:
        options = {**variables, "tools": tools} if tools else dict(variables)
        if self._jinja:
            options = {"add_generation_prompt": True, **options, "chat_template": self._replacement}
            return str(self._tokenizer.apply_chat_template(messages, **options, tokenize=False))
        options |= {"tokenize": True, "return_dict": False}
        names = {token: name.encode() for name, token in self.special_tokens.items()}
        tokens = self._tokenizer.apply_chat_template(messages, **options)
        return b"".join(names.get(token) or self._vocabulary.token_bytes[token] for token in tokens).decode()

    def encode(self, text: str) -> list[int]:
        """The tokens of what `render` gave."""
        vocabulary = self._vocabulary
        first, *rest = text.split(self._sentinel)
        tokens = self._encode(first, continuation=False)
        for name, after in zip(rest[::2], rest[1::2], strict=True):
            tokens += vocabulary.encode_exact(bytes.fromhex(name)) + self._encode(after, continuation=True)
        return tokens

    def _encode(self, text: str, *, continuation: bool) -> list[int]:
        if self._jinja:
            encode = self._vocabulary.encode_continuation if continuation else self._vocabulary.encode
            return encode(text)
        # mistral-common reads no special token from text. Its spaces are in the text already.
        first, *rest = self._special.split(text)
        tokens = self._vocabulary.encode_exact(first.encode())
        for name, after in zip(self._special.findall(text), rest, strict=True):
            tokens += [self.special_tokens[name], *self._vocabulary.encode_exact(after.encode())]
        return tokens
