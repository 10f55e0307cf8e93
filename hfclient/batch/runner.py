"""One batch, from its first row to its last. The same for `Client` and `AsyncClient`.

Each `next` reads ahead into a window of rows, and waits for the first of them.
Workers take the rows that the checkpoint lacks, ask for them in the background, and store each answer as it
comes. Only the caller's side touches the input, the window and the progress bar.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from hfclient.backends.limit import AdaptiveLimiter, LimiterSlot
from hfclient.batch.executors import BatchStopped, Executor
from hfclient.batch.job import END, BatchJob, BatchSource
from hfclient.batch.progress import BatchProgress
from hfclient.batch.store import ResultStore
from hfclient.batch.worker import answer_row
from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import Arguments
from hfclient.errors import HFClientError, StreamInterrupted, UsageError
from hfclient.types.results import BatchItem

# Both in multiples of the concurrency.
_UNANSWERED = 2  # so that a worker finds its next row ready
_WINDOW = 64  # how far the others may run ahead of a slow row

_READING_SECONDS = 0.02  # the longest that reading ahead may delay a finished row
_GRACE_SECONDS = 1.0  # for answers that are on their way, and paid for, after a fatal error
_REDRAW_SECONDS = 0.25


@dataclass(slots=True)
class _WindowRow:
    """A row that has been read, with its item once it is finished."""

    index: int
    item: BatchItem[Any] | None = None


class BatchRunner:
    """Feeds rows to the workers, and returns their items in input order."""

    def __init__(self, job: BatchJob, source: BatchSource, executor: Executor) -> None:
        self._job = job
        self._runtime = job.handle.runtime
        self._source = source
        self._executor = executor
        self._limiter = AdaptiveLimiter(job.concurrency)
        self._progress = BatchProgress(job, source.total, self._limiter)
        self._store: ResultStore | None = None
        self._window: deque[_WindowRow] = deque()
        self._read = 0
        self._begun = self._exhausted = self._closed = False
        self._input_error: Exception | None = None
        # Shared with the workers.
        self._lock = threading.Lock()
        self._queue: deque[tuple[_WindowRow, Arguments]] = deque()
        self._unanswered = self._workers = 0
        self._changed: Future[None] | None = None
        self._fatal_error: Exception | None = None
        self._grace_ends = 0.0

    async def next(self) -> BatchItem[Any] | None:
        """`None` at the end. After that, or after an error, the caller must `close`."""
        if not self._begun:
            self._begun = True
            await self._begin()
        while not self._closed:
            # Several rows at a time, or a fast backend would start a worker for each.
            if not (self._has_item and len(self._window) > self._job.concurrency):
                await self._read_ahead()
            self._progress.draw()
            with self._lock:
                if self._has_item:
                    return self._window.popleft().item
                if self._fatal_error is not None and (
                    not self._workers or time.monotonic() > self._grace_ends
                ):
                    raise self._fatal_error
                if not self._window and self._exhausted:
                    if self._input_error is not None:
                        raise self._input_error
                    return None
                if self._wants_input:
                    continue
                self._changed = changed = Future[None]()
            await self._runtime.wait(changed, _REDRAW_SECONDS)
        return None

    def close(self) -> None:
        """Does not wait, and takes no lock that a worker holds, because a finalizer may call it anywhere."""
        self._closed = True
        self._executor.stop()
        if self._store is not None:
            self._store.close()
        self._progress.close()

    async def _begin(self) -> None:
        if self._job.checkpoint is not None:
            self._store = ResultStore(self._job, self._job.checkpoint)
        self._progress.open()
        if self._store is not None:
            await self._store.load(self._source.rereadable, self._progress.show_status)

    @property
    def _has_item(self) -> bool:
        return bool(self._window) and self._window[0].item is not None

    @property
    def _wants_input(self) -> bool:
        # With a row ready, it is the caller who is behind, and answers should not pile up for it.
        room = _UNANSWERED if self._has_item else _WINDOW
        return (
            self._unanswered < _UNANSWERED * self._job.concurrency
            and len(self._window) < room * self._job.concurrency
            and not (self._exhausted or self._has_ended())
        )

    def _has_ended(self) -> bool:
        return self._closed or self._fatal_error is not None

    async def _read_ahead(self) -> None:
        enough = time.monotonic() + _READING_SECONDS
        while self._wants_input and time.monotonic() < enough:
            try:
                conversation = await self._source.read()
            except Exception as error:  # the rows before it are good, and come out first
                conversation, self._input_error = END, error
            if conversation is END:
                self._exhausted = True
            elif not self._closed:
                self._admit(conversation)

    def _admit(self, conversation: object) -> None:
        row = _WindowRow(self._read)
        self._read += 1
        try:
            arguments = self._job.arguments(conversation)
        except UsageError as error:
            row.item = BatchItem(row.index, error=error)
        else:
            if self._store and (stored := self._store.lookup(row.index, arguments)) is not None:
                row.item = BatchItem(row.index, stored, resumed=True)
        self._window.append(row)
        with self._lock:
            if row.item is not None:
                self._progress.count(row.item)
                return
            self._queue.append((row, arguments))
            self._unanswered += 1
            if self._workers == self._job.concurrency:
                return
            self._workers += 1
        self._executor.start(self._work)

    async def _work(self) -> None:
        """Ends when the queue is empty, so that a batch that nobody reads holds no thread or task."""
        handle = self._job.handle.replace(runtime=self._executor.runtime, observer=self._progress.note)
        try:
            while (taken := self._take()) is not None:
                await self._answer(handle, *taken)
        except BaseException as error:
            with self._lock:
                self._workers -= 1
                self._notify()
            if not isinstance(error, BatchStopped):
                self._fail(StreamInterrupted(f"The batch was ended by {type(error).__name__}."))
            if not isinstance(
                error, BatchStopped | SystemExit | KeyboardInterrupt
            ):  # these would crash a loop
                raise

    async def _answer(self, handle: ClientHandle, row: _WindowRow, arguments: Arguments) -> None:
        slot = LimiterSlot(self._limiter, self._check_stopped)
        try:
            outcome = await answer_row(handle, slot, arguments, self._job.sample)
            if isinstance(outcome, HFClientError):
                self._finish(row, BatchItem(row.index, error=outcome))
            else:
                if self._store is not None:  # first, so that whatever the caller sees is stored
                    self._store.save(row.index, arguments, outcome)
                self._finish(row, BatchItem(row.index, outcome))
        except Exception as error:
            self._fail(error)  # before the slot is released, so that the next in line sends nothing
        finally:
            slot.release()

    def _check_stopped(self) -> None:
        if self._has_ended():
            raise BatchStopped

    def _take(self) -> tuple[_WindowRow, Arguments] | None:
        with self._lock:
            if self._queue and not self._has_ended():
                return self._queue.popleft()
            self._workers -= 1
            if self._fatal_error is not None:
                self._notify()
            return None

    def _finish(self, row: _WindowRow, item: BatchItem[Any]) -> None:
        with self._lock:
            row.item = item
            self._unanswered -= 1
            self._progress.count(item)
            self._notify()

    def _fail(self, error: Exception) -> None:
        with self._lock:
            if self._fatal_error is None:
                if self._store is not None:
                    error.add_note(f"The answers so far are in {self._job.checkpoint}. Run again to go on.")
                self._fatal_error, self._grace_ends = error, time.monotonic() + _GRACE_SECONDS
            self._notify()

    def _notify(self) -> None:
        changed, self._changed = self._changed, None
        if changed is not None:
            changed.set_result(None)
