"""The wire formats of embedding and reranking: OpenAI's, Ollama's, TEI's, and the common /v1/rerank.

Each function asks its server only through `ask`, and answers for the first of the request's texts: as
many as that server takes at once.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Generic, TypeVar

from pydantic import Field

from hfclient.backends.http.protocols.base import Ask, TaskAnswer, read_count, validate
from hfclient.errors import ProtocolError
from hfclient.types.json import Json
from hfclient.types.request import Request
from hfclient.types.retrieval import SCORE_ROUNDING
from hfclient.types.wire import WireModel

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

TEI_BATCH = 32  # its default max_client_batch_size

_Item = TypeVar("_Item")
_Number = Annotated[float, Field(allow_inf_nan=False)]
# Without fail_fast, a reply of NaNs would be described number by number.
_Vector = Annotated[list[_Number], Field(min_length=1, fail_fast=True)]


class _Embedding(WireModel):
    """An entry of OpenAI's `data`. Gemini leaves out an index of 0."""

    index: int | None = None
    embedding: _Vector


class _OpenAIEmbeddings(WireModel):
    """The body of /v1/embeddings."""

    data: list[_Embedding]


class _Vectors(WireModel):
    """The body of Ollama's /api/embed. TEI's is the bare list."""

    embeddings: list[_Vector]


class _Relevance(WireModel):
    """An entry of /v1/rerank's `results`."""

    index: int
    relevance_score: _Number


class _Score(WireModel):
    """An entry of TEI's reply, whose scores have been through a sigmoid."""

    index: int
    score: _Number


class _Ranked(WireModel, Generic[_Item]):
    """A reranker's entries."""

    results: list[_Item]


async def embed_openai(
    request: Request,
    server: DetectedServer,
    ask: Ask,
    *,
    path: str = "embeddings",
    truncation: Json | None = None,
    inputs: Sequence[str | list[int]] = (),
) -> TaskAnswer:
    """`truncation` is a server's own fields for that. `inputs` stand in for the texts."""
    body = _given(model=server.model, input=list(inputs or request.texts), dimensions=request.dimensions)
    payload = (await ask(path, _truncating(body, request, truncation))).payload
    entries = validate(_OpenAIEmbeddings, payload).data
    indexes = [at if entry.index is None else entry.index for at, entry in enumerate(entries)]
    vectors = _in_order(indexes, [entry.embedding for entry in entries], request)
    return TaskAnswer(_usage(payload), _model(payload), vectors=_checked(vectors, request))


