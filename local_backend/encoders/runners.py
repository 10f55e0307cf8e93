"""Forward passes of an encoder, and the self-check that chooses among them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch

from local_backend.encoders import packed_bert
from local_backend.encoders.inputs import EncoderInput
from local_backend.encoders.pooling import Pooling
from local_backend.kernels.fallback import fast_path

Runner: TypeAlias = Callable[[Sequence[EncoderInput]], torch.Tensor]
"""Takes inputs in order of length, longest first. Gives a row for each: its pooled vector or its logit."""

_LEAST_FILLED = 0.8  # of a padded row
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}  # of the largest output


@dataclass(frozen=True)
class StockRunner:
    """transformers' own forward pass: on each input alone, or with `pad_id` on batches of like length."""

    model: Any
    pooling: Pooling | None
    pad_id: int | None = None

    def __call__(self, inputs: Sequence[EncoderInput]) -> torch.Tensor:
        return torch.cat([self._forward(batch) for batch in self._batches(inputs)])

    def _batches(self, inputs: Sequence[EncoderInput]) -> Iterator[Sequence[EncoderInput]]:
        start = 0
        for end in range(1, len(inputs) + 1):
            is_last = end == len(inputs) or self.pad_id is None
            if is_last or len(inputs[end].ids) < _LEAST_FILLED * len(inputs[start].ids):
                yield inputs[start:end]
                start = end

    def _forward(self, batch: Sequence[EncoderInput]) -> torch.Tensor:
        shape, lengths = (len(batch), len(batch[0].ids)), [len(one.ids) for one in batch]
        mask = np.arange(shape[1]) < np.array(lengths)[:, None]
        arrays = {"input_ids": np.full(shape, self.pad_id or 0), "attention_mask": mask}
        arrays["input_ids"][mask] = np.concatenate([one.ids for one in batch])
        if types := [one.types for one in batch if one.types is not None]:
            arrays["token_type_ids"] = np.zeros(shape, np.int64)
            arrays["token_type_ids"][mask] = np.concatenate(types)
        tensors = {
            name: torch.from_numpy(one).to(self.model.device, torch.long) for name, one in arrays.items()
        }
        output = self.model(**tensors, return_dict=True)
        if self.pooling is None:
            logits: torch.Tensor = output.logits
            return logits.float()
        states = output.last_hidden_state
        return torch.stack([self.pooling(row[:length]) for row, length in zip(states, lengths, strict=True)])


def choose_runner(plain: StockRunner, pad_id: int, samples: Sequence[EncoderInput]) -> Runner:
    """The fastest that gives what `plain` does for the samples."""
    model, expected = plain.model, plain(samples)

    def verified(runner: Runner) -> Runner:
        error, scale = (runner(samples) - expected).abs().max(), expected.abs().max().clamp(min=1)
        if not error <= _TOLERANCES[model.dtype] * scale:  # so that NaN fails
            raise ArithmeticError(f"its outputs differ from the ordinary forward pass by {error:.2g}")
        return runner

    if packed_bert.supports(model):
        with fast_path("packed batches"):
            return verified(packed_bert.PackedBert(model, plain.pooling))
    with fast_path("padded batches"):
        return verified(replace(plain, pad_id=pad_id))
    return plain
