"""Texts and pairs as an encoder's tokens, cut or refused where they are too long.

Any thread may call it. transformers' tokenizers keep their truncation as state, so here each text is
tokenized alone and bare, and then cut and framed with the special tokens. Of a long text, only as much is
tokenized as it takes to fill the context.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import normalizers

from hfclient.errors import BadRequest, ContextOverflow
from hfclient.isolation import check_stop
from local_backend.chat.length import PROMPT_CHARACTERS
from local_backend.loading.kinds import COUNTED_TOKENS

_COUNTED_CHARACTERS = 200_000  # up to this, an error gives the exact number of tokens
_CHARACTERS_PER_TOKEN = 6  # a first guess
_MARGIN = 256  # tokens; cutting a text can change those of its last word
_CHARACTERS_AT_ONCE, _TEXTS_AT_ONCE = 100_000, 256  # between looks at the deadline


class EncoderInput(NamedTuple):
    """One text or pair, with its special tokens."""

    ids: np.ndarray
    types: np.ndarray | None
    """`token_type_ids`, if the model takes them."""


class _Bare(NamedTuple):
    """A text's own tokens: all of them, or enough from the end that truncation keeps."""

    ids: list[int]
    is_whole: bool


class _SpecialTokens:
    """The special tokens round one text or two, as the tokenizer puts them round a sample."""

    def __init__(self, tokenizer: Any, *sample: str) -> None:
        encoded = tokenizer(*sample)
        self._has_types = "token_type_ids" in encoded
        self._pieces: list[tuple[int | None, list[int], int]] = []
        """Runs of a text's number or `None`, the special tokens, and their type."""
        ids = encoded["input_ids"]
        tokens = zip(encoded.sequence_ids(), encoded.get("token_type_ids", [0] * len(ids)), ids, strict=True)
        for (number, kind), run in itertools.groupby(tokens, lambda token: token[:2]):
            self._pieces.append((number, [token[2] for token in run] if number is None else [], kind))
        if [number for number, _, _ in self._pieces if number is not None] != list(range(len(sample))):
            raise ValueError("its tokenizer does not lay out texts one after the other.")
        self.size = sum(len(special) for _, special, _ in self._pieces)

    def fill(self, *texts: list[int]) -> EncoderInput:
        runs = [special if number is None else texts[number] for number, special, _ in self._pieces]
        ids = np.fromiter(itertools.chain(*runs), np.int32)
        if not self._has_types:
            return EncoderInput(ids, None)
        kinds = np.array([kind for _, _, kind in self._pieces], np.int8)
        return EncoderInput(ids, kinds.repeat(list(map(len, runs))))


