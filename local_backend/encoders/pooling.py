"""From the states of a text's tokens to its vector, as sentence-transformers' modules compute it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional


def _weighted_mean(states: torch.Tensor, start: int) -> torch.Tensor:
    weights = torch.arange(start + 1, start + len(states) + 1, device=states.device, dtype=states.dtype)
    return weights @ states / weights.sum()


POOLERS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "cls": lambda states, start: states[0],
    "max": lambda states, start: states.amax(0),
    "mean": lambda states, start: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, start: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, start: states[-1],
}
"""Each takes the states from position `start` on."""


class Pooling(NamedTuple):
    """The vectors of several modes are joined."""

    modes: tuple[str, ...]
    start: int = 0
    """The tokens before this are a prompt that is left out."""

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        kept = states[self.start :].float()
        return torch.cat([POOLERS[mode](kept, self.start) for mode in self.modes])


class Normalize(torch.nn.Module):
    """To length 1."""

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        return functional.normalize(vectors, dim=-1)


class Dense(torch.nn.Module):
    """Its parts have the names that their weights are saved under."""

    def __init__(
        self, inputs: int, outputs: int, has_bias: bool, activation: torch.nn.Module, has_residual: bool
    ) -> None:
        super().__init__()
        self.linear, self.activation_function = torch.nn.Linear(inputs, outputs, has_bias), activation
        self.residual: torch.nn.Module | None = None
        if has_residual:
            self.residual = (
                torch.nn.Identity() if inputs == outputs else torch.nn.Linear(inputs, outputs, False)
            )

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)
