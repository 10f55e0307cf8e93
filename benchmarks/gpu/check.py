"""Check the CUDA path against plain transformers and time it, on random weights of real shapes.

It needs no network. It fails if a step fails, or if a fast path falls back; speed targets are only reported.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

_SECONDS = 450
_NEEDS = (
    "torch",
    "transformers",
    "triton",
    "llguidance",
    "anyio",
    "httpx",
    "jsonschema",
    "pydantic",
    "tenacity",
)
_PLAN = [
    *(("parity", shape) for shape in ("1B", "8B", "windows", "soft cap", "sinks", "position table")),
    ("bandwidth", "8B"),
    ("structured", "1B"),
    ("structured", "8B"),
    ("free_text", "1B"),
]


def is_ours(warning: warnings.WarningMessage) -> bool:
    return warning.category is RuntimeWarning and "local_backend" in warning.filename


def attempt(step: Callable[[str], dict[str, Any]], shape: str) -> dict[str, Any]:
    started = time.monotonic()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = {"passed": True} | step(shape)
        except Exception:
            found = {"passed": False, "error": traceback.format_exc()[-1500:]}
    if declined := sorted({str(one.message) for one in caught if is_ours(one)}):
        found |= {"passed": False, "warnings": declined}
    found["seconds"] = time.monotonic() - started
    return {name: float(f"{value:.3g}") if type(value) is float else value for name, value in found.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at toy size")
    parser.add_argument("--report", type=Path, default=Path(".cache/gpu-report.json"))
    parser.add_argument("--only", nargs="+", default=[""], help="run the steps whose names hold one of these")
    arguments = parser.parse_args()
    plan = {f"{step}, {shape}": (step, shape) for step, shape in _PLAN}
    plan = {name: step for name, step in plan.items() if any(part in name for part in arguments.only)}
    if not plan:
        parser.error(f"no step is named so: {_PLAN}")
    if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
        sys.exit(f"gpu-check needs {', '.join(missing)}. Run scripts/setup --dev, or set PYTHON.")
    report: dict[str, Any] = {name: importlib.metadata.version(name) for name in _NEEDS[:4]}
    report["steps"] = steps = {name: {"passed": False, "error": "time ran out"} for name in plan}

    def save() -> None:
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        arguments.report.write_text(json.dumps(report, indent=1) + "\n")

    def give_up() -> None:
        print(f"Out of time. What was finished is in {arguments.report}.", flush=True)
        os._exit(1)  # a kernel that hangs cannot be interrupted

    watchdog = threading.Timer(_SECONDS, give_up)
    watchdog.daemon = True
    watchdog.start()
    is_toy = arguments.device == "cpu"
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TRITON_INTERPRET": str(int(is_toy)),
    }
    import torch

    from gpu.rehearsal import rehearsal
    from gpu.steps import Bench

    if not (is_toy or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. Install a CUDA build of it, or rehearse with --device cpu.")
    report["device"] = (
        "a CPU at toy size: the speeds mean nothing" if is_toy else torch.cuda.get_device_name()
    )
    save()
    with tempfile.TemporaryDirectory() as folder, rehearsal() if is_toy else contextlib.nullcontext():
        bench = Bench(arguments.device, folder)
        for name, (step, shape) in plan.items():
            steps[name] = attempt(getattr(bench, step), shape)
            print(name, json.dumps(steps[name]), flush=True)
            save()
    failed = [name for name, found in steps.items() if not found["passed"]]
    print(f"{len(steps) - len(failed)}/{len(steps)} steps pass. The report is in {arguments.report}.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
