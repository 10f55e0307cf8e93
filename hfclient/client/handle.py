"""The one internal handle on a client. The batch, the server and the test kit use nothing else of it."""

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from hfclient.backends.base import Backend, BackendInfo, CallContext, Runtime
from hfclient.backends.fallback import FallbackBackend, Route
from hfclient.client.call import Call
from hfclient.client.parameters import Arguments
from hfclient.errors import Unsupported, install_hint
from hfclient.types.results import ServerInfo, Status
from hfclient.types.settings import Settings


@dataclass(frozen=True, slots=True)
class ClientHandle:
    """A client's backend, settings and runtime. Make a variant with `replace`; the client is not affected."""

    backend: Backend
    settings: Settings
    runtime: Runtime
    fallbacks: tuple[Route, ...] = ()
    observer: Callable[[Status], object] | None = None
    """Told of every wait, on any of the backends, before the user's `on_status`."""
    max_log_level: int = logging.WARNING
    is_queued: bool = False
    """Its calls are a batch's rows, whose deadlines run from their first attempts."""

    @property
    def info(self) -> BackendInfo:
        return self.backend.info

    @property
    def routes(self) -> tuple[Route, ...]:
        """Its own, and then its fallbacks."""
        return (Route(self.backend, self.settings), *self.fallbacks)

    def call(self, arguments: Arguments | Callable[[], Arguments]) -> Call:
        """A call that is sent when it is first opened or read."""
        if self.settings.instrument:
            return load_tracing()(self, arguments)
        return Call(self.chain(), self.new_context, arguments)

    def chain(self) -> Backend:
        """For one call."""
        return FallbackBackend(self.routes) if self.fallbacks else self.backend

    async def ready(self) -> ServerInfo:
        """A failed connection counts as a cold start."""
        return await self.backend.ready(dataclasses.replace(self.new_context(), connect_grace=math.inf))

    async def identify(self) -> ServerInfo:
        """Waits and fails as a call would."""
        return await self.backend.ready(dataclasses.replace(self.new_context(), only_identifies=True))

    def replace(self, **fields: Any) -> Self:
        return dataclasses.replace(self, **fields)

    def with_settings(self, **changes: Any) -> Self:
        """With these settings changed, for the fallbacks too."""
        return self._map(lambda route: Route(route.backend, dataclasses.replace(route.settings, **changes)))

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Self:
        """With `wrap` inside the retries of each backend, the fallbacks' too."""
        return self._map(lambda route: Route(route.backend.wrap_attempts(wrap, whole=whole), route.settings))

    def _map(self, change: Callable[[Route], Route]) -> Self:
        (backend, settings), *fallbacks = map(change, self.routes)
        return self.replace(backend=backend, settings=settings, fallbacks=tuple(fallbacks))

    def new_context(self) -> CallContext:
        return CallContext(
            self.settings,
            self.runtime,
            observer=self.observer,
            max_log_level=self.max_log_level,
            is_queued=self.is_queued,
        )


def load_tracing() -> Callable[[ClientHandle, Arguments | Callable[[], Arguments]], Call]:
    """Nothing of OpenTelemetry is imported, or run, without `instrument=True`."""
    try:
        from hfclient.client.telemetry import TracedCall
    except ImportError as error:
        if not (error.name or "").startswith("opentelemetry"):
            raise
        raise Unsupported(
            "Tracing needs opentelemetry-api.",
            code="otel_extra_missing",
            hint=install_hint("otel"),
        ) from None
    return TracedCall
