"""The streams of both clients. A view turns a call's events into items, and all views share its position.

Async iterators are plain objects and not generators, which trio warns about when a loop is left early.
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, cast

from hfclient.backends.base import Event
from hfclient.backends.runtimes import EventLoop, run_sync
from hfclient.client.call import Call
from hfclient.errors import UsageError
from hfclient.structured.streaming.partial import PartialParser
from hfclient.types.constraints import JsonSchema
from hfclient.types.results import ChatCompletion, T, TextGeneration, Token
from hfclient.types.wire import ChatCompletionChunk

_Item = TypeVar("_Item")
_Other = TypeVar("_Other")
_Result = TypeVar("_Result")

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
    @functools.cache
    def parser() -> PartialParser:
        if call.arguments.format is None:
            raise UsageError(
                "partials() needs a response_format.",
                code="needs_format",
                hint="For plain text, use iter_text().",
            )
        as_json = isinstance(call.arguments.format.constraint, JsonSchema)
        return PartialParser(call.accumulator.text, as_json=as_json)

    if call.pending_check is None:
        parser()  # to raise before anything is sent
    return lambda event: parser().take(call.accumulator.length, final=event is None)


def texts(event: Event | None) -> Sequence[str]:
    return (text,) if event is not None and (text := event.only_text or event.text) else ()


class Stream(Generic[_Item, _Result]):
    """An answer as it arrives. Entering it or first reading it sends the request. It is read once."""

    def __init__(self, call: Call, view: View[_Item]) -> None:
        self._call = call
        self._view = view
        self._entered = False

    def __enter__(self) -> Self:
        run_sync(self._call.open())
        self._entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[_Item]:
        return self._iterate(self._view)

    def __next__(self) -> _Item:
        for item in self._read(self._view):
            return item
        raise StopIteration

    def iter_text(self) -> Iterator[str]:
        """The pieces of the first choice's text."""
        return self._iterate(texts)

    def partials(self) -> Iterator[Any]:
        """Independent, unvalidated snapshots of a structured answer, each time that it changes."""
        return self._iterate(partials(self._call))

    def final(self) -> _Result:
        """Read to the end, and return what the unstreamed call would have."""
        return cast(_Result, run_sync(self._call.final()))

    def close(self) -> None:
        """Stop generating, and free the connection."""
        run_sync(self._call.close())

    def __del__(self) -> None:
        self.close()

    def _read(self, view: View[_Other]) -> Iterator[_Other]:
        while (event := run_sync(self._call.read())) is not None:
            yield from view(event)
        yield from view(None)

    def _iterate(self, view: View[_Other]) -> Iterator[_Other]:
        try:
            yield from self._read(view)
        finally:
            # Inside `with`, a loop may stop and another read on.
            if not self._entered:
                self.close()


class ChatStream(Stream[ChatCompletionChunk, ChatCompletion[T]], Generic[T]):
    """A stream of `ChatCompletionChunk`."""


class TextStream(Stream[str, TextGeneration[T]], Generic[T]):
    """A stream of pieces of text."""

    def tokens(self) -> Iterator[Token]:
        """The first choice's tokens, in place of their text."""
        return self._iterate(tokens)


class AsyncStream(Generic[_Item, _Result]):
    """An answer as it arrives. Entering it or first reading it sends the request. It is read once."""

    def __init__(self, call: Call, view: View[_Item]) -> None:
        self._call = call
        self._view = view
        self._entered = False
        self._loop: EventLoop | None = None

    async def __aenter__(self) -> Self:
        self._loop = EventLoop()
        await self._call.open()
        self._entered = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[_Item]:
        return _AsyncViewIterator(self, self._view)

    async def __anext__(self) -> _Item:
        return await self._next(self._view)

    def iter_text(self) -> AsyncIterator[str]:
        """The pieces of the first choice's text."""
        return _AsyncViewIterator(self, texts)

    def partials(self) -> AsyncIterator[Any]:
        """Independent, unvalidated snapshots of a structured answer, each time that it changes."""
        return _AsyncViewIterator(self, partials(self._call))

    async def final(self) -> _Result:
        """Read to the end, and return what the unstreamed call would have."""
        return cast(_Result, await self._call.final())

    async def aclose(self) -> None:
        """Stop generating, and free the connection."""
        await self._call.close()

    def __del__(self) -> None:
        self._close_soon()

    async def _next(self, view: View[_Other]) -> _Other:
        self._loop = self._loop or EventLoop()
        while True:
            event = await self._call.read()
            if items := view(event):
                return items[0]
            if event is None:
                raise StopAsyncIteration

    def _close_soon(self) -> None:
        if self._loop is not None and self._call.abandon():
            self._loop.spawn_soon(self._call.close)


class _AsyncViewIterator(Generic[_Item]):
    """One view of an async stream. Dropping it closes a stream that is not in `async with`."""

    def __init__(self, stream: AsyncStream[Any, Any], view: View[_Item]) -> None:
        self._stream = stream
        self._view = view
        self._started = False

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, _Item]:
        self._started = True
        return self._stream._next(self._view)

    def __del__(self) -> None:
        # Inside `async with`, a loop may stop and another read on.
        if self._started and not self._stream._entered:
            self._stream._close_soon()


class AsyncChatStream(AsyncStream[ChatCompletionChunk, ChatCompletion[T]], Generic[T]):
    """A stream of `ChatCompletionChunk`."""


class AsyncTextStream(AsyncStream[str, TextGeneration[T]], Generic[T]):
    """A stream of pieces of text."""

    def tokens(self) -> AsyncIterator[Token]:
        """The first choice's tokens, in place of their text."""
        return _AsyncViewIterator(self, tokens)
