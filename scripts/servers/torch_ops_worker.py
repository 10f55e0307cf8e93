"""A vLLM CPU worker whose missing C++ kernels are plain PyTorch. For tests: slow, but the server is real."""

# ruff: noqa: I001
import torch
from vllm.v1.worker.cpu_worker import CPUWorker  # first, as vLLM asks

from vllm import _custom_ops as ops


def slot_mapping(starts, positions, table, slots, block):
    total = int(starts[-1])
    rows = torch.repeat_interleave(torch.arange(len(starts) - 1), starts.diff().long())
    at = positions[:total]
    slots[:total] = table[rows, at // block].long() * block + at % block


def store(key, value, keys, values, slots, isa, **_):
    blocks, offsets = slots // keys.size(2), slots % keys.size(2)
    keys[blocks, :, offsets] = key[: len(slots)]
    values[blocks, :, offsets] = value[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        first, last = starts[row], starts[row + 1]
        blocks = block_table[row, : -(-length // key_cache.size(2))].long()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(last - first, length, dtype=torch.bool).tril(length - (last - first))
        q = query[first:last].transpose(0, 1)[None]
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[first:last] = mixed[0].transpose(0, 1)


def sample(logits, seeds):
    generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
    noise = [torch.empty(logits.size(1)).exponential_(generator=generator) for generator in generators]
    return (logits - torch.stack(noise).clamp_min(1e-30).log()).argmax(-1)


torch.ops._C.fused_gumbel_argmax = sample
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = store
ops.cpu_attention_with_kv_cache = attend


class Worker(CPUWorker):
    pass
