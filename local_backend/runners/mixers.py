"""The recurrent layers of hybrid models, on a ragged batch.

transformers lets us replace attention, and has no such interface for these layers. So each gets a forward
pass of ours, which uses the layer's own projections and norms around our convolution and scan.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from local_backend.kernels.recurrent import RecurrentStep

_Mixer = Callable[[RecurrentStep, torch.Tensor], torch.Tensor]
"""[token, hidden] to [token, hidden]."""


class _Convolution:
    """A depthwise `Conv1d`, and the activation after it."""

    def __init__(self, module: torch.nn.Conv1d, activation: str = "linear") -> None:
        self._weight, self._bias = module.weight[:, 0].T.float().contiguous(), module.bias
        self._activation = ACT2FN[activation]

    def __call__(self, step: RecurrentStep, inputs: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self._activation(step.convolve(inputs, self._weight, self._bias))
        return output


class _ShortConvolution:
    """LFM2's gated convolution."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._convolve = layer, _Convolution(layer.conv)

    def __call__(self, step: RecurrentStep, hidden: torch.Tensor) -> torch.Tensor:
        before, after, inputs = self._layer.in_proj(hidden).chunk(3, 1)
        output: torch.Tensor = self._layer.out_proj(after * self._convolve(step, before * inputs))
        return output


class _Mamba2:
    """Mamba-2, as Granite 4, Nemotron-H, Bamba and others have it."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._convolve = layer, _Convolution(layer.conv1d, layer.activation)
        self._rate = -layer.A_log.float().exp()

    def __call__(self, step: RecurrentStep, hidden: torch.Tensor) -> torch.Tensor:
        layer, count = self._layer, len(hidden)
        inner, keys = layer.intermediate_size, layer.n_groups * layer.ssm_state_size
        gate, mixed, interval = self._project(hidden).split([inner, layer.conv_dim, layer.num_heads], 1)
        value, key, query = self._convolve(step, mixed).split([inner, keys, keys], 1)
        value = value.view(count, layer.num_heads, -1)
        key, query = key.view(count, layer.n_groups, -1), query.view(count, layer.n_groups, -1)
        interval = functional.softplus(interval + layer.dt_bias.to(interval.dtype))
        interval = interval.clamp(*layer.time_step_limit).float()
        scanned = step.scan(query, key, value * interval[..., None], self._rate * interval)
        gated = self._gate(scanned.addcmul_(value, layer.D[:, None]).flatten(1), gate)
        output: torch.Tensor = layer.out_proj(gated.to(hidden.dtype))
        return output

    def _project(self, hidden: torch.Tensor) -> Any:
        return self._layer.in_proj(hidden)

    def _gate(self, scanned: torch.Tensor, gate: torch.Tensor) -> Any:
        return self._layer.norm(scanned, gate)


class _FalconMamba2(_Mamba2):
    """Falcon-H1 scales the projection, and may have no norm."""

    def _project(self, hidden: torch.Tensor) -> Any:
        layer = self._layer
        return layer.in_proj(hidden * layer.ssm_in_multiplier) * layer.mup_vector.flatten()

    def _gate(self, scanned: torch.Tensor, gate: torch.Tensor) -> Any:
        return super()._gate(scanned, gate) if self._layer.mamba_rms_norm else scanned * functional.silu(gate)


class _DeltaNet:
    """The gated delta rule, as Qwen3.5 has it."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._convolve = layer, _Convolution(layer.conv1d, layer.activation)
        self._rate = -layer.A_log.float().exp()

    def __call__(self, step: RecurrentStep, hidden: torch.Tensor) -> torch.Tensor:
        layer, count = self._layer, len(hidden)
        mixed, gate, beta, interval = self._project(hidden)
        both, value = self._convolve(step, mixed).split([2 * layer.key_dim, layer.value_dim], 1)
        both = both.view(count, 2, layer.num_k_heads, -1).float()
        query, key = (both * (both * both).sum(3, keepdim=True).add_(1e-6).rsqrt_()).unbind(1)
        log_decay = self._rate * functional.softplus(interval.float() + layer.dt_bias)
        value = value.view(count, layer.num_v_heads, -1)
        scanned = step.scan(query * layer.head_k_dim**-0.5, key, value, log_decay, beta).to(value.dtype)
        output: torch.Tensor = self._output(scanned.flatten(0, 1), gate.reshape(-1, layer.head_v_dim), count)
        return output

    def _project(self, hidden: torch.Tensor) -> tuple[Any, Any, Any, Any]:
        """Queries, keys and values together, the output's gate, beta, and the time step."""
        layer = self._layer
        beta = layer.in_proj_b(hidden).sigmoid()
        return layer.in_proj_qkv(hidden), layer.in_proj_z(hidden), beta, layer.in_proj_a(hidden)

    def _output(self, scanned: torch.Tensor, gate: torch.Tensor, count: int) -> Any:
        return self._layer.out_proj(self._layer.norm(scanned, gate).view(count, -1))


