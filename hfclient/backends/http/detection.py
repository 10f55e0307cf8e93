"""Find out which server is there and what it serves, waking it if need be."""

import copy
import threading
from concurrent.futures import Future
from typing import Any

import pydantic_core

from hfclient import errors
from hfclient.backends.base import CallContext
from hfclient.backends.http import servers
from hfclient.backends.http.exchange import send
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.backends.http.transport.transports import Transport
from hfclient.backends.http.urls import Endpoint
from hfclient.types.json import Json, objects_in
from hfclient.types.request import Request

# Every server reads these alike in a chat. Even `temperature` is not one: `transformers serve` needs more to
# sample, and old TGI refuses 0. Nor are `seed`, `logprobs` and the penalties, which some servers ignore.
_PORTABLE = {"max_tokens"}
_ONE_TOKEN: dict[str, Json] = {
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "/generate": {"inputs": "Hi", "parameters": {"max_new_tokens": 1}},
}


class ServerDetector:
    """Probes one endpoint for its dialect, model and version, and caches them for all callers."""

    def __init__(self, transport: Transport, endpoint: Endpoint, dialect: str | None) -> None:
        self._transport = transport
        self._endpoint = endpoint
        self._model = endpoint.model
        self._named = servers.choose(dialect, endpoint.url.host)
        self._lock = threading.Lock()
        self._probing: Future[errors.ModelLoading | None] | None = None
        self._asleep: errors.ModelLoading | None = None
        self._key_refused = False
        self._learnt_nothing = self._has_probed_twice = False
        self._cached: DetectedServer | None = None
        self._vision_models: set[str | None] = set()

    async def server_for(self, request: Request, context: CallContext) -> DetectedServer:
        """Probes only if the request depends on the answer."""
        assumed = self._cached or DetectedServer(self._named or servers.openai.DIALECT, self._model)
        if self._named is not None:
            enough = self._model is not None or not self._named.needs_model
        else:
            enough = self._model is not None and _is_portable(request)
        # Whether `hfclient serve` enforces quotes depends on what is behind it.
        asks_mode = request.has_quotes and self._named is servers.hfclient.DIALECT
        if enough and not (request.continues or asks_mode):
            return assumed
        try:
            return await self._probe_once(context)
        except errors.ServerError:
            # On OpenAI's route, TEI and Ollama would truncate an embedding's text in silence.
            if not (context.is_last_retry and request.generates):
                raise
            return assumed  # the route that generates may work all the same

    async def confirm(self, server: DetectedServer, context: CallContext) -> DetectedServer:
        """Call once the server has answered. A probe that learnt nothing may have come before it was up."""
        if self._named is None and self._learnt_nothing and not self._has_probed_twice:
            await self._identify(context, awake=True)
            self._has_probed_twice = True
        return self._cached or server

    async def check_vision(self, server: DetectedServer, context: CallContext) -> None:
        """Raise if the server says that its model reads only text."""
        route = server.dialect.capabilities_route
        if route is None or server.model in self._vision_models:
            return
        listed = (await self._get(context, route, awake=False, body={"model": server.model})).get(
            "capabilities"
        )
        if isinstance(listed, list) and "vision" not in listed:
            raise errors.Unsupported(
                f"{server.model} reads only text, and the messages have a picture.",
                code="no_vision",
                hint="Use a vision model.",
            )
        if listed:
            self._vision_models.add(server.model)

    async def ready(self, context: CallContext) -> DetectedServer:
        if self._named is servers.router.DIALECT and self._model is not None:
            # The router is always up. Only a request tells whether the model is.
            await self.send_warmup(context, raise_refusal=True)
            return DetectedServer(self._named, self._model)
        try:
            server = await self._probe(context, check_key=True)
            if self._learnt_nothing and not (self._key_refused or context.only_identifies):
                await self._check_generates(context)
            return server
        finally:
            self.invalidate()

    def invalidate(self, *, model_is_gone: bool = False) -> None:
        """Forget a probe that learnt nothing, perhaps too early, or a model's name that no longer serves."""
        if self._learnt_nothing or (model_is_gone and self._model is None):
            self._cached = None

    async def send_warmup(self, context: CallContext, *, raise_refusal: bool = False) -> None:
        """Ask for one token: only a real request is known to wake an endpoint that has scaled to zero."""
        try:
            await self._ask_one_token(context, "chat/completions")
        except errors.ModelLoading:
            raise
        except errors.HFClientError as error:
            self._asleep = None
            if raise_refusal or not _is_refusal(error):  # a server that refuses is awake
                raise
        self._asleep = None

    async def _check_generates(self, context: CallContext) -> None:
        """A server that describes nothing may be a proxy with nothing behind it, or the wrong URL."""
        for path in _ONE_TOKEN:
            try:
                return await self._ask_one_token(context, path)
            except (errors.ServerError, errors.RateLimited):  # the route is there
                return None
            except errors.APIError as error:
                if not _is_refusal(error):
                    raise
                if not (isinstance(error, errors.NotFound) or error.status == 405):
                    return None
                missing = error
        raise errors.NotFound(
            f"{self._endpoint} lists no model, and has no route that generates. {errors.summary(missing)}",
            hint="Check the model's name and base_url.",
            **errors.facts_of(missing),
        )

    async def _ask_one_token(self, context: CallContext, path: str) -> None:
        body = _ONE_TOKEN[path] | ({} if self._model is None else {"model": self._model})
        await (await send(self._transport, self._endpoint, context, path, body)).close()

    async def _probe_once(self, context: CallContext) -> DetectedServer:
        """The cached result, or that of one probe, however many callers ask at once."""
        while (server := self._cached) is None:
            with self._lock:
                in_flight = self._probing
                self._probing = probing = in_flight or Future()
            if in_flight is None:
                try:
                    return await self._probe(context)
                finally:
                    self._probing = None
                    probing.set_result(self._asleep)
            # A proxy may hold a probe of a sleeping endpoint for long, and this caller has its own limits.
            if (cold := self._asleep) is None:
                if not await context.runtime.wait(probing, context.next_timeout()):
                    raise context.timeout_error()
                cold = probing.result()
            if cold is not None:
                raise copy.copy(cold)
        return server

    async def _probe(self, context: CallContext, *, check_key: bool = False) -> DetectedServer:
        server = None
        if self._asleep is None:
            try:
                server = await self._identify(context, awake=False)
            except errors.ModelLoading as error:
                self._asleep = copy.copy(error)
        if server is None or (check_key and self._key_refused):
            await self.send_warmup(context)
        return server or await self._identify(context, awake=True)

    async def _identify(self, context: CallContext, *, awake: bool) -> DetectedServer:
        self._key_refused = False
        listed = objects_in((await self._get(context, "models", awake)).get("data"))
        listed = [entry for entry in listed if isinstance(entry.get("id"), str)]
        first = listed[0] if listed else {}
        dialect, about = servers.openai.DIALECT, {}
        pages: dict[str | None, Json] = {}  # TGI and TEI have the same route
        for candidate in [self._named] if self._named else servers.DIALECTS:
            if self._named or candidate.matches(first):
                if candidate.about_route not in pages:
                    pages[candidate.about_route] = await self._get(context, candidate.about_route, awake)
                about = pages[candidate.about_route]
                if self._named or candidate.confirms(first, about):
                    dialect = candidate
                    break
        names = [entry["id"] for entry in listed]
        if self._model is None and len(names) > 1 and dialect.needs_model:
            raise errors.UsageError(
                f"This server has several models: {', '.join(names[:10])}.",
                code="needs_model",
                hint="Name one as model=.",
            )
        model = self._model or next(iter(names), None) or _string(about.get("model_id"))
        server = DetectedServer(dialect, model, _string(about.get(dialect.version_key)), about)
        self._learnt_nothing, self._cached = not (listed or about), server
        return server

    async def _get(
        self, context: CallContext, path: str | None, awake: bool, body: Json | None = None
    ) -> Json:
        """A route's JSON object; empty if the server has no such route."""
        if path is None:
            return {}
        try:
            exchange = await send(self._transport, self._endpoint, context, path, body)
        except errors.AuthError:  # a key may be allowed to generate, and nothing else
            self._key_refused = True
            return {}
        except errors.ModelLoading:
            if awake:  # so it is only this route that a proxy cannot serve
                return {}
            raise
        except errors.APIError as error:
            if type(error) in (errors.NotFound, errors.BadRequest, errors.APIError) or error.status == 501:
                return {}
            raise
        try:
            value = pydantic_core.from_json(data := await exchange.read_all())
        except ValueError as error:
            if data.startswith(b"{") and "EOF" in str(error):
                raise errors.StreamInterrupted(f"The server's answer to {path} was cut short.") from None
            return {}
        finally:
            await exchange.close()
        return value if isinstance(value, dict) else {}


def _is_portable(request: Request) -> bool:
    """Whether no dialect would mend the request, or warn of it."""
    if request.task != "chat" or request.constraint is not None or request.params.keys() - _PORTABLE:
        return False
    if request.closes or request.confidence or request.has_pictures:
        return False
    # Of a past turn with both text and calls, TGI loses the calls and `transformers serve` the text.
    return not any("tool_calls" in message for message in request.messages or ())


def _is_refusal(error: errors.HFClientError) -> bool:
    """Whether the server objects to the request. A failed endpoint's 400 comes from its proxy."""
    objects = isinstance(error, errors.BadRequest | errors.NotFound)
    return objects and not isinstance(error, errors.EndpointFailed)


def _string(value: Any) -> str | None:
    return value if isinstance(value, str) else None
