"""Read a model and its tokenizer from the Hub or a folder.

The order is configs, tokenizer, weights, so that a model which will be refused is not downloaded first.
"""

import contextlib
import importlib.util
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from hfclient import errors
from hfclient.types.settings import LocalOptions
from local_backend.loading import (
    adapters,
    cpu_weights,
    hub,
    hub_kernels,
    quantization,
    tokenizer_files,
    weights,
)
from local_backend.loading.failures import reading
from local_backend.loading.mapped_files import FileStamp

# transformers changes torch's global state, such as the default dtype, while it builds a model.
BUILD_LOCK = threading.Lock()
_LOADED_WITH_TOWER = ("qwen3_5", "qwen3_5_moe")  # those that are tested so, with pictures and in batches
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if name is not None:
            torch.empty(1, device=device)
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)  # for this thread: Triton and graphs work on the current device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise errors.UsageError(
            f"The device {name!r} cannot be used: {reason}.", hint="Leave it unset."
        ) from None
    return device


def choose_dtype(name: object, device: torch.device) -> torch.dtype:
    if name is None:
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if (dtype := _DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise errors.UsageError(f"dtype must be one of {', '.join(_DTYPES)}, not {name!r}.")
    return dtype


def load(
    name: str, options: LocalOptions, token: str | None, files: hub.ModelFiles | None = None
) -> tuple[Any, Any]:
    """The model, with any adapter merged, and its tokenizer. Outside code needs `trust_remote_code`.

    `files` are the model's, if they have been found already.
    """
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    if options.quantize and device.type != "cpu":
        raise errors.Unsupported(
            f"Weights can be rounded to 8 bits only on the CPU, and the device is {device}.",
            code="quantize_needs_cpu",
            hint='Pass device="cpu", or leave quantize unset.',
        )
    files = files or hub.ModelFiles(name, options.revision, token)
    try:
        with hub_kernels.allowed(options.trust_remote_code):
            return _load(files, options, device, dtype)
    except (errors.NotFound, errors.Unsupported):
        files.check_gguf()
        raise


def _load(
    files: hub.ModelFiles, options: LocalOptions, device: torch.device, dtype: torch.dtype
) -> tuple[Any, Any]:
    trust = options.trust_remote_code
    keeps_weights = cpu_weights.applies(device, options)
    base, stack = adapters.find_base(files)
    with reading(base, "config"):
        config = read_config(base, trust)
        auto_classes = _auto_classes(base.name, config)
        has_own_code = trust and auto_classes[0].__name__ in (getattr(config, "auto_map", None) or {})
        method = quantization.prepare(
            base, config, device, trust=trust, has_own_code=has_own_code, for_adapter=bool(stack)
        )
    tokenizer = tokenizer_files.load(base, [adapter.files for adapter in stack], config, options)
    generation_configs = [_read_generation_config(adapter.files) for adapter in stack]

    with reading(base, "weights"):
        base.get("generation_config.json")
        paths = base.weights(getattr(config, "transformers_weights", None))
        stamps = [FileStamp.of(path.resolve()) for path in paths]
        stored = weights.read_headers(paths)
        if method or not has_own_code:
            quantization.check_tensors(base.name, stored, method)
        auto_class = auto_classes[-1 if _wants_tower(config, stack, stored) else 0]
        settings = build_settings(base, paths, device, trust)
        # Merging an adapter and dequantising both give weights that 16 bits would round.
        maps = keeps_weights and dtype == torch.float32 and not stack and method is None
        with BUILD_LOCK, cpu_weights.keeping_stored_types(stored) if maps else contextlib.nullcontext():
            model, report = auto_class.from_pretrained(base.path, config=config, dtype=dtype, **settings)
        weights.check(base.name, model, report, stored, method)
        if has_own_code and method is None:
            quantization.check_tensors(base.name, weights.converted_to_floats(model, stored), None)
        model = quantization.finish(model, method, for_adapter=bool(stack)).to(device).eval()

    for adapter, generation_config in zip(stack, generation_configs, strict=True):
        with BUILD_LOCK:
            model = adapter.merge_into(model)
        stamps += [FileStamp.of(path.resolve()) for path in adapter.paths]
        if generation_config is not None:
            if generation_config.eos_token_id is None:
                generation_config.eos_token_id = model.generation_config.eos_token_id
            model.generation_config = generation_config
    if stack:
        tokenizer_files.check_added_tokens(files.name, base, tokenizer, model, trust)
    if keeps_weights:
        with reading(base, "weights"):
            cpu_weights.prepare(model, quantize=options.quantize is not None)
    model.weight_files, model.has_remote_code = stamps, has_own_code
    model.hub_revision = base.revision  # for its processor, which is loaded at the first picture
    return model, tokenizer


def build_settings(
    files: hub.ModelFiles, paths: list[Path], device: torch.device, trust: bool
) -> dict[str, Any]:
    """The keywords of `from_pretrained` that load just these weights, and report on them."""
    settings = files.arguments(trust) | {
        # Straight to the device, and not by way of a copy in the host's memory.
        "device_map": {"": device} if importlib.util.find_spec("accelerate") else None,
        # Each of these three could bring a kernel, which is code from the Hub.
        "attn_implementation": None,
        "experts_implementation": None,
        "use_kernels": False,
        "weights_only": True,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # `weights.check` refuses them, by name
    }
    if any(path.suffix == ".bin" for path in paths):
        settings["use_safetensors"] = False  # or transformers asks the Hub to convert them, on a thread
    if files.get(hub.ADAPTER_CONFIG):  # transformers would attach it unchecked; it has no switch for that
        settings["adapter_kwargs"] = {"subfolder": "no-adapter"}
    return settings


def _wants_tower(config: Any, stack: list[adapters.Adapter], stored: Iterable[str]) -> bool:
    """Whether to load the class with the vision tower, where transformers also has one without."""
    if stack:  # an adapter names modules as did the class that it was trained on
        return any(adapter.names_a_language_model for adapter in stack)
    return config.model_type in _LOADED_WITH_TOWER and any("visual." in name for name in stored)


def read_config(files: hub.ModelFiles, trust: bool) -> Any:
    if files.get("config.json") is None:
        raise errors.NotFound(
            f"{files.name} has no config.json.", hint="Pass a model that transformers saved.", status=404
        )
    try:
        return transformers.AutoConfig.from_pretrained(files.path, **files.arguments(trust))
    except ValueError as error:
        content = files.read_json("config.json")
        kind = content.get("model_type")
        if not kind or kind in transformers.CONFIG_MAPPING or "AutoConfig" in (content.get("auto_map") or {}):
            raise
        raise errors.Unsupported(
            f"{files.name} has the model type {kind!r}, which is not one that transformers can load "
            f"in version {transformers.__version__}.",
            hint="If the model is newer than that, run `pip install --upgrade transformers`.",
        ) from error


def _read_generation_config(files: hub.ModelFiles) -> Any:
    with reading(files, "generation config"):
        content = files.read_json("generation_config.json")
        return transformers.GenerationConfig.from_dict(content) if content else None


def _auto_classes(name: str, config: Any) -> list[Any]:
    """The classes that can load the model, the one for text first."""
    remote_classes = getattr(config, "auto_map", None) or {}
    found = [
        auto_class
        for auto_class in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText)
        if auto_class.__name__ in remote_classes or type(config) in auto_class._model_mapping
    ]
    # transformers would load an encoder-decoder's decoder alone, which writes nonsense.
    if config.is_encoder_decoder or not found:
        raise errors.Unsupported(
            f"{name} is a {config.model_type} model, and not a causal language model.",
            hint="Use a decoder-only one.",
        )
    return found


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    """Chat models often end a turn with a token that only the generation config names."""
    found: set[int] = set()
    for value in (model.generation_config.eos_token_id, tokenizer.eos_token_id):
        found.update(value if isinstance(value, list) else () if value is None else [value])
    return found
