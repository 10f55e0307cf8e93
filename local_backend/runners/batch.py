"""A step's tokens packed end to end, and the paged KV cache that they read and write."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.engine.sequence import TokenSpan
from local_backend.tensors import IntArray


class LayerCache(NamedTuple):
    """One layer of the KV cache."""

    kv: torch.Tensor
    """A row for each slot: the keys of all heads, and then their values. See `StoringAttention`."""
    heads: int
    key_size: int
    value_size: int


class KVCache:
    """The keys and values of every layer. An extra block after the last takes the writes of padding."""

    def __init__(self, slots: int) -> None:
        self.padding_block = slots // BLOCK_SIZE
        self.layers: list[LayerCache] = []

    def layer(self, number: int, like: torch.Tensor, heads: int, key_size: int) -> LayerCache:
        # Made on first use, when the shapes are known whatever the config calls them.
        if number == len(self.layers):
            kv = like.new_empty((self.padding_block + 1) * BLOCK_SIZE, like.shape[1])
            self.layers.append(LayerCache(kv, heads, key_size, like.shape[1] // heads - key_size))
        return self.layers[number]

    def copy_block(self, source: int, target: int) -> None:
        for layer in self.layers:
            blocks = layer.kv.view(self.padding_block + 1, -1)
            blocks[target] = blocks[source]

    @property
    def bytes_per_token(self) -> int:
        return sum(layer.kv[0].nbytes for layer in self.layers)


class AttentionConfig(NamedTuple):
    """A layer's scale, sliding window, soft cap and attention sinks."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None


Attention = Callable[[torch.Tensor, LayerCache, AttentionConfig], torch.Tensor]
"""One step's attention, called for each layer: [token, head, dimension] to [token, head * dimension]."""
AttentionFactory = Callable[[list[TokenSpan], torch.device], Attention]


class StoringAttention(ABC):
    """An `Attention` that has its own layout within the cache's blocks, and so must store what it reads."""

    @abstractmethod
    def store(self, kv: torch.Tensor, slots: torch.Tensor, cache: LayerCache) -> None: ...


@dataclass
class ForwardBatch:
    """The inputs of one forward pass."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    sample_indices: torch.Tensor
    """The tokens whose logits are wanted."""
    attention: Attention
    kv_cache: KVCache
    layer_numbers: "itertools.count[int]" = field(default_factory=itertools.count)
    saw_window: bool = False

    def attend(
        self, query: torch.Tensor, kv: torch.Tensor, heads: int, config: AttentionConfig
    ) -> torch.Tensor:
        """Store the next layer's new keys and values, and attend within each sequence."""
        cache = self.next_layer(kv, heads, query.shape[2], config)
        if isinstance(self.attention, StoringAttention):
            self.attention.store(kv, self.slots, cache)
        else:
            cache.kv.index_copy_(0, self.slots, kv)
        return self.attention(query, cache, config)

    def next_layer(self, kv: torch.Tensor, heads: int, key_size: int, config: AttentionConfig) -> LayerCache:
        """The cache that the next layer's `kv` is to be stored in."""
        self.saw_window |= config.window is not None
        return self.kv_cache.layer(next(self.layer_numbers), kv, heads, key_size)


def pack_inputs(spans: list[TokenSpan]) -> list[IntArray]:
    """Each token with its position and its slot, and the tokens whose logits are wanted."""
    tokens, positions, slots, sample_indices = (list[int]() for _ in range(4))
    for span in spans:
        sequence, start, end, drafts = span
        blocks = sequence.block_table.blocks
        if end == start + 1 == sequence.length and not drafts:  # decode, which is most spans
            sample_indices.append(len(tokens))
            tokens.append(sequence.tokens[start] if sequence.in_flight is None else ~sequence.in_flight.row)
            positions.append(start)
            slots.append(blocks[start // BLOCK_SIZE] * BLOCK_SIZE + start % BLOCK_SIZE)
            continue
        for offset in span.sample_offsets:
            sample_indices.append(len(tokens) + offset)
        tokens += span.tokens
        end = span.draft_end
        positions += range(start, end)
        for first in range(start - start % BLOCK_SIZE, end, BLOCK_SIZE):
            shift = blocks[first // BLOCK_SIZE] * BLOCK_SIZE - first
            slots += range(shift + max(first, start), shift + min(first + BLOCK_SIZE, end))
    return [np.array(column, dtype=np.int64) for column in (tokens, positions, slots, sample_indices)]


def fill_in_flight(tokens: torch.Tensor, spans: list[TokenSpan]) -> None:
    """Put in the tokens that the last step sampled and the host has not read, on the device."""
    if token := next((span.sequence.in_flight for span in spans if span.sequence.in_flight), None):
        sampled = token.sampled.index_select(0, tokens.bitwise_not().clamp_(min=0))
        torch.where(tokens < 0, sampled.long(), tokens, out=tokens)
