"""Judge whether a text is in a grammar's language, with an Earley recogniser over the tree."""

from collections import defaultdict

from hfclient.isolation import TooCostly, bounded, check_time
from hfclient.structured.grammar.gbnf.analysis import (
    check_grammar,
    is_nullable,
    parse,
    rules_where,
    without_tail_recursion,
)
from hfclient.structured.grammar.gbnf.syntax import (
    Alternatives,
    Characters,
    Concatenation,
    Node,
    Reference,
    Repeat,
    Rules,
    Text,
    walk,
)
from hfclient.types.constraints import Grammar

_MAX_SECONDS = 5.0
_SECONDS_PER_CHARACTER = 1e-4

_Item = tuple[Node, int, int]
"""A node, how many of its parts or repetitions are matched, and where in the text it began."""


def can_match(grammar: Grammar) -> bool:
    """Lark needs a grammar engine, and a text does not show its tokens."""
    return not grammar.is_lark and not check_grammar(grammar.source).tokens


def accepts(grammar: Grammar, text: str) -> bool:
    """Raises `TimeoutError` for a long text under a very ambiguous grammar."""
    seconds = round(_MAX_SECONDS + _SECONDS_PER_CHARACTER * len(text), 1)
    try:
        return bounded(_matches_source, grammar.source, text, subject="Matching", seconds=seconds)
    except TooCostly:
        raise TimeoutError(f"matching it against the grammar took more than {seconds:g} s") from None


def _matches_source(source: str, text: str) -> bool:
    return matches(parse(source), text)


def matches(rules: Rules, text: str) -> bool:
    """It may take cubic time, so call it under `bounded`."""
    rules = without_tail_recursion(rules)
    nodes, nullable_rules = set(walk(*rules.values())), rules_where(rules, is_nullable)
    nullable = {node for node in nodes if is_nullable(node, nullable_rules)}
    classes = {node: node.ranges for node in nodes if isinstance(node, Characters)}
    root = Reference("root")
    rows: dict[int, set[_Item]] = defaultdict(set, {0: {(root, 0, 0)}})
    waiting: dict[tuple[Node, int], list[_Item]] = defaultdict(list)  # by the part and where it begins

    for at in range(len(text) + 1):
        if not rows:
            return False
        row = rows.pop(at, set())
        pending = list(row)
        while pending:
            check_time()
            node, done, start = item = pending.pop()
            parts, is_complete = _next_parts(rules, node, done, node in nullable)
            new: list[_Item] = []
            if is_complete and start < at:
                new += map(_advance, waiting[node, start])
            for part in parts:
                # Empty matches are taken here. A repetition gains nothing from one.
                if part in nullable and not isinstance(node, Repeat):
                    new.append(_advance(item))
                if isinstance(part, Text):
                    if part.text and text.startswith(part.text, at):
                        rows[at + len(part.text)].add(_advance(item))
                elif isinstance(part, Characters):
                    if at < len(text) and any(low <= ord(text[at]) <= high for low, high in classes[part]):
                        rows[at + 1].add(_advance(item))
                else:
                    waiting[part, at].append(item)
                    new.append((part, 0, at))
            pending += set(new) - row
            row.update(new)
    return (root, 1, 0) in row


def _next_parts(rules: Rules, node: Node, done: int, nullable: bool) -> tuple[tuple[Node, ...], bool]:
    """The parts that may come next, and whether the node may end here."""
    match node:
        case Concatenation(parts):
            return parts[done : done + 1], done == len(parts)
        case Repeat(part, low, high):
            return () if done == high else (part,), nullable or done >= low
        case Alternatives(parts) if not done:
            return parts, False
        case Reference(name) if not done:
            return (rules[name],), False
    return (), done > 0


def _advance(item: _Item) -> _Item:
    node, done, start = item
    if isinstance(node, Repeat) and node.high is None:  # counts past the least are all alike
        return node, min(done + 1, node.low), start
    return node, done + 1, start
