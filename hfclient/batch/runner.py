"""One batch, from its first row to its last. The same for `Client` and `AsyncClient`.

Each `next` reads ahead into a window of rows, and waits for the first of them.
Workers take the rows that the checkpoint lacks, request them in the background, and store each answer as it
comes. Only the caller's side touches the input, the window and the progress bar.
"""

import dataclasses
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, cast

from hfclient import errors
from hfclient.backends.limit import AdaptiveLimiter, LimitBackend, LimiterSlot
from hfclient.backends.retry import MAX_RETRY_AFTER
from hfclient.batch.executors import BatchStopped, TaskExecutor, ThreadExecutor
from hfclient.batch.job import BatchJob
from hfclient.batch.progress import BatchProgress
from hfclient.batch.source import END, BatchSource
from hfclient.batch.store import ResultStore
from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import Arguments
from hfclient.errors import HFClientError, StreamInterrupted, UsageError
from hfclient.forks import after_fork, current_process, inherited_error, keep_forever
from hfclient.types.results import BatchItem, ChatCompletion, Status, TextGeneration
from hfclient.types.wire import ChatChoice, Message

# Both in multiples of the concurrency.
_UNANSWERED = 2  # so that a worker finds its next row ready
_WINDOW = 64  # how far the others may run ahead of a slow row

_READING_SECONDS = 0.02  # the longest that reading ahead may delay a finished row
_GRACE_SECONDS = 1.0  # for answers that are on their way, and paid for, after a fatal error
_REDRAW_SECONDS = 0.25
_FATAL = (
    errors.AuthError,
    errors.PaymentRequired,
    errors.EndpointPaused,
    errors.EndpointFailed,
    errors.NotFound,
)


@dataclass(slots=True)
class _WindowRow:
    """A row that has been read, with its item once it is finished."""

    index: int
    item: BatchItem[Any] | None = None
    occurrence: int = 0
    """Under a checkpoint, how many earlier rows have the same input."""


class BatchRunner:
    """Feeds rows to the workers, and returns their items in input order."""

    def __init__(self, job: BatchJob, conversations: object, *, is_async: bool) -> None:
        self._job = job
        self._source = BatchSource(conversations, job.template, may_await=is_async)
        self._executor = TaskExecutor(job.handle.runtime) if is_async else ThreadExecutor(job.handle.runtime)
        self._limiter = AdaptiveLimiter(job.concurrency)
        self._progress = BatchProgress(job, self._source.total, self._limiter)
        self._store: ResultStore | None = None
        self._window: deque[_WindowRow] = deque()
        self._read = 0
        self._begun = self._exhausted = self._closed = False
        self._input_error: Exception | None = None
        self._process: object = None
        # Shared with the workers.
        self._lock = threading.Lock()
        self._queue: deque[tuple[_WindowRow, Arguments]] = deque()
        self._unanswered = self._workers = 0
        self._changed: Future[None] | None = None
        self._fatal_error: Exception | None = None
        self._grace_ends = 0.0

    async def next(self) -> BatchItem[Any] | None:
        """`None` at the end. After that, or after an error, the caller must `close`."""
        if self._is_inherited:
            raise inherited_error("This batch", "Read it there, or call batch() again here.")
        if not self._begun:
            await self._begin()
        while not self._closed:
            # Several rows at a time, or a fast backend would start a worker for each.
            if not (self._has_item and len(self._window) > self._job.concurrency):
                await self._read_ahead()
            self._progress.draw()
            with self._lock:
                if self._has_item:
                    return self._window.popleft().item
                is_drained = not self._workers or time.monotonic() > self._grace_ends
                if self._fatal_error is not None and is_drained:
                    raise self._fatal_error
                if not self._window and self._exhausted:
                    if self._input_error is not None:
                        raise self._input_error
                    return None
                if self._wants_input:
                    continue
                self._changed = changed = Future[None]()
            await self._job.handle.runtime.wait(changed, _REDRAW_SECONDS)
        return None

    def close(self) -> None:
        """Does not wait, and takes no lock that a worker holds, because a finalizer may call it anywhere."""
        if self._is_inherited:
            return
        self._closed = True
        self._executor.stop()
        if self._store is not None:
            self._store.close()
        self._progress.close()

    async def _begin(self) -> None:
        self._begun, self._process = True, current_process()
        after_fork(self, keep_forever)
        if self._job.checkpoint is not None:
            self._store = ResultStore(self._job, self._job.checkpoint)
        self._progress.open()
        if self._store is not None:
            await self._store.load(self._source.rereadable, self._progress.show_status)

    @property
    def _is_inherited(self) -> bool:
        """Whether it began in the process that this one was forked from."""
        return self._process not in (None, current_process())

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
        stop_at = time.monotonic() + _READING_SECONDS
        while self._wants_input and time.monotonic() < stop_at:
            try:
                conversation = await self._source.read()
            except Exception as error:  # the rows before it are good, and come out first
                conversation, self._input_error = END, error
            if conversation is END:
                self._exhausted = True
            elif not self._closed:
                await self._admit(conversation)

    async def _admit(self, conversation: object) -> None:
        row = _WindowRow(self._read)
        self._read += 1
        try:
            arguments = self._job.arguments(conversation)
        except UsageError as error:
            row.item = BatchItem(row.index, error=error)
        else:
            if self._store is not None:
                row.occurrence = self._store.count(arguments)
                if (stored := await self._store.lookup(row.occurrence, arguments)) is not None:
                    row.item = BatchItem(row.index, stored, resumed=True)
        if self._closed:
            return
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
        handle = self._job.handle.replace(
            runtime=self._executor.runtime, observer=self._progress.record_status
        )
        try:
            while (taken := self._take()) is not None:
                await self._answer(handle, *taken)
        except BaseException as error:
            with self._lock:
                self._workers -= 1
                self._notify()
            if not isinstance(error, BatchStopped):
                self._fail(StreamInterrupted(f"The batch was ended by {type(error).__name__}."))
            # Re-raising these would crash an event loop.
            if not isinstance(error, BatchStopped | SystemExit | KeyboardInterrupt):
                raise

    async def _answer(self, handle: ClientHandle, row: _WindowRow, arguments: Arguments) -> None:
        slot = LimiterSlot(self._limiter, self._check_stopped)
        try:
            outcome = await _answer_row(handle, slot, arguments, self._job.sample)
            if isinstance(outcome, HFClientError):
                self._finish(row, BatchItem(row.index, error=outcome))
            else:
                if self._store is not None:  # first, so that whatever the caller sees is stored
                    self._store.save(row.index, row.occurrence, arguments, outcome)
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


