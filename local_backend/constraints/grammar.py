"""Compile schemas, patterns, choices and grammars for llguidance, and follow them token by token."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator

import llguidance
import numpy as np

from hfclient.errors import BadRequest, ServerError, Unsupported
from hfclient.structured.grammar.compiler import compile_schema
from hfclient.structured.grammar.gbnf import parse
from hfclient.structured.grammar.gbnf.lark import to_lark
from hfclient.structured.grammar.gbnf.syntax import TokenReference
from hfclient.structured.regex.translation import alternation, translate
from hfclient.types.constraints import Choice, Compiled, Grammar, JsonSchema
from local_backend.constraints.base import ConstraintFactory, ForcedTokens, TokenConstraint, TokenMask
from local_backend.tensors import Bitmask, BoolMask
from local_backend.tokenizer.vocabulary import Vocabulary

# Above llguidance's defaults, which real schemas with thousands of keys or constants pass, as does
# GBNF that is matched a character at a time.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=10_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=1_000_000,
    verbose_errors=False,
)
# llguidance cannot roll back these options, or a token that was matched by its id.
_NOT_REWINDABLE = re.compile(r"\b(stop|max_tokens|suffix)\s*=|<\[")
_SUBJECT = "The response_format"


class _TokenizerAdapter:
    """Our vocabulary in the shape that llguidance reads. Its own reader adds spaces under SentencePiece."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens = [piece or f"<[{token}]>".encode() for token, piece in enumerate(vocabulary.token_bytes)]
        self.special_token_ids = [token for token, piece in enumerate(vocabulary.token_bytes) if not piece]

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.encode_exact(data)


