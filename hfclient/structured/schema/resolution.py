"""Find where each of a schema's references leads. Imported late, as jsonschema is slow to load."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin

import jsonschema

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import Limit
from hfclient.structured.grammar.measures import CHAIN
from hfclient.structured.schema.evaluation import REF_HIDES_SIBLINGS
from hfclient.structured.schema.traversal import Schema, children, resolve

POINTER_CHARACTERS = Limit(30_000_000, "characters in the paths to its parts", "Shorten its names.")

# Keywords without a validator of their own. `dependencies` and dynamic references apply in every draft.
_ALWAYS_APPLIED = {
    *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
    *("additionalItems", "dependencies", "formatMinimum", "formatMaximum", "$comment"),
    *("$dynamicRef", "$recursiveRef"),
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_RECURSIVE_ANCHOR = "$recursive"  # the one, nameless dynamic anchor of draft 2019-09
DRAFT3_IN_PLACE = ("extends", "type", "disallow")

Scope = frozenset[tuple[str, int]]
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
            for keyword in DRAFT3_IN_PLACE:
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

    def enter(self, node: Schema, scope: Scope) -> Scope:
        """`scope`, with the anchors that are first declared by the resource that holds `node`."""
        if not self._dynamic_targets:
            return scope
        return frozenset((self._dynamic_anchors.get(self._bases[id(node)], {}) | dict(scope)).items())

    def target(self, node: Schema, keyword: str, scope: Scope) -> Any:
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
            self._references += [(pointer, node, key) for key in REFERENCES if isinstance(node.get(key), str)]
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
