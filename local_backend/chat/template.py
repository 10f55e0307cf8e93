"""Run a model's chat template."""

import contextlib
import functools
import itertools
import json
import re
import secrets
import time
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
_THOUGHT_KEYS = ("reasoning_content", "thinking", "tool_plan")
_APPEND = re.compile(r"set _ = (\w+\.\w+)\.append\((\w+)\)")
_POP = re.compile(r"set (\w+) = (\w+\.\w+)\.pop\(0\)")
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}},
}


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


def _with_thought(message: ChatMessage, keys: list[str]) -> ChatMessage:
    if "reasoning" not in message:
        return message
    if message.get("content") and message.get("tool_calls"):  # gpt-oss's template takes the content for it
        keys = [key for key in keys if key != "thinking"]
    return dict.fromkeys(keys, message["reasoning"]) | message


def _with_arguments_as_text(message: ChatMessage) -> ChatMessage:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        given = function["arguments"]
        return function | {
            "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        }

    calls = [call | {"function": as_text(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _without_mutation(source: str) -> str:
    """transformers' sandbox lets no template change a list, so a namespace's list is replaced instead."""
    source = _APPEND.sub(r"set \1 = \1 + [\2]", source)
    return _POP.sub(r"set \1, \2 = \2[0], \2[1:]", source)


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
        self.response_template = getattr(tokenizer, "response_template", None)
        own = replacement or (tokenizer.chat_template if self._jinja else None)
        if isinstance(own, str) and _APPEND.search(own):
            self._replacement = _without_mutation(own)
        self._thought_keys = [key for key in _THOUGHT_KEYS if key in self._source]
        self._special = any_of(escaped)
        self._sentinel = secrets.token_hex(8)

    def mentions(self, marker: str) -> bool:
        """Whether the template or the tokenizer has this marker."""
        return marker in self._source or marker in self._added

    def find(self, pattern: re.Pattern[str]) -> list[str]:
        """The distinct matches in the template and in the tokenizer's markers."""
        return sorted(set(pattern.findall("\n".join([self._source, *self._added]))))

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
        if self._needs_thoughts:
            messages = [
                {"reasoning": ""} | turn if turn["role"] == "assistant" else turn for turn in messages
            ]
        messages = [_with_thought(turn, self._thought_keys) for turn in messages]
        if any("tool_calls" in turn for turn in messages) and self._needs_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        if self._needs_content_parts or any(IMAGE_MARK in str(turn.get("content")) for turn in messages):
            messages = list(map(_with_content_parts, messages))
        return self._render(messages, tools, variables)

    def sample(self, variables: Mapping[str, Any]) -> str:
        """The prompt for a short question, or nothing if the template raises."""
        with contextlib.suppress(Exception):
            return self.render([{"role": "user", "content": "a"}], [], variables)
        return ""

    @functools.cached_property
    def reads_messages(self) -> bool:
        return self._needs_content_parts or self._shows({"role": "user", "content": self._sentinel})

    @functools.cached_property
    def _needs_content_parts(self) -> bool:
        """Some vision models' templates drop a message that is a plain string."""
        message = {"role": "user", "content": self._sentinel}
        return not self._shows(message) and self._shows(_with_content_parts(message))

    @functools.cached_property
    def _needs_thoughts(self) -> bool:
        """Some templates refuse a turn of the model that has none."""
        asked, turn = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
        thought = _with_thought(turn | {"reasoning": ""}, self._thought_keys)
        return bool(
            self._thought_keys and not self._attempt([asked, turn]) and self._attempt([asked, thought])
        )

    @functools.cached_property
    def _needs_arguments_as_text(self) -> bool:
        """Given a mapping, some templates fail, some print its `repr`, and some escape what we would not."""
        arguments = {"a": (value := f"{self._sentinel}\u00e9")}
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": arguments}}
        turns: list[ChatMessage] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        text = self._attempt(turns, [_PROBE_TOOL])
        if value in text and repr(arguments) not in text:
            return False
        as_text = self._attempt(list(map(_with_arguments_as_text, turns)), [_PROBE_TOOL])
        return json.dumps(arguments, ensure_ascii=False) in as_text

    def _shows(self, message: ChatMessage) -> bool:
        return self._sentinel in self._attempt([message])

    def _attempt(self, messages: list[ChatMessage], tools: list[Tool] | None = None) -> str:
        with contextlib.suppress(Exception):
            return self._render(messages, tools or [], {})
        return ""

    def _render(self, messages: list[ChatMessage], tools: list[Tool], variables: Mapping[str, Any]) -> str:
        try:
            return self._apply(messages, {**variables, "tools": tools} if tools else dict(variables))
        except Exception:  # a template is a program, and may raise anything
            if not self._jinja:
                raise
            # Some templates need the tools even if there are none. Others would then announce an empty list.
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            needed = {"tools": tools, "functions": listed, "datetime": time.strftime("%d %b %Y")}
            return self._apply(messages, {**needed, **variables})

    def _apply(self, messages: list[ChatMessage], options: dict[str, Any]) -> str:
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
