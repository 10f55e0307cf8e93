"""Read the keywords of one schema that each speak of a single type."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from hfclient.structured.grammar.compiler.intersect import common_step, is_void
from hfclient.structured.grammar.compiler.ir import (
    ANYTHING,
    Array,
    Bound,
    Key,
    Number,
    Object,
    Option,
    Others,
    Scalar,
    Text,
    Values,
    both,
    matches,
)
from hfclient.structured.regex.ecma import is_readable
from hfclient.structured.schema.string_formats import FORM, GENERATED
from hfclient.structured.schema.traversal import Schema

Namer = Callable[[Any], Key]
_TYPES = ("null", "boolean", "string", "number", "array", "object")


def by_type(node: Schema, name: Namer) -> list[Option]:
    kinds = node.get("type", _TYPES)
    options: list[Option] = []
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        match kind:
            case "null":
                options.append(Values(((None,),)))
            case "boolean":
                options.append(Values(((True,), (False,))))
            case "string":
                options.append(_text(node))
            case "integer" | "number":
                options.append(_number(node, whole=kind == "integer"))
            case "array":
                options.append(_array(node, name))
            case "object":
                options.append(_object(node, name))
            case _:
                options += [replace(one, loose=frozenset({"type"})) for one in by_type({}, name)]
    return [option for option in options if not is_void(option)]


def constants(values: list[Any], name: Namer) -> list[Option]:
    scalars = tuple(dict.fromkeys(_scalar(one) for one in values if not isinstance(one, list | dict)))
    options: list[Option] = [Values(scalars)] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = tuple(name({"const": item}) for item in value)
            options.append(Array(prefix=items, least=len(items), most=len(items)))
        elif isinstance(value, dict):
            members = {key: name({"const": item}) for key, item in value.items()}
            options.append(Object(members=members, required=tuple(value), most=len(value)))
    return options


def _scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, bool):
        return (value,)
    return value if isinstance(value, str) else Fraction(str(value))


def _size(node: Schema, noun: str) -> dict[str, Any]:
    most = node.get(f"max{noun}")
    return {"least": int(node.get(f"min{noun}", 0)), "most": math.inf if most is None else int(most)}


def _text(node: Schema) -> Text:
    patterns, loose = [], node.keys() & {"formatMinimum", "formatMaximum"}
    if "pattern" in node:
        patterns += [node["pattern"]] if is_readable(node["pattern"]) else []
        loose |= set() if patterns else {"pattern"}
    comment = str(node.get("$comment"))
    form = comment.removeprefix(FORM) if comment.startswith(FORM) and "format" in node else node.get("format")
    if form in GENERATED:
        patterns.append(GENERATED[form])
    elif "format" in node:
        loose.add("format")
    return Text(patterns=tuple(patterns), loose=frozenset(loose), **_size(node, "Length"))


def _number(node: Schema, *, whole: bool) -> Number:
    def bounds(keyword: str, nudge: int) -> list[Bound]:
        plain, strict = node.get(keyword), node.get(f"exclusive{keyword.title()}")
        if isinstance(strict, bool):  # draft 4
            plain, strict = (None, plain) if strict else (plain, None)
        given = [(plain, 0), (strict, nudge)]
        return [Bound(Fraction(str(at)), by) for at, by in given if at is not None and abs(at) < math.inf]

    step = Fraction(str(node["multipleOf"])) if "multipleOf" in node else None
    return Number(
        low=max(bounds("minimum", 1), default=None),
        high=min(bounds("maximum", -1), default=None),
        step=common_step(step, Fraction(1) if whole else None),
    )


def _array(node: Schema, name: Namer) -> Array:
    prefix, rest = node.get("prefixItems", ()), node.get("items", True)
    if isinstance(rest, list):  # before draft 2020-12
        prefix, rest = rest, node.get("additionalItems", True)
    size = _size(node, "Items")
    loose = node.keys() & {"contains", "unevaluatedItems"}
    if "contains" in node:
        loose |= node.keys() & {"minContains", "maxContains"}
    if node.get("uniqueItems") and size["most"] > 1:
        loose.add("uniqueItems")
    return Array(prefix=tuple(map(name, prefix)), rest=name(rest), loose=frozenset(loose), **size)


def _object(node: Schema, name: Namer) -> Object:
    loose = node.keys() & {"unevaluatedProperties"}
    by_pattern, otherwise = node.get("patternProperties", {}), name(node.get("additionalProperties", True))
    if not all(map(is_readable, by_pattern)):
        by_pattern, otherwise = {}, ANYTHING
        loose |= node.keys() & {"patternProperties", "additionalProperties"}
    patterns = tuple((pattern, name(schema)) for pattern, schema in by_pattern.items())
    members = {
        key: both(name(schema), *(also for pattern, also in patterns if matches(pattern, key)))
        for key, schema in node.get("properties", {}).items()
    }
    required = node.get("required")
    return Object(
        members=members,
        required=tuple(dict.fromkeys(required)) if isinstance(required, list) else (),
        others=(Others(patterns, otherwise),) if patterns or otherwise else (),
        names=name(node.get("propertyNames", True)),
        lists=(tuple(members),) if members else (),
        speaks_of_others=bool(node.keys() & {"additionalProperties", "patternProperties", "propertyNames"})
        or bool(node.get("unevaluatedProperties")),
        loose=frozenset(loose),
        **_size(node, "Properties"),
    )
