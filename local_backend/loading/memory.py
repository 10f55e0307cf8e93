"""Memory: the KV cache's budget, releasing what is unused, and recognising out-of-memory errors."""

import contextlib
import ctypes
import gc
import os
import sys
from pathlib import Path

import torch

_CPU_CACHE_BYTES = 4 * 1024**3  # address space: the system commits a page only when it is written


def kv_cache_budget(device: torch.device) -> int:
    """The bytes that a KV cache of the default size may take."""
    if device.type == "cuda":
        torch.cuda.empty_cache()  # or what loading has freed would count as taken
        return torch.cuda.mem_get_info(device)[0] // 2
    return min(_CPU_CACHE_BYTES, physical_bytes() // 4, *(room // 2 for room in _room_under_ulimits()))


def physical_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):  # Windows has no sysconf
        return 4 * _CPU_CACHE_BYTES


def _room_under_ulimits() -> list[int]:
    """`ulimit -v` and `-d` count pages that were never written. Native code aborts when it is refused one."""
    rooms: list[int] = []
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError):
            pages = Path("/proc/self/statm").read_text().split()
            for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
                if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                    rooms.append(max(0, limit - int(used) * resource.getpagesize()))
    return rooms


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep that of the weights that were replaced."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # musl has no such function
            ctypes.CDLL(None).malloc_trim(0)


def release_unused() -> None:
    gc.collect()
    trim_heap()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def tensor_bytes(value: object, depth: int = 8) -> int:
    """The bytes of the tensors in one of transformers' caches, which come in many shapes."""
    if isinstance(value, torch.Tensor):
        return value.nbytes
    if depth == 0:
        return 0
    if isinstance(value, list | tuple):
        return sum(tensor_bytes(item, depth - 1) for item in value)
    members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(tensor_bytes(item, depth - 1) for item in members.values())


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # On the CPU and on Apple's GPUs, torch has no class for it.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
