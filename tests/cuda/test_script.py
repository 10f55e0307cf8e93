import json
import subprocess

import pytest

from tests.support.parts import ROOT

# At toy size the 8B shape differs from the 1B only in how it is loaded, which `bandwidth` and `mixed` cover.
SHARES = {
    "speed": ["bandwidth, 8B", "structured, 1B", "free_text, 1B", "mixed, 8B", "top_p, 1B"],
    "parity": [
        *(f"parity, {shape}" for shape in ("1B", "windows", "soft cap", "sinks", "position table")),
        *("parity, experts", "parity, hybrid", "kernels, fused layers", "kernels, attention"),
    ],
}


@pytest.mark.parametrize("share", SHARES)
def test_gpu_check_runs_every_step_at_toy_size(tmp_path, share):
    command = [ROOT / "scripts/gpu-check", "--device", "cpu", "--report", tmp_path / "report.json"]
    done = subprocess.run([*command, "--only", *SHARES[share]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert set(steps) == set(SHARES[share])
    assert all(step["passed"] for step in steps.values())
    if share == "parity":
        assert steps["parity, 1B"]["has graphs"]
        assert steps["parity, experts"]["has graphs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--wheels", "no such folder"], "Make it with --pack"),
        (["--platform", "manylinux_2_35_x86_64"], "go with --pack"),
        (["--pack", "unused", "--platform", "linux"], "such as manylinux_2_35_x86_64"),
        (["--pack", "unused", "--python-version", "cp312"], "such as 3.12"),
        (["--only", "nothing"], "parity, 1B"),
    ],
)
def test_bad_arguments(arguments, message):
    done = subprocess.run([ROOT / "scripts/gpu-check", *arguments], capture_output=True, text=True)
    assert done.returncode
    assert message in done.stderr
