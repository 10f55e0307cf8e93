"""Cold starts, retries and time limits."""

import email.utils
import logging
import time

import pytest

import hfclient
from hfclient import ColdStartTimeout, ConnectionFailed, RateLimited, RequestTimeout, ServerError
from hfclient.testing import FakeEndpoint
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


def test_waits_double_with_jitter_up_to_a_cap(caplog):
    statuses = []
    with caplog.at_level(logging.WARNING, "hfclient"):
        FakeEndpoint().cold_start(20).client(on_status=statuses.append).chat("Hi")
    for status, full in zip(statuses[:6], [0.5, 1, 2, 3, 3, 3], strict=True):
        assert 0.75 * full <= status.delay <= full
    assert statuses[4].delay != statuses[5].delay
    assert [record.message for record in caplog.records] == [status.message for status in statuses]


@pytest.mark.all_modes
def test_an_estimate_does_not_extend_the_cold_start_timeout(client, server):
    server.script(COLD[2])
    with pytest.raises(ColdStartTimeout, match="tries; last status 503") as caught:
        client.with_options(cold_start_timeout=0.1).chat("Hi")
    assert caught.value.body["estimated_time"] == 20.0


@pytest.mark.all_modes
def test_the_deadline_covers_a_cold_start(client, server):
    server.script(ASLEEP)
    with pytest.raises(RequestTimeout, match="deadline"):
        client.with_options(deadline=0.4).chat("Hi")


@pytest.mark.all_modes
def test_wait_until_ready_wakes_the_endpoint(connect, server):
    server.play_tgi().scale_to_zero(3).script(says("H"))
    info = connect(server.url, wait_for_model=False).wait_until_ready()
    assert info == hfclient.ServerInfo("tgi", "org/m", "3.3.6")
    assert {seen.body["max_tokens"] for seen in server.posts} == {1}


@pytest.mark.all_modes
def test_a_refused_connection_is_transient_for_a_call_and_cold_for_a_wait(connect, server, clock):
    kinds = []

    def on_status(status):
        kinds.append(status.kind)
        clock.skip(100)

    with reserved_port() as port:
        client = connect(f"http://127.0.0.1:{port}", on_status=on_status, cold_start_timeout=190)
        with pytest.raises(ConnectionFailed, match=f"127.0.0.1:{port}"):
            client.chat("Hi")
        assert kinds == ["passing"] * 3
        with pytest.raises(ColdStartTimeout):
            client.wait_until_ready()
        assert set(kinds[3:]) == {"cold"}


@pytest.mark.all_modes
@pytest.mark.parametrize("header", [{"Retry_After": "0.2"}, {"retry_after_ms": "200"}])
@pytest.mark.parametrize("status", [429, 503])
def test_never_sooner_than_told(client, server, header, status):
    server.script(document({"error": "later"}, status, **header), says("ok"))
    assert client.chat("Hi").text == "ok"
    assert server.posts[1].at - server.posts[0].at >= 0.2


@pytest.mark.parametrize("as_date", [False, True])
def test_a_wait_that_cannot_fit_raises_at_once(client, server, as_date):
    told = email.utils.formatdate(time.time() + 500, usegmt=True) if as_date else "500"
    server.script(document({"error": "slow down"}, 429, Retry_After=told))
    with pytest.raises(RateLimited) as caught:
        client.with_options(deadline=300).chat("Hi")
    assert caught.value.retry_after == pytest.approx(500, abs=60)
    assert len(server.posts) == 1


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "transient",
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
def test_a_failure_before_the_first_event_is_retried(client, server, transient):
    server.script(transient, streams("a", "b"))
    assert list(client.chat_stream("Hi").iter_text()) == ["a", "b"]
    assert len(server.posts) == 2


def test_max_retries(client, server):
    server.script(document({"error": "oops"}, 500))
    with pytest.raises(ServerError):
        client.with_options(max_retries=1).chat("Hi")
    assert len(server.posts) == 2


@pytest.mark.all_modes
@pytest.mark.parametrize("stall", [Answer([HOLD], None), events(HOLD), Answer([b'{"id"', HOLD])])
def test_silence_times_out_and_is_not_retried(client, server, stall):
    server.script(stall)
    statuses = []
    with pytest.raises(RequestTimeout, match="no progress"):
        client.with_options(timeout=0.2, on_status=statuses.append).chat("Hi")
    assert statuses == []
    if server.posts:  # on a busy machine, the time may be up before the request is sent
        assert server.left.acquire(timeout=60)


@pytest.mark.all_modes
@pytest.mark.parametrize("ping", [b": ping\n\n", chunk(""), {"type": "ping"}, b"event: ping\ndata: 1\n\n"])
def test_keep_alives_are_not_progress(client, server, clock, ping):
    server.script(events(chunk("a"), *[ping] * 20, chunk("b", "stop")))
    clock.seconds_per_reading = 100
    with pytest.raises(RequestTimeout) as caught:
        client.with_options(timeout=450).chat_stream("Hi").final()
    assert caught.value.partial_text == "a"


@pytest.mark.all_modes
def test_tokens_are_progress_and_the_consumers_time_is_free(client, server, clock):
    server.script(streams(*"a" * 20))
    clock.seconds_per_reading = 100
    with client.with_options(timeout=450).chat_stream("Hi") as stream:
        next(stream)
        clock.skip(1000)
        assert stream.final().text == "a" * 20


@pytest.mark.all_modes
def test_the_deadline_ends_a_read_that_began_late(client, server, clock):
    # A read timeout that was fixed when the body began would still be waiting when "c" comes.
    server.script(events(chunk("a"), chunk("b"), 60.0, chunk("c", "stop")))
    with client.with_options(deadline=1000).chat_stream("Hi") as stream:
        pieces = stream.iter_text()
        assert [next(pieces), next(pieces)] == ["a", "b"]
        clock.skip(999.5)
        with pytest.raises(RequestTimeout, match="deadline") as caught:
            stream.final()
    assert caught.value.partial_text == "ab"


def test_a_model_that_cannot_load_is_not_waited_for(client, server):
    server.script(document({"error": "runner terminated: error loading model: unknown architecture"}, 500))
    with pytest.raises(ServerError, match="unknown architecture"):
        client.with_options(cold_start_timeout=1).chat("Hi")
