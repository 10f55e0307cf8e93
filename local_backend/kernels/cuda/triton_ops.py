"""Launch the kernels of a Llama layer. Importing this needs Triton."""

import torch

from local_backend.kernels.cuda import layer_kernels
from local_backend.kernels.cuda.tuning import padded_size
from local_backend.runners.batch import AttentionConfig, ForwardBatch
from local_backend.runners.layer_ops import HeadLayout, RMSNorm, TensorPair

_BLOCK = 1024  # elements: one 16-byte load for each thread of four warps


class TritonOps:
    """`TorchOps` in one launch for each operation. Launches depend only on sizes, as CUDA graphs need."""

    def __init__(self, layout: HeadLayout) -> None:
        self.layout = layout

    def add_norm(self, x: torch.Tensor, update: torch.Tensor | None, norm: RMSNorm) -> TensorPair:
        count, size = x.shape
        total, normed = x if update is None else torch.empty_like(x), torch.empty_like(x)
        block = padded_size(size, 1)
        layer_kernels.add_norm[count,](
            x=x,
            update=x if update is None else update,
            weight=norm.weight,
            total=total,
            normed=normed,
            epsilon=float(norm.epsilon),
            SIZE=size,
            BLOCK=block,
            ADD=update is not None,
            num_warps=min(16, max(1, 4 * block // _BLOCK)),
        )
        return total, normed

    def rotation(self, positions: torch.Tensor, dtype: torch.dtype) -> TensorPair:
        angles = positions[:, None] * self.layout.frequencies
        return angles.cos(), angles.sin()

    def attend(
        self,
        batch: ForwardBatch,
        qkv: torch.Tensor,
        rotation: TensorPair,
        qk_norms: tuple[RMSNorm, RMSNorm] | None,
        config: AttentionConfig,
    ) -> torch.Tensor:
        heads, kv_heads, head_dim, _, rope_scale = self.layout
        query = qkv.new_empty(len(qkv), heads, head_dim)
        cache = batch.next_layer(qkv[:, heads * head_dim :], kv_heads, head_dim, config)
        all_heads, half_block = heads + 2 * kv_heads, padded_size(head_dim // 2, 1)
        head_block = min(padded_size(all_heads, 1), max(1, _BLOCK // half_block))
        layer_kernels.rotate_and_store[len(qkv), -(-all_heads // head_block)](
            qkv=qkv,
            cosines=rotation[0],
            sines=rotation[1],
            slots=batch.slots,
            query_weight=qk_norms[0].weight if qk_norms else qkv,
            key_weight=qk_norms[1].weight if qk_norms else qkv,
            query=query,
            kv=cache.kv,
            rope_scale=float(rope_scale),
            epsilon=float(qk_norms[0].epsilon if qk_norms else 0),
            HEADS=heads,
            KV_HEADS=kv_heads,
            HALF=head_dim // 2,
            HEAD_BLOCK=head_block,
            HALF_BLOCK=half_block,
            NORMS=qk_norms is not None,
        )
        return batch.attention(query, cache, config)

    def silu_product(self, gate_up: torch.Tensor) -> torch.Tensor:
        count, size = len(gate_up), gate_up.shape[1] // 2
        output = gate_up.new_empty(count, size)
        layer_kernels.silu_product[count, -(-size // _BLOCK)](gate_up, output, SIZE=size, BLOCK=_BLOCK)
        return output
