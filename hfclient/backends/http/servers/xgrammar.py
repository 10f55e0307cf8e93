"""xgrammar, the grammar engine of vLLM and SGLang. These rules were found on versions 0.2.7 and 0.2.8.

A schema must pass the servers' feature gates as well as xgrammar. If a fresh vLLM's first constraint fails
its gate, vLLM moves to another engine for good, and then refuses other callers' plain constraints.
"""

import functools
import json
import math
import re
from decimal import Decimal
from typing import Any

from hfclient.backends.http.protocols import constraints
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.isolation import check_time
from hfclient.structured.regex.portable import escaped_string, string_pattern
from hfclient.structured.schema.relax import SchemaSupport, run_cached
from hfclient.structured.schema.strings import fit_string
from hfclient.structured.schema.traversal import Schema, subschemas
from hfclient.types.json import Json

# Its other formats are wrong in ways that lose right answers: a `hostname` has no capitals, for one.
_FORMATS = {"date", "time", "date-time", "duration", "email", "ipv4", "ipv6", "uri", "uuid"}
_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")  # the lower ones first
_COUNTS = ("maxLength", "maxItems", "maxProperties", "minLength", "minItems", "minProperties")
_MAX_INTEGER = 2**63 - 2
_MAX_FLOAT_BOUND = 10**15
_PLACES = 6  # of a number that has a bound
_MAX_COUNT = 100_000
_MAX_AUTOMATON_COUNT = 128  # past it, a pattern's wide class admits a bare quote
_MAX_AUTOMATON_PATTERN = 1000
_MAX_DOUBLED = 10_000  # characters
_UNKEYED = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_UNKEYED |= {"$comment", "$schema"}


def _adjust(node: Schema, *, brief: bool) -> list[str]:
    for keyword in node.keys() & {"default", "examples"}:
        # vLLM's gate takes data for schemas too.
        if re.search(r'"(type|allOf)": ', json.dumps(node[keyword])):
            del node[keyword]
    loosened = [key for key in _COUNTS if node.get(key, 0) > _MAX_COUNT]
    for keyword in loosened:
        del node[keyword]
    match node.get("type"):
        case "string" if "format" in node or "pattern" in node:
            loosened += fit_string(
                node, functools.partial(_write_pattern, brief=brief), _FORMATS, brief=brief
            )
        case "string" if "minLength" in node or "maxLength" in node:
            loosened += _adjust_lengths(node, brief)
        case "integer" | "number":
            loosened += _adjust_constants(node) if "enum" in node else _adjust_bounds(node)
        case "array" if "prefixItems" not in node:
            node.setdefault("items", {})
        case "object":
            loosened += _adjust_object(node)
            if not brief:
                _offer_authors_order(node)
    return loosened


def _write_pattern(pattern: str, low: int, high: float, *, brief: bool) -> tuple[Schema, list[str]]:
    found = string_pattern(pattern, low, high, brief=brief)
    if found.escaped is None:
        suits = _suits_automaton(found.decoded)
        return {"pattern": found.decoded if suits else _as_grammar(found.decoded)}, found.loosened
    escaped, plain = {"pattern": _as_grammar(found.escaped)}, _ascii_pattern(found.decoded)
    if plain is None or found.may_need_escape:  # an automaton that admits nothing is read as a grammar
        return escaped, found.loosened
    # xgrammar ignores a pattern beside anyOf, and to other engines it is the exact rule.
    return _either_spelling(plain, escaped) | ({} if brief else plain), found.loosened


def _adjust_lengths(node: Schema, brief: bool) -> list[str]:
    lengths: Schema = {key: node.pop(key) for key in ("minLength", "maxLength") if key in node}
    if lengths.get("maxLength") == 0:
        node["enum"] = [""]
        return []
    low, high = lengths.get("minLength", 0), lengths.get("maxLength", math.inf)
    pattern, loosened = escaped_string(low, high, brief=brief)
    node |= _either_spelling(lengths, {"pattern": _as_grammar(pattern)})
    return loosened


def _either_spelling(plain: Schema, escaped: Schema) -> Schema:
    """Lengths and the automaton forbid every escape, so under `plain` alone "a\\nb" would end at "a".

    `escaped` alone would not do for a tool call in XML, or for a server that has another engine.
    """
    return {"anyOf": [{"type": "string", **plain}, {"type": "string", **escaped}]}


def _as_grammar(pattern: str) -> str:
    """An ASCII pattern becomes an automaton, and any other a grammar for the JSON between the quotes.

    A character that occurs zero times is enough to choose the grammar.
    """
    return f"{pattern[:-1]}é{{0}}$" if pattern.isascii() else pattern


def _suits_automaton(pattern: str) -> bool:
    """It misreads a repeat in a repeat, so `a(cb+)?` admits "ab". Past its limits, it admits a bare quote."""
    if len(pattern) > _MAX_AUTOMATON_PATTERN:
        return False
    outside_classes = re.sub(r"\\.|\[(\\.|[^\\\]])*\]", "a", pattern)
    counts = [int(count) for count in re.findall(r"([0-9]+)\}", outside_classes)]
    is_nested = re.search(r"\((?>.*?([*+,]|[^(]\?)).*\)[?*+{]", outside_classes)
    return max(counts, default=0) <= _MAX_AUTOMATON_COUNT and not is_nested


