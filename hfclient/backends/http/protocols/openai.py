"""Read the payloads of OpenAI's two generation routes as chat chunks, which are not yet validated."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol, TypeVar

import pydantic

from hfclient.errors import ProtocolError
from hfclient.types.json import Json, objects_in
from hfclient.types.results import Token
from hfclient.types.wire import ChatBody, Envelope, WireModel

_Model = TypeVar("_Model", bound=pydantic.BaseModel)


class Reader(Protocol):
    def __call__(
        self, payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
    ) -> tuple[Json, Token | None]:
        """`whole` tells an unstreamed body from an event."""
        ...


def validate(model: type[_Model], payload: object, hint: str = "") -> _Model:
    try:
        return model.model_validate(payload)
    except pydantic.ValidationError as error:
        problems = error.errors(include_url=False)
    described = [
        f"{'.'.join(map(str, problem['loc'])) or 'the reply'}: {problem['msg']}"
        + ("" if isinstance(problem["input"], dict | list) else f" (got {repr(problem['input'])[:200]})")
        for problem in problems[:8]
    ]
    raise ProtocolError(f"The server's reply does not fit the schema. {'; '.join(described)}. {hint}".strip())


STRICT_HINT = "With repair=True, known departures are mended."


def read_chat(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    if not whole:
        return payload, None
    if not repair:
        validate(ChatBody, payload, STRICT_HINT)
        payload["object"] = "chat.completion.chunk"
    for position, choice in enumerate(objects_in(payload.get("choices"))):
        if not isinstance(choice.get("message"), dict):
            raise ProtocolError(
                f"The server's reply does not fit the schema. choices.{position}.message: not an object."
            )
        choice["delta"] = choice["message"]
        for index, call in enumerate(objects_in(choice["delta"].get("tool_calls"))):
            call["index"] = index
    return payload, None


class _CompletionChoice(WireModel):
    index: int
    text: str
    logprobs: dict[str, Any] | None
    finish_reason: Literal["stop", "length", "content_filter"] | None


class _Completion(Envelope):
    object: Literal["text_completion"]
    choices: list[_CompletionChoice]


class _LegacyLogprobs(WireModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None] | None = None


def read_completion(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    if not repair:
        validate(_Completion, payload, STRICT_HINT)
        payload["object"] = "chat.completion.chunk"
    for position, choice in enumerate(objects_in(payload.get("choices"))):
        # An event may bring only a finish reason.
        text = choice.get("text", None if whole or "delta" in choice else "")
        if not isinstance(text, str):
            raise ProtocolError(
                f"The server's reply does not fit the schema. choices.{position}.text: not a string."
            )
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


def logprob_entry(token: str, logprob: float | None, top: list[tuple[str, Any]]) -> Json:
    others = [{"token": text, "logprob": value, "bytes": None} for text, value in top]
    return {"token": token, "logprob": logprob, "bytes": None, "top_logprobs": others}
