"""A dedicated endpoint by name. The management API gives its URL, and says why an attempt failed.

While the endpoint serves, no call touches the management API.
"""

import copy
import dataclasses
import logging
import math
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from hfclient import errors
from hfclient.backends.base import Backend, BackendInfo, BackendReply, CallContext, Runtime, WrapperBackend
from hfclient.backends.http.backend import HttpBackend
from hfclient.backends.http.management import TIMEOUT, EndpointStatus, ManagementAPI
from hfclient.backends.http.protocols.errors import READ_LOGS, says_loading
from hfclient.backends.http.transport.transports import Transport
from hfclient.backends.http.urls import resolve_endpoint
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

_T = TypeVar("_T")
_Outcome = EndpointStatus | errors.HFClientError | None
_logger = logging.getLogger("hfclient")

_STARTING = ("pending", "initializing", "updating", "resuming")  # the last is ours, until the API catches up
_FRESH = 0.25  # for so long, callers share the news that it is starting
_LAG = 60.0  # the API and the endpoint's proxy may disagree for this long after a change
_API_REST = 60.0  # an API that refused the key, or is out of reach, is left alone for this long
_BRIEF = 0.5  # how long a call that has a fallback waits to hear more of a cold start
# What an endpoint's URL may answer when the endpoint is not running.
_EXPLAINABLE = (
    errors.ModelLoading,
    errors.EndpointPaused,
    errors.EndpointFailed,
    errors.ConnectionFailed,
    errors.NotFound,
    errors.ServerError,
)


class EndpointMonitor:
    """What all callers know of an endpoint. Those who ask at once share one read, and one resume."""

    def __init__(self, api: ManagementAPI, url: str | None, *, resumes: bool) -> None:
        self.name = api.name
        self.url = url
        self._api = api
        self._has_own_url = url is not None
        self._resumes = resumes
        self._lock = threading.Lock()
        # By key, since keys differ in their rights.
        self._reads: dict[str | None, tuple[Future[_Outcome], float]] = {}
        self._rests_until: dict[str | None, float] = {}
        self._latest: EndpointStatus | None = None
        """Since the last attempt that was answered."""
        self._read_at = self._waking_at = self._resumed_at = -math.inf
        self._has_warned = False

    @property
    def is_serving(self) -> bool:
        """As far as is known."""
        latest = self._latest
        return self.url is not None and (
            latest is None or (latest.state == "running" and not _is_waking(latest))
        )

    def may_lag(self, now: float) -> bool:
        """Whether it was starting so lately that its proxy may not know yet."""
        return now - self._waking_at < _LAG

    def record_serving(self) -> None:
        self._latest = None
        self._waking_at = self._resumed_at = -math.inf

    async def status(
        self, context: CallContext, *, is_paused: bool = False, seconds: float = math.inf
    ) -> EndpointStatus | None:
        """`None` if the API cannot tell within `seconds`, and the URL is there to be polled instead.

        `is_paused` is what the URL has said, which only the API can mend.
        """
        now, latest, key = context.stopwatch.now(), self._latest, context.settings.api_key
        is_needed = self.url is None or (is_paused and self._resumes)
        if now < self._rests_until.get(key, -math.inf) and not is_needed:
            return None
        if latest is not None and _is_waking(latest) and now - self._read_at < _FRESH:
            return latest
        outcome = await self._shared_read(context, seconds)
        if not isinstance(outcome, errors.HFClientError):
            return outcome
        if isinstance(outcome, errors.UsageError) or self.url is None:
            raise copy.copy(outcome)
        if is_needed and outcome.code == "cannot_manage":
            text = f"The endpoint {self.name} is paused. {errors.summary(outcome)}"
            raise errors.EndpointPaused(text, hint="Resume it in its settings.", status=400)
        if is_needed or outcome.code in ("cannot_resume", "payment_required"):
            raise copy.copy(outcome)
        self._do_without(outcome, context)
        return None

    async def _shared_read(self, context: CallContext, seconds: float) -> _Outcome:
        """It runs apart from any caller, so that none's limits or cancellation reach the others."""
        key, now = context.settings.api_key, context.stopwatch.now
        while True:
            with self._lock:
                reading, ends = self._reads.get(key, (None, -math.inf))
                is_first = now() >= ends  # also where the event loop of an earlier one ended before it ran
                if reading is None or is_first:
                    reading, ends = self._reads[key] = Future[_Outcome](), now() + 3 * TIMEOUT
            if is_first:
                await context.runtime.detach(partial(self._read_for_all, context, reading))
            await context.wait(reading, min(seconds, context.remaining, ends - now()))
            if reading.done() and (outcome := reading.result()) is not None:
                return outcome
            if context.remaining <= 0.01:
                raise context.timeout_error()
            if seconds < math.inf:
                return None

    async def _read_for_all(self, caller: CallContext, reading: Future[_Outcome], runtime: Runtime) -> None:
        outcome: _Outcome = None  # if its event loop ends, a caller on another starts a new one
        try:
            outcome = await self._read(caller.for_errand(runtime, 2.5 * TIMEOUT))
        except errors.HFClientError as error:
            outcome = error
        except Exception as error:  # from the user's own transport or hooks
            reading.set_exception(error)
        finally:
            with self._lock:
                self._reads.pop(caller.settings.api_key, None)
            if not reading.done():
                reading.set_result(outcome)

    async def _read(self, context: CallContext) -> EndpointStatus:
        status = await self._api.read(context)
        if status.state == "paused" and self._resumes:
            await self._resume(context)
            status = dataclasses.replace(status, state="resuming", message="", ready_replicas=0)
        elif status.state not in _STARTING:
            self._resumed_at = -math.inf
        self._latest, self._read_at = status, context.stopwatch.now()
        if status.url is not None and not self._has_own_url:
            self.url = status.url
        if _is_waking(status):
            self._waking_at = self._read_at
        return status

    async def _resume(self, context: CallContext) -> None:
        """The API may go on saying "paused" for a while, which must not resume it again."""
        with self._lock:
            if context.stopwatch.now() - self._resumed_at < _LAG:
                return
            self._resumed_at = context.stopwatch.now()
        try:
            await self._api.resume(context)
        except BaseException:
            self._resumed_at = -math.inf
            raise
        _logger.log(context.max_log_level, "Resumed the endpoint %s.", self.name)

    def _do_without(self, error: errors.HFClientError, context: CallContext) -> None:
        if isinstance(error, errors.AuthError | errors.NotFound | errors.ConnectionFailed):
            now = context.stopwatch.now()
            resting = {key: until for key, until in self._rests_until.items() if until > now}
            self._rests_until = resting | {context.settings.api_key: now + _API_REST}
        if not self._has_warned:
            self._has_warned = True
            _logger.log(context.max_log_level, "%s Polling its URL instead.", errors.summary(error))


