"""Choose a runner. Each must first agree with the model's ordinary forward pass."""

import contextlib
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from hfclient.errors import Unsupported, UsageError
from local_backend.engine.cache import PAGE_SIZE, Lease
from local_backend.engine.scheduler import Sequence, Span
from local_backend.model import fast, memory, stock
from local_backend.model.attention import GatheredAttention
from local_backend.model.runner import PlainRunner, RaggedRunner, Runner, short_length_of
from local_backend.model.trial import CACHE_TOKENS, Trial


@torch.inference_mode()
def choose_runner(
    model: Any, cache_tokens: int | None, most_tokens: int, *, fast_paths: bool = True
) -> Runner:
    """Unless `cache_tokens` is given, the cache takes what memory allows, up to `most_tokens`."""
    name, usual, device = type(model).__name__, model.config._attn_implementation, model.device
    model.set_attn_implementation("eager")  # the only one that has every feature
    try:
        trial = Trial(model)
        causal = trial.is_causal()
    except Exception as error:
        if isinstance(error, Unsupported) or memory.is_out_of_memory(error):
            raise
        raise Unsupported(
            f"{name} cannot run on text alone: {error!r}.", hint="Use a causal language model."
        ) from error
    if not causal:
        raise Unsupported(
            f"{name} reads text in both directions, as an encoder does.", hint="Use a causal language model."
        )

    def size(bytes_per_token: int) -> int:
        room = memory.for_cache(device) // max(1, bytes_per_token)
        return max(1, -(-(cache_tokens or min(most_tokens, room)) // PAGE_SIZE)) * PAGE_SIZE

    try:
        proved = _prove_ragged(model, trial)
    except Exception as error:  # a model may fail in any way under an attention that it was not made for
        reason = str(error).partition("\n")[0]
    else:
        parts = fast.ChunkAccumulator(model, proved, trial)
        if fast_paths:
            parts.speed_up()
        tokens = size(proved.store.bytes_per_token)
        return parts.finish(_allocate(parts.runner, tokens, may_shrink=cache_tokens is None))
    manner = _prove_plain(model, trial, usual)
    slowly = (
        "" if manner["caches"] else " Its own cache is unusable, so each token recomputes the whole text."
    )
    warnings.warn(
        f"{name} cannot run in ragged batches ({reason}). "
        f"It runs one request at a time, without a prefix cache.{slowly}",
        RuntimeWarning,
        stacklevel=1,
    )
    return PlainRunner(model, size(_growth(PlainRunner(model, 0, **manner), trial)), **manner)


def _layer_types(model: Any) -> set[str]:
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _prove_ragged(model: Any, trial: Trial) -> RaggedRunner:
    """Switch the model to ragged attention and check it."""
    # A short probe cannot show what only happens far into a context, nor small faults in 16 bits.
    layers = _layer_types(model)
    if others := layers - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(model, "_is_stateful", False):
        raise NotImplementedError("it is recurrent")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise NotImplementedError("it cannot be told its tokens' positions")
    model.set_attn_implementation(stock.ATTENTION)
    runner = RaggedRunner(stock.StockNetwork(model), GatheredAttention, CACHE_TOKENS, short_length_of(model))
    gap = trial.gap(runner)
    if not runner.store.bytes_per_token:
        raise NotImplementedError("it has an attention of its own")
    if gap > 1:
        raise NotImplementedError("its logits differ from those of the ordinary forward pass")
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    if ("sliding_attention" in layers if layers else window) and not runner.saw_window:
        raise NotImplementedError("it does not tell attention of its sliding window")
    return runner


def _allocate(make: Callable[[int], RaggedRunner], tokens: int, *, may_shrink: bool) -> RaggedRunner:
    """A first pass makes the cache, so that one which is too large fails the load and not every request."""
    while True:
        runner = make(tokens)
        try:
            runner.forward([Span(Sequence([0], lease=Lease([0])), 0, 1)])
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            if not may_shrink or tokens == PAGE_SIZE:
                raise UsageError(
                    f"A cache of {tokens} tokens does not fit in memory beside the model.",
                    code="out_of_memory",
                    hint="Lower LocalOptions(cache_tokens=...), or use a smaller model.",
                ) from None
            tokens = tokens // PAGE_SIZE // 2 * PAGE_SIZE
        else:
            return runner


def _prove_plain(model: Any, trial: Trial, usual: str) -> dict[str, bool]:
    """Find the fastest way of calling the model that is right, and leave it with that attention."""
    recurrent = getattr(model, "_is_stateful", False) or any(
        kind not in ("full_attention", "sliding_attention", "chunked_attention")
        for kind in _layer_types(model)
    )
    # SDPA drops a soft cap, which a short probe may not reach.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    for chunks in (False,) if recurrent else (True, False):
        for attention in dict.fromkeys(["eager" if capped else usual, "eager"]):
            model.set_attn_implementation(attention)
            # The closer of the two, because in 16 bits the wrong one may come close enough.
            manners = [{"caches": True, "chunks": chunks, "positions": told} for told in (True, False)]
            gaps = [_plain_gap(model, trial, manner) for manner in manners]
            if min(gaps) <= 1:
                return manners[gaps.index(min(gaps))]
    return {"caches": False, "chunks": False, "positions": False}  # the ordinary forward pass itself


def _plain_gap(model: Any, trial: Trial, manner: dict[str, bool]) -> float:
    with contextlib.suppress(Exception):
        runner = PlainRunner(model, 0, **manner)
        if _cache_of(runner, trial.short) is not None:
            return trial.gap(runner)
    return math.inf


def _cache_of(runner: PlainRunner, tokens: list[int]) -> Any:
    sequence = Sequence(tokens)
    runner.forward([Span(sequence, 0, len(tokens))])
    return sequence.model_state


def _growth(runner: PlainRunner, trial: Trial) -> int:
    """The bytes that the library's cache takes for each further token."""
    long, short = (memory.held_by(_cache_of(runner, tokens)) for tokens in (trial.long, trial.short))
    return (long - short) // (len(trial.long) - len(trial.short))
