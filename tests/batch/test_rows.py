"""Order, laziness, failures, backing off and stopping."""

import asyncio
import itertools
import random
import threading
import time

import anyio
import pytest
from pydantic import field_validator

import hfclient
from hfclient import AsyncClient, BadRequest, Client, OutputInvalid, ServerError, UsageError
from hfclient.backends.limit import AdaptiveLimiter
from hfclient.batch import runner
from hfclient.testing import FakeEndpoint, Reply
from tests.batch.parts import BAD, Echo, asked, echo, echo_but, prompt_of, prompts, run, said, until
from tests.support.fake import ASLEEP, HOLD, Answer, document, says
from tests.support.servers import reserved_port

HELD = Answer([HOLD])


@pytest.mark.all_modes
def test_answers_come_in_input_order_whatever_order_they_arrive_in(client, server):
    second_is_answered = threading.Event()

    def answer(seen):
        if prompt_of(seen) == "row 0":
            second_is_answered.wait(60)
        elif prompt_of(seen) == "row 2":
            second_is_answered.set()
        return echo(seen)

    server.script(answer)
    items = run(client, prompts(20), concurrency=2, response_format=Echo, temperature=0.5)
    assert [(item.index, item.result.parsed, item.error) for item in items] == [
        (index, Echo(said=text), None) for index, text in enumerate(prompts(20))
    ]
    assert {seen.body["temperature"] for seen in server.posts} == {0.5}
    assert run(client, []) == []


@pytest.mark.all_modes
def test_a_bad_row_fails_alone(client, server):
    server.script(echo_but({"refused": BAD, "broken": document({}, 500), "prose": says("No.")}))
    rows = ["a", "refused", None, "broken", [{"role": "user"}], "prose", "\ud800", "z"]
    items = run(client, rows, response_format=Echo)
    assert said(items) == [
        "a",
        BadRequest,
        UsageError,
        ServerError,
        UsageError,
        OutputInvalid,
        UsageError,
        "z",
    ]


def test_a_row_that_times_out_fails_alone():
    def answer(request):
        return Reply(stall_after=0) if prompt_of(request) == "row 1" else Echo(said=prompt_of(request))

    with FakeEndpoint().script(answer, repeat=True).client() as client:
        assert said(run(client, prompts(3))) == ["row 0", hfclient.RequestTimeout, "row 2"]


def test_an_invalid_answer_is_asked_again(client, server):
    server.script(says("No."), says('{"said": "yes"}'))
    assert said(run(client, ["a"], response_format=Echo, validation_retries=1)) == ["yes"]


@pytest.mark.all_modes
def test_a_slow_row_holds_up_no_other_until_the_window_is_full(client, server):
    read, read_by_then = [], []

    def rows():
        for index in itertools.count():
            read.append(index)
            yield f"row {index}"

    def answer(seen):
        if prompt_of(seen) == "row 0":
            until(lambda: len(server.seen) >= 128)
            time.sleep(0.05)
            read_by_then.append(len(read))
        return echo(seen)

    server.script(answer)
    items = client.batch(rows(), concurrency=2, progress=False)
    assert said([next(items)]) == ["row 0"]
    items.close()
    assert read_by_then == [128]


def test_the_input_is_read_on_the_callers_thread_and_its_error_comes_last(server):
    def rows():
        for text in prompts(5):
            assert threading.current_thread() is threading.main_thread()
            yield text
        raise KeyError("the input broke")

    with Client("m", base_url=server.script(echo).url) as client:
        items = client.batch(rows(), progress=False)
        assert said(itertools.islice(items, 5)) == prompts(5)
        with pytest.raises(KeyError, match="the input broke"):
            next(items)


@pytest.mark.all_modes
@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (document({"error": "Invalid token"}, 401), hfclient.AuthError),
        (document({"error": "No credit"}, 402), hfclient.PaymentRequired),
        (document({"error": "The endpoint is paused"}, 400), hfclient.EndpointPaused),
        (document({"error": "No such model"}, 404), hfclient.NotFound),
        (document({"error": "Tomorrow"}, 429, retry_after="86400"), hfclient.RateLimited),
    ],
)
def test_a_fatal_error_stops_the_run_resumably(client, server, tmp_path, monkeypatch, answer, error):
    monkeypatch.setattr(runner, "_GRACE_SECONDS", 60)  # so that every answer in flight is stored
    answered = set()

    def record(seen):
        answered.add(prompt_of(seen))
        return echo(seen)

    server.script(*[record] * 6, answer)
    with pytest.raises(error, match="Run again"):
        run(client, prompts(30), concurrency=3, checkpoint=tmp_path / "c")
    assert len(asked(server)) <= 6 + 3 * (2 if error is hfclient.NotFound else 1)  # each row, and a probe
    server.script(echo)
    assert said(run(client, prompts(30), checkpoint=tmp_path / "c")) == prompts(30)
    assert set(asked(server)) == set(prompts(30)) - answered


