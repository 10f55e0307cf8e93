"""A table's typed values as a text file would hold them, so that a row has one prompt in every format."""

import datetime
import decimal
import enum
import json
import math
import sys
from collections.abc import Callable, Mapping, Set
from typing import Any

import pydantic

from hfclient.types.images import Image, is_pillow_image

# Some readers of JSON Lines split lines at these too.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_ENCODE = json.JSONEncoder(ensure_ascii=False).encode


class ExactFloat(float):
    """A float that remembers its digits."""

    def __init__(self, literal: str) -> None:
        self.literal = literal


def dump_json(value: Any) -> str:
    if isinstance(value, ExactFloat):
        return value.literal
    if isinstance(value, dict):
        return "{" + ", ".join([f"{_ENCODE(key)}: {dump_json(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([dump_json(item) for item in value]) + "]"
    text = _ENCODE(value).translate(_LINE_SEPARATORS)
    return "null" if text in ("NaN", "Infinity", "-Infinity") else text


def to_text(value: Any) -> str:
    """A value as it appears in a prompt or a cell."""
    return value if isinstance(value, str) else "" if value is None else dump_json(value)


def plain_value(value: Any, opaque: Callable[[Any], Any], *, drop_nulls: bool) -> Any:
    """A cell as JSON. `opaque` converts what has no text: pictures, other bytes than UTF-8, and bare objects.

    A struct has every field that any row has, so `drop_nulls` leaves out those that this row lacks.
    """

    def convert(value: Any) -> Any:
        value = _builtin(value)
        if isinstance(value, Mapping):
            items = {str(convert(key)): convert(item) for key, item in value.items()}
            return {key: item for key, item in items.items() if item is not None or not drop_nulls}
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if isinstance(value, Set):  # whose order differs between processes
            return sorted(map(convert, value), key=repr)
        if isinstance(value, bytes):
            try:
                return value.decode()  # older writers of Parquet store strings as bare bytes
            except UnicodeDecodeError:
                return opaque(value)
        if isinstance(value, Image) or is_pillow_image(value) or _has_no_text(value):
            return opaque(value)
        return plain_scalar(value)

    return convert(value)


def plain_scalar(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        if value.is_finite():
            return ExactFloat(f"{value:f}")
        value = math.nan if value.is_nan() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)  # pandas' gap is NaN
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, datetime.datetime):  # Excel and pandas store a date as its midnight
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):  # pandas' subclass has another spelling
        return datetime.timedelta.__str__(value)
    return str(value)


def arrow_values(array: Any) -> list[Any]:
    """The Python values of an Arrow array."""
    if array.type == "float":  # widened directly, the float32 0.1 would be 0.10000000149011612
        array = array.cast("string").cast("double")
    values: list[Any] = array.to_pylist()
    return list(map(_maps_as_dicts, values)) if "map<" in str(array.type) else values


def is_a(value: object, module: str, *names: str) -> bool:
    """`isinstance`, with no import: an object cannot be of a library that has not been loaded."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name, ()) for name in names))


def without_progress_bar(value: Any) -> Any:
    return value.iterable if is_a(value, "tqdm", "tqdm") else value


def is_record(value: object) -> bool:
    """Whether it is an object with attributes of its own, such as an ORM's row, and not one value."""
    scalars = str | bytes | int | float | decimal.Decimal | datetime.date | datetime.time | datetime.timedelta
    is_picture = isinstance(value, Image) or is_pillow_image(value)
    return hasattr(plain := _builtin(value), "__dict__") and not (is_picture or isinstance(plain, scalars))


def _maps_as_dicts(value: Any) -> Any:
    """pyarrow gives a map as a list of pairs, and nothing else as a tuple."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: _maps_as_dicts(item) for key, item in value.items()}
    return list(map(_maps_as_dicts, value)) if isinstance(value, list) else value


def _builtin(value: Any) -> Any:
    """Python's own form of a library's value. Its marks for a missing one become `None`."""
    if value is None or type(value) in (str, int, float, bool, list, dict):
        return value
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return None
    if is_a(value, "numpy", "datetime64", "timedelta64"):  # in nanoseconds, `item` would give an int
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if is_a(value, "numpy", "floating"):
        return float(str(value))  # the shortest digits, at its own precision
    if is_a(value, "numpy", "ndarray") and value.dtype.kind in "mM":
        return list(value) if value.ndim else _builtin(value[()])
    if is_a(value, "pyarrow", "Scalar"):
        return _maps_as_dicts(value.as_py())
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, enum.Enum):
        return _builtin(value.value)
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump()
    for method in ("tolist", "to_list", "to_pylist"):  # of arrays and tensors, whose `str` is abridged
        if hasattr(value, method):
            return getattr(value, method)()
    return value


def _has_no_text(value: object) -> bool:
    """Whether `str` would give only a class and an address."""
    kind: Any = type(value)
    return kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__
