"""Start, reuse and kill worker processes.

Not multiprocessing: its fork is unsafe beside threads, its spawn imports the user's script again, and its
own daemonic workers may not use it.
"""

import atexit
import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from hfclient.forks import PerProcess, after_fork, disown
from hfclient.isolation import NoWorker, Stopped, TooCostly
from hfclient.isolation.worker import STARTED

_T = TypeVar("_T")

MAX_WORKERS = 4
_POLL_SECONDS = 0.05
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from hfclient.isolation.worker import serve; serve()"
# A library's thread pool would count against the worker's caps.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}


class _Worker:
    """One process, which takes one job at a time."""

    def __init__(self) -> None:
        name = os.path.basename(sys.executable or "").lower()
        if getattr(sys, "frozen", False) or not name.startswith(("python", "pypy")):
            raise NoWorker("sys.executable is not a Python interpreter")
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
                bufsize=0,  # a forked child would flush a buffer a second time
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                process_group=0,  # Ctrl-C is the parent's to handle
            )
        except OSError as error:
            raise NoWorker(f"no process could be started ({error.strerror})") from None
        self._jobs = cast(io.FileIO, self.process.stdin)
        self._replies = io.BufferedReader(cast(io.FileIO, self.process.stdout))
        self.has_started = False
        self.was_stopped = False
        after_fork(self, _Worker._leave_to_parent)

    def _leave_to_parent(self) -> None:
        self.process.returncode = 0  # not this process's child, so nothing may signal it or wait for it
        disown(self._jobs)  # or the worker would not see its parent end
        disown(self._replies.raw)

    def exchange(self, job: bytes, stop: Callable[[], bool]) -> bytes | None:
        """The pickled outcome, or `None` if the process ended. `has_started` says if it took the job."""
        self.has_started = False
        done = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(stop, done), name="hfclient-worker", daemon=True)
        watcher.start()  # Windows cannot read a pipe with a timeout
        try:
            unsent = memoryview(pickle.dumps(job))
            while unsent:
                unsent = unsent[self._jobs.write(unsent) :]
            # What comes first is not ours, if a sitecustomize prints.
            self.has_started = any(line.endswith(STARTED) for line in self._replies)
            return cast(bytes, pickle.load(self._replies)) if self.has_started else None
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        finally:
            done.set()
            watcher.join()  # or it might kill the next caller's job

    def _watch(self, stop: Callable[[], bool], done: threading.Event) -> None:
        while not done.wait(_POLL_SECONDS):
            if stop():
                self.was_stopped = True
                self.process.kill()

    @property
    def ran_out_of_time(self) -> bool:
        return sys.platform != "win32" and self.process.returncode == -signal.SIGPROF

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._jobs.close()
        self._replies.close()


_slots = PerProcess(lambda: threading.Semaphore(MAX_WORKERS))
_idle = PerProcess[list[_Worker]](list)


def run(
    function: Callable[..., _T], args: tuple[Any, ...], subject: str, seconds: float, stop: Callable[[], bool]
) -> _T:
    try:
        job = pickle.dumps((function, args, subject, seconds))
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise NoWorker(f"its input cannot be pickled ({type(error).__name__})") from None
    slots = _slots.get()
    while not slots.acquire(timeout=_POLL_SECONDS):
        if stop():
            raise Stopped
    try:
        reply = _run_job(job, subject, seconds, stop)
    finally:
        slots.release()
    result, error_raised = pickle.loads(reply)
    if error_raised is not None:
        raise error_raised
    return cast(_T, result)


def _run_job(job: bytes, subject: str, seconds: float, stop: Callable[[], bool]) -> bytes:
    with contextlib.suppress(IndexError):
        used = _idle.get().pop()
        if (reply := _ask(used, job, stop)) is not None:
            return reply
        if used.ran_out_of_time:
            raise TooCostly.for_time(subject, seconds)
    # A used worker may just have retired, or have lost its memory to earlier jobs.
    new = _Worker()
    if (reply := _ask(new, job, stop)) is not None:
        return reply
    if not new.has_started:
        raise NoWorker("a worker process could not import hfclient")
    raise TooCostly.for_time(subject, seconds) if new.ran_out_of_time else TooCostly.for_memory(subject)


def _ask(worker: _Worker, job: bytes, stop: Callable[[], bool]) -> bytes | None:
    reply = None
    try:
        reply = worker.exchange(job, stop)
    finally:
        if reply is None or worker.was_stopped:
            worker.close()
    if worker.was_stopped:
        raise Stopped
    if reply is not None:
        _idle.get().append(worker)
    return reply


@atexit.register
def close_idle() -> None:
    while _idle.peek():
        _idle.get().pop().close()
