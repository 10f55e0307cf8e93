"""16-bit weights under float32 arithmetic, on the CPU.

A small step is bound by reading the weights. Most are published in 16 bits, so this halves the reads
losslessly. Weights that need more bits are left alone.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch.nn import functional

_T = TypeVar("_T")

# bfloat16's very smallest numbers round in float16, by less than float32 arithmetic does.
_ROUNDING = 1e-7


class _FP16Linear:
    """A matrix product on weights that are prepacked in float16."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._matrix = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
        self._multiply = torch.ops.quantized.linear_dynamic_fp16.default

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        product: torch.Tensor = self._multiply(inputs, self._matrix)
        return product


class _FP16LinearModule(torch.nn.Module):
    """`_FP16Linear` in place of a `torch.nn.Linear`."""

    def __init__(self, multiply: Callable[[torch.Tensor], torch.Tensor], like: torch.nn.Linear) -> None:
        super().__init__()
        self._multiply, self._width = multiply, like.out_features
        self.weight = like.weight.new_empty(0)  # models ask it for its dtype

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._multiply(inputs) if inputs.numel() else inputs.new_empty(*inputs.shape[:-1], self._width)


def _fits_fp16(weight: torch.Tensor) -> bool:
    # In pieces, so that checking the largest matrix does not set the peak of memory.
    return all((part - part.half()).norm() <= _ROUNDING * part.norm() for part in weight.split(2048))


def downcast(weight: torch.Tensor) -> torch.Tensor:
    """To float16, if that loses nothing."""
    return weight.half() if _fits_fp16(weight) else weight


@torch.inference_mode()
def pack(weight: torch.Tensor, bias: torch.Tensor | None) -> _FP16Linear | None:
    """A faster equivalent of this linear layer, if it has one. Raises if the operator is missing or wrong."""
    if not _fits_fp16(weight):
        return None
    packed, inputs = _FP16Linear(weight, bias), torch.arange(7.0 * weight.shape[1]).sin().view(7, -1)
    expected = functional.linear(inputs, weight, bias)
    if not (packed(inputs) - expected).norm() <= 1e-4 * expected.norm():
        raise ArithmeticError("its products differ from those in float32")
    return packed


def in_parallel(work: Callable[[_T], None], items: Sequence[_T]) -> None:
    with warnings.catch_warnings(), ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        warnings.filterwarnings("ignore", ".*deprecated")  # `pack` notices when the operator is gone
        list(pool.map(work, items))


@contextlib.contextmanager
def replace_linears(model: torch.nn.Module) -> Iterator[None]:
    """Give a transformers model packed layers, which stay unless the block raises."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if type(child) is torch.nn.Linear
    ]

    def swap(place: tuple[torch.nn.Module, str, torch.nn.Linear]) -> None:
        parent, name, child = place
        if packed := pack(child.weight, child.bias):
            setattr(parent, name, _FP16LinearModule(packed, child))

    try:
        in_parallel(swap, places)
        yield
    except Exception:
        for parent, name, child in places:
            setattr(parent, name, child)
        raise
