"""vLLM. It renamed its constraint fields in 0.11, and ignores the spelling that it does not know."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.openai import schema_format
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

SCHEMAS = SchemaSupport(
    lacks=BEYOND_GRAMMARS | {"multipleOf", "patternProperties"},
    formats=frozenset(
        {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
    ),
    plain_patterns=True,
)


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    wanted: Json = {}
    match request.constraint:
        case JsonSchema(schema, name) if request.task == "chat":
            prepared.body["response_format"] = schema_format(
                name, prepared.fit_schema(schema, SCHEMAS), strict=True
            )
        case JsonSchema(schema):
            wanted["json"] = prepared.fit_schema(schema, SCHEMAS)
        case Regex(pattern):
            wanted["regex"] = pattern
        case Choice(options):
            wanted["choice"] = list(options)
        case Grammar(source):
            wanted["grammar"] = source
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
