"""When to try again, and after how long.

A failure is a cold start, which is waited out up to `cold_start_timeout`; or a rate limit or a transient
failure (the status kind "passing"), which share `max_retries`; or final.
"""

import dataclasses
import logging
import math
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import tenacity

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, WrapperBackend
from hfclient.backends.cold_start import ColdStartGate, Poll
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo, StatusKind

_T = TypeVar("_T")
_Step = Callable[[CallContext], Awaitable[_T]]

FIRST_DELAY = 0.5
MAX_COLD_DELAY = 3.0  # short, so that a caller resumes soon after the model is up
MAX_DELAY = 8.0
MAX_RETRY_AFTER = 600.0  # a server that asks for more has run out of a quota, and the caller should know
BUSY_STATUSES = (429, 503, 529)  # the request was turned away, and nothing was generated
_MAX_PROXY_HOLD = 30.0
_OWN_OR_STILL_COLD = (errors.RequestTimeout, errors.UsageError, errors.ModelLoading)
_HEADLINES = {
    "cold": "The model is not ready",
    "rate_limited": "Rate limited",
    "passing": "The request failed",
}


class RetryBackend(WrapperBackend):
    """Retries transient failures with backoff, and waits out cold starts."""

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner)
        self._gate = ColdStartGate()

    async def ready(self, context: CallContext) -> ServerInfo:
        return await _RetryLoop(context, self._gate, self.inner.warm_up).run(self.inner.ready)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        loop = _RetryLoop(context, self._gate, self.inner.warm_up)
        return await loop.run(lambda attempt_context: self.inner.run(request, attempt_context))


