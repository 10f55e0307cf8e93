"""Speculative decoding without a draft model, so that one forward pass can yield several tokens.

Draft tokens follow a request's last token, and the pass gives logits after each. The request samples with
its own masks and random numbers, and drafts are accepted up to the first that differs from the sampled
token. So a draft changes when a token comes, and never which.

Drafts come from text that the grammar forces, from prompt lookup (a passage that the reply seems to be
copying), and from the end of a JSON value where that passage ends.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from local_backend.constraints.base import TokenConstraint
from local_backend.engine.sequence import DraftTokens
from local_backend.tokenizer.vocabulary import Vocabulary

_MAX_NGRAM = 4  # tokens
_MAX_MATCHES = 3
_MAX_SEARCHES = 256  # a prompt may hold any number of matches that are inside words
_COPIED_BYTES = 56
_MAX_KEY_BYTES = 128  # of forced text, to find its first token
_VALUE_ENDS = (b'",', b'"}', b'"]', b",")
_DECAY = 0.98  # of the acceptance counts, at each further draft of the same kind


class PromptLookup:
    """N-gram lookup in bytes, since a word is often tokenized differently in the prompt and the reply."""

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._text = bytearray()
        self._starts = [0]
        """Where each token begins in the text, and then where the last one ends."""

    def continuation(self, tokens: list[int], vocabulary: Vocabulary) -> tuple[int, list[int]]:
        """How many of the reply's last bytes occur earlier, and the tokens that would follow them there."""
        text, token_bytes = self._text, vocabulary.token_bytes
        starts, last = self._starts, token_bytes[tokens[-1]]
        pieces = [token_bytes[token] for token in tokens[len(starts) - 1 :]]
        text += b"".join(pieces)
        starts += itertools.accumulate(map(len, pieces), initial=starts.pop())
        recent = [token_bytes[one] for one in tokens[max(self._prompt_tokens, len(tokens) - _MAX_NGRAM) :]]
        # Start after a value's opening quote: the text before it would match the schema in the prompt.
        begin = max((at + 1 for at, piece in enumerate(recent) if b'"' in piece), default=0)
        for first in range(begin, len(recent)):
            ngram = b"".join(recent[first:])
            for end in itertools.islice(self._match_ends(ngram), _MAX_MATCHES):
                after = bisect.bisect_left(starts, end)
                if starts[after] == end and tokens[after - 1] == tokens[-1]:  # no need to tokenize it again
                    following = tokens[after : bisect.bisect_right(starts, end + _COPIED_BYTES) - 1]
                    return len(ngram), list(itertools.takewhile(token_bytes.__getitem__, following))
                passage = (last + text[end : end + _COPIED_BYTES]).decode(errors="ignore")
                encoded = vocabulary.encode_exact(passage.encode())
                if encoded[:1] == tokens[-1:]:  # or " a" would match the start of " also"
                    return len(ngram), encoded[1:-1]
        return 0, []

    def _match_ends(self, ngram: bytes) -> Iterator[int]:
        """The end of each earlier match, the latest first."""
        end = len(self._text)
        starts_word = not self._is_inside_word(end - len(ngram))
        for _ in range(_MAX_SEARCHES):
            if not ngram or (at := self._text.rfind(ngram, 0, end - 1)) < 0:
                return
            end = at + len(ngram)
            if not (starts_word and self._is_inside_word(at)):
                yield end

    def _is_inside_word(self, at: int) -> bool:
        return at > 0 and self._text[at - 1 : at + 1].isalnum()


class DraftProposer:
    """Tracks the acceptance rate of each kind of draft, and proposes those that are worth their cost."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._value_ends = [ids[0] for ids in map(vocabulary.encode_exact, _VALUE_ENDS) if len(ids) == 1]
        self._first_token = functools.lru_cache(1024)(lambda text: vocabulary.encode_exact(text)[:1])
        self._acceptance: defaultdict[Hashable, tuple[float, float]] = defaultdict(lambda: (1.0, 2.0))

    def select(
        self, candidates: Iterable[DraftTokens], max_tokens: int, saving: float
    ) -> tuple[list[DraftTokens], DraftTokens | None]:
        """The drafts to run, and the first that is not worth it, whose outcome is still recorded.

        `saving` is the time that an accepted draft saves, in tokens.
        """
        drafts, chance = list[DraftTokens](), 1.0
        for draft in candidates:
            accepted, proposed = self._acceptance[draft.kind]
            chance *= accepted / proposed
            max_tokens -= len(draft.tokens)
            if max_tokens <= 0 or chance * saving <= (1 - chance) * len(draft.tokens):
                return drafts, draft
            drafts.append(draft)
        return drafts, None

    def record(self, draft: DraftTokens, is_accepted: bool) -> None:
        accepted, proposed = self._acceptance[draft.kind]
        self._acceptance[draft.kind] = accepted * _DECAY + int(is_accepted), proposed * _DECAY + 1

    def candidates(
        self, tokens: list[int], lookup: PromptLookup, constraint: TokenConstraint
    ) -> Iterator[DraftTokens]:
        """Each is accepted into `constraint`, so iterate inside its `lookahead`."""
        vocabulary, token_bytes = self._vocabulary, self._vocabulary.token_bytes
        matched, copied = (0, []) if constraint.forced_bytes() else lookup.continuation(tokens, vocabulary)
        while True:
            options: list[tuple[int, Hashable]] = []
            if text := constraint.forced_bytes():
                options, copied = (
                    [(token, "forced") for token in self._first_token(text[:_MAX_KEY_BYTES])],
                    [],
                )
            elif copied:
                piece = token_bytes[copied[0]]
                is_word, is_mid_word = piece.lstrip()[:1].isalnum(), piece[:1].isalnum()
                shape = piece.isdigit(), is_word, is_mid_word
                kind = type(constraint).__name__, min(matched, 32).bit_length(), shape
                options = [(token, ("end", kind)) for token in self._value_ends if constraint.is_json]
                # At punctuation, a JSON value is likelier to end than to go on with the passage.
                options.insert(0 if is_word else len(options), (copied[0], kind))
            token, reason = next((one for one in options if constraint.allows(one[0])), (None, None))
            if token is None or (forced := constraint.accept_draft(token)) is None:
                return
            copied = copied[1:] if copied[:1] == [token] and not forced else []
            matched += len(token_bytes[token])
            yield DraftTokens([token, *forced], reason)
