"""`base_url=[...]`."""

import contextlib
import itertools
import pickle
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import hfclient as hf
from hfclient.backends import cooldown, retry
from tests.support import servers
from tests.support.fake import ASLEEP, CUT, HOLD, Answer, FakeServer, chunk, document, events, says, streams

FAILING = document({"error": "oops"}, 500)


@pytest.fixture
def three(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_DELAY", 0.005)
    monkeypatch.setattr(cooldown, "COOLDOWN", 1000)  # the `clock` fixture ends it
    with FakeServer() as a, FakeServer() as b, FakeServer() as c:
        yield [server.script(says(name)) for server, name in zip((a, b, c), "abc", strict=True)]


@pytest.fixture
def client(connect, three):
    return connect("m", base_url=[server.url for server in three])


def texts(client, count):
    return "".join(client.chat("Hi").text for _ in range(count))


@pytest.mark.all_modes
def test_idle_replicas_take_turns(client, three):
    assert texts(client, 6) == "abcabc"
    assert client.chat("Hi").meta.answered_by == f"m at {three[0].url}"


@pytest.mark.all_modes
def test_an_open_stream_keeps_its_replica_busy(client, three):
    three[0].script(events(chunk("a"), HOLD), says("a"))
    with client.chat_stream("Hi"):
        assert texts(client, 4) == "bcbc"
    assert texts(client, 3) == "abc"


def test_a_stream_that_is_dropped_frees_it(client, three):
    three[0].script(events(chunk("a"), HOLD), says("a"))
    next(client.chat_stream("Hi"))
    assert texts(client, 3) == "bca"


@pytest.mark.all_modes
@pytest.mark.parametrize("failure", [FAILING, Answer([CUT], None), events(b'data: {"cho', CUT)])
def test_a_retry_goes_to_another_at_once(client, three, failure):
    three[0].script(failure)
    statuses = []
    result = client.with_options(on_status=statuses.append).chat("Hi")
    assert (result.text, result.meta.attempts) == ("b", 2)
    assert [(status.kind, status.delay) for status in statuses] == [("passing", 0)]


def test_a_silent_replica_is_left_for_another(client, three, clock):
    three[0].script(lambda seen: clock.skip(1000) or Answer([b" ", 0.01, b" ", HOLD]))
    clock.seconds_per_reading = 100
    three[1].script(lambda seen: setattr(clock, "seconds_per_reading", 0) or says("b"))
    assert client.with_options(timeout=150).chat("Hi").text == "b"


@pytest.mark.parametrize(
    "refusal",
    [
        ASLEEP,
        document({"error": "later"}, 429, Retry_After="500"),
        document({"error": "The endpoint is paused"}, 400),
        document({"error": "Your endpoint is in error"}, 400),
        Answer([], 404),
    ],
)
def test_a_refusal_spends_no_retry(client, three, refusal):
    three[0].script(refusal)
    result = client.with_options(max_retries=0).chat("Hi")
    assert (result.text, result.meta.attempts, result.meta.waited) == ("b", 2, 0)


def test_a_request_that_breaks_every_replica_has_only_its_retries(client, three):
    for server in three:
        server.script(FAILING)
    with pytest.raises(hf.ServerError):
        client.chat("Hi")
    assert sorted(len(server.posts) for server in three) == [1, 1, 2]


def test_the_callers_own_mistake_goes_to_one(client, three):
    three[0].script(document({"error": "no"}, 400))
    with pytest.raises(hf.BadRequest):
        client.chat("Hi")
    assert [len(server.posts) for server in three] == [1, 0, 0]


def test_a_failing_replica_cools_down_and_one_request_brings_it_back(client, three, clock):
    three[0].script(FAILING)
    assert "a" not in texts(client, 20)
    assert len(three[0].posts) == 2
    on_trial, may_end = threading.Event(), threading.Event()
    three[0].script(lambda seen: on_trial.set() or (may_end.wait(60) and says("a")))
    clock.skip(1000)
    with ThreadPoolExecutor(11) as pool:
        trial = pool.submit(client.chat, "Hi")
        assert on_trial.wait(60)
        assert "a" not in {result.text for result in pool.map(client.chat, "x" * 30)}
        may_end.set()
        assert trial.result().text == "a"
    assert sorted(texts(client, 3)) == list("abc")


@pytest.mark.all_modes
def test_if_none_serves_a_cold_one_is_waited_for(connect, three):
    three[0].script(document({"error": "The endpoint is paused"}, 400))
    three[1].script(*[ASLEEP] * 5, says("b"))
    with servers.reserved_port() as port:
        client = connect(
            "m", base_url=[three[0].url, three[1].url, f"http://127.0.0.1:{port}"], max_retries=0
        )
        assert client.chat("Hi").text == "b"
    assert not any("X-Scale-Up-Timeout" in seen.headers for seen in three[1].posts)


def test_a_live_replicas_refusal_stands_for_all(connect, three):
    def later(seconds):
        return document({"error": "later"}, 429, Retry_After=seconds)

    three[0].script(Answer([], 502))
    with servers.reserved_port() as port:
        urls = [f"http://127.0.0.1:{port}", *(server.url for server in three)]
        for server in three[1:]:
            server.script(document({"error": "The model `typo` does not exist."}, 404))
        with pytest.raises(hf.NotFound, match="typo"):
            connect("typo", base_url=urls).chat("Hi")
        three[1].script(later("9")), three[2].script(later("2"))
        client = connect("m", base_url=urls, max_retries=0)
        for _ in range(2):
            with pytest.raises(hf.RateLimited) as caught:
                client.chat("Hi")
            assert caught.value.retry_after == 2
    assert len(three[0].posts) == 2  # once for each client


def test_a_replica_whose_streams_break_cools_down(client, three):
    three[0].script(events(chunk("a"), {"error": {"message": "oops"}}))
    for _ in range(20):
        with contextlib.suppress(hf.ServerError):
            client.chat_stream("Hi").final()
    assert len(three[0].posts) == 2


def test_if_all_are_down_a_fallback_answers(connect, three):
    spare = connect("m", base_url=three[2].url)
    with servers.reserved_port() as one, servers.reserved_port() as other:
        urls = [f"http://127.0.0.1:{port}" for port in (one, other)]
        with pytest.raises(hf.ConnectionFailed):
            connect("m", base_url=urls).chat("Hi")
        assert connect("m", base_url=urls, fallbacks=[spare]).chat("Hi").text == "c"


def test_one_replica_makes_it_ready(connect, three):
    three[1].play_tgi()
    with servers.reserved_port() as port:
        assert (
            connect(base_url=[f"http://127.0.0.1:{port}", three[1].url]).wait_until_ready().dialect == "tgi"
        )


def test_a_cut_stream_resumes_on_another(client, three):
    three[0].script(events(chunk("One"), CUT))
    three[1].script(streams(" two"))
    for server in three:
        server.play("vllm", {"/version": {"version": "0.12.0"}})
    assert client.with_options(resume=True).chat_stream("Hi").final().text == "One two"


def test_a_batch_passes_a_cold_replica_by_at_full_concurrency(client, three):
    together = threading.Barrier(8, timeout=60)
    three[0].script(ASLEEP)
    for server in three[1:]:
        server.script(lambda seen: says(str(together.wait())))
    assert all(item.result for item in client.batch(["Hi"] * 48, concurrency=8, progress=False))


def test_the_list_is_copied_pickled_and_rid_of_repeats(three):
    urls = [three[0].url, three[0].url, three[1].url]
    client = hf.Client("m", base_url=urls)
    urls.clear()
    with pickle.loads(pickle.dumps(client)) as copy:
        assert texts(copy, 4) == "abab"
    assert repr(client) == f"<Client m at {three[0].url} and 1 more replica>"


@pytest.mark.parametrize("urls", [[], [None], ["http://a", "b"], ["http://a", 5], b"http://a"])
def test_bad_lists(urls):
    with pytest.raises(hf.UsageError) as caught:
        hf.Client("m", base_url=urls)
    assert caught.value.code == "invalid_url"


@pytest.mark.servers
def test_one_of_three_llama_servers_is_killed_and_restarted_under_load(tmp_path):
    ports, answers, stop = [servers.free_port() for _ in range(3)], Counter(), threading.Event()

    def start(stack, port):
        return stack.enter_context(servers.llama_server(tmp_path / f"{port}.log", "-c", "1024", port=port))

    def work():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            result = client.chat(f"Count on from {number}.", max_tokens=6, temperature=0)
            assert result.text
            with lock:
                answers[result.meta.answered_by] += 1

    def until_each_answers(urls, count):
        with lock:
            answers.clear()
        end = time.monotonic() + 300
        while min(answers[f"m at {url}"] for url in urls) < count:
            assert time.monotonic() < end, answers
            assert not [worker.exception() for worker in workers if worker.done()]
            time.sleep(0.05)

    lock, statuses = threading.Lock(), []
    with contextlib.ExitStack() as stack, contextlib.ExitStack() as victim:
        urls = [start(victim, ports[0]), start(stack, ports[1]), start(stack, ports[2])]
        client = stack.enter_context(hf.Client("m", base_url=urls, on_status=statuses.append))
        with ThreadPoolExecutor(6) as pool:
            try:
                workers = [pool.submit(work) for _ in range(6)]
                until_each_answers(urls, 4)
                statuses.clear()
                victim.close()  # SIGKILL
                until_each_answers(urls[1:], 4)
                start(victim, ports[0])
                until_each_answers(urls, 4)
            finally:
                stop.set()
        assert [worker.exception() for worker in workers] == [None] * 6
    assert any(urls[0] in status.message for status in statuses)
