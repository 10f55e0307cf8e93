"""Bind a schema to one request's source: what the grammar admits for quotes, dates and numbers.

A quote is a passage and nothing else. A plain date or number may be written as its schema says, or as people
do: a model that has begun "March 4" cannot go on rightly in ISO's form. `answers/respelling.py` converts it.
"""

import functools
import itertools
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Collection
from fractions import Fraction
from typing import NamedTuple

from hfclient.isolation import bounded, check_time, isolated
from hfclient.limits import Limit
from hfclient.structured import conversion
from hfclient.structured.conversion import Kind, Value
from hfclient.structured.grammar import ir, terminals
from hfclient.structured.grammar.arguments import ArgumentSyntax, slot_terminal
from hfclient.structured.grammar.escaping import Escaping
from hfclient.structured.grammar.measures import CPU_SECONDS
from hfclient.structured.grammar.outline import SchemaOutline, outline_of, read_scalar, write_scalar
from hfclient.structured.quotes import values
from hfclient.structured.quotes.source import Source
from hfclient.structured.quotes.values import Leaf
from hfclient.structured.regex.string_formats import GENERATED
from hfclient.structured.regex.translation import JSON_CHARACTER
from hfclient.structured.schema.from_type import is_decimal_pattern
from hfclient.types.quoted import QUOTED
from local_backend.constraints.explore import first_string
from local_backend.constraints.sources import Placement

SOURCE_CHARACTERS = Limit(500_000, "characters", "Pass the part that matters as source=, or split the text.")
QUOTED_KINDS = Limit(64, "different kinds of quote", "Give fewer quoted fields bounds of their own.")

_SHORT_SOURCE, _LONG_SOURCE = 5_000, 100_000  # characters
_MAX_LISTED, _LISTED_UNITS = 5_000, 12  # passages that match a pattern, and the words and marks in one
_PATTERN = "A quote's pattern"
_WIDE_REPEAT = re.compile(r"((?<!\\)\.|\\[SDW]|\[\^[^\]]*\])[*+{]")
_MAX_SPELLED = 200  # passages for one kind of plain value
_MAX_SPELLED_KINDS = 64
_TIME_FORMAT = re.compile(r'"format": "(date|time)')
_NUMBER_TYPE = re.compile(r'"(number|integer)"|"pattern": "\^(-\?|\(\?!)')
_HUMAN_NUMBER = re.compile(r"\d[.,'\u2019 \u00a0\u202f]\d|[^\w\s] ?\d|\d[kKmMbB]")
_BARE_NUMBER = re.compile(r"-?[0-9]+([.,'\u2019 \u00a0\u202f][0-9]+)*[A-Za-z]{0,2}")
_NOT_SPACE = r'([^\s"\\\x00-\x1F]|\\(["\\b]|u00(0[0-7ef]|1[0-9ab])))'
_TRIMMED = f'/"{_NOT_SPACE}({JSON_CHARACTER}*{_NOT_SPACE})?"/'
_TRIMMED_STRING = ir.StringVariant(patterns=(r"^[^ \t-\r]", r"[^ \t-\r]$"))
_ZONES = {"": "required", "-any": "optional", "-local": "none"}
_ZONE_OF_PATTERN = {
    GENERATED[name + end]: zone for name in ("time", "date-time") for end, zone in _ZONES.items()
}


class Slot(NamedTuple):
    """What the grammar admits for one leaf, as a Lark rule's body and the definitions that it uses."""

    body: str
    definitions: str = ""


