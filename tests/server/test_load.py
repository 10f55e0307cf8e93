"""Disconnects, slow clients, overload, and graceful shutdown."""

import contextlib
import dataclasses
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hfclient import NotFound
from local_backend.engine.engine import Engine
from tests.server.helpers import (
    BODIES,
    CHAT,
    KEY,
    TIME_LIMIT,
    chunks_of,
    error_message,
    events_of,
    http,
    post,
    raw_post,
    reasons_of,
    text_of,
    wait_until,
)
from tests.support.fake import DONE, HOLD, Answer, chunk, events, says
from tests.support.served import served

STREAM = BODIES[CHAT] | {"stream": True}
FLOOD = events(*[chunk("x" * 2**20)] * 16, HOLD)  # more than the socket buffers hold


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("begun", [False, True])
def test_a_client_that_leaves_cancels_the_upstreams_work(url, upstream, path, stream, begun):
    first = {"choices": [{"index": 0, "text": "a", "delta": {"content": "a"}}]}
    answer, is_held = events(first, HOLD) if begun else Answer([HOLD], None), threading.Event()

    def parts():  # the upstream notices a disconnect only while it holds, and not while it writes
        yield from answer.parts[:-1]
        is_held.set()
        yield HOLD

    upstream.script(dataclasses.replace(answer, parts=parts()))
    with raw_post(url, path, BODIES[path] | {"stream": stream}) as connection:
        assert is_held.wait(TIME_LIMIT)
        if begun and stream and path != "/generate":
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert upstream.left.acquire(timeout=TIME_LIMIT)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_the_engines_work(local_url, stream, monkeypatch):
    step, requests = Engine.step, set()

    def slow_step(engine):  # so that the answer cannot end by itself first, however busy the machine is
        requests.update(engine.scheduler.running, engine.scheduler.waiting)
        time.sleep(0.1)
        step(engine)

    monkeypatch.setattr(Engine, "step", slow_step)
    endless = {"n": 4, "max_tokens": 900, "logit_bias": {"2": -100}, "stream": stream}
    with raw_post(local_url, CHAT, BODIES[CHAT] | endless):
        wait_until(lambda: len(requests) == 4)
    wait_until(lambda: all(request.finished for request in requests))
    assert max(len(request.tokens) for request in requests) < 900


def test_a_full_queue_is_refused_until_there_is_room(server, gateway):
    url = gateway(config={"max_requests": 1})
    server.script(Answer([HOLD], None), says("Hi"))
    with raw_post(url, CHAT, STREAM):
        wait_until(lambda: server.posts)
        for path in BODIES:
            response = post(url, path)
            assert "overloaded" in error_message(response, 429)
            assert response.headers["retry-after"] == "1"
        assert response.json()["error_type"] == "overloaded"
        assert http().get(f"{url}/health").is_success
    wait_until(lambda: post(url, CHAT).is_success)
    assert all(post(url, CHAT, stream=stream).is_success for stream in (False, True) * 10)


def test_a_slow_sender_takes_no_slot(server, gateway):
    url = gateway(config={"max_requests": 1})
    server.script(says("Hi"))
    with raw_post(url, CHAT, b"{", length=100):
        assert post(url, CHAT).is_success


def test_a_slow_sender_is_dropped(gateway):
    with raw_post(gateway(config={"stall_timeout": 0.05}), CHAT, b"{", length=100) as slow:
        assert slow.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_blocks_no_other(server, gateway):
    url = gateway()
    server.script(FLOOD, says("Hi"))
    with raw_post(url, CHAT, STREAM) as stalled:
        assert stalled.recv(100).startswith(b"HTTP/1.1 200")
        assert post(url, CHAT).is_success


def test_a_client_that_stops_reading_is_dropped(server, gateway):
    url = gateway(config={"max_requests": 1, "stall_timeout": 0.2})
    server.script(FLOOD, says("Hi"))

    def slot_is_free():  # httpx writes the body after the headers, which may be later than `stall_timeout`
        with raw_post(url, CHAT, BODIES[CHAT]) as connection:
            return connection.recv(100).startswith(b"HTTP/1.1 200")

    with raw_post(url, CHAT, STREAM) as stalled:
        assert stalled.recv(100).startswith(b"HTTP/1.1 200")
        wait_until(slot_is_free)


def test_concurrent_clients_get_whole_answers_or_a_429(local_client):
    asked = {"stream": True, "temperature": 0, "max_tokens": 20}

    def ask(url):  # in a shared pool, one thread may close a connection that another has just been given
        return httpx.post(url + CHAT, json=BODIES[CHAT] | asked, timeout=TIME_LIMIT, verify=False)

    with served(local_client, config={"max_requests": 4}) as url, ThreadPoolExecutor(24) as pool:
        alone = text_of(chunks_of(ask(url)))
        responses = list(pool.map(ask, [url] * 48))
    assert {text_of(events_of(one)[:-1]) for one in responses if one.status_code != 429} == {alone}


def test_an_answer_that_outlasts_the_drain_gets_an_error(server):
    server.play("org", {}).script(events(chunk("Half"), HOLD))
    with ThreadPoolExecutor() as pool:
        with served("m", base_url=server.url, config={"drain_timeout": 0.2}) as url:
            # This returns with the headers, which are sent with the first event.
            streamed = http().send(http().build_request("POST", url + CHAT, json=STREAM), stream=True)
            whole = pool.submit(post, url, CHAT)
            wait_until(lambda: len(server.posts) == 2)
        streamed.read()
        assert events_of(streamed)[-1]["error"]["code"] == "shutting_down"
        assert "shut down" in error_message(whole.result(), 503)


def test_a_local_model_that_cannot_load_ends_the_server(tmp_path):
    with pytest.raises(NotFound), served(tmp_path / "missing", backend="local"):
        pytest.fail("it became healthy")


@contextlib.contextmanager
def command(*arguments):
    start = [sys.executable, "-c", "from hfclient.cli import main; main()", "serve", *arguments]
    with subprocess.Popen(start, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("signal_number", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_drains(server, signal_number, code):
    go = threading.Event()
    server.play("org", {}).script(lambda seen: go.wait(TIME_LIMIT) and events(chunk("Whole", "stop"), DONE))
    keys = ["--api-key", KEY, "--upstream-key", "upstream-key"]
    with command("--base-url", server.url, "--model", "m", "--port", "0", *keys) as process:
        url = process.stderr.readline().removeprefix("Listening on ").strip()
        assert httpx.URL(url).host == "127.0.0.1"
        assert process.stderr.readline() == "m is ready.\n"
        error_message(post(url, CHAT, {"Authorization": "Bearer upstream-key"}), 401)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(post, url, CHAT, stream=True)
            wait_until(lambda: server.posts)
            process.send_signal(signal_number)
            assert any(line.startswith("Stopping") for line in process.stderr)
            go.set()
            assert reasons_of(chunks_of(answer.result())) == ["stop"]
        assert (process.wait(TIME_LIMIT), process.stderr.read()) == (code, "")
    assert server.posts[0].headers["Authorization"] == "Bearer upstream-key"


def test_a_port_that_is_taken_is_one_line(server):
    with command("--base-url", server.url, "--port", str(httpx.URL(server.url).port)) as process:
        (line,) = process.stderr
        assert ("--port" in line, process.wait(TIME_LIMIT)) == (True, 2)
