"""Llama, Mistral and Qwen as a short loop of tensor calls, with fused projections.

A small step is bound by the number of calls, and transformers' layers make three times as many as these do.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from local_backend.kernels.cpu import fp16_linear
from local_backend.loading import memory
from local_backend.runners.batch import AttentionConfig, ForwardBatch

_FAMILIES = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
_STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}

TensorOp = Callable[[torch.Tensor], torch.Tensor]


def supports(model: Any) -> bool:
    """Remote code and quantised or adapter layers may share a class name and compute something else."""
    own = ("torch.nn.", "transformers.models.", "transformers.activations")
    return (
        type(model).__name__ in _FAMILIES
        and all(type(module).__module__.startswith(own) for module in model.modules())
        and model.config.hidden_act == "silu"
        and model.model.rotary_emb.rope_type in _STATIC_ROPE_TYPES
    )


class _FusedLinear:
    """Linear layers as one matrix. Their weights become views of it, so it takes no more memory."""

    def __init__(self, *modules: Any) -> None:
        weight = modules[0].weight.data
        bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
        if len(modules) > 1:
            weight = torch.cat([module.weight for module in modules])
            parts = weight.split([module.out_features for module in modules])
            for module, part in zip(modules, parts, strict=True):
                module.weight = torch.nn.Parameter(part, requires_grad=False)
            memory.trim_heap()
        self._weights = {"weight": weight, "bias": bias}
        self.forward: TensorOp = functools.partial(functional.linear, **self._weights)

    def use_fp16(self) -> None:
        if packed := fp16_linear.pack(**self._weights):
            self.forward, self._weights = packed, {}
            memory.trim_heap()


def _rms_norm(module: Any) -> TensorOp:
    weight, epsilon = module.weight.data, module.variance_epsilon
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda x: functional.rms_norm(x, weight.shape, weight, epsilon)
    # On the CPU `rms_norm` makes seven calls inside, and this makes four.
    scaled, floor = weight * len(weight) ** 0.5, weight.new_tensor((epsilon * len(weight)) ** 0.5)
    return lambda x: (x * scaled).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))


class _DecoderLayer:
    """The weights and settings of one transformer layer."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        window = getattr(attention, "sliding_window", None)
        if attention.config.model_type == "mistral":
            window = attention.config.sliding_window
        self.config = AttentionConfig(attention.scaling, window)
        self.input_norm = _rms_norm(layer.input_layernorm)
        self.qkv = _FusedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        has_norms = hasattr(attention, "q_norm")
        self.qk_norms = (_rms_norm(attention.q_norm), _rms_norm(attention.k_norm)) if has_norms else None
        self.out = _FusedLinear(attention.o_proj)
        self.post_attention_norm = _rms_norm(layer.post_attention_layernorm)
        self.gate_up = _FusedLinear(mlp.gate_proj, mlp.up_proj)
        self.down = _FusedLinear(mlp.down_proj)


class FusedLlama:
    """A `RaggedModel` that takes its weights from a transformers model."""

    def __init__(self, model: Any) -> None:
        body, config = model.model, model.config
        self.device: torch.device = model.device
        self.supports_partial_logits = self.device.type == "cpu"
        self._dtype = model.dtype
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._head_dim = body.layers[0].self_attn.head_dim
        self._embeddings: torch.Tensor = body.embed_tokens.weight.data
        self._head_weight: torch.Tensor = model.lm_head.weight.data
        self._lm_head = _FusedLinear(model.lm_head)
        self._layers = [_DecoderLayer(layer) for layer in body.layers]
        self._final_norm = _rms_norm(body.norm)
        # Values are rotated by a zero angle, so that RoPE is applied to the whole QKV in one go.
        num_rotated = self._heads + self._kv_heads
        is_rotated = torch.arange(num_rotated + self._kv_heads, device=self.device) < num_rotated
        self._frequencies = is_rotated[:, None, None] * body.rotary_emb.inv_freq.float()
        self._cos_scale = torch.where(is_rotated, body.rotary_emb.attention_scaling, 1.0)[:, None, None]
        self._sin_scale = torch.cat([-self._cos_scale, self._cos_scale], 1)

    def use_fp16(self) -> None:
        """Switch to 16-bit weights, a matrix at a time, so that both forms are never held whole."""
        linears = [linear for one in self._layers for linear in (one.qkv, one.out, one.gate_up, one.down)]
        fp16_linear.in_parallel(_FusedLinear.use_fp16, linears)
        self._lm_head.use_fp16()
        is_tied = self._head_weight.is_set_to(self._embeddings)
        self._embeddings = fp16_linear.downcast(self._embeddings)
        self._head_weight = self._embeddings if is_tied else fp16_linear.downcast(self._head_weight)

    def hidden_states(self, batch: ForwardBatch) -> torch.Tensor:
        heads, kv_heads, head_dim, count = self._heads, self._kv_heads, self._head_dim, len(batch.tokens)
        x = self._embeddings.index_select(0, batch.tokens).to(self._dtype)
        angles = batch.positions[:, None, None, None] * self._frequencies
        cos = (angles.cos() * self._cos_scale).to(x.dtype)
        sin = (angles.sin() * self._sin_scale).to(x.dtype)
        last = self._layers[-1]
        for layer in self._layers:
            qkv = layer.qkv.forward(layer.input_norm(x))
            if layer.qk_norms:
                parts = qkv.view(count, -1, head_dim).split([heads, kv_heads, kv_heads], 1)
                for norm, part in zip(layer.qk_norms, parts, strict=False):
                    part.copy_(norm(part))
            qkv = qkv.view(count, -1, 2, head_dim // 2)
            qkv = qkv.flip(2).mul_(sin).addcmul_(qkv, cos).view(count, -1)
            query, kv = qkv.split_with_sizes((heads * head_dim, 2 * kv_heads * head_dim), 1)
            attended = batch.attend(query.view(count, heads, head_dim), kv, kv_heads, layer.config)
            if layer is last:  # the other tokens were needed only for their keys and values
                x = x.index_select(0, batch.sample_indices)
                attended = attended.index_select(0, batch.sample_indices)
                if not len(x):
                    return x
            x += layer.out.forward(attended)
            gate, up = layer.gate_up.forward(layer.post_attention_norm(x)).chunk(2, 1)
            x += layer.down.forward(functional.silu(gate).mul_(up))
        return self._final_norm(x)

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        if tokens is None:
            return self._lm_head.forward(states).float()
        return functional.linear(states, self._head_weight.index_select(0, tokens).to(states.dtype)).float()
