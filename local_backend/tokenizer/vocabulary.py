"""What each token is, in bytes.

Everything that is generated goes through these bytes and never through the tokenizer's `decode`, which
trims spaces and breaks characters. So masks, forced text and streamed text cannot disagree.
"""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tokenizers

from hfclient.errors import BadRequest, Unsupported
from local_backend.tensors import BoolMask

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_TOKEN_BYTES = 64
_LONG_TEXT = 20_000


class Vocabulary:
    """Each token's bytes, and exact encoding, over a `tokenizers` or mistral-common tokenizer."""

    def __init__(self, tokenizer: Any, num_logits: int, end_tokens: Collection[int]) -> None:
        """The model may have more logits than the tokenizer has tokens. Those are never sampled."""
        self._encode: Callable[[str], list[int]]
        if hasattr(tokenizer, "backend_tokenizer"):
            backend = tokenizer.backend_tokenizer
            backend.no_padding()
            backend.no_truncation()
            self._encode = functools.partial(_encode_with_tokenizers, backend)
            token_bytes = _from_tokenizers(backend)
        elif hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
            inner = tokenizer.tokenizer.instruct_tokenizer.tokenizer
            self._encode = lambda text: inner.encode(text, bos=False, eos=False)
            token_bytes = _from_mistral(inner)
        else:
            raise Unsupported(
                f"{type(tokenizer).__name__} is not supported.", hint="Save the model with a tokenizer.json."
            )
        self.token_bytes = token_bytes[:num_logits]
        """Each token's bytes. Special tokens have none."""
        self.end_tokens = frozenset(token for token in end_tokens if 0 <= token < len(self.token_bytes))
        for token in self.end_tokens:
            self.token_bytes[token] = b""
        self.adds_space = self._join(self.encode("a")) == b" a"
        """Whether the tokenizer puts a space before a text, as SentencePiece does."""
        # Where a folder has no tokenizer, or another model's, transformers makes up one that loses text.
        if self._join(self.encode("a b c")) not in (b"a b c", b" a b c"):
            raise Unsupported(
                "The tokenizer does not give back the text that it is given.",
                hint="Check that the model's own tokenizer files are with it.",
            )

    def __len__(self) -> int:
        return len(self.token_bytes)

    def mask(self, tokens: Collection[int]) -> BoolMask:
        """True for these tokens only."""
        allowed = np.zeros(len(self), np.bool_)
        allowed[list(tokens)] = True
        return allowed

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own tokens, with none added. It may normalise the text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise BadRequest(
                f"The text holds half a surrogate pair, {text[error.start]!r}.",
                hint="Remove it.",
                status=400,
            ) from None
        return self._encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """`encode`, for text that follows other text, and so gets no space before it."""
        for prefix in "\n0." if self.adds_space else "":
            # The prefix takes the added space. It is usable unless it vanishes or merges with the text.
            head, tokens = self._encode(prefix), self.encode(prefix + text)
            if head and tokens[: len(head)] == head:
                return tokens[len(head) :]
        return self.encode(text)

    def encode_exact(self, data: bytes) -> list[int]:
        """Tokens for exactly these bytes: the tokenizer's own choice, unless that would alter them.

        The result stops short at a byte that has no token.
        """
        tokens = self.encode_continuation(data.decode(errors="ignore"))
        if self._join(tokens) == data and all(self.token_bytes[token] for token in tokens):
            return tokens
        return self._encode_by_longest_match(data)

    def _join(self, tokens: list[int]) -> bytes | None:
        if max(tokens, default=0) >= len(self.token_bytes):
            return None
        return b"".join([self.token_bytes[token] for token in tokens])

    def _encode_by_longest_match(self, data: bytes) -> list[int]:
        """Backtracks from dead ends, which a vocabulary without byte tokens has."""
        ids, reached = self._ids, {0: 0}  # for each place, where the token that ends there begins
        open_ends = [0]
        while open_ends and len(data) not in reached:
            start = open_ends.pop()
            for end in range(start + 1, min(len(data), start + _MAX_TOKEN_BYTES) + 1):
                if end not in reached and data[start:end] in ids:
                    reached[end] = start
                    open_ends.append(end)
        tokens, end = [], max(reached)
        while end:
            tokens.append(ids[data[reached[end] : end]])
            end = reached[end]
        return tokens[::-1]

    @functools.cached_property
    def _ids(self) -> dict[bytes, int]:
        # Later ids win, so a letter is its own token and not its fallback byte.
        return {piece: token for token, piece in enumerate(self.token_bytes)}

    @functools.cached_property
    def json_structure(self) -> list[int]:
        """The tokens that close a string or a list, or lead on to the next item."""
        closing = re.compile(rb'[\s"\[\]{},:]*["\]},][\s"\[\]{},:]*|[.!?)]"[\s\]},]*')
        return list(itertools.compress(itertools.count(), map(closing.fullmatch, self.token_bytes)))


def _encode_with_tokenizers(backend: Any, text: str) -> list[int]:
    if len(text) > _LONG_TEXT:  # `encode` holds the GIL, so it would stall every other caller
        return list(backend.encode_batch([text], add_special_tokens=False)[0].ids)
    return list(backend.encode(text, add_special_tokens=False).ids)


def _from_tokenizers(backend: Any) -> list[bytes]:
    # Each part is serialised alone: the whole, with its merges, is megabytes of JSON.
    parts = (backend.decoder, backend.pre_tokenizer)
    stages = b"".join(part.__getstate__() for part in parts if part is not None).decode()
    if re.search(r'"(WordPiece|BPEDecoder|CTC)"', stages):
        raise Unsupported(
            "This tokenizer loses spaces.", hint="Use a model with byte-level BPE or SentencePiece."
        )
    read = _byte_level if '"ByteLevel"' in stages else _sentence_piece
    names = backend.get_vocab(with_added_tokens=True)
    token_bytes = [b""] * (max(names.values()) + 1)
    for name, token in names.items():
        token_bytes[token] = read(name)
    for token, added in backend.get_added_tokens_decoder().items():
        if added.special:
            token_bytes[token] = b""
        # It is plain text, unless it took over a token of the same name: "é" is also the byte 0xE9.
        elif read is _byte_level and backend.model.token_to_id(added.content) is None:
            token_bytes[token] = added.content.encode()
    # It stands for any text, and is not always listed as special.
    if isinstance(backend.model, tokenizers.models.Unigram):  # it has no attribute for that
        unknown = json.loads(backend.model.__getstate__())["unk_id"]
    else:
        unknown = names.get(backend.model.unk_token)
    if unknown is not None:
        token_bytes[unknown] = b""
    return token_bytes


def _from_mistral(inner: Any) -> list[bytes]:
    def piece(token: int) -> bytes:
        if inner.is_special(token) or token == inner.unk_id:
            return b""
        if hasattr(inner, "id_to_byte_piece"):
            return bytes(inner.id_to_byte_piece(token))
        return _sentence_piece(inner.id_to_piece(token))

    return [piece(token) for token in range(inner.n_words)]


def _sentence_piece(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()


# Byte-level BPE shows printable bytes as themselves, and the others as the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_BYTE = dict(enumerate([*range(0x100), *_UNPRINTABLE]))


def _byte_level(name: str) -> bytes:
    try:
        return codecs.charmap_encode(name, "strict", _TO_BYTE)[0]
    except UnicodeEncodeError:  # an added token, which is stored as plain text
        return name.encode()
