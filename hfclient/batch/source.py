"""The caller's conversations. They are read on the caller's own thread or task, as a cursor may demand."""

import operator
from collections.abc import AsyncIterable, AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TypeGuard

from hfclient.errors import UsageError

END = object()


class BatchSource:
    """One way to read an iterable or an async iterable of conversations."""

    def __init__(self, conversations: object, *, may_await: bool) -> None:
        self._rows: Iterator[object] | AsyncIterator[object]
        if may_await and isinstance(conversations, AsyncIterable):
            self._rows = aiter(conversations)
        elif isinstance(conversations, Iterable) and not _iterates_over_names(conversations):
            self._rows = iter(conversations)
        else:
            raise UsageError(
                "batch() takes a list or other iterable of conversations, each a string or a list of "
                f"messages, and not one {type(conversations).__name__}."
            )
        self._awaits = may_await and isinstance(self._rows, AsyncIterator)
        try:
            self.total = operator.length_hint(conversations) or None
        except OverflowError:
            self.total = None
        self.rereadable: Collection[object] = conversations if _is_collection(conversations) else ()
        """The conversations, if they can be read twice at no cost."""

    async def read(self) -> object:
        if self._awaits:
            return await anext(self._rows, END)  # type: ignore[arg-type]
        return next(self._rows, END)  # type: ignore[arg-type]


def _is_collection(value: object) -> TypeGuard[Collection[object]]:
    """Not `isinstance(value, Collection)`, which is also true of a `tqdm` that wraps a generator."""
    declared = isinstance(value, Sequence) or Collection in type(value).__mro__
    return declared or (isinstance(value, Collection) and hasattr(value, "__array__"))


def _iterates_over_names(value: object) -> bool:
    """A text gives its letters, a dict its keys and a data frame its column names. Nobody means those."""
    is_frame = hasattr(value, "columns") and hasattr(value, "dtypes")
    return is_frame or isinstance(value, str | bytes | Mapping)
