"""The JSON schema of a Python type, with every constraint that Pydantic will check.

Pydantic's own leaves much out: any string passes for a `Decimal`, and any key for an `int`. Generation
follows the schema, so what it omits would fail validation without warning. What a schema cannot say gets a
keyword that no grammar enforces, and so shows in `unenforced`.
"""

import json
import re
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from hfclient.structured.regex.string_formats import FORMAT_COMMENT
from hfclient.structured.schema.traversal import Schema, resolve, walk

_NATURAL = "(0|[1-9][0-9]*)"
_DECIMAL = rf"^-?{_NATURAL}(\.[0-9]+)?$"
_ANY_DECIMAL = {"type": "string", "pattern": _DECIMAL}
_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE, "a": re.ASCII}
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_TIME_BOUNDS = {"ge": "formatMinimum", "gt": "formatMinimum", "le": "formatMaximum", "lt": "formatMaximum"}
_MAX_PLACES = 8
_MAX_KEYS = 128


def schema_of(adapter: pydantic.TypeAdapter[Any]) -> Schema:
    schema = adapter.json_schema(schema_generator=_SchemaGenerator)
    for _, node in walk(schema):
        _translate_limits(node)
        _drop_non_finite(node)
        if isinstance(rule := node.get("discriminator"), dict) and "propertyName" in rule:
            _require_tag(schema, node, rule["propertyName"])
    return schema


def _drop_non_finite(node: Schema) -> None:
    """A default may be `math.inf`, which JSON cannot represent."""
    for keyword in node.keys() & {"default", "examples"}:
        try:
            json.dumps(node[keyword], allow_nan=False)
        except ValueError:
            del node[keyword]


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

    def generate_inner(self, schema: Any) -> Schema:
        result = super().generate_inner(schema)
        kind = schema["type"]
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
        names = self._key_schema(self.generate_inner(keys), converts=converts)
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
