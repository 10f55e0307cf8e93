"""Patterns for a server's own regex engine, above all xgrammar.

It matches a pattern in full, knows little of Python's syntax, and has its own `.`, `\\w` and `\\s`. A pattern
that means the same there is sent as it is. Any other is written anew, briefly, since a model may read it.
"""

import math
import re
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from hfclient.isolation import check_time
from hfclient.structured.caching import cached
from hfclient.structured.grammar.measures import run_bounded
from hfclient.structured.regex import syntax
from hfclient.structured.regex.foreign import to_python
from hfclient.structured.regex.syntax import SURROGATES, UNBOUNDED, Ranges, difference, invert
from hfclient.structured.regex.translation import (
    JSON_ESCAPED,
    EscapingTranslator,
    RegexTranslator,
    Translation,
    alternation,
)

_MAX_COUNTED_GROUP = 4  # xgrammar takes 90 ms for each mask inside `(a|b){0,16}` if `a` is a wide class
_MAX_REPEAT = 100_000
_MAX_BRIEF_RANGES = 12
_MAX_READ = 20_000  # characters, at each level of nesting

# No group captures: inside a possessive repeat, that can make `re` raise SystemError.
_COUNT = r"(?:[*+?]|\{\d+(?:,\d*)?\})?"
_LITERAL = r"[^\\.^$*+?()\[\]{}|\x00-\x1f]|\\[\\.^$*+?()\[\]{}|/d-]"
_MEMBER = r"(?:(?!--|&&|~~)[^\\\[\]^\x00-\x1f]|\\[\\.$*+?()\[\]{}|/d-])"
_CLASS = rf"\[{_MEMBER}++\]|\[\^(?:(?=[ -~]){_MEMBER})++\]"
_ATOM = rf"{_LITERAL}|{_CLASS}|(?<![(}}])\)|\)(?![*+?{{])"
_RUST_ATOM = rf"{_ATOM}|\.|\\[wsnt]|\[(?:{_MEMBER}|\\[wsnt])++\]"
_SAME_EVERYWHERE = re.compile(rf"(?:\((?:\?:)?|\||(?:{_ATOM}){_COUNT})*+")
_SAME_IN_RUST = re.compile(rf"(?:\((?:\?:)?|\||(?:{_RUST_ATOM}){_COUNT})*+")


@cached(4_000_000)
def portable_regex(pattern: str, *, rust: bool = False) -> Translation:
    """A `Regex` for xgrammar or, with `rust`, for an engine that has Unicode's `\\w` and Python's `.`."""
    return run_bounded(_portable_regex, pattern, rust, subject="The pattern")


def _portable_regex(pattern: str, rust: bool) -> Translation:
    nodes, flags = syntax.parse(to_python(pattern))
    bare = re.sub(r"\A\^|(?<!\\)\$\Z", "", pattern)
    if (_SAME_IN_RUST if rust else _SAME_EVERYWHERE).fullmatch(bare):
        return Translation(bare or "()", True)
    expression, exact = _PortableTranslator(search=False).whole(nodes, flags)
    return Translation(expression or "()", exact)


def portable_choice(options: Iterable[str]) -> str:
    """A pattern for exactly these strings, for xgrammar."""
    translator = _PortableTranslator(search=False)
    controls = {code: translator.characters([(code, code)]) for code in range(0x20)}
    return alternation(options).translate(controls)


class StringPattern(NamedTuple):
    """An anchored pattern for the strings that a schema's `pattern` and lengths admit."""

    decoded: str
    """For an engine that matches the string's value."""
    escaped: str | None
    """For one that matches the JSON between the quotes, if some of the strings have an escape there."""
    loosened: list[str]
    """The keywords that either fails to enforce."""
    may_need_escape: bool = False
    """Some part of it, such as `\\n`, has no spelling but an escape."""


@cached(4_000_000)
def string_pattern(
    pattern: str, min_length: int = 0, max_length: float = math.inf, *, brief: bool = False
) -> StringPattern:
    """With `brief`, a class such as `\\w`, which takes thousands of characters to write, is widened."""
    nodes, flags = syntax.parse(to_python(pattern))
    fitted, loosened = _with_lengths(nodes, min_length, max_length)
    plain, escaping = _PortableTranslator(search=True, brief=brief), _JsonTranslator(brief=brief)
    decoded, escaped = plain.whole(fitted, flags), escaping.whole(fitted, flags)
    if not (decoded.exact and escaped.exact):
        loosened += [
            "pattern",
            *(_limits(min_length, max_length) if fitted is not nodes and decoded.exact else ()),
        ]
    if escaping.has_escapes:
        return StringPattern(
            f"^{decoded.expression}$", f"^{escaped.expression}$", loosened, escaping.may_need_escape
        )
    is_anchored = len(nodes) > 1 and (_anchor(nodes[0]), _anchor(nodes[-1])) == ("start", "end")
    if fitted is nodes and is_anchored and decoded.exact and _SAME_EVERYWHERE.fullmatch(pattern[1:-1]):
        return StringPattern(pattern, None, loosened)
    return StringPattern(f"^{decoded.expression}$", None, loosened)


