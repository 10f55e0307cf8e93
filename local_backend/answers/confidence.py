"""Score a finished reply: the model's probability for each value, and for each option in its place.

Generation is left alone, since it skips forced tokens and computes only the logits that the mask allows.
The reply is read again from the prefix cache instead, and each option as a branch off it.

A value's probability is that of its tokens and of its ending there. The ending counts every token that would
end it, since `",` and `"}` are a choice of layout and not of the value.
"""

import itertools
import math
import re
import weakref
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np

from hfclient.structured.grammar.notation import SYMBOL, MemberSyntax, read_json, type_of
from hfclient.structured.grammar.outline import SchemaOutline
from hfclient.structured.streaming.cursor import MAX_OPTIONS, JsonCursor, Scalar, options_of
from hfclient.structured.streaming.json_text import pointer_to
from hfclient.types.constraints import Choice
from hfclient.types.evidence import Evidence
from local_backend.answers.plan import AnswerPlan
from local_backend.chat.arguments import ArgumentReader
from local_backend.engine.scoring import Probe
from local_backend.tensors import IntArray
from local_backend.tokenizer.markers import common_prefix
from local_backend.tokenizer.vocabulary import Vocabulary

_MAX_BRANCHES = 4 * MAX_OPTIONS  # for one reply
# How the token after a value begins. All but a string may also be followed by an end token.
_ENDS = {
    "string": re.compile(rb'"'),
    "bare": re.compile(rb"[\s,\]}]"),
    "word": re.compile(rb"[\s,\]})]"),
    "message": re.compile(rb"(?!)"),
    "phrase": re.compile(rb" ?[\n.,;:!?)\]}\"]"),
}
_END_TOKENS: weakref.WeakKeyDictionary[Vocabulary, dict[str, IntArray]] = weakref.WeakKeyDictionary()


class Document(NamedTuple):
    """The content or a call's arguments, as the model wrote it."""

    pointer: str
    tool: str | None
    text: str


class Branch(NamedTuple):
    """Tokens to follow the prompt, and what to ask of them. Positions count from the reply's start."""

    tokens: list[int]
    probes: list[Probe]


class _Spelling(NamedTuple):
    """A value's text, and the tokens that would end it."""

    text: str
    enders: IntArray


class _AnswerValue(NamedTuple):
    """A scalar of the reply."""

    pointer: str
    written: str
    probes: slice
    """Of the reply's own branch."""
    options: dict[str, tuple[str, int]]
    """By their texts: each option's name, and the number of its branch."""


