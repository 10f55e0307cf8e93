"""Markers, such as reasoning tags and tool call delimiters, which may hold text and special tokens.

So that one string can hold both, a special token is written as a symbol: a lone surrogate. No decoded text
holds one, so a reply that only spells the token's name is not mistaken for the token.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from hfclient.structured.grammar.notation import SYMBOL as SYMBOL
from local_backend.tokenizer.vocabulary import Vocabulary


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


def common_prefix(texts: Iterable[Sequence[str]]) -> str:
    """Each text is a string, or a list of the pieces that must stay whole."""
    agreed = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return "".join(column[0] for column in agreed)


class MarkerTable:
    """The symbols of the special tokens that `markers` name, and lookups of tokens near a marker."""

    def __init__(
        self, vocabulary: Vocabulary, special_tokens: Mapping[str, int], markers: Iterable[str]
    ) -> None:
        self.vocabulary = vocabulary
        named = sorted(set(any_of(special_tokens).findall("\n".join(markers))))
        self._by_name = {name: chr(0xD800 + number) for number, name in enumerate(named)}
        self._names = any_of(named)
        self.tokens = {symbol: special_tokens[name] for name, symbol in self._by_name.items()}
        self.symbols = {token: symbol for symbol, token in self.tokens.items()}
        self.tokens_starting_with = functools.lru_cache(maxsize=256)(self._tokens_starting_with)
        self.straddling_tokens = functools.lru_cache(maxsize=64)(self._straddling_tokens)

    def to_symbols(self, text: str) -> str:
        """A template's text, with symbols for the names of special tokens."""
        return self._names.sub(lambda name: self._by_name[name[0]], text)

    def encode(self, text: str) -> list[int]:
        tokens: list[int] = []
        for part in filter(None, SYMBOL.split(text)):
            is_symbol = part in self.tokens
            tokens += [self.tokens[part]] if is_symbol else self.vocabulary.encode_exact(part.encode())
        return tokens

    def decode(self, tokens: Iterable[int]) -> str:
        parts = []
        for are_symbols, run in itertools.groupby(tokens, self.symbols.__contains__):
            if are_symbols:
                parts += [self.symbols[token] for token in run]
            else:
                parts.append(
                    b"".join(self.vocabulary.token_bytes[token] for token in run).decode(errors="replace")
                )
        return "".join(parts)

    def single_token(self, data: bytes) -> int | None:
        """The token for exactly these bytes."""
        tokens = self.vocabulary.encode_exact(data)
        return tokens[0] if tokens and self.vocabulary.token_bytes[tokens[0]] == data else None

    def _tokens_starting_with(self, text: str) -> list[tuple[int, str]]:
        """The tokens that begin with `text`, each with what it has beyond that."""
        if SYMBOL.search(text):
            return [(self.tokens[text], "")] if text in self.tokens else []
        start = text.encode()
        return [
            (token, piece[len(start) :].decode(errors="replace"))
            for token, piece in enumerate(self.vocabulary.token_bytes)
            if piece.startswith(start)
        ]

    def _straddling_tokens(self, followers: tuple[str, ...]) -> list[tuple[int, int]]:
        """The tokens that go on from a `}` into one of `followers`, each with the token that ends at it."""
        starts = [SYMBOL.split(follower)[0].encode() for follower in followers]
        return [
            (token, stem)
            for token, piece in enumerate(self.vocabulary.token_bytes)
            if b"}" in piece
            for end in range(1, len(piece))
            if piece[end - 1] == ord("}")
            and any(start.startswith(piece[end:]) for start in starts)
            and (stem := self.single_token(piece[:end])) is not None
        ]
