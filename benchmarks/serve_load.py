"""`hfclient serve` under load, in parts. The exit status is 1 if any misses a target.

crowd: 200 clients at once on the local engine, a tenth of them leaving early, in several rounds. Each client
tries again after a 429 until it is served. Any reply that is neither whole and valid nor a clean 429 is a
failure. So is memory that grows in the second half, by when the engine's prefix cache is full.

costly-local, costly-gateway: one client sends each kind of costly request while 32 others chat. Each kind
must get its proper reply, every chat an answer, and /health one within a second. The chats' 99th percentile
must be within twice that of a calm round.

costly-idle: each kind goes once to a local server that has nothing else to do, and must get its proper reply.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import subprocess
import sys
import threading
import time
from collections.abc import Iterator

import costly_round
import httpx
import jsonschema
import psutil
from costly_requests import KINDS

PARTS = ["crowd", "costly-local", "costly-gateway", "costly-idle"]
SCHEMA = {
    "type": "object",
    "properties": {
        "mood": {"enum": ["glad", "sad"]},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
    },
    "required": ["mood", "stars"],
    "additionalProperties": False,
}
MAX_MEMORY_GROWTH = 1.05
WHOLE, LEFT, REFUSED = "whole", "left", "429"


def request(number: int) -> tuple[str, dict]:
    """Chat and TGI's route, streamed and not. Each prompt is new, so that no cache can hide a leak."""
    prompt, stream = f"Review {number}: the kettle is fine.", number % 2 == 0
    if number % 4 < 2:
        form = {"type": "json_schema", "json_schema": {"name": "review", "schema": SCHEMA}}
        messages = [{"role": "user", "content": prompt}]
        return "/v1/chat/completions", {"messages": messages, "response_format": form, "stream": stream}
    parameters = {"grammar": {"type": "json", "value": SCHEMA}}
    return "/", {"inputs": prompt, "parameters": parameters, "stream": stream}


def text_of(path: str, stream: bool, response: httpx.Response) -> str:
    """Raises unless the reply is whole."""
    response.raise_for_status()
    if not stream:
        body = response.json()
        return body[0]["generated_text"] if path == "/" else body["choices"][0]["message"]["content"]
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    if path == "/":
        events = list(map(json.loads, data))
        assert "".join(event["token"]["text"] for event in events) == events[-1]["generated_text"]
        return events[-1]["generated_text"]
    choices = [json.loads(one)["choices"][0] for one in data[:-1]]
    assert (choices[-1]["finish_reason"], data[-1]) == ("stop", "[DONE]")
    return "".join(choice["delta"].get("content", "") for choice in choices)


async def client(
    url: str, number: int, leaves: bool, outcomes: collections.Counter, refusal_times: list[float]
) -> None:
    path, body = request(number)
    # A pool each, because a shared one costs the client quadratic time.
    async with httpx.AsyncClient(base_url=url, timeout=600, verify=costly_round.TLS) as http:
        while True:
            started = time.monotonic()
            async with http.stream(
                "POST", path, json=body | ({"stream": True} if leaves else {})
            ) as response:
                if leaves and response.is_success:  # the status comes with the first token
                    outcomes[LEFT] += 1
                    return
                await response.aread()
            if response.status_code != 429:
                break
            assert response.json()["error"]
            outcomes[REFUSED] += 1
            refusal_times.append(time.monotonic() - started)
            await asyncio.sleep(int(response.headers["retry-after"]) * random.uniform(1, 2))
    jsonschema.validate(json.loads(text_of(path, body["stream"], response)), SCHEMA)
    outcomes[WHOLE] += 1


async def run_round(
    url: str, first: int, count: int
) -> tuple[collections.Counter, list[float], list[object]]:
    outcomes, refusal_times = collections.Counter(), []
    leavers = set(random.Random(first).sample(range(count), count // 10))
    calls = [client(url, first + at, at in leavers, outcomes, refusal_times) for at in range(count)]
    errors = [error for error in await asyncio.gather(*calls, return_exceptions=True) if error]
    return outcomes, refusal_times, errors


def measure(url: str, process: psutil.Process, clients: int, rounds: int) -> bool:
    print(
        f"{'round':>5}{WHOLE:>7}{LEFT:>6}{REFUSED:>6}{'other':>7}{'seconds':>9}{'a 429 in':>12}{'memory':>10}"
    )
    sizes, failures = [], []
    for number in range(rounds):
        started = time.monotonic()
        outcomes, refusal_times, errors = asyncio.run(run_round(url, number * clients, clients))
        sizes.append(process.memory_info().rss / 2**20)
        failures += errors
        median = f"{sorted(refusal_times)[len(refusal_times) // 2] * 1000:.0f} ms" if refusal_times else "-"
        print(
            f"{number + 1:>5}{outcomes[WHOLE]:>7}{outcomes[LEFT]:>6}{outcomes[REFUSED]:>6}{len(errors):>7}"
            f"{time.monotonic() - started:>9.1f}{median:>12}{sizes[-1]:>6.0f} MiB"
        )
    growth = sizes[-1] / sizes[(rounds - 1) // 2]
    print(f"Memory at the end is {growth:.2f} times that at half time.")
    for failure in failures[:5]:
        print(repr(failure))
    return not failures and growth <= MAX_MEMORY_GROWTH


@contextlib.contextmanager
def serving(*arguments: str) -> Iterator[tuple[str, psutil.Process]]:
    serve = [sys.executable, "-c", "from hfclient.cli import main; main()", "serve", "--port", "0"]
    with subprocess.Popen([*serve, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stderr.readline().split()[-1]
            if not any(line.endswith("is ready.\n") for line in process.stderr):
                sys.exit(f"The server did not start. Run `hfclient serve {' '.join(arguments)}` to see why.")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield url, psutil.Process(process.pid)
        finally:
            process.terminate()
    if process.returncode:
        sys.exit(f"The server exited with {process.returncode}.")


@contextlib.contextmanager
def serving_gateway(*arguments: str) -> Iterator[tuple[str, psutil.Process]]:
    with subprocess.Popen(
        [sys.executable, costly_round.__file__], stdout=subprocess.PIPE, text=True
    ) as upstream:
        try:
            with serving("--base-url", upstream.stdout.readline().strip(), *arguments) as server:
                yield server
        finally:
            upstream.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-requests", default="128")
    parser.add_argument("--clients", type=int, default=200, help="in the crowd")
    parser.add_argument("--rounds", type=int, default=12, help="of the crowd")
    parser.add_argument(
        "--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND", help="\n".join(KINDS)
    )
    parser.add_argument(
        "--samples", type=int, default=1000, help="the fewest chats in a calm or costly round"
    )
    options = parser.parse_args()
    slots, passed = ["--max-requests", options.max_requests], True
    for part in options.parts:
        print(f"\n{part}")
        gateway = part == "costly-gateway"
        server = serving_gateway(*slots) if gateway else serving("--local", "--model", options.model, *slots)
        with server as (url, process):
            if part == "crowd":
                passed &= measure(url, process, options.clients, options.rounds)
            elif part == "costly-idle":
                passed &= asyncio.run(costly_round.measure_idle(url, options.kinds))
            else:
                passed &= costly_round.measure(url, process, options.kinds, options.samples, gateway=gateway)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
