"""Lower a schema to the IR: expand references and combinators, until a union of variants is left."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import Any

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import Limit
from hfclient.structured.grammar import ir
from hfclient.structured.grammar.ir import ALL_VARIANTS, ANYTHING, NOTHING, Negation, Ref, Variant
from hfclient.structured.regex.foreign import is_valid_pattern
from hfclient.structured.regex.matching import matches_in_time
from hfclient.structured.regex.string_formats import GENERATED, generated_format
from hfclient.structured.schema.closing import mentions_unlisted_keys
from hfclient.structured.schema.references import ANNOTATIONS
from hfclient.structured.schema.resolution import ResolvedSchema
from hfclient.structured.schema.traversal import Schema
from hfclient.types.quoted import EXACT, QUOTED

# About two seconds of work.
STEPS = Limit(
    150_000, "steps of merging", "Use fewer properties and alternatives, or ask for its parts separately."
)

# Past these a condition is left to validation, because the parser follows all variants at every token.
_MAX_COMBINATIONS = 256
_MAX_PIECES = 24
_EMPTINESS_DEPTH = 3
_MAX_ANNOTATED = 16
_TYPES = ("null", "boolean", "string", "number", "array", "object")


class BudgetExceeded(Exception):
    """Too many steps were taken. The argument is the JSON Pointer of the current subschema."""


class Normaliser:
    """Gives each subschema a `Ref`, and works out the variants of a `Ref` on demand."""

    def __init__(
        self, schema: ResolvedSchema, is_empty_string: Callable[[ir.StringVariant], bool], *, negates: bool
    ) -> None:
        """With `negates=False`, negated schemas (from `not`, `oneOf` and `if`) are left to validation."""
        self._schema = schema
        self._is_empty_string = is_empty_string
        self.negates = negates
        self._nodes: dict[int, Any] = {0: False}  # by `id()`, which stays unique as they are kept alive here
        self._expanded: dict[Ref, list[Variant] | None] = {ANYTHING: ALL_VARIANTS, NOTHING: []}
        self._variants: dict[Ref, list[Variant]] = {}
        self._in_progress: set[Ref] = set()
        self._steps = 0
        self._pointer = "#"
        self.negating_keywords: set[str] = set()
        """Those of `not`, `oneOf`, `if` and the dependencies that have ruled out some values."""

    def ref(self, node: Any) -> Ref:
        if isinstance(node, bool) or not node:
            return NOTHING if node is False else ANYTHING
        check_time()
        self._nodes[id(node)] = node
        return (id(node),)

    def pointer(self, ref: Ref) -> str | None:
        pointers = (self._schema.pointer(self._nodes[part]) for part in ref if isinstance(part, int))
        return next(filter(None, pointers), None)

    def annotations(self, ref: Ref) -> Schema:
        """What a model should read about a value, also from behind a `$ref` or an optional's `anyOf`."""
        found: Schema = {}
        nodes = [self._nodes[part] for part in ref if isinstance(part, int)]
        for node in itertools.islice(nodes, _MAX_ANNOTATED):  # grows
            if isinstance(node, dict):
                found |= {key: node[key] for key in node if key in ANNOTATIONS and key not in found}
                applied = self._effective(node)
                branches = [one for one in applied.get("anyOf", ()) if one != {"type": "null"}]
                nodes += [
                    applied.get("$ref"),
                    *applied.get("allOf", ()),
                    *(branches if len(branches) == 1 else ()),
                ]
        return found

    def variants(self, ref: Ref) -> list[Variant]:
        if ref not in self._variants:
            self._variants[ref], self._pointer = [], self.pointer(ref) or self._pointer
            self._in_progress.add(ref)
            found = ALL_VARIANTS
            for part in ref:
                if isinstance(part, int):
                    found = self._product(found, self._expand(self._nodes[part]), "allOf")
            self.spend(len(found))
            negations = tuple(part for part in ref if isinstance(part, Negation))
            self._variants[ref] = [piece for one in found for piece in self._apply(one, negations)]
            self._in_progress.remove(ref)
        return self._variants[ref]

    def spend(self, steps: int) -> None:
        check_time()
        self._steps += steps
        if self._steps > STEPS.maximum:
            raise BudgetExceeded(self._pointer)

    def _effective(self, node: Schema) -> Schema:
        applied = self._schema.effective(node)
        if QUOTED in node:  # no draft has these
            applied = applied | {key: node[key] for key in (QUOTED, EXACT) if key in node}
        if "$ref" in applied and id(node) not in self._schema.targets:  # draft 4 lets it hold anything
            return {keyword: value for keyword, value in applied.items() if keyword != "$ref"}
        return applied

    def _expand(self, node: Any) -> list[Variant]:
        """The variants of one subschema, with their negations still to be applied."""
        if (ref := self.ref(node)) not in self._expanded:
            self._expanded[ref] = None  # in progress, so meeting it again means a cycle
            found = ALL_VARIANTS
            for keyword, factor in self._factors(self._effective(node), ref):
                found = self._product(found, factor, keyword)
            self._expanded[ref] = found
        if (variants := self._expanded[ref]) is None:
            raise UsageError(f"The $ref in {self.pointer(ref)} leads back to itself and describes no value.")
        return variants

    def _factors(self, node: Schema, ref: Ref) -> Iterator[tuple[str, list[Variant]]]:
        """The unions to intersect, in the order written, which becomes the order of an object's keys."""
        if "properties" not in node:
            yield "type", self._by_type(node)
        for keyword, value in node.items():
            match keyword:
                case "properties":
                    yield "type", self._by_type(node, ref)
                case "const" | "enum":
                    yield keyword, self._constants(value if keyword == "enum" else [value])
                case "$ref":  # already replaced by its target
                    yield keyword, self._expand(value)
                case "$dynamicRef" | "$recursiveRef" | "extends" | "disallow" | "divisibleBy":
                    yield keyword, _loosened(ALL_VARIANTS, keyword)
                case "allOf":
                    yield from ((keyword, self._expand(part)) for part in value)
                case "anyOf":
                    yield keyword, self._any_of(value)
                case "oneOf":
                    yield keyword, self._one_of(value)
                case "not":
                    yield keyword, _unless(ALL_VARIANTS, Negation(self.ref(value), keyword))
        if node.get(QUOTED) is True:
            quoted: ir.Quoting = "decimal" if node.get(EXACT) else "value"
            yield (
                QUOTED,
                [*self._constants([None]), ir.StringVariant(quoted=quoted), ir.NumberVariant(quoted=quoted)],
            )
        # Conditions come last, so that they do not reorder keys.
        if "if" in node and node.keys() & {"then", "else"}:
            condition, then, otherwise = (self._expand(node.get(key, True)) for key in ("if", "then", "else"))
            unmet = _unless(otherwise, Negation(self.ref(node["if"]), "if"))
            yield "if", self._product(condition, then, "if") + unmet
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in node.get(keyword, {}).items():
                if isinstance(needs, str):  # draft 3
                    needs = [needs]
                needed = self._expand({"required": needs} if isinstance(needs, list) else needs)
                self.negating_keywords.add(keyword)
                present = self._product([ir.ObjectVariant(required=(name,))], needed, keyword)
                yield keyword, [*ir.NON_OBJECTS, ir.ObjectVariant(properties={name: NOTHING}), *present]

    def _by_type(self, node: Schema, source: Ref = ANYTHING) -> list[Variant]:
        # With no type, a quote is text.
        is_text = node.get(QUOTED) is True and not node.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        names = node.get("type", "string" if is_text else _TYPES)
        variants: list[Variant] = []
        for name in [names] if isinstance(names, str) else names:
            match name:
                case "null":
                    variants += self._constants([None])
                case "boolean":
                    variants += self._constants([True, False])
                case "string":
                    variants.append(_string(node))
                case "integer" | "number":
                    variants.append(_number(node, integer=name == "integer"))
                case "array":
                    variants.append(self._array(node))
                case "object":
                    variants.append(self._object(node, source))
                case _:
                    variants += _loosened(self._by_type({}), "type")
        return [variant for variant in variants if not variant.is_empty()]

    def _constants(self, values: list[Any]) -> list[Variant]:
        scalars = ir.unique(_scalar(value) for value in values if not isinstance(value, list | dict))
        variants: list[Variant] = [ir.EnumVariant(scalars)] if scalars else []
        for value in values:
            if isinstance(value, list):
                prefix = tuple(self.ref({"const": item}) for item in value)
                variants.append(ir.ArrayVariant(prefix=prefix, min_size=len(value), max_size=len(value)))
            elif isinstance(value, dict):
                refs = {name: self.ref({"const": item}) for name, item in value.items()}
                variants.append(ir.ObjectVariant(properties=refs, required=tuple(refs), max_size=len(refs)))
        return variants

    def _array(self, node: Schema) -> Variant:
        prefix, rest = node.get("prefixItems", ()), node.get("items", True)
        if isinstance(rest, list):  # before draft 2020-12
            prefix, rest = rest, node.get("additionalItems", True)
        size = _size(node, "Items")
        unenforced = node.keys() & {"contains", "unevaluatedItems"}
        if "contains" in node:
            unenforced |= node.keys() & {"minContains", "maxContains"}
        if node.get("uniqueItems") and size["max_size"] > 1:
            unenforced.add("uniqueItems")
        refs = tuple(map(self.ref, prefix))
        return ir.ArrayVariant(prefix=refs, rest=self.ref(rest), unenforced=frozenset(unenforced), **size)

    def _object(self, node: Schema, source: Ref) -> Variant:
        unenforced = node.keys() & {"unevaluatedProperties"}
        patterns = tuple((key, self.ref(one)) for key, one in node.get("patternProperties", {}).items())
        additional = self.ref(node.get("additionalProperties", True))
        if not all(is_valid_pattern(pattern) for pattern, _ in patterns):
            patterns, additional = (), ANYTHING
            unenforced |= node.keys() & {"patternProperties", "additionalProperties"}
        properties = {
            name: ir.all_of(self.ref(one), *(ref for key, ref in patterns if matches_in_time(key, name)))
            for name, one in node.get("properties", {}).items()
        }
        return ir.ObjectVariant(
            properties=properties,
            required=ir.unique(node["required"]) if isinstance(node.get("required"), list) else (),
            unlisted=(ir.UnlistedKeys(patterns, additional),) if patterns or additional else (),
            property_names=self.ref(node.get("propertyNames", True)),
            declared=(tuple(properties),) if properties else (),
            stays_open=mentions_unlisted_keys(node),
            source=source,
            unenforced=frozenset(unenforced),
            **_size(node, "Properties"),
        )

    def _branches(self, nodes: list[Any]) -> list[list[Variant]]:
        """Branches that share a `$ref` repeat its variants, and so can double at every level."""
        parts = [self._expand(node) for node in nodes]
        self.spend(sum(map(len, parts)) // 4)
        return parts

    def _any_of(self, nodes: list[Any]) -> list[Variant]:
        return list({id(variant): variant for part in self._branches(nodes) for variant in part}.values())

    def _one_of(self, nodes: list[Any]) -> list[Variant]:
        parts = self._branches(nodes)
        variants = [variant for part in parts for variant in part]
        # A long list of titled constants is common, and needs no comparison of pairs.
        enums = [v for v in variants if isinstance(v, ir.EnumVariant) and not (v.unenforced or v.negations)]
        if len(enums) == len(parts) and all(len(part) == 1 for part in parts):
            counts = Counter(value for enum in enums for value in enum.values)
            single = tuple(value for value, count in counts.items() if count == 1)
            return [ir.EnumVariant(single)] if single else []
        if not self.negates:
            return _loosened(variants, "oneOf")
        self.spend(len(nodes) * max(len(nodes), len(variants)) // 4)
        nots = [Negation(self.ref(node), "oneOf") for node in nodes]
        return [one for at, part in enumerate(parts) for one in _unless(part, *nots[:at], *nots[at + 1 :])]

    def _product(self, left: list[Variant], right: list[Variant], keyword: str) -> list[Variant]:
        """The intersection of two unions. If that is too large, `keyword` goes unenforced."""
        if left is ALL_VARIANTS or right is ALL_VARIANTS:
            return right if left is ALL_VARIANTS else left
        if len(left) * len(right) <= max(16 * _MAX_COMBINATIONS, 6 * (len(left) + len(right))):
            found = [common for a in left for b in right if (common := self._intersect(a, b))]
            if len(found) <= max(_MAX_COMBINATIONS, len(left) + len(right)):
                return found
        return _loosened(left, keyword)

    def _intersect(self, a: Variant, b: Variant) -> Variant | None:
        if isinstance(a, ir.ObjectVariant) and isinstance(b, ir.ObjectVariant):
            self.spend(1 + (len(a.properties) + len(b.properties)) // 8)
        elif type(a) is type(b):
            self.spend(1)
        else:
            check_time()
        return ir.intersect(a, b)

    def _apply(self, variant: Variant, negations: tuple[Negation, ...]) -> list[Variant]:
        """What is left of `variant` after its own negations and these."""
        pieces = [replace(variant, negations=()) if variant.negations else variant]
        for ref, keyword in variant.negations + negations:
            check_time()
            if not self.negates or ref in self._in_progress:
                pieces = _loosened(pieces, keyword)
                continue
            for unwanted in self.variants(ref):
                left = [rest for piece in pieces for rest in self._subtract(piece, unwanted, keyword)]
                pieces = left if len(left) <= _MAX_PIECES else _loosened(pieces, keyword)
        return pieces

    def _subtract(self, variant: Variant, unwanted: Variant, keyword: str) -> list[Variant]:
        common = self._intersect(variant, unwanted)
        if common is None or self._is_empty(common):
            return [variant]
        try:
            pieces = ir.subtract(variant, unwanted, keyword)
        except ir.Inexpressible:
            return _loosened([variant], keyword)
        self.spend(len(pieces))
        self.negating_keywords.add(keyword)
        return [piece for piece in pieces if not self._is_empty(piece)]

    def _is_empty(self, variant: Variant, depth: int = _EMPTINESS_DEPTH) -> bool:
        """Whether no value fits. It looks `depth` levels down, and answers no when in doubt."""
        if isinstance(variant, ir.StringVariant):
            return self._is_empty_string(variant)
        for ref in variant.required_refs() if depth else ():
            self.spend(1)
            if ref not in self._in_progress and all(self._is_empty(v, depth - 1) for v in self.variants(ref)):
                return True
        return False


def _unless(variants: list[Variant], *negations: Negation) -> list[Variant]:
    return [replace(variant, negations=ir.unique(variant.negations, negations)) for variant in variants]


def _loosened(variants: list[Variant], keyword: str) -> list[Variant]:
    return [replace(variant, unenforced=variant.unenforced | {keyword}) for variant in variants]


def _scalar(value: Any) -> ir.Scalar:
    check_time()
    if value is None or isinstance(value, bool):
        return (value,)
    return value if isinstance(value, str) else Fraction(str(value))


def _size(node: Schema, noun: str) -> dict[str, Any]:
    limit = node.get(f"max{noun}")
    return {"min_size": int(node.get(f"min{noun}", 0)), "max_size": math.inf if limit is None else int(limit)}


def _string(node: Schema) -> Variant:
    patterns, unenforced = [], node.keys() & {"pattern", "format", "formatMinimum", "formatMaximum"}
    if "pattern" in node and is_valid_pattern(node["pattern"]):
        patterns.append(node["pattern"])
        unenforced.remove("pattern")
    if name := generated_format(node):
        patterns.append(GENERATED[name])
        unenforced.remove("format")
    bounds = tuple((key, str(node[key])) for key in ("formatMinimum", "formatMaximum") if key in node)
    size = _size(node, "Length")
    return ir.StringVariant(
        patterns=tuple(patterns), time_bounds=bounds, unenforced=frozenset(unenforced), **size
    )


def _number(node: Schema, *, integer: bool) -> Variant:
    def bounds(keyword: str, offset: int) -> list[ir.Bound]:
        inclusive, exclusive = node.get(keyword), node.get(f"exclusive{keyword.title()}")
        if isinstance(exclusive, bool):  # draft 4
            inclusive, exclusive = (None, inclusive) if exclusive else (inclusive, None)
        given = [(inclusive, 0), (exclusive, offset)]
        return [ir.Bound(Fraction(str(at)), by) for at, by in given if at is not None and abs(at) < math.inf]

    step = Fraction(str(node["multipleOf"])) if "multipleOf" in node else None
    if integer:  # the whole multiples of n/d are the multiples of n
        step = Fraction(step.numerator if step else 1)
    low, high = max(bounds("minimum", 1), default=None), min(bounds("maximum", -1), default=None)
    return ir.NumberVariant(low=low, high=high, step=step)
