"""Inline a schema's definitions. Many servers lose `$defs`, or refuse a `$ref` that has siblings."""

import functools
import json
from collections.abc import Callable
from typing import Any

from hfclient.isolation import check_time
from hfclient.structured.schema.traversal import DEFINITIONS, Schema, children, resolve, subschemas

ANNOTATIONS = frozenset({"title", "description", "default", "examples"})
_MAX_DEPTH = 20  # vLLM takes 64 levels of JSON, and a schema inside another adds up to two


def inline_references(
    schema: Schema, *, budget: int, wanted: Callable[[Schema], bool] = lambda node: True
) -> Schema:
    """A copy in which each `wanted` `$ref` to a definition is replaced by it, and no definition is unused.

    A reference stays if it is recursive or deep, or has siblings that constrain. The first copy of a
    definition is free, and further copies are made until they add up to `budget` characters.
    """
    references = [node["$ref"] for node in subschemas(schema) if "$ref" in node]
    if not all(reference == "#" or _place(schema, reference) for reference in references):
        # A pointer into a part, or an anchor, might not find its target afterwards.
        return dict(_copy(schema))
    copied: set[str] = set()
    kept: list[str] = []
    is_kept: set[str] = set()
    length_of = functools.cache(lambda reference: len(json.dumps(resolve(schema, reference))))

    def expand(top: Schema, within: tuple[str, ...]) -> None:
        nonlocal budget
        pending = [(top, within, 0)]
        for node, inside, depth in pending:  # breadth first, so the budget goes to the outer parts
            while (reference := node.get("$ref", "#")) != "#":
                check_time()
                target = resolve(schema, reference)
                cost = length_of(reference) if reference in copied else 0
                is_plain = isinstance(target, dict) and node.keys() <= {"$ref", "discriminator", *ANNOTATIONS}
                if (
                    reference in inside
                    or depth > _MAX_DEPTH
                    or cost > budget
                    or not (is_plain and wanted(node))
                ):
                    if reference not in is_kept:
                        is_kept.add(reference)
                        kept.append(reference)
                    break
                budget -= cost
                copied.add(reference)
                inside = (*inside, reference)
                siblings = {key: node[key] for key in node if key != "$ref"}
                node.clear()
                node.update(_copy(target) | siblings)
            check_time()
            pending += [(child, inside, depth + 1) for _, child in children(node)]

    result: Schema = _copy({key: value for key, value in schema.items() if key not in DEFINITIONS})
    expand(result, ())
    for reference in kept:  # grows as definitions refer to others
        section, name = _place(schema, reference) or ("", "")
        definition = result.setdefault(section, {})[name] = _copy(schema[section][name])
        if isinstance(definition, dict):
            expand(definition, (reference,))
    return result


def rename_definitions(schema: Schema, prefix: str) -> None:
    """In place. vLLM and SGLang merge the `$defs` of all tools, and refuse two of one name that differ."""
    names = {f"#/$defs/{name}": f"#/$defs/{prefix}{name}" for name in schema.get("$defs", ())}
    for node in subschemas(schema):
        if "$ref" in node:
            node["$ref"] = names.get(node["$ref"], node["$ref"])
    if names:
        schema["$defs"] = {prefix + name: body for name, body in schema["$defs"].items()}


def cut_references(schema: Schema) -> bool:
    """Replace what is left of `$ref`s by the bare type of their targets, in place. True if there were any."""
    nodes = [node for node in subschemas(schema) if "$ref" in node]
    for node in nodes:
        target = resolve(schema, node.pop("$ref"))
        if isinstance(target, dict) and "type" in target:
            node["type"] = target["type"]
    for section in DEFINITIONS:
        schema.pop(section, None)
    return bool(nodes)


def _place(schema: Schema, reference: object) -> tuple[str, str] | None:
    """The section and the name of the definition that `reference` names."""
    match str(reference).split("/"):
        case ["#", section, name] if section in DEFINITIONS and name in schema.get(section, ()):
            return section, name
    return None


def _copy(value: Any) -> Any:
    """Unlike `deepcopy`, it gives a part that occurs twice two copies."""
    return json.loads(json.dumps(value))