class BoundSchema:
    """A schema, as JSON, with a source. `slots` is empty if the source changes nothing."""

    def __init__(
        self, schema: str, source: Source, context: Source, syntax: ArgumentSyntax | None = None
    ) -> None:
        """Quotes come from `source`, and plain values from `context`. With no `syntax`, it is JSON."""
        self.syntax = syntax
        self._passage_terminals: dict[Escaping, str] = {}
        self._escapings = syntax.escapings if syntax else [Escaping.JSON]
        self.context = context
        self.unenforced: list[str] = []
        self.schema = schema
        self.source = source
        self.slots: dict[Leaf, Slot] = {}
        self.spelled: dict[Leaf, Kind] = {}
        """The plain leaves that may be written in a human spelling."""
        self.fillers: dict[Leaf, str] = {}
        """For each quoted leaf, one of its passages as JSON."""
        self.unavailable: frozenset[ir.Variant] = frozenset()
        """The quoted leaves that have no passage."""
        self.placement: Placement = "here"
        has_numbers = _NUMBER_TYPE.search(schema) and _HUMAN_NUMBER.search(context.text)
        if QUOTED in schema or _TIME_FORMAT.search(schema) or has_numbers:
            leaves = list(dict.fromkeys(outline_of(schema).leaves()))
            self._bind_quotes([leaf for leaf in leaves if leaf.quoted])
            spellable = [(leaf, kind) for leaf in leaves if not leaf.quoted and (kind := _plain_kind(leaf))]
            if syntax is not None:  # there a comma or a letter in a number would end it
                spellable = [(leaf, kind) for leaf, kind in spellable if isinstance(leaf, ir.StringVariant)]
            for leaf, kind in spellable[:_MAX_SPELLED_KINDS]:
                self._bind_spellings(leaf, kind)

    @functools.cached_property
    def outline(self) -> SchemaOutline:
        if self.unavailable:
            return outline_of(self.schema, unavailable=self.unavailable)
        return outline_of(self.schema)

    @property
    def lark(self) -> str:
        """The definitions of the rules `s0`, `s1` and so on, for the compiled schema."""
        rules = [f"s{number}: {slot.body}" for number, slot in enumerate(self.slots.values())]
        lines = [*([] if self.syntax else rules), *(slot.definitions for slot in self.slots.values())]
        if any("PASSAGE" in line for line in lines):
            lines += map(self._passage_terminal, self._escapings)
        return "\n".join(filter(None, lines))

    def respelled(self, leaf: Leaf, text: str) -> str | None:
        """The JSON of a plain leaf's value, for a spelling of it."""
        kind = wanted = self.spelled.get(leaf, "number")
        readings = conversion.readings(kind, text, self.source.locale)
        if not readings and kind == "datetime":
            kind = "date"
            readings = conversion.readings(kind, text, self.source.locale)
        if not readings:
            return None
        value = conversion.likeliest(kind, readings, text, self.context.mentions(kind), self.context.text)
        written = _plain_json(leaf, value, adds_time=kind != wanted)
        scalar = read_scalar(written)
        is_cut = values.is_integer(leaf) and scalar != Fraction(str(value))
        return written if scalar is not None and leaf.admits(scalar) and not is_cut else None

    def _bind_quotes(self, leaves: list[Leaf]) -> None:
        if not leaves:
            return
        SOURCE_CHARACTERS.check(len(self.source.text), "The source of quotes")
        QUOTED_KINDS.check(len(leaves), "The schema")
        if len(self.source.text) > _LONG_SOURCE:  # compiling would hold up the engine for a second or more
            self.placement = "worker"
        for leaf in leaves:
            if (kind := values.kind_of(leaf)) is None:
                assert isinstance(leaf, ir.StringVariant)
                self._bind_text(leaf)
            elif passages := values.convertible(leaf, kind, self.source):
                self.fillers[leaf] = write_scalar(min(passages, key=lambda text: (passages[text], len(text))))
                self._add_texts(leaf, passages)
        self.unavailable = frozenset(leaf for leaf in leaves if leaf not in self.slots)

    def _bind_text(self, leaf: ir.StringVariant) -> None:
        limits: ir.StringVariant | None = leaf
        if leaf.excluded_patterns or not all(map(_is_narrow, leaf.patterns)):
            listed = bounded(_matching, leaf, self.source.text, subject=_PATTERN, seconds=CPU_SECONDS)
            if len(listed) <= _MAX_LISTED:
                if listed:
                    self.fillers[leaf] = write_scalar(min(listed, key=len))
                    self._add_texts(leaf, listed)
                return
            self.unenforced = ["pattern"]
            limits = ir.StringVariant(min_size=leaf.min_size, max_size=leaf.max_size)
            filler: str | None = write_scalar(min(listed, key=len))
        elif leaf.patterns or leaf.excluded:
            expression = _passage(leaf, Escaping.JSON)
            lark = f"start: QUOTE\nQUOTE: {expression}\n{self._passage_terminal(Escaping.JSON)}"
            if len(self.source.text) > _SHORT_SOURCE or terminals.is_costly(leaf, expression):
                filler = isolated(first_string, lark, _PATTERN, subject=_PATTERN, seconds=CPU_SECONDS)
            else:
                filler = first_string(lark, _PATTERN)
        else:
            if leaf.min_size <= 1 and leaf.max_size >= len(self.source.text):
                limits = None
            filler = self._shortest_passage(leaf.min_size, leaf.max_size)
        if filler is not None:
            self.fillers[leaf] = filler
            self._add_terminal(leaf, functools.partial(_passage, limits))

    def _shortest_passage(self, low: int, high: float) -> str | None:
        starts, ends = self.source.edges
        indices = ((start, bisect_left(ends, start + max(low, 1))) for start in starts)
        lengths = ((ends[index] - start, start) for start, index in indices if index < len(ends))
        length, start = min(lengths, default=(0, 0))
        return write_scalar(self.source.text[start : start + length]) if 0 < length <= high else None

    def _passage_terminal(self, escaping: Escaping) -> str:
        """llguidance makes a suffix automaton of the chunks, in linear time."""
        if escaping not in self._passage_terminals:
            escaped = {unit: escaping.escape(unit) for unit in set(self.source.units)}
            chunks = json.dumps({"substring_chunks": [escaped[one] for one in self.source.units]})
            self._passage_terminals[escaping] = f"PASSAGE_{escaping.name}: %regex {chunks}"
        return self._passage_terminals[escaping]

    def _bind_spellings(self, leaf: Leaf, kind: Kind) -> None:
        self.spelled[leaf] = kind
        common = _common_spellings(
            leaf, kind, has_times=kind == "datetime" and bool(self.context.mentions("time"))
        )
        mentions = self.context.mentions(kind)
        if kind == "datetime" and not self.context.mentions("time"):
            mentions = self.context.mentions("date")
        texts = dict.fromkeys(self.context.text[one.start : one.end] for one in mentions)
        wanted = (text for text in texts if self._is_spelling(leaf, text, common))
        passages = list(itertools.islice(wanted, _MAX_SPELLED))
        if isinstance(leaf, ir.NumberVariant) and passages:
            # A comma is a lexeme apart, or the lexer would take any after "1" for a part of "1,542".
            parts = [map(json.dumps, re.split("(,)", passage)) for passage in passages]
            self.slots[leaf] = Slot(" | ".join(map(" ".join, parts)))
        elif common or passages:
            self._add_texts(leaf, passages, common)
        else:
            del self.spelled[leaf]

    def _is_spelling(self, leaf: Leaf, text: str, common: str) -> bool:
        """Whether the passage converts to a value of the leaf, and is not already admitted as that."""
        is_bare = isinstance(leaf, ir.NumberVariant)
        if (is_bare and not _BARE_NUMBER.fullmatch(text)) or (common and re.fullmatch(common, text)):
            return False
        written = text if is_bare else write_scalar(text)
        if (scalar := read_scalar(written)) is not None and leaf.admits(scalar) and not self.source.locale:
            return False
        return self.respelled(leaf, text) not in (None, written)

    def _add_texts(self, leaf: Leaf, texts: Collection[str], pattern: str = "") -> None:
        def spell(escaping: Escaping) -> str:
            listed = [escaping.constants(texts)] if texts else []
            return " | ".join([*listed, escaping.quoted(pattern)] if pattern else listed)

        self._add_terminal(leaf, spell)

    def _add_terminal(self, leaf: Leaf, spell: Callable[[Escaping], str]) -> None:
        names = {escaping: slot_terminal(len(self.slots), escaping) for escaping in self._escapings}
        definitions = "\n".join(f"{name}: {spell(escaping)}" for escaping, name in names.items())
        self.slots[leaf] = Slot(names[self._escapings[0]], definitions)


