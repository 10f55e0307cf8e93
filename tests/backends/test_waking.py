"""`fallback_after`, and the cooldown of a failing server. Times are the client's own clock's."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hfclient as hf
from hfclient.backends import cooldown, waking
from hfclient.backends.base import CallContext, Stopwatch
from hfclient.testing import Failure, FakeEndpoint, Reply
from tests.support.fake import ASLEEP, HOLD, Answer, document, says
from tests.support.servers import reserved_port

FAILING = document({"error": "oops"}, 500)
AT_ZERO = CallContext(None, None, Stopwatch(lambda: 0.0))


@pytest.fixture
def chain(connect, server, spare):
    def make(url=server.url, **options):
        other = connect("b", base_url=spare.url)
        return connect("a", base_url=url, fallbacks=[vars(other).get("target", other)], **options)

    return make


@pytest.fixture
def now(monkeypatch):
    """The clients' clock, over real sockets. It moves only when the test moves it."""

    class Clock:
        seconds = 0.0

        def monotonic(self):
            return self.seconds

    monkeypatch.setattr("hfclient.backends.base.time", clock := Clock())
    return clock


@pytest.fixture
def polls(monkeypatch):
    """Released as each background poll ends."""
    ended, poll = threading.Semaphore(0), waking.WakingBackend._poll

    async def counted(*arguments):
        await poll(*arguments)
        ended.release()

    monkeypatch.setattr(waking.WakingBackend, "_poll", counted)
    return ended


def test_the_first_caller_waits_that_long_and_later_ones_not_at_all(spare):
    fake = FakeEndpoint().cold_start(600)
    client = fake.client("a", fallbacks=[spare.client("b")], fallback_after=20)
    first, second = client.chat("Hi"), client.chat_stream("Hi").final()
    assert (first.text, first.meta.waited) == ("spare", pytest.approx(20))
    assert (second.text, second.meta.waited) == ("spare", 0)


def test_a_short_cold_start_is_waited_out(spare):
    client = FakeEndpoint().cold_start(10).script("own").client(fallbacks=[spare.client()], fallback_after=20)
    assert client.chat("Hi").text == "own"


def test_a_fakes_client_returns_once_real_time_has_passed(spare, monkeypatch):
    monkeypatch.setattr(waking, "POLL_INTERVAL", 0.01)
    fake = FakeEndpoint().cold_start(600).script("own", repeat=True)
    client = fake.client(fallbacks=[spare.client()], fallback_after=0)
    assert client.chat("Hi").text == "spare"
    fake.cold_start(0)
    time.sleep(0.02)
    client.chat("Hi")
    assert client.chat("Hi").text == "own"


@pytest.mark.all_modes
def test_one_poller_wakes_it_and_traffic_returns(chain, server, now, polls):
    server.script(ASLEEP)
    client = chain(fallback_after=0)
    assert client.chat("Hi").text == "spare"
    for count in range(2, 5):
        now.seconds += waking.POLL_INTERVAL
        with ThreadPoolExecutor(10) as pool:
            assert {result.text for result in pool.map(client.chat, "x" * 20)} == {"spare"}
        assert polls.acquire(timeout=60)
        assert len(server.posts) == count
    assert {seen.body.get("max_tokens") for seen in server.posts[1:]} == {1}
    server.script(says("own"))
    now.seconds += waking.POLL_INTERVAL
    client.chat("Hi")
    assert polls.acquire(timeout=60)
    assert client.chat("Hi").text == "own"


@pytest.mark.all_modes
def test_nobody_waits_for_a_poll_that_is_held(chain, server, now):
    arrived = threading.Event()
    server.script(ASLEEP, lambda seen: arrived.set() or Answer([HOLD], None))
    client = chain(fallback_after=0)
    for _ in range(4):
        assert client.chat("Hi").text == "spare"
        now.seconds += waking.POLL_INTERVAL
    assert arrived.wait(60)
    assert len(server.posts) == 2
    client.close()
    assert server.left.acquire(timeout=60)


def test_polls_stop_when_calls_do_and_stale_news_diverts_nobody(chain, server, now, polls):
    server.script(ASLEEP)
    client = chain(fallback_after=0)
    client.chat("Hi")
    now.seconds += waking.POLL_INTERVAL
    client.chat("Hi")
    assert polls.acquire(timeout=60)
    for thread in threading.enumerate():
        if thread.name == "hfclient-errand":
            thread.join(60)
            assert not thread.is_alive()
    server.script(says("own"))
    now.seconds += 4.5
    assert client.chat("Hi").text == "own"
    assert len(server.posts) == 3


