"""Turn what the libraries raise during a load into errors that name the cause."""

import contextlib
import json
import pickle
from collections.abc import Iterator

from hfclient import errors
from local_backend.loading import hub, memory


@contextlib.contextmanager
def reading(files: hub.ModelFiles, part: str) -> Iterator[None]:
    """`part` is what is being read, such as "config" or "weights"."""
    try:
        yield
    except errors.HFClientError:
        raise
    except Exception as error:
        from_hub = hub.translate_error(files.name, files.revision, error)
        raise from_hub or _translate(files.name, part, error) from error


def reason(error: BaseException) -> str:
    """A library's message, on one line of bounded length."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def examples(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def quantization_refusal(message: str, hint: str | None = None) -> errors.Unsupported:
    return errors.Unsupported(
        message,
        code="unsupported_quantization",
        hint=hint
        or "Use an unquantised copy, or run this one on a server such as vLLM and pass its base_url.",
    )


def _translate(name: str, part: str, error: Exception) -> errors.HFClientError:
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
            f"{name} does not fit in memory: {reason(error)}",
            code="out_of_memory",
            hint='Use a smaller model, or LocalOptions(dtype="bfloat16").',
            status=500,
        )
    if isinstance(error, ImportError):
        # transformers reports a failed lazy import as its own, so the first error names the package.
        while isinstance(error.__cause__, ImportError):
            error = error.__cause__
        return errors.Unsupported(
            f"{name} needs a package that is missing, or of another version: {reason(error)}",
            hint="Install it with pip, and load the model again.",
        )
    if part == "tokenizer":
        return errors.Unsupported(
            f"The tokenizer of {name} cannot be read: {reason(error)}",
            hint="It needs tokenizer.json, tokenizer.model or tekken.json.",
        )
    cause = f"{type(error).__name__}: {reason(error)}"
    if part == "adapter" and not isinstance(error, OSError):
        return errors.Unsupported(
            f"The adapter {name} cannot be merged into its base model: {cause}",
            hint="Check base_model_name_or_path in its adapter_config.json, and that peft is up to date.",
        )
    if part.endswith("config") and not isinstance(error, OSError):
        return errors.Unsupported(
            f"The {part} of {name} is not valid: {cause}",
            hint="Correct it, or upgrade the library that wrote it.",
        )
    is_conversion = isinstance(error, RuntimeError) and "conversion of the weights" in str(error)
    is_refusal = isinstance(error, ValueError | NotImplementedError)
    if is_conversion or (is_refusal and not isinstance(error, json.JSONDecodeError)):
        return errors.Unsupported(
            f"transformers cannot build {name} from its config and weights: {cause}",
            hint="Check that they belong together, and that transformers is up to date.",
        )
    kind, status = (errors.NotFound, 404) if isinstance(error, OSError) else (errors.ServerError, 500)
    return kind(
        f"The {part} of {name} could not be read: {cause}",
        hint="Check that its files are whole, or download them again.",
        status=status,
    )
