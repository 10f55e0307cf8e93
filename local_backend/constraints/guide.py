"""Run a user's guide."""

import operator
from typing import Any

from hfclient.errors import UsageError
from hfclient.types.constraints import Guide
from local_backend.constraints.base import ForcedTokens, TokenConstraint, TokenMask
from local_backend.tokenizer.vocabulary import Vocabulary


class GuideConstraint(TokenConstraint):
    """Follows a user's `Guide`, and checks its instructions."""

    can_rewind = False

    def __init__(self, guide: Guide, vocabulary: Vocabulary) -> None:
        copy = getattr(guide, "copy", None)
        self._guide: Guide = guide if copy is None else copy()
        self._state = getattr(self._guide, "initial_state", 0)
        self._vocabulary = vocabulary

    def next_step(self) -> ForcedTokens | TokenMask | None:
        if self._guide.is_final_state(self._state):
            return None
        instruction = self._guide.get_next_instruction(self._state)
        # By name, so that a guide written for Outlines may keep its own two classes.
        kinds = {kind.__name__ for kind in type(instruction).__mro__}
        if "Write" in kinds:
            if isinstance(instruction.tokens, str):
                return ForcedTokens(self._encode_text(instruction.tokens))
            return ForcedTokens(self._check_ids(instruction.tokens, "Write"), as_encoded=True)
        if "Generate" not in kinds:
            raise UsageError(f"get_next_instruction must return Write or Generate, not {instruction!r:.100}.")
        if instruction.tokens is None:
            return TokenMask()
        return TokenMask(self._vocabulary.mask(self._check_ids(instruction.tokens, "Generate")))

    def accept_token(self, token: int) -> None:
        self._state = self._guide.get_next_state(self._state, token)

    def _encode_text(self, text: str) -> list[int]:
        tokens = self._vocabulary.encode_exact(text.encode())
        if sum(len(self._vocabulary.token_bytes[token]) for token in tokens) != len(text.encode()):
            raise UsageError(f"Write({text!r:.100}) holds a character that this model has no tokens for.")
        return self._check_ids(tokens, "Write")

    def _check_ids(self, tokens: Any, kind: str) -> list[int]:
        try:
            # A tokenizer's tensors have a batch dimension.
            flat = tokens.reshape(-1).tolist() if hasattr(tokens, "reshape") else list(tokens)
            if isinstance(tokens, bytes) or any(isinstance(token, bool) for token in flat):
                raise TypeError  # text or a mask, which would pass for ids
            ids = [operator.index(token) for token in flat]
        except TypeError:
            raise UsageError(f"{kind} takes a sequence of token ids, not {tokens!r:.100}.") from None
        if not ids:
            raise UsageError(
                f"The guide returned an empty {kind}.", hint="To end the reply, make the state final."
            )
        if min(ids) < 0 or max(ids) >= len(self._vocabulary):
            raise UsageError(
                f"{kind} has ids outside 0 to {len(self._vocabulary) - 1}.",
                hint="Use this model's own tokenizer.",
            )
        return ids
