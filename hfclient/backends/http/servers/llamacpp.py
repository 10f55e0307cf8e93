"""llama.cpp's server. It generates free text when a grammar fails to build, so ours must build."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import fit_schema, schema_format
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported
from hfclient.structured.regex.translation import UnsupportedPattern, alternation, translate
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.structured.schema.traversal import Schema
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.request import Request

_MAX_REPEAT = 1000  # llama.cpp unrolls counts, and refuses large ones
_MAX_BOUND = 10**15  # it writes at most 16 digits, and refuses bounds near 2**63
_RANDOM_SEED = 2**32 - 1
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


def _adjust(node: Schema) -> list[str]:
    loosened = [key for key in _COUNTS if node.get(key, 0) > _MAX_REPEAT]
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    whole = "integer" in kinds and "number" not in kinds
    loosened += [key for key in _BOUNDS if key in node and not (whole and abs(node[key]) < _MAX_BOUND)]
    if "pattern" in node or "format" in node:  # either takes the place of the lengths
        loosened += [key for key in _COUNTS[:2] if key in node and key not in loosened]
    for key in loosened:
        del node[key]
    if "pattern" in node:
        try:
            expression, exact = translate(node["pattern"], search=True, raw_json=True, most=_MAX_REPEAT)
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


SCHEMAS = SchemaSupport(
    lacks=BEYOND_GRAMMARS | {"multipleOf", "minProperties", "maxProperties"},
    formats=frozenset({"date", "time", "date-time", "uuid"}),
    adjust=_adjust,
)


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    body = prepared.body
    if "seed" in body:
        body["seed"] %= _RANDOM_SEED
    if isinstance(named := body.get("tool_choice"), dict):  # it reads only "auto", "none" and "required"
        body["tools"] = [
            tool for tool in body["tools"] if tool["function"]["name"] == named["function"]["name"]
        ]
        body["tool_choice"] = "required"


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    match constraint := request.constraint:
        case JsonSchema(schema, name) if request.task == "chat":
            fitted = fit_schema(prepared, schema, SCHEMAS)
            prepared.body["response_format"] = schema_format(name, fitted, strict=True)
        case JsonSchema(schema):
            prepared.body["json_schema"] = fit_schema(prepared, schema, SCHEMAS)
        case Grammar():
            prepared.body["grammar"] = server.gbnf(constraint)
        case Regex() | Choice():
            pattern = constraint.pattern if isinstance(constraint, Regex) else alternation(constraint.options)
            try:
                expression, exact = translate(pattern, most=_MAX_REPEAT)
            except UnsupportedPattern as error:
                raise Unsupported(
                    f"The pattern cannot be made a grammar: {error}.", hint="Simplify it."
                ) from None
            prepared.body["grammar"] = "root ::= " + (expression or '""')
            prepared.unenforced = [] if exact else ["pattern"]


DIALECT = Dialect(
    name="llamacpp",
    matches=lambda model: model.get("owned_by") == "llamacpp",
    about_route="/props",
    version_key="build_info",
    needs_model=False,
    completions_need_limit=False,
    renamed={"repetition_penalty": "repeat_penalty"},
    continuation={"continue_final_message": True, "add_generation_prompt": False},
    schemas=SCHEMAS,
    adapt=_adapt,
    constrain=_constrain,
)
