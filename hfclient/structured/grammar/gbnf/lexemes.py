"""Choose which parts of a GBNF grammar llguidance may match as lexemes.

GBNF has no lexer. llguidance has one that is greedy and never backtracks: while any lexeme in progress can
take the next byte, none ends. Lexemes of one character are always safe, but their masks cost a hundred times
more than those of a lexeme such as `[^"]*`. So we start from the largest regular parts, and split a part
wherever it could take a byte that the grammar also allows after a lexeme that ends there.

Those conflicts are found by subset construction, on an automaton that allows more than the grammar does: it
sees only the first byte of a character, ignores counts, and returns from a recursive rule to any caller. It
therefore misses no conflict, and a false one costs only speed.
"""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping

from hfclient.errors import Unsupported
from hfclient.isolation import check_time
from hfclient.structured.grammar.gbnf.analysis import rules_where
from hfclient.structured.grammar.gbnf.syntax import (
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
    walk,
)

_MAX_STEPS = 500_000  # about half a second, after which every character becomes a lexeme
# What a state reads is the bits of an int: one for each byte, this flag, and one for each set of token ids.
_NEGATED_TOKEN = 1 << 256
_BYTES = _NEGATED_TOKEN - 1


def regular_nodes(rules: Rules) -> set[Node]:
    """The nodes that reach no recursion and no token, and so could be lexemes."""
    regular_rules = rules_where(rules, lambda body, found: all(_is_regular(one, found) for one in walk(body)))
    regular: set[Node] = set()
    for node in reversed(list(walk(*rules.values()))):
        if _is_regular(node, regular_rules) and regular.issuperset(children(node)):
            regular.add(node)
    return regular


def _is_regular(node: Node, regular_rules: Container[str]) -> bool:
    return node.name in regular_rules if isinstance(node, Reference) else not isinstance(node, TokenReference)


def choose_lexemes(rules: Rules, tokens: Mapping[TokenReference, list[str]]) -> set[Node]:
    """The nodes that may each be one lexeme. The others become rules, or a lexeme for each character.

    `tokens` names the disjoint sets of ids that each token matches.
    """
    regular = regular_nodes(rules)
    if rules["root"] in regular:  # nothing follows it
        return regular
    lexemes, steps, token_bits = set(regular), _MAX_STEPS, _token_bits(tokens)
    try:
        while True:
            automaton = _Automaton(rules, regular, lexemes, token_bits, steps)
            if not (conflicts := automaton.conflicts()):
                return lexemes
            lexemes -= conflicts
            steps = automaton.steps_left
    except (_TooLarge, RecursionError):
        return {node for node in regular if isinstance(node, Characters)}


class _TooLarge(Exception):
    """The search for conflicts has used up its steps."""


