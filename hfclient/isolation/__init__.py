"""Run work whose cost a request controls where it can be killed.

A thread will not do. Native code cannot be interrupted and may crash, and Python code holds the GIL for 5 ms
at a time, which the engine then waits out after every torch operator. So work that turns out to be slow is
unwound, and starts again in a worker process, under caps on CPU time and memory.

    briefly    for an event loop: a few milliseconds here, or else `NotBrief`, and the caller takes a thread
    bounded    50 ms here, or else as `isolated`
    isolated   in a worker

Work may start twice, so it must be pure. For a worker it must be a module-level function.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

from hfclient.errors import UsageError

_T = TypeVar("_T")
_Stage = Literal["brief", "inline", "last"]

BRIEF_SECONDS = 0.005
INLINE_SECONDS = 0.05
MEMORY_MB = 512


class TooCostly(UsageError):
    """The work passed a cap, or crashed its worker."""

    code = "limit_exceeded"

    @classmethod
    def for_time(cls, subject: str, seconds: float) -> "TooCostly":
        return cls(f"{subject} is over the limit of {seconds:g} s of CPU time.", hint="Simplify it.")

    @classmethod
    def for_memory(cls, subject: str) -> "TooCostly":
        return cls(
            f"{subject} is over the limit of {MEMORY_MB} MB of memory, or overflows the stack.",
            hint="Simplify it.",
        )


class NoWorker(Exception):
    """The work cannot be sent to another process, as in a frozen program, which has no Python to start."""


class NotBrief(Exception):
    """The work is too slow for an event loop."""


class Stopped(BaseException):
    """Leaves work whose caller has given up, as far as `until`."""


class _Unwind(BaseException):
    """Leaves slow work. It is no `Exception`, so that the work's own handlers let it pass."""


class _Allowance:
    """The CPU time that this thread's work may still use."""

    __slots__ = ("cpu_end", "next_look", "stage")

    def __init__(self, seconds: float, stage: _Stage) -> None:
        self.cpu_end = time.thread_time() + seconds
        self.next_look = time.monotonic() + seconds  # this clock is cheaper to read, and never slower
        self.stage = stage


class _ThreadState(threading.local):
    """`allowance` is set while work runs on this thread, and `stop` inside `until`."""

    allowance: _Allowance | None = None
    stop: Callable[[], bool] | None = None


_state = _ThreadState()


def briefly(work: Callable[[], _T], seconds: float = BRIEF_SECONDS) -> _T:
    """Run `work` here. Raises `NotBrief` once it has used `seconds`, or is about to be slow."""
    try:
        return run_here(work, (), seconds, "brief")
    except _Unwind:
        raise NotBrief from None


def unless_costly(work: Callable[[], _T]) -> _T | None:
    """For an event loop that cannot await: `None` where `bounded` would take a worker."""
    for _ in range(2):  # the first try may be slow only because it fills caches, or collects garbage
        with contextlib.suppress(_Unwind):
            return run_here(work, (), INLINE_SECONDS, "inline")
    return None


def bounded(function: Callable[..., _T], *args: Any, subject: str, seconds: float) -> _T:
    """Run `function` here while it is quick, and else as `isolated` does. It must call `check_time`."""
    if _state.allowance is not None:  # the outer work's caps hold
        return function(*args)
    check_stop()
    with contextlib.suppress(_Unwind):
        return run_here(function, args, min(INLINE_SECONDS, seconds), "inline")
    return isolated(function, *args, subject=subject, seconds=seconds)


def isolated(function: Callable[..., _T], *args: Any, subject: str, seconds: float) -> _T:
    """Run `function` in a worker process, for at most `seconds` of CPU time.

    Raises `TooCostly`, whose sentence starts with `subject`, or what `function` raises.
    """
    if _state.allowance is not None:  # the outer work moves as a whole, so that one cap covers all its parts
        isolate()
        return function(*args)
    from hfclient.isolation import pool  # few programs need it

    try:
        return pool.run(function, args, subject, seconds, _state.stop or (lambda: False))
    except NoWorker as error:
        logging.getLogger("hfclient").warning("Costly work runs in this process, since %s.", error)
    try:
        return run_here(function, args, seconds, "last")
    except _Unwind:
        raise TooCostly.for_time(subject, seconds) from None


@contextlib.contextmanager
def until(stop: Callable[[], bool]) -> Iterator[None]:
    """Raises `TimeoutError` if `stop()` is true before `bounded` work or in a worker, which is killed."""
    outer, _state.stop = _state.stop, stop
    try:
        yield
    except Stopped:
        raise TimeoutError from None
    finally:
        _state.stop = outer


def check_stop() -> None:
    """Inside `until`, leave now if the caller has given up."""
    if _state.stop is not None and _state.stop():
        raise Stopped


def check_time() -> None:
    """Call this in loops whose cost the input controls. Outside `briefly` and `bounded` it does nothing."""
    allowance = _state.allowance
    if allowance is not None and time.monotonic() >= allowance.next_look:
        left = allowance.cpu_end - time.thread_time()
        if left <= 0:
            raise _Unwind
        allowance.next_look = time.monotonic() + left


def isolate() -> None:
    """Inside `bounded`, move to the worker now: what follows cannot be interrupted, or may crash."""
    if _state.allowance is not None and _state.allowance.stage != "last":
        raise _Unwind


def expect_delay() -> None:
    """Inside `briefly`, leave the event loop now."""
    if _state.allowance is not None and _state.allowance.stage == "brief":
        raise _Unwind


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For slow work that a process does once, such as an import: it needs a thread, but no worker."""
    expect_delay()
    allowance, _state.allowance = _state.allowance, None
    started = time.thread_time()
    try:
        yield
    finally:
        _state.allowance = allowance
        if allowance is not None:
            allowance.cpu_end += time.thread_time() - started


def run_here(function: Callable[..., _T], args: tuple[Any, ...], seconds: float, stage: _Stage) -> _T:
    outer, _state.allowance = _state.allowance, _Allowance(seconds, stage)
    try:
        return function(*args)
    finally:
        _state.allowance = outer
