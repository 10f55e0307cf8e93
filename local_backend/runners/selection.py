"""Choose the fastest runner that agrees with the model's own forward pass.

Each fast path is checked on top of those before it, and is skipped with a warning if it fails.
"""

import contextlib
import inspect
import math
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hfclient.errors import UsageError
from local_backend.engine.block_pool import BLOCK_SIZE, BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cpu.stored_weight import stored_weights
from local_backend.kernels.cuda import graphs
from local_backend.kernels.cuda.block_tables import DeviceBlockTables
from local_backend.kernels.cuda.paged_attention import PagedAttention
from local_backend.kernels.fallback import fast_path
from local_backend.kernels.torch_attention import TorchAttention
from local_backend.loading import memory
from local_backend.runners import cpu_kernels, fused_llama, llama4, mixers, self_check, transformers_model
from local_backend.runners.cpu_kernels import CpuKernels
from local_backend.runners.hybrid import HybridRunner
from local_backend.runners.native_llama import NativeLlama
from local_backend.runners.runner import ModelRunner, RaggedRunner, SequentialRunner, long_rope_threshold_of
from local_backend.runners.self_check import CHECK_CACHE_TOKENS, SelfCheck

_MAX_STATE_SLOTS, _MAX_SNAPSHOTS = 1024, 32  # so that small states take little of the budget
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
_FEED_FORWARD_LAYERS = {"mlp", "moe", "dummy"}


class _Sequential(NamedTuple):
    """Why a model cannot run in ragged batches, and how it runs instead."""

    reason: str
    attention: str
    mode: dict[str, bool]
    bytes_per_token: int