class Scoring:
    """The branches to score for one reply, the first of which is the reply, and what their scores mean."""

    def __init__(self, plan: AnswerPlan, tokens: list[int], documents: list[Document], room: int) -> None:
        """`room` is the most tokens that the context leaves for a reply."""
        self._plan = plan
        self._tokens = tokens
        self._room = room
        symbols, token_bytes = plan.markers.symbols, plan.vocabulary.token_bytes
        pieces = [_bytes(symbols[token]) if token in symbols else token_bytes[token] for token in tokens]
        self._data = b"".join(pieces)
        self._starts = list(itertools.accumulate(map(len, pieces), initial=0))
        self._values: list[_AnswerValue] = []
        self.branches = [Branch(tokens, [])]
        places, end = [], len(self._data)
        for document in reversed(documents):  # reasoning comes first, and may hold the same text
            if document.text and (start := self._data.rfind(_bytes(document.text), 0, end)) >= 0:
                places.append((document, end := start))
        for document, start in reversed(places):
            self._add_document(document, start)

    def evidence(self, scores: list[list[float]]) -> dict[str, Evidence]:
        """`scores` has the log-probabilities of each branch's probes."""
        found = {}
        for value in self._values:
            logprobs = {name: sum(scores[number]) for name, number in value.options.values()}
            own = value.options.get(value.written)
            logprob = logprobs[own[0]] if own else sum(scores[0][value.probes])
            found[value.pointer] = Evidence(None, min(1.0, math.exp(logprob)), _normalised(logprobs))
        return found

    def likelier_root(self, scores: list[list[float]]) -> tuple[str, list[int]] | None:
        """If the answer is one of some options and another is likelier: its text, and the reply's tokens."""
        if [value.pointer for value in self._values] != [""] or not (root := self._values[0]).options:
            return None
        fitting = {
            text: number
            for text, (_, number) in root.options.items()
            if len(self._tokens_with(text, number)) <= self._plan.max_tokens
        }
        best = max(
            fitting, key=lambda text: (sum(scores[fitting[text]]), text == root.written), default=root.written
        )
        if best == root.written:
            return None
        self._values = [root._replace(written=best)]
        return best, self._tokens_with(best, fitting[best])

    def _tokens_with(self, text: str, branch: int) -> list[int]:
        has_quote = self._plan.content is not None and text.startswith('"')
        return self.branches[branch].tokens + (self._plan.encode('"') if has_quote else [])

    def _add_document(self, document: Document, start: int) -> None:
        plan, text = self._plan, document.text
        if (schema := plan.schema_of(document.tool)) is None:
            constraint = plan.request.constraint
            labels = constraint.options if isinstance(constraint, Choice) else ()
            enders = end_tokens(plan.vocabulary, "message" if plan.request.task == "chat" else "phrase")
            if closing := plan.layout.wrapper.closing:
                enders = np.union1d(enders, plan.encode(closing)[:1])
            options = {one: (one, _Spelling(one, enders)) for one in labels if len(labels) <= MAX_OPTIONS}
            self._add_value(document.pointer, text, _Spelling(text, enders), start, options)
        elif document.tool is not None and (members := plan.layout.syntax.members):
            self._add_members(document, start, members)
        else:
            offset = 0
            for scalar in _scalars(schema.outline, text):
                start, offset = start + len(text[offset : scalar.start].encode()), scalar.start
                pointer, written = document.pointer + pointer_to(scalar.path), text[scalar.start : scalar.end]
                names = options_of(scalar.shapes) or {}
                options = {one: (name, self._in_json(one)) for one, name in names.items()}
                self._add_value(pointer, written, self._in_json(written), start, options)

    def _add_members(self, document: Document, start: int, syntax: MemberSyntax) -> None:
        """For arguments that are not written as JSON."""
        outline, text = self._plan.layout.outlines[str(document.tool)], document.text
        reader = ArgumentReader(syntax, outline)
        reader.feed(text + "".join(syntax.followers[:1]))  # which shows where a last string ends
        for scalar in _scalars(outline, reader.json):
            if (span := reader.spans.get(scalar.start)) is None:
                continue
            names, is_nested = options_of(scalar.shapes) or {}, len(scalar.path) > 1
            written = reader.json[scalar.start : scalar.end]
            parts = {one: self._in_members(one, syntax, is_nested) for one in (written, *names)}
            # Options of different types differ in what leads up to them too.
            leads = [text[span.lead : span.start], *(parts[one][0] for one in names)]
            shared = len(common_prefix(leads))
            options = {
                one: (name, _Spelling(parts[one][0][shared:] + parts[one][1].text, parts[one][1].enders))
                for one, name in names.items()
            }
            own = _Spelling(text[span.lead + shared : span.end], parts[written][1].enders)
            place = start + len(_bytes(text[: span.lead + shared]))
            self._add_value(document.pointer + pointer_to(scalar.path), written, own, place, options)

    def _in_json(self, text: str) -> _Spelling:
        body, kind = (text[:-1], "string") if text.startswith('"') else (text, "bare")
        return _Spelling(body, end_tokens(self._plan.vocabulary, kind))

    def _in_members(self, text: str, syntax: MemberSyntax, is_nested: bool) -> tuple[str, _Spelling]:
        """What leads up to a JSON scalar, and its own spelling."""
        value = read_json(text)
        lead, body, end = (syntax.nested if is_nested else syntax.scalars).scalar(value)
        if not is_nested:
            lead, end = syntax.assign(type_of(value)) + lead, end + syntax.terminator
        if (token := self._plan.markers.tokens.get(end[:1])) is not None:
            return lead, _Spelling(body, np.array([token]))
        return lead, _Spelling(body, end_tokens(self._plan.vocabulary, end[:1] or "word"))

    def _add_value(
        self,
        pointer: str,
        written: str,
        own: _Spelling,
        start: int,
        options: dict[str, tuple[str, _Spelling]],
    ) -> None:
        """`start` is in the reply's bytes. `options` has the name and the spelling of each one's text."""
        first = bisect_right(self._starts, start) - 1
        lead = self._data[self._starts[first] : start]
        branches = {text: self._option(first, lead, spelling) for text, (_, spelling) in options.items()}
        too_many = len(self.branches) + len(branches) > _MAX_BRANCHES
        if too_many or any(len(one.tokens) >= self._room for one in branches.values()):
            branches = {}
        numbers = {
            text: (options[text][0], len(self.branches) + index) for index, text in enumerate(branches)
        }
        self.branches += branches.values()
        probes = self.branches[0].probes
        known = len(probes)
        if not branches:
            end = start + len(_bytes(own.text))
            last = bisect_left(self._starts, end)
            wanted = _probes(self._tokens, first, last)
            if self._starts[last] == end and last < self._room:  # or the last token ends it too
                wanted.append(Probe(last, own.enders))
            # A token that ends one value and begins the next counts for the first.
            taken = probes[-1].position if probes else -1
            probes += [one for one in wanted if one.position > taken]
        self._values.append(_AnswerValue(pointer, written, slice(known, len(probes)), numbers))

    def _option(self, first: int, lead: bytes, spelling: _Spelling) -> Branch:
        text = SYMBOL.split(spelling.text)[0]
        plain = self._plan.vocabulary.encode_exact(lead + text.encode())
        tokens = self._tokens[:first] + plain + self._plan.encode(spelling.text[len(text) :])
        return Branch(tokens, [*_probes(tokens, first, len(tokens)), Probe(len(tokens), spelling.enders)])


def _bytes(text: str) -> bytes:
    """It may hold the symbols of special tokens."""
    return text.encode(errors="surrogatepass")


def _scalars(outline: SchemaOutline, text: str) -> list[Scalar]:
    cursor = JsonCursor(outline)
    cursor.feed(text)
    cursor.finish()
    return cursor.scalars


def _probes(tokens: list[int], first: int, end: int) -> list[Probe]:
    return [Probe(position, np.array([tokens[position]])) for position in range(first, end)]


def end_tokens(vocabulary: Vocabulary, kind: str) -> IntArray:
    """`kind` is a key of `_ENDS`, or else the one character that follows a value."""
    known = _END_TOKENS.setdefault(vocabulary, {})
    if kind not in known:
        pattern = _ENDS.get(kind) or re.compile(re.escape(kind.encode()))
        tokens = [token for token, piece in enumerate(vocabulary.token_bytes) if pattern.match(piece)]
        may_end = kind in _ENDS and kind != "string"
        known[kind] = np.array([*tokens, *(vocabulary.end_tokens if may_end else ())], np.int64)
    return known[kind]


def _normalised(logprobs: dict[str, float]) -> dict[str, float] | None:
    if not logprobs:
        return None
    best = max(logprobs.values())
    weights = {name: math.exp(logprob - best) for name, logprob in logprobs.items()}
    return {name: weight / math.fsum(weights.values()) for name, weight in weights.items()}
