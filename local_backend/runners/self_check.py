"""Checks at load: runners against the model's own forward pass, and kernels against plain PyTorch."""

import math
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from hfclient.errors import Unsupported
from local_backend.engine import sampling
from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sampling import SamplingInput, SamplingParams
from local_backend.engine.scheduler import Sequence, TokenSpan
from local_backend.kernels.cuda.paged_attention import SMALL_STEP, PagedAttention
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.loading import memory
from local_backend.runners.batch import Attention, AttentionConfig, LayerCache
from local_backend.runners.runner import ModelRunner, RaggedRunner

_R = TypeVar("_R", bound=ModelRunner)

_LONG, _SHORT = 21, 9
CHECK_CACHE_TOKENS = 3 * BLOCK_SIZE
_WINDOW = 24
# Where each sequence's new tokens start and end: decode, jump-forward and prefill, in two sizes of step.
_ATTENTION_CASES = [(150, 151), (0, 7), (61, 70)], [(40, 41), (5, SMALL_STEP + 6)]


class SelfCheck:
    """Two short sequences, and the logits that the model's own forward pass gives for them."""

    def __init__(self, model: Any) -> None:
        """Raises `Unsupported` unless the model is a working causal language model."""
        self._model, name, hint = model, type(model).__name__, "Use a causal language model."
        try:
            vocab_size = model.config.get_text_config().vocab_size
            ids = [(7 * step + 11) % vocab_size for step in range(_LONG + _SHORT)]
            self.long, self.short = ids[:_LONG], ids[_LONG:]
            self.expected = [self._reference(tokens)[-1] for tokens in (self.short, self.long)]
            # In a causal model, the first token's logits are the same whatever follows it.
            firsts = [self._reference([self.long[0], *rest[:8]])[0] for rest in (self.short, self.long[1:])]
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
            raise Unsupported(f"{name} cannot run on text alone: {error!r}.", hint=hint) from error
        if not all(logits.isfinite().all() for logits in self.expected):
            hint = 'Try LocalOptions(dtype="float32"), and check that the weights are intact.'
            raise Unsupported(f"The logits of {name} are not numbers.", hint=hint)
        if self._error(*firsts) > 1:
            raise Unsupported(f"{name} reads text in both directions, as an encoder does.", hint=hint)

    def _reference(self, tokens: list[int]) -> torch.Tensor:
        ids = torch.tensor([tokens], device=self._model.device)
        logits: torch.Tensor = self._model(input_ids=ids, use_cache=False).logits[0].float()
        return logits

    def _error(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        """The distance between two sets of logits, where rounding explains up to 1."""
        dtype = self._model.dtype
        # Against their spread, since a large common offset would hide a real difference.
        spread = (theirs - theirs.mean()).norm() * (1e-3 if dtype == torch.float32 else 0.1)
        allowed = spread + 2 * torch.finfo(dtype).eps * theirs.norm() + 1e-9
        return float(((ours - theirs).norm() / allowed).nan_to_num(math.inf))

    def error(self, runner: ModelRunner) -> float:
        """Runs both sequences, interleaved and in two chunks each. Above 1, the runner is wrong."""
        long, short = Sequence(self.long, BlockTable([2, 0])), Sequence(self.short, BlockTable([1]))
        if not runner.prefix_caching and runner.long_rope_threshold >= _LONG:
            long.tokens, short.tokens = self.long[:-1], self.short[:-4]  # as prompts, so that caches are made
        runner.forward([TokenSpan(long, 0, _LONG - 1), TokenSpan(short, 0, _SHORT - 4)])
        long.tokens, short.tokens = self.long, self.short
        states = runner.forward([TokenSpan(short, _SHORT - 4, _SHORT), TokenSpan(long, _LONG - 1, _LONG)])
        pairs = list(zip(runner.logits(states), self.expected, strict=True))
        if runner.supports_partial_logits:
            some = torch.arange(1, min(256, len(self.expected[0])), 2, device=states.device)
            pairs.append((runner.logits(states, some)[0], self.expected[0][some]))
        return max(self._error(ours, theirs) for ours, theirs in pairs)

    def verify(self, runner: _R) -> _R:
        if self.error(runner) > 1:
            raise ArithmeticError("its logits differ from those of the ordinary forward pass")
        return runner


def attention_error(
    heads: int, like: LayerCache, config: AttentionConfig, rows: list[tuple[int, int]]
) -> float:
    """How far the kernels are from plain float32 attention on random sequences, as a share of its size."""
    rng, device, dtype = np.random.default_rng(0), like.kv.device, like.kv.dtype
    sizes = [-(-end // BLOCK_SIZE) for _, end in rows]
    tables = np.split(rng.permutation(sum(sizes)), np.cumsum(sizes)[:-1])
    kv = np.full((sum(sizes) * BLOCK_SIZE, like.kv.shape[1]), np.nan)  # to show a stray read
    spans = []
    for (start, end), blocks in zip(rows, tables, strict=True):
        slots = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:end]
        kv[slots] = rng.standard_normal((end, kv.shape[1]))
        spans.append(TokenSpan(Sequence([0] * end, BlockTable(blocks.tolist())), start, end))
    queries = rng.standard_normal((sum(end - start for start, end in rows), heads, like.key_size))
    query, stored = (torch.from_numpy(array).to(dtype).to(device) for array in (queries, kv))
    found = PagedAttention.from_spans(spans, device)(query, like._replace(kv=stored), config)
    expected = TorchAttention(spans, device)(query.float(), like._replace(kv=stored.float()), config)
    return float(((found - expected).norm() / expected.norm()).nan_to_num(torch.inf))


def check_paged_attention(check: SelfCheck, runner: RaggedRunner) -> None:
    """Check the model's logits under the kernels, and then each kind of its layers on longer sequences."""
    layers: dict[object, tuple[int, LayerCache, AttentionConfig]] = {}

    def recording(spans: list[TokenSpan], device: torch.device) -> Attention:
        attention = PagedAttention.from_spans(spans, device)

        def attend(query: torch.Tensor, cache: LayerCache, config: AttentionConfig) -> torch.Tensor:
            kind = query.shape[1], cache[1:], not config.window, config.softcap, config.sinks is None
            layers[kind] = query.shape[1], cache, config
            return attention(query, cache, config)

        return attend

    check.verify(replace(runner, make_attention=recording))
    for heads, cache, config in layers.values():
        narrow = config._replace(window=_WINDOW) if config.window else config
        allowed = max(1e-4, 4 * torch.finfo(cache.kv.dtype).eps)
        if max(attention_error(heads, cache, narrow, rows) for rows in _ATTENTION_CASES) > allowed:
            raise ArithmeticError("its results differ from those of plain attention")


def check_sampling(device: torch.device) -> None:
    rng, vocab_size = np.random.default_rng(0), 1001
    settings = [
        SamplingParams(top_logprobs=2),
        SamplingParams(temperature=0.7, top_k=40, repetition_penalty=1.5),
        SamplingParams(temperature=1.0, top_p=0.8),
        SamplingParams(temperature=1.5, min_p=0.1),
    ]
    masks = None, np.packbits(rng.random(vocab_size) < 0.3, bitorder="little")
    inputs = [
        SamplingInput(one, mask, rng.random() if one.temperature else None, np.arange(1, 4), {4: 9.0})
        for one in settings
        for mask in masks
    ]
    logits = torch.from_numpy(3 * rng.standard_normal((len(inputs), vocab_size), np.float32))
    found, expected = (sampling.sample_on_device(x, inputs, 2).cpu() for x in (logits.to(device), logits))
    if not torch.allclose(found, expected, rtol=0, atol=1e-3):
        raise ArithmeticError("its tokens differ from those picked on the CPU")
