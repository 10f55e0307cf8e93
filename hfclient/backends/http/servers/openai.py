"""OpenAI's format, which is also what an unknown server gets."""

from typing import ClassVar

from hfclient.backends.http import unwrap
from hfclient.backends.http.protocols.base import DEFAULT_MAX_TOKENS, Dialect, Plan, Server
from hfclient.backends.http.protocols.openai import read_chat, read_completion
from hfclient.errors import Unsupported
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.structured.schema.traversal import Schema, walk, wrap_in_object
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

_ABILITIES = SchemaSupport(
    lacks=BEYOND_GRAMMARS,
    formats=frozenset({"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}),
    plain_patterns=True,
)


class OpenAI(Dialect):
    name = "openai"
    abilities: ClassVar[SchemaSupport] = _ABILITIES
    completions_need_limit: ClassVar[bool] = True

    def encode(self, request: Request, server: Server) -> Plan:
        body: Json = {"model": server.model} if server.model is not None else {}
        body |= {**request.params, "stream": request.stream}
        if request.stream:
            body["stream_options"] = {"include_usage": True}
        if request.is_chat:
            plan = Plan("chat/completions", {**body, "messages": request.messages}, read_chat, server.model)
        else:
            top = body.pop("top_logprobs", 0)
            if body.pop("logprobs", False):
                body["logprobs"] = top or 1
            plan = Plan("completions", {**body, "prompt": request.prompt}, read_completion, server.model)
            if self.completions_need_limit and "max_tokens" not in body:
                plan.body["max_tokens"], plan.limit_is_ours = DEFAULT_MAX_TOKENS, True
        if request.continues:
            fields = self.continuation(server)
            if fields is None:
                raise Unsupported(f"this {self.name} server cannot continue a chat message.")
            plan.body |= fields
        # A pattern that mentions the tag asks for it in the answer.
        plan.splits_reasoning = (
            request.is_chat
            and not request.continues
            and not (
                isinstance(request.constraint, Regex | Choice | Grammar)
                and "think>" in repr(request.constraint)
            )
        )
        self.adapt(plan, request, server)
        if request.constraint is not None:
            self.constrain(plan, request, server)
        plan.body |= request.extra_body
        return plan

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        """Respell settings. Here they go as they are: those that OpenAI lacks are common extensions."""

    def constrain(self, plan: Plan, request: Request, server: Server) -> None:
        if not request.is_chat:
            raise Unsupported("OpenAI's completions route takes no response_format or grammar. Use chat().")
        if isinstance(request.constraint, JsonSchema) and request.constraint.schema == {"type": "object"}:
            plan.body["response_format"] = {"type": "json_object"}
        else:
            name, schema = self.schema_for(plan, request.constraint)
            plan.body["response_format"] = schema_format(name, schema, strict=_allows_strict(schema))

    def schema_for(self, plan: Plan, constraint: object) -> tuple[str, Schema]:
        """A name and a schema, for a server that takes no other kind of constraint."""
        if isinstance(constraint, JsonSchema):
            return constraint.name, plan.fit(constraint.schema, self.abilities, "type", "properties")
        if isinstance(constraint, Choice):
            plan.filters.append(unwrap.StringFilter)
            return "choice", wrap_in_object({"type": "string", "enum": list(constraint.options)}, unwrap.KEY)
        raise Unsupported(
            f"The {self.name} format has no field for a {type(constraint).__name__}. "
            "Use a schema (a string field "
            'may have a pattern), name another server with dialect=, or use backend="local".'
        )


class OpenAIService(OpenAI):
    """OpenAI's own service, whose reasoning models refuse the older name of the token limit."""

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        self.refuse(plan.body, "top_k", "min_p", "repetition_penalty", "chat_template_kwargs")
        if request.is_chat and "max_tokens" in plan.body:
            plan.body["max_completion_tokens"] = plan.body.pop("max_tokens")


def schema_format(name: str, schema: Schema, *, strict: bool) -> Json:
    # Never `"strict": false`, which some servers take as leave to skip enforcement.
    return {
        "type": "json_schema",
        "json_schema": {"name": name, "schema": schema, **({"strict": True} if strict else {})},
    }


def _allows_strict(schema: Schema) -> bool:
    """Strict mode refuses open objects and optional keys, and changing those would change the answer."""
    return all(
        node.get("additionalProperties") is False
        and set(node.get("required", ())) == set(node.get("properties", ()))
        for _, node in walk(schema)
        if node.get("type") == "object" or "properties" in node
    )
