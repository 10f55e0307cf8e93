"""The round of serve_load.py in which one client sends costly requests while others chat.

Run by itself, this file is the upstream of that round's gateway.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import socket
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import httpx
import psutil
import uvicorn
from costly_requests import KINDS
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

CHAT = "/v1/chat/completions"
CHATTERS = 32
CHAT_TOKENS = 4
UPSTREAM_SECONDS = 0.4  # for a chat
MAX_SLOWDOWN = 2
MAX_HEALTH_SECONDS = 1
TIMEOUT = 900  # a long prompt gives way to the chats for minutes
PROGRESS_SECONDS = 10
TLS = httpx.create_ssl_context()  # unused, but slow to make for each client

_numbers = itertools.count()


class TimedRequest(NamedTuple):
    """When a request began and ended."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class CostlyReply(NamedTuple):
    """What came of one costly request."""

    kind: str
    status: int
    code: str
    timing: TimedRequest


@dataclasses.dataclass
class ChatRound:
    """The measurements of one round."""

    chats: list[TimedRequest] = dataclasses.field(default_factory=list)
    failed_chats: list[str] = dataclasses.field(default_factory=list)
    probes: list[TimedRequest] = dataclasses.field(default_factory=list)
    failed_probes: list[str] = dataclasses.field(default_factory=list)
    replies: list[CostlyReply] = dataclasses.field(default_factory=list)
    memory: list[tuple[float, float]] = dataclasses.field(default_factory=list)
    """Times, each with the MiB of the server's own process."""
    workers_memory: float = 0

    def percentile(self, fraction: float) -> float:
        times = sorted(chat.seconds for chat in self.chats)
        return times[math.ceil(fraction * len(times)) - 1] if times else math.nan


def connect(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=TIMEOUT, verify=TLS)


async def chat(http: httpx.AsyncClient) -> None:
    """Raises unless the answer is whole. Each prompt is new, and every other answer is streamed."""
    number = next(_numbers)
    messages = [{"role": "user", "content": f"Chat {number}"}]
    body = {"messages": messages, "max_tokens": CHAT_TOKENS, "stream": number % 2 == 0}
    response = (await http.post(CHAT, json=body)).raise_for_status()
    if body["stream"]:
        assert response.text.endswith("data: [DONE]\n\n"), response.text[-200:]
    else:
        assert response.json()["choices"][0]["finish_reason"] in ("stop", "length")


async def probe(http: httpx.AsyncClient) -> None:
    (await http.get("/health")).raise_for_status()


async def repeat(
    url: str,
    request: Callable[[httpx.AsyncClient], Awaitable[None]],
    pause: float,
    done: asyncio.Event,
    timings: list[TimedRequest],
    failures: list[str],
) -> None:
    async with connect(url) as http:
        while not done.is_set():
            start = time.monotonic()
            try:
                await request(http)
                timings.append(TimedRequest(start, time.monotonic()))
            except Exception as error:
                failures.append(repr(error))
                await asyncio.sleep(0.1)
            await asyncio.sleep(pause)


async def watch_memory(server: psutil.Process, done: asyncio.Event, found: ChatRound) -> None:
    while not done.is_set():
        with contextlib.suppress(psutil.Error):  # a worker may end meanwhile
            found.memory.append((time.monotonic(), server.memory_info().rss / 2**20))
            workers = sum(child.memory_info().rss for child in server.children(recursive=True)) / 2**20
            found.workers_memory = max(found.workers_memory, workers)
        await asyncio.sleep(0.05)


async def send_costly(url: str, kind: str, body: bytes) -> CostlyReply:
    start = time.monotonic()
    try:
        async with connect(url) as http:
            response = await http.post(CHAT, content=body)
        status, code = response.status_code, "" if response.is_success else response.json()["error"]["code"]
    except httpx.HTTPError as error:
        status, code = 0, type(error).__name__
    return CostlyReply(kind, status, code, TimedRequest(start, time.monotonic()))


async def run_round(url: str, server: psutil.Process, bodies: dict[str, bytes], samples: int) -> ChatRound:
    """Chat until there are `samples` answers. The bodies go in turn, and all of them again until then."""
    found, done = ChatRound(), asyncio.Event()
    async with asyncio.TaskGroup() as tasks:
        for _ in range(CHATTERS):
            tasks.create_task(repeat(url, chat, 0, done, found.chats, found.failed_chats))
        tasks.create_task(repeat(url, probe, 0.1, done, found.probes, found.failed_probes))
        tasks.create_task(watch_memory(server, done, found))
        while len(found.chats) + len(found.failed_chats) < samples:
            await asyncio.sleep(0.1)
            for kind, body in bodies.items():
                found.replies.append(reply := await send_costly(url, kind, body))
                if reply.timing.seconds > PROGRESS_SECONDS:
                    print(f"({kind} took {reply.timing.seconds:.0f} s)", flush=True)
        done.set()
    return found