def _is_waking(status: EndpointStatus) -> bool:
    """Whether it has no replica to answer with, and will have one."""
    if status.state in _STARTING:
        return not status.ready_replicas
    return status.state == "scaledToZero" or (status.state == "running" and status.ready_replicas == 0)


class ManagedBackend(WrapperBackend):
    """Turns what the URL answers, or its absence, into the error that the endpoint's state calls for."""

    def __init__(self, inner: Backend, monitor: EndpointMonitor) -> None:
        super().__init__(inner)
        self._monitor = monitor

    async def ready(self, context: CallContext) -> ServerInfo:
        return await self._attempt(self.inner.ready, context, is_check=True)

    async def warm_up(self, context: CallContext) -> None:
        await self._attempt(self.inner.warm_up, context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        return await self._attempt(lambda inner: self.inner.run(request, inner), context)

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Backend:
        return wrap(self) if whole else super().wrap_attempts(wrap)

    async def _attempt(
        self, step: Callable[[CallContext], Awaitable[_T]], context: CallContext, *, is_check: bool = False
    ) -> _T:
        """`is_check` asks whether the deployment is done, and not just whether some replica answers."""
        monitor, status = self._monitor, None
        context = context.without_hold()  # a held poll would delay the news of a failed start
        if is_check or not monitor.is_serving:
            status = await monitor.status(context)
        if status is not None:
            self._check_state(status, is_check=is_check)
        url = monitor.url
        try:
            result = await step(context)
        except _EXPLAINABLE as error:
            is_hurried = isinstance(error, errors.ModelLoading) and context.check_patience is not None
            status = status or await monitor.status(
                context,
                is_paused=isinstance(error, errors.EndpointPaused),
                seconds=_BRIEF if is_hurried else math.inf,
            )
            if status is not None:
                is_absent = isinstance(error, errors.ModelLoading | errors.EndpointFailed)
                self._check_state(status, is_check=is_check or is_absent)
                if monitor.url != url:  # it was deleted and made again
                    raise self._loading(status) from error
                self._explain(error, status, context, is_check=is_check)
            raise
        monitor.record_serving()
        return result

    def _check_state(self, status: EndpointStatus, *, is_check: bool) -> None:
        """Raise unless the URL is worth a request. Only a request wakes what has scaled to zero."""
        name, has_replica = self._monitor.name, bool(status.ready_replicas) and not is_check
        if status.state == "failed" or (status.state == "updateFailed" and not has_replica):
            cause = status.message.strip() or "It gave no reason"
            # A container's log has the cause at its end.
            shown = cause if len(cause) <= 2000 else f"{cause[:500]} … {cause[-1500:]}"
            action = "start" if status.state == "failed" else "update"
            raise errors.EndpointFailed(
                f"The endpoint {name} failed to {action}: {shown.rstrip('.')}.",
                hint=READ_LOGS,
                status=400,
                message=status.message,
            )
        if status.state == "paused":
            raise errors.EndpointPaused(
                f"The endpoint {name} is paused.",
                hint="Resume it in its settings, or pass resume_paused=True, which starts its billing.",
                status=400,
            )
        if self._monitor.url is None or (status.state in _STARTING and not has_replica):
            raise self._loading(status)

    def _explain(
        self, error: errors.HFClientError, status: EndpointStatus, context: CallContext, *, is_check: bool
    ) -> None:
        """Raise a better error, if there is one, for an endpoint that the API finds no fault with."""
        may_lag = self._monitor.may_lag(context.stopwatch.now())
        if isinstance(error, errors.ModelLoading):
            is_bare = error.status == 502 and not says_loading(error)
            if is_bare and status.state == "running" and not (may_lag or is_check):
                raise errors.ServerError(
                    f"{errors.summary(error)} The endpoint {self._monitor.name} is {status}, so this is no "
                    "cold start.",
                    hint="Read the endpoint's logs.",
                    **errors.facts_of(error),
                ) from error
            raise self._loading(status, error.retry_after) from error
        is_old_news = isinstance(
            error, errors.EndpointPaused | errors.EndpointFailed | errors.ConnectionFailed
        )
        if _is_waking(status) or (may_lag and is_old_news):
            raise self._loading(status) from error

    def _loading(self, status: EndpointStatus, retry_after: float | None = None) -> errors.ModelLoading:
        message = f"{self._monitor.name} is {status}"
        if status.message and status.state in _STARTING:  # such as a wait for hardware
            message += f": {status.message[:200].rstrip('.')}"
        return errors.ModelLoading(
            f"The endpoint {message}.",
            hint="Try again soon, or let the call wait with wait_for_model=True.",
            status=503,
            message=message,
            retry_after=retry_after,
        )


class LocatedBackend(Backend):
    """An `HttpBackend` for whatever URL the endpoint has now. It has none until it is deployed."""

    def __init__(
        self, monitor: EndpointMonitor, model: str | None, dialect: str | None, transport: Transport
    ) -> None:
        self._monitor = monitor
        self._model = model
        self._dialect = dialect
        self._transport = transport
        self._by_url: dict[str, Backend] = {}
        self._wraps: tuple[Callable[[Transport], Transport], ...] = ()

    @property
    def info(self) -> BackendInfo:
        name, known = self._monitor.name, self._by_url.get(self._monitor.url or "")
        return BackendInfo(
            f"{self._model} at {name}" if self._model else name,
            self._model,
            provider="huggingface",
            address=known.info.address if known else None,
        )

    async def ready(self, context: CallContext) -> ServerInfo:
        return await self._located().ready(context)

    async def warm_up(self, context: CallContext) -> None:
        await self._located().warm_up(context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        return await self._located().run(request, context)

    async def close(self, runtime: Runtime) -> None:
        await self._transport.close()

    def wrap_transport(self, wrap: Callable[[Transport], Transport]) -> Backend:
        """The management API keeps the original, so that a recording never holds its replies."""
        other = copy.copy(self)
        other._wraps = (*self._wraps, wrap)
        return other

    def _located(self) -> Backend:
        url = self._monitor.url
        assert url is not None
        if url not in self._by_url:
            backend: Backend = HttpBackend(resolve_endpoint(self._model, url), self._dialect, self._transport)
            self._by_url.setdefault(url, backend)
        backend = self._by_url[url]
        for wrap in self._wraps:
            backend = backend.wrap_transport(wrap)
        return backend
