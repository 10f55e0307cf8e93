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
from local_backend.engine.scheduler import Sequence, TokenSpan
from local_backend.kernels.cuda.paged_attention import SMALL_STEP, PagedAttention, make_tiles
from local_backend.runners.batch import ForwardBatch, pack_inputs
from local_backend.runners.runner import RaggedRunner
from local_backend.runners.transformers_model import TransformersModel
from local_backend.tensors import to_device

CAPTURE_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, SMALL_STEP)
_MAX_BLOCKS = 2**17  # over all of a step's sequences; a step with more runs without a graph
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
    """Expert routing and length-dependent RoPE sync with the host, which a graph cannot capture."""
    rope_types = (str(getattr(module, "rope_type", "")) for module in model.modules())
    has_experts = any("expert" in name for name, _ in model.named_modules())
    return not has_experts and not any("dynamic" in kind or "longrope" in kind for kind in rope_types)


def _assert_no_sync(work: Callable[[], object]) -> None:
    """Raise if `work` waits for the GPU. In a capture that would leave torch's random generator unusable."""
    with _CAPTURE_LOCK:
        usual = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(usual)


class CUDAGraphRunner:
    """Replays a captured graph for a small step, and runs a larger one eagerly."""

    prefix_caching = True
    supports_partial_logits = False

    def __init__(self, eager: RaggedRunner) -> None:
        self.cache_tokens, self.long_rope_threshold = eager.cache_tokens, eager.long_rope_threshold
        self._eager, self.logits = eager, eager.logits
        self._device = eager.model.device
        self._inputs = torch.zeros(8 * SMALL_STEP + _MAX_BLOCKS, dtype=torch.long, device=self._device)
        self._indices = torch.arange(SMALL_STEP, device=self._device)
        self._padding = Sequence([0] * (BLOCK_SIZE + 1), BlockTable([eager.kv_cache.padding_block]))
        self._graphs: dict[int, CapturedGraph] = {}
        if self._device.type == "cuda" and isinstance(eager.model, TransformersModel):  # ours never syncs
            self._write_inputs([], 1)
            _assert_no_sync(functools.partial(self._run, 1))
        capture = GraphCapturer()
        for size in reversed(CAPTURE_SIZES):  # the largest first, whose memory then serves the others
            self._write_inputs([], size)
            self._graphs[size] = capture(functools.partial(self._run, size))

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        count = sum(span.num_tokens for span in spans)
        size = next((size for size in CAPTURE_SIZES if size >= count), None)
        if size is None or sum(len(span.blocks) for span in spans) > _MAX_BLOCKS - SMALL_STEP:
            return self._eager.forward(spans)
        sample_indices = self._write_inputs(spans, size)
        self._graphs[size].replay()
        return self._graphs[size].output.index_select(0, sample_indices)

    def _write_inputs(self, spans: list[TokenSpan], size: int) -> torch.Tensor:
        """Write the step where the graph of `size` reads it. Returns the tokens whose logits are wanted."""
        missing = size - sum(span.num_tokens for span in spans)
        padding = [
            TokenSpan(self._padding, 0, min(BLOCK_SIZE, missing - at)) for at in range(0, missing, BLOCK_SIZE)
        ]
        *columns, sample_indices = pack_inputs(spans + padding)
        tiles, block_tables = make_tiles(spans + padding)
        blanks = np.zeros(4 * size - len(tiles), np.int64), np.zeros(size - len(sample_indices), np.int64)
        inputs = np.concatenate([*columns, tiles, blanks[0], sample_indices, blanks[1], block_tables])
        self._inputs[: len(inputs)].copy_(to_device(inputs, self._device))
        return self._inputs[7 * size : 7 * size + len(sample_indices)]

    def _run(self, size: int) -> torch.Tensor:
        tokens, positions, slots, tiles = self._inputs[: 7 * size].split([size, size, size, 4 * size])
        attention = PagedAttention(tiles, self._inputs[8 * size :])
        batch = ForwardBatch(tokens, positions, slots, self._indices[:size], attention, self._eager.kv_cache)
        return self._eager.model.hidden_states(batch)
