"""Parse GBNF into a tree, giving each construct the meaning that llama.cpp gives it.

Two things that llama.cpp refuses are accepted: underscores in names, and line breaks anywhere in a rule.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import Limit
from hfclient.structured.regex.syntax import SURROGATES, Ranges, difference, invert

RULES = Limit(20_000, "rules", "Write a repeat with a count, and alternatives in one rule.")
SYMBOLS = Limit(
    250_000, "names, strings, classes and operators", "For a long list of alternatives, use Choice."
)


# Nodes compare by identity, so that they are cheap as keys.
@dataclass(frozen=True, eq=False)
class Text:
    """A string in quotes."""

    text: str


@dataclass(frozen=True, eq=False)
class Characters:
    """One character of a class. `.` is the negation of nothing."""

    listed: Ranges
    negated: bool = False

    @property
    def ranges(self) -> Ranges:
        """The characters that match, sorted. No text holds a surrogate."""
        return difference(invert(self.listed) if self.negated else self.listed, SURROGATES)


@dataclass(frozen=True, eq=False)
class TokenReference:
    """One token, by its text (`<think>`) or by its id (`<[7]>`, `<[7,10-12]>`), or any other token."""

    source: str
    negated: bool = False

    @property
    def ids(self) -> Ranges | None:
        if not self.source.startswith("<["):
            return None
        return [(int(low), int(high or low)) for low, high in re.findall(r"(\d+)(?:-(\d+))?", self.source)]


@dataclass(frozen=True, eq=False)
class Reference:
    """A use of a rule."""

    name: str


@dataclass(frozen=True, eq=False)
class Concatenation:
    """Parts that follow one another."""

    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Alternatives:
    """Parts of which any one will do."""

    parts: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Repeat:
    """A part, from `low` to `high` times."""

    part: Node
    low: int
    high: int | None


Node: TypeAlias = Text | Characters | TokenReference | Reference | Concatenation | Alternatives | Repeat
Rules: TypeAlias = dict[str, Node]

EMPTY = Text("")
ESCAPE = r"""\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[trn"\\\[\]-])"""
_CHARACTER = re.compile(rf"{ESCAPE}|.", re.DOTALL)
_RANGE = re.compile(rf"({_CHARACTER.pattern})(?:-({_CHARACTER.pattern}))?", re.DOTALL)
_IDS = r"\d{1,9}(?:-\d{1,9})?"
_TOKEN = re.compile(
    rf"""(?P<blank>[ \t\r\n]+|\#[^\r\n]*) | (?P<rule>[\w-]++[ \t]*+::=) | (?P<name>[\w-]+)
    | (?P<atom>"(?:{ESCAPE}|[^"\\]++)*+" | \[(?:{ESCAPE}|[^\]\\]++)*+\] | \.
        | !?<\[{_IDS}(?:,{_IDS})*+\]> | !?<(?!\[)[^>\r\n]+>)
    | (?P<count>[*+?] | \{{\s*+\d{{1,9}}\s*+(?:,\s*+\d{{0,9}}\s*+)?\}})
    | (?P<open>\() | (?P<close>\)) | (?P<bar>\|) | (?P<invalid>.)""",
    re.VERBOSE | re.ASCII,
)
_SHORT_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def read_rules(source: str) -> Rules:
    """Each rule's body, as written. Of two rules with one name, the later counts."""
    bodies: dict[str, list[list[Node]]] = {}
    groups: list[list[list[Node]]] = []  # the rule and each open parenthesis: its alternatives so far
    for kind, text in tokenize(source):
        check_time()
        if kind == "rule":
            groups = [[[]]]
            bodies[text.removesuffix("::=").strip()] = groups[0]
            RULES.check(len(bodies), "The grammar")
        elif kind == "open":
            groups.append([[]])
        elif kind == "bar":
            groups[-1].append([])
        elif kind == "close":
            group = either([sequence(parts) for parts in groups.pop()])
            groups[-1][-1].append(group)
        elif kind == "count":
            groups[-1][-1].append(Repeat(groups[-1][-1].pop(), *_count(text)))
        else:
            groups[-1][-1].append(Reference(text) if kind == "name" else _atom(text))
    rules = {name: either([sequence(parts) for parts in body]) for name, body in bodies.items()}
    if missing := {"root"}.union(*map(references, rules.values())) - rules.keys():
        raise _invalid(f"it does not define {', '.join(sorted(missing))[:200]}")
    return rules


def tokenize(source: str) -> list[tuple[str, str]]:
    """The kind and the text of each token. Raises `UsageError` unless they come in a valid order."""
    tokens: list[tuple[str, str]] = []
    depth = 0
    for token in _TOKEN.finditer(source):
        check_time()
        if (kind := str(token.lastgroup)) == "blank":
            continue
        depth += {"open": 1, "close": -1}.get(kind, 0)
        if (
            kind == "invalid"
            or depth < 0
            or (depth if kind == "rule" else not tokens)
            or (kind == "count" and tokens[-1][0] in ("rule", "open", "bar"))
        ):
            at = token.start()
            raise _invalid(f"on line {source.count(chr(10), 0, at) + 1}, at {source[at : at + 20]!r}")
        tokens.append((kind, token[0]))
        SYMBOLS.check(len(tokens), "The grammar")
    if depth:
        raise _invalid("a parenthesis is never closed")
    return tokens


def sequence(parts: list[Node]) -> Node:
    parts = [part for part in parts if part is not EMPTY] or [EMPTY]
    return parts[0] if len(parts) == 1 else Concatenation(tuple(parts))


def either(parts: list[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Alternatives(tuple(parts))


def repeat(part: Node, low: int, high: int | None) -> Node:
    if high == 0 or part is EMPTY:
        return EMPTY
    return part if low == high == 1 else Repeat(part, low, high)


def children(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Concatenation | Alternatives):
        return node.parts
    return (node.part,) if isinstance(node, Repeat) else ()


def walk(*nodes: Node) -> Iterator[Node]:
    """These nodes and all that they hold, each before its children. References are not followed."""
    pending = list(nodes)
    while pending:
        check_time()
        yield (node := pending.pop())
        pending += children(node)


def references(node: Node) -> set[str]:
    return {one.name for one in walk(node) if isinstance(one, Reference)}


def _atom(text: str) -> Node:
    if text in ('""', "[]", "[^]"):  # llama.cpp reads a class that lists nothing as the empty text
        return EMPTY
    if text == ".":
        return Characters([], negated=True)
    if text.startswith('"'):
        try:
            plain = re.sub(ESCAPE, lambda escape: chr(_code(escape[0])), text[1:-1])
            plain.encode()
        except (ValueError, OverflowError):  # a surrogate, or beyond Unicode
            return Characters([])  # no text holds it, so it matches nothing
        return Text(plain)
    if not text.startswith("["):
        return TokenReference(text.removeprefix("!"), text.startswith("!"))
    negated = text.startswith("[^")
    listed: dict[tuple[int, int], None] = {}
    for member in _RANGE.finditer(text[2 if negated else 1 : -1]):
        low, high = _code(member[1]), min(_code(member[2] or member[1]), sys.maxunicode)
        if low <= high:
            listed[low, high] = None
    return Characters(list(listed), negated)


def _code(character: str) -> int:
    check_time()
    if len(character) <= 2:
        return ord({"\\t": "\t", "\\r": "\r", "\\n": "\n"}.get(character, character[-1]))
    return int(character[2:], 16)


def _count(text: str) -> tuple[int, int | None]:
    if text in _SHORT_COUNTS:
        return _SHORT_COUNTS[text]
    low, comma, high = "".join(text[1:-1].split()).partition(",")
    if high and int(high) < int(low):
        raise _invalid(f"the count {text[:50]} has its greater number first")
    if not comma:
        return int(low), int(low)
    return int(low), int(high) if high else None


def _invalid(reason: str) -> UsageError:
    return UsageError(
        f"The grammar is not valid GBNF: {reason}.", hint="A Lark grammar needs a `start:` rule."
    )
