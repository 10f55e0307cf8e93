"""The seam between the client and whatever generates text.

Backends are coroutines, so that their logic is written once. They wait only through a `Runtime`; the
blocking one never suspends, which lets the sync client run them without an event loop.
"""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from hfclient.errors import RequestTimeout
from hfclient.types.request import Request
from hfclient.types.results import Meta, ServerInfo, Status, StatusKind, Token
from hfclient.types.settings import Settings
from hfclient.types.wire import ChatCompletionChunk

_T = TypeVar("_T")


class Runtime(Protocol):
    async def sleep(self, seconds: float) -> None: ...

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        """Whether another thread completed `future` in time. `seconds` may be infinite."""
        ...

    async def compute(self, work: Callable[[], _T]) -> _T:
        """Do slow work without holding up an event loop."""
        ...


@dataclass(slots=True)
class CallContext:
    """One call's limits, and the record of what it has spent."""

    settings: Settings
    runtime: Runtime
    meta: Meta = field(default_factory=Meta)
    started: float = field(default_factory=time.monotonic)
    hold: float = 0.0
    """Seconds for which a proxy may hold the next request while its endpoint wakes."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def remaining(self) -> float:
        """Seconds until the deadline."""
        return math.inf if self.settings.deadline is None else self.settings.deadline - self.elapsed

    def patience(self, idle: float = 0.0) -> float:
        """How long the next wait may last after `idle` seconds without progress. Raises if not at all."""
        seconds = (self.settings.timeout or math.inf) - idle
        if self.settings.deadline is not None:
            seconds = min(seconds, self.remaining)
        if seconds <= 0:
            raise self.expired()
        return seconds

    def expired(self) -> RequestTimeout:
        """The error for a wait that used up its `patience`."""
        # Timers may fire a moment early.
        if self.remaining <= 0.01 or self.settings.timeout is None:
            return RequestTimeout(
                f"The call did not finish within its deadline of {self.settings.deadline:g} s. "
                "Raise deadline=, or ask for fewer tokens."
            )
        return RequestTimeout(
            f"The model made no progress for {self.settings.timeout:g} s. "
            "Raise timeout=, or stream a long answer so that each token counts as progress."
        )

    def announce(self, kind: StatusKind, delay: float, message: str, level: int = logging.WARNING) -> None:
        """Tell the log and the caller of a wait that is about to begin."""
        logging.getLogger("hfclient").log(min(level, self.settings.loudest), "%s", message)
        if self.settings.on_status is not None:
            self.settings.on_status(Status(kind, self.meta.attempts, self.elapsed, delay, message))


@dataclass(slots=True)
class Event:
    """A step of an answer. Plain continuations travel as chat chunks too."""

    chunk: ChatCompletionChunk
    token: Token | None = None
    doubt: str | None = None
    """A finish reason that we do not know, so that only validation can show the answer to be whole."""
    only_text: str | None = None
    """May be set if the chunk adds nothing but this text to the first choice, to spare looking through it."""

    @property
    def has_substance(self) -> bool:
        """Whether it brings any of the answer, and not just a role or a count."""
        return any(
            c.delta.content or c.delta.reasoning or c.delta.tool_calls or c.delta.refusal or c.finish_reason
            for c in self.chunk.choices
        )


class Reply(Protocol):
    async def read(self) -> Event | None:
        """The next event, or `None` after a complete answer. Any other end raises."""
        ...

    async def close(self) -> None:
        """Stop generating and free what the reply holds. May be repeated."""
        ...


class Backend(Protocol):
    async def ready(self, budget: CallContext) -> ServerInfo: ...

    async def run(self, request: Request, budget: CallContext) -> Reply:
        """Wait, retry or raise until the answer has begun."""
        ...

    async def close(self, runtime: Runtime) -> None: ...