class _RetryLoop:
    """The attempts of one request."""

    def __init__(self, context: CallContext, gate: ColdStartGate, send_warmup: _Step[None]) -> None:
        self._context = context
        self._now = context.stopwatch.now
        self._gate = gate
        self._send_warmup = send_warmup
        self._grace_ends = context.elapsed + context.connect_grace
        self._failures = 0
        self._cold_since: float | None = None
        # How the last attempt failed, and how the next wait and attempt are to go.
        self._error = errors.HFClientError()
        self._kind: StatusKind | None = None
        self._opened: Future[None] = Future()
        self._poll: Poll | None = None
        self._last_chance = False
        self._warns = True

    async def run(self, attempt: _Step[_T]) -> _T:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: error is self._error and self._kind is not None),
            wait=lambda state: self._cold_delay() if self._kind == "cold" else self._transient_delay(),
            before_sleep=lambda state: self._announce(state.upcoming_sleep),
            sleep=self._sleep,
        )
        try:
            async for scope in retrying:
                with scope:
                    result = await self._attempt(attempt)
        finally:
            if self._cold_since is not None:
                self._gate.leave()
        return result

    async def _attempt(self, attempt: _Step[_T]) -> _T:
        context, settings = self._context, self._context.settings
        context.stats.attempts += 1
        began = context.elapsed
        if self._failures >= max(1, settings.max_retries):
            context = dataclasses.replace(context, is_last_retry=True)
        if self._poll is not None:
            limits = (self._cold_left(), context.remaining - 1, (settings.timeout or math.inf) / 2)
            context = dataclasses.replace(context, proxy_hold=min(_MAX_PROXY_HOLD, *limits))
        try:
            if self._poll == "warmup":
                await self._send_warmup(context)
                self._gate.open()
            result = await attempt(context)
        except errors.HFClientError as error:
            self._record_failure(error, began)
            raise
        finally:
            if self._poll is not None:
                self._gate.end_poll(self._poll)
                self._poll = None
        self._gate.open()
        return result

    def _record_failure(self, error: errors.HFClientError, began: float) -> None:
        context, gate = self._context, self._gate
        self._error, self._kind, self._warns = error, self._classify(error), True
        if self._kind == "cold":
            if self._cold_since is None:
                self._cold_since = context.elapsed
                gate.join()
            elif self._poll is not None:
                context.stats.waited += context.elapsed - began  # the proxy may have held the poll
            self._opened, was_open = gate.close()
            self._warns = was_open or self._poll is not None  # one warning for each poll, however many wait
            if self._warns:
                gate.schedule(self._now() + _backoff(gate.polls + 1, MAX_COLD_DELAY, self._retry_after))
        if self._kind in ("cold", "rate_limited"):
            if self._cold_since is not None and self._retry_after <= MAX_RETRY_AFTER:
                gate.postpone(self._now() + self._retry_after)
        elif self._poll is not None and not isinstance(error, _OWN_OR_STILL_COLD):
            gate.open()  # the endpoint is no longer cold, and each caller should get its own error

    def _classify(self, error: errors.HFClientError) -> StatusKind | None:
        should_retry = error._should_retry if isinstance(error, errors.APIError) else None
        if should_retry is False or error._is_skip or self._context.closed.done():
            return None
        if error._retry_elsewhere:
            return "passing"
        if isinstance(error, errors.ModelLoading):
            return "cold" if self._context.settings.wait_for_model else None
        if isinstance(error, errors.RateLimited):
            return "rate_limited"
        if isinstance(error, errors.ConnectionFailed) and error.code not in ("tls_failed", "proxy_refused"):
            return "cold" if self._context.elapsed < self._grace_ends else "passing"
        if should_retry:
            return "passing"
        if isinstance(error, errors.ServerError):
            return None if error.status in (501, 505) else "passing"
        return "passing" if isinstance(error, errors.StreamInterrupted) else None

    @property
    def _retry_after(self) -> float:
        return (self._error.retry_after if isinstance(self._error, errors.APIError) else None) or 0.0

    def _transient_delay(self) -> float:
        """Seconds until the next attempt. Raises the error if there is to be none."""
        max_retries = self._context.settings.max_retries
        delay = _backoff(self._failures + 1, MAX_DELAY, self._retry_after)
        if self._error._retry_elsewhere:
            delay = 0.0
        if not self._error._free_retry:
            self._failures += 1
        spent = self._failures > max_retries or not max_retries
        if spent or delay >= self._context.remaining or self._retry_after > MAX_RETRY_AFTER:
            raise self._error
        return delay

    def _cold_left(self) -> float:
        limit = self._context.settings.cold_start_timeout
        return math.inf if limit is None else limit - (self._context.elapsed - (self._cold_since or 0))

    def _cold_delay(self) -> float:
        """Seconds until the next poll. Raises if the call's limits leave no room for one."""
        context, left, usable = self._context, self._cold_left(), self._context.remaining - 0.25
        if left <= self._retry_after or self._retry_after > MAX_RETRY_AFTER:
            raise self._cold_start_timeout() from self._error
        if usable <= self._retry_after:
            raise errors.RequestTimeout(
                f"The model was still loading at the call's deadline of {context.settings.deadline:g} s.",
                code="deadline_while_loading",
                hint="Raise deadline=, or call wait_until_ready() first.",
            ) from self._error
        # The last wait is cut short, so that a final attempt falls within the limits.
        due = self._gate.until_next_poll(self._now())
        self._last_chance = min(left, usable) < due
        return min(due, left, usable)

    def _cold_start_timeout(self) -> errors.ColdStartTimeout:
        error, waited = self._error, self._context.elapsed - (self._cold_since or 0)
        last, facts = str(error), {}
        if isinstance(error, errors.APIError):
            last = f"last status {error.status}: {error.message[:200]!r}"
            facts = errors.facts_of(error)
        return errors.ColdStartTimeout(
            f"The endpoint was still not ready after {waited:.1f} s "
            f"({self._context.stats.attempts} tries; {last}).",
            hint="Raise cold_start_timeout=, or keep one replica running.",
            **facts,
        )

    def _announce(self, delay: float) -> None:
        error, kind = self._error, self._kind or "passing"
        cause = f"{error.status}: {error.message[:200]}" if isinstance(error, errors.APIError) else str(error)
        message = f"{_HEADLINES[kind]} ({' '.join(cause.split())}). Trying again in {delay:.1f} s."
        self._context.announce(kind, delay, message, logging.WARNING if self._warns else logging.DEBUG)

    async def _sleep(self, seconds: float) -> None:
        context, began = self._context, self._context.elapsed
        if self._kind != "cold":
            await context.runtime.sleep(float(seconds))
        try:
            while self._kind == "cold" and not await context.wait(self._opened, float(seconds)):
                self._poll = self._gate.claim_poll(self._now(), early=self._last_chance)
                if self._poll is not None:
                    break
                seconds, self._warns = self._cold_delay(), False
                self._announce(seconds)
        finally:  # a fallback's answer reports it too
            context.stats.waited += context.elapsed - began


def _backoff(attempt: int, max_delay: float, retry_after: float) -> float:
    """Jitter shortens our own delay, and lengthens one that the server asked for."""
    own = min(FIRST_DELAY * 2.0 ** min(attempt - 1, 30), max_delay) * random.uniform(0.75, 1)
    return max(own, retry_after + random.uniform(0, min(1, retry_after / 10)))
