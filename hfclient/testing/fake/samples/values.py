"""A JSON value that fits a schema.

The schema compiler works out references and combinators. The plainest value of what remains is tried first,
and then random ones, for the keywords that the compiler leaves to validation.
"""

import contextlib
import itertools
import json
import math
import random
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from hfclient.structured.grammar.compiler.ir import (
    Array,
    Key,
    Number,
    Object,
    Option,
    Scalar,
    Sized,
    Text,
    Values,
)
from hfclient.structured.grammar.compiler.options import Options, TooCostly
from hfclient.structured.grammar.compiler.subtract import TooHard
from hfclient.structured.regex.ecma import for_python
from hfclient.structured.schema.document import Document
from hfclient.structured.schema.traversal import Schema, check_nesting, walk
from hfclient.structured.schema.validator import Validator
from hfclient.testing.fake.samples.strings import LONGEST, spellings

_ATTEMPTS = 60
_MOST_STEPS = 50_000
_DEEPEST_EXTRA = 3
_FAMILIAR = (
    *("text", "2024-01-15", "2024-01-15T12:30:00Z", "2024-01-15T12:30:00", "12:30:00Z", "12:30:00", "P1D"),
    *("https://example.com/", "user@example.com", "192.0.2.1", "2001:db8::1"),
    "123e4567-e89b-42d3-a456-426614174000",
)
# Formats that Pydantic checks and the compiler does not know.
_BY_FORMAT = {
    **dict.fromkeys(("ipvanyaddress", "ipv4interface", "ipvanyinterface"), "192.0.2.1"),
    **dict.fromkeys(("ipv4network", "ipvanynetwork"), "192.0.2.0/24"),
    **dict.fromkeys(("ipv6network", "ipv6interface"), "2001:db8::/32"),
    **dict.fromkeys(("name-email", "idn-email"), "user@example.com"),
    "fraction": "1/2",
    "zoneinfo": "UTC",
    "base64": "dGV4dA==",
    "base64url": "dGV4dA==",
}


class _NoValue(Exception):
    pass


def fitting_json(source: str) -> str | None:
    plain, guided = json.loads(source), json.loads(source)
    check_nesting(plain)
    validator = Validator(source)
    _guide(guided)
    makers = [_Maker(guided, negates=True), _Maker(plain, negates=True), _Maker(plain, negates=False)]
    for attempt, maker in itertools.product(range(_ATTEMPTS), makers):
        with contextlib.suppress(_NoValue, TooCostly, RecursionError):
            text = json.dumps(maker.make(random.Random(attempt) if attempt else None), ensure_ascii=False)
            if not validator.read(text)[1]:
                return text
    return None


def _guide(schema: Schema) -> None:
    """Narrow the schema towards values that pass what the compiler cannot see."""
    for _, node in list(walk(schema)):
        narrower: list[Any] = []
        if "contains" in node and (count := int(node.get("minContains", 1))):
            narrower.append({"items": [node["contains"]] * count, "minItems": count})
        if isinstance(node.get("format"), str) and node["format"] in _BY_FORMAT:
            narrower.append({"const": _BY_FORMAT[node["format"]]})
        if isinstance(node.get("examples"), list) and node["examples"]:
            narrower.append({"anyOf": [{"const": node["examples"][0]}, {}]})
        if narrower:
            node["allOf"] = [*narrower, *node.get("allOf", ())]


