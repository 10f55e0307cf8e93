"""How a client behaves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from hfclient.errors import UsageError
from hfclient.types.pickling import unpickles_with_defaults
from hfclient.types.ranges import check_range
from hfclient.types.results import Status

DialectName = Literal["openai", "router", "tgi", "vllm", "sglang", "llamacpp", "ollama", "hfclient"]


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

    def __post_init__(self) -> None:
        if type(self.trust_remote_code) is not bool:  # the text "false" must not switch it on
            raise UsageError(f"trust_remote_code must be True or False, not {self.trust_remote_code!r}.")
        object.__setattr__(self, "max_batch", check_range("max_batch", self.max_batch))
        if self.cache_tokens is not None:
            object.__setattr__(self, "cache_tokens", check_range("cache_tokens", self.cache_tokens))
