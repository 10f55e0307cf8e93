"""One batch, from its first row to its last. The same for `Client` and `AsyncClient`.

The caller turns the crank: each `next` reads ahead into a window of rows, and waits for the window's first.
Workers take the rows that the checkpoint lacks, ask for them in the background, and store each answer as it
comes. Only the caller's side touches the input, the window and the progress bar.
"""

import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from hfclient.batch.crews import Crew, Stopped
from hfclient.batch.job import Job
from hfclient.batch.ledger import Ledger
from hfclient.batch.progress import Progress
from hfclient.batch.source import END, Source
from hfclient.batch.throttle import Throttle
from hfclient.batch.worker import Worker
from hfclient.client.parameters import Arguments
from hfclient.errors import HFClientError, StreamInterrupted, UsageError
from hfclient.types.results import BatchItem

# Both in multiples of the concurrency.
_UNANSWERED = 2  # so that a worker finds its next row ready
_WINDOW = 64  # how far the others may run ahead of a slow row

_READING_SECONDS = 0.02  # after which a slow input must let a finished row out
_GRACE_SECONDS = 1.0  # for answers that are on their way, and paid for, when the run is doomed
_REDRAW_SECONDS = 0.25


@dataclass(slots=True)
class _Row:
    index: int
    item: BatchItem[Any] | None = None


class Run:
    def __init__(self, job: Job, source: Source, crew: Crew) -> None:
        self._job = job
        self._runtime = job.target.runtime
        self._source = source
        self._crew = crew
        self._throttle = Throttle(job.concurrency)
        self._progress = Progress(job, source.total, self._throttle)
        self._ledger: Ledger | None = None
        self._window: deque[_Row] = deque()
        self._read = 0
        self._begun = self._exhausted = self._closed = False
        self._input_error: Exception | None = None
        # Shared with the workers.
        self._lock = threading.Lock()
        self._queue: deque[tuple[_Row, Arguments]] = deque()
        self._unanswered = self._workers = 0
        self._bell: Future[None] | None = None
        self._doom: Exception | None = None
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
                if self._doom is not None and (not self._workers or time.monotonic() > self._grace_ends):
                    raise self._doom
                if not self._window and self._exhausted:
                    if self._input_error is not None:
                        raise self._input_error
                    return None
                if self._wants_input:
                    continue
                self._bell = bell = Future[None]()
            await self._runtime.wait(bell, _REDRAW_SECONDS)
        return None

    def close(self) -> None:
        """Does not wait, and takes no lock that a worker holds, because a finalizer may call it anywhere."""
        self._closed = True
        self._crew.stop()
        if self._ledger is not None:
            self._ledger.close()
        self._progress.close()

    async def _begin(self) -> None:
        if self._job.checkpoint is not None:
            self._ledger = Ledger(self._job, self._job.checkpoint)
        self._progress.open()
        if self._ledger is not None:
            await self._ledger.load(self._source.whole, self._progress.show_status)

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
        return self._closed or self._doom is not None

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
        row = _Row(self._read)
        self._read += 1
        try:
            arguments = self._job.arguments(conversation)
        except UsageError as error:
            row.item = BatchItem(row.index, error=error)
        else:
            if self._ledger and (stored := self._ledger.recall(row.index, arguments)) is not None:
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
        self._crew.start(self._work)

    async def _work(self) -> None:
        """Ends when the queue is empty, so that a batch that nobody reads holds no thread or task."""
        worker = Worker(self._job, self._crew.runtime, self._throttle, self._progress.note, self._has_ended)
        try:
            while (taken := self._take()) is not None:
                row, arguments = taken
                outcome = await worker.ask(arguments)
                if isinstance(outcome, HFClientError):
                    self._finish(row, BatchItem(row.index, error=outcome))
                else:
                    if self._ledger is not None:  # first, so that whatever the caller sees is stored
                        self._ledger.store(row.index, arguments, outcome)
                    self._finish(row, BatchItem(row.index, outcome))
                await worker.rest()
        except Stopped:
            self._give_up(None)
        except Exception as error:
            self._give_up(error)
        except BaseException as error:
            self._give_up(StreamInterrupted(f"The batch was ended by {type(error).__name__}."))
            if not isinstance(error, SystemExit | KeyboardInterrupt):  # which would crash an event loop
                raise

    def _take(self) -> tuple[_Row, Arguments] | None:
        with self._lock:
            if self._queue and not self._has_ended():
                return self._queue.popleft()
            self._workers -= 1
            if self._doom is not None:
                self._ring()
            return None

    def _finish(self, row: _Row, item: BatchItem[Any]) -> None:
        with self._lock:
            row.item = item
            self._unanswered -= 1
            self._progress.count(item)
            self._ring()

    def _give_up(self, error: Exception | None) -> None:
        with self._lock:
            self._workers -= 1
            if self._doom is None and error is not None:
                if self._ledger is not None:
                    error.add_note(f"The answers so far are in {self._job.checkpoint}. Run again to go on.")
                self._doom, self._grace_ends = error, time.monotonic() + _GRACE_SECONDS
            self._ring()
        self._throttle.leave()  # whoever waits in line then finds that the run has ended

    def _ring(self) -> None:
        bell, self._bell = self._bell, None
        if bell is not None:
            bell.set_result(None)
