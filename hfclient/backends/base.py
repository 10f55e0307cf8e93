"""The interface between the client and whatever generates text.

Backends are coroutines, so that their logic is written once. They wait only through a `Runtime`; the
blocking one never suspends, which lets the sync client run them without an event loop.
"""

import copy
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from hfclient.errors import BadRequest, RequestTimeout, UsageError
from hfclient.types.evidence import Findings
from hfclient.types.request import Request
from hfclient.types.results import Meta, ServerInfo, Status, StatusKind, Token
from hfclient.types.settings import LocalOptions, Settings
from hfclient.types.wire import ChatCompletionChunk, Usage

if TYPE_CHECKING:
    from hfclient.backends.http.transport.transports import Transport

_T = TypeVar("_T")
_PATIENCE_STEP = 0.2
Errand = Callable[["Runtime"], Coroutine[Any, Any, None]]


class Runtime(Protocol):
    """How a call waits: by blocking its thread, or on an event loop."""

    async def sleep(self, seconds: float) -> None: ...

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        """Whether another thread completed `future` in time. `seconds` may be infinite."""

    async def compute(self, work: Callable[[], _T]) -> _T:
        """Do slow work without holding up an event loop."""

    async def detach(self, errand: Errand) -> None:
        """Start work that outlives the call, on a runtime of its own. It must not raise."""


class Stopwatch:
    """The clock that a call's limits are measured on. A wrapper may move `started`, or replace `now`."""

    def __init__(self, now: Callable[[], float] | None = None) -> None:
        self.now = now or time.monotonic
        self.started = self.now()


@dataclass(slots=True)
class CallStats:
    """Totals over all of a call's attempts, on every backend."""

    attempts: int = 0
    waited: float = 0.0
    failures: "Counter[object] | None" = None
    """By replica."""
    is_fallback: bool = False
    switches: int = 0
    """How often the call has moved to another backend."""


@dataclass(frozen=True, slots=True)
class CallContext:
    """A call's settings, clock and totals. A wrapper that changes any of them passes a copy inward."""

    settings: Settings
    runtime: Runtime
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    stats: CallStats = field(default_factory=CallStats)
    observer: Callable[[Status], object] | None = None
    """Told of every wait, before the user's `on_status`."""
    max_log_level: int = logging.WARNING
    connect_grace: float = 0.0
    """Seconds for which a failed connection counts as a cold start."""
    only_identifies: bool = False
    """`ready` is asked for the model's name, and need not spend a request to prove that it generates."""
    proxy_hold: float = 0.0
    """Seconds for which a proxy may hold this attempt while its endpoint wakes."""
    is_last_retry: bool = False
    has_fallback: bool = False
    """Another backend is next in line, so this one may give way before its waits and retries are spent."""
    check_patience: Callable[[], None] | None = None
    """Raises once the call should give way to that backend, wherever it is waiting."""
    is_queued: bool = False
    """The call is a batch's row, whose deadline runs only from its first attempt."""
    closed: Future[None] = field(default_factory=Future)
    """Completes if the call is closed, by another thread or task, before its answer has begun."""

    @property
    def elapsed(self) -> float:
        return self.stopwatch.now() - self.stopwatch.started

    @property
    def remaining(self) -> float:
        """Seconds until the deadline."""
        return math.inf if self.settings.deadline is None else self.settings.deadline - self.elapsed

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        """As `Runtime.wait`, for a wait that `fallback_after` may cut short."""
        while self.check_patience is not None and seconds > _PATIENCE_STEP:
            if await self.runtime.wait(future, _PATIENCE_STEP):
                return True
            self.check_patience()
            seconds -= _PATIENCE_STEP
        return await self.runtime.wait(future, seconds)

    def for_errand(self, runtime: Runtime, deadline: float) -> "CallContext":
        """With this call's key and clock, and none of its limits or callbacks."""
        settings = replace(
            self.settings, timeout=None, deadline=deadline, on_status=None, wait_for_model=False
        )
        return CallContext(settings, runtime, Stopwatch(self.stopwatch.now), max_log_level=self.max_log_level)

    def without_hold(self) -> "CallContext":
        return replace(self, proxy_hold=0.0) if self.proxy_hold else self

    def next_timeout(self, idle: float = 0.0) -> float:
        """How long the next wait may last, after `idle` seconds without progress. Raises if not at all."""
        seconds = (self.settings.timeout or math.inf) - idle
        if self.settings.deadline is not None:
            seconds = min(seconds, self.remaining)
        if seconds <= 0:
            raise self.timeout_error()
        return seconds

    def timeout_error(self) -> RequestTimeout:
        """The error for a wait that used up its `next_timeout`."""
        if self.remaining <= 0.01 or self.settings.timeout is None:  # timers may fire a moment early
            return RequestTimeout(
                f"The call did not finish within its deadline of {self.settings.deadline:g} s.",
                code="deadline",
                hint="Raise deadline=, or ask for fewer tokens.",
            )
        return RequestTimeout(
            f"The model made no progress for {self.settings.timeout:g} s.",
            hint="Raise timeout=, or stream a long answer so that each token counts as progress.",
        )

    def announce(self, kind: StatusKind, delay: float, message: str, level: int = logging.WARNING) -> None:
        """Tell the log and the caller of a wait that is about to begin."""
        logging.getLogger("hfclient").log(min(level, self.max_log_level), "%s", message)
        for callback in (self.observer, self.settings.on_status):
            if callback is not None:
                callback(Status(kind, self.stats.attempts, self.elapsed, delay, message))


