"""What the engine's thread sends to a caller."""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple

from hfclient.types.evidence import Findings
from hfclient.types.results import Token
from hfclient.types.wire import FinishReason, TokenLogprob

if TYPE_CHECKING:  # they import torch, which must wait for the engine's thread
    from local_backend.chat.parser import ParsedDelta
    from local_backend.engine.sampling import SampledToken


class TokenOutput(NamedTuple):
    """One generated token of a choice, with the text that it completes."""

    choice: int
    token: Token
    delta: ParsedDelta
    logprob: TokenLogprob | None
    sampled: SampledToken | None = None


class FinishOutput(NamedTuple):
    """The end of a choice: the text that was held back, the finish reason and the usage."""

    choice: int
    delta: ParsedDelta
    reason: FinishReason
    raw_reason: str
    hit_stop_string: bool
    hit_markup: bool
    completion_tokens: int
    reasoning_tokens: int
    cached_tokens: int
    findings: Findings | None = None


class RestartOutput(NamedTuple):
    """A choice was discarded before any of it was sent, and is to be generated again."""

    choice: int


class ScoreOutput(NamedTuple):
    """The log-probability of each of a scoring request's probes."""

    choice: int
    logprobs: list[float]


EngineOutput = TokenOutput | FinishOutput | RestartOutput | ScoreOutput | BaseException


class OutputQueue:
    """A call's outputs. It is unbounded, so a slow reader blocks nobody; `max_tokens` limits its size."""

    def __init__(self, *, streamed: bool = True) -> None:
        """Unless `streamed`, tokens do not wake the reader, who would compete with the engine for the GIL."""
        self._streamed = streamed
        self.items: deque[EngineOutput] = deque()
        self._lock = threading.Lock()
        self._waiter: Future[None] | None = None

    def put(self, output: EngineOutput) -> None:
        with self._lock:
            self.items.append(output)
            if isinstance(output, TokenOutput) and not self._streamed:
                return
            waiter, self._waiter = self._waiter, None
        if waiter is not None:
            waiter.set_result(None)

    def not_empty(self) -> Future[None]:
        """Completes when there is an output to read."""
        waiter: Future[None] = Future()
        with self._lock:
            if self.items:
                waiter.set_result(None)
            else:
                self._waiter = waiter
        return waiter