class _InterleavedDeltaNet(_DeltaNet):
    """Qwen3-Next has two projections, whose outputs are interleaved by head."""

    def _project(self, hidden: torch.Tensor) -> tuple[Any, Any, Any, Any]:
        layer = self._layer
        projected = layer.in_proj_qkvz(hidden[None]), layer.in_proj_ba(hidden[None])
        *mixed, gate, beta, interval = (
            part[0].flatten(1) for part in layer.fix_query_key_value_ordering(*projected)
        )
        return torch.cat(mixed, 1), gate, beta.sigmoid(), interval


class _OlmoDeltaNet(_DeltaNet):
    """OLMo has a projection for each input, and may let beta reach 2."""

    def _project(self, hidden: torch.Tensor) -> tuple[Any, Any, Any, Any]:
        layer = self._layer
        mixed = torch.cat([layer.q_proj(hidden), layer.k_proj(hidden), layer.v_proj(hidden)], 1)
        beta = layer.b_proj(hidden).sigmoid() * (2 if layer.allow_neg_eigval else 1)
        return mixed, layer.g_proj(hidden), beta, layer.a_proj(hidden)

    def _output(self, scanned: torch.Tensor, gate: torch.Tensor, count: int) -> Any:
        return self._layer.o_proj(self._layer.o_norm(scanned, gate).view(count, -1))


_MIXERS: dict[str, Callable[[Any], _Mixer]] = {
    "BambaMixer": _Mamba2,
    "FalconH1Mixer": _FalconMamba2,
    "GraniteMoeHybridMambaLayer": _Mamba2,
    "LaraMiniGatedDeltaNet": _DeltaNet,
    "Lfm2MoeShortConv": _ShortConvolution,
    "Lfm2ShortConv": _ShortConvolution,
    "Lfm3ShortConv": _ShortConvolution,
    "Mamba2Mixer": _Mamba2,
    "NemotronHMamba2Mixer": _Mamba2,
    "OlmoHybridGatedDeltaNet": _OlmoDeltaNet,
    "Qwen3NextGatedDeltaNet": _InterleavedDeltaNet,
    "Qwen3_5GatedDeltaNet": _DeltaNet,
    "Qwen3_5MoeGatedDeltaNet": _DeltaNet,
    "Zamba2MambaMixer": _Mamba2,
}


def recurrent_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Those that have a ragged forward pass. Remote code may share a name and compute something else."""
    return [
        module
        for module in model.modules()
        if type(module).__name__ in _MIXERS and type(module).__module__.startswith("transformers.models.")
    ]


class RaggedMixers:
    """Takes over recurrent layers. They run our forward pass inside `running`, and their own otherwise."""

    def __init__(self, layers: list[torch.nn.Module]) -> None:
        self._step: RecurrentStep | None = None
        for layer in layers:
            layer.forward = partial(self._forward, _MIXERS[type(layer).__name__](layer), layer.forward)

    @contextlib.contextmanager
    def running(self, step: RecurrentStep) -> Iterator[None]:
        self._step = step
        try:
            yield
        finally:
            self._step = None

    def _forward(
        self, ragged: _Mixer, own: Callable[..., Any], hidden_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self._step is None:
            return own(hidden_states, *args, **kwargs)
        return ragged(self._step, hidden_states[0])[None]
