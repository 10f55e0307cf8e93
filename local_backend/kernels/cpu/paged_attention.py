"""Launch the CPU's attention kernels on a step's spans."""

import itertools
from array import array

import torch

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.engine.sequence import TokenSpan
from local_backend.kernels.cpu import attention, compiler
from local_backend.kernels.cpu.language import Processor
from local_backend.kernels.cpu.matrix import Norm
from local_backend.kernels.cpu.pool import Operation, Program, Step, ThreadPool
from local_backend.runners.batch import AttentionConfig, LayerCache, StoringAttention

_TASKS_PER_THREAD = 3  # so that uneven tasks leave no thread idle for long


class CpuAttention(StoringAttention):
    """One step's block tables, as the kernels read them."""

    def __init__(self, pool: ThreadPool, spans: list[TokenSpan], device: torch.device) -> None:
        self._pool = pool
        self._blocks = array("q", itertools.chain.from_iterable(span.blocks for span in spans))
        self._positions, self._tables, table = array("q"), array("q"), self._blocks.buffer_info()[0]
        self.length = 0
        """That of the longest sequence."""
        for span in spans:
            end, num_blocks = span.draft_end, len(span.blocks)
            if end > num_blocks * BLOCK_SIZE:  # the kernels check no bounds
                raise IndexError("a sequence has more tokens than its blocks hold")
            self._positions.extend(range(span.start, end))
            self._tables.extend([table] * (end - span.start))
            table += num_blocks * self._blocks.itemsize
            self.length = max(self.length, end)

    def step(self, **others: int) -> Step:
        positions, count = self._positions.buffer_info()
        return Step(count, positions=positions, tables=self._tables.buffer_info()[0], **others)

    def store(self, kv: torch.Tensor, slots: torch.Tensor, cache: LayerCache) -> None:
        kv = _rows_of_floats(kv)
        self._pool.run(
            Program([store_operation(self._pool.target, kv, cache)]), self.step(slots=slots.data_ptr())
        )

    def __call__(self, query: torch.Tensor, cache: LayerCache, config: AttentionConfig) -> torch.Tensor:
        queries = _rows_of_floats(query)
        if config.sinks is not None:
            config = config._replace(sinks=config.sinks.float().contiguous())
        out = queries.new_empty(len(queries), query.shape[1] * cache.value_size)
        operations = [attend_operation(self._pool.target, queries, out, cache, config)]
        share_out(operations, len(queries), self._pool.num_threads)
        self._pool.run(Program(operations), self.step())
        return out


def _rows_of_floats(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype != torch.float32:
        raise NotImplementedError("its attention is not in float32")
    return tensor.flatten(1).contiguous()


def store_operation(target: Processor, kv: torch.Tensor, cache: LayerCache) -> Operation:
    """An operation holds its tensors' addresses, so the caller keeps them alive."""
    return attention.Store(
        kernel=compiler.load(target, attention.build, cache.key_size, cache.value_size)("store"),
        repeats=1,
        tokens_per_task=BLOCK_SIZE,
        kv=kv.data_ptr(),
        kv_stride=kv.stride(0),
        kv_heads=cache.heads,
        cache=cache.kv.data_ptr(),
    )


def rotate_and_store_operation(
    target: Processor,
    queries: torch.Tensor,
    kv: torch.Tensor,
    cache: LayerCache,
    norms: tuple[Norm, Norm] | None,
) -> Operation:
    store = store_operation(target, kv, cache)
    store.queries, store.query_stride = queries.data_ptr(), queries.stride(0)
    store.heads, store.rotates = queries.shape[1] // cache.key_size, True
    if norms:
        store.query_norm, store.key_norm = (norm.weight.data_ptr() for norm in norms)
        store.epsilon = norms[0].epsilon
    return store


def attend_operation(
    target: Processor, queries: torch.Tensor, out: torch.Tensor, cache: LayerCache, config: AttentionConfig
) -> Operation:
    """`share_out` must follow."""
    return attention.Attend(
        kernel=compiler.load(target, attention.build, cache.key_size, cache.value_size)("attend"),
        queries=queries.data_ptr(),
        query_stride=queries.stride(0),
        out=out.data_ptr(),
        heads=queries.shape[1] // cache.key_size,
        kv_heads=cache.heads,
        cache=cache.kv.data_ptr(),
        window=config.window or 0,
        sinks=0 if config.sinks is None else config.sinks.data_ptr(),
        scale=config.scale,
        softcap=config.softcap or 0.0,
    )


def share_out(operations: list[Operation], num_tokens: int, num_threads: int) -> None:
    """Size the tasks of layers that have the same heads. Large ones read the keys less often."""
    heads, kv_heads, most = operations[0].heads, operations[0].kv_heads, attention.MAX_TASK_QUERIES
    groups = [size for size in range(min(most, heads), 0, -1) if heads // kv_heads % size == 0]
    group = next((size for size in groups if heads // size * num_tokens >= num_threads), 1)
    tokens = max(1, min(most // group, heads // group * num_tokens // (_TASKS_PER_THREAD * num_threads)))
    for operation in operations:
        operation.group, operation.repeats, operation.tokens_per_task = group, heads // group, tokens
