"""Translate Python's regular expressions for grammar engines.

The output uses only character classes, groups, `|` and counts. That subset is at once a Rust regex
(llguidance) and a GBNF expression (llama.cpp), with the same meaning in both. What they cannot express
(look-arounds, back-references, word boundaries) is loosened, and validation catches the difference.
"""

import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from hfclient.isolation import check_time
from hfclient.limits import Limit
from hfclient.structured.caching import cached
from hfclient.structured.grammar.measures import run_bounded
from hfclient.structured.regex import syntax
from hfclient.structured.regex.foreign import to_python
from hfclient.structured.regex.syntax import SURROGATES, UNBOUNDED, Ranges, difference, invert
from hfclient.structured.regex.syntax import UnsupportedPattern as UnsupportedPattern

# `\w` takes 12,000 characters, and each back-reference is a copy of its group.
TRANSLATED_PATTERN = Limit(
    4_000_000,
    "characters, with its classes and back-references written out",
    r"Write a repeated class once, with a count: \w{3} for \w\w\w.",
)

JSON_CHARACTER = r'([^"\\\x00-\x1F]|\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f])))'
JSON_ESCAPED: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)]
_SHORT_ESCAPES = dict(zip('"\\\b\f\n\r\t', '"\\bfnrt', strict=True))
_SPECIAL = {ord(one): "\\" + one for one in r"\.+*?()|[]{}^$"}
_ASSERTION = re.compile(r"\(\?(<?[=!]|P=|[>(])|\\[1-9bBZ]")
_START_ANCHORS = {"AT_BEGINNING", "AT_BEGINNING_STRING"}
_END_ANCHORS = {"AT_END", "AT_END_STRING"}
_GROUPS = {"BRANCH", "SUBPATTERN"}


class Translation(NamedTuple):
    """An expression for a grammar engine. Unless it is `exact`, it admits text that its source does not."""

    expression: str
    exact: bool


@cached(4_000_000)
def translate(pattern: str, *, search: bool = False, most: int = sys.maxsize) -> Translation:
    """An expression for the whole text.

    With `search` the pattern may match anywhere, as in JSON Schema. Counts above `most` are loosened.
    """
    return run_bounded(_translate, pattern, search, most, subject="The pattern")


def _translate(pattern: str, search: bool, most: int) -> Translation:
    return RegexTranslator(search, most).whole(*syntax.parse(to_python(pattern)))


@cached(8_000_000)
def json_string_terminal(pattern: str, *, wide: bool) -> Translation:
    """A Lark terminal for the JSON strings, quotes and escapes included, in which a schema's pattern occurs.

    Engines differ on `\\w`, `\\s` and `$`. This admits what all of them do or, if `wide`, what any does.
    """
    try:
        nodes, flags = syntax.parse(to_python(pattern))
        conditions, exact, length = [], True, 0
        # Look-aheads at the very start, as in `^(?=.*[0-9])(?!admin)`, are further patterns for the whole.
        while len(nodes) > 1 and _name(nodes[0]) in _START_ANCHORS and _is_lookahead(nodes[1]):
            opcode, (_, body) = nodes.pop(1)
            negated = str(opcode) == "ASSERT_NOT"
            ahead = body[1:] if body and _name(body[0]) in _START_ANCHORS else body
            condition = _JsonStringTranslator(wide != negated).terminal([nodes[0], *ahead], flags)
            TRANSLATED_PATTERN.check(length := length + len(condition.expression), "The pattern")
            if not negated:
                conditions.append(condition.expression)
            elif condition.exact:
                conditions.append(f"~{condition.expression}")
            exact &= condition.exact
        main = _JsonStringTranslator(wide).terminal(nodes, flags)
        return Translation(" & ".join([main.expression, *conditions]), exact and main.exact)
    except UnsupportedPattern:
        return Translation(f'/"{JSON_CHARACTER}{{0,}}"/', False)


def alternation(options: Iterable[str]) -> str:
    """A pattern for exactly these strings. `re.escape` also escapes spaces, which other engines refuse."""
    return "(" + "|".join(option.translate(_SPECIAL) for option in options) + ")"


def has_assertions(pattern: str) -> bool:
    """Whether it seems to use look-arounds, back-references or word boundaries."""
    return _ASSERTION.search(pattern) is not None


