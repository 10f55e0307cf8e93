"""vLLM. It renamed its constraint fields in 0.11, and ignores the spelling that it does not know."""

import functools

from hfclient.backends.http.protocols import counting, retrieval
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import fit_regex, schema_format
from hfclient.backends.http.servers import xgrammar
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.structured.streaming.stops import StopFilter
from hfclient.types.constraints import Choice, Constraint, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

_MAX_STOPS = 4
_GREEDY_BELOW = 1e-5
_TRUNCATION = {"truncate_prompt_tokens": -1, "truncation_side": "right"}  # -1 is the model's own limit


def structured_outputs(constraint: Constraint | None) -> Json:
    """vLLM's field for a constraint that is not a schema."""
    match constraint:
        case Regex(pattern):
            return {"regex": pattern}
        case Choice(options):
            return {"choice": list(options)}
        case Grammar(source):
            return {"grammar": source}
    return {}


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    body = prepared.body
    if len(stops := body.get("stop", ())) > _MAX_STOPS:
        # The filter must see a stop string of the server's too, since another may end inside it.
        body |= {"stop": stops[:_MAX_STOPS], "include_stop_str_in_output": True}
        prepared.filters.append(functools.partial(StopFilter, stops))
    if body.get("n", 1) > 1 and body.get("temperature", 1) < _GREEDY_BELOW:  # it refuses that, and not this
        body |= {"temperature": 1, "top_k": 1}
    xgrammar.enforce_tools(body.get("tools", []))


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    wanted = structured_outputs(constraint := request.constraint)
    if isinstance(constraint, JsonSchema):
        fitted = xgrammar.fit_schema(prepared, constraint.schema, server.dialect.schemas)
        if request.task == "chat":
            prepared.body["response_format"] = schema_format(constraint.name, fitted, strict=True)
        else:
            wanted = {"json": fitted}
    elif isinstance(constraint, Regex):
        wanted = {"regex": fit_regex(prepared, constraint.pattern)}
    elif isinstance(constraint, Grammar) and not constraint.is_lark:
        wanted = {"grammar": server.gbnf(constraint)}
    if wanted and not server.is_before(0, 11):
        prepared.body["structured_outputs"] = wanted
    if not server.is_at_least(0, 11):
        prepared.body |= {f"guided_{kind}": value for kind, value in wanted.items()}


def _pass_effort_to_template(body: Json) -> None:
    """Its chat route does this itself, and /tokenize does not."""
    if effort := body.get("reasoning_effort"):
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        body["chat_template_kwargs"] = variables | body.get("chat_template_kwargs", {})


DIALECT = Dialect(
    name="vllm",
    matches=lambda model: model.get("owned_by") == "vllm",
    about_route="/version",
    top_k_off=-1,  # older versions refuse 0
    # Older versions may not switch thinking by it. With a Mistral tokenizer, variables are refused.
    reads_effort=lambda server: server.is_at_least(0, 33),
    continuation={"continue_final_message": True, "add_generation_prompt": False},
    schemas=xgrammar.SCHEMAS,
    adapt=_adapt,
    constrain=_constrain,
    embed=functools.partial(retrieval.embed_openai, truncation=_TRUNCATION),
    rerank=functools.partial(retrieval.rerank, truncation=_TRUNCATION),
    count=functools.partial(counting.count_vllm, adapt=_pass_effort_to_template),
)
