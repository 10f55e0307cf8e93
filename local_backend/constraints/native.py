"""Make llguidance's tokenizers and matchers, and turn their failures into our errors. No torch."""

import functools
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future

import llguidance

from hfclient.errors import BadRequest, HFClientError
from hfclient.forks import fork_safe_lock
from hfclient.limits import Limit

_LESS_AMBIGUOUS = "Make the grammar less ambiguous, and write a repeat with `*` or left recursion."
_SIMPLER_PATTERN = "Simplify its patterns: a long count after an open repeat, as in `.*a.{500}`, is costly."
# Above llguidance's defaults, which real schemas with thousands of keys or constants pass, as does
# GBNF that is matched a character at a time.
ROW_ITEMS = Limit(10_000, "ways to go on from one place", _LESS_AMBIGUOUS)
STEP_ITEMS = Limit(1_000_000, "parser items for one token", _LESS_AMBIGUOUS)
STEP_FUEL = Limit(1_000_000, "lexer operations for one token", _SIMPLER_PATTERN)
LEXER_STATES = Limit(250_000, "lexer states", _SIMPLER_PATTERN)
_LIMIT_OF_PROBLEM = {
    "Current row has": ROW_ITEMS,
    "Too many items": STEP_ITEMS,
    "too many expressions": STEP_FUEL,
    "too many states": LEXER_STATES,
}

# What compiling leaves of its fuel goes to the text that is forced at the start, so most grammars get little.
LITTLE_FUEL, FULL_FUEL = 1_000_000, 10_000_000

_MAX_STACK_MB = 128  # for `costs.COMPILED_DEPTH` levels
_KEPT_ENCODINGS, _SHORT_BYTES = 4096, 128
_STACK_SIZE_LOCK = fork_safe_lock()


class _TokenizerAdapter:
    """Our vocabulary in the shape that llguidance reads. Its own reader adds spaces under SentencePiece."""

    bos_token_id = None

    def __init__(self, token_bytes: list[bytes], eos: int, encode: Callable[[bytes], list[int]]) -> None:
        self._encode = encode
        self.eos_token_id = eos
        self.tokens = [piece or f"<[{token}]>".encode() for token, piece in enumerate(token_bytes)]
        self.special_token_ids = [token for token, piece in enumerate(token_bytes) if not piece]

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


def with_cache(encode: Callable[[bytes], list[int]]) -> Callable[[bytes], list[int]]:
    """llguidance has forced text encoded whenever it meets it, and a schema's keys recur in every reply.

    Not for a worker, whose first answer for a text is that it has no tokens yet.
    """
    cached = functools.lru_cache(_KEPT_ENCODINGS)(encode)
    return lambda data: cached(data) if len(data) <= _SHORT_BYTES else encode(data)


def new_tokenizer(
    token_bytes: list[bytes], end_tokens: Collection[int], encode: Callable[[bytes], list[int]]
) -> llguidance.LLTokenizer:
    table = llguidance.TokenizerWrapper(_TokenizerAdapter(token_bytes, min(end_tokens), encode))
    return llguidance.LLTokenizer(table, eos_token=sorted(end_tokens))


def new_matcher(
    tokenizer: llguidance.LLTokenizer, lark: str, fuel: int = FULL_FUEL, *, short_steps: bool = False
) -> llguidance.LLMatcher:
    """With `short_steps`, it fails early on a step that is too long for the engine's thread."""
    limits = llguidance.LLParserLimits(
        max_items_in_row=2_500 if short_steps else ROW_ITEMS.maximum,
        step_max_items=30_000 if short_steps else STEP_ITEMS.maximum,  # the time can grow as its square
        initial_lexer_fuel=fuel,
        step_lexer_fuel=STEP_FUEL.maximum,
        max_lexer_states=LEXER_STATES.maximum,
        verbose_errors=False,
    )
    result = Future[llguidance.LLMatcher]()

    def build() -> None:
        try:
            result.set_result(llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=limits))
        except BaseException as error:
            result.set_exception(error)

    # The compiler recurses, and the caller's stack may be small. Python sets a stack's size only globally.
    levels = lark.count("\n") + lark.count("(") + lark.count("[")
    megabytes = min(8 + levels // 150, _MAX_STACK_MB)
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(megabytes << 20)
        try:
            threading.Thread(target=build, name="hfclient-grammar", daemon=True).start()
        except RuntimeError as error:  # there is no room for the stack
            raise MemoryError from error
        finally:
            threading.stack_size(usual)
    return result.result()


def needs_more_fuel(matcher: llguidance.LLMatcher) -> bool:
    problem = matcher.get_error()
    return "fuel" in problem or "initial lexer configuration" in problem


def is_mismatch(problem: str) -> bool:
    """Whether the matcher failed only because it was given a token that the grammar does not allow."""
    return "satisfy the grammar" in problem or "parser stopped" in problem


def compile_error(problem: str, subject: str) -> BadRequest:
    return BadRequest(
        f"{subject} cannot be made a grammar: {_abridged(problem)}.", hint="Simplify it.", status=400
    )


def _abridged(problem: str) -> str:
    return problem.partition("\n<")[0][:500]  # a backtrace or the parser's state may follow


def step_error(problem: str, subject: str) -> HFClientError:
    for words, limit in _LIMIT_OF_PROBLEM.items():
        if words in problem:
            return limit.error(subject)
    if "NoExtension" in problem:
        problem = "it needs a character that this model has no tokens for"
    return BadRequest(f"The grammar could not go on: {_abridged(problem)}.", hint="Simplify it.", status=400)
