"""Decide how a quantised checkpoint is loaded, or refuse it by name.

transformers skips a method that it does not know with a log line, and then casts the stored values to floats
without their scales. So the config is checked before the download, and the tensors' types after it.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from hfclient import errors
from local_backend.loading import compressed_tensors, hub_kernels
from local_backend.loading.failures import examples, quantization_refusal, reason
from local_backend.loading.hub import ModelFiles

_FP8 = ("fp8", "mxfp8")
_DEQUANTIZED_AT_LOAD = (*_FP8, "mxfp4", "compressed-tensors")
_HUB_KERNELS = ("eetq", "fbgemm_fp8", "metal", "nvfp4")  # these have no other way to run
_PACKAGES = {
    "aqlm": "aqlm",
    "auto-round": "auto-round",
    "awq": "gptqmodel",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "gptq": "gptqmodel optimum",
    "hqq": "hqq",
    "quanto": "optimum-quanto",
    "quark": "amd-quark",
    "torchao": "torchao",
    "vptq": "vptq",
}
_ACTIVATION_SCALES = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "qscale_act",
)
# Integers also fill masks and tables of positions, which are not weights.
_WEIGHT = re.compile(r"(weight(_packed)?|weight\._data|W_q|_proj|_blocks)$")
_SCALE = re.compile(r"scale|zero_point|zeros$")


@dataclass(frozen=True)
class Quantization:
    """The method that transformers will apply, and its entry in the config."""

    name: str
    settings: dict[str, Any]


def prepare(
    files: ModelFiles,
    config: Any,
    device: torch.device,
    *,
    trust: bool,
    has_own_code: bool,
    for_adapter: bool,
) -> Quantization | None:
    """Refuse a method that cannot be applied, and mark in `config` one that is to be dequantised."""
    settings = _setting(config, "quantization_config")
    if not settings:
        if not has_own_code and (description := _named_elsewhere(files, config)):
            raise _unknown(files.name, description)
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    name = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
    if not is_bitsandbytes and (name not in AUTO_QUANTIZER_MAPPING or name == "gguf"):
        if has_own_code and name:  # its own layers may apply it, and the weights are checked after the load
            return None
        raise _unknown(files.name, _describe(name, settings, config))
    if name == "compressed-tensors":
        compressed_tensors.prepare(files.name, settings)
    elif name in _DEQUANTIZED_AT_LOAD:
        runs_on_kernels = trust and device.type == "cuda" and not for_adapter
        settings["dequantize"] = bool(settings.get("dequantize")) or not runs_on_kernels
    elif name in _HUB_KERNELS and not trust:
        raise hub_kernels.refusal(f"{files.name} is quantised with {name}, and needs a kernel")
    elif for_adapter and not is_bitsandbytes:
        raise errors.Unsupported(
            f"{files.name} is quantised with {name}, so an adapter cannot be merged into it exactly.",
            code="unsupported_quantization",
            hint="Set base_model_name_or_path in adapter_config.json to an unquantised copy.",
        )
    if getattr(_validate(files.name, name, settings, device), "dequantize", False):
        settings["dequantize"] = True  # as on a GPU that is too old for the kernels
    return Quantization(name, settings)


def _validate(name: str, method: str, settings: dict[str, Any], device: torch.device) -> Any:
    """Run transformers' own checks ahead of the download, and return the settings as they leave them."""
    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except Exception as error:  # each method's library fails in its own way
        hint = None
        if isinstance(error, ImportError) and method in _PACKAGES:
            hint = f"Run `pip install {_PACKAGES[method]}`, or use an unquantised copy."
        raise quantization_refusal(
            f"{name} is quantised with {method}, which cannot be applied here: {reason(error)}", hint
        ) from error
    return quantizer.quantization_config


def finish(model: Any, method: Quantization | None, *, for_adapter: bool) -> Any:
    """Dequantise what could not be as it was read."""
    if method and method.name == "compressed-tensors":
        compressed_tensors.decompress(model)
    if method and method.name == "mxfp4" and method.settings["dequantize"] and model.dtype == torch.float32:
        return model.float()  # older versions of transformers leave the experts in bfloat16
    # bitsandbytes is slow off CUDA, and would round a merged adapter away.
    if method and method.name == "bitsandbytes" and (for_adapter or model.device.type != "cuda"):
        return model.dequantize(model.dtype)
    return model


