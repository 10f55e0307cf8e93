"""100 callers on one client and a sleeping endpoint, beside the peers.

waiting: each makes one call, on default settings, and the endpoint sleeps for 20 s.
fallback: each calls once a second, the endpoint sleeps for 60 s, and a warm fallback is at hand.
"""

import argparse
import asyncio
import json
import logging
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import endpoint
import huggingface_hub
import openai
import steady_callers

import hfclient

CALLERS, MESSAGES = steady_callers.CALLERS, steady_callers.MESSAGES
SLEEP, LONG_SLEEP = 20, 60
# It pins its own versions of packages that we use, so it gets an environment of its own.
LITELLM, LITELLM_VENV = "litellm==1.115.1", Path(__file__).parents[1] / ".cache/litellm"


def in_threads(call: Callable[[], object]) -> int:
    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(future.exception() is None for future in [pool.submit(call) for _ in range(CALLERS)])


def in_tasks(call: Callable[[], Awaitable[object]]) -> int:
    async def main() -> int:
        results = await asyncio.gather(*(call() for _ in range(CALLERS)), return_exceptions=True)
        return sum(not isinstance(result, BaseException) for result in results)

    return asyncio.run(main())


def ours_sync(url: str) -> int:
    client = hfclient.Client("m", base_url=url)
    return in_threads(lambda: client.chat_stream(MESSAGES, max_tokens=5).final())


def ours_async(url: str) -> int:
    client = hfclient.AsyncClient("m", base_url=url)
    return in_tasks(lambda: client.chat_stream(MESSAGES, max_tokens=5).final())


def peer(make: Callable[..., object]) -> Callable[[str], int]:
    def run(url: str) -> int:
        create = make(base_url=url, api_key="none").chat.completions.create
        return in_threads(lambda: list(create(model="m", messages=MESSAGES, max_tokens=5, stream=True)))

    return run


def waiting() -> None:
    print(f"{'':18}{'answered':>9}{'polls after the first tries':>29}{'last call resumed after':>25}")
    for name, run in {
        "hfclient, threads": ours_sync,
        "hfclient, tasks": ours_async,
        "openai": peer(openai.OpenAI),
        "huggingface_hub": peer(huggingface_hub.InferenceClient),
    }.items():
        with endpoint.running(SLEEP, logs=True) as (url, requests):
            answered = run(url)
        times = [at - requests[0][0] - SLEEP for at, _ in requests]
        resumed = f"{max(times):.1f} s" if answered else "never"
        print(f"{name:18}{answered:>9}{sum(at < 0 for at in times) - CALLERS:>29}{resumed:>25}")


def litellm_python() -> Path:
    if not (LITELLM_VENV / "bin/litellm").exists():
        subprocess.run([sys.executable, "-m", "venv", LITELLM_VENV], check=True)
        subprocess.run([LITELLM_VENV / "bin/pip", "install", "--quiet", LITELLM], check=True)
    return LITELLM_VENV / "bin/python"


def falling_back() -> None:
    """Fails if hfclient leaves a call unanswered, is slow to fall back, or is slow to return."""
    columns = ("answered", "slowest", "median", "asked asleep", "first back", "all back")
    print(f"{'':26}{''.join(f'{column:>14}' for column in columns)}")
    missed = []
    for name in steady_callers.CONTENDERS:
        python = litellm_python() if name.startswith("litellm") else sys.executable
        with (
            endpoint.running(LONG_SLEEP, logs=True) as (url, requests),
            endpoint.running(logs=True) as (spare_url, spare_requests),
        ):
            command = [python, steady_callers.__file__, name, url, spare_url, str(LONG_SLEEP + 15)]
            calls = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        woke = requests[0][0] + LONG_SLEEP
        seconds = [call for call in calls if call is not None]
        back = [at - woke for at, max_tokens in requests if at >= woke and max_tokens > 1]
        all_back = max([*back[:1], spare_requests[-1][0] - woke])
        cells = [
            f"{len(seconds)} of {len(calls)}",
            f"{max(seconds):.2f} s",
            f"{statistics.median(seconds):.3f} s",
            sum(at < woke for at, _ in requests),
            *([f"{back[0]:.1f} s", f"{all_back:.1f} s"] if back else ["never"] * 2),
        ]
        print(f"{name:26}{''.join(f'{cell:>14}' for cell in cells)}", flush=True)
        is_met = len(seconds) == len(calls) and max(seconds) <= steady_callers.FALLBACK_AFTER + 1
        if name.startswith("hfclient") and not (is_met and back and all_back <= 5):
            missed.append(name)
    if missed:
        sys.exit(f"Missed a target: {'; '.join(missed)}")


if __name__ == "__main__":
    parts = {"waiting": waiting, "fallback": falling_back}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    logging.getLogger("hfclient").setLevel(logging.ERROR)
    for part in parser.parse_args().parts:
        parts[part]()
