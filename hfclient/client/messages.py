"""Turn the caller's conversation into the plain messages of a request."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any, cast

import pydantic
import pydantic_core

from hfclient.client.plain_json import dump, not_json, plain_json
from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import Limit, check_size
from hfclient.types.images import Image, as_part, check_images, is_pillow_image
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS, REASONING_ALIASES
from hfclient.types.request import PREFIX_KEYS

MESSAGES = Limit(50_000, "messages", "Drop or summarise the oldest turns.")

_MESSAGE_KEYS = {"role", "content", "name", "refusal", "tool_calls", "tool_call_id", "function_call", "audio"}
_MESSAGE_KEYS |= {*PREFIX_KEYS, "cache_control"}  # providers' extensions
_REASONING_KEYS = PROVIDER_FIELDS | {"reasoning"}
_CALL_KEYS = {"id", "type", "function", "custom", "cache_control"} | PROVIDER_FIELDS
# What SDKs add to an answer. A dict may hold any other key, since chat templates read keys of their own.
_SDK_KEYS = {"parsed", "annotations", "provider_specific_fields"}
_SDK_FUNCTION_KEYS = {"parsed_arguments", "description"}
_TEXT_PART_KEYS = {"type", "text", "cache_control", "annotations"}
_MEDIA_PARTS = ("image_url", "video_url", "audio_url", "input_audio", "file", "document")


def list_messages(source: Any) -> list[Any]:
    """A conversation's turns, from a string or any ordered iterable, such as a data frame's array."""
    if isinstance(source, str):
        return [{"role": "user", "content": source}]
    rows: Iterable[Any] = ()
    if not isinstance(source, Mapping | Set | bytes | pydantic.BaseModel):
        with contextlib.suppress(TypeError):
            rows = iter(source)
    if not (turns := list(itertools.islice(rows, MESSAGES.maximum + 1))):
        raise UsageError(
            'messages must be a string, or a non-empty list of {"role": ..., "content": ...} dicts.'
        )
    MESSAGES.check(len(turns), "The conversation")
    return turns


def check_messages(source: object) -> list[Json]:
    turns = list_messages(source)
    check_size("messages", turns)
    check_images(
        [one for turn in turns for one in _images_in(_fields(turn).get("content"))], "The conversation"
    )
    messages = [_message(f"messages[{index}]", item) for index, item in enumerate(turns)]
    return cast("list[Json]", plain_json("messages", messages))


def _message(name: str, item: Any) -> Json:
    check_time()
    fields = _dump_message(name, item) if isinstance(item, pydantic.BaseModel) else _fields(item)
    if not isinstance(role := fields.get("role"), str):
        if isinstance(item, str | Image):
            raise UsageError(
                f'{name} must be a dict with a "role".',
                code="invalid_message",
                hint='Text and pictures go in one: {"role": "user", "content": [text, Image(...)]}.',
            )
        raise UsageError(
            f'{name} must be a dict with a "role".',
            code="invalid_message",
            hint="A result's .message will do too.",
        )
    # Servers answer 400 to `tool_calls: []` and to most nulls.
    message = {key: value for key, value in fields.items() if not _is_empty(value) and key not in _SDK_KEYS}
    if isinstance(calls := _as_list(message.get("tool_calls")), list):
        message["tool_calls"] = [_call(call) for call in calls]
        if _is_object(item):
            for call in objects_in(message["tool_calls"]):
                _complete_call(name, call)
        thought = message.get("reasoning")
        if isinstance(thought, str) and any(message.get(alias) == thought for alias in REASONING_ALIASES):
            del message["reasoning"]  # our copy of it
    # Only the dump of an answer has a null `refusal`.
    if _is_object(item) or fields.get("refusal", "") is None:
        message = _protocol_fields(name, message)
    if role in ("tool", "function") and "content" in fields:
        # A model's dump has no nulls, which in a tool's data mean something.
        result = _fields(item).get("content", fields["content"])
        result = _parts(name, result) if _images_in(result) else _as_list(result)
        message["content"] = _tool_result(f"{name}'s content", result)
    elif isinstance(_as_list(message.get("content")), list | Image):
        message["content"] = _parts(name, message["content"])
    elif role == "assistant" and "tool_calls" not in message:
        message.setdefault("content", "")
    if not isinstance(_as_list(message.get("content", "" if "tool_calls" in message else None)), str | list):
        raise UsageError(f'{name} needs a "content": a string, or a list of parts.')
    return message


def _images_in(content: object) -> list[Image]:
    parts = _as_list(content)
    return [part for part in (parts if isinstance(parts, list) else [parts]) if isinstance(part, Image)]


def _parts(name: str, content: object) -> list[object]:
    parts = [content] if isinstance(content, Image) else _as_list(content)
    for part in parts:
        check_time()
        if isinstance(part, bytes | os.PathLike) or is_pillow_image(part):
            raise UsageError(
                f"{name}'s content holds a bare {type(part).__name__}.",
                code="invalid_message",
                hint="If it is a picture, pass it as hfclient.Image(...).",
            )
    return list(map(as_part, parts))


def _dump_message(name: str, item: pydantic.BaseModel) -> Json:
    """Only the fields that may be sent, so that the others need not be JSON."""
    try:
        return item.model_dump(
            mode="json",
            include=_MESSAGE_KEYS | _REASONING_KEYS | {"images", "tool_name"},
            exclude={"tool_calls": {"__all__": {"function": _SDK_FUNCTION_KEYS}}},
            exclude_none=True,
            warnings=False,
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise not_json(name, error) from None


def _protocol_fields(name: str, message: Json) -> Json:
    """Reasoning goes back only with tool calls, where the model is still in the middle of its thought."""
    if "images" in message:
        raise UsageError(
            f"{name} has images, which OpenAI's protocol takes only as parts of the content.",
            code="invalid_message",
            hint='Put them there: "content": [text, Image(...)].',
        )
    known = _MESSAGE_KEYS | _REASONING_KEYS if "tool_calls" in message else _MESSAGE_KEYS
    kept = {key: value for key, value in message.items() if key in known and value is not False}
    if "tool_name" in message:  # Ollama's
        kept.setdefault("name", message["tool_name"])
    if audio := _fields(kept.get("audio")):
        kept["audio"] = {"id": audio.get("id")}
    return kept


def _call(item: object) -> object:
    check_time()
    fields = _fields(item)
    if not fields.keys() & {"function", "custom"}:
        return item  # a chat template may read calls of another shape
    call = {key: value for key, value in fields.items() if key in _CALL_KEYS and value is not None}
    if function := _fields(call.get("function")):
        call["function"] = {key: value for key, value in function.items() if key not in _SDK_FUNCTION_KEYS}
    return call


def _complete_call(name: str, call: Json) -> None:
    """Ollama's and Mistral's objects may lack the type, and hold the arguments as a dict."""
    if isinstance(function := call.get("function"), dict):
        call.setdefault("type", "function")
        if isinstance(arguments := function.get("arguments"), dict):
            function["arguments"] = json.dumps(plain_json(name, arguments), ensure_ascii=False)


def _tool_result(name: str, content: object) -> object:
    """Text and content parts go as they are, and any other value as JSON."""
    if isinstance(content, str | bytes | bytearray):
        return content
    if isinstance(content, list) and content and all(_is_part(_fields(item)) for item in content):
        return content
    try:
        data = pydantic_core.to_jsonable_python(content, fallback=dump)
    except (TypeError, ValueError, RecursionError) as error:
        raise not_json(name, error) from None
    return json.dumps(plain_json(name, data), ensure_ascii=False)


def _is_part(fields: Json) -> bool:
    """Data may happen to have a "type" or a "text", and servers would show the model only the text."""
    kind = fields.get("type")
    if kind == "text":
        given = {key for key, value in fields.items() if value is not None}
        return isinstance(fields.get("text"), str) and given <= _TEXT_PART_KEYS
    return kind in _MEDIA_PARTS and kind in fields


def _is_object(item: object) -> bool:
    """huggingface_hub's messages are dataclasses and dicts at once."""
    return not isinstance(item, Mapping) or dataclasses.is_dataclass(item)


def _fields(item: Any) -> Json:
    """One level of a dict or of an SDK's object."""
    if isinstance(item, pydantic.BaseModel):
        return dict(item)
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