@cached(1_000_000)
def escaped_string(min_length: int, max_length: float, *, brief: bool) -> tuple[str, list[str]]:
    """A pattern for the JSON of at least those strings of this length that have an escape."""
    nodes, flags = syntax.parse(r"^[\s\S]*$")
    fitted, _ = _with_lengths(nodes, min_length, max_length)
    expression, exact = _JsonTranslator(brief=brief, needs_escape=True).whole(fitted, flags)
    return f"^{expression}$", [] if exact else _limits(min_length, max_length)


@cached(4_000_000)
def gbnf_string(
    pattern: str, min_length: int, max_length: float, max_repeat: int, *, brief: bool
) -> tuple[str, list[str]]:
    """The same for llama.cpp, which matches the JSON between the quotes and passes classes on to GBNF."""
    nodes, flags = syntax.parse(to_python(pattern))
    fitted, loosened = _with_lengths(nodes, min_length, max_length)
    expression, exact = _GbnfTranslator(max_repeat, brief).whole(fitted, flags)
    return expression, loosened if exact else [*loosened, "pattern"]


def _limits(min_length: int, max_length: float) -> list[str]:
    limits = {"minLength": min_length > 1, "maxLength": max_length < math.inf}
    return [keyword for keyword, is_set in limits.items() if is_set]


def _anchor(node: Any) -> str | None:
    name = str(node[1]) if str(node[0]) == "AT" else ""
    return "start" if name.startswith("AT_BEGINNING") else "end" if name.startswith("AT_END") else None


def _with_lengths(nodes: list[Any], low: int, high: float) -> tuple[list[Any], list[str]]:
    """The nodes with the lengths folded in, and the length keywords for which that was not possible.

    They fold into the count of a pattern that has one part of variable length, such as `^#[a-z]+$`.
    """
    start, anything, end = syntax.parse(r"^[\s\S]*$")[0]
    whole = list(nodes)
    if not (nodes and _anchor(nodes[0]) == "start"):
        whole = [start, anything, *whole]
    if not (nodes and _anchor(nodes[-1]) == "end"):
        whole = [*whole, anything, end]
    widths = [syntax.width([node]) for node in whole]
    shortest, longest = sum(least for least, _ in widths), sum(most for _, most in widths)
    unmet = [name for name, fails in (("minLength", shortest < low), ("maxLength", longest > high)) if fails]
    variable = [at for at, (least, most) in enumerate(widths) if least != most]
    if not unmet or len(variable) != 1:
        return nodes, unmet
    opcode, repeat = whole[variable[0]]
    if str(opcode) not in ("MAX_REPEAT", "MIN_REPEAT") or syntax.width(repeat[2]) != (1, 1):
        return nodes, unmet
    fixed = shortest - repeat[0]
    least, most = max(repeat[0], low - fixed), int(min(repeat[1], high - fixed))
    if least > most:
        return nodes, unmet
    whole[variable[0]] = opcode, (least, most, repeat[2])
    return whole, []


class _PortableTranslator(RegexTranslator):
    """Writes characters as themselves, in the syntax that xgrammar, Rust, ECMAScript and Python share."""

    def __init__(self, *, search: bool, brief: bool = False) -> None:
        self._brief = brief
        self._in_schema = search
        self._atoms: set[str] = set()
        self._counts: dict[str, tuple[str, int, int]] = {}
        super().__init__(search, _MAX_REPEAT)

    def category(self, name: str, excluded: bool) -> Ranges:
        if self._in_schema:  # Pydantic validates with Rust's engine, and jsonschema with Python's
            return syntax.portable_category(name, excluded)
        return super().category(name, excluded)

    def repeated(self, text: str, low: int, high: int) -> str:
        if text in self._counts:  # xgrammar 0.2.7 miscounts `(a{2}){0,2}`, so one `a` is taken out
            inner, least, most = self._counts[text]
            text = inner + (self.repeated(inner, max(least - 1, 0), most - 1) if most > 1 else "")
            text = text if least else f"({text})?"
        atom = text if text in self._atoms or _is_group(text) else f"({text})"
        short = {(0, 1): "?", (0, UNBOUNDED): "*", (1, UNBOUNDED): "+", (1, 1): ""}
        if (low, high) in short:
            return atom + short[low, high]
        if high == UNBOUNDED:  # xgrammar's masks are slow under an open count
            return f"{atom}{{{low}}}{atom}*"
        counted = f"{atom}{{{low}}}" if low == high else f"{atom}{{{low},{high}}}"
        self._counts[counted] = atom, low, high
        return counted

    def character_class(self, ranges: Ranges) -> str:
        if self._brief and _is_long(ranges):
            ranges, self.exact = _widened(ranges), False
        left_out = difference(invert(ranges), SURROGATES)
        if not left_out:
            text = r"[\s\S]" if self._brief else "[\\x00-\U0010ffff]"
        elif left_out[-1][1] < 0x80:  # xgrammar 0.2.7 misreads other characters in a negated class
            text = f"[^{_members(left_out)}]"
        elif ranges[0][0] == ranges[-1][1] and ranges[0][0] >= 0x20:
            text = re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", chr(ranges[0][0]))
        else:
            text = f"[{_members(ranges)}]"
        self._atoms.add(text)
        return text


