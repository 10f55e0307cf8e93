"""How many threads the engine may use."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeVar

import torch

from hfclient.forks import fork_safe_lock

_T = TypeVar("_T")

_DEFAULT_LOCK = fork_safe_lock()


def num_threads(root: Path = Path("/")) -> int:
    """torch's own count follows `OMP_NUM_THREADS` and the physical cores, but not a container's quota."""
    with _DEFAULT_LOCK:
        limits = [_on_new_thread(torch.get_num_threads)]
    limits += [max(1, math.floor(quota)) for quota in _cpu_quotas(root)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(limits)


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores, from this process's control group and those above it, in either version of cgroups."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no limit is "max" in one, and -1 in the other
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period


def set_torch_threads(count: int) -> None:
    """For this thread alone. torch also makes it the default of new threads, so another one undoes that."""
    with _DEFAULT_LOCK:
        torch.get_num_threads()  # a thread's first call applies the default, which would undo ours
        default = _on_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        _on_new_thread(lambda: torch.set_num_threads(default))


@contextlib.contextmanager
def all_torch_threads() -> Iterator[None]:
    """For work that is mostly torch's own, on a thread that otherwise leaves the cores to the kernels."""
    before = torch.get_num_threads()
    set_torch_threads(num_threads())
    try:
        yield
    finally:
        set_torch_threads(before)


def _on_new_thread(work: Callable[[], _T]) -> _T:
    # Not an executor, which refuses work once the main thread has ended.
    results: list[_T] = []
    thread = threading.Thread(target=lambda: results.append(work()), daemon=True)
    thread.start()
    thread.join()
    return results[0]
