"""`requests_per_minute` and `tokens_per_minute`, kept by all of a client's callers together.

Servers enforce a minute's limit by a bucket, a sliding or fixed window, or a share for each second.
Only an even pace satisfies them all, so attempts leave one by one, in order, and never in a burst.
"""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from hfclient import errors
from hfclient.backends.base import (
    AnswerRejected,
    Backend,
    BackendReply,
    CallContext,
    Event,
    Runtime,
    WrapperBackend,
    WrapperReply,
)
from hfclient.backends.token_estimates import TokenEstimator, answer_tokens, prompt_bytes
from hfclient.forks import after_fork
from hfclient.types.request import Request
from hfclient.types.wire import Usage

_PACE = 0.96  # of the limit: requests that leave evenly do not arrive evenly
_CATCH_UP = 0.02  # seconds of a late timer that are made good
_WINDOW = 60.5
_EARLY = 1e-4  # a timer may fire this much too soon

_ERROR_MARGIN = 3  # mean errors of the estimate


@dataclass(slots=True)
class _Charge:
    """What one attempt counts for in a budget."""

    at: float
    amount: float
    is_in_window: bool = True


class _RateBudget:
    """One limit. An attempt may go when the earlier ones are paid off, and the last minute has room."""

    def __init__(self, per_minute: float) -> None:
        self._limit = per_minute
        self.rate = per_minute * _PACE / 60
        self.error = 0.0
        """How far an estimate may be off. The window keeps this much room, and a refund this much credit."""
        self._balance = 0.0
        self._updated: float | None = None
        self._window: deque[_Charge] = deque()
        self._in_window = 0.0

    def delay(self, amount: float, now: float) -> float:
        self._earn(now)
        while self._window and self._window[0].at + _WINDOW <= now:
            expired = self._window.popleft()
            self._in_window, expired.is_in_window = self._in_window - expired.amount, False
        delay, excess = -self._balance / self.rate, self._in_window + amount + self.error - self._limit
        for charge in self._window:  # what is more than the whole limit goes once the window is empty
            if excess <= 0:
                break
            if charge.amount:
                excess -= charge.amount
                delay = max(delay, charge.at + _WINDOW - now)
        return delay

    def charge(self, amount: float, now: float) -> _Charge:
        self._window.append(charge := _Charge(now, 0.0))
        self.correct(charge, amount, now)
        return charge

    def correct(self, charge: _Charge, amount: float, now: float) -> None:
        self._earn(now)
        refund = charge.amount - amount
        # Once others have followed it, its time has passed unused, and to make that good would be a burst.
        is_latest = bool(self._window) and self._window[-1] is charge
        self._balance += refund if is_latest else min(refund, self.error)
        if charge.is_in_window:
            self._in_window -= refund
        charge.amount = amount

    def _earn(self, now: float) -> None:
        earned = 0.0 if self._updated is None else (now - self._updated) * self.rate
        self._balance = min(self._balance + earned, max(_CATCH_UP * self.rate, self.error))
        self._updated = now


@dataclass(eq=False, slots=True)
class _Ticket:
    """One attempt, in the queue and then in flight."""

    request: Request
    size: int
    wake: Future[None] = field(default_factory=Future)
    tokens: _Charge | None = None


