"""The JSON schema of a Python type, with every constraint that Pydantic will check.

Pydantic's own leaves much out: any string passes for a `Decimal`, and any key for an `int`. Generation
follows the schema, so what it omits would fail validation without warning. What a schema cannot say gets a
keyword that no grammar enforces, and so shows in `unenforced`.
"""

import contextlib
import json
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from types import UnionType
from typing import Annotated, Any, NotRequired, Required, Union, get_args, get_origin, get_type_hints

import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from hfclient.errors import UsageError
from hfclient.structured.quotes.schema import has_quotes, unquotable_error
from hfclient.structured.regex.string_formats import FORMAT_COMMENT
from hfclient.structured.schema.adapter import adapter_for, first_keys
from hfclient.structured.schema.traversal import Schema, check_nesting, resolve, shallow, walk

_NATURAL = "(0|[1-9][0-9]*)"
_DECIMAL = rf"^-?{_NATURAL}(\.[0-9]+)?$"
_ANY_DECIMAL = {"type": "string", "pattern": _DECIMAL}
_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE, "a": re.ASCII}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_TIME_BOUNDS = {"ge": "formatMinimum", "gt": "formatMinimum", "le": "formatMaximum", "lt": "formatMaximum"}
_MAX_PLACES = 8
_MAX_KEYS = 128
_JSON_TYPES = ("null", "boolean", "string", "integer", "number", "array", "object")
_COUNTS = {f"{end}{noun}" for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")}


def schema_of(adapter: pydantic.TypeAdapter[Any]) -> Schema:
    schema = adapter.json_schema(schema_generator=_SchemaGenerator)
    check_nesting(schema)
    _make_json(schema)
    schema = dict(json.loads(json.dumps(schema)))  # tuples become lists, and keys strings
    for _, node in walk(schema):
        _translate_limits(node)
        for keyword in [keyword for keyword, value in node.items() if not _is_well_formed(keyword, value)]:
            del node[keyword]  # Pydantic does not validate by it either
    for _, node in walk(schema):
        if isinstance(rule := node.get("discriminator"), dict) and "propertyName" in rule:
            _require_tag(schema, node, rule["propertyName"])
    return schema


def is_decimal_pattern(pattern: str) -> bool:
    """Whether it is one that we or Pydantic write for a `Decimal`."""
    is_limited = pattern.startswith(("^-?((0|[1-9][0-9]", r"^-?(0\.[0-9]{1,"))
    return is_limited or pattern == _DECIMAL or pattern.startswith("^(?!^[-+.]*$)")


def plain_schema(kind: Any) -> Schema:
    """Pydantic's own schema, which does not change with hfclient's version."""
    schema = adapter_for(kind).json_schema()
    try:
        json.dumps(schema, sort_keys=True)
    except TypeError:
        _make_json(schema)
    return schema


def annotated_description(hint: Any) -> str | None:
    """The text in `Annotated[int, "text"]` or `Annotated[int, Doc("text")]`, which Pydantic ignores."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        notes = [
            one.documentation if isinstance(one, typing_extensions.Doc) else one for one in arguments[1:]
        ]
        texts = [note for note in notes if type(note) is str]
        return texts[-1] if texts else annotated_description(arguments[0])
    if origin in (Union, UnionType, Required, NotRequired, typing_extensions.ReadOnly):
        inner = [argument for argument in arguments if argument is not type(None)]
        return annotated_description(inner[0]) if len(inner) == 1 else None
    return None


def _make_json(schema: Schema) -> None:
    """Defaults and `json_schema_extra` may hold anything, such as `math.inf` or a `Decimal`."""
    for pointer, node in walk(schema):
        for keyword, value in shallow(node).items():
            try:
                json.dumps({keyword: value}, allow_nan=False)
            except (TypeError, ValueError):
                _make_keyword_json(pointer, node, keyword)


def _make_keyword_json(pointer: str, node: Schema, keyword: str) -> None:
    value = node.pop(keyword)
    try:
        node.update(json.loads(json.dumps({keyword: value}, allow_nan=False, default=_to_json)))
    except (TypeError, ValueError, OverflowError) as error:
        if keyword in ("enum", "const", "properties"):  # the others can be done without
            raise UsageError(
                f"The schema's {keyword} at {pointer} is not JSON: {error}.",
                hint="Use only strings, finite numbers, booleans, lists and dicts there.",
            ) from None


def _to_json(value: object) -> Any:
    if isinstance(value, Decimal | Fraction):
        return int(value) if value == int(value) else float(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)


def _is_well_formed(keyword: str, value: Any) -> bool:
    """A light check of what `json_schema_extra` may have set, as jsonschema is slow to load."""
    is_number = type(value) in (int, float) and -math.inf < value < math.inf
    match keyword:
        case "type":
            return all(name in _JSON_TYPES for name in (value if isinstance(value, list) else [value]))
        case "pattern" | "format" | "title" | "description" | "$ref" | "$id" | "$schema":
            return isinstance(value, str)
        case "minimum" | "maximum":
            return is_number
        case "exclusiveMinimum" | "exclusiveMaximum":
            return is_number or isinstance(value, bool)
        case "multipleOf":
            return is_number and value > 0
        case "enum":
            return isinstance(value, list)
        case "required":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "allOf" | "anyOf" | "oneOf" | "prefixItems":
            return isinstance(value, list) and all(isinstance(one, dict | bool) for one in value)
        case "items":
            return all(
                isinstance(one, dict | bool) for one in (value if isinstance(value, list) else [value])
            )
        case "not" | "if" | "then" | "else" | "contains" | "additionalProperties" | "propertyNames":
            return isinstance(value, dict | bool)
        case "properties" | "patternProperties" | "dependentSchemas" | "$defs":
            return isinstance(value, dict) and all(isinstance(one, dict | bool) for one in value.values())
        case "dependentRequired" | "dependencies":
            lists = (
                [one for one in value.values() if not isinstance(one, dict)]
                if isinstance(value, dict)
                else [0]
            )
            return all(_is_well_formed("required", one) for one in lists)
    return keyword not in _COUNTS or (is_number and value >= 0)


def _translate_limits(node: Schema) -> None:
    """Pydantic leaves limits on a union, or after a validator, under Python names such as `ge`."""
    names = sorted(node.keys() & {*_BOUNDS, "multiple_of", "max_digits", "decimal_places"})
    limits = {name: node.pop(name) for name in names}
    if limits and _ANY_DECIMAL in node.get("anyOf", ()):
        node["anyOf"].remove(_ANY_DECIMAL)
        if limits.keys() & {"max_digits", "decimal_places"}:
            del node["anyOf"]
            node.update(_decimal(limits))
            return
    for name, limit in limits.items():
        if isinstance(limit, int | float) or re.fullmatch(r"-?[0-9.]+", str(limit)):
            keyword = "multipleOf" if name == "multiple_of" else _BOUNDS.get(name, name)
            node[keyword] = limit if isinstance(limit, int | float) else float(limit)
        else:
            node[_TIME_BOUNDS.get(name, name)] = str(limit)


def _require_tag(root: Schema, node: Schema, tag: str) -> None:
    """A union cannot be read without its tag, even if the tag has a default."""
    node = resolve(root, node["$ref"]) or {} if "$ref" in node else node
    for branch in node.get("oneOf", ()):
        _require_tag(root, branch, tag)
    if tag in node.get("properties", ()):
        node["required"] = [name for name in node["properties"] if name in (tag, *node.get("required", ()))]


class _SchemaGenerator(GenerateJsonSchema):
    """Pydantic's generator, with the constraints that it leaves out."""

    # A default that is not JSON, such as a sentinel, is left out, and still applies.
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def generate_inner(self, schema: Any) -> Schema:
        result = super().generate_inner(schema)
        kind = schema["type"]
        if kind in ("model", "typed-dict", "dataclass") and "cls" in schema:
            _describe_fields(self.resolve_ref_schema(result), schema)
        if "keys_schema" in schema:
            self._constrain_keys(self.resolve_ref_schema(result), schema["keys_schema"])
        elif kind in ("model-fields", "typed-dict", "dataclass-args"):
            _follow_alias_paths(self.resolve_ref_schema(result), schema["fields"])
        elif kind in ("date", "time", "datetime", "timedelta"):
            _constrain_time(self.resolve_ref_schema(result), schema)
        return result

    def str_schema(self, schema: Any) -> Schema:
        result = super().str_schema(schema)
        for keyword, length in ("minLength", "str_min_length"), ("maxLength", "str_max_length"):
            if getattr(self._config, length):
                result.setdefault(keyword, getattr(self._config, length))
        flags = getattr(schema.get("pattern"), "flags", 0)
        if letters := "".join(letter for letter, flag in _FLAGS.items() if flags & flag):
            result["pattern"] = f"(?{letters}){result['pattern']}"
        strips = schema.get("strip_whitespace", self._config.str_strip_whitespace)
        if strips and result.keys() & {"minLength", "pattern"}:  # these are checked after stripping
            result["not"] = {"type": "string", "pattern": r"^\s|\s$"}
        return result

    def chain_schema(self, schema: Any) -> Schema:
        """A string's limits become a later step when they follow a validator."""
        result = super().chain_schema(schema)
        for step in schema["steps"][1:]:
            inner = step.get("schema", step)
            if inner["type"] == "str" and result.get("type") == "string":
                result = self.str_schema(inner) | result
        return result

    def tagged_union_schema(self, schema: Any) -> Schema:
        result = super().tagged_union_schema(schema)
        if callable(schema["discriminator"]):  # a function picks the branch, so they may overlap
            result["anyOf"] = result.pop("oneOf")
        return result

    def decimal_schema(self, schema: Any) -> Schema:
        return _decimal(schema)

    def url_schema(self, schema: Any) -> Schema:
        result, schemes = super().url_schema(schema), schema.get("allowed_schemes")
        if schemes and sorted(schemes) != ["http", "https"]:
            result["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://"
        name = "http-url" if schemes and "pattern" not in result else "url"
        return result | {"$comment": FORMAT_COMMENT + name}

    def complex_schema(self, schema: Any) -> Schema:
        return super().complex_schema(schema) | {"format": "complex"}

    def json_schema(self, schema: Any) -> Schema:
        return super().json_schema(schema) | {"format": "json"}

    def _constrain_keys(self, node: Schema, keys: Any) -> None:
        if patterns := node.pop("patternProperties", None):  # that keyword would allow any other key
            (node["additionalProperties"],) = patterns.values()
        converts = keys["type"] != "literal" and (keys["type"] != "enum" or "sub_type" in keys)
        if has_quotes(key := self.generate_inner(keys)):
            raise unquotable_error("A dict's key")
        names = self._key_schema(key, converts=converts)
        node.pop("propertyNames", None)
        if names:
            node["propertyNames"] = names

    def _key_schema(self, node: Schema, *, converts: bool) -> Schema:
        """The strings that Pydantic reads as a value of `node`."""
        node = self.resolve_ref_schema(node)
        if "anyOf" in node:
            branches = [self._key_schema(branch, converts=converts) for branch in node["anyOf"]]
            return {"anyOf": branches} if all(branches) else {}
        if values := [node["const"]] if "const" in node else node.get("enum"):
            return {"enum": [str(one) for one in values if isinstance(one, str) or converts]}
        match node.get("type", "string"):
            case "string":
                return {key: node[key] for key in node if key not in ("type", "title", "description")}
            case list(types):
                union = {"anyOf": [node | {"type": kind} for kind in types]}
                return self._key_schema(union, converts=converts)
            case "boolean":
                return {"enum": ["true", "false"]}
            case "integer" | "number":
                return _numeric_key(node)
        return {"enum": []}


def _describe_fields(node: Schema, schema: Any) -> None:
    hints = {}
    if hasattr(schema["cls"], "__pydantic_fields__"):
        hints = {
            name: field.rebuild_annotation() for name, field in schema["cls"].__pydantic_fields__.items()
        }
    else:
        with contextlib.suppress(NameError, TypeError):  # Pydantic can see the names in more scopes
            hints = get_type_hints(schema["cls"], include_extras=True)
    while "fields" not in schema or schema["type"] == "dataclass":
        if (schema := schema.get("schema")) is None:
            return
    fields, properties = schema["fields"], node.get("properties")
    for name, field in fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields):
        if isinstance(properties, dict) and (text := annotated_description(hints.get(name))):
            shown = [properties[key] for key in (*first_keys(field), name) if key in properties]
            if shown:
                shown[0].setdefault("description", text)


def _decimal(schema: Any) -> Schema:
    digits, places, step = map(schema.get, ("max_digits", "decimal_places", "multiple_of"))
    bounds = {keyword: float(schema[name]) for name, keyword in _BOUNDS.items() if name in schema}
    if digits is None and places is None:
        number = {"type": "number", **bounds, **({"multipleOf": float(step)} if step else {})}
        return number if bounds or step else {"anyOf": [number, dict(_ANY_DECIMAL)]}
    # Each way to split the digits before and after the decimal point.
    splits = [places] if places is not None else range(min(digits, _MAX_PLACES) + 1)
    wholes = {after: None if digits is None else max(0, digits - after) for after in splits}
    if not (bounds or step):
        patterns = [_decimal_pattern(whole, after) for after, whole in wholes.items()]
        return {"type": "string", "pattern": f"^-?({'|'.join(patterns)})$"}
    branches = []
    for after, whole in wholes.items():
        unit = Decimal(10) ** -after
        branch: Schema = {"type": "number", **bounds, "multipleOf": float(step or unit)}
        if step and step % unit:
            branch["allOf"] = [{"multipleOf": float(unit)}]
        if whole is not None:
            branch["exclusiveMinimum"] = max(-(10**whole), branch.get("exclusiveMinimum", -(10**whole)))
            branch["exclusiveMaximum"] = min(10**whole, branch.get("exclusiveMaximum", 10**whole))
        branches.append(branch)
    return branches[0] if len(branches) == 1 else {"anyOf": branches}


def _decimal_pattern(whole: int | None, places: int) -> str:
    fraction = rf"\.[0-9]{{1,{places}}}" if places else ""
    if whole == 0:
        return f"0{fraction}"
    integer = _NATURAL if whole is None else f"(0|[1-9][0-9]{{0,{whole - 1}}})"
    return f"{integer}({fraction})?" if places else integer


def _numeric_key(node: Schema) -> Schema:
    limits = {key: node[key] for key in (*_BOUNDS.values(), "multipleOf") if key in node}
    if node["type"] == "number":
        return {"pattern": _DECIMAL} | ({"format": "number-in-range"} if limits else {})
    low = limits.get("minimum", limits["exclusiveMinimum"] + 1 if "exclusiveMinimum" in limits else None)
    high = limits.get("maximum", limits["exclusiveMaximum"] - 1 if "exclusiveMaximum" in limits else None)
    if isinstance(low, int) and isinstance(high, int) and high - low < _MAX_KEYS:
        return {"enum": [str(key) for key in range(low, high + 1) if not key % limits.get("multipleOf", 1)]}
    if len(limits) == 1 and low in (0, 1):
        return {"pattern": "^[1-9][0-9]*$" if low else f"^{_NATURAL}$"}
    return {"pattern": "^(0|-?[1-9][0-9]*)$"} | ({"format": "integer-in-range"} if limits else {})


def _constrain_time(node: Schema, schema: Any) -> None:
    if node.get("format") in ("time", "date-time"):
        if schema.get("tz_constraint") == "naive":
            node["format"] += "-local"
        elif "tz_constraint" not in schema:  # or the model would have to invent a zone
            node["$comment"] = f"{FORMAT_COMMENT}{node['format']}-any"
    node.update({keyword: str(schema[name]) for name, keyword in _TIME_BOUNDS.items() if name in schema})
    if "now_op" in schema:
        node["formatMaximum" if schema["now_op"] == "past" else "formatMinimum"] = "now"


def _follow_alias_paths(node: Schema, fields: Any) -> None:
    """Move each field with an `AliasPath` to the nested position that Pydantic reads it from."""
    for name, field in fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields):
        alias = field.get("validation_alias")
        if not isinstance(alias, list) or name not in node.get("properties", ()):
            continue
        paths = alias if isinstance(alias[0], list) else [alias]
        if any(len(path) == 1 for path in paths) and len(paths) > 1:
            continue
        (head, *steps), inner = paths[0], node["properties"].pop(name)
        for step in reversed(steps):
            if isinstance(step, str):
                inner = {"type": "object", "properties": {step: inner}, "required": [step]}
            elif step >= 0:
                inner = {"type": "array", "prefixItems": [*[{}] * step, inner], "minItems": step + 1}
            else:
                inner = {"type": "array", "items": inner, "minItems": -step}
        earlier = node["properties"].get(head)
        node["properties"][head] = {"allOf": [earlier, inner]} if earlier else inner
        required = [head if key == name else key for key in node.get("required", ())]
        node["required"] = list(dict.fromkeys(required))
