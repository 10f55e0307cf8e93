"""Hold a schema to the limits on its patterns, its chains of references and the text that it forces.

A keyword that a schema's draft lacks may hold anything, so a value of the wrong type counts as absent.
"""

import contextlib
import json
from typing import Any

from hfclient.isolation import check_time, uncounted
from hfclient.structured.grammar.measures import (
    CHAIN,
    FORCED_TEXT,
    check_digits,
    longest_chain,
    post_order,
    run_bounded,
)
from hfclient.structured.regex.foreign import check_counts, pattern_size
from hfclient.structured.regex.syntax import UnsupportedPattern
from hfclient.structured.schema.traversal import DEFINITIONS, Schema, parts_under, resolve, walk

_SUBJECT = "The schema"
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NOT_GENERATED = {"not", "if", *DEFINITIONS}


def check_limits(source: str) -> None:
    """Raises `UsageError` if the schema in this JSON is over a limit."""
    run_bounded(_check, source, subject=_SUBJECT)


def _check(source: str) -> None:
    _SchemaGraph(json.loads(source)).check()


class _SchemaGraph:
    """The subschemas and the targets of their references, each by its `id()`."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._nodes: dict[int, Schema] = {}
        self._targets: dict[int, Any] = {}
        self._uses: dict[int, list[int]] = {}
        """For each subschema, those that an answer may have to satisfy because of it."""
        self._shortest: dict[int, int] = {}
        self._index(None)
        if self._targets and any(map(_needs_resolver, self._nodes.values())):
            with uncounted():  # jsonschema is slow to load
                from hfclient.structured.schema.resolution import ResolvedSchema
            self._index(ResolvedSchema(root).targets)

    def _index(self, known_targets: dict[int, Any] | None) -> None:
        self._nodes, self._targets, self._uses = {}, {}, {}
        pending = [self._root]
        while pending:
            check_time()
            if id(node := pending.pop()) in self._nodes:
                continue
            self._nodes[id(node)] = node
            uses = self._uses[id(node)] = []
            for keyword, value in node.items():
                pending += (parts := parts_under(keyword, value))
                if keyword not in _NOT_GENERATED:
                    uses += map(id, parts)
            if isinstance(reference := node.get("$ref"), str):
                target = (
                    resolve(self._root, reference) if known_targets is None else known_targets.get(id(node))
                )
                self._targets[id(node)] = target
                if isinstance(target, dict):
                    pending.append(target)
                    uses.append(id(target))

    def check(self) -> None:
        for node in self._nodes.values():
            check_time()
            _check_keywords(node)
        CHAIN.check(longest_chain(self._uses, self._targets.__contains__), _SUBJECT)
        # The root is the first to be visited, so what comes after it is never generated.
        for key in post_order(self._uses):
            check_time()
            longest, self._shortest[key] = self._lengths(self._nodes[key])
            if longest > FORCED_TEXT.maximum:
                raise FORCED_TEXT.error(f"{_SUBJECT} at {self._pointer(self._nodes[key])[:200]}")
            if key == id(self._root):
                break

    def _lengths(self, node: Schema) -> tuple[int, int]:
        """Lower bounds on the JSON of the node's longest kind of value, and of its shortest."""
        by_type = {"string": _string_length(node), "array": self._array(node), "object": self._object(node)}
        names = node.get("type") if isinstance(node.get("type"), list) else [node.get("type")]
        kinds = [by_type.get(name, 1) if isinstance(name, str) else 1 for name in names or [None]]
        constants = [node["const"]] if "const" in node else _list(node, "enum")
        written = [
            len(one if isinstance(one, str) else json.dumps(one, ensure_ascii=False)) for one in constants
        ]
        needs = [min(kinds), min(written, default=0), self._length(self._targets.get(id(node)))]
        needs += map(self._length, _list(node, "allOf"))
        needs += [min(map(self._length, _list(node, keyword)), default=0) for keyword in ("anyOf", "oneOf")]
        possible = kinds if "type" in node else by_type.values()
        return max(*needs, *possible, *written), max(needs)

    def _length(self, node: object) -> int:
        """A part that is still being measured, because it is recursive, counts as one character."""
        return self._shortest.get(id(node), 1)

    def _array(self, node: Schema) -> int:
        count, prefix, rest = _count(node, "minItems"), _list(node, "prefixItems"), node.get("items")
        if isinstance(rest, list):  # before draft 2020-12
            prefix, rest = rest, node.get("additionalItems")
        listed = sum(map(self._length, prefix[:count]))
        return count + listed + max(0, count - len(prefix)) * self._length(rest)

    def _object(self, node: Schema) -> int:
        properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
        required = {name for name in _list(node, "required") if isinstance(name, str)}
        members = sum(len(name) + self._length(properties.get(name)) for name in required)
        return max(members, _count(node, "minProperties"))

    def _pointer(self, wanted: Schema) -> str:
        return next((pointer for pointer, node in walk(self._root) if node is wanted), "#")


def _needs_resolver(node: Schema) -> bool:
    """Whether it has or changes a reference that is more than a pointer from the root."""
    reference = node.get("$ref", "#")
    return "$id" in node or "id" in node or not (reference == "#" or str(reference).startswith("#/"))


def _check_keywords(node: Schema) -> None:
    for keyword in node.keys() & _NUMBERS:
        if isinstance(node[keyword], int):
            check_digits(node[keyword])
    keys = node.get("patternProperties")
    for pattern in [node.get("pattern"), *(keys if isinstance(keys, dict) else ())]:
        if isinstance(pattern, str):
            with contextlib.suppress(UnsupportedPattern):
                check_counts(pattern_size(pattern), f"The schema's pattern {pattern[:50]!r}")


def _string_length(node: Schema) -> int:
    shortest = 0
    if isinstance(pattern := node.get("pattern"), str):
        with contextlib.suppress(UnsupportedPattern):
            shortest = pattern_size(pattern).shortest
    return max(shortest, _count(node, "minLength"))


def _count(node: Schema, keyword: str) -> int:
    value = node.get(keyword)
    return int(min(value, FORCED_TEXT.maximum + 1)) if isinstance(value, int | float) and value > 0 else 0


def _list(node: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := node.get(keyword), list) else []