@torch.inference_mode()
def choose_runner(
    model: Any, cache_tokens: int | None, max_tokens: int, *, fast_paths: bool = True
) -> ModelRunner:
    """Unless `cache_tokens` is given, the cache takes what memory allows, up to `max_tokens`."""
    device, kernels, check = model.device, None, None
    if device.type == "cpu":
        if fast_paths and model.dtype == torch.float32 and not is_cuda(device):
            with fast_path("the CPU's kernels"):
                kernels = CpuKernels(model)
        if kernels is None:
            cpu_kernels.use_torch(model)
    default_attention = model.config._attn_implementation
    if (choice := _recall(model, kernels) if kernels else None) is None:
        model.set_attn_implementation("eager")  # the only one that has every feature
        check = SelfCheck(model)
        choice = _choose(model, check, kernels, default_attention, fast_paths=fast_paths)
        if kernels:
            kernels.remember(choice if isinstance(choice, _Sequential) else type(choice.model).__name__)

    def size(bytes_per_token: int, reserved: int = 0) -> int:
        room = max(0, memory.kv_cache_budget(device) - reserved) // max(1, bytes_per_token)
        return max(1, -(-(cache_tokens or min(max_tokens, room)) // BLOCK_SIZE)) * BLOCK_SIZE

    if isinstance(choice, RaggedRunner):
        tokens = size(choice.kv_cache.bytes_per_token, _reserve_state_slots(choice))
        runner = _allocate(choice, tokens, may_shrink=cache_tokens is None)
        return runner if check is None else _with_graphs(model, runner, check)
    note = " Its own cache is unusable, so each token recomputes the whole text."
    warnings.warn(
        f"{type(model).__name__} cannot run in ragged batches ({choice.reason}). "
        f"It runs one request at a time, without a prefix cache.{'' if choice.mode['caches'] else note}",
        RuntimeWarning,
        stacklevel=1,
    )
    return SequentialRunner(model, size(choice.bytes_per_token), **choice.mode)


def _choose(
    model: Any, check: SelfCheck, kernels: CpuKernels | None, default_attention: str, *, fast_paths: bool
) -> RaggedRunner | _Sequential:
    if kernels and (native := kernels.checked_native_runner(check)):
        return native
    try:
        runner = _checked_ragged_runner(model, check)
    except Exception as error:  # a model may fail in any way under an attention that it was not made for
        reason = str(error).partition("\n")[0]
        if kernels and not isinstance(error, NotImplementedError):  # it may pass, as a lack of memory does
            kernels.is_settled = False
    else:
        if kernels:
            kernels.use_checked_products(runner, check)
            return kernels.with_checked_attention(runner, check)
        return _with_fast_paths(model, runner, check) if fast_paths else runner
    mode = _sequential_mode(model, check, default_attention)
    sequential = SequentialRunner(model, 0, **mode)
    if kernels:
        kernels.use_checked_products(sequential, check)
    return _Sequential(reason, model.config._attn_implementation, mode, _bytes_per_token(sequential, check))


def _recall(model: Any, kernels: CpuKernels) -> RaggedRunner | _Sequential | None:
    """The choice that the self-checks made at an earlier load."""
    if (verdict := kernels.recall()) is None:
        return None
    if verdict == NativeLlama.__name__:
        return _make_cache(kernels.native_runner())
    kernels.use_products()
    if isinstance(verdict, list):
        model.set_attn_implementation((sequential := _Sequential(*verdict)).attention)
        return sequential
    runner = kernels.with_attention(_ragged_runner(model))
    model.set_attn_implementation(transformers_model.ATTENTION)
    return _make_cache(runner)


def _make_cache(runner: RaggedRunner) -> RaggedRunner:
    """A cache's layers are allocated by the first pass, which learns their shapes."""
    if isinstance(runner.model, NativeLlama):
        runner.model.bind(runner.kv_cache)
    else:
        runner.forward([TokenSpan(Sequence([0], BlockTable([0])), 0, 1)])
    return runner


def _layer_types(model: Any) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _checked_ragged_runner(model: Any, check: SelfCheck) -> RaggedRunner:
    """Switch the model to ragged attention and check it."""
    layers, runner = set(_layer_types(model)), _ragged_runner(model)
    attends = not layers or bool(layers & {*_ATTENTION_LAYERS, "chunked_attention", "hybrid"})
    if attends and "position_ids" not in inspect.signature(model.forward).parameters:
        raise NotImplementedError("it cannot be told its tokens' positions")
    model.set_attn_implementation(transformers_model.ATTENTION)
    error = check.error(runner)
    if attends and not runner.kv_cache.bytes_per_token:
        raise NotImplementedError("it has an attention of its own")
    if error > 1:
        raise NotImplementedError("its logits differ from those of the ordinary forward pass")
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    if ("sliding_attention" in layers if layers else window) and not runner.saw_window:
        raise NotImplementedError("it does not tell attention of its sliding window")
    return runner


def _ragged_runner(model: Any) -> RaggedRunner:
    """Unknown layers are refused outright: a short check misses long-context errors, and small ones."""
    layers, recurrent = _layer_types(model), mixers.recurrent_layers(model)
    known = _ATTENTION_LAYERS | _FEED_FORWARD_LAYERS
    if len(recurrent) == sum(kind in _RECURRENT_LAYERS for kind in layers):
        known |= _RECURRENT_LAYERS
    if chunked := llama4.attention_layers(model):
        known |= {"chunked_attention"}
    if others := set(layers) - known:
        raise NotImplementedError(f"it has layers of type {', '.join(sorted(others))}")
    ragged, threshold = transformers_model.TransformersModel(model), long_rope_threshold_of(model)
    if recurrent and threshold == math.inf:
        return HybridRunner(
            ragged, TorchAttention, CHECK_CACHE_TOKENS, threshold, mixers.RaggedMixers(recurrent), 2
        )
    if recurrent or getattr(model, "_is_stateful", False):
        raise NotImplementedError("it is recurrent")
    if chunked:
        return llama4.Llama4Runner(ragged, TorchAttention, CHECK_CACHE_TOKENS, threshold, chunked)
    return RaggedRunner(ragged, TorchAttention, CHECK_CACHE_TOKENS, threshold)


def _reserve_state_slots(runner: RaggedRunner) -> int:
    """Give recurrent state up to half of the cache's budget, and return its bytes."""
    if not isinstance(runner, HybridRunner):
        return 0
    slot_bytes = runner.state_cache.bytes_per_slot
    fitting = memory.kv_cache_budget(runner.model.device) // 2 // max(1, slot_bytes)
    runner.max_snapshots = min(fitting // 5, _MAX_SNAPSHOTS)
    runner.max_sequences = max(1, min(fitting - runner.max_snapshots, _MAX_STATE_SLOTS))
    return (runner.max_sequences + runner.max_snapshots) * slot_bytes


def _allocate(like: RaggedRunner, tokens: int, *, may_shrink: bool) -> RaggedRunner:
    """Allocate the KV cache now, so that one too large fails the load and not each request."""
    while True:
        try:
            return _make_cache(replace(like, cache_tokens=tokens))
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            if not may_shrink or tokens == BLOCK_SIZE:
                raise UsageError(
                    f"A cache of {tokens} tokens does not fit in memory beside the model.",
                    code="out_of_memory",
                    hint="Lower LocalOptions(cache_tokens=...), or use a smaller model.",
                ) from None
            tokens = tokens // BLOCK_SIZE // 2 * BLOCK_SIZE


def _sequential_mode(model: Any, check: SelfCheck, default_attention: str) -> dict[str, bool]:
    """Find the fastest way of calling the model that is right, and leave it with that attention."""
    recurrent = getattr(model, "_is_stateful", False) or any(
        kind not in ("full_attention", "sliding_attention", "chunked_attention")
        for kind in _layer_types(model)
    )
    # SDPA drops a soft cap, which a short check may not reach.
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    for chunks in (False,) if recurrent else (True, False):
        for attention in dict.fromkeys(["eager" if capped else default_attention, "eager"]):
            model.set_attn_implementation(attention)
            # The closer of the two, because in 16 bits the wrong one may come close enough.
            modes = [{"caches": True, "chunks": chunks, "positions": told} for told in (True, False)]
            errors = [_sequential_error(model, check, mode) for mode in modes]
            if min(errors) <= 1:
                return modes[errors.index(min(errors))]
    return {"caches": False, "chunks": False, "positions": False}  # the ordinary forward pass itself


def _sequential_error(model: Any, check: SelfCheck, mode: dict[str, bool]) -> float:
    with contextlib.suppress(Exception):
        runner = SequentialRunner(model, 0, **mode)
        if _past_key_values(runner, check.short) is not None:
            return check.error(runner)
    return math.inf


def _past_key_values(runner: SequentialRunner, tokens: list[int]) -> Any:
    sequence = Sequence(tokens)
    runner.forward([TokenSpan(sequence, 0, len(tokens))])
    return sequence.past_key_values


def _bytes_per_token(runner: SequentialRunner, check: SelfCheck) -> int:
    """The bytes that transformers' cache takes for each further token."""
    long, short = (memory.tensor_bytes(_past_key_values(runner, ids)) for ids in (check.long, check.short))
    return (long - short) // (len(check.long) - len(check.short))


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_paged(runner: RaggedRunner) -> bool:
    attention = runner.make_attention
    return isinstance(attention, DeviceBlockTables) or attention == PagedAttention.from_spans


def _with_fast_paths(model: Any, runner: RaggedRunner, check: SelfCheck) -> RaggedRunner:
    # Fusing projections would widen weights that are quantised or were left as they are stored.
    is_narrow = getattr(model, "is_quantized", False) or any(stored_weights(model))
    if fused_llama.supports(model) and not is_narrow:
        with fast_path("the fused Llama layers"):
            runner = check.verify(replace(runner, model=fused_llama.FusedLlama(model)))
    if is_cuda(model.device):
        with fast_path("the paged attention kernel"):
            self_check.check_paged_attention(check, runner)
            if isinstance(runner, llama4.Llama4Runner):  # it makes further tables for its chunks at each step
                runner.make_attention = PagedAttention.from_spans
            else:
                runner = check.verify(replace(runner, make_attention=DeviceBlockTables(model.device)))
        if _is_paged(runner) and isinstance(runner.model, fused_llama.FusedLlama):
            with fast_path("the fused Triton kernels"):
                runner = check.verify(replace(runner, model=runner.model.with_triton_kernels()))
    return runner


def _with_graphs(model: Any, runner: RaggedRunner, check: SelfCheck) -> ModelRunner:
    """CUDA graphs hold the addresses of the KV cache, so they are captured once it has its final size."""
    if type(runner) is not RaggedRunner:  # the others plan each step in ways that a graph cannot replay
        return runner
    if _is_paged(runner) and graphs.can_capture(model) and runner.cache_tokens >= CHECK_CACHE_TOKENS:
        with fast_path("CUDA graphs"):
            return check.verify(graphs.CUDAGraphRunner(runner))
    return runner


def can_sample_on(device: torch.device) -> bool:
    """Whether tokens can be sampled where the logits are."""
    if device.type == "cpu" and not is_cuda(device):  # which is what the check compares with
        return True
    with fast_path("sampling on the device"):
        self_check.check_sampling(device)
        return True
    return False
