"""The Starlette application: its routes, who may use them, and the limits on generation requests."""

import asyncio
import contextlib
import hmac
import ipaddress
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hfclient.backends.http.protocols.tgi import ERROR_PREFIXES
from hfclient.server import openai_routes, task_routes, tgi_routes
from hfclient.server.apis.anthropic import count_message_tokens, create_message
from hfclient.server.apis.anthropic_request import MessagesRequest
from hfclient.server.apis.responses import create_response
from hfclient.server.apis.responses_request import ResponsesRequest
from hfclient.server.body import PictureBytes
from hfclient.server.config import Config
from hfclient.server.errors import HTTPError, retry_later
from hfclient.server.metrics import MetricsMiddleware
from hfclient.server.model import ServedModel
from hfclient.server.protocol import ChatCompletionRequest, CompletionRequest, GenerateRequest, RequestModel
from hfclient.server.responses import ErrorMiddleware, json_response

_Handler = Callable[[ServedModel, Any], Awaitable[ASGIApp]]
# Anthropic's clients add /v1 to a base URL that, as OpenAI's clients want it, has one already.
_DOUBLED = ("/v1/v1/messages", "/v1/v1/models")
_HOST = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]*)?")


def create_app(model: ServedModel, config: Config, in_flight: set[anyio.CancelScope]) -> Starlette:
    """`in_flight` holds a cancel scope for each running generation, for the caller to cancel at shutdown."""

    def post(path: str, request_model: type[RequestModel], handler: _Handler) -> Route:
        endpoint = GenerationEndpoint(model, config, in_flight, request_model, handler)
        return Route(path, endpoint, methods=["POST"])

    routes = [
        post("/v1/chat/completions", ChatCompletionRequest, openai_routes.complete),
        post("/v1/completions", CompletionRequest, openai_routes.complete),
        post("/v1/responses", ResponsesRequest, create_response),
        post("/v1/messages", MessagesRequest, create_message),
        post("/v1/messages/count_tokens", MessagesRequest, count_message_tokens),
        post("/v1/embeddings", task_routes.EmbeddingRequest, task_routes.embed),
        post("/v1/rerank", task_routes.RerankRequest, task_routes.rerank),
        post("/tokenize", task_routes.TokenizeRequest, task_routes.tokenize),
        post("/generate", GenerateRequest, partial(tgi_routes.generate, stream=False)),
        post("/generate_stream", GenerateRequest, partial(tgi_routes.generate, stream=True)),
        post("/", GenerateRequest, tgi_routes.generate),
        Route("/health", partial(_health, model)),
        Route("/v1/models", partial(openai_routes.list_models, model)),
        Route("/v1/models/{id:path}", partial(openai_routes.get_model, model)),
        Route("/info", partial(tgi_routes.info, model, config)),
        Route("/metrics", partial(_metrics, model, in_flight)),
    ]
    middleware = [
        Middleware(MetricsMiddleware, model.metrics, routes),
        Middleware(ErrorMiddleware, config, model.metrics.record_error),
        Middleware(AccessMiddleware, config),
    ]
    if model.handle.settings.instrument:
        middleware.append(Middleware(_continue_traces))
    return Starlette(
        routes=routes,
        middleware=middleware,
        exception_handlers={404: _not_found, 405: _method_not_allowed},
    )


async def _health(model: ServedModel, request: Request) -> Response:
    model.check_ready()
    return json_response({"status": "ok"})


async def _metrics(model: ServedModel, in_flight: set[anyio.CancelScope], request: Request) -> Response:
    try:
        model.check_ready()
    except HTTPError:
        return model.metrics.render(len(in_flight), is_ready=False)
    return model.metrics.render(len(in_flight), is_ready=True)


def _continue_traces(app: ASGIApp) -> ASGIApp:
    """Put each call's span under the one that its request's `traceparent` names."""
    from opentelemetry import context, propagate, trace

    async def traced(scope: Scope, receive: Receive, send: Send) -> None:
        has_span = trace.get_current_span().get_span_context().is_valid  # from Starlette's instrumentation
        token = context.attach(context.get_current() if has_span else propagate.extract(Headers(scope=scope)))
        try:
            await app(scope, receive, send)
        finally:
            context.detach(token)

    return traced


async def _not_found(request: Request, error: Exception) -> Response:
    paths = ", ".join(route.path_format for route in request.app.routes)
    raise HTTPError(404, "not_found", f"There is no such route. This server has {paths}.")


