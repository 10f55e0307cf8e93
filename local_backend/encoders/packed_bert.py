"""BERT's and RoBERTa's layers on the CPU, for texts that lie end to end without padding.

The linear layers take all tokens at once, and attention takes each text alone, so there is no mask. Products
are written into buffers that are kept, because fresh ones cost a page fault for every 4 KiB.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from local_backend.encoders.inputs import EncoderInput
from local_backend.encoders.pooling import Pooling

_FAMILIES = ("bert", "roberta", "xlm-roberta", "camembert")


def supports(model: Any) -> bool:
    config = model.config
    is_stock = type(model).__module__.startswith("transformers.") and config.model_type in _FAMILIES
    return is_stock and model.device.type == "cpu" and config.hidden_act == "gelu" and not config.is_decoder


class _Layer:
    """One of the model's layers, with its three projections joined."""

    def __init__(self, layer: Any) -> None:
        attention = layer.attention.self
        parts = attention.query, attention.key, attention.value
        self.qkv_weight = torch.cat([part.weight for part in parts])
        self.qkv_bias = torch.cat([part.bias for part in parts])
        self.attention_output, self.up, self.down = (
            layer.attention.output,
            layer.intermediate.dense,
            layer.output,
        )


class PackedBert:
    """A `Runner`, for one thread. Without `pooling`, the model has a classifier's head."""

    def __init__(self, model: Any, pooling: Pooling | None) -> None:
        self._model, self._base, self._pooling = model, model.base_model, pooling
        self._layers = list(map(_Layer, self._base.encoder.layer))
        self._heads = model.config.num_attention_heads
        self._reads_first_only = pooling in (None, Pooling(("cls",)))
        self._buffer = torch.empty(0, dtype=model.dtype)

    def __call__(self, inputs: Sequence[EncoderInput]) -> torch.Tensor:
        groups = [list(group) for _, group in itertools.groupby(inputs, lambda one: len(one.ids))]
        shapes = [(len(group), len(group[0].ids)) for group in groups]
        lengths = [len(one.ids) for one in inputs]
        states = torch.cat([self._embed(group) for group in groups])
        for layer in self._layers:
            # If only the first token is read, the last layer needs just the others' keys and values.
            first_only = self._reads_first_only and layer is self._layers[-1]
            attended = self._attend(
                self._product(states, layer.qkv_weight, layer.qkv_bias), shapes, first_only
            )
            if first_only:
                states = states[[0, *itertools.accumulate(lengths[:-1])]]
            states = _add_and_norm(states, attended, layer.attention_output)
            inner = torch.ops.aten.gelu_(self._product(states, layer.up.weight, layer.up.bias))
            states = _add_and_norm(states, inner, layer.down)
        if self._pooling is None:
            first = states[:, None]
            # RoBERTa has its pooler inside the classifier.
            logits: torch.Tensor = self._model.classifier(
                self._base.pooler(first) if self._base.pooler else first
            )
            return logits.float()
        if self._reads_first_only:
            return states.float()
        return torch.stack([self._pooling(text) for text in states.split(lengths)])

    def _embed(self, group: list[EncoderInput]) -> torch.Tensor:
        """Texts of one length, through the model's own module, which knows how it numbers positions."""
        ids = torch.from_numpy(np.stack([one.ids for one in group])).long()
        listed = [one.types for one in group if one.types is not None]
        types = torch.from_numpy(np.stack(listed)).long() if listed else torch.zeros_like(ids)
        states: torch.Tensor = self._base.embeddings(input_ids=ids, token_type_ids=types)
        return states.flatten(0, 1)

    def _product(self, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """The result lasts until the next call."""
        if len(self._buffer) < (size := len(states) * len(weight)):
            self._buffer = states.new_empty(size)
        return torch.addmm(bias, states, weight.T, out=self._buffer[:size].view(len(states), -1))

    def _attend(self, qkv: torch.Tensor, shapes: list[tuple[int, int]], first_only: bool) -> torch.Tensor:
        results = []
        for part, shape in zip(qkv.split([count * length for count, length in shapes]), shapes, strict=True):
            query, key, value = part.view(*shape, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            result = functional.scaled_dot_product_attention(
                query[:, :, :1] if first_only else query, key, value
            )
            results.append(result.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(results)


def _add_and_norm(residual: torch.Tensor, inputs: torch.Tensor, output: Any) -> torch.Tensor:
    """Overwrites `residual`."""
    normed: torch.Tensor = output.LayerNorm(
        residual.addmm_(inputs, output.dense.weight.T).add_(output.dense.bias)
    )
    return normed
