"""The text of a Lark grammar, and JSON's punctuation in it."""

import functools
import math
from typing import NamedTuple

# Fixed separators are forced and not sampled, and leave no room for endless whitespace. These are the ones
# that models see most: compact JSON makes small models markedly less accurate.
COMMA, COLON = '", "', '": "'
MOST_TRACKED = 64  # the bits of a parameter
_ENDLESS = 10**6  # no context holds more items, so a greater limit needs no counting


class Member(NamedTuple):
    expression: str
    required: bool


class Rules:
    """Equal rules and terminals are written once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._lines: list[str] = []

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, name: str, alternatives: list[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(dict.fromkeys(alternatives))}")

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def rule(self, alternatives: list[str]) -> str:
        return self._named("r", " | ".join(one or '""' for one in alternatives))

    def _named(self, letter: str, body: str) -> str:
        if (name := self._names.get(letter + body)) is None:
            name = self._names[letter + body] = f"{letter}{len(self._names)}"
            self.define(name, [body])
        return name

    def array(self, prefix: list[str], rest: str | None, least: int, most: float) -> str:
        tail = self._repeat(rest, len(prefix), least, most)
        for at, item in reversed(list(enumerate(prefix))):
            tail = self.rule([f"{COMMA * bool(at)} {item} {tail}", *[""] * (at >= least)])
        return f'"[" {tail} "]"'

    def object(
        self, members: list[Member], other: str | None, least: int, most: float, *, ordered: bool
    ) -> str:
        """Required keys come in their order, if `ordered`. Any other key may come at its place or later.

        So a model that passes over an optional key can come back to it. `least` and `most` are heeded
        only up to `MOST_TRACKED` members, or where all are required.
        """
        required = sum(member.required for member in members)
        if required == len(members) and (ordered or required < 2):
            listed = f" {COMMA} ".join(member.expression for member in members)
            inside = f"{listed} {self._repeat(other, required, least, most)}"
        elif len(members) <= MOST_TRACKED:
            inside = self._tracked(members, other, least, most, ordered=ordered)
        else:
            inside = self._in_order(members, other)
        return f'"{{" {inside} "}}"'

    def _tracked(
        self, members: list[Member], other: str | None, least: int, most: float, *, ordered: bool
    ) -> str:
        """A rule's parameter has a bit for each key that has been written, the required ones lowest."""
        name = f"k{len(self._lines)}"
        key, after = f"{name}_key", f"{name}_after"
        count, required = len(members), sum(member.required for member in members)
        complete = [f"is_ones([0:{required}])"] if required else []
        spare = int(min(most - required, count))
        has_room = [f"bit_count_lt([{required}:{count}], {spare})"] if spare < count - required else []
        keys, behind = [], 0
        for at, member in enumerate(members):
            bit = behind if member.required else required + at - behind
            needs = [f"bit_clear({bit})", *[f"bit_set({behind - 1})"] * (ordered and behind > 0)]
            keys.append(
                f"{member.expression} {after}::set_bit({bit}){_when(needs + has_room * (bit >= required))}"
            )
            behind += member.required
        goes_on = [f"not(is_ones([0:{count}]))", *(f"or({room}, not({_all(complete)}))" for room in has_room)]
        if other is None:
            ends = [('""', [*complete, f"bit_count_ge(_, {least})"])]
        elif least <= required and most == math.inf:
            keys.append(f"{other} {after}::_{_when(complete)}")
            ends, goes_on = [('""', complete)], []
        else:  # unlisted keys have no bits, so where they count they come last
            ends = [
                (
                    self._repeat(other, written, least, most) or '""',
                    [*complete, f"bit_count_eq(_, {written})"],
                )
                for written in range(max(1, required), int(min(most, count)) + 1)
            ]
        self.define(f"{key}::_", keys)
        endings = [ending + _when(needs) for ending, needs in ends]
        self.define(f"{after}::_", [*endings, f"{COMMA} {key}::_{_when(goes_on)}"])
        none_listed = [self._repeat(other, 0, least, most)] if not required and (other or not least) else []
        return self.rule([f"{key}::0", *none_listed])

    def _in_order(self, members: list[Member], other: str | None) -> str:
        at_first, later = (self._repeat(other, written, 0, math.inf) for written in (0, 1))
        for expression, required in reversed(members):
            at_first = self.rule([f"{expression} {later}", *[at_first] * (not required)])
            later = self.rule([f"({COMMA} {expression}){'' if required else '?'} {later}"])
        return at_first

    def _repeat(self, item: str | None, written: int, least: int, most: float) -> str:
        if item is None or written >= most:
            return ""
        first = not written
        low, high = max(0, least - written - first), most - written - first
        more = f"({COMMA} {item}){{{low},{int(high) if high < _ENDLESS else ''}}}" if high else ""
        return self.rule([f"{item} {more}", *[""] * (least == 0)] if first else [more])


def _all(conditions: list[str]) -> str:
    return functools.reduce("and({}, {})".format, conditions) if conditions else "true"


def _when(conditions: list[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""
