"""The files that a model's weights were read from, and may still be mapped from."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import torch

from hfclient import errors


class FileStamp(NamedTuple):
    """It changes when the file does."""

    path: Path
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns)


def check_unchanged(stamps: Iterable[FileStamp]) -> None:
    """A write to a mapped file changes the model. Removing it, or renaming another over it, does not."""
    for stamp in stamps:
        with contextlib.suppress(OSError):
            if (now := FileStamp.of(stamp.path)) != stamp and now.inode == stamp.inode:
                raise errors.UsageError(
                    f"{stamp.path} was written to after the model was loaded, which reads it in place.",
                    code="weights_changed",
                    hint="Load the model again. To replace the file meanwhile, rename a new one over it.",
                )


class Mappings:
    """The parts of this process's memory that are mapped from files. Only Linux tells."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, int]] | None = None
        with contextlib.suppress(OSError):
            fields = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
            self._spans = []
            for addresses, _, _, _, inode, *_ in fields:
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                if int(inode):
                    self._spans.append((start, end, int(inode)))

    def may_include(self, stamp: FileStamp) -> bool:
        return self._spans is None or any(inode == stamp.inode for _, _, inode in self._spans)

    def release(self, tensor: torch.Tensor) -> None:
        """Drop the pages of a weight that has been copied. They stay in the system's file cache."""
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        is_mapped = any(low <= start and end <= high for low, high, _ in self._spans or ())
        if sys.platform == "linux" and is_mapped and tensor.is_contiguous():
            start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if start < end:
                arguments = ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED
                ctypes.CDLL(None).madvise(*arguments)
