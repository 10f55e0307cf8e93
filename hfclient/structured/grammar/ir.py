"""The compiler's intermediate representation: a schema is a union of variants, each of one JSON type.

The contents of arrays and objects are not expanded. They are named by a `Ref`, so recursion costs nothing.
`intersect` and `subtract` are the set operations that combinators come down to.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from hfclient.isolation import check_time
from hfclient.structured.grammar.measures import check_digits
from hfclient.structured.regex.matching import matches_in_time

_T = TypeVar("_T")


class Negation(NamedTuple):
    """A schema that must not apply, and the keyword to report if that cannot be enforced."""

    ref: Ref
    keyword: str


Ref: TypeAlias = tuple[int | Negation, ...]
"""A conjunction of schemas, each by its `id()`, and of negations. 0 stands for the schema `false`."""
ANYTHING: Ref = ()
NOTHING: Ref = (0,)

Scalar: TypeAlias = str | Fraction | tuple[bool | None]
"""`true`, `false` and `null` are boxed, because Python holds `True` equal to 1."""
Quoting: TypeAlias = Literal["", "decimal", "value"]
"""Whether the value is written as a passage of the source, and if so whether it is a `Decimal`."""


def all_of(*refs: Ref) -> Ref:
    parts = unique(*refs)
    return NOTHING if 0 in parts else parts


def unique(*groups: Iterable[_T]) -> tuple[_T, ...]:
    check_time()
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _quoting(a: Quoting, b: Quoting) -> Quoting:
    return "decimal" if "decimal" in (a, b) else a or b


def _joined(a: tuple[_T, ...], b: tuple[_T, ...]) -> tuple[_T, ...]:
    return unique(a, b) if a and b else a or b


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A set of values, and one member of a union."""

    unenforced: frozenset[str] = frozenset()
    """Keywords that some of these values break."""
    negations: tuple[Negation, ...] = ()
    """Schemas still to be subtracted. That is done after all intersections, as it then gives fewer pieces."""

    def admits(self, value: Scalar) -> bool:
        return False

    def is_empty(self) -> bool:
        """Whether its own bounds leave no value. The schemas of its items or properties are not examined."""
        return False

    def required_refs(self) -> list[Ref]:
        """The schemas of its required items or properties."""
        return []

    def merged(self, other: Self) -> dict[str, Any]:
        """The fields of its intersection with another variant of its type."""
        return {}


@dataclass(frozen=True)
class EnumVariant(Variant):
    """Listed scalars, of any types."""

    values: tuple[Scalar, ...]

    def admits(self, value: Scalar) -> bool:
        return value in self.values

    def admitted_by(self, other: Variant) -> tuple[Scalar, ...]:
        admits = set(other.values).__contains__ if isinstance(other, EnumVariant) else other.admits
        admitted = []
        for value in self.values:
            check_time()
            if admits(value):
                admitted.append(value)
        return tuple(admitted)

    def is_empty(self) -> bool:
        return not self.values


class Bound(NamedTuple):
    """One end of a range. `offset` is 1 for just above `value` and -1 for just below, so bounds compare."""

    value: Fraction
    offset: int = 0


@dataclass(frozen=True, kw_only=True)
class NumberVariant(Variant):
    """The multiples of `step` in a range. Integers have a step of 1."""

    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    quoted: Quoting = ""

    def admits(self, value: Scalar) -> bool:
        return (
            isinstance(value, Fraction)
            and (self.low is None or self.low <= Bound(value))
            and (self.high is None or self.high >= Bound(value))
            and not (self.step and value % self.step)
        )

    def is_empty(self) -> bool:
        if self.low is None or self.high is None:
            return False
        return not multiples(self.step, self.low, self.high) if self.step else self.low > self.high

    def merged(self, other: Self) -> dict[str, Any]:
        step = self.step or other.step
        if (a := self.step) and (b := other.step):
            step = Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))
            check_digits(step.numerator)
        low = max(filter(None, (self.low, other.low)), default=None)
        high = min(filter(None, (self.high, other.high)), default=None)
        return {"low": low, "high": high, "step": step, "quoted": _quoting(self.quoted, other.quoted)}


def multiples(step: Fraction, low: Bound, high: Bound) -> range:
    """Each `n` for which `n * step` lies between the bounds."""
    first = low.value // step + 1 if low.offset > 0 else math.ceil(low.value / step)
    stop = math.ceil(high.value / step) if high.offset < 0 else high.value // step + 1
    return range(first, stop)


@dataclass(frozen=True, kw_only=True)
class SizedVariant(Variant):
    """Values with a number of characters, items or properties."""

    min_size: int = 0
    max_size: float = math.inf

    def is_empty(self) -> bool:
        return self.min_size > self.max_size

    def merged(self, other: Self) -> dict[str, Any]:
        return {
            "min_size": max(self.min_size, other.min_size),
            "max_size": min(self.max_size, other.max_size),
        }


