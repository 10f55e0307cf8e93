"""OpenAI's protocol: /v1/chat/completions and /v1/completions. A `Dialect` supplies each server's quirks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from hfclient.backends.http.protocols import constraints
from hfclient.backends.http.protocols.base import (
    DEFAULT_MAX_TOKENS,
    SCHEMA_MISMATCH,
    PreparedRequest,
    logprob_entry,
    refuse_settings,
    validate,
)
from hfclient.errors import ProtocolError, Unsupported
from hfclient.structured.streaming.reasoning import mentions_reasoning_tag
from hfclient.types.json import Json, objects_in
from hfclient.types.request import Request
from hfclient.types.results import Token
from hfclient.types.wire import ChatBody, Envelope, WireModel

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer


def encode(request: Request, server: DetectedServer) -> PreparedRequest:
    dialect = server.dialect
    body: Json = {"model": server.model} if server.model is not None else {}
    body |= {dialect.renamed.get(name, name): value for name, value in request.params.items()}
    body["stream"] = request.stream
    if request.stream:
        body["stream_options"] = {"include_usage": True}
    if request.task == "chat":
        body["messages"] = request.messages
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
        if dialect.continuation is None or not server.is_at_least(*dialect.continuation_since):
            raise Unsupported(f"this {dialect.name} server cannot continue a chat message.")
        body |= dialect.continuation
    refuse_settings(dialect.name, body, dialect.unsupported)
    if body.get("top_k") == 0:
        body["top_k"] = dialect.top_k_off
    if "tools" in body:
        constraints.fit_tools(prepared, server)
    if dialect.adapt is not None:
        dialect.adapt(prepared, request, server)
    if request.constraint is not None:
        dialect.constrain(prepared, request, server)
    body |= request.extra_body
    return prepared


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
        choice["delta"] = choice["message"]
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


class _LegacyLogprobs(WireModel):
    """Log-probabilities as /v1/completions lays them out."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None


def read_completion(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    if not repair:
        validate(_Completion, payload, repair=False)
        payload["object"] = "chat.completion.chunk"
    for position, choice in enumerate(objects_in(payload.get("choices"))):
        # An event may bring only a finish reason.
        text = choice.get("text", None if whole or "delta" in choice else "")
        if not isinstance(text, str):
            raise ProtocolError(f"{SCHEMA_MISMATCH} choices.{position}.text: not a string.")
        choice["delta"] = {"content": text}
        # llama.cpp already uses the chat layout.
        if isinstance(choice.get("logprobs"), dict) and "tokens" in choice["logprobs"]:
            choice["logprobs"] = _chat_logprobs(validate(_LegacyLogprobs, choice["logprobs"]))
    return payload, None


def _chat_logprobs(legacy: _LegacyLogprobs) -> Json:
    alternatives = legacy.top_logprobs or [None] * len(legacy.tokens)
    content = [
        logprob_entry(token, logprob, list((top or {}).items()))
        for token, logprob, top in zip(legacy.tokens, legacy.token_logprobs, alternatives, strict=False)
    ]
    return {"content": content, "refusal": None}
