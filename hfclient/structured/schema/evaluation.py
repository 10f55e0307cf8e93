"""Apply a linked schema to a value, in time that grows with the product of their sizes at worst.

jsonschema's own walk is exponential in the depth of a recursive `anyOf`, quadratic in `uniqueItems`, matches
patterns with `re`, and overflows the stack. Here each reference is applied to a value only once, and the
stack is a list of generators. The keywords that apply no subschema, and are cheap, stay jsonschema's.
"""

import json
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import jsonschema

from hfclient.errors import Violation
from hfclient.isolation import check_time
from hfclient.structured.regex.foreign import is_valid_pattern
from hfclient.structured.regex.matching import matches_python
from hfclient.structured.regex.string_formats import ACCEPTED, conforms
from hfclient.structured.schema.traversal import Schema

MAX_DEPTH = 256
MAX_VIOLATIONS = 1000

REF_HIDES_SIBLINGS = {getattr(jsonschema, f"Draft{number}Validator") for number in (3, 4, 6, 7)}
_DELEGATED = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minProperties", "maxProperties", "required", "dependentRequired"),
}
_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
_MAX_SHOWN = 2000
_SHORT_STRING = 1000  # the patterns of formats are linear, so `re` is quick on these


class TooDeep(Exception):
    """The schema reaches more than `MAX_DEPTH` levels into the value."""


@dataclass(frozen=True)
class LinkedSchema:
    """A valid schema in which `follow` gives the target of each `$ref`."""

    root: Schema
    draft: Any
    follow: Callable[[str], Any]
    has_unevaluated: bool


class _Fault(NamedTuple):
    """A violation whose message is not yet written, as most are dropped by an `anyOf` or a `not`."""

    loc: tuple[str | int, ...]
    keyword: str
    template: str
    shown: tuple[Any, ...]


class _Visit:
    """One subschema applied to one value, and what came of it."""

    __slots__ = ("depth", "evaluated", "faults", "most_faults", "schema", "value")

    def __init__(self, schema: Any, value: Any, depth: int, most_faults: int) -> None:
        self.schema = schema
        self.value = value
        self.depth = depth
        self.most_faults = most_faults
        self.faults: list[_Fault] = []
        self.evaluated: set[str | int] = set()
        """The keys or indexes that `unevaluatedProperties` and `unevaluatedItems` leave alone."""

    def fail(self, keyword: str, template: str, *shown: Any) -> None:
        self.faults.append(_Fault((), keyword, template, shown))

    def trial(self, schema: Any) -> "_Visit":
        """A visit that only finds out whether this value is valid under `schema`."""
        return _Visit(schema, self.value, self.depth, 1)

    def trial_of(self, schema: Any, part: Any) -> "_Visit":
        return _Visit(schema, part, self.depth + 1, 1)

    def absorb(self, other: "_Visit") -> None:
        self.faults += other.faults[: max(0, self.most_faults - len(self.faults))]
        self.evaluated |= other.evaluated


_Visits = Generator[_Visit, None, None]
"""Yields the visits that it needs, and is resumed when each is finished."""


def find_violations(schema: LinkedSchema, value: Any) -> list[Violation]:
    """The first `MAX_VIOLATIONS`. Call it under `bounded`."""
    root = _Visit(schema.root, value, 0, MAX_VIOLATIONS)
    evaluator = _Evaluator(schema)
    stack = [evaluator.run(root)]
    while stack:
        check_time()
        if (visit := next(stack[-1], None)) is None:
            stack.pop()
        elif visit.depth > MAX_DEPTH:
            raise TooDeep
        else:
            stack.append(evaluator.run(visit))
    return [
        Violation(loc=loc, msg=template.format(*map(_show, shown)) if shown else template, type=keyword)
        for loc, keyword, template, shown in root.faults[:MAX_VIOLATIONS]
    ]


