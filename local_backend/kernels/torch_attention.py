"""Attention over the paged KV cache in ordinary PyTorch, for any device.

Sequences of similar size are padded to one shape, and their keys gathered. On the CPU, a shared prefix is
read once in place (cascade attention), and the two results are merged by their log-sum-exp.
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
    mask: torch.Tensor | None


class _AttentionPlan(NamedTuple):
    """The calls for one kind of layer, and how their results map back to tokens."""

    calls: list[_AttentionCall]
    queries: torch.Tensor | None
    """The tokens that the calls take, end to end. `None` if that is each token once, in order."""
    own: torch.Tensor
    shared: torch.Tensor | None
    """Where among those each token's own result is, and that of its shared prefix."""


class TorchAttention:
    """One step's attention, planned once for each kind of layer."""

    def __init__(
        self, spans: list[TokenSpan], device: torch.device, *, min_shared_blocks: int | None = None
    ) -> None:
        """A shared prefix gets a call of its own if that saves copying `min_shared_blocks`."""
        self._spans = spans
        self._device = device
        self._min_shared = min_shared_blocks
        self._longest = max(span.draft_end for span in spans)
        self._offsets = np.cumsum([0, *(span.num_tokens for span in spans)])
        self._plans: dict[tuple[int | None, int, bool], _AttentionPlan] = {}

    def __call__(self, query: torch.Tensor, cache: LayerCache, config: AttentionConfig) -> torch.Tensor:
        count, heads, size = query.shape
        repeats = heads // cache.heads
        window = config.window if config.window and config.window < self._longest else None
        is_plain = config.softcap is None and config.sinks is None
        key = window, repeats, is_plain and window is None and size == cache.value_size
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(*key, query.dtype)
        # Heads that share their keys become further queries, so that the keys need no copies.
        folded = query.view(count, cache.heads, repeats, size).transpose(1, 2).contiguous()
        if plan.queries is not None:
            folded = folded.index_select(0, plan.queries)
        results, lses, offset, stride = [], [], 0, cache.heads * size
        for call in plan.calls:
            q = _by_head(folded, call.rows, call.width * repeats, cache.heads, size, stride, offset)
            k, v = _gather_kv(cache, call)
            offset += call.rows * call.width * heads * size
            if plan.shared is not None:
                attended, lse = torch._scaled_dot_product_flash_attention_for_cpu(
                    q, k, v, attn_mask=call.mask, scale=config.scale
                )
                lses.append(lse.transpose(1, 2).reshape(-1, repeats, cache.heads, 1))
            elif is_plain:
                attended = functional.scaled_dot_product_attention(q, k, v, call.mask, scale=config.scale)
            else:
                attended = _attention_weights(q @ k.mT, call, config).to(v.dtype) @ v
            results.append(attended.transpose(1, 2).reshape(-1, repeats, cache.heads, cache.value_size))
        output = every = results[0] if len(results) == 1 else torch.cat(results)
        if plan.queries is not None:
            output = every.index_select(0, plan.own)
        if plan.shared is not None:
            lse = torch.cat(lses)
            share = (lse.index_select(0, plan.shared) - lse.index_select(0, plan.own)).sigmoid_()
            output.lerp_(every.index_select(0, plan.shared), share.to(output.dtype))
        return output.transpose(1, 2).reshape(count, -1)

    def _plan(self, window: int | None, repeats: int, may_share: bool, dtype: torch.dtype) -> _AttentionPlan:
        spans, count = self._spans, int(self._offsets[-1])
        least = self._min_shared
        prefixes = find_shared_prefixes(spans, least) if may_share and least is not None else []
        firsts = [max(0, span.start + 1 - window) if window else 0 for span in spans]
        for blocks, members in prefixes:
            for member in members:
                firsts[member] = len(blocks) * BLOCK_SIZE
        buckets = defaultdict(list)
        for number, span in enumerate(spans):
            # Within a factor of four in queries and two in keys, so that padding wastes little.
            width, length = span.num_tokens, max(span.draft_end - firsts[number], 8 * BLOCK_SIZE - 1)
            buckets[((width - 1).bit_length() + 1) // 2, length.bit_length()].append(number)
        padded = [self._padded(members, firsts, window, repeats, dtype) for members in buckets.values()]
        calls, queries = [call for call, _ in padded], np.concatenate([tokens for _, tokens in padded])
        own = np.unique(queries, return_index=True)[1]
        shared = own.copy()  # a token without a shared prefix is merged with itself
        for blocks, members in prefixes:
            tokens = np.concatenate([np.arange(*self._offsets[member : member + 2]) for member in members])
            shared[tokens] = len(queries) + np.arange(len(tokens))
            queries = np.concatenate([queries, tokens])
            slots = (np.array(blocks)[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
            calls.append(_AttentionCall(1, len(tokens), len(slots), self._locate(slots), None))
        return _AttentionPlan(
            calls,
            None if np.array_equal(queries, np.arange(count)) else to_device(queries, self._device),
            to_device(own, self._device),
            to_device(shared, self._device) if prefixes else None,
        )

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


class SharedPrefix(NamedTuple):
    """KV cache blocks, and the indices of the spans that begin with them."""

    blocks: list[int]
    members: list[int]


def find_shared_prefixes(spans: list[TokenSpan], min_saving: int) -> list[SharedPrefix]:
    """The prefixes that save copying `min_saving` blocks or more when read in place. No span is in two."""
    prefixes = [span.blocks[: span.start // BLOCK_SIZE] for span in spans]
    candidates: list[tuple[int, SharedPrefix]] = []
    branches = [(0, list(range(len(spans))))]
    for depth, members in branches:
        first, last = min(prefixes[member] for member in members), max(prefixes[member] for member in members)
        # The common prefix of the least and the greatest is common to all.
        while depth < len(first) and first[depth] == last[depth]:
            depth += 1
        if len(members) == 1:  # a lone sequence saves a copy only of contiguous blocks
            depth = next((at for at, block in enumerate(first) if block != first[0] + at), depth)
            candidates.append((depth // 2, SharedPrefix(first[:depth], members)))
            continue
        candidates.append((depth * len(members), SharedPrefix(first[:depth], members)))
        forks = defaultdict(list)
        for member in members:
            if len(prefixes[member]) > depth:
                forks[prefixes[member][depth]].append(member)
        branches += [(depth, fork) for fork in forks.values()]
    shared, taken = [], set[int]()
    for saving, (blocks, members) in sorted(candidates, reverse=True):
        free = [member for member in members if member not in taken]
        if blocks and free and saving * len(free) >= min_saving * len(members):
            shared.append(SharedPrefix(blocks, free))
            taken.update(free)
    return shared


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
    assert call.mask is not None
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