class MatcherCache:
    """Compiles constraints for one vocabulary, and keeps the most recent matchers."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._gbnf_to_lark = functools.lru_cache(maxsize=64)(functools.partial(_gbnf_to_lark, vocabulary))
        self.tokenizer = None
        if vocabulary.end_tokens:
            table = llguidance.TokenizerWrapper(_TokenizerAdapter(vocabulary))
            self.tokenizer = llguidance.LLTokenizer(table, eos_token=sorted(vocabulary.end_tokens))
        self._compile = functools.lru_cache(maxsize=64)(functools.partial(compile_matcher, self.tokenizer))

    def compile(self, constraint: Compiled, subject: str = _SUBJECT) -> tuple[ConstraintFactory, list[str]]:
        """Also returns the keywords that are not enforced. An error calls the constraint `subject`."""
        if isinstance(constraint, JsonSchema):
            kind, source = "schema", json.dumps(constraint.schema)
        elif isinstance(constraint, Grammar):
            constraint = self._as_lark(constraint)
            kind, source = "grammar", constraint.source
        elif isinstance(constraint, Choice):
            kind, source = "regex", alternation(constraint.options)
        else:
            kind, source = "regex", constraint.pattern
        matcher, unenforced = self._compile(source, kind, subject)
        factory = functools.partial(GrammarConstraint, matcher, len(self._vocabulary), constraint)
        return factory, list(unenforced)

    def is_complete(self, grammar: Grammar, text: str) -> bool:
        matcher = self._compile(self._as_lark(grammar).source, "grammar", _SUBJECT)[0].deep_copy()
        return matcher.consume_tokens(self._vocabulary.encode_exact(text.encode())) and matcher.is_accepting()

    def _as_lark(self, grammar: Grammar) -> Grammar:
        return grammar if grammar.is_lark else Grammar(self._gbnf_to_lark(grammar.source))


def _gbnf_to_lark(vocabulary: Vocabulary, source: str) -> str:
    return to_lark(parse(source), functools.partial(_token_ids, vocabulary))


def _token_ids(vocabulary: Vocabulary, token: TokenReference) -> set[int]:
    """Never an end token, which may come only where the grammar is complete."""
    if token.ids is None:
        named = set(tokens) if len(tokens := vocabulary.encode_continuation(token.source)) == 1 else set()
    else:
        named = {one for low, high in token.ids for one in range(low, min(high + 1, len(vocabulary)))}
    if not named:
        raise BadRequest(
            f"The grammar refers to {token.source}, which is not one token of this model.",
            hint="Put text in quotes.",
            status=400,
        )
    if ids := (set(range(len(vocabulary))) - named if token.negated else named) - vocabulary.end_tokens:
        return ids
    raise BadRequest(
        f"The grammar's {token.source} allows no token but the one that ends the answer.",
        hint="Leave it out: the answer ends where the grammar does.",
        status=400,
    )


def compile_matcher(
    tokenizer: llguidance.LLTokenizer | None,
    source: str,
    kind: str,
    subject: str = _SUBJECT,
    *,
    close_objects: bool = True,
) -> tuple[llguidance.LLMatcher, list[str]]:
    if tokenizer is None:
        raise Unsupported(
            "A constraint needs an end token.", hint="Set eos_token_id in the model's generation config."
        )
    try:
        if kind == "schema":
            grammar, unenforced = compile_schema(json.loads(source), close_objects=close_objects)
        elif kind == "grammar":
            grammar, unenforced = llguidance.LLMatcher.grammar_from_lark(source), []
        else:
            expression, exact = translate(source)
            grammar = llguidance.LLMatcher.grammar_from_regex(expression)
            unenforced = [] if exact else ["pattern"]
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        problem = matcher.get_error()
    except ValueError as error:
        problem = str(error)
    if problem:
        raise BadRequest(
            f"{subject} cannot be made a grammar: {problem[:500]}.", hint="Simplify it.", status=400
        )
    return matcher, unenforced


class GrammarConstraint(TokenConstraint):
    """Follows a copy of a compiled matcher, which gives the forced tokens and the masks."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int, constraint: Compiled) -> None:
        self._initial, self._matcher = matcher, matcher.deep_copy()
        self._accepted: list[int] = []
        self.vocab_size = vocab_size
        self.is_json = isinstance(constraint, JsonSchema)
        self.can_rewind = not (isinstance(constraint, Grammar) and _NOT_REWINDABLE.search(constraint.source))
        self._num_drafts = 0

    def next_step(self) -> ForcedTokens | TokenMask | None:
        if self._matcher.is_stopped():
            self._raise_if_failed()
            return None
        return ForcedTokens(forced) if (forced := self._matcher.compute_ff_tokens()) else _LazyMask(self)

    def accept_token(self, token: int) -> None:
        self._accepted.append(token)
        self._matcher.consume_token(token)  # a failure is kept, and `next_step` reports it

    def bitmask(self) -> Bitmask:
        words = self._matcher.compute_bitmask()
        if self._num_drafts and self._matcher.is_error():  # not an error unless the draft is accepted
            return np.zeros(-(-self.vocab_size // 8), np.uint8)
        self._raise_if_failed()
        return np.frombuffer(words, np.uint8, -(-self.vocab_size // 8))

    @contextlib.contextmanager
    def lookahead(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._num_drafts and not self._matcher.rollback(self._num_drafts):
                # A failed matcher cannot roll back, so it is rebuilt from the accepted tokens.
                self._matcher, self.can_rewind = self._initial.deep_copy(), False
                self._matcher.consume_tokens(self._accepted)
            self._num_drafts = 0

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def accept_draft(self, token: int) -> list[int] | None:
        taken, tokens = [], [token]
        while tokens:
            taken += tokens
            self._num_drafts += len(tokens)
            if not self._matcher.consume_tokens(tokens) or self._matcher.is_stopped():
                return None
            tokens = self._matcher.compute_ff_tokens()
        return taken[1:]

    def forced_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error()[:500]
            if "NoExtension" in problem:
                problem = "it needs a character that this model has no tokens for"
            raise ServerError(f"The grammar could not go on: {problem}.", hint="Simplify it.", status=500)


class _LazyMask(TokenMask):
    """A grammar's mask, computed on first use: on a GPU, that is while the model runs."""

    def __init__(self, constraint: GrammarConstraint) -> None:
        self._constraint = constraint

    @functools.cached_property
    def bitmask(self) -> Bitmask:
        return self._constraint.bitmask()

    @functools.cached_property
    def allowed(self) -> BoolMask:  # type: ignore[override]
        return np.unpackbits(self.bitmask, count=self._constraint.vocab_size, bitorder="little").view(bool)
