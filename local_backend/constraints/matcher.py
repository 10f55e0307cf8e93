"""Follow a compiled grammar token by token: here while its steps are short, and otherwise in a worker.

Most of llguidance's calls hold the GIL, and copies of a matcher share one lexer, with its lock and its
failures. So another thread would not help. Once a grammar's steps prove slow, or one fails, the grammar is
retired from this process, and each of its replies goes on in a worker from the tokens that it has accepted.
"""

import contextlib
import functools
import math
import re
import time
import uuid
import weakref
from collections.abc import Iterator

import llguidance
import numpy as np

from hfclient.limits import Limit
from hfclient.structured.grammar.lark import NO_FORCING
from local_backend.constraints import native
from local_backend.constraints.base import ForcedTokens, StepDeferred, TokenConstraint, TokenMask
from local_backend.constraints.sources import LarkSource
from local_backend.constraints.worker import WorkerGrammar, WorkerStep
from local_backend.tensors import Bitmask, BoolMask

_WORKER_MASK_SECONDS = 0.1
SLOW_MASKS = Limit(
    5,
    f"seconds of CPU time for one answer, beyond {_WORKER_MASK_SECONDS} s for each token",
    "Make the grammar less ambiguous, and its patterns simpler.",
)

# llguidance cannot roll back these options, or a token that was matched by its id.
_NOT_REWINDABLE = re.compile(r"\b(stop|max_tokens|suffix)\s*=|<\[")
# CPU time: what a mask may take on average, and how far a grammar may get ahead of that.
_MASK_SECONDS, _BURST_SECONDS = 0.01, 0.2
_MAX_COPIED = 128 << 20  # characters; each copy of a matcher holds the grammar's text
_MAX_DRAFT_TOKENS = 256
_MAX_FORCED_BYTES = 16_000  # that the engine's thread encodes at once
_SUBJECT = "The grammar"


class CompiledGrammar:
    """A grammar, and what all of its replies share."""

    def __init__(
        self,
        source: LarkSource,
        matcher: llguidance.LLMatcher | None,
        in_worker: WorkerGrammar,
        vocab_size: int,
        compile_seconds: float,
        *,
        is_json: bool,
    ) -> None:
        self.matcher = matcher
        """At the start of a reply. `None` if the grammar runs only in a worker."""
        self.in_worker = in_worker
        self.source = source
        self.vocab_size = vocab_size
        self.is_json = is_json
        self.forces = not source.lark.startswith(NO_FORCING)
        self.can_rewind = is_json or not _NOT_REWINDABLE.search(source.lark)
        self.cost = compile_seconds + len(source.lark) / 10_000_000
        """In seconds of work, which stand for the memory that it holds. Slower steps add to it."""
        self.retired_at = math.inf
        self._debt = 0.0
        self._holders = weakref.WeakSet[GrammarConstraint]()

    def retire(self) -> None:
        self.matcher, self.retired_at = None, time.monotonic()

    def copy_for(self, holder: "GrammarConstraint") -> llguidance.LLMatcher | None:
        matcher = self.matcher
        if matcher is None or len(self._holders) * len(self.source.lark) > _MAX_COPIED:
            return None
        self._holders.add(holder)
        return matcher.deep_copy()

    def charge(self, started: float, allowance: float = 0.0) -> None:
        """Count this thread's CPU time since `started`."""
        seconds = time.thread_time() - started
        self._debt = max(0.0, self._debt + seconds - allowance)
        self.cost += max(0.0, seconds - _MASK_SECONDS / 10)
        if self._debt > _BURST_SECONDS:
            self.retire()


