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

from hfclient.structured.streaming.cursor import MAX_OPTIONS, JsonCursor, options_of
from hfclient.structured.streaming.json_text import pointer_to
from hfclient.types.constraints import Choice
from hfclient.types.evidence import Evidence
from local_backend.answers.plan import AnswerPlan
from local_backend.engine.scoring import Probe
from local_backend.tensors import IntArray
from local_backend.tokenizer.vocabulary import Vocabulary

_MAX_BRANCHES = 4 * MAX_OPTIONS  # for one reply
# How the token after a value begins. All but a string may also be followed by an end token.
_ENDS = {
    "string": re.compile(rb'"'),
    "bare": re.compile(rb"[\s,\]}]"),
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


class _Value(NamedTuple):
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
        pieces = [plan.vocabulary.token_bytes[token] for token in tokens]
        self._data = b"".join(pieces)
        self._starts = list(itertools.accumulate(map(len, pieces), initial=0))
        self._values: list[_Value] = []
        self.branches = [Branch(tokens, [])]
        places, end = [], len(self._data)
        for document in reversed(documents):  # reasoning comes first, and may hold the same text
            if document.text and (start := self._data.rfind(document.text.encode(), 0, end)) >= 0:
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
        text, request = document.text, self._plan.request
        if (schema := self._plan.schema_of(document.tool)) is None:
            labels = request.constraint.options if isinstance(request.constraint, Choice) else ()
            options = {label: label for label in labels} if len(labels) <= MAX_OPTIONS else {}
            self._add_value(
                document.pointer, text, start, options, "message" if request.task == "chat" else "phrase"
            )
            return
        cursor = JsonCursor(schema.outline)
        cursor.feed(text)
        cursor.finish()
        offset = 0
        for scalar in cursor.scalars:
            start, offset = start + len(text[offset : scalar.start].encode()), scalar.start
            pointer, written = document.pointer + pointer_to(scalar.path), text[scalar.start : scalar.end]
            self._add_value(pointer, written, start, options_of(scalar.shapes) or {}, None)

    def _add_value(
        self, pointer: str, written: str, start: int, options: dict[str, str], ends: str | None
    ) -> None:
        """`start` is in the reply's bytes. Without `ends`, the value is JSON."""
        first = bisect_right(self._starts, start) - 1
        lead = self._data[self._starts[first] : start]
        branches = {text: self._option(first, lead, text, ends) for text in options}
        too_many = len(self.branches) + len(branches) > _MAX_BRANCHES
        if too_many or any(len(one.tokens) >= self._room for one in branches.values()):
            branches = {}
        numbers = {text: (options[text], len(self.branches) + index) for index, text in enumerate(branches)}
        self.branches += branches.values()
        probes = self.branches[0].probes
        known = len(probes)
        if not branches:
            body, enders = self._split(written, ends)
            last = bisect_left(self._starts, start + len(body))
            wanted = _probes(self._tokens, first, last)
            if self._starts[last] == start + len(body) and last < self._room:  # or the last token ends it too
                wanted.append(Probe(last, enders))
            # A token that ends one value and begins the next counts for the first.
            taken = probes[-1].position if probes else -1
            probes += [one for one in wanted if one.position > taken]
        self._values.append(_Value(pointer, written, slice(known, len(probes)), numbers))

    def _option(self, first: int, lead: bytes, text: str, ends: str | None) -> Branch:
        body, enders = self._split(text, ends)
        tokens = self._tokens[:first] + self._plan.vocabulary.encode_exact(lead + body)
        return Branch(tokens, [*_probes(tokens, first, len(tokens)), Probe(len(tokens), enders)])

    def _split(self, text: str, ends: str | None) -> tuple[bytes, IntArray]:
        """A value without its closing quote, and the tokens that would end it."""
        if ends is None:
            text, ends = (text[:-1], "string") if text.startswith('"') else (text, "bare")
        return text.encode(), end_tokens(self._plan.vocabulary, ends)


def _probes(tokens: list[int], first: int, end: int) -> list[Probe]:
    return [Probe(position, np.array([tokens[position]])) for position in range(first, end)]


def end_tokens(vocabulary: Vocabulary, kind: str) -> IntArray:
    known = _END_TOKENS.setdefault(vocabulary, {})
    if kind not in known:
        tokens = [token for token, piece in enumerate(vocabulary.token_bytes) if _ENDS[kind].match(piece)]
        known[kind] = np.array([*tokens, *(() if kind == "string" else vocabulary.end_tokens)], np.int64)
    return known[kind]


def _normalised(logprobs: dict[str, float]) -> dict[str, float] | None:
    if not logprobs:
        return None
    best = max(logprobs.values())
    weights = {name: math.exp(logprob - best) for name, logprob in logprobs.items()}
    return {name: weight / math.fsum(weights.values()) for name, weight in weights.items()}