def report_kinds(found: ChatRound, kinds: list[str], *, gateway: bool) -> list[str]:
    """Prints the slowest reply of each kind. Returns the kinds that got an improper one."""
    print(
        f"{'kind':<26}{'sent':>5}{'status':>7}  {'code':<24}{'seconds':>8}{'memory':>10}{'slowest chat':>14}"
    )
    improper = []
    for kind in kinds:
        replies = [reply for reply in found.replies if reply.kind == kind]
        allowed = KINDS[kind].gateway if gateway else KINDS[kind].local
        worst = max(replies, key=lambda reply: (reply.status not in allowed, reply.timing.seconds))
        if worst.status not in allowed:
            improper.append(kind)
        start, end = worst.timing
        chats = [chat.seconds for chat in found.chats if chat.start < end and chat.end > start]
        before = [size for at, size in found.memory if at <= start][-1]
        growth = max([before, *(size for at, size in found.memory if start < at <= end)]) - before
        print(
            f"{kind:<26}{len(replies):>5}{worst.status:>7}  {worst.code:<24}{end - start:>8.2f}"
            f"{growth:>+6.0f} MiB{max(chats, default=math.nan):>12.2f} s"
        )
    return improper


def measure(url: str, server: psutil.Process, kinds: list[str], samples: int, *, gateway: bool) -> bool:
    """Returns whether every target was met."""
    bodies = {kind: KINDS[kind].body() for kind in kinds}
    asyncio.run(run_round(url, server, {}, CHATTERS))  # warm-up
    calm = asyncio.run(run_round(url, server, {}, samples))
    costly = asyncio.run(run_round(url, server, bodies, samples))
    missed = [f"{kind} got an improper reply" for kind in report_kinds(costly, kinds, gateway=gateway)]
    for name, found in (("calm", calm), ("costly", costly)):
        slowest_probe = max((one.seconds for one in found.probes), default=math.inf)
        print(
            f"{name}: {len(found.chats)} chats answered and {len(found.failed_chats)} failed, "
            f"median {found.percentile(0.5):.2f} s, 99th percentile {found.percentile(0.99):.2f} s; "
            f"/health failed {len(found.failed_probes)} times and took at most {slowest_probe:.2f} s; "
            f"peak memory {max((size for _, size in found.memory), default=0):.0f} MiB, "
            f"and {found.workers_memory:.0f} MiB in workers"
        )
        missed += [f"a chat failed in the {name} round: {error}" for error in found.failed_chats[:1]]
        missed += [f"/health failed in the {name} round: {error}" for error in found.failed_probes[:1]]
        if slowest_probe > MAX_HEALTH_SECONDS:
            missed.append(f"/health took over {MAX_HEALTH_SECONDS} s in the {name} round")
    slowdown = costly.percentile(0.99) / calm.percentile(0.99)
    print(f"The 99th percentile is {slowdown:.2f} times that of the calm round.")
    if not slowdown <= MAX_SLOWDOWN:
        missed.append(f"the 99th percentile is over {MAX_SLOWDOWN} times that of the calm round")
    for target in missed:
        print(f"Missed: {target}.")
    return not missed


async def measure_idle(url: str, kinds: list[str]) -> bool:
    """Returns whether every kind got its proper reply."""
    async with connect(url) as http:
        await chat(http)  # warm-up
    print(f"{'kind':<26}{'status':>7}  {'code':<24}{'seconds':>8}")
    is_proper = True
    for kind in kinds:
        reply = await send_costly(url, kind, KINDS[kind].body())
        print(f"{kind:<26}{reply.status:>7}  {reply.code:<24}{reply.timing.seconds:>8.2f}", flush=True)
        is_proper &= reply.status in KINDS[kind].local
    return is_proper


async def echo(request: Request) -> JSONResponse:
    """Answers each choice with the start of the prompt, whatever the constraint and the token limit."""
    body = await request.json()
    text = body["messages"][-1]["content"][:100_000]
    if text.startswith("Chat"):
        await asyncio.sleep(UPSTREAM_SECONDS)
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    return JSONResponse({"choices": [choice | {"index": index} for index in range(body.get("n", 1))]})


def serve_upstream() -> None:
    """It passes for vLLM, which takes every kind of constraint."""
    routes = [
        Route(CHAT, echo, methods=["POST"]),
        Route("/v1/models", JSONResponse({"data": [{"id": "m", "owned_by": "vllm"}]})),
        Route("/version", JSONResponse({"version": "0.12.0"})),
        Route("/health", JSONResponse({})),
    ]
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:  # named, so that asyncio sets TCP_NODELAY
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(Starlette(routes=routes), log_level="warning")).run([listener])


if __name__ == "__main__":
    serve_upstream()
