"""Close objects: small models invent keys, so `additionalProperties` defaults to false for generation.

A server's schema is closed here. The compiler closes objects itself, after it has merged combinators.
"""

from hfclient.structured.schema.traversal import Schema, resolve, subschemas

_COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_UNLISTED_KEYS = {
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "$dynamicRef",
    "$recursiveRef",
}
_MAY_NEED_MORE_KEYS = {
    *("unevaluatedProperties", "minProperties", "if"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}


def mentions_unlisted_keys(node: Schema) -> bool:
    return bool(node.keys() & _UNLISTED_KEYS or node.get("unevaluatedProperties"))


def close_objects(schema: Schema) -> None:
    """In place. An object that is one part of a combination stays open, as the other parts may add keys."""
    nodes = list(subschemas(schema))
    parts: set[int] = set()
    stack: list[object] = [node for node in nodes if _is_combination(node)]
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and id(node) not in parts:
            parts.add(id(node))
            stack += [part for key in ("allOf", "anyOf", "oneOf") for part in node.get(key, ())]
            stack += node.get("properties", {}).values()
            stack += [node.get("items"), resolve(schema, str(node.get("$ref")))]
    for node in nodes:
        listed, required = node.get("properties"), node.get("required")
        if not listed or id(node) in parts or node.keys() & (_UNLISTED_KEYS | _MAY_NEED_MORE_KEYS):
            continue
        if not isinstance(required, list) or set(required) <= listed.keys():
            node["additionalProperties"] = False


def arguments_schema(parameters: Schema) -> Schema:
    """The schema of a tool's arguments. Empty `properties` mean that it takes none, and not any."""
    schema = {**parameters, "type": "object"}
    keywords = {keyword for keyword, value in schema.items() if value}
    if schema.get("properties") == {} and keywords <= {"type", "title", "description"}:
        schema.setdefault("additionalProperties", False)
    return schema


def _is_combination(node: Schema) -> bool:
    combinators = node.keys() & _COMBINATORS
    has_own_keys = "properties" in node or "required" in node
    return len(node.get("allOf", ())) > 1 or len(combinators) > (0 if has_own_keys else 1)
