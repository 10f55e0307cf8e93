"""Write a schema's options as a Lark grammar for llguidance."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from hfclient.errors import UsageError
from hfclient.structured.grammar.compiler import numbers, strings
from hfclient.structured.grammar.compiler.intersect import admitted, meet
from hfclient.structured.grammar.compiler.ir import (
    NOTHING,
    Array,
    Key,
    Number,
    Object,
    Option,
    Scalar,
    Text,
    Values,
)
from hfclient.structured.grammar.compiler.options import Options, needs
from hfclient.structured.grammar.compiler.rules import COLON, MOST_TRACKED, Member, Rules
from hfclient.structured.schema.string_formats import GENERATED

_WORDS = {None: "null", True: "true", False: "false"}
_MOST_ITEMS = 100_000


class Other(NamedTuple):
    """Unlisted keys of one sort."""

    names: Text | Values
    value: Key


class Grammar:
    """Only what can hold a value is written, so that generation never walks into a dead end."""

    def __init__(self, options: Options, root: Key, *, close_objects: bool) -> None:
        self._options = options
        self._close_objects = close_objects
        self._rules = Rules()
        self._numbers: dict[Key, int] = {}
        self._others: dict[int, list[Other]] = {}
        self._possible: set[Key] = set()
        self.unenforced: set[str] = set()
        self._find_possible(root)
        if root not in self._possible:
            raise self._impossible(root)
        self._pending: list[Key] = []
        start = self._rule(root)
        for key in self._pending:
            self._rules.define(self._rule(key), self._alternatives(key))
        self.source = self._rules.source(start)

    def _find_possible(self, root: Key) -> None:
        keys, users = [root], defaultdict[Key, list[Key]](list, {root: []})
        for key in keys:
            for inner in {inner: None for one in self._options.of(key) for inner in self._inside(one)}:
                keys += [] if inner in users else [inner]
                users[inner].append(key)
        # From the leaves up, so that what only ever contains itself is never reached.
        while keys:
            key = keys.pop()
            if key not in self._possible and any(map(self._is_possible, self._options.of(key))):
                self._possible.add(key)
                keys += users[key]

    def _inside(self, option: Option) -> list[Key]:
        keys = []
        if isinstance(option, Array):
            keys = [*option.prefix, option.rest]
        elif isinstance(option, Object):
            keys = [*option.members.values(), *needs(option), *(o.value for o in self._other_keys(option))]
        self._options.spend(len(keys))
        return keys

    def _is_possible(self, option: Option) -> bool:
        if not self._possible.issuperset(needs(option)):
            return False
        if isinstance(option, Object):
            names = self._listed(option)
            unlisted = any(other.value in self._possible for other in self._other_keys(option))
            return names.keys() >= set(option.required) and (unlisted or len(names) >= option.least)
        return not (isinstance(option, Text) and strings.is_void(option))

    def _impossible(self, key: Key) -> UsageError:
        place, seen = "#", set()
        while key not in seen:
            seen.add(key)
            place = self._options.place(key) or place
            lacking = [k for one in self._options.of(key)[:1] for k in needs(one) if k not in self._possible]
            if not lacking:
                return UsageError(f"No value can satisfy the schema at {place}. Loosen it there.")
            key = lacking[0]
        return UsageError(f"The schema at {place} must contain itself without end. Make that part optional.")

    def _rule(self, key: Key) -> str:
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            self._pending.append(key)
        return f"v{self._numbers[key]}"

    def _alternatives(self, key: Key) -> list[str]:
        found, values = [], list[Scalar]()
        for option in filter(self._is_possible, self._options.of(key)):
            self.unenforced |= option.loose
            if isinstance(option, Array | Object | Text) and option.least > _MOST_ITEMS:
                raise UsageError(
                    f"The schema at {self._options.place(key) or '#'} asks for {option.least:,} or more "
                    f"items or characters, and the limit is {_MOST_ITEMS:,}. Ask for fewer."
                )
            match option:
                case Values():
                    values += option.values
                case Text():
                    found.append(self._text(option, "pattern"))
                case Number():
                    found.append(self._number(option))
                case Array():
                    found.append(self._array(option))
                case Object():
                    found.append(self._object(option))
        return [*found, self._values(values)] if values else found

    def _values(self, values: list[Scalar]) -> str:
        def spelling(value: Scalar) -> str:
            if isinstance(value, Fraction):
                return f"/{numbers.constant(value)}/"
            return strings.literals([value]) if isinstance(value, str) else f'"{_WORDS[value[0]]}"'

        return self._rules.terminal(" | ".join(map(spelling, values)))

    def _text(self, text: Text, keyword: str) -> str:
        expression, exact = strings.terminal(text)
        if (text.patterns or text.banned_patterns) and strings.trial(expression) is None:
            expression, exact = strings.terminal(replace(text, patterns=(), banned_patterns=()))[0], False
            self.unenforced |= {"format"} if set(text.patterns) & set(GENERATED.values()) else set()
        self.unenforced |= set() if exact else {keyword}
        return self._rules.terminal(expression)

    def _number(self, number: Number) -> str:
        if number.step not in (None, 1):
            if rule := numbers.stepped(number):
                return self._rules.rule([rule])
            self.unenforced.add("multipleOf")
        return self._rules.terminal(numbers.terminal(number))

    def _array(self, array: Array) -> str:
        keys = itertools.takewhile(self._possible.__contains__, [*array.prefix, array.rest])
        items = [self._rule(key) for at, key in enumerate(keys) if at < array.most]
        rest = items.pop() if len(items) > len(array.prefix) else None
        return self._rules.array(items, rest, array.least, array.most)

    def _listed(self, option: Object) -> dict[str, Key]:
        """The keys that can be written, in order."""
        names = Values(tuple(dict.fromkeys([*option.members, *option.required])))
        allowed = {name for kind in self._options.of(option.names) for name in admitted(names, kind)}
        members = {name: option.member(name) for name in map(str, names.values) if name in allowed}
        return {name: key for name, key in members.items() if key in self._possible}

    def _object(self, option: Object) -> str:
        listed = self._listed(option)
        members = [
            Member(f"{self._values([name])} {COLON} {self._rule(key)}", name in option.required)
            for name, key in listed.items()
            if name in option.required or option.most > len(option.required)
        ]
        others = [other for other in self._other_keys(option) if other.value in self._possible]
        closes = self._close_objects and option.lists and not option.speaks_of_others
        if (closes and len(listed) >= option.least) or option.most <= len(option.required):
            others = []
        self.unenforced.update(*(kind.loose for kind in self._options.of(option.names)))
        least, most = option.least, option.most
        if others and least > len(option.required) + 1:  # a grammar cannot keep unlisted keys distinct
            self.unenforced.add("minProperties")
        if len(members) > MOST_TRACKED:
            self.unenforced.update(["minProperties"] * (least > len(option.required)))
            self.unenforced.update(["maxProperties"] * (most < math.inf))
        keyword = "patternProperties" if option.patterns else "propertyNames"
        entries = [
            f"{self._text(names, keyword) if isinstance(names, Text) else self._values(list(names.values))} "
            f"{COLON} {self._rule(value)}"
            for names, value in others
        ]
        other = self._rules.rule(entries) if entries else None
        return self._rules.object(members, other, least, most, ordered=option.is_ordered)

    def _other_keys(self, option: Object) -> list[Other]:
        if id(option) not in self._others:
            self._others[id(option)] = found = []
            patterns, listed = option.patterns, (*option.members, *option.required)
            # Where patterns are many, keys that match several of them are not generated.
            most = len(patterns) if len(patterns) <= 3 else 2 if len(patterns) <= 6 else 1
            for count in range(most + 1):
                for matched in itertools.combinations(patterns, count):
                    if (value := option.other(list(matched))) == NOTHING:
                        continue
                    self._options.spend(20 * len(patterns))
                    unmatched = tuple(pattern for pattern in patterns if pattern not in matched)
                    sort = Text(patterns=matched, banned_patterns=unmatched, banned=listed)
                    for kind in self._options.of(option.names):
                        names = meet(sort, kind)
                        if isinstance(names, Values) or (
                            isinstance(names, Text) and not strings.is_void(names)
                        ):
                            found.append(Other(names, value))
        return self._others[id(option)]
