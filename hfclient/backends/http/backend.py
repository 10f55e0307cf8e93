"""One attempt at a request to a server: detect its dialect, encode, send, and open the reply."""

import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable
from functools import partial

from hfclient import errors
from hfclient.backends.base import AnswerRejected, Backend, BackendInfo, BackendReply, CallContext, Runtime
from hfclient.backends.http.detection import ServerDetector
from hfclient.backends.http.exchange import send
from hfclient.backends.http.protocols.base import DEFAULT_MAX_TOKENS, PreparedRequest
from hfclient.backends.http.protocols.concessions import ConcessionMemory, Concessions
from hfclient.backends.http.protocols.overflow import smaller_limit
from hfclient.backends.http.reply import HttpReply
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.backends.http.transport.transports import Transport
from hfclient.backends.http.urls import Endpoint
from hfclient.backends.http.whole import WholeTasks
from hfclient.backends.runtimes import offload
from hfclient.types.constraints import Guide
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

_MAX_RESENDS = 8
_LIMIT_FIELDS = {"max_tokens", "max_new_tokens"}
_NOT_A_CHAT_MODEL = "is not a chat model"  # the router's words
_RETRIEVAL_WARMUPS: dict[str | None, Request] = {
    "embedding": Request("embedding", texts=("Hi",)),
    "rerank": Request("rerank", prompt="Hi", texts=("Hi",)),
}


class HttpBackend(Backend):
    """The innermost backend for a server. Retries and resuming are wrappers round it."""

    def __init__(self, endpoint: Endpoint, dialect: str | None, transport: Transport) -> None:
        self._endpoint = endpoint
        self._transport = transport
        self._detector = ServerDetector(transport, endpoint, dialect)
        # Azure's reasoning models refuse max_tokens, and its old API versions the newer name.
        self._memory = ConcessionMemory({"max_tokens"} if endpoint.is_azure_openai else ())
        self._info = BackendInfo(
            f"{endpoint.model} at {endpoint}" if endpoint.model else str(endpoint),
            endpoint.model,
            provider=endpoint.provider or dialect or "openai_compatible",
            address=endpoint.address,
        )
        self._whole = WholeTasks(endpoint, self._info.name)

    @property
    def info(self) -> BackendInfo:
        return self._info

    async def ready(self, context: CallContext) -> ServerInfo:
        try:
            server = await self._detector.ready(context)
        except (errors.BadRequest, errors.NotFound) as error:
            if _NOT_A_CHAT_MODEL not in error.message:
                raise
            server = await self._wake_retrieval_model(context, error)
        return ServerInfo(server.dialect.name, server.model, server.version)

    async def warm_up(self, context: CallContext) -> None:
        # The router refuses a chat with such a model at once, whether or not the model is awake.
        if self._endpoint.is_hosted and self._whole.last_task in _RETRIEVAL_WARMUPS:
            await self.run(_RETRIEVAL_WARMUPS[self._whole.last_task], context)
        else:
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

    async def _wake_retrieval_model(self, context: CallContext, refusal: errors.APIError) -> DetectedServer:
        for request in _RETRIEVAL_WARMUPS.values():
            with contextlib.suppress(errors.Unsupported, errors.NotFound, errors.BadRequest):
                await self.run(request, context)
                return await self._detector.server_for(request, context)
        raise refusal

    async def _run(self, request: Request, context: CallContext) -> BackendReply:
        """Sends the request, and again while a refusal names something that it can do without."""
        server = await self._detector.server_for(request, context)
        if not request.generates:
            return await self._run_whole(request, server, context)
        if request.has_pictures:
            await self._detector.check_vision(server, context)
        recalled = concessions = self._memory.recall(request)
        prepared = await offload(context.runtime, partial(concessions.encode, request, server), context)
        # A token limit that we chose ourselves must not be what overflows.
        is_own_limit = prepared.uses_default_limit and not request.extra_body.keys() & _LIMIT_FIELDS
        resends = 0
        while True:
            try:
                reply = await self._open(prepared, request, context)
                break
            except errors.BadRequest as error:
                if resends == _MAX_RESENDS or isinstance(error, AnswerRejected | errors.EndpointFailed):
                    raise
                limit = request.params.get("max_tokens", DEFAULT_MAX_TOKENS)
                if is_own_limit and (smaller := smaller_limit(limit, error)):
                    request = dataclasses.replace(request, params={**request.params, "max_tokens": smaller})
                elif not isinstance(error, errors.ContextOverflow):
                    concessions = concessions.after(error, prepared.body, recalled)
                encode = partial(concessions.encode, request, server)
                refused, prepared = prepared, await offload(context.runtime, encode, context)
                if prepared.body == refused.body:
                    raise
                resends += 1
        if concessions != recalled:
            self._memory.keep(request, concessions)
            self._log(concessions, recalled, context)
        return reply

    async def _run_whole(
        self, request: Request, server: DetectedServer, context: CallContext
    ) -> BackendReply:
        reply = await self._whole.run(request, server, self._transport, context)
        # A TEI or Ollama that was taken for an unknown server may have truncated the texts.
        if (confirmed := await self._detector.confirm(server, context)).dialect is not server.dialect:
            reply = await self._whole.run(request, confirmed, self._transport, context)
        return reply

    def _log(self, concessions: Concessions, recalled: Concessions, context: CallContext) -> None:
        if names := sorted(concessions.fields - recalled.fields | concessions.keywords - recalled.keywords):
            logging.getLogger("hfclient").log(
                min(logging.WARNING, context.max_log_level),
                "%s refused %s, so the request was sent again in a form that it takes.",
                self._info.name,
                ", ".join(names),
            )

    async def _open(self, prepared: PreparedRequest, request: Request, context: CallContext) -> BackendReply:
        constrained = request.constraint is not None
        try:
            exchange = await send(
                self._transport, self._endpoint, context, prepared.path, prepared.body, constrained
            )
        except errors.NotFound:
            if prepared.if_not_found is None:
                raise
            other = await offload(context.runtime, prepared.if_not_found, context)
            return await self._open(other, request, context)
        reply = HttpReply(exchange, prepared, request.n, self._info.name, repair=context.settings.repair)
        try:
            await reply.open(streamed=request.stream)
        except BaseException:
            await reply.close()
            raise
        return reply
