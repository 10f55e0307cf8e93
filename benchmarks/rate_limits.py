"""2,000 calls against an endpoint that enforces the client's own limit, in real time on a loopback port.

Half come from 16 threads and half from a batch, all on one client. The peer is openai on 32 threads, which
knows of a limit only by its 429s. It fails if hfclient draws 1% of 429s, or uses under 90% of the limit.
"""

import logging
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import openai

import hfclient
from hfclient.testing import Failure, FakeEndpoint, RecordedRequest

CALLS, MAX_TOKENS, LATENCY = 2000, 1000, 0.2
# Each limit, with the sliding windows that it is enforced over. Either takes over a minute.
LIMITS = {"requests_per_minute": (1500, (1, 60)), "tokens_per_minute": (300_000, (10, 60))}

chance = random.Random(0)
# The first number is the answer's length.
PROMPTS = [f"{chance.randint(1, 100)}{' word' * chance.randint(5, 300)}" for _ in range(CALLS)]


class Enforcer:
    """A script that refuses what would pass the limit's share of any window. A word is a token."""

    def __init__(self, name: str) -> None:
        self.limit, windows = LIMITS[name]
        self._counts_tokens = name == "tokens_per_minute"
        self._windows: dict[int, deque[tuple[float, int]]] = {seconds: deque() for seconds in windows}
        self._lock = threading.Lock()
        self.used = self.refused = 0

    def __call__(self, request: RecordedRequest) -> object:
        words = request.body["messages"][0]["content"].split()
        cost = len(words) + int(words[0]) + 2 if self._counts_tokens else 1  # with the role and the end token
        with self._lock:
            for seconds, window in self._windows.items():
                while window and window[0][0] <= request.at - seconds:
                    window.popleft()
                if sum(earlier for _, earlier in window) + cost > self.limit * seconds / 60:
                    self.refused += 1
                    return Failure(429, retry_after=1)
            for window in self._windows.values():
                window.append((request.at, cost))
            self.used += cost
        time.sleep(LATENCY)
        return " ".join(["word"] * int(words[0]))


def answered(ask: Callable[[str], object], prompts: list[str], threads: int) -> int:
    with ThreadPoolExecutor(threads) as pool:
        return sum(call.exception() is None for call in [pool.submit(ask, prompt) for prompt in prompts])


def ours(url: str, name: str) -> int:
    options = {name: LIMITS[name][0], "defaults": {"max_tokens": MAX_TOKENS}}
    with hfclient.Client("m", base_url=url, **options) as client, ThreadPoolExecutor(1) as pool:
        singly = pool.submit(answered, client.chat, PROMPTS[::2], 16)
        return (
            sum(item.error is None for item in client.batch(PROMPTS[1::2], progress=False)) + singly.result()
        )


def peer(url: str, name: str) -> int:
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create

    def ask(prompt: str) -> object:
        return create(model="m", messages=[{"role": "user", "content": prompt}], max_tokens=MAX_TOKENS)

    return answered(ask, PROMPTS, 32)


if __name__ == "__main__":
    logging.getLogger("hfclient").setLevel(logging.ERROR)
    print(f"{'':32}{'answered':>10}{'429s':>8}{'of the limit':>14}")
    is_met = True
    for name in LIMITS:
        for contender, run in {"hfclient": ours, "openai": peer}.items():
            with FakeEndpoint().script(server := Enforcer(name), repeat=True) as fake:
                began = time.monotonic()
                count = run(fake.url, name)
                share = server.used / (time.monotonic() - began) * 60 / server.limit
            print(f"{f'{name}, {contender}':32}{count:>10}{server.refused:>8}{share:>14.1%}", flush=True)
            is_met &= run is peer or (count == CALLS and server.refused < CALLS / 100 and share >= 0.9)
    sys.exit(None if is_met else "hfclient missed a target.")
