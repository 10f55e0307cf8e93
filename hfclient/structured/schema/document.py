"""A schema as a whole: its draft, and where its references lead. Validation and grammars both read it so."""

from collections import deque
from typing import Any
from urllib.parse import urljoin

import jsonschema

from hfclient.errors import UsageError
from hfclient.structured.schema.traversal import Schema, children, resolve

# Keywords without a validator of their own. `dependencies` is heeded in the drafts that dropped it too.
_ALWAYS_HEEDED = {
    *("then", "else", "minContains", "maxContains", "exclusiveMinimum", "exclusiveMaximum"),
    *("additionalItems", "dependencies", "formatMinimum", "formatMaximum", "$comment"),
}
_REF_HIDES_SIBLINGS = (
    jsonschema.Draft3Validator,
    jsonschema.Draft4Validator,
    jsonschema.Draft6Validator,
    jsonschema.Draft7Validator,
)


class Document:
    """Raises unless every `$ref` leads to a place in the schema. Nothing is ever fetched."""

    def __init__(self, schema: Schema) -> None:
        self.draft: Any = jsonschema.Draft202012Validator
        if not isinstance(schema.get("$schema", ""), str):
            raise UsageError("The schema's $schema must be the URL of a draft. Correct it, or leave it out.")
        self.draft = jsonschema.validators.validator_for(schema, default=self.draft)
        self.nodes: dict[int, tuple[str, Schema]] = {}
        """Every schema in it with its place, by identity."""
        self.targets: dict[int, Any] = {}
        """What each `$ref` names, by the identity of the schema that has it."""
        self._heeded = {*self.draft.VALIDATORS, *_ALWAYS_HEEDED}
        self._root = schema
        self._addresses: dict[str, Schema] = {}
        self._references: deque[tuple[str, Schema, str]] = deque()
        self._index("#", schema, "")
        while self._references:
            self._follow(*self._references.popleft())
        self._refuse_circles()

    def place(self, node: object) -> str | None:
        return self.nodes[id(node)][0] if id(node) in self.nodes else None

    def in_force(self, node: Schema) -> Schema:
        """The keywords that this draft heeds, with `$ref` replaced by what it names."""
        if id(node) not in self.nodes:
            return node
        heeded = {keyword: value for keyword, value in node.items() if keyword in self._heeded}
        if id(node) not in self.targets:
            return heeded
        return ({} if self.draft in _REF_HIDES_SIBLINGS else heeded) | {"$ref": self.targets[id(node)]}

    def _index(self, place: str, node: Schema, base: str) -> None:
        pending = [(place, node, base)]
        while pending:
            place, node, base = pending.pop()
            if id(node) in self.nodes:
                continue
            self.nodes[id(node)] = place, node
            if isinstance(name := node.get("$id", node.get("id")), str):
                base, _, anchor = _join(base, name).partition("#")
                self._addresses.setdefault(f"{base}#{anchor}", node)
            for keyword in node.keys() & {"$anchor", "$dynamicAnchor"}:
                self._addresses.setdefault(f"{base}#{node[keyword]}", node)
            if node is self._root:
                self._addresses[f"{base}#"] = node
            if isinstance(node.get("$ref"), str):
                self._references.append((place, node, base))
            pending += [(f"{place}/{step}", child, base) for step, child in children(node)]

    def _follow(self, place: str, node: Schema, base: str) -> None:
        reference = node["$ref"]
        address, _, fragment = _join(base, reference).partition("#")
        target = self._addresses.get(f"{address}#{fragment}")
        if target is None and f"{address}#" in self._addresses:
            target = resolve(self._addresses[f"{address}#"], f"#{fragment}")
        elif target is None and not reference.startswith("#"):
            raise UsageError(
                f"The schema refers to {reference!r} at {place}, and remote references are never fetched. "
                "Copy that schema into $defs."
            )
        if target is None:  # many give each part an id, and still mean the root by "#"
            target = resolve(self._root, reference)
        if not isinstance(target, dict | bool):
            raise UsageError(f"The schema refers to {reference!r} at {place}, which it does not define.")
        self.targets[id(node)] = target
        if isinstance(target, dict):  # it may stand under any key
            self._index(reference, target, address)

    def _refuse_circles(self) -> None:
        sound: set[int] = set()
        for start in self.targets:
            at, trail = start, set[int]()
            while at in self.targets and at not in sound:
                if at in trail:
                    raise UsageError(
                        f"The $ref at {self.nodes[start][0]} leads back to itself and describes no value."
                    )
                trail.add(at)
                at = id(self.targets[at])
            sound |= trail


def _join(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference
