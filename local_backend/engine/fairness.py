"""Which calls are large beside the others, and how much of a step those get.

A call is large if it is wide (it has many choices) or long. Size is relative, so a lone call or a batch of
like calls has no large one, and nothing is held back.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from local_backend.engine.sequence import Sequence

# What may be added to a step, as a multiple of its cost without.
PREFILL_SHARE = 3
_MIN_LARGE_SHARE = 0.35
_LARGE_RATIO = 4  # to the smallest call


@dataclass(eq=False)
class ChoiceGroup:
    """What the sequences of one call have in common."""

    size: int = 1


class FairShare:
    """One step's view of the sequences that run or are next in the queue."""

    def __init__(self, sequences: list[Sequence], max_batch: int, min_long: int, step_overhead: int) -> None:
        lengths = {sequence.group: len(sequence.tokens) for sequence in sequences}
        self._wide = _LARGE_RATIO * min((group.size for group in lengths), default=1)
        narrow = {group: length for group, length in lengths.items() if group.size <= self._wide}
        self._long = max(min_long, _LARGE_RATIO * min(narrow.values(), default=0))
        num_large = len(lengths) - sum(length <= self._long for length in narrow.values())
        self.large_share = max(_MIN_LARGE_SHARE, PREFILL_SHARE * num_large / max(1, len(lengths)))
        """What the large calls may add to a step. The more of them there are, the more ordinary they are."""
        self.max_choices = max_batch
        """How many choices of a wide call may run."""
        if num_wide := len(lengths) - len(narrow):
            taken = sum(group.size for group in narrow)
            extra = int(self.large_share * (step_overhead + taken + num_wide))
            self.max_choices = max(1, min(num_wide + extra, max_batch - taken) // num_wide)

    def is_wide(self, sequence: Sequence) -> bool:
        return sequence.group.size > self._wide

    def is_large(self, sequence: Sequence) -> bool:
        return sequence.group.size > self._wide or len(sequence.tokens) > self._long
