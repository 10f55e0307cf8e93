"""One attempt at a request to a server: detect its dialect, encode, send, and open the reply."""

import copy
import dataclasses
from collections.abc import Callable

from hfclient import errors
from hfclient.backends.base import Backend, BackendInfo, BackendReply, CallContext, Runtime
from hfclient.backends.http.detection import ServerDetector
from hfclient.backends.http.exchange import send
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.reply import HttpReply
from hfclient.backends.http.transport.transports import Transport
from hfclient.backends.http.urls import Endpoint
from hfclient.types.constraints import Guide
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo


class HttpBackend(Backend):
    """The innermost backend for a server. Retries and resuming are wrappers round it."""

    def __init__(self, endpoint: Endpoint, dialect: str | None, transport: Transport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._detector = ServerDetector(transport, endpoint, dialect)
        self._info = BackendInfo(
            f"{endpoint.model} at {endpoint}" if endpoint.model else str(endpoint), endpoint.model
        )

    @property
    def info(self) -> BackendInfo:
        return self._info

    async def ready(self, context: CallContext) -> ServerInfo:
        server = await self._detector.ready(context)
        return ServerInfo(server.dialect.name, server.model, server.version)

    async def send_warmup(self, context: CallContext) -> None:
        await self._detector.send_warmup(context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        if isinstance(request.constraint, Guide):
            raise errors.Unsupported(
                "A guide steers a model token by token, which no server allows.",
                code="needs_local",
                hint='Use backend="local".',
            )
        try:
            return await self._run(request, context)
        except (errors.AuthError, errors.NotFound, errors.BadRequest, errors.EndpointPaused) as error:
            self._detector.invalidate(model_is_gone=isinstance(error, errors.NotFound))
            raise

    async def close(self, runtime: Runtime) -> None:
        await self._transport.close()

    def wrap_transport(self, wrap: Callable[[Transport], Transport]) -> Backend:
        """Detection is shared with the original, and keeps its transport."""
        other = copy.copy(self)
        other._transport = wrap(self._transport)
        return other

    async def _run(self, request: Request, context: CallContext) -> BackendReply:
        server = await self._detector.server_for(request, context)
        prepared = server.encode(request)
        try:
            return await self._open(prepared, request, context)
        except errors.ContextOverflow as error:
            # A token limit that we chose ourselves must not be what overflows.
            room = (error.context_length or 0) - (error.prompt_tokens or error.context_length or 0)
            if not prepared.uses_default_limit or room <= 0:
                raise
        fitted = dataclasses.replace(request, params={**request.params, "max_tokens": room})
        return await self._open(server.encode(fitted), request, context)

    async def _open(self, prepared: PreparedRequest, request: Request, context: CallContext) -> BackendReply:
        constrained = request.constraint is not None
        try:
            exchange = await send(
                self._transport, self._endpoint, context, prepared.path, prepared.body, constrained
            )
        except errors.NotFound:
            if prepared.if_not_found is None:
                raise
            return await self._open(prepared.if_not_found(), request, context)
        reply = HttpReply(exchange, prepared, request.n, self._info.name, repair=context.settings.repair)
        try:
            await reply.open(streamed=request.stream)
        except BaseException:
            await reply.close()
            raise
        return reply