@dataclass(frozen=True, kw_only=True)
class StringVariant(SizedVariant):
    """Strings that match all of `patterns` and none of `excluded_patterns`, and are not in `excluded`."""

    patterns: tuple[str, ...] = ()
    excluded_patterns: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    quoted: Quoting = ""
    time_bounds: tuple[tuple[str, str], ...] = ()
    """`formatMinimum` and `formatMaximum`, which only a choice among passages can enforce."""

    @property
    def is_free_text(self) -> bool:
        """Whether at most its length is restricted."""
        return not (self.patterns or self.excluded_patterns or self.excluded or self.quoted)

    def admits(self, value: Scalar) -> bool:
        return (
            isinstance(value, str)
            and self.min_size <= len(value) <= self.max_size
            and value not in self.excluded
            and all(matches_in_time(pattern, value) for pattern in self.patterns)
            and not any(matches_in_time(pattern, value) for pattern in self.excluded_patterns)
        )

    def is_empty(self) -> bool:
        return super().is_empty() or not set(self.patterns).isdisjoint(self.excluded_patterns)

    def merged(self, other: Self) -> dict[str, Any]:
        return super().merged(other) | {
            "patterns": _joined(self.patterns, other.patterns),
            "excluded_patterns": _joined(self.excluded_patterns, other.excluded_patterns),
            "excluded": _joined(self.excluded, other.excluded),
            "quoted": _quoting(self.quoted, other.quoted),
            "time_bounds": _joined(self.time_bounds, other.time_bounds),
        }


@dataclass(frozen=True, kw_only=True)
class ArrayVariant(SizedVariant):
    """Arrays with a schema for each of the first items, and one for the rest."""

    prefix: tuple[Ref, ...] = ()
    rest: Ref = ANYTHING

    def item(self, index: int) -> Ref:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def required_refs(self) -> list[Ref]:
        return [*self.prefix, self.rest][: self.min_size]

    def merged(self, other: Self) -> dict[str, Any]:
        length = max(len(self.prefix), len(other.prefix))
        prefix = tuple(all_of(self.item(index), other.item(index)) for index in range(length))
        return super().merged(other) | {"prefix": prefix, "rest": all_of(self.rest, other.rest)}


class UnlistedKeys(NamedTuple):
    """The `patternProperties` and `additionalProperties` of one schema."""

    patterns: tuple[tuple[str, Ref], ...]
    additional: Ref

    def value(self, matched: Iterable[str]) -> Ref:
        refs = [ref for wanted in matched for pattern, ref in self.patterns if pattern == wanted]
        return all_of(*refs) if refs else self.additional


@dataclass(frozen=True, kw_only=True)
class ObjectVariant(SizedVariant):
    """Objects. `properties` is in the order of generation."""

    properties: Mapping[str, Ref] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    unlisted: tuple[UnlistedKeys, ...] = ()
    property_names: Ref = ANYTHING
    declared: tuple[tuple[str, ...], ...] = ()
    """The keys of each `properties` keyword that was merged into it."""
    stays_open: bool = False
    source: Ref = field(default=ANYTHING, compare=False)
    """The first subschema that listed its properties, for its title and description."""

    @property
    def patterns(self) -> tuple[str, ...]:
        return unique(pattern for rule in self.unlisted for pattern, _ in rule.patterns)

    @property
    def is_ordered(self) -> bool:
        """Whether the schema's author put the required keys in an order."""
        required = set(self.required)
        orders = [[name for name in names if name in required] for names in self.declared]
        full = [order for order in orders if len(order) == len(required)]
        if not full or any(order != full[0] for order in full):
            return False
        # Keys in alphabetical order, where `required` has another, were sorted by a program.
        return full[0] == list(self.required) or any(list(names) != sorted(names) for names in self.declared)

    def value(self, name: str) -> Ref:
        check_time()
        if name in self.properties:
            return self.properties[name]
        return self.unlisted_value([pattern for pattern in self.patterns if matches_in_time(pattern, name)])

    def unlisted_value(self, matched: Iterable[str]) -> Ref:
        """The schema of an unlisted key that matches exactly these patterns."""
        return all_of(*(rule.value(matched) for rule in self.unlisted))

    def is_empty(self) -> bool:
        return super().is_empty() or len(self.required) > self.max_size

    def required_refs(self) -> list[Ref]:
        return [self.value(name) for name in self.required]

    def merged(self, other: Self) -> dict[str, Any]:
        names = unique(self.properties, other.properties)
        return super().merged(other) | {
            "properties": {name: all_of(self.value(name), other.value(name)) for name in names},
            "required": _joined(self.required, other.required),
            "unlisted": _joined(self.unlisted, other.unlisted),
            "property_names": all_of(self.property_names, other.property_names),
            "declared": _joined(self.declared, other.declared),
            "stays_open": self.stays_open or other.stays_open,
            "source": self.source or other.source,
        }


