"""Ask a client's own backend, and then its fallbacks, until one answers."""

import dataclasses
import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, Event, Stopwatch, WrapperBackend
from hfclient.types.request import SAMPLING_KEYS, Request
from hfclient.types.settings import Settings

# A bad request or key is not here: it is the caller's to mend, and a fallback would hide it.
_UNAVAILABLE = (
    errors.ModelLoading,
    errors.EndpointPaused,
    errors.EndpointFailed,
    errors.ConnectionFailed,
    errors.RequestTimeout,
    errors.RateLimited,
    errors.ServerError,
    errors.StreamInterrupted,
    errors.ProtocolError,
)


class Route(NamedTuple):
    """A backend, with the settings of the client that it belongs to."""

    backend: Backend
    settings: Settings


class FallbackBackend(WrapperBackend):
    """Moves on when `inner` is unavailable. Each call has its own, so a validation retry does not go back.

    A backend that gave way early, to wake or to cool down, is asked in full once the rest have failed.
    """

    def __init__(self, routes: Sequence[Route]) -> None:
        super().__init__(routes[0].backend)
        self._route, *self._untried = routes
        self._first = self._route
        self._skipped: list[Route] = []
        self._fallback_context: CallContext | None = None
        self._failures: list[str] = []

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        while True:
            attempts, has_next = context.stats.attempts, bool(self._untried or self._skipped)
            own = dataclasses.replace(self._fallback_context or context, has_fallback=bool(self._untried))
            try:
                reply = await self.inner.run(_with_own_defaults(request, own.settings, context.settings), own)
                # An unstreamed call delivers nothing until its end, so it can fall back until then.
                return reply if request.stream else await _BufferedReply(reply).fill()
            except errors.HFClientError as error:
                if not (has_next and self._may_move_on(error, context)):
                    for failure in self._failures:
                        error.add_note(f"Before that, {failure}")
                    raise
                self._advance(error, context, was_asked=context.stats.attempts > attempts)

    def _may_move_on(self, error: errors.HFClientError, context: CallContext) -> bool:
        if context.closed.done() or context.remaining <= 0:
            return False
        # That one fallback lacks a feature says nothing of the next.
        is_lacking = bool(self._failures) and isinstance(error, errors.Unsupported)
        is_too_small = bool(self._skipped) and isinstance(error, errors.ContextOverflow)
        return is_lacking or is_too_small or isinstance(error, _UNAVAILABLE)

    def _advance(self, error: errors.HFClientError, context: CallContext, *, was_asked: bool) -> None:
        self._failures.append(f"{self.info.name} failed with {type(error).__name__}: {error}")
        if error._is_skip:
            # One that is cold goes last, since its wait is the longest.
            self._skipped.insert(
                len(self._skipped) if isinstance(error, errors.ModelLoading) else 0, self._route
            )
        self._route = (self._untried or self._skipped).pop(0)
        self.inner, settings = self._route
        context.stats.is_fallback = self._route is not self._first
        context.stats.switches += 1
        level = logging.WARNING if was_asked else logging.INFO  # or an outage would warn once for each call
        context.announce("fallback", 0, f"{self._failures[-1]} Asking {self.info.name}.", level)
        if context.remaining < (settings.deadline or math.inf):
            settings = dataclasses.replace(settings, deadline=context.remaining)
        self._fallback_context = dataclasses.replace(context, settings=settings, stopwatch=Stopwatch())


def _with_own_defaults(request: Request, own: Settings, first: Settings) -> Request:
    """Fill in what the call left unset from a fallback's defaults. The first client's are in it already."""
    if not own.defaults or own.defaults is first.defaults or not request.generates:
        return request
    params = {
        name: own.defaults[name] for name in SAMPLING_KEYS if own.defaults.get(name) not in (None, [], {})
    }
    if request.task == "chat" and "reasoning_effort" in own.defaults:
        params["reasoning_effort"] = own.defaults["reasoning_effort"]
    params |= request.params
    switches: Mapping[str, Any] = own.defaults.get("chat_template_kwargs", {})
    if switches and request.task == "chat":
        params["chat_template_kwargs"] = {**switches, **params.get("chat_template_kwargs", {})}
    extra_body = {**own.defaults.get("extra_body", {}), **request.extra_body}
    return dataclasses.replace(request, params=params, extra_body=extra_body)


class _BufferedReply:
    """A reply that is read to its end before any of it is passed on."""

    def __init__(self, reply: BackendReply) -> None:
        self._reply = reply
        self._events: deque[Event] = deque()
        self.meta = reply.meta

    async def fill(self) -> BackendReply:
        try:
            while (event := await self._reply.read()) is not None:
                self._events.append(event)
        except errors.HFClientError as error:
            error.partial_text = error.partial_text or "".join(event.text for event in self._events)
            raise
        finally:
            await self._reply.close()
        self.meta = self._reply.meta
        return self

    async def read(self) -> Event | None:
        return self._events.popleft() if self._events else None

    async def close(self) -> None:
        self._events.clear()
