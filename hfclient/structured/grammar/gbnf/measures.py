"""Hold a GBNF grammar to the limits on its depth and on the text that it forces."""

from collections.abc import Hashable, Iterator

from hfclient.isolation import check_time
from hfclient.structured.grammar.gbnf.syntax import (
    Alternatives,
    Node,
    Reference,
    Repeat,
    Rules,
    Text,
    children,
    references,
    walk,
)
from hfclient.structured.grammar.measures import (
    CHAIN,
    FORCED_TEXT,
    NESTING,
    REPETITIONS,
    longest_chain,
    post_order,
    shortest_lengths,
)

_SUBJECT = "The grammar"

_Production = tuple[Hashable, int, list[tuple[int, Hashable]]]


def check_rules(rules: Rules) -> None:
    """Once they pass, a walk of one rule may recurse."""
    level, depth = list(rules.values()), 0
    while level:
        check_time()
        NESTING.check(depth := depth + 1, _SUBJECT)
        level = [child for node in level for child in children(node)]
    # Sorted and from the root, so that a cycle is cut at the same place every time.
    uses = {name: sorted(references(rules[name])) for name in ("root", *rules)}
    CHAIN.check(longest_chain(uses, lambda name: True), _SUBJECT)
    FORCED_TEXT.check(max(shortest_lengths(_productions(rules)).values(), default=0), _SUBJECT)
    repetitions: dict[str, int] = {}
    for name in post_order(uses):
        repetitions[name] = _repetitions(rules[name], repetitions)
        REPETITIONS.check(repetitions[name], _SUBJECT)


def _productions(rules: Rules) -> Iterator[_Production]:
    """For each rule by its name, and for each inner node."""
    for name, body in rules.items():
        yield _production(name, (body,))
    for node in walk(*rules.values()):
        if isinstance(node, Alternatives):
            lengths = [length for part in node.parts if (length := _length(part)) is not None]
            if lengths:
                yield node, min(lengths), []
            yield from (_production(node, (part,)) for part in node.parts if _length(part) is None)
        elif parts := children(node):
            yield _production(node, parts, node.low if isinstance(node, Repeat) else 1)
        elif isinstance(node, Text):
            FORCED_TEXT.check(len(node.text), _SUBJECT)


def _production(symbol: Hashable, parts: tuple[Node, ...], times: int = 1) -> _Production:
    characters, needed = 0, list[tuple[int, Hashable]]()
    for part in parts:
        if (length := _length(part)) is None:
            needed.append((times, part.name if isinstance(part, Reference) else part))
        else:
            characters += times * length
    return symbol, characters, needed


def _length(node: Node) -> int | None:
    """`None` if it depends on other nodes."""
    if isinstance(node, Reference) or children(node):
        return None
    return len(node.text) if isinstance(node, Text) else 1


def _repetitions(node: Node, of_rules: dict[str, int]) -> int:
    check_time()
    if isinstance(node, Reference):
        return of_rules.get(node.name, 1)
    if isinstance(node, Repeat):
        return max(1, node.low) * _repetitions(node.part, of_rules)
    return max((_repetitions(part, of_rules) for part in children(node)), default=1)
