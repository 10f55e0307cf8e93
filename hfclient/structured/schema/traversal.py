"""Walking JSON schemas, and the rewrites that keep their meaning."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from hfclient.isolation import check_time
from hfclient.limits import Limit

Schema = dict[str, Any]

SCHEMA_NESTING = Limit(128, "levels of nested schemas", "Flatten it, or use $ref.")
SCHEMA_PARTS = Limit(50_000, "parts", "Ask for some of them at a time.")
MAX_PARTS = SCHEMA_PARTS.maximum

# Only these keywords hold schemas. Anything else is data: a property may be called "title" or "$ref".
_MAPPINGS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_APPLICATORS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "items", "prefixItems", "additionalItems"),
    *("contains", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
}
_HOLD_SCHEMAS = _MAPPINGS | _APPLICATORS
DEFINITIONS = ("$defs", "definitions")


def children(node: Schema) -> Iterator[tuple[str, Schema]]:
    """The schemas directly inside `node`, each with its relative pointer."""
    for keyword, value in node.items():
        found: list[tuple[str, Any]] = []
        if keyword in _MAPPINGS and isinstance(value, dict):
            found = [(f"{keyword}/{name}", child) for name, child in value.items()]
        elif keyword in _APPLICATORS and isinstance(value, list):
            found = [(f"{keyword}/{index}", child) for index, child in enumerate(value)]
        elif keyword in _APPLICATORS:
            found = [(keyword, value)]
        yield from ((pointer, child) for pointer, child in found if isinstance(child, dict))


def parts_under(keyword: str, value: object) -> list[Schema]:
    """The schemas that one keyword holds. Unlike `children`, it builds no pointers."""
    found: Iterable[object] = ()
    if keyword in _MAPPINGS and isinstance(value, dict):
        found = value.values()
    elif keyword in _APPLICATORS:
        found = value if isinstance(value, list) else [value]
    return [child for child in found if isinstance(child, dict)]


def walk(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Every schema in `schema` with its pointer. A node may be changed before its children are visited."""
    stack = [("", "#", schema)]
    while stack:
        check_time()
        prefix, step, node = stack.pop()
        yield prefix + step, node
        prefix = f"{prefix}{step}/"  # shared, since a long name would otherwise be copied for each child
        stack.extend((prefix, step, child) for step, child in children(node))


def subschemas(schema: Schema) -> Iterator[Schema]:
    """As `walk`, without the cost of the pointers."""
    stack = [schema]
    while stack:
        check_time()
        yield (node := stack.pop())
        for keyword, value in node.items():
            if keyword in _HOLD_SCHEMAS:
                stack += parts_under(keyword, value)


def shallow(node: Schema) -> Schema:
    """`node` with each subschema replaced by `{}`."""
    copied = dict(node)
    for keyword, value in node.items():
        if keyword in _MAPPINGS and isinstance(value, dict):
            copied[keyword] = {name: {} if isinstance(one, dict) else one for name, one in value.items()}
        elif keyword in _APPLICATORS and isinstance(value, list):
            copied[keyword] = [{} if isinstance(one, dict) else one for one in value]
        elif keyword in _APPLICATORS and isinstance(value, dict):
            copied[keyword] = {}
    return copied


def check_nesting(schema: Schema) -> None:
    """Refuse a schema that is too deep or large, or contains itself, before anything recurses into it."""
    level, depth, parts = [schema], 0, 1
    while level:
        SCHEMA_NESTING.check(depth := depth + 1, "The schema")
        below: list[Schema] = []
        for node in level:  # a part that is used twice counts twice, as in JSON
            check_time()
            for keyword in node.keys() & _HOLD_SCHEMAS:
                below += parts_under(keyword, node[keyword])
            SCHEMA_PARTS.check(parts + len(below), "The schema")
        level, parts = below, parts + len(below)


def pointer_steps(pointer: str) -> list[str]:
    """The keys and indices of a JSON Pointer."""
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def resolve(schema: Schema, reference: str) -> Any:
    """What a `#/...` pointer names, or `None`."""
    if not re.match(r"#(/|$)", reference):
        return None
    node: Any = schema
    for step in pointer_steps(unquote(reference)):
        if isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
            node = node[int(step)]
        elif isinstance(node, dict) and step in node:
            node = node[step]
        else:
            return None
    return node


def inline_root(schema: Schema) -> Schema:
    """Replace a root that is only a `$ref`, as recursive models have, with what it refers to."""
    rest = {key: value for key, value in schema.items() if key != "$ref"}
    target = resolve(schema, schema["$ref"]) if isinstance(schema.get("$ref"), str) else None
    if isinstance(target, dict) and rest.keys() <= {*DEFINITIONS, "$schema", "title", "description"}:
        return {**copy.deepcopy(target), **rest}
    return schema


def wrap_in_object(schema: Schema, key: str) -> Schema:
    """The schema of `{key: <a value of schema>}`, for servers that only take an object at the root."""
    inner = json.loads(json.dumps(schema))
    for node in subschemas(inner):
        reference = node.get("$ref")
        if isinstance(reference, str) and re.match(r"#($|/(?!\$defs/|definitions/))", reference):
            node["$ref"] = f"#/properties/{key}{reference[1:]}"
    lifted = {name: inner.pop(name) for name in (*DEFINITIONS, "$schema", "$id") if name in inner}
    wrapper = {"type": "object", "properties": {key: inner}, "required": [key], "additionalProperties": False}
    return wrapper | lifted
