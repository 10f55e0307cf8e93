"""Sampling: each request's state on the host, and a whole step's tokens at once on the device."""

import copy
import functools
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt
import torch

from local_backend.engine.sequence import DraftTokens
from local_backend.kernels import nucleus
from local_backend.runners.runner import ModelRunner
from local_backend.tensors import Bitmask, IntArray, to_device, to_host

_MIN_TEMPERATURE = 1e-5  # below this, dividing by the temperature overflows
_MAX_FACTOR = 1e20  # in float32, a larger temperature or penalty would overflow
_SPARSE_MASK_BYTES = 256  # with at most this many nonzero bytes, only the allowed logits are computed
_DENSE_BIAS_ENTRIES = 128  # a larger logit_bias is added as one vector
_ALTERNATIVES = 8
_NEVER = -1e4  # a log-probability
_CPU_LOGITS_AT_ONCE = 1 << 17
# For each value of a bitmask's byte, what is added to its eight tokens' logits.
_BITMASK_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
NO_TOKENS: IntArray = np.empty(0, np.int64)


class DenseBias:
    """A large logit_bias as a vector, which a call's choices share and which goes to the device once."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        vector = np.zeros(max(biases) + 1, np.float32)
        vector[list(biases)] = list(biases.values())
        self.on_device = functools.cache(functools.partial(to_device, vector))


@dataclass(frozen=True)
class SamplingParams:
    """A request's sampling settings."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[str, float] = field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    @classmethod
    def resolve(cls, params: Mapping[str, Any], config: Any) -> Self:
        """What the caller set, over the model's generation config."""
        inherited = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        values = {name: value for name in inherited if (value := getattr(config, name, None)) is not None}
        values["top_k"] = max(0, values.get("top_k", 0))  # some configs say -1 for off
        # top_k, top_p or min_p ask for random sampling, even from a model that is greedy by default.
        truncates = params.get("top_k") or params.get("min_p") or params.get("top_p", 1) < 1
        samples = getattr(config, "do_sample", False) or truncates
        values["temperature"] = values.get("temperature", 1.0) if samples else 0.0
        values |= {name: params[name] for name in cls.__dataclass_fields__ if name in params}
        values["temperature"] = min(values["temperature"], _MAX_FACTOR)
        penalty = values.get("repetition_penalty", 1.0)
        values["repetition_penalty"] = min(max(penalty, 1 / _MAX_FACTOR), _MAX_FACTOR)
        return cls(**values)


class SamplingInput(NamedTuple):
    """All that sampling one token needs, apart from the logits."""

    params: SamplingParams
    bitmask: Bitmask | None
    uniform: float | None
    """A random number from 0 to 1, or `None` for greedy."""
    seen_tokens: IntArray
    """For the repetition penalty. A token may be listed more than once."""
    logit_offsets: dict[int, float]
    dense_bias: DenseBias | None = None
    targets: IntArray | None = None
    """If set, nothing is sampled, and the result has the log-probability of these tokens together."""
    alike: IntArray | None = None
    """If set, the result has a `raw_logprob`, in which these tokens count as one, and some `top_logprobs`."""

    @property
    def num_alternatives(self) -> int:
        return max(self.params.top_logprobs, 0 if self.alike is None else _ALTERNATIVES)

    @property
    def is_adjusted(self) -> bool:
        return bool(len(self.seen_tokens) or self.logit_offsets or self.dense_bias)


