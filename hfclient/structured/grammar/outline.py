"""A schema as a table of rules, for code that follows an answer through it. Rule 0 is the root.

It comes from the same analysis as the Lark grammar, so both admit the same values.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import TypeAlias

from hfclient.structured.caching import cached
from hfclient.structured.grammar import ir, terminals
from hfclient.structured.grammar.analysis import Analysis, emit_from
from hfclient.structured.grammar.measures import run_bounded

_MAX_DIGITS = 1_000


@dataclass(frozen=True, eq=False)
class ArrayShape:
    """Arrays, with the rule of each first item and of the rest."""

    prefix: tuple[int, ...]
    rest: int | None
    min_size: int
    max_size: float
    is_unique: bool

    @property
    def children(self) -> list[int]:
        return [*self.prefix, *([] if self.rest is None else [self.rest])]

    def rule(self, index: int) -> int | None:
        if index >= self.max_size:
            return None
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class ObjectShape:
    """Objects, with the rule of each listed key in order, and of each kind of unlisted key."""

    members: Mapping[str, int]
    required: frozenset[str]
    extras: tuple[tuple[ir.Variant, int], ...]
    min_size: int
    max_size: float
    null_by_default: frozenset[str]

    @property
    def children(self) -> list[int]:
        return [*self.members.values(), *(rule for _, rule in self.extras)]

    def rule(self, key: str) -> int | None:
        if key in self.members:
            return self.members[key]
        return next((rule for names, rule in self.extras if names.admits(key)), None)


Shape: TypeAlias = ir.EnumVariant | ir.StringVariant | ir.NumberVariant | ArrayShape | ObjectShape


class SchemaOutline(list[tuple[Shape, ...]]):
    """Each rule's alternatives."""

    @functools.cached_property
    def quoting(self) -> set[int]:
        """The rules that have a quote, at any depth."""
        parents, found = defaultdict(list), []
        for number, shapes in enumerate(self):
            for shape in shapes:
                if isinstance(shape, ArrayShape | ObjectShape):
                    for child in shape.children:
                        parents[child].append(number)
                elif not isinstance(shape, ir.EnumVariant) and shape.quoted:
                    found.append(number)
        for number in found:  # grows
            found += parents.pop(number, ())
        return set(found)

    def leaves(self) -> Iterator[ir.StringVariant | ir.NumberVariant]:
        for shapes in self:
            yield from (one for one in shapes if isinstance(one, ir.StringVariant | ir.NumberVariant))


@cached(4_000_000)
def outline_of(
    schema: str, *, close_objects: bool = True, unavailable: frozenset[ir.Variant] = frozenset()
) -> SchemaOutline:
    """`schema` is JSON. The result is shared, so nobody may change it."""
    return run_bounded(_outline, schema, close_objects, unavailable, subject="The schema")


def _outline(schema: str, close_objects: bool, unavailable: frozenset[ir.Variant]) -> SchemaOutline:
    def emit(analysis: Analysis) -> SchemaOutline:
        return _emit(analysis, close_objects)

    return emit_from(json.loads(schema), terminals.is_empty_string, emit, unavailable)


def _emit(analysis: Analysis, close_objects: bool) -> SchemaOutline:
    numbers, pending = {analysis.root: 0}, [analysis.root]

    def rule(ref: ir.Ref) -> int:
        if ref not in numbers:
            numbers[ref] = len(pending)
            pending.append(ref)
        return numbers[ref]

    def shape(variant: ir.Variant) -> Shape:
        if isinstance(variant, ir.ArrayVariant):
            prefix, rest = analysis.items(variant)
            items = tuple(map(rule, prefix))
            others, is_unique = None if rest is None else rule(rest), "uniqueItems" in variant.unenforced
            return ArrayShape(items, others, variant.min_size, variant.max_size, is_unique)
        if isinstance(variant, ir.ObjectVariant):
            listed = analysis.listed(variant)
            members = {name: rule(ref) for name, ref in listed.items()}
            notes = {name: analysis.normaliser.annotations(ref) for name, ref in listed.items()}
            nulls = frozenset(name for name in listed if notes[name].get("default", 0) is None)
            unlisted = analysis.extra_keys(variant, close_objects=close_objects)
            extras = tuple((names, rule(value)) for names, value in unlisted)
            return ObjectShape(
                members, frozenset(variant.required), extras, variant.min_size, variant.max_size, nulls
            )
        assert isinstance(variant, ir.EnumVariant | ir.StringVariant | ir.NumberVariant)
        return variant

    return SchemaOutline(tuple(map(shape, analysis.variants(ref))) for ref in pending)  # which grows


def is_optional_quote(shapes: tuple[Shape, ...]) -> bool:
    has_null = any(isinstance(one, ir.EnumVariant) and (None,) in one.values for one in shapes)
    return has_null and any(
        isinstance(one, ir.StringVariant | ir.NumberVariant) and one.quoted for one in shapes
    )


def read_scalar(text: str) -> ir.Scalar | None:
    """A JSON scalar as the IR holds it; `None` if `text` is not one."""
    try:
        value = json.loads(text, parse_float=Decimal, parse_int=Decimal)
    except (ValueError, ArithmeticError):
        return None
    if isinstance(value, Decimal):  # a fraction would write a huge exponent out
        return Fraction(value) if max(len(text), abs(value.adjusted())) < _MAX_DIGITS else None
    if isinstance(value, str):
        return value
    return (value,) if value is None or isinstance(value, bool) else None


def write_scalar(value: ir.Scalar) -> str:
    """As the grammar spells it."""
    if isinstance(value, tuple):
        return json.dumps(value[0])
    if isinstance(value, Fraction):
        return str(value) if value.denominator == 1 else repr(float(value))
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
