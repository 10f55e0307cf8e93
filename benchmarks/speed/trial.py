"""One contender on one workload, in a process of its own so that its peak memory is its own."""

import contextlib
import importlib
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

from speed import contenders
from speed.workloads import WORKLOADS, accuracy

# It ends by itself if the trial is killed.
_SPIN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""


class Trial(NamedTuple):
    """What to measure."""

    kind: str
    """The name of a function in `contenders`, which is given `options`."""
    options: dict[str, Any]
    model: str
    workload: str
    callers: int
    count: int
    busy: int = 0
    """How many other processes compete for the cores, from the end of the imports."""
    idle: float = 0
    """For how many seconds after the last call CPU time is counted."""


class Result(NamedTuple):
    """The figures of one trial. Times are in seconds, and sizes in MiB."""

    objects: float
    tokens: float
    """Both per second."""
    first_token: float | None
    """Of a new prompt, once the model is warm."""
    load: float | None
    start: float | None
    """From `Contender.started` until the model has loaded, and until its first token."""
    megabytes: float
    """The peak of resident memory, less `imports`."""
    times_weights: float
    """The same, as a multiple of the safetensors files."""
    imports: float | None
    idle_cpu: float | None
    valid: float | None
    accuracy: float | None


def run(trial: Trial) -> Result:
    # The files are fetched and read here, so that neither counts in the trial's time or memory.
    folder, schema = _folder(trial.model), WORKLOADS[trial.workload]().schema
    first = _first_sampled(folder, schema) if trial.kind == "ours" and schema else 1
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_measure, trial, folder, first).result()


def medians(results: list[Result]) -> Result:
    """Of each figure by itself."""
    figures = zip(*results, strict=True)
    return Result(*(None if None in values else statistics.median(values) for values in figures))


def cell(value: float | None, width: int, decimals: int) -> str:
    return " " * width if value is None else f"{value:{width}.{decimals}f}"


def _measure(trial: Trial, folder: Path, first: int) -> Result:
    work, callers = WORKLOADS[trial.workload](), trial.callers
    items = work.items[: trial.count]
    imports = _import_ours(folder) if trial.kind == "ours" else None
    load = start = idle_cpu = None
    with (
        _busy_processes(trial.busy),
        getattr(contenders, trial.kind)(trial.model, work, **trial.options) as contender,
    ):
        if contender.started is not None:
            contender.load()
            load = time.perf_counter() - contender.started
            contender.answer([work.warm_up], 1, first)
            start = time.perf_counter() - contender.started
        # As many as will be measured, so that each of a server's slots has the system prompt.
        contender.answer([f"{work.warm_up} ({n})" for n in range(callers)], callers, 12)
        started = time.perf_counter()
        answers = contender.answer([item.text for item in items], callers, work.max_tokens)
        seconds = time.perf_counter() - started
        waits = []
        for number, item in enumerate(work.items[-3:] if callers == 1 else ()):
            started = time.perf_counter()
            contender.answer([f"{number}. {item.text}"], 1, first)
            waits.append(time.perf_counter() - started)
        if trial.idle:
            before = _cpu_seconds(contender.process)
            time.sleep(trial.idle)
            idle_cpu = _cpu_seconds(contender.process) - before
        megabytes = _megabytes(contender.process, "VmHWM") - (imports or 0)
    parsed = [_parse(answer.text, work.schema) for answer in answers] if work.schema else []
    scores = [accuracy(value, item.labels) for value, item in zip(parsed, items, strict=False)]
    return Result(
        objects=len(items) / seconds,
        tokens=sum(answer.tokens for answer in answers) / seconds,
        first_token=statistics.median(waits) if waits else None,
        load=load,
        start=start,
        megabytes=megabytes,
        times_weights=megabytes * 2**20 / sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        imports=imports,
        idle_cpu=idle_cpu,
        valid=statistics.mean(value is not None for value in parsed) if parsed else None,
        accuracy=statistics.mean(scores) if parsed else None,
    )


def _folder(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], ignore_patterns="*/*"))


def _import_ours(folder: Path) -> float:
    """Import what any run of this model needs, and return the resident MiB."""
    for module in ("torch", "transformers", "hfclient", "local_backend.engine.loaded_model"):
        importlib.import_module(module)
    config, tokenizer = (
        json.loads((folder / name).read_bytes()) for name in ("config.json", "tokenizer_config.json")
    )
    classes = [
        "AutoModelForCausalLM",
        "AutoTokenizer",
        *config["architectures"],
        tokenizer["tokenizer_class"],
    ]
    for name in classes:
        getattr(sys.modules["transformers"], name)  # it imports a class at its first use
    return _megabytes(os.getpid(), "VmRSS")


@contextlib.contextmanager
def _busy_processes(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            process = subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.kill)
            process.stdout.readline()
        yield


def _megabytes(process: int, key: str) -> float:
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0]) / 1024


def _cpu_seconds(process: int) -> float:
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _first_sampled(folder: Path, schema: dict[str, Any]) -> int:
    """A schema's opening is forced and costs us nothing, so our first token is the one after it."""
    from tokenizers import Tokenizer

    opening = f'{{"{next(iter(schema["properties"]))}":'
    return len(Tokenizer.from_file(str(folder / "tokenizer.json")).encode(opening)) + 1


def _parse(text: str, schema: dict[str, Any]) -> Any:
    try:
        jsonschema.validate(value := json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return None
    return value
