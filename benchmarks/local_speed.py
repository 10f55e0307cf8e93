"""The local engine beside llama-server and transformers, on the same weights, prompts and threads. Linux.

Build the llama-server peer first: scripts/build-llama-server DIR. It counts at the best of its slots.
hfclient's memory and its start, which runs to the first token, leave out its imports. Its first run fills
HFCLIENT_CACHE, so they are those of a warm cache if it was warm already, or from three rounds on.
"""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from speed import trial
from speed.trial import Result, Trial, cell
from speed.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
OURS = {"hfclient lossless": {}, "hfclient int8": {"quantize": "int8"}}
# On free text, each of ours meets the peer's weights of the same size.
SAME_SIZE = {"hfclient lossless": "llama-server f16", "hfclient int8": "llama-server q8_0"}
Results = dict[str, Result]


def llama_weights(model: str, programs: Path) -> dict[str, Path]:
    files = {bits: ROOT / ".cache" / f"{Path(model).name}-{bits}.gguf" for bits in ("f16", "q8_0")}
    if not files["q8_0"].exists():
        files["f16"].parent.mkdir(exist_ok=True)
        for command in (
            [sys.executable, ROOT / "scripts/make_gguf.py", model, files["f16"], "f16"],
            [programs / "llama-quantize", files["f16"], files["q8_0"], "q8_0"],
        ):
            subprocess.run(command, check=True, capture_output=True)
    return files


def llama_options(model: str, build: Path) -> dict[str, dict[str, Any]]:
    """By the contender's name."""
    programs = build / "build/bin"
    return {
        f"llama-server {bits}": {"program": str(programs / "llama-server"), "weights": path, "slots": 1}
        for bits, path in llama_weights(model, programs).items()
    }


def compare(arguments: argparse.Namespace, workload: str, callers: int) -> Results:
    is_free = WORKLOADS[workload]().schema is None
    ours = Trial(
        "ours", {}, arguments.model, workload, callers, callers if callers > 1 else arguments.singles
    )
    print(f"\n{arguments.model}, {workload}, {callers} at once")
    print(f"{'':30}objects/s  tokens/s  first s  start s  peak MiB  x weights  imports MiB  valid  accuracy")

    def run(name: str, one: Trial) -> Result:
        show(name, found := trial.run(one))
        return found

    trials = {name: ours._replace(options=options) for name, options in OURS.items()}
    runs = {name: [run(name, one)] for name, one in trials.items()}
    for name, options in (llama_options(arguments.model, arguments.llama) if arguments.llama else {}).items():
        tried = []
        for slots in arguments.slots if callers > 1 and arguments.slots else [callers]:
            one = ours._replace(kind="llama_server", options=options | {"slots": slots})
            tried.append((run(f"{name}, {slots} slots", one), one))
        found, trials[name] = max(tried, key=lambda pair: speed_of(pair[0], is_free))
        runs[name] = [found]
    # Machines drift, so the rounds are interleaved.
    for _, name in itertools.product(range(arguments.rounds - 1), trials):
        runs[name].append(run(name, trials[name]))
    results = {name: trial.medians(found) for name, found in runs.items()}
    if arguments.rounds > 1:
        print(f"Medians of {arguments.rounds} rounds:")
        for name, found in results.items():
            show(name, found)

    others = {}
    if "generate" in arguments.others:
        count = ours.count if callers > 1 else max(1, ours.count // 4)
        others["transformers generate"] = ours._replace(kind="generate", count=count)
    if callers > 1 and is_free and "continuous" in arguments.others:
        others["transformers continuous"] = ours._replace(kind="continuous")
    if callers > 1 and not is_free and "plain" in arguments.others:
        others["hfclient plain float32"] = ours._replace(options={"fast_paths": False})
    results |= {name: run(name, one) for name, one in others.items()}
    show_ratios(results, is_free)
    return results


def show(name: str, found: Result) -> None:
    speeds = cell(found.objects, 9, 2) + cell(found.tokens, 10, 1)
    waits = cell(found.first_token, 9, 3) + cell(found.start, 9, 2)
    memory = cell(found.megabytes, 10, 0) + cell(found.times_weights, 11, 2) + cell(found.imports, 13, 0)
    quality = cell(found.valid, 7, 2) + cell(found.accuracy, 10, 3)
    print(f"{name:30}{speeds}{waits}{memory}{quality}".rstrip(), flush=True)


def show_ratios(results: Results, is_free: bool) -> None:
    unit = "tokens/s" if is_free else "objects/s"
    for name in OURS:
        for prefix in (SAME_SIZE[name] if is_free else "llama-server", "transformers"):
            if peer := fastest(results, prefix, is_free):
                ratio = speed_of(results[name], is_free) / speed_of(results[peer], is_free)
                print(f"{name}: {ratio:.2f} times the {unit} of {peer}")


def speed_of(found: Result, is_free: bool) -> float:
    return found.tokens if is_free else found.objects


def fastest(results: Results, prefix: str, is_free: bool = False) -> str | None:
    names = [name for name in results if name.startswith(prefix)]
    return max(names, key=lambda name: speed_of(results[name], is_free), default=None)


def draw(by_callers: dict[int, Results], title: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    colours = {"transformers": "#aaa", "llama-server": "#aaa"}
    colours |= {"hfclient lossless": "#1766b5", "hfclient int8": "#6aa5e0"}
    figure, (panels,) = pyplot.subplots(
        1, len(by_callers), figsize=(8, 2.3), sharey=True, squeeze=False, layout="constrained"
    )
    for panel, (callers, results) in zip(panels, by_callers.items(), strict=True):
        speeds = {label: results[name].objects for label in colours if (name := fastest(results, label))}
        bars = panel.barh(list(speeds), list(speeds.values()), color=[colours[label] for label in speeds])
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set(title="One at a time" if callers == 1 else f"{callers} at once", xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama", type=Path, help="the DIR of the build; without it llama-server is left out"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--callers", nargs="+", type=int, default=[1, 32], help="how many ask at once")
    parser.add_argument(
        "--slots", nargs="+", type=int, help="llama-server's, to try; by default one a caller"
    )
    parser.add_argument("--singles", type=int, default=16, help="how many are asked one at a time")
    parser.add_argument("--rounds", type=int, default=3, help="for hfclient and llama-server")
    others = ["generate", "continuous", "plain"]
    parser.add_argument("--others", nargs="*", choices=others, default=[], help="slow, so each runs once")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the first workload in")
    arguments = parser.parse_args()
    if arguments.chart and not importlib.util.find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    title = f"Objects per second: {Path(arguments.model).name}, {trial.contenders.THREADS} CPU cores"
    for workload in arguments.workloads:
        results = {callers: compare(arguments, workload, callers) for callers in arguments.callers}
        if arguments.chart and workload == arguments.workloads[0]:
            draw(results, title, arguments.chart)


if __name__ == "__main__":
    main()
