"""CUDA graphs for small steps, which take longer to launch than to run.

A graph replays the same kernels on the same memory. So a step is padded to the size of a captured one, and
all that differs between steps is written into one buffer, in one copy.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cuda.block_tables import DeviceBlockTables
from local_backend.kernels.cuda.host_sync import HostSyncError, RefuseHostSync
from local_backend.kernels.cuda.paged_attention import SMALL_STEP, PagedAttention, tile_size
from local_backend.runners.batch import ForwardBatch, fill_in_flight, pack_inputs
from local_backend.runners.fused_llama import FusedLlama
from local_backend.runners.runner import RaggedRunner
from local_backend.tensors import to_device

# A prompt's chunk beside 64 decoding streams makes 640 tokens, and more with their forced text.
CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
_MAX_SAMPLED = 256  # rows; a transformers model's graph holds the logits of each
_SPARE_TILES = 96  # in a large graph, for spans that do not fill a tile; it launches the unused ones too
_CAPTURE_LOCK = threading.Lock()


class CapturedGraph(NamedTuple):
    """A graph, and the tensor that each replay fills."""

    replay: Callable[[], object]
    output: torch.Tensor


class GraphCapturer:
    """Captures graphs in one memory pool, so each one's output must be read before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Callable[[], torch.Tensor]) -> CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with _CAPTURE_LOCK, torch.cuda.stream(self._stream):
            work()  # kernels are compiled, and cuBLAS gets its workspace, outside the graph
            self._stream.synchronize()
            # By default, an allocation by any other thread would spoil the capture.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        return CapturedGraph(graph.replay, output)


def can_capture(model: Any) -> bool:
    """Length-dependent RoPE asks the host for its longest position, and graphs would fix the answer."""
    rope_types = (str(getattr(module, "rope_type", "")) for module in model.modules())
    return not any("dynamic" in kind or "longrope" in kind for kind in rope_types)


def _num_tiles(size: int) -> int:
    return size if size <= SMALL_STEP else size // tile_size(size) + _SPARE_TILES


class CUDAGraphRunner:
    """Replays a captured graph for a small step, and runs a larger one eagerly."""

    prefix_caching = True
    supports_partial_logits = False

    def __init__(self, eager: RaggedRunner) -> None:
        self.cache_tokens, self.long_rope_threshold = eager.cache_tokens, eager.long_rope_threshold
        self.eager, self.logits = eager, eager.logits
        self._device = eager.model.device
        self._inputs = torch.zeros(8 * CAPTURE_SIZES[-1], dtype=torch.long, device=self._device)
        self._tables = DeviceBlockTables(self._device)
        self._padding = Sequence([0] * (BLOCK_SIZE + 1), BlockTable([eager.kv_cache.padding_block]))
        self._graphs: dict[int, CapturedGraph] = {}
        # Our own layers never wait for the GPU.
        self.sizes = CAPTURE_SIZES if isinstance(eager.model, FusedLlama) else self._sizes_without_sync()
        capture = GraphCapturer()
        for size in reversed(self.sizes):  # the largest first, whose memory then serves the others
            self._write_inputs([], size)
            self._graphs[size] = capture(functools.partial(self._run, size))

    def _sizes_without_sync(self) -> tuple[int, ...]:
        """On many cards, experts run without a wait only for a few tokens. Raises if no size does."""
        for count, size in enumerate(CAPTURE_SIZES):
            self._write_inputs([], size)
            try:
                with RefuseHostSync(self._device):
                    self._run(size)
            except HostSyncError:
                if not count:
                    raise
                return CAPTURE_SIZES[:count]
        return CAPTURE_SIZES

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        count = sum([span.num_tokens for span in spans])
        size = next((size for size in self.sizes if size >= count), None)
        if size is None or (num_sampled := self._write_inputs(spans, size, count)) is None:
            return self.eager.forward(spans)
        self._graphs[size].replay()
        return self._graphs[size].output[:num_sampled].clone()

    def _write_inputs(self, spans: list[TokenSpan], size: int, count: int = 0) -> int | None:
        """Write the step where the graph of `size` reads it. Returns its sampled rows, if it fits."""
        missing = size - count
        padded = spans + [
            TokenSpan(self._padding, 0, min(BLOCK_SIZE, missing - at)) for at in range(0, missing, BLOCK_SIZE)
        ]
        *columns, sample_indices = pack_inputs(padded)
        tiles = self._tables.make_tiles(padded, size)
        if tiles is None or len(tiles) > 4 * _num_tiles(size) or len(sample_indices) > _MAX_SAMPLED:
            return None
        inputs = np.zeros(8 * size, np.int64)
        inputs[: 3 * size] = np.concatenate(columns)
        inputs[3 * size : 3 * size + len(tiles)] = tiles
        inputs[7 * size : 7 * size + len(sample_indices)] = sample_indices
        self._inputs[: 8 * size].copy_(to_device(inputs, self._device))
        fill_in_flight(self._inputs[:size], spans)
        return len(sample_indices)

    def _run(self, size: int) -> torch.Tensor:
        sizes = [size, size, size, 4 * size, min(size, _MAX_SAMPLED)]
        tokens, positions, slots, tiles, sample_indices = self._inputs[: sum(sizes)].split(sizes)
        attention = PagedAttention(tiles[: 4 * _num_tiles(size)], self._tables.tensor)
        batch = ForwardBatch(tokens, positions, slots, sample_indices, attention, self.eager.kv_cache)
        return self.eager.model.hidden_states(batch)
