"""Write any constraint as Lark, and say where llguidance may run it. Pure, so that it can run in a worker."""

import functools
import json
import re
from collections.abc import Collection
from typing import Literal, NamedTuple, TypeAlias

from hfclient.errors import BadRequest, UsageError
from hfclient.isolation import check_time
from hfclient.structured.grammar.arguments import ArgumentSyntax, compile_arguments, slot_terminal
from hfclient.structured.grammar.compiler import SchemaGrammar, Slots, compile_schema
from hfclient.structured.grammar.gbnf import parse
from hfclient.structured.grammar.gbnf.analysis import tokens_in
from hfclient.structured.grammar.gbnf.lark import to_lark
from hfclient.structured.grammar.gbnf.syntax import TokenReference
from hfclient.structured.grammar.measures import FORCED_TEXT
from hfclient.structured.regex.translation import translate
from local_backend.constraints.costs import MAX_FORCED, check_lark
from local_backend.constraints.lark_syntax import read_lark
from local_backend.constraints.native import compile_error

Placement: TypeAlias = Literal["here", "after_trial", "worker"]
"""In this process; in this process once a worker has compiled it and taken a step; or only in a worker."""

_SMALL_LARK, _SMALL_FOREIGN_LARK = 50_000, 5_000  # characters; a `\p{L}` in the caller's own stands for many
_SMALL_PATTERNS = 20  # characters and counts; an intersection's states can double with each
_PATTERN = re.compile(r'"pattern": ("(?:\\.|[^"\\])*+")|"patternProperties"')


class LarkSource(NamedTuple):
    """A constraint, ready for llguidance."""

    lark: str
    placement: Placement
    unenforced: tuple[str, ...] = ()


class GbnfTokens(NamedTuple):
    """What GBNF needs to know of a vocabulary."""

    size: int
    end_tokens: Collection[int]
    encodings: dict[str, list[int]]


def from_schema(text: str, subject: str, close_objects: bool = True) -> LarkSource:
    return _placed(compile_schema(json.loads(text), close_objects=close_objects), text, subject)


def from_schema_with_slots(
    text: str, subject: str, *, slots: Slots, syntax: ArgumentSyntax | None
) -> LarkSource:
    """The rules of the slots are left undefined."""
    numbers = range(len(slots.variants))
    if syntax is None:
        return _placed(
            compile_schema(json.loads(text), slots=slots), text, subject, [f"s{n}" for n in numbers]
        )
    names = [slot_terminal(number, escaping) for number in numbers for escaping in syntax.escapings]
    return _placed(compile_arguments(json.loads(text), syntax, slots), text, subject, names)


def _placed(grammar: SchemaGrammar, text: str, subject: str, undefined: Collection[str] = ()) -> LarkSource:
    lark, unenforced = grammar
    has_patterns = " & " in lark and _pattern_size(text) > _SMALL_PATTERNS
    stand_ins = "".join(f'\n{name}: "s"' for name in undefined)
    return LarkSource(
        lark, _checked(lark + stand_ins, subject, has_patterns=has_patterns).placement, tuple(unenforced)
    )


def from_regex(pattern: str, subject: str) -> LarkSource:
    expression, exact = translate(pattern)
    return _checked(f"start: /{expression}/" if expression else 'start: ""', subject)._replace(
        unenforced=() if exact else ("pattern",)
    )


def from_choice(options: tuple[str, ...], subject: str) -> LarkSource:
    """One lexeme of plain texts needs no other check."""
    FORCED_TEXT.check(longest := max(map(len, options)), subject)
    alternatives = json.dumps(options, separators=("|", ":"))[1:-1]
    return LarkSource(f"start: CHOICE\nCHOICE: {alternatives}", "worker" if longest > MAX_FORCED else "here")


def from_lark(source: str, subject: str) -> LarkSource:
    if re.search("[\ud800-\udfff]", source):
        raise compile_error("it holds half a surrogate pair", subject)
    outline = read_lark(source, subject)
    for schema in outline.schemas:
        _check_limits(schema, subject)
    if not check_lark(outline, subject, is_ours=False):
        return LarkSource(source, "worker")
    return LarkSource(source, "after_trial" if len(source) > _SMALL_FOREIGN_LARK else "here")


def from_gbnf(source: str, subject: str, *, tokens: GbnfTokens) -> LarkSource | set[str]:
    """Or else the names of the tokens that `tokens.encodings` lacks."""
    rules = parse(source)
    if names := {token.source for token in tokens_in(rules) if token.ids is None} - tokens.encodings.keys():
        return names
    return _checked(to_lark(rules, functools.partial(_token_ids, tokens)), subject)


def _checked(lark: str, subject: str, *, has_patterns: bool = False) -> LarkSource:
    if not check_lark(read_lark(lark, subject), subject, is_ours=True, has_patterns=has_patterns):
        return LarkSource(lark, "worker")
    return LarkSource(lark, "after_trial" if has_patterns or len(lark) > _SMALL_LARK else "here")


def _check_limits(schema: str, subject: str) -> None:
    """llguidance compiles a `%json` itself, and has the last word on anything but our limits."""
    try:
        from_schema(schema, subject)
    except Exception as error:  # nothing has checked that it is a schema
        if isinstance(error, UsageError) and error.code == "limit_exceeded":
            raise


def _pattern_size(schema: str) -> int:
    """About how many characters a schema's patterns have in all, with their counts written out."""
    size = 0
    for quoted in set(_PATTERN.findall(schema)):
        if not quoted or len(quoted) > 10 * _SMALL_PATTERNS:
            return _SMALL_PATTERNS + 1
        pattern = re.sub(r"\\.|\[(?:\\.|[^]\\])*+\]", ".", json.loads(quoted))
        counts = [
            max(map(int, re.findall(r"\d+", one)), default=0) for one in re.findall(r"\{[\d,]+\}", pattern)
        ]
        product = functools.reduce(lambda a, b: a * max(b, 1), counts, 1) if "){" in pattern else 0
        characters = len(re.sub(r"\{[\d,]+\}|[$^*+?()|]", "", pattern))
        size += max(characters + sum(counts), characters * product)
    return size


def _token_ids(tokens: GbnfTokens, token: TokenReference) -> set[int]:
    """Never an end token, which may come only where the grammar is complete."""
    check_time()
    if token.ids is None:
        named = set(encoded) if len(encoded := tokens.encodings[token.source]) == 1 else set()
    else:
        named = set()
        for low, high in token.ids:
            check_time()
            named.update(range(low, min(high + 1, tokens.size)))
    if not named:
        raise BadRequest(
            f"The grammar refers to {token.source}, which is not one token of this model.",
            hint="Put text in quotes.",
            status=400,
        )
    if ids := (set(range(tokens.size)) - named if token.negated else named).difference(tokens.end_tokens):
        return ids
    raise BadRequest(
        f"The grammar's {token.source} allows no token but the one that ends the answer.",
        hint="Leave it out: the answer ends where the grammar does.",
        status=400,
    )