class _Evaluator:
    """The keywords, and what is remembered during one validation."""

    def __init__(self, schema: LinkedSchema) -> None:
        self._schema = schema
        self._keywords = schema.draft.VALIDATORS
        self._is_draft3 = schema.draft is jsonschema.Draft3Validator
        self._floats_may_be_integers = "const" in self._keywords  # from draft 6
        self._followed: dict[tuple[int, int, int], _Visit] = {}
        self._options: dict[int, set[str]] = {}

    def run(self, visit: _Visit) -> _Visits:
        schema = visit.schema
        if isinstance(schema, bool):
            if not schema:
                visit.fail("false_schema", "False schema does not allow {}", visit.value)
            return
        if "$ref" in schema and self._schema.draft in REF_HIDES_SIBLINGS:
            schema = {"$ref": schema["$ref"]}
        for keyword, argument in schema.items():
            if keyword not in self._keywords and keyword != "dependencies":
                continue
            if keyword in _DELEGATED:
                for error in self._keywords[keyword](self, argument, visit.value, schema):
                    check_time()
                    visit.fail(keyword, error.message)
                    if len(visit.faults) >= visit.most_faults:
                        return
            elif (rule := _RULES.get(keyword)) and isinstance(visit.value, rule[0]):
                yield from rule[1](self, visit, keyword, argument) or ()
                if len(visit.faults) >= visit.most_faults:
                    return
        if self._schema.has_unevaluated and isinstance(visit.value, dict | list):
            yield from self._unevaluated(visit)

    def is_type(self, value: Any, name: str) -> bool:
        """jsonschema's keywords call this."""
        actual = _TYPES[type(value)]
        if name == "integer" and actual == "number":
            return bool(self._floats_may_be_integers and value.is_integer())
        return name in (actual, "any") or (name == "number" and actual == "integer")

    def _type(self, visit: _Visit, keyword: str, types: Any) -> _Visits:
        """Draft 3 also takes schemas as types, and negates them as `disallow`."""
        types, found = types if isinstance(types, list) else [types], False
        for kind in types:
            if isinstance(kind, str):
                found = self.is_type(visit.value, kind)
            else:
                yield (trial := visit.trial(kind))
                found = not trial.faults
            if found:
                break
        if keyword == "type" and not found:
            visit.fail(keyword, "{} is not of type " + _places(types), visit.value, *types)
        elif keyword == "disallow" and found:
            visit.fail(keyword, "{} is disallowed for {}", kind, visit.value)

    def _enum(self, visit: _Visit, keyword: str, options: list[Any]) -> None:
        if len(options) < 100 and isinstance(visit.value, str):
            is_listed = visit.value in options
        else:
            if id(options) not in self._options:
                self._options[id(options)] = set(map(_identity, options))
            is_listed = _identity(visit.value) in self._options[id(options)]
        if not is_listed:
            visit.fail(keyword, "{} is not one of {}", visit.value, options)

    def _const(self, visit: _Visit, keyword: str, expected: Any) -> None:
        if visit.value != expected or _identity(visit.value) != _identity(expected):
            visit.fail(keyword, "{} was expected", expected)

    def _unique_items(self, visit: _Visit, keyword: str, is_wanted: bool) -> None:
        if is_wanted and len(set(map(_identity, visit.value))) < len(visit.value):
            visit.fail(keyword, "{} has non-unique elements", visit.value)

    def _multiple_of(self, visit: _Visit, keyword: str, step: float) -> None:
        """In decimal, as the numbers were written: as floats, 19.99 is no multiple of 0.01."""
        if not isinstance(visit.value, bool) and Fraction(str(visit.value)) % Fraction(str(step)):
            visit.fail(keyword, "{} is not a multiple of {}", visit.value, step)

    def _pattern(self, visit: _Visit, keyword: str, pattern: str) -> None:
        if not matches_python(pattern, visit.value):
            visit.fail(keyword, "{} does not match {}", visit.value, pattern)

    def _format(self, visit: _Visit, keyword: str, name: str) -> None:
        if not _has_format(name, visit.value):
            visit.fail(keyword, "{} is not a {}", visit.value, name)

    def _reference(self, visit: _Visit, keyword: str, reference: str) -> _Visits:
        target = self._schema.follow(reference)
        key = id(target), id(visit.value), visit.most_faults
        if key not in self._followed:
            yield (inner := _Visit(target, visit.value, visit.depth, visit.most_faults))
            self._followed[key] = inner
        visit.absorb(self._followed[key])

    def _all_of(self, visit: _Visit, keyword: str, schemas: Any) -> _Visits:
        for schema in schemas if isinstance(schemas, list) else [schemas]:
            yield (inner := _Visit(schema, visit.value, visit.depth, visit.most_faults))
            visit.absorb(inner)
            if len(visit.faults) >= visit.most_faults:
                return

    def _alternatives(self, visit: _Visit, keyword: str, schemas: list[Any]) -> _Visits:
        valid = []
        for schema in schemas:
            yield (trial := visit.trial(schema))
            if not trial.faults:
                valid.append(schema)
                visit.absorb(trial)
                if keyword == "anyOf" and not self._schema.has_unevaluated:
                    return
        if not valid:
            visit.fail(keyword, "{} is not valid under any of the given schemas", visit.value)
        elif keyword == "oneOf" and len(valid) > 1:
            visit.fail(keyword, "{} is valid under each of " + _places(valid), visit.value, *valid)

    def _not(self, visit: _Visit, keyword: str, schema: Any) -> _Visits:
        yield (trial := visit.trial(schema))
        if not trial.faults:
            visit.fail(keyword, "{} should not be valid under {}", visit.value, schema)

    def _if(self, visit: _Visit, keyword: str, schema: Any) -> _Visits:
        yield (trial := visit.trial(schema))
        if not trial.faults:
            visit.absorb(trial)
        yield from self._all_of(visit, keyword, [visit.schema.get("else" if trial.faults else "then", True)])

    def _dependencies(self, visit: _Visit, keyword: str, dependencies: Schema) -> _Visits:
        for name, needed in dependencies.items():
            if name not in visit.value:
                continue
            if isinstance(needed, dict | bool):
                yield from self._all_of(visit, keyword, [needed])
                continue
            for other in [needed] if isinstance(needed, str) else needed:
                if other not in visit.value:
                    visit.fail(keyword, "{} is a dependency of {}", other, name)

    def _parts(self, visit: _Visit, parts: Iterable[tuple[Any, Any]]) -> _Visits:
        """Apply a subschema to each of some keys or indexes."""
        for key, schema in parts:
            yield (inner := _Visit(schema, visit.value[key], visit.depth + 1, visit.most_faults))
            if self._schema.has_unevaluated:
                visit.evaluated.add(key)
            if inner.faults:
                visit.faults += [fault._replace(loc=(key, *fault.loc)) for fault in inner.faults]
                if len(visit.faults) >= visit.most_faults:
                    return

    def _properties(self, visit: _Visit, keyword: str, schemas: Schema) -> _Visits:
        if self._is_draft3:
            for name, schema in schemas.items():
                if schema.get("required") and name not in visit.value:
                    visit.faults.append(_Fault((name,), "required", "{} is a required property", (name,)))
        return self._parts(visit, [pair for pair in schemas.items() if pair[0] in visit.value])

    def _pattern_properties(self, visit: _Visit, keyword: str, schemas: Schema) -> _Visits:
        pairs = ((key, schemas[one]) for one in schemas for key in visit.value if matches_python(one, key))
        return self._parts(visit, pairs)

    def _additional_properties(self, visit: _Visit, keyword: str, schema: Any) -> _Visits:
        listed, patterns = visit.schema.get("properties", ()), visit.schema.get("patternProperties", ())
        extras = [
            key
            for key in visit.value
            if key not in listed and not any(matches_python(pattern, key) for pattern in patterns)
        ]
        if schema is not False:
            yield from self._parts(visit, ((key, schema) for key in extras))
        elif extras and patterns:
            verb = "does" if len(extras) == 1 else "do"
            template = f"{_places(extras)} {verb} not match any of the regexes: {_places(patterns)}"
            visit.fail(keyword, template, *sorted(extras), *sorted(patterns))
        elif extras:
            visit.fail(keyword, _not_allowed("Additional properties", extras), *sorted(extras))

    def _property_names(self, visit: _Visit, keyword: str, schema: Any) -> _Visits:
        for key in visit.value:
            yield (inner := _Visit(schema, key, visit.depth, visit.most_faults))
            visit.absorb(inner)

    def _items(self, visit: _Visit, keyword: str, schema: Any) -> _Visits:
        """`prefixItems` and `items` or, before 2020, a list as `items` and `additionalItems`."""
        if isinstance(schema, list):
            yield from self._parts(visit, enumerate(schema[: len(visit.value)]))
            return
        if keyword == "additionalItems":
            prefix = visit.schema.get("items")
        else:
            prefix = visit.schema.get("prefixItems", []) if "prefixItems" in self._keywords else []
        if not isinstance(prefix, list):
            return
        if schema is not False:
            yield from self._parts(visit, ((at, schema) for at in range(len(prefix), len(visit.value))))
        elif extras := visit.value[len(prefix) :]:
            visit.fail(keyword, _not_allowed("Additional items", extras), *extras)

    def _contains(self, visit: _Visit, keyword: str, schema: Any) -> _Visits:
        bounds = {} if self._schema.draft in REF_HIDES_SIBLINGS else visit.schema  # they came in 2019
        least, most, count = bounds.get("minContains", 1), bounds.get("maxContains", len(visit.value)), 0
        for index, item in enumerate(visit.value):
            yield (trial := visit.trial_of(schema, item))
            if not trial.faults:
                count += 1
                visit.evaluated.add(index)
        if count > most:
            visit.fail("maxContains", "Too many items match the given schema (expected at most {})", most)
        elif 0 < count < least:
            template = "Too few items match the given schema (expected at least {} but only {} matched)"
            visit.fail("minContains", template, least, count)
        elif count < least:
            visit.fail(keyword, "{} does not contain items matching the given schema", visit.value)

    def _unevaluated(self, visit: _Visit) -> _Visits:
        """It comes last, since it depends on all the other keywords."""
        value, is_object = visit.value, isinstance(visit.value, dict)
        keyword = "unevaluatedProperties" if is_object else "unevaluatedItems"
        if keyword not in visit.schema or keyword not in self._keywords:
            return
        extras = []
        for key in value if is_object else range(len(value)):
            if key not in visit.evaluated:
                yield (trial := visit.trial_of(visit.schema[keyword], value[key]))
                visit.evaluated.add(key)
                if trial.faults:
                    extras.append(key if is_object else value[key])
        if extras:
            noun = "Unevaluated properties" if is_object else "Unevaluated items"
            visit.fail(keyword, _not_allowed(noun, extras), *extras)