class _JsonTranslator(_PortableTranslator):
    """Writes each character as it appears in a JSON string."""

    def __init__(self, *, brief: bool, needs_escape: bool = False) -> None:
        self._needs_escape = needs_escape
        self._spellings: dict[str, tuple[str, str]] = {}
        self._written = ""
        super().__init__(search=True, brief=brief)

    def whole(self, nodes: Any, flags: int) -> Translation:
        self._written, exact = super().whole(nodes, flags)
        # A search for one character, such as `\S`, masks 50 times faster with the rest inside the group.
        for text, (plain, escapes) in self._spellings.items():
            if plain and self._written == self._anything + text + (rest := self._anything):
                self._written = f"{rest}({plain}{rest}|{escapes}{rest})"
        return Translation(self._written, exact)

    @property
    def has_escapes(self) -> bool:
        return self._escapes_in(self._written)

    @property
    def may_need_escape(self) -> bool:
        return not all(plain for plain, _ in self._spellings.values())

    def _escapes_in(self, text: str) -> bool:
        for _, escapes in self._spellings.values():
            check_time()
            if escapes in text:
                return True
        return False

    def characters(self, ranges: Ranges) -> str:
        if self._brief:  # no model writes these, and their escapes are long
            ranges = difference(ranges, [(0, 0x8), (0xB, 0xC), (0xE, 0x1F)]) or ranges
        plain, escapes = self.json_spellings(ranges)
        text = f"({plain}|{escapes})" if plain and escapes else plain or escapes
        if difference(JSON_ESCAPED, invert(ranges)):
            self._spellings[text] = plain, escapes
        return text

    def repeated(self, text: str, low: int, high: int) -> str:
        repeat = super().repeated
        plain, escapes = self._spellings.get(text, ("", ""))
        is_exact = (low if high == UNBOUNDED else high) <= _MAX_COUNTED_GROUP or not self._escapes_in(text)
        self.exact &= is_exact
        if not plain:
            return repeat(text, low, high) if is_exact else repeat(text, min(low, 1), UNBOUNDED)
        any_number = f"{plain}*({escapes}{plain}*)*"  # a thousand times quicker to mask than `(a|b)*`
        if is_exact and high == UNBOUNDED:
            return (repeat(text, low, low) if low else "") + any_number
        if is_exact:
            return repeat(text, low, high)
        # The characters are counted up to the first escape.
        with_escape = repeat(plain, 0, high if high == UNBOUNDED else high - 1) + escapes + any_number
        return with_escape if self._needs_escape else f"({repeat(plain, low, high)}|{with_escape})"


class _GbnfTranslator(EscapingTranslator):
    """Writes only classes, since llama.cpp misreads escapes outside them."""

    def __init__(self, max_repeat: int, brief: bool) -> None:
        self._brief = brief
        super().__init__(True, max_repeat)

    def category(self, name: str, excluded: bool) -> Ranges:
        return syntax.portable_category(name, excluded)

    def character_class(self, ranges: Ranges) -> str:
        if self._brief and _is_long(ranges):
            ranges, self.exact = _widened(ranges), False
        return super().character_class(ranges)


def _is_long(ranges: Ranges) -> bool:
    return sum(low > 0xFF for low, _ in ranges) > _MAX_BRIEF_RANGES


def _is_group(text: str) -> bool:
    """Whether one pair of parentheses holds all of `text`. False if long: a second pair is harmless."""
    if len(text) > _MAX_READ:
        return False
    depth = 0
    for token in re.finditer(r"\[(?:\\.|[^\\\]]++)*+\]|\\.|.", text, re.DOTALL):
        check_time()
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth == 0:
            return token[0] == ")" and token.end() == len(text)
    return False


def _widened(ranges: Ranges) -> Ranges:
    """With the gaps beyond Latin-1 filled."""
    beyond = [(max(low, 0x100), high) for low, high in ranges if high >= 0x100]
    top = sys.maxunicode if beyond[-1][1] > 0xFFFF else beyond[-1][1]
    return difference([*ranges, (beyond[0][0], top)], SURROGATES)


def _members(ranges: Ranges) -> str:
    """xgrammar reads on after `\\x1f` while it sees hex digits, and takes a first `^` for negation even
    if it is escaped. So carets and control characters come last."""
    caret, controls = [(0x5E, 0x5E)], [(0, 0x1F)]
    groups = [
        difference(ranges, caret + controls),
        *(difference(ranges, invert(g)) for g in (controls, caret)),
    ]

    def spell(code: int) -> str:
        if code < 0x20:
            return {0x9: r"\t", 0xA: r"\n", 0xD: r"\r"}.get(code, f"\\x{code:02x}")
        return re.sub(r"[\\\[\]^-]", r"\\\g<0>", chr(code))

    spans = [span for group in groups for span in group]
    return "".join(spell(low) + (f"-{spell(high)}" if high > low else "") for low, high in spans)
