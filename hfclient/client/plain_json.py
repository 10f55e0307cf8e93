"""Copy the JSON data in a call's arguments."""

import json
import math
from collections.abc import Mapping
from typing import Any

import pydantic

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import check_size
from hfclient.types.images import Image

_SLICE = 1 << 20


def plain_json(name: str, value: Any) -> Any:
    """A private copy, so that the caller may change the original while a stream waits to be read."""
    check_size(name, value)
    try:
        return _copy(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise not_json(name, error) from None


def _copy(value: Any) -> Any:
    """What a round trip through JSON gives, but sharing the strings, which may be huge."""
    if type(value) is str:
        if not value.isascii():
            for start in range(0, len(value), _SLICE):
                check_time()
                value[start : start + _SLICE].encode()  # raises at a lone surrogate
        return value
    if value is None or isinstance(value, bool) or (type(value) is int and abs(value) < 2**64):
        return value
    check_time()
    if isinstance(value, dict):
        return {_copy(key if type(key) is str else _key(key)): _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copy, value))
    if isinstance(value, str):
        return _copy(str.__str__(value))  # an enum's own `str()` is its name
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, int | float):
        return json.loads(json.dumps(value, allow_nan=False))
    return _copy(dump(value))


def _key(key: object) -> object:
    [text] = json.loads(json.dumps({key: None}, allow_nan=False))
    return text


def dump(value: Any) -> object:
    """An object that is not JSON data itself, as data."""
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Image):
        raise TypeError("it holds an Image, whose place is directly in a message's list of content")
    raise TypeError(f"it holds a {type(value).__name__}")


def not_json(name: str, error: Exception) -> UsageError:
    if isinstance(error, UnicodeEncodeError):
        return UsageError(
            f"{name} holds a lone surrogate, {error.object[error.start]!a}, which is not text.",
            hint="Check how it was decoded.",
        )
    if isinstance(error, UnicodeDecodeError):
        return UsageError(
            f"{name} holds bytes that are not text.", hint="Encode them, as base64 for example."
        )
    return UsageError(f"{name} must be plain JSON data: {error}.")
