"""Requests that sit out steps until their next token can be sampled.

One has more forced text to append than a step should take on. Another waits for a costly step of its
constraint, which a helper thread computes. Calls take turns at both, however many choices they have.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from local_backend.engine.fairness import ChoiceGroup
from local_backend.engine.request import EngineRequest

_SECONDS_PER_STEP = 0.01  # of the engine thread's CPU time
_MAX_HELPERS = 2


class Backlog:
    """Belongs to the engine's thread. A helper touches only its request's deferred step."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called on a helper's thread when it is done."""
        self._due: dict[ChoiceGroup, deque[EngineRequest]] = {}
        self._deferred: dict[ChoiceGroup, deque[EngineRequest]] = {}
        self._computing: dict[ChoiceGroup, EngineRequest] = {}
        self._computed: queue.SimpleQueue[tuple[EngineRequest, BaseException | None]] = queue.SimpleQueue()

    def __bool__(self) -> bool:
        return bool(self._due or self._deferred or self._computing)

    @property
    def has_due(self) -> bool:
        return bool(self._due) or not self._computed.empty()

    @property
    def requests(self) -> list[EngineRequest]:
        lines = (*self._due.values(), *self._deferred.values(), self._computing.values())
        return [request for line in lines for request in line]

    def add(self, request: EngineRequest) -> None:
        lines = self._due if request.deferred is None else self._deferred
        lines.setdefault(request.group, deque()).append(request)

    def take_due(self) -> Iterator[EngineRequest]:
        """Those that can go on, for as long as one step may spend on them."""
        while not self._computed.empty():
            request, error = self._computed.get()
            del self._computing[request.group]
            request.deferred = None
            if error is None:
                self.add(request)
            elif not request.finished:
                request.fail(error)
        end = time.thread_time() + _SECONDS_PER_STEP
        while self._due and time.thread_time() < end:
            if (due := _take_turn(self._due, next(iter(self._due)))) is not None:
                yield due

    def start_helpers(self) -> None:
        """One for a call at most, so that its choices cannot take every core."""
        for group in list(self._deferred):
            if len(self._computing) >= _MAX_HELPERS:
                return
            if group not in self._computing and (request := _take_turn(self._deferred, group)) is not None:
                self._computing[group] = request
                try:
                    threading.Thread(
                        target=self._compute, args=(request,), name="hfclient-constraint", daemon=True
                    ).start()
                except RuntimeError as error:  # the process may have no more threads
                    self._computed.put((request, error))

    def _compute(self, request: EngineRequest) -> None:
        assert request.deferred is not None
        try:
            request.deferred.compute()
        except BaseException as error:
            self._computed.put((request, error))
        else:
            self._computed.put((request, None))
        self.wake()


def _take_turn(lines: dict[ChoiceGroup, deque[EngineRequest]], group: ChoiceGroup) -> EngineRequest | None:
    """The call's first unfinished request. The call goes to the back."""
    line, request = lines.pop(group), None
    while line and request is None:
        if not (first := line.popleft()).finished:
            request = first
    if line:
        lines[group] = line
    return request
