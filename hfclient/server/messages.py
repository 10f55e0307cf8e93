"""The messages of a chat request.

Unknown fields are dropped, since clients send replies back with what their own types added.
"""

import re
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import AfterValidator, Field

from hfclient.client.messages import MESSAGES, check_messages
from hfclient.isolation import bounded, check_time, uncounted
from hfclient.server.body import invalid_field
from hfclient.types.images import PICTURES, headers, read_data_url
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS

_Item = TypeVar("_Item")
# Validation stops at the first bad item, so that a million of them do not cost a million errors.
FailFastList = Annotated[list[_Item], Field(fail_fast=True)]
_CPU_SECONDS = 10


def _check_time(item: _Item) -> _Item:
    check_time()
    return item


_TimedList = FailFastList[Annotated[_Item, AfterValidator(_check_time)]]


class _ImageURL(pydantic.BaseModel, strict=True):
    """An image, which must be inline."""

    url: str
    detail: Literal["auto", "low", "high"] | None = None

    @pydantic.field_validator("url")
    @classmethod
    def _check_inline(cls, url: str) -> str:
        with uncounted():  # a large image is no reason to copy the conversation to a worker
            is_inline = re.fullmatch(r"data:image/[a-z]+;base64,[A-Za-z0-9+/=]*+", url)
        if not is_inline:
            message = "This server fetches no URL or file. Send the image as data:image/png;base64,…"
            raise pydantic_core.PydanticCustomError("not_inline", message)
        return url


class _TextPartParam(pydantic.BaseModel, strict=True):
    """A text part of a message's content."""

    type: Literal["text"]
    text: str


class _RefusalPartParam(pydantic.BaseModel, strict=True):
    """An earlier refusal, which is passed on as text."""

    type: Literal["refusal"]
    refusal: str

    @pydantic.model_serializer
    def _as_text(self) -> Json:
        return {"type": "text", "text": self.refusal}


class _ThinkingPartParam(pydantic.BaseModel, strict=True):
    """Earlier reasoning, as Mistral writes it."""

    type: Literal["thinking"]
    thinking: _TimedList[_TextPartParam]


class _ImagePartParam(pydantic.BaseModel, strict=True):
    """An image part of a message's content."""

    type: Literal["image_url"]
    image_url: _ImageURL


class _FunctionCallParam(pydantic.BaseModel, strict=True):
    """The function and arguments of an earlier tool call."""

    name: str
    arguments: str | Json = "{}"


class _ToolCallParam(pydantic.BaseModel, strict=True, extra="allow"):
    """An earlier tool call."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: _FunctionCallParam

    @pydantic.model_validator(mode="after")
    def _keep_provider_fields(self) -> Self:
        _keep_extras(self, PROVIDER_FIELDS)
        return self


_ContentPart = Annotated[
    _TextPartParam | _ImagePartParam | _RefusalPartParam | _ThinkingPartParam, Field(discriminator="type")
]


class _MessageParam(pydantic.BaseModel, strict=True, extra="allow"):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: pydantic.SerializeAsAny[_TimedList[_ContentPart] | None] = None
    name: str | None = None
    tool_calls: _TimedList[_ToolCallParam] | None = None
    tool_call_id: str | None = None
    prefix: bool | None = None
    partial: bool | None = None

    @pydantic.field_validator("content", mode="wrap")
    @classmethod
    def _allow_string(cls, value: Any, validate_parts: pydantic.ValidatorFunctionWrapHandler) -> Any:
        """With a union type, an error in a part would be reported as "not a string"."""
        return value if isinstance(value, str) else validate_parts(value)

    @pydantic.model_validator(mode="after")
    def _keep_provider_fields(self) -> Self:
        """A thinking model wants its reasoning back only where it stopped to call a tool."""
        _keep_extras(self, {*PROVIDER_FIELDS, "reasoning"} if self.tool_calls else ())
        return self


_CONVERSATION = pydantic.TypeAdapter(
    Annotated[_TimedList[_MessageParam], Field(min_length=1)], config={"strict": True}
)


def read_messages(value: object) -> list[Json]:
    """The messages as the client would send them. Many take seconds, which a worker then spends."""
    if isinstance(value, list):
        MESSAGES.check(len(value), "The conversation")
    messages = bounded(_read_messages, value, subject="The conversation", seconds=_CPU_SECONDS)
    _check_pictures(messages)
    return messages


def _check_pictures(messages: list[Json]) -> None:
    """Only the limits. What it can read is for the backend to say."""
    parts = [part for message in messages for part in objects_in(message.get("content"))]
    urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
    PICTURES.check(len(urls), "The conversation")
    for number, url in enumerate(urls, 1):
        with uncounted():
            headers.check_limits(read_data_url(url, f"Picture {number}"), f"Picture {number}")


def _read_messages(value: object) -> list[Json]:
    try:
        messages = _CONVERSATION.validate_python(value)
    except pydantic.ValidationError as error:
        raise invalid_field(error, "messages") from None
    return check_messages(message.model_dump(exclude_none=True) for message in map(_check_time, messages))


def _keep_extras(model: pydantic.BaseModel, names: Collection[str]) -> None:
    extras = model.model_extra or {}
    model.__pydantic_extra__ = {name: value for name, value in extras.items() if name in names}
