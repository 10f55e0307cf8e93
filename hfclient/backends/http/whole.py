"""One attempt at a task that generates nothing: an embedding, a reranking, or a count of tokens."""

import dataclasses
import re
from collections.abc import Callable, Mapping

from hfclient import errors
from hfclient.backends.base import CallContext, WholeReply
from hfclient.backends.http.exchange import send
from hfclient.backends.http.protocols.base import JsonReply, TaskAnswer
from hfclient.backends.http.protocols.errors import request_id
from hfclient.backends.http.reply import parse_payload, redacted
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.backends.http.transport.transports import Transport
from hfclient.backends.http.urls import Endpoint
from hfclient.types.json import Json
from hfclient.types.request import Request, Task
from hfclient.types.results import Meta

_TOO_MANY = re.compile(
    r"batch.size|tokens per request|too many (inputs|texts|documents)|array too long"
    r"|(at most|more than|maximum( length| number)? of|up to) \d+ (items|inputs|texts|documents|requests)",
    re.IGNORECASE,
)
_STATED_BATCH = re.compile(r"maximum allowed batch size ([1-9]\d{0,8})")  # TEI
# TEI says this with a 424, which is otherwise retried, and llama.cpp with a 501.
_WRONG_MODEL = re.compile(
    r"not an? (re-ranker|embedding) model|does not support (embed|rerank)", re.IGNORECASE
)
_NO_COUNT_HINT = 'Call chat() with max_tokens=1 and read .usage.prompt_tokens, or use backend="local".'
_LACKS = {
    "embedding": ("embeddings", "wrong_task", 'Use a server such as TEI or vLLM, or backend="local".'),
    "rerank": ("reranking", "wrong_task", 'Use a server such as TEI or vLLM, or backend="local".'),
    "count": ("counting tokens", "cannot_count", _NO_COUNT_HINT),
}


class WholeTasks:
    """Runs these tasks on one endpoint, and remembers how many texts it takes at once."""

    def __init__(self, endpoint: Endpoint, name: str) -> None:
        self._endpoint = endpoint
        self._name = name
        self._max_texts: int | None = None
        self._learnt: dict[str, object] = {}
        self.last_task: Task | None = None

    async def run(
        self, request: Request, server: DetectedServer, transport: Transport, context: CallContext
    ) -> WholeReply:
        self.last_task = request.task
        asker = _Asker(transport, self._endpoint, context, self._learnt)
        try:
            answer = await self._answer(request, server, asker)
        except errors.ProtocolError as error:
            failure: errors.HFClientError = redacted(error, asker.redact)
        except errors.APIError as error:
            if isinstance(error, errors.NotFound):
                self._learnt.clear()
                if request.task == "count" and "model" not in error.message.lower():
                    raise _lacks(request, server) from error
            if _WRONG_MODEL.search(error.message[:1000]):
                hint = "Use a model that is made for this task."
                raise errors.Unsupported(errors.summary(error), code="wrong_task", hint=hint) from error
            raise
        else:
            meta = Meta(self._name, request_id(asker.headers), asker.headers)
            return WholeReply(
                meta,
                asker.redact(answer.model or server.model or ""),
                answer.tokens,
                vectors=answer.vectors,
                scores=answer.scores,
                are_logits=answer.are_logits,
                token_ids=answer.token_ids,
            )
        raise failure

    async def _answer(self, request: Request, server: DetectedServer, asker: "_Asker") -> TaskAnswer:
        """Asks again for fewer texts while the server says that there are too many."""
        dialect = server.dialect
        run = {"embedding": dialect.embed, "rerank": dialect.rerank, "count": dialect.count}[request.task]
        if run is None:
            raise _lacks(request, server)
        texts, is_limit_on_count = request.texts[: self._max_texts], False
        while True:
            try:
                answer = await run(dataclasses.replace(request, texts=texts), server, asker)
            except errors.BadRequest as error:
                message = error.message[:1000]
                is_too_many = error.status == 413 or _TOO_MANY.search(message)
                if len(texts) <= 1 or isinstance(error, errors.ContextOverflow) or not is_too_many:
                    raise
                stated = _STATED_BATCH.search(message)
                texts = texts[: int(stated[1]) if stated and int(stated[1]) < len(texts) else len(texts) // 2]
                # A limit on bytes or tokens says nothing of other texts.
                is_limit_on_count = bool(stated) or not (error.status == 413 or "tokens" in message)
            else:
                if is_limit_on_count:
                    self._max_texts = len(texts)
                return answer


class _Asker:
    """The `Ask` of one attempt."""

    def __init__(
        self, transport: Transport, endpoint: Endpoint, context: CallContext, learnt: dict[str, object]
    ) -> None:
        self._transport = transport
        self._context = context
        self.endpoint = endpoint
        self.learnt = learnt
        self.headers: Mapping[str, str] = {}
        self.redact: Callable[[str], str] = str

    async def __call__(self, path: str, body: Json | None, *, at: Endpoint | None = None) -> JsonReply:
        exchange = await send(self._transport, at or self.endpoint, self._context, path, body)
        self.headers, self.redact = exchange.headers, exchange.redact
        try:
            payload, _ = parse_payload(await exchange.read_all(), exchange, whole=True)
        finally:
            await exchange.close()
        return JsonReply(payload, exchange.headers)


def _lacks(request: Request, server: DetectedServer) -> errors.Unsupported:
    what, code, hint = _LACKS[request.task]
    return errors.Unsupported(
        f"This {server.dialect.name} server has no route for {what}.", code=code, hint=hint
    )
