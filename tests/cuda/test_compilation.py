"""The kernels compile for real cards, and fit them. Nothing is launched."""

import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.gpu.shapes import HEAD_SHAPES, LAYER_SHAPES
from tests.cuda.compile_kernels import SHARED_MEMORY, STEPS
from tests.support.parts import ROOT

JOBS = [("attention", name, "bfloat16") for name in HEAD_SHAPES]
JOBS += [("layer", name, "bfloat16") for name in LAYER_SHAPES]
JOBS += [("attention", "Gemma 4, large", "float32"), ("layer", "Qwen3 32B", "float16")]
JOBS += [("top_p", "any", "float32")]
SHARES = 2  # of each card's jobs, for xdist
MOST_SPILLED = 64  # bytes, since each release of ptxas moves a few registers


def compile_for(capability, shared_memory, jobs, cache):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [
        sys.executable,
        "-m",
        "tests.cuda.compile_kernels",
        json.dumps([capability, shared_memory, jobs]),
    ]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("capability", SHARED_MEMORY, ids="sm_{}".format)
def test_every_shape_fits_at_the_first_try(tmp_path, capability, share):
    jobs, room = JOBS[share::SHARES], SHARED_MEMORY[capability]
    built = compile_for(capability, room, jobs, tmp_path)
    assert [one for one in built if one["shared"] > room or one["spills"] > MOST_SPILLED] == []
    # Only the two sizes of tile may need a kernel each, and the self-check at load compiles both.
    compiled = Counter((one["name"], one["shape"], one["dtype"]) for one in built)
    for part, *kind in jobs:
        if part == "attention":
            assert compiled["attend", *kind] in (1, 2)
            assert compiled["merge", *kind] <= 1
        elif part == "layer":
            counts = [compiled[name, *kind] for name in ("add_norm", "rotate_and_store", "silu_product")]
            assert counts == [2, 1, 1]
        else:
            assert compiled["search", *kind] == 1


def test_a_card_with_less_room_than_expected_gets_smaller_blocks(tmp_path):
    room = 24 * 1024
    built = compile_for(90, room, [("attention", "Llama 3.2 1B", "float16")], tmp_path)
    attends = [one for one in built if one["name"] == "attend"]
    assert attends[0]["shared"] > room
    assert all((one["launches"] > 0) == (one["shared"] <= room) for one in attends)
    assert sum(one["launches"] for one in attends) == len(STEPS)
