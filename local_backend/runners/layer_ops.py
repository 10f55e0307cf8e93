"""What a Llama layer does between its matrix products, in PyTorch."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

from local_backend.runners.batch import AttentionConfig, ForwardBatch

TensorPair = tuple[torch.Tensor, torch.Tensor]


class RMSNorm:
    """A transformers RMS norm, in fewer calls."""

    def __init__(self, module: Any) -> None:
        self.weight: torch.Tensor = module.weight.data
        self.epsilon: float = module.variance_epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class HeadLayout(NamedTuple):
    """The heads of a fused QKV projection, and their RoPE."""

    heads: int
    kv_heads: int
    head_dim: int
    frequencies: torch.Tensor
    rope_scale: float


class TorchOps:
    """The operations on any device. They may overwrite their inputs."""

    def __init__(self, layout: HeadLayout) -> None:
        self.layout = layout
        # Values are rotated by a zero angle, so that RoPE is applied to the whole QKV in one go.
        num_rotated, device = layout.heads + layout.kv_heads, layout.frequencies.device
        is_rotated = torch.arange(num_rotated + layout.kv_heads, device=device) < num_rotated
        self._frequencies = is_rotated[:, None, None] * layout.frequencies
        self._cos_scale = torch.where(is_rotated, layout.rope_scale, 1.0)[:, None, None]
        self._sin_scale = torch.cat([-self._cos_scale, self._cos_scale], 1)

    def add_norm(self, x: torch.Tensor, update: torch.Tensor | None, norm: RMSNorm) -> TensorPair:
        """The residual stream after `update`, and its norm."""
        if update is not None:
            x += update
        return x, norm.forward(x)

    def rotation(self, positions: torch.Tensor, dtype: torch.dtype) -> TensorPair:
        """A step's cosines and sines, as `attend` takes them."""
        angles = positions[:, None, None, None] * self._frequencies
        return (angles.cos() * self._cos_scale).to(dtype), (angles.sin() * self._sin_scale).to(dtype)

    def attend(
        self,
        batch: ForwardBatch,
        qkv: torch.Tensor,
        rotation: TensorPair,
        qk_norms: tuple[RMSNorm, RMSNorm] | None,
        config: AttentionConfig,
    ) -> torch.Tensor:
        """Normalise and rotate the queries and keys, store the keys and values, and attend."""
        heads, kv_heads, head_dim, _, _ = self.layout
        count, (cos, sin) = qkv.shape[0], rotation
        if qk_norms:
            parts = qkv.view(count, -1, head_dim).split([heads, kv_heads, kv_heads], 1)
            for norm, part in zip(qk_norms, parts, strict=False):
                part.copy_(norm.forward(part))
        qkv = qkv.view(count, -1, 2, head_dim // 2)
        qkv = qkv.flip(2).mul_(sin).addcmul_(qkv, cos).view(count, -1)
        query, kv = qkv.split_with_sizes((heads * head_dim, 2 * kv_heads * head_dim), 1)
        return batch.attend(query.view(count, heads, head_dim), kv, kv_heads, config)

    def silu_product(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, 1)
        return functional.silu(gate).mul_(up)
