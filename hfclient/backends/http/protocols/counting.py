"""The routes on which servers count a prompt's tokens. Each is sent what the request itself would be."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from hfclient.backends.http.protocols.base import Ask, TaskAnswer, validate
from hfclient.errors import Unsupported
from hfclient.types.json import Json
from hfclient.types.request import Request, Task
from hfclient.types.wire import WireModel

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer


class _Count(WireModel):
    """The body of vLLM's /tokenize."""

    count: int
    tokens: list[int] | None = None


class _PromptToken(WireModel):
    """One of a prompt's tokens."""

    id: int


class _TGITokens(WireModel):
    """The body of TGI's /chat_tokenize. That of its /tokenize is the bare list."""

    tokenize_response: list[_PromptToken]


class _Prompt(WireModel):
    """The body of llama.cpp's /apply-template."""

    prompt: str


class _TokenIds(WireModel):
    """The body of llama.cpp's /tokenize."""

    tokens: list[int]


def _request_body(request: Request, server: DetectedServer) -> Json:
    """What would be sent to generate from this prompt, unstreamed."""
    task: Task = "completion" if request.messages is None else "chat"
    body = server.encode(dataclasses.replace(request, task=task)).body
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


async def count_vllm(
    request: Request, server: DetectedServer, ask: Ask, adapt: Callable[[Json], None] | None = None
) -> TaskAnswer:
    """SGLang and `hfclient serve` have the same route."""
    body = _request_body(request, server)
    if adapt is not None:
        adapt(body)
    counted = validate(_Count, (await ask("/tokenize", body)).payload)
    return TaskAnswer(counted.count, token_ids=counted.tokens)


async def count_tgi(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    if request.messages is None:
        payload = {"tokenize_response": (await ask("/tokenize", {"inputs": request.prompt})).payload}
    else:
        payload = (await ask("/chat_tokenize", _request_body(request, server))).payload
    ids = [token.id for token in validate(_TGITokens, payload).tokenize_response]
    return TaskAnswer(len(ids), token_ids=ids)


async def count_llamacpp(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    if request.has_pictures:
        raise Unsupported(
            "llama.cpp's /tokenize does not count a picture's tokens.",
            code="cannot_count",
            hint="Call chat() with max_tokens=1, and read .usage.prompt_tokens.",
        )
    prompt = request.prompt
    if request.messages is not None:
        rendered = await ask("/apply-template", _request_body(request, server))
        prompt = validate(_Prompt, rendered.payload).prompt
    ids = await tokenize_llamacpp(prompt, ask)
    return TaskAnswer(len(ids), token_ids=ids)


async def tokenize_llamacpp(text: str, ask: Ask) -> list[int]:
    reply = await ask("/tokenize", {"content": text, "add_special": True, "parse_special": True})
    return validate(_TokenIds, reply.payload).tokens
