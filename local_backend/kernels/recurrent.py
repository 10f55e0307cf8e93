"""Causal convolutions and recurrent scans over a ragged batch, in ordinary PyTorch, for any device.

Mamba-2 and the gated delta rule are one recurrence on a matrix of state for each head:

    state = exp(log_decay) * state
    state += outer(key, update)
    output = query @ state

Mamba-2's update is the value. The delta rule's is `beta * (value - key @ state)`. Heads that share their keys
lie side by side in one matrix. Spans of similar length are padded with tokens of all zeros, which leave a
state exactly as it is, and are scanned together a chunk at a time.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from local_backend.tensors import IntArray, to_device

_CHUNK = 64
_SHORT_SPAN = 16
_MIN_LOG_DECAY = -40.0  # as good as zero, and products with less would be denormal, which is slow on a CPU


class StateCache:
    """The state of every recurrent layer, with a row for each slot. It grows as slots come into use."""

    def __init__(self, max_slots: int) -> None:
        self.max_slots = max_slots
        self._tensors: list[torch.Tensor] = []

    def tensor(self, number: int, slots: int, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        if number == len(self._tensors):
            self._tensors.append(like.new_empty(0, *shape))
        old = self._tensors[number]
        if len(old) < slots:
            grown = like.new_zeros(min(1 << (slots - 1).bit_length(), self.max_slots), *shape)
            grown[: len(old)] = old
            self._tensors[number] = grown
        return self._tensors[number]

    def read(self, slot: int) -> list[torch.Tensor]:
        return [tensor[slot].clone() for tensor in self._tensors]

    def write(self, slot: int, rows: list[torch.Tensor]) -> None:
        for number, row in enumerate(rows):
            self.tensor(number, slot + 1, row.shape, row)[slot] = row

    @property
    def bytes_per_slot(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors)


class _ScanGroup(NamedTuple):
    """Spans that are scanned together."""

    slots: slice | torch.Tensor
    """A slice is updated in place, with rows of padding for the slots in it that take no part."""
    tokens: torch.Tensor
    """[chunk, row, token]. Padding is the token after the batch's last."""


