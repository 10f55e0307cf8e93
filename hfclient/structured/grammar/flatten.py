"""Rewrite a schema in the plain form that servers' grammar engines read rightly.

xgrammar, llama.cpp and Outlines each read one keyword of a node and ignore its siblings, and none merges
`allOf`. So the schema is lowered to the compiler's IR and written out again. Each node is then `{}`, a
`$ref`, an `anyOf`, an `enum` or one `type` with its own keywords, and leaves nothing to a default.
"""

import json
import math
import re
from fractions import Fraction
from typing import Any, TypeVar

from hfclient.isolation import check_time
from hfclient.structured.grammar import ir
from hfclient.structured.grammar.analysis import Analysis, emit_from
from hfclient.structured.grammar.ir import Ref, Variant
from hfclient.structured.grammar.measures import COMPILED_SCHEMA
from hfclient.structured.grammar.normaliser import BudgetExceeded
from hfclient.structured.regex.string_formats import GENERATED, format_keywords
from hfclient.structured.schema.traversal import Schema, subschemas

_Part = TypeVar("_Part")

_FORMATS = {pattern: name for name, pattern in GENERATED.items()}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_MAX_LISTED_MULTIPLES = 128
_MAX_ADDED_DEFINITIONS = 100


def flatten(schema: Schema, *, close_objects: bool) -> tuple[Schema, set[str]]:
    """The plain form, with every array and object under `$defs`, and the keywords that it loosens."""
    limit = _MAX_ADDED_DEFINITIONS + sum(1 for _ in subschemas(schema))
    return emit_from(
        schema, lambda variant: False, lambda found: _Flattener(found, close_objects).emit(limit)
    )


