"""Write a GBNF grammar as Lark that has the same language in llguidance."""

from collections.abc import Callable, Collection

from hfclient.isolation import check_time
from hfclient.structured.grammar.gbnf.analysis import reachable, tokens_in, without_tail_recursion
from hfclient.structured.grammar.gbnf.lexemes import choose_lexemes, regular_nodes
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
    either,
    sequence,
)


def to_lark(rules: Rules, ids_of: Callable[[TokenReference], Collection[int]]) -> str:
    """`ids_of` gives the ids that a token matches, after any negation."""
    rules = without_tail_recursion(rules)
    regular = regular_nodes(rules)
    rules = reachable({name: _with_runs(body, rules, regular) for name, body in rules.items()})
    tokens = _disjoint_tokens({node: ids_of(node) for node in tokens_in(rules)})
    return _LarkWriter(rules, choose_lexemes(rules, tokens), tokens).source()


class _LarkWriter:
    """Gives each inner node a line of its own, since llguidance limits the depth of parentheses."""

    def __init__(self, rules: Rules, lexemes: set[Node], tokens: dict[TokenReference, list[str]]) -> None:
        self._rules, self._lexemes, self._tokens = rules, lexemes, tokens
        self._names: dict[tuple[Node, bool], str] = {}
        self._unwritten: list[tuple[Node, bool]] = []

    def source(self) -> str:
        lines = [f"start: {self._name(self._rules['root'], False)}"]
        while self._unwritten:
            key = self._unwritten.pop()
            lines.append(f"{self._names[key]}: {self._body(*key)}")
        return "\n".join(lines)

    def _name(self, node: Node, in_lexeme: bool) -> str:
        check_time()
        in_lexeme = in_lexeme or node in self._lexemes
        if (key := (node, in_lexeme)) not in self._names:
            self._names[key] = f"{'T' if in_lexeme else 'r'}{len(self._names)}"
            self._unwritten.append(key)
        return self._names[key]

    def _body(self, node: Node, in_lexeme: bool) -> str:
        match node:
            case Text(""):
                return '""'
            case Text(text):
                escaped = [_escape(ord(character)) for character in text]
                return "/" + ("" if in_lexeme else "/ /").join(escaped) + "/"
            case Characters():
                return "/[" + "".join(f"{_escape(low)}-{_escape(high)}" for low, high in node.ranges) + "]/"
            case TokenReference():
                return " | ".join(self._tokens[node])
            case Reference(name):
                return self._name(self._rules[name], in_lexeme)
            case Concatenation(parts):
                return " ".join(self._name(part, in_lexeme) for part in parts)
            case Alternatives(parts):
                return " | ".join(self._name(part, in_lexeme) for part in parts)
            case Repeat(part, low, high):
                return f"{self._name(part, in_lexeme)}{{{low},{high or ''}}}"


def _with_runs(node: Node, rules: Rules, regular: set[Node]) -> Node:
    """Turn `(text | nested)*` into `text* (nested text*)*`, where a whole run of text can be one lexeme."""
    check_time()
    if node in regular:
        return node
    match node:
        case Concatenation(parts) | Alternatives(parts):
            return type(node)(tuple(_with_runs(part, rules, regular) for part in parts))
        case Repeat(part, 0 | 1 as low, None):
            options = _repeated_options(part, rules)
            texts = [option for option in options if option in regular]
            if texts and (others := [option for option in options if option not in regular]):
                # The options are not rewritten in turn, since they may hold this very node.
                tail = sequence([either(others), Repeat(either(texts), 0, None)])
                run = sequence([Repeat(either(texts), low, None), Repeat(tail, 0, None)])
                return either([run, Repeat(tail, 1, None)]) if low else run
    if isinstance(node, Repeat):
        return Repeat(_with_runs(node.part, rules, regular), node.low, node.high)
    return node


def _repeated_options(node: Node, rules: Rules) -> list[Node]:
    """The alternatives of a repeated node, through references, and with `x` for `x+`."""
    options: list[Node] = []
    pending, seen = [node], set()
    while pending:
        check_time()
        match pending.pop():
            case Reference(name) as reference:
                if isinstance(rules[name], Alternatives | Repeat) and name not in seen:
                    seen.add(name)
                    pending.append(rules[name])
                else:
                    options.append(reference)
            case Alternatives(parts):
                pending += parts
            case Repeat(part, 1):
                pending.append(part)
            case option:
                options.append(option)
    return options


def _disjoint_tokens(tokens: dict[TokenReference, Collection[int]]) -> dict[TokenReference, list[str]]:
    """Each token as sets of ids that are equal or disjoint, since llguidance follows only one match."""
    distinct = {frozenset(ids) for ids in tokens.values()}
    cells = {frozenset[int]().union(*distinct)}
    for ids in distinct:
        check_time()
        cells = {part for cell in cells for part in (cell & ids, cell - ids) if part}
    written = {min(cell): _id_ranges(cell) for cell in cells if cell}
    sets = {}
    for token, members in tokens.items():
        check_time()
        sets[token] = [text for one, text in written.items() if one in members]
    return sets


def _id_ranges(ids: frozenset[int]) -> str:
    lows, highs = (sorted(one for one in ids if one + step not in ids) for step in (-1, 1))
    return "<[" + ",".join(f"{low}-{high}" for low, high in zip(lows, highs, strict=True)) + "]>"


def _escape(code: int) -> str:
    check_time()
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:X}}}"
