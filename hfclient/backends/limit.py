"""Adaptive concurrency: fewer requests in flight when the server refuses them, and more as it answers.

Each refusal takes one slot away, so a burst of 32 at a server that holds 4 leaves 4. Each success gives back
a fraction of a slot, which grows with the successes since the last refusal. So a full server is probed about
once in 20 requests, and one that has recovered is soon busy again. Retries queue with new requests.
"""

import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, WrapperBackend
from hfclient.backends.retry import BUSY_STATUSES, MAX_RETRY_AFTER
from hfclient.types.request import Request
from hfclient.types.results import Status

_FULL_STREAK = 200  # successes in a row, after which each gives back a whole slot
_FIRST_PAUSE, _PAUSE_GROWTH = 0.02, 1.2
_MAX_COUNTED_REFUSALS = 4  # a request that is refused more often is probably at fault itself


class AdaptiveLimiter:
    """A first-come semaphore whose limit follows the server's capacity."""

    def __init__(self, max_limit: int) -> None:
        self._lock = threading.Lock()
        self._max_limit = max_limit
        self._limit = float(max_limit)
        self._waiters: deque[Future[None]] = deque()
        self._streak = 0
        self._pause = 0.0
        self.in_use = 0
        self.successes = 0
        self.paused_until: dict[str, float] = {}
        """By the backend's name."""

    @property
    def limit(self) -> int:
        return int(self._limit)

    def acquire(self) -> Future[None] | None:
        """Take a slot. If there is none, returns a future that completes when the caller has one."""
        with self._lock:
            if self.in_use < self.limit:
                self.in_use += 1
                return None
            self._waiters.append(granted := Future[None]())
            return granted

    def release(self) -> None:
        with self._lock:
            self.in_use -= 1
            self._admit()

    def record_success(self) -> None:
        with self._lock:
            self.successes += 1
            self._streak += 1
            self._pause = 0.0
            self._limit = min(self._max_limit, self._limit + min(1, self._streak / _FULL_STREAK))
            self._admit()

    def record_refusal(self, retry_after: float, backoff: float) -> float:
        """Lower the limit. Returns the seconds for which nothing should be sent.

        The last slot cannot be taken away, so it pauses instead: for `retry_after`, or for a share of the
        caller's `backoff` that grows while one lone request after another is refused.
        """
        with self._lock:
            self._limit = max(1, min(self._limit, self.in_use) - 1)
            if self.in_use > 1:
                self._streak = 0
                return 0.0
            pause = max(retry_after, min(self._pause, backoff))
            # An outage says nothing of the server's capacity, so the limit recovers at full speed.
            self._streak, self._pause = _FULL_STREAK, max(_FIRST_PAUSE, self._pause * _PAUSE_GROWTH)
            return pause

    def _admit(self) -> None:
        while self._waiters and self.in_use < self.limit:
            self.in_use += 1
            self._waiters.popleft().set_result(None)


class LimiterSlot:
    """One call's slot in a limiter: taken for an attempt, and given up while the call waits to retry.

    The call's owner makes `on_status` its observer, and calls `release` at the end.
    """

    def __init__(self, limiter: AdaptiveLimiter, check_stopped: Callable[[], None]) -> None:
        self.limiter = limiter
        self._check_stopped = check_stopped
        self._held = self._failed = False
        self._refusals = 0
        self._refusal: tuple[str, float, float] | None = None
        """Who refused the last attempt, when, and with what Retry-After."""
        self._successes_at_start: int | None = None

    @property
    def others_succeeded(self) -> bool:
        """Whether any other call has been answered since this one's first attempt."""
        return self.limiter.successes > (self._successes_at_start or 0)

    async def acquire(self, backend: str, context: CallContext) -> None:
        began, self._failed = context.elapsed, False
        if not self._held and (granted := self.limiter.acquire()) is not None:
            await context.runtime.wait(granted, math.inf)
        self._held = True
        self._check_stopped()
        if (pause := self.limiter.paused_until.get(backend, -math.inf) - context.stopwatch.now()) > 0:
            await context.runtime.sleep(pause)
            self._check_stopped()
        if self._successes_at_start is None:
            self._successes_at_start = self.limiter.successes
            context.stopwatch.started += context.elapsed - began  # the deadline runs from the first attempt

    def record_failure(self, backend: str, error: errors.HFClientError, now: float) -> None:
        self._failed, is_cold = True, isinstance(error, errors.ModelLoading)
        if not isinstance(error, errors.APIError) or not (is_cold or error.status in BUSY_STATUSES):
            return
        self._refusals += 1
        self._refusal = None
        if self._refusals <= _MAX_COUNTED_REFUSALS:
            # The cold-start gate already keeps every caller from a sleeping endpoint.
            self._refusal = backend, now, 0.0 if is_cold else min(error.retry_after or 0.0, MAX_RETRY_AFTER)
            error._free_retry = self.limiter.in_use > 1  # our own probing for capacity caused it

    def on_status(self, status: Status) -> None:
        if status.kind == "fallback":
            self._refusal = None
        elif self._failed:
            self.release(0.0 if status.kind == "cold" else status.delay)

    def release(self, backoff: float = 0.0) -> None:
        if self._refusal is not None:
            (backend, when, retry_after), self._refusal = self._refusal, None
            if pause := self.limiter.record_refusal(retry_after, backoff):
                self.limiter.paused_until[backend] = when + pause
        if self._held:
            self._held = False
            self.limiter.release()


class LimitBackend(WrapperBackend):
    """Makes each attempt wait for a slot, and tells the limiter of refusals."""

    def __init__(self, inner: Backend, slot: LimiterSlot) -> None:
        super().__init__(inner)
        self._slot = slot

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        await self._slot.acquire(self.info.name, context)
        try:
            return await self.inner.run(request, context)
        except errors.HFClientError as error:
            self._slot.record_failure(self.info.name, error, context.stopwatch.now())
            raise
