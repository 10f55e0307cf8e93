"""The files that a model's weights were read from, and may still be mapped from."""

import contextlib
import ctypes
import functools
import mmap
import os
import re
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
        return cls(path, status.st_ino, status.st_size, status.st_mtime_ns)


def find_change(stamps: Iterable[FileStamp]) -> errors.UsageError | None:
    """A write to a mapped file changes the model. Removing it, or renaming another over it, does not."""
    for stamp in stamps:
        with contextlib.suppress(OSError):
            if (now := FileStamp.of(stamp.path)) != stamp and now.inode == stamp.inode:
                return errors.UsageError(
                    f"{stamp.path} was written to after the model was loaded, which reads it in place.",
                    code="weights_changed",
                    hint="Load the model again. To replace the file meanwhile, rename a new one over it.",
                )
    return None


class _Mapping(NamedTuple):
    """A line of /proc/self/maps."""

    start: int
    end: int
    inode: int
    path: str


class Mappings:
    """The parts of this process's memory that are mapped from files. Only Linux tells."""

    def __init__(self) -> None:
        self._mappings: list[_Mapping] = []
        with contextlib.suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                addresses, _, _, _, inode, *path = os.fsdecode(line).split(maxsplit=5)
                start, end = (int(address, 16) for address in addresses.split("-"))
                if int(inode):
                    self._mappings.append(_Mapping(start, end, int(inode), "".join(path)))

    def may_include(self, stamp: FileStamp) -> bool:
        # Either, since an overlay file system may show another inode here.
        is_listed = any(one.inode == stamp.inode or one.path == str(stamp.path) for one in self._mappings)
        return is_listed or not self._mappings

    def release(self, tensor: torch.Tensor) -> None:
        """For a weight that has been copied."""
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        if tensor.is_contiguous() and any(one.start <= start and end <= one.end for one in self._mappings):
            _drop_pages(start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE)


def release_library(name: str) -> None:
    """Drop the pages of a shared library's code and constants."""
    for start, end in _unwritten_segments(name):
        _drop_pages(start, end)


@functools.cache
def _unwritten_segments(library: str) -> list[tuple[int, int]]:
    """A read-only segment that the dynamic linker wrote to has anonymous pages, which would be lost."""
    segment = rf"^(\w+)-(\w+) r-.p .*/{library}[^/\n]*\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    with contextlib.suppress(OSError):
        found = re.findall(segment.encode(), Path("/proc/self/smaps").read_bytes(), re.MULTILINE)
        return [(int(start, 16), int(end, 16)) for start, end in found]
    return []


def _drop_pages(start: int, end: int) -> None:
    """They stay in the system's file cache, and are mapped again if they are read."""
    if sys.platform == "linux" and start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
