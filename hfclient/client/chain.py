"""The chain of backends for a client's servers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hfclient.backends.base import Backend
from hfclient.backends.cooldown import CooldownBackend
from hfclient.backends.http import servers
from hfclient.backends.http.backend import HttpBackend
from hfclient.backends.http.managed import EndpointMonitor, LocatedBackend, ManagedBackend
from hfclient.backends.http.management import ManagementAPI
from hfclient.backends.http.transport.transports import create_transport
from hfclient.backends.http.urls import check_model, resolve_endpoint
from hfclient.backends.rate_limit import RateLimitBackend, RateLimiter
from hfclient.backends.replicas import ReplicaBackend
from hfclient.backends.resume import ResumeBackend
from hfclient.backends.retry import RetryBackend
from hfclient.backends.waking import WakingBackend
from hfclient.errors import UsageError

if TYPE_CHECKING:
    from hfclient.client.target import Target


class ChainBuilder:
    """Makes a chain for each model. They share connections, rate limits and a managed endpoint's state."""

    def __init__(self, target: Target, *, is_async: bool) -> None:
        self._urls = target.base_url if isinstance(target.base_url, tuple) else (target.base_url,)
        self._dialect = target.dialect
        self._transport = create_transport(target.http_client, is_async=is_async)
        rates = target.requests_per_minute, target.tokens_per_minute
        self._limiter = RateLimiter(*rates) if any(rates) else None
        self._monitor = None
        if target.endpoint is not None:
            api = ManagementAPI(target.endpoint, self._transport)
            self._monitor = EndpointMonitor(api, self._own_url(), resumes=target.resume_paused)

    def build(self, model: str | None) -> Backend:
        backend = self._attempts(model)
        if self._limiter is not None:
            backend = RateLimitBackend(backend, self._limiter)
        return ResumeBackend(WakingBackend(CooldownBackend(RetryBackend(backend))))

    def _attempts(self, model: str | None) -> Backend:
        if self._monitor is not None:
            check_model(model)
            located = LocatedBackend(self._monitor, model, self._dialect, self._transport)
            return ManagedBackend(located, self._monitor)
        endpoints = dict.fromkeys(resolve_endpoint(model, url) for url in self._urls)
        replicas = [HttpBackend(endpoint, self._dialect, self._transport) for endpoint in endpoints]
        return ReplicaBackend(replicas) if len(replicas) > 1 else replicas[0]

    def _own_url(self) -> str | None:
        """Checked now, with the dialect, though neither is used until a call."""
        if len(self._urls) > 1:
            raise UsageError(
                "An endpoint has one URL, and spreads requests over its replicas itself.",
                hint="Pass one URL, or none.",
            )
        servers.choose(self._dialect, "")
        return None if self._urls[0] is None else str(resolve_endpoint(None, self._urls[0]).url)
