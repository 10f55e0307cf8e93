"""What real grammar engines refuse, and what they enforce of a constraint that they accept.

A fake server makes its reply up under that reading, so a keyword that the engine ignores is ignored here too.
"""

import copy
import itertools
import json
from collections.abc import Iterator
from typing import Any

from hfclient.structured.regex.examples import examples
from hfclient.structured.regex.matching import matches_in_time
from hfclient.structured.schema.traversal import DEFINITIONS, Schema, check_nesting, resolve, walk
from hfclient.testing.fake.samples import FAMILIAR_STRINGS

LENGTHS = ("minLength", "maxLength")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")

_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_KEPT_BESIDE_ANYTHING = (*DEFINITIONS, "examples", "description", "$id", "$schema", "$anchor")
_STRINGS_FOR_A_PATTERN = 64


class GrammarRefused(Exception):
    """The engine cannot compile a constraint. The message is in its own words."""


def editable_copy(schema: Schema) -> Schema:
    check_nesting(schema)
    for _, node in walk(schema):
        reference = str(node.get("$ref"))
        if reference.startswith("#/") and resolve(schema, reference) is None:
            raise GrammarRefused(f"Cannot find field in {reference}")
    return copy.deepcopy(schema)


def drop(node: Schema, *keywords: str) -> None:
    for keyword in keywords:
        node.pop(keyword, None)


def drop_ignored(node: Schema) -> None:
    """Both engines compile the first of a few keywords that a node has, and ignore its siblings."""
    drop(node, *_NEVER_ENFORCED)
    if first := next((key for key in ("$ref", "const", "enum", "anyOf", "oneOf") if key in node), None):
        drop(node, *(node.keys() - {first, *_KEPT_BESIDE_ANYTHING}))
    if "oneOf" in node:
        node["anyOf"] = node.pop("oneOf")
    if required := [name for name in node.pop("required", ()) if name in node.get("properties", ())]:
        node["required"] = required
    if node.keys() & {"properties", "additionalProperties"}:
        node.setdefault("type", "object")
    elif node.keys() & {"items", "prefixItems"}:
        node.setdefault("type", "array")
    if "type" not in node:
        drop(node, "pattern", "format", *LENGTHS, *BOUNDS)


def example_strings(schema: Schema) -> list[str]:
    """Every string in the schema's `examples`."""
    return [text for _, node in walk(schema) for text in _strings_in(node.get("examples"))]


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def replace_pattern(node: Schema, pattern: str, wanted: list[str]) -> None:
    """Both engines match a pattern in full, and against the JSON between the quotes, escapes and all.

    No keyword says that, so the node gets a list of strings that fit. Those of `wanted` that fit come last.
    """

    def fitting(texts: Iterator[str]) -> Iterator[str]:
        for text in texts:
            if matches_in_time(pattern, text, whole=True):
                try:
                    yield json.loads(f'"{text}"')
                except ValueError:  # a bare quote or line break
                    continue

    def escaped(values: list[str]) -> Iterator[str]:
        return (json.dumps(value, ensure_ascii=False)[1:-1] for value in values)

    made_up = fitting(itertools.islice(examples(pattern), _STRINGS_FOR_A_PATTERN))
    strings = list(dict.fromkeys([*fitting(escaped(FAMILIAR_STRINGS)), *made_up, *fitting(escaped(wanted))]))
    del node["pattern"]
    other_types = {"not": {"type": "string"}}
    node["anyOf"] = [{"enum": strings}, other_types] if strings else [other_types]
