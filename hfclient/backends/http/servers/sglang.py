"""SGLang."""

from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.servers.openai import OpenAI, schema_format
from hfclient.backends.http.servers.vllm import ABILITIES
from hfclient.structured.regex.translation import alternation
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request


class SGLang(OpenAI):
    name = "sglang"
    about_route = "/server_info"

    def may_be(self, listed: Json) -> bool:
        return listed.get("owned_by") == "sglang"

    def continuation(self, server: Server) -> Json | None:
        return {"continue_final_message": True}

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        if plan.body.get("top_k") == 0:  # "off"
            plan.body["top_k"] = -1

    def constrain(self, plan: Plan, request: Request, server: Server) -> None:
        match request.constraint:
            case JsonSchema(schema, name):
                fitted = plan.fit(schema, ABILITIES)  # the same grammar engine as vLLM's
                plan.body["response_format"] = schema_format(name, fitted, strict=True)
            case Regex(pattern):
                plan.body["regex"] = pattern
            case Choice(options):
                plan.body["regex"] = alternation(options)
            case Grammar() as grammar:
                plan.body["ebnf"] = self.gbnf(grammar)
