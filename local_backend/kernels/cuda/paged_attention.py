"""Cut a step into tiles, and launch the attention kernels on them."""

from typing import Any, Self

import numpy as np
import torch

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.engine.scheduler import TokenSpan
from local_backend.runners.batch import AttentionConfig, LayerCache
from local_backend.tensors import IntArray, to_device

SMALL_STEP = 256  # tokens
STAGES = 2  # blocks of keys that are loaded ahead
_TILE_IF_SMALL, _TILE_IF_LARGE = 4, 16
_MAX_SPLITS = 16
_MERGED_HEADS = 4
_NO_WINDOW = 2**30


def tile_size(num_tokens: int) -> int:
    """The most tokens of a tile in a step, or a padded graph, of `num_tokens`."""
    return _TILE_IF_SMALL if num_tokens <= SMALL_STEP else _TILE_IF_LARGE


def make_tiles(spans: list[TokenSpan]) -> tuple[IntArray, IntArray]:
    """The tiles and the block tables. A tile is its first token, size, position and table's offset."""
    size = tile_size(sum(span.num_tokens for span in spans))
    tiles, block_tables, offset = list[int](), list[int](), 0
    for span in spans:
        for at in range(span.start, span.draft_end, size):
            tiles += offset + at - span.start, min(size, span.draft_end - at), at, len(block_tables)
        block_tables += span.blocks
        offset += span.num_tokens
    return np.array(tiles, np.int64), np.array(block_tables, np.int64)


def _padded_size(size: int) -> int:
    """Triton's shapes are powers of two, and a matrix product needs 16."""
    return max(16, 1 << (size - 1).bit_length())


def launch(name: str, grid: tuple[int, ...], **arguments: Any) -> None:
    from local_backend.kernels.cuda import triton_kernels

    getattr(triton_kernels, name)[grid](**arguments, num_stages=STAGES)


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
        is_small, value_size = count <= SMALL_STEP, cache.value_size
        group = max(n for n in range(1, 9) if heads // cache.heads % n == 0)
        splits = max(2, min(_MAX_SPLITS, SMALL_STEP // count)) if is_small else 1
        output = parts = lse = query.new_empty(count, heads * value_size)
        if is_small:
            parts = query.new_empty(count, heads, splits, value_size, dtype=torch.float32)
            lse = query.new_empty(count, heads, splits, dtype=torch.float32)
        common = {"lse": lse, "HEADS": heads, "VALUE": value_size, "VALUE_BLOCK": _padded_size(value_size)}
        launch(
            "attend",
            (len(self._tiles) // 4, heads // group, splits),
            query=query,
            kv=cache.kv,
            tiles=self._tiles,
            block_tables=self._block_tables,
            sinks=query if config.sinks is None else config.sinks,
            output=parts,
            query_stride=query.stride(0),
            scale=float(config.scale),
            softcap=float(config.softcap or 1),
            window=config.window or _NO_WINDOW,
            KV_HEADS=cache.heads,
            GROUP=group,
            KEY=size,
            KEY_BLOCK=_padded_size(size),
            ROWS=_padded_size(group * tile_size(count)),
            KEYS=64 if size * query.element_size() <= 256 else 32,  # within the shared memory of small cards
            BLOCK_SIZE=BLOCK_SIZE,
            CAPPED=config.softcap is not None,
            SINKS=config.sinks is not None,
            SPLIT=is_small,
            **common,
        )
        if is_small:
            grid = count, -(-heads // _MERGED_HEADS)
            sizes = {"splits": splits, "HEAD_BLOCK": _MERGED_HEADS, "MAX_SPLITS": _MAX_SPLITS}
            launch("merge", grid, parts=parts, output=output, **sizes, **common)
        return output
