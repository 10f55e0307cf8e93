"""Keep calls away from a failing server while they have somewhere else to go: a circuit breaker."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, Event, WrapperBackend, WrapperReply
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

COOLDOWN = 4.0
_STRIKES = 2  # one failure may be the request's own doing


def is_down(error: errors.HFClientError) -> bool:
    """Whether the server would have failed any request alike."""
    if isinstance(error, errors.ConnectionFailed):
        return error.code not in ("disconnected", "out_of_sockets")
    return isinstance(error, errors.EndpointPaused | errors.EndpointFailed)


def strikes_for(error: errors.HFClientError) -> int:
    """How much a failure says against the server. A caller's mistake, deadline or quota says nothing."""
    if is_down(error):
        return _STRIKES
    failing = errors.ServerError | errors.StreamInterrupted | errors.ProtocolError
    is_failure = isinstance(error, failing) and error.code != "stream_closed"
    return int(is_failure or error.code in ("disconnected", "timeout"))


class Health:
    """One server's failures in a row. After enough of them it cools down, and then one request tries it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._strikes = 0
        self._cool_until = -math.inf
        self._is_on_trial = False
        self.last_failure: str | None = None
        """The error's class, until a success. Its text might quote another caller's prompt."""
        self.last_timeout = math.inf
        """If that was a timeout, its length. A caller who allows more may well be answered."""

    def is_available(self, now: float) -> bool:
        return self._strikes < _STRIKES or (now >= self._cool_until and not self._is_on_trial)

    @contextlib.contextmanager
    def admit(self, now: float) -> Iterator[bool]:
        """Whether a request may go. If it is the trial, no other may until the block ends."""
        with self._lock:
            is_admitted = self.is_available(now)
            is_trial = is_admitted and self._strikes >= _STRIKES
            self._is_on_trial |= is_trial
        try:
            yield is_admitted
        finally:
            if is_trial:
                self._is_on_trial = False

    def record_success(self) -> None:
        with self._lock:
            self._strikes, self.last_failure = 0, None

    def record_failure(
        self, error: errors.HFClientError, context: CallContext, *, is_certain: bool = False
    ) -> None:
        if strikes := _STRIKES if is_certain else strikes_for(error):
            with self._lock:
                self._strikes += strikes
                self._cool_until, self.last_failure = context.stopwatch.now() + COOLDOWN, type(error).__name__
                self.last_timeout = _timeout(context) if error.code == "timeout" else math.inf
        elif isinstance(error, errors.APIError):  # it answers again, if only to refuse
            self.record_success()


class WatchedReply(WrapperReply):
    """Tells a server's `Health` how its answer ends: one that begins well may still break every time."""

    def __init__(self, inner: BackendReply, health: Health, context: CallContext) -> None:
        super().__init__(inner)
        self._health: Health | None = health
        self._context = context

    async def read(self) -> Event | None:
        try:
            return await self.inner.read()
        except errors.HFClientError as error:
            health, self._health = self._health, None
            if health is not None:
                health.record_failure(error, self._context)
            raise

    async def close(self) -> None:
        health, self._health = self._health, None
        if health is not None:
            health.record_success()
        await self.inner.close()


class CooldownBackend(WrapperBackend):
    """Gives way to a fallback at once while `inner` cools down. It counts calls, after their retries."""

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner)
        self._health = Health()

    async def ready(self, context: CallContext) -> ServerInfo:
        info = await self.inner.ready(context)
        self._health.record_success()
        return info

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        health, failure = self._health, self._health.last_failure
        if failure is None or not context.has_fallback or _timeout(context) > health.last_timeout:
            return await self._run_watched(request, context)
        with health.admit(context.stopwatch.now()) as is_admitted:
            try:
                if not is_admitted:
                    raise errors.ServerError(f"It is cooling down after {failure}.", status=503)
                once = dataclasses.replace(context.settings, max_retries=0)
                return await self._run_watched(request, dataclasses.replace(context, settings=once))
            except errors.HFClientError as error:
                had_retries = strikes_for(error) > 0 or isinstance(error, errors.RateLimited)
                error._is_skip |= had_retries and error.code != "timeout"
                raise

    async def _run_watched(self, request: Request, context: CallContext) -> BackendReply:
        try:
            reply = await self.inner.run(request, context)
        except errors.HFClientError as error:
            self._health.record_failure(error, context)
            raise
        if context.has_fallback:
            return WatchedReply(reply, self._health, context)
        if self._health.last_failure is not None:
            self._health.record_success()
        return reply


def _timeout(context: CallContext) -> float:
    return context.settings.timeout or math.inf
