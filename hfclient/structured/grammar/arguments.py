"""Compile a tool's schema to a Lark grammar for arguments in a `MemberSyntax`.

llguidance's lexer is greedy and never goes back. So a raw string is one terminal with the text that ends it,
and so is any other scalar that such a string might begin like.
"""

import math
import re
from typing import NamedTuple

from hfclient.structured.grammar import ir, terminals
from hfclient.structured.grammar.analysis import Analysis, emit_from
from hfclient.structured.grammar.compiler import GrammarEmitter, KeySort, SchemaGrammar, Slots
from hfclient.structured.grammar.escaping import Escaping, literal, pattern_of
from hfclient.structured.grammar.lark import NO_FORCING, LarkBuilder
from hfclient.structured.grammar.measures import run_bounded
from hfclient.structured.grammar.notation import SYMBOL, MemberSyntax, StringStyle, ValueNotation
from hfclient.structured.schema.traversal import Schema

_ANYTHING = r"(.|\n)*"
_BOXED = [(True,), (False,), (None,)]
_Strings = tuple[str, ...] | ir.StringVariant | ir.NumberVariant
"""Constants, or a variant that is written as a string."""


class ArgumentSyntax(NamedTuple):
    """All that a grammar needs to know of a model's calls."""

    members: MemberSyntax
    token_ids: tuple[tuple[str, int], ...]
    """Of each symbol."""
    followers: tuple[str, ...]
    """What may come after the arguments. A token may run on into it."""

    @property
    def escapings(self) -> list[Escaping]:
        styles = (*self.members.scalars.strings, *self.members.nested.strings)
        return list(dict.fromkeys(style.escaping for style in styles))


def slot_terminal(number: int, escaping: Escaping) -> str:
    """The caller defines one for each slot and each of the syntax's escapings."""
    return f"S{number}_{escaping.name}"


def compile_arguments(schema: Schema, syntax: ArgumentSyntax, slots: Slots) -> SchemaGrammar:
    return run_bounded(_compile, schema, syntax, slots, subject="The schema")


def _compile(schema: Schema, syntax: ArgumentSyntax, slots: Slots) -> SchemaGrammar:
    def emit(analysis: Analysis) -> SchemaGrammar:
        return _ArgumentsEmitter(analysis, syntax, slots.variants).emit()

    return emit_from(schema, terminals.is_empty_string, emit, slots.unavailable)


