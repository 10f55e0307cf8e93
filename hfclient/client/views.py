"""The ways to look at a stream. Each turns a call's events into items, and all share the call's position."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hfclient.backends.base import Event
from hfclient.client.call import Call
from hfclient.errors import UsageError
from hfclient.structured.streaming.partial import PartialParser
from hfclient.types.constraints import JsonSchema
from hfclient.types.results import Token
from hfclient.types.wire import ChatCompletionChunk

_Item = TypeVar("_Item")

# Gives at most one item for an event, in a sequence since an item may be `None`. It is asked once more, with
# `None`, at the end.
View = Callable[[Event | None], Sequence[_Item]]


def chunks(event: Event | None) -> Sequence[ChatCompletionChunk]:
    return () if event is None else (event.chunk,)


def tokens(event: Event | None) -> Sequence[Token]:
    if event is not None and event.token is not None:
        return (event.token,)
    return [Token(None, text) for text in texts(event)]


def partials(call: Call) -> View[Any]:
    if call.format is None:
        raise UsageError("partials() needs a response_format. For plain text, use iter_text().")
    snapshots = PartialParser(call.assembly.text, as_json=isinstance(call.format.constraint, JsonSchema))
    return lambda event: snapshots.take(call.assembly.length, final=event is None)


def texts(event: Event | None) -> Sequence[str]:
    if event is not None and event.only_text:
        return (event.only_text,)
    choices = event.chunk.choices if event else ()
    text = "".join([choice.delta.content or "" for choice in choices if choice.index == 0])
    return (text,) if text else ()
