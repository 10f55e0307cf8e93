"""Write a grammar in the part of GBNF that llama.cpp and xgrammar both read, and read alike."""

import re
from collections import deque
from collections.abc import Collection

from hfclient.isolation import check_time
from hfclient.structured.caching import cached
from hfclient.structured.grammar.gbnf.analysis import is_nullable, parse, rules_where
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
    repeat,
    sequence,
    walk,
)
from hfclient.structured.grammar.measures import run_bounded

_SHORT_COUNTS = {(0, None): "*", (1, None): "+", (0, 1): "?"}
_SHORT_ESCAPES = {"\t": r"\t", "\r": r"\r", "\n": r"\n", "\\": r"\\"}
# llama.cpp unrolls a count, and gives up once the count times the rules of its group comes to this.
_MAX_UNROLLED = 2000
_BLOCK = 1000


@cached(4_000_000)
def normalise(source: str) -> str:
    """The same language, with a rule to a line, plain names and escapes, and small counts."""
    return run_bounded(_normalise, source, subject="The grammar")


def _normalise(source: str) -> str:
    return _GbnfWriter(parse(source)).source()


def choice_grammar(options: Collection[str]) -> str:
    """A grammar for exactly these strings."""
    return "root ::= " + " | ".join(map(_quoted, options))


class _GbnfWriter:
    """Writes the rules, and those that it adds for parts of them."""

    def __init__(self, rules: Rules) -> None:
        self._names = _portable_names(rules)
        self._taken = set(self._names.values())
        self._bodies = dict(rules)
        self._nullable = rules_where(rules, is_nullable)
        self._unwritten = deque(rules)

    def source(self) -> str:
        lines = []
        while self._unwritten:
            name = self._unwritten.popleft()
            lines.append(f"{self._names[name]} ::= {self._write(self._bodies[name])}")
        return "\n".join(lines)

    def _write(self, node: Node) -> str:
        check_time()
        match node:
            case Text(text):
                return _quoted(text)
            case Characters():
                return _class(node)
            case TokenReference(source, negated):
                return f"!{source}" if negated else source
            case Reference(name):
                return self._names[name]
            case Alternatives(parts):
                return " | ".join(map(self._write, parts))
            case Concatenation(parts):
                return " ".join(self._operand(part, Alternatives) for part in parts)
            case Repeat():
                return self._write_repeat(node)

    def _write_repeat(self, node: Repeat) -> str:
        part, low, high = node.part, node.low, node.high
        if high is None and is_nullable(part, self._nullable):  # which is left recursion to llama.cpp
            options = self._nonempty_options(part)
            return self._write(Repeat(either(options), 0, None) if options else EMPTY)
        if (times := high or low or 1) >= _MAX_UNROLLED:
            return f"({self._write(self._in_blocks(self._as_rule(part), low, high))})"
        if (count := _SHORT_COUNTS.get((low, high))) is None:
            count = f"{{{low}}}" if low == high else f"{{{low},{high or ''}}}"
            part = self._not_a_count(part)
        if children(part) and times * _unrolled_rules(part) >= _MAX_UNROLLED:
            part = self._as_rule(part)
        return self._operand(part, Alternatives, Concatenation, Repeat) + count

    def _operand(self, node: Node, *grouped: type) -> str:
        return f"({self._write(node)})" if isinstance(node, grouped) else self._write(node)

    def _as_rule(self, body: Node) -> Node:
        if not children(body):
            return body
        key = f"#{id(body)}"  # which no rule of the source can be called
        if key not in self._bodies:
            self._names[key] = _unused(f"part{len(self._bodies)}", self._taken)
            self._bodies[key] = body
            self._unwritten.append(key)
            if is_nullable(body, self._nullable):
                self._nullable.add(key)
        return Reference(key)

    def _nonempty_options(self, node: Node) -> list[Node]:
        """Parts that repeat to the same texts as `node` does: `(a? b*)*` is `(a | b)*`."""
        options, pending, seen = [], [node], set()
        while pending:
            if not is_nullable(node := pending.pop(), self._nullable):
                options.append(self._as_rule(node))
            elif not isinstance(node, Reference):
                pending += reversed(children(node))
            elif node.name not in seen:
                seen.add(node.name)
                pending.append(self._bodies[node.name])
        return options

    def _not_a_count(self, node: Node) -> Node:
        """Write `x{2,3}` as `x x{1,2}`. xgrammar 0.2.7 miscounts a count of nothing but another count."""
        inner = node
        while isinstance(inner, Reference):
            check_time()
            inner = self._bodies[inner.name]
        if not isinstance(inner, Repeat) or (inner.low, inner.high) in _SHORT_COUNTS:
            return node
        part = self._as_rule(inner.part)
        peeled = sequence([part, repeat(part, max(inner.low - 1, 0), inner.high and inner.high - 1)])
        return peeled if inner.low else Repeat(peeled, 0, 1)

    def _in_blocks(self, part: Node, low: int, high: int | None) -> Node:
        """A large count as whole blocks and a remainder. Each length has one parse, which keeps it quick."""
        block = self._as_rule(self._not_a_count(Repeat(part, _BLOCK, _BLOCK)))
        blocks, rest = divmod(low, _BLOCK)
        required = [repeat(block, blocks, blocks), repeat(part, rest, rest)]
        if high is None:
            return sequence([*required, Repeat(part, 0, None)])
        blocks, rest = divmod(high - low, _BLOCK)
        options = [sequence([repeat(block, blocks, blocks), repeat(part, 0, rest)])]
        if blocks:
            options.append(sequence([repeat(block, 0, blocks - 1), Repeat(part, 0, _BLOCK - 1)]))
        return sequence([*required, either(options)])


def _unrolled_rules(node: Node) -> int:
    """At least as many as llama.cpp makes of it."""
    return sum(2 + (one.high or 0) if isinstance(one, Repeat) else 1 for one in walk(node) if children(one))


def _portable_names(names: Collection[str]) -> dict[str, str]:
    """llama.cpp takes no underscore. xgrammar has booleans, numbers, and macros such as `Token`."""
    hyphen = "-"
    while len({name.replace("_", hyphen) for name in names}) < len(names):
        check_time()
        hyphen += "u-"
    written = {name: name.replace("_", hyphen) for name in names}
    taken = set(written.values())
    for name, text in written.items():
        if text in ("true", "false") or not re.match("[a-z]", text):
            written[name] = _unused(f"rule-{text}", taken)
    return written


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        check_time()
        name += "x"
    taken.add(name)
    return name


def _class(node: Characters) -> str:
    ranges, negated = node.listed, node.negated
    # xgrammar has no `.`, and before 0.2.8 it excludes only ASCII from a negated class.
    if not ranges or any(high > 0x7F for _, high in ranges):
        ranges, negated = node.ranges, False
    listed = ["-".join(_escape(chr(code), "[]^-") for code in dict.fromkeys(pair)) for pair in ranges]
    return f"[{'^' if negated else ''}{''.join(listed)}]"


def _quoted(text: str) -> str:
    check_time()
    escaped = text.replace("\\", r"\\") if text.isprintable() else "".join(map(_escape, text))
    return '"' + escaped.replace('"', r"\"") + '"'


def _escape(character: str, special: str = "") -> str:
    r"""Never `\x`, after which xgrammar takes as many hexadecimal digits as follow."""
    check_time()
    if character in _SHORT_ESCAPES:
        return _SHORT_ESCAPES[character]
    if character.isprintable() and character not in special:
        return character
    code = ord(character)
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