class _Automaton:
    """A nondeterministic automaton for the grammar, whose states know which lexeme they are inside."""

    def __init__(
        self,
        rules: Rules,
        regular: set[Node],
        lexemes: set[Node],
        token_bits: dict[TokenReference, int],
        steps: int,
    ) -> None:
        self._token_bits = token_bits
        self._rules, self._regular, self._lexemes = rules, regular, lexemes
        self.steps_left = steps
        self._numbers = itertools.count()
        self._jumps: dict[int, list[int]] = defaultdict(list)
        self._reads: dict[int, tuple[int, int]] = {}
        """The bytes that a state reads, and the state after them."""
        self._inside: dict[int, Node] = {}
        """The lexeme that a reading state belongs to."""
        self._lexeme_ends: set[int] = set()
        self._start = self._end_lexeme(self._new())
        self._shared = {name: (self._new(), self._new()) for name in rules if rules[name] not in regular}
        """The first and the last state of each rule that is not regular."""
        for name, (entry, end) in self._shared.items():
            self._jumps[self._add(rules[name], entry, None)].append(end)
        self._add(Reference("root"), self._start, None)

    def conflicts(self) -> set[Node]:
        """The lexemes that may go on where the grammar also allows the start of another."""
        found: set[Node] = set()
        pending = [frozenset([self._start])]
        seen = set(pending)
        while pending:
            states = pending.pop()
            continuing, ended = self._closure(states, self._lexeme_ends)
            starting, _ = self._closure(ended, set())
            firsts = 0
            for state in starting:
                firsts |= self._reads[state][0]
            if firsts & _NEGATED_TOKEN and any(self._reads[one][0] & _BYTES for one in continuing + starting):
                raise _token_or_text()
            found.update(self._inside[state] for state in continuing if self._reads[state][0] & firsts)
            new = self._successors(continuing + starting) - seen
            seen |= new
            pending += new
        return found

    def _closure(self, states: Iterable[int], barriers: set[int]) -> tuple[list[int], set[int]]:
        """The reading states that jumps lead to without passing a barrier, and the barriers met."""
        seen = set(states)
        pending = list(seen)
        while pending:
            if (state := pending.pop()) not in barriers:
                new = [target for target in self._jumps.get(state, ()) if target not in seen]
                seen.update(new)
                pending += new
        self._spend(len(seen))
        return [state for state in seen if state in self._reads], seen & barriers

    def _successors(self, states: list[int]) -> set[frozenset[int]]:
        targets: dict[int, set[int]] = defaultdict(set)
        for state in states:
            read, target = self._reads[state]
            targets[read].add(target)
        cells = {_BYTES, ~(_BYTES | _NEGATED_TOKEN)}  # inputs that no state tells apart
        for read in targets:
            check_time()
            cells = {part for cell in cells for part in (cell & read, cell & ~read) if part}
        self._spend(len(cells) * len(targets) // 8)
        return {
            frozenset[int]().union(*(to for read, to in targets.items() if read & cell)) for cell in cells
        }

    def _add(self, node: Node, before: int, lexeme: Node | None) -> int:
        """Add the states of `node` after `before`, and return its last."""
        if lexeme is None and node in self._lexemes:
            return self._end_lexeme(self._add(node, before, node))
        match node:
            case Text(text):
                for character in text:
                    before = self._read(before, _first_bytes([(ord(character),) * 2]), lexeme)
                return before
            case Characters():
                return self._read(before, _first_bytes(node.ranges), lexeme)
            case TokenReference():
                return self._read(before, self._token_bits[node], None)
            case Reference(name) if name in self._shared:
                entry, end = self._shared[name]
                self._jumps[before].append(entry)
                return self._new(end)
            case Reference(name):  # a copy for each use, so that what follows one does not follow all
                return self._add(self._rules[name], before, lexeme)
            case Concatenation(parts):
                for part in parts:
                    before = self._add(part, before, lexeme)
                return before
            case Alternatives(parts):
                return self._new(*[self._add(part, before, lexeme) for part in parts])
            case Repeat(part, low, high):
                entry = self._new(before)
                last = self._add(part, entry, lexeme)
                if high != 1:
                    self._jumps[last].append(entry)
                return self._new(last) if low else self._new(last, before)

    def _read(self, before: int, read: int, lexeme: Node | None) -> int:
        state, after = self._new(before), self._new()
        self._reads[state] = read, after
        if lexeme is None:
            return self._end_lexeme(after)
        self._inside[state] = lexeme
        return after

    def _end_lexeme(self, last: int) -> int:
        self._lexeme_ends.add(end := self._new(last))
        return end

    def _new(self, *sources: int) -> int:
        self._spend(2)
        state = next(self._numbers)
        for source in sources:
            self._jumps[source].append(state)
        return state

    def _spend(self, steps: int) -> None:
        check_time()
        self.steps_left -= steps
        if self.steps_left < 0:
            raise _TooLarge


def _token_bits(tokens: Mapping[TokenReference, list[str]]) -> dict[TokenReference, int]:
    bits = {ids: _NEGATED_TOKEN << place for place, ids in enumerate(set().union(*tokens.values()), 1)}
    return {
        token: sum(bits[ids] for ids in sets) | (_NEGATED_TOKEN if token.negated else 0)
        for token, sets in tokens.items()
    }


def _first_bytes(ranges: Iterable[tuple[int, ...]]) -> int:
    bits = 0
    for low, high in ranges:
        check_time()
        bits |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return bits


def _token_or_text() -> Unsupported:
    """llguidance would read every token as the negated one, and never as the text."""
    return Unsupported(
        "The grammar allows both a negated token, !<...>, and text at one place, "
        "which the local backend cannot tell apart.",
        code="unsupported_grammar",
        hint="End the free tokens with a token, as in `!</think>* </think>`, or write `.*` for them.",
    )