class _ArgumentsEmitter(GrammarEmitter):
    """Writes the root's members itself, and gives nested values their notation."""

    def __init__(self, analysis: Analysis, syntax: ArgumentSyntax, slots: tuple[ir.Variant, ...]) -> None:
        super().__init__(analysis, True, slots)
        self._syntax = syntax.members
        self._nested = syntax.members.nested
        self._token_ids = dict(syntax.token_ids)
        self._followers = syntax.members.followers or syntax.followers
        self._keys: list[str] | None = []
        """Of the root, or `None` if it takes unlisted ones."""
        self._lark = LarkBuilder(literal(self._nested.comma))
        self._has_token_after_terminal = False
        self._sort_keys = _key_sort(self._nested)

    def emit(self) -> SchemaGrammar:
        grammar = super().emit()
        # llguidance 1.9 panics where it would force a special token after a terminal that it has not ended.
        if self._has_token_after_terminal:
            return grammar._replace(lark=f"{NO_FORCING}\n{grammar.lark}")
        return grammar

    def _start(self) -> str:
        syntax, alternatives = self._syntax, []
        separator, sort = self._text(syntax.separator), _key_sort(syntax.scalars)
        roots = [
            one for one in self._analysis.variants(self._analysis.root) if isinstance(one, ir.ObjectVariant)
        ]
        is_open = any(self._analysis.extra_keys(one, close_objects=True) for one in roots)
        self._keys = None if is_open else [key for one in roots for key in self._analysis.listed(one)]
        for variant in roots:
            self._unenforced |= variant.unenforced
            if members := self._members(variant, self._argument, separator, sort, at_least=1):
                alternatives.append(f"{self._text(syntax.opening)} {members} {self._text(syntax.closing)}")
            if not (variant.required or variant.min_size):
                alternatives.append(self._text(syntax.empty))
        followers = self._lark.rule([self._text(one) for one in self._followers])
        return f"{self._lark.rule(alternatives)} {followers}"

    def _argument(self, names: ir.Variant, value: ir.Ref, keyword: str) -> str:
        """A member of the root, up to the end of its terminator."""
        syntax, variants = self._syntax, self._checked_variants(value)
        brackets = "".join(
            bracket
            for bracket, kind in (("[", ir.ArrayVariant), ("{", ir.ObjectVariant))
            if any(isinstance(one, kind) for one in variants)
        )
        alternatives = []
        for variant in variants:
            for strings in self._strings_of(variant):
                # Any text is a plain string, and the reader decides. Any other must leave brackets alone.
                avoided = "" if strings == ir.StringVariant() else brackets
                rest = self._past_inner_quotes(strings, names)
                alternatives += [
                    f"{self._text(syntax.assign('string'))} {one} {rest}".rstrip()
                    for one in self._styled(strings, "pattern", syntax.scalars, avoided, is_nested=False)
                ]
            for kind, rule in self._others_of(variant, syntax.scalars, syntax.terminator):
                alternatives.append(f"{self._text(syntax.assign(kind))} {rule}")
        return f"{self._bare_key(names, keyword, is_nested=False)} {self._lark.rule(alternatives)}"

    def _past_inner_quotes(self, strings: _Strings, names: ir.Variant) -> str:
        """The rest of a raw string, after a quotation mark that only seemed to end it, as in `'f('x')'`.

        The lexer cannot go back, so each such mark ends a terminal, and the string is several of them.
        """
        syntax = self._syntax
        if not (syntax.followers and isinstance(strings, ir.StringVariant) and strings.is_free_text):
            return ""
        if strings.max_size < math.inf:
            self._unenforced.add("maxLength")
        self._has_token_after_terminal |= any(map(SYMBOL.search, syntax.followers))
        own = names.values if isinstance(names, ir.EnumVariant) else ()
        leads = syntax.after_quote(self._keys and [key for key in self._keys if key not in own])
        leads |= {lead[0]: [lead[1]] for lead in leads if len(lead) > 1}
        quote, stops = syntax.string_ends(syntax.scalars.strings[0], is_nested=False)
        pieces = []
        for lead, real in leads.items():
            if "" not in real:
                excluded = [_ANYTHING + pattern_of(stop) + _ANYTHING for stop in stops]
                excluded += [pattern_of(one) + _ANYTHING for one in real if not SYMBOL.search(one)]
                piece = self._lark.terminal(f"/{_ANYTHING}{pattern_of(quote)}/ & ~/{'|'.join(excluded)}/")
                pieces.append(f"{self._text(lead)} {piece}")
        return f"{self._lark.rule(pieces)}*" if pieces else ""

    def _alternatives(self, ref: ir.Ref, is_item: bool) -> list[str]:
        alternatives = []
        for variant in self._checked_variants(ref):
            for strings in self._strings_of(variant):
                alternatives += self._styled(strings, "pattern", self._nested, "", is_nested=True)
            alternatives += [rule for _, rule in self._others_of(variant, self._nested, "")]
        return alternatives

    def _member(self, names: ir.Variant, value: ir.Ref, keyword: str) -> str:
        if self._nested.has_bare_keys:
            key = self._bare_key(names, keyword, is_nested=True)
        else:
            key = self._lark.rule(self._styled(_as_strings(names), keyword, self._nested, "", is_nested=True))
        return f"{key} {literal(self._nested.colon)} {self._rule(value)}"

    def _bare_key(self, names: ir.Variant, keyword: str, *, is_nested: bool) -> str:
        keys = _as_strings(names)
        expression = self._spelled(keys, keyword, Escaping.RAW)
        if not isinstance(keys, tuple):
            stops = pattern_of(self._syntax.key_stops(is_nested=is_nested))
            expression += rf" & /[^{stops}\x00-\x1F]+/"
        return self._lark.terminal(expression)

    def _strings_of(self, variant: ir.Variant) -> list[_Strings]:
        if isinstance(variant, ir.EnumVariant):
            texts = tuple(value for value in variant.values if isinstance(value, str))
            return [texts] if texts else []
        if isinstance(variant, ir.StringVariant) or (
            isinstance(variant, ir.NumberVariant) and variant.quoted
        ):
            return [variant]
        return []

    def _others_of(self, variant: ir.Variant, notation: ValueNotation, end: str) -> list[tuple[str, str]]:
        """The type and the rule of each kind of value that is not a string, with `end` after it."""
        match variant:
            case ir.EnumVariant():
                words = [
                    ("null" if value == (None,) else "boolean", literal(notation.words[_BOXED.index(value)]))
                    for value in variant.values
                    if isinstance(value, tuple)
                ]
                if numbers := [value for value in variant.values if not isinstance(value, str | tuple)]:
                    words.append(("number", terminals.constants(numbers)))
                return [(kind, self._between("", word, end)) for kind, word in words]
            case ir.NumberVariant() if not variant.quoted:
                number = self._number(variant)
                is_terminal = number[0].isupper()
                return [
                    (
                        "number",
                        self._between("", number, end) if is_terminal else f"{number} {self._text(end)}",
                    )
                ]
            case ir.ArrayVariant():
                return [("array", f"{self._array(variant)} {self._text(end)}")]
            case ir.ObjectVariant():
                return [("object", f"{self._object(variant)} {self._text(end)}")]
        return []

    def _styled(
        self, strings: _Strings, keyword: str, notation: ValueNotation, avoided: str, *, is_nested: bool
    ) -> list[str]:
        """A rule for each style. A bare string does not begin with any character of `avoided`."""
        rules = []
        for style in notation.strings:
            expression = self._spelled(strings, keyword, style.escaping)
            if style.escaping is not Escaping.RAW:
                rules.append(self._between("", expression, "" if is_nested else self._syntax.terminator))
                continue
            end, stops = self._syntax.string_ends(style, is_nested=is_nested)
            excluded = [_ANYTHING + one for stop in stops if not SYMBOL.search(stop) for one in _cut_by(stop)]
            excluded += [pattern_of(one) + _ANYTHING for one in _foreign_starts(style, notation, avoided)]
            if excluded:
                expression = f"({expression}) & ~/{'|'.join(excluded)}/"
            rules.append(self._between(style.opening, expression, end))
        return rules

    def _spelled(self, strings: _Strings, keyword: str, escaping: Escaping) -> str:
        if isinstance(strings, tuple):
            return escaping.constants(strings)
        options = []
        if strings in self._slots:
            options.append(slot_terminal(self._slots[strings], escaping))
        if isinstance(strings, ir.StringVariant) and not (options and strings.quoted):
            options.append(f"({self._string_expression(strings, keyword, escaping.string)})")
        return " | ".join(options)

    def _between(self, opening: str, expression: str, end: str) -> str:
        """One terminal, with as much of `opening` and `end` as special tokens allow."""
        *before, head = SYMBOL.split(opening)
        tail, *after = SYMBOL.split(end)
        self._has_token_after_terminal |= bool(after)
        terminal = self._lark.terminal(f"{self._text(head)} ({expression}) {self._text(tail)}".strip())
        return f"{self._text(''.join(before))} {terminal} {self._text(''.join(after))}".strip()

    def _text(self, text: str) -> str:
        parts = filter(None, SYMBOL.split(text))
        return " ".join(f"<[{self._token_ids[one]}]>" if SYMBOL.match(one) else literal(one) for one in parts)


def _key_sort(notation: ValueNotation) -> KeySort | None:
    return None if notation.key_order == "given" else notation.ordered


def _as_strings(names: ir.Variant) -> _Strings:
    if isinstance(names, ir.EnumVariant):
        return tuple(name for name in names.values if isinstance(name, str))
    assert isinstance(names, ir.StringVariant)
    return names


def _cut_by(stop: str) -> list[str]:
    """Patterns for the endings of strings in which a reader would find `stop` too early."""
    endings = [pattern_of(stop) + _ANYTHING]
    endings += [pattern_of(stop[:at]) for at in range(1, len(stop)) if stop.startswith(stop[at:])]
    # A model that spaces its tags otherwise than the template must not write them into the string.
    if tag := re.fullmatch(r"(.*>)\s*<", stop, re.DOTALL):
        endings.append(rf"{pattern_of(tag[1])}\s*(<{_ANYTHING})?")
    return endings


def _foreign_starts(style: StringStyle, notation: ValueNotation, brackets: str) -> list[str]:
    """What would make a bare string read as something else."""
    if style.opening:
        return []
    openings = [one.opening for one in notation.strings if one.opening and not SYMBOL.search(one.opening)]
    return [*openings, *brackets]
