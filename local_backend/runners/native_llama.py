"""Llama, Mistral and Qwen on the CPU's kernels, a whole forward pass outside Python.

Reading the weights empties the processor's caches, and each call of torch after that costs tens of
microseconds. So a step makes few.
"""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from local_backend.kernels.cpu import products
from local_backend.kernels.cpu.matrix import Linear, Norm
from local_backend.kernels.cpu.paged_attention import (
    CpuAttention,
    attend_operation,
    rotate_and_store_operation,
    share_out,
)
from local_backend.kernels.cpu.pool import Operation, Program, Step, ThreadPool
from local_backend.kernels.cpu.stored_weight import matrix_of
from local_backend.runners.batch import ForwardBatch, KVCache
from local_backend.runners.fused_llama import attention_config

_MIN_CAPACITY = 256  # tokens. The system commits only the pages that are written


def _norm(module: Any) -> Norm:
    return Norm(module.weight.data.float().contiguous(), module.variance_epsilon)


class _NativeLayer:
    """The weights and settings of one transformer layer."""

    def __init__(self, pool: ThreadPool, layer: Any) -> None:
        def linear(*modules: Any, **options: Any) -> Linear:
            matrices = [matrix_of(module.weight) for module in modules]
            return Linear(pool.target, matrices, [module.bias for module in modules], **options)

        attention, mlp = layer.self_attn, layer.mlp
        self.config = attention_config(attention)
        self.qkv = linear(
            attention.q_proj, attention.k_proj, attention.v_proj, norm=_norm(layer.input_layernorm)
        )
        has_norms = hasattr(attention, "q_norm")
        self.qk_norms = (_norm(attention.q_norm), _norm(attention.k_norm)) if has_norms else None
        self.out = linear(attention.o_proj, accumulates=True)
        self.gate_up = linear(mlp.gate_proj, mlp.up_proj, norm=_norm(layer.post_attention_layernorm))
        self.down = linear(mlp.down_proj, is_gated=True, accumulates=True)


class _Pass(NamedTuple):
    """The operations of a forward pass, and the buffers that they are bound to."""

    kv_cache: KVCache
    residual: npt.NDArray[np.float32]
    attended: npt.NDArray[np.float32]
    for_all_tokens: Program
    for_sampled_tokens: Program
    """What follows the last attention. The other tokens were needed only for their keys and values."""
    attentions: list[Operation]
    keeps_alive: object


class NativeLlama:
    """A `RaggedModel` that reads a transformers model's weights where they lie."""

    supports_partial_logits = True

    def __init__(self, model: Any, pool: ThreadPool) -> None:
        body, head = model.model, model.lm_head
        self.device: torch.device = model.device
        self._pool = pool
        self._embeddings, self._head_matrix = matrix_of(body.embed_tokens.weight), matrix_of(head.weight)
        self._layers = [_NativeLayer(pool, layer) for layer in body.layers]
        self._final_norm = _norm(body.norm)
        self._head = Linear(pool.target, [self._head_matrix], [None], norm=self._final_norm)
        self._kv_heads, self._head_dim = model.config.num_key_value_heads, body.layers[0].self_attn.head_dim
        self._vocab_size = len(self._embeddings.data)
        self._frequencies, self._rope_scale = (
            body.rotary_emb.inv_freq.float(),
            body.rotary_emb.attention_scaling,
        )
        if 2 * len(self._frequencies) != self._head_dim:
            raise NotImplementedError("it rotates only a part of each head")
        self._bound: _Pass | None = None
        self._num_rotations = self._shared_out_for = 0

    def hidden_states(self, batch: ForwardBatch) -> torch.Tensor:
        """Before the final norm, which is fused with the LM head."""
        assert isinstance(batch.attention, CpuAttention)
        tokens, sampled, bound = batch.tokens.tolist(), batch.sample_indices.tolist(), self._bound
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:  # the kernels check no bounds
            raise IndexError("a token is outside the model's vocabulary")
        if bound is None or bound.kv_cache is not batch.kv_cache or len(bound.residual) < len(tokens):
            bound = self.bind(batch.kv_cache, max(len(tokens), _MIN_CAPACITY))
        if self._num_rotations < batch.attention.length:
            self._compute_rotations(max(2 * batch.attention.length, _MIN_CAPACITY))
        step = batch.attention.step(
            tokens=batch.tokens.data_ptr(), slots=batch.slots.data_ptr(), rotations=self._rotations.data_ptr()
        )
        if len(tokens) != self._shared_out_for:
            share_out(bound.attentions, len(tokens), self._pool.num_threads)
            self._shared_out_for = len(tokens)
        self._pool.run(bound.for_all_tokens, step)
        if len(sampled) < len(tokens):
            for buffer in (bound.residual, bound.attended):
                buffer[: len(sampled)] = buffer[sampled]
        self._pool.run(bound.for_sampled_tokens, Step(len(sampled)))
        return torch.from_numpy(bound.residual[: len(sampled)].copy())

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        if tokens is None:
            return self._head(self._pool, states)
        head = Linear(self._pool.target, [self._head_matrix.rows(tokens)], [None], norm=self._final_norm)
        return head(self._pool, states)

    def bind(self, kv_cache: KVCache, capacity: int = _MIN_CAPACITY) -> _Pass:
        """Allocate the cache's layers, and buffers for `capacity` tokens."""
        first, target = self._layers[0], self._pool.target
        widest = max(first.qkv.columns, first.out.columns, first.down.columns)
        widths = products.padded(first.out.width), first.qkv.width, first.out.columns, first.gate_up.width
        wide, qkv, attended, gate_up, packed = (
            torch.empty(capacity, width, dtype=torch.float32)
            for width in (*widths, products.packed_stride(widest))
        )
        queries, kv = qkv.split([first.out.columns, 2 * self._kv_heads * self._head_dim], 1)
        residual, operations = wide[:, : first.out.width], [self._embeddings.lookup(target, wide)]
        attentions, self._shared_out_for = [], 0
        for number, layer in enumerate(self._layers):
            cache = kv_cache.layer(number, kv, self._kv_heads, self._head_dim)
            operations += layer.qkv.bind(residual, packed, qkv)
            operations.append(rotate_and_store_operation(target, queries, kv, cache, layer.qk_norms))
            attentions.append(attend_operation(target, queries, attended, cache, layer.config))
            operations.append(attentions[-1])
            operations += layer.out.bind(attended, packed, residual)
            operations += layer.gate_up.bind(residual, packed, gate_up)
            operations += layer.down.bind(gate_up, packed, residual)
        cut = operations.index(attentions[-1]) + 1
        programs = Program(operations[:cut]), Program(operations[cut:])
        self._bound = _Pass(
            kv_cache, residual.numpy(), attended.numpy(), *programs, attentions, (qkv, gate_up, packed)
        )
        return self._bound

    def _compute_rotations(self, length: int) -> None:
        angles = torch.arange(length, dtype=torch.float32)[:, None] * self._frequencies
        self._rotations = torch.cat([angles.cos(), angles.sin()], 1) * self._rope_scale
        self._num_rotations = length