NON_OBJECTS = [EnumVariant(((None,), (True,), (False,))), StringVariant(), NumberVariant(), ArrayVariant()]
ALL_VARIANTS = [*NON_OBJECTS, ObjectVariant()]


def intersect(a: Variant, b: Variant) -> Variant | None:
    """`None` if the types or bounds leave no value. Properties keep the order of `a`, then of `b`."""
    if isinstance(a, EnumVariant):
        common: Variant = EnumVariant(a.admitted_by(b))
    elif isinstance(b, EnumVariant):
        common = EnumVariant(b.admitted_by(a))
    elif type(a) is type(b):
        common = replace(a, **a.merged(b))
    else:
        return None
    if common.is_empty():
        return None
    if a.unenforced or b.unenforced or a.negations or b.negations:
        negations = _joined(a.negations, b.negations)
        return replace(common, unenforced=a.unenforced | b.unenforced, negations=negations)
    return common


class Inexpressible(Exception):
    """A grammar cannot express a difference, or not briefly."""


def subtract(a: Variant, b: Variant, keyword: str) -> list[Variant]:
    """`a` without `b`, which overlaps it: one piece for each rule of `b` that a value may break."""
    if b.unenforced:  # subtracting too much would lose valid values
        raise Inexpressible
    return [piece for piece in _pieces(a, b, keyword) if piece is not None and not piece.is_empty()]


def _pieces(a: Variant, b: Variant, keyword: str) -> Iterator[Variant | None]:
    if isinstance(a, SizedVariant) and isinstance(b, SizedVariant):
        yield replace(a, max_size=min(a.max_size, b.min_size - 1))
        if b.max_size < math.inf:
            yield replace(a, min_size=max(a.min_size, int(b.max_size) + 1))
    if isinstance(a, EnumVariant):
        removed = set(a.admitted_by(b))
        yield replace(a, values=tuple(value for value in a.values if value not in removed))
    elif isinstance(a, StringVariant) and isinstance(b, EnumVariant):
        yield intersect(a, StringVariant(excluded=tuple(one for one in b.values if isinstance(one, str))))
    elif isinstance(b, EnumVariant):
        points = sorted(value for value in b.values if isinstance(value, Fraction))
        lows, highs = [None, *(Bound(at, 1) for at in points)], [*(Bound(at, -1) for at in points), None]
        for low, high in zip(lows, highs, strict=True):
            yield intersect(a, NumberVariant(low=low, high=high))
    elif isinstance(a, NumberVariant) and isinstance(b, NumberVariant):
        if b.step and not (a.step and a.step % b.step == 0):
            raise Inexpressible
        if b.low:
            yield intersect(a, NumberVariant(high=Bound(b.low.value, b.low.offset - 1)))
        if b.high:
            yield intersect(a, NumberVariant(low=Bound(b.high.value, b.high.offset + 1)))
    elif isinstance(b, StringVariant):
        yield from (intersect(a, StringVariant(excluded_patterns=(pattern,))) for pattern in b.patterns)
        yield from (intersect(a, StringVariant(patterns=(pattern,))) for pattern in b.excluded_patterns)
        yield intersect(a, EnumVariant(b.excluded))
    elif isinstance(a, ArrayVariant) and isinstance(b, ArrayVariant):
        length = max(len(a.prefix), len(b.prefix))
        if a.max_size > length and not _implies(a.rest, b.rest):
            raise Inexpressible  # the item that differs could be at any index
        for index in range(length):
            if not _implies(a.item(index), b.item(index)):
                prefix = (*[ANYTHING] * index, _negated(b.item(index), keyword))
                yield intersect(a, ArrayVariant(prefix=prefix, min_size=index + 1))
    elif isinstance(a, ObjectVariant) and isinstance(b, ObjectVariant):
        yield from _object_pieces(a, b, keyword)


def _object_pieces(a: ObjectVariant, b: ObjectVariant, keyword: str) -> Iterator[Variant]:
    closed = not a.patterns and a.unlisted_value([]) == NOTHING
    if not _implies(a.property_names, b.property_names) or not (closed or set(b.unlisted) <= set(a.unlisted)):
        raise Inexpressible  # the property that differs could have any name
    for name in b.required:
        check_time()
        if name not in a.required:
            yield replace(a, properties={**a.properties, name: NOTHING})
    for name in unique(a.properties, b.properties):
        if not _implies(a.value(name), b.value(name)):
            wrong = all_of(a.value(name), _negated(b.value(name), keyword))
            yield replace(a, properties={**a.properties, name: wrong}, required=unique(a.required, [name]))


def _implies(a: Ref, b: Ref) -> bool:
    return a == NOTHING or set(b) <= set(a)


def _negated(ref: Ref, keyword: str) -> Ref:
    if any(isinstance(part, Negation) for part in ref):  # under recursion these would nest without end
        raise Inexpressible
    return ANYTHING if ref == NOTHING else (Negation(ref, keyword),)
