"""`hfclient serve`. It has TGI's routes too, but OpenAI's take more settings and every constraint."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import fit_schema, schema_format
from hfclient.backends.http.servers import vllm
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import JsonSchema
from hfclient.types.request import Request

# Checked by this client and not by the server, so that breaking one is an OutputInvalid, to be retried.
_SCHEMAS = SchemaSupport(lacks=BEYOND_GRAMMARS, fits_tools=False)


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    if isinstance(constraint := request.constraint, JsonSchema):
        fitted = fit_schema(prepared, constraint.schema, _SCHEMAS)
        prepared.body["response_format"] = schema_format(constraint.name, fitted, strict=False)
    else:
        prepared.body["structured_outputs"] = vllm.structured_outputs(constraint)


DIALECT = Dialect(
    name="hfclient",
    matches=lambda model: model.get("served_by") == "hfclient",
    about_route="/info",
    needs_model=False,
    completions_need_limit=False,
    schemas=_SCHEMAS,
    constrain=_constrain,
)
