"""One contender on one workload, in a process of its own so that its peak memory is its own."""

import json
import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema

from speed import contenders
from speed.workloads import WORKLOADS, accuracy


class Result(NamedTuple):
    """The figures of one trial."""

    objects: float
    tokens: float
    """Both per second."""
    first_token: float
    megabytes: float
    valid: float | None
    accuracy: float | None


def run(kind: str, model: str, workload: str, callers: int, count: int, **options: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(_measure, kind, model, workload, callers, count, options).result()


def _measure(
    kind: str, model: str, workload: str, callers: int, count: int, options: dict[str, Any]
) -> Result:
    work = WORKLOADS[workload]()
    items = work.items[:count]
    with getattr(contenders, kind)(model, work, **options) as contender:
        # As many as will be measured, so that each of a server's slots has the system prompt.
        contender.answer([f"{work.warm_up} ({n})" for n in range(callers)], callers, 12)
        started = time.perf_counter()
        answers = contender.answer([item.text for item in items], callers, work.max_tokens)
        seconds = time.perf_counter() - started
        waits, first = [], _first_sampled(model, work.schema) if kind == "ours" and work.schema else 1
        for number, item in enumerate(work.items[-3:] if callers == 1 else ()):
            started = time.perf_counter()
            contender.answer([f"{number}. {item.text}"], 1, first)
            waits.append(time.perf_counter() - started)
        status = Path(f"/proc/{contender.process}/status").read_text()
    parsed = [_parse(answer.text, work.schema) for answer in answers] if work.schema else []
    scores = [accuracy(value, item.labels) for value, item in zip(parsed, items, strict=False)]
    return Result(
        objects=len(items) / seconds,
        tokens=sum(answer.tokens for answer in answers) / seconds,
        first_token=statistics.median(waits) if waits else 0,
        megabytes=int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024,
        valid=statistics.mean(value is not None for value in parsed) if parsed else None,
        accuracy=statistics.mean(scores) if parsed else None,
    )


def _first_sampled(model: str, schema: dict[str, Any]) -> int:
    """A schema's opening is forced and costs us nothing, so our first token is the one after it."""
    import transformers

    opening = f'{{"{next(iter(schema["properties"]))}":'
    return len(transformers.AutoTokenizer.from_pretrained(model).encode(opening)) + 1


def _parse(text: str, schema: dict[str, Any]) -> Any:
    try:
        jsonschema.validate(value := json.loads(text), schema)
    except (ValueError, jsonschema.ValidationError):
        return None
    return value