class SamplerState:
    """A request's random numbers, and the token counts for its penalties, which skip `exempt` tokens."""

    def __init__(
        self, params: SamplingParams, seed: str | None, prompt: list[int], exempt: Collection[int]
    ) -> None:
        self.params = params
        self._exempt = frozenset(exempt)
        self._has_penalties = bool(
            params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        )
        self._prompt_tokens = NO_TOKENS
        if params.repetition_penalty != 1:
            self._prompt_tokens = np.fromiter(set(prompt) - self._exempt, np.int64)
        self._biases = {int(token): bias for token, bias in params.logit_bias.items()}
        self._dense_bias = None
        if len(self._biases) > _DENSE_BIAS_ENTRIES:
            self._biases, self._dense_bias = {}, DenseBias(self._biases)
        self._begin(seed)

    def for_choice(self, seed: str | None) -> Self:
        """A fresh state that shares what was prepared from the settings and the prompt."""
        state = copy.copy(self)
        state._begin(seed)
        return state

    def _begin(self, seed: str | None) -> None:
        # Drawn on the host, so that a seed means the same on any device and in any batch.
        self._random = random.Random(seed)
        self._uniforms: deque[float] = deque()
        self._counts: Counter[int] = Counter()
        self._offsets = dict(self._biases)

    def advance(self) -> None:
        """Drop the random number of the token that was just sampled."""
        if self._uniforms:
            self._uniforms.popleft()

    def record(self, token: int) -> None:
        if self._has_penalties and token not in self._exempt:
            self._counts[token] += 1
            self._penalise(self._offsets, token, self._counts[token])

    def next_input(self, bitmask: Bitmask | None, drafts: Sequence[DraftTokens] = ()) -> SamplingInput:
        """The input for the token after `drafts`. Asking again gives the same random number."""
        params = self.params
        seen_tokens, offsets, uniform = NO_TOKENS, self._offsets, None
        if self._has_penalties:
            drafted = [token for draft in drafts for token in draft.tokens if token not in self._exempt]
            offsets = dict(offsets)
            if params.repetition_penalty != 1:
                generated = np.array([*self._counts, *drafted], np.int64)
                seen_tokens = np.concatenate([self._prompt_tokens, generated])
            for token in drafted:
                self._penalise(offsets, token, self._counts[token] + drafted.count(token))
        if not params.is_greedy:
            while len(self._uniforms) <= len(drafts):
                self._uniforms.append(self._random.random())
            uniform = self._uniforms[len(drafts)]
        return SamplingInput(params, bitmask, uniform, seen_tokens, offsets, self._dense_bias)

    def _penalise(self, offsets: dict[int, float], token: int, count: int) -> None:
        params = self.params
        if params.frequency_penalty or params.presence_penalty:
            penalty = count * params.frequency_penalty + params.presence_penalty
            offsets[token] = self._biases.get(token, 0) - penalty


class SampledToken(NamedTuple):
    """A token with its log-probability, and those of the likeliest tokens if they were asked for."""

    token: int
    logprob: float
    """After the mask, and before penalties and temperature. Not finite if the logits are not."""
    top_logprobs: list[tuple[int, float]]
    raw_logprob: float = 0.0
    """Before the mask, if it was asked for."""


class PendingTokens(NamedTuple):
    """A step's tokens, which the device may still be computing."""

    read: Callable[[], list[SampledToken]]
    on_device: torch.Tensor | None = None
    """Their ids, for a step that is launched before they are read."""


def start_sampling(
    runner: ModelRunner, states: torch.Tensor, inputs: list[SamplingInput], vocab_size: int, on_device: bool
) -> PendingTokens:
    """As `sample_batch`, but it does not wait for the device unless a row needs a second pass."""
    is_one_pass = all(row.targets is None and row.alike is None for row in inputs)
    has_sparse = runner.supports_partial_logits and any(map(_is_sparse, inputs))
    if inputs and on_device and is_one_pass and not has_sparse:
        return _start(runner.logits(states)[:, :vocab_size], inputs)
    sampled = sample_batch(runner, states, inputs, vocab_size, on_device)
    return PendingTokens(lambda: sampled)


def sample_batch(
    runner: ModelRunner, states: torch.Tensor, inputs: list[SamplingInput], vocab_size: int, on_device: bool
) -> list[SampledToken]:
    """Sample a token from each hidden state. The logits may be wider than `vocab_size`."""
    if scored := {index: row.targets for index, row in enumerate(inputs) if row.targets is not None}:
        rows = [index for index in range(len(inputs)) if index not in scored]
        others = iter(
            sample_batch(runner, states[rows], [inputs[row] for row in rows], vocab_size, on_device)
        )
        scores = iter(_score(runner.logits(states[list(scored)])[:, :vocab_size], list(scored.values())))
        return [next(scores if index in scored else others) for index in range(len(inputs))]
    if inputs and not on_device:
        return sample(runner.logits(states)[:, :vocab_size].cpu(), inputs)
    sparse = [runner.supports_partial_logits and _is_sparse(row) for row in inputs]
    results = {}
    for is_sparse in set(sparse):
        rows = [index for index, kind in enumerate(sparse) if kind == is_sparse]
        group, hidden = [inputs[row] for row in rows], states if len(rows) == len(sparse) else states[rows]
        if is_sparse:
            results[True] = iter(_sample_sparse(runner, hidden, group))
        else:
            results[False] = iter(sample(runner.logits(hidden)[:, :vocab_size], group))
    return [next(results[kind]) for kind in sparse]


def _score(logits: torch.Tensor, targets: list[IntArray]) -> list[SampledToken]:
    sizes = list(map(len, targets))
    rows: IntArray = np.repeat(np.arange(len(targets)), sizes)
    at = to_device(rows, logits.device), to_device(np.concatenate(targets), logits.device)
    logprobs = (logits[at] - logits.logsumexp(-1)[at[0]]).cpu()
    # A token that the model rules out is not a failure, as a NaN is.
    return [SampledToken(0, float(part.logsumexp(0).clamp(min=_NEVER)), []) for part in logprobs.split(sizes)]


