"""Checks at load: runners against the model's own forward pass, and kernels against plain PyTorch."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from hfclient.errors import Unsupported
from local_backend.engine import sampling
from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sampling import SamplingInput, SamplingParams
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cpu.stored_weight import stored_weights
from local_backend.kernels.cuda.paged_attention import SMALL_STEP, PagedAttention
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.loading import memory
from local_backend.runners.batch import (
    Attention,
    AttentionConfig,
    AttentionFactory,
    ForwardBatch,
    KVCache,
    LayerCache,
    pack_inputs,
)
from local_backend.runners.runner import ModelRunner, RaggedRunner

_R = TypeVar("_R", bound=ModelRunner)

_LONG, _SHORT = 21, 9
_FLOAT32_TOLERANCE = 1e-3
_INT8_TOLERANCE = 0.02  # the reference has the same weights, but the kernels round activations to 16 bits
_HALF_TOLERANCES = 0.05, 0.25  # the least and the most
CHECK_CACHE_TOKENS = 3 * BLOCK_SIZE
_WINDOW = 24
# Where each sequence's new tokens start and end: decode, jump-forward and prefill, in two sizes of step.
_ATTENTION_CASES = [(150, 151), (0, 7), (61, 70)], [(600, 601), (5, SMALL_STEP + 6)]


class _CheckTexts(NamedTuple):
    """A short and a long sequence, and the logits that the model's own forward pass gives after each."""

    short: list[int]
    long: list[int]
    expected: torch.Tensor


