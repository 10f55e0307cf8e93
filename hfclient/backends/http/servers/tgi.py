"""Text Generation Inference. Prompts take its own route, because its /v1/completions drops grammars."""

import math
from collections.abc import Mapping

from hfclient.backends.http.protocols import counting, tgi
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported
from hfclient.structured.regex.portable import string_pattern
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.schema.relax import SchemaSupport
from hfclient.structured.schema.traversal import Schema
from hfclient.types.json import Json
from hfclient.types.request import Request

# TGI compiles a schema to a regex, with Outlines, which cannot bound a number. These are sent all the same.
_IGNORED = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_FORMATS = frozenset({"date", "time", "date-time", "uuid"})


def _adjust(node: Schema) -> list[str]:
    loosened = [key for key in _IGNORED if key in node]
    if "properties" in node:
        loosened += [key for key in ("minProperties", "maxProperties") if key in node]
    if "prefixItems" in node and "items" in node:  # it would write the first items and no more
        node["items"] = {"anyOf": [*node.pop("prefixItems"), node["items"]]}
        loosened.append("prefixItems")
    if node.get("format") in ("date", "date-time"):  # every month has 31 days
        loosened.append("format")
    if "format" in node and "pattern" in node:  # it reads only one of lengths, a pattern and a format
        del node["format"]
        loosened.append("format")
    if "format" in node or "pattern" in node:
        lengths: Schema = {key: node.pop(key) for key in ("minLength", "maxLength") if key in node}
        loosened += _adjust_pattern(node, lengths) if "pattern" in node else lengths
    return loosened


def _adjust_pattern(node: Schema, lengths: Mapping[str, int]) -> list[str]:
    """It puts the pattern between quotes as it is."""
    low, high = lengths.get("minLength", 0), lengths.get("maxLength", math.inf)
    try:
        found = string_pattern(node.pop("pattern"), low, high, brief=True)
    except UnsupportedPattern:
        return ["pattern", *lengths]
    node["pattern"] = found.escaped or found.decoded
    return found.loosened


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    body = prepared.body
    body.setdefault("model", "tgi")  # its name for whatever is loaded
    body.pop("parallel_tool_calls", None)  # its grammar has room for one call
    tgi.adapt_sampling(prepared, body, server)
    if body.get("temperature") == 0 and server.is_before(2, 0, 2):
        body["temperature"] = 0.01  # 0 is a 422 there
    # It loses an assistant's calls if the message has content too.
    body["messages"] = [
        {key: value for key, value in message.items() if key != "content" or "tool_calls" not in message}
        for message in body["messages"]
    ]
    if "tools" in body:
        if request.constraint is not None:
            raise Unsupported(
                "TGI takes tools or a response_format, not both.",
                code="unsupported_tools",
                hint="Make two calls.",
            )
        body["tools"] = [_tool(tool["function"]) for tool in body["tools"]]


def _tool(function: Json) -> Json:
    """Its published schema calls the parameters `arguments`, which every version reads."""
    renamed = {"arguments" if key == "parameters" else key: value for key, value in function.items()}
    return {"type": "function", "function": renamed}


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    if server.is_before(2, 1):
        raise Unsupported(
            f"TGI {server.version} ignores a chat's response_format.",
            code="needs_text_generation",
            hint="Use text_generation().",
        )
    prepared.body["response_format"] = tgi.grammar_field(prepared, request, server)


DIALECT = Dialect(
    name="tgi",
    matches=lambda model: not model or model.get("owned_by") == model["id"],  # there is no list before 2.3
    about_route="/info",
    confirms=lambda model, about: (
        about.get("router") == "text-generation-router"
        or "max_total_tokens" in about
        or model.get("created") == 0
    ),
    needs_model=False,
    native={"completion": tgi.encode},
    unsupported=dict.fromkeys(("top_k", "repetition_penalty"), "needs_text_generation") | tgi.UNSUPPORTED,
    continuation={},
    continuation_since=(3,),
    schemas=SchemaSupport(
        lacks=frozenset({"propertyNames"}),
        formats=_FORMATS,
        flat=True,
        adjust=_adjust,
        keeps_tool_definitions=False,
    ),
    adapt=_adapt,
    constrain=_constrain,
    embed=None,
    rerank=None,
    count=counting.count_tgi,
)
