"""How the local engine's cost grows with callers and with prompts, and where its time goes."""

import argparse
import functools
import itertools
import os
import statistics
import threading
import time
from collections import Counter
from typing import Any
from unittest import mock

from speed.contenders import Answer, by_callers
from speed.workloads import stories, tickets

from hfclient import Client
from local_backend.engine import engine
from local_backend.engine.request import RequestState
from local_backend.kernels.cpu.pool import ThreadPool
from local_backend.runners import runner

WORK = tickets()
# Innermost first. Each is counted without the ones that run inside it.
PARTS = {
    "kernels": (ThreadPool, "run"),
    "their inputs": (runner.RaggedRunner, "forward"),
    "sampling": (engine, "start_sampling"),
    "masks": (RequestState, "sampling_inputs"),
    "draft tokens": (RequestState, "propose_drafts"),
    "grammar and text": (RequestState, "accept"),
}
_numbers = itertools.count()


def extract(
    client: Client, callers: int, count: int, *, before: str = "", system: str = WORK.system
) -> float:
    """Objects per second. A number leads each ticket, so that none is in the prefix cache."""

    def ask(text: str, most: int) -> Answer:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        result = client.chat(messages, response_format=WORK.schema, max_tokens=most)
        return Answer(result.text, result.usage.completion_tokens)

    texts = [
        f"{next(_numbers)}. {before}{item.text}"
        for item in itertools.islice(itertools.cycle(WORK.items), count)
    ]
    started = time.perf_counter()
    by_callers(ask, 0).answer(texts, callers, WORK.max_tokens)
    return count / (time.perf_counter() - started)


def profile(client: Client, callers: int, count: int) -> None:
    spent, inside = Counter[str](), [0.0]

    def timed(name: str, function: Any) -> Any:
        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            inside.append(0.0)
            result = function(*arguments)
            seconds = time.perf_counter() - started
            spent[name] += seconds - inside.pop()
            inside[-1] += seconds
            return result

        return call

    for name, (owner, attribute) in PARTS.items():
        mock.patch.object(owner, attribute, timed(name, getattr(owner, attribute))).start()
    total = count / extract(client, callers, count)
    mock.patch.stopall()
    spent["scheduling, templates, validation"] = total - spent.total()
    shares = ", ".join(f"{name} {seconds / total:.1%}" for name, seconds in spent.most_common())
    print(f"At {callers}: {count / total:.2f} objects/s: {shares}")


def stall(client: Client, filler: str) -> None:
    """The gaps in a stream, before and while a long prompt is read."""
    intruder = threading.Thread(target=lambda: client.chat(f"Sum this up. {filler}", max_tokens=1))
    gaps: dict[bool, list[float]] = {False: [], True: []}
    messages = stories().messages(stories().items[0].text)
    with client.chat_stream(messages, max_tokens=1000, logit_bias={2: -100}) as stream:
        last = 0.0
        for number, _ in enumerate(stream):
            now = time.perf_counter()
            if number and now - last > 0.002:  # tokens of one step come together
                gaps[number > 30].append(now - last)
            last = now
            if number == 30:
                intruder.start()
            if number > 30 and not intruder.is_alive():
                break
    intruder.join()
    alone = statistics.median(gaps[False])
    print(
        f"A stream's step takes {1000 * alone:.0f} ms. Beside a long prompt: median "
        f"{statistics.median(gaps[True]) / alone:.1f} times that, longest {max(gaps[True]) / alone:.1f} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    filler = " ".join(f"Rule {number}: be polite, and answer by day {number % 28}." for number in range(165))
    with Client(parser.parse_args().model, backend="local") as client:
        extract(client, 1, 1)
        for callers in (1, 2, 4, 8, 16, 32, 64, 128):
            print(
                f"{callers} callers: {extract(client, callers, max(16, callers)):.2f} objects/s", flush=True
            )
        profile(client, 1, 16)
        profile(client, 32, 32)
        system = f"{filler}\n{WORK.system}"
        tokens = [client.chat(WORK.messages(text), max_tokens=1).usage.prompt_tokens for text in ("", filler)]
        print(f"Prompts of {tokens[1]} tokens in place of {tokens[0]}, and a ticket:")
        extract(client, 1, 1, system=system)
        for callers, count in (1, 8), (32, 32):
            print(f"  shared, at {callers}: {extract(client, callers, count, system=system):.2f} objects/s")
        print(f"  each its own, at 1: {extract(client, 1, 1, before=filler):.2f} objects/s")
        stall(client, filler)


if __name__ == "__main__":
    main()
