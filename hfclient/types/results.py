"""What calls return."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Generic, Literal, TypeAlias, cast

from pydantic import PrivateAttr
from typing_extensions import TypeVar

from hfclient.errors import HFClientError, OutputError
from hfclient.types.evidence import Evidence, Findings
from hfclient.types.wire import ChatBody, FinishReason, Logprobs, Message, ToolCall, Usage

T = TypeVar("T", default=Any)
_Class = TypeVar("_Class", bound=type)


def unpickles_with_defaults(kind: _Class) -> _Class:
    """Lets a slotted dataclass open an earlier release's pickle. New fields go last, with defaults."""

    def restore(self: object, state: Any) -> None:
        # A frozen class is pickled as a list of values, and any other as (None, values by name).
        names = [one.name for one in fields(kind)]
        values = state[1] if isinstance(state, tuple) else dict(zip(names, state, strict=False))
        for one in fields(kind):
            default = one.default if one.default_factory is MISSING else one.default_factory()
            object.__setattr__(self, one.name, values.get(one.name, default))

    kind.__setstate__ = restore  # type: ignore[attr-defined]
    return kind


# Defined apart, since `wire` needs them.
unpickles_with_defaults(Evidence)
unpickles_with_defaults(Findings)


@unpickles_with_defaults
@dataclass(slots=True)
class Meta:
    """How an answer came about."""

    answered_by: str = ""
    """The model and the place that it ran, which tells a fallback's answer from the client's own."""
    request_id: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The response's headers, with names in lower case."""
    attempts: int = 0
    waited: float = 0.0
    """Seconds spent waiting for a cold start and between tries."""
    raw_finish_reason: str | None = None
    """The first choice's finish reason in the server's own words."""
    validated: bool = False
    """Whether the answer was checked here against its constraint."""
    unenforced: list[str] = field(default_factory=list)
    """The schema keywords that generation could not enforce and only validation checked."""
    closed: list[str] = field(default_factory=list)
    """The JSON Pointers of the values that `on_limit="close"` ended or filled in, in any choice."""


class ChatCompletion(ChatBody, Generic[T]):
    """A whole chat answer: OpenAI's fields, and shortcuts to the first choice."""

    _meta: Meta = PrivateAttr(default_factory=Meta)

    @property
    def meta(self) -> Meta:
        return self._meta

    @property
    def message(self) -> Message:
        return self.choices[0].message

    @property
    def text(self) -> str:
        return self.message.content or ""

    @property
    def parsed(self) -> T:
        """The answer as validated against `response_format`; `None` if there was none."""
        if self.tool_calls and self.message.parsed is None:
            raise OutputError(
                "The model called a tool instead of answering.",
                self,
                code="tool_called",
                hint="Read .tool_calls.",
            )
        return cast(T, self.message.parsed)

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.message.tool_calls or []

    @property
    def reasoning(self) -> str | None:
        return self.message.reasoning

    @property
    def evidence(self) -> dict[str, Evidence]:
        """For each scalar of the answer, by its JSON Pointer."""
        return self.choices[0].evidence

    def __str__(self) -> str:
        return self.text


@unpickles_with_defaults
@dataclass(frozen=True, slots=True)
class BatchItem(Generic[T]):
    """What became of one row of a batch. Exactly one of `result` and `error` is set."""

    index: int
    result: ChatCompletion[T] | None = None
    error: HFClientError | None = None
    resumed: bool = False
    """Whether the result was read from the checkpoint, and so cost nothing in this run."""


@unpickles_with_defaults
@dataclass(slots=True)
class TextChoice(Generic[T]):
    """One of a `TextGeneration`'s choices."""

    index: int
    text: str
    parsed: T
    finish_reason: FinishReason
    logprobs: Logprobs | None
    _evidence: Findings = field(default_factory=Findings, repr=False, compare=False)

    @property
    def evidence(self) -> dict[str, Evidence]:
        """For each scalar, by its JSON Pointer."""
        return self._evidence.for_every_scalar({"": self.text})

    @property
    def closed(self) -> list[str]:
        """The JSON Pointers of the values that `on_limit="close"` ended or filled in."""
        return list(self._evidence.closed)


@unpickles_with_defaults
@dataclass(slots=True)
class TextGeneration(Generic[T]):
    """A prompt's continuation, without the prompt, and shortcuts to the first choice."""

    model: str
    choices: list[TextChoice[T]]
    usage: Usage | None
    meta: Meta

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def parsed(self) -> T:
        """The answer as validated against `response_format`; `None` if there was none."""
        return self.choices[0].parsed

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def evidence(self) -> dict[str, Evidence]:
        """For each scalar of the answer, by its JSON Pointer."""
        return self.choices[0].evidence

    def __str__(self) -> str:
        return self.text


Result: TypeAlias = "ChatCompletion[Any] | TextGeneration[Any]"


@unpickles_with_defaults
@dataclass(frozen=True, slots=True)
class Token:
    """A generated token. `text` is what it adds to the answer, so the texts of a stream join to the whole.

    `id` and `logprob` are `None` where the backend does not give them.
    """

    id: int | None
    text: str
    logprob: float | None = None
    special: bool = False


@unpickles_with_defaults
@dataclass(frozen=True, slots=True)
class ServerInfo:
    """What `wait_until_ready()` found."""

    dialect: str
    model: str | None
    version: str | None


StatusKind = Literal["cold", "rate_limited", "passing", "fallback"]


@unpickles_with_defaults
@dataclass(frozen=True, slots=True)
class Status:
    """A wait that is about to begin: why, after which try, how far into the call, and for how long."""

    kind: StatusKind
    attempt: int
    elapsed: float
    delay: float
    message: str
