"""Run calls' inputs in steps of bounded size. Calls take turns, so a small one waits for one step."""

import copy
import functools
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from hfclient.errors import ServerError
from local_backend.encoders.inputs import EncoderInput
from local_backend.encoders.runners import Runner
from local_backend.loading import memory
from local_backend.loading.mapped_files import FileStamp, find_change


class EncoderRequest:
    """One call. `convert` turns some of the runner's rows into their results."""

    def __init__(self, inputs: list[EncoderInput], convert: Callable[[torch.Tensor], list[Any]]) -> None:
        self.inputs, self.convert = inputs, convert
        self.prompt_tokens = sum(len(one.ids) for one in inputs)
        self.waiting = sorted(range(len(inputs)), key=lambda index: len(inputs[index].ids))
        """Indices, taken from the end, so that a step's inputs are of like length."""
        self.results: list[Any] = [None] * len(inputs)
        self.finished = False
        """The caller sets it to cancel."""
        self.error: BaseException | None = None
        self.done: Future[None] = Future()

    def fail(self, error: BaseException) -> None:
        self.error = error
        self.finish()

    def finish(self) -> None:
        self.finished = True
        if not self.done.done():
            self.done.set_result(None)


_Row = tuple[EncoderRequest, int]


class EncoderEngine:
    """It belongs to one thread. A step has up to `max_tokens` and `max_batch` inputs, and at least one."""

    is_stalled = False

    def __init__(
        self, runner: Runner, max_tokens: int, max_batch: int, mapped_files: Collection[FileStamp] = ()
    ) -> None:
        self._runner, self._max_tokens, self._max_batch = runner, max_tokens, max_batch
        self._mapped_files = mapped_files
        self._requests: deque[EncoderRequest] = deque()
        self.last_step_time = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add_request(self, request: EncoderRequest) -> None:
        self._requests.append(request)

    def fail_all(self, make_error: Callable[[], BaseException]) -> None:
        while self._requests:
            self._requests.pop().fail(make_error())

    @torch.inference_mode()
    def step(self) -> None:
        if error := find_change(self._mapped_files):
            self.fail_all(functools.partial(copy.copy, error))
        if rows := self._schedule():
            self._run(sorted(rows, key=lambda row: -len(row[0].inputs[row[1]].ids)))
        for request in self._requests:
            if not request.waiting:
                request.finish()
        self._requests = deque(request for request in self._requests if not request.finished)

    def _schedule(self) -> list[_Row]:
        """One input from each call in turn. The call that found no room is first in the next step."""
        rows: list[_Row] = []
        turns, spent, room = self._requests, [], self._max_tokens
        while turns and len(rows) < self._max_batch:
            request = turns[0]
            if request.finished or not request.waiting:
                spent.append(turns.popleft())
                continue
            room -= len(request.inputs[request.waiting[-1]].ids)
            if rows and room < 0:
                break
            rows.append((request, request.waiting.pop()))
            turns.rotate(-1)
        turns += spent
        return rows

    def _run(self, rows: Sequence[_Row]) -> None:
        """A batch that fails is split, so that only the call at fault, or too large for memory, raises."""
        try:
            outputs = self._runner([request.inputs[index] for request, index in rows]).cpu()
        except Exception as error:
            if len(rows) == 1:
                rows[0][0].fail(_failure(error, rows[0][1]))
                return
        else:
            self._accept(rows, outputs)
            return
        # Outside the handler, whose traceback holds the failed pass's tensors.
        for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
            if live := [row for row in half if not row[0].finished]:
                self._run(live)

    def _accept(self, rows: Sequence[_Row], outputs: torch.Tensor) -> None:
        places: dict[EncoderRequest, list[int]] = {}
        for place, (request, _) in enumerate(rows):
            places.setdefault(request, []).append(place)
        for request, own in places.items():
            for place, result in zip(own, request.convert(outputs[own]), strict=True):
                request.results[rows[place][1]] = result
        self.last_step_time = time.monotonic()


def _failure(cause: Exception, index: int) -> ServerError:
    if memory.is_out_of_memory(cause):
        error = ServerError(
            f"The input at index {index} does not fit in memory.",
            code="out_of_memory",
            hint="Shorten it, or use a smaller model.",
            status=500,
        )
    else:
        error = ServerError(f"The local model failed on the input at index {index}: {cause!r}", status=500)
    error.__cause__ = cause
    return error
