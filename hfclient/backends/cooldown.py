"""Keep calls away from a failing server while they have somewhere else to go: a circuit breaker."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, WrapperBackend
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
    """How much a failure says against the server. A caller's own mistake or deadline says nothing."""
    if is_down(error):
        return _STRIKES
    failing = errors.ServerError | errors.RateLimited | errors.StreamInterrupted | errors.ProtocolError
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

    def record_failure(self, error: errors.HFClientError, now: float, *, is_certain: bool = False) -> None:
        if strikes := _STRIKES if is_certain else strikes_for(error):
            with self._lock:
                self._strikes += strikes
                self._cool_until, self.last_failure = now + COOLDOWN, type(error).__name__
        elif isinstance(
            error, errors.APIError
        ):  # it answers again, if only to refuse or to say that it loads
            self.record_success()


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
        now, failure = context.stopwatch.now, self._health.last_failure
        if failure is None or not context.has_fallback:
            return await self._record(request, context, now)
        with self._health.admit(now()) as is_admitted:
            try:
                if not is_admitted:
                    raise errors.ServerError(f"It is cooling down after {failure}.", status=503)
                once = dataclasses.replace(context.settings, max_retries=0)
                return await self._record(request, dataclasses.replace(context, settings=once), now)
            except errors.HFClientError as error:
                error._is_skip |= strikes_for(error) > 0 and error.code != "timeout"
                raise

    async def _record(self, request: Request, context: CallContext, now: Callable[[], float]) -> BackendReply:
        try:
            reply = await self.inner.run(request, context)
        except errors.HFClientError as error:
            self._health.record_failure(error, now())
            raise
        if self._health.last_failure is not None:
            self._health.record_success()
        return reply
