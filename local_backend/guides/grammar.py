"""Compile schemas, patterns, choices and grammars for llguidance."""

import functools
import json

import llguidance

from hfclient.errors import BadRequest, Unsupported
from hfclient.structured.grammar.compiler import compile_schema
from hfclient.structured.grammar.gbnf import normalise
from hfclient.structured.regex.translation import alternation, translate
from hfclient.types.constraints import Choice, Compiled, Grammar, JsonSchema
from local_backend.guides.matching import GrammarSteering
from local_backend.text.vocabulary import Vocabulary

# Above llguidance's defaults, which real schemas with thousands of keys or constants pass.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=10_000, initial_lexer_fuel=10_000_000, step_lexer_fuel=1_000_000, verbose_errors=False
)


class _TokenTable:
    """Our vocabulary in the shape that llguidance reads. Its own reader adds spaces under SentencePiece."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens = [piece or f"<[{token}]>".encode() for token, piece in enumerate(vocabulary.pieces)]
        self.special_token_ids = [token for token, piece in enumerate(vocabulary.pieces) if not piece]

    def __call__(self, data: bytes) -> list[int]:
        return self._vocabulary.spell(data)


class Grammars:
    """Compiles constraints for one vocabulary, and remembers the recent ones."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._size = len(vocabulary)
        self.tokenizer = None
        if vocabulary.end_tokens:
            table = llguidance.TokenizerWrapper(_TokenTable(vocabulary))
            self.tokenizer = llguidance.LLTokenizer(table, eos_token=sorted(vocabulary.end_tokens))
        self._compile = functools.lru_cache(maxsize=64)(functools.partial(compile_matcher, self.tokenizer))

    def steering(self, constraint: Compiled) -> tuple[GrammarSteering, list[str]]:
        """A fresh steering, and the keywords that it does not enforce."""
        if isinstance(constraint, JsonSchema):
            matcher, unenforced = self._compile(json.dumps(constraint.schema), "schema")
        elif isinstance(constraint, Grammar):
            source = constraint.source if constraint.is_lark else normalise(constraint.source)
            matcher, unenforced = self._compile(source, "grammar")
        else:
            pattern = (
                alternation(constraint.options) if isinstance(constraint, Choice) else constraint.pattern
            )
            matcher, unenforced = self._compile(pattern, "regex")
        return GrammarSteering(matcher, self._size, constraint), list(unenforced)


def compile_matcher(
    tokenizer: llguidance.LLTokenizer | None, source: str, kind: str, *, close_objects: bool = True
) -> tuple[llguidance.LLMatcher, list[str]]:
    if tokenizer is None:
        raise Unsupported(
            "A constraint needs an end token.", hint="Set eos_token_id in the model's generation config."
        )
    try:
        if kind == "schema":
            grammar, unenforced = compile_schema(json.loads(source), close_objects=close_objects)
        elif kind == "grammar":
            grammar, unenforced = llguidance.grammar_from("grammar", source), []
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
            f"The response_format cannot be made a grammar: {problem[:500]}.", hint="Simplify it.", status=400
        )
    return matcher, unenforced
