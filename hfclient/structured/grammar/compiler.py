"""Compile a JSON schema to a Lark grammar for llguidance.

llguidance's own compiler refuses a sixth of real schemas, and its lenient mode does not say what it ignores.
Here the `normaliser` first lowers the schema to unions of variants (`ir`), and this module emits their rules
(`lark`, `terminals`). Whatever is loosened on the way is reported, and left to validation.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.grammar import ir, terminals
from hfclient.structured.grammar.analysis import Analysis, emit_from
from hfclient.structured.grammar.ir import Ref, Variant
from hfclient.structured.grammar.lark import COLON, MAX_TRACKED, LarkBuilder
from hfclient.structured.grammar.measures import FORCED_TEXT, run_bounded
from hfclient.structured.regex.string_formats import GENERATED
from hfclient.structured.regex.translation import Translation
from hfclient.structured.schema.traversal import Schema

KeySort = Callable[[Iterable[str]], list[str]]


class SchemaGrammar(NamedTuple):
    """A compiled schema, and the keywords that the grammar does not enforce."""

    lark: str
    unenforced: list[str]


class Slots(NamedTuple):
    """The variants whose text depends on a request's source, so that the rest is compiled only once."""

    variants: tuple[Variant, ...] = ()
    """The caller defines a rule for each: `s0`, `s1` and so on. A plain variant keeps its own as well."""
    unavailable: frozenset[Variant] = frozenset()
    """Quoted variants that have no passage."""


NO_SLOTS = Slots()


def compile_schema(schema: Schema, *, close_objects: bool = True, slots: Slots = NO_SLOTS) -> SchemaGrammar:
    """With `close_objects`, an object with `properties` gets no other keys unless a keyword allows them."""
    return run_bounded(_compile, schema, close_objects, slots, subject="The schema")


def _compile(schema: Schema, close_objects: bool, slots: Slots = NO_SLOTS) -> SchemaGrammar:
    def emit(analysis: Analysis) -> SchemaGrammar:
        return GrammarEmitter(analysis, close_objects, slots.variants).emit()

    return emit_from(schema, terminals.is_empty_string, emit, slots.unavailable)


