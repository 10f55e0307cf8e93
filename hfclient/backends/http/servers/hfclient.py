"""`hfclient serve`. It has TGI's routes too, but OpenAI's take more settings and every constraint."""

from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.servers.openai import OpenAI, schema_format
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

# Checked here and not there, so that breaking one is an OutputInvalid, which can be asked again.
_ABILITIES = SchemaSupport(lacks=BEYOND_GRAMMARS)


class Own(OpenAI):
    name = "hfclient"
    needs_model = False
    completions_need_limit = False
    about_route = "/info"

    def may_be(self, listed: Json) -> bool:
        return listed.get("served_by") == "hfclient"

    def constrain(self, plan: Plan, request: Request, server: Server) -> None:
        match request.constraint:
            case JsonSchema(schema, name):
                plan.body["response_format"] = schema_format(name, plan.fit(schema, _ABILITIES), strict=False)
            case Regex(pattern):
                plan.body["structured_outputs"] = {"regex": pattern}
            case Choice(options):
                plan.body["structured_outputs"] = {"choice": list(options)}
            case Grammar(source):
                plan.body["structured_outputs"] = {"grammar": source}