class _ScanInputs(NamedTuple):
    """Each is [chunk, row, token, ...]. A span has a row for each group of heads that share their keys."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    log_decay: torch.Tensor
    beta: torch.Tensor | None = None


class RecurrentStep:
    """One step's convolutions and scans, planned once. Each call takes the next tensor of the cache."""

    def __init__(
        self, cache: StateCache, slots: list[int], lengths: list[int], fresh: list[int], device: torch.device
    ) -> None:
        """Each span has a slot and a length. The slots in `fresh` start from nothing."""
        self._cache, self._device, self._calls = cache, device, 0
        self._slots_needed = max(slots) + 1
        self._lengths = np.array(lengths)
        self._offsets = np.cumsum(lengths) - lengths
        self._slots = to_device(np.array(slots), device)
        self._fresh = to_device(np.array(fresh), device) if fresh else None
        self._windows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._groups, self._output_order = self._plan_scan(np.array(slots))

    def convolve(self, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """A depthwise causal convolution of [token, channel]. `weight` is [tap, channel], in float32."""
        taps, channels = weight.shape
        history = self._next_state((taps - 1, channels), inputs)
        if taps not in self._windows:
            self._windows[taps] = self._plan_convolution(taps)
        windows, tails = self._windows[taps]
        rows = torch.cat([history.index_select(0, self._slots).flatten(0, 1), inputs])
        history.index_copy_(0, self._slots, rows.index_select(0, tails).view(len(self._slots), -1, channels))
        output = rows.index_select(0, windows[0]) * weight[0]
        for tap in range(1, taps):
            output.addcmul_(rows.index_select(0, windows[tap]), weight[tap])
        return (output if bias is None else output.add_(bias)).to(inputs.dtype)

    def scan(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        log_decay: torch.Tensor,
        beta: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Mamba-2's recurrence, or with `beta` the delta rule. The result is like `value`, in float32.

        `query` and `key` are [token, group, size], `value` is [token, head, size], the others [token, head].
        """
        (count, groups, key_size), (_, heads, value_size) = key.shape, value.shape
        parts = [query, key, value, log_decay] if beta is None else [query, key, value, log_decay, beta]
        # In one tensor, so that one call gathers a group's inputs.
        packed = torch.cat([part.reshape(count, groups, -1).float() for part in parts], 2)
        packed = functional.pad(packed, (0, 0, 0, 0, 0, 1))
        sizes = [math.prod(part.shape[1:]) // groups for part in parts]
        states = self._next_state((groups, key_size, heads // groups, value_size), packed)
        outputs = []
        for slots, tokens in self._groups:
            chunks, rows, width = tokens.shape
            gathered = packed.index_select(0, tokens.view(-1)).unflatten(0, tokens.shape)
            inputs = _ScanInputs(*gathered.transpose(2, 3).flatten(1, 2).split(sizes, 3))
            state = states[slots] if isinstance(slots, slice) else states.index_select(0, slots)
            output = (_scan_token if width == 1 else _scan_chunks)(state.flatten(0, 1), inputs)
            if not isinstance(slots, slice):
                states.index_copy_(0, slots, state)
            by_token = output.view(chunks, rows, groups, -1, width, value_size).permute(0, 1, 4, 2, 3, 5)
            outputs.append(by_token.reshape(-1, heads, value_size))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self._output_order)

    def _next_state(self, shape: tuple[int, ...], like: torch.Tensor) -> torch.Tensor:
        state = self._cache.tensor(self._calls, self._slots_needed, shape, like)
        self._calls += 1
        return state if self._fresh is None else state.index_fill_(0, self._fresh, 0)

    def _plan_convolution(self, taps: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Each tap's inputs and each span's last ones, as rows of: all spans' histories, then the batch."""
        lengths, offsets, kept = self._lengths, self._offsets, taps - 1

        def rows(spans: IntArray, places: IntArray) -> IntArray:
            in_history = (spans + 1) * kept + places
            return np.where(places < 0, in_history, len(lengths) * kept + offsets[spans] + places)

        spans = np.arange(len(lengths))
        owners = np.repeat(spans, lengths)
        windows = rows(owners, np.arange(len(owners)) - offsets[owners] + np.arange(-kept, 1)[:, None])
        tails = rows(spans[:, None], lengths[:, None] + np.arange(-kept, 0))
        return to_device(windows, self._device), to_device(tails.ravel(), self._device)

    def _plan_scan(self, slots: IntArray) -> tuple[list[_ScanGroup], torch.Tensor]:
        """The groups, and where each token's output is among theirs."""
        # Prompts within a factor of two, then forced tokens, then decode.
        classes = [0 if n == 1 else (max(n, _SHORT_SPAN) - 1).bit_length() for n in self._lengths.tolist()]
        waiting, count = np.array(classes), int(self._lengths.sum())
        groups, layouts = [], []
        while (longest := waiting.max()) >= 0:
            members = waiting == longest
            first, stop = int(slots[members].min()), int(slots[members].max()) + 1
            length = self._lengths[members].max()
            # Rows of padding cost less than copying the others' states out and back in, if they are short.
            rows_per_span = 3 if length == 1 else 2 if length <= _SHORT_SPAN else 1
            in_place = stop - first <= rows_per_span * members.sum()
            if in_place:  # shorter spans take the rows that would be padding
                members = (waiting >= 0) & (first <= slots) & (slots < stop)
            waiting[members] = -1
            chunks = -(-length // _CHUNK)
            places = np.arange(chunks * -(-length // chunks))
            is_real = places < self._lengths[members, None]
            tokens = np.where(is_real, self._offsets[members, None] + places, count)
            if in_place:
                by_slot = np.full((stop - first, len(places)), count)
                by_slot[slots[members] - first] = tokens
                tokens = by_slot
            layout = np.ascontiguousarray(tokens.reshape(len(tokens), chunks, -1).swapaxes(0, 1))
            where = slice(first, stop) if in_place else to_device(slots[members], self._device)
            groups.append(_ScanGroup(where, to_device(layout, self._device)))
            layouts.append(layout.ravel())
        return groups, to_device(np.argsort(np.concatenate(layouts))[:count], self._device)


def _scan_token(state: torch.Tensor, inputs: _ScanInputs) -> torch.Tensor:
    """`_scan_chunks` for a single token, in far fewer calls."""
    query, key, value, log_decay, beta = inputs
    rows, _, heads, size = state.shape
    matrix = state.flatten(2)
    state.mul_(log_decay[0, ..., None].clamp(min=_MIN_LOG_DECAY).exp_())
    query, key, update = query[0], key[0], value[0]
    if beta is not None:
        missing = (update - key @ matrix).view(rows, 1, heads, size)
        update = (missing * beta[0, ..., None]).flatten(2)
    matrix.addcmul_(key.mT, update)
    return query @ matrix


def _scan_chunks(state: torch.Tensor, inputs: _ScanInputs) -> torch.Tensor:
    """Updates `state`, which is [row, key, head, value].

    Within a chunk the recurrence unrolls to attention among its tokens, so the state is read and written only
    once for each. Returns [chunk, row, head, token, value].
    """
    query, key, value, log_decay, beta = inputs
    (rows, _, heads, size), width = state.shape, key.shape[2]
    matrix, value = state.flatten(2), value.unflatten(3, (heads, size)).transpose(2, 3)
    total = log_decay.clamp(min=_MIN_LOG_DECAY).mT.cumsum(3)[..., None]
    since_start = total.clamp(min=_MIN_LOG_DECAY).exp_()
    between = (total - total.mT).clamp_(_MIN_LOG_DECAY, 0).exp_().tril_()
    until_end = between[..., -1, :, None]
    attention, probes, corrections = (query @ key.mT)[:, :, None] * between, query, None
    if beta is not None:
        # Each update depends on the earlier ones of its chunk, which makes a triangular system.
        overlaps = (key @ key.mT)[:, :, None] * between * beta.mT[..., None]
        corrections = torch.linalg.solve_triangular(
            overlaps, beta.mT.diag_embed(), upper=False, unitriangular=True
        )
        probes = torch.cat([query, key], 2)
    outputs = []
    for chunk, decay in enumerate(since_start):
        read, updates = (probes[chunk] @ matrix).view(rows, -1, heads, size).transpose(1, 2), value[chunk]
        if corrections is not None:
            updates = corrections[chunk] @ updates.addcmul(decay, read[:, :, width:], value=-1)
        outputs.append((attention[chunk] @ updates).addcmul_(decay, read[:, :, :width]))
        state.mul_(decay[:, None, :, -1])
        matrix.baddbmm_(key[chunk].mT, (updates * until_end[chunk]).transpose(1, 2).flatten(2))
    return torch.stack(outputs)
