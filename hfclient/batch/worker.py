"""Ask for one row at a time, and tell a row's own fault from one that dooms them all."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, cast

from hfclient import errors
from hfclient.backends.base import Runtime
from hfclient.backends.fallback import Route
from hfclient.batch.crews import Stopped
from hfclient.batch.job import Job
from hfclient.batch.throttle import Throttle
from hfclient.client.call import Call
from hfclient.client.parameters import Arguments
from hfclient.types.results import ChatCompletion, Status

_T = TypeVar("_T")

_DOOM = (errors.AuthError, errors.PaymentRequired, errors.EndpointPaused, errors.NotFound)
_LONGEST_PAUSE = 600.0  # a server that asks for more has run out of a quota
_TELLING_REFUSALS = 4  # a row that is turned away more often than this says more of itself than of the server


class Worker:
    """It is its own calls' `Runtime`, so that a row gives up its place while it waits to try again."""

    def __init__(
        self,
        job: Job,
        runtime: Runtime,
        throttle: Throttle,
        on_status: Callable[[Status], object],
        has_ended: Callable[[], bool],
    ) -> None:
        self._job = job
        self._runtime = runtime
        self._throttle = throttle
        self._on_status = on_status
        self._has_ended = has_ended
        self._routes = [self._watched(route) for route in job.target.routes]
        self._refusal: errors.APIError | None = None
        self._refusals = 0
        self._is_cold = False

    async def ask(self, arguments: Arguments) -> ChatCompletion[Any] | errors.HFClientError:
        """The answer, or the row's own error. A fault that dooms every row is raised. Call `rest` next."""
        await self._enter()
        self._refusals, answers = 0, self._throttle.answers
        try:
            result = await Call(self._routes, self, arguments).final()
        except errors.OutputError as error:
            self._throttle.answered()
            return error
        except errors.HFClientError as error:
            if await self._ends_the_run(error, self._throttle.answers > answers):
                raise
            return error
        self._throttle.answered()
        return cast("ChatCompletion[Any]", result)

    async def rest(self, backoff: float = 0.0) -> float:
        """Give up the place. Returns the seconds for which it was first kept empty."""
        refusal, self._refusal = self._refusal, None
        if refusal is None:
            self._throttle.leave()
            return 0.0
        # The waker already keeps every caller from a sleeping endpoint.
        told = 0.0 if isinstance(refusal, errors.ModelLoading) else refusal.retry_after or 0.0
        if pause := self._throttle.refused(min(told, _LONGEST_PAUSE), backoff):
            await self._runtime.sleep(pause)
            self._throttle.leave()
        return pause

    async def sleep(self, seconds: float) -> None:
        await self._runtime.sleep(max(0.0, seconds - await self.rest(seconds)))
        await self._enter()

    async def wait(self, future: Future[Any], seconds: float) -> bool:
        if not self._is_cold:  # for the local engine or a probe, which is part of a request
            return await self._runtime.wait(future, seconds)
        self._is_cold = False
        await self.rest()
        await self._runtime.wait(future, seconds)
        await self._enter()
        return future.done()

    async def compute(self, work: Callable[[], _T]) -> _T:
        return await self._runtime.compute(work)

    async def _enter(self) -> None:
        if (place := self._throttle.enter()) is not None:
            await self._runtime.wait(place, math.inf)
        if self._has_ended():
            raise Stopped

    def _watched(self, route: Route) -> Route:
        settings = dataclasses.replace(
            route.settings,
            on_status=functools.partial(self._note_status, route.settings.on_status),
            on_failure=self._note_failure,
            loudest=logging.INFO if self._job.progress else logging.WARNING,  # warnings would tear the bar
        )
        return Route(route.backend, settings)

    def _note_status(self, theirs: Callable[[Status], object] | None, status: Status) -> None:
        self._is_cold = status.kind == "cold"
        if status.kind == "fallback":
            self._refusal = None
        self._on_status(status)
        if theirs is not None:
            theirs(status)

    def _note_failure(self, error: errors.HFClientError) -> bool:
        """Whether the batch brought this on itself, by testing how much the server holds."""
        if not isinstance(error, errors.APIError) or not (
            isinstance(error, errors.ModelLoading) or error.status in (429, 503, 529)
        ):
            return False
        self._refusals += 1
        self._refusal = error if self._refusals <= _TELLING_REFUSALS else None
        return self._refusal is not None and self._throttle.is_crowded

    async def _ends_the_run(self, error: errors.HFClientError, others_were_answered: bool) -> bool:
        if _dooms(error, others_were_answered):
            # A filter or a proxy may answer these to one row's text.
            in_doubt = isinstance(error, errors.ModelLoading | errors.NotFound) or (
                isinstance(error, errors.AuthError) and error.status == 403
            )
            return not in_doubt or await self._greet(wait_for_model=False) is not None
        # Errors from this process do not say whose fault they are.
        is_local = self._job.target.local is not None and isinstance(error, errors.APIError)
        if not (is_local or isinstance(error, errors.UsageError)) or isinstance(
            error, errors.ContextOverflow
        ):
            return False
        again = await self._greet()
        return again is not None and type(again) is type(error) and again.args == error.args

    async def _greet(self, **settings: Any) -> errors.HFClientError | None:
        """The error, if any, of a cheap request that has the batch's settings and no row's text."""
        routes = [Route(one.backend, dataclasses.replace(one.settings, **settings)) for one in self._routes]
        sample = self._job.sample
        request = dataclasses.replace(sample.request, params={**sample.request.params, "max_tokens": 1})
        try:
            await Call(routes, self, sample._replace(request=request, validation_retries=0)).final()
        except errors.HFClientError as error:
            return None if isinstance(error, errors.OutputError) else error
        return None


def _dooms(error: errors.HFClientError, others_were_answered: bool) -> bool:
    if isinstance(error, errors.RateLimited):
        return (error.retry_after or 0) > _LONGEST_PAUSE
    if isinstance(error, errors.ConnectionFailed):  # one row can make a server hang up, but not go deaf
        return error._unreached and not others_were_answered
    if isinstance(error, errors.ModelLoading):
        return not others_were_answered
    return isinstance(error, _DOOM)
