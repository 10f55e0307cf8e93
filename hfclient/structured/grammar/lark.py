"""Build the text of a Lark grammar, with JSON's punctuation."""

import functools
import math

from hfclient.isolation import check_time
from hfclient.structured.grammar.measures import COMPILED_SCHEMA

# Fixed separators are forced rather than sampled, and prevent runaway whitespace. These are the ones
# that models see most: compact JSON makes small models markedly less accurate.
COMMA, COLON = '", "', '": "'
NO_FORCING = '%llguidance {"no_forcing": true}'
"""A grammar that begins so must not be asked for its forced text either."""
MAX_TRACKED = 64  # the bits in the parameter of an llguidance rule
_MAX_COUNTED = 10**6  # no context window holds more items, so a greater limit is treated as none

Members = list[tuple[str, bool]]
"""The expression of each listed key with its value, and whether it is required."""


class LarkBuilder:
    """Collects rules and terminals, without duplicates. `low` and `high` are limits on a count."""

    def __init__(self, comma: str = COMMA) -> None:
        self.comma = comma
        self._names: dict[str, str] = {}
        self._lines: list[str] = []
        self._length = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def define(self, name: str, alternatives: list[str]) -> None:
        self._lines.append(f"{name}: {' | '.join(dict.fromkeys(alternatives))}")
        self._length += len(self._lines[-1])
        COMPILED_SCHEMA.check(self._length, "The schema")

    def terminal(self, expression: str) -> str:
        return self._intern("T", expression)

    def rule(self, alternatives: list[str], *, optional: bool = False) -> str:
        body = " | ".join(one or '""' for one in alternatives)
        return self._intern("r", f'{body} | ""' if optional else body)

    def _intern(self, letter: str, body: str) -> str:
        check_time()
        if (name := self._names.get(letter + body)) is None:
            name = self._names[letter + body] = f"{letter}{len(self._names)}"
            self.define(name, [body])
        return name

    def array(self, prefix: list[str], rest: str | None, low: int, high: float) -> str:
        tail = self._repeat(rest, len(prefix), low, high, self.comma)
        for index, item in reversed(list(enumerate(prefix))):
            tail = self.rule([f"{self.comma if index else ''} {item} {tail}"], optional=index >= low)
        return f'"[" {tail} "]"'

    def members(
        self, members: Members, extra: str | None, low: int, high: float, ordered: bool, comma: str
    ) -> str:
        """The inside of an object, which lists at most `MAX_TRACKED` keys. `extra` is an unlisted member.

        Required keys come in their order, if `ordered`. Any other key may come at its place or later,
        so a model that skips an optional key can come back to it.
        """
        if all(required for _, required in members) and (ordered or len(members) < 2):
            listed = f" {comma} ".join(expression for expression, _ in members)
            return f"{listed} {self._repeat(extra, len(members), low, high, comma)}".strip()
        return self._tracked(members, extra, low, high, ordered, comma)

    def in_order(self, members: Members, extra: str | None, low: int, high: float, comma: str) -> str:
        """As `members`, with every key at its place. Unless all are required, `low` counts only up to 1."""
        if all(required for _, required in members):
            return self.members(members, extra, low, high, True, comma)
        firsts = [self._repeat(extra, 0, min(low, 1), math.inf, comma)] if extra or not low else []
        later = self._repeat(extra, 1, 0, math.inf, comma)
        for expression, required in reversed(members):
            firsts = [self.rule([f"{expression} {later}", *([] if required else firsts)])]
            later = self.rule([f"({comma} {expression}){'' if required else '?'} {later}"])
        return firsts[0]

    def _tracked(
        self, members: Members, extra: str | None, low: int, high: float, ordered: bool, comma: str
    ) -> str:
        """Parametric rules, whose parameter has a bit for each key written, required keys lowest."""
        key, after = (f"k{len(self._lines)}_{suffix}" for suffix in ("key", "after"))
        count, required = len(members), sum(is_required for _, is_required in members)
        complete = [f"is_ones([0:{required}])"] if required else []
        has_room = [f"bit_count_lt([{required}:{count}], {int(high) - required})"] if high < count else []
        keys, required_before = [], 0
        for index, (expression, is_required) in enumerate(members):
            bit = required_before if is_required else required + index - required_before
            conditions = [f"bit_clear({bit})"]
            if ordered and required_before:
                conditions.append(f"bit_set({required_before - 1})")
            if is_required:
                required_before += 1
            else:
                conditions += has_room
            keys.append(f"{expression} {after}::set_bit({bit}){_when(conditions)}")
        can_continue = [f"not(is_ones([0:{count}]))"]
        can_continue += [f"or({room}, not({_all(complete)}))" for room in has_room]
        if extra is None:
            ends = ['""' + _when([*complete, f"bit_count_ge(_, {low})"])]
        elif low <= required and high == math.inf:
            keys.append(f"{extra} {after}::_{_when(complete)}")
            ends, can_continue = ['""' + _when(complete)], []
        else:  # unlisted keys have no bits, so under a limit on the count they come last
            ends = [
                (self._repeat(extra, n, low, high, comma) or '""')
                + _when([*complete, f"bit_count_eq(_, {n})"])
                for n in range(max(1, required), int(min(high, count)) + 1)
            ]
        self.define(f"{key}::_", keys)
        self.define(f"{after}::_", [*ends, f"{comma} {key}::_{_when(can_continue)}"])
        none_listed = (
            [self._repeat(extra, 0, low, high, comma)] if not required and (extra or not low) else []
        )
        return self.rule([f"{key}::0", *none_listed])

    def _repeat(self, item: str | None, written: int, low: int, high: float, comma: str) -> str:
        """The rule for the remaining items, after `written` items have been generated."""
        if item is None or written >= high:
            return ""
        at_least, at_most = max(0, low - max(1, written)), high - max(1, written)
        limit = int(at_most) if at_most < _MAX_COUNTED else ""
        more = f"({comma} {item}){{{at_least},{limit}}}" if at_most else ""
        return self.rule([more]) if written else self.rule([f"{item} {more}"], optional=low == 0)


def _all(conditions: list[str]) -> str:
    return functools.reduce("and({}, {})".format, conditions) if conditions else "true"


def _when(conditions: list[str]) -> str:
    return f" %if {_all(conditions)}" if conditions else ""
