"""`fallback_after`: a fallback answers while the endpoint is woken in the background.

The poller has no timer. A call that gives way starts a poll if one is due, and does not wait for it, so polls
stop when calls do. A call never gives way on stale news: after a lull, it tries the endpoint itself.
"""

import dataclasses
import math
import threading
from functools import partial

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, Runtime, WrapperBackend
from hfclient.backends.retry import MAX_RETRY_AFTER
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo, Status

POLL_INTERVAL = 2.0
_GRACE = 2.0  # from when a poll is due, until what the last one found is stale
_POLL_TIMEOUT = 10.0
_SAME_START = 300.0  # after a longer silence, the endpoint may have woken and gone back to sleep


class ColdSpell:
    """What all callers know of one cold start. Times are readings of their clock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._began: float | None = None
        self._last_seen = self._next_poll = self._stale_at = -math.inf

    def age(self, now: float) -> float:
        began = self._began
        return 0.0 if began is None or now - self._last_seen > _SAME_START else now - began

    def is_cold(self, now: float) -> bool:
        return self._began is not None and now < self._stale_at

    def record_cold(self, now: float, retry_after: float | None = None) -> None:
        with self._lock:
            self._began, self._last_seen = now - self.age(now), now
            self._next_poll = now + max(POLL_INTERVAL, min(retry_after or 0.0, MAX_RETRY_AFTER))
            self._stale_at = self._next_poll + _GRACE

    def record_awake(self) -> None:
        self._began = None

    def record_doubt(self) -> None:
        self._stale_at = -math.inf

    def claim_poll(self, now: float) -> bool:
        with self._lock:
            if now < self._next_poll:
                return False
            # A lease and not a flag, since a poll may never run: its event loop can end first.
            self._next_poll = self._stale_at = now + _POLL_TIMEOUT + _GRACE
            return True


class WakingBackend(WrapperBackend):
    """Cuts the wait of `inner` short, once its cold start has lasted `fallback_after` seconds."""

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner)
        self._spell = ColdSpell()

    async def ready(self, context: CallContext) -> ServerInfo:
        info = await self.inner.ready(self._watching(context))
        self._spell.record_awake()
        return info

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        if context.has_fallback and context.settings.fallback_after is not None:
            reply = await self._run_or_skip(request, context, context.settings.fallback_after)
        else:
            reply = await self.inner.run(request, context)
        self._spell.record_awake()
        return reply

    async def _run_or_skip(self, request: Request, context: CallContext, after: float) -> BackendReply:
        now, settings = context.stopwatch.now, context.settings
        began = now()

        def is_overdue() -> bool:
            return self._spell.is_cold(began) and self._spell.age(now()) >= after

        def check_patience() -> None:
            if is_overdue():
                raise self._skip(now())

        if is_overdue():
            skip = self._skip(began)
            if self._spell.claim_poll(began):
                await context.runtime.detach(partial(self._poll, context))
            raise skip
        # As the retries' own limit, it also bounds a poll's hold and allows a last try.
        left = max(0.0, after - self._spell.age(began))
        is_sooner = settings.cold_start_timeout is None or left < settings.cold_start_timeout
        if is_sooner:
            settings = dataclasses.replace(settings, cold_start_timeout=left)
        context = dataclasses.replace(context, settings=settings, check_patience=check_patience)
        try:
            return await self.inner.run(request, self._watching(context))
        except errors.ModelLoading as error:
            if not error._is_skip:
                self._spell.record_cold(now(), error.retry_after)
            if is_sooner and isinstance(error, errors.ColdStartTimeout):
                raise self._skip(now()) from error
            raise

    def _watching(self, context: CallContext) -> CallContext:
        def observe(status: Status) -> None:
            if status.kind == "cold":
                self._spell.record_cold(context.stopwatch.now())
            if context.observer is not None:
                context.observer(status)

        return dataclasses.replace(context, observer=observe)

    def _skip(self, now: float) -> errors.ModelLoading:
        error = errors.ModelLoading(f"It has been starting for {self._spell.age(now):.0f} s.", status=503)
        error._is_skip = True
        return error

    async def _poll(self, caller: CallContext, runtime: Runtime) -> None:
        now = caller.stopwatch.now
        try:
            await self.inner.warm_up(caller.for_errand(runtime, _POLL_TIMEOUT))
        except errors.ModelLoading as error:
            self._spell.record_cold(now(), error.retry_after)
        except errors.RequestTimeout:  # a proxy holds it, as it would a caller's request
            self._spell.record_cold(now())
        except BaseException as error:
            self._spell.record_doubt()  # the next call meets the error itself
            if not isinstance(error, Exception):
                raise
        else:
            self._spell.record_awake()
