"""Read a model and its tokenizer from the Hub or a folder."""

import importlib.util
import pickle
import threading
from typing import Any

import torch
import transformers

from hfclient import errors
from hfclient.types.settings import LocalOptions
from local_backend.loading import hub, memory

# transformers changes torch's global state, such as the default dtype, while it builds a model.
_BUILD_LOCK = threading.Lock()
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


def load(name: str, options: LocalOptions, token: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer. Code from the model's repository runs only with `trust_remote_code`."""
    device = choose_device(options.device)
    dtype = choose_dtype(options.dtype, device)
    folder = hub.find(name, options.revision, token)
    if folder and not (folder / "config.json").exists() and not (folder / "adapter_config.json").exists():
        raise errors.NotFound(
            f"{name} has no config.json.", hint="Pass a folder that transformers saved.", status=404
        )
    path = name if folder is None else str(folder)
    source: dict[str, Any] = {
        "revision": options.revision,
        "token": token,
        "trust_remote_code": options.trust_remote_code,  # never None, which would ask at the terminal
    }
    part = "config"
    try:
        # The weights come last, so that a model which will be refused is not downloaded first.
        config = transformers.AutoConfig.from_pretrained(path, **source)
        auto_class = _auto_class(name, config)
        part = "tokenizer"
        tokenizer = _load_tokenizer(path, source, own_template=bool(options.chat_template))
        part = "weights"
        if folder is None and hub.download_weights(name, options.revision, token):
            source["use_safetensors"] = False  # or transformers asks the Hub to convert them, on a thread
        with _BUILD_LOCK:
            model, report = auto_class.from_pretrained(
                path,
                dtype=dtype,
                # Straight to the device, and not by way of a copy in the host's memory.
                device_map={"": device} if importlib.util.find_spec("accelerate") else None,
                attn_implementation=None,  # a config may name a kernel, which is code from the Hub
                weights_only=True,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # refused below, by name
                **source,
            )
        model = model.to(device).eval()
    except errors.HFClientError:
        raise
    except Exception as error:
        raise _translate_error(name, options, part, error) from error
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise errors.Unsupported(
            f"{name} lacks weights, such as {', '.join(missing[:3])}.",
            hint="Use a whole causal language model.",
        )
    if misshapen := sorted(entry[0] for entry in report["mismatched_keys"]):
        raise errors.Unsupported(
            f"{name} has weights of other shapes than its config.json says, "
            f"such as {', '.join(misshapen[:3])}.",
            hint="Check that they belong together.",
        )
    return model, tokenizer


def _auto_class(name: str, config: Any) -> Any:
    if not config.is_encoder_decoder:  # transformers would load the decoder alone, which writes nonsense
        remote_classes = getattr(config, "auto_map", None) or {}
        for auto_class in (transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText):
            if auto_class.__name__ in remote_classes or type(config) in auto_class._model_mapping:
                return auto_class
    raise errors.Unsupported(
        f"{name} is a {config.model_type} model, and not a causal language model.",
        hint="Use a decoder-only one.",
    )


def _load_tokenizer(path: str, source: dict[str, Any], *, own_template: bool) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, **source)
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer
    # transformers prefers mistral-common's tokenizer where that is installed, and it ignores every template.
    converted: Any = transformers.AutoTokenizer.from_pretrained(path, mistral_format=False, **source)
    if not (own_template or converted.chat_template):
        return tokenizer
    if converted.bos_token is None:
        converted.bos_token, converted.eos_token = tokenizer.bos_token, tokenizer.eos_token
        converted.add_bos_token = True
    return converted


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    """Chat models often end a turn with a token that only the generation config names."""
    found: set[int] = set()
    for value in (model.generation_config.eos_token_id, tokenizer.eos_token_id):
        found.update(value if isinstance(value, list) else () if value is None else [value])
    return found


def _translate_error(name: str, options: LocalOptions, part: str, error: Exception) -> errors.HFClientError:
    if from_hub := hub.translate_error(name, options.revision, error):
        return from_hub
    reason = str(error).strip().partition("\n")[0][:300]
    if isinstance(error, pickle.UnpicklingError):
        return errors.Unsupported(
            f"The pickled weights of {name} are damaged, or hold more than tensors and could run code.",
            hint="Use a copy saved as safetensors.",
        )
    if "trust_remote_code" in str(error):
        return errors.Unsupported(
            f"{name} needs code of its own.",
            code="remote_code_required",
            hint="If you trust its authors to run code here, pass LocalOptions(trust_remote_code=True).",
        )
    if memory.is_out_of_memory(error):
        return errors.ServerError(
            f"{name} does not fit in memory: {reason}",
            code="out_of_memory",
            hint='Use a smaller model, or LocalOptions(dtype="bfloat16").',
            status=500,
        )
    if part == "tokenizer":
        return errors.Unsupported(
            f"The tokenizer of {name} cannot be read: {reason}",
            hint="It needs tokenizer.json, tokenizer.model or tekken.json.",
        )
    if isinstance(error, ValueError | ImportError):
        return errors.Unsupported(
            f"{name} is not a causal language model that transformers can load here: {reason}"
        )
    kind, status = (errors.NotFound, 404) if isinstance(error, OSError) else (errors.ServerError, 500)
    return kind(
        f"The {part} of {name} could not be read: {type(error).__name__}: {reason}",
        hint="Check that its files are whole, or download them again.",
        status=status,
    )
