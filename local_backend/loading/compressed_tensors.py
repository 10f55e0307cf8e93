"""Dequantise the compressed-tensors format, where transformers alone would do it wrongly."""

import importlib
import re
from collections.abc import Iterable
from typing import Any

from local_backend.loading.failures import quantization_refusal

_LOST_FROM_EXPERTS = re.compile(r"\.experts\.\d+\.\w+\.weight_(global_scale|zero_point)$")


def prepare(name: str, settings: dict[str, Any]) -> None:
    """Choose in `settings` whether transformers dequantises as it reads, or `decompress` does afterwards."""
    # transformers ignores transforms, which is right only for those that are already in the weights.
    transforms = (settings.get("transform_config") or {}).get("config_groups") or {}
    places = {step["location"] for group in transforms.values() for step in group["apply"]}
    if places - {"weight_input", "weight_output"}:
        raise quantization_refusal(
            f"{name} is quantised with compressed-tensors, and rotates its activations (transform_config). "
            "transformers cannot apply that."
        )
    # As it reads, transformers takes every group for the first.
    schemes = [group.get("weights") for group in (settings.get("config_groups") or {}).values()]
    settings["dequantize"] = all(scheme == schemes[0] for scheme in schemes)
    settings["kv_cache_scheme"] = None
    settings.pop("run_compressed", None)


def check_experts(name: str, keys: Iterable[str]) -> None:
    if lost := next(filter(_LOST_FROM_EXPERTS.search, keys), None):
        raise quantization_refusal(
            f"{name} is quantised with compressed-tensors, and transformers would drop {lost} "
            "as it joins the experts."
        )


def decompress(model: Any) -> None:
    """Leave plain layers. The library's own would go on rounding their inputs."""
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.compressor.decompress_model(model)
        quantizer.remove_quantization_config(model)
    importlib.import_module("compressed_tensors.offload").remove_dispatch(model, onload_tensors=True)
    for module in model.modules():
        vars(module).pop("forward", None)
        if hasattr(module, "quantization_scheme"):
            for key, _ in list(module.named_parameters(recurse=False)):
                if key not in ("weight", "bias"):
                    delattr(module, key)
            module.to(model.dtype)
