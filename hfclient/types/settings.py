"""How a client behaves, and the allowed range of every numeric setting."""

import functools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hfclient.errors import UsageError
from hfclient.limits import abridge
from hfclient.types.results import Status, unpickles_with_defaults


def _builtin(value: object) -> object:
    """Strict mode would refuse NumPy's numbers."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)


_Int = Annotated[int, BeforeValidator(_builtin)]
_Float = Annotated[float, BeforeValidator(_builtin)]


class NumericSettings(BaseModel):
    """Settings by their keyword. Only `check_range` makes one, to validate one field at a time."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    # Generation.
    max_tokens: _Int = Field(ge=1)
    temperature: _Float = Field(ge=0)
    top_p: _Float = Field(gt=0, le=1)
    top_k: _Int = Field(ge=0)
    min_p: _Float = Field(ge=0, le=1)
    repetition_penalty: _Float = Field(gt=0)
    frequency_penalty: _Float = Field(ge=-2, le=2)
    presence_penalty: _Float = Field(ge=-2, le=2)
    seed: _Int = Field(ge=0, le=2**63 - 1)
    n: _Int = Field(ge=1, le=128)
    top_logprobs: _Int = Field(ge=0, le=20)
    validation_retries: _Int = Field(ge=0)
    max_examples: _Int = Field(ge=0)
    # Embedding and reranking.
    dimensions: _Int = Field(ge=1)
    top_n: _Int = Field(ge=1)
    # Clients.
    max_retries: _Int = Field(ge=0)
    cold_start_timeout: _Float = Field(ge=0)
    timeout: _Float = Field(gt=0)
    deadline: _Float = Field(gt=0)
    fallback_after: _Float = Field(ge=0)
    requests_per_minute: _Float = Field(gt=0)
    tokens_per_minute: _Float = Field(gt=0)
    # Batches.
    concurrency: _Int = Field(ge=1)
    batch_size: _Int = Field(ge=1)
    actors: _Int = Field(ge=1)
    # LocalOptions.
    max_batch: _Int = Field(ge=1)
    cache_tokens: _Int = Field(ge=16)


def check_range(name: str, value: object, label: str | None = None) -> Any:
    """`value` as a plain int or float. `label` is the name for the error, such as a flag."""
    settings = _blank().model_copy()
    try:
        settings.__pydantic_validator__.validate_assignment(settings, name, value)
    except ValidationError:
        raise UsageError(
            f"{label or name} must be {_describe(name)}, not {abridge(value)}.", code="out_of_range"
        ) from None
    return getattr(settings, name)


@functools.cache
def _blank() -> NumericSettings:
    NumericSettings.model_rebuild()
    return NumericSettings.model_construct()


def _describe(name: str) -> str:
    field = NumericSettings.model_fields[name]
    bounds = [
        f"{words} {getattr(bound, key)}"
        for key, words in (("ge", "at least"), ("gt", "above"), ("le", "at most"))
        for bound in field.metadata
        if hasattr(bound, key)
    ]
    return f"{'a whole number' if field.annotation is int else 'a number'}, {' and '.join(bounds)}"


DialectName = Literal[
    "openai", "router", "tgi", "tei", "vllm", "sglang", "llamacpp", "ollama", "hfclient", "transformers"
]


class Options(TypedDict, total=False):
    """The keywords of `with_options`."""

    api_key: str | None
    wait_for_model: bool
    cold_start_timeout: float | None
    max_retries: int
    timeout: float | None
    deadline: float | None
    repair: bool
    resume: bool
    on_status: Callable[[Status], object] | None
    headers: Mapping[str, str] | None
    fallback_after: float | None
    defaults: Mapping[str, Any] | None
    model: str | None


@unpickles_with_defaults
@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """A client's options, all of them set and checked."""

    api_key: str | None = field(repr=False)
    wait_for_model: bool
    cold_start_timeout: float | None
    max_retries: int
    timeout: float | None
    deadline: float | None
    repair: bool
    resume: bool
    on_status: Callable[[Status], object] | None
    headers: Mapping[str, str] | None = field(repr=False)
    fallback_after: float | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Keywords of a call, each under its first name, with those that a backend is sent in checked form."""
    instrument: bool = False


@unpickles_with_defaults
@dataclass(frozen=True, slots=True, kw_only=True)
class LocalOptions:
    """Settings of `backend="local"`."""

    device: str | None = None
    """A torch device. By default CUDA if there is one, and else the CPU."""
    dtype: str | None = None
    """"float32", "bfloat16" or "float16". By default 32 bits on the CPU and 16 on CUDA."""
    revision: str | None = None
    """A branch, tag or commit of the model's repository."""
    max_batch: int = 64
    """How many replies are generated at once. Others queue."""
    cache_tokens: int | None = None
    """The size of the KV cache, which all requests share. By default it is sized from memory."""
    chat_template: str | None = None
    """A Jinja template to use in place of the model's own."""
    show_schema: bool = True
    """Add the JSON schema to a chat's system turn when the prompt lacks it."""
    trust_remote_code: bool = False
    """Run the model and tokenizer classes that come in the model's repository."""
    fast_paths: bool = True
    """`False` runs the stock model in ordinary PyTorch, with no speculative decoding, for comparison."""
    quantize: Literal["int8"] | None = None
    """Round the weights to 8 bits as they load, on the CPU. It is faster and smaller, and lossy."""

    def __post_init__(self) -> None:
        if type(self.trust_remote_code) is not bool:  # the text "false" must not switch it on
            raise UsageError(f"trust_remote_code must be True or False, not {self.trust_remote_code!r}.")
        if self.quantize not in (None, "int8"):
            raise UsageError(f'quantize must be "int8" or None, not {self.quantize!r}.')
        object.__setattr__(self, "max_batch", check_range("max_batch", self.max_batch))
        if self.cache_tokens is not None:
            object.__setattr__(self, "cache_tokens", check_range("cache_tokens", self.cache_tokens))
