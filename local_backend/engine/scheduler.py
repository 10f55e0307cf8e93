"""Continuous batching: decide what each step computes.

A sequence is its tokens and how many of them are in the KV cache. The rest is the work to do, so chunked
prefill, decode and jump-forward tokens are all the same to the scheduler.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool, BlockTable

_PREFILL_SHARE = 3


@dataclass(eq=False)
class Sequence:
    """What the scheduler and the runners know of a request."""

    tokens: list[int]
    block_table: BlockTable = field(default_factory=BlockTable)
    num_computed: int = 0
    num_cached_tokens: int | None = None
    """How many of the prompt's tokens were prefix cache hits."""
    past_key_values: Any = None
    """transformers' own KV cache, under `SequentialRunner`."""
    finished: bool = False
    """Finished, or cancelled from any thread. The scheduler drops it."""

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed


class DraftTokens(NamedTuple):
    """A draft token for speculative decoding, and the tokens that the constraint would force after it."""

    tokens: list[int]
    kind: Hashable = None


class TokenSpan(NamedTuple):
    """A sequence's share of one step: `sequence.tokens[start:end]`, and then the drafts."""

    sequence: Sequence
    start: int
    end: int
    drafts: tuple[DraftTokens, ...] = ()

    @property
    def draft_end(self) -> int:
        return self.end + sum(len(draft.tokens) for draft in self.drafts) if self.drafts else self.end

    @property
    def num_tokens(self) -> int:
        return self.draft_end - self.start

    @property
    def blocks(self) -> list[int]:
        return self.sequence.block_table.blocks

    @property
    def tokens(self) -> list[int]:
        drafted = [token for draft in self.drafts for token in draft.tokens]
        return self.sequence.tokens[self.start : self.end] + drafted

    @property
    def sample_offsets(self) -> list[int]:
        """The offsets in `tokens` whose logits are sampled from."""
        if not self.is_last_chunk:
            return []
        sizes = [len(draft.tokens) for draft in self.drafts]
        return list(itertools.accumulate(sizes, initial=self.end - self.start - 1))

    @property
    def is_last_chunk(self) -> bool:
        return self.end == len(self.sequence.tokens)


_S = TypeVar("_S", bound=Sequence)


@dataclass(eq=False)
class Scheduler(Generic[_S]):
    """Admits, batches and preempts sequences. None is longer than the pool, so the oldest can always run."""

    pool: BlockPool
    max_batch: int
    max_step_tokens: int
    long_rope_threshold: float = math.inf
    """A sequence that grows past it changes its position encoding, and is recomputed."""
    step_overhead: int | None = None
    """The fixed cost of a step, in tokens. By default, prefill is not held back for it."""
    copy_block: Callable[[int, int], None] | None = None
    """With it, a cached prefix is reused to its last token, and not only to its last full block."""
    waiting: deque[_S] = field(default_factory=deque)
    running: list[_S] = field(default_factory=list)
    _scan_credit: int = 0

    def schedule(self) -> list[tuple[_S, TokenSpan]]:
        self.remove_finished()
        if self._allocate_running():
            self._admit()
        scheduled, budget = [], self._token_budget()
        # Decode before prefill, so that a long prompt slows running streams and does not stop them.
        order = sorted(self.running, key=lambda s: (min(s.num_pending, BLOCK_SIZE), s.block_table.long_rope))
        for sequence in order:
            start, count = sequence.num_computed, min(sequence.num_pending, budget)
            if count > 0:
                scheduled.append((sequence, TokenSpan(sequence, start, start + count)))
                budget -= count
        return scheduled

    def allocate_drafts(self, span: TokenSpan) -> bool:
        """Drafts get no block that a sequence may soon need, and never cross the LongRoPE threshold."""
        crosses = span.end <= self.long_rope_threshold < span.draft_end
        is_tight = self.pool.num_free_blocks <= len(self.running)
        return not crosses and not is_tight and self.pool.allocate(span.sequence.block_table, span.draft_end)

    def mark_computed(self, span: TokenSpan) -> None:
        """`span` holds only the accepted drafts."""
        sequence = span.sequence
        sequence.num_computed = span.draft_end
        self.pool.cache_full_blocks(sequence.block_table, sequence.tokens, span.draft_end)

    def remove(self, sequence: _S) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.pool.free(sequence.block_table)
        sequence.num_computed, sequence.past_key_values = 0, None

    def remove_finished(self) -> None:
        """A longer queue is scanned less often, so that its length adds nothing to a step."""
        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self.remove(sequence)
        self._scan_credit += self.max_batch
        if self._scan_credit >= len(self.waiting):
            self._scan_credit = 0
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.finished)

    def _token_budget(self) -> int:
        """While sequences decode, prefill may make a step only a few times as long."""
        decoding = sum(s.num_pending for s in self.running if s.num_pending <= BLOCK_SIZE and s.num_computed)
        if not decoding or self.step_overhead is None:
            return self.max_step_tokens
        return min(self.max_step_tokens, decoding + _PREFILL_SHARE * (self.step_overhead + decoding))

    def _needs_long_rope(self, sequence: _S) -> bool:
        return len(sequence.tokens) > self.long_rope_threshold

    def _start_from(self, sequence: _S, table: BlockTable, copied: int = 0) -> None:
        sequence.block_table, sequence.past_key_values = table, None
        sequence.num_computed = table.num_cached * BLOCK_SIZE + copied
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed

    def _allocate_running(self) -> bool:
        """Give running sequences their blocks, preempting the newest. Returns whether none was preempted."""
        fitted, position = True, 0
        while position < len(self.running):
            sequence = self.running[position]
            if self._needs_long_rope(sequence) and not sequence.block_table.long_rope:
                self.pool.free(sequence.block_table)
                self._start_from(sequence, self.pool.match_prefix(sequence.tokens, long_rope=True))
            if self.pool.allocate(sequence.block_table, len(sequence.tokens)):
                position += 1
            else:
                preempted, fitted = self.running[-1], False
                self.remove(preempted)
                self.waiting.appendleft(preempted)
        return fitted

    def _admit(self) -> None:
        pool, load = self.pool, sum(sequence.num_pending for sequence in self.running)
        in_progress = {sequence.block_table.next_block_key(sequence.tokens) for sequence in self.running}
        for sequence in list(itertools.islice(self.waiting, self.max_batch)):
            if len(self.running) >= self.max_batch or load >= self.max_step_tokens:
                return
            if sequence.finished:
                self.waiting.remove(sequence)
                continue
            table = pool.match_prefix(sequence.tokens, long_rope=self._needs_long_rope(sequence))
            key = table.next_block_key(sequence.tokens[:-1]) if pool.prefix_caching else None
            if key is not None and key in in_progress:  # a running sequence is about to cache that block
                pool.free(table)
                continue
            common, source = pool.match_partial_block(table, sequence.tokens) if self.copy_block else (0, 0)
            if not pool.allocate(table, len(sequence.tokens)):
                pool.free(table)
                return
            if common and self.copy_block:  # if just evicted, it has not yet been overwritten
                self.copy_block(source, table.blocks[table.num_cached])
            self._start_from(sequence, table, common)
            self.waiting.remove(sequence)
            self.running.append(sequence)
            in_progress.add(key)
            load += sequence.num_pending
