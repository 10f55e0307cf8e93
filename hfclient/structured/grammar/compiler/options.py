"""Unfold references and combinators, until a schema is a list of options."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from hfclient.errors import UsageError
from hfclient.structured.grammar.compiler import keywords
from hfclient.structured.grammar.compiler.intersect import meet
from hfclient.structured.grammar.compiler.ir import (
    ANYTHING,
    EVERY_OPTION,
    NOTHING,
    Array,
    Key,
    Not,
    Object,
    Option,
    Text,
    Values,
)
from hfclient.structured.grammar.compiler.subtract import TooHard, subtract
from hfclient.structured.schema.document import Document
from hfclient.structured.schema.traversal import Schema

# Past these a condition is left to validation. The parser follows all options at once, at every token.
_MOST_COMBINATIONS = 256
_MOST_PIECES = 24
# About two seconds of work.
_MOST_STEPS = 150_000
_LOOK_AHEAD = 3


class TooCostly(UsageError):
    pass


class Options:
    def __init__(self, document: Document, is_void_text: Callable[[Text], bool], *, negates: bool) -> None:
        """Unless it `negates`, whatever must not apply is left to validation."""
        self._document = document
        self._is_void_text = is_void_text
        self._negates = negates
        self._nodes: list[Any] = [False]
        self._numbers: dict[int, int] = {}
        self._unfolded: dict[int, list[Option] | None] = {0: []}
        self._finished: dict[Key, list[Option] | None] = {}
        self._steps = 0
        self._at: Key = ANYTHING

    def name(self, node: Any) -> Key:
        if isinstance(node, bool) or not node:
            return NOTHING if node is False else ANYTHING
        if id(node) not in self._numbers:
            self._numbers[id(node)] = len(self._nodes)
            self._nodes.append(node)
        return (self._numbers[id(node)],)

    def place(self, key: Key) -> str | None:
        places = (self._document.place(self._nodes[part]) for part in key if isinstance(part, int))
        return next(filter(None, places), None)

    def of(self, key: Key) -> list[Option]:
        if key not in self._finished:
            self._finished[key], self._at = None, key if self.place(key) else self._at
            try:
                self._finished[key] = self._finish(key)
            except TooHard:
                del self._finished[key]
                raise
        if (options := self._finished[key]) is None:
            raise TooHard  # asked for while it is being worked out
        return options

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise TooCostly(
                f"The schema is too costly to make a grammar of, at {self.place(self._at) or '#'}. "
                "Use fewer properties and alternatives, or ask for its parts separately."
            )

    def _finish(self, key: Key) -> list[Option]:
        options = EVERY_OPTION
        for part in key:
            if isinstance(part, int):
                options = self._product(options, self._unfold((part,)), "allOf")
        minus = tuple(part for part in key if isinstance(part, Not))
        self.spend(len(options))
        return [piece for option in options for piece in self._without(option, option.minus + minus)]

    def _unfold(self, key: Key) -> list[Option]:
        if not key:
            return EVERY_OPTION
        (number,) = key
        assert isinstance(number, int)
        if number not in self._unfolded:
            self._unfolded[number], options = None, EVERY_OPTION
            for keyword, factor in self._factors(self._document.in_force(self._nodes[number])):
                options = self._product(options, factor, keyword)
            self._unfolded[number] = options
        if (found := self._unfolded[number]) is None:
            raise UsageError(f"The $ref in {self.place(key)} leads back to itself and describes no value.")
        return found

    def _factors(self, node: Schema) -> Iterator[tuple[str, list[Option]]]:
        """In the order written, which becomes the order of an object's keys."""

        def unfold(schema: Any) -> list[Option]:
            return self._unfold(self.name(schema))

        if "properties" not in node:
            yield "type", keywords.by_type(node, self.name)
        for keyword, value in node.items():
            match keyword:
                case "properties":
                    yield "type", keywords.by_type(node, self.name)
                case "const" | "enum":
                    yield keyword, keywords.constants(value if keyword == "enum" else [value], self.name)
                case "$ref":  # by now the schema that it names
                    yield keyword, unfold(value)
                case "$dynamicRef" | "$recursiveRef" | "extends" | "disallow" | "divisibleBy":
                    yield keyword, _loosened(EVERY_OPTION, keyword)
                case "allOf":
                    yield from ((keyword, unfold(part)) for part in value)
                case "anyOf":
                    yield keyword, [option for part in value for option in unfold(part)]
                case "oneOf":
                    yield keyword, self._exactly_one([self.name(part) for part in value])
                case "not":
                    yield keyword, _unless(EVERY_OPTION, Not(self.name(value), keyword))
        # Conditions come last, so that they do not reorder keys.
        if "if" in node and node.keys() & {"then", "else"}:
            met = self._product(unfold(node["if"]), unfold(node.get("then", True)), "if")
            yield "if", met + _unless(unfold(node.get("else", True)), Not(self.name(node["if"]), "if"))
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in node.get(keyword, {}).items():
                wanted = unfold({"required": needs} if isinstance(needs, list) else needs)
                absent = [*EVERY_OPTION[:-1], Object(members={name: NOTHING})]
                yield keyword, absent + self._product([Object(required=(name,))], wanted, keyword)

    def _exactly_one(self, keys: list[Key]) -> list[Option]:
        parts = [self._unfold(key) for key in keys]
        # A long list of titled constants is common, and needs no comparison of pairs.
        plain = [o for part in parts for o in part if isinstance(o, Values) and not (o.loose or o.minus)]
        if len(plain) == len(parts) and all(len(part) == 1 for part in parts):
            counts = Counter(value for option in plain for value in option.values)
            single = tuple(value for value, count in counts.items() if count == 1)
            return [Values(single)] if single else []
        if not self._negates:
            return _loosened([option for part in parts for option in part], "oneOf")
        self.spend(len(keys) ** 2 // 4)
        others = [Not(key, "oneOf") for key in keys]
        return [
            one for at, part in enumerate(parts) for one in _unless(part, *others[:at], *others[at + 1 :])
        ]

    def _product(self, left: list[Option], right: list[Option], keyword: str) -> list[Option]:
        if left is EVERY_OPTION or right is EVERY_OPTION:
            return right if left is EVERY_OPTION else left
        if len(left) * len(right) <= max(16 * _MOST_COMBINATIONS, 6 * (len(left) + len(right))):
            found = [common for a in left for b in right if (common := self._meet(a, b))]
            if len(found) <= max(_MOST_COMBINATIONS, len(left) + len(right)):
                return found
        return _loosened(left, keyword)

    def _meet(self, a: Option, b: Option) -> Option | None:
        if isinstance(a, Object) and isinstance(b, Object):
            self.spend(1 + (len(a.members) + len(b.members)) // 8)
        elif type(a) is type(b):
            self.spend(1)
        return meet(a, b)

    def _without(self, option: Option, minus: tuple[Not, ...]) -> list[Option]:
        pieces = [replace(option, minus=()) if option.minus else option]
        for key, keyword in minus:
            try:
                if not self._negates:
                    raise TooHard
                unwanted = self.of(key)
            except TooHard:
                pieces = _loosened(pieces, keyword)
                continue
            for other in unwanted:
                cut = [rest for piece in pieces for rest in self._cut(piece, other, keyword)]
                pieces = cut if len(cut) <= _MOST_PIECES else _loosened(pieces, keyword)
        return pieces

    def _cut(self, option: Option, unwanted: Option, keyword: str) -> list[Option]:
        common = self._meet(option, unwanted)
        if common is None or self._is_empty(common, _LOOK_AHEAD):
            return [option]
        try:
            pieces = subtract(option, unwanted, keyword)
        except TooHard:
            return _loosened([option], keyword)
        self.spend(len(pieces))
        return [piece for piece in pieces if not self._is_empty(piece, _LOOK_AHEAD)]

    def _is_empty(self, option: Option, depth: int) -> bool:
        """True only if that is certain."""
        if isinstance(option, Text):
            return self._is_void_text(option)
        for key in needs(option) if depth else ():
            self.spend(1)
            try:
                if all(self._is_empty(inner, depth - 1) for inner in self.of(key)):
                    return True
            except TooHard:
                continue
        return False


def needs(option: Option) -> list[Key]:
    """What every value of this option holds."""
    if isinstance(option, Object):
        return [option.member(name) for name in option.required]
    if isinstance(option, Array):
        return [option.item(at) for at in range(min(option.least, len(option.prefix) + 1))]
    return []


def _unless(options: list[Option], *minus: Not) -> list[Option]:
    return [replace(option, minus=option.minus + minus) for option in options]


def _loosened(options: list[Option], keyword: str) -> list[Option]:
    return [replace(option, loose=option.loose | {keyword}) for option in options]