def _passage(limits: ir.StringVariant | None, escaping: Escaping) -> str:
    """A terminal for the passages within `limits` that have no white space at either end."""
    quote = json.dumps(escaping.quote) if escaping.quote else ""
    trimmed = _TRIMMED if escaping is Escaping.JSON else escaping.string(_TRIMMED_STRING).expression
    expression = f"({quote} PASSAGE_{escaping.name} {quote}) & {trimmed}"
    return expression if limits is None else f"{expression} & {escaping.string(limits).expression}"


def _is_narrow(pattern: str) -> bool:
    """Whether it rules out most passages early. Otherwise llguidance would search them all for a mask."""
    is_anchored = pattern.startswith("^") and pattern.endswith("$")
    return pattern in GENERATED.values() or (is_anchored and not _WIDE_REPEAT.search(pattern))


def _matching(leaf: ir.StringVariant, text: str) -> list[str]:
    """Short passages that the leaf admits, up to one more than may be listed."""
    starts, ends = Source(text).edges
    found: dict[str, None] = {}
    for start in starts:
        check_time()
        first = bisect_left(ends, start + max(leaf.min_size, 1))
        found |= dict.fromkeys(
            filter(leaf.admits, (text[start:end] for end in ends[first : first + _LISTED_UNITS]))
        )
        if len(found) > _MAX_LISTED:
            break
    return list(found)


def _plain_kind(leaf: Leaf) -> Kind | None:
    if isinstance(leaf, ir.NumberVariant):
        return "number"
    if len(leaf.patterns) != 1 or leaf != ir.StringVariant(
        patterns=leaf.patterns, time_bounds=leaf.time_bounds, unenforced=leaf.unenforced
    ):
        return None  # not every converted value would fit
    return "number" if is_decimal_pattern(leaf.patterns[0]) else values.TIME_PATTERNS.get(leaf.patterns[0])


def is_decimal(leaf: ir.StringVariant) -> bool:
    return not leaf.quoted and _plain_kind(leaf) == "number"


def _zone(leaf: Leaf) -> str | None:
    return _ZONE_OF_PATTERN.get(leaf.patterns[0]) if isinstance(leaf, ir.StringVariant) else None


def _common_spellings(leaf: Leaf, kind: Kind, *, has_times: bool) -> str:
    """A pattern for what a model writes whatever the source says."""
    if kind == "number":
        return ""
    pattern = conversion.SPELLINGS[kind]
    if _zone(leaf) in ("required", "optional"):
        pattern += f"{conversion.ZONE}?"
    if kind == "datetime" and not has_times:  # or the model would have to invent a time
        pattern += f"|{conversion.SPELLINGS['date']}"
    return pattern


def _plain_json(leaf: Leaf, value: Value, *, adds_time: bool) -> str:
    written = values.to_json(leaf, value)
    if adds_time:
        written = f'{written[:-1]}T00:00:00"'
    if _zone(leaf) == "required" and getattr(value, "tzinfo", None) is None:
        written = f'{written[:-1]}Z"'
    return written
