"""llama.cpp's embeddings and reranking. It cannot truncate, ignores `dimensions`, and scores in logits."""

from __future__ import annotations

import contextlib
import dataclasses
import os.path
from typing import TYPE_CHECKING

from hfclient import errors
from hfclient.backends.http.protocols import retrieval
from hfclient.backends.http.protocols.base import Ask, TaskAnswer
from hfclient.backends.http.protocols.counting import tokenize_llamacpp
from hfclient.types.request import Request

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

# For Qwen3's rerankers alone it applies a softmax. Only their end token gives them away.
_QWEN_END_TOKENS = ("<|im_end|>", "<|endoftext|>")


async def embed(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    whole = dataclasses.replace(request, dimensions=None)
    try:
        answer = await retrieval.embed_openai(whole, server, ask)
    except errors.ContextOverflow as error:
        if not (request.truncate and error.context_length):
            raise
        # A decoder's context must have room for one more token.
        limit = error.context_length - int("available context" in error.message)
        inputs = await _truncated(request.texts, limit, ask)
        answer = await retrieval.embed_openai(whole, server, ask, inputs=inputs)
    assert answer.vectors is not None
    first = answer.vectors[0]
    if sum(abs(number) < 1e-20 for number in first) > len(first) / 2:
        await _refuse_reranker(ask)
    if request.dimensions not in (None, len(first)):
        raise errors.Unsupported(
            f"llama.cpp cannot honour dimensions, and its vectors have {len(first):,}.",
            code="needs_local",
            hint='Drop it, or use backend="local".',
        )
    return answer


async def _truncated(texts: tuple[str, ...], limit: int, ask: Ask) -> list[str | list[int]]:
    """The long texts as token ids, cut before any closing token such as [SEP]."""
    special = await tokenize_llamacpp("", ask)
    inputs: list[str | list[int]] = []
    for text in texts:
        may_be_long = len(text.encode()) + len(special) >= limit  # a token has at least one byte
        ids = await tokenize_llamacpp(text, ask) if may_be_long else []
        closing = len(os.path.commonprefix([special[::-1], ids[::-1]]))  # noqa: RUF071  # these are not paths
        inputs.append(ids[: limit - closing] + ids[len(ids) - closing :] if len(ids) > limit else text)
    return inputs


async def _refuse_reranker(ask: Ask) -> None:
    """Under --reranking it answers /v1/embeddings too, with uninitialised memory that is mostly zeros."""
    try:
        await ask("rerank", {})
    except errors.APIError as error:
        if '"query" must be provided' in error.message:  # any other server says 501
            raise errors.Unsupported(
                "This llama.cpp server was started with --reranking, and its embeddings mean nothing.",
                code="wrong_task",
                hint="Use rerank(), or a server that was started with --embeddings.",
            ) from None


async def rerank(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    answer = await retrieval.rerank(request, server, ask)
    if answer.are_logits:
        return answer
    return answer._replace(are_logits=await _end_token(server, ask) not in _QWEN_END_TOKENS)


async def _end_token(server: DetectedServer, ask: Ask) -> object:
    if not server.about and "props" not in ask.learnt:  # a dialect that is named is not probed
        with contextlib.suppress(errors.NotFound, errors.AuthError):
            ask.learnt["props"] = (await ask("/props", None)).payload
    props = server.about or ask.learnt.get("props")
    return props.get("eos_token") if isinstance(props, dict) else None
