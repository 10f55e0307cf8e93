"""The layers of today's models. CI compiles the kernels for each, and scripts/gpu-check runs them."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from local_backend.runners.batch import AttentionConfig, ForwardBatch, KVCache, LayerCache
from local_backend.runners.layer_ops import HeadLayout, RMSNorm


class HeadShape(NamedTuple):
    """The heads of an attention layer."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    softcap: float | None = None
    has_sinks: bool = False

    def layer(self, dtype: torch.dtype, device: torch.device) -> tuple[int, LayerCache, AttentionConfig]:
        """Its heads, a cache of one block, and its settings."""
        kv = torch.empty(16, self.kv_heads * (self.key_size + self.value_size), dtype=dtype, device=device)
        sinks = torch.linspace(-3, 3, self.heads).to(device, dtype) if self.has_sinks else None
        cache = LayerCache(kv, self.kv_heads, self.key_size, self.value_size)
        return self.heads, cache, AttentionConfig(self.key_size**-0.5, None, self.softcap, sinks)


HEAD_SHAPES = {
    "SmolLM2 135M": HeadShape(9, 3, 64, 64),
    "Llama 3.2 1B": HeadShape(32, 8, 64, 64),
    "Llama 3.1 8B": HeadShape(32, 8, 128, 128),
    "Qwen2.5 7B": HeadShape(28, 4, 128, 128),
    "Qwen3 32B": HeadShape(64, 8, 128, 128),
    "Qwen3-Next": HeadShape(16, 2, 256, 256),
    "gpt-oss": HeadShape(64, 8, 64, 64, has_sinks=True),
    "Gemma 2 9B": HeadShape(16, 8, 256, 256, softcap=50.0),
    "Gemma 4, small": HeadShape(8, 2, 512, 512),
    "Gemma 4, large": HeadShape(32, 4, 512, 512),
    "Phi-3 mini": HeadShape(32, 32, 96, 96),
    "DeepSeek-V3": HeadShape(128, 128, 192, 128),
}
# Of those with fused layers: the hidden size, the intermediate size, and whether queries and keys have norms.
LAYER_SHAPES = {
    "SmolLM2 135M": (576, 1536, False),
    "Llama 3.1 8B": (4096, 14336, False),
    "Qwen2.5 7B": (3584, 18944, False),
    "Qwen3 32B": (5120, 25600, True),
}


def run_layer(
    make_ops: Any, name: str, count: int, dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    """What each fused operation gives for `count` random tokens, which are the same in any dtype."""
    (hidden, intermediate, has_norms), (heads, kv_heads, size, *_) = LAYER_SHAPES[name], HEAD_SHAPES[name]
    generator = torch.Generator(device).manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).bfloat16().to(dtype)

    def norm(width: int) -> RMSNorm:
        return RMSNorm(SimpleNamespace(weight=random(width), variance_epsilon=1e-6))

    ops = make_ops(HeadLayout(heads, kv_heads, size, torch.logspace(0, -4, size // 2, device=device), 1.2))
    slots = torch.arange(2 * count, 0, -1, device=device)[count:]  # a slice, aligned as it may be
    batch = ForwardBatch(slots, slots, slots, slots, lambda query, *_: query, KVCache(count + 16))
    qkv, norms = random(count, (heads + 2 * kv_heads) * size), (norm(size), norm(size)) if has_norms else None
    return [
        ops.add_norm(random(count, hidden), None, norm(hidden))[1],
        *ops.add_norm(random(count, hidden), random(count, hidden), norm(hidden)),
        ops.attend(batch, qkv, ops.rotation(slots, dtype), norms, AttentionConfig(1.0)),
        batch.kv_cache.layer(0, qkv, kv_heads, size).kv[slots],
        ops.silu_product(random(count, 2 * intermediate)),
    ]