class SelfCheck:
    """Holds runners to the model's own forward pass.

    Rounding can change the choice of an expert, and with it the logits of one text by any amount, whereas a
    fault shows on every text. So where rounding matters, a runner that misses on the first text is tried on
    more, and passes if two of them agree.
    """

    def __init__(self, model: Any) -> None:
        """Raises `Unsupported` unless the model is a working causal language model."""
        self._model, name, hint = model, type(model).__name__, "Use a causal language model."
        count = _number_of_texts(model)
        try:
            vocab_size = model.config.get_text_config().vocab_size
            ids = (7 * torch.arange(count * (_LONG + _SHORT)).view(count, -1) + 11) % vocab_size
            long, short = ids.split([_LONG, _SHORT], 1)
            on_short = self._reference(short)
            expected = torch.stack([on_short[:, -1], self._reference(long)[:, -1]], 1)
            self._tolerance = self._measure_tolerance(short, on_short)
            # In a causal model, the first token's logits are the same whatever follows it.
            firsts = self._reference(torch.cat([short[:, :1], long[:, : _SHORT - 1]], 1))[:, 0]
        except Exception as error:
            if memory.is_out_of_memory(error):
                raise
            raise Unsupported(f"{name} cannot run on text alone: {error!r}.", hint=hint) from error
        if not expected[0].isfinite().all():
            hint = 'Try LocalOptions(dtype="float32"), and check that the weights are intact.'
            raise Unsupported(f"The logits of {name} are not numbers.", hint=hint)
        if _second_least(map(self._error, firsts, on_short[:, 0])) > 1:
            raise Unsupported(f"{name} reads text in both directions, as an encoder does.", hint=hint)
        if any(weight.matrix.kind == "int8" for _, weight in stored_weights(model)):
            self._tolerance = _INT8_TOLERANCE
        self._texts = list(map(_CheckTexts, short.tolist(), long.tolist(), expected))
        self.short, self.long, _ = self._texts[0]

    def _reference(self, ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self._model(input_ids=ids.to(self._model.device), use_cache=False).logits
        return logits.float()

    def _measure_tolerance(self, ids: torch.Tensor, logits: torch.Tensor) -> float:
        """The share of the logits' spread that rounding explains. Deep models amplify it the most."""
        if self._model.dtype == torch.float32:
            return _FLOAT32_TOLERANCE

        def nudge(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
            signs = torch.arange(output.shape[-1], device=output.device).square().sin().sign()
            return (output * (1 + torch.finfo(output.dtype).eps * signs)).to(output.dtype)

        # Embeddings that differ in their last bit make every later operation round differently.
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, torch.nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(nudge))
            noise = float(((self._reference(ids) - logits).norm(dim=-1) / _spread(logits)).nanmedian())
        least, most = _HALF_TOLERANCES
        return min(most, max(least, 2 * noise))

    def _error(self, ours: torch.Tensor, theirs: torch.Tensor) -> float:
        """The distance between two sets of logits, where rounding explains up to 1."""
        last_bit = torch.finfo(self._model.dtype).eps * theirs.norm()
        allowed = self._tolerance * _spread(theirs) + 2 * last_bit + 1e-9
        return float(((ours - theirs).norm() / allowed).nan_to_num(math.inf, math.inf))

    def error(self, runner: ModelRunner) -> float:
        """Above 1, the runner is wrong."""
        errors = [self._errors(runner, self._texts[0])]
        if 1 < max(errors[0]) < math.inf:  # rounding never explains logits that are not numbers
            errors += [self._errors(runner, texts) for texts in self._texts[1:]]
        return max(map(_second_least, zip(*errors, strict=True)))

    def _errors(self, runner: ModelRunner, texts: _CheckTexts) -> list[float]:
        """Runs both sequences, interleaved. After a first chunk, one decodes and one takes several tokens."""
        long, short = Sequence(texts.long, BlockTable([2, 0])), Sequence(texts.short, BlockTable([1]))
        if not runner.prefix_caching and runner.long_rope_threshold >= _LONG:
            long.tokens, short.tokens = texts.long[:-1], texts.short[:-4]  # prompts, so that caches are made
        runner.forward([TokenSpan(long, 0, _LONG - 1), TokenSpan(short, 0, _SHORT - 4)])
        long.tokens, short.tokens = texts.long, texts.short
        states = runner.forward([TokenSpan(short, _SHORT - 4, _SHORT), TokenSpan(long, _LONG - 1, _LONG)])
        pairs = list(zip(runner.logits(states), texts.expected, strict=True))
        if runner.supports_partial_logits:
            some = torch.arange(1, min(256, len(texts.expected[0])), 2, device=states.device)
            pairs.append((runner.logits(states, some)[0], texts.expected[0][some]))
        return [self._error(ours, theirs) for ours, theirs in pairs]

    def verify(self, runner: _R) -> _R:
        if self.error(runner) > 1:
            raise ArithmeticError("its logits differ from those of the ordinary forward pass")
        return runner


def _number_of_texts(model: Any) -> int:
    has_experts = any("expert" in name or "moe" in name for name, _ in model.named_modules())
    if model.dtype == torch.float32:
        return 3 if has_experts else 1
    return 8 if has_experts else 3


def _second_least(errors: Iterable[float]) -> float:
    """Or the only one."""
    return max(sorted(errors)[:2])


def _spread(logits: torch.Tensor) -> torch.Tensor:
    """Errors are measured against it, since a large common offset would hide a real difference."""
    spread: torch.Tensor = (logits - logits.mean(-1, keepdim=True)).norm(dim=-1)
    return spread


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


def check_storing_attention(make_attention: AttentionFactory, like: KVCache) -> None:
    """Check each shape of head on longer sequences than the model's check has, which share a prefix."""
    rng, cpu = np.random.default_rng(0), torch.device("cpu")
    first = Sequence([0] * 150, BlockTable([9, 3, 1, 7, 0, 5, 2, 8, 4, 6]))
    second = Sequence([0] * 75, BlockTable([*first.block_table.blocks[:4], 10]))
    spans = [TokenSpan(first, 0, 149), TokenSpan(second, 4 * BLOCK_SIZE, 75)]
    tokens, positions, slots, sampled = map(torch.from_numpy, pack_inputs(spans))
    for heads, key_size, value_size in {layer[1:] for layer in like.layers}:
        shapes = (160, 2 * heads, key_size), (160, heads * (key_size + value_size)), (2 * heads,)
        query, kv, sinks = (torch.from_numpy(rng.standard_normal(shape, np.float32)) for shape in shapes)
        for config in AttentionConfig(key_size**-0.5), AttentionConfig(0.2, _WINDOW, 3.0, sinks):
            batches = [
                ForwardBatch(tokens, positions, slots, sampled, make(spans, cpu), KVCache(11 * BLOCK_SIZE))
                for make in (make_attention, TorchAttention)
            ]
            found, expected = (batch.attend(query, kv, heads, config) for batch in batches)
            if not (found - expected).norm() <= 1e-4 * expected.norm():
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
