"""OpenAI's chat objects, exactly as strict as its published schema.

That schema tells a key that must be present but may be null (no default here) from one that may be absent
but never null (`Omittable`). Keys that it does not know are ignored. We add `reasoning`, and the
fields of `provider_fields.py`.
"""

from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetPydanticSchema, PrivateAttr
from pydantic_core import CoreSchema

from hfclient.types.evidence import Evidence, Findings

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "function_call"]
ServiceTier = Literal["auto", "default", "flex", "scale", "priority", "fast"]

_V = TypeVar("_V")


def _without_null(annotation: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    return handler(get_args(annotation)[0])


Nullable = Annotated[_V | None, Field(exclude_if=lambda value: value is None)]
Omittable = Annotated[
    _V | None, Field(exclude_if=lambda value: value is None), GetPydanticSchema(_without_null)
]


class WireModel(BaseModel):
    """A strict model of JSON that goes over the wire."""

    model_config = ConfigDict(strict=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data in OpenAI's format."""
        return self.model_dump(mode="json")

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle from an earlier release gets the defaults of the attributes that were added since."""
        super().__setstate__(state)
        blank = self.model_construct()
        for name, default in vars(blank).items():
            vars(self).setdefault(name, default)
        if blank.__pydantic_private__:
            self.__pydantic_private__ = blank.__pydantic_private__ | (self.__pydantic_private__ or {})


class ExtensibleModel(WireModel):
    """A model that keeps a provider's own fields, in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state | {"__pydantic_extra__": state.get("__pydantic_extra__") or {}})


class PromptTokensDetails(WireModel):
    """How many prompt tokens came from the prefix cache."""

    cached_tokens: Omittable[int] = None


class CompletionTokensDetails(WireModel):
    """How many generated tokens were reasoning."""

    reasoning_tokens: Omittable[int] = None


class Usage(WireModel):
    """Token counts."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: Omittable[PromptTokensDetails] = None
    completion_tokens_details: Omittable[CompletionTokensDetails] = None


class TopLogprob(WireModel):
    """A token and its log-probability."""

    token: str
    logprob: float
    bytes: list[int] | None


class TokenLogprob(TopLogprob):
    """A generated token, with the likeliest alternatives."""

    top_logprobs: list[TopLogprob]


class Logprobs(WireModel):
    """The log-probabilities of a choice's tokens."""

    content: list[TokenLogprob] | None
    refusal: list[TokenLogprob] | None


class FunctionDelta(WireModel):
    """A piece of a tool call's name or arguments."""

    name: Omittable[str] = None
    arguments: Omittable[str] = None


class ToolCallDelta(ExtensibleModel):
    """A piece of a streamed tool call."""

    index: int
    id: Omittable[str] = None
    type: Omittable[Literal["function"]] = None
    function: Omittable[FunctionDelta] = None


class Delta(ExtensibleModel):
    """What a chunk adds to a message."""

    role: Omittable[Literal["developer", "system", "user", "assistant", "tool"]] = None
    content: Nullable[str] = None
    reasoning: Nullable[str] = None
    refusal: Nullable[str] = None
    tool_calls: Omittable[list[ToolCallDelta]] = None


class ChunkChoice(ExtensibleModel):
    """One choice's part of a chunk."""

    index: int
    delta: Delta
    finish_reason: FinishReason | None
    logprobs: Nullable[Logprobs] = None


class Envelope(WireModel):
    """The fields that every body and chunk has."""

    id: str
    created: int
    model: str
    system_fingerprint: Omittable[str] = None
    service_tier: Nullable[ServiceTier] = None


class ChatCompletionChunk(Envelope):
    """One piece of a streamed chat answer. The chunk that carries `usage` may have no choices."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChunkChoice]
    usage: Nullable[Usage] = None


class Function(WireModel):
    """A called tool's name, and its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(ExtensibleModel):
    """The model's call of a tool."""

    id: str
    type: Literal["function"]
    function: Function

    _parsed: Any = PrivateAttr(default=None)

    @property
    def parsed(self) -> Any:
        """The validated arguments: an instance of a tool that is a model, and else a dict."""
        return self._parsed


class Message(ExtensibleModel):
    """An assistant's message. It can be appended to `messages` as it is."""

    role: Literal["assistant"]
    content: str | None
    refusal: str | None
    reasoning: Nullable[str] = None
    tool_calls: Omittable[list[ToolCall]] = None

    _parsed: Any = PrivateAttr(default=None)

    @property
    def parsed(self) -> Any:
        """The content as validated against `response_format`, or `None`."""
        return self._parsed


class ChatChoice(WireModel):
    """One of a chat's `n` answers."""

    index: int
    message: Message
    finish_reason: FinishReason
    logprobs: Logprobs | None

    _evidence: Findings = PrivateAttr(default_factory=Findings)

    @property
    def evidence(self) -> dict[str, Evidence]:
        """For each scalar, by its JSON Pointer. Tool calls count as a list of their arguments."""
        texts = {f"/{n}": call.function.arguments for n, call in enumerate(self.message.tool_calls or ())}
        return self._evidence.for_every_scalar(texts or {"": self.message.content or ""})

    @property
    def closed(self) -> list[str]:
        """The JSON Pointers of the values that `on_limit="close"` ended or filled in."""
        return list(self._evidence.closed)


class ChatBody(Envelope):
    """The body of an unstreamed chat answer."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Omittable[Usage] = None