@dataclass(slots=True)
class Event:
    """One step of an answer. Completions travel as chat chunks too."""

    chunk: ChatCompletionChunk
    token: Token | None = None
    unknown_finish_reason: str | None = None
    """If set, only validation can show that the answer is complete."""
    only_text: str | None = None
    """A fast path: may be set if the chunk adds nothing but this text to the first choice."""
    findings: dict[int, Findings] | None = None
    """Of the choices that end here."""
    vectors: list[list[float]] | None = None
    """For the first of the request's `texts`: as many as the backend takes at once."""
    scores: list[float] | None = None
    """Likewise, from 0 to 1."""
    are_logits: bool = False
    """This server's scores, the earlier ones too, have not been through a sigmoid."""
    token_ids: list[int] | None = None
    """Of a prompt that was counted, where the backend gives them."""

    @property
    def text(self) -> str:
        """What it adds to the first choice's text."""
        return self.only_text or "".join([c.delta.content or "" for c in self.chunk.choices if c.index == 0])

    @property
    def has_content(self) -> bool:
        """Whether it brings any of the answer, and not just a role or usage."""
        return any(
            c.delta.content or c.delta.reasoning or c.delta.tool_calls or c.delta.refusal or c.finish_reason
            for c in self.chunk.choices
        )


class AnswerRejected(BadRequest):
    """A server or the local engine judged its model's answer, and gave an error in its place.

    Only the client has what it takes to build a result, so it turns this into an `OutputError`.
    """

    answer: str = ""
    is_truncated: bool = False


class BackendReply(Protocol):
    """An answer that has begun."""

    @property
    def meta(self) -> Meta:
        """Of this attempt alone, final once `read` has returned `None`. The client adds the `CallStats`."""

    async def read(self) -> Event | None:
        """The next event, or `None` after a complete answer. Any other end raises."""

    async def close(self) -> None:
        """Stop generating, and free what the reply holds. May be repeated."""


class WrapperReply:
    """Passes everything to `inner`, for a wrapper that follows an answer to its end."""

    def __init__(self, inner: BackendReply) -> None:
        self.inner = inner

    @property
    def meta(self) -> Meta:
        return self.inner.meta

    def read(self) -> Coroutine[Any, Any, Event | None]:
        return self.inner.read()

    async def close(self) -> None:
        await self.inner.close()


