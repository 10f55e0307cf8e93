"""When to try again, and after how long.

Every failure is one of four kinds. *Cold* ones are waited out, up to `cold_start_timeout`. *Rate-limited*
and *passing* ones share `max_retries`. The rest are final.
"""

import logging
import math
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import tenacity

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.cold_start import ColdStartGate, Turn
from hfclient.types.results import StatusKind

_T = TypeVar("_T")

FIRST_DELAY = 0.5
LONGEST_COLD_DELAY = 3.0  # short, so that a caller resumes soon after the model is up
LONGEST_DELAY = 8.0
LONGEST_RETRY_AFTER = 600.0  # told to wait longer, the caller would rather know than hang
_LONGEST_HOLD = 30.0
_HEADLINES = {
    "cold": "The model is not ready",
    "rate_limited": "Rate limited",
    "passing": "The request failed",
}


class Retries:
    """The tries of one request."""

    def __init__(
        self,
        budget: CallContext,
        waker: ColdStartGate,
        knock: Callable[[CallContext], Awaitable[None]],
        *,
        refused_grace: float = 0,
    ) -> None:
        """A failed connection counts as cold for the first `refused_grace` seconds, and then as passing."""
        self._budget = budget
        self._waker = waker
        self._knock = knock
        self._refused_until = budget.elapsed + refused_grace
        self._failures = 0
        self._cold_since: float | None = None
        # The last try: how it failed, and how the next wait and try are to go.
        self._error = errors.HFClientError()
        self._kind: StatusKind | None = None
        self._awake: Future[None] = Future()
        self._turn: Turn | None = None
        self._last_chance = False
        self._loud = True
        self._excused = False

    @property
    def is_last_try(self) -> bool:
        """Whether this is a retry, and a passing failure now would end the call."""
        return self._failures >= max(1, self._budget.settings.max_retries)

    async def run(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(lambda error: error is self._error and self._kind is not None),
            wait=lambda state: self._cold_delay() if self._kind == "cold" else self._passing_delay(),
            before_sleep=lambda state: self._announce(state.upcoming_sleep),
            sleep=self._sleep,
        )
        try:
            async for scope in retrying:
                with scope:
                    result = await self._try(attempt)
        finally:
            if self._cold_since is not None:
                self._waker.leave()
        return result

    async def _try(self, attempt: Callable[[], Awaitable[_T]]) -> _T:
        budget, waker = self._budget, self._waker
        budget.meta.attempts += 1
        began = budget.elapsed
        if self._turn is not None:
            budget.hold = min(
                _LONGEST_HOLD,
                self._cold_left(),
                budget.remaining - 1,
                (budget.settings.timeout or math.inf) / 2,
            )
        try:
            if self._turn == "knock":
                await self._knock(budget)
                waker.open()
            result = await attempt()
        except errors.HFClientError as error:
            self._note(error, began)
            raise
        finally:
            budget.hold = 0
            self._end_turn()
        waker.open()
        return result

    def _end_turn(self) -> None:
        if self._turn is not None:
            self._waker.end_turn(self._turn)
            self._turn = None

    def _note(self, error: errors.HFClientError, began: float) -> None:
        budget, waker = self._budget, self._waker
        self._error, self._kind, self._loud = error, self._classify(error), True
        self._excused = budget.settings.on_failure is not None and budget.settings.on_failure(error)
        if self._kind == "cold":
            if self._cold_since is None:
                self._cold_since = budget.elapsed
                waker.join()
            elif self._turn is not None:
                budget.meta.waited += budget.elapsed - began  # the proxy may have held the poll
            self._awake, news = waker.close()
            self._loud = news or self._turn is not None  # one line of log for each poll, however many wait
            if self._loud:
                waker.schedule(_backoff(waker.polls + 1, LONGEST_COLD_DELAY, self._told))
        if self._kind in ("cold", "rate_limited"):
            if self._cold_since is not None and self._told <= LONGEST_RETRY_AFTER:
                waker.postpone(self._told)
        elif self._turn is not None and not isinstance(error, errors.RequestTimeout | errors.UsageError):
            waker.open()  # whatever it is now, it is not cold, and each caller should see for itself

    def _classify(self, error: errors.HFClientError) -> StatusKind | None:
        if isinstance(error, errors.ModelLoading):
            return "cold" if self._budget.settings.wait_for_model else None
        if isinstance(error, errors.RateLimited):
            return "rate_limited"
        if isinstance(error, errors.ConnectionFailed):
            if error._lasting:
                return None
            return "cold" if self._budget.elapsed < self._refused_until else "passing"
        if isinstance(error, errors.ServerError):
            return None if error.status in (501, 505) else "passing"
        return "passing" if isinstance(error, errors.StreamInterrupted) else None

    @property
    def _told(self) -> float:
        return (self._error.retry_after if isinstance(self._error, errors.APIError) else None) or 0.0

    def _passing_delay(self) -> float:
        """Seconds until the next try. Raises the error if there is to be none."""
        most = self._budget.settings.max_retries
        delay = _backoff(self._failures + 1, LONGEST_DELAY, self._told)
        self._failures += not self._excused
        spent = self._failures > most or not most
        if spent or delay >= self._budget.remaining or self._told > LONGEST_RETRY_AFTER:
            if self._told:
                self._error.args = (f"{self._error} It asked for a wait of {self._told:g} s.",)
            raise self._error
        return delay

    def _cold_left(self) -> float:
        limit = self._budget.settings.cold_start_timeout
        return math.inf if limit is None else limit - (self._budget.elapsed - (self._cold_since or 0))

    def _cold_delay(self) -> float:
        """Seconds until the next poll. Raises if the call's limits leave no room for one."""
        budget, left, usable = self._budget, self._cold_left(), self._budget.remaining - 0.25
        if left <= self._told or self._told > LONGEST_RETRY_AFTER:
            raise _gave_up(self._error, budget.elapsed - (self._cold_since or 0), budget.meta.attempts)
        if usable <= self._told:
            raise errors.RequestTimeout(
                f"The model was still loading at the call's deadline of {budget.settings.deadline:g} s. "
                "Raise deadline=, or call wait_until_ready() first."
            ) from self._error
        # The last wait is cut short, so that a final try falls within the limits.
        due = self._waker.until_turn()
        self._last_chance = min(left, usable) < due
        return min(due, left, usable)

    def _announce(self, delay: float) -> None:
        error, kind = self._error, self._kind or "passing"
        cause = f"{error.status}: {error.message[:200]}" if isinstance(error, errors.APIError) else str(error)
        message = f"{_HEADLINES[kind]} ({' '.join(cause.split())}). Trying again in {delay:.1f} s."
        self._budget.announce(kind, delay, message, logging.WARNING if self._loud else logging.DEBUG)

    async def _sleep(self, seconds: float) -> None:
        budget, began = self._budget, self._budget.elapsed
        if self._kind != "cold":
            await budget.runtime.sleep(float(seconds))
        while self._kind == "cold" and not await budget.runtime.wait(self._awake, float(seconds)):
            self._turn = self._waker.take_turn(early=self._last_chance)
            if self._turn is not None:
                break
            seconds, self._loud = self._cold_delay(), False
            self._announce(seconds)
        budget.meta.waited += budget.elapsed - began


def _backoff(tries: int, longest: float, told: float) -> float:
    """Jitter shortens our own wait, and lengthens one that the server asked for."""
    own = min(FIRST_DELAY * 2.0 ** min(tries - 1, 30), longest) * random.uniform(0.75, 1)
    return max(own, told + random.uniform(0, min(1, told / 10)))


def _gave_up(error: errors.HFClientError, waited: float, tries: int) -> errors.ColdStartTimeout:
    last = (
        f"last status {error.status}: {error.message[:200]!r}"
        if isinstance(error, errors.APIError)
        else str(error)
    )
    timeout = errors.ColdStartTimeout(
        f"The endpoint was still not ready after {waited:.1f} s ({tries} tries; {last}). "
        "Raise cold_start_timeout=, or keep one replica running."
    )
    timeout.__dict__.update(error.__dict__)
    timeout.__cause__ = error
    return timeout
