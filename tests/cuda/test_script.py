import json
import subprocess

from tests.support.parts import ROOT


def test_gpu_check_runs_every_step_at_toy_size(tmp_path):
    command = [ROOT / "scripts/gpu-check", "--device", "cpu", "--report", tmp_path / "report.json"]
    # At toy size the 8B shape differs from the 1B only in how it is loaded, which `bandwidth` covers.
    command += ["--only", "1B", "bandwidth", "windows", "soft cap", "sinks", "position table"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    steps = json.loads((tmp_path / "report.json").read_text())["steps"]
    assert {name.partition(",")[0] for name in steps} == {"parity", "bandwidth", "structured", "free_text"}
    assert all(step["passed"] for step in steps.values())
