"""Compile what real layers launch, for a card that is not there. Prints each kernel's needs as JSON.

It is a program of its own, since an interpreting Triton cannot compile. Only Triton's driver is replaced, so
the arguments, their specialisation and the refusal of a kernel that is too large are those of a real launch.
"""

import contextlib
import io
import json
import os
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.shapes import HEAD_SHAPES, run_layer
from local_backend.kernels import nucleus
from local_backend.kernels.cuda import paged_attention, tuning
from local_backend.kernels.cuda.triton_ops import TritonOps

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# Graphs of each kind and an eager step, whose inputs are slices with any alignment.
STEPS = (1, 2, 64, 256, 388, 640, 1024, 1025)


class AbsentCard:
    """Triton's driver, as far as a launch needs it."""

    def __init__(self, capability, shared_memory):
        self.target, self.built, self.log = GPUTarget("cuda", capability, 32), [], io.StringIO()
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": shared_memory},
            load_binary=lambda *given: (object(), 0, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target

    def launcher_cls(self, source, metadata):
        spills = re.findall(r"(\d+) bytes spill stores", self.log.getvalue())
        kernel = {"name": metadata.name, "shared": metadata.shared, "spills": int(spills[-1]), "launches": 0}
        self.built.append(kernel)
        return lambda *given: kernel.update(launches=kernel["launches"] + 1)


def attention(name, dtype):
    heads, cache, config = HEAD_SHAPES[name].layer(dtype, torch.device("cpu"))
    for at, count in enumerate(STEPS):
        inputs = torch.zeros(16, dtype=torch.long)[at:]
        query = torch.empty(count, heads, cache.key_size, dtype=dtype)
        paged_attention.PagedAttention(inputs[:4], inputs[4:])(query, cache, config)


def layer(name, dtype):
    for count in (1, 2, 3):
        run_layer(TritonOps, name, count, dtype, torch.device("cpu"))


def top_p(name, dtype):
    for rows, width in (1, 128256), (64, 151669):
        nucleus.search_threshold(torch.empty(rows, width, dtype=dtype), torch.empty(rows, 1, dtype=dtype))


def main(capability, shared_memory, jobs):
    os.environ["TRITON_DUMP_PTXAS_LOG"] = "1"
    card = AbsentCard(capability, shared_memory)
    triton.runtime.driver.set_active(card)
    tuning.card_of = lambda device: tuning.Card(capability // 10, SHARED_MEMORY[capability])
    for part, name, dtype in jobs:
        card.built = []
        with contextlib.redirect_stdout(card.log):
            {"attention": attention, "layer": layer, "top_p": top_p}[part](name, getattr(torch, dtype))
        for kernel in card.built:
            print(json.dumps({"shape": name, "dtype": dtype, **kernel}), flush=True)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
