"""What keeps a forked child and its parent apart.

A child inherits its parent's sockets, and its locks in whatever state they were, but none of its other
threads. So a child makes its own state (`PerProcess`), and never uses, closes or finalizes its parent's.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Generic, TypeVar

from hfclient.errors import UsageError

_T = TypeVar("_T")

# Other libraries' functions that hold a lock of the whole process, which a child would wait on for ever.
_LOCK_HOLDERS = {
    "_find_and_load",  # any import
    "BaseModel.model_rebuild",
    "TypeAdapter.rebuild",
    "cached_property.__get__",
    "create_ssl_context",  # OpenSSL's locks
    "StreamHandler.emit",  # stderr's
    "Popen.__init__",  # a child would hold the pipe that it waits on
    "_compile",  # the regex package's cache
    "tqdm.__new__",
    "tqdm.__init__",
    "tqdm.refresh",
    "tqdm.close",
}
_OUR_MODULES = ("hfclient.", "local_backend.")
_MAX_FORK_DELAY = 10.0


class Process:
    """One process. A pid would not do, since a descendant may get that of an ancestor that has ended."""

    def __init__(self, *, is_fork: bool) -> None:
        self.is_fork = is_fork


_processes = {os.getpid(): Process(is_fork=False)}
_child_actions: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def current_process() -> Process:
    # By pid, because a server that forks in C, as uWSGI does, runs none of Python's hooks.
    pid = os.getpid()
    return _processes.get(pid) or _processes.setdefault(pid, Process(is_fork=True))


class PerProcess(Generic[_T]):
    """A value that each process makes for itself, on first use. Threads that race all get the same one."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make
        self._values: dict[Process, _T] = {}

    def get(self) -> _T:
        if (process := current_process()) not in self._values:
            self._values.setdefault(process, self._make())
        return self._values[process]

    def peek(self) -> _T | None:
        """This process's value, if it has made one."""
        return self._values.get(current_process())


def after_fork(target: _T, action: Callable[[_T], object]) -> None:
    """Call `action(target)` in each child that is forked while `target` lives. A target has one action."""
    _child_actions[target] = action


def fork_safe_lock() -> threading.RLock:
    """A lock that is free in a child. What it guards must make sense at any point of a change."""
    lock = threading.RLock()
    after_fork(lock, lambda held: held._at_fork_reinit())  # type: ignore[attr-defined]
    return lock


def keep_forever(inherited: object) -> None:
    """Never finalize this, even at exit: its finalizers may take a lock that no thread is left to release."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def disown(file: Any) -> None:
    """Point an inherited file or socket at the null device, so that this process cannot touch or hold it.

    Closing it would free its number for another file, which the old object might then use.
    """
    if not getattr(file, "closed", False) and (descriptor := file.fileno()) >= 0:
        with open(os.devnull, "r+b", buffering=0) as null:
            os.dup2(null.fileno(), descriptor, inheritable=False)


def inherited_error(what: str, hint: str) -> UsageError:
    return UsageError(
        f"{what} belongs to the process that this one was forked from.", code="forked", hint=hint
    )


def _holds_lock_for_us(frame: FrameType | None) -> bool:
    """Whether this thread's stack has one of `_LOCK_HOLDERS`, called by our code."""
    holds_lock = False
    while frame is not None:
        if holds_lock and str(frame.f_globals.get("__name__")).startswith(_OUR_MODULES):
            return True
        holds_lock = holds_lock or frame.f_code.co_qualname in _LOCK_HOLDERS
        frame = frame.f_back
    return False


@contextlib.contextmanager
def reading_other_stacks() -> Iterator[None]:
    """Pauses the garbage collector, which Python 3.11 may run while it makes a frame's object.

    If a finalizer then lets that frame's thread run on, the interpreter reads freed memory, and crashes.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _before_fork() -> None:
    """Wait for other threads' calls to let go of such locks. A first call spends most of its time in them."""
    end, this_thread = time.monotonic() + _MAX_FORK_DELAY, threading.get_ident()
    while time.monotonic() < end:
        # First, so that the check and the fork fall in one fresh turn with the GIL.
        time.sleep(0.0002)
        with reading_other_stacks():
            stacks = sys._current_frames()
            del stacks[this_thread]
            if not any(map(_holds_lock_for_us, stacks.values())):
                return


def _after_fork_in_child() -> None:
    _processes.clear()
    for target, action in list(_child_actions.items()):
        action(target)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
