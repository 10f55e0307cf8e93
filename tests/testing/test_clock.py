"""A fake endpoint's own clients wait in virtual time, and every other client in real time."""

import asyncio
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import hfclient as hf
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.support.fake import DONE, chunk, events


class SlowEndpoint(FakeEndpoint):
    """Takes `delay` real seconds over each request, as on a busy machine."""

    delay = 0

    def _receive(self, *request):
        time.sleep(self.delay)
        return super()._receive(*request)


def echo(request):
    return request.body["messages"][0]["content"]


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "fault",
    [
        lambda fake: fake.cold_start(10),
        lambda fake: fake.rate_limit(90),
        lambda fake: fake.script(Failure(500), Failure(429, retry_after=7), Failure(503)),
    ],
    ids=["cold start", "rate limit", "failures"],
)
def test_real_delays_change_nothing_that_a_call_sees(reach, monkeypatch, fault):
    def observe(delay):
        monkeypatch.setattr(random, "uniform", random.Random(0).uniform)
        fake, statuses = fault(SlowEndpoint()), []
        fake.delay = delay
        client = reach(fake, "m", on_status=lambda status: (statuses.append(status), time.sleep(delay)))
        time.sleep(delay)
        meta = client.chat("Hi").meta
        times = [round(request.at - fake.requests[0].at, 6) for request in fake.requests]
        return meta.attempts, meta.waited, statuses, times

    prompt = observe(0)
    assert prompt[0] > 1
    assert observe(0.02) == prompt


def test_retry_after_does_not_count_real_time(reach):
    fake = FakeEndpoint().rate_limit(90.01).script("At last.")
    client = reach(fake, "m")
    for _ in range(2):
        time.sleep(0.02)
        with pytest.raises(hf.RateLimited) as caught:
            client.with_options(max_retries=0).chat("Hi")
        assert caught.value.retry_after == 91
    result = client.chat("Hi")
    assert (result.text, result.meta.attempts) == ("At last.", 2)
    assert 91 <= result.meta.waited < 92.001


def test_a_slow_refusal_does_not_use_up_the_deadline(reach):
    fake = SlowEndpoint().cold_start(600)
    fake.delay = 0.3
    with pytest.raises(hf.RequestTimeout, match="still loading"):
        reach(fake, "m", deadline=0.26).chat("Hi")
    assert len(fake.requests) == 2


def test_limits_count_virtual_time(reach):
    fake = FakeEndpoint().cold_start(float("inf"))
    client = reach(fake, "m")
    with pytest.raises(hf.ColdStartTimeout, match=r"after 60\.0 s"):
        client.with_options(cold_start_timeout=60).chat("Hi")
    assert fake.requests[-1].at - fake.requests[0].at == pytest.approx(60)
    with pytest.raises(hf.RequestTimeout, match="still loading at the call's deadline of 30 s"):
        client.with_options(deadline=30).chat("Hi")
    with pytest.raises(hf.ModelLoading):
        client.with_options(wait_for_model=False).chat("Hi")
    fake.cold_start(40)
    assert client.wait_until_ready().dialect == "openai"


@pytest.mark.parametrize("outage", ["cold_start", "rate_limit"])
@pytest.mark.parametrize("caller", ["on the port", "on the transport", "its own client"])
def test_an_outage_ends_for_code_that_really_sleeps(outage, caller):
    with FakeEndpoint() as fake:
        options = {"wait_for_model": False, "max_retries": 0}
        if caller == "its own client":
            client = fake.client("m", **options)
        else:
            http = httpx.Client(transport=fake.transport) if caller == "on the transport" else None
            client = hf.Client("m", base_url=fake.url, http_client=http, **options)
        with client:
            getattr(fake, outage)(600)
            with pytest.raises((hf.ModelLoading, hf.RateLimited)):
                client.chat("Hi")
            getattr(fake, outage)(0.05)
            fake.transport.handle_request(httpx.Request("GET", fake.url))  # a cold start counts from here
            time.sleep(0.05)
            assert client.chat("Hi").meta.attempts == 1
    assert fake.requests[1].at - fake.requests[0].at >= 0.05


def test_another_client_waits_in_real_time_while_an_own_call_is_busy():
    arrived, release = threading.Event(), threading.Event()
    with FakeEndpoint() as fake, ThreadPoolExecutor(1) as pool, hf.Client("m", base_url=fake.url) as other:
        fake.script(lambda request: (arrived.set(), release.wait(120), "own")[-1], "other")
        own = pool.submit(fake.client("m").chat, "Hi")
        assert arrived.wait(120)
        other.wait_until_ready()  # or its detection would start the cold start, and might outlast it
        fake.cold_start(0.1)
        result = other.chat("Hi")
        release.set()
    assert (own.result().text, result.text, result.meta.attempts) == ("own", "other", 2)


