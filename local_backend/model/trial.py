"""A short test of a runner against the model's ordinary forward pass."""

import math
from typing import Any

import torch

from hfclient.errors import Unsupported
from local_backend.engine.cache import PAGE_SIZE, Lease
from local_backend.engine.scheduler import Sequence, Span
from local_backend.model.runner import Runner

_LONG, _SHORT = 21, 9
CACHE_TOKENS = 3 * PAGE_SIZE


class Trial:
    """Two sequences, and what the ordinary forward pass makes of them."""

    def __init__(self, model: Any) -> None:
        self._model = model
        width = model.config.get_text_config().vocab_size
        ids = [(7 * step + 11) % width for step in range(_LONG + _SHORT)]
        self.long, self.short = ids[:_LONG], ids[_LONG:]
        self.expected = [self._ordinary(tokens)[-1] for tokens in (self.short, self.long)]
        if not all(logits.isfinite().all() for logits in self.expected):
            raise Unsupported(
                f"The logits of {type(model).__name__} are not numbers.",
                hint='Try LocalOptions(dtype="float32"), and check that the weights are intact.',
            )

    def _ordinary(self, tokens: list[int]) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._model.device)
        logits: torch.Tensor = self._model(input_ids=ids, use_cache=False).logits[0].float()
        return logits

    def _gap(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        """The distance between two sets of logits, where rounding explains up to 1."""
        dtype = self._model.dtype
        # Against their spread, since a large common offset would hide a real difference.
        spread = (theirs - theirs.mean()).norm() * (1e-3 if dtype == torch.float32 else 0.1)
        allowed = spread + 2 * torch.finfo(dtype).eps * theirs.norm() + 1e-9
        return float(((ours - theirs).norm() / allowed).nan_to_num(math.inf))

    def is_causal(self) -> bool:
        """Whether the first token's logits are the same whatever follows it."""
        first, second = (self._ordinary([self.long[0], *rest[:8]])[0] for rest in (self.short, self.long[1:]))
        return self._gap(first, second) <= 1

    def gap(self, runner: Runner) -> float:
        """Runs both sequences by turns, each in two pieces."""
        long, short = Sequence(self.long, lease=Lease([2, 0])), Sequence(self.short, lease=Lease([1]))
        if not runner.shares_pages and runner.short_length >= _LONG:
            long.tokens, short.tokens = self.long[:-1], self.short[:-4]  # as prompts, so that caches are made
        runner.forward([Span(long, 0, _LONG - 1), Span(short, 0, _SHORT - 4)])
        long.tokens, short.tokens = self.long, self.short
        states = runner.forward([Span(short, _SHORT - 4, _SHORT), Span(long, _LONG - 1, _LONG)])
        pairs = list(zip(runner.logits(states), self.expected, strict=True))
        if runner.narrows:
            some = torch.arange(1, min(256, len(self.expected[0])), 2, device=states.device)
            pairs.append((runner.logits(states, some)[0], self.expected[0][some]))
        return max(self._gap(ours, theirs) for ours, theirs in pairs)

    def check(self, runner: Runner) -> None:
        if self.gap(runner) > 1:
            raise ArithmeticError("its logits differ from those of the ordinary forward pass")
