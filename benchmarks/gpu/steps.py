"""Speed beside transformers, and beside the card's memory bandwidth."""

import dataclasses
import itertools
import time
from typing import Any

import torch
from speed import contenders, workloads

from gpu.bench import Bench, Figures


def structured(bench: Bench, shape: str) -> Figures:
    figures = _compare(bench, shape, bench.tickets, [contenders.generate], "objects/s")
    if "passed" in figures:
        return figures
    ratios = {f"ratio at {n}": figures[f"ours at {n}"] / figures[f"generate at {n}"] for n in (1, bench.many)}
    return figures | ratios | {"target met": min(ratios.values()) >= 5}


def free_text(bench: Bench, shape: str) -> Figures:
    return _compare(bench, shape, bench.stories, [contenders.generate, contenders.continuous], "tokens/s")


def bandwidth(bench: Bench, shape: str) -> Figures:
    """One stream's tokens against the time that reading the weights once must take."""
    model = bench.model(shape)
    weights = sum(one.nbytes for one in model.parameters()) - model.get_input_embeddings().weight.nbytes
    del model
    with (
        bench.source(shape) as folder,
        contenders.ours(folder, bench.stories, device=str(bench.device)) as ours,
    ):
        work = dataclasses.replace(bench.stories, max_tokens=4 * bench.stories.max_tokens)
        speed = _speed(bench, ours, work, 1, "tokens/s")
    limit = _bytes_per_second(bench)
    share = speed * weights / limit
    return {"tokens/s": speed, "limit, GB/s": limit / 1e9, "share": share, "target met": share >= 0.7}


def _bytes_per_second(bench: Bench) -> float:
    if bench.is_toy:
        block, started = torch.ones(2**24), time.perf_counter()
        block.sum()
        return block.nbytes / (time.perf_counter() - started)
    card = torch.cuda.get_device_properties(bench.device)
    # Its rated bandwidth, at two transfers a cycle.
    return 2 * 1000 * card.memory_clock_rate * card.memory_bus_width / 8


def _compare(bench: Bench, shape: str, work: workloads.Workload, peers: list[Any], unit: str) -> Figures:
    with bench.source(shape) as folder, contenders.ours(folder, work, device=str(bench.device)) as ours:
        figures: Figures = {f"ours at {n}": _speed(bench, ours, work, n, unit) for n in (1, bench.many)}
    for peer in peers:
        try:
            with peer((bench.model(shape), bench.tokenizer), work) as other:
                for n in (1, bench.many):
                    figures[f"{peer.__name__} at {n}"] = _speed(bench, other, work, n, unit)
        except Exception as error:  # our own figures are still worth having
            figures |= {"passed": False, f"error in {peer.__name__}": repr(error)[:500]}
    return {"unit": unit, **figures}


def _speed(
    bench: Bench, who: contenders.Contender, work: workloads.Workload, callers: int, unit: str
) -> float:
    items = itertools.islice(itertools.cycle(work.items), max(callers, 1 if bench.is_toy else 3))
    texts = [f"{callers}.{number} {item.text}" for number, item in enumerate(items)]
    who.answer([f"{number} Hello" for number in range(callers)], callers, min(work.max_tokens, 16))
    started = time.perf_counter()
    answers = who.answer(texts, callers, work.max_tokens)
    done = sum(answer.tokens for answer in answers) if unit == "tokens/s" else len(answers)
    return done / (time.perf_counter() - started)
