"""An HTTP response as bytes, pauses and network faults, independent of the transport that carries it."""

import enum
import json
from dataclasses import dataclass, field
from typing import TypeAlias


class NetworkFault(enum.Enum):
    """A way for a response to end early."""

    DISCONNECT = "close the connection without ending the body"
    STALL = "send nothing more, until the client disconnects"


BodyPart: TypeAlias = bytes | float | NetworkFault
"""A number is a pause, in seconds."""

DONE = b"data: [DONE]\n\n"


@dataclass
class RawResponse:
    """A response to send part by part. A `status` of `None` sends no headers."""

    parts: list[BodyPart]
    status: int | None = 200
    headers: dict[str, str] = field(default_factory=dict)


def encode(value: object) -> bytes:
    # Half of a surrogate pair can only be written as an escape.
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def document(value: object, status: int = 200, **headers: str) -> RawResponse:
    names = {name.replace("_", "-"): text for name, text in headers.items()}
    return RawResponse([encode(value)], status, {"Content-Type": "application/json", **names})


def plain_text(text: str, status: int) -> RawResponse:
    return RawResponse([text.encode(errors="replace")], status, {"Content-Type": "text/plain; charset=utf-8"})


def events(*items: dict[str, object] | BodyPart) -> RawResponse:
    parts = [b"data: %s\n\n" % encode(item) if isinstance(item, dict) else item for item in items]
    return RawResponse(parts, 200, {"Content-Type": "text/event-stream"})


def json_lines(*items: dict[str, object] | BodyPart) -> RawResponse:
    parts = [encode(item) + b"\n" if isinstance(item, dict) else item for item in items]
    return RawResponse(parts, 200, {"Content-Type": "application/x-ndjson"})
