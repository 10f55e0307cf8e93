"""Resolve and check schemas, and validate answers. Imported late, as jsonschema is slow to load."""

import graphlib
import json
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin

import jsonschema

from hfclient.errors import UsageError, Violation
from hfclient.isolation import TooCostly, bounded, check_time, expect_delay
from hfclient.limits import Limit
from hfclient.structured.caching import cached
from hfclient.structured.grammar.measures import CHAIN
from hfclient.structured.regex.foreign import pattern_size, to_python
from hfclient.structured.regex.matching import time_limit
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.schema.evaluation import REF_HIDES_SIBLINGS, LinkedSchema, TooDeep, find_violations
from hfclient.structured.schema.traversal import MAX_PARTS, Schema, children, resolve, shallow

POINTER_CHARACTERS = Limit(30_000_000, "characters in the paths to its parts", "Shorten its names.")
CHECK_SECONDS = 5
_BRIEF_CHARACTERS = 50_000

_ANNOTATIONS = {
    *("title", "description", "default", "examples"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
# Keywords without a validator of their own. `dependencies` and dynamic references apply in every draft.
_ALWAYS_APPLIED = {
    *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
    *("additionalItems", "dependencies", "formatMinimum", "formatMaximum", "$comment"),
    *("$dynamicRef", "$recursiveRef"),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_RECURSIVE_ANCHOR = "$recursive"  # the one, nameless dynamic anchor of draft 2019-09
# Keywords whose subschemas apply to the same value, and not to a part of it.
_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"}
_DRAFT3_IN_PLACE = ("extends", "type", "disallow")
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}

_Scope = frozenset[tuple[str, int]]
"""The dynamic scope: for each dynamic anchor, the `id()` of the outermost subschema that has declared it."""


class ResolvedSchema:
    """A schema with its draft and the target of each `$ref`, shared by the validator and the compiler.

    Nothing is fetched. Unlike `referencing`, it reads `id`, `$id` and anchors alike in every draft.
    """

    def __init__(self, schema: Schema) -> None:
        if not isinstance(schema.get("$schema", ""), str):
            message = "The schema's $schema must be the URL of a draft."
            raise UsageError(message, hint="Correct it, or leave it out.")
        self.draft: Any = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        self.nodes: dict[int, tuple[str, Schema]] = {}
        """The JSON Pointer and the content of each subschema, by its `id()`."""
        self.targets: dict[int, Any] = {}
        """The target of each `$ref`, by the `id()` of the subschema that has it."""
        self._keywords = {*self.draft.VALIDATORS, *_ALWAYS_APPLIED}
        self._root = schema
        self._by_uri: dict[str, Schema] = {}
        self._bases: dict[int, str] = {}
        self._dynamic_anchors: dict[str, dict[str, int]] = {}  # by the resource's URI, and then by name
        self._dynamic_targets: dict[tuple[int, str], Any] = {}
        self._references: list[tuple[str, Schema, str]] = []
        self._pointer_characters = 0
        self._index("#", schema, "")
        for pointer, node, keyword in self._references:  # grows as targets are indexed
            target = self._resolve(pointer, node[keyword], self._bases[id(node)])
            if keyword == "$ref":
                self.targets[id(node)] = target
            else:
                self._dynamic_targets[id(node), keyword] = target
        self._check_chains()

    def pointer(self, node: object) -> str | None:
        return self.nodes[id(node)][0] if id(node) in self.nodes else None

    def children(self, node: Schema) -> Iterator[tuple[str, Schema]]:
        yield from children(node)
        if self.draft is jsonschema.Draft3Validator:
            for keyword in _DRAFT3_IN_PLACE:
                for step, child in children({"allOf": node.get(keyword)}):
                    yield step.replace("allOf", keyword), child

    def effective(self, node: Schema) -> Schema:
        """The keywords that apply in this draft, with `$ref` replaced by its target."""
        if id(node) not in self.nodes:
            return node
        applied = {keyword: value for keyword, value in node.items() if keyword in self._keywords}
        if id(node) not in self.targets:
            return applied
        return ({} if self.draft in REF_HIDES_SIBLINGS else applied) | {"$ref": self.targets[id(node)]}

    def enter(self, node: Schema, scope: _Scope) -> _Scope:
        """`scope`, with the anchors that are first declared by the resource that holds `node`."""
        if not self._dynamic_targets:
            return scope
        return frozenset((self._dynamic_anchors.get(self._bases[id(node)], {}) | dict(scope)).items())

    def target(self, node: Schema, keyword: str, scope: _Scope) -> Any:
        """Where a reference of any kind leads. It is dynamic only if its plain target has that anchor."""
        if keyword == "$ref":
            return self.targets[id(node)]
        target = self._dynamic_targets[id(node), keyword]
        name = node[keyword].partition("#")[2] if keyword == "$dynamicRef" else _RECURSIVE_ANCHOR
        declared = self._dynamic_anchors.get(self._bases.get(id(target), ""), {})
        if declared.get(name) != id(target):
            return target
        return self.nodes[dict(scope).get(name, id(target))][1]

    def _index(self, pointer: str, node: Schema, base: str) -> None:
        pending = [(pointer, node, base)]
        while pending:
            check_time()
            pointer, node, base = pending.pop()
            if id(node) in self.nodes:
                continue
            self.nodes[id(node)] = pointer, node
            outer = base
            if isinstance(name := node.get("$id", node.get("id")), str):
                base, _, anchor = _join(base, name).partition("#")
                self._by_uri.setdefault(f"{base}#{anchor}", node)
            for keyword in node.keys() & {"$anchor", "$dynamicAnchor"}:
                self._by_uri.setdefault(f"{base}#{node[keyword]}", node)
            if node is self._root:
                self._by_uri[f"{base}#"] = node
            # Before 2019-09, the id beside a `$ref` is hidden like any other keyword.
            is_hidden = self.draft in REF_HIDES_SIBLINGS and not str(node.get("$ref", "#")).startswith("#")
            self._bases[id(node)] = outer if is_hidden and node is not self._root else base
            if isinstance(name := node.get("$dynamicAnchor"), str):
                self._dynamic_anchors.setdefault(base, {}).setdefault(name, id(node))
            if node.get("$recursiveAnchor") is True and self._by_uri.get(f"{base}#") is node:
                self._dynamic_anchors.setdefault(base, {})[_RECURSIVE_ANCHOR] = id(node)
            self._references += [
                (pointer, node, key) for key in _REFERENCES if isinstance(node.get(key), str)
            ]
            for step, child in self.children(node):
                self._pointer_characters += len(pointer) + len(step) + len(base)
                POINTER_CHARACTERS.check(self._pointer_characters, "The schema")
                pending.append((f"{pointer}/{step}", child, base))

    def _resolve(self, pointer: str, reference: str, base: str) -> Any:
        check_time()
        uri, _, fragment = _join(base, reference).partition("#")
        target = self._by_uri.get(f"{uri}#{fragment}")
        if target is None and f"{uri}#" in self._by_uri:
            target = resolve(self._by_uri[f"{uri}#"], f"#{fragment}")
        elif target is None and not reference.startswith("#"):
            raise UsageError(
                f"The schema refers to {reference!r} at {pointer}, and remote references are never fetched.",
                hint="Copy that schema into $defs.",
            )
        if target is None:  # many schemas give each part an id, and still mean the root by "#"
            target = resolve(self._root, reference)
        if not isinstance(target, dict | bool):
            raise UsageError(f"The schema refers to {reference!r} at {pointer}, which it does not define.")
        if isinstance(target, dict):  # it may be under an unknown keyword, and so not yet indexed
            self._index(reference, target, uri)
        return target

    def _check_chains(self) -> None:
        lengths: dict[int, int] = {}
        for start in self.targets:
            at, chain = start, dict[int, None]()
            while at in self.targets and at not in lengths:
                if at in chain:
                    pointer = self.nodes[start][0]
                    raise UsageError(f"The $ref at {pointer} leads back to itself and describes no value.")
                chain[at] = None
                at = id(self.targets[at])
            for length, link in enumerate(reversed(chain), lengths.get(at, 0) + 1):
                lengths[link] = length
            CHAIN.check(lengths[start], "The schema")


def _join(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


class SchemaValidator:
    """Validates JSON texts against a schema. Raises `UsageError` if the schema itself is invalid."""

    def __init__(self, source: str) -> None:
        self._source = source
        bounded(_check_source, source, subject="Checking the schema", seconds=CHECK_SECONDS)

    def validate(self, text: str) -> tuple[Any, list[Violation]]:
        seconds = time_limit(text + self._source)  # a worker links the schema anew
        try:
            found = bounded(_violations, self._source, text, subject="Validation", seconds=seconds)
        except TooCostly:
            message = f"it could not be matched to the schema in {seconds:g} s, so simplify its patterns"
            found = [Violation(loc=(), msg=message, type="too_costly")]
        return None if found else json.loads(text), found


def _violations(source: str, text: str) -> list[Violation]:
    if len(text) > _BRIEF_CHARACTERS:
        expect_delay()
    schema = _link(source)
    try:
        value = json.loads(text, parse_constant=_finite_float, parse_float=_finite_float)
        return find_violations(schema, value)
    except (TooDeep, RecursionError):
        reason = "it is nested too deeply"
    except ValueError as error:
        reason = str(error)
    return [Violation(loc=(), msg=f"Invalid JSON: {reason}", type="json_invalid")]


def _check_source(source: str) -> None:
    schema = json.loads(source)
    _check_schema(schema, ResolvedSchema(schema))
    _link(source)


@cached(20_000_000)
def _link(source: str) -> LinkedSchema:
    schema = json.loads(source)
    resolved = ResolvedSchema(schema)
    for _, node in resolved.nodes.values():
        _modernise(node, resolved.draft)
    return _Linker(resolved).link(schema)


def _check_schema(schema: Schema, resolved: ResolvedSchema) -> None:
    draft = resolved.draft
    if schema and not schema.keys() & {
        *draft.VALIDATORS,
        *_ANNOTATIONS,
        *_REFERENCES,
        "required",
        "dependencies",
    }:
        raise UsageError(
            f"The dict has no JSON Schema keyword, only {', '.join(list(schema)[:5])}, "
            "so it would constrain nothing.",
            hint='Write it as {"type": "object", "properties": ...}, or pass a Pydantic model.',
        )
    # Node by node, because checking a deep schema whole overflows the stack.
    for pointer, node in resolved.nodes.values():
        for keyword in _REFERENCES[1:]:
            if not isinstance(node.get(keyword, ""), str):
                raise UsageError(f"The schema is not valid at {pointer}/{keyword}: it is not a string.")
        _modernise(node, draft)
        bare = {key: value for key, value in shallow(node).items() if not _is_trivially_valid(key, value)}
        if fault := _fault(draft, json.dumps(bare)):
            raise UsageError(f"The schema is not valid at {pointer}{fault}.")
        for pattern in node.get("patternProperties", ()):
            _check_pattern(pointer, pattern)
        if "pattern" in node:
            _check_pattern(f"{pointer}/pattern", node["pattern"])


@cached(1_000_000)
def _fault(draft: Any, source: str) -> str:
    """Where and how a schema with no subschemas breaks its metaschema. Empty if it does not."""
    try:
        draft.check_schema(json.loads(source), format_checker=None)
    except jsonschema.SchemaError as error:
        return "".join(f"/{step}" for step in error.absolute_path) + f": {error.message[:300]}"
    return ""


def _check_pattern(pointer: str, pattern: str) -> None:
    try:
        pattern_size(pattern)
    except UnsupportedPattern:
        message = f"The schema is not valid at {pointer}: {pattern[:200]!r} is not a pattern."
        raise UsageError(message) from None


def _is_trivially_valid(keyword: str, value: Any) -> bool:
    """Without these keywords most nodes are equal and are checked once. A check takes about 0.3 ms."""
    match keyword, value:
        case ("title" | "description" | "const" | "default", _) | ("$ref" | "$comment" | "pattern", str()):
            return True
        case "minimum" | "maximum", int() | float():
            return not isinstance(value, bool)
        case _, int() if keyword in _COUNTS:
            return not isinstance(value, bool) and value >= 0
        case "properties" | "$defs" | "definitions", dict():
            return all(inner == {} for inner in value.values())
        case "allOf" | "anyOf" | "oneOf" | "prefixItems", [_, *_]:
            return all(inner == {} for inner in value)
        case "required" | "enum", [_, *_]:
            return all(isinstance(name, str) for name in value) and len(set(value)) == len(value)
    return False


def _modernise(node: Schema, draft: Any) -> None:
    """Many schemas name no draft, or the wrong one, and use an older form of a keyword."""
    check_time()
    for keyword in ("$schema", "$id", "id", "$recursiveAnchor"):  # these are already resolved
        node.pop(keyword, None)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = to_python(node["pattern"])
    if isinstance(node.get("patternProperties"), dict):
        node["patternProperties"] = {to_python(key): one for key, one in node["patternProperties"].items()}
    if "prefixItems" in draft.VALIDATORS and isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_flag = exclusive in draft.VALIDATORS and isinstance(node.get(exclusive), bool)
        if is_flag and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)


class _Link(str):
    """A `$ref` into the table of targets. Messages quote schemas, and show it as it was written."""

    written: str

    def __repr__(self) -> str:
        return repr(self.written)


class _Linker:
    """Copies a schema with every reference as a `$ref` to its target, by way of a table.

    Where a dynamic reference leads depends on the path to it, so a subschema is copied once for each scope.
    """

    def __init__(self, resolved: ResolvedSchema) -> None:
        self._resolved = resolved
        self._copies: dict[tuple[int, _Scope], Schema] = {}
        self._pending: list[tuple[Any, _Scope]] = []
        self._in_place: dict[tuple[int, _Scope], list[tuple[int, _Scope]]] = {}

    def link(self, schema: Schema) -> LinkedSchema:
        root: Schema = self._copy(schema, frozenset())
        # `_pending` grows as the targets are copied.
        table = {str(number): self._copy(*target) for number, target in enumerate(self._pending)}
        self._check_cycles()
        unevaluated = {"unevaluatedProperties", "unevaluatedItems"}
        has_unevaluated = any(node.keys() & unevaluated for node in self._copies.values())
        return LinkedSchema(root, self._resolved.draft, table.__getitem__, has_unevaluated)

    def _copy(self, node: Any, outer: _Scope) -> Any:
        if id(node) not in self._resolved.nodes:  # `true` or `false`
            return node
        key = _, scope = self._key(node, outer)
        if key in self._copies:
            return self._copies[key]
        if len(self._copies) > 2 * MAX_PARTS:
            message = "The schema's dynamic references can be reached along too many paths."
            raise UsageError(message, hint="Replace them with $ref.")
        inner: dict[int, Any] = {}
        same_value = self._in_place[key] = []
        for step, child in self._resolved.children(node):
            check_time()
            keyword = step.partition("/")[0]
            inner[id(child)] = {} if keyword in ("$defs", "definitions") else self._copy(child, scope)
            if keyword in _IN_PLACE or keyword in _DRAFT3_IN_PLACE:
                same_value.append(self._key(child, scope))
        copied = self._copies[key] = {name: _replace(value, inner) for name, value in node.items()}
        for keyword in _REFERENCES:
            if isinstance(node.get(keyword), str):
                target = self._resolved.target(node, keyword, scope)
                link = _Link(len(self._pending))
                link.written = copied.pop(keyword)
                self._pending.append((target, scope))
                if isinstance(target, dict):
                    same_value.append(self._key(target, scope))
                if keyword == "$ref":
                    copied["$ref"] = link
                else:
                    copied["allOf"] = [*copied.get("allOf", ()), {"$ref": link}]
            else:  # draft 4 allows any value, and only a string is a reference
                copied.pop(keyword, None)
        return copied

    def _key(self, node: Schema, outer: _Scope) -> tuple[int, _Scope]:
        return id(node), self._resolved.enter(node, outer) if id(node) in self._resolved.nodes else outer

    def _check_cycles(self) -> None:
        """A schema that applies itself to the same value, as `{"not": {"$ref": "#"}}` does, never ends."""
        try:
            graphlib.TopologicalSorter(self._in_place).prepare()
        except graphlib.CycleError as error:
            pointer = max((self._resolved.nodes[number][0] for number, _ in error.args[1]), key=len)
            raise UsageError(
                f"The reference at {pointer} leads back to itself and describes no value.",
                hint="A schema may refer to itself only for a part of the value, under properties or items.",
            ) from None


def _replace(value: Any, copies: dict[int, Any]) -> Any:
    """A keyword's value with its subschemas replaced. Data is shared."""
    if id(value) in copies or not copies:
        return copies.get(id(value), value)
    if isinstance(value, dict):
        return {name: copies.get(id(one), one) for name, one in value.items()}
    return [copies.get(id(one), one) for one in value] if isinstance(value, list) else value


def _finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value