def test_a_busy_call_does_not_hold_up_anothers_retry_for_ever():
    arrived, release = threading.Event(), threading.Event()
    fake = FakeEndpoint().script(lambda request: (arrived.set(), release.wait(120))[-1], Failure(500), "ok")
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(fake.client("m").chat, "Hi")
        assert arrived.wait(120)
        result = fake.client("m").chat("Hi")
        release.set()
    assert (busy.result().text, result.text) == ("true", "ok")
    assert result.meta.waited >= 0.375


def test_the_clocks_header_is_not_recorded(reach):
    fake = FakeEndpoint()
    reach(fake, "m").chat("Hi")
    assert [name for name in fake.requests[0].headers if name.startswith("x-")] == []


@pytest.mark.all_modes
def test_a_deadline_ends_a_slow_reply(reach):
    fake = FakeEndpoint().script(events(*[chunk("a"), 0.05] * 100, chunk(reason="stop"), DONE))
    fake.rate_limit(100)
    client = reach(fake, "m")
    with pytest.raises(hf.RequestTimeout, match="within its deadline of 101.2 s"):
        client.with_options(deadline=101.2).chat_stream("Hi").final()


def test_a_deadline_that_ends_a_stall_leaves_no_time_for_a_fallback():
    spare = FakeEndpoint()
    with FakeEndpoint().script(Reply(stall_after=0)) as fake:
        client = fake.client("m", base_url=fake.url, deadline=0.2, fallbacks=[spare.client()])
        with client, pytest.raises(hf.RequestTimeout, match="within its deadline"):
            client.chat("Hi")
    assert spare.requests == []


def test_a_resumed_stream_waits_in_virtual_time(reach):
    fake = FakeEndpoint("llamacpp")
    fake.script(Reply("One two", cut_after=1), Failure(429, retry_after=500), " two")
    result = reach(fake, "m", resume=True).chat_stream("Hi").final()
    assert (result.text, len(fake.requests)) == ("One two", 3)
    assert 500 <= result.meta.waited < 501.001


@pytest.mark.all_modes
def test_many_callers_share_the_clock(reach):
    fake = FakeEndpoint().cold_start(60).script(echo, repeat=True)
    client = reach(fake, "m", cold_start_timeout=70)
    with ThreadPoolExecutor(8) as pool:
        assert [result.text for result in pool.map(client.chat, "abcdefgh")] == list("abcdefgh")
    assert len(fake.requests) < 100  # each polling for itself, they would send about 200


@pytest.mark.parametrize("outage", ["cold_start", "rate_limit"])
def test_a_batch_waits_in_virtual_time(outage):
    fake = getattr(FakeEndpoint(), outage)(500).script(echo, repeat=True)
    assert [item.result.text for item in fake.client("m").batch(list("abcdefgh"))] == list("abcdefgh")


def test_a_cancelled_caller_does_not_stop_the_clock():
    async def main():
        client = FakeEndpoint().cold_start(300).async_client("m")
        first, second = (asyncio.create_task(client.chat("Hi")) for _ in range(2))
        for _ in range(20):
            await asyncio.sleep(0)
        first.cancel()
        return (await second).meta.waited

    assert asyncio.run(main()) > 299


def test_fallbacks_between_fakes_and_a_real_client():
    spare = FakeEndpoint("tgi").cold_start(20).script("spare")
    broken = FakeEndpoint().script(Failure(500), repeat=True)
    with broken, hf.Client("m", base_url=broken.url, max_retries=0, fallbacks=[spare.client()]) as real:
        client = FakeEndpoint().cold_start(1e9).client(cold_start_timeout=20, fallbacks=[real])
        result = client.chat("Hi")
    assert (result.text, len(broken.requests)) == ("spare", 1)
    assert 40 <= result.meta.waited < 43.001


def test_a_fallback_has_only_what_is_left_of_the_deadline():
    spare = FakeEndpoint().cold_start(60).client()
    client = FakeEndpoint().cold_start(1e9).client(cold_start_timeout=60, deadline=100, fallbacks=[spare])
    with pytest.raises(hf.RequestTimeout, match="still loading"):
        client.chat("Hi")
