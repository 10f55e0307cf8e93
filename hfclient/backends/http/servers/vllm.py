"""vLLM. It renamed its constraint fields in 0.11, and ignores the spelling that it does not know."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import fit_schema, schema_format
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import Choice, Constraint, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

SCHEMAS = SchemaSupport(
    lacks=BEYOND_GRAMMARS | {"multipleOf", "patternProperties"},
    formats=frozenset(
        {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
    ),
    plain_patterns=True,
)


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


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    wanted = structured_outputs(constraint := request.constraint)
    if isinstance(constraint, JsonSchema):
        fitted = fit_schema(prepared, constraint.schema, SCHEMAS)
        if request.task == "chat":
            prepared.body["response_format"] = schema_format(constraint.name, fitted, strict=True)
        else:
            wanted = {"json": fitted}
    if wanted and not server.is_before(0, 11):
        prepared.body["structured_outputs"] = wanted
    if not server.is_at_least(0, 11):
        prepared.body |= {f"guided_{kind}": value for kind, value in wanted.items()}


DIALECT = Dialect(
    name="vllm",
    matches=lambda model: model.get("owned_by") == "vllm",
    about_route="/version",
    top_k_off=-1,  # older versions refuse 0
    continuation={"continue_final_message": True, "add_generation_prompt": False},
    schemas=SCHEMAS,
    constrain=_constrain,
)
