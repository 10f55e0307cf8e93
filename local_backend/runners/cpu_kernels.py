"""Put a float32 model on the CPU's kernels, as far as the self-checks allow, and remember how far that is."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from local_backend import disk_cache
from local_backend.kernels.cpu import compiler, products, stored_weight, threads
from local_backend.kernels.cpu.paged_attention import CpuAttention
from local_backend.kernels.cpu.pool import ThreadPool
from local_backend.kernels.fallback import fast_path
from local_backend.loading import memory
from local_backend.runners import fused_llama, llama4, self_check
from local_backend.runners.native_llama import NativeLlama
from local_backend.runners.runner import ModelRunner, RaggedRunner, long_rope_threshold_of
from local_backend.runners.self_check import CHECK_CACHE_TOKENS, SelfCheck


class CpuKernels:
    """One model's use of the kernels. Each method that takes no `check` trusts an earlier verdict."""

    def __init__(self, model: Any) -> None:
        """Raises if this machine cannot run them."""
        self._model, self._pool = model, ThreadPool(threads.num_threads())
        self._attention = partial(CpuAttention, self._pool)
        self.is_settled = True
        """False once something has failed that is to be tried, and reported, at each load."""
        stored_weight.wrap_weights(model)
        weights = [weight for _, weight in stored_weight.stored_weights(model)]
        if any(weight.ndim == 3 for weight in weights):
            model.set_experts_implementation("eager")  # which takes one expert at a time
        kinds = [weight.matrix.kind for weight in weights]
        for kind in set(kinds):
            compiler.load(self._pool.target, products.build, kind)
        self._key = None
        if (files := getattr(model, "weight_files", None)) and not model.has_remote_code:
            source = disk_cache.source_digest(Path(disk_cache.__file__).parent)
            libraries = torch.__version__, transformers.__version__, compiler.version()
            config = type(model).__name__, model.config.to_json_string(use_diff=False)
            self._key = source, libraries, self._pool.target, self._pool.num_threads, config, files, kinds
        # torch's threads spin after each operation, on the cores that ours need. Little work is left to it.
        threads.set_torch_threads(1)

    def recall(self) -> Any:
        """What `remember` was given for the same weights, code and processor, or `None`."""
        return json.loads((self._key and disk_cache.read("verdicts", self._key)) or "null")

    def remember(self, verdict: object) -> None:
        if self._key and self.is_settled:
            disk_cache.write("verdicts", self._key, json.dumps(verdict).encode())

    def native_runner(self) -> RaggedRunner:
        native, threshold = NativeLlama(self._model, self._pool), long_rope_threshold_of(self._model)
        return RaggedRunner(native, self._attention, CHECK_CACHE_TOKENS, threshold)

    def checked_native_runner(self, check: SelfCheck) -> RaggedRunner | None:
        if fused_llama.supports(self._model):
            with fast_path("the fused Llama layers"):
                return self._verify_attention(self.native_runner(), check)
            self.is_settled = False
        return None

    def use_products(self) -> None:
        stored_weight.use_kernels(self._model, self._pool)

    def use_checked_products(self, runner: ModelRunner, check: SelfCheck) -> None:
        with fast_path("the CPU's matrix kernels"):
            self.use_products()
            check.verify(runner)
            return
        self.is_settled = False
        use_torch(self._model)

    def with_attention(self, runner: RaggedRunner) -> RaggedRunner:
        if isinstance(runner, llama4.Llama4Runner):  # it calls attention in a way of its own
            return runner
        return replace(runner, make_attention=self._attention)

    def with_checked_attention(self, runner: RaggedRunner, check: SelfCheck) -> RaggedRunner:
        with fast_path("the CPU's attention kernel"):
            return self._verify_attention(self.with_attention(runner), check)
        self.is_settled = False
        return runner

    def _verify_attention(self, runner: RaggedRunner, check: SelfCheck) -> RaggedRunner:
        check.verify(runner)
        if runner.make_attention is self._attention:
            self_check.check_storing_attention(self._attention, runner.kv_cache)
        return runner


def use_torch(model: Any) -> None:
    """Give torch its threads, and the model float32 weights if there is room for them."""
    stored_weight.use_kernels(model, None)
    if (
        4 * sum(weight.numel() for _, weight in stored_weight.stored_weights(model))
        < memory.physical_bytes() / 2
    ):
        stored_weight.unwrap_weights(model)
    threads.set_torch_threads(threads.num_threads())