def check_tensors(name: str, stored: dict[str, torch.Tensor], method: Quantization | None) -> None:
    """Refuse quantised tensors that would be cast to floats with no scales, or with the wrong ones."""
    if method and method.name not in _DEQUANTIZED_AT_LOAD:
        return  # the method's own layers hold them, and lack weights if the layout is another
    quantized = sorted(key for key, tensor in stored.items() if _is_quantized(key, tensor))
    if bare := [key for key in quantized if _scale_of(key, stored, method) is None]:
        kind = str(stored[bare[0]].dtype).removeprefix("torch.")
        owner = bare[0].rpartition(".")[0]
        beside = sorted(key for key in stored if key.startswith(f"{owner}.") and _SCALE.search(key))
        cause = f"{method.name} has no scales for them" if method else "its config names no quantisation"
        dropped = f", so {examples(beside)} would be dropped" if beside else ""
        raise quantization_refusal(
            f"{name} has quantised weights ({kind}), such as {bare[0]}, but {cause}{dropped}."
        )
    if method and method.name in _FP8 and method.settings["dequantize"]:
        for key in quantized:
            _check_blocks(name, key, stored, method)
    if method and method.name == "compressed-tensors":
        compressed_tensors.check_experts(name, stored)


def is_for_activations(key: str, method: Quantization | None) -> bool:
    """A dequantised model does not round its activations, so it has no use for their scales."""
    return method is not None and method.name in _DEQUANTIZED_AT_LOAD and key.endswith(_ACTIVATION_SCALES)


def _setting(config: Any, key: str) -> Any:
    return getattr(config, key, None) or getattr(config.get_text_config(decoder=True), key, None)


def _named_elsewhere(files: ModelFiles, config: Any) -> str | None:
    """A quantisation in a place where transformers does not look."""
    if _is_mlx(config):
        return "MLX"
    content = files.read_json("hf_quant_config.json")
    # Without quant_algo, only the KV cache was to be quantised.
    if (settings := content.get("quantization") or content).get("quant_algo"):
        return f"{_describe('modelopt', settings, config)}, says its hf_quant_config.json"
    if _setting(config, "compression_config"):
        return "an early form of compressed-tensors (compression_config)"
    return None


def _is_mlx(config: Any) -> bool:
    settings = _setting(config, "quantization")
    return isinstance(settings, dict) and "bits" in settings


def _describe(name: object, settings: dict[str, Any], config: Any) -> str:
    if algorithm := settings.get("quant_algo") or str(name).startswith("modelopt"):
        label = "" if algorithm is True else f"{algorithm} in "
        return f"{name or 'modelopt'} ({label}NVIDIA ModelOpt's layout, with *.weight_scale tensors)"
    if name:
        return str(name)
    return "MLX" if _is_mlx(config) else f"an unnamed method ({examples(sorted(settings))} in its config)"


def _unknown(name: str, description: str) -> errors.Unsupported:
    return quantization_refusal(f"{name} is quantised with {description}. transformers cannot apply that.")


def _is_quantized(key: str, tensor: torch.Tensor) -> bool:
    if _SCALE.search(key.rpartition(".")[2]):
        return False
    return tensor.element_size() == 1 if tensor.is_floating_point() else bool(_WEIGHT.search(key))


def _scale_of(key: str, stored: dict[str, torch.Tensor], method: Quantization | None) -> torch.Tensor | None:
    owner = key.rpartition(".")[0]
    if method is None:
        names = []
    elif method.name in _FP8:
        names = [f"{key}_scale_inv", f"{owner}.scale", f"{owner}.qscale_weight"]
    elif method.name == "mxfp4":
        names = [key.removesuffix("_blocks") + "_scales"]
    else:
        names = [f"{owner}.weight_scale"]
    return next((stored[name] for name in names if name in stored), None)


def _check_blocks(name: str, key: str, stored: dict[str, torch.Tensor], method: Quantization) -> None:
    """transformers divides a matrix evenly among its scales, which is wrong if the last block is partial."""
    weight, scale = stored[key], _scale_of(key, stored, method)
    block = method.settings.get("weight_block_size", (128, 128) if method.name == "fp8" else None)
    if not block or scale is None or scale.ndim < 2 or not weight.is_floating_point():
        return
    for size, count, step in zip(weight.shape[-2:], scale.shape[-2:], block, strict=True):
        if 1 < count == -(-size // step) and size % step:
            raise quantization_refusal(
                f"{name} is quantised with {method.name} in blocks of {tuple(block)}, which do not divide "
                f"{key} of shape {tuple(weight.shape)}. transformers cannot dequantise that."
            )
