"""Many callers and one sleeping endpoint. `benchmarks/cold_start.py` measures the same at full length."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from hfclient import AsyncClient, ColdStartTimeout, EndpointPaused
from hfclient.backends import cold_start, retry
from tests.support.fake import ASLEEP, Answer, document, says


class Sleeper:
    """Cold until it has been polled so many times after the callers' first tries."""

    def __init__(self, callers, polls, then=lambda seen: says("up")):
        self.cold_answers, self.then, self.lock = callers + polls, then, threading.Lock()

    def __call__(self, seen):
        with self.lock:
            self.cold_answers -= 1
            cold = self.cold_answers >= 0
        return ASLEEP if cold else self.then(seen)


def test_one_series_of_polls_serves_a_hundred_callers(client, server, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.1)
    server.script(Sleeper(100, polls=3))
    with ThreadPoolExecutor(100) as pool:
        results = list(pool.map(client.chat, map(str, range(100))))
    assert {result.text for result in results} == {"up"}
    cold_polls = [seen for seen in server.posts[:103] if "X-Scale-Up-Timeout" in seen.headers]
    assert len(cold_polls) >= 3
    # Had each caller polled for itself, they would have come in a burst.
    assert cold_polls[-1].at - cold_polls[-2].at > 0.1
    assert sum(result.meta.attempts > 2 for result in results) <= len(cold_polls)


def test_the_others_do_not_wait_for_a_long_answer_to_the_poll(client, server, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.3)
    monkeypatch.setattr(cold_start, "_SLOW_POLL", 0.1)
    together = threading.Barrier(5, timeout=10)

    def generate(seen):
        if seen.body.get("max_tokens") != 1:
            together.wait()  # no answer ends until all five have begun
        return says("up")

    server.script(Sleeper(5, polls=0, then=generate))
    with ThreadPoolExecutor(5) as pool:
        assert [result.text for result in pool.map(client.chat, "abcde")] == ["up"] * 5
    assert not together.broken


def test_each_caller_keeps_its_own_limits_and_sees_a_final_error(client, server):
    server.script(ASLEEP)
    with ThreadPoolExecutor() as pool:
        patient = [pool.submit(client.chat, "Hi") for _ in range(3)]
        with pytest.raises(ColdStartTimeout):
            client.with_options(cold_start_timeout=0.2).chat("Hi")
        assert not any(future.done() for future in patient)
        server.script(document({"error": "The endpoint is paused"}, 400))
        assert [type(future.exception(timeout=20)) for future in patient] == [EndpointPaused] * 3


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_the_caller_that_polls_harms_no_other(server, backend, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.2)
    scopes, texts, polling = {}, [], []

    def hold_the_first_poll(seen):
        if polling:
            return says("up")
        polling.append(seen.body["messages"][0]["content"])
        return Answer([5.0], None)

    server.script(Sleeper(4, polls=0, then=hold_the_first_poll))

    async def ask(client, name):
        with anyio.CancelScope() as scopes[name]:
            texts.append((await client.chat(name)).text)

    async def main():
        async with AsyncClient("m", base_url=server.url) as client, anyio.create_task_group() as tasks:
            for name in "abcd":
                tasks.start_soon(ask, client, name)
            while not polling:
                await anyio.sleep(0.01)
            scopes[polling[0]].cancel()

    anyio.run(main, backend=backend)
    assert texts == ["up"] * 3


@pytest.mark.parametrize(
    ("limits", "hold"),
    [({}, "30"), ({"timeout": 9}, "4"), ({"deadline": 8.9}, "7"), ({"cold_start_timeout": 5.9}, "5")],
)
def test_a_poll_asks_the_proxy_to_hold_it_within_the_limits(client, server, limits, hold):
    server.script(ASLEEP, says("up"))
    for _ in range(2):
        client.with_options(**limits).chat("Hi")
    assert [seen.headers["X-Scale-Up-Timeout"] for seen in server.posts] == [None, hold, None]


def test_held_time_counts_as_cold_waiting(client, server):
    server.script(ASLEEP, lambda seen: time.sleep(0.4) or ASLEEP)
    with pytest.raises(ColdStartTimeout):
        client.with_options(cold_start_timeout=0.3).chat("Hi")
    assert len(server.posts) == 2
