"""Read the structure of a Lark grammar: what refers to what, and how long each literal is at least.

Syntax errors are left to llguidance. Whatever is not understood here is flagged, and never guessed at.
"""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from hfclient.isolation import check_time
from hfclient.structured.grammar.measures import NESTING

Symbol: TypeAlias = str | int
"""A rule's or terminal's name, the text of a literal, or the number of a group."""

HUGE = 10**12  # counts and lengths stop growing here
_STRING = r'"(?:\\.|[^"\\\n])*+"i?'
_REGEX = r"/(?:\\.|[^/\\])++/[imslux]*"
_NAME = r"_?[a-z][_a-z0-9-]*+|_?[A-Z][_A-Z0-9-]*+"
_LARK_TOKEN = re.compile(
    rf"""[ \t]*+(?:
    (?P<skip>(?:\#|//)[^\n]*+ | (?:\r?\n)++(?=[ \t]*+\|) | ->[ \t]*+(?:{_NAME})
        | %import[ \t]++[\w.]++(?:[ \t]*+\([\w, \t]*+\))? | %ignore)
    |(?P<end>(?:\r?\n)++)
    |(?P<literal>{_STRING}[ \t]*+\.\.[ \t]*+{_STRING} | {_STRING} | {_REGEX} | <[^<>\s]++>)
    |(?P<name>(?:{_NAME})(?:::\w++(?:\([^()\n]*+\))?)?)
    |(?P<repeat>[?*+] | ~[ \t]*+\d++(?:[ \t]*+\.\.[ \t]*+\d++)? | \{{[\d \t,]++\}})
    |(?P<json>%json|%regex|%llguidance)
    |(?P<condition>%if[^|\n]*+)
    |(?P<other>.))""",
    re.VERBOSE,
)
_HEAD = re.compile(
    rf'[ \t]*+[!?]{{0,2}}((?:{_NAME})(?:::)?)_?[ \t]*+(\[(?:{_STRING}|{_REGEX}|[^]"/\n])*+\])?[ \t]*+:'
)
REGEX_TOKEN = re.compile(
    r"""(?P<text>[^\\()\[|?*+{]++)
    |(?P<one>\\(?:[pPxuU]\{[^}]*+\}|x..|u.{4}|U.{8}|[pP].|.) | \[\^?+\]?+(?:\\.|\[:\^?\w++:\]|[^\]\[\\])*+\])
    |(?P<repeat>(?:[?*+]|\{[\d,]++\})\??)
    |(?P<flags>\(\?[imsuU-]*+\))
    |(?P<open>\((?:\?[imsuU-]*+:|\?P?<\w++>|(?!\?)))
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
# A class that may match nothing, so that the alternative beside it is forced however long it is.
_MAYBE_EMPTY = re.compile(
    r"\[\^.*(\\[SWDpP]|(?i:10FFFF)|\U0010ffff|\[:)|\[.*(&&|[^\\]--|~~)|.*\\P", re.DOTALL
)


class Part(NamedTuple):
    """One item of an alternative."""

    symbol: Symbol
    times: int = 1
    """The least number of times that it occurs."""
    most: int = 1
    is_repeated: bool = False


class LiteralSize(NamedTuple):
    """What a string or a regex comes to."""

    shortest: int
    longest_part: int = 0
    """The greatest `shortest` of any part, even an optional one."""
    width: int = 0
    """The most repeats and groups that follow one another."""
    is_understood: bool = True


@dataclass
class LarkOutline:
    """The alternatives of each rule, terminal and group."""

    bodies: dict[Symbol, list[list[Part]]] = field(default_factory=dict)
    literals: dict[Symbol, LiteralSize] = field(default_factory=dict)
    in_lexer: set[Symbol] = field(default_factory=set)
    """The bodies that are regular expressions."""
    intersections: set[Symbol] = field(default_factory=set)
    """The bodies with `&`, which is listed as `|`, or with `~`, which is listed as `?`."""
    repeat_rules: int = 0
    """About how many alternatives llguidance adds to count the repeats in rules."""
    schemas: set[str] = field(default_factory=set)
    """The text of each `%json`."""
    has_extensions: bool = False
    """Whether it has parametric rules, `%json` or `%regex`."""
    is_understood: bool = True


def read_lark(source: str, subject: str) -> LarkOutline:
    outline, at = LarkOutline(), 0
    while at < len(source):
        check_time()
        if head := _HEAD.match(source, at):
            name, attributes = head.groups()
            # These attributes make a lexeme of the rule, and may hold a pattern of their own.
            is_lexeme = bool(attributes and re.search("stop|suffix|lazy|max_tokens|temperature", attributes))
            at = _read_body(
                outline, source, head.end(), name, is_lexeme or name.lstrip("_")[0].isupper(), subject
            )
            if is_lexeme:
                _read_body(
                    outline, " ".join(re.findall(f"{_STRING}|{_REGEX}", attributes)), 0, "%", True, subject
                )
        else:
            at = _read_body(outline, source, at, "%", True, subject)
    return outline


def _read_body(outline: LarkOutline, source: str, at: int, name: str, in_lexer: bool, subject: str) -> int:
    """Read to the end of a definition. All statements, such as `%ignore`, are alternatives of `%`."""
    open_groups: list[Symbol] = []
    parts, is_negated = _add_alternative(outline, name, in_lexer), False
    current: Symbol = name
    while (token := _LARK_TOKEN.match(source, at)) and token.lastgroup != "end":
        check_time()
        kind, at = token.lastgroup, token.end()
        text = token[kind or 0]
        if kind == "literal":
            if text not in outline.literals:
                outline.literals[text] = _literal_size(text)
            parts.append(Part(text, int(not is_negated)))
        elif kind == "name":
            rule, separator, _ = text.partition("::")
            outline.has_extensions |= bool(separator)
            parts.append(Part(rule + separator, int(not is_negated)))
        elif kind == "repeat" and parts:
            (least, most), last = counts_of(text), parts[-1]
            parts[-1] = Part(last.symbol, min(last.times * least, HUGE), min(last.most * most, HUGE), True)
            if not in_lexer:
                outline.repeat_rules += 25 * min(len(text) - 1, 20)
        elif kind == "json":
            start, at = at, _skip_json(outline, source, at)
            if text == "%json":
                outline.schemas.add(source[start:at])
            if text != "%llguidance":
                outline.has_extensions, outline.literals[text] = True, LiteralSize(1)
                parts.append(Part(text))
        elif kind == "condition":
            outline.has_extensions = True
        elif kind == "skip":
            continue
        elif text in ("(", "["):
            open_groups.append(current)
            NESTING.check(len(open_groups), subject)
            current = len(outline.bodies)
            parts.append(Part(current, int(text == "(" and not is_negated), is_repeated=text == "["))
            parts = _add_alternative(outline, current, in_lexer)
        elif text in (")", "]") and open_groups:
            current = open_groups.pop()
            parts = outline.bodies[current][-1]
        elif text in ("|", "&"):
            parts = _add_alternative(outline, current, in_lexer)
        elif text != "~":
            outline.is_understood = False
        if text in ("&", "~"):
            outline.intersections.add(current)
        is_negated = text == "~"
    return token.end() if token else len(source)


def _add_alternative(outline: LarkOutline, symbol: Symbol, in_lexer: bool) -> list[Part]:
    outline.bodies.setdefault(symbol, []).append([])
    if in_lexer:
        outline.in_lexer.add(symbol)
    return outline.bodies[symbol][-1]


def _skip_json(outline: LarkOutline, source: str, at: int) -> int:
    try:
        return json.JSONDecoder().raw_decode(source, source.index("{", at))[1]
    except (ValueError, RecursionError):
        outline.is_understood = False
        return len(source)


def counts_of(repeat: str) -> tuple[int, int]:
    """The least and the most times that a repeat allows."""
    if repeat[0] in "?*+":
        return int(repeat[0] == "+"), 1 if repeat[0] == "?" else HUGE
    numbers = [one.strip(" \t}?") for one in repeat[1:].replace("..", ",").split(",")]
    return _number(numbers[0], 0), _number(numbers[-1], HUGE)


def _number(digits: str, default: int) -> int:
    return int(digits.lstrip("0")[:13] or 0) if digits.isascii() and digits.isdigit() else default


def _literal_size(text: str) -> LiteralSize:
    if text[0] == "/":
        pattern, _, flags = text[1:].rpartition("/")
        if "x" in flags:  # roughly, which is enough for the limits
            return _regex_size(re.sub(r"\s++|#[^\n]*+", "", pattern))._replace(is_understood=False)
        return _regex_size(pattern)
    if text[0] == "<" or not re.fullmatch(_STRING, text):  # a token, or a range of characters
        return LiteralSize(1)
    return LiteralSize(len(re.sub(r"\\(x..|u....|.)", "x", text.removesuffix("i"))) - 2)


def _regex_size(pattern: str) -> LiteralSize:
    outer: list[tuple[int, int, int]] = []
    # Of the current group: its shortest finished alternative, the current one, and that one's last item.
    best, length, last = HUGE, 0, 0
    longest = width = widest = 0
    for token in REGEX_TOKEN.finditer(pattern):
        check_time()
        kind, text = token.lastgroup, token[0]
        if kind == "text":
            length, last = length + len(text), 1
        elif kind == "one" and not _MAYBE_EMPTY.match(text):
            length, last = length + 1, 1
        elif kind == "repeat":
            repeated = min(last * counts_of(text)[0], HUGE)
            length, last, width = length - last + repeated, repeated, width + 1
        elif kind == "open":
            outer.append((best, length, width))
            best, length, last, width = HUGE, 0, 0, 0
        elif text == "|":
            best, length, last, width = min(best, length), 0, 0, 0
        elif text == ")" and outer:
            last, inner_width = min(best, length), width
            best, length, width = outer.pop()
            length, width = length + last, width + max(1, inner_width)
        elif kind != "flags":
            return LiteralSize(0, longest, is_understood=False)
        longest, widest = max(longest, length), max(widest, width)
    return LiteralSize(min(best, length), longest, widest)