def _ascii_pattern(pattern: str) -> Schema | None:
    pattern = pattern.replace("[\\x00-\U0010ffff]", r"[\s\S]")
    if max(pattern) > "\uffff" or not _suits_automaton(pattern):
        return None
    return {"pattern": re.sub(r"[^ -~]", lambda found: f"\\u{ord(found[0]):04x}", pattern)}


def _adjust_constants(node: Schema) -> list[str]:
    """It prints 0.3 as 0.29999999999999999, and an integer beyond 64 bits as a float."""
    values = node["enum"]
    if node["type"] == "integer":
        if all(abs(value) <= _MAX_INTEGER for value in values):
            return []
    elif all(f"{value:.17g}" == repr(value) for value in values):
        return []
    elif all(_is_on_grid(value) for value in values):
        node["anyOf"] = [{"type": "number", "minimum": value, "maximum": value} for value in node.pop("enum")]
        return []
    del node["enum"]
    return ["enum"]


def _is_on_grid(value: float) -> bool:
    return abs(value) < _MAX_FLOAT_BOUND and -int(Decimal(repr(value)).as_tuple().exponent) <= _PLACES


def _adjust_bounds(node: Schema) -> list[str]:
    bounds = {keyword: node[keyword] for keyword in _BOUNDS if keyword in node}
    if node["type"] == "integer":
        loosened = [keyword for keyword, bound in bounds.items() if not _fits_64_bits(keyword, bound)]
    else:
        values = list(bounds.values())
        is_huge = any(abs(value) >= _MAX_FLOAT_BOUND for value in values)
        is_fine = any(0 < abs(value) < 10 ** (2 - _PLACES) for value in values)
        if len(values) == 2 and not is_huge:  # a huge int may overflow a float
            is_fine |= 0 < values[1] - values[0] < 10 ** (2 - _PLACES)
            is_fine |= values[0] == values[1] and not _is_on_grid(values[0])
        # Such a range holds numbers that need more places or an exponent, which any bound rules out.
        loosened = list(bounds) if is_fine or is_huge else []
    for keyword in loosened:
        del node[keyword]
    return loosened


def _fits_64_bits(keyword: str, bound: int) -> bool:
    return abs(bound) <= _MAX_INTEGER or (keyword, bound) in (("minimum", -(2**63)), ("maximum", 2**63 - 1))


def _adjust_object(node: Schema) -> list[str]:
    node.setdefault("additionalProperties", True)
    if "properties" in node and "propertyNames" in node:
        del node["propertyNames"]
        return ["propertyNames"]
    # It tells further keys from listed ones byte by byte, so these could come again with any value.
    is_misread = any(not re.fullmatch(r"[ !#-\[\]-~]*", name) for name in node.get("properties", ()))
    return ["properties"] if is_misread and node["additionalProperties"] is not False else []


def _offer_authors_order(node: Schema) -> None:
    """It keeps to the order of `properties`. If a program sorted them, `required` has the author's."""
    properties, required = node.get("properties", {}), node.get("required", [])
    was_sorted = list(properties) == sorted(properties) and required != sorted(required)
    if was_sorted and len(text := json.dumps(node)) <= _MAX_DOUBLED:
        first, second = json.loads(text), json.loads(text)
        second["properties"] = {name: second["properties"][name] for name in (*required, *properties)}
        for keyword in node.keys() - {"$defs"}:
            del node[keyword]
        node["anyOf"] = [{key: one[key] for key in one if key != "$defs"} for one in (first, second)]


SCHEMAS = SchemaSupport(
    lacks=frozenset({"multipleOf"}),
    flat=True,
    adjust=functools.partial(_adjust, brief=False),
    adjust_tool=functools.partial(_adjust, brief=True),
)


def fit_schema(prepared: PreparedRequest, schema: Schema, support: SchemaSupport) -> Schema:
    [fitted] = _told_apart([constraints.fit_schema(prepared, schema, support)])
    return fitted


def enforce_tools(tools: list[Json]) -> None:
    """Without `strict`, a call's arguments are not constrained."""
    functions = [tool["function"] for tool in tools]
    schemas = _told_apart([function["parameters"] for function in functions])
    for function, parameters in zip(functions, schemas, strict=True):
        function.setdefault("strict", True)
        function["parameters"] = parameters


def _told_apart(schemas: list[Schema]) -> list[Schema]:
    return list(json.loads(run_cached(_tell_apart, json.dumps(schemas)))) if schemas else []


def _tell_apart(source: str) -> str:
    """Mark the objects that xgrammar's cache of rules would confuse.

    Its key ignores the order of properties, and any that is named like an annotation, such as `title`.
    """
    schemas = json.loads(source)
    seen: dict[str, dict[str, int]] = {}
    for schema in schemas:
        for node in reversed(list(subschemas(schema))):
            if properties := node.get("properties"):
                kinds = seen.setdefault(json.dumps(_keyed(node), sort_keys=True), {})
                kind = json.dumps([[name, _keyed(value)] for name, value in properties.items()])
                if number := kinds.setdefault(kind, len(kinds)):
                    node["x-variant"] = number
    return json.dumps(schemas)


def _keyed(value: Any) -> Any:
    if isinstance(value, dict):
        check_time()
        return {key: _keyed(inner) for key, inner in value.items() if key not in _UNKEYED}
    return list(map(_keyed, value)) if isinstance(value, list) else value
