"""Many rows against a loopback endpoint that sleeps, throttles and fails, beside asyncio.gather over openai.

With --memory, the peak memory of a checkpointed batch and of its rerun, at each size, in fresh processes.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pydantic

import hfclient
from hfclient.client import handle


class Echo(pydantic.BaseModel):
    said: str


def prompts(count: int) -> Iterator[str]:
    return (f"Row {index}: my kettle is late." for index in range(count))


def completion(prompt: str) -> dict[str, Any]:
    message = {"role": "assistant", "content": json.dumps({"said": prompt}), "refusal": None}
    return {
        "id": "c",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "message": message, "finish_reason": "stop", "logprobs": None}],
        "usage": {"prompt_tokens": 9, "completion_tokens": 12, "total_tokens": 21},
    }


async def serve(sleep: float, capacity: int, failures: float, latency: float) -> None:
    """Prints its port, and logs the status of each request to stderr."""
    chance, busy, awake_at = random.Random(0), 0, 0.0

    async def respond(prompt: str) -> tuple[int, object]:
        nonlocal busy, awake_at
        awake_at = awake_at or time.monotonic() + sleep
        if time.monotonic() < awake_at:
            return 503, {"error": "503 Service Unavailable"}
        if busy >= capacity:
            return 429, {"error": "Too many requests"}
        busy += 1
        await asyncio.sleep(latency * chance.uniform(0.5, 1.5))
        busy -= 1
        if chance.random() < failures:
            return 500, {"error": "Internal error"}
        return 200, completion(prompt)

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                if headers.startswith(b"get"):
                    status, value = 404, {}
                else:
                    body = await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0]))
                    status, value = await respond(json.loads(body)["messages"][-1]["content"])
                print(status, file=sys.stderr)
                data = json.dumps(value).encode()
                head = f"HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
                writer.write(head.encode() + b"\r\n\r\n" + data)

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=2048)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextlib.contextmanager
def running(*behaviour: float) -> Iterator[tuple[str, list[str]]]:
    """Its URL, and a list that ends up with the status of each request."""
    statuses: list[str] = []
    command = [sys.executable, __file__, "--serve", json.dumps(behaviour)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        assert process.stdout is not None
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1", statuses
        finally:
            process.kill()
        log.seek(0)
        statuses += log.read().split()


def ours_sync(url: str, rows: int, concurrency: int, checkpoint: Path) -> list[Echo | None]:
    with hfclient.Client("m", base_url=url) as client:
        items = client.batch(
            prompts(rows),
            response_format=Echo,
            concurrency=concurrency,
            checkpoint=checkpoint,
            progress=False,
        )
        return [item.result and item.result.parsed for item in items]


def ours_async(url: str, rows: int, concurrency: int, checkpoint: Path) -> list[Echo | None]:
    async def main() -> list[Echo | None]:
        async with hfclient.AsyncClient("m", base_url=url) as client:
            items = client.batch(
                prompts(rows),
                response_format=Echo,
                concurrency=concurrency,
                checkpoint=checkpoint,
                progress=False,
            )
            return [item.result and item.result.parsed async for item in items]

    return asyncio.run(main())


def peer(retries: int) -> Callable[..., list[Echo | None]]:
    import openai

    async def main(url: str, rows: int, concurrency: int) -> list[Echo | None]:
        places = asyncio.Semaphore(concurrency)
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=retries) as client:

            async def ask(prompt: str) -> Echo | None:
                async with places:
                    with contextlib.suppress(openai.APIError):
                        messages: Any = [{"role": "user", "content": prompt}]
                        answer = await client.chat.completions.parse(
                            model="m", messages=messages, response_format=Echo
                        )
                        return answer.choices[0].message.parsed
                return None

            return await asyncio.gather(*map(ask, prompts(rows)))

    return lambda url, rows, concurrency, _: asyncio.run(main(url, rows, concurrency))


def compare(options: argparse.Namespace) -> None:
    contenders = {
        "hfclient, threads": ours_sync,
        "hfclient, tasks": ours_async,
        "openai, 2 retries (default)": peer(2),
        "openai, 10 retries": peer(10),
    }
    print(f"{'':28}{'answered':>9}{'requests':>10}{'429':>8}{'503':>8}{'500':>8}{'seconds':>9}")
    for name, run in contenders.items():
        with (
            running(options.sleep, options.capacity, 0.05, options.latency) as (url, statuses),
            tempfile.TemporaryDirectory() as folder,
        ):
            began = time.monotonic()
            answers = run(url, options.rows, options.concurrency, Path(folder, "checkpoint"))
            seconds = time.monotonic() - began
        right = sum(a == Echo(said=p) for a, p in zip(answers, prompts(options.rows), strict=True))
        refused = "".join(f"{statuses.count(status):>8}" for status in ("429", "503", "500"))
        print(f"{name:28}{right:>9}{len(statuses):>10}{refused}{seconds:>9.1f}", flush=True)


class Instant:
    """Stands in for a row's whole call, which takes most of its time. The rest of the batch is real."""

    def __init__(self, backend: object, new_context: object, arguments: Any) -> None:
        self._prompt = arguments.request.messages[-1]["content"]

    async def final(self) -> hfclient.ChatCompletion:
        return hfclient.ChatCompletion.model_validate(completion(self._prompt))


async def measure(url: str | None, rows: int, checkpoint: str) -> None:
    async with hfclient.AsyncClient("m", base_url=url or "http://127.0.0.1") as client:
        if url is None:
            handle.Call = Instant
        began, answered, resumed = time.monotonic(), 0, 0
        async for item in client.batch(
            prompts(rows), response_format=Echo, checkpoint=checkpoint, progress=False
        ):
            answered += item.result is not None
            resumed += item.resumed
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{rows:>10}{answered:>10}{resumed:>10}{peak:>10.1f}{time.monotonic() - began:>9.1f}")


def memory(sizes: list[int], instant: bool) -> None:
    print(f"{'rows':>10}{'answered':>10}{'resumed':>10}{'peak MB':>10}{'seconds':>9}", flush=True)
    with running(0, 1000, 0, 0) as (url, _):
        for rows in sizes:
            with tempfile.TemporaryDirectory() as folder:
                job = json.dumps([None if instant else url, rows, str(Path(folder, "checkpoint"))])
                for _ in ("the first run", "the rerun"):
                    subprocess.run([sys.executable, __file__, "--measure", job], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--sleep", type=float, default=10, help="seconds for which the endpoint answers 503")
    parser.add_argument("--capacity", type=int, default=24, help="requests that it holds; others get 429")
    parser.add_argument("--latency", type=float, default=0.1, help="mean seconds for an answer")
    parser.add_argument("--memory", type=int, nargs="+", metavar="ROWS", help="measure memory at these sizes")
    parser.add_argument("--instant", action="store_true", help="with --memory: no calls, for a quick million")
    parser.add_argument("--serve", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    logging.getLogger("hfclient").setLevel(logging.ERROR)
    if options.serve:
        asyncio.run(serve(*options.serve))
    elif options.measure:
        asyncio.run(measure(*options.measure))
    elif options.memory:
        memory(options.memory, options.instant)
    else:
        compare(options)


if __name__ == "__main__":
    main()
