"""Follow a local constraint as the engine does, without a model."""

import functools
import random

import numpy as np

from local_backend.constraints.base import ForcedTokens, StepDeferred
from local_backend.constraints.grammar import MatcherCache
from local_backend.constraints.matcher import GrammarConstraint
from local_backend.tokenizer.vocabulary import Vocabulary
from tests.support.parts import small_tokenizer

END = 2


@functools.cache
def small_matchers():
    return MatcherCache(Vocabulary(small_tokenizer(), 300, {END}))


def next_tokens(constraint):
    """`("forced", tokens)`, `("mask", allowed tokens)`, or `None` at the end."""
    while True:
        try:
            step = constraint.next_step()
            if isinstance(step, ForcedTokens):
                return "forced", step.tokens
            return step and ("mask", np.flatnonzero(step.allowed).tolist())
        except StepDeferred as deferred:
            deferred.compute()


def walk(constraint, seed=0, count=12):
    """Yields the steps of a random reply, which ends only where it must."""
    choose = random.Random(seed).choice
    for _ in range(count):
        yield (step := next_tokens(constraint))
        if step is None or step == ("mask", [END]):
            return
        kind, tokens = step
        if kind == "forced" and len(tokens) > 1000:
            return
        for token in tokens if kind == "forced" else [choose([one for one in tokens if one != END])]:
            constraint.accept_token(token)


def placed(source, placement):
    """A constraint for a `LarkSource`, wherever its measures would have put it."""
    grammar = small_matchers().build(source._replace(placement=placement), "It", is_json=False)
    return GrammarConstraint(grammar)
