"""Cut a step into tiles, and launch the attention kernels on them."""

import itertools
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.engine.sequence import TokenSpan
from local_backend.kernels.cuda import tuning
from local_backend.runners.batch import AttentionConfig, LayerCache
from local_backend.tensors import IntArray, to_device

SMALL_STEP = 256  # tokens
_LARGEST_SPLIT_STEP = 1024  # tokens; more take so long in the layer's products that no context holds them up
_TILE_IF_SMALL, _TILE_IF_LARGE = 4, 16
_MIN_SPLITS, _MAX_SPLITS = 4, 16
_NO_WINDOW = 2**30
_refused: set[object] = set()  # kinds of layer with a configuration that proved too large for the card


def tile_size(num_tokens: int) -> int:
    """The most tokens of a tile in a step, or a padded graph, of `num_tokens`."""
    return _TILE_IF_SMALL if num_tokens <= SMALL_STEP else _TILE_IF_LARGE


def cut_tiles(spans: list[TokenSpan], offsets: Iterable[int], num_tokens: int | None = None) -> list[int]:
    """A tile is its first token, its size, its position, and the offset of its span's block table."""
    size = tile_size(num_tokens or sum(span.num_tokens for span in spans))
    tiles, first = list[int](), 0
    for span, offset in zip(spans, offsets, strict=False):
        start, end = span.start, span.draft_end if span.drafts else span.end
        while end - start > size:
            tiles += first, size, start, offset
            first, start = first + size, start + size
        tiles += first, end - start, start, offset
        first += end - start
    return tiles


def make_tiles(spans: list[TokenSpan]) -> tuple[IntArray, IntArray]:
    """The tiles, and the block tables end to end."""
    tiles = cut_tiles(spans, itertools.accumulate((len(span.blocks) for span in spans), initial=0))
    return np.array(tiles, np.int64), np.array([block for span in spans for block in span.blocks], np.int64)


def launch(name: str, grid: tuple[int, ...], **arguments: Any) -> None:
    from local_backend.kernels.cuda import triton_kernels

    getattr(triton_kernels, name)[grid](**arguments)


class PagedAttention:
    """One step's attention on CUDA. Launches depend only on sizes, so a CUDA graph can replay them."""

    def __init__(self, tiles: torch.Tensor, block_tables: torch.Tensor) -> None:
        self._tiles = tiles
        self._block_tables = block_tables

    @classmethod
    def from_spans(cls, spans: list[TokenSpan], device: torch.device) -> Self:
        return cls(*(to_device(array, device) for array in make_tiles(spans)))

    def __call__(self, query: torch.Tensor, cache: LayerCache, config: AttentionConfig) -> torch.Tensor:
        count, heads, size = query.shape
        if query.stride()[1:] != (size, 1):
            query = query.contiguous()
        value_size, value_block = cache.value_size, tuning.padded_size(cache.value_size)
        splits = (
            min(_MAX_SPLITS, max(_MIN_SPLITS, SMALL_STEP // count)) if count <= _LARGEST_SPLIT_STEP else 1
        )
        output = query.new_empty(count, heads * value_size)
        common = {
            "output": output,
            "parts": query.new_empty(count, heads, splits, value_size, dtype=torch.float32),
            "lse": query.new_empty(count, heads, splits, dtype=torch.float32),
            "used_splits": query.new_empty(count, dtype=torch.int32),
            "HEADS": heads,
            "VALUE": value_size,
            "VALUE_BLOCK": value_block,
        }
        self._attend(query, cache, config, splits, common)
        if splits > 1:
            head_block = min(4, max(1, 512 // value_block))
            sizes = {"splits": splits, "HEAD_BLOCK": head_block, "MAX_SPLITS": _MAX_SPLITS}
            launch("merge", (count, -(-heads // head_block)), **sizes, **common)
        return output

    def _attend(
        self,
        query: torch.Tensor,
        cache: LayerCache,
        config: AttentionConfig,
        splits: int,
        common: dict[str, Any],
    ) -> None:
        """Launch the first configuration that the card has room for. One that is refused runs nothing."""
        from triton.runtime.errors import OutOfResources  # type: ignore[import-untyped]

        count, heads, size = query.shape
        rows = heads // cache.heads * tile_size(count)
        kind = rows, size, cache.value_size, query.element_size(), tuning.card_of(query.device)
        configs = tuning.kernel_configs(*kind)
        for blocks in configs:
            if (kind, blocks) in _refused:
                continue
            try:
                launch(
                    "attend",
                    (len(self._tiles) // 4, cache.heads * -(-rows // blocks.rows), splits),
                    query=query,
                    kv=cache.kv,
                    tiles=self._tiles,
                    block_tables=self._block_tables,
                    sinks=query if config.sinks is None else config.sinks,
                    query_stride=query.stride(0),
                    scale=float(config.scale),
                    softcap=float(config.softcap or 1),
                    window=min(config.window or _NO_WINDOW, _NO_WINDOW),
                    min_keys=min(256, 4 * count),  # few tokens fill the card only with short splits
                    KV_HEADS=cache.heads,
                    KEY=size,
                    KEY_BLOCK=tuning.padded_size(size),
                    ROWS=blocks.rows,
                    KEYS=blocks.keys,
                    BLOCK_SIZE=BLOCK_SIZE,
                    CAPPED=config.softcap is not None,
                    SINKS=config.sinks is not None,
                    num_warps=blocks.warps,
                    num_stages=blocks.stages,
                    **common,
                )
            except OutOfResources:
                if blocks == configs[-1]:
                    raise
                _refused.add((kind, blocks))
            else:
                return
