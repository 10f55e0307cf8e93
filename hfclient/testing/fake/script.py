"""What a fake endpoint is told to answer, and what it records."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import httpx
import pydantic_core

from hfclient.errors import UsageError
from hfclient.forks import fork_safe_lock
from hfclient.testing.fake.raw import RawResponse


@dataclass(frozen=True)
class Reply:
    """What the model says. Like a real one, it is cut by the request's `max_tokens` and `stop`."""

    content: object = None
    """Text, or a value to send as JSON. Without it or `tool_calls`, whatever fits the request."""
    _: KW_ONLY
    tool_calls: Sequence[tuple[str, object]] = ()
    """Pairs of a tool's name and its arguments. Arguments in a string are sent as they are."""
    reasoning: str = ""
    finish_reason: str | None = None
    """Sent in place of the one that the dialect would give."""
    cut_after: int | None = None
    """The connection breaks after this many tokens."""
    stall_after: int | None = None
    """The endpoint sends nothing more after this many tokens."""

    def __post_init__(self) -> None:
        calls: Any = self.tool_calls
        if not isinstance(calls, Sequence) or not all(
            isinstance(call, tuple | list) and len(call) == 2 and isinstance(call[0], str) for call in calls
        ):
            raise UsageError('tool_calls takes pairs, such as [("weather", {"city": "Paris"})].')
        for value in (self.content, *(arguments for _, arguments in calls)):
            as_text(value)
        if not isinstance(self.reasoning, str) or not isinstance(self.finish_reason, str | None):
            raise UsageError("reasoning and finish_reason must be strings.")
        counts = [count for count in (self.cut_after, self.stall_after) if count is not None]
        if len(counts) > 1 or any(type(count) is not int or count < 0 for count in counts):
            raise UsageError("Pass one of cut_after and stall_after, as a whole number of tokens, 0 or more.")


@dataclass(frozen=True)
class Failure:
    """An HTTP error, in the dialect's own shape."""

    status: int = 500
    message: str = "The request failed."
    _: KW_ONLY
    retry_after: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.status, int) or not 400 <= self.status <= 599:
            raise UsageError(f"A Failure's status must be from 400 to 599, not {self.status!r}.")
        if self.retry_after is not None:
            check_seconds("retry_after", self.retry_after)


@dataclass(frozen=True)
class RecordedRequest:
    """A request as it arrived."""

    method: str
    path: str
    """With its query, if it had one."""
    body: Any
    """The JSON value, or `None` if the body was not JSON."""
    headers: Mapping[str, str] = field(repr=False)
    """Names may be looked up in any case."""
    at: float
    """Seconds on the endpoint's clock."""
    port: int | None
    """The port that it came from, which tells connections apart. `None` in process."""


def as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    try:
        return pydantic_core.to_json(value, by_alias=True, round_trip=True).decode()
    except pydantic_core.PydanticSerializationError:
        raise UsageError(
            f"A {type(value).__name__} cannot be sent as JSON.",
            hint="Script text, a Pydantic model, plain data, Reply(...) or Failure(...).",
        ) from None


def check_seconds(name: str, value: object, *, endless: bool = False) -> None:
    if not (isinstance(value, int | float) and value >= 0 and (endless or value < math.inf)):
        raise UsageError(f"{name} must be a number of seconds, 0 or more, not {value!r}.")


ScriptItem = Reply | Failure | RawResponse


class Script:
    """The queue of an endpoint's next answers. Threads may share it."""

    def __init__(self, items: Sequence[Any] = (), *, repeat: bool = False) -> None:
        if classes := [item.__name__ for item in items if isinstance(item, type)]:
            raise UsageError(f"Script an instance, {classes[0]}(...), and not its class.")
        # Converted now, so that a mistake raises where the script is set.
        queued = [item if callable(item) else _to_item(item) for item in items]
        self._items = itertools.chain(queued, itertools.repeat(queued[-1] if repeat and queued else Reply()))
        self._lock = fork_safe_lock()

    def next(self, request: RecordedRequest) -> ScriptItem:
        with self._lock:
            item = next(self._items)
        return _to_item(item(request)) if callable(item) else item


def _to_item(value: object) -> ScriptItem:
    if isinstance(value, httpx.Response):
        framing = ("content-length", "content-encoding", "transfer-encoding")
        headers = {name: text for name, text in value.headers.items() if name not in framing}
        return RawResponse([value.read()], value.status_code, headers)
    return value if isinstance(value, ScriptItem) else Reply(value)
