"""The two ways to run a step: all sequences in one ragged batch, or one by one."""

import inspect
import itertools
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.runners.batch import AttentionFactory, ForwardBatch, KVCache, fill_in_flight, pack_inputs
from local_backend.tensors import to_device

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class RaggedModel(Protocol):
    """A model that runs on a `ForwardBatch`."""

    device: torch.device
    supports_partial_logits: bool
    """Whether `logits` takes `tokens`."""

    def hidden_states(self, batch: ForwardBatch) -> torch.Tensor: ...

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor: ...


class ModelRunner(Protocol):
    """What the engine needs to run a step."""

    cache_tokens: int
    prefix_caching: bool
    """Whether its blocks hold all that it knows of a sequence, so that any can be shared or rewound."""
    supports_partial_logits: bool
    long_rope_threshold: float
    """The length past which the model encodes all of a sequence's positions differently."""

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        """A hidden state for each of the spans' sample offsets."""

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        """In float32. Only those of `tokens`, with `supports_partial_logits`."""


def long_rope_threshold_of(model: Any) -> float:
    """Only LongRoPE has one. Dynamic RoPE changes past the model's last position, where no reply goes."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):  # they may be given for each type of layer
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            return int(kind["original_max_position_embeddings"])
    return math.inf


@dataclass
class RaggedRunner:
    """Runs all of a step's sequences in one forward pass, over its own paged KV cache."""

    model: RaggedModel
    make_attention: AttentionFactory
    cache_tokens: int
    long_rope_threshold: float

    def __post_init__(self) -> None:
        self.prefix_caching = True
        self.supports_partial_logits = self.model.supports_partial_logits
        self.kv_cache = KVCache(self.cache_tokens)
        self.saw_window = False

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        # The model picks one position encoding for a pass, so long and short sequences run apart.
        runs = itertools.groupby(spans, lambda span: len(span.sequence.tokens) > self.long_rope_threshold)
        states = [self._forward_group(list(members), long_rope) for long_rope, members in runs]
        return states[0] if len(states) == 1 else torch.cat(states)

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        return self.model.logits(states, tokens)

    def _forward_group(self, spans: list[TokenSpan], long_rope: bool) -> torch.Tensor:
        # LongRoPE switches on the highest position. Early chunks are below it, so a padding token sets it.
        if long_rope:
            spans = [*spans, TokenSpan(Sequence([0, 0], BlockTable([self.kv_cache.padding_block])), 0, 1)]
        device, columns = self.model.device, pack_inputs(spans)
        packed = to_device(np.concatenate(columns), device)
        tokens, positions, slots, sample_indices = packed.split(list(map(len, columns)))
        fill_in_flight(tokens, spans)
        if long_rope:
            positions[-1] = int(self.long_rope_threshold)
        attention = self.make_attention(spans, device)
        batch = ForwardBatch(tokens, positions, slots, sample_indices, attention, self.kv_cache)
        states = self.model.hidden_states(batch)
        self.saw_window = batch.saw_window
        return states


class SequentialRunner:
    """Runs any causal model a sequence at a time, with transformers' cache. Blocks only limit memory."""

    prefix_caching = supports_partial_logits = False

    def __init__(self, model: Any, cache_tokens: int, *, caches: bool, chunks: bool, positions: bool) -> None:
        """Models differ in what they get right, so the self-check decides how this one is called.

        `caches`: it can continue from its cache. `chunks`: even by several tokens at once, where a recurrent
        model silently goes wrong. `positions`: it must be told where in the sequence the tokens are.
        """
        self.cache_tokens = cache_tokens
        self.long_rope_threshold = long_rope_threshold_of(model)
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if caches and name in parameters), None)
        self._chunks = chunks and self._cache_name is not None and self.long_rope_threshold == math.inf
        self._positions = positions and "position_ids" in parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def forward(self, spans: list[TokenSpan]) -> torch.Tensor:
        found = [(span, self._last_logits(span)) for span in spans if span.is_last_chunk or self._chunks]
        wanted = [logits for span, logits in found if span.is_last_chunk]
        return torch.stack(wanted) if wanted else torch.empty(0, 0)

    def logits(self, states: torch.Tensor, tokens: torch.Tensor | None = None) -> torch.Tensor:
        return states

    def _last_logits(self, span: TokenSpan) -> torch.Tensor:
        sequence = span.sequence
        cache, num_computed = sequence.past_key_values or (None, 0)
        while num_computed < span.end:
            if self._chunks:  # a lost cache is rebuilt in pieces as small as the span
                size = max(span.num_tokens, BLOCK_SIZE) if num_computed < span.start else span.num_tokens
                end = min(span.end, num_computed + size)
            else:
                end = span.end if cache is None else num_computed + 1
            logits, cache = self._call(sequence.tokens, 0 if cache is None else num_computed, end, cache)
            num_computed = end
        sequence.past_key_values = None if cache is None else (cache, num_computed)
        return logits

    def _call(self, tokens: list[int], start: int, end: int, cache: Any) -> tuple[torch.Tensor, Any]:
        device, name = self._model.device, self._cache_name
        options: dict[str, Any] = {**self._options, "use_cache": name is not None}
        if name is not None:
            options[name] = cache
        if self._positions:
            options["position_ids"] = torch.arange(start, end, device=device)[None]
        output = self._model(input_ids=torch.tensor([tokens[start:end]], device=device), **options)
        return output.logits[0, -1].float(), getattr(output, name, None) if name else None
