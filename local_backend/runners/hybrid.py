"""Ragged batches for hybrid models: the paged KV cache, and a slot of recurrent state for each sequence.

A state cannot be rewound, so there are no drafts, and a cached prefix can be reused only up to a snapshot of
the state. Whenever a slot does not hold the state that a span starts from, it is rebuilt from the tokens.
"""

import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.recurrent import RecurrentStep, StateCache
from local_backend.loading.memory import is_out_of_memory
from local_backend.runners.mixers import RaggedMixers
from local_backend.runners.runner import RaggedRunner

_REBUILD_TOKENS = 256


@dataclass(eq=False)
class StateSlot:
    """A sequence's row of the state cache. Only `past_key_values` refers to it, so clearing that frees it."""

    index: int
    num_consumed: int = 0
    """The tokens that the state holds. At 0, the row's contents count for nothing."""


class StateSnapshot(NamedTuple):
    """A copy of a slot. As a sequence's `past_key_values`, it is what that sequence's slot starts from."""

    num_consumed: int
    rows: list[torch.Tensor]


@dataclass
class HybridRunner(RaggedRunner):
    """Runs a model that has recurrent layers. More than `max_sequences` at once take turns at the slots."""

    mixers: RaggedMixers
    max_sequences: int
    max_snapshots: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.prefix_caching = False
        self.state_cache = StateCache(self.max_sequences)
        self._slots = weakref.WeakValueDictionary[int, StateSlot]()
        self._snapshots = OrderedDict[int, StateSnapshot]()

    @property
    def num_free_slots(self) -> int:
        return self.max_sequences - len(self._slots)

    def has_snapshot(self, prefix_id: int) -> bool:
        return prefix_id in self._snapshots

    def load_snapshot(self, prefix_id: int) -> StateSnapshot:
        self._snapshots.move_to_end(prefix_id)
        return self._snapshots[prefix_id]

    def save_snapshot(self, prefix_id: int, sequence: Sequence) -> None:
        """The least recently used gives way."""
        slot = sequence.past_key_values
        if not (isinstance(slot, StateSlot) and self._holds(slot)):
            return
        if slot.num_consumed == sequence.num_computed:
            if len(self._snapshots) >= self.max_snapshots:
                self._snapshots.popitem(last=False)
            try:
                self._snapshots[prefix_id] = StateSnapshot(
                    slot.num_consumed, self.state_cache.read(slot.index)
                )
            except Exception as error:
                if not is_out_of_memory(error):
                    raise

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        size = self.max_sequences
        states = [self._forward_in_slots(spans[at : at + size]) for at in range(0, len(spans), size)]
        return states[0] if len(states) == 1 else torch.cat(states)

    def _forward_in_slots(self, spans: list[TokenSpan]) -> torch.Tensor:
        self._assign_slots(spans)
        for span in spans:
            if span.sequence.past_key_values.num_consumed != span.start:
                self._rebuild(span.sequence, span.start)
        return self._advance(spans)

    def _rebuild(self, sequence: Sequence, end: int) -> None:
        slot, size = sequence.past_key_values, min(end, _REBUILD_TOKENS)
        if slot.num_consumed > end:
            slot.num_consumed = 0
        while (start := slot.num_consumed) < end:
            try:
                self._advance([TokenSpan(sequence, start, min(end, start + size))])
            except Exception as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                size //= 2  # the engine can shrink only the passes that it schedules

    def _assign_slots(self, spans: list[TokenSpan]) -> None:
        """The lowest free slots, which keeps them dense. Then those that are cheapest to rebuild."""
        held, homeless = set[int](), []
        for span in spans:
            slot = span.sequence.past_key_values
            if isinstance(slot, StateSlot) and self._holds(slot):
                held.add(slot.index)
            else:
                homeless.append(span.sequence)
        free = (index for index in range(self.max_sequences) if index not in self._slots)
        for sequence in homeless:
            if (index := next(free, None)) is None:
                consumed = {index: slot.num_consumed for index, slot in self._slots.items()}
                idle = (index for index in range(self.max_sequences) if index not in held)
                index = min(idle, key=lambda index: consumed.get(index, 0))
            former, slot = sequence.past_key_values, StateSlot(index)
            sequence.past_key_values = self._slots[index] = slot
            if isinstance(former, StateSnapshot):
                self.state_cache.write(index, former.rows)
                slot.num_consumed = former.num_consumed
            held.add(index)

    def _holds(self, slot: StateSlot) -> bool:
        """Not if another sequence has taken its row."""
        return self._slots.get(slot.index) is slot

    def _advance(self, spans: list[TokenSpan]) -> torch.Tensor:
        """One forward pass, for spans that start where their slots end."""
        slots = [span.sequence.past_key_values for span in spans]
        indices, lengths = [slot.index for slot in slots], [span.end - span.start for span in spans]
        fresh = [slot.index for slot in slots if not slot.num_consumed]
        step = RecurrentStep(self.state_cache, indices, lengths, fresh, self.model.device)
        for slot in slots:  # if the pass fails, some layers will have moved on and others not
            slot.num_consumed = 0
        with self.mixers.running(step):
            states = super().forward(spans)
        for slot, span in zip(slots, spans, strict=True):
            slot.num_consumed = span.end
        return states
