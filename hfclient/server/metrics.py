"""What `/metrics` shows. Every label has a fixed set of values, so no client can add series."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import get_args

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hfclient.server.errors import HTTPError
from hfclient.types.results import Status, StatusKind
from hfclient.types.wire import Usage

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_CLIENT_LEFT = 499  # as nginx logs it


class ServerMetrics:
    """One server's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"hfclient_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"hfclient_{name}_seconds", text, labels, registry=registry, buckets=_SECONDS)

        self.requests = counter("requests", "Requests that have ended.", "route", "status")
        self.duration = seconds("request_duration", "From a request's arrival to its last byte.", "route")
        self.first_token = seconds("time_to_first_token", "Until a stream's answer began, waits included.")
        self._errors = counter("errors", "Errors, those inside a stream included.", "code")
        self._tokens = counter("tokens", "Tokens, as the model reported them.", "type")
        self._waits = counter("waits", "Waits for the model, and switches to a fallback.", "kind")
        self._in_flight = Gauge("hfclient_requests_in_flight", "Running or queued.", registry=registry)
        self._ready = Gauge("hfclient_ready", "1 if /health answers 200.", registry=registry)
        # A series that first appears at 1 shows no increase.
        for kind in get_args(StatusKind):
            self._waits.labels(kind)
        self.record_usage(Usage(prompt_tokens=0, completion_tokens=0, total_tokens=0))

    def record_error(self, error: HTTPError) -> None:
        self._errors.labels(error.code).inc()

    def record_wait(self, status: Status) -> None:
        self._waits.labels(status.kind).inc()

    def record_usage(self, usage: Usage | None) -> None:
        if usage is not None:
            self._tokens.labels("input").inc(max(0, usage.prompt_tokens))
            self._tokens.labels("output").inc(max(0, usage.completion_tokens))

    def render(self, in_flight: int, *, is_ready: bool) -> Response:
        self._in_flight.set(in_flight)
        self._ready.set(is_ready)
        text = prometheus_client.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")


@dataclass
class MetricsMiddleware:
    """Counts and times each request."""

    app: ASGIApp
    metrics: ServerMetrics
    routes: Collection[Route]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status = time.monotonic(), _CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            route = next(
                (one.path_format for one in self.routes if one.path_regex.match(scope["path"])), "other"
            )
            self.metrics.requests.labels(route, status).inc()
            self.metrics.duration.labels(route).observe(time.monotonic() - began)
