"""Check schemas, and validate answers. Imported late, as jsonschema is slow to load."""

import json
import math
from typing import Any

import jsonschema

from hfclient.errors import UsageError, Violation
from hfclient.isolation import TooCostly, bounded, check_time, expect_delay
from hfclient.structured.caching import cached
from hfclient.structured.regex.foreign import pattern_size, to_python
from hfclient.structured.regex.matching import time_limit
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.schema.evaluation import LinkedSchema, TooDeep, find_violations
from hfclient.structured.schema.linking import Linker
from hfclient.structured.schema.resolution import REFERENCES, ResolvedSchema
from hfclient.structured.schema.traversal import Schema, shallow

CHECK_SECONDS = 5
_BRIEF_CHARACTERS = 50_000

_ANNOTATIONS = {
    *("title", "description", "default", "examples"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}


class SchemaValidator:
    """Validates JSON texts against a schema. Raises `UsageError` if the schema itself is invalid."""

    def __init__(self, source: str) -> None:
        self._source = source
        bounded(_check_source, source, subject="Checking the schema", seconds=CHECK_SECONDS)

    def validate(self, text: str) -> tuple[Any, list[Violation]]:
        seconds = time_limit(text + self._source)  # a worker links the schema anew
        try:
            found = bounded(_violations, self._source, text, subject="Validation", seconds=seconds)
        except TooCostly:
            message = f"it could not be matched to the schema in {seconds:g} s, so simplify its patterns"
            found = [Violation(loc=(), msg=message, type="too_costly")]
        return None if found else json.loads(text), found


def _violations(source: str, text: str) -> list[Violation]:
    if len(text) > _BRIEF_CHARACTERS:
        expect_delay()
    schema = _link(source)
    try:
        value = json.loads(text, parse_constant=_finite_float, parse_float=_finite_float)
        return find_violations(schema, value)
    except (TooDeep, RecursionError):
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error)
    return [Violation(loc=(), msg=f"Invalid JSON: {reason}", type="json_invalid")]


def _check_source(source: str) -> None:
    schema = json.loads(source)
    _check_schema(schema, ResolvedSchema(schema))
    _link(source)


@cached(20_000_000)
def _link(source: str) -> LinkedSchema:
    schema = json.loads(source)
    resolved = ResolvedSchema(schema)
    for _, node in resolved.nodes.values():
        _modernise(node, resolved.draft)
    return Linker(resolved).link(schema)


def _check_schema(schema: Schema, resolved: ResolvedSchema) -> None:
    draft = resolved.draft
    if schema and not schema.keys() & {
        *draft.VALIDATORS,
        *_ANNOTATIONS,
        *REFERENCES,
        "required",
        "dependencies",
    }:
        raise UsageError(
            f"The dict has no JSON Schema keyword, only {', '.join(list(schema)[:5])}, "
            "so it would constrain nothing.",
            hint='Write it as {"type": "object", "properties": ...}, or pass a Pydantic model.',
        )
    # Node by node, because checking a deep schema whole overflows the stack.
    for pointer, node in resolved.nodes.values():
        for keyword in REFERENCES[1:]:
            if not isinstance(node.get(keyword, ""), str):
                raise UsageError(f"The schema is not valid at {pointer}/{keyword}: it is not a string.")
        _modernise(node, draft)
        bare = {key: value for key, value in shallow(node).items() if not _is_trivially_valid(key, value)}
        if fault := _fault(draft, json.dumps(bare)):
            raise UsageError(f"The schema is not valid at {pointer}{fault}.")
        for pattern in node.get("patternProperties", ()):
            _check_pattern(pointer, pattern)
        if "pattern" in node:
            _check_pattern(f"{pointer}/pattern", node["pattern"])


@cached(1_000_000)
def _fault(draft: Any, source: str) -> str:
    """Where and how a schema with no subschemas breaks its metaschema. Empty if it does not."""
    try:
        draft.check_schema(json.loads(source), format_checker=None)
    except jsonschema.SchemaError as error:
        return "".join(f"/{step}" for step in error.absolute_path) + f": {error.message[:300]}"
    return ""


def _check_pattern(pointer: str, pattern: str) -> None:
    try:
        pattern_size(pattern)
    except UnsupportedPattern:
        message = f"The schema is not valid at {pointer}: {pattern[:200]!r} is not a pattern."
        raise UsageError(message) from None


def _is_trivially_valid(keyword: str, value: Any) -> bool:
    """Without these keywords most nodes are equal and are checked once. A check takes about 0.3 ms."""
    match keyword, value:
        case ("title" | "description" | "const" | "default", _) | ("$ref" | "$comment" | "pattern", str()):
            return True
        case "minimum" | "maximum", int() | float():
            return not isinstance(value, bool)
        case _, int() if keyword in _COUNTS:
            return not isinstance(value, bool) and value >= 0
        case "properties" | "$defs" | "definitions", dict():
            return all(inner == {} for inner in value.values())
        case "allOf" | "anyOf" | "oneOf" | "prefixItems", [_, *_]:
            return all(inner == {} for inner in value)
        case "required" | "enum", [_, *_]:
            return all(isinstance(name, str) for name in value) and len(set(value)) == len(value)
    return False


def _modernise(node: Schema, draft: Any) -> None:
    """Many schemas name no draft, or the wrong one, and use an older form of a keyword."""
    check_time()
    for keyword in ("$schema", "$id", "id", "$recursiveAnchor"):  # these are already resolved
        node.pop(keyword, None)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = to_python(node["pattern"])
    if isinstance(node.get("patternProperties"), dict):
        node["patternProperties"] = {to_python(key): one for key, one in node["patternProperties"].items()}
    if "prefixItems" in draft.VALIDATORS and isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_flag = exclusive in draft.VALIDATORS and isinstance(node.get(exclusive), bool)
        if is_flag and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)


def _finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value
