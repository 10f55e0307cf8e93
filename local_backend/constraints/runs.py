r"""Bound the text that greedy lexemes can force.

llguidance's lexer never ends a lexeme that can go on. So under `/a+/ "a"` the next byte must be "a" for ever,
though the shortest text has two, and llguidance writes forced text out until memory is full. A repeat cannot
do that if each round of it offers a choice, as `/\d+/` does. Only a caller's own Lark needs this check.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

from hfclient.isolation import check_time
from local_backend.constraints.lark_syntax import HUGE, REGEX_TOKEN, LarkOutline, Symbol, counts_of

_ASCII = "".join(map(chr, range(128)))
# What Python does not read as Rust does.
_RUST_ONLY = re.compile(r"\\[^dDsSwWnrtfxu\W]|\\[xu]\{|.\[|\|\||--|&&|~~", re.DOTALL)
_WIDE_CLASS = re.compile(r"(\[[^^].*|\[)?(?<!\\)\\p(\{[LNP][lud]?\}|[LNP])", re.DOTALL)


class Run(NamedTuple):
    """What an expression can force."""

    length: int = 0
    """At most, give or take a factor of two."""
    has_choice: bool = False
    """Whether it is known to have two texts of which neither begins the other."""
    first: str = ""
    """A character that it is known to be able to begin with."""

    def then(self, other: "Run") -> "Run":
        first = self.first if self.length else other.first
        return Run(min(self.length + other.length, HUGE), self.has_choice or other.has_choice, first)

    def repeated(self, least: int, most: int) -> "Run":
        times = min(most, max(least, 1)) if self.has_choice else most
        return self._replace(length=min(self.length * times, HUGE)) if times else Run()


def measure_runs(outline: LarkOutline, order: list[Symbol]) -> dict[Symbol, Run]:
    """The loops of rules are not counted, since llguidance limits the lexemes in one step."""
    runs: dict[Symbol, Run] = {}
    for symbol in order:
        check_time()
        if symbol in outline.literals:
            runs[symbol] = _literal_run(str(symbol))
        elif symbol in outline.bodies:
            runs[symbol] = _either(
                [
                    runs.get(part.symbol, Run(1, has_choice=True)).repeated(  # each imported terminal has one
                        part.times, part.most if symbol in outline.in_lexer else max(part.times, 1)
                    )
                    for part in parts
                ]
                for parts in outline.bodies[symbol]
            )
    return runs


def _either(alternatives: Iterable[list[Run]]) -> Run:
    length, has_choice, first = 0, False, ""
    for items in alternatives:
        run = Run()
        for item in items:
            run = run.then(item)
        first = first or run.first
        length, has_choice = (
            max(length, run.length),
            has_choice or run.has_choice or run.first not in (first, ""),
        )
    return Run(length, has_choice, first)


def _literal_run(text: str) -> Run:
    if text[0] == "/":
        return _regex_run(text[1:].rpartition("/")[0])
    try:
        strings = [json.loads(one) for one in re.findall(r'"(?:\\.|[^"\\])*+"', text)]
    except ValueError:  # an escape that only Lark has
        return Run(len(text))
    if len(strings) == 1:
        return Run(len(strings[0]), first=strings[0][:1])
    return Run(1, has_choice=len(set(strings)) == 2)  # a range of characters, or a token


def _regex_run(pattern: str) -> Run:
    groups: list[list[list[Run]]] = [[[]]]  # the alternatives of each open group
    for token in REGEX_TOKEN.finditer(pattern):
        check_time()
        kind, text, items = token.lastgroup, token[0], groups[-1][-1]
        if kind == "text":  # a repeat takes only its last character
            items += [_text_run(text[:-1]), _text_run(text[-1])]
        elif kind == "one":
            items.append(Run(1, _has_two_characters(text)))
        elif kind == "repeat" and items:
            items[-1] = items[-1].repeated(*counts_of(text))
        elif kind == "open":
            groups.append([[]])
        elif text == "|":
            groups[-1].append([])
        elif text == ")" and len(groups) > 1:
            run = _either(groups.pop())
            groups[-1][-1].append(run)
    return _either(groups[0])


def _text_run(text: str) -> Run:
    return Run(len(text), "." in text, text[:1].strip(".^$"))


def _has_two_characters(text: str) -> bool:
    """`text` is a class or an escape."""
    if _WIDE_CLASS.match(text):
        return True
    if _RUST_ONLY.search(text):
        return False
    candidates = (
        _ASCII + text + "".join(chr(int(code, 16)) for code in re.findall(r"\\u([\da-fA-F]{4})", text))
    )
    try:
        return len(set(re.findall(text, candidates, re.ASCII))) > 1
    except re.error:
        return False
