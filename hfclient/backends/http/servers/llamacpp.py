"""llama.cpp's server. It generates free text when a grammar fails to build, so ours must build."""

import functools
import json
import math
import re

from hfclient.backends.http.protocols import counting
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import (
    fit_schema,
    list_unenforced,
    pattern_error,
    schema_format,
)
from hfclient.backends.http.servers import llamacpp_retrieval
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.structured.effort import warn_no_levels
from hfclient.structured.grammar.gbnf.syntax import tokenize
from hfclient.structured.grammar.gbnf.writing import choice_grammar, normalise
from hfclient.structured.regex.portable import gbnf_string
from hfclient.structured.regex.translation import TRANSLATED_PATTERN, UnsupportedPattern, translate
from hfclient.structured.schema.relax import SchemaSupport
from hfclient.structured.schema.strings import fit_string
from hfclient.structured.schema.traversal import Schema
from hfclient.types.constraints import Choice, Grammar, JsonSchema, Regex
from hfclient.types.request import Request

_MAX_REPEAT = 1000  # llama.cpp unrolls counts, and refuses large ones
_MAX_BOUND = 10**15  # it writes at most 16 digits, and refuses bounds near 2**63
_MAX_INTEGER = 10**16 - 1
_MAX_OPTIONAL_ITEMS = 64
_RANDOM_SEED = 2**32 - 1
_FORMATS = {"date", "time", "date-time", "uuid"}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_TYPES = ("string", "number", "boolean", "object", "array", "null")
# Only a count in braces gives its group a rule of its own, which keeps it under the limit on unrolling.
_AS_PATTERN = {"*": "{0,}", "+": "{1,}", "?": "{0,1}", '""': "()"}
_UNFIT_FOR_CLASS = re.compile(r'[^ -~]|["\\\]^]|\A\*\Z')  # and `*` is its own name for other keys
# A rule is named after its property, and these would take the place of its own rules, `root` for one.
_TAKEN_NAME = re.compile(r"|(integral|decimal)[^A-Za-z0-9]+part")
_READS_LEVEL = re.compile(r"reasoning_(effort|strength)")
_READS_SWITCH = re.compile(r"enable_thinking|(?<![.\w])thinking is (not )?(un)?defined")


def _adjust(node: Schema, *, brief: bool) -> list[str]:
    loosened = [key for key in _COUNTS if node.get(key, 0) > _MAX_REPEAT]
    is_whole = node.get("type") == "integer"
    loosened += [key for key in BOUNDS if key in node and not (is_whole and abs(node[key]) < _MAX_BOUND)]
    for key in loosened:
        del node[key]
    for key in ("default", "examples"):
        if '"$ref"' in json.dumps(node.get(key)):  # it follows a `$ref` in data too
            del node[key]
    match node.get("type"):
        case None if not node.keys() & {"anyOf", "$ref"}:  # it takes `{}` for an object
            node |= _any_value()
        case "integer":
            loosened += _adjust_integer(node)
        case "string" if "pattern" in node or "format" in node:
            loosened += fit_string(
                node, functools.partial(_write_pattern, brief=brief), _FORMATS, brief=brief
            )
        case "array" if "prefixItems" in node:
            loosened += _adjust_tuple(node)
        case "array":
            node.setdefault("items", _any_value())  # without them it ignores the counts
        case "object":
            loosened += _adjust_object(node)
            if not brief and any(map(_TAKEN_NAME.fullmatch, node.get("properties", ()))):
                own = {key: node.pop(key) for key in list(node) if key not in ("type", "$defs")}
                node["anyOf"] = [{"type": "object", **own}]  # which puts a prefix on its rules' names
    return loosened


def _any_value() -> Schema:
    return {"anyOf": [{"type": name} for name in _TYPES]}


def _adjust_integer(node: Schema) -> list[str]:
    """A lone bound away from zero gives a wrong range: a minimum of 100 admits 10. Two give a right one."""
    low = max(node.get("minimum", -math.inf), node.get("exclusiveMinimum", -math.inf) + 1)
    high = min(node.get("maximum", math.inf), node.get("exclusiveMaximum", math.inf) - 1)
    if low > 9 and high == math.inf:
        node["maximum"] = _MAX_INTEGER
    if high < 0 and low == -math.inf:
        node["minimum"] = -_MAX_INTEGER
    is_rounded = any(not -(2**63) <= value < 2**64 for value in node.get("enum", ()))
    return ["enum"] if is_rounded else []


