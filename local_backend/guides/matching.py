"""Follow a compiled grammar: its forced tokens and its masks."""

import contextlib
import functools
import re
from collections.abc import Iterator

import llguidance
import numpy as np
import torch

from hfclient.errors import ServerError
from hfclient.types.constraints import Compiled, Grammar, JsonSchema
from local_backend.guides.steering import Force, Foresight, Sample
from local_backend.tensors import Bits

_ONE_WAY = re.compile(r"\b(stop|max_tokens|suffix)\s*=")  # llguidance cannot go back over such a rule


class GrammarSteering(Foresight):
    def __init__(self, matcher: llguidance.LLMatcher, size: int, constraint: Compiled) -> None:
        """`matcher` is copied, and stays as it is."""
        self._pristine, self._matcher = matcher, matcher.deep_copy()
        self._accepted: list[int] = []
        self.size = size
        self.has_values = isinstance(constraint, JsonSchema)
        self.can_rewind = not (isinstance(constraint, Grammar) and _ONE_WAY.search(constraint.source))
        self._assumed = 0

    def next(self) -> Force | Sample | None:
        if self._matcher.is_stopped():
            self._check()
            return None
        return Force(forced) if (forced := self._matcher.compute_ff_tokens()) else _Masked(self)

    def accept(self, token: int) -> None:
        self._accepted.append(token)
        self._matcher.consume_token(token)  # a failure is kept, and `next` reports it

    def mask(self) -> Bits:
        words = self._matcher.compute_bitmask()
        if self._assumed and self._matcher.is_error():  # that is an error only if the reply does go there
            return np.zeros(-(-self.size // 8), np.uint8)
        self._check()
        return np.frombuffer(words, np.uint8, -(-self.size // 8))

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._assumed and not self._matcher.rollback(self._assumed):
                # A matcher that has failed stays so, and it was only a guess that led it there.
                self._matcher, self.can_rewind = self._pristine.deep_copy(), False
                self._matcher.consume_tokens(self._accepted)
            self._assumed = 0

    def admits(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def assume(self, token: int) -> list[int] | None:
        taken, tokens = [], [token]
        while tokens:
            taken += tokens
            self._assumed += len(tokens)
            if not self._matcher.consume_tokens(tokens) or self._matcher.is_stopped():
                return None
            tokens = self._matcher.compute_ff_tokens()
        return taken[1:]

    def settled(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error()[:500]
            if "NoExtension" in problem:
                problem = "it needs a character that this model has no tokens for"
            raise ServerError(f"The grammar could not go on: {problem}.", hint="Simplify it.", status=500)


class _Masked(Sample):
    """Its mask is made when it is first wanted, which on a GPU is while the model runs."""

    def __init__(self, steering: GrammarSteering) -> None:
        super().__init__()
        self._steering = steering

    @functools.cached_property
    def bits(self) -> Bits:
        return self._steering.mask()

    @property
    def allowed(self) -> torch.Tensor:
        return torch.from_numpy(np.unpackbits(self.bits, count=self._steering.size, bitorder="little")).bool()
