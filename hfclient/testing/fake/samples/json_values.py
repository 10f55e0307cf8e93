"""Make up a JSON value that fits a schema.

The compiler's normaliser resolves references and combinators. The plainest value of the result is tried
first, and then random ones, for the keywords that the compiler leaves to validation.
"""

import contextlib
import functools
import itertools
import json
import math
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from hfclient.structured.grammar import ir
from hfclient.structured.grammar.normaliser import BudgetExceeded, Normaliser
from hfclient.structured.regex.examples import MAX_LENGTH, examples
from hfclient.structured.regex.string_formats import GENERATED
from hfclient.structured.schema.resolution import ResolvedSchema
from hfclient.structured.schema.traversal import Schema, check_nesting, walk
from hfclient.structured.schema.validator import SchemaValidator
from hfclient.testing.fake.samples import FAMILIAR_STRINGS

_ATTEMPTS = 60
_MAX_STEPS = 50_000
_MAX_OPTIONAL_DEPTH = 3  # deeper arrays and objects hold only what they must
_NULL = (None,)
# Formats that Pydantic checks and the compiler does not know.
_BY_FORMAT = {
    **dict.fromkeys(("ipvanyaddress", "ipv4interface", "ipvanyinterface"), "192.0.2.1"),
    **dict.fromkeys(("ipv4network", "ipvanynetwork"), "192.0.2.0/24"),
    **dict.fromkeys(("ipv6network", "ipv6interface"), "2001:db8::/32"),
    **dict.fromkeys(("name-email", "idn-email"), "user@example.com"),
    **dict.fromkeys(("base64", "base64url"), "dGV4dA=="),
    "fraction": "1/2",
    "zoneinfo": "UTC",
}


class _DeadEnd(Exception):
    """No value was found along this path, so the caller backtracks."""


@functools.lru_cache(maxsize=256)
def sample_json(source: str) -> str | None:
    schema, narrowed = json.loads(source), json.loads(source)
    check_nesting(schema)
    validator = SchemaValidator(source)
    _narrow(narrowed)
    builders = [_ValueBuilder(narrowed), _ValueBuilder(schema), _ValueBuilder(schema, negates=False)]
    for attempt, builder in itertools.product(range(_ATTEMPTS), builders):
        with contextlib.suppress(_DeadEnd, BudgetExceeded, RecursionError):
            text = json.dumps(builder.build(random.Random(attempt) if attempt else None), ensure_ascii=False)
            if not validator.validate(text)[1]:
                return text
    return None


def _narrow(schema: Schema) -> None:
    """Steer the schema towards values that pass the checks which the compiler cannot see."""
    for _, node in list(walk(schema)):
        hints: list[Any] = []
        if "contains" in node and (count := int(node.get("minContains", 1))):
            hints.append({"items": [node["contains"]] * count, "minItems": count})
        if node.get("minItems", 0) > 1 and "prefixItems" not in node:
            hints.append({"uniqueItems": True})  # no server is told that an array is a set
        # hfclient tells the model, in the description, of a format that the server does not enforce.
        told = re.search(r"\(Format: ([^()]+)\)$", str(node.get("description")))
        name = told[1] if told else str(node.get("format"))
        if name in _BY_FORMAT:
            hints.append({"const": _BY_FORMAT[name]})
        elif told:
            hints.append({"pattern": GENERATED[name]} if name in GENERATED else {"format": name})
        if isinstance(node.get("examples"), list) and node["examples"]:
            hints.append({"anyOf": [{"const": node["examples"][0]}, {}]})
        if hints:
            node["allOf"] = [*hints, *node.get("allOf", ())]