class GrammarConstraint(TokenConstraint):
    """One reply under a grammar, which gives the forced tokens and the masks."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._matcher = grammar.copy_for(self)
        self._id = uuid.uuid4().hex
        self._accepted: list[int] = []
        self._num_consumed = 0
        """How many of those the matcher has. It gets the rest in one call, when it is next needed."""
        self._num_drafts = 0
        self._worker_debt = 0.0
        self._worker_step: WorkerStep | None = None
        self.vocab_size = grammar.vocab_size
        self.is_json = grammar.is_json
        self.can_rewind = grammar.can_rewind and self._matcher is not None

    def next_step(self) -> ForcedTokens | TokenMask | None:
        if (matcher := self._usable_matcher()) is not None:
            started = time.thread_time()
            is_stopped = matcher.is_stopped()
            forced = [] if is_stopped else self._forced_tokens(matcher)
            self._grammar.charge(started)
            if forced is not None and not matcher.is_error():
                return None if is_stopped else ForcedTokens(forced) if forced else _LazyMask(self)
            self._retire(matcher)
        step = self._step_from_worker()
        if step.forced:
            return ForcedTokens(step.forced)
        return None if step.bitmask is None else _LazyMask(self)

    def accept_token(self, token: int) -> None:
        self._accepted.append(token)
        self._worker_step = None

    def bitmask(self) -> Bitmask:
        size = -(-self.vocab_size // 8)
        if self._num_drafts:
            words = self._drafting.compute_bitmask()
            # A failure is not an error unless the draft is accepted.
            return (
                np.zeros(size, np.uint8)
                if self._drafting.is_error()
                else np.frombuffer(words, np.uint8, size)
            )
        if (matcher := self._usable_matcher()) is not None:
            started = time.thread_time()
            words = matcher.compute_bitmask()
            self._grammar.charge(started, _MASK_SECONDS)
            if not matcher.is_error():
                return np.frombuffer(words, np.uint8, size)
            self._retire(matcher)
        step = self._step_from_worker()
        if step.bitmask is not None:
            return np.frombuffer(step.bitmask, np.uint8, size)
        # Under its higher limits, the worker may find forced text where this process gave up.
        return np.packbits(np.arange(self.vocab_size) == step.forced[0], bitorder="little")

    def is_accepting(self) -> bool:
        """Whether the reply may end here. It may wait for a worker."""
        if (matcher := self._usable_matcher()) is not None:
            if not matcher.is_error():
                return matcher.is_accepting()
            if native.is_mismatch(matcher.get_error()):
                return False
        return self._grammar.in_worker.step(self._id, self._accepted, _SUBJECT, is_final=True).is_accepting

    @contextlib.contextmanager
    def lookahead(self) -> Iterator[None]:
        if self._num_consumed < len(self._accepted):
            self._usable_matcher()
        started = time.thread_time()
        try:
            yield
        finally:
            num_drafts, self._num_drafts = self._num_drafts, 0
            if num_drafts and not self._drafting.rollback(num_drafts):
                # A failed matcher cannot roll back, so it is rebuilt from the accepted tokens.
                self._matcher, self.can_rewind = self._grammar.copy_for(self), False
                if self._matcher is not None:
                    self._matcher.consume_tokens(self._accepted)
            if num_drafts:
                self._grammar.charge(started, _MASK_SECONDS * min(num_drafts, 8))

    def allows(self, token: int) -> bool:
        return self._may_draft and self._drafting.validate_tokens([token]) == 1

    def accept_draft(self, token: int) -> list[int] | None:
        matcher, taken = self._drafting, list[int]()
        tokens: list[int] | None = [token]
        while tokens:
            taken += tokens
            if len(taken) > _MAX_DRAFT_TOKENS:
                return None
            self._num_drafts += len(tokens)
            if not matcher.consume_tokens(tokens) or matcher.is_stopped():
                return None
            tokens = self._forced_tokens(matcher)
        return None if tokens is None else taken[1:]

    def replay_draft(self, tokens: list[int]) -> None:
        self._num_drafts += len(tokens)
        self._drafting.consume_tokens(tokens)

    def forced_bytes(self) -> bytes:
        return self._drafting.compute_ff_bytes() if self._may_draft else b""

    @property
    def _may_draft(self) -> bool:
        return self._matcher is not None and self._grammar.matcher is not None

    @property
    def _drafting(self) -> llguidance.LLMatcher:
        assert self._matcher is not None, "a reply in the worker has no drafts"
        return self._matcher

    def _forced_tokens(self, matcher: llguidance.LLMatcher) -> list[int] | None:
        """`None` if the text is too long to be worth encoding."""
        if not self._grammar.forces:
            return []
        size = len(matcher.compute_ff_bytes())
        if not size:
            return []
        return None if size > _MAX_FORCED_BYTES else matcher.compute_ff_tokens()

    def _usable_matcher(self) -> llguidance.LLMatcher | None:
        if self._grammar.matcher is None:
            self._matcher, self.can_rewind = None, False
        elif self._matcher is not None and (tokens := self._accepted[self._num_consumed :]):
            started, self._num_consumed = time.thread_time(), len(self._accepted)
            self._matcher.consume_tokens(tokens)  # a failure is kept, and the caller finds it
            self._grammar.charge(started, len(tokens) * _MASK_SECONDS / 20)
            return self._usable_matcher()  # since that may have retired the grammar
        return self._matcher

    def _retire(self, failed: llguidance.LLMatcher) -> None:
        """The worker decides whether the reply is at fault: its limits are higher, and its lexer is fresh."""
        if "NoExtension" in (problem := failed.get_error()):
            raise native.step_error(problem, _SUBJECT)
        self._grammar.retire()
        self._matcher, self.can_rewind = None, False

    def _step_from_worker(self) -> WorkerStep:
        if self._worker_step is None:
            raise StepDeferred(self._ask_worker)
        return self._worker_step

    def _ask_worker(self) -> None:
        step = self._grammar.in_worker.step(self._id, self._accepted, _SUBJECT)
        self._worker_debt = max(0.0, self._worker_debt + step.mask_seconds - _WORKER_MASK_SECONDS)
        SLOW_MASKS.check(math.ceil(self._worker_debt), _SUBJECT)
        self._worker_step = step


class _LazyMask(TokenMask):
    """A grammar's mask, computed on first use: on a GPU, that is while the model runs."""

    def __init__(self, constraint: GrammarConstraint) -> None:
        self._constraint = constraint

    @functools.cached_property
    def bitmask(self) -> Bitmask:
        return self._constraint.bitmask()

    @functools.cached_property
    def allowed(self) -> BoolMask:  # type: ignore[override]
        return np.unpackbits(self.bitmask, count=self._constraint.vocab_size, bitorder="little").view(bool)
