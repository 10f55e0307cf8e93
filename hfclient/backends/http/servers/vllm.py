"""vLLM. It renamed its constraint fields in 0.11, and ignores the spelling that it does not know."""

from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.servers.openai import OpenAI, schema_format
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

ABILITIES = SchemaSupport(
    lacks=BEYOND_GRAMMARS | {"multipleOf", "patternProperties"},
    formats=frozenset(
        {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
    ),
    plain_patterns=True,
)


class VLLM(OpenAI):
    name = "vllm"
    about_route = "/version"

    def may_be(self, listed: Json) -> bool:
        return listed.get("owned_by") == "vllm"

    def continuation(self, server: Server) -> Json | None:
        return {"continue_final_message": True, "add_generation_prompt": False}

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        if plan.body.get("top_k") == 0:  # "off", which older versions spell only this way
            plan.body["top_k"] = -1

    def constrain(self, plan: Plan, request: Request, server: Server) -> None:
        wanted: Json = {}
        match request.constraint:
            case JsonSchema(schema, name):
                wanted["json"] = plan.fit(schema, ABILITIES)
                if request.is_chat:
                    plan.body["response_format"] = schema_format(name, wanted.pop("json"), strict=True)
            case Regex(pattern):
                wanted["regex"] = pattern
            case Choice(options):
                wanted["choice"] = list(options)
            case Grammar(source):
                wanted["grammar"] = source
        if wanted and not server.is_before(0, 11):
            plan.body["structured_outputs"] = wanted
        if not server.is_at_least(0, 11):
            plan.body |= {f"guided_{kind}": value for kind, value in wanted.items()}
