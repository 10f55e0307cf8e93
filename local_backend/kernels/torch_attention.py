"""Attention over the paged KV cache in ordinary PyTorch, for any device.

Sequences of similar size are padded to one shape, and their keys gathered.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from local_backend.engine.block_pool import BLOCK_SIZE
from local_backend.engine.sequence import TokenSpan
from local_backend.runners.batch import AttentionConfig, LayerCache
from local_backend.tensors import IntArray, to_device


class _AttentionCall(NamedTuple):
    """One call of attention: `rows` sets of `width` queries, each set reading `length` keys."""

    rows: int
    width: int
    length: int
    slots: torch.Tensor | int
    """Or the first of them, if they are contiguous."""
    mask: torch.Tensor


class _AttentionPlan(NamedTuple):
    """The calls for one kind of layer, and how their results map back to tokens."""

    calls: list[_AttentionCall]
    order: tuple[torch.Tensor, torch.Tensor] | None
    """The tokens that the calls take, end to end, and where among those each token's result is.

    `None` if the calls take each token once, in order.
    """


class TorchAttention:
    """One step's attention, planned once for each kind of layer."""

    def __init__(self, spans: list[TokenSpan], device: torch.device) -> None:
        self._spans = spans
        self._device = device
        self._longest = max(span.draft_end for span in spans)
        self._offsets = np.cumsum([0, *(span.num_tokens for span in spans)])
        self._plans: dict[tuple[int | None, int], _AttentionPlan] = {}

    def __call__(self, query: torch.Tensor, cache: LayerCache, config: AttentionConfig) -> torch.Tensor:
        count, heads, size = query.shape
        repeats = heads // cache.heads
        window = config.window if config.window and config.window < self._longest else None
        is_plain = config.softcap is None and config.sinks is None
        key = window, repeats
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(*key, query.dtype)
        # Heads that share their keys become further queries, so that the keys need no copies.
        folded = query.view(count, cache.heads, repeats, size).transpose(1, 2).contiguous()
        if plan.order is not None:
            folded = folded.index_select(0, plan.order[0])
        results, offset, stride = [], 0, cache.heads * size
        for call in plan.calls:
            q = _by_head(folded, call.rows, call.width * repeats, cache.heads, size, stride, offset)
            k, v = _gather_kv(cache, call)
            offset += call.rows * call.width * heads * size
            if is_plain:
                attended = functional.scaled_dot_product_attention(q, k, v, call.mask, scale=config.scale)
            else:
                attended = _attention_weights(q @ k.mT, call, config).to(v.dtype) @ v
            results.append(attended.transpose(1, 2).reshape(-1, repeats, cache.heads, cache.value_size))
        output = results[0] if len(results) == 1 else torch.cat(results)
        if plan.order is not None:
            output = output.index_select(0, plan.order[1])
        return output.transpose(1, 2).reshape(count, -1)

    def _plan(self, window: int | None, repeats: int, dtype: torch.dtype) -> _AttentionPlan:
        spans, count = self._spans, int(self._offsets[-1])
        firsts = [max(0, span.start + 1 - window) if window else 0 for span in spans]
        buckets = defaultdict(list)
        for number, span in enumerate(spans):
            # Within a factor of four in queries and two in keys, so that padding wastes little.
            width, length = span.num_tokens, max(span.draft_end - firsts[number], 8 * BLOCK_SIZE - 1)
            buckets[((width - 1).bit_length() + 1) // 2, length.bit_length()].append(number)
        padded = [self._padded(members, firsts, window, repeats, dtype) for members in buckets.values()]
        calls, queries = [call for call, _ in padded], np.concatenate([tokens for _, tokens in padded])
        if np.array_equal(queries, np.arange(count)):
            return _AttentionPlan(calls, None)
        own = np.unique(queries, return_index=True)[1]
        return _AttentionPlan(calls, (to_device(queries, self._device), to_device(own, self._device)))

    def _padded(
        self, members: list[int], firsts: list[int], window: int | None, repeats: int, dtype: torch.dtype
    ) -> tuple[_AttentionCall, IntArray]:
        """Padding repeats a row's last query and its last key: a slot never written may hold anything."""
        every, spans = self._spans, [self._spans[member] for member in members]
        table = [(firsts[m], every[m].start, every[m].draft_end, self._offsets[m]) for m in members]
        first, start, stop, offset = np.array(table).T[:, :, None]
        steps = np.minimum(np.arange((stop - start).max()), stop - start - 1)
        keys = first + np.arange((stop - first).max())
        blocks = np.zeros((len(spans), max(len(span.blocks) for span in spans)), np.int64)
        for row, span in zip(blocks, spans, strict=True):
            row[: len(span.blocks)] = span.blocks
        places = np.minimum(keys, stop - 1)
        slots = np.take_along_axis(blocks, places // BLOCK_SIZE, 1) * BLOCK_SIZE + places % BLOCK_SIZE
        query_pos = to_device(np.repeat(start + steps, repeats, 1)[:, None, :, None], self._device)
        key_pos = to_device(keys[:, None, None], self._device)
        hidden = (key_pos > query_pos) | (key_pos <= query_pos - window) if window else key_pos > query_pos
        mask = hidden.new_zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf)
        call = _AttentionCall(len(spans), steps.shape[1], keys.shape[1], self._locate(slots.ravel()), mask)
        return call, (offset + steps).ravel()

    def _locate(self, slots: IntArray) -> torch.Tensor | int:
        return int(slots[0]) if (np.diff(slots) == 1).all() else to_device(slots, self._device)


def _gather_kv(cache: LayerCache, call: _AttentionCall) -> tuple[torch.Tensor, torch.Tensor]:
    kv, heads, key_size, value_size = cache
    stride, offset = heads * (key_size + value_size), 0
    if isinstance(call.slots, int):
        offset = call.slots * stride
    else:
        kv = kv.index_select(0, call.slots)
    return (
        _by_head(kv, call.rows, call.length, heads, key_size, stride, offset),
        _by_head(kv, call.rows, call.length, heads, value_size, stride, offset + heads * key_size),
    )


def _by_head(
    source: torch.Tensor, rows: int, length: int, heads: int, size: int, stride: int, offset: int
) -> torch.Tensor:
    """A [row, head, token, dimension] view of tokens that lie `stride` apart, in one call and not four."""
    shape, strides = (rows, heads, length, size), (length * stride, size, stride, 1)
    return source.as_strided(shape, strides, source.storage_offset() + offset)


def _attention_weights(scores: torch.Tensor, call: _AttentionCall, config: AttentionConfig) -> torch.Tensor:
    scores = scores.float() * config.scale
    if config.softcap is not None:
        scores = (scores / config.softcap).tanh() * config.softcap
    scores = scores + call.mask
    if config.sinks is None:
        return scores.softmax(-1)
    # A sink takes a share of the attention and contributes nothing.
    sinks = config.sinks.float().view(scores.shape[1], -1).repeat(1, call.width)
    scores = torch.cat([scores, sinks[None, :, :, None].expand(call.rows, -1, -1, -1)], -1)
    return scores.softmax(-1)[..., :-1]
