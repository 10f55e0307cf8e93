"""Fit a schema to a grammar engine: keep what it can enforce, and list what only validation will check."""

import copy
import json
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar, cast

from hfclient.errors import UsageError
from hfclient.isolation import check_time, uncounted
from hfclient.structured.caching import cached
from hfclient.structured.grammar.measures import COMPILED_SCHEMA, run_bounded
from hfclient.structured.regex.portable import string_pattern
from hfclient.structured.regex.string_formats import generated_format
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.regex.translation import has_assertions
from hfclient.structured.schema.closing import arguments_schema, close_objects
from hfclient.structured.schema.references import ANNOTATIONS, cut_references, inline_references
from hfclient.structured.schema.traversal import DEFINITIONS, Schema, inline_root, resolve, subschemas

_T = TypeVar("_T")

# Conditions on a whole value, which no grammar engine that we know can express.
BEYOND_GRAMMARS = frozenset(
    {
        *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
        *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("unevaluatedItems", "unevaluatedProperties", "formatMinimum", "formatMaximum"),
        *("$dynamicRef", "$recursiveRef"),
    }
)
_NOT_ASSERTIONS = {*ANNOTATIONS, *DEFINITIONS, "$schema", "$id", "$comment", "discriminator"}
_ALTERNATIVES = {"anyOf", "oneOf", "if", "not", "dependencies", "dependentRequired", "dependentSchemas"}
_TYPES_OF_KEYWORDS: dict[str, type] = {"allOf": list, "anyOf": list, "oneOf": list, "$ref": str}
_COMMON_FORMATS = frozenset({"date", "time", "date-time", "uuid"})
# In characters, for further copies of a definition. Tools go into the prompt, where they take up context.
_INLINING_BUDGET = 50_000
_TOOL_INLINING_BUDGET = 2_000


def _unchanged(node: Schema) -> list[str]:
    return []


@dataclass(frozen=True)
class SchemaSupport:
    """What one grammar engine cannot take. It may be sent to a worker, so its functions are not lambdas."""

    lacks: frozenset[str] = frozenset()
    formats: frozenset[str] | None = None
    """The string formats that it knows; `None` sends them all."""
    plain_patterns: bool = False
    """It has no look-arounds, back-references or word boundaries."""
    flat: bool = False
    """It is known to read only the plain form of `grammar/flatten.py` rightly."""
    adjust: Callable[[Schema], list[str]] = _unchanged
    """Rewrites one node in place, and returns the keywords that it loosened."""
    adjust_tool: Callable[[Schema], list[str]] | None = None
    """Takes the place of `adjust` in a tool, whose schema the model reads too."""
    fits_tools: bool = True
    keeps_tool_definitions: bool = True
    """Otherwise the server drops a tool's `$defs`, so recursion is cut."""
    closes_objects: bool = True
    """False only to measure it on schemas whose valid instances have keys that they merely allow."""


def relax(schema: Schema, support: SchemaSupport) -> tuple[Schema, list[str]]:
    """A copy of `schema` to generate under, and the keywords that the copy no longer enforces."""
    fitted, unenforced = run_cached(_relax, json.dumps(schema), support)
    return json.loads(fitted), list(unenforced)


def relax_tool(parameters: Schema, support: SchemaSupport) -> tuple[Schema, list[str]]:
    """As `relax`, for a tool's parameters. The result is one object with `properties`."""
    fitted, unenforced = run_cached(_relax_tool, json.dumps(parameters), support)
    return json.loads(fitted), list(unenforced)


def run_cached(fit: Callable[..., _T], source: str, *args: Hashable) -> _T:
    """Run one step of fitting, bounded. It takes and returns JSON, so no caller can change what is cached."""
    return cast(_T, _run_cached(fit, source, *args))


@cached(16_000_000)
def _run_cached(fit: Callable[..., object], *args: Hashable) -> object:
    return run_bounded(fit, *args, subject="The schema")


def _relax(source: str, support: SchemaSupport) -> tuple[str, list[str]]:
    schema = _describe_formats(_read(source), support)
    if support.flat:
        schema, unenforced = _flatten(schema, support)
        schema = inline_references(schema, budget=_INLINING_BUDGET)
    else:
        schema, unenforced = inline_root(schema), set()
        if support.closes_objects:
            close_objects(schema)
    unenforced |= _fit_nodes(schema, support, support.adjust)
    return json.dumps(schema), sorted(unenforced)


def _relax_tool(source: str, support: SchemaSupport) -> tuple[str, list[str]]:
    given = _describe_formats(_read(source), support)
    schema, unenforced = _flatten(arguments_schema(given), support) if support.flat else (given, set())
    if support.flat and "anyOf" in schema:
        schema = _one_object(schema)
        unenforced |= {keyword for node in subschemas(given) for keyword in node} & _ALTERNATIVES or {"enum"}
    keeps = support.keeps_tool_definitions
    schema = inline_references(schema, budget=_TOOL_INLINING_BUDGET if keeps else _INLINING_BUDGET)
    if not keeps and cut_references(schema):
        unenforced.add("$ref")
    schema.setdefault("type", "object")
    schema.setdefault("properties", {})
    unenforced |= _fit_nodes(schema, support, support.adjust_tool or support.adjust)
    return json.dumps(schema), sorted(unenforced)