class _Flattener:
    """Writes each array and object once, so recursion and reuse cost nothing."""

    def __init__(self, analysis: Analysis, close_objects: bool) -> None:
        self._analysis = analysis
        self._normaliser = analysis.normaliser
        self._close_objects = close_objects
        self._definitions: dict[str, Schema] = {}
        self._names: dict[int, str] = {}
        self._pending: list[Variant] = []
        self._unenforced: set[str] = set()
        self._length = 0

    def emit(self, max_definitions: int) -> tuple[Schema, set[str]]:
        root = self._schema(self._analysis.root)
        for variant in self._pending:  # grows as definitions refer to others
            if self._normaliser.negates and len(self._pending) > max_definitions:
                raise BudgetExceeded  # negations can turn a few kilobytes into a megabyte
            body = self._definitions[self._names[id(variant)]]
            if isinstance(variant, ir.ObjectVariant):
                body |= self._object(variant)
            elif isinstance(variant, ir.ArrayVariant):
                body |= self._array(variant)
        return root | ({"$defs": self._definitions} if self._definitions else {}), self._unenforced

    def _schema(self, ref: Ref) -> Schema:
        return self._counted(self._normaliser.annotations(ref)) | self._union(self._analysis.variants(ref))

    def _counted(self, part: _Part) -> _Part:
        """A description or an enum is written again wherever it applies."""
        check_time()
        self._length += len(json.dumps(part, ensure_ascii=False)) if part else 0
        COMPILED_SCHEMA.check(self._length, "The schema")
        return part

    def _union(self, variants: list[Variant]) -> Schema:
        self._normaliser.spend(len(variants))
        self._unenforced.update(*(variant.unenforced for variant in variants))
        if all(anything in variants for anything in ir.ALL_VARIANTS):
            return {}
        branches, constants = list[Schema](), list[ir.Scalar]()
        for variant in variants:
            match variant:
                case ir.EnumVariant():
                    constants += variant.values
                case ir.StringVariant():
                    branches.append(self._counted(self._string(variant)))
                case ir.NumberVariant():
                    branches.append(self._counted(self._number(variant)))
                case _:
                    branches.append(self._reference(variant))
        branches += self._counted(_enums(constants))
        branches = list({repr(branch): branch for branch in branches}.values())
        return branches[0] if len(branches) == 1 else {"anyOf": branches}

    def _reference(self, variant: Variant) -> Schema:
        if id(variant) not in self._names:
            source = variant.source if isinstance(variant, ir.ObjectVariant) else ir.ANYTHING
            annotations = self._counted(self._normaliser.annotations(source))
            # Only letters and digits: llama.cpp would confuse `A_b` with the property `b` of `A`.
            name = re.sub(r"[^A-Za-z0-9]", "", str(annotations.get("title", "")))[:40] or "part"
            while name in self._definitions:
                name += str(len(self._definitions))
            self._names[id(variant)] = name
            self._definitions[name] = {key: annotations[key] for key in annotations if key != "default"}
            self._pending.append(variant)
        return {"$ref": f"#/$defs/{self._names[id(variant)]}"}

    def _string(self, string: ir.StringVariant) -> Schema:
        node: Schema = {"type": "string", **_sizes(string, "Length")}
        for pattern in string.patterns:
            keyword = "format" if pattern in _FORMATS else "pattern"
            if keyword in node:
                self._unenforced.add(keyword)
            else:
                node |= format_keywords(_FORMATS[pattern]) if keyword == "format" else {"pattern": pattern}
        if string.excluded or string.excluded_patterns:
            self._unenforced |= self._normaliser.negating_keywords
        return node

    def _number(self, number: ir.NumberVariant) -> Schema:
        step, low, high = number.step, number.low, number.high
        is_whole = step is not None and step.denominator == 1
        node: Schema = {"type": "integer" if is_whole else "number"}
        if step is not None and step != 1:
            factors = ir.multiples(step, low, high) if low and high and is_whole else None
            if factors is not None and factors.stop - factors.start <= _MAX_LISTED_MULTIPLES:
                return node | {"enum": [int(factor * step) for factor in factors]}
            node["multipleOf"] = _json(step)
        for bound, keyword, inward in (low, "minimum", math.ceil), (high, "maximum", math.floor):
            if bound and is_whole and bound.value.denominator != 1:
                node[keyword] = inward(bound.value)
            elif bound:
                node[f"exclusive{keyword.title()}" if bound.offset else keyword] = _json(bound.value)
        return node

    def _array(self, array: ir.ArrayVariant) -> Schema:
        prefix, rest = self._analysis.items(array)
        node: Schema = {"type": "array", **_sizes(array, "Items")}
        if prefix:
            node["prefixItems"] = [self._schema(ref) for ref in prefix]
        if rest is None:
            return node | {"maxItems": len(prefix)}
        return node | {"items": self._schema(rest)}

    def _object(self, variant: ir.ObjectVariant) -> Schema:
        listed = self._analysis.listed(variant)
        extra = self._analysis.extra_keys(variant, close_objects=self._close_objects)
        node: Schema = {"type": "object"}
        self._counted([*listed, *variant.required])
        if listed:
            # Engines keep to this order, so it is that of a `properties` that lists them all, if one does.
            order = next((names for names in variant.declared if listed.keys() <= set(names)), tuple(listed))
            node["properties"] = {name: self._schema(listed[name]) for name in order if name in listed}
        if variant.required:
            node["required"] = list(variant.required)
        node |= _sizes(variant, "Properties")
        if not extra:
            node["additionalProperties"] = False
            if variant.max_size >= len(listed):
                node.pop("maxProperties", None)
            return node
        if variant.min_size > len(variant.required) + 1:  # a grammar cannot keep unlisted keys distinct
            self._unenforced.add("minProperties")
        if variant.properties.keys() - listed.keys():  # nor keep out the forbidden ones
            self._unenforced |= self._normaliser.negating_keywords or {"properties"}
        return node | self._extra_keys(variant, extra, has_properties=bool(listed))

    def _extra_keys(
        self, variant: ir.ObjectVariant, extra: list[tuple[Variant, Ref]], *, has_properties: bool
    ) -> Schema:
        """One schema for the names of all unlisted keys, and one for their values."""
        values = ir.unique(value for _, value in extra)
        if len(values) == 1:
            node: Schema = {"additionalProperties": self._schema(values[0]) or True}
        else:
            variants = [one for value in values for one in self._analysis.variants(value)]
            node = {"additionalProperties": self._union(variants) or True}
            self._unenforced.add("patternProperties")
        if not variant.patterns and variant.property_names == ir.ANYTHING:
            return node
        keywords = {"patternProperties"} if variant.patterns else set()
        keywords |= {"propertyNames"} if variant.property_names else set()
        if has_properties:  # no engine restricts names beside `properties`
            self._unenforced |= keywords
            return node
        names = [key for key, _ in extra]
        if any(len(key.patterns) > 1 or key.excluded_patterns for key in _strings(names)):
            self._unenforced |= keywords
        plain = [ir.StringVariant(patterns=key.patterns[:1], **_limits(key)) for key in _strings(names)]
        self._unenforced.update(*(key.unenforced for key in names))
        if ir.StringVariant() not in plain:
            node["propertyNames"] = self._union(
                [*plain, *(k for k in names if isinstance(k, ir.EnumVariant))]
            )
        return node


def _strings(variants: list[Variant]) -> list[ir.StringVariant]:
    return [variant for variant in variants if isinstance(variant, ir.StringVariant)]


def _limits(variant: ir.SizedVariant) -> dict[str, Any]:
    return {"min_size": variant.min_size, "max_size": variant.max_size}


def _sizes(variant: ir.SizedVariant, noun: str) -> Schema:
    low = {f"min{noun}": variant.min_size} if variant.min_size else {}
    return low | ({f"max{noun}": int(variant.max_size)} if variant.max_size < math.inf else {})


def _json(value: ir.Scalar) -> Any:
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return value[0] if isinstance(value, tuple) else value


def _enums(constants: list[ir.Scalar]) -> list[Schema]:
    """One node for each type, since tool parsers convert a value by its `type`. Null comes last."""
    by_type: dict[str, list[Any]] = {name: [] for name in _TYPE_NAMES.values()}
    for value in map(_json, ir.unique(constants)):
        check_time()
        by_type[_TYPE_NAMES[type(value)]].append(value)
    nodes: list[Schema] = []
    for name, values in by_type.items():
        if (name, len(values)) in (("null", 1), ("boolean", 2)):
            nodes.append({"type": name})
        elif values:
            nodes.append({"type": name, "enum": values})
    return nodes
