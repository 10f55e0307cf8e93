"""`transformers serve`. It has no grammar engine, and takes most sampling settings only inside one field."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping

from hfclient.backends.http.protocols import openai
from hfclient.backends.http.protocols.base import PreparedRequest, warn_ignored
from hfclient.backends.http.protocols.constraints import list_unenforced, schema_format
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported, UsageError
from hfclient.structured.schema.relax import SchemaSupport
from hfclient.structured.schema.traversal import walk
from hfclient.structured.streaming.stops import StopFilter
from hfclient.types.constraints import Choice, JsonSchema
from hfclient.types.json import Json, objects_in
from hfclient.types.request import Request
from hfclient.types.results import Token

_NAME = "transformers"
_DEFAULT_LIMIT = 1024  # unless the model's generation config has a higher one
_CONFIG_ONLY = ("top_k", "min_p", "repetition_penalty")
_NOT_ASSERTIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_NOT_ASSERTIONS |= {"definitions", "discriminator"}


def _matches(model: Json) -> bool:
    """llama.cpp's router and its imitators have a `status` too, and name themselves as the owner."""
    if model.get("status") not in ({"value": "loaded"}, {"value": "unloaded"}):
        return False
    organisation = model["id"].partition("/")[0]
    return model.get("created") == 0 or model.get("owned_by") in (organisation, "local", "")


def _encode(request: Request, server: DetectedServer) -> PreparedRequest:
    params, extra_body = dict(request.params), dict(request.extra_body)
    config = _take_generation_config(params) | _callers_config(extra_body.pop("generation_config", None))
    if config:
        extra_body["generation_config"] = json.dumps(config)
    params.pop("top_logprobs", None)
    params.pop("reasoning_effort", None)  # it is among the template's variables
    if not params.get("logprobs"):
        params.pop("logprobs", None)
    # It would apply frequency_penalty as a repetition penalty of 1 more, which is another thing.
    warn_ignored(_NAME, params, ("logprobs", "presence_penalty", "frequency_penalty"))
    return openai.encode(dataclasses.replace(request, params=params, extra_body=extra_body), server)


def _take_generation_config(params: Json) -> Json:
    """Move the settings that only `generate` knows out of `params`."""
    config: Json = {name: params.pop(name) for name in _CONFIG_ONLY if name in params}
    if "temperature" in params:
        samples = params["temperature"] > 0
    else:
        samples = config.get("top_k") or config.get("min_p") or params.get("top_p", 1) < 1
    if samples:  # or a model whose generation config is greedy stays so
        config["do_sample"] = True
    if "logit_bias" in params:  # which the completions route ignores, and the chat route wants as floats
        biases = params.pop("logit_bias").items()
        config["sequence_bias"] = [[[int(token)], float(bias)] for token, bias in biases]
    return config


def _callers_config(given: object) -> Json:
    try:
        config = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        config = given
    if not isinstance(config, dict | None):
        raise UsageError(
            f"generation_config in extra_body must be a dict, or one as JSON, not {given!r:.100}.",
            hint="""For example, '{"num_beams": 2}'.""",
        )
    return config or {}


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    body = prepared.body
    if stops := body.pop("stop", None):
        prepared.filters.append(functools.partial(StopFilter, stops))  # it leaves the stop string in the text
        # It would also stop at a match that begins in the prompt, so those are left to the filter.
        if safe := [stop for stop in stops if not _may_begin_in(request.prompt, stop)]:
            body["stop"] = safe
    if any(message.get("tool_calls") and message.get("content") for message in body.get("messages", ())):
        warnings.warn(f"A {_NAME} server drops the text of a message that has tool calls.", stacklevel=1)
    if "tools" in body:
        _adapt_tools(prepared, request)


def _may_begin_in(prompt: str, stop: str) -> bool:
    return any(prompt.endswith(stop[:length]) for length in range(1, min(len(stop), len(prompt) + 1)))


def _adapt_tools(prepared: PreparedRequest, request: Request) -> None:
    """It ignores `tool_choice`, so the model is shown only the tools that it may call."""
    body, choice = prepared.body, request.params.get("tool_choice", "auto")
    if choice == "none":
        del body["tools"], body["tool_choice"]
        return
    if isinstance(choice, dict):
        name = choice["function"]["name"]
        body["tools"] = [tool for tool in body["tools"] if tool["function"]["name"] == name]
    if choice != "auto":
        list_unenforced(prepared, ["tool_choice"])
    if "stream_options" not in request.extra_body:  # the reader needs the usage
        prepared.reader = _CallReader(body.get("max_tokens"))


class _CallReader:
    """Ends a reply with "length" if its tokens ran out. After one whole call, the server says "tool_calls".

    Only the usage shows that a further call was cut and dropped. In a stream it follows the finish reason,
    which therefore waits for it.
    """

    def __init__(self, max_tokens: int | None) -> None:
        self._max_tokens = max_tokens or _DEFAULT_LIMIT
        self._is_waiting = False

    def __call__(
        self, payload: Json, headers: Mapping[str, str], *, whole: bool, repair: bool
    ) -> tuple[Json, Token | None]:
        chunk, token = openai.read_chat(payload, headers, whole=whole, repair=repair)
        usage = chunk.get("usage")
        if usage and self._is_waiting and not chunk.get("choices"):
            chunk["choices"] = [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]
        for choice in objects_in(chunk.get("choices")):
            if choice.get("finish_reason") != "tool_calls":
                continue
            self._is_waiting = not (usage or whole)
            if self._is_waiting:
                choice["finish_reason"] = None
            elif isinstance(usage, dict) and usage.get("completion_tokens") == self._max_tokens:
                choice["finish_reason"] = "length"
        return chunk, token


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    """Nothing is enforced, but a model that the prompt instructs may still give an answer that validates."""
    match request.constraint:
        case JsonSchema(schema, name):
            found = {keyword for _, node in walk(schema) for keyword in node} - _NOT_ASSERTIONS
            keywords = {keyword for keyword in found if not keyword.startswith("$")} or {"type"}
            if request.task == "chat":  # the other route refuses the field
                prepared.body["response_format"] = schema_format(name, schema, strict=False)
        case Choice():
            keywords = {"enum"}
        case other:
            raise Unsupported(
                f"A {_NAME} server cannot generate under a {type(other).__name__}.",
                code="unsupported_constraint",
                hint='Use backend="local", which runs the same models.',
            )
    list_unenforced(prepared, keywords)


DIALECT = Dialect(
    name=_NAME,
    matches=_matches,
    native={"chat": _encode, "completion": _encode},
    unsupported={"n": "needs_local"},
    reads_effort=lambda server: False,
    ignores_parallel_tool_calls=True,
    completions_need_limit=False,
    schemas=SchemaSupport(fits_tools=False),  # a tool's schema only goes into the prompt
    adapt=_adapt,
    constrain=_constrain,
    embed=None,
    rerank=None,
)
