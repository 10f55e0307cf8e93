"""Llama 4 on a ragged batch.

Most of its layers attend only within fixed chunks of positions. A chunk is a whole number of blocks, so to
attention each is a sequence of its own. The other layers scale their queries by position, which transformers
takes from a token's place in the batch; we turn that off, and scale them ourselves.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.runners.batch import Attention, AttentionConfig, AttentionFactory, LayerCache
from local_backend.runners.runner import RaggedRunner
from local_backend.tensors import to_device

_ATTENTION_CLASS = "transformers.models.llama4.modeling_llama4.Llama4TextAttention"


def attention_layers(model: Any) -> list[Any]:
    """Empty for any other model, and for chunks that end inside a block."""
    return [
        module
        for module in model.modules()
        if f"{type(module).__module__}.{type(module).__name__}" == _ATTENTION_CLASS
        and (module.config.attention_chunk_size or 0) % BLOCK_SIZE == 0
    ]


@dataclass
class Llama4Runner(RaggedRunner):
    """Runs Llama 4, with chunked attention and temperature tuning."""

    layers: list[Any]

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        with self._adapted():
            return super().forward(spans)

    @contextlib.contextmanager
    def _adapted(self) -> Iterator[None]:
        """For one pass only: selection changes `make_attention`, and others call the model itself."""
        plain, is_tuned = self.make_attention, self.layers[0].attn_temperature_tuning
        self.make_attention = partial(self._plan, plain, is_tuned)
        for layer in self.layers:
            layer.attn_temperature_tuning = False
        try:
            yield
        finally:
            self.make_attention = plain
            for layer in self.layers:
                layer.attn_temperature_tuning = is_tuned

    def _plan(
        self, plain: AttentionFactory, is_tuned: bool, spans: list[TokenSpan], device: torch.device
    ) -> Attention:
        settings, numbers = self.layers[0].config, itertools.count()
        whole = chunked = plain(spans, device)
        if (size := settings.attention_chunk_size) and max(span.draft_end for span in spans) > size:
            chunked = plain([part for span in spans for part in _split_at_chunks(span, size)], device)
        positions = np.concatenate([np.arange(span.start, span.draft_end) for span in spans])
        scales = 1 + settings.attn_scale * np.log1p((positions + 1) // settings.floor_scale)
        temperatures = to_device(scales.astype(np.float32), device)[:, None, None]

        def attend(query: torch.Tensor, cache: LayerCache, config: AttentionConfig) -> torch.Tensor:
            number = next(numbers)
            if is_tuned and not self.layers[number].use_rope:
                query = (query * temperatures).to(query.dtype)
            attention = chunked if settings.layer_types[number] == "chunked_attention" else whole
            return attention(query, cache, config)

        return attend


def _split_at_chunks(span: TokenSpan, size: int) -> Iterator[TokenSpan]:
    """Spans for attention alone, which reads only their positions and their blocks."""
    for first in range(span.start // size * size, span.draft_end, size):
        table = BlockTable(span.blocks[first // BLOCK_SIZE : (first + size) // BLOCK_SIZE])
        yield TokenSpan(Sequence([], table), max(span.start - first, 0), min(span.draft_end - first, size))
