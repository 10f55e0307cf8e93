"""Compile schemas, patterns, choices and grammars for llguidance, and keep the most recent."""

import functools
import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import llguidance

from hfclient.errors import Unsupported
from hfclient.forks import fork_safe_lock
from hfclient.isolation import bounded, check_stop
from hfclient.structured.caching import cached
from hfclient.structured.grammar.arguments import ArgumentSyntax
from hfclient.structured.grammar.compiler import NO_SLOTS, Slots
from hfclient.structured.grammar.measures import CPU_SECONDS
from hfclient.types.constraints import Choice, Compiled, Grammar, JsonSchema, Regex
from local_backend.constraints import native, sources
from local_backend.constraints.base import ConstraintFactory
from local_backend.constraints.matcher import CompiledGrammar, GrammarConstraint
from local_backend.constraints.passages import BoundSchema
from local_backend.constraints.sources import GbnfTokens, LarkSource
from local_backend.constraints.worker import WorkerGrammar, WorkerVocabulary
from local_backend.loading import memory
from local_backend.tokenizer.vocabulary import Vocabulary

_T = TypeVar("_T")

_SUBJECT = "The response_format"
_KEPT_GRAMMARS = 64
_KEPT_SECONDS = 5.0  # llguidance does not say what a grammar holds, but it fills about 100 MB in a second
_RETIRED_SECONDS = 60.0  # then a grammar gets a fresh start in this process


class _BoundKey(NamedTuple):
    """A schema's JSON, and the Lark that defines its slots."""

    schema: str
    slots: Slots = NO_SLOTS
    definitions: str = ""
    syntax: ArgumentSyntax | None = None


