"""The backend for servers: choose the dialect, encode, send with retries, and open the reply."""

import dataclasses
import math

from hfclient import errors
from hfclient.backends.base import CallContext, Reply, Runtime
from hfclient.backends.cold_start import ColdStartGate
from hfclient.backends.http import servers as dialects
from hfclient.backends.http.decoder import Decoder
from hfclient.backends.http.detection import Discovery
from hfclient.backends.http.exchange import Exchange, exchange
from hfclient.backends.http.protocols import failures
from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.reply import HttpReply
from hfclient.backends.http.transport.base import Transport
from hfclient.backends.http.urls import Endpoint
from hfclient.backends.resume import ResumingReply, can_resume
from hfclient.backends.retry import Retries
from hfclient.types.constraints import Guide
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

_RESTART_SECONDS = 30.0  # how long a server that cut a stream may refuse connections


class HttpBackend:
    def __init__(self, endpoint: Endpoint, dialect: str | None, transport: Transport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._named = dialects.choose(dialect, endpoint.url.host)
        self._discovery = Discovery(self._send, endpoint.model, self._named)
        self._waker = ColdStartGate()

    def __str__(self) -> str:
        return f"{self._endpoint.model} at {self._endpoint}" if self._endpoint.model else str(self._endpoint)

    async def ready(self, budget: CallContext, refused_grace: float = math.inf) -> ServerInfo:
        async def attempt() -> Server:
            if self._named is not dialects.ROUTER or self._endpoint.model is None:
                try:
                    return await self._discovery.probe(budget, prove_key=True)
                finally:
                    self._discovery.doubt()
            # The router is always up. Only a request tells whether the model is.
            await self._discovery.knock(budget, heed_refusal=True)
            return Server(self._named, self._endpoint.model)

        retries = Retries(budget, self._waker, self._discovery.knock, refused_grace=refused_grace)
        server = await retries.run(attempt)
        return ServerInfo(server.dialect.name, server.model, server.version)

    async def run(self, request: Request, budget: CallContext) -> Reply:
        if isinstance(request.constraint, Guide):
            raise errors.Unsupported(
                'A guide steers a model token by token, which no server allows. Use backend="local".'
            )
        reply = await self._begin(request, budget, 0)
        if budget.settings.resume and can_resume(request):
            return ResumingReply(
                reply, request, budget, lambda rest: self._begin(rest, budget, _RESTART_SECONDS)
            )
        return reply

    async def _begin(self, request: Request, budget: CallContext, refused_grace: float) -> Reply:
        retries = Retries(budget, self._waker, self._discovery.knock, refused_grace=refused_grace)

        async def attempt() -> Reply:
            server = await self._server(request, budget, last_try=retries.is_last_try)
            plan = server.dialect.encode(request, server)
            try:
                return await self._open(plan, request, budget)
            except errors.ContextOverflow as error:
                # A token limit that we chose ourselves must not be what overflows.
                room = (error.context_length or 0) - (error.prompt_tokens or error.context_length or 0)
                if not plan.limit_is_ours or room <= 0:
                    raise
            fitted = dataclasses.replace(request, params={**request.params, "max_tokens": room})
            return await self._open(server.dialect.encode(fitted, server), request, budget)

        try:
            return await retries.run(attempt)
        except (errors.AuthError, errors.NotFound, errors.BadRequest, errors.EndpointPaused) as error:
            self._discovery.doubt(model_is_gone=isinstance(error, errors.NotFound))
            raise
        except errors.ServerError as error:
            if request.constraint is not None and error.status not in (502, 503, 504):
                error.args = (
                    f"{error} The request carried a grammar (response_format), which servers can fail on, "
                    'above all in a batch. Try a simpler one, another server, or backend="local".',
                )
            raise

    async def close(self, runtime: Runtime) -> None:
        await self._transport.close()

    async def _server(self, request: Request, budget: CallContext, *, last_try: bool) -> Server:
        """Probe only when the request depends on the answer."""
        named, model = self._named, self._endpoint.model
        assumed = self._discovery.found or Server(named or dialects.OPENAI, model)
        if named is not None:
            enough = model is not None or not named.needs_model
        else:
            enough = model is not None and dialects.is_portable(request)
        if enough and not request.continues:
            return assumed
        try:
            return await self._discovery.server(budget)
        except errors.ServerError:
            if not last_try:
                raise
            return assumed  # the route that generates may work all the same

    async def _open(self, plan: Plan, request: Request, budget: CallContext) -> Reply:
        try:
            opened = await self._send(budget, plan.path, plan.body)
        except errors.NotFound:
            if plan.otherwise is None:
                raise
            return await self._open(plan.otherwise(), request, budget)
        meta = budget.meta
        meta.headers, meta.request_id = opened.headers, failures.request_id(opened.headers)
        meta.unenforced, meta.raw_finish_reason = plan.unenforced, None
        decoder = Decoder(plan, request.n, opened.headers, meta, repair=budget.settings.repair)
        reply = HttpReply(opened, decoder, json_lines=plan.json_lines)
        try:
            await reply.open(streamed=request.stream)
        except BaseException:
            await reply.close()
            raise
        return reply

    async def _send(self, budget: CallContext, path: str, json: object) -> Exchange:
        return await exchange(self._transport, self._endpoint, budget, path, json)