def _read(source: str) -> Schema:
    """Without the keywords of a wrong type that drafts 3 and 4 let pass."""
    schema: Schema = json.loads(source)
    for node in subschemas(schema):
        for keyword in node.keys() & _TYPES_OF_KEYWORDS.keys():
            if not isinstance(node[keyword], _TYPES_OF_KEYWORDS[keyword]):
                del node[keyword]
    return schema


def _describe_formats(schema: Schema, support: SchemaSupport) -> Schema:
    """A format that the server may not be sent is named in the description, where a model can read it."""
    known = support.formats or (_COMMON_FORMATS if support.flat else None)
    for node in subschemas(schema):
        if (
            known is not None
            and node.get("type") == "string"
            and "format" in node
            and node["format"] not in known
        ):
            name = generated_format(node) or node["format"]
            node["description"] = f"{node.get('description', '')} (Format: {name})".lstrip()
    return schema


def _flatten(schema: Schema, support: SchemaSupport) -> tuple[Schema, set[str]]:
    with uncounted():  # it needs jsonschema, which is slow to load
        from hfclient.structured.grammar.flatten import flatten
    try:
        return flatten(schema, close_objects=support.closes_objects)
    except UsageError as error:
        if error.code != "schema_too_costly":
            raise
    # A capable model may still get it right from the prompt.
    outline = {"type": schema["type"]} if schema.get("type") in ("object", "array") else {}
    return outline, {keyword for node in subschemas(schema) for keyword in node} - _NOT_ASSERTIONS


def _one_object(schema: Schema) -> Schema:
    """One object for a flat union of them, since servers and templates read only a tool's `properties`."""
    # Before draft 2019-09, a `$ref` at the root hides its `type`, so other values may be among them.
    targets = [resolve(schema, branch["$ref"]) for branch in schema["anyOf"] if "$ref" in branch]
    branches = [target for target in targets if target["type"] == "object"]
    distinct: dict[str, dict[str, Schema]] = {}
    for branch in branches:
        for name, value in branch.get("properties", {}).items():
            check_time()
            distinct.setdefault(name, {}).setdefault(json.dumps(value, sort_keys=True), value)
    values = {name: copy.deepcopy(list(found.values())) for name, found in distinct.items()}
    required = set(values).intersection(*(branch.get("required", ()) for branch in branches))
    return {
        "type": "object",
        "properties": {
            name: found[0] if len(found) == 1 else {"anyOf": found} for name, found in values.items()
        },
        "required": [name for name in values if name in required],
        "additionalProperties": any(branch["additionalProperties"] is not False for branch in branches),
        "$defs": schema.get("$defs", {}),
    }


def _fit_nodes(schema: Schema, support: SchemaSupport, adjust: Callable[[Schema], list[str]]) -> set[str]:
    unenforced: set[str] = set()
    length = 0  # of the patterns, which grow as they are translated
    for node in subschemas(schema):
        unenforced |= _drop_unsupported(node, support)
        COMPILED_SCHEMA.check(length := length + _pattern_length(node), "The schema")
    # Children first, so that what `adjust` adds or moves is not adjusted again.
    for node in reversed(list(subschemas(schema))):
        check_time()
        unenforced.update(adjust(node))
        length += sum(map(_pattern_length, (node, *node.get("anyOf", ()))))
        COMPILED_SCHEMA.check(length, "The schema")
        node.pop("$comment", None)
    return unenforced


def _pattern_length(node: object) -> int:
    return len(node.get("pattern", "")) if isinstance(node, dict) else 0


def _drop_unsupported(node: Schema, support: SchemaSupport) -> set[str]:
    unenforced = set()
    if "oneOf" in node:
        branches = node.pop("oneOf")
        # Pydantic's discriminated branches exclude each other, so for them anyOf means oneOf.
        if node.pop("discriminator", None) is None and not _differ_in_type(branches):
            unenforced.add("oneOf")
        if "anyOf" in node:
            node.setdefault("allOf", []).append({"anyOf": branches})
        else:
            node["anyOf"] = branches
    dropped = node.keys() & support.lacks
    if "patternProperties" in dropped:  # or `additionalProperties` would forbid their keys
        dropped |= node.keys() & {"additionalProperties"}
    if "prefixItems" in dropped:  # or `items` would apply to them
        dropped |= node.keys() & {"items"}
    if support.formats is not None and "format" in node and node["format"] not in support.formats:
        dropped.add("format")
    for keyword in dropped:
        if (node.pop(keyword) or keyword != "uniqueItems") and keyword not in _NOT_ASSERTIONS:
            unenforced.add(keyword)
    if support.plain_patterns and has_assertions(node.get("pattern", "")):
        try:
            found = string_pattern(node["pattern"], brief=True)
            node["pattern"], loosened = found.decoded, found.loosened
        except UnsupportedPattern:
            del node["pattern"]
            loosened = ["pattern"]
        unenforced.update(loosened)
    return unenforced


def _differ_in_type(branches: list[object]) -> bool:
    types = [branch.get("type") if isinstance(branch, dict) else None for branch in branches]
    names = {"number" if name == "integer" else name for name in types if isinstance(name, str)}
    return len(names) == len(branches)
