"""Turn the caller's conversation into the plain messages of a request."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Set
from typing import Any, cast

import pydantic

from hfclient.errors import UsageError
from hfclient.types.json import Json
from hfclient.types.provider_fields import PROVIDER_FIELDS, REASONING_ALIASES
from hfclient.types.request import PREFIX_KEYS

_MESSAGE_KEYS = {"role", "content", "name", "refusal", "tool_calls", "tool_call_id", "function_call", "audio"}
_MESSAGE_KEYS |= {*PREFIX_KEYS, "cache_control"}  # providers' extensions
_CALL_KEYS = {"id", "type", "function", "custom", "cache_control"} | PROVIDER_FIELDS
# What SDKs add to an answer. A dict may hold any other key, since chat templates read keys of their own.
_SDK_KEYS = {"parsed", "annotations", "provider_specific_fields"}


def list_messages(source: object) -> list[Any]:
    """A conversation's turns, from a string or any ordered iterable, such as a data frame's array."""
    if isinstance(source, str):
        return [{"role": "user", "content": source}]
    turns = []
    if isinstance(source, Iterable) and not isinstance(source, Mapping | Set | bytes | pydantic.BaseModel):
        try:
            rows = iter(source)
        except TypeError:  # an array of no dimensions
            rows = iter(())
        turns = list(rows)
    if not turns:
        raise UsageError(
            'messages must be a string, or a non-empty list of {"role": ..., "content": ...} dicts.'
        )
    return turns


def check_messages(source: object) -> list[Json]:
    messages = [_message(f"messages[{index}]", item) for index, item in enumerate(list_messages(source))]
    return cast("list[Json]", plain_json("messages", messages))


def plain_json(name: str, value: Any) -> Any:
    """A private copy, so that the caller may change the original while a stream waits to be read."""
    try:
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False, default=_dump).encode())
    except UnicodeEncodeError:
        raise UsageError(
            f"{name} holds a lone surrogate, which is not text.", hint="Check how it was decoded."
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"{name} must be plain JSON data: {error}.") from None


def _message(name: str, item: Any) -> Json:
    fields = _fields(item)
    if not isinstance(role := fields.get("role"), str):
        raise UsageError(
            f'{name} must be a dict with a "role".',
            code="invalid_message",
            hint="A result's .message will do too.",
        )
    if fields.get("images") and _is_object(item):
        raise UsageError(
            f"{name} has images, which OpenAI's protocol takes only as parts of the content.",
            code="invalid_message",
            hint='Pass each as {"type": "image_url", "image_url": {"url": ...}}.',
        )
    # Servers answer 400 to `tool_calls: []` and to most nulls.
    message = {key: value for key, value in fields.items() if not _is_empty(value) and key not in _SDK_KEYS}
    if isinstance(calls := _as_list(message.get("tool_calls")), list):
        message["tool_calls"] = [_call(call) for call in calls]
    # Only the dump of an answer has a null `refusal`.
    if _is_object(item) or fields.get("refusal", "") is None:
        message = _protocol_fields(message)
    if any(message[alias] == message.get("reasoning") for alias in REASONING_ALIASES if alias in message):
        del message["reasoning"]  # our copy of it
    content = _as_list(fields.get("content"))
    if role in ("tool", "function") and not (
        content is None or isinstance(content, str) or _is_parts(content)
    ):
        message["content"] = json.dumps(plain_json(f"{name}'s content", content), ensure_ascii=False)
    elif role == "assistant" and "tool_calls" not in message:
        message.setdefault("content", "")
    if not isinstance(_as_list(message.get("content", "" if "tool_calls" in message else None)), str | list):
        raise UsageError(f'{name} needs a "content": a string, or a list of parts.')
    return message


def _protocol_fields(message: Json) -> Json:
    """Reasoning goes back only with tool calls, where the model is still in the middle of its thought."""
    known = _MESSAGE_KEYS | PROVIDER_FIELDS | {"reasoning"} if "tool_calls" in message else _MESSAGE_KEYS
    kept = {key: value for key, value in message.items() if key in known}
    if audio := _fields(kept.get("audio")):
        kept["audio"] = {"id": audio.get("id")}
    return kept


def _call(item: object) -> object:
    if not (fields := _fields(item)):
        return item
    call = {key: value for key, value in fields.items() if key in _CALL_KEYS and value is not None}
    if function := _fields(call.get("function")):
        call["function"] = {
            key: value for key, value in function.items() if key not in ("parsed_arguments", "description")
        }
    return call


def _is_parts(content: object) -> bool:
    """Whether a tool's result is content parts, and not data that happens to have a "type" or a "text"."""
    if not isinstance(content, list) or not content:
        return False
    return all(_is_part(_fields(item)) for item in content)


def _is_part(fields: Json) -> bool:
    kind = fields.get("type")
    if kind == "text":
        given = {key for key, value in fields.items() if value is not None}
        return isinstance(fields.get("text"), str) and given <= {
            "type",
            "text",
            "cache_control",
            "annotations",
        }
    media = ("image_url", "video_url", "audio_url", "input_audio", "file", "document")
    return kind in media and kind in fields


def _is_object(item: object) -> bool:
    """huggingface_hub's messages are dataclasses and dicts at once."""
    return not isinstance(item, Mapping) or dataclasses.is_dataclass(item)


def _fields(item: Any) -> Json:
    """One level of a dict or of an SDK's object, so that a field that is left out need not be JSON."""
    if isinstance(item, pydantic.BaseModel):
        return {**dict(item), **{name: getattr(item, name) for name in type(item).model_computed_fields}}
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        given = dict(item) if isinstance(item, Mapping) else {}
        return given | {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    return dict(item) if isinstance(item, Mapping) else {}


def _as_list(value: Any) -> Any:
    """Parquet's lists are read as NumPy arrays."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _is_empty(value: object) -> bool:
    return value is None or _as_list(value) == []


def _dump(value: Any) -> object:
    if isinstance(value, pydantic.BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
