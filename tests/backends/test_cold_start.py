"""Many callers and one sleeping endpoint. `benchmarks/cold_start.py` measures the same at full length."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from hfclient import AsyncClient, ColdStartTimeout, EndpointPaused
from hfclient.backends import cold_start, retry
from hfclient.testing import Failure, FakeEndpoint
from tests.support.fake import ASLEEP, HOLD, Answer, document, says


class ColdScript:
    """Answers 503 to the callers' first attempts, once all have arrived, and then to so many polls."""

    def __init__(self, callers, polls, then=lambda seen: says("up")):
        self._callers, self._polls, self._then = callers, polls, then
        self._numbers, self._all_arrived = itertools.count(), threading.Barrier(callers, timeout=60)

    def __call__(self, seen):
        number = next(self._numbers)
        if number < self._callers:
            self._all_arrived.wait()
        return ASLEEP if number < self._callers + self._polls else self._then(seen)


@pytest.mark.all_modes
def test_one_series_of_polls_serves_a_hundred_callers(client, server, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.1)
    server.script(ColdScript(100, polls=3))
    with ThreadPoolExecutor(100) as pool:
        results = list(pool.map(client.chat, map(str, range(100))))
    assert {result.text for result in results} == {"up"}
    assert all("X-Scale-Up-Timeout" in seen.headers for seen in server.posts[100:103])
    # Had each caller polled for itself, the polls would have come in a burst, and not after four backoffs.
    assert server.posts[103].at - server.posts[99].at >= 0.7 * (0.1 + 0.2 + 0.4 + 0.8)
    assert sum(result.meta.attempts > 2 for result in results) <= 3


@pytest.mark.all_modes
def test_the_others_do_not_wait_for_a_long_answer_to_the_poll(client, server, monkeypatch):
    monkeypatch.setattr(cold_start, "_SLOW_POLL", 0.1)
    together = threading.Barrier(5, timeout=60)

    def generate(seen):
        if seen.body.get("max_tokens") != 1:
            together.wait()  # no answer ends until all five have begun
        return says("up")

    server.script(ColdScript(5, polls=0, then=generate))
    with ThreadPoolExecutor(5) as pool:
        assert [result.text for result in pool.map(client.chat, "abcde")] == ["up"] * 5
    assert not together.broken


@pytest.mark.all_modes
def test_each_caller_keeps_its_own_limits_and_sees_a_final_error(client, server):
    server.script(ASLEEP)
    with ThreadPoolExecutor() as pool:
        patient = [pool.submit(client.chat, "Hi") for _ in range(3)]
        with pytest.raises(ColdStartTimeout):
            client.with_options(cold_start_timeout=0.2).chat("Hi")
        assert not any(future.done() for future in patient)
        server.script(document({"error": "The endpoint is paused"}, 400))
        assert [type(future.exception(timeout=60)) for future in patient] == [EndpointPaused] * 3


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelling_the_caller_that_polls_harms_no_other(server, backend):
    scopes, texts, polling, numbers = {}, [], [], itertools.count()

    def hold_the_first_poll(seen):
        if seen.body.get("max_tokens") == 1 or next(numbers):  # a warm-up request, or a later one
            return says("up")
        polling.append(seen.body["messages"][0]["content"])
        return Answer([HOLD], None)

    server.script(ColdScript(4, polls=0, then=hold_the_first_poll))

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
def test_a_poll_asks_the_proxy_to_hold_it_within_the_limits(limits, hold):
    fake = FakeEndpoint().script(Failure(503, "Service Unavailable"))
    with fake.client(**limits) as client:
        for _ in range(2):
            client.chat("Hi")
    assert [request.headers.get("X-Scale-Up-Timeout") for request in fake.requests] == [None, hold, None]


def test_held_time_counts_as_cold_waiting(client, server, clock):
    def held_by_the_proxy(seen):
        clock.skip(101)
        return ASLEEP

    server.script(ASLEEP, held_by_the_proxy)
    with pytest.raises(ColdStartTimeout):
        client.with_options(cold_start_timeout=100).chat("Hi")
    assert len(server.posts) == 2
