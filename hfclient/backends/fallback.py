"""Ask a client's own backend, and then its fallbacks, until one answers."""

import dataclasses
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, Event, Stopwatch, WrapperBackend
from hfclient.types.request import Request
from hfclient.types.settings import Settings

# A bad request or key is not here: it is the caller's to mend, and a fallback would hide it.
_UNAVAILABLE = (
    errors.ModelLoading,
    errors.EndpointPaused,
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
    """Moves on when `inner` is unavailable. Each call has its own, so a validation retry does not go back."""

    def __init__(self, inner: Backend, fallbacks: Sequence[Route]) -> None:
        super().__init__(inner)
        self._untried = list(fallbacks)
        self._fallback_context: CallContext | None = None
        self._failures: list[str] = []

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        while True:
            try:
                reply = await self.inner.run(request, self._fallback_context or context)
                # An unstreamed call delivers nothing until its end, so it can fall back until then.
                return reply if request.stream else await _BufferedReply(reply).fill()
            except errors.HFClientError as error:
                # That one fallback lacks a feature says nothing of the next.
                lacking = bool(self._failures) and isinstance(error, errors.Unsupported)
                may_move_on = (lacking or isinstance(error, _UNAVAILABLE)) and not context.closed.done()
                if not (may_move_on and self._untried and context.remaining > 0):
                    for failure in self._failures:
                        error.add_note(f"Before that, {failure}")
                    raise
                self._advance(error, context)

    def _advance(self, error: errors.HFClientError, context: CallContext) -> None:
        self._failures.append(f"{self.info.name} failed with {type(error).__name__}: {error}")
        self.inner, settings = self._untried.pop(0)
        context.announce("fallback", 0, f"{self._failures[-1]} Asking {self.info.name}.")
        if context.remaining < (settings.deadline or math.inf):
            settings = dataclasses.replace(settings, deadline=context.remaining)
        self._fallback_context = dataclasses.replace(context, settings=settings, stopwatch=Stopwatch())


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
