"""The streams of `Client`."""

from collections.abc import Iterator
from typing import Any, Generic, Self, TypeVar, cast

from hfclient.backends.runtimes import finish
from hfclient.client import views
from hfclient.client.call import Call
from hfclient.types.results import ChatCompletion, T, TextGeneration, Token
from hfclient.types.wire import ChatCompletionChunk

_Item = TypeVar("_Item")
_Other = TypeVar("_Other")
_Result = TypeVar("_Result")


class Stream(Generic[_Item, _Result]):
    """An answer as it arrives. Entering it or first reading it sends the request. It is read once."""

    def __init__(self, call: Call, view: views.View[_Item]) -> None:
        self._call = call
        self._view = view
        self._entered = False

    def __enter__(self) -> Self:
        finish(self._call.open())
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
        return self._iterate(views.texts)

    def partials(self) -> Iterator[Any]:
        """Independent, unvalidated snapshots of a structured answer, each time that it changes."""
        return self._iterate(views.partials(self._call))

    def final(self) -> _Result:
        """Read to the end, and return what the unstreamed call would have."""
        return cast(_Result, finish(self._call.final()))

    def close(self) -> None:
        """Stop generating, and free the connection."""
        finish(self._call.close())

    def __del__(self) -> None:
        self.close()

    def _read(self, view: views.View[_Other]) -> Iterator[_Other]:
        while (event := finish(self._call.read())) is not None:
            yield from view(event)
        yield from view(None)

    def _iterate(self, view: views.View[_Other]) -> Iterator[_Other]:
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
        return self._iterate(views.tokens)
