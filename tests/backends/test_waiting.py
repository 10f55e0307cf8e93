"""Cold starts, retries and time limits."""

import email.utils
import logging
import time

import pytest

import hfclient
from hfclient import ColdStartTimeout, ConnectionFailed, RateLimited, RequestTimeout, ServerError
from hfclient.backends import retry
from tests.support.fake import ASLEEP, CUT, DONE, HOLD, Answer, chunk, document, events, says, streams
from tests.support.servers import reserved_port

COLD = [
    ASLEEP,
    Answer([b"<html>Bad Gateway</html>"], 502),
    document({"error": "Model m is currently loading", "estimated_time": 20.0}, 503),
    document({"error": {"message": "Loading model", "type": "unavailable_error", "code": 503}}, 503),
    document({"error": {"message": "Warming up", "code": "model_pending_deploy"}}, 400),
]


@pytest.mark.parametrize("cold", COLD)
def test_a_cold_start_spends_no_retries(client, server, cold):
    server.script(cold, cold, says("up"), cold, streams("up"))
    patient = client.with_options(max_retries=0)
    result = patient.chat("Hi")
    assert (result.text, result.meta.attempts) == ("up", 3)
    assert result.meta.waited > 0
    assert patient.chat_stream("Hi").final().text == "up"


def test_waits_double_with_jitter_up_to_a_cap(client, server, monkeypatch, caplog):
    monkeypatch.setattr(retry, "MAX_COLD_DELAY", 0.04)
    server.script(*[ASLEEP] * 6, says("up"))
    statuses = []
    with caplog.at_level(logging.WARNING, "hfclient"):
        client.with_options(on_status=statuses.append).chat("Hi")
    for status, full in zip(statuses, [0.005, 0.01, 0.02, 0.04, 0.04, 0.04], strict=True):
        assert status.delay <= full
    assert max(status.delay for status in statuses) > 0.02
    assert statuses[-1].delay != statuses[-2].delay
    assert [record.message for record in caplog.records] == [status.message for status in statuses]


def test_an_estimate_does_not_extend_the_cold_start_timeout(client, server):
    server.script(COLD[2])
    with pytest.raises(ColdStartTimeout, match="tries; last status 503") as caught:
        client.with_options(cold_start_timeout=0.1).chat("Hi")
    assert caught.value.body["estimated_time"] == 20.0


def test_the_deadline_covers_a_cold_start(client, server):
    server.script(ASLEEP)
    with pytest.raises(RequestTimeout, match="deadline"):
        client.with_options(deadline=0.4).chat("Hi")


def test_wait_until_ready_wakes_the_endpoint(connect, server):
    server.play_tgi().scale_to_zero(3).script(says("H"))
    info = connect(server.url, wait_for_model=False).wait_until_ready()
    assert info == hfclient.ServerInfo("tgi", "org/m", "3.3.6")
    assert {seen.body["max_tokens"] for seen in server.posts} == {1}


def test_a_refused_connection_is_passing_for_a_call_and_cold_for_a_wait(connect, server):
    statuses = []
    with reserved_port() as port:
        client = connect(f"http://127.0.0.1:{port}", on_status=statuses.append, cold_start_timeout=0.3)
        with pytest.raises(ConnectionFailed, match=f"127.0.0.1:{port}"):
            client.chat("Hi")
        assert [status.kind for status in statuses] == ["passing"] * 3
        with pytest.raises(ColdStartTimeout):
            client.wait_until_ready()
        assert statuses[-1].kind == "cold"


@pytest.mark.parametrize("header", [{"Retry_After": "0.2"}, {"retry_after_ms": "200"}])
@pytest.mark.parametrize("status", [429, 503])
def test_never_sooner_than_told(client, server, header, status):
    server.script(document({"error": "later"}, status, **header), says("ok"))
    assert client.chat("Hi").text == "ok"
    assert server.posts[1].at - server.posts[0].at >= 0.2


@pytest.mark.parametrize("as_date", [False, True])
def test_a_wait_that_cannot_fit_raises_at_once(client, server, as_date):
    told = email.utils.formatdate(time.time() + 90, usegmt=True) if as_date else "90"
    server.script(document({"error": "slow down"}, 429, Retry_After=told))
    with pytest.raises(RateLimited) as caught:
        client.with_options(deadline=30).chat("Hi")
    assert caught.value.retry_after == pytest.approx(90, abs=10)
    assert len(server.posts) == 1


@pytest.mark.parametrize(
    "passing",
    [
        document({"error": "oops"}, 500),
        document({"error": "later"}, 429, Retry_After="soon"),
        Answer([CUT], None),
        events(b'data: {"cho', CUT),
        events(chunk(role="assistant"), {"error": {"message": "oops"}}),
        events({"error": {"message": "Model is overloaded", "http_status_code": 422}}, DONE),
        events({"error": {"message": "The request queue is full.", "code": 503}}, DONE),
    ],
)
def test_a_failure_before_the_first_event_is_retried(client, server, passing):
    server.script(passing, streams("a", "b"))
    assert list(client.chat_stream("Hi").iter_text()) == ["a", "b"]
    assert len(server.posts) == 2


def test_max_retries(client, server):
    server.script(document({"error": "oops"}, 500))
    with pytest.raises(ServerError):
        client.with_options(max_retries=1).chat("Hi")
    assert len(server.posts) == 2


@pytest.mark.parametrize("stall", [Answer([HOLD], None), events(HOLD), Answer([b'{"id"', HOLD])])
def test_silence_times_out_and_is_not_retried(client, server, stall):
    server.script(stall)
    with pytest.raises(RequestTimeout, match="no progress"):
        client.with_options(timeout=0.2).chat("Hi")
    assert server.left.acquire(timeout=10)
    assert len(server.posts) == 1


@pytest.mark.parametrize("ping", [b": ping\n\n", chunk(""), {"type": "ping"}, b"event: ping\ndata: 1\n\n"])
def test_keep_alives_are_not_progress(client, server, ping):
    server.script(events(chunk("a"), *[ping, 0.05] * 100, chunk("b", "stop")))
    with pytest.raises(RequestTimeout) as caught:
        client.with_options(timeout=0.4).chat_stream("Hi").final()
    assert caught.value.partial_text == "a"


def test_tokens_are_progress_and_the_consumers_time_is_free(client, server):
    server.script(events(*[chunk("a"), 0.1] * 12, chunk(reason="stop")))
    with client.with_options(timeout=0.6).chat_stream("Hi") as stream:
        next(stream)
        time.sleep(0.7)
        assert stream.final().text == "a" * 12


def test_the_deadline_ends_a_read_that_began_late(client, server):
    # A read timeout fixed when the body began would still be waiting when "c" comes.
    server.script(events(chunk("a"), 0.6, chunk("b"), 0.9, chunk("c", "stop")))
    with pytest.raises(RequestTimeout, match="deadline") as caught:
        client.with_options(deadline=1).chat_stream("Hi").final()
    assert caught.value.partial_text == "ab"


def test_a_model_that_cannot_load_is_not_waited_for(client, server):
    server.script(document({"error": "runner terminated: error loading model: unknown architecture"}, 500))
    with pytest.raises(ServerError, match="unknown architecture"):
        client.with_options(cold_start_timeout=1).chat("Hi")
