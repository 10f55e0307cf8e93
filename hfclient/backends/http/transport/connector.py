"""Makes the sync client's connections on other threads.

Resolving a name blocks in C, where no timeout, signal or `close()` reaches it, and each of a name's addresses
gets a whole timeout of its own. So the caller waits for a thread, and can leave it behind.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hfclient.backends.http.transport.watchdog import IDLE_SECONDS, SocketTimer
from hfclient.backends.runtimes import POLL_SECONDS


class ConnectorThreads:
    """Threads that end when they are idle. Those of a `ThreadPoolExecutor` would stay, and delay exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def connect(self, open_stream: Callable[[], Any], timer: SocketTimer) -> Any:
        """What `open_stream` returns, unless `timer` ends first."""
        outcome: Future[Any] = Future()
        settled, context = threading.Event(), contextvars.copy_context()

        def job() -> None:
            try:
                try:
                    stream = context.run(open_stream)
                finally:
                    self._idle.release()  # first, so that the caller's next connection finds this thread
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(stream)

        outcome.add_done_callback(lambda _: settled.set())
        timer.on_end = settled.set
        try:
            if self._idle.acquire(blocking=False):
                self._jobs.put(job)
            else:
                threading.Thread(target=self._work, args=(job,), name="hfclient-connect", daemon=True).start()
            # Short waits, because a Ctrl-C that comes just as a wait begins stays pending until it ends.
            while timer.ended is None and not settled.wait(POLL_SECONDS):
                pass
            if timer.ended is not None:
                raise timer.ended
            return outcome.result()
        except BaseException:
            outcome.add_done_callback(_close_unwanted)
            raise

    def close(self) -> None:
        while self._idle.acquire(blocking=False):
            self._jobs.put(None)

    def _work(self, job: Callable[[], object] | None) -> None:
        while job is not None:
            job()
            job = self._next_job()

    def _next_job(self) -> Callable[[], object] | None:
        while True:
            try:
                return self._jobs.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):  # or else a caller has just counted on this thread
                    return None


def _close_unwanted(outcome: Future[Any]) -> None:
    if outcome.exception() is None:
        outcome.result().close()
