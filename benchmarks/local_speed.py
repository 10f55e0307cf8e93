"""The local engine beside llama-server and transformers, on the same weights, prompts and threads. Linux.

Build the llama-server peer first: scripts/build-llama-server DIR. It counts at the best of its settings.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from speed import trial
from speed.workloads import WORKLOADS

ROOT = Path(__file__).parents[1]
MANY = 32
Results = dict[tuple[str, int], trial.Result]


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


def compare(arguments: argparse.Namespace, workload: str) -> Results:
    results: Results = {}
    trials: dict[tuple[str, int], Callable[[], trial.Result]] = {}
    is_free = WORKLOADS[workload]().schema is None
    print(f"\n{arguments.model}, {workload}")
    print(f"{'':28}callers  objects/s  tokens/s  first token  peak MB  valid  accuracy")

    def enter(name: str, kind: str, callers: int, count: int, **options: object) -> None:
        trials[name, callers] = functools.partial(
            trial.run, kind, arguments.model, workload, callers, count, **options
        )
        show(name, callers, trials[name, callers]())

    def settle(callers: int) -> None:
        """Machines drift, so rerun hfclient and the best llama-server interleaved, and keep the medians."""
        rivals = [key for key in results if key[0].startswith("llama") and key[1] == callers]
        runs = {key: [results[key]] for key in (("hfclient", callers), max(rivals, key=results.__getitem__))}
        for _, key in itertools.product(range(arguments.rounds - 1), runs):
            runs[key].append(trials[key]())
        for key in rivals:
            del results[key]
        for (name, _), found in runs.items():
            print(f"Median of {', '.join(f'{one.objects:.2f}' for one in found)}:")
            show(name, callers, statistics.median_low(found))

    def show(name: str, callers: int, found: trial.Result) -> None:
        results[name, callers] = found
        first = f"{1000 * found.first_token:.0f} ms" if found.first_token else ""
        quality = "" if is_free else f"{found.valid:7.2f}{found.accuracy:10.3f}"
        print(
            f"{name:28}{callers:7}{found.objects:11.2f}{found.tokens:10.1f}{first:>13}"
            f"{found.megabytes:9.0f}{quality}",
            flush=True,
        )

    for callers, count in (1, arguments.singles), (MANY, MANY):
        enter("hfclient", "ours", callers, count)
        if arguments.llama:
            programs = arguments.llama / "build/bin"
            weights = llama_weights(arguments.model, programs)
            for bits, slots in itertools.product(weights, arguments.slots if callers > 1 else [1]):
                options = {
                    "program": str(programs / "llama-server"),
                    "weights": weights[bits],
                    "slots": slots,
                }
                enter(f"llama-server {bits}, {slots} slots", "llama_server", callers, count, **options)
            if arguments.rounds > 1:
                settle(callers)
        if "generate" in arguments.others:
            enter("transformers generate", "generate", callers, count if callers > 1 else max(1, count // 4))
        if callers > 1 and is_free and "continuous" in arguments.others:
            enter("transformers continuous", "continuous", callers, count)
        if callers > 1 and not is_free and "plain" in arguments.others:
            enter("hfclient plain float32", "ours", callers, count, fast_paths=False)
    for callers, peer in itertools.product((1, MANY), ("llama-server", "transformers")):
        if speed := best(results, peer, callers, is_free):
            ratio = best(results, "hfclient", callers, is_free) / speed
            print(f"At {callers}: {ratio:.2f} times the best of {peer}")
    return results


def best(results: Results, name: str, callers: int, in_tokens: bool = False) -> float:
    found = [one for (whose, many), one in results.items() if whose.startswith(name) and many == callers]
    return max((one.tokens if in_tokens else one.objects for one in found), default=0)


def draw(results: Results, title: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    names = ["transformers", "llama-server", "hfclient"]
    figure, panels = pyplot.subplots(1, 2, figsize=(8, 2), sharey=True, layout="constrained")
    for panel, callers, label in zip(panels, (1, MANY), ("One at a time", f"{MANY} at once"), strict=True):
        bars = panel.barh(
            names, [best(results, name, callers) for name in names], color=["#aaa", "#aaa", "#1766b5"]
        )
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set(title=label, xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama", type=Path, help="the DIR of the build; without it llama-server is left out"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--slots", nargs="+", type=int, default=[4, 8, 16, 32], help="llama-server's, to try")
    parser.add_argument("--singles", type=int, default=16, help="how many are asked one at a time")
    parser.add_argument("--rounds", type=int, default=3, help="for us and the best llama-server")
    others = ["generate", "continuous", "plain"]
    parser.add_argument("--others", nargs="*", choices=others, default=others)
    parser.add_argument("--chart", type=Path, default=ROOT / ".cache/speed.svg", help="of the first workload")
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    results = [compare(arguments, workload) for workload in arguments.workloads]
    title = f"Objects per second: {Path(arguments.model).name}, {trial.contenders.THREADS} CPU cores"
    arguments.chart.parent.mkdir(exist_ok=True)
    draw(results[0], title, arguments.chart)


if __name__ == "__main__":
    main()