# For each keyword, the values that it applies to, and its method.
_RULES: dict[str, tuple[Any, Callable[[_Evaluator, _Visit, str, Any], _Visits | None]]] = {
    **dict.fromkeys(("type", "disallow"), (object, _Evaluator._type)),
    **dict.fromkeys(("allOf", "extends"), (object, _Evaluator._all_of)),
    **dict.fromkeys(("anyOf", "oneOf"), (object, _Evaluator._alternatives)),
    **dict.fromkeys(("multipleOf", "divisibleBy"), (int | float, _Evaluator._multiple_of)),
    **dict.fromkeys(("dependencies", "dependentSchemas"), (dict, _Evaluator._dependencies)),
    **dict.fromkeys(("items", "prefixItems", "additionalItems"), (list, _Evaluator._items)),
    "$ref": (object, _Evaluator._reference),
    "enum": (object, _Evaluator._enum),
    "const": (object, _Evaluator._const),
    "not": (object, _Evaluator._not),
    "if": (object, _Evaluator._if),
    "pattern": (str, _Evaluator._pattern),
    "format": (str, _Evaluator._format),
    "uniqueItems": (list, _Evaluator._unique_items),
    "contains": (list, _Evaluator._contains),
    "properties": (dict, _Evaluator._properties),
    "patternProperties": (dict, _Evaluator._pattern_properties),
    "additionalProperties": (dict, _Evaluator._additional_properties),
    "propertyNames": (dict, _Evaluator._property_names),
}

_write_sorted = json.JSONEncoder(sort_keys=True).encode
_read_whole_as_int = json.JSONDecoder(
    parse_float=lambda text: int(number) if (number := float(text)).is_integer() else number
).decode


def _identity(value: Any) -> str:
    """The same for values that JSON Schema calls equal: 1 is 1.0, and is not `true`."""
    check_time()
    if isinstance(value, str):
        return '"' + value
    return _write_sorted(_read_whole_as_int(json.dumps(value)))


def _has_format(name: str, text: str) -> bool:
    """jsonschema's own format checks depend on which further packages are installed."""
    if name in ACCEPTED:
        return (
            conforms(name, text) if len(text) < _SHORT_STRING else matches_python(ACCEPTED[name], text, True)
        )
    if name == "regex":
        return is_valid_pattern(text)
    return name != "idn-email" or "@" in text


def _places(values: Iterable[Any]) -> str:
    return ", ".join("{}" for _ in values)


def _not_allowed(noun: str, extras: list[Any]) -> str:
    return f"{noun} are not allowed ({_places(extras)} {'was' if len(extras) == 1 else 'were'} unexpected)"


def _show(value: Any) -> str:
    check_time()
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."
