"""SGLang."""

import dataclasses
import warnings

from hfclient.backends.http.protocols import counting
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import fit_regex, schema_format
from hfclient.backends.http.protocols.text_calls import TextCallReader
from hfclient.backends.http.servers import xgrammar
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.structured.regex.portable import portable_choice
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.request import Request


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    body = prepared.body
    is_greedy = body.get("temperature") == 0 or body.get("top_k") == 1
    if "seed" in body and not is_greedy and not server.about.get("enable_deterministic_inference"):
        message = "An SGLang server ignores seed unless it was started with --enable-deterministic-inference."
        warnings.warn(message, stacklevel=1)
    xgrammar.enforce_tools(body.get("tools", []))
    if body.get("tool_choice", "auto") not in ("auto", "none"):
        prepared.reader = TextCallReader()
    if isinstance(body.get("tool_choice"), dict):  # or it may repeat the call until it is cut
        body["parallel_tool_calls"] = False


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    match request.constraint:
        case JsonSchema(schema, name):
            fitted = xgrammar.fit_schema(prepared, schema, server.dialect.schemas)
            prepared.body["response_format"] = schema_format(name, fitted, strict=True)
        case Regex(pattern):
            prepared.body["regex"] = fit_regex(prepared, pattern)
        case Choice(options):
            prepared.body["regex"] = portable_choice(options)
        case Grammar() as grammar:
            prepared.body["ebnf"] = server.gbnf(grammar)


DIALECT = Dialect(
    name="sglang",
    matches=lambda model: model.get("owned_by") == "sglang",
    about_route="/server_info",
    top_k_off=-1,
    reads_effort=lambda server: False,  # older versions do not switch thinking by it
    continuation={"continue_final_message": True},
    # It puts a named tool's schema inside another, where its references find nothing.
    schemas=dataclasses.replace(xgrammar.SCHEMAS, keeps_tool_definitions=False),
    adapt=_adapt,
    constrain=_constrain,
    count=counting.count_vllm,
)