def _is_sparse(row: SamplingInput) -> bool:
    if row.alike is not None:
        return False
    return not (row.bitmask is None or row.is_adjusted or np.count_nonzero(row.bitmask) > _SPARSE_MASK_BYTES)


def _sample_sparse(
    runner: ModelRunner, states: torch.Tensor, inputs: list[SamplingInput]
) -> list[SampledToken]:
    """Compute only the allowed tokens' logits. The LM head is a fifth of a small model's weights."""
    bits = np.stack([row.bitmask for row in inputs if row.bitmask is not None])
    tokens = np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(bits), bitorder="little"))
    masks = np.packbits(bits[:, tokens // 8] >> tokens % 8 & 1, axis=1, bitorder="little")
    sparse_inputs = [row._replace(bitmask=mask) for row, mask in zip(inputs, masks, strict=True)]
    ids, logits = tokens.tolist(), runner.logits(states, to_device(tokens, states.device))
    return [
        SampledToken(ids[token], logprob, [(ids[other], value) for other, value in others])
        for token, logprob, others, _ in sample(logits, sparse_inputs)
    ]


def _start(logits: torch.Tensor, inputs: list[SamplingInput]) -> PendingTokens:
    counts = [row.num_alternatives for row in inputs if row.params.top_logprobs or row.alike is not None]
    count = min(max(counts, default=0), logits.shape[1])
    table = (_sample_on_cpu if logits.is_cpu else sample_on_device)(logits, inputs, count)
    read_table = to_host(table)

    def read() -> list[SampledToken]:
        if not count:
            return [SampledToken(int(token), logprob, []) for token, logprob in read_table()]
        sampled = []
        for row, values in zip(inputs, read_table(), strict=True):
            others = list(zip(map(int, values[2 : 2 + count]), values[2 + count :], strict=True))
            wanted = [pair for pair in others[: row.num_alternatives] if pair[1] > -np.inf]
            sampled.append(SampledToken(int(values[0]), values[1], wanted))
        return sampled

    return PendingTokens(read, table[:, 0])


def sample(logits: torch.Tensor, inputs: list[SamplingInput]) -> list[SampledToken]:
    sampled = _start(logits, inputs).read()
    if alike := {index: row.alike for index, row in enumerate(inputs) if row.alike is not None}:
        chosen = {index: np.array([sampled[index].token]) for index in alike}
        targets = [tokens if chosen[index] in tokens else chosen[index] for index, tokens in alike.items()]
        for index, raw in zip(alike, _score(logits[list(alike)], targets), strict=True):
            sampled[index] = sampled[index]._replace(raw_logprob=raw.logprob)
    return sampled


def _sample_on_cpu(logits: torch.Tensor, inputs: list[SamplingInput], count: int) -> torch.Tensor:
    """A few rows at a time, so that the many passes over them stay in the processor's cache."""
    if not count and all(row.uniform is None and not row.is_adjusted for row in inputs):
        with np.errstate(all="ignore"):  # logits that are not numbers are reported by their logprob
            pairs = [_greedy(values, row.bitmask) for values, row in zip(logits.numpy(), inputs, strict=True)]
        return torch.from_numpy(np.array(pairs, np.float32))
    size = max(1, _CPU_LOGITS_AT_ONCE // logits.shape[1])
    starts = range(0, len(inputs), size)
    return torch.cat(
        [sample_on_device(logits[at : at + size], inputs[at : at + size], count) for at in starts]
    )


def _greedy(logits: npt.NDArray[np.float32], bitmask: Bitmask | None) -> tuple[int, float]:
    """NumPy's argmax is ten times as fast as torch's."""
    if bitmask is not None:
        logits = logits + _BITMASK_BIASES.take(bitmask, 0).ravel()[: len(logits)]
    token = int(logits.argmax())
    return token, 0.0 - math.log(np.exp(logits - logits[token]).sum())


def sample_on_device(logits: torch.Tensor, inputs: list[SamplingInput], count: int) -> torch.Tensor:
    """One tensor, for one transfer. A row is the token, its logprob, the top `count` ids, and theirs."""
    logits = _apply_bitmasks(logits, inputs)
    scores = _apply_penalties(logits, inputs)
    best, tokens = scores.max(-1, keepdim=True)
    for random_rows in _random_rows(inputs, logits):
        rows = to_device(np.array(random_rows), logits.device)
        shifted = scores.index_select(0, rows).sub_(best.index_select(0, rows))
        drawn = _draw(shifted, tokens.index_select(0, rows), [inputs[at] for at in random_rows])
        tokens.index_copy_(0, rows, drawn)
    logprobs = logits.log_softmax(-1)
    columns = [tokens, logprobs.gather(1, tokens), *(reversed(logprobs.topk(count)) if count else ())]
    return torch.cat([column.float() for column in columns], 1)  # float32 holds any token's id exactly


def _random_rows(inputs: list[SamplingInput], logits: torch.Tensor) -> list[list[int]]:
    """In groups to be drawn together. A group is sorted as far as its largest top_k, so those go apart."""
    groups: dict[bool, list[int]] = {}
    for index, row in enumerate(inputs):
        if row.uniform is not None:
            is_wide = logits.is_cpu and nucleus.FEW_CANDIDATES < row.params.top_k < logits.shape[1]
            groups.setdefault(is_wide, []).append(index)
    return list(groups.values())


@functools.cache
def _bitmask_biases(device: torch.device) -> torch.Tensor:
    return to_device(_BITMASK_BIASES, device)


def _apply_bitmasks(logits: torch.Tensor, inputs: list[SamplingInput]) -> torch.Tensor:
    if all(row.bitmask is None for row in inputs):
        return logits
    rows, vocab_size = logits.shape
    everything = np.full(-(-vocab_size // 8), 255, np.uint8)
    bits = np.concatenate([everything if row.bitmask is None else row.bitmask for row in inputs])
    biases = _bitmask_biases(logits.device).index_select(0, to_device(bits, logits.device).int())
    return logits + biases.view(rows, -1)[:, :vocab_size]


def _apply_penalties(logits: torch.Tensor, inputs: list[SamplingInput]) -> torch.Tensor:
    if not any(row.is_adjusted for row in inputs):
        return logits
    device, scores = logits.device, logits.flatten().clone()

    def flat_indices(tokens: Sequence[IntArray | list[int]]) -> torch.Tensor:
        starts: IntArray = np.repeat(np.arange(len(inputs)) * logits.shape[1], list(map(len, tokens)))
        return to_device(starts + np.concatenate([np.array(ids, np.int64) for ids in tokens]), device)

    seen_tokens = [row.seen_tokens for row in inputs]
    penalties = np.array([row.params.repetition_penalty for row in inputs], np.float32)
    at = flat_indices(seen_tokens)
    penalty = to_device(np.repeat(penalties, list(map(len, seen_tokens))), device)
    seen = scores.index_select(0, at)
    scores.index_copy_(0, at, torch.where(seen > 0, seen / penalty, seen * penalty))
    offsets = np.array([offset for row in inputs for offset in row.logit_offsets.values()], np.float32)
    at = flat_indices([list(row.logit_offsets) for row in inputs])
    scores.index_add_(0, at, to_device(offsets, device))
    scores = scores.view(logits.shape)
    for index, row in enumerate(inputs):
        if row.dense_bias is not None:
            bias = row.dense_bias.on_device(device)
            scores[index, : len(bias)].add_(bias)
    return scores


def _draw(scores: torch.Tensor, likeliest: torch.Tensor, inputs: list[SamplingInput]) -> torch.Tensor:
    """Inverse transform sampling. The maximum of each row of `scores` is 0."""
    vocab_size, device, settings = scores.shape[1], scores.device, [row.params for row in inputs]
    counts = [min(one.top_k or vocab_size, vocab_size) for one in settings]
    table = [
        (one.temperature, one.top_p, one.min_p, count - 1, row.uniform)
        for one, count, row in zip(settings, counts, inputs, strict=True)
    ]
    temperature, top_p, min_p, last, uniform = to_device(np.array(table, np.float32), device).split(1, 1)
    weights = (scores / temperature).exp_()
    if limited := [count for count in counts if count < vocab_size]:
        floor = nucleus.largest(weights, max(limited)).gather(1, last.long().clamp_(max=max(limited) - 1))
        weights *= (weights >= floor) | (last == vocab_size - 1)
    if kept := [count for count, one in zip(counts, settings, strict=True) if one.top_p < 1]:
        weights *= weights >= nucleus.top_p_threshold(weights, top_p, max(kept))
    if any(one.min_p for one in settings):
        weights *= weights >= min_p
    bounds = weights.cumsum(-1)
    # Only a token with weight, so that rounding can never land on a masked one.
    found, tokens = ((bounds > uniform * bounds[:, -1:]) & (weights > 0)).max(-1, keepdim=True)
    return torch.where(found, tokens, likeliest)
