"""llama.cpp's server. It generates free text when a grammar fails to build, so ours must build."""

from hfclient.backends.http.protocols.base import Plan, Server
from hfclient.backends.http.servers.openai import OpenAI, schema_format
from hfclient.errors import Unsupported
from hfclient.structured.regex.translation import UnsupportedPattern, alternation, translate
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.structured.schema.traversal import Schema
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.json import Json
from hfclient.types.request import Request

_LONGEST_REPEAT = 1000  # it unrolls counts, and refuses large ones
_LARGEST_BOUND = 10**15  # it writes at most 16 digits, and refuses bounds near 2**63
_RANDOM_SEED = 2**32 - 1
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def _adjust(node: Schema) -> list[str]:
    loosened = [key for key in _COUNTS if node.get(key, 0) > _LONGEST_REPEAT]
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    whole = "integer" in kinds and "number" not in kinds
    loosened += [key for key in _BOUNDS if key in node and not (whole and abs(node[key]) < _LARGEST_BOUND)]
    if "pattern" in node or "format" in node:  # either takes the place of the lengths
        loosened += [key for key in _COUNTS[:2] if key in node and key not in loosened]
    for key in loosened:
        del node[key]
    if "pattern" in node:
        try:
            expression, exact = translate(node["pattern"], search=True, raw_json=True, most=_LONGEST_REPEAT)
            node["pattern"] = f"^{expression}$"
        except UnsupportedPattern:
            exact = False
            del node["pattern"]
        loosened += [] if exact else ["pattern"]
    return loosened + _adjust_members(node)


def _adjust_members(node: Schema) -> list[str]:
    """It refuses `true` and `false` as schemas, and knows no patterns for keys."""
    if "properties" in node:
        node["properties"] = {
            name: {} if one is True else one for name, one in node["properties"].items() if one is not False
        }
    if isinstance(node.get("items"), bool):
        if not node.pop("items") and "prefixItems" not in node:
            node["maxItems"] = 0
        if "prefixItems" not in node:
            node["items"] = {}
    if "patternProperties" not in node:
        return []
    values = [one for one in node.pop("patternProperties").values() if isinstance(one, dict)]
    if values and not node.get("additionalProperties"):
        node["additionalProperties"] = {"anyOf": values}
    return ["patternProperties"]


ABILITIES = SchemaSupport(
    lacks=BEYOND_GRAMMARS | {"multipleOf", "minProperties", "maxProperties"},
    formats=frozenset({"date", "time", "date-time", "uuid"}),
    adjust=_adjust,
)


class LlamaCpp(OpenAI):
    name = "llamacpp"
    needs_model = False
    completions_need_limit = False
    about_route = "/props"
    version_key = "build_info"

    def may_be(self, listed: Json) -> bool:
        return listed.get("owned_by") == "llamacpp"

    def continuation(self, server: Server) -> Json | None:
        return {"continue_final_message": True, "add_generation_prompt": False}

    def adapt(self, plan: Plan, request: Request, server: Server) -> None:
        if "seed" in plan.body:
            plan.body["seed"] %= _RANDOM_SEED
        if "repetition_penalty" in plan.body:
            plan.body["repeat_penalty"] = plan.body.pop("repetition_penalty")
        if isinstance(named := plan.body.get("tool_choice"), dict):  # it reads only the three words
            wanted = named["function"]["name"]
            plan.body["tools"] = [tool for tool in plan.body["tools"] if tool["function"]["name"] == wanted]
            plan.body["tool_choice"] = "required"

    def constrain(self, plan: Plan, request: Request, server: Server) -> None:
        constraint = request.constraint
        if isinstance(constraint, JsonSchema):
            schema = plan.fit(constraint.schema, ABILITIES)
            if request.is_chat:
                plan.body["response_format"] = schema_format(constraint.name, schema, strict=True)
            else:
                plan.body["json_schema"] = schema
        elif isinstance(constraint, Grammar):
            plan.body["grammar"] = self.gbnf(constraint)
        elif isinstance(constraint, Regex | Choice):
            pattern = constraint.pattern if isinstance(constraint, Regex) else alternation(constraint.options)
            try:
                expression, exact = translate(pattern, most=_LONGEST_REPEAT)
            except UnsupportedPattern as error:
                raise Unsupported(f"The pattern cannot be made a grammar: {error}. Simplify it.") from None
            plan.body["grammar"] = "root ::= " + (expression or '""')
            plan.unenforced = [] if exact else ["pattern"]
