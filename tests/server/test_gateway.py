"""Whatever the upstream does, a client gets a strictly valid reply or an error in the route's shape."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hfclient import Client
from hfclient.testing import run_contract
from tests.server.helpers import (
    BODIES,
    CHAT,
    COMPLETIONS,
    PET,
    check_tgi,
    chunks_of,
    constrained,
    error_message,
    events_of,
    http,
    message_of,
    post,
    reasons_of,
    text_of,
    wait_until,
)
from tests.support.fake import (
    ASLEEP,
    CUT,
    DONE,
    HOLD,
    Answer,
    chunk,
    completion,
    document,
    events,
    native_stream,
    says,
    streams,
)
from tests.support.parts import check_published, published
from tests.support.served import served
from tests.support.servers import reserved_port

SECRET = "hf_upstream/secret"
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def piece(text, reason=None):
    """Serves as a chunk of either route."""
    return {"choices": [{"index": 0, "text": text, "delta": {"content": text}, "finish_reason": reason}]}


def test_every_capture_of_tgi_becomes_valid(server, gateway):
    url, tried = gateway(), 0
    for name in published("tgi-captures/INDEX.json"):
        name = name if isinstance(name, str) else name["file"]
        if "chat" not in name or "last-chunk" in name:
            continue
        capture, tried = published(f"tgi-captures/{name}"), tried + 1
        if isinstance(capture, list):
            server.script(events(*capture, DONE))
            chunks = chunks_of(post(url, CHAT, stream=True))
            assert len(reasons_of(chunks)) == 1, name
            assert chunks[0]["id"]
        else:
            server.script(document(capture))
            check_published(post(url, CHAT).json(), "CreateChatCompletionResponse")
    assert tried > 5


def test_a_tgi_upstream_keeps_its_tokens_and_reason(server, gateway):
    server.play_tgi().script(native_stream("a", "b"))
    found = events_of(post(gateway(), "/generate_stream", parameters={"details": True}))
    for event in found:
        check_tgi(event, "StreamResponse")
    assert [event["token"]["id"] for event in found[:2]] == [10, 11]
    assert (found[-1]["generated_text"], found[-1]["details"]["finish_reason"]) == ("ab", "eos_token")


def test_text_survives_clients_that_split_lines_anywhere(url, upstream):
    upstream.script(streams("a\u2028b\x85", "\n\ndata: [DONE]\n\n", "😀", reason="eos_token"))
    response = post(url, CHAT, stream=True)
    assert response.content.isascii()
    assert text_of(chunks_of(response)) == "a\u2028b\x85\n\ndata: [DONE]\n\n😀"
    assert reasons_of(chunks_of(response)) == ["stop"]


def test_a_tool_call_is_named_once_and_has_arguments(url, upstream):
    def part(key, arguments):
        return chunk(tool_calls=[{"id": key, "function": {"name": "f", "arguments": arguments}}])

    upstream.script(events(part("a", '{"x"'), part("a", ": 1}"), part("b", ""), DONE))

    def calls(**fields):
        chunks, found = chunks_of(post(url, CHAT, tools=TOOLS, stream=True, **fields)), {}
        for delta in (call for one in chunks for call in one["choices"][0]["delta"].get("tool_calls", ())):
            words = [delta.get("id"), delta.get("type"), *map(delta["function"].get, ("name", "arguments"))]
            found.setdefault(delta["index"], []).extend(filter(None, words))
        assert reasons_of(chunks) == ["tool_calls"]
        return list(found.values())

    assert calls() == [["a", "function", "f", '{"x"', ": 1}"], ["b", "function", "f", "{}"]]
    assert len(calls(parallel_tool_calls=False)) == 1
    whole = post(url, CHAT, tools=TOOLS, parallel_tool_calls=False).json()
    assert [call["id"] for call in whole["choices"][0]["message"]["tool_calls"]] == ["a"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/"])
def test_an_answer_that_breaks_its_schema_ends_in_an_error(url, upstream, path):
    upstream.script(events(piece('{"kind": '), piece('"cow"}', "stop"), DONE))
    asked = constrained(path, PET)
    assert "cow" in error_message(post(url, path, **asked), 424 if path == "/" else 422)
    *before, last = events_of(post(url, path, **asked, stream=True))
    assert "cow" in message_of(last, path)
    assert len(before) == 2
    assert not reasons_of(before)
    assert not any(event.get("generated_text") for event in before)


def test_a_truncated_choice_does_not_hide_an_invalid_one(url, upstream):
    cut, wrong = completion('{"ki', "length"), completion("{}")["choices"][0] | {"index": 1}
    upstream.script(document(cut | {"choices": [*cut["choices"], wrong]}))
    assert "required" in error_message(post(url, CHAT, n=2, **constrained(CHAT, PET)), 422)


@pytest.mark.parametrize("answer", [says(None, refusal="No."), says('{"ki', "content_filter")])
def test_a_refusal_or_a_filtered_answer_is_passed_on(url, upstream, answer):
    upstream.script(answer)
    body = post(url, CHAT, **constrained(CHAT, PET)).json()
    check_published(body, "CreateChatCompletionResponse")
    assert body["choices"] == json.loads(answer.parts[0])["choices"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/"])
@pytest.mark.parametrize(
    "ending",
    [[CUT], [], [piece("", "abort"), DONE], [{"error": {"message": "boom"}}, DONE], [b"data: {\n\n"]],
)
def test_a_stream_that_breaks_ends_with_an_error_and_nothing_else(url, upstream, path, ending):
    upstream.script(events(piece("Half"), *ending))
    first, last = events_of(post(url, path, stream=True))
    assert "Half" in json.dumps(first)
    assert not reasons_of([first])
    assert message_of(last, path)


@pytest.mark.parametrize(
    ("answer", "status", "code"),
    [
        (document({"error": "Bad stop"}, 422), 400, "invalid_request"),
        (document({"error": "maximum context length exceeded"}, 400), 400, "context_length_exceeded"),
        (document({"error": "No"}, 401), 500, "upstream_auth"),
        (document({"error": "No"}, 402), 500, "upstream_payment"),
        (document({"error": "No"}, 404), 500, "upstream_not_found"),
        (document({"error": "The endpoint is paused"}, 400), 500, "upstream_paused"),
        (document({"error": "Busy"}, 429, retry_after="7"), 429, "rate_limit_exceeded"),
        (events({"error": "Model is overloaded", "error_type": "overloaded"}), 429, "rate_limit_exceeded"),
        (document({"error": "Boom"}, 500), 500, "generation_failed"),
        (Answer([b"<html>"]), 500, "upstream_protocol"),
    ],
)
def test_a_failure_before_the_answer_has_a_status(url, upstream, answer, status, code):
    upstream.script(answer)
    response = post(url, CHAT, stream=True)
    error_message(response, status)
    assert response.json()["error"]["code"] == code
    if status == 429:
        assert response.headers["retry-after"] == answer.headers.get("retry-after", "1")


@pytest.mark.parametrize("status", [200, 307, 400, 401, 500])
def test_the_upstreams_key_is_never_returned(url, upstream, status, caplog):
    escaped = "".join(f"\\u{ord(letter):04x}" for letter in SECRET)
    said = f'{{"error": "Bad key {SECRET}, {escaped}"}}'.encode()
    upstream.script(Answer([said], status, {"X-Request-Id": SECRET, "Location": f"{upstream.url}/{SECRET}"}))
    for path in BODIES:
        response = post(url, path)
        assert response.is_error
        assert SECRET not in response.text + str(response.headers) + caplog.text
    assert {seen.headers["Authorization"] for seen in upstream.posts} == {f"Bearer {SECRET}"}


def test_a_cold_start_is_waited_out_and_shows_in_health(server, gateway):
    awake = threading.Event()
    server.pages["/v1/models"] = lambda seen: document({"data": []}) if awake.is_set() else ASLEEP
    server.script(lambda seen: streams("Up") if awake.is_set() else ASLEEP)
    url = gateway(wait=False)

    def asked_for_a_stream():
        return any(seen.body.get("stream") for seen in server.posts)

    for _ in ("at the start", "after it has gone back to sleep"):
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(post, url, CHAT, stream=True)
            try:
                wait_until(asked_for_a_stream)
                wait_until(lambda: http().get(f"{url}/health").status_code == 503)
            finally:
                awake.set()
            assert text_of(chunks_of(waiting.result())) == "Up"
        wait_until(lambda: http().get(f"{url}/health").status_code == 200)
        awake.clear()
        server.seen.clear()


def test_a_model_that_never_wakes_is_a_503(server, gateway):
    server.scale_to_zero(10**6)
    url = gateway(wait=False, cold_start_timeout=0.05)
    for response in (
        post(url, CHAT),
        *(http().get(url + path) for path in ("/v1/models", "/info", "/health")),
    ):
        assert "loading" in error_message(response, 503)
        assert response.headers["retry-after"]


def test_a_dead_upstream_does_not_look_like_a_cold_start():
    with (
        reserved_port() as port,
        served("m", base_url=f"http://127.0.0.1:{port}", max_retries=0, wait=False) as url,
    ):
        assert str(port) not in error_message(post(url, CHAT), 500)


def test_a_silent_upstream_is_a_504(server, gateway):
    server.script(Answer([HOLD], None))
    url = gateway(wait=False, timeout=0.2)
    assert "time" in error_message(post(url, CHAT), 504)


def test_a_refused_upstream_key_does_not_look_like_a_cold_start(server, gateway):
    server.pages["/v1/models"] = lambda seen: document({"error": "Bad key"}, 401)
    server.script(document({"error": "Bad key"}, 401))
    url = gateway(wait=False)
    wait_until(lambda: http().get(f"{url}/health").status_code != 503)
    assert "key" in error_message(http().get(f"{url}/health"), 500)


def test_a_gateway_does_not_hide_an_ignored_schema_from_the_contract(url, upstream):
    upstream.script(streams("I ignore constraints."))
    with Client(url) as client:
        report = run_contract(client, only=["schema", "regex", "concurrency"])
    assert [check.status for check in report.checks] == ["failed"] * 3


def test_other_servers_spellings_are_understood(url, upstream):
    upstream.script(streams('{"kind": "cat", "tame": true}'))
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    fields = {
        "top_k": -1,
        "seed": -1,
        "stop": "",
        "reasoning_effort": "low",
        "structured_outputs": {"json": PET},
    }
    assert post(url, CHAT, messages=[refused, *BODIES[CHAT]["messages"]], **fields).status_code == 200
    sent = upstream.posts[0].body
    assert not sent.keys() & {"seed", "stop"}
    assert sent["chat_template_kwargs"]["reasoning_effort"] == "low"
    assert "No." in json.dumps(sent["messages"][0])
    assert "tame" in json.dumps(sent["response_format"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        ({"structured_outputs": {"grammar": 'start: %json {"$ref": "other.json"}'}}, "%json"),
        (constrained(CHAT, {"type": "string", "pattern": "a{99999999999}"}), "not valid"),
        ({"logit_bias": {"1" * 5000: 1}}, "logit_bias"),
    ],
)
def test_what_cannot_be_passed_on_is_a_400(url, upstream, fields, cause):
    assert cause in error_message(post(url, CHAT, **fields), 400)
    assert not upstream.posts
