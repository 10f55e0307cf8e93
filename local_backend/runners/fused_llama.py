"""Llama, Mistral and Qwen as a short loop of tensor calls, with fused projections.

A small step is bound by the number of calls, and transformers' layers make three times as many as these do.
"""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.nn import functional

from local_backend.loading import memory
from local_backend.runners.batch import AttentionConfig, ForwardBatch
from local_backend.runners.layer_ops import HeadLayout, RMSNorm, TorchOps

if TYPE_CHECKING:
    from local_backend.kernels.cuda.triton_ops import TritonOps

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


def attention_config(attention: Any) -> AttentionConfig:
    window = getattr(attention, "sliding_window", None)
    if attention.config.model_type == "mistral":
        window = attention.config.sliding_window
    return AttentionConfig(attention.scaling, window)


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
        self.forward: TensorOp = functools.partial(functional.linear, weight=weight, bias=bias)


class _DecoderLayer:
    """The weights and settings of one transformer layer."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.config = attention_config(attention)
        self.input_norm = RMSNorm(layer.input_layernorm)
        self.qkv = _FusedLinear(attention.q_proj, attention.k_proj, attention.v_proj)
        has_norms = hasattr(attention, "q_norm")
        self.qk_norms = (RMSNorm(attention.q_norm), RMSNorm(attention.k_norm)) if has_norms else None
        self.out = _FusedLinear(attention.o_proj)
        self.post_attention_norm = RMSNorm(layer.post_attention_layernorm)
        self.gate_up = _FusedLinear(mlp.gate_proj, mlp.up_proj)
        self.down = _FusedLinear(mlp.down_proj)


class FusedLlama:
    """A `RaggedModel` that takes its weights from a transformers model."""

    supports_partial_logits = False

    def __init__(self, model: Any) -> None:
        body, config = model.model, model.config
        self.device: torch.device = model.device
        self._embeddings: torch.Tensor = body.embed_tokens.weight.data
        self._lm_head = _FusedLinear(model.lm_head)
        self._layers = [_DecoderLayer(layer) for layer in body.layers]
        self._final_norm = RMSNorm(body.norm)
        heads = config.num_attention_heads, config.num_key_value_heads, body.layers[0].self_attn.head_dim
        layout = HeadLayout(*heads, body.rotary_emb.inv_freq.float(), body.rotary_emb.attention_scaling)
        self._ops: TorchOps | TritonOps = TorchOps(layout)

    def with_triton_kernels(self) -> Self:
        """A model on the same weights, with fused kernels between its matrix products."""
        from local_backend.kernels.cuda.triton_ops import TritonOps

        model = copy.copy(self)
        model._ops = TritonOps(self._ops.layout)
        return model

    def hidden_states(self, batch: ForwardBatch) -> torch.Tensor:
        ops, last = self._ops, self._layers[-1]
        x, update = self._embeddings.index_select(0, batch.tokens), None
        rotation = ops.rotation(batch.positions, x.dtype)
        for layer in self._layers:
            x, normed = ops.add_norm(x, update, layer.input_norm)
            attended = ops.attend(batch, layer.qkv.forward(normed), rotation, layer.qk_norms, layer.config)
            if layer is last:  # the other tokens were needed only for their keys and values
                x = x.index_select(0, batch.sample_indices)
                attended = attended.index_select(0, batch.sample_indices)
                if not len(x):
                    return x
            x, normed = ops.add_norm(x, layer.out.forward(attended), layer.post_attention_norm)
            update = layer.down.forward(ops.silu_product(layer.gate_up.forward(normed)))
        return ops.add_norm(x, update, self._final_norm)[1]

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        return self._lm_head.forward(states).float()