class _ValueBuilder:
    """Builds values of one schema. `path` is always the schemas from the root down to the value in hand."""

    def __init__(self, schema: Schema, *, negates: bool = True) -> None:
        self._normaliser = Normaliser(ResolvedSchema(schema), lambda string: False, negates=negates)
        self._root = self._normaliser.ref(schema)
        self._rng: random.Random | None = None
        self._steps = 0

    def build(self, rng: random.Random | None) -> Any:
        """A random value or, without `rng`, the plainest."""
        self._rng = rng
        return self._value(self._root, ())

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise BudgetExceeded

    def _value(self, ref: ir.Ref, path: tuple[ir.Ref, ...]) -> Any:
        self._spend(1)
        variants = sorted(self._normaliser.variants(ref), key=_is_null)
        if self._rng:
            self._rng.shuffle(variants)
        elif ref == ir.ANYTHING:
            return FAMILIAR_STRINGS[0]
        for variant in variants:
            if not (ref in path and _has_children(variant)):  # a recursive schema ends in a leaf
                with contextlib.suppress(_DeadEnd):
                    return self._from_variant(variant, (*path, ref))
        raise _DeadEnd

    def _from_variant(self, variant: ir.Variant, path: tuple[ir.Ref, ...]) -> Any:
        if isinstance(variant, ir.SizedVariant) and variant.min_size > MAX_LENGTH:
            raise _DeadEnd
        if isinstance(variant, ir.EnumVariant):
            values = sorted(variant.values, key=lambda value: value == _NULL)
            return _unboxed(self._rng.choice(values) if self._rng else values[0])
        if isinstance(variant, ir.ArrayVariant):
            return self._array(variant, path)
        if isinstance(variant, ir.ObjectVariant):
            return self._object(variant, path)
        assert isinstance(variant, ir.StringVariant | ir.NumberVariant)
        candidates = (
            self._strings(variant) if isinstance(variant, ir.StringVariant) else self._numbers(variant)
        )
        for value in candidates:
            self._spend(2)
            if variant.admits(value):
                return _unboxed(value)
        raise _DeadEnd

    def _strings(self, string: ir.StringVariant) -> Iterator[str]:
        if self._rng is None:
            yield from FAMILIAR_STRINGS
        sources = [examples(pattern, string.min_size, self._rng) for pattern in string.patterns or ["[a-z]*"]]
        for texts in zip(*sources, strict=False):
            for text in (*texts, "".join(texts)):
                # A pattern may match anywhere, so a text that is too short can be padded.
                yield from (text, text.ljust(string.min_size, "a"), text.rjust(string.min_size, "a"))
        yield from ("", *FAMILIAR_STRINGS)

    def _numbers(self, number: ir.NumberVariant) -> Iterator[Fraction]:
        low, high = (bound and bound.value for bound in (number.low, number.high))
        target = Fraction(self._rng.randint(-20, 100) if self._rng else 1)
        if self._rng and low is not None:
            target = low + Fraction(self._rng.randint(0, 100), 100) * (100 if high is None else high - low)
        elif self._rng and high is not None:
            target = high - self._rng.randint(0, 100)
        target = target if low is None else max(target, low)
        target = target if high is None else min(target, high)
        for step in [number.step] if number.step else [Fraction(1, 10**digits) for digits in range(18)]:
            yield from (step * (math.floor(target / step) + offset) for offset in (0, 1, -1))
        yield target

    def _array(self, array: ir.ArrayVariant, path: tuple[ir.Ref, ...]) -> list[Any]:
        # One item is of more use to a test than none.
        wanted = self._rng.randint(0, 3) if self._rng else max(1, len(array.prefix))
        if len(path) > _MAX_OPTIONAL_DEPTH or path[-1] in path[:-1]:
            wanted = 0
        items: list[Any] = []
        with contextlib.suppress(_DeadEnd):
            while len(items) < max(array.min_size, min(wanted, array.max_size)):
                taken = items if "uniqueItems" in array.unenforced else []
                items.append(self._distinct_value(array.item(len(items)), taken, path))
        if len(items) < array.min_size:
            raise _DeadEnd
        return items

    def _distinct_value(self, ref: ir.Ref, taken: list[Any], path: tuple[ir.Ref, ...]) -> Any:
        before = self._rng
        try:
            for attempt in range(100 + 20 * len(taken)):
                if (value := self._value(ref, path)) not in taken:
                    return value
                self._rng = before or random.Random(f"{len(taken)} {attempt}")
        finally:
            self._rng = before
        raise _DeadEnd

    def _object(self, variant: ir.ObjectVariant, path: tuple[ir.Ref, ...]) -> dict[str, Any]:
        values = {name: self._value(variant.value(name), path) for name in variant.required}
        optional = self._rng.randint(0, 2) if self._rng and len(path) <= _MAX_OPTIONAL_DEPTH else 0
        wanted = min(max(variant.min_size, len(values) + optional), variant.max_size)
        for name in self._keys(variant, int(wanted)) if len(values) < wanted else ():
            rules = self._normaliser.variants(variant.property_names)
            if name not in values and any(rule.admits(name) for rule in rules):
                with contextlib.suppress(_DeadEnd):
                    values[name] = self._value(variant.value(name), path)
            if len(values) >= wanted:
                break
        if len(values) < variant.min_size:
            raise _DeadEnd
        return {name: values[name] for name in (*variant.properties, *values) if name in values}

    def _keys(self, variant: ir.ObjectVariant, count: int) -> Iterator[str]:
        listed = list(variant.properties)
        yield from self._rng.sample(listed, len(listed)) if self._rng else listed
        if len(variant.required) >= variant.min_size:  # keys are made up only where they are needed
            return
        for rule in self._normaliser.variants(variant.property_names) if variant.property_names else ():
            if isinstance(rule, ir.EnumVariant):
                yield from (value for value in rule.values if isinstance(value, str))
            elif isinstance(rule, ir.StringVariant):
                yield from self._strings(rule)
        for pattern in variant.patterns:
            yield from examples(pattern)
        yield from (str(number) for number in range(1, count + 1))  # these suit dict[int, ...] too


def _has_children(variant: ir.Variant) -> bool:
    return bool(variant.required_refs()) or (isinstance(variant, ir.ObjectVariant) and variant.min_size > 0)


def _is_null(variant: ir.Variant) -> bool:
    return isinstance(variant, ir.EnumVariant) and variant.values == (_NULL,)


def _unboxed(value: ir.Scalar) -> Any:
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return value[0] if isinstance(value, tuple) else value
