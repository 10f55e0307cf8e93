"""A call's arguments: as the user writes them, and as a backend gets them."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypedDict

from hfclient.types.constraints import Constraint
from hfclient.types.images import Image
from hfclient.types.json import objects_in
from hfclient.types.wire import Message

Messages: TypeAlias = str | Sequence[Mapping[str, Any] | Message]
ExampleInput: TypeAlias = str | Image | Sequence[str | Image]
Task = Literal["chat", "completion", "count", "embedding", "rerank"]
PREFIX_KEYS = ("prefix", "partial")
"""How providers mark a last assistant message that is to be continued."""
SAMPLING_KEYS = (
    *("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
"""The settings that change what a model writes, and not the shape of the result."""


class Params(TypedDict, total=False):
    """The keywords of every generation call. `None` means unset."""

    max_tokens: int | None
    max_new_tokens: int | None
    max_completion_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    n: int | None
    logprobs: bool | None
    top_logprobs: int | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    validation_retries: int | None
    tools: Sequence[Callable[..., Any] | Mapping[str, Any]] | None
    tool_choice: str | Callable[..., Any] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    grammar: object
    source: str | None
    locale: str | None
    examples: Iterable[tuple[ExampleInput, Any]] | None
    max_examples: int | None
    """`None` shows them all. Unset, it is 5."""
    show_schema: bool | None
    on_limit: Literal["raise", "close"] | None
    confidence: bool | None


class BatchParams(Params, total=False):
    """The keywords of `batch`."""

    concurrency: int | None
    checkpoint: str | os.PathLike[str] | None
    progress: bool
    template: str | None
    system: str | None


@dataclass(frozen=True, slots=True)
class Request:
    """What a backend is asked.

    That is a chat of `messages` or the count of its tokens, the completion of `prompt`, a vector for each
    of `texts`, or their scores against `prompt`.
    """

    task: Task
    messages: list[dict[str, Any]] | None = None
    prompt: str = ""
    stream: bool = False
    constraint: Constraint | None = None
    params: Mapping[str, Any] = field(default_factory=dict)
    """Only what the caller set, checked, and under its first name in `Params`."""
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    continues: bool = False
    """The last message is the beginning of the answer."""
    source: str = ""
    """The text that is quoted from."""
    has_own_source: bool = False
    """Whether `source` may be other than the last user message or the prompt."""
    has_quotes: bool = False
    """In the constraint, or in a tool."""
    locale: str | None = None
    show_schema: bool | None = None
    """If set, the client has seen to it, and a backend adds no schema of its own."""
    closes: bool = False
    """`on_limit="close"`."""
    confidence: bool = False
    texts: tuple[str, ...] = ()
    dimensions: int | None = None
    truncate: bool = False
    """A text that is too long for the model loses its end, and does not raise."""

    @property
    def generates(self) -> bool:
        return self.task in ("chat", "completion")

    @property
    def has_pictures(self) -> bool:
        parts = (part for turn in self.messages or () for part in objects_in(turn.get("content")))
        return any(part.get("type") == "image_url" for part in parts)

    @property
    def n(self) -> int:
        return int(self.params.get("n", 1))
