"""A worker process: it reads jobs from its parent, and lets the operating system enforce their caps."""

import contextlib
import faulthandler
import math
import os
import pickle
import signal
import sys

from hfclient.isolation import MEMORY_MB, TooCostly, run_here

STARTED = b"started\n"
_IDLE_SECONDS = 60
_NICENESS = 5


def serve() -> None:
    jobs, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the work prints must not pass for a reply
    _confine()
    while True:
        _retire_in(_IDLE_SECONDS)
        try:
            job = pickle.load(jobs)
        except EOFError:
            return
        _retire_in(0)
        replies.write(STARTED)
        replies.flush()
        pickle.dump(_run(job), replies)
        replies.flush()


def _run(job: bytes) -> bytes:
    function, args, subject, seconds = pickle.loads(job)  # its imports do not count against the cap
    _die_after(seconds)
    try:
        return pickle.dumps((run_here(function, args, math.inf, "last"), None))
    except MemoryError:
        os._exit(1)  # its heap would not shrink again
    except RecursionError:
        return pickle.dumps((None, TooCostly.for_memory(subject)))
    except Exception as error:
        return pickle.dumps((None, error))
    finally:
        _die_after(0)


def _confine() -> None:
    if sys.platform != "win32":
        import resource

        # The parent's settings are inherited, and these signals must end the process.
        timers = (signal.SIGPROF, signal.SIGALRM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, timers)
        for timer in timers:
            signal.signal(timer, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or macOS has none
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_MB << 20, MEMORY_MB << 20))
        os.nice(_NICENESS)


def _die_after(cpu_seconds: float) -> None:
    """Zero cancels it."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    elif cpu_seconds:  # Windows has no such timer, and this one needs no GIL
        faulthandler.dump_traceback_later(3 * cpu_seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _retire_in(seconds: int) -> None:
    if sys.platform != "win32":
        signal.alarm(seconds)