class GrammarEmitter:
    """Writes one rule for each `Ref` that the root needs."""

    _sort_keys: KeySort | None = None
    """If set, an object's listed keys come in exactly that order."""

    def __init__(self, analysis: Analysis, close_objects: bool, slots: tuple[Variant, ...]) -> None:
        self._slots = {variant: number for number, variant in enumerate(slots)}
        self._spells_numbers = any(isinstance(one, ir.NumberVariant) and not one.quoted for one in slots)
        self._analysis = analysis
        self._normaliser = analysis.normaliser
        self._close_objects = close_objects
        self._lark = LarkBuilder()
        self._rule_names: dict[tuple[Ref, bool], str] = {}
        self._pending: list[tuple[Ref, bool]] = []
        self._unenforced: set[str] = set()

    def emit(self) -> SchemaGrammar:
        start = self._start()
        for key in self._pending:  # grows as rules refer to others
            self._lark.define(self._rule_names[key], self._alternatives(*key))
        return SchemaGrammar(self._lark.source(start), sorted(self._unenforced))

    def _start(self) -> str:
        return self._rule(self._analysis.root)

    def _rule(self, ref: Ref, *, is_item: bool = False) -> str:
        check_time()
        key = ref, is_item and self._spells_numbers
        if key not in self._rule_names:
            self._rule_names[key] = f"v{len(self._rule_names)}"
            self._pending.append(key)
        return self._rule_names[key]

    def _checked_variants(self, ref: Ref) -> list[Variant]:
        variants = self._analysis.variants(ref)
        for variant in variants:
            self._unenforced |= variant.unenforced
            if isinstance(variant, ir.SizedVariant) and variant.min_size > FORCED_TEXT.maximum:
                raise FORCED_TEXT.error(f"The schema at {(self._normaliser.pointer(ref) or '#')[:200]}")
        return variants

    def _alternatives(self, ref: Ref, is_item: bool) -> list[str]:
        alternatives, constants = [], list[ir.Scalar]()
        for variant in self._checked_variants(ref):
            if isinstance(variant, ir.StringVariant | ir.NumberVariant) and variant in self._slots:
                # In a list, a model that writes 100,200 means two numbers.
                if variant.quoted or not (is_item and isinstance(variant, ir.NumberVariant)):
                    alternatives.append(f"s{self._slots[variant]}")
                if variant.quoted:
                    continue
            match variant:
                case ir.EnumVariant():
                    constants += variant.values
                case ir.StringVariant():
                    alternatives.append(self._string(variant, "pattern"))
                case ir.NumberVariant():
                    alternatives.append(self._number(variant))
                case ir.ArrayVariant():
                    alternatives.append(self._array(variant))
                case ir.ObjectVariant():
                    alternatives.append(self._object(variant))
        return [*alternatives, self._constants(constants)] if constants else alternatives

    def _constants(self, values: Iterable[ir.Scalar]) -> str:
        return self._lark.terminal(terminals.constants(values))

    def _string(self, string: ir.StringVariant, keyword: str) -> str:
        return self._lark.terminal(self._string_expression(string, keyword, terminals.string))

    def _string_expression(
        self, string: ir.StringVariant, keyword: str, spell: Callable[[ir.StringVariant], Translation]
    ) -> str:
        expression, exact = spell(string)
        if (string.patterns or string.excluded_patterns) and terminals.admits_any(string) is None:
            expression, exact = spell(replace(string, patterns=(), excluded_patterns=()))[0], False
            if set(string.patterns) & set(GENERATED.values()):
                self._unenforced.add("format")
        if not exact:
            self._unenforced.add(keyword)
        return expression

    def _number(self, number: ir.NumberVariant) -> str:
        if number.step is not None and number.step != 1:
            if rule := terminals.multiple_of(number.step, number.low, number.high):
                return self._lark.rule([rule])
            self._unenforced.add("multipleOf")
        return self._lark.terminal(terminals.number(number))

    def _array(self, array: ir.ArrayVariant) -> str:
        prefix, rest = self._analysis.items(array)
        items = [self._rule(ref, is_item=True) for ref in prefix]
        others = None if rest is None else self._rule(rest, is_item=True)
        return self._lark.array(items, others, array.min_size, array.max_size)

    def _object(self, variant: ir.ObjectVariant) -> str:
        return f'"{{" {self._members(variant, self._member, self._lark.comma, self._sort_keys)} "}}"'

    def _members(
        self,
        variant: ir.ObjectVariant,
        write: Callable[[Variant, Ref, str], str],
        comma: str,
        sort: KeySort | None,
        at_least: int = 0,
    ) -> str:
        """`write` gives a member from its names, its value, and the keyword that restricts the names."""
        listed, required = self._analysis.listed(variant), len(variant.required)
        low, high, is_required = variant.min_size, variant.max_size, set(variant.required).__contains__
        members = [
            (write(ir.EnumVariant((name,)), listed[name], ""), is_required(name))
            for name in (sort(listed) if sort else listed)
            if is_required(name) or high > required
        ]
        keyword = "patternProperties" if variant.patterns else "propertyNames"
        entries = [
            write(names, value, keyword)
            for names, value in self._analysis.extra_keys(variant, close_objects=self._close_objects)
        ]
        for names in self._normaliser.variants(variant.property_names):
            self._unenforced |= names.unenforced
        untracked = len(members) > MAX_TRACKED or bool(sort and members)
        # A grammar cannot keep unlisted keys distinct, so only one of them counts towards the minimum.
        if (entries and low > required + 1) or (untracked and low > max(required, 1)):
            self._unenforced.add("minProperties")
        if untracked and high < math.inf:
            self._unenforced.add("maxProperties")
        extra = self._lark.rule(entries) if entries else None
        low = max(low, at_least)
        if untracked:
            return self._lark.in_order(members, extra, low, high, comma)
        return self._lark.members(members, extra, low, high, variant.is_ordered, comma)

    def _member(self, names: Variant, value: Ref, keyword: str) -> str:
        if isinstance(names, ir.StringVariant):
            key = self._string(names, keyword)
        else:
            assert isinstance(names, ir.EnumVariant)
            key = self._constants(names.values)
        return f"{key} {COLON} {self._rule(value)}"
