"""TGI's protocol: /generate and /generate_stream. `hfclient serve` answers in it too."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hfclient.backends.http.protocols.base import (
    DEFAULT_MAX_TOKENS,
    PreparedRequest,
    logprob_entry,
    refuse_settings,
    validate,
)
from hfclient.backends.http.protocols.constraints import fit_regex, fit_schema
from hfclient.errors import Unsupported
from hfclient.structured.regex.translation import alternation
from hfclient.structured.streaming.stops import StopFilter
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request
from hfclient.types.results import Token
from hfclient.types.wire import WireModel

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

ERROR_STATUSES = {"overloaded": 429, "generation": 424, "validation": 422, "incomplete_generation": 500}
"""The HTTP status of each `error_type`."""
ERROR_PREFIXES = {
    "overloaded": "Model is overloaded",
    "generation": "Request failed during generation",
    "validation": "Input validation error",
}
"""How the message of each `error_type` begins."""
# TGI turns presence_penalty into a repetition penalty of 2 more, which is another thing.
UNSUPPORTED = dict.fromkeys(
    ("n", "min_p", "presence_penalty", "logit_bias", "chat_template_kwargs", "reasoning_effort"),
    "needs_local",
)


# Fields of type `Any` are only written, by our server. The client does not read or validate them.


class TGIToken(WireModel):
    """One generated token."""

    id: int
    text: str
    logprob: float | None = None
    special: bool = False


class TGIDetails(WireModel):
    """How a generation ended, and its tokens if it was not streamed."""

    finish_reason: str
    generated_tokens: int | None = None
    seed: Any = None
    input_length: int | None = None
    prefill: Any = None
    tokens: list[TGIToken] | None = None
    top_tokens: list[list[TGIToken]] | None = None


class TGIResponse(WireModel):
    """The body of /generate."""

    generated_text: str
    details: TGIDetails | None = None


class TGIStreamEvent(WireModel):
    """An event of /generate_stream. Only the last has `generated_text` and `details`."""

    index: Any = None
    token: TGIToken
    top_tokens: list[TGIToken] | None = None
    generated_text: str | None = None
    details: TGIDetails | None = None


def event_status(error_type: object, message: str) -> int | None:
    """The status that an error event implies. The event itself carries none, or a constant 422."""
    by_words = next((kind for kind, prefix in ERROR_PREFIXES.items() if message.startswith(prefix)), "")
    return ERROR_STATUSES.get(str(error_type)) or ERROR_STATUSES.get(by_words)


def encode(request: Request, server: DetectedServer) -> PreparedRequest:
    if request.constraint is not None and server.is_before(1, 4, 1):
        raise Unsupported(
            f"TGI {server.version} ignores grammars.",
            code="old_server",
            hint='Upgrade it, or use backend="local".',
        )
    params: Json = dict(request.params)
    reader = functools.partial(_read, logprobs=bool(params.pop("logprobs", False)))
    path = "/generate_stream" if request.stream else "/generate"
    prepared = PreparedRequest(path, {"inputs": request.prompt}, reader, server.model, native=True)
    refuse_settings(server.dialect.name, params, UNSUPPORTED)
    adapt_sampling(prepared, params, server)
    params["max_new_tokens"] = params.pop("max_tokens", None)
    params["top_n_tokens"] = params.pop("top_logprobs", None) or None
    params["top_k"] = params.get("top_k") or None
    if "temperature" in params:
        params["do_sample"] = params["temperature"] > 0
        params["temperature"] = params["temperature"] or None
    params["grammar"] = grammar_field(prepared, request, server)
    params |= {"details": True, "return_full_text": False, **request.extra_body}
    prepared.body["parameters"] = {name: value for name, value in params.items() if value is not None}
    return prepared


def adapt_sampling(prepared: PreparedRequest, params: Json, server: DetectedServer) -> None:
    """The rules that TGI's chat route shares with this one."""
    if params.get("temperature") == 0:  # top_p or top_k would switch sampling back on
        params.pop("top_p", None)
        params.pop("top_k", None)
    if params.get("top_p") == 1:  # a 422
        del params["top_p"]
    if "stop" in params:  # TGI leaves the stop string in the text
        prepared.filters.append(functools.partial(StopFilter, params["stop"]))
    if "max_tokens" not in params and not server.is_at_least(3):
        params["max_tokens"], prepared.uses_default_limit = DEFAULT_MAX_TOKENS, True


def grammar_field(prepared: PreparedRequest, request: Request, server: DetectedServer) -> Json | None:
    match request.constraint:
        case JsonSchema(schema):
            fitted = fit_schema(prepared, schema, server.dialect.schemas, "properties")
            return {"type": "json", "value": fitted}
        case Regex(pattern):
            return {"type": "regex", "value": fit_regex(prepared, pattern, rust=True)}
        case Choice(options):
            return {"type": "regex", "value": alternation(options)}
        case Grammar():
            raise Unsupported(
                "TGI takes no Lark or GBNF grammar.",
                code="unsupported_grammar",
                hint='Use a schema or a Regex, or backend="local".',
            )
    return None


def _read(
    payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool, logprobs: bool
) -> tuple[Json, Token | None]:
    token = None
    if whole:
        body = validate(TGIResponse, payload)
        text, details, last = body.generated_text, body.details, True
        tokens, tops = (details.tokens or [], details.top_tokens or []) if details else ([], [])
    else:
        event = validate(TGIStreamEvent, payload)
        text, details = "" if event.token.special else event.token.text, event.details
        last = event.generated_text is not None or details is not None  # there is no [DONE]
        tokens, tops = [event.token], [event.top_tokens or []]
        if not (last and event.token.special):  # the end token is not part of the answer
            token = Token(event.token.id, text, event.token.logprob, event.token.special)
    choice: Json = {"delta": {"content": text}}
    if last:
        choice["finish_reason"] = details.finish_reason if details else "stop"
    if logprobs:
        tops += [[]] * (len(tokens) - len(tops))
        content = [
            logprob_entry(one.text, one.logprob, [(other.text, other.logprob) for other in top])
            for one, top in zip(tokens, tops, strict=False)
            if not one.special
        ]
        choice["logprobs"] = {"content": content}
    chunk: Json = {"choices": [choice]}
    if details:
        counted = headers.get("x-prompt-tokens", "")
        prompt_tokens = int(counted) if counted.isdecimal() else details.input_length
        chunk["usage"] = {"prompt_tokens": prompt_tokens, "completion_tokens": details.generated_tokens}
    return chunk, token