class MatcherCache:
    """Compiles constraints for one vocabulary. Any thread may use it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._encode = native.with_cache(vocabulary.encode_exact)
        self._for_worker = WorkerVocabulary(vocabulary.token_bytes, vocabulary.end_tokens, self._encode)
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._tokenizer_lock = fork_safe_lock()
        self._kept: dict[object, CompiledGrammar] = {}
        self._lock = fork_safe_lock()

    @property
    def tokenizer(self) -> llguidance.LLTokenizer:
        """Built for the first constraint, since it costs as much as the model's own tokenizer."""
        with self._tokenizer_lock:
            if self._tokenizer is None:
                vocabulary = self._vocabulary
                self._tokenizer = native.new_tokenizer(
                    vocabulary.token_bytes, vocabulary.end_tokens, self._encode
                )
                memory.trim_heap()
            return self._tokenizer

    def compile(self, constraint: Compiled, subject: str = _SUBJECT) -> tuple[ConstraintFactory, list[str]]:
        """Also returns the keywords that are not enforced. An error calls the constraint `subject`."""
        grammar = self._look_up(constraint, subject)
        return functools.partial(GrammarConstraint, grammar), list(grammar.source.unenforced)

    def compile_bound(
        self, schema: BoundSchema, subject: str = _SUBJECT
    ) -> tuple[ConstraintFactory, list[str]]:
        """As `compile`, for a schema whose grammar may depend on the source."""
        key = _BoundKey(
            schema.schema, Slots(tuple(schema.slots), schema.unavailable), schema.lark, schema.syntax
        )
        if not schema.fillers:
            grammar = self._look_up(key, subject)
        else:  # it has quotes, and another request will hardly have the same source
            source = self._write(key, subject)
            if schema.placement != "here":
                source = source._replace(placement=schema.placement)
            grammar = self.build(source, subject, is_json=True)
        return functools.partial(GrammarConstraint, grammar), [*grammar.source.unenforced, *schema.unenforced]

    def source_of(self, constraint: Regex | Grammar) -> LarkSource:
        return self._look_up(constraint, _SUBJECT).source

    def is_complete(self, grammar: Grammar, text: str) -> bool:
        constraint = GrammarConstraint(self._look_up(grammar, _SUBJECT))
        for token in self._vocabulary.encode_exact(text.encode()):
            constraint.accept_token(token)
        return constraint.is_accepting()

    def _look_up(self, constraint: Compiled | _BoundKey, subject: str) -> CompiledGrammar:
        check_stop()  # a call may have thousands of tools
        key = _BoundKey(json.dumps(constraint.schema)) if isinstance(constraint, JsonSchema) else constraint
        grammar = self._kept.get(key)
        if grammar is None or time.monotonic() > grammar.retired_at + _RETIRED_SECONDS:
            source = self._write(key, subject)
            grammar = self.build(source, subject, is_json=isinstance(key, _BoundKey))
            self._make_room()
        with self._lock:
            self._kept.pop(key, None)
            self._kept[key] = grammar
        return grammar

    def _make_room(self) -> None:
        with self._lock:
            kept = self._kept
            while sum(grammar.cost for grammar in kept.values()) > _KEPT_SECONDS:
                del kept[max(kept, key=lambda key: kept[key].cost)]
            while len(kept) >= _KEPT_GRAMMARS:
                del kept[next(iter(kept))]

    def _write(self, constraint: _BoundKey | Regex | Choice | Grammar, subject: str) -> LarkSource:
        if isinstance(constraint, _BoundKey) and constraint.slots == NO_SLOTS and not constraint.syntax:
            return _bounded(sources.from_schema, constraint.schema, subject)
        if isinstance(constraint, _BoundKey):
            lark, placement, unenforced = _with_slots(
                constraint.schema, constraint.slots, constraint.syntax, subject
            )
            return LarkSource(f"{lark}\n{constraint.definitions}", placement, unenforced)
        if isinstance(constraint, Regex):
            return _bounded(sources.from_regex, constraint.pattern, subject)
        if isinstance(constraint, Choice):
            return sources.from_choice(constraint.options, subject)
        if constraint.is_lark:
            return _bounded(sources.from_lark, constraint.source, subject)
        tokens = GbnfTokens(len(self._vocabulary), self._vocabulary.end_tokens, {})
        from_gbnf = functools.partial(sources.from_gbnf, tokens=tokens)
        while isinstance(written := _bounded(from_gbnf, constraint.source, subject), set):
            tokens.encodings.update({name: self._vocabulary.encode_continuation(name) for name in written})
        return written

    def build(self, source: LarkSource, subject: str, *, is_json: bool) -> CompiledGrammar:
        if not self._vocabulary.end_tokens:
            raise Unsupported(
                "A constraint needs an end token.", hint="Set eos_token_id in the model's generation config."
            )
        in_worker, matcher = WorkerGrammar(self._for_worker, source.lark), None
        if source.placement != "here":
            in_worker.check(subject)
        tokenizer = None if source.placement == "worker" else self.tokenizer  # not part of a grammar's cost
        started = time.monotonic()
        if tokenizer is not None:
            matcher = _new_matcher(tokenizer, source, in_worker, subject)
        seconds = time.monotonic() - started
        return CompiledGrammar(source, matcher, in_worker, len(self._vocabulary), seconds, is_json=is_json)


def _new_matcher(
    tokenizer: llguidance.LLTokenizer, source: LarkSource, in_worker: WorkerGrammar, subject: str
) -> llguidance.LLMatcher:
    matcher = native.new_matcher(tokenizer, source.lark, native.LITTLE_FUEL, short_steps=True)
    if native.needs_more_fuel(matcher):
        in_worker.check(subject)
        matcher = native.new_matcher(tokenizer, source.lark, native.FULL_FUEL, short_steps=True)
    if matcher.is_error():
        raise native.compile_error(matcher.get_error(), subject)
    return matcher


@cached(8_000_000)
def _with_slots(schema: str, slots: Slots, syntax: ArgumentSyntax | None, subject: str) -> LarkSource:
    return _bounded(
        functools.partial(sources.from_schema_with_slots, slots=slots, syntax=syntax), schema, subject
    )


def _bounded(write: Callable[[Any, str], _T], text: str, subject: str) -> _T:
    try:
        return bounded(write, text, subject, subject=subject, seconds=CPU_SECONDS)
    except ValueError as error:
        raise native.compile_error(str(error), subject) from None