def test_after_a_lull_it_is_the_same_cold_start_and_after_a_long_one_another():
    spell = waking.ColdSpell()
    for seen, age in ((0, 0), (100, 100), (350, 350), (1000, 0)):
        spell.record_cold(seen)
        assert spell.age(seen) == age


def test_polls_respect_retry_after(chain, server, now):
    server.script(document({"error": "later"}, 503, Retry_After="30"))
    client = chain(fallback_after=0)
    for now.seconds in range(0, 30, 3):
        assert client.chat("Hi").text == "spare"
    assert len(server.posts) == 1


def test_a_poll_is_held_no_longer_than_fallback_after(spare):
    fake = FakeEndpoint().cold_start(600)
    fake.client("a", fallbacks=[spare.client()], fallback_after=5).chat("Hi")
    holds = [(one.at, int(one.headers.get("X-Scale-Up-Timeout", 0))) for one in fake.requests]
    assert max(at + hold for at, hold in holds) - holds[0][0] < 5.01


@pytest.mark.parametrize("failure", [Failure(500), Failure(400, "This model's maximum context length is 8")])
def test_if_the_fallback_cannot_answer_the_endpoint_is_waited_for(spare, failure):
    fallback = spare.script(failure, repeat=True).client("b")
    client = FakeEndpoint().cold_start(90).script("own").client(fallbacks=[fallback], fallback_after=1)
    assert client.chat("Hi").text == "own"


def test_a_fallback_that_has_failed_keeps_its_retries_while_the_endpoint_sleeps(spare):
    client = FakeEndpoint().cold_start(900).client(fallbacks=[spare.client("b")], fallback_after=0)
    spare.script(*[Failure(500)] * 5, "spare")
    with pytest.raises(hf.ColdStartTimeout):
        client.chat("Hi")
    assert client.chat("Hi").text == "spare"


def test_callers_leave_the_queue_of_a_rate_limit_too(spare):
    fake = FakeEndpoint().cold_start(600)
    client = fake.client("a", fallbacks=[spare.client("b")], fallback_after=3, requests_per_minute=2)
    results = [item.result for item in client.batch(["Hi"] * 16, progress=False)]
    assert max(result.meta.waited for result in results) < 4
    assert {result.text for result in results} == {"spare"}


def test_the_cold_start_timeout_still_ends_that_wait(spare):
    fallback = spare.script(Failure(500), repeat=True).client("b")
    client = FakeEndpoint().cold_start(900).client(fallbacks=[fallback], fallback_after=1)
    with pytest.raises(hf.ColdStartTimeout) as caught:
        client.chat("Hi")
    assert "ServerError" in caught.value.__notes__[-1]


def test_a_caller_may_choose_to_wait(spare):
    client = FakeEndpoint().cold_start(90).script("own").client(fallbacks=[spare.client()], fallback_after=0)
    assert client.chat("Hi").text == "spare"
    assert client.with_options(fallback_after=None).chat("Hi").text == "own"
    assert client.chat("Hi").text != "spare"


def test_a_paused_endpoint_is_resumed_while_the_fallback_answers(spare):
    fake = FakeEndpoint(endpoint="acme/llama").cold_start(600).pause()
    client = fake.client(fallbacks=[spare.client()], fallback_after=0, resume_paused=True)
    assert [client.chat("Hi").text for _ in range(3)] == ["spare"] * 3
    assert [request.path for request in fake.requests] == ["/v2/endpoint/acme/llama/resume"]


def test_a_local_model_answers_a_batch_meanwhile(tiny):
    client = FakeEndpoint().cold_start(600).client("a", fallbacks=[tiny], fallback_after=1)
    items = client.batch(list("abcdef"), max_tokens=2, progress=False)
    assert {item.result.meta.answered_by.endswith("in this process") for item in items} == {True}


def test_a_server_answers_while_a_local_model_loads(spare, small_folder, monkeypatch):
    from local_backend.engine.thread import EngineThread

    may_load, run = threading.Event(), EngineThread._run
    monkeypatch.setattr(EngineThread, "_run", lambda *arguments: may_load.wait(60) and run(*arguments))
    with hf.Client(small_folder, backend="local", fallbacks=[spare.client()], fallback_after=0) as client:
        assert client.chat("Hi").text == "spare"
        may_load.set()
        client.wait_until_ready()
        assert client.chat("Hi", max_tokens=1).meta.answered_by.endswith("in this process")


def test_only_a_call_that_met_the_endpoint_warns(chain, server, now, caplog):
    server.script(ASLEEP)
    statuses = []
    client = chain(fallback_after=0, on_status=statuses.append)
    with caplog.at_level(logging.WARNING, "hfclient"):
        for _ in range(5):
            client.chat("Hi")
    assert (len(caplog.records), [status.kind for status in statuses]) == (1, ["fallback"] * 5)


