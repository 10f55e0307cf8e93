"""Facts about a grammar's rules, and rewritings that keep its language."""

import graphlib
from collections.abc import Callable, Container
from typing import NamedTuple

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.structured.caching import cached
from hfclient.structured.grammar.gbnf.measures import check_rules
from hfclient.structured.grammar.gbnf.syntax import (
    EMPTY,
    Alternatives,
    Characters,
    Concatenation,
    Node,
    Reference,
    Repeat,
    Rules,
    Text,
    TokenReference,
    children,
    either,
    read_rules,
    references,
    repeat,
    sequence,
    walk,
)
from hfclient.structured.grammar.measures import add_passing, run_bounded


class Outline(NamedTuple):
    """What decides which servers can take a grammar."""

    tokens: list[str]
    """The tokens that it names, each as written."""
    left_recursive_rule: str | None


@cached(4_000_000)
def check_grammar(source: str) -> Outline:
    """Raises `UsageError` unless it is GBNF, within the limits, and some text fits it."""
    return run_bounded(_outline, source, subject="The grammar")


def _outline(source: str) -> Outline:
    rules = parse(source)
    return Outline(sorted({token.source for token in tokens_in(rules)}), left_recursive_rule(rules))


@cached(1_000_000)
def parse(source: str) -> Rules:
    """The rules that `root` uses, less any part that can match nothing. The result is shared.

    A large grammar takes seconds, so call it under `isolation.bounded`.
    """
    rules = reachable(read_rules(source))
    check_rules(rules)
    productive = rules_where(rules, lambda body, found: _prune(body, found) is not None)
    pruned = {name: _prune(body, productive) for name, body in rules.items()}
    if pruned["root"] is None:
        raise UsageError(
            "No text fits the grammar.",
            hint="Look for a rule that always recurses, a range that runs backwards, "
            r"or a surrogate pair, which GBNF writes as one escape: \U0001F44D.",
        )
    rules = {name: body for name, body in pruned.items() if body is not None}
    # xgrammar crashes on a rule that holds nothing but itself, such as `x ::= x{0,2}`.
    with_text = rules_where(rules, _has_text)
    return reachable({name: body if name in with_text else EMPTY for name, body in rules.items()})


def _has_text(body: Node, found: Container[str]) -> bool:
    leaves = (node for node in walk(body) if node is not EMPTY and not children(node))
    return any(not isinstance(leaf, Reference) or leaf.name in found for leaf in leaves)


def rules_where(rules: Rules, test: Callable[[Node, Container[str]], bool]) -> set[str]:
    """The least set of rules whose bodies pass `test`, which is given the rules found so far."""
    found: set[str] = set()
    uses = {name: references(body) for name, body in rules.items()}
    add_passing(found, uses, lambda name: test(rules[name], found))
    return found


def reachable(rules: Rules) -> Rules:
    used, pending = {"root"}, ["root"]
    while pending:
        new = references(rules[pending.pop()]) - used
        used |= new
        pending += new
    return {name: body for name, body in rules.items() if name in used}


def is_nullable(node: Node, nullable_rules: Container[str]) -> bool:
    """Whether it matches the empty text."""
    check_time()
    match node:
        case Text(text):
            return not text
        case Reference(name):
            return name in nullable_rules
        case Concatenation(parts):
            return all(is_nullable(part, nullable_rules) for part in parts)
        case Alternatives(parts):
            return any(is_nullable(part, nullable_rules) for part in parts)
        case Repeat(part, low):
            return low == 0 or is_nullable(part, nullable_rules)
    return False


def tokens_in(rules: Rules) -> list[TokenReference]:
    return [node for node in walk(*rules.values()) if isinstance(node, TokenReference)]


def left_recursive_rule(rules: Rules) -> str | None:
    """A rule that can begin with itself, if there is one."""
    nullable = rules_where(rules, is_nullable)
    return _on_a_cycle({name: _first_rules(body, nullable) for name, body in rules.items()})


def _first_rules(node: Node, nullable: Container[str]) -> set[str]:
    check_time()
    found = {node.name} if isinstance(node, Reference) else set()
    for part in children(node):
        found |= _first_rules(part, nullable)
        if isinstance(node, Concatenation) and not is_nullable(part, nullable):
            break
    return found


def _on_a_cycle(graph: dict[str, set[str]]) -> str | None:
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return str(min(error.args[1]))
    return None


def without_tail_recursion(rules: Rules) -> Rules:
    """Turn `x ::= a x | b` into `x ::= a* b`. Grammars from before GBNF had counts are full of these."""
    rewritten = dict(rules)
    for name, body in rules.items():
        loops, exits = _split_at_tail(body, name)
        if loops and not any(name in references(part) for part in loops + exits):
            rewritten[name] = sequence([Repeat(either(loops), 0, None), either(exits)])
    return rewritten


def _split_at_tail(node: Node, name: str) -> tuple[list[Node], list[Node]]:
    """The alternatives that end in a reference to `name`, each without it, and the others."""
    check_time()
    loops: list[Node] = []
    exits: list[Node] = []
    match node:
        case Reference() if node.name == name:
            loops = [EMPTY]
        case Alternatives(parts):
            for part in parts:
                more_loops, more_exits = _split_at_tail(part, name)
                loops += more_loops
                exits += more_exits
        case Concatenation((*head, last)):
            loops, exits = (
                [sequence([*head, either(tails)])] if tails else [] for tails in _split_at_tail(last, name)
            )
        case Repeat(part, 0, 1):
            loops, exits = _split_at_tail(part, name)
            exits.append(EMPTY)
    return (loops, exits) if loops else ([], [node])


def _prune(node: Node, productive: Container[str]) -> Node | None:
    """`None` if it matches nothing. An engine that enters such a part has no token left to allow."""
    check_time()
    match node:
        case Characters():
            return node if node.ranges else None
        case Reference(name):
            return node if name in productive else None
        case Concatenation(parts) | Alternatives(parts):
            kept = [one for part in parts if (one := _prune(part, productive)) is not None]
            if isinstance(node, Concatenation):
                return sequence(kept) if len(kept) == len(parts) else None
            return either(kept) if kept else None
        case Repeat(part, low, high):
            repeated = _prune(part, productive)
            if repeated is None:
                return None if low else EMPTY
            return repeat(repeated, low, high)
    return node
