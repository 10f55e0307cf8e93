"""Run work whose cost a request controls where it can be killed.

A thread will not do. Native code cannot be interrupted and may crash, and Python code holds the GIL for 5 ms
at a time, which the engine then waits out after every torch operator. So work that turns out to be slow is
unwound, and starts again in a worker process, under caps on CPU time and memory.

The work must be a pure, module-level function. All of these calls block.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from hfclient.errors import UsageError

_T = TypeVar("_T")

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


class _Unwind(BaseException):
    """Leaves the work. It is no `Exception`, so that the work's own handlers let it pass."""


class _Allowance:
    """The CPU time that this thread's work may still use."""

    __slots__ = ("can_move", "cpu_end", "next_look")

    def __init__(self, seconds: float, can_move: bool) -> None:
        self.cpu_end = time.thread_time() + seconds
        self.next_look = time.monotonic() + seconds  # this clock is cheaper to read, and never slower
        self.can_move = can_move


class _ThreadState(threading.local):
    """`allowance` is set while work runs on this thread."""

    allowance: _Allowance | None = None


_state = _ThreadState()


def bounded(
    function: Callable[..., _T], *args: Any, subject: str, seconds: float, timeout: float = math.inf
) -> _T:
    """Run `function` here while it is quick, and else as `isolated` does. It must call `check_time`."""
    if _state.allowance is not None:  # the outer work's caps hold
        return function(*args)
    try:
        return run_here(function, args, min(INLINE_SECONDS, seconds), can_move=True)
    except _Unwind:
        pass
    return isolated(function, *args, subject=subject, seconds=seconds, timeout=timeout)


def isolated(
    function: Callable[..., _T], *args: Any, subject: str, seconds: float, timeout: float = math.inf
) -> _T:
    """Run `function` in a worker process, for at most `seconds` of CPU time.

    Raises `TooCostly`, whose sentence starts with `subject`; or `TimeoutError`, after `timeout` seconds on
    the clock; or what `function` raises.
    """
    if _state.allowance is not None:  # the outer work moves as a whole, so that one cap covers all its parts
        isolate()
        return function(*args)
    from hfclient.isolation import pool  # few programs need it

    try:
        return pool.run(function, args, subject, seconds, timeout)
    except NoWorker as error:
        logging.getLogger("hfclient").warning("Costly work runs in this process, since %s.", error)
    try:
        return run_here(function, args, min(seconds, timeout), can_move=False)
    except _Unwind:
        if timeout < seconds:
            raise TimeoutError from None
        raise TooCostly.for_time(subject, seconds) from None


def check_time() -> None:
    """Call this in loops whose cost the input controls. Outside `bounded` it does nothing."""
    allowance = _state.allowance
    if allowance is not None and time.monotonic() >= allowance.next_look:
        left = allowance.cpu_end - time.thread_time()
        if left <= 0:
            raise _Unwind
        allowance.next_look = time.monotonic() + left


def isolate() -> None:
    """Inside `bounded`, move to the worker now: what follows cannot be interrupted, or may crash."""
    if _state.allowance is not None and _state.allowance.can_move:
        raise _Unwind


def run_here(function: Callable[..., _T], args: tuple[Any, ...], seconds: float, *, can_move: bool) -> _T:
    _state.allowance = _Allowance(seconds, can_move)
    try:
        return function(*args)
    finally:
        _state.allowance = None
