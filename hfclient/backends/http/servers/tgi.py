"""Text Generation Inference: OpenAI's route for chat, and its own for prompts (the other drops grammars)."""

import functools

from hfclient.backends.http.protocols.base import DEFAULT_MAX_TOKENS, Plan, Server
from hfclient.backends.http.protocols.tgi import read_native
from hfclient.backends.http.servers.openai import OpenAI
from hfclient.errors import Unsupported
from hfclient.structured.regex.translation import alternation
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.structured.schema.traversal import Schema
from hfclient.structured.streaming.stops import StopFilter
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

# It compiles a schema to a regex, which says nothing of a number's size. They are sent all the same.
_IGNORED = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


def _adjust(node: Schema) -> list[str]:
    return [key for key in _IGNORED if key in node]


_ABILITIES = SchemaSupport(
    lacks=BEYOND_GRAMMARS,
    formats=frozenset({"date", "time", "date-time", "uuid"}),
    plain_patterns=True,
    adjust=_adjust,
)


class TGI(OpenAI):
    name = "tgi"
    needs_model = False
    about_route = "/info"

    def may_be(self, listed: Json) -> bool:
        return not listed or listed.get("owned_by") == listed["id"]  # there is no list before 2.3

    def confirms(self, listed: Json, about: Json) -> bool:
        return (
            about.get("router") == "text-generation-router"
            or "max_total_tokens" in about
            or listed.get("created") == 0
        )

    def encode(self, request: Request, server: Server) -> Plan:
        if request.is_chat:
            return super().encode(request, server)
        if request.constraint is not None and server.is_before(1, 4, 1):
            raise Unsupported(f'TGI {server.version} ignores grammars. Upgrade it, or use backend="local".')
        parameters: Json = dict(request.params)
        reader = functools.partial(read_native, logprobs=bool(parameters.pop("logprobs", False)))
        path = "/generate_stream" if request.stream else "/generate"
        plan = Plan(
            path, {"inputs": request.prompt, "parameters": parameters}, reader, server.model, native=True
        )
        self._settle(plan, parameters, server)
        parameters["max_new_tokens"] = parameters.pop("max_tokens", None)
        parameters["top_n_tokens"] = parameters.pop("top_logprobs", None) or None
        parameters["top_k"] = parameters.get("top_k") or None
        if "temperature" in parameters:
            parameters["do_sample"] = parameters["temperature"] > 0
            parameters["temperature"] = parameters["temperature"] or None
        parameters |= {"grammar": _grammar(plan, request), "details": True, "return_full_text": False}
        plan.body["parameters"] = {
            name: value for name, value in ({**parameters, **request.extra_body}).items() if value is not None
        }
        return plan

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        plan.body.setdefault("model", "tgi")  # its name for whatever is loaded
        self.refuse(plan.body, "top_k", "repetition_penalty", way_out="use text_generation()")
        self._settle(plan, plan.body, server)
        if plan.body.get("temperature") == 0 and server.is_before(2, 0, 2):
            plan.body["temperature"] = 0.01  # 0 is a 422 there
        # It loses an assistant's calls if the message has content too.
        plan.body["messages"] = [
            {key: value for key, value in message.items() if key != "content" or "tool_calls" not in message}
            for message in plan.body["messages"]
        ]
        if "tools" in plan.body:
            if request.constraint is not None:
                raise Unsupported("TGI takes tools or a response_format, not both. Make two calls.")
            plan.body["tools"] = [_tool(tool["function"]) for tool in plan.body["tools"]]

    def continuation(self, server: Server) -> Json | None:
        return {} if server.is_at_least(3) else None

    def constrain(self, plan: Plan, request: Request, server: Server) -> None:
        if server.is_before(2, 1):
            raise Unsupported(
                f"TGI {server.version} ignores a chat's response_format. Use text_generation()."
            )
        plan.body["response_format"] = _grammar(plan, request)

    def _settle(self, plan: Plan, params: Json, server: Server) -> None:
        """What both routes have in common."""
        # It turns presence_penalty into a repetition penalty of 2 more, which is another thing.
        self.refuse(params, "n", "min_p", "presence_penalty", "logit_bias", "chat_template_kwargs")
        if params.get("temperature") == 0:  # either would switch sampling back on
            params.pop("top_p", None)
            params.pop("top_k", None)
        if params.get("top_p") == 1:  # a 422
            del params["top_p"]
        if "stop" in params:  # it leaves the stop string in the text
            plan.filters.append(functools.partial(StopFilter, params["stop"]))
        if "max_tokens" not in params and not server.is_at_least(3):
            params["max_tokens"], plan.limit_is_ours = DEFAULT_MAX_TOKENS, True


def _grammar(plan: Plan, request: Request) -> Json | None:
    match request.constraint:
        case JsonSchema(schema):
            return {"type": "json", "value": plan.fit(schema, _ABILITIES, "properties")}
        case Regex(pattern):
            return {"type": "regex", "value": pattern}
        case Choice(options):
            return {"type": "regex", "value": alternation(options)}
        case Grammar():
            raise Unsupported(
                'TGI takes no Lark or GBNF grammar. Use a schema or a Regex, or backend="local".'
            )
    return None


def _tool(function: Json) -> Json:
    """Its published schema calls the parameters `arguments`, which every version reads."""
    renamed = {"arguments" if key == "parameters" else key: value for key, value in function.items()}
    return {"type": "function", "function": renamed}
