"""Clients that leave, stall or crowd in, and a server that is told to stop."""

import contextlib
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hfclient import NotFound
from hfclient.client.base import get_handle
from tests.server.calls import (
    BODIES,
    CHAT,
    KEY,
    chunks_of,
    events_of,
    http,
    post,
    raw_post,
    reasons_of,
    refusal,
    text_of,
    until,
)
from tests.support.fake import DONE, HOLD, Answer, chunk, events, says
from tests.support.served import served

STREAM = BODIES[CHAT] | {"stream": True}


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("begun", [False, True])
def test_a_client_that_leaves_cancels_the_upstreams_work(url, upstream, path, stream, begun):
    first = {"choices": [{"index": 0, "text": "a", "delta": {"content": "a"}}]}
    upstream.script(events(first, HOLD) if begun else Answer([HOLD], None))
    with raw_post(url, path, BODIES[path] | {"stream": stream}) as connection:
        until(lambda: upstream.posts)
        if begun and stream and path != "/generate":
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
    assert upstream.left.acquire(timeout=20)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_the_engines_work(local_url, local_client, stream):
    engine = get_handle(local_client).backend._worker.generator.engine
    endless = {"n": 64, "max_tokens": 500, "logit_bias": {"2": -100}, "stream": stream}
    with raw_post(local_url, CHAT, BODIES[CHAT] | endless):
        until(lambda: len(engine.rows) == 64)
        rows = list(engine.rows)
    until(lambda: not engine.busy)
    assert max(len(row.tokens) for row in rows) < 500


def test_a_full_queue_is_refused_until_there_is_room(server, gateway):
    url = gateway(config={"max_requests": 1})
    server.script(Answer([HOLD], None), says("Hi"))
    with raw_post(url, CHAT, STREAM):
        until(lambda: server.posts)
        for path in BODIES:
            response = post(url, path)
            assert "overloaded" in refusal(response, 429)
            assert response.headers["retry-after"] == "1"
        assert response.json()["error_type"] == "overloaded"
        assert http().get(f"{url}/health").is_success
    until(lambda: post(url, CHAT).is_success)
    assert all(post(url, CHAT, stream=stream).is_success for stream in (False, True) * 10)


def test_a_slow_sender_takes_no_place_and_is_dropped(server, gateway):
    url = gateway(config={"max_requests": 1, "stall_timeout": 0.5})
    server.script(says("Hi"))
    with raw_post(url, CHAT, b"{", length=100) as slow:
        assert post(url, CHAT).is_success
        assert slow.recv(100).startswith(b"HTTP/1.1 408")


def test_a_client_that_stops_reading_holds_up_no_other_and_is_dropped(server, gateway):
    url = gateway(config={"max_requests": 2, "stall_timeout": 0.5})
    flood = events(*[chunk("x" * 2**20)] * 16, HOLD)
    server.script(flood, Answer([HOLD], None), says("Hi"))
    with raw_post(url, CHAT, STREAM) as stalled:
        assert stalled.recv(100).startswith(b"HTTP/1.1 200")
        with raw_post(url, CHAT, STREAM):
            until(lambda: len(server.posts) == 2)  # it got through, and now both places are taken
            until(lambda: post(url, CHAT).is_success)


def test_a_crowd_gets_whole_answers_or_a_429(local_client):
    asked = {"stream": True, "temperature": 0, "max_tokens": 20}
    with served(local_client, config={"max_requests": 4}) as url, ThreadPoolExecutor(24) as pool:
        alone = text_of(chunks_of(post(url, CHAT, **asked)))
        responses = list(pool.map(lambda _: post(url, CHAT, **asked), range(48)))
    assert {response.status_code for response in responses} == {200, 429}
    assert {text_of(events_of(one)[:-1]) for one in responses if one.is_success} == {alone}


def test_an_answer_that_outlasts_the_drain_gets_an_error(server):
    server.script(events(chunk("Half"), HOLD))
    with ThreadPoolExecutor() as pool:
        with served("m", base_url=server.url, config={"drain_timeout": 0.2}) as url:
            streamed, whole = pool.submit(post, url, CHAT, stream=True), pool.submit(post, url, CHAT)
            until(lambda: len(server.posts) == 2)
        assert events_of(streamed.result())[-1]["error"]["code"] == "shutting_down"
        assert "shut down" in refusal(whole.result(), 503)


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


@pytest.mark.parametrize(("sign", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_drains(server, sign, code):
    go = threading.Event()
    server.script(lambda seen: go.wait(30) and events(chunk("Whole", "stop"), DONE))
    keys = ["--api-key", KEY, "--upstream-key", "upstream-key"]
    with command("--base-url", server.url, "--model", "m", "--port", "0", *keys) as process:
        url = process.stderr.readline().removeprefix("Listening on ").strip()
        assert httpx.URL(url).host == "127.0.0.1"
        refusal(post(url, CHAT, {"Authorization": "Bearer upstream-key"}), 401)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(post, url, CHAT, stream=True)
            until(lambda: server.posts)
            process.send_signal(sign)
            assert any(line.startswith("Stopping") for line in process.stderr)
            go.set()
            assert reasons_of(chunks_of(answer.result())) == ["stop"]
        assert (process.wait(30), process.stderr.read()) == (code, "")
    assert server.posts[0].headers["Authorization"] == "Bearer upstream-key"


def test_a_port_that_is_taken_is_one_line(server):
    with command("--base-url", server.url, "--port", str(httpx.URL(server.url).port)) as process:
        (line,) = process.stderr
        assert ("--port" in line, process.wait(30)) == (True, 2)
