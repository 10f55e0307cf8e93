"""Put a request's constraint and tools into OpenAI's fields, fitted to the server's grammar engine."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hfclient.backends.http.protocols import unwrap
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.errors import Unsupported
from hfclient.structured.grammar.measures import COMPILED_SCHEMA
from hfclient.structured.regex.portable import portable_regex
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.schema.closing import arguments_schema, close_objects
from hfclient.structured.schema.references import rename_definitions
from hfclient.structured.schema.relax import SchemaSupport, relax, relax_tool, run_cached
from hfclient.structured.schema.strict import strict_schema
from hfclient.structured.schema.traversal import Schema, wrap_in_object
from hfclient.types.constraints import Choice, JsonSchema
from hfclient.types.json import Json
from hfclient.types.request import Request

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer


def list_unenforced(prepared: PreparedRequest, keywords: Iterable[str]) -> None:
    prepared.unenforced = sorted({*prepared.unenforced, *keywords})


def fit_schema(prepared: PreparedRequest, schema: Schema, support: SchemaSupport, *root_needs: str) -> Schema:
    """The schema to send. Given `root_needs`, a root that is no object or has none of them is wrapped."""
    fitted, unenforced = relax(schema, support)
    list_unenforced(prepared, unenforced)
    if root_needs and (fitted.get("type", "object") != "object" or not fitted.keys() & root_needs):
        prepared.filters.append(unwrap.ValueFilter)
        return wrap_in_object(fitted, unwrap.KEY)
    return fitted


def fit_regex(prepared: PreparedRequest, pattern: str, *, rust: bool = False) -> str:
    """A `Regex` for xgrammar or, with `rust`, for Outlines."""
    try:
        expression, exact = portable_regex(pattern, rust=rust)
    except UnsupportedPattern as error:
        raise pattern_error(error) from None
    list_unenforced(prepared, [] if exact else ["pattern"])
    return expression


def pattern_error(error: UnsupportedPattern) -> Unsupported:
    return Unsupported(f"The pattern cannot be made a grammar: {error}.", hint="Simplify it.")


def fit_tools(prepared: PreparedRequest, server: DetectedServer) -> None:
    """Replace the body's tools by fitted copies, which a dialect may then change."""
    support, body = server.dialect.schemas, prepared.body
    if not support.fits_tools:
        return
    given = json.dumps([tool["function"] for tool in body["tools"]])
    fitted = json.loads(run_cached(_fit_functions, given, support))  # all in one step, so one cap covers them
    body["tools"] = [{"type": "function", "function": function} for function, _ in fitted]
    choice = body.get("tool_choice", "auto")
    for function, unenforced in fitted:
        if choice in ("auto", "required") or (
            choice != "none" and choice["function"]["name"] == function["name"]
        ):
            list_unenforced(prepared, unenforced)


def drop_parallel_tool_calls(prepared: PreparedRequest) -> None:
    """For a server without the field. Validation still counts the calls."""
    if prepared.body.pop("parallel_tool_calls", True) is False:
        list_unenforced(prepared, ["parallel_tool_calls"])


def _fit_functions(source: str, support: SchemaSupport) -> str:
    """Each function, with the keywords that are no longer enforced."""
    fitted, length = [], 0
    for number, function in enumerate(json.loads(source)):
        parameters, unenforced = relax_tool(function["parameters"], support)
        if support.flat:
            rename_definitions(parameters, f"{number}-")
        elif function.get("strict") is True:
            close_objects(closed := arguments_schema(copy.deepcopy(parameters)))
            if strict := strict_schema(closed):
                parameters = strict
            else:  # it would be a 400
                del function["strict"]
                unenforced.append("strict")
        fitted.append(json.dumps([function | {"parameters": parameters}, unenforced], ensure_ascii=False))
        COMPILED_SCHEMA.check(length := length + len(fitted[-1]), "The list of tools")
    return f"[{','.join(fitted)}]"


def _strict_schema(source: str) -> str:
    return json.dumps(strict_schema(json.loads(source)))


def constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    """Set `response_format`, OpenAI's only field for a constraint."""
    if request.task != "chat":
        raise Unsupported(
            "OpenAI's completions route takes no response_format or grammar.",
            code="needs_chat",
            hint="Use chat().",
        )
    if isinstance(request.constraint, JsonSchema) and request.constraint.schema == {"type": "object"}:
        prepared.body["response_format"] = {"type": "json_object"}
    else:
        name, schema = constraint_as_schema(prepared, request, server)
        strict = json.loads(run_cached(_strict_schema, json.dumps(schema)))
        prepared.body["response_format"] = schema_format(name, strict or schema, strict=strict is not None)
        if strict is None and not server.dialect.schemas.flat:  # then a hosted service enforces nothing
            list_unenforced(prepared, ["strict"])


def constraint_as_schema(
    prepared: PreparedRequest, request: Request, server: DetectedServer
) -> tuple[str, Schema]:
    """A name and a schema, for a server that takes no other kind of constraint."""
    match request.constraint:
        case JsonSchema(schema, name):
            return name, fit_schema(prepared, schema, server.dialect.schemas, "type", "properties")
        case Choice(options):
            prepared.filters.append(unwrap.StringFilter)
            return "choice", wrap_in_object({"type": "string", "enum": list(options)}, unwrap.KEY)
    raise Unsupported(
        f"The {server.dialect.name} format has no field for a {type(request.constraint).__name__}.",
        code="unsupported_constraint",
        hint="Use a schema (a string field may have a pattern), name another server with dialect=, "
        'or use backend="local".',
    )


def schema_format(name: str, schema: Schema, *, strict: bool) -> Json:
    # Never `"strict": false`, which some servers take as leave to skip enforcement.
    named = {"name": name, "schema": schema, **({"strict": True} if strict else {})}
    return {"type": "json_schema", "json_schema": named}
