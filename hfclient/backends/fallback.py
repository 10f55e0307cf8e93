"""Ask a client's own backend, and then its fallbacks, until one answers."""

import dataclasses
from typing import NamedTuple

from hfclient import errors
from hfclient.backends.base import Backend, CallContext, Reply, Runtime
from hfclient.types.request import Request
from hfclient.types.results import Meta
from hfclient.types.settings import Settings

# Faults of the place that was asked. A bad request or key is the caller's to mend, and must not be hidden.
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
    backend: Backend
    settings: Settings


class Routing:
    """The routes that are left to one call. Its clock starts when this is made."""

    def __init__(self, routes: list[Route], runtime: Runtime) -> None:
        (self._backend, settings), *self._untried = routes
        self._overall = self._budget = CallContext(settings, runtime)
        self._failures: list[str] = []

    @property
    def meta(self) -> Meta:
        return self._overall.meta

    async def run(self, request: Request) -> Reply:
        while True:
            self.meta.answered_by = str(self._backend)
            try:
                return await self._backend.run(request, self._budget)
            except errors.HFClientError as error:
                if not self.move_on(error):
                    raise

    def move_on(self, error: errors.HFClientError) -> bool:
        """Switch to the next route, if `error` calls for that and there is one."""
        overall = self._overall
        # That a fallback lacks a feature says nothing of the next one.
        lacking = bool(self._failures) and isinstance(error, errors.Unsupported)
        if not (self._untried and (lacking or isinstance(error, _UNAVAILABLE)) and overall.remaining > 0):
            for failure in self._failures:
                error.add_note(f"Before that, {failure}")
            return False
        self._failures.append(f"{self._backend} failed with {type(error).__name__}: {error}")
        self._backend, settings = self._untried.pop(0)
        overall.announce("fallback", 0, f"{self._failures[-1]} Asking {self._backend}.")
        if overall.remaining < (settings.deadline or float("inf")):
            settings = dataclasses.replace(settings, deadline=overall.remaining)
        self._budget = CallContext(settings, overall.runtime, overall.meta)
        return True
