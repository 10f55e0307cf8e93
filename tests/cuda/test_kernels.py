"""The attention kernels: interpreted against plain attention, and compiled for real GPUs."""

import os
import random
import subprocess
import sys

import pytest
import torch

from local_backend.kernels.cuda import paged_attention
from local_backend.runners import self_check
from local_backend.runners.batch import AttentionConfig, LayerCache
from tests.support.parts import ROOT

# Heads, heads of keys, the size of a key and of a value, the attention config, the dtype.
LAYERS = {
    "grouped": (8, 2, 16, 16, {}, torch.float32),
    "seven to a group, float16": (7, 1, 64, 64, {}, torch.float16),
    "more than one group, odd sizes": (12, 1, 24, 10, {}, torch.float32),
    "window": (2, 2, 16, 16, {"window": 19}, torch.float32),
    "soft cap": (2, 1, 96, 96, {"softcap": 0.7, "window": 70}, torch.float32),
    "sinks": (4, 2, 8, 8, {"sinks": torch.tensor([3.0, -1.0, 0.0, 50.0]), "window": 5}, torch.float32),
}


@pytest.mark.parametrize("small_step", [0, 256], ids=["whole", "split"])
@pytest.mark.parametrize("layer", LAYERS)
def test_ragged_rows(monkeypatch, layer, small_step):
    monkeypatch.setattr(paged_attention, "SMALL_STEP", small_step)
    monkeypatch.setattr(paged_attention, "_MAX_SPLITS", 4)
    heads, shared, key, value, config, dtype = LAYERS[layer]
    rng = random.Random(layer)
    starts = [0, rng.randrange(64), rng.randrange(64, 300), 63]
    rows = [(start, start + size) for start, size in zip(starts, (1, rng.randint(17, 22), 1, 2), strict=True)]
    cache = LayerCache(torch.empty(0, shared * (key + value), dtype=dtype), shared, key, value)
    gap = self_check.attention_error(heads, cache, AttentionConfig(key**-0.5, **config), rows)
    assert gap < (1e-5 if dtype == torch.float32 else 1e-3)


def test_they_compile_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.cuda.compile_kernels"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [line.split() for line in done.stdout.splitlines()]
    assert {(name, target) for name, target, _ in built} == {
        (name, target) for name in ("attend", "merge") for target in ("sm_80", "sm_90")
    }
    room = {"sm_80": 99 * 1024, "sm_90": 227 * 1024}  # the least among the cards of each generation
    assert all(int(shared) <= room[target] for _, target, shared in built)
