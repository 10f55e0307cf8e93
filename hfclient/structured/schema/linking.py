"""Turn a resolved schema into the form that `evaluation` applies, with one kind of reference."""

import graphlib
from typing import Any

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.structured.schema.evaluation import LinkedSchema
from hfclient.structured.schema.resolution import DRAFT3_IN_PLACE, REFERENCES, ResolvedSchema, Scope
from hfclient.structured.schema.traversal import MAX_PARTS, Schema

# Keywords whose subschemas apply to the same value, and not to a part of it.
_IN_PLACE = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"}


class _Link(str):
    """A `$ref` into the table of targets. Messages quote schemas, and show it as it was written."""

    written: str

    def __repr__(self) -> str:
        return repr(self.written)


class Linker:
    """Copies a schema with every reference as a `$ref` to its target, by way of a table.

    Where a dynamic reference leads depends on the path to it, so a subschema is copied once for each scope.
    """

    def __init__(self, resolved: ResolvedSchema) -> None:
        self._resolved = resolved
        self._copies: dict[tuple[int, Scope], Schema] = {}
        self._pending: list[tuple[Any, Scope]] = []
        self._in_place: dict[tuple[int, Scope], list[tuple[int, Scope]]] = {}

    def link(self, schema: Schema) -> LinkedSchema:
        root: Schema = self._copy(schema, frozenset())
        # `_pending` grows as the targets are copied.
        table = {str(number): self._copy(*target) for number, target in enumerate(self._pending)}
        self._check_cycles()
        unevaluated = {"unevaluatedProperties", "unevaluatedItems"}
        has_unevaluated = any(node.keys() & unevaluated for node in self._copies.values())
        return LinkedSchema(root, self._resolved.draft, table.__getitem__, has_unevaluated)

    def _copy(self, node: Any, outer: Scope) -> Any:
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
            if keyword in _IN_PLACE or keyword in DRAFT3_IN_PLACE:
                same_value.append(self._key(child, scope))
        copied = self._copies[key] = {name: _replace(value, inner) for name, value in node.items()}
        for keyword in REFERENCES:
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

    def _key(self, node: Schema, outer: Scope) -> tuple[int, Scope]:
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