def _adjust_object(node: Schema) -> list[str]:
    loosened = []
    if node.get("additionalProperties") is False:
        node.setdefault("properties", {})
    if "$ref" in node.get("properties", ()):  # it would take the whole of `properties` for a reference
        del node["properties"]["$ref"]
        node["additionalProperties"] = True
        loosened += ["additionalProperties", "properties"]
        if "$ref" in node.get("required", ()):
            node["required"].remove("$ref")
            loosened.append("required")
    # To tell other keys from the listed ones, it puts each byte of their names in a class, unescaped.
    if any(map(_UNFIT_FOR_CLASS.search, node.get("properties", ()))):
        node["additionalProperties"] = False
    return loosened


def _write_pattern(pattern: str, low: int, high: float, *, brief: bool) -> tuple[Schema, list[str]]:
    expression, loosened = gbnf_string(pattern, low, high, _MAX_REPEAT, brief=brief)
    try:
        return {"pattern": f"^{_buildable(expression)}$"}, loosened
    except UsageError as error:
        raise UnsupportedPattern(str(error)) from None


def _buildable(expression: str) -> str:
    """The pattern with the repairs that a grammar gets. `(a*)*`, for one, crashes Ollama."""
    lines = normalise("root ::= " + (expression or '""')).split("\n")
    rules = {line.partition(" ")[0]: tokenize(line)[1:] for line in lines}

    @functools.cache
    def inline(name: str) -> str:
        check_time()
        parts = [f"({inline(text)})" if kind == "name" else text for kind, text in rules[name]]
        TRANSLATED_PATTERN.check(sum(map(len, parts)), "The pattern")
        return "".join(_AS_PATTERN.get(part, part) for part in parts)

    return inline("root")


def _adjust_tuple(node: Schema) -> list[str]:
    """It writes all of `prefixItems`, and no further item."""
    prefix, low = node.pop("prefixItems"), node.get("minItems", 0)
    if "items" in node:
        node["items"] = {"anyOf": [*prefix, node["items"]]}
        return ["prefixItems"]
    if low == len(prefix):
        node["prefixItems"] = prefix
        return []
    if len(prefix) - low > _MAX_OPTIONAL_ITEMS:  # each length would repeat all the items before it
        node["items"] = {"anyOf": prefix}
        return ["prefixItems"]
    del node["type"], node["maxItems"]
    node.pop("minItems", None)
    node["anyOf"] = [{"type": "array", "prefixItems": prefix[:size]} for size in range(low, len(prefix) + 1)]
    return []


SCHEMAS = SchemaSupport(
    lacks=frozenset({"multipleOf", "minProperties", "maxProperties", "propertyNames"}),
    flat=True,
    adjust=functools.partial(_adjust, brief=False),
    adjust_tool=functools.partial(_adjust, brief=True),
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
    _check_effort(request.params.get("reasoning_effort", "none"), server.about.get("chat_template"))


def _check_effort(effort: str, template: object) -> None:
    """It shows its template, unless it routes to several models."""
    if effort != "none" and isinstance(template, str) and not _READS_LEVEL.search(template):
        warn_no_levels(effort, has_switch=bool(_READS_SWITCH.search(template)))


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    match constraint := request.constraint:
        case JsonSchema(schema, name) if request.task == "chat":
            fitted = fit_schema(prepared, schema, server.dialect.schemas)
            prepared.body["response_format"] = schema_format(name, fitted, strict=True)
        case JsonSchema(schema):
            prepared.body["json_schema"] = fit_schema(prepared, schema, server.dialect.schemas)
        case Grammar():
            prepared.body["grammar"] = server.gbnf(constraint)
        case Choice(options):
            prepared.body["grammar"] = choice_grammar(options)
        case Regex(pattern):
            try:
                expression, exact = translate(pattern, most=_MAX_REPEAT)
            except UnsupportedPattern as error:
                raise pattern_error(error) from None
            prepared.body["grammar"] = normalise("root ::= " + (expression or '""'))
            list_unenforced(prepared, [] if exact else ["pattern"])


DIALECT = Dialect(
    name="llamacpp",
    logprobs_before_mask=True,
    matches=lambda model: model.get("owned_by") == "llamacpp",
    about_route="/props",
    version_key="build_info",
    needs_model=False,
    reads_effort=lambda server: False,  # only recent builds do
    completions_need_limit=False,
    renamed={"repetition_penalty": "repeat_penalty"},
    continuation={"continue_final_message": True, "add_generation_prompt": False},
    schemas=SCHEMAS,
    adapt=_adapt,
    constrain=_constrain,
    embed=llamacpp_retrieval.embed,
    rerank=llamacpp_retrieval.rerank,
    count=counting.count_llamacpp,
)
