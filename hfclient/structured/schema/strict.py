"""OpenAI's strict mode, which enforces a schema and refuses any that is outside its subset."""

from hfclient.structured.schema.references import ANNOTATIONS, inline_references
from hfclient.structured.schema.traversal import Schema, subschemas

_REFUSED = {"allOf", "prefixItems", "patternProperties", "minProperties", "maxProperties", "additionalItems"}
_INLINING_BUDGET = 20_000  # characters; its limits are 5,000 properties and 120,000 characters of names


def strict_schema(schema: Schema) -> Schema | None:
    """The same schema as strict mode takes it, or `None` if that would change what it admits."""
    fitted = inline_references(schema, budget=_INLINING_BUDGET, wanted=lambda node: len(node) > 1)
    if "anyOf" in fitted:
        return None
    for node in subschemas(fitted):
        node.pop("default", None)  # every key is required, so it could never apply
        if "$ref" in node:
            for keyword in node.keys() & {*ANNOTATIONS, "discriminator"}:
                del node[keyword]
        if not _is_strict(node):
            return None
        if node.get("type") == "object":
            node.setdefault("properties", {})
    return fitted


def _is_strict(node: Schema) -> bool:
    if "$ref" in node:
        return len(node) == 1
    if node.keys() & _REFUSED or not node.keys() & {"type", "anyOf"}:
        return False
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    properties = node.get("properties", {})
    if not all(isinstance(part, dict) for part in (*properties.values(), *node.get("anyOf", ()))):
        return False
    if "array" in types and not isinstance(node.get("items"), dict):
        return False
    if "object" in types or "properties" in node:
        return node.get("additionalProperties") is False and set(node.get("required", ())) == set(properties)
    return True
