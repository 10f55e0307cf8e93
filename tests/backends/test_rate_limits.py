"""The client's own rate limits, on the fake's virtual clock. benchmarks/rate_limits.py runs in real time."""

import itertools
import random
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint
from tests.support.fake import completion, says


def using(prompt, answer):
    usage = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return httpx.Response(200, json=completion("ok") | {"usage": usage})


class Enforcer:
    """Refuses what would pass its limit in any window of `seconds`."""

    def __init__(self, fake, per_minute, seconds, usage):
        self.now, self.limit, self.seconds = fake._clock.for_clients, per_minute * seconds / 60, seconds
        self.usage, self.lock = usage, threading.Lock()
        self.window, self.times, self.total, self.refused = deque(), [], 0, 0

    def __call__(self, request):
        with self.lock:
            now, (prompt, answer) = self.now(), self.usage(request)
            while self.window and self.window[0][0] <= now - self.seconds:
                self.window.popleft()
            if sum(cost for _, cost in self.window) + prompt + answer > self.limit:
                self.refused += 1
                return Failure(429, retry_after=1)
            self.window.append((now, prompt + answer))
            self.times.append(now)
            self.total += prompt + answer
            return using(prompt, answer)

    @property
    def share_of_the_limit(self):
        return self.total / (self.times[-1] - self.times[0]) / (self.limit / self.seconds)


@pytest.mark.parametrize("window", [1, 60])
def test_2000_calls_from_threads_and_a_batch_keep_to_the_requests(window):
    fake = FakeEndpoint()
    fake.script(server := Enforcer(fake, 600, window, lambda request: (1, 0)), repeat=True)
    client = fake.client("m", requests_per_minute=600)
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(client.with_options(timeout=9).chat, ["Hi"] * 1000)
        assert all(item.result for item in client.batch(["Hi"] * 1000, progress=False))
        assert len(list(results)) == 1000
    assert server.refused == 0
    assert server.share_of_the_limit > 0.9


@pytest.mark.parametrize(("limit", "window"), [(600_000, 10), (600_000, 60), (20_000, 60)])
def test_2000_calls_keep_to_the_tokens_that_they_really_use(limit, window):
    """Prompts have twice the tokens that their length suggests, and answers far fewer than max_tokens."""
    chance, fake = random.Random(0), FakeEndpoint()
    rows = [f"{chance.randint(1, 300)} " + "x" * chance.randint(10, 2000) for _ in range(2000)]

    def usage(request):
        text = request.body["messages"][0]["content"]
        return len(text) // 2, int(text.split()[0])

    fake.script(server := Enforcer(fake, limit, window, usage), repeat=True)
    client = fake.client("m", tokens_per_minute=limit)
    assert all(item.result for item in client.batch(rows, max_tokens=4000, progress=False))
    assert server.refused < 20
    assert server.share_of_the_limit > 0.9


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_tasks_go_in_order_and_a_cancelled_one_gives_up_its_place(backend):
    fake, statuses = FakeEndpoint(), []

    async def main():
        client = fake.async_client("m", requests_per_minute=60)

        async def ask(number):
            with anyio.CancelScope() as scope:
                on_status = (lambda status: scope.cancel()) if number == 3 else statuses.append
                await client.with_options(on_status=on_status).chat(str(number))

        await ask(0)
        async with anyio.create_task_group() as tasks:
            for number in range(1, 6):
                tasks.start_soon(ask, number)
                await anyio.wait_all_tasks_blocked()

    anyio.run(main, backend=backend)
    assert [request.body["messages"][0]["content"] for request in fake.requests] == list("01245")
    assert {status.kind for status in statuses} == {"rate_limited"}


def test_retries_count_and_the_wait_is_reported(caplog):
    fake = FakeEndpoint().script(Failure(500), "ok")
    result = fake.client("m", requests_per_minute=6).chat("Hi")
    assert result.meta.waited == pytest.approx(10 / 0.96, abs=0.05)
    assert "own rate limit" not in caplog.text


def test_a_refusal_costs_no_tokens():
    fake = FakeEndpoint().script(Failure(500), "ok")
    assert fake.client("m", tokens_per_minute=100).chat("Hi", max_tokens=90).meta.waited < 1


@pytest.mark.parametrize("ask", [hf.Client.chat, lambda *given: hf.Client.chat_stream(*given).final()])
def test_usage_above_the_estimate_is_paid_by_the_next_call(ask):
    client = FakeEndpoint().script("word " * 1000, repeat=True).client("m", tokens_per_minute=6000)
    used = ask(client, "Hi").usage.total_tokens
    assert ask(client, "Hi").meta.waited == pytest.approx(used / 96, rel=0.2)


