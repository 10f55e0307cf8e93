"""Put a request's constraint and tools into OpenAI's fields, fitted to the server's grammar engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hfclient.backends.http.protocols import unwrap
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.errors import Unsupported
from hfclient.structured.schema.relax import SchemaSupport, relax
from hfclient.structured.schema.traversal import Schema, walk, wrap_in_object
from hfclient.types.constraints import Choice, JsonSchema
from hfclient.types.json import Json
from hfclient.types.request import Request

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer


def fit_schema(prepared: PreparedRequest, schema: Schema, support: SchemaSupport, *root_needs: str) -> Schema:
    """The schema to send. Given `root_needs`, a root that is no object or has none of them is wrapped."""
    fitted, prepared.unenforced = relax(schema, support)
    if root_needs and (fitted.get("type", "object") != "object" or not fitted.keys() & root_needs):
        prepared.filters.append(unwrap.ValueFilter)
        return wrap_in_object(fitted, unwrap.KEY)
    return fitted


def fit_tools(prepared: PreparedRequest, server: DetectedServer) -> None:
    pass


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
        prepared.body["response_format"] = schema_format(name, schema, strict=_allows_strict(schema))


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


def _allows_strict(schema: Schema) -> bool:
    """Strict mode refuses open objects and optional keys, and changing those would change the answer."""
    return all(
        node.get("additionalProperties") is False
        and set(node.get("required", ())) == set(node.get("properties", ()))
        for _, node in walk(schema)
        if node.get("type") == "object" or "properties" in node
    )
