"""A forward pass on the CPU's kernels, against the machine's memory bandwidth and arithmetic peak.

Both limits are measured on the same threads between the passes, since a shared machine's speed drifts.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from hfclient import LocalOptions
from local_backend.engine.block_pool import BlockTable
from local_backend.engine.sequence import Sequence, TokenSpan
from local_backend.kernels.cpu import compiler, threads
from local_backend.kernels.cpu.language import F32, I32, Module, Record, Variable, structure
from local_backend.kernels.cpu.pool import Operation, Program, Step, ThreadPool
from local_backend.kernels.cpu.stored_weight import stored_weights
from local_backend.loading import loader
from local_backend.runners import selection

CONTEXT = 64
TASK_BYTES, TASK_ROUNDS, SUMS = 1_024_000, 20_000, 12
STREAMS = 4  # a core reads several at once faster than one


class Probe(Operation):
    """Its results are stored at `sink`, so that the compiler keeps the work."""

    _fields_ = structure("memory sink")


def build(module: Module) -> None:
    lanes = module.target.lanes
    with module.function("read", 3) as code:
        op, total = Record(code.arguments[0], Probe), code.zeros(I32, 16)
        start = (op.memory + code.arguments[2] * TASK_BYTES).pointer(I32)
        length = TASK_BYTES // 4 // STREAMS
        for at in code.range(0, length, 16):
            for stream in range(0, STREAMS * length, length):
                (start + stream + at + 192).prefetch()
                total += (start + stream + at).load(16)
        op.sink.pointer(I32).store(total)
    with module.function("multiply", 3) as code:
        op = Record(code.arguments[0], Probe)
        factor = op.memory.pointer(F32).load(lanes)
        sums = [Variable(factor + float(number)) for number in range(SUMS)]
        for _ in code.range(0, TASK_ROUNDS):
            for total in sums:
                total.set(code.math("fma", factor, factor, total))
        op.sink.pointer(F32).store(sum(sums[1:], sums[0]))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@torch.inference_mode()
def measure(name: str, quantize: str | None, rounds: int) -> None:
    model, _ = loader.load(name, LocalOptions(device="cpu", quantize=quantize), None)
    runner, pool = selection.choose_runner(model, 512, 512), ThreadPool(threads.num_threads())
    weights = dict(stored_weights(model))
    embeddings = model.get_input_embeddings().weight
    in_layers = [one for one in weights.values() if one is not embeddings and one is not model.lm_head.weight]
    num_bytes = sum(one.matrix.data.nbytes for one in (*in_layers, model.lm_head.weight))
    memory, sink = np.random.default_rng(0).random(num_bytes // 4, np.float32) + 1, np.empty(16, np.float32)

    def probe(kernel: str, tasks: int) -> float:
        address = compiler.load(pool.target, build)(kernel)
        program = Program([Probe(address, 0, tasks, 1, memory.ctypes.data, sink.ctypes.data)])
        return tasks / seconds(partial(pool.run, program, Step(1)))

    def step(count: int) -> None:
        sequence = Sequence([5] * (CONTEXT + count), BlockTable(list(range(32))))
        runner.logits(runner.forward([TokenSpan(sequence, CONTEXT, CONTEXT + count)]))

    runner.forward([TokenSpan(Sequence([5] * CONTEXT, BlockTable(list(range(32)))), 0, CONTEXT)])
    print(f"{name}, {quantize or 'lossless'}, {pool.num_threads} threads, {pool.target.lanes} lanes")
    print("tokens      ms    GB/s  of bandwidth  GFLOP/s  of the float32 peak")
    for count in (1, 8, 32, 256):
        flops = 2 * (count * sum(one.numel() for one in in_layers) + model.lm_head.weight.numel())
        rows = []
        for _ in range(rounds):
            bandwidth = TASK_BYTES * probe("read", num_bytes // TASK_BYTES)
            peak = 2 * pool.target.lanes * SUMS * TASK_ROUNDS * probe("multiply", 200 * pool.num_threads)
            took = seconds(partial(step, count))
            rows.append((took, num_bytes / took / bandwidth, bandwidth, flops / took / peak, peak))
        took, of_bandwidth, bandwidth, of_peak, peak = map(statistics.median, zip(*rows, strict=True))
        print(
            f"{count:6}{1000 * took:8.1f}{num_bytes / took / 1e9:8.1f}"
            f"{of_bandwidth:8.0%} of {bandwidth / 1e9:2.0f}"
            f"{flops / took / 1e9:9.0f}{of_peak:14.0%} of {peak / 1e9:3.0f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    os.environ["HFCLIENT_CACHE"] = os.devnull  # the cache's key does not cover this file's kernels
    for quantize in (None, "int8"):
        measure(arguments.model, quantize, arguments.rounds)


if __name__ == "__main__":
    main()
