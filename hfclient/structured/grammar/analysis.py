"""What can be generated under a schema. The Lark compiler and the flattener for servers both start here."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.structured.grammar import ir
from hfclient.structured.grammar.ir import Ref, Variant
from hfclient.structured.grammar.normaliser import STEPS, BudgetExceeded, Normaliser
from hfclient.structured.schema.resolution import ResolvedSchema
from hfclient.structured.schema.traversal import Schema

_T = TypeVar("_T")

_NEGATING = {"not", "oneOf", "if"}


def emit_from(
    schema: Schema,
    is_empty_string: Callable[[Variant], bool],
    emit: Callable[["Analysis"], _T],
    unavailable: frozenset[Variant] = frozenset(),
) -> _T:
    """What `emit` makes of the schema's analysis. If that is too costly, negations are left to validation.

    `unavailable` are the quoted variants for which the source has no passage.
    """
    resolved = ResolvedSchema(schema)

    def attempt(negates: bool) -> _T:
        normaliser = Normaliser(resolved, is_empty_string, negates=negates)
        return emit(Analysis(normaliser, normaliser.ref(schema), is_empty_string, unavailable))

    has_negations = any(node.keys() & _NEGATING for _, node in resolved.nodes.values())
    if has_negations:
        with contextlib.suppress(BudgetExceeded, RecursionError):
            return attempt(negates=True)
    try:
        return attempt(negates=False)
    except BudgetExceeded as pointer:
        message = f"The schema is too costly to make a grammar of, at {str(pointer)[:200]}: "
        message += f"it is over the limit of {STEPS.maximum:,} {STEPS.unit}."
        raise UsageError(message, code="schema_too_costly", hint=STEPS.hint) from None
    except RecursionError:
        message = "The schema's $refs and combinators are chained too deeply: the limit is Python's stack."
        raise UsageError(message, code="schema_too_costly", hint="Flatten it.") from None


class Analysis:
    """The satisfiable parts of a schema. Only they are emitted, so generation never reaches a dead end."""

    def __init__(
        self,
        normaliser: Normaliser,
        root: Ref,
        is_empty_string: Callable[[Variant], bool],
        unavailable: frozenset[Variant] = frozenset(),
    ) -> None:
        self._unavailable = unavailable
        self.normaliser = normaliser
        self.root = root
        self.satisfiable: set[Ref] = set()
        self._is_empty_string = is_empty_string
        self._unlisted_cache: dict[int, list[tuple[Variant, Ref]]] = {}
        self._find_satisfiable(root)
        if root not in self.satisfiable:
            raise self._unsatisfiable_error(root)

    def variants(self, ref: Ref) -> list[Variant]:
        return list(filter(self._is_satisfiable, self.normaliser.variants(ref)))

    def items(self, array: ir.ArrayVariant) -> tuple[list[Ref], Ref | None]:
        """The schemas of the first items, and of the rest if there can be any."""
        refs = itertools.takewhile(self.satisfiable.__contains__, [*array.prefix, array.rest])
        items = [ref for index, ref in enumerate(refs) if index < array.max_size]
        return (items[:-1], items[-1]) if len(items) > len(array.prefix) else (items, None)

    def extra_keys(self, variant: ir.ObjectVariant, *, close_objects: bool) -> list[tuple[Variant, Ref]]:
        """The names and the value of each kind of unlisted key that is generated."""
        can_close = (
            variant.declared and not variant.stays_open and len(self.listed(variant)) >= variant.min_size
        )
        if (close_objects and can_close) or variant.max_size <= len(variant.required):
            return []
        return [(names, value) for names, value in self._unlisted(variant) if value in self.satisfiable]

    def listed(self, variant: ir.ObjectVariant) -> dict[str, Ref]:
        """The listed properties that can be generated, in order."""
        names = ir.unique(variant.properties, variant.required)
        rules = self.normaliser.variants(variant.property_names)
        allowed = {name for rule in rules for name in ir.EnumVariant(names).admitted_by(rule)}
        values = {name: variant.value(name) for name in names if name in allowed}
        return {name: ref for name, ref in values.items() if ref in self.satisfiable}

    def _unlisted(self, variant: ir.ObjectVariant) -> list[tuple[Variant, Ref]]:
        """The names and the value of unlisted keys, for each combination of patterns that they may match."""
        if id(variant) in self._unlisted_cache:
            return self._unlisted_cache[id(variant)]
        self._unlisted_cache[id(variant)] = found = []
        patterns, listed = variant.patterns, (*variant.properties, *variant.required)
        # Where patterns are many, keys that match several of them are not generated.
        overlap = 3 if len(patterns) <= 3 else 2 if len(patterns) <= 6 else 1
        for matched in itertools.chain(*(itertools.combinations(patterns, n) for n in range(overlap + 1))):
            check_time()
            if (value := variant.unlisted_value(matched)) == ir.NOTHING:
                continue
            self.normaliser.spend(20 * len(patterns))
            unmatched = tuple(pattern for pattern in patterns if pattern not in matched)
            keys = ir.StringVariant(patterns=matched, excluded_patterns=unmatched, excluded=listed)
            for rule in self.normaliser.variants(variant.property_names):
                if (names := ir.intersect(keys, rule)) and not self._is_empty_string(names):
                    found.append((names, value))
        return found

    def _find_satisfiable(self, root: Ref) -> None:
        refs, parents = [root], defaultdict[Ref, list[Ref]](list, {root: []})
        for ref in refs:
            for child in ir.unique(*map(self._children, self.normaliser.variants(ref))):
                if child not in parents:
                    refs.append(child)
                parents[child].append(ref)
        # From the leaves up, so that a schema that must always contain itself is never marked.
        while refs:
            ref = refs.pop()
            variants = self.normaliser.variants(ref)
            if ref not in self.satisfiable and any(map(self._is_satisfiable, variants)):
                self.satisfiable.add(ref)
                refs += parents[ref]

    def _children(self, variant: Variant) -> list[Ref]:
        refs = []
        if isinstance(variant, ir.ArrayVariant):
            refs = [*variant.prefix, variant.rest]
        elif isinstance(variant, ir.ObjectVariant):
            refs = [*variant.properties.values(), *variant.required_refs()]
            refs += [value for _, value in self._unlisted(variant)]
        self.normaliser.spend(len(refs))
        return refs

    def _is_satisfiable(self, variant: Variant) -> bool:
        check_time()
        if not self.satisfiable.issuperset(variant.required_refs()):
            return False
        if isinstance(variant, ir.ObjectVariant):
            listed = self.listed(variant)
            is_open = any(value in self.satisfiable for _, value in self._unlisted(variant))
            return listed.keys() >= set(variant.required) and (is_open or len(listed) >= variant.min_size)
        return not (self._is_unavailable(variant) or self._is_empty_string(variant))

    def _is_unavailable(self, variant: Variant) -> bool:
        return isinstance(variant, ir.StringVariant | ir.NumberVariant) and variant in self._unavailable

    def _unsatisfiable_error(self, ref: Ref) -> UsageError:
        """Follows required items and properties down to the subschema that nothing satisfies."""
        pointer, seen = "#", set()
        while ref not in seen:
            seen.add(ref)
            pointer = self.normaliser.pointer(ref) or pointer
            if any(map(self._is_unavailable, self.normaliser.variants(ref))):
                return UsageError(
                    f"The source has no passage that fits the quote at {pointer}, which is required.",
                    code="nothing_to_quote",
                    hint="Make it optional, or check source= and, for a date in another language, locale=.",
                )
            required = [child for one in self.normaliser.variants(ref)[:1] for child in one.required_refs()]
            if not (failing := [child for child in required if child not in self.satisfiable]):
                return UsageError(f"No value can satisfy the schema at {pointer}.", hint="Loosen it there.")
            ref = failing[0]
        message = f"The schema at {pointer} must contain itself without end."
        return UsageError(message, hint="Make that part optional.")