async def embed_ollama(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    """Its /v1/embeddings truncates in silence, and cannot be told not to."""
    body = _given(model=server.model, input=list(request.texts), dimensions=request.dimensions)
    payload = (await ask("/api/embed", body | {"truncate": request.truncate})).payload
    vectors = _checked(validate(_Vectors, payload).embeddings, request)
    return TaskAnswer(read_count(payload.get("prompt_eval_count")), _model(payload), vectors=vectors)


async def embed_tei(
    request: Request, server: DetectedServer, ask: Ask, *, path: str = "/embed"
) -> TaskAnswer:
    """Its /v1/embeddings truncates in silence, and cannot be told not to."""
    request = _within_tei_batch(request, server)
    body = _given(inputs=list(request.texts), dimensions=request.dimensions, truncate=request.truncate)
    payload, headers = await ask(path, body)
    if _depth(payload) > 2:
        raise ProtocolError(
            "The server gave a vector for each token, and not for each text.",
            code="no_pooling",
            hint="Use a sentence embedding model, which pools its tokens.",
        )
    vectors = _checked(validate(_Vectors, {"embeddings": payload}).embeddings, request)
    return TaskAnswer(read_count(headers.get("x-compute-tokens")), _tei_model(server), vectors=vectors)


async def rerank(
    request: Request, server: DetectedServer, ask: Ask, *, truncation: Json | None = None
) -> TaskAnswer:
    """The format of Cohere, Jina, vLLM and llama.cpp.

    Every score is asked for, since the best of all pieces may lie in any. `top_n` is always sent, because
    servers disagree on its default and on what 0 means.
    """
    documents = list(request.texts)
    body = _given(model=server.model, query=request.prompt, documents=documents, top_n=len(documents))
    payload = (await ask("rerank", _truncating(body, request, truncation))).payload
    if isinstance(payload, list):  # SGLang
        scores, payload = _bare_scores(payload, request), {}
    else:
        results = validate(_Ranked[_Relevance], payload).results
        scores = _in_order([one.index for one in results], [one.relevance_score for one in results], request)
    # vLLM and SGLang give logits for some models, and do not say so.
    if "logits" not in ask.learnt and not all(
        -SCORE_ROUNDING <= score <= 1 + SCORE_ROUNDING for score in scores
    ):
        ask.learnt["logits"] = True
        logging.getLogger("hfclient").info("%s scores in logits, so a sigmoid is applied.", ask.endpoint)
    return TaskAnswer(_usage(payload), _model(payload), scores=scores, are_logits="logits" in ask.learnt)


async def rerank_tei(
    request: Request, server: DetectedServer, ask: Ask, *, path: str | None = None
) -> TaskAnswer:
    """With `path`, it is the router's pipeline, which nests the same fields and has no `truncate`."""
    request = _within_tei_batch(request, server)
    pairs = {"query": request.prompt, "texts": list(request.texts)}
    body: Json = {"inputs": pairs} if path else pairs | {"truncate": request.truncate}
    payload, headers = await ask(path or "/rerank", body)
    scores = _bare_scores(payload, request)
    return TaskAnswer(read_count(headers.get("x-compute-tokens")), _tei_model(server), scores=scores)


def _tei_model(server: DetectedServer) -> str | None:
    """It answers to any name, so only its own account tells its model."""
    return model if isinstance(model := server.about.get("model_id"), str) else None


def _bare_scores(payload: object, request: Request) -> list[float]:
    results = validate(_Ranked[_Score], {"results": payload}).results
    return _in_order([one.index for one in results], [one.score for one in results], request)


def _within_tei_batch(request: Request, server: DetectedServer) -> Request:
    limit = read_count(server.about.get("max_client_batch_size")) or TEI_BATCH
    return dataclasses.replace(request, texts=request.texts[:limit])


def _in_order(indexes: list[int], values: Sequence[_Item], request: Request) -> list[_Item]:
    _check_count(len(values), request)
    if sorted(indexes) != list(range(len(values))):
        raise ProtocolError(
            f"The server's results do not have each index from 0 to {len(values) - 1} once.",
            code="wrong_count",
        )
    by_index = dict(zip(indexes, values, strict=True))
    return [by_index[index] for index in range(len(values))]


def _check_count(count: int, request: Request) -> None:
    if count != len(request.texts):
        raise ProtocolError(
            f"The server was sent {len(request.texts):,} texts, and answered for {count:,}.",
            code="wrong_count",
        )


def _checked(vectors: list[list[float]], request: Request) -> list[list[float]]:
    _check_count(len(vectors), request)
    wanted = request.dimensions
    if wanted is not None and (size := len(vectors[0])) != wanted:
        raise ProtocolError(
            f"The server was asked for {wanted:,} dimensions, and gave {size:,}.",
            code="wrong_size",
            hint="Drop dimensions=: this server or model cannot give that size.",
        )
    return vectors


def _truncating(body: Json, request: Request, fields: Json | None) -> Json:
    return body | fields if request.truncate and fields else body


def _given(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _depth(value: object) -> int:
    depth = 0
    while isinstance(value, list) and value:
        value, depth = value[0], depth + 1
    return depth


def _usage(payload: Json) -> int | None:
    usage = payload.get("usage")
    return (
        read_count(usage.get("prompt_tokens", usage.get("total_tokens"))) if isinstance(usage, dict) else None
    )


def _model(payload: Json) -> str | None:
    return model if isinstance(model := payload.get("model"), str) else None
