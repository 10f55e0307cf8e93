"""What the scheduler and the runners know of a request, and its share of a step.

A sequence is its tokens and how many of them are in the KV cache. The rest is the work to do, so chunked
prefill, decode and jump-forward tokens are all the same.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from local_backend.engine.block_pool import BlockTable, PromptImage
from local_backend.engine.fairness import ChoiceGroup


class InFlightToken(NamedTuple):
    """A sampled token that the host has not read yet: `sampled[row]`, on the device."""

    sampled: Any
    row: int


@dataclass(eq=False)
class Sequence:
    """What the scheduler and the runners know of a request."""

    tokens: list[int]
    block_table: BlockTable = field(default_factory=BlockTable)
    num_computed: int = 0
    num_cached_tokens: int | None = None
    """How many of the prompt's tokens were prefix cache hits."""
    past_key_values: Any = None
    """What a runner keeps of it outside the blocks. It is set to `None` whenever it may be stale."""
    finished: bool = False
    """Finished, or cancelled from any thread. The scheduler drops it."""
    ready: bool = True
    """If not, it keeps its place and its blocks, and sits out steps."""
    group: ChoiceGroup = field(default_factory=ChoiceGroup)
    images: tuple[PromptImage, ...] = ()
    in_flight: InFlightToken | None = None
    """It follows `tokens`, and is scheduled like them."""

    @property
    def length(self) -> int:
        return len(self.tokens) if self.in_flight is None else len(self.tokens) + 1

    @property
    def num_pending(self) -> int:
        return self.length - self.num_computed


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
        return (self.draft_end if self.drafts else self.end) - self.start

    @property
    def blocks(self) -> list[int]:
        return self.sequence.block_table.blocks

    @property
    def tokens(self) -> list[int]:
        """A token in flight is `~row`, which is negative, for the device to fill in."""
        sequence = self.sequence
        tokens = sequence.tokens[self.start : self.end]
        if sequence.in_flight is not None and self.end > len(sequence.tokens):
            tokens.append(~sequence.in_flight.row)
        for draft in self.drafts:
            tokens += draft.tokens
        return tokens

    @property
    def sample_offsets(self) -> list[int]:
        """The offsets in `tokens` whose logits are sampled from."""
        if self.end != self.sequence.length:
            return []
        offsets = [self.end - self.start - 1]
        for draft in self.drafts:
            offsets.append(offsets[-1] + len(draft.tokens))
        return offsets

    @property
    def num_sampled(self) -> int:
        sequence, _, end, drafts = self
        return 1 + len(drafts) if end == sequence.length else 0

    @property
    def is_last_chunk(self) -> bool:
        return self.end == self.sequence.length
