"""Whether a forked child may start an engine.

An engine that is loading or generating may hold a lock of the whole process, in torch or in an import. A
child that is forked at that moment would wait on it for ever.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from hfclient.backends.base import CallContext
from hfclient.backends.runtimes import offload
from hfclient.forks import after_fork, inherited_error, keep_forever
from hfclient.isolation import expect_delay

if TYPE_CHECKING:
    from local_backend.engine.request import EngineRequest
    from local_backend.engine.thread import EngineThread

_T = TypeVar("_T")


class _Activity:
    """What the engines of this process are doing."""

    def __init__(self) -> None:
        self.threads: weakref.WeakSet[EngineThread] = weakref.WeakSet()
        self.requests: weakref.WeakSet[EngineRequest] = weakref.WeakSet()
        self._computing: set[object] = set()
        self._was_interrupted = False
        after_fork(self, _Activity._leave_to_parent)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        self._computing.add(mark := object())
        try:
            yield
        finally:
            self._computing.remove(mark)

    def check_fork(self) -> None:
        if self._was_interrupted:
            raise inherited_error(
                "A local engine that was at work",
                'Fork before the first call, or start processes with "spawn".',
            )

    def _leave_to_parent(self) -> None:
        # Not `thread.loaded`, whose lock may be held.
        is_loading = any(thread.model is None and thread.failure is None for thread in self.threads)
        is_generating = not all(request.finished for request in self.requests)
        self._was_interrupted |= is_loading or is_generating or bool(self._computing)
        keep_forever(list(self.threads))


ACTIVITY = _Activity()


async def compute(context: CallContext, work: Callable[[], _T]) -> _T:
    """Never on an event loop, since the tokenizer, the template and llguidance cannot be interrupted."""

    def run() -> _T:
        expect_delay()
        with ACTIVITY.computing():
            return work()

    return await offload(context.runtime, run, context)