async def _method_not_allowed(request: Request, error: Exception) -> Response:
    route = next(route for route in request.app.routes if route.endpoint is request.scope["endpoint"])
    allowed = ", ".join(sorted(route.methods))
    raise HTTPError(
        405, "method_not_allowed", f"{route.path_format} takes {allowed}.", headers={"Allow": allowed}
    )


@dataclass
class AccessMiddleware:
    """Checks a request's origin, and its host or key, before it is routed."""

    app: ASGIApp
    config: Config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette would answer a trailing slash with a redirect, which not every client follows.
        scope["path"] = scope["path"].rstrip("/") or "/"
        if scope["path"].startswith(_DOUBLED):
            scope["path"] = scope["path"].removeprefix("/v1")
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        _check_origin(headers, host)
        if self.config.key is None:
            _check_host(host, self.config)
        elif scope["path"] != "/health":  # health probes have no key
            _check_key(headers, self.config.key)
        await self.app(scope, receive, send)


def _check_origin(headers: Headers, host: str) -> None:
    """Keep web pages out. A browser on this machine reaches loopback for any page that it shows."""
    origin = headers.get("origin")
    is_cross_origin = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    if is_cross_origin or headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        raise HTTPError(403, "cross_origin", "A web page from another origin may not use this server.")


def _check_host(host: str, config: Config) -> None:
    """Stop DNS rebinding, by which a page points its own name at this machine. A key stops it too."""
    match = _HOST.fullmatch(host)
    name = (match["ipv6"] or match["name"]).removesuffix(".") if match else None
    if not host or name in ("localhost", config.host.lower(), *map(str.lower, config.allowed_hosts)):
        return
    try:
        ipaddress.ip_address(name or "")
    except ValueError:
        message = (
            "This server does not answer to the name in the Host header. Use its IP address or localhost, "
            "or start it with --allow-host or a key."
        )
        raise HTTPError(403, "unknown_host", message) from None


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    if not any(hmac.compare_digest(one.strip().encode(), key.encode()) for one in given):
        message = "The key is missing or wrong. Send it as 'Authorization: Bearer KEY', or as 'x-api-key'."
        raise HTTPError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})


@dataclass
class GenerationEndpoint:
    """Runs a handler and sends its response, within `max_requests` and only while the client is connected."""

    model: ServedModel
    config: Config
    in_flight: set[anyio.CancelScope]
    request_model: type[RequestModel]
    handler: _Handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A slot is taken only once the body has arrived, so that slow senders block nobody.
        self._check_capacity()
        body = await self._read_body(Request(scope, receive))
        self._check_capacity()
        with anyio.CancelScope() as cancel_scope:
            disconnect = asyncio.create_task(_cancel_on_disconnect(receive, cancel_scope))
            self.in_flight.add(cancel_scope)
            try:
                request = await self.model.offload(partial(self.request_model.from_body, body))
                response = await self.handler(self.model, request)
                await response(scope, receive, send)
            finally:
                self.in_flight.remove(cancel_scope)
                disconnect.cancel()
        if cancel_scope.cancelled_caught and not disconnect.done():
            raise retry_later(503, "shutting_down", "The server shut down before the answer was complete.")

    def _check_capacity(self) -> None:
        if len(self.in_flight) >= (limit := self.config.max_requests):
            message = f"{ERROR_PREFIXES['overloaded']}: this server takes {limit} requests at once."
            raise retry_later(429, "rate_limit_exceeded", f"{message} Try again soon.")

    async def _read_body(self, request: Request) -> bytes:
        room = self.config.picture_room if self.request_model.has_pictures else 0
        self._check_body_size(int(request.headers.get("content-length", 0)), room)
        body, pictures = bytearray(), PictureBytes()
        with anyio.move_on_after(self.config.stall_timeout):
            async with contextlib.aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > self.config.max_body:
                        self._check_body_size(len(body), min(room, pictures.count(body)))
            return bytes(body)
        headers = {"Connection": "close"}
        raise HTTPError(408, "request_timeout", "The body did not arrive in time.", headers=headers)

    def _check_body_size(self, size: int, pictures: int) -> None:
        if size - pictures > (limit := self.config.max_body):
            more = f", and {self.config.picture_room:,} more for pictures" if pictures else ""
            message = f"The body is past this server's limit of {limit:,} bytes{more}."
            raise HTTPError(413, "body_too_large", message)


async def _cancel_on_disconnect(receive: Receive, cancel_scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    cancel_scope.cancel()
