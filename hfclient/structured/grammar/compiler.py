"""Compile a JSON schema to a Lark grammar for llguidance.

llguidance's own compiler refuses a sixth of real schemas, and its lenient mode does not say what it ignores.
Here the `normaliser` first lowers the schema to unions of variants (`ir`), and this module emits their rules
(`lark`, `terminals`). Whatever is loosened on the way is reported, and left to validation.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from hfclient.errors import UsageError
from hfclient.structured.grammar import ir, terminals
from hfclient.structured.grammar.ir import Ref, Variant
from hfclient.structured.grammar.lark import COLON, MAX_TRACKED, LarkBuilder
from hfclient.structured.grammar.normaliser import BudgetExceeded, Normaliser
from hfclient.structured.regex.string_formats import GENERATED
from hfclient.structured.schema.traversal import Schema
from hfclient.structured.schema.validator import ResolvedSchema

_MAX_ITEMS = 100_000


class SchemaGrammar(NamedTuple):
    """A compiled schema, and the keywords that the grammar does not enforce."""

    lark: str
    unenforced: list[str]


def compile_schema(schema: Schema, *, close_objects: bool = True) -> SchemaGrammar:
    """With `close_objects`, an object with `properties` gets no other keys unless a keyword allows them."""
    resolved = ResolvedSchema(schema)

    def attempt(negates: bool) -> SchemaGrammar:
        normaliser = Normaliser(resolved, terminals.is_empty_string, negates=negates)
        return _GrammarEmitter(normaliser, close_objects).emit(normaliser.ref(schema))

    with contextlib.suppress(BudgetExceeded, RecursionError):
        return attempt(negates=True)
    try:
        return attempt(negates=False)
    except BudgetExceeded as pointer:
        raise UsageError(
            f"The schema is too costly to make a grammar of, at {pointer}.",
            hint="Use fewer properties and alternatives, or ask for its parts separately.",
        ) from None
    except RecursionError:
        message = "The schema's $refs and combinators are chained too deeply."
        raise UsageError(message, hint="Flatten it.") from None


class _GrammarEmitter:
    """Emits rules only for what is satisfiable, so that generation never reaches a dead end."""

    def __init__(self, normaliser: Normaliser, close_objects: bool) -> None:
        self._normaliser = normaliser
        self._close_objects = close_objects
        self._lark = LarkBuilder()
        self._rule_names: dict[Ref, str] = {}
        self._pending: list[Ref] = []
        self._unlisted_cache: dict[int, list[tuple[Variant, Ref]]] = {}
        self._satisfiable: set[Ref] = set()
        self._unenforced: set[str] = set()

    def emit(self, root: Ref) -> SchemaGrammar:
        self._find_satisfiable(root)
        if root not in self._satisfiable:
            raise self._unsatisfiable_error(root)
        start = self._rule(root)
        for ref in self._pending:  # grows as rules refer to others
            self._lark.define(self._rule(ref), self._alternatives(ref))
        return SchemaGrammar(self._lark.source(start), sorted(self._unenforced))

    def _find_satisfiable(self, root: Ref) -> None:
        refs, parents = [root], defaultdict[Ref, list[Ref]](list, {root: []})
        for ref in refs:
            for child in ir.unique(*map(self._children, self._normaliser.variants(ref))):
                if child not in parents:
                    refs.append(child)
                parents[child].append(ref)
        # From the leaves up, so that a schema that must always contain itself is never marked.
        while refs:
            ref = refs.pop()
            variants = self._normaliser.variants(ref)
            if ref not in self._satisfiable and any(map(self._is_satisfiable, variants)):
                self._satisfiable.add(ref)
                refs += parents[ref]

    def _children(self, variant: Variant) -> list[Ref]:
        refs = []
        if isinstance(variant, ir.ArrayVariant):
            refs = [*variant.prefix, variant.rest]
        elif isinstance(variant, ir.ObjectVariant):
            refs = [*variant.properties.values(), *variant.required_refs()]
            refs += [value for _, value in self._unlisted(variant)]
        self._normaliser.spend(len(refs))
        return refs

    def _is_satisfiable(self, variant: Variant) -> bool:
        if not self._satisfiable.issuperset(variant.required_refs()):
            return False
        if isinstance(variant, ir.ObjectVariant):
            listed = self._listed(variant)
            is_open = any(value in self._satisfiable for _, value in self._unlisted(variant))
            return listed.keys() >= set(variant.required) and (is_open or len(listed) >= variant.min_size)
        return not terminals.is_empty_string(variant)

    def _unsatisfiable_error(self, ref: Ref) -> UsageError:
        """Follows required items and properties down to the subschema that nothing satisfies."""
        pointer, seen = "#", set()
        while ref not in seen:
            seen.add(ref)
            pointer = self._normaliser.pointer(ref) or pointer
            required = [child for one in self._normaliser.variants(ref)[:1] for child in one.required_refs()]
            if not (failing := [child for child in required if child not in self._satisfiable]):
                return UsageError(f"No value can satisfy the schema at {pointer}.", hint="Loosen it there.")
            ref = failing[0]
        message = f"The schema at {pointer} must contain itself without end."
        return UsageError(message, hint="Make that part optional.")

    def _rule(self, ref: Ref) -> str:
        if ref not in self._rule_names:
            self._rule_names[ref] = f"v{len(self._rule_names)}"
            self._pending.append(ref)
        return self._rule_names[ref]

    def _alternatives(self, ref: Ref) -> list[str]:
        alternatives, constants = [], list[ir.Scalar]()
        for variant in filter(self._is_satisfiable, self._normaliser.variants(ref)):
            self._unenforced |= variant.unenforced
            if isinstance(variant, ir.SizedVariant) and variant.min_size > _MAX_ITEMS:
                raise UsageError(
                    f"The schema at {self._normaliser.pointer(ref) or '#'} asks for {variant.min_size:,} "
                    f"or more items or characters, and the limit is {_MAX_ITEMS:,}.",
                    hint="Ask for fewer.",
                )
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
        expression, exact = terminals.string(string)
        if (string.patterns or string.excluded_patterns) and terminals.admits_any(expression) is None:
            expression, exact = terminals.string(replace(string, patterns=(), excluded_patterns=()))[0], False
            if set(string.patterns) & set(GENERATED.values()):
                self._unenforced.add("format")
        if not exact:
            self._unenforced.add(keyword)
        return self._lark.terminal(expression)

    def _number(self, number: ir.NumberVariant) -> str:
        if number.step is not None and number.step != 1:
            if rule := terminals.multiple_of(number.step, number.low, number.high):
                return self._lark.rule([rule])
            self._unenforced.add("multipleOf")
        return self._lark.terminal(terminals.number(number))

    def _array(self, array: ir.ArrayVariant) -> str:
        refs = itertools.takewhile(self._satisfiable.__contains__, [*array.prefix, array.rest])
        items = [self._rule(ref) for index, ref in enumerate(refs) if index < array.max_size]
        rest = items.pop() if len(items) > len(array.prefix) else None
        return self._lark.array(items, rest, array.min_size, array.max_size)

    def _object(self, variant: ir.ObjectVariant) -> str:
        listed, required = self._listed(variant), len(variant.required)
        low, high = variant.min_size, variant.max_size
        members = [
            (f"{self._constants([name])} {COLON} {self._rule(ref)}", name in variant.required)
            for name, ref in listed.items()
            if name in variant.required or high > required
        ]
        closed = self._close_objects and variant.declared and not variant.stays_open and len(listed) >= low
        entries = []
        for names, value in self._unlisted(variant):
            if value in self._satisfiable and not closed and high > required:
                entries.append(f"{self._key(names, variant)} {COLON} {self._rule(value)}")
        for names in self._normaliser.variants(variant.property_names):
            self._unenforced |= names.unenforced
        untracked = len(members) > MAX_TRACKED
        # A grammar cannot keep unlisted keys distinct, so only one of them counts towards the minimum.
        if (entries and low > required + 1) or (untracked and low > required):
            self._unenforced.add("minProperties")
        if untracked and high < math.inf:
            self._unenforced.add("maxProperties")
        extra = self._lark.rule(entries) if entries else None
        return self._lark.object(members, extra, low, high, variant.is_ordered)

    def _key(self, names: Variant, parent: ir.ObjectVariant) -> str:
        if isinstance(names, ir.StringVariant):
            return self._string(names, "patternProperties" if parent.patterns else "propertyNames")
        assert isinstance(names, ir.EnumVariant)
        return self._constants(names.values)

    def _listed(self, variant: ir.ObjectVariant) -> dict[str, Ref]:
        """The listed properties that can be generated, in order."""
        names = ir.unique(variant.properties, variant.required)
        rules = self._normaliser.variants(variant.property_names)
        allowed = {name for rule in rules for name in ir.EnumVariant(names).admitted_by(rule)}
        values = {name: variant.value(name) for name in names if name in allowed}
        return {name: ref for name, ref in values.items() if ref in self._satisfiable}

    def _unlisted(self, variant: ir.ObjectVariant) -> list[tuple[Variant, Ref]]:
        """The names and the value of unlisted keys, for each combination of patterns that they may match."""
        if id(variant) in self._unlisted_cache:
            return self._unlisted_cache[id(variant)]
        self._unlisted_cache[id(variant)] = found = []
        patterns, listed = variant.patterns, (*variant.properties, *variant.required)
        # Where patterns are many, keys that match several of them are not generated.
        overlap = 3 if len(patterns) <= 3 else 2 if len(patterns) <= 6 else 1
        for matched in itertools.chain(*(itertools.combinations(patterns, n) for n in range(overlap + 1))):
            if (value := variant.unlisted_value(matched)) == ir.NOTHING:
                continue
            self._normaliser.spend(20 * len(patterns))
            unmatched = tuple(pattern for pattern in patterns if pattern not in matched)
            keys = ir.StringVariant(patterns=matched, excluded_patterns=unmatched, excluded=listed)
            for rule in self._normaliser.variants(variant.property_names):
                if (names := ir.intersect(keys, rule)) and not terminals.is_empty_string(names):
                    found.append((names, value))
        return found
