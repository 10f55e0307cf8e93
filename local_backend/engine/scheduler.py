"""Continuous batching: decide what each step computes.

Calls are served in order, except that small ones do not wait for large ones (see `fairness.py`). A large
sequence gives way in the queue, in slots, in blocks and in a step's tokens, but always gets some of each.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from local_backend.engine.block_pool import BLOCK_SIZE, BlockPool, BlockTable
from local_backend.engine.fairness import PREFILL_SHARE, ChoiceGroup, FairShare
from local_backend.engine.sequence import Sequence, TokenSpan

_ATTENTION_PARITY = 4096  # about the position at which a token's attention costs as much as its weights


class SnapshotStore(Protocol):
    """A recurrent model's state at the ends of cached prefixes, by prefix id.

    A snapshot is taken where a second prompt leaves a cached prefix, so the third is the first to gain.
    """

    def has_snapshot(self, prefix_id: int) -> bool: ...

    def load_snapshot(self, prefix_id: int) -> object:
        """The `past_key_values` of a sequence that starts there."""

    def save_snapshot(self, prefix_id: int, sequence: Sequence) -> None: ...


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
    snapshots: SnapshotStore | None = None
    waiting: deque[_S] = field(default_factory=deque)
    """The next sequence of each call that has any waiting."""
    running: list[_S] = field(default_factory=list)
    """Those that hold blocks, the oldest first."""
    _siblings: dict[ChoiceGroup, deque[_S]] = field(default_factory=dict)
    """For each call in `waiting`, its other waiting sequences."""
    _scan_credit: int = 0

    def __post_init__(self) -> None:
        self._share = self._fair_share()

    @property
    def sequences(self) -> list[_S]:
        return [*self.running, *self.waiting, *itertools.chain.from_iterable(self._siblings.values())]

    def add(self, sequence: _S, *, first: bool = False) -> None:
        queue = self._siblings.get(sequence.group, self.waiting)
        if sequence.group.size > 1:
            self._siblings.setdefault(sequence.group, deque())
        queue.insert(0 if first else len(queue), sequence)

    def schedule(self) -> list[tuple[_S, TokenSpan]]:
        self.remove_finished()
        if (scheduled := self._schedule_decode()) is not None:
            return scheduled
        self._share = self._fair_share()
        if self._allocate_running() and self.waiting:
            self._admit()
        counts = self._share_tokens([sequence for sequence in self._active() if sequence.ready])
        return [(one, self._span(one, count)) for one, count in counts]

    def _span(self, sequence: _S, count: int) -> TokenSpan:
        start, branch = sequence.num_computed, sequence.block_table.branch
        return TokenSpan(sequence, start, min(start + count, branch[0]) if branch else start + count)

    def _schedule_decode(self) -> list[tuple[_S, TokenSpan]] | None:
        """The common step, in which nobody enters or gives way, and there is nothing to share out."""
        free_slots = self.max_batch - len(self.running)
        if free_slots < 0 or (free_slots and self.waiting) or self.long_rope_threshold < math.inf:
            return None
        scheduled, num_tokens = [], 0
        for sequence in self.running:
            start, end, table = sequence.num_computed, sequence.length, sequence.block_table
            if not start or end - start > BLOCK_SIZE or sequence.group.size > 1 or table.branch:
                return None
            if end > len(table.blocks) * BLOCK_SIZE and not self.pool.allocate(table, end):
                return None
            if sequence.ready and end > start:
                scheduled.append((sequence, TokenSpan(sequence, start, end)))
                num_tokens += end - start
        return scheduled if num_tokens <= self.max_step_tokens else None

    def may_draft(self, sequence: _S) -> bool:
        return not self._share.is_wide(sequence)

    def allocate_drafts(self, span: TokenSpan) -> bool:
        """Drafts get no block that a sequence may soon need, and never cross the LongRoPE threshold."""
        crosses = span.end <= self.long_rope_threshold < span.draft_end
        is_tight = self.pool.num_free_blocks <= len(self.running)
        return not crosses and not is_tight and self.pool.allocate(span.sequence.block_table, span.draft_end)

    def mark_computed(self, span: TokenSpan) -> None:
        """`span` holds only the accepted drafts."""
        sequence, table = span.sequence, span.sequence.block_table
        sequence.num_computed = end = span.draft_end if span.drafts else span.end
        if end // BLOCK_SIZE > table.num_cached:
            self.pool.cache_full_blocks(table, sequence.tokens, end)
        if table.branch and end == table.branch[0] and self.snapshots:
            table.branch = None
            self.snapshots.save_snapshot(table.prefix_id, sequence)

    def remove(self, sequence: _S) -> None:
        self.running.remove(sequence)
        self.pool.free(sequence.block_table)
        sequence.num_computed, sequence.past_key_values = 0, None

    def remove_finished(self) -> None:
        """A longer queue is scanned less often, so that its length adds nothing to a step."""
        for sequence in [sequence for sequence in self.running if sequence.finished]:
            self.remove(sequence)
        self._scan_credit += self.max_batch
        if self._scan_credit >= len(self.waiting):
            self._scan_credit = 0
            heads = (self._next_sibling(one) if one.finished else one for one in self.waiting)
            self.waiting = deque(one for one in heads if one is not None)

    def _next_sibling(self, sequence: _S) -> _S | None:
        """The sequence that takes the place of this one in `waiting`."""
        siblings = self._siblings.get(sequence.group)
        while siblings:
            if not (sibling := siblings.popleft()).finished:
                return sibling
        self._siblings.pop(sequence.group, None)
        return None

    def _fair_share(self) -> FairShare:
        sequences: list[Sequence] = [*self.running, *itertools.islice(self.waiting, self.max_batch)]
        return FairShare(sequences, self.max_batch, self.max_step_tokens, self.step_overhead or 0)

    def _active(self) -> list[_S]:
        """The running sequences that have a slot. A wide call's further choices pause, with their blocks."""
        share, active, counts = self._share, [], Counter[ChoiceGroup]()
        for sequence in self.running:
            if share.is_wide(sequence):
                counts[sequence.group] += 1
                if counts[sequence.group] > share.max_choices:
                    continue
            active.append(sequence)
        return active[: self.max_batch]

    def _share_tokens(self, sequences: list[_S]) -> list[tuple[_S, int]]:
        """Decode comes before prefill, so that a long prompt slows running streams and does not stop them."""
        order = sorted(sequences, key=lambda s: (min(s.num_pending, BLOCK_SIZE), s.block_table.long_rope))
        large = list(filter(self._gives_way, order)) if not all(map(self._share.is_large, order)) else []
        others = [one for one in order if one not in large]
        decoding = sum(s.num_pending for s in others if s.num_pending <= BLOCK_SIZE and s.num_computed)
        budget = self.max_step_tokens
        base_cost = budget if self.step_overhead is None else self.step_overhead + decoding
        if decoding:
            budget = min(budget, decoding + PREFILL_SHARE * base_cost)
        # Set aside first, or a steady flow of short prompts would starve the long ones.
        spare = max(budget // 2, budget - sum(one.num_pending for one in others))
        allowance = min(self._share.large_share * base_cost, spare)
        counts: dict[_S, int] = {}
        for sequence in large:
            if allowance > 0:
                cost = 1 + sequence.num_computed / _ATTENTION_PARITY
                counts[sequence] = min(sequence.num_pending, math.ceil(allowance / cost))
                allowance -= counts[sequence] * cost
        budget -= sum(counts.values())
        for sequence in others:
            if budget > 0:
                counts[sequence] = min(sequence.num_pending, budget)
                budget -= counts[sequence]
        return [(sequence, counts[sequence]) for sequence in order if counts.get(sequence)]

    def _gives_way(self, sequence: _S) -> bool:
        """Whether it is large, and has more to compute than a step of decoding."""
        if self._share.is_wide(sequence):
            return sequence.num_pending > 1
        return sequence.num_pending > BLOCK_SIZE and self._share.is_large(sequence)

    def _needs_long_rope(self, sequence: _S) -> bool:
        return len(sequence.tokens) > self.long_rope_threshold

    def _match_prefix(self, sequence: _S) -> BlockTable:
        return self.pool.match_prefix(
            sequence.tokens,
            long_rope=self._needs_long_rope(sequence),
            images=sequence.images,
            has_snapshot=self.snapshots.has_snapshot if self.snapshots else None,
        )

    def _start_from(self, sequence: _S, table: BlockTable, copied: int = 0) -> None:
        sequence.block_table, sequence.past_key_values = table, None
        sequence.num_computed = table.num_cached * BLOCK_SIZE + copied
        if self.snapshots and table.num_cached:
            sequence.past_key_values = self.snapshots.load_snapshot(table.prefix_id)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed

    def _next_step_end(self, sequence: _S, start: int) -> int:
        return min(sequence.length, start + self.max_step_tokens)

    def _preempt(self, sequence: _S) -> None:
        self.remove(sequence)
        self.add(sequence, first=True)

    def _reclaim(self) -> bool:
        """Take some blocks from a large sequence, if it can make progress without them."""
        free = self.pool.num_free_blocks
        for sequence in filter(self._share.is_large, self.running):
            self.pool.free(sequence.block_table, keep=self._next_step_end(sequence, sequence.num_computed))
        if self.pool.num_free_blocks > free:
            return True
        wide = list(filter(self._share.is_wide, self.running))
        counts = Counter(sequence.group for sequence in wide)
        spare = [sequence for sequence in wide if counts[sequence.group] > 1]
        if spare:
            self._preempt(spare[-1])
        return bool(spare)

    def _allocate_running(self) -> bool:
        """Give running sequences their blocks, preempting the newest. Returns whether none was preempted."""
        count, position = len(self.running), 0
        while position < len(self.running):
            sequence = self.running[position]
            if self._needs_long_rope(sequence) and not sequence.block_table.long_rope:
                self.pool.free(sequence.block_table)
                self._start_from(sequence, self._match_prefix(sequence))
            if self.pool.allocate(sequence.block_table, self._next_step_end(sequence, sequence.num_computed)):
                position += 1
            elif self._reclaim():
                position = 0  # an earlier one may have left the list
            else:
                self._preempt(self.running[-1])
        return len(self.running) == count

    def _admit(self) -> None:
        pool, share, active = self.pool, self._share, self._active()
        choices = Counter(sequence.group for sequence in self.running)
        ready = [sequence for sequence in active if sequence.ready]
        in_progress = {sequence.block_table.next_block_key(sequence.tokens) for sequence in ready}
        load = sum(sequence.num_pending for sequence in ready if not share.is_large(sequence))
        large_load = sum(sequence.num_pending for sequence in ready) - load
        slots, large_may_enter = self.max_batch - len(active), True
        candidates = deque(itertools.islice(self.waiting, self.max_batch))
        while candidates and slots > 0 and load < self.max_step_tokens:
            sequence = candidates.popleft()
            if not sequence.finished:
                is_large = share.is_large(sequence)
                if is_large and (not large_may_enter or large_load >= self.max_step_tokens):
                    continue
                if choices[sequence.group] >= share.max_choices and share.is_wide(sequence):
                    continue
                table = self._match_prefix(sequence)
                key = table.next_block_key(sequence.tokens[:-1]) if pool.prefix_caching else None
                # A running sequence is about to cache that block, or what it needs of a recurrent state.
                awaits_block = key is not None and key in in_progress and not pool.is_cached(key)
                if awaits_block or self._awaits_snapshot(table):
                    pool.free(table)
                    continue
                if not self._start(sequence, table):
                    if not is_large:
                        return
                    large_may_enter = False
                    continue
                in_progress.add(key)
                choices[sequence.group] += 1
                slots -= 1
                if is_large:
                    large_load += sequence.num_pending
                else:
                    load += sequence.num_pending
            place = self.waiting.index(sequence)
            if (sibling := self._next_sibling(sequence)) is None:
                del self.waiting[place]
            else:
                self.waiting[place] = sibling
                candidates.appendleft(sibling)

    def _awaits_snapshot(self, table: BlockTable) -> bool:
        """Whether a running sequence will take its snapshot, or is still adding to its cached prefix."""
        return table.branch is not None and any(
            one.block_table.branch == table.branch
            or (one.block_table.prefix_id == table.branch[1] and one.num_pending >= BLOCK_SIZE)
            for one in self.running
            if one.ready
        )

    def _start(self, sequence: _S, table: BlockTable) -> bool:
        """Make it run from the cached prefix in `table`, if there are blocks for the rest."""
        pool, is_large = self.pool, self._share.is_large
        common, source = pool.match_partial_block(table, sequence.tokens) if self.copy_block else (0, 0)
        length = sequence.length
        if is_large(sequence) and not any(map(is_large, self.running)):
            # Small ones pass it in the queue, so it might never find all of its blocks free at once.
            pool.allocate(table, length)
            length = self._next_step_end(sequence, table.num_cached * BLOCK_SIZE + common)
        while not pool.allocate(table, length):
            if is_large(sequence) or not self._reclaim():
                pool.free(table)
                return False
        if common and self.copy_block:  # if just evicted, it has not yet been overwritten
            self.copy_block(source, table.blocks[table.num_cached])
        self._start_from(sequence, table, common)
        self.running.append(sequence)
        return True
