"""Fit a schema to a grammar engine: keep what it can enforce, and list what only validation will check."""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass

from hfclient.structured.regex.translation import UnsupportedPattern, translate
from hfclient.structured.schema.traversal import Schema, inline_root, resolve, walk

# Conditions on a whole value, which no grammar engine that we know can express.
BEYOND_GRAMMARS = frozenset(
    {
        *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
        *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("unevaluatedItems", "unevaluatedProperties", "formatMinimum", "formatMaximum"),
    }
)
_ASSERTION = re.compile(r"\(\?(<?[=!]|P=|[>(])|\\[1-9bBZ]")
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_ADMITS_MORE_KEYS = {
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if"),
}


@dataclass(frozen=True)
class SchemaSupport:
    """What one grammar engine cannot take."""

    lacks: frozenset[str] = frozenset()
    formats: frozenset[str] | None = None
    """The string formats that it knows; `None` sends them all."""
    plain_patterns: bool = False
    """It has no look-arounds, back-references or word boundaries."""
    adjust: Callable[[Schema], list[str]] = lambda node: []
    """Rewrites one node in place, and returns the keywords that it loosened."""


def relax(schema: Schema, abilities: SchemaSupport) -> tuple[Schema, list[str]]:
    """A copy of `schema` to generate under, and the keywords that the copy no longer enforces."""
    relaxed = inline_root(copy.deepcopy(schema))
    _close_objects(relaxed)
    unenforced: set[str] = set()
    for _, node in walk(relaxed):
        node.pop("$comment", None)
        if "oneOf" in node:
            options = node.pop("oneOf")
            # Pydantic's discriminated options exclude each other, so for them "any" means "one".
            if node.pop("discriminator", None) is None and not _differ_in_type(options):
                unenforced.add("oneOf")
            if "anyOf" in node:
                node.setdefault("allOf", []).append({"anyOf": options})
            else:
                node["anyOf"] = options
        dropped = node.keys() & abilities.lacks
        if "patternProperties" in dropped:  # or the keys that they allowed would now be forbidden
            dropped |= node.keys() & {"additionalProperties"}
        if abilities.formats is not None and "format" in node and node["format"] not in abilities.formats:
            dropped.add("format")
        unenforced.update(key for key in dropped if (key, node.pop(key)) != ("uniqueItems", False))
        if abilities.plain_patterns and _ASSERTION.search(node.get("pattern", "")):
            unenforced.add("pattern")
            try:
                node["pattern"] = f"^{translate(node['pattern'], search=True).expression}$"
            except UnsupportedPattern:
                del node["pattern"]
        unenforced.update(abilities.adjust(node))
    return relaxed, sorted(unenforced)


def _differ_in_type(options: list[object]) -> bool:
    kinds = [option.get("type") if isinstance(option, dict) else None for option in options]
    names = {"number" if kind == "integer" else kind for kind in kinds if isinstance(kind, str)}
    return len(names) == len(options)


def _close_objects(schema: Schema) -> None:
    """Forbid unlisted keys where the schema is silent about them, because small models invent keys.

    An object that is one part of a combination stays open: the other parts may need keys of their own.
    """
    nodes = [node for _, node in walk(schema)]
    parts: set[int] = set()
    stack: list[object] = [
        node
        for node in nodes
        if len(node.get("allOf", ())) > 1
        or len(node.keys() & _COMBINERS) + bool(node.keys() & {"properties", "required"}) > 1
    ]
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and id(node) not in parts:
            parts.add(id(node))
            stack += [part for key in ("allOf", "anyOf", "oneOf") for part in node.get(key, ())]
            stack += node.get("properties", {}).values()
            stack += [node.get("items"), resolve(schema, str(node.get("$ref")))]
    for node in nodes:
        listed, required = node.get("properties"), node.get("required")
        if not listed or id(node) in parts or node.keys() & _ADMITS_MORE_KEYS:
            continue
        if not isinstance(required, list) or set(required) <= listed.keys():
            node["additionalProperties"] = False
