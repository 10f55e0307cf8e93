"""`x-quoted` in a schema. The rest of a quoted node describes the converted value, and not the passage."""

import json
from typing import Any

from hfclient.errors import UsageError
from hfclient.structured.schema.traversal import DEFINITIONS, Schema, parts_under, resolve, subschemas, walk
from hfclient.types.json import Json
from hfclient.types.quoted import EXACT, QUOTED

TIME_FORMATS = ("date", "time", "date-time", "time-local", "date-time-local")
_KEPT = {"title", "description", "$schema", "$id", "$anchor", *DEFINITIONS}
_OF_TEXT = {"minLength", "maxLength", "pattern", "format", "$comment"}
_SCALARS = {"string", "integer", "number", "null"}
# These describe no value of their own.
_TESTS = {"propertyNames", "not", "if", "contains", "unevaluatedItems", "unevaluatedProperties"}
_MAX_PARTS = 64
_HINT = (
    "Only a str, int, float, Decimal, date, time or datetime can be quoted, and no dict key. "
    "For a list, quote its items."
)


def has_quotes(schema: Schema) -> bool:
    return any(node.get(QUOTED) is True for node in subschemas(schema))


def check_quotes(schema: Schema) -> None:
    """Refuse a mark that would otherwise be ignored."""
    for pointer, node in walk(schema):
        if not isinstance(node.get(QUOTED, False), bool):
            raise UsageError(f"The schema's {QUOTED} at {pointer[:200]} must be true or false.")
        tested = (part for key in node.keys() & _TESTS for part in parts_under(key, node[key]))
        is_encoded = isinstance(inner := node.get("contentSchema"), dict) and has_quotes(inner)
        if (
            is_encoded
            or any(map(has_quotes, tested))
            or (node.get(QUOTED) and not all(map(_is_quotable, _parts(schema, node))))
        ):
            raise unquotable_error(f"The schema at {pointer[:200]}")


def unquotable_error(subject: str) -> UsageError:
    return UsageError(f"{subject} cannot be quoted.", code="unquotable", hint=_HINT)


def as_passages(schema: Schema, *, with_notes: bool = True) -> Schema:
    """The schema of what the model writes, for a prompt or for a server that knows no quotes.

    The notes ask for a copy. Where the mask sees to that, they only distract a small model.
    """
    copy: Schema = json.loads(json.dumps(schema))
    quoted = [node for node in subschemas(copy) if node.get(QUOTED) is True]
    for node, passage in [(node, _passage(copy, node, with_notes)) for node in quoted]:
        node.clear()
        node.update(passage)
    return copy


def tools_as_passages(tools: list[Json]) -> list[Json]:
    """The same for tools in OpenAI's form."""
    functions = [tool["function"] for tool in tools]
    written = [function | {"parameters": as_passages(function["parameters"])} for function in functions]
    return [{"type": "function", "function": function} for function in written]


def for_converted(schema: Schema) -> Schema:
    """The schema of converted values. A passage need not have the zone that RFC 3339 demands."""
    copy: Schema = json.loads(json.dumps(schema))
    for node in subschemas(copy):
        for part in _parts(copy, node) if node.get(QUOTED) is True else ():
            if part.get("format") in TIME_FORMATS:
                del part["format"]
    return copy


def _passage(root: Schema, node: Schema, with_note: bool) -> Schema:
    parts = _parts(root, node)
    types = {name for part in parts for name in _types(part)}
    formats = [part["format"] for part in parts if part.get("format") in TIME_FORMATS]
    text: Schema = {"type": "string"}
    if formats or types & {"integer", "number"} or node.get(EXACT):
        noun = str(formats[0]).removesuffix("-local").replace("-", " and ") if formats else "number"
        note = f"The {noun}, copied exactly as the text writes it."
    else:
        note = "Copied exactly from the text."
        if len(strings := [part for part in parts if "string" in _types(part)]) == 1:
            text |= {
                key: value for part in (*strings, node) for key, value in part.items() if key in _OF_TEXT
            }
    passage = {"anyOf": [text, {"type": "null"}]} if "null" in types else text
    passage |= {key: value for key, value in node.items() if key in _KEPT}
    if not with_note:
        return passage
    return passage | {"description": f"{node.get('description', '')} {note}".lstrip()}


def _parts(root: Schema, node: Schema) -> list[Schema]:
    """The node, and the schemas that apply to the same value."""
    parts = [node]
    for part in parts:  # grows
        found: list[Any] = [one for key in ("anyOf", "oneOf", "allOf") for one in _listed(part.get(key))]
        if isinstance(part.get("$ref"), str):
            found.append(resolve(root, part["$ref"]))
        parts += [one for one in found if isinstance(one, dict)][: _MAX_PARTS - len(parts)]
    return parts


def _is_quotable(part: Schema) -> bool:
    is_other = part.keys() & {"enum", "const", "properties", "items"} or part.get("format") == "duration"
    return not is_other and _SCALARS.issuperset(_types(part))


def _types(node: Schema) -> list[str]:
    return [str(name) for name in _listed(node.get("type"))]


def _listed(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
