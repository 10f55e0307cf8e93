"""The server's own limits, and that costly work leaves its event loop free."""

import asyncio
import contextlib
import dataclasses
import json
import threading

import pytest

from hfclient import UsageError, isolation
from hfclient.client.messages import MESSAGES
from hfclient.server import body, model, protocol
from hfclient.server.responses import encode_in_slices, encode_json
from hfclient.types.wire import TopLogprob
from tests.server.helpers import (
    BODIES,
    CHAT,
    COMPLETIONS,
    HI,
    TIME_LIMIT,
    error_message,
    events_of,
    http,
    post,
    raw_post,
    wait_until,
)
from tests.support.fake import says


@pytest.mark.parametrize("path", [CHAT, "/generate"])
@pytest.mark.parametrize(
    ("limit", "value"),
    [
        pytest.param(body.BODY_VALUES, lambda count: b"[" + b"0," * (count - 5) + b"0]", id="values"),
        pytest.param(body.BODY_NESTING, lambda count: b"[" * (count - 1) + b"]" * (count - 1), id="nesting"),
        pytest.param(body.NUMBER_DIGITS, lambda count: b"9" * count, id="digits"),
    ],
)
def test_json_is_read_up_to_a_limit_and_refused_by_name_past_it(url, path, limit, value):
    def message(count):
        return error_message(http().post(url + path, content=b'{"model":%s}' % value(count)), 400)

    assert "required" in message(limit.maximum)
    assert f"limit of {limit.maximum:,} {limit.unit}" in message(limit.maximum + 5)


@pytest.mark.parametrize("text", [",[{", '\\",', '",\\'])
def test_punctuation_in_strings_is_not_counted_as_values(text):
    data = {"first": text, "long": text * (body.BODY_VALUES.maximum + 1)}
    assert body.parse_body(json.dumps(data).encode()) == data
    with pytest.raises(UsageError, match="JSON values"):
        body.parse_body(json.dumps(data | {"more": [0] * body.BODY_VALUES.maximum}).encode())


@pytest.mark.parametrize(
    ("path", "fields", "limit"),
    [
        (CHAT, {"messages": [0] * (MESSAGES.maximum + 1)}, MESSAGES),
        (COMPLETIONS, {"prompt": "a" * 40_000, "echo": True, "n": 128}, protocol.ECHO_COPIES),
    ],
)
def test_a_request_past_a_limit_reaches_no_upstream(url, upstream, path, fields, limit):
    response = post(url, path, **fields)
    assert f"limit of {limit.maximum:,} {limit.unit}" in error_message(response, 400)
    assert response.json()["error"]["code"] == "limit_exceeded"
    assert not upstream.seen


@pytest.mark.parametrize("path", BODIES)
def test_a_huge_prompt_is_refused_before_it_is_counted(local_url, path):
    text = "word " * 740_000
    [name] = BODIES[path]
    response = post(local_url, path, **{name: [HI[0] | {"content": text}] if path == CHAT else text})
    assert "maximum context length is 1024 tokens. Shorten" in error_message(response, 400)


def test_an_answer_is_ended_when_its_logprobs_pass_their_limit(local_url, monkeypatch):
    monkeypatch.setattr(model, "ANSWER_LOGPROBS", dataclasses.replace(model.ANSWER_LOGPROBS, maximum=30))
    asked = {"n": 2, "logprobs": True, "top_logprobs": 4, "logit_bias": {"2": -100}}
    assert post(local_url, CHAT, **asked, max_tokens=3).status_code == 200
    assert "30 log-probabilities" in error_message(post(local_url, CHAT, **asked, max_tokens=4), 400)
    last = events_of(post(local_url, CHAT, **asked, max_tokens=4, stream=True))[-1]
    assert last["error"]["code"] == "limit_exceeded"


def test_a_conversation_is_read_alike_here_and_in_a_worker(url, upstream, monkeypatch):
    upstream.script(says("Hi"))
    turns = [{"role": "user", "content": [{"type": "text", "text": "Hi"}], "unknown": 1}] * 1000

    def outcomes():
        assert post(url, CHAT, messages=turns).status_code == 200
        return upstream.posts[-1].body, post(url, CHAT, messages=[*turns, {"role": "king"}]).json()

    monkeypatch.setattr(isolation, "INLINE_SECONDS", 100)
    here = outcomes()
    monkeypatch.setattr(isolation, "INLINE_SECONDS", 0)
    assert outcomes() == here
    assert here[1]["error"]["param"] == "messages.1000.role"


@pytest.mark.parametrize("step", ["parse_body", "check_call"])
def test_slow_checks_hold_up_no_other_request(url, upstream, monkeypatch, step):
    upstream.script(says("Hi"))
    original, held, may_end = getattr(protocol, step), [], threading.Event()

    def slow(*arguments):
        isolation.expect_delay()
        if len(held) < 45:  # more than anyio has threads by default
            held.append(arguments)
            may_end.wait(TIME_LIMIT)
        return original(*arguments)

    monkeypatch.setattr(protocol, step, slow)
    with contextlib.ExitStack() as stack:
        stack.callback(may_end.set)
        costly = [stack.enter_context(raw_post(url, CHAT, BODIES[CHAT])) for _ in range(45)]
        wait_until(lambda: len(held) == 45)
        assert http().get(f"{url}/health").is_success
        assert post(url, CHAT).is_success
        assert len(upstream.posts) == 1
        may_end.set()
        assert {connection.recv(12) for connection in costly} == {b"HTTP/1.1 200"}


def test_a_client_that_leaves_during_the_checks_frees_its_slot_and_sends_nothing(
    server, gateway, monkeypatch
):
    url, began, may_end = gateway(config={"max_requests": 1}), threading.Event(), threading.Event()
    server.script(says("Hi"))

    def slow(data):
        isolation.expect_delay()
        if b"leaves" in data:
            began.set()
            may_end.wait(TIME_LIMIT)
        return body.parse_body(data)

    monkeypatch.setattr(protocol, "parse_body", slow)
    with raw_post(url, CHAT, BODIES[CHAT] | {"user": "leaves"}):
        assert began.wait(TIME_LIMIT)
    wait_until(lambda: post(url, CHAT).is_success)
    may_end.set()
    assert len(server.posts) == 1


@pytest.mark.parametrize("length", [0, 1, 64, 65, 640])
def test_a_long_list_is_encoded_as_at_once_while_other_tasks_run(length):
    entries = [TopLogprob(token=f"é{number}", logprob=-1.5, bytes=[1]) for number in range(length)]
    data = {"é": None, "logprobs": {"content": entries, "empty": {}}}

    async def main():
        encoding, turns = asyncio.create_task(encode_in_slices(data)), 0
        while not encoding.done():
            await asyncio.sleep(0)
            turns += 1
        return encoding.result(), turns

    text, turns = asyncio.run(main())
    assert text == encode_json(data)
    assert turns > length / 64
