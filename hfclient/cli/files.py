"""Files whose errors name them. A failed `write` otherwise tells only that some disk is full."""

import contextlib
import io
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

_T = TypeVar("_T")


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Gives this name to the system's errors in the block."""
    try:
        yield
    except OSError as error:
        error.filename = name
        raise


class _NamedFile(io.FileIO):
    """Below the buffer, so that a write which fails only at a flush or a close is named too."""

    def write(self, data: Any) -> int:
        with naming(self.name):
            return super().write(data)


def temporary_file(beside: Path | None = None) -> IO[bytes]:
    """An unnamed file, which even a killed run cannot leave behind."""
    with tempfile.TemporaryFile(dir=beside and beside.parent) as unnamed:
        file = _NamedFile(os.dup(unnamed.fileno()), "r+")
    file.name = str(beside or f"A temporary file in {tempfile.gettempdir()} (TMPDIR)")
    return io.BufferedRandom(file)


class Spool(Generic[_T]):
    """A list that is kept in a file, to save memory. Append everything before reading."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._length = 0

    def append(self, item: _T) -> None:
        self._file.write(pickle.dumps(item))
        self._length += 1

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[_T]:
        """Each pass has its own offset, since the requests run ahead of the answers."""
        offset = 0
        for _ in range(self._length):
            self._file.seek(offset)
            item = pickle.load(self._file)
            offset = self._file.tell()
            yield item