class InputBuilder:
    """Builds the inputs of one model. `prompt` goes before each text, or before the query."""

    def __init__(
        self, tokenizer: Any, context_length: int, prompt: str, *, lowers_case: bool, takes_pairs: bool
    ) -> None:
        self._context_length, self._prompt = context_length, prompt
        self._backend = backend = tokenizer.backend_tokenizer
        if lowers_case:
            steps = [normalizers.Lowercase(), backend.normalizer]
            backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._single = _SpecialTokens(tokenizer, "a")
        self._pair = _SpecialTokens(tokenizer, "a", "a") if takes_pairs else self._single
        if context_length <= self._pair.size:
            raise ValueError(f"a context of {context_length} tokens leaves no room for text.")
        self._keeps_end = tokenizer.truncation_side == "left"
        self._special_ids = set(tokenizer.all_special_ids)
        backend.no_truncation()
        backend.no_padding()

    def prompt_length(self) -> int:
        """The tokens that the prompt takes at the start of an input, with the special ones before it."""
        if not self._prompt:
            return 0
        ids = self.count("")
        return len(ids) - 1 if ids[-1] in self._special_ids else len(ids)

    def count(self, text: str) -> list[int]:
        """All of a text's tokens, whether or not they fit."""
        _check_text(text, "The text")
        bare = self._read(self._prompt + text, COUNTED_TOKENS.maximum, "The text", COUNTED_TOKENS.maximum)
        COUNTED_TOKENS.check(len(bare.ids) + self._single.size, "The text")
        ids: list[int] = self._single.fill(bare.ids).ids.tolist()
        return ids

    def texts(self, texts: Sequence[str], *, truncate: bool) -> list[EncoderInput]:
        room, inputs = self._context_length - self._single.size, []
        for index, bare in enumerate(self._read_all(texts, self._prompt, room, "The text")):
            if len(bare.ids) > room and not truncate:
                subject = f"The text at index {index} has"
                raise self._overflow(subject, self._single.size, self._prompt + texts[index], bare)
            inputs.append(self._single.fill(self._cut(bare.ids, room)))
        return inputs

    def pairs(self, query: str, documents: Sequence[str], *, truncate: bool) -> list[EncoderInput]:
        room, inputs = self._context_length - self._pair.size, []
        _check_text(query, "The query")
        first = self._read(self._prompt + query, room, "The query", _COUNTED_CHARACTERS)
        # Enough of a document to tell whether it is the longer of the two.
        for index, second in enumerate(
            self._read_all(documents, "", max(room, len(first.ids)), "The document")
        ):
            sizes = len(first.ids), len(second.ids)
            if sum(sizes) > room:
                if not truncate:
                    subject = f"The query and the document at index {index} have"
                    others = self._pair.size + len(first.ids)
                    raise self._overflow(subject, others, documents[index], second, is_exact=first.is_whole)
                sizes = _longest_first(*sizes, room)
            inputs.append(self._pair.fill(self._cut(first.ids, sizes[0]), self._cut(second.ids, sizes[1])))
        return inputs

    def _read_all(self, texts: Sequence[str], prompt: str, needed: int, noun: str) -> Iterator[_Bare]:
        window = _CHARACTERS_PER_TOKEN * (needed + _MARGIN)
        step = max(1, min(_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE // window))
        for start in range(0, len(texts), step):
            chunk = texts[start : start + step]
            subjects = [f"{noun} at index {index}" for index in range(start, start + len(chunk))]
            for text, subject in zip(chunk, subjects, strict=True):
                _check_text(text, subject)
            chunk = [prompt + text for text in chunk]
            encoded = self._encode([self._cut(text, window) for text in chunk])
            for text, subject, ids in zip(chunk, subjects, encoded, strict=True):
                if len(text) <= window or len(ids) > needed + _MARGIN:
                    yield _Bare(ids, len(text) <= window)
                else:
                    yield self._read(text, needed, subject, 4 * window)

    def _read(self, text: str, needed: int, subject: str, window: int) -> _Bare:
        """Tokenize `window` characters, and then more, until they are the whole text or enough."""
        while True:
            (ids,) = self._encode([self._cut(text, window)])
            if len(text) <= window or len(ids) > needed + _MARGIN:
                return _Bare(ids, len(text) <= window)
            if window >= _COUNTED_CHARACTERS:  # so few tokens that all of it may have to be read
                PROMPT_CHARACTERS.check(len(text), subject)
            window *= 4

    def _encode(self, texts: list[str]) -> list[list[int]]:
        check_stop()
        return [one.ids for one in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _cut(self, items: Any, size: int) -> Any:
        """Characters or tokens."""
        return items[max(0, len(items) - size) :] if self._keeps_end else items[:size]

    def _overflow(
        self, subject: str, others: int, text: str, bare: _Bare, *, is_exact: bool = True
    ) -> ContextOverflow:
        if not bare.is_whole and len(text) <= _COUNTED_CHARACTERS:
            bare = _Bare(self._encode([text])[0], True)
        tokens = others + len(bare.ids)
        amount = tokens if is_exact and bare.is_whole else f"at least {tokens}"
        error = ContextOverflow(
            f"{subject} {amount} tokens, and the model takes {self._context_length}.",
            hint="Shorten or split it, or pass truncate=True to drop what does not fit.",
            status=400,
        )
        error.prompt_tokens, error.context_length = tokens, self._context_length
        return error


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The sizes that transformers cuts a pair to: the longer text gives way, until both have half."""
    if first > second:
        kept = min(second, room // 2)
        return room - kept, kept
    kept = min(first, room // 2)
    return kept, room - kept


def _check_text(text: str, subject: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRequest(
            f"{subject} holds half a surrogate pair, {text[error.start]!r}.", hint="Remove it.", status=400
        ) from None
