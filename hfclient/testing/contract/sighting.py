"""One answer, as the endpoint itself gave it. Nothing here trusts its shape."""

import json
from dataclasses import dataclass, field
from typing import Any

from hfclient.errors import HFClientError
from hfclient.testing.contract.tap import Capture
from hfclient.types.json import Json, objects_in


@dataclass
class Sighting:
    streamed: bool
    payloads: list[Any] = field(default_factory=list)
    """The body, or the chunks. One that is not JSON stays text."""
    capture: Capture | None = None
    """`None` for a local model, whose results stand in for what a server sends."""
    error: HFClientError | None = None
    result: Any = None
    """What the client made of it."""

    @property
    def name(self) -> str:
        return "the stream" if self.streamed else "the reply"

    @property
    def choices(self) -> list[Json]:
        return [choice for one in objects_in(self.payloads) for choice in objects_in(one.get("choices"))]

    @property
    def messages(self) -> list[Json]:
        return objects_in([choice.get("delta", choice.get("message")) for choice in self.choices])

    @property
    def text(self) -> str:
        return "".join(text for one in self.messages if isinstance(text := one.get("content"), str))

    @property
    def has_thought(self) -> bool:
        return any(one.get("reasoning") or one.get("reasoning_content") for one in self.messages)

    @property
    def reasons(self) -> list[object]:
        return [reason for choice in self.choices if (reason := choice.get("finish_reason")) is not None]

    @property
    def ran_out(self) -> bool:
        return self.reasons[-1:] == ["length"] or getattr(self.result, "finish_reason", None) == "length"

    @property
    def usage(self) -> Json | None:
        return next(reversed(objects_in([one.get("usage") for one in objects_in(self.payloads)])), None)

    def count(self, name: str) -> int | None:
        value = (self.usage or {}).get(name, getattr(getattr(self.result, "usage", None), name, None))
        return value if type(value) is int and value >= 0 else None


def payloads_of(capture: Capture, *, streamed: bool) -> list[Any]:
    texts = [data for data in capture.events() if data not in ("", "[DONE]")] if streamed else []
    return [_loaded(capture.redact(text)) for text in texts or [capture.text]]


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
