"""How the engine asks which tokens may come next."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from local_backend.tensors import Bitmask, BoolMask


class ForcedTokens(NamedTuple):
    """Tokens to append without sampling, which is jump-forward decoding."""

    tokens: list[int]
    as_encoded: bool = False
    """They came from the user's own call to the tokenizer, and may begin with the space that it adds."""


class TokenMask:
    """Sample one token where `allowed` is true, or anywhere if it is `None`."""

    instead_of_eos: ForcedTokens | None = None
    """If set, a sampled end token is dropped, and the reply goes on with these."""

    def __init__(self, allowed: BoolMask | None = None, instead_of_eos: ForcedTokens | None = None) -> None:
        self.allowed, self.instead_of_eos = allowed, instead_of_eos

    @property
    def bitmask(self) -> Bitmask | None:
        return None if self.allowed is None else np.packbits(self.allowed, bitorder="little")


_ANY_TOKEN = TokenMask()


class StepDeferred(Exception):
    """A step is too costly for the engine's thread. Call `compute` on another, and then ask again.

    `next_step` and a mask's `bitmask` and `allowed` raise it. `compute` blocks without the GIL, and its error
    is the request's. Nothing else may touch the constraint meanwhile.
    """

    def __init__(self, compute: Callable[[], None]) -> None:
        self.compute = compute


class TokenConstraint:
    """Follows one reply token by token, and says what may come next. This base allows every token."""

    can_rewind = True
    """Whether it can roll draft tokens back. If not, only `next_step` and `accept_token` are called."""
    is_json = False

    def next_step(self) -> ForcedTokens | TokenMask | None:
        """`None` ends the reply."""
        return _ANY_TOKEN

    def accept_token(self, token: int) -> None:
        """Called for every token, forced or sampled, except an end token."""

    def replay_token(self, token: int) -> None:
        """In place of `next_step` and `accept_token`, for a token that is known to fit."""
        self.accept_token(token)

    def lookahead(self) -> AbstractContextManager[None]:
        """Drafts that are accepted inside this block are rolled back at its end."""
        return nullcontext()

    def allows(self, token: int) -> bool:
        return True

    def accept_draft(self, token: int) -> list[int] | None:
        """Take `token` and the tokens that it forces, and return those; `None` if the reply would end."""
        return []

    def replay_draft(self, tokens: list[int]) -> None:
        """Take a token and those that it forces, as `accept_draft` has found them."""

    def forced_bytes(self) -> bytes:
        """Text that must come next, but is sampled because its last token may extend past it."""
        return b""

    def bitmask(self) -> Bitmask | None:
        return None


ConstraintFactory = Callable[[], TokenConstraint]
