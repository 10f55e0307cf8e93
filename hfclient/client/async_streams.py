"""The streams of `AsyncClient`.

Iterators are plain objects and not async generators, which trio warns about when a loop is left early.
"""

from collections.abc import AsyncIterator, Coroutine
from typing import Any, Generic, Self, TypeVar, cast

from hfclient.backends.runtimes import Loop
from hfclient.client import views
from hfclient.client.call import Call
from hfclient.types.results import ChatCompletion, T, TextGeneration, Token
from hfclient.types.wire import ChatCompletionChunk

_Item = TypeVar("_Item")
_Other = TypeVar("_Other")
_Result = TypeVar("_Result")


class AsyncStream(Generic[_Item, _Result]):
    """An answer as it arrives. Entering it or first reading it sends the request. It is read once."""

    def __init__(self, call: Call, view: views.View[_Item]) -> None:
        self._call = call
        self._view = view
        self._entered = False
        self._loop: Loop | None = None

    async def __aenter__(self) -> Self:
        self._loop = Loop()
        await self._call.open()
        self._entered = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __aiter__(self) -> AsyncIterator[_Item]:
        return _Cursor(self, self._view)

    async def __anext__(self) -> _Item:
        return await self._next(self._view)

    def iter_text(self) -> AsyncIterator[str]:
        """The pieces of the first choice's text."""
        return _Cursor(self, views.texts)

    def partials(self) -> AsyncIterator[Any]:
        """Independent, unvalidated snapshots of a structured answer, each time that it changes."""
        return _Cursor(self, views.partials(self._call))

    async def final(self) -> _Result:
        """Read to the end, and return what the unstreamed call would have."""
        return cast(_Result, await self._call.final())

    async def aclose(self) -> None:
        """Stop generating, and free the connection."""
        await self._call.close()

    def __del__(self) -> None:
        self._close_soon()

    async def _next(self, view: views.View[_Other]) -> _Other:
        self._loop = self._loop or Loop()
        while True:
            event = await self._call.read()
            if items := view(event):
                return items[0]
            if event is None:
                raise StopAsyncIteration

    def _close_soon(self) -> None:
        if self._loop is not None and self._call.abandon():
            self._loop.spawn_soon(self._call.close)


class _Cursor(Generic[_Item]):
    def __init__(self, stream: AsyncStream[Any, Any], view: views.View[_Item]) -> None:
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
        return _Cursor(self, views.tokens)
