"""Follow a grammar in the isolation worker, where a crash or a runaway harms nobody. No torch.

Any worker may get any step, and may be killed, so a step names all that it depends on. A worker keeps what it
has built, and asks for what it lacks: the vocabulary, the grammar, or the tokens of some forced text. So its
masks and forced tokens are exactly those of a matcher in this process.
"""

import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

import llguidance

from hfclient.isolation import isolated
from hfclient.structured.grammar.lark import NO_FORCING
from hfclient.structured.grammar.measures import FORCED_TEXT
from local_backend.constraints import native

_STEP_SECONDS = 5  # of CPU, in which a fresh worker must also compile the grammar and catch up
_KEPT_VOCABULARIES, _KEPT_GRAMMARS, _KEPT_REPLIES = 2, 4, 32

_K = TypeVar("_K")
_V = TypeVar("_V")


class WorkerStep(NamedTuple):
    """What may come next. With neither `forced` nor `bitmask`, the reply is over."""

    forced: list[int]
    bitmask: bytes | None
    is_accepting: bool
    mask_seconds: float


class _Missing(NamedTuple):
    """What the worker needs before it can answer."""

    what: Literal["vocabulary", "lark", "encodings"]
    texts: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class _Query:
    """One step of one reply. The large fields are sent only when they are asked for."""

    vocabulary_id: str
    grammar_id: str
    reply_id: str
    tokens: list[int]
    subject: str
    is_final: bool
    """Only `is_accepting` is wanted, and the tokens may not fit the grammar."""
    vocabulary: tuple[list[bytes], Collection[int]] | None = None
    lark: str | None = None
    encodings: dict[bytes, list[int]] = field(default_factory=dict)


@dataclass
class WorkerVocabulary:
    """What a worker may ask about a model's tokens."""

    token_bytes: list[bytes]
    end_tokens: Collection[int]
    encode: Callable[[bytes], list[int]]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class WorkerGrammar:
    """A grammar whose steps are computed in a worker. Each blocks, without the GIL."""

    def __init__(self, vocabulary: WorkerVocabulary, lark: str) -> None:
        self._vocabulary, self._lark = vocabulary, lark
        self._id = uuid.uuid4().hex

    def check(self, subject: str) -> None:
        """Raise unless a worker can compile the grammar and take its first step."""
        self.step("", [], subject)

    def step(self, reply_id: str, tokens: list[int], subject: str, *, is_final: bool = False) -> WorkerStep:
        """`tokens` is the whole reply so far. It only grows, for any one `reply_id`."""
        vocabulary = self._vocabulary
        query = _Query(vocabulary.id, self._id, reply_id, tokens, subject, is_final)
        while isinstance(
            answer := isolated(_answer, query, subject=subject, seconds=_STEP_SECONDS), _Missing
        ):
            if answer.what == "vocabulary":
                query = replace(query, vocabulary=(vocabulary.token_bytes, vocabulary.end_tokens))
            if answer.what != "encodings":
                query = replace(query, lark=self._lark)
            query.encodings.update({text: vocabulary.encode(text) for text in answer.texts})
        return answer


# The rest runs in the worker, one call at a time.


@dataclass
class _KeptGrammar:
    """A compiled grammar, and for each recent reply its matcher and how many tokens that has consumed."""

    lark: str
    initial: llguidance.LLMatcher
    replies: dict[str, tuple[llguidance.LLMatcher, int]] = field(default_factory=dict)


class _KeptVocabulary:
    """A tokenizer that encodes only what the caller has encoded for it, and notes the rest."""

    def __init__(self, token_bytes: list[bytes], end_tokens: Collection[int]) -> None:
        self.encodings: dict[bytes, list[int]] = {}
        self.unknown: set[bytes] = set()
        self.tokenizer = native.new_tokenizer(token_bytes, end_tokens, self._encode)
        self.grammars: dict[str, _KeptGrammar] = {}

    def _encode(self, text: bytes) -> list[int]:
        if text not in self.encodings:
            self.unknown.add(text)
        return self.encodings.get(text, [])


_vocabularies: dict[str, _KeptVocabulary] = {}


def _answer(query: _Query) -> WorkerStep | _Missing:
    if (vocabulary := _vocabularies.get(query.vocabulary_id)) is None:
        if query.vocabulary is None:
            return _Missing("vocabulary")
        vocabulary = _KeptVocabulary(*query.vocabulary)
    _keep(_vocabularies, query.vocabulary_id, vocabulary, _KEPT_VOCABULARIES)

    # It is put back only after a good step: copies share a lexer, which a failure leaves unusable.
    if (grammar := vocabulary.grammars.pop(query.grammar_id, None)) is not None:
        answer, problem = _advance(vocabulary, grammar, query)
        if not problem:
            return answer
        query = replace(query, lark=grammar.lark)  # other replies may have filled the lexer
        del grammar
    if query.lark is None:
        return _Missing("lark")
    answer, problem = _advance(vocabulary, _compile(vocabulary.tokenizer, query.lark, query.subject), query)
    if problem and not (query.is_final and native.is_mismatch(problem)):
        raise native.step_error(problem, query.subject)
    return answer


def _compile(tokenizer: llguidance.LLTokenizer, lark: str, subject: str) -> _KeptGrammar:
    matcher = native.new_matcher(tokenizer, lark, native.LITTLE_FUEL)
    if native.needs_more_fuel(matcher):
        matcher = native.new_matcher(tokenizer, lark, native.FULL_FUEL)
    if matcher.is_error():
        raise native.compile_error(matcher.get_error(), subject)
    return _KeptGrammar(lark, matcher)


def _advance(
    vocabulary: _KeptVocabulary, grammar: _KeptGrammar, query: _Query
) -> tuple[WorkerStep | _Missing, str]:
    """Also returns llguidance's error, if there is one."""
    vocabulary.encodings, vocabulary.unknown = query.encodings, set()
    matcher, consumed = grammar.replies.get(query.reply_id) or (grammar.initial.deep_copy(), 0)
    if tokens := query.tokens[consumed:]:
        matcher.consume_tokens(tokens)
    forced, bitmask, seconds = [], None, 0.0
    if not query.is_final and not matcher.is_stopped():
        if not grammar.lark.startswith(NO_FORCING):
            FORCED_TEXT.check(len(matcher.compute_ff_bytes().decode(errors="ignore")), query.subject)
            forced = matcher.compute_ff_tokens()
        if not forced and not vocabulary.unknown:
            started = time.thread_time()
            bitmask = matcher.compute_bitmask()
            seconds = time.thread_time() - started
    answer = WorkerStep(forced, bitmask, matcher.is_accepting(), seconds)
    if matcher.is_error():
        return answer, matcher.get_error()
    _keep(grammar.replies, query.reply_id, (matcher, len(query.tokens)), _KEPT_REPLIES)
    _keep(vocabulary.grammars, query.grammar_id, grammar, _KEPT_GRAMMARS)
    return (_Missing("encodings", tuple(vocabulary.unknown)) if vocabulary.unknown else answer), ""


def _keep(recent: dict[_K, _V], key: _K, value: _V, most: int) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]
