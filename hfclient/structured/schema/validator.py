"""Resolve and check schemas, and validate answers. Imported late, as jsonschema is slow to load."""

import functools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any
from urllib.parse import urljoin

import jsonschema
import referencing
import referencing.exceptions
from jsonschema import ValidationError

from hfclient.errors import UsageError, Violation
from hfclient.structured.regex.matching import matches
from hfclient.structured.regex.string_formats import ACCEPTED, conforms
from hfclient.structured.regex.syntax import is_valid_pattern, to_python
from hfclient.structured.schema.traversal import Schema, children, resolve, shallow

_ANNOTATIONS = {
    *("title", "description", "default", "examples"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
# Keywords without a validator of their own. `dependencies` is applied in the drafts that dropped it too.
_ALWAYS_APPLIED = {
    *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
    *("additionalItems", "dependencies", "formatMinimum", "formatMaximum", "$comment"),
}
_REF_HIDES_SIBLINGS = {getattr(jsonschema, f"Draft{number}Validator") for number in (3, 4, 6, 7)}
_TARGETS = "$targets"

# jsonschema's own format checks depend on which further packages are installed.
_FORMAT_CHECKER = jsonschema.FormatChecker(formats=["idn-email"])
_FORMAT_CHECKER.checks("regex")(lambda value: not isinstance(value, str) or is_valid_pattern(value))
for _name in ACCEPTED:
    _FORMAT_CHECKER.checks(_name)(functools.partial(conforms, _name))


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
        self._references: list[tuple[str, Schema, str]] = []
        self._index("#", schema, "")
        for pointer, node, base in self._references:  # grows as targets are indexed
            self._resolve(pointer, node, base)
        self._check_cycles()

    def pointer(self, node: object) -> str | None:
        return self.nodes[id(node)][0] if id(node) in self.nodes else None

    def effective(self, node: Schema) -> Schema:
        """The keywords that apply in this draft, with `$ref` replaced by its target."""
        if id(node) not in self.nodes:
            return node
        applied = {keyword: value for keyword, value in node.items() if keyword in self._keywords}
        if id(node) not in self.targets:
            return applied
        return ({} if self.draft in _REF_HIDES_SIBLINGS else applied) | {"$ref": self.targets[id(node)]}

    def _index(self, pointer: str, node: Schema, base: str) -> None:
        pending = [(pointer, node, base)]
        while pending:
            pointer, node, base = pending.pop()
            if id(node) in self.nodes:
                continue
            self.nodes[id(node)] = pointer, node
            if isinstance(name := node.get("$id", node.get("id")), str):
                base, _, anchor = _join(base, name).partition("#")
                self._by_uri.setdefault(f"{base}#{anchor}", node)
            for keyword in node.keys() & {"$anchor", "$dynamicAnchor"}:
                self._by_uri.setdefault(f"{base}#{node[keyword]}", node)
            if node is self._root:
                self._by_uri[f"{base}#"] = node
            if isinstance(node.get("$ref"), str):
                self._references.append((pointer, node, base))
            pending += [(f"{pointer}/{step}", child, base) for step, child in children(node)]

    def _resolve(self, pointer: str, node: Schema, base: str) -> None:
        reference = node["$ref"]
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
        self.targets[id(node)] = target
        if isinstance(target, dict):  # it may be under an unknown keyword, and so not yet indexed
            self._index(reference, target, uri)

    def _check_cycles(self) -> None:
        acyclic: set[int] = set()
        for start in self.targets:
            at, chain = start, set[int]()
            while at in self.targets and at not in acyclic:
                if at in chain:
                    pointer = self.nodes[start][0]
                    raise UsageError(f"The $ref at {pointer} leads back to itself and describes no value.")
                chain.add(at)
                at = id(self.targets[at])
            acyclic |= chain


def _join(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """In decimal, as the numbers were written: as floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


class SchemaValidator:
    """Validates JSON texts against a schema. Raises `UsageError` if the schema itself is invalid."""

    def __init__(self, source: str) -> None:
        schema = json.loads(source)
        resolved = ResolvedSchema(schema)
        _check_schema(schema, resolved)
        _pin_references(schema, resolved)
        dependencies = jsonschema.Draft7Validator.VALIDATORS["dependencies"]
        keywords = {"multipleOf": _multiple_of, "pattern": _pattern, "dependencies": dependencies}
        extended = jsonschema.validators.extend(resolved.draft, keywords)  # type: ignore[no-untyped-call]
        # An empty registry, because the default one fetches references over the network.
        self._validator = extended(schema, registry=referencing.Registry(), format_checker=_FORMAT_CHECKER)

    def validate(self, text: str) -> tuple[Any, list[Violation]]:
        try:
            value = json.loads(text, parse_constant=_finite_float, parse_float=_finite_float)
            errors = list(self._validator.iter_errors(value))
        except (ValueError, RecursionError) as error:
            return None, [Violation(loc=(), msg=f"Invalid JSON: {error}", type="json_invalid")]
        except TimeoutError as error:
            return None, [Violation(loc=(), msg=str(error), type="pattern")]
        except referencing.exceptions.Unresolvable as error:
            raise UsageError(f"The schema refers to {error.ref!r}, which it does not define.") from None
        return value, [Violation(loc=tuple(e.path), msg=e.message, type=str(e.validator)) for e in errors]


def _check_schema(schema: Schema, resolved: ResolvedSchema) -> None:
    draft = resolved.draft
    if schema and not schema.keys() & {*draft.VALIDATORS, *_ANNOTATIONS, "required", "dependencies"}:
        raise UsageError(
            f"The dict has no JSON Schema keyword, only {', '.join(list(schema)[:5])}, "
            "so it would constrain nothing.",
            hint='Write it as {"type": "object", "properties": ...}, or pass a Pydantic model.',
        )
    # Node by node, because checking a deep schema whole overflows the stack.
    checked = set()
    for pointer, node in resolved.nodes.values():
        _modernise(node, draft)
        bare = {key: value for key, value in shallow(node).items() if not _is_trivially_valid(key, value)}
        if (signature := repr(bare)) in checked:
            continue
        checked.add(signature)
        try:
            draft.check_schema(bare)
        except jsonschema.SchemaError as error:
            pointer = "/".join([pointer, *map(str, error.absolute_path)])
            raise UsageError(f"The schema is not valid at {pointer}: {error.message[:300]}.") from None
        except OverflowError as error:  # from compiling a pattern
            raise UsageError(f"The schema is not valid at {pointer}: {error}.") from None
        for pattern in node.get("patternProperties", ()):
            if not is_valid_pattern(pattern):
                raise UsageError(f"The schema is not valid at {pointer}: {pattern[:200]!r} is not a pattern.")


def _is_trivially_valid(keyword: str, value: Any) -> bool:
    """Without these keywords most nodes are equal and are checked once. A check takes about 0.3 ms."""
    match keyword, value:
        case ("title" | "description" | "const" | "default", _) | ("$ref" | "$comment", str()):
            return True
        case "properties" | "$defs" | "definitions", dict():
            return all(inner == {} for inner in value.values())
        case "required" | "enum", [_, *_]:
            return all(isinstance(name, str) for name in value) and len(set(value)) == len(value)
    return False


def _modernise(node: Schema, draft: Any) -> None:
    """Many schemas name no draft, or the wrong one, and use an older form of a keyword."""
    for keyword in ("$schema", "$id", "id"):  # these are already resolved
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


def _pin_references(schema: Schema, resolved: ResolvedSchema) -> None:
    """Point each `$ref` straight at its resolved target, so that jsonschema cannot find another."""
    schema[_TARGETS] = targets = {}
    for number, target in resolved.targets.items():
        if target is not schema:
            targets[str(id(target))] = target
        resolved.nodes[number][1]["$ref"] = "#" if target is schema else f"#/{_TARGETS}/{id(target)}"


def _finite_float(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value
