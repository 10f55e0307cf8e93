"""OpenAI's protocol: /v1/chat/completions and /v1/completions. A `Dialect` supplies each server's quirks."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from hfclient.backends.http.protocols import constraints
from hfclient.backends.http.protocols.base import (
    DEFAULT_MAX_TOKENS,
    SCHEMA_MISMATCH,
    PreparedRequest,
    refuse_settings,
    validate,
)
from hfclient.backends.http.protocols.logprobs import use_chat_layout
from hfclient.backends.http.protocols.unread import holds_text, unread_error
from hfclient.errors import ProtocolError, Unsupported
from hfclient.structured.streaming.reasoning import THINK_TAGS, mentions_reasoning_tag
from hfclient.types.constraints import JsonSchema
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import REASONING_SOURCE
from hfclient.types.request import PREFIX_KEYS, Request
from hfclient.types.results import Token
from hfclient.types.wire import ChatBody, Envelope, WireModel

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

_CONTINUATION_FLAGS = ("continue_final_message", "add_generation_prompt")
_CONTINUATION_FIELDS = {"continue_final_message", "chat_template_kwargs"}


def encode(request: Request, server: DetectedServer) -> PreparedRequest:
    dialect = server.dialect
    body: Json = {"model": server.model} if server.model is not None else {}
    body |= {dialect.renamed.get(name, name): value for name, value in request.params.items()}
    body["stream"] = request.stream
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    if request.task == "chat":
        body["messages"] = [_as_it_came(message) for message in request.messages or ()]
        prepared = PreparedRequest("chat/completions", body, read_chat, server.model)
        prepared.parses_reasoning = not (request.continues or mentions_reasoning_tag(request.constraint))
    else:
        top = body.pop("top_logprobs", 0)
        if body.pop("logprobs", False):
            body["logprobs"] = top or 1
        body["prompt"] = request.prompt
        prepared = PreparedRequest("completions", body, read_completion, server.model)
        if dialect.completions_need_limit and "max_tokens" not in request.params:
            body["max_tokens"], prepared.uses_default_limit = DEFAULT_MAX_TOKENS, True
    if request.continues:
        _continue_last_message(body, request, server)
    refuse_settings(dialect.name, body, dialect.unsupported)
    if body.get("top_k") == 0:
        body["top_k"] = dialect.top_k_off
    if "tools" in body:
        constraints.fit_tools(prepared, server)
    if dialect.ignores_parallel_tool_calls:
        constraints.drop_parallel_tool_calls(prepared)
    elif dialect.name == "llamacpp" and body.get("parallel_tool_calls") is False:
        # Its grammar still repeats a JSON call that has tags of its own, such as Qwen's.
        constraints.list_unenforced(prepared, ["parallel_tool_calls"])
    if dialect.adapt is not None:
        dialect.adapt(prepared, request, server)
    if request.constraint is not None:
        dialect.constrain(prepared, request, server)
    body |= request.extra_body
    return prepared


def _as_it_came(message: Json) -> Json:
    """Put reasoning that we took out of the content back in."""
    if REASONING_SOURCE not in message:
        return message
    message = dict(message)
    source, thought = message.pop(REASONING_SOURCE), message.pop("reasoning", None)
    text = message.get("content", "")
    if not (thought and isinstance(text, str)):
        return message
    if source == "tags":
        message["content"] = f"{THINK_TAGS.opening}{thought}{THINK_TAGS.closing}{THINK_TAGS.separator}{text}"
    else:
        message["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
        if text:
            message["content"].append({"type": "text", "text": text})
    return message


def _continue_last_message(body: Json, request: Request, server: DetectedServer) -> None:
    dialect, last = server.dialect, body["messages"][-1]
    variables = body.get("chat_template_kwargs", {})
    if dialect.continuation is not None and server.is_at_least(*dialect.continuation_since):
        body["messages"][-1] = {key: value for key, value in last.items() if key not in PREFIX_KEYS}
        body.pop("chat_template_kwargs", None)
        if others := {name: value for name, value in variables.items() if name not in _CONTINUATION_FLAGS}:
            body["chat_template_kwargs"] = others
        body |= dialect.continuation
        if dialect.name == "llamacpp":
            _settle_echo(body, request)
        return
    if dialect.name == "ollama" and any(last.get(key) for key in PREFIX_KEYS):
        warnings.warn(
            "Ollama continues a last message only if the model's template leaves it open.", stacklevel=1
        )
        return
    # We cannot tell what is behind these, and Mistral, DeepSeek and others read the caller's own words.
    is_opaque = dialect.name in ("openai", "router", "hfclient") and dialect.host != "api.openai.com"
    extra = request.extra_body
    is_marked = any(last.get(key) for key in PREFIX_KEYS) or extra.keys() & _CONTINUATION_FIELDS
    # With both flags, it is vLLM's own form, which reaches a template through a proxy.
    reads_flag = dialect.name == "hfclient" or variables.get("add_generation_prompt") is False
    if not (is_opaque and (is_marked or (reads_flag and variables.get("continue_final_message")))):
        hint = "Drop the mark, or use a local model or a server that can, such as vLLM."
        if is_opaque:
            hint = 'If it reads "prefix": True on the last message, pass that. Or name its dialect.'
        raise Unsupported(f"This {dialect.name} server cannot continue a chat message.", hint=hint)


def _settle_echo(body: Json, request: Request) -> None:
    """llama.cpp repeats the prefix in a body, depending on its version, and in a stream only if asked."""
    if isinstance(request.constraint, JsonSchema):  # its grammar for a schema begins before the prefix
        body["echo"] = True
    else:
        body |= {"stream": True, "stream_options": {"include_usage": True}}


def read_chat(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    if not whole:
        return payload, None
    if not repair:
        validate(ChatBody, payload, repair=False)
        payload["object"] = "chat.completion.chunk"
    for position, choice in enumerate(objects_in(payload.get("choices"))):
        if not isinstance(choice.get("message"), dict):
            raise ProtocolError(f"{SCHEMA_MISMATCH} choices.{position}.message: not an object.")
        # Swapped, so that an answer that is only in a stray `delta` is not lost.
        choice["delta"], choice["message"] = choice["message"], choice.get("delta")
        for index, call in enumerate(objects_in(choice["delta"].get("tool_calls"))):
            call["index"] = index
    return payload, None


class _CompletionChoice(WireModel):
    """A choice of /v1/completions."""

    index: int
    text: str
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "content_filter"] | None


class _Completion(Envelope):
    """A body or an event of /v1/completions."""

    object: Literal["text_completion"]
    choices: list[_CompletionChoice]


def read_completion(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    if not repair:
        validate(_Completion, payload, repair=False)
        payload["object"] = "chat.completion.chunk"
    for position, choice in enumerate(objects_in(payload.get("choices"))):
        # An event may bring only a finish reason.
        text = choice.pop("text", None if whole else "")
        if not isinstance(text, str):
            raise ProtocolError(f"{SCHEMA_MISMATCH} choices.{position}.text: not a string.")
        for key in ("delta", "message"):  # Together repeats the text in a chat's delta
            other = choice.pop(key, None)
            if not text and holds_text(other | {"role": None} if isinstance(other, dict) else other):
                raise unread_error(f"choices.{key} in place of a completion's text", other)
        choice["delta"] = {"content": text}
        use_chat_layout(choice)
    return payload, None
