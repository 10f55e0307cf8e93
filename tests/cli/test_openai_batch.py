"""OpenAI's batch file: each row's body is honoured, or refused by name."""

import json
from pathlib import Path

import pytest

from hfclient.testing import FakeEndpoint
from tests.cli.support import PERSON, only_line
from tests.cli.test_batch import cells, rows
from tests.support.fake import document, says

HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "greet", "parameters": PERSON}}
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "Person", "schema": PERSON}}


def request(url="/v1/chat/completions", method="POST", **body):
    source = {"messages": HI} if "chat" in url else {"prompt": "Once"}
    return {"method": method, "url": url, "body": {"model": "m", **source, **body}}


@pytest.fixture
def endpoint():
    with FakeEndpoint("vllm", model="m") as endpoint:
        yield endpoint


@pytest.fixture
def batch(hfclient):
    def run(url, requests, *options, out="out.jsonl"):
        lines = [json.dumps({"custom_id": f"r{number}", **row}) for number, row in enumerate(requests)]
        Path("in.jsonl").write_text("\n".join(lines))
        return hfclient("batch", "in.jsonl", "-o", out, "--base-url", url, "--concurrency", 1, *options)

    return run


def test_each_rows_settings_are_sent(batch, server):
    server.script(says("a"))
    own = [{"max_completion_tokens": 5, "temperature": 0, "user": "ana", "stream": False, "seed": None}, {}]
    options = ["--max-tokens", 9, "--system", "All.", "--dialect", "vllm"]
    result = batch(server.url, [request(**body) for body in own], *options)
    assert '"max_tokens" wins over --max-tokens' in result.stderr
    sent = [
        [seen.body.get(key) for key in ("model", "max_tokens", "temperature", "user")]
        for seen in server.posts
    ]
    assert sent == [["m", 5, 0, "ana"], ["m", 9, None, None]]
    assert server.posts[0].body["messages"] == [{"role": "system", "content": "All."}, *HI]
    assert [(row["custom_id"], row["text"]) for row in rows()] == [("r0", "a"), ("r1", "a")]


def test_what_a_row_asks_for_is_in_the_output_and_the_checkpoint(batch, endpoint):
    requests = [
        request(response_format=AS_PERSON),
        request(tools=[TOOL], tool_choice="required"),
        request(n=2),
        request("/v1/completions", logprobs=1),
        request("/v1/completions", response_format=AS_PERSON),
    ]
    assert "5 of 5 rows answered," in only_line(batch(endpoint.url, requests), 0)
    first = person, called, two, continued, continued_person = rows()
    assert person["parsed"].keys() == continued_person["parsed"].keys() == {"name", "age"}
    assert called["tool_calls"][0]["function"]["name"] == "greet"
    assert len(two["choices"]) == 2
    assert continued["choices"][0]["message"]["content"] == continued["text"] != ""
    assert [seen.body["prompt"] for seen in endpoint.requests if seen.path == "/v1/completions"] == [
        "Once"
    ] * 2
    assert "(5 in an earlier run)" in only_line(batch(endpoint.url, requests), 0)
    assert rows() == first
    requests[2] = request(n=3)
    assert "(4 in an earlier run)" in only_line(batch(endpoint.url, requests), 0)
    assert len(rows()[2]["choices"]) == 3
    batch(endpoint.url, requests, "--checkpoint", "out.jsonl.checkpoint", out="out.csv")
    assert cells()[0][-4:] == ["text", "error", "choices", "tool_calls"]


def test_a_rows_format_is_validated(batch, server):
    server.script(says("Prose"))
    batch(server.url, [request(response_format=AS_PERSON), request()])
    assert [(row["error"] or "").partition(":")[0] for row in rows()] == ["OutputInvalid", ""]


@pytest.mark.parametrize("seeds", [[1] * 12 + [2], [2] + [1] * 12])
def test_rows_with_a_bad_setting_of_their_own_do_not_stop_the_run(batch, server, seeds):
    server.script(lambda seen: document({"error": "No"}, 400) if seen.body["seed"] == 1 else says("a"))
    assert "1 of 13 rows answered, 12 failed" in batch(server.url, [request(seed=n) for n in seeds]).stderr


def test_the_flag_replaces_the_rows_models(batch, server):
    server.script(says("a"))
    result = batch(server.url, [request(model="a"), request(model="b")], "--model", "c")
    assert "replaces the rows' \"model\", 'a' and 'b'" in result.stderr
    assert [seen.body["model"] for seen in server.posts] == ["c", "c"]


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        (request(model="other"), [], "more than one \"model\": 'm' and 'other'"),
        (request("/v1/embeddings"), [], 'line 2: the "url" must be'),
        (request(method="GET"), [], '"method" must be POST'),
        (request(max_token=5), [], '"max_token" in the body cannot be honoured'),
        (request(stream=True), [], '"stream" in the body'),
        (request(temperature=-1), [], "line 2: temperature must be"),
        (request(max_tokens=1, max_completion_tokens=2), [], "names for one setting"),
        (request(messages="Hi"), [], 'needs "messages", as a list'),
        (request("/v1/completions", prompt=["a", "b"]), [], "as one string"),
        (request("/v1/completions"), ["--system", "x"], "takes no system message"),
        (request("/v1/completions", tools=[TOOL]), [], "line 2: text_generation() applies no chat template"),
        (request(response_format=AS_PERSON), ["--regex", "a"], 'its own "response_format"'),
        ({"body": "Hi"}, [], '--template "{body}"'),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_before_anything_is_sent(batch, server, row, options, cause):
    assert cause in only_line(batch(server.url, [request(), row], *options), 2)
    assert server.seen == []
