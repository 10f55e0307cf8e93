"""Block tables that stay on the device, so that a step uploads only the blocks that are new."""

from dataclasses import dataclass

import numpy as np
import torch

from local_backend.engine.sequence import TokenSpan
from local_backend.kernels.cuda.paged_attention import PagedAttention, cut_tiles
from local_backend.tensors import to_device

_ENTRIES = 2**19  # 4 MiB, for steps whose sequences have 4 million tokens between them
_MIN_ROOM = 8  # blocks


@dataclass(slots=True)
class _Extent:
    """A stretch of the tables, and the blocks that the device has there."""

    offset: int
    room: int
    blocks: list[int]


class DeviceBlockTables:
    """All tables in one tensor, whose address never changes. It is the kernel's `AttentionFactory`.

    A table that outgrows its extent gets a new one at the end, and when the end is reached all begin again.
    Each is compared with what the device has, so nothing needs to tell of a preemption or a freed block.
    """

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(_ENTRIES, dtype=torch.long, device=device)
        self._extents: dict[int, _Extent] = {}
        self._end = 0

    def __call__(self, spans: list[TokenSpan], device: torch.device) -> PagedAttention:
        tiles = self.make_tiles(spans)
        if tiles is None:
            return PagedAttention.from_spans(spans, device)
        return PagedAttention(to_device(np.array(tiles, np.int64), device), self.tensor)

    def make_tiles(self, spans: list[TokenSpan], num_tokens: int | None = None) -> list[int] | None:
        """The kernel's tiles, once the spans' tables are on the device. `None` if those do not fit."""
        if (offsets := self._upload(spans)) is None:
            self._extents, self._end = {}, 0
            if (offsets := self._upload(spans)) is None:
                self._extents, self._end = {}, 0
                return None
        return cut_tiles(spans, offsets, num_tokens)

    def _upload(self, spans: list[TokenSpan]) -> list[int] | None:
        """The offset of each span's table."""
        offsets, places, added = list[int](), list[int](), list[int]()
        changed: list[tuple[_Extent, list[int]]] = []
        for span in spans:
            blocks = span.sequence.block_table.blocks
            extent = self._extents.get(id(blocks))
            if extent is None or len(blocks) > extent.room:
                extent = _Extent(self._end, max(_MIN_ROOM, 2 * len(blocks)), [])
                self._extents[id(blocks)] = extent
                self._end += extent.room
                if self._end > len(self.tensor):
                    return None
            if extent.blocks != blocks:
                kept = len(extent.blocks) if blocks[: len(extent.blocks)] == extent.blocks else 0
                places += range(extent.offset + kept, extent.offset + len(blocks))
                added += blocks[kept:]
                changed.append((extent, blocks))
            offsets.append(extent.offset)
        if added:
            self.tensor.index_copy_(0, *to_device(np.array([places, added], np.int64), self.tensor.device))
        for extent, blocks in changed:  # last, since the copy may run out of memory
            extent.blocks = blocks.copy()
        return offsets
