"""Search a grammar for a way to end a text, byte by byte and with no model. Pure, and without torch."""

import functools
import string
from collections import Counter

import llguidance

from local_backend.constraints import native

_MAX_PROBES = 10_000  # about a quarter of a second
_MAX_VISITS = 200
_CLOSERS = b")]}"
_FIRST = (
    _CLOSERS.decode() + '"' + string.digits + string.ascii_letters + string.punctuation + " \n"
).encode()
_PREFERRED = list(dict.fromkeys([*_FIRST, *range(255)]))


def find_ending(lark: str, text: str) -> str | None:
    """A short text that makes `text` complete; `None` if the search finds none.

    llguidance does not show its states, so the set of allowed bytes stands for one. The search prefers a
    byte that ends the text, then one that closes a bracket, and then one that leads somewhere new.
    """
    matcher = _initial(lark).deep_copy()
    matcher.consume_tokens(list(text.encode()))
    ending, visits = bytearray(), Counter[bytes]()

    def rank(byte: int) -> tuple[bool, int]:
        matcher.consume_token(byte)
        is_open = not matcher.is_accepting()
        seen = visits[matcher.compute_bitmask()] if is_open else 0
        matcher.rollback(1)
        return is_open, -1 if byte in _CLOSERS and seen < _MAX_VISITS else seen

    probes = 0
    while probes < _MAX_PROBES:
        if forced := matcher.compute_ff_bytes():
            matcher.consume_tokens(list(forced))
            ending += forced
        if matcher.is_accepting() and not matcher.is_error():
            return ending.decode()
        visits[matcher.compute_bitmask()] += 1
        if not (allowed := _allowed(matcher)):
            break
        allowed = [byte for byte in allowed if byte in _FIRST] or allowed
        probes += len(allowed)
        ending.append(min(allowed, key=rank))
        matcher.consume_token(ending[-1])
    if matcher.is_error():
        _initial.cache_clear()  # copies share a lexer, which a failure leaves unusable
    return None


def first_string(lark: str, subject: str) -> str | None:
    """A JSON string of a grammar that has finitely many; `None` if it has none."""
    matcher = native.new_matcher(_byte_tokenizer(), lark)
    found = bytearray()
    while not matcher.is_accepting() and (allowed := _allowed(matcher)):
        found.append(allowed[0] if ord('"') not in allowed else ord('"'))
        matcher.consume_token(found[-1])
    if matcher.is_error() and "NoExtension" not in matcher.get_error():
        raise native.step_error(matcher.get_error(), subject)
    return None if matcher.is_error() or not found else found.decode()


def _allowed(matcher: llguidance.LLMatcher) -> list[int]:
    mask = matcher.compute_logit_bias()
    return [] if matcher.is_error() else [byte for byte in _PREFERRED if mask[byte]]


@functools.lru_cache(maxsize=16)
def _initial(lark: str) -> llguidance.LLMatcher:
    return native.new_matcher(_byte_tokenizer(), lark)


@functools.cache
def _byte_tokenizer() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")
