"""Fit a schema to a grammar engine: keep what it can enforce, and list what only validation will check."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

from hfclient.structured.regex.translation import UnsupportedPattern, has_assertions, translate
from hfclient.structured.schema.closing import close_objects
from hfclient.structured.schema.traversal import Schema, inline_root, walk

# Conditions on a whole value, which no grammar engine that we know can express.
BEYOND_GRAMMARS = frozenset(
    {
        *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
        *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
        *("unevaluatedItems", "unevaluatedProperties", "formatMinimum", "formatMaximum"),
    }
)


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


def relax(schema: Schema, support: SchemaSupport) -> tuple[Schema, list[str]]:
    """A copy of `schema` to generate under, and the keywords that the copy no longer enforces."""
    relaxed = inline_root(copy.deepcopy(schema))
    close_objects(relaxed)
    unenforced: set[str] = set()
    for _, node in walk(relaxed):
        node.pop("$comment", None)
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
        if support.formats is not None and "format" in node and node["format"] not in support.formats:
            dropped.add("format")
        for keyword in dropped:
            if node.pop(keyword) or keyword != "uniqueItems":
                unenforced.add(keyword)
        if support.plain_patterns and has_assertions(node.get("pattern", "")):
            unenforced.add("pattern")
            try:
                node["pattern"] = f"^{translate(node['pattern'], search=True).expression}$"
            except UnsupportedPattern:
                del node["pattern"]
        unenforced.update(support.adjust(node))
    return relaxed, sorted(unenforced)


def _differ_in_type(branches: list[object]) -> bool:
    types = [branch.get("type") if isinstance(branch, dict) else None for branch in branches]
    names = {"number" if name == "integer" else name for name in types if isinstance(name, str)}
    return len(names) == len(branches)