@pytest.mark.parametrize(
    ("status", "error"),
    [(403, hfclient.AuthError), (404, hfclient.NotFound), (502, hfclient.ColdStartTimeout)],
)
def test_an_error_that_might_be_fatal_is_tried_on_another_text(client, server, status, error):
    client, answer = client.with_options(cold_start_timeout=0.05), document({"error": "Flagged"}, status)
    server.script(echo_but({"row 1": answer}))
    assert said(run(client, prompts(3), concurrency=1, response_format=Echo)) == ["row 0", error, "row 2"]
    server.script(answer)
    with pytest.raises(error):
        run(client, prompts(3), concurrency=1)


@pytest.mark.all_modes
def test_an_endpoint_that_is_gone_or_stays_asleep_stops_the_run(connect, server, tmp_path):
    with reserved_port() as port:
        url = f"http://127.0.0.1:{port}"
        for model in ("m", None):
            with pytest.raises(hfclient.ConnectionFailed):
                run(connect(model, base_url=url), prompts(100), concurrency=2, checkpoint=tmp_path / "c")
    server.script(ASLEEP)
    with pytest.raises(hfclient.ColdStartTimeout):
        run(connect("m", base_url=server.url, cold_start_timeout=0.05), prompts(100), concurrency=2)
    assert set(asked(server)) <= {*prompts(2), "Hi"}


@pytest.mark.all_modes
def test_settings_that_no_row_can_have_stop_the_run(client, server):
    client.close()
    with pytest.raises(UsageError, match="closed"):
        run(client, prompts(100))


@pytest.mark.all_modes
def test_a_bug_in_a_validator_is_raised(client, server):
    class Buggy(Echo):
        @field_validator("said")
        @classmethod
        def check(cls, value):
            raise KeyError("a bug")

    server.script(echo)
    with pytest.raises(KeyError, match="a bug"):
        run(client, prompts(3), response_format=Buggy)


@pytest.mark.parametrize(
    ("refusal", "mode"),
    [
        (document({}, 429), "sync"),
        (document({"error": "Model is overloaded"}, 503), "asyncio"),
        (ASLEEP, "trio"),
    ],
    ids=["429", "busy", "503"],
)
def test_concurrency_backs_off_and_recovers(connect, server, refusal):
    """The server holds 2 requests until it has answered 30, and later waits to hold 8 at once."""
    lock, refused, full = threading.Lock(), threading.Event(), threading.Event()
    state = {"busy": 0, "answered": 0, "refused": 0, "most": 0}

    def answer(seen):
        with lock:
            if state["answered"] < 30 and state["busy"] >= 2:
                state["refused"] += 1
                refused.set()
                return refusal
            state["busy"] += 1
            state["most"] = max(state["most"], state["busy"])
            if state["busy"] == 8:
                full.set()
        refused.wait(60)
        if state["answered"] < 30:
            time.sleep(0.015)  # so that a client which did not back off would go on being refused
        elif state["answered"] >= 120:  # about 50 answers restore the limit
            full.wait(2)
        with lock:
            state["busy"] -= 1
            state["answered"] += 1
        return echo(seen)

    server.script(answer)
    rows = (f"row {index}" for index in itertools.takewhile(lambda _: not full.is_set(), range(300)))
    items = run(connect("m", base_url=server.url), rows, concurrency=8)
    assert said(items) == prompts(len(items))
    assert 0 < state["refused"] < 25
    assert state["most"] == 8


@pytest.mark.parametrize(
    ("concurrency", "max_retries", "outcome"),
    [(2, 1, "row 1"), (1, 1, ServerError), (2, 0, hfclient.RateLimited)],
)
def test_a_refusal_beside_other_requests_spends_no_retry(connect, server, concurrency, max_retries, outcome):
    first_arrived, refused = threading.Event(), threading.Event()
    faults = [document({}, 429), document({}, 500)]

    def answer(seen):
        if prompt_of(seen) == "row 0":
            first_arrived.set()
            refused.wait(60 if outcome == "row 1" else 0.1)
            return echo(seen)
        first_arrived.wait(60)
        return faults.pop(0) if faults else echo(seen)

    server.script(answer)
    client = connect("m", base_url=server.url, max_retries=max_retries, on_status=lambda _: refused.set())
    assert said(run(client, prompts(2), concurrency=concurrency)) == ["row 0", outcome]


@pytest.mark.all_modes
def test_a_wait_that_the_server_asks_for_binds_the_next_row_too(connect, server):
    server.script(document({}, 429, retry_after="0.2"), echo)
    items = run(connect("m", base_url=server.url, max_retries=0), prompts(2), concurrency=1)
    assert said(items) == [hfclient.RateLimited, "row 1"]
    assert server.posts[1].at - server.posts[0].at >= 0.2


