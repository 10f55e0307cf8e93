"""The layers of today's models. CI compiles the kernels for each, and scripts/gpu-check runs them."""

from typing import NamedTuple

import torch

from local_backend.runners.batch import AttentionConfig, LayerCache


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
