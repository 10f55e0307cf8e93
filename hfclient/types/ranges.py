"""The allowed range of every numeric setting, and the one error for a value outside it."""

import functools
import numbers
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hfclient.errors import UsageError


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
    # Clients.
    max_retries: _Int = Field(ge=0)
    cold_start_timeout: _Float = Field(ge=0)
    timeout: _Float = Field(gt=0)
    deadline: _Float = Field(gt=0)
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
            f"{label or name} must be {_describe(name)}, not {value!r}.", code="out_of_range"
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
