"""Hugging Face's serverless router, which passes OpenAI's format on to a provider."""

from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.servers.openai import OpenAI
from hfclient.errors import Unsupported
from hfclient.types.json import Json
from hfclient.types.request import Request

_COMPLETIONS_PROVIDER = "featherless-ai"
_POLICIES = ("", "fastest", "cheapest", "preferred")


class Router(OpenAI):
    name = "router"

    def may_be(self, listed: Json) -> bool:
        return "providers" in listed

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        if request.is_chat:
            return
        model, _, provider = (server.model or "").partition(":")

        def unavailable() -> Plan:
            raise Unsupported(
                f"The router has no plain text generation for {server.model}: only {_COMPLETIONS_PROVIDER} "
                "offers it, and only for its own models. Use chat(), or a dedicated endpoint."
            )

        plan.otherwise = unavailable
        if provider not in (*_POLICIES, _COMPLETIONS_PROVIDER):
            unavailable()
        plan.path, plan.body["model"] = f"/{_COMPLETIONS_PROVIDER}/v1/completions", model
