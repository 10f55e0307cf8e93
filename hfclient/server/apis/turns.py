"""What the Responses and Messages routes share in translating their requests to a chat's."""

import base64
import json
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import BeforeValidator

from hfclient.isolation import check_time
from hfclient.server.body import parse_body
from hfclient.server.errors import HTTPError, invalid_request
from hfclient.server.messages import FailFastList
from hfclient.types.json import Json
from hfclient.types.provider_fields import PROVIDER_FIELDS
from hfclient.types.wire import Message

_Part = TypeVar("_Part")
_STATE_PREFIX = "hfclient:"


class PartModel(pydantic.BaseModel, strict=True):
    """Unknown fields are dropped, since clients send replies back with what their own types added."""


def _string_as_part(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Parts = Annotated[FailFastList[_Part], BeforeValidator(_string_as_part)]
"""A list of parts, or a string in place of one text part."""


def only_types(what: str, *kinds: str, default: str | None = None) -> BeforeValidator:
    """Refuses an object of any other `type` by its name."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        kind = value.get("type") or default
        if not isinstance(kind, str):
            raise invalid_request(f"The {what} needs a type. This server takes {', '.join(kinds)}.")
        if kind not in kinds:
            message = f"This server has no {what} of type {kind[:64]!r}. It takes {', '.join(kinds)}."
            raise HTTPError(400, "unsupported", message)
        return value | {"type": kind}

    return BeforeValidator(check)


def content_of(parts: list[Json]) -> str | list[Json]:
    """Plain text where there is nothing else, since not every server and template reads parts."""
    check_time()
    if all(part["type"] == "text" for part in parts):
        return "\n\n".join(part["text"] for part in parts)
    return parts


def picture(url: str, detail: str | None = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def pack_state(message: Message) -> str | None:
    """A provider's own fields on a turn with tool calls, which it wants back and these APIs have no room for.

    They travel where the APIs keep opaque reasoning. Nothing is hidden: the chat route shows the same.
    """
    calls = {call.id: call.model_extra for call in message.tool_calls or () if call.model_extra}
    if not (calls or message.model_extra):
        return None
    text = json.dumps({"message": message.model_extra or {}, "calls": calls})
    return _STATE_PREFIX + base64.b64encode(text.encode()).decode()


class _ProviderState(pydantic.BaseModel, strict=True):
    """What `pack_state` wrote."""

    message: Json
    calls: dict[str, Json]


class Transcript:
    """Builds a chat's messages. Neighbouring pieces of the assistant's become one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._states: dict[int, _ProviderState] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}  # by message and field; `+=` would be quadratic

    def add_system(self, parts: list[Json]) -> None:
        """Many chat templates take only one system message."""
        if not (content := content_of(parts)):
            return
        if not isinstance(content, str):
            raise invalid_request("A system message cannot hold a picture. Send it as the user's.")
        self._append("system", "content", content)

    def add_user(self, parts: list[Json]) -> None:
        self._messages.append({"role": "user", "content": content_of(parts)})

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content_of(parts)})

    def add_answer(self, parts: list[Json]) -> None:
        """One message. Its parts may split a sentence, as they do round a citation."""
        if any(part["type"] != "text" for part in parts):
            raise invalid_request("An assistant's message cannot hold a picture. Send it as the user's.")
        self._append("assistant", "content", "".join(part["text"] for part in parts))

    def add_reasoning(self, text: str) -> None:
        if text:
            self._append("assistant", "reasoning", text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._messages[self._turn_of("assistant")].setdefault("tool_calls", []).append(call)

    def add_state(self, opaque: str | None) -> None:
        """Another provider's is dropped, as it would drop ours: only its own models can read it."""
        if opaque is None or not opaque.startswith(_STATE_PREFIX):
            return
        try:
            data = parse_body(base64.b64decode(opaque.removeprefix(_STATE_PREFIX)))
            state = _ProviderState.model_validate(data)
        except (ValueError, HTTPError):
            raise invalid_request("The opaque reasoning was changed. Send it back as it came.") from None
        self._states[self._turn_of("assistant")] = state

    def messages(self) -> list[Json]:
        """For the chat's own checks, which they have yet to pass."""
        for (position, field), pieces in self._pieces.items():
            separator = "\n\n" if field == "content" else ""
            self._messages[position][field] = separator.join(filter(None, pieces))
        for position, state in self._states.items():
            message = self._messages[position]
            for call in message.get("tool_calls", ()):
                call |= _provider_fields(state.calls.get(call["id"], {}))
            message |= _provider_fields(state.message)
        return self._messages

    def _append(self, role: str, field: str, text: str) -> None:
        self._pieces.setdefault((self._turn_of(role), field), []).append(text)

    def _turn_of(self, role: str) -> int:
        """The position of the last message, which is a new one if it was someone else's."""
        check_time()
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role})
        return len(self._messages) - 1


def _provider_fields(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if name in PROVIDER_FIELDS}
