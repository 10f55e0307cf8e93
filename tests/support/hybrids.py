"""Small hybrid models whose recurrent state matters: it decays slowly, and is a large part of each output."""

import torch
import transformers

from tests.support.parts import random_config

_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_QWEN = _DELTA_NET | {
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
}
_MROPE = {"rope_parameters": _QWEN["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = _EXPERTS | {"shared_expert_intermediate_size": 16}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 16}
_GRANITE = _MAMBA | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 32,
}
_NEMOTRON = {
    "mamba_num_heads": 8,
    "mamba_head_dim": 8,
    "ssm_state_size": 6,
    "n_groups": 2,
    "chunk_size": 16,
}
_FALCON = _MAMBA | {"mamba_d_ssm": 64, "mamba_n_groups": 2, "ssm_multipliers": [0.9, 1.1, 1.2, 0.8, 0.7]}

HYBRIDS = {
    "Qwen3_5Text": _QWEN | _MROPE,
    "Qwen3_5MoeText": _QWEN | _MROPE | _SHARED_EXPERT,
    "Qwen3Next": _QWEN | _SHARED_EXPERT,
    "OlmoHybrid": _DELTA_NET,
    "LaraMini": _DELTA_NET | _SHARED_EXPERT,
    "Lfm2": _LFM2 | {"conv_bias": True},
    "Lfm2Moe": _LFM2 | _EXPERTS | {"num_dense_layers": 1},
    "Lfm3": _LFM2 | {"layer_types": ["conv", "sliding_attention", "full_attention"], "sliding_window": 24},
    "GraniteMoeHybrid": _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "GraniteMoeHybrid-dense": _GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "NemotronH": _NEMOTRON | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*M"},
    "NemotronH-experts": _NEMOTRON
    | {
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "ME*M",
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "Bamba": _MAMBA | {"attn_layer_indices": [1], "time_step_limit": (0.2, 0.8)},
    "FalconH1": _FALCON | {"ssm_in_multiplier": 1.3},
    "FalconH1-norm": _FALCON | {"mamba_rms_norm": True},
    "Mamba2": {"num_heads": 8, "state_size": 6, "n_groups": 2, "chunk_size": 16},
    "Zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": ["mamba", "hybrid", "hybrid"],
        "n_mamba_heads": 8,
        "mamba_d_state": 6,
        "chunk_size": 16,
        "head_dim": 16,
    },
}


def hybrid_config(case, **settings):
    return random_config(case.partition("-")[0], **HYBRIDS[case] | settings)


def hybrid_model(case, **settings):
    torch.manual_seed(0)
    return with_long_memory(transformers.AutoModelForCausalLM.from_config(hybrid_config(case, **settings)))


def with_long_memory(model):
    """transformers starts states that forget within a few tokens. The weights are rounded to fit 16 bits."""
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        if name.endswith("A_log"):
            weight.uniform_(-5, -1)
        elif name.endswith(("dt_bias", "conv1d.weight", "conv.conv.weight")):
            weight.normal_(0, 0.5)
        elif name.endswith("mixer.out_proj.weight"):
            weight.normal_(0, 0.2)
        elif weight.dim() == 1:
            weight.add_(0.2 * torch.randn_like(weight))
        weight.copy_(weight.bfloat16())
    return model