@pytest.mark.parametrize("seed", range(20))
def test_the_limiter_keeps_its_limit_and_leaves_nobody_waiting(seed):
    chance, most = random.Random(seed), seed + 1
    limiter, inside, waiting = AdaptiveLimiter(most), 0, []
    for _ in range(500):
        if inside and chance.random() < 0.5:
            inside -= 1
            if chance.random() > seed / 40:
                limiter.record_success()
            else:
                limiter.record_refusal(0, 1)
            limiter.release()
        elif granted := limiter.acquire():
            waiting.append(granted)
        else:
            inside += 1
        while waiting and waiting[0].done():
            inside += 1
            del waiting[0]
        assert inside <= most
        assert not waiting or inside >= limiter.limit >= 1
        assert not any(granted.done() for granted in waiting)


@pytest.mark.all_modes
def test_the_bar_shows_rate_failures_tokens_and_a_cold_start(connect, server, capsys, caplog):
    statuses, shown = [], []

    def answer(seen):
        until(lambda: shown.append(capsys.readouterr().err) or "cold start" in "".join(shown))
        return echo_but({"row 1": BAD})(seen)

    server.scale_to_zero(2).script(answer)
    client = connect("m", base_url=server.url, on_status=statuses.append)
    list(client.batch(prompts(3), concurrency=1))
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(fact in last for fact in ("3/3", "row", "1 failed", "10 tokens"))
    assert [status.kind for status in statuses[:2]] == ["cold", "cold"]
    assert not caplog.records
    run(client, ["row 0"])
    assert not capsys.readouterr().err


def test_leaving_a_loop_stops_the_threads_even_in_a_long_wait(server, tmp_path):
    def workers():
        return {thread for thread in threading.enumerate() if thread.name == "hfclient-batch"} - before

    before = set(threading.enumerate())
    server.script(
        lambda seen: echo(seen) if prompt_of(seen) == "row 0" else document({}, 500, retry_after="300")
    )
    with Client("m", base_url=server.url) as client:
        for _ in client.batch(prompts(1000), concurrency=3, checkpoint=tmp_path / "c", progress=False):
            break
        until(lambda: not workers())
        assert len(asked(server)) <= 4
        assert run(client, prompts(1), checkpoint=tmp_path / "c")[0].resumed


@pytest.mark.parametrize("loop", ["asyncio", "trio"])
@pytest.mark.parametrize("way", ["break", "aclose", "cancel"])
def test_leaving_an_async_loop_hangs_up_and_frees_the_checkpoint(server, tmp_path, loop, way):
    all_read = threading.Event()

    def answer(seen):
        all_read.wait(60)  # the input is read only while the caller waits for a row
        return echo(seen) if prompt_of(seen) == "row 0" else HELD

    server.script(answer)

    async def rows():
        for text in prompts(4):
            await anyio.sleep(0)
            yield text
        all_read.set()

    async def main():
        async with AsyncClient("m", base_url=server.url) as client:
            items = client.batch(rows(), concurrency=3, checkpoint=tmp_path / "c", progress=False)
            async for _ in items:
                await anyio.to_thread.run_sync(until, lambda: len(server.posts) == 4)
                break
            if way == "break":
                del items
            elif way == "aclose":
                await items.aclose()
            else:
                with anyio.move_on_after(0.05):
                    await anext(items)
                with pytest.raises(hfclient.StreamInterrupted, match="cancelled"):
                    await anext(items)
            again = client.batch(prompts(1), checkpoint=tmp_path / "c", progress=False)
            assert [item.resumed async for item in again] == [True]
            for _ in range(3):
                assert await anyio.to_thread.run_sync(server.left.acquire, True, 60)

    anyio.run(main, backend=loop)


def test_a_batch_that_outlives_its_event_loop_says_so(server):
    server.script(lambda seen: echo(seen) if prompt_of(seen) == "row 0" else HELD)
    items = AsyncClient("m", base_url=server.url).batch(prompts(2), progress=False)
    assert asyncio.run(anext(items)).index == 0
    with pytest.raises(hfclient.StreamInterrupted, match="CancelledError"):
        asyncio.run(anext(items))


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_arguments_are_checked_at_the_call(kind):
    client = kind("org/m")
    for keywords, message in [
        ({"conversations": "Hi"}, "not one str"),
        ({"conversations": {"role": "user", "content": "Hi"}}, "not one dict"),
        ({"conversations": 5}, "not one int"),
        ({"concurrency": 0}, "at least 1"),
        ({"concurrency": True}, "whole number"),
        ({"checkpoint": 3}, "path"),
        ({"temperature": -1}, "temperature"),
        ({"response_format": "json"}, "response_format"),
    ]:
        with pytest.raises(UsageError, match=message):
            client.batch(**{"conversations": ["Hi"]} | keywords)
    with pytest.raises(TypeError, match="batch.*'checkpoint'"):
        client.batch(["Hi"], chekpoint="c")