class WholeReply:
    """The answer to a request that generates nothing: one event, whose chunk has only the model and usage."""

    def __init__(
        self,
        meta: Meta,
        model: str | None,
        tokens: int | None,
        *,
        vectors: list[list[float]] | None = None,
        scores: list[float] | None = None,
        are_logits: bool = False,
        token_ids: list[int] | None = None,
    ) -> None:
        self.meta = meta
        chunk = ChatCompletionChunk(
            id="", created=0, model=model or "", object="chat.completion.chunk", choices=[]
        )
        if tokens is not None:
            chunk.usage = Usage(prompt_tokens=tokens, completion_tokens=0, total_tokens=tokens)
        self._event: Event | None = Event(
            chunk, vectors=vectors, scores=scores, are_logits=are_logits, token_ids=token_ids
        )

    async def read(self) -> Event | None:
        event, self._event = self._event, None
        return event

    async def close(self) -> None:
        self._event = None


class BackendInfo(NamedTuple):
    """What the layers above may know of a backend without sending anything."""

    name: str
    """The model and where it runs, for messages and `Meta.answered_by`."""
    model: str | None
    """`None` if the server decides."""
    local_options: LocalOptions | None = None
    context_length: int | None = None
    """Known only for a local model that has loaded."""
    provider: str = "hfclient"
    """OpenTelemetry's `gen_ai.provider.name`."""
    address: tuple[str, int] | None = None
    """The host and port, if there is one server and they are known."""

    @property
    def is_local(self) -> bool:
        return self.local_options is not None


class Backend(ABC):
    """Answers requests. Threads and tasks share it, so a call's state belongs in its context and reply."""

    @property
    @abstractmethod
    def info(self) -> BackendInfo: ...

    @abstractmethod
    async def ready(self, context: CallContext) -> ServerInfo:
        """Wake the server, or load the model."""

    @abstractmethod
    async def run(self, request: Request, context: CallContext) -> BackendReply:
        """Returns once the answer has begun, so that until then a failure is safe to retry."""

    @abstractmethod
    async def close(self, runtime: Runtime) -> None: ...

    async def warm_up(self, context: CallContext) -> None:
        """One try at waking the model, with no retry. Raises `ModelLoading` while it is cold."""
        await self.ready(context)

    def with_model(self, model: str | None) -> "Backend":
        """A chain that asks the same servers, over the same connections, for another model."""
        raise UsageError(
            "A local client keeps the model that it was made with.",
            code="needs_server",
            hint="Make another client for the other model.",
        )

    def wrap_attempts(self, wrap: "Callable[[Backend], Backend]", *, whole: bool = False) -> "Backend":
        """A copy of this chain with `wrap` round each innermost backend, where it sees every attempt.

        With `whole` it comes before the attempt's turn under a rate limit, and its choice of a replica.
        """
        return wrap(self)

    def wrap_transport(self, wrap: "Callable[[Transport], Transport]") -> "Backend":
        """A copy of this chain with `wrap` round its HTTP transport, if it has one."""
        return self


class WrapperBackend(Backend):
    """Passes everything to `inner`. A subclass overrides what it changes, usually `run`."""

    def __init__(self, inner: Backend) -> None:
        self.inner = inner

    @property
    def info(self) -> BackendInfo:
        return self.inner.info

    async def ready(self, context: CallContext) -> ServerInfo:
        return await self.inner.ready(context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        return await self.inner.run(request, context)

    async def close(self, runtime: Runtime) -> None:
        await self.inner.close(runtime)

    async def warm_up(self, context: CallContext) -> None:
        await self.inner.warm_up(context)

    def with_model(self, model: str | None) -> Backend:
        return self._with_inner(self.inner.with_model(model))

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Backend:
        return self._with_inner(self.inner.wrap_attempts(wrap, whole=whole))

    def wrap_transport(self, wrap: "Callable[[Transport], Transport]") -> Backend:
        return self._with_inner(self.inner.wrap_transport(wrap))

    def _with_inner(self, inner: Backend) -> Backend:
        other = copy.copy(self)
        other.inner = inner
        return other


async def read_whole(backend: Backend, request: Request, context: CallContext) -> tuple[Event, Meta]:
    """Run a request whose answer is a `WholeReply`."""
    reply = await backend.run(request, context)
    try:
        event = await reply.read()
        assert event is not None
        await reply.read()  # its end, which wrappers count as a success
        return event, reply.meta
    finally:
        await reply.close()
