"""A file of lines that one process at a time appends to, and that survives being cut anywhere."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from typing import BinaryIO

from hfclient.errors import HFClientError, UsageError
from hfclient.forks import after_fork, disown


class DiskError(HFClientError, OSError):
    """A checkpoint could not be written. Callers catch it as either of its base classes."""

    code = "disk_error"


class LineFile:
    """An exclusively locked, append-only file of lines."""

    def __init__(self, path: str) -> None:
        """Creates the file if it is missing, and does not change one that exists."""
        import filelock  # here, because every command imports DiskError

        self._path = path
        self._process = os.getpid()
        self._lock = threading.RLock()  # a finalizer may close the file at any time
        self._cut_at: int | None = None
        self._lacks_newline = self._written = False
        with contextlib.ExitStack() as opened:
            try:
                if os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode):
                    raise UsageError(f"The checkpoint {path} is a folder or a device.", hint="Name a file.")
                self._file = opened.enter_context(open(path, "a+b", buffering=0))
            except OSError as error:
                raise UsageError(
                    f"The checkpoint {path} cannot be opened: {error.strerror}.",
                    hint="Name a file that you may write, in a folder that exists.",
                ) from error
            try:
                locked = filelock.lock_descriptor(self._file.fileno(), blocking=False)
            except OSError as error:
                problem = f"The checkpoint {path} cannot be locked: {error.strerror}."
                raise UsageError(problem, hint="Put it on a local disk.") from None
            if not locked:
                raise UsageError(
                    f"The checkpoint {path} is in use by another run.",
                    code="checkpoint_in_use",
                    hint="Wait for that one to end, or name another file.",
                )
            self._unlock = filelock.unlock_descriptor
            after_fork(self._file, disown)
            opened.pop_all()

    def read(self, offset: int, limit: int = -1) -> bytes:
        with self._lock, self._reader(offset) as reader:
            return reader.readline(limit)

    def read_from(self, offset: int) -> Iterator[tuple[int, bytes]]:
        """Each line with its offset. Nothing may be appended meanwhile."""
        with self._reader(offset) as reader:
            for line in reader:
                yield offset, line
                offset += len(line)

    def repair_on_append(self, offset: int, *, whole: bool) -> None:
        """The last line has no newline. The next `append` ends it if it is `whole`, and else removes it."""
        self._lacks_newline, self._cut_at = whole, None if whole else offset

    def append(self, lines: bytes) -> None:
        """Unbuffered, so that a process that is killed afterwards has lost nothing."""
        with self._lock:
            if self._file.closed:
                return
            end = self._cut_at
            try:
                if end is not None:
                    self._file.truncate(end)
                end = self._file.seek(0, os.SEEK_END)
                data = b"\n" + lines if self._lacks_newline else lines
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self._cut_at = end
                raise disk_error(f"The checkpoint {self._path}", error) from error
            self._cut_at, self._lacks_newline, self._written = None, False, True

    def close(self) -> None:
        with self._lock, self._file:
            # A forked child shares the lock. It must neither release it, nor keep it after its parent.
            if not self._file.closed and self._process == os.getpid():
                with contextlib.suppress(OSError):
                    if self._written:
                        os.fsync(self._file.fileno())
                with contextlib.suppress(OSError):
                    self._unlock(self._file.fileno())

    def _reader(self, offset: int) -> BinaryIO:
        # A duplicate of the locked descriptor, because Windows bars a second `open` from a locked byte.
        reader = os.fdopen(os.dup(self._file.fileno()), "rb")
        reader.seek(offset)
        return reader


def disk_error(what: str, error: OSError) -> DiskError:
    return DiskError(
        error.errno, f"{what} cannot be written: {error.strerror}.", hint="Make room, and run again."
    )