def test_a_chat_template_is_not_taken_for_dense_text():
    client = FakeEndpoint().script(using(29, 2), using(10_000, 2)).client("m", tokens_per_minute=30_000)
    client.chat("Hi")
    assert client.chat("word " * 10_000).meta.waited < 1


def test_a_stream_that_is_left_costs_what_was_seen():
    client = FakeEndpoint().client("m", tokens_per_minute=10_000)
    with client.chat_stream("Hi", max_tokens=32_000) as stream:
        next(stream)
    assert client.chat("Hi").meta.waited < 1


def test_without_usage_the_text_counts():
    no_usage = httpx.Response(200, json={**completion("word" * 1000), "usage": None})
    client = FakeEndpoint().script(no_usage, repeat=True).client("m", tokens_per_minute=6000)
    client.chat("Hi")
    assert client.chat("Hi").meta.waited == pytest.approx(1000 / 96, rel=0.2)


@pytest.mark.parametrize("instrument", [False, True])
def test_a_batch_sits_out_a_retry_after_and_then_keeps_its_pace(instrument):
    fake, times = FakeEndpoint(), []

    def answer(request):
        times.append(fake._clock.for_clients())
        return Failure(429, retry_after=40) if times[-1] - times[0] < 40 else "ok"

    client = fake.script(answer, repeat=True).client("m", requests_per_minute=60, instrument=instrument)
    assert all(item.result for item in client.batch(["Hi"] * 40, progress=False))
    assert min(later - earlier for earlier, later in itertools.pairwise(times)) > 1


def test_closing_a_stream_ends_its_wait(connect, server):
    queued = threading.Event()
    client = connect("m", base_url=server.script(says("ok")).url, requests_per_minute=0.001)
    client.chat("Hi")
    stream = client.with_options(on_status=lambda _: queued.set()).chat_stream("Hi")
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(stream.final)
        assert queued.wait(60)
        stream.close()
        assert call.exception(60).code == "stream_closed"


def test_a_picture_does_not_count_by_its_bytes():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4_000_000}}
    no_usage = httpx.Response(200, json={**completion("ok"), "usage": None})
    client = FakeEndpoint().script(no_usage, repeat=True).client("m", tokens_per_minute=60_000)
    waits = [client.chat([{"role": "user", "content": [picture]}]).meta.waited for _ in range(2)]
    assert waits[1] < 2


def test_a_request_larger_than_the_limit_goes_alone():
    client = FakeEndpoint().script(using(500, 0), repeat=True).client("m", tokens_per_minute=100)
    waits = [client.chat("x" * 2000).meta.waited for _ in range(2)]
    assert waits == [0, pytest.approx(500 / 1.6, rel=0.02)]


@pytest.mark.parametrize("limit", [{"requests_per_minute": 0.1}, {"tokens_per_minute": 1}])
def test_the_deadline_covers_the_queue_but_not_for_a_batchs_rows(limit):
    fake = FakeEndpoint()
    client = fake.client("m", deadline=30, **limit)
    client.chat("Hi")
    with pytest.raises(hf.RequestTimeout, match="own rate limit") as caught:
        client.chat("Hi")
    assert (caught.value.code, len(fake.requests)) == ("deadline_while_queued", 1)
    assert [item.error for item in client.batch(["a", "b", "c"], progress=False)] == [None] * 3


@pytest.mark.all_modes
def test_closing_the_client_ends_the_queue(connect, server):
    queued = threading.Semaphore(0)
    client = connect(
        "m",
        base_url=server.script(says("ok")).url,
        requests_per_minute=0.001,
        on_status=lambda _: queued.release(),
    )
    client.chat("Hi")
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(client.chat, "Hi") for _ in range(3)]
        assert all(queued.acquire(timeout=60) for _ in calls)
        client.close()
        assert {call.exception(60).code for call in calls} == {"client_closed"}


def test_models_share_the_limit():
    client = FakeEndpoint().client("a", requests_per_minute=1)
    client.chat("Hi")
    assert client.with_options(model="b").chat("Hi").meta.waited > 30


def test_a_local_model_keeps_it_too(small_folder):
    with hf.Client(small_folder, backend="local", requests_per_minute=0.001) as client:
        client.chat("Hi", max_tokens=1)
        with pytest.raises(hf.RequestTimeout, match="own rate limit"):
            client.with_options(deadline=600).chat("Hi", max_tokens=1)


@pytest.mark.parametrize("value", [0, -1, "60", True, float("nan")])
@pytest.mark.parametrize("name", ["requests_per_minute", "tokens_per_minute"])
def test_bad_limits(name, value):
    with pytest.raises(hf.UsageError, match=name):
        hf.Client("org/m", **{name: value})