class _Maker:
    def __init__(self, schema: Schema, *, negates: bool) -> None:
        self._options = Options(Document(schema), lambda text: False, negates=negates)
        self._root = self._options.name(schema)
        self._chance: random.Random | None = None
        self._steps = 0

    def make(self, chance: random.Random | None) -> Any:
        self._chance = chance
        return self._value(self._root, ())

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooCostly

    def _value(self, key: Key, trail: tuple[Key, ...]) -> Any:
        """`trail` holds the schemas round this one. No value needs to hold another of its own schema."""
        self._spend(1)
        try:
            options = sorted(self._options.of(key), key=_is_null)
        except TooHard:
            raise _NoValue from None
        if self._chance:
            self._chance.shuffle(options)
        elif not key:
            return _FAMILIAR[0]
        for option in options:
            if not (key in trail and isinstance(option, Array | Object) and _holds_something(option)):
                with contextlib.suppress(_NoValue):
                    return self._of_option(option, (*trail, key))
        raise _NoValue

    def _of_option(self, option: Option, trail: tuple[Key, ...]) -> Any:
        if isinstance(option, Sized) and option.least > LONGEST:
            raise _NoValue
        if isinstance(option, Values):
            values = sorted(option.values, key=lambda value: value == (None,))
            return _plain(self._chance.choice(values) if self._chance else values[0])
        if isinstance(option, Array):
            return self._array(option, trail)
        if isinstance(option, Object):
            return self._object(option, trail)
        assert isinstance(option, Text | Number)
        tried = self._texts(option) if isinstance(option, Text) else self._numbers(option)
        for value in tried:
            self._spend(2)
            if option.admits(value):
                return _plain(value)
        raise _NoValue

    def _texts(self, text: Text) -> Iterator[str]:
        if self._chance is None:
            yield from _FAMILIAR
        sources = [
            spellings(for_python(one), text.least, self._chance) for one in text.patterns or ["[a-z]*"]
        ]
        for found in zip(*sources, strict=False):
            for one in (*found, "".join(found)):
                # A pattern may match anywhere, so what is too short may be padded.
                yield from (one, one.ljust(text.least, "a"), one.rjust(text.least, "a"))
        yield from ("", *_FAMILIAR)

    def _numbers(self, number: Number) -> Iterator[Fraction]:
        low, high = (bound and bound.value for bound in (number.low, number.high))
        aim = Fraction(self._chance.randint(-20, 100) if self._chance else 1)
        if self._chance and low is not None:
            aim = low + (Fraction(self._chance.randint(0, 100), 100) * (100 if high is None else high - low))
        elif self._chance and high is not None:
            aim = high - self._chance.randint(0, 100)
        aim = aim if low is None else max(aim, low)
        aim = aim if high is None else min(aim, high)
        for step in [number.step] if number.step else [Fraction(1, 10**digits) for digits in range(18)]:
            yield from (step * (math.floor(aim / step) + offset) for offset in (0, 1, -1))
        yield aim

    def _array(self, array: Array, trail: tuple[Key, ...]) -> list[Any]:
        # One item is of more use to a test than none.
        shallow = len(trail) <= _DEEPEST_EXTRA and trail[-1] not in trail[:-1]
        wanted = (self._chance.randint(0, 3) if self._chance else max(1, len(array.prefix))) * shallow
        items: list[Any] = []
        while len(items) < max(array.least, min(wanted, array.most)):
            try:
                items.append(self._item(array, items, trail))
            except _NoValue:
                if len(items) < array.least:
                    raise
                break
        return items

    def _item(self, array: Array, earlier: list[Any], trail: tuple[Key, ...]) -> Any:
        key = array.item(len(earlier))
        if "uniqueItems" in array.loose:
            return self._another(key, earlier, trail)
        return self._value(key, trail)

    def _another(self, key: Key, taken: Any, trail: tuple[Key, ...]) -> Any:
        before = self._chance
        try:
            for attempt in range(100 + 20 * len(taken)):
                if (value := self._value(key, trail)) not in taken:
                    return value
                self._chance = before or random.Random(f"{len(taken)} {attempt}")
        finally:
            self._chance = before
        raise _NoValue

    def _object(self, shape: Object, trail: tuple[Key, ...]) -> dict[str, Any]:
        found = {name: self._value(shape.member(name), trail) for name in shape.required}
        spare = self._chance.randint(0, 2) if self._chance and len(trail) <= _DEEPEST_EXTRA else 0
        wanted = min(max(shape.least, len(found) + spare), shape.most)
        for name in self._names(shape, int(wanted)) if len(found) < wanted else ():
            if name not in found and self._may_name(shape, name):
                with contextlib.suppress(_NoValue):
                    found[name] = self._value(shape.member(name), trail)
            if len(found) >= wanted:
                break
        if len(found) < shape.least:
            raise _NoValue
        return {name: found[name] for name in (*shape.members, *found) if name in found}

    def _names(self, shape: Object, count: int) -> Iterator[str]:
        listed = list(shape.members)
        yield from self._chance.sample(listed, len(listed)) if self._chance else listed
        if len(shape.required) >= shape.least:  # made-up keys only where they are needed
            return
        for option in self._options.of(shape.names) if shape.names else ():
            if isinstance(option, Values):
                yield from (value for value in option.values if isinstance(value, str))
            elif isinstance(option, Text):
                yield from self._texts(option)
        for pattern in shape.patterns:
            yield from spellings(for_python(pattern))
        yield from (str(number) for number in range(1, count + 1))  # these suit dict[int, ...] too

    def _may_name(self, shape: Object, name: str) -> bool:
        return not shape.names or any(
            name in one.values if isinstance(one, Values) else isinstance(one, Text) and one.admits(name)
            for one in self._options.of(shape.names)
        )


def _holds_something(option: Array | Object) -> bool:
    return bool(option.least or (isinstance(option, Object) and option.required))


def _is_null(option: Option) -> bool:
    return isinstance(option, Values) and option.values == ((None,),)


def _plain(value: Scalar) -> Any:
    if isinstance(value, Fraction):
        return int(value) if value.denominator == 1 else float(value)
    return value[0] if isinstance(value, tuple) else value
