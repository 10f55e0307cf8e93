"""SGLang."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import fit_schema, schema_format
from hfclient.backends.http.servers import vllm
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.structured.regex.translation import alternation
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.request import Request


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    match request.constraint:
        case JsonSchema(schema, name):
            fitted = fit_schema(prepared, schema, server.dialect.schemas)
            prepared.body["response_format"] = schema_format(name, fitted, strict=True)
        case Regex(pattern):
            prepared.body["regex"] = pattern
        case Choice(options):
            prepared.body["regex"] = alternation(options)
        case Grammar() as grammar:
            prepared.body["ebnf"] = server.gbnf(grammar)


DIALECT = Dialect(
    name="sglang",
    matches=lambda model: model.get("owned_by") == "sglang",
    about_route="/server_info",
    top_k_off=-1,
    continuation={"continue_final_message": True},
    schemas=vllm.SCHEMAS,  # both use xgrammar
    constrain=_constrain,
)
