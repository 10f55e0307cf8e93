"""Check the CUDA path against plain transformers and time it, on random weights of real shapes.

It needs no network. It fails if a step fails, or if a fast path falls back; speed targets are only reported.
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu import wheels

_SECONDS = 450
_SMALL_SHAPES = "windows", "soft cap", "sinks", "position table", "experts", "hybrid"
# What matters most comes first, in case time runs out.
_PLAN = [
    ("parity", "1B"),
    ("parity", "8B"),
    ("bandwidth", "8B"),
    ("structured", "1B"),
    ("structured", "8B"),
    ("mixed", "8B"),
    ("top_p", "1B"),
    *(("parity", shape) for shape in _SMALL_SHAPES),
    ("kernels", "fused layers"),
    ("kernels", "attention"),
    ("free_text", "1B"),
]


def is_ours(warning: warnings.WarningMessage) -> bool:
    return warning.category is RuntimeWarning and "local_backend" in warning.filename


def attempt(step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    started = time.monotonic()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = {"passed": True} | step()
        except Exception:
            found = {"passed": False, "error": traceback.format_exc()[-1500:]}
    if declined := sorted({str(one.message) for one in caught if is_ours(one)}):
        found |= {"passed": False, "warnings": declined}
    found["seconds"] = time.monotonic() - started
    return {name: float(f"{value:.3g}") if type(value) is float else value for name, value in found.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at toy size")
    parser.add_argument("--report", type=Path, default=Path(".cache/gpu-report.json"))
    parser.add_argument("--only", nargs="+", default=[""], help="run the steps whose names hold one of these")
    offline = parser.add_argument_group("for a host that has torch and transformers, but no network")
    either = offline.add_mutually_exclusive_group()
    either.add_argument("--pack", type=Path, metavar="DIR", help="download the other wheels, and run nothing")
    either.add_argument("--wheels", type=Path, metavar="DIR", help="import what the host lacks from these")
    offline.add_argument(
        "--python-version", metavar="3.N", help="the host's, for --pack; by default this one"
    )
    offline.add_argument("--platform", metavar="TAG", help="likewise, such as manylinux_2_35_x86_64")
    arguments = parser.parse_args()
    if (arguments.python_version or arguments.platform) and not arguments.pack:
        parser.error("--python-version and --platform go with --pack")
    if arguments.wheels and not arguments.wheels.is_dir():
        parser.error(f"{arguments.wheels} is not a folder. Make it with --pack, where there is a network.")
    plan = {f"{step}, {shape}": (step, shape) for step, shape in _PLAN}
    arguments.plan = {name: one for name, one in plan.items() if any(part in name for part in arguments.only)}
    if not arguments.plan:
        parser.error(f"no step is named so: {'; '.join(plan)}")
    return arguments


def prepare_imports(arguments: argparse.Namespace, folder: Path) -> dict[str, Any]:
    """Exit unless all that is needed can be imported. Returns what the report says of it."""
    found: dict[str, Any] = {}
    if arguments.wheels:
        found["wheels"] = wheels.unpack(arguments.wheels, folder / "site")
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))  # and not in the home folder
    names = ["triton", *(need.name for need in wheels.requirements())]
    versions = {name: wheels.installed_version(name) for name in names}
    if missing := [name for name, version in versions.items() if version is None]:
        sys.exit(
            f"gpu-check needs {', '.join(missing)}. Run scripts/setup --dev, or set PYTHON. "
            "Without a network, see --pack and --wheels in --help."
        )
    if unmet := [str(need) for need in wheels.requirements() if not wheels.is_met(need)]:
        print(f"Going on, though the installed versions are not {', '.join(unmet)}.", flush=True)
    return found | {name: versions[name] for name in ("torch", "transformers", "triton", "llguidance")}


def run(arguments: argparse.Namespace, folder: Path) -> None:
    report = prepare_imports(arguments, folder)
    report["steps"] = results = {name: {"passed": False, "error": "time ran out"} for name in arguments.plan}

    def save() -> None:
        arguments.report.parent.mkdir(parents=True, exist_ok=True)
        arguments.report.write_text(json.dumps(report, indent=1) + "\n")

    def give_up() -> None:
        print(
            f"Out of time. What was finished is in {arguments.report}. See --only for the rest.", flush=True
        )
        shutil.rmtree(folder, ignore_errors=True)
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

    from gpu import kernels, parity, steps
    from gpu.bench import Bench
    from gpu.rehearsal import rehearsal

    if not (is_toy or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. Install a CUDA build of it, or rehearse with --device cpu.")
    report["device"] = (
        "a CPU at toy size: the speeds mean nothing" if is_toy else torch.cuda.get_device_name()
    )
    save()
    known = [parity.parity, parity.mixed, parity.top_p, kernels.kernels]
    known += [steps.bandwidth, steps.structured, steps.free_text]
    functions = {function.__name__: function for function in known}
    with rehearsal() if is_toy else contextlib.nullcontext():
        bench = Bench(arguments.device, folder)
        for name, (step, shape) in arguments.plan.items():
            results[name] = attempt(functools.partial(functions[step], bench, shape))
            print(name, json.dumps(results[name]), flush=True)
            save()
    passed = sum(found["passed"] for found in results.values())
    print(f"{passed}/{len(results)} steps pass. The report is in {arguments.report}.")
    sys.exit(passed < len(results))


def main() -> None:
    arguments = parse_arguments()
    if arguments.pack:
        packed = wheels.pack(arguments.pack, arguments.python_version, arguments.platform)
        size = sum(wheel.stat().st_size for wheel in packed) / 2**20
        print(
            f"{len(packed)} wheels, {size:.0f} MiB. On the host: scripts/gpu-check --wheels {arguments.pack}"
        )
    else:
        with tempfile.TemporaryDirectory() as folder:
            run(arguments, Path(folder))


if __name__ == "__main__":
    main()