async def _answer_row(
    handle: ClientHandle, slot: LimiterSlot, arguments: Arguments, sample: Arguments
) -> ChatCompletion[Any] | HFClientError:
    """The answer, or the row's own error. A fatal error is raised. The caller releases `slot`."""

    def observe(status: Status) -> None:
        slot.on_status(status)
        if handle.observer is not None:
            handle.observer(status)

    limited = handle.wrap_attempts(lambda backend: LimitBackend(backend, slot), whole=True)
    limited = limited.replace(observer=observe)
    try:
        result = await limited.call(arguments).final()
    except errors.OutputError as error:
        result = error
    except HFClientError as error:
        if await _is_fatal(error, slot.others_succeeded, limited, sample):
            raise
        return error
    slot.limiter.record_success()
    if isinstance(result, TextGeneration):
        return _as_chat(result)
    return cast("ChatCompletion[Any] | errors.OutputError", result)


def _as_chat(result: TextGeneration[Any]) -> ChatCompletion[Any]:
    """Items and checkpoints hold chat completions, also for a `RowRequest` that continues a prompt."""
    choices = []
    for choice in result.choices:
        message = Message(role="assistant", content=choice.text, refusal=None)
        message._parsed = choice.parsed
        reason, logprobs = choice.finish_reason, choice.logprobs
        choices.append(
            ChatChoice(index=choice.index, message=message, finish_reason=reason, logprobs=logprobs)
        )
    chat: ChatCompletion[Any] = ChatCompletion(
        id="", created=0, model=result.model, object="chat.completion", choices=choices, usage=result.usage
    )
    chat._meta = result.meta
    return chat


async def _is_fatal(
    error: HFClientError, others_succeeded: bool, handle: ClientHandle, sample: Arguments
) -> bool:
    if isinstance(error, errors.RateLimited):
        return (error.retry_after or 0) > MAX_RETRY_AFTER
    if isinstance(error, errors.ConnectionFailed):
        # One row can make a server hang up, but not stop listening.
        return error.code != "disconnected" and not others_succeeded
    if isinstance(error, _FATAL) or (isinstance(error, errors.ModelLoading) and not others_succeeded):
        # A filter or a proxy may give these answers to one row's text.
        in_doubt = isinstance(error, errors.ModelLoading | errors.NotFound) or error.status == 403
        return not in_doubt or await _probe(handle.with_settings(wait_for_model=False), sample) is not None
    # An error from this process does not say whether the row or the shared settings caused it.
    is_ours = isinstance(error, UsageError) or (handle.info.is_local and isinstance(error, errors.APIError))
    if not is_ours or error.code in ("context_overflow", "nothing_to_quote"):
        return False
    again = await _probe(handle, sample)
    return again is not None and type(again) is type(error) and again.args == error.args


async def _probe(handle: ClientHandle, sample: Arguments) -> HFClientError | None:
    """The error, if any, of a one-token request that has the batch's settings and no row's text."""
    request = dataclasses.replace(sample.request, params={**sample.request.params, "max_tokens": 1})
    try:
        await handle.call(sample._replace(request=request, validation_retries=0)).final()
    except HFClientError as error:
        return None if isinstance(error, errors.OutputError) else error
    return None
