"""How soon the local engine answers, how it shares busy cores, and what it burns when idle. Linux.

"load" runs from `Client(...)`, after the imports, or from the start of llama-server's process. "start" runs
on to the first token. The speed is that of free text for one caller.
"""

import argparse
import itertools
import os
import tempfile
from collections import defaultdict
from pathlib import Path

from local_speed import OURS, llama_options
from speed import trial
from speed.trial import Result, Trial, cell

EMPTY, ALONE, BUSY = "empty cache", "alone", "busy"


def show(name: str, case: str, found: Result) -> None:
    figures = cell(found.load, 8, 2) + cell(found.start, 9, 2) + cell(found.tokens, 10, 1)
    print(f"{f'{name}, {case}':32}{figures}{cell(found.idle_cpu, 12, 2)}".rstrip(), flush=True)


def compare(arguments: argparse.Namespace, caches: Path) -> None:
    ours = Trial("ours", {}, arguments.model, "stories", 1, arguments.singles)
    trials = {name: ours._replace(options=options) for name, options in OURS.items()}
    for name, options in (llama_options(arguments.model, arguments.llama) if arguments.llama else {}).items():
        trials[name] = ours._replace(kind="llama_server", options=options)
    runs: dict[tuple[str, str], list[Result]] = defaultdict(list)

    def run(name: str, case: str, **changes: float) -> None:
        # A cache for each, so that neither of ours finds what the other compiled.
        os.environ["HFCLIENT_CACHE"] = str(caches / name)
        runs[name, case].append(found := trial.run(trials[name]._replace(**changes)))
        show(name, case, found)

    print(f"{arguments.model}; busy is beside {arguments.busy} processes, and idle for {arguments.idle:g} s")
    print(f"{'':32}  load s  start s  tokens/s  idle CPU s")
    for name in OURS:
        run(name, EMPTY, count=1)
    for _, name in itertools.product(range(arguments.rounds), trials):
        run(name, ALONE, idle=arguments.idle)
        run(name, BUSY, busy=arguments.busy)

    results = {key: trial.medians(found) for key, found in runs.items() if key[1] != EMPTY}
    if arguments.rounds > 1:
        print(f"Medians of {arguments.rounds} rounds:")
        for (name, case), found in results.items():
            show(name, case, found)
    for name in trials:
        alone, busy = results[name, ALONE], results[name, BUSY]
        print(
            f"{name}, busy: {busy.load / alone.load:.1f} times as long to load, "
            f"and {alone.tokens / busy.tokens:.1f} times for a token"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="as for local_speed.py")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--singles", type=int, default=2, help="how many answers are timed")
    parser.add_argument("--rounds", type=int, default=1, help="interleaved; an empty cache is tried once")
    parser.add_argument("--busy", type=int, default=2 * trial.contenders.THREADS, help="other processes")
    parser.add_argument("--idle", type=float, default=3, help="seconds to watch after the last call")
    arguments = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    with tempfile.TemporaryDirectory() as caches:
        compare(arguments, Path(caches))


if __name__ == "__main__":
    main()