class RateLimiter:
    """A first-come queue. Only its head keeps time, so a stalled process does not end in a burst."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._lock = threading.RLock()  # a stream's finalizer may settle at any time
        self._requests = _RateBudget(requests_per_minute) if requests_per_minute else None
        self._tokens = _RateBudget(tokens_per_minute) if tokens_per_minute else None
        self._estimator = TokenEstimator()
        self._queue: deque[_Ticket] = deque()
        self._is_closed = False
        after_fork(self, RateLimiter._forget_queue)

    async def acquire(self, request: Request, context: CallContext) -> _Ticket:
        ticket = _Ticket(request, prompt_bytes(request) if self._tokens else 0)
        # A batch's row that has not been sent yet is only queueing.
        is_timed, has_waited = not context.is_queued or context.stats.attempts > 1, False
        try:
            with self._lock:
                self._queue.append(ticket)
            while (delay := self._take(ticket, context)) > 0:
                remaining, began = context.remaining if is_timed else math.inf, context.elapsed
                # A refund may shorten a wait for tokens, but nothing shortens one for requests.
                if remaining <= (delay if delay < math.inf and not self._tokens else 0):
                    raise errors.RequestTimeout(
                        f"The client's own rate limit left no turn for the call within its deadline of "
                        f"{context.settings.deadline:g} s.",
                        code="deadline_while_queued",
                        hint="Raise deadline=, or make fewer calls at once.",
                    )
                if not has_waited:
                    self._announce(context)
                    context.closed.add_done_callback(lambda _: self._wake(ticket))
                await context.wait(ticket.wake, min(delay, remaining))
                waited, has_waited = context.elapsed - began, True
                context.stats.waited += waited
                if not is_timed:
                    context.stopwatch.started += waited
        finally:
            with self._lock:
                self._queue.remove(ticket)
                self._wake_head()
        return ticket

    def settle(self, ticket: _Ticket, tokens: float, context: CallContext) -> None:
        """Replace the attempt's estimate."""
        if self._tokens is not None and ticket.tokens is not None:
            with self._lock:
                self._tokens.error = _ERROR_MARGIN * self._estimator.mean_error
                self._tokens.correct(ticket.tokens, tokens, context.stopwatch.now())
                self._wake_head()

    def measure(self, ticket: _Ticket, usage: Usage | None, seen: float, *, is_whole: bool) -> float:
        """An attempt's tokens, by its usage or else by those `seen`. A whole answer is learnt from."""
        with self._lock:
            prompt = (
                usage.prompt_tokens if usage else self._estimator.prompt_tokens(ticket.request, ticket.size)
            )
            answer = usage.completion_tokens if usage else seen
            if is_whole and ticket.request.generates:
                self._estimator.learn(ticket.request, ticket.size, prompt, answer)
            return prompt + answer

    def close(self) -> None:
        """Let the queue through, for the closed backend to refuse."""
        with self._lock:
            self._is_closed = True
            self._wake_head()

    def _forget_queue(self) -> None:
        self._lock, self._queue = threading.RLock(), deque()

    def _take(self, ticket: _Ticket, context: CallContext) -> float:
        """Charge for the attempt and return 0, or return how long to wait unless it is woken."""
        with self._lock:
            if context.closed.done():
                raise errors.StreamInterrupted("The stream was closed before its turn.", code="stream_closed")
            if self._is_closed:
                return 0.0
            if ticket.wake.done():
                ticket.wake = Future()
            if self._queue[0] is not ticket:
                return math.inf
            now, costs = context.stopwatch.now(), self._costs(ticket)
            if (delay := max(budget.delay(cost, now) for budget, cost in costs.items())) > _EARLY:
                return delay
            charges = {budget: budget.charge(cost, now) for budget, cost in costs.items()}
            ticket.tokens = charges[self._tokens] if self._tokens else None
            return 0.0

    def _costs(self, ticket: _Ticket) -> dict[_RateBudget, float]:
        costs = {self._requests: 1.0} if self._requests else {}
        if self._tokens:
            costs[self._tokens] = self._estimator.estimate(ticket.request, ticket.size)
        return costs

    def _announce(self, context: CallContext) -> None:
        with self._lock:
            now, ahead = context.stopwatch.now(), len(self._queue) - 1
            costs = self._costs(self._queue[0]).items()
            delay = max(
                max(0.0, budget.delay(cost, now)) + ahead * cost / budget.rate for budget, cost in costs
            )
        message = f"Keeping to the client's own rate limit. The call's turn comes in about {delay:.1f} s."
        context.announce("rate_limited", delay, message, logging.DEBUG)

    def _wake_head(self) -> None:
        if self._queue:
            self._wake(self._queue[0])

    def _wake(self, ticket: _Ticket) -> None:
        with self._lock:
            if not ticket.wake.done():
                ticket.wake.set_result(None)


class RateLimitBackend(WrapperBackend):
    """Makes each attempt wait for its turn, and reports its usage."""

    def __init__(self, inner: Backend, limiter: RateLimiter) -> None:
        super().__init__(inner)
        self._limiter = limiter

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        if request.task == "count":  # the model does no work
            return await self.inner.run(request, context)
        ticket = await self._limiter.acquire(request, context)
        try:
            reply = await self.inner.run(request, context)
        except errors.HFClientError as error:
            # A refund for a 429 would send the next in line straight into another.
            if not (_may_have_generated(error) or isinstance(error, errors.RateLimited)):
                self._limiter.settle(ticket, 0, context)
            raise
        return _MeteredReply(reply, self._limiter, ticket, context) if ticket.tokens else reply

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Backend:
        return wrap(self) if whole else super().wrap_attempts(wrap)

    async def close(self, runtime: Runtime) -> None:
        try:
            await self.inner.close(runtime)
        finally:
            self._limiter.close()


class _MeteredReply(WrapperReply):
    """Settles when it is closed, whether or not the answer is whole."""

    def __init__(
        self, inner: BackendReply, limiter: RateLimiter, ticket: _Ticket, context: CallContext
    ) -> None:
        super().__init__(inner)
        self._limiter = limiter
        self._ticket = ticket
        self._context = context
        self._usage: Usage | None = None
        self._seen = 0.0
        self._is_whole = self._is_settled = False

    async def read(self) -> Event | None:
        if (event := await self.inner.read()) is None:
            self._is_whole = True
            return None
        self._seen += answer_tokens(event)
        if (usage := event.chunk.usage) and usage.prompt_tokens + usage.completion_tokens > 0:
            self._usage = usage  # servers send running totals, or zeros
        return event

    async def close(self) -> None:
        if not self._is_settled:
            self._is_settled = True
            used = self._limiter.measure(self._ticket, self._usage, self._seen, is_whole=self._is_whole)
            self._limiter.settle(self._ticket, used, self._context)
        await self.inner.close()


def _may_have_generated(error: errors.HFClientError) -> bool:
    lost = errors.RequestTimeout | errors.StreamInterrupted | errors.ProtocolError | AnswerRejected
    return isinstance(error, lost) or error.code in ("disconnected", "gateway_timeout")