class RegexTranslator:
    """Walks a parse tree. `first` and `last` say whether a part begins or ends the whole pattern."""

    end_anchor = ""

    def __init__(self, search: bool, max_repeat: int = sys.maxsize) -> None:
        self.exact = True
        self._max_repeat = max_repeat
        self._unrolled = 0
        self._length = 0
        self._classes: dict[tuple[str, Any, int], str] = {}
        self._anything = self.repeated(self.characters([(0, sys.maxunicode)]), 0, UNBOUNDED)
        self._padding = self._anything if search else ""
        self._groups: dict[int, str] = {}

    def whole(self, nodes: Any, flags: int) -> Translation:
        return Translation(self.sequence(nodes, flags, True, True), self.exact)

    def sequence(self, nodes: Any, flags: int, first: bool = False, last: bool = False) -> str:
        names = [_name(node) for node in nodes]
        start, end = 0, len(names)
        while first and start < end and names[start] in _START_ANCHORS:
            start += 1
        while last and start < end and names[end - 1] in _END_ANCHORS:
            end -= 1
        opened, closed = start > 0, end < len(names)
        # A group at an edge may hold the anchor itself, as in `^a|b$`, so it adds its own padding.
        leads = first and start < end and names[start] in _GROUPS and not (opened and self._padding)
        trails = last and start < end and names[end - 1] in _GROUPS and not (closed and self._padding)
        parts = [self._counted(self._padding)] if first and not opened and not leads else []
        for at in range(start, end):
            parts.append(self._node(nodes[at], flags, leads and at == start, trails and at == end - 1))
        if closed:
            parts.append(self.end_anchor)
        elif last and not trails:
            parts.append(self._counted(self._padding))
        return "".join(parts)

    def _counted(self, text: str, already: int = 0) -> str:
        """`text`, which joins the output. `already` of its characters were counted before."""
        check_time()
        self._length += len(text) - already
        TRANSLATED_PATTERN.check(self._length, "The pattern")
        return text

    def _node(self, node: Any, flags: int, first: bool, last: bool) -> str:
        opcode, value = str(node[0]), node[1]
        match opcode:
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
                key = opcode, tuple(value) if opcode == "IN" else value, flags
                if key not in self._classes:
                    self._classes[key] = self.characters(syntax.code_points(*key, self.category))
                return self._counted(self._classes[key])
            case "BRANCH":
                return _either([self.sequence(branch, flags, first, last) for branch in value[1]])
            case "SUBPATTERN":
                number, on, off, body = value
                self._groups[number] = self.sequence(body, (flags | on) & ~off, first, last)
                return self._groups[number]
            case "MAX_REPEAT" | "MIN_REPEAT":
                return self._repeat(value, flags)
        self.exact = False
        match opcode:
            case "POSSESSIVE_REPEAT":
                return self._repeat(value, flags)
            case "ATOMIC_GROUP":
                return self.sequence(value, flags)
            case "GROUPREF":
                return self._counted(self._groups.get(value, self._anything))
            case "GROUPREF_EXISTS":
                return _either([self.sequence(branch or (), flags) for branch in value[1:]])
        return ""  # an assertion, which consumes nothing

    def _repeat(self, value: Any, flags: int) -> str:
        (low, high, body), before = value, self._unrolled
        text = self.sequence(body, flags)
        inner = max(1, self._unrolled - before)  # nested counts multiply
        if inner * (low if high == UNBOUNDED else high) > self._max_repeat:
            low, high, self.exact = min(low, self._max_repeat // inner), UNBOUNDED, False
        self._unrolled = before + inner * max(1, low if high == UNBOUNDED else high)
        return self._counted(self.repeated(text, low, high), len(text)) if text and high else ""

    def repeated(self, text: str, low: int, high: int) -> str:
        return f"({text}){{{low},{'' if high == UNBOUNDED else high}}}"

    def category(self, name: str, excluded: bool) -> Ranges:
        return syntax.python_category(name, excluded)

    def characters(self, ranges: Ranges) -> str:
        if not (allowed := difference(ranges, SURROGATES)):
            raise UnsupportedPattern("it needs a character that cannot be generated")
        return self.character_class(allowed)

    def character_class(self, ranges: Ranges) -> str:
        return "[" + "".join(_escape(a) if a == b else f"{_escape(a)}-{_escape(b)}" for a, b in ranges) + "]"

    def json_spellings(self, ranges: Ranges) -> tuple[str, str]:
        """Expressions for the characters that JSON writes as they are, and for the escapes of the others."""
        plain = difference(ranges, JSON_ESCAPED + SURROGATES)
        codes = [code for a, b in difference(JSON_ESCAPED, invert(ranges)) for code in range(a, b + 1)]
        if not (plain or codes):
            raise UnsupportedPattern("it needs a character that cannot be generated")

        def one_of(letters: Iterable[str]) -> str:
            return self.character_class(invert(invert([(ord(one), ord(one)) for one in letters])))

        short = [_SHORT_ESCAPES[chr(code)] for code in codes if chr(code) in _SHORT_ESCAPES]
        endings = [one_of(short)] if short else []
        for sixteens in "01":
            digits = [f"{code:02x}" for code in codes if chr(code) not in _SHORT_ESCAPES]
            if units := [pair[1] for pair in digits if pair[0] == sixteens]:
                endings.append("".join(map(one_of, ["u", "0", "0", sixteens, units])))
        escapes = one_of("\\") + (_either(endings) if len(endings) > 1 else endings[0]) if codes else ""
        return self.character_class(plain) if plain else "", escapes


class EscapingTranslator(RegexTranslator):
    """Writes each character as it appears in a JSON string."""

    def characters(self, ranges: Ranges) -> str:
        plain, escapes = self.json_spellings(ranges)
        return f"({plain}|{escapes})" if plain and escapes else plain or escapes


class _JsonStringTranslator(EscapingTranslator):
    """Writes a Lark terminal, in which each character has one spelling."""

    def __init__(self, wide: bool) -> None:
        super().__init__(search=True)
        self._wide = wide
        self.end_anchor = r"(\\n)?" if wide else ""  # Python's `$` also matches before a final newline

    def terminal(self, nodes: list[Any], flags: int) -> Translation:
        return Translation(f'/"{self.sequence(nodes, flags, True, True)}"/', self.exact)

    def category(self, name: str, excluded: bool) -> Ranges:
        return syntax.portable_category(name, self._wide != excluded)

    def characters(self, ranges: Ranges) -> str:
        return super().characters(ranges) if invert(ranges) else JSON_CHARACTER


def _name(node: Any) -> str:
    """The opcode or, for an anchor, which one it is."""
    return str(node[1] if str(node[0]) == "AT" else node[0])


def _is_lookahead(node: Any) -> bool:
    return _name(node).startswith("ASSERT") and node[1][0] > 0


def _either(branches: list[str]) -> str:
    if not any(branches):
        return ""
    return f"({'|'.join(filter(None, branches))})" + ("" if all(branches) else "?")


def _escape(code: int) -> str:
    if code < 0x80:
        return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
