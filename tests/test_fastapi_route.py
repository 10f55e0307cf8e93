"""The route of docs/production.md, as it stands there, on uvicorn."""

import contextlib
import json
import socket
import threading

import httpx
import pytest
import uvicorn

from tests.support.fake import ASLEEP, CUT, HOLD, chunk, document, events, streams
from tests.test_docs import only_block

QUESTION = {"question": "Hi"}


@pytest.fixture
def url(server):
    names = {"URL": server.play("vllm", {"/version": {"version": "0.12.0"}}).url}
    exec(only_block("production.md", "python", "import json"), names)
    client = names["client"]
    names["client"] = client.with_options(cold_start_timeout=0.05, max_retries=0)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with client:
            yield

    names["app"].router.lifespan_context = lifespan
    web = uvicorn.Server(uvicorn.Config(names["app"], log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/ask"
        (thread := threading.Thread(target=web.run, args=([listener],))).start()
        yield address
        web.should_exit = True
        thread.join()


def ask(url):
    return httpx.post(url, json=QUESTION, timeout=60)


def data_of(response):
    assert response.status_code == 200
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n") if line]


def test_an_answer_and_one_that_is_cut(url, server):
    server.script(streams("One", "\n\ntwo"), events(chunk("One"), CUT))
    assert data_of(ask(url)) == [{"text": "One"}, {"text": "\n\ntwo"}, {"finish_reason": "stop"}]
    assert data_of(ask(url)) == [{"text": "One"}, {"error": "interrupted"}]
    assert server.posts[0].body["max_tokens"] == 200


def test_an_upstream_error_has_its_status(url, server):
    for answer, status, code, wait in [
        (document({"error": "This model's maximum context length is 8"}, 400), 413, "context_overflow", None),
        (document({"error": "later"}, 429, Retry_After="7"), 429, "rate_limited", "7"),
        (ASLEEP, 503, "cold_start_timeout", "5"),
        (document({"error": "Your endpoint is in error"}, 400), 503, "endpoint_failed", "5"),
        (document({"error": "Bad key"}, 401), 502, "unauthorized", None),
        (events(chunk(role="assistant"), {"error": {"message": "oops"}}), 502, "server_error", None),
    ]:
        server.script(answer)
        response = ask(url)
        assert (response.status_code, response.json()) == (status, {"error": code})
        assert response.headers.get("retry-after") == wait


def test_a_caller_who_leaves_stops_the_generation(url, server):
    server.script(events(chunk("One"), HOLD))
    with httpx.stream("POST", url, json=QUESTION, timeout=60) as response:
        next(response.iter_lines())
    assert server.left.acquire(timeout=60)
