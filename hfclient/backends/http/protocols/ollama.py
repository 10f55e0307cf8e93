"""Ollama's protocol: /api/generate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hfclient.backends.http.protocols import constraints, openai
from hfclient.backends.http.protocols.base import PreparedRequest, refuse_settings, validate
from hfclient.types.json import Json
from hfclient.types.request import Request
from hfclient.types.results import Token
from hfclient.types.wire import WireModel

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

_RENAMED = {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
_METADATA = {"created_at", "remote_model", "remote_host"}
UNSUPPORTED = dict.fromkeys(("n", "logit_bias", "chat_template_kwargs"), "needs_local")


def encode(request: Request, server: DetectedServer) -> PreparedRequest:
    options = {_RENAMED.get(name, name): value for name, value in request.params.items()}
    refuse_settings(server.dialect.name, options, UNSUPPORTED)
    body: Json = {name: options.pop(name) for name in ("logprobs", "top_logprobs") if name in options}
    body |= {"model": server.model, "prompt": request.prompt, "stream": request.stream, "options": options}
    body |= {"raw": True, "truncate": False}
    prepared = PreparedRequest("/api/generate", body, _read, server.model, native=True, json_lines=True)
    prepared.if_not_found = lambda: openai.encode(request, server)  # a proxy may offer OpenAI's routes alone
    if request.constraint is not None:
        body["format"] = constraints.constraint_as_schema(prepared, request, server)[1]
    body |= request.extra_body
    return prepared


class _OllamaResponse(WireModel):
    """The body of /api/generate, or a line of its stream."""

    response: str
    done: bool
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    logprobs: list[Json] | None = None


def _read(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
) -> tuple[Json, Token | None]:
    line = validate(_OllamaResponse, payload)
    # An unstreamed answer that is not done lost its runner.
    unfinished = "error" if whole else None
    reason = (line.done_reason or "stop") if line.done else unfinished
    # Whatever else it holds, such as `thinking` or an `image`, is judged like any field that we do not read.
    choice = {key: payload[key] for key in payload.keys() - _OllamaResponse.model_fields.keys() - _METADATA}
    choice |= {
        "delta": {"content": line.response},
        "finish_reason": reason,
        "logprobs": {"content": line.logprobs} if line.logprobs else None,
    }
    usage = {"prompt_tokens": line.prompt_eval_count, "completion_tokens": line.eval_count}
    return {"choices": [choice], "usage": usage}, None