def test_fallback_after_needs_a_fallback():
    for make in (hf.Client, lambda model, **options: hf.Client(model).with_options(**options)):
        with pytest.raises(hf.UsageError, match="fallbacks="):
            make("org/m", fallback_after=5)
    with pytest.raises(hf.UsageError, match="at least 0"):
        hf.Client("org/m", fallbacks=[hf.Client("org/n")], fallback_after=-1)


class TestCooldown:
    def test_a_failing_server_is_left_alone(self, chain, server, now):
        server.script(FAILING)
        client = chain()
        assert {client.chat("Hi").text for _ in range(20)} == {"spare"}
        assert len(server.posts) == 4 + 1
        now.seconds += cooldown.COOLDOWN
        assert {client.chat("Hi").text for _ in range(20)} == {"spare"}
        assert len(server.posts) == 4 + 1 + 1

    @pytest.mark.all_modes
    def test_one_request_tries_it_again_and_not_all(self, chain, server, now):
        server.script(FAILING)
        client, on_trial, may_end = chain(max_retries=0), threading.Event(), threading.Event()
        client.chat("a"), client.chat("b")
        server.script(lambda seen: on_trial.set() or (may_end.wait(60) and says("own")))
        now.seconds += cooldown.COOLDOWN
        with ThreadPoolExecutor(11) as pool:
            trial = pool.submit(client.chat, "Hi")
            assert on_trial.wait(60)
            assert {result.text for result in pool.map(client.chat, "x" * 10)} == {"spare"}
            may_end.set()
            assert trial.result().text == "own"
            assert {result.text for result in pool.map(client.chat, "x" * 10)} == {"own"}

    def test_a_trial_that_is_interrupted_makes_way_for_another(self):
        health = cooldown.Health()
        health.record_failure(hf.EndpointPaused("paused"), AT_ZERO)
        with pytest.raises(KeyboardInterrupt), health.admit(10):
            raise KeyboardInterrupt
        assert [health.is_available(at) for at in (1, 10)] == [False, True]

    def test_one_request_that_breaks_the_server_diverts_no_other(self, chain, server, now):
        server.script(lambda seen: FAILING if seen.body["messages"][0]["content"] == "bad" else says("own"))
        client = chain()
        assert [client.chat(text).text for text in ("bad", "Hi", "bad", "Hi")] == ["spare", "own"] * 2

    def test_an_unreachable_server_costs_only_the_first_call_its_retries(self, chain, now):
        with reserved_port() as port:
            client = chain(f"http://127.0.0.1:{port}")
            assert [client.chat("Hi").meta.attempts for _ in range(3)] == [5, 1, 1]

    def test_a_callers_own_deadline_or_mistake_cools_nothing(self):
        health = cooldown.Health()
        for error in (
            hf.RequestTimeout("late", code="deadline"),
            hf.BadRequest("no"),
            hf.Unsupported("no"),
        ) * 3:
            health.record_failure(error, AT_ZERO)
        assert health.is_available(0)

    def test_one_keys_quota_or_one_callers_haste_diverts_no_other(self, spare):
        fake = FakeEndpoint()
        client = fake.client("a", fallbacks=[spare.client("b")], max_retries=0)
        for failure, options in (
            (Failure(429), {"api_key": "spent"}),
            (Reply(stall_after=0), {"timeout": 9}),
        ):
            fake.script(*[failure] * 2, "own")
            assert [client.with_options(**options).chat("Hi").text for _ in range(2)] == ["spare"] * 2
            assert client.chat("Hi").text == "own"

    def test_streams_that_always_break_cool_it_down(self, chain, server, now):
        server.script(Reply("One two", cut_after=1))
        client = chain()
        for _ in range(2):
            with pytest.raises(hf.StreamInterrupted):
                client.chat_stream("Hi").final()
        assert client.chat_stream("Hi").final().text == "spare"

    def test_without_a_fallback_each_call_keeps_its_retries(self, client, server, now):
        server.script(FAILING)
        for _ in range(3):
            with pytest.raises(hf.ServerError):
                client.chat("Hi")
        assert len(server.posts) == 12

    def test_it_is_asked_after_all_if_the_fallback_fails(self, chain, server, spare, now):
        server.script(FAILING)
        client = chain()
        client.chat("a"), client.chat("b")
        server.script(FAILING, says("own"))
        spare.script(Failure(500), repeat=True)
        assert client.chat("Hi").text == "own"
