"""/v1/responses and /v1/messages on the wire: what reaches the model, the events, and the refusals."""

import base64
import io
import json

import httpx
import pydantic
import pytest
import sseclient

from hfclient import serve
from hfclient.testing import FakeEndpoint, Reply
from tests.server.helpers import (
    CHAT,
    HI,
    MESSAGES,
    MORE_BODIES,
    PET,
    RESPONSES,
    error_message,
    http,
    post,
    raw_post,
    wait_until,
)
from tests.support.served import served

CAT = {"kind": "cat", "tame": True}
TOOLS = {
    CHAT: [{"type": "function", "function": {"name": "f", "parameters": PET}}],
    RESPONSES: [{"type": "function", "name": "f", "parameters": PET}],
    MESSAGES: [{"name": "f", "input_schema": PET}],
}
both = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


@pytest.fixture
def send(embedded, fake):
    url = embedded.base_url.removesuffix("/v1")
    return lambda path, **fields: post(url, path, {"x-api-key": embedded.api_key}, **fields)


def named_events(response):
    """Each must be valid by the types of its API's own package."""
    if response.url.path == RESPONSES:
        from openai.types.responses import ResponseStreamEvent as Event
    else:
        from anthropic.types import RawMessageStreamEvent as Event
    assert response.status_code == 200, response.text
    events, adapter = [], pydantic.TypeAdapter(Event)
    for number, event in enumerate(sseclient.SSEClient(iter([response.content])).events()):
        events.append(data := json.loads(event.data))
        assert (data["type"], data.get("sequence_number", number)) == (event.event, number)
        if data["type"] != "error" or response.url.path == RESPONSES:
            adapter.validate_python(data)
    return events


def upstream_stream(*deltas, reason="tool_calls"):
    envelope = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": reason})
    text = "".join(f"data: {json.dumps(envelope | {'choices': [one]})}\n\n" for one in choices)
    return httpx.Response(200, text=f"{text}data: [DONE]\n\n", headers={"content-type": "text/event-stream"})


def call_delta(index, arguments, **fields):
    function = {"arguments": arguments} | ({"name": "f"} if "id" in fields else {})
    return {"tool_calls": [{"index": index, "function": function, **fields}]}


@both
def test_blocks_follow_one_another_though_the_upstreams_calls_do_not(send, fake, path):
    parts = [call_delta(0, '{"kind": "cat",', id="a"), call_delta(1, '{"kind": "dog",', id="b")]
    parts += [call_delta(index, '"tame": true}') for index in (0, 1)]
    fake.script(upstream_stream({"reasoning": "Hm"}, {"content": "Well"}, *parts, {"content": "Done"}))
    texts = {}
    for event in named_events(send(path, tools=TOOLS[path], stream=True)):
        if (index := event.get("output_index", event.get("index"))) is not None:
            assert index >= max(texts, default=0)
            delta = event.get("delta", "")
            if isinstance(delta, dict):
                delta = delta.get("text") or delta.get("thinking") or delta.get("partial_json", "")
            texts[index] = texts.get(index, "") + delta
    cat, dog = (f'{{"kind": "{kind}","tame": true}}' for kind in ("cat", "dog"))
    assert list(texts.values()) == ["Hm", "Well", cat, "Done", dog]


@both
def test_an_invalid_call_never_ends(send, fake, path):
    fake.script(Reply(tool_calls=[("f", {"kind": "cow"}), ("f", CAT)]), repeat=True)
    kinds = [event["type"] for event in named_events(send(path, tools=TOOLS[path], stream=True))]
    assert kinds[-1] == "error"
    assert not [kind for kind in kinds if kind.endswith(("done", "stop", "completed"))]
    assert "not what was asked" in error_message(send(path, tools=TOOLS[path]), 422)


@pytest.mark.parametrize("streams", [False, True])
def test_json_comes_without_the_fence_that_validation_allows(send, fake, streams):
    pieces = ["```json\n", json.dumps(CAT), "\n```"]
    calls = [call_delta(0, "", id="a"), *(call_delta(0, piece) for piece in pieces)]
    fake.script(upstream_stream(*calls), upstream_stream(*({"content": p} for p in pieces), reason="stop"))
    shape = {"type": "json_schema", "name": "Pet", "schema": PET}
    called = send(MESSAGES, tools=TOOLS[MESSAGES], stream=streams)
    written = send(RESPONSES, text={"format": shape}, stream=streams)
    if streams:
        assert json.loads(named_events(called)[2]["delta"]["partial_json"]) == CAT
        assert json.loads("".join(event.get("delta", "") for event in named_events(written))) == CAT
    else:
        assert called.json()["content"][0]["input"] == CAT
        assert json.loads(written.json()["output"][0]["content"][0]["text"]) == CAT


@pytest.mark.parametrize(
    ("more", "reason", "stop"),
    [
        ({}, "length", "max_tokens"),
        ({}, "content_filter", "refusal"),
        ({"refusal": "No."}, "stop", "refusal"),
    ],
)
def test_a_cut_call_does_not_look_whole(send, fake, more, reason, stop):
    fake.script(lambda request: upstream_stream(call_delta(0, "", id="a"), more, reason=reason), repeat=True)
    response = send(RESPONSES, tools=TOOLS[RESPONSES]).json()
    assert (response["status"], response["output"][-1]["status"]) == ("incomplete", "incomplete")
    assert response["output"][-1]["arguments"] == "{"
    message = send(MESSAGES, tools=TOOLS[MESSAGES]).json()
    assert (message["stop_reason"], [block["type"] for block in message["content"]]) == (stop, ["text"])
    choice = send(CHAT, tools=TOOLS[CHAT]).json()["choices"][0]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == "{"
    assert choice["finish_reason"] in ("length", "content_filter")
    for path, field in ((CHAT, "arguments"), (RESPONSES, "delta"), (MESSAGES, "partial_json")):
        assert send(path, tools=TOOLS[path], stream=True).text.count(f'"{field}":"{{"') == 1


def test_neighbouring_answers_are_kept_apart(send, fake):
    parts = [{"type": "text", "text": text} for text in ("3", "4 items")]
    turns = [*HI, *({"role": "assistant", "content": one} for one in ("Total: 12", "", parts)), *HI]
    for path, field in ((RESPONSES, "input"), (MESSAGES, "messages")):
        assert send(path, **{field: turns}).is_success
        assert fake.requests[-1].body["messages"][1]["content"] == "Total: 12\n\n34 items"


def test_thinking_over_an_upstream_that_has_no_switch():
    with served(FakeEndpoint("tgi").async_client()) as url:
        assert post(url, MESSAGES, thinking={"type": "disabled"}).is_success
        assert "thinking" in error_message(post(url, MESSAGES, thinking={"type": "enabled"}), 400)


def test_a_refusal_and_a_filter_are_marked(send, fake):
    fake.script(lambda request: upstream_stream({"refusal": "No."}, reason="stop"), repeat=True)
    output = named_events(send(RESPONSES, stream=True))[-1]["response"]["output"]
    assert output[0]["content"] == [{"type": "refusal", "refusal": "No."}]
    assert send(MESSAGES).json()["stop_reason"] == "refusal"
    fake.script(Reply("Half", finish_reason="content_filter"), repeat=True)
    assert send(RESPONSES).json()["incomplete_details"] == {"reason": "content_filter"}
    assert send(MESSAGES).json()["stop_reason"] == "refusal"


def test_reasoning_is_the_summary_for_a_client_that_asks_for_one(send, fake):
    fake.script(Reply("Yes.", reasoning="Hm."))
    events = named_events(send(RESPONSES, reasoning={"summary": "auto"}, stream=True))
    assert "".join(e["delta"] for e in events if e["type"].endswith("summary_text.delta")) == "Hm."
    assert events[-1]["response"]["output"][0]["summary"] == [{"type": "summary_text", "text": "Hm."}]


@both
def test_a_providers_own_fields_come_back_to_it(send, fake, path):
    signed = call_delta(0, json.dumps(CAT), id="a", extra_content={"signature": "s"})
    fake.script(upstream_stream({"reasoning_content": "Hm"}, signed))
    first = send(path, tools=TOOLS[path]).json()
    if path == RESPONSES:
        result = {"type": "function_call_output", "call_id": "a", "output": "Ok"}
        assert send(path, input=[*HI, *first["output"], result]).is_success
    else:
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Ok"}]}
        assert send(path, messages=[*HI, first, result]).is_success
    turn = fake.requests[-1].body["messages"][1]
    assert (turn["reasoning_content"], turn["tool_calls"][0]["extra_content"]) == ("Hm", {"signature": "s"})


@pytest.mark.parametrize(
    ("path", "fields", "effort"),
    [
        (CHAT, {"reasoning_effort": "low", "parallel_tool_calls": False}, "low"),
        (RESPONSES, {"reasoning": {"effort": "high"}, "parallel_tool_calls": False}, "high"),
        (MESSAGES, {"output_config": {"effort": "low"}, "thinking": {"type": "adaptive"}}, "low"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 5000}}, "medium"),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "none"),
    ],
)
def test_effort_and_a_single_call_reach_the_upstream(send, fake, path, fields, effort):
    fake.script(Reply(tool_calls=[("f", CAT), ("f", CAT)]))
    if path == MESSAGES:
        fields = fields | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    reply = send(path, tools=TOOLS[path], **fields).json()
    calls = reply.get("output") or reply.get("content") or reply["choices"][0]["message"]["tool_calls"]
    assert len(calls) == 1
    sent = fake.requests[-1].body
    assert (sent["reasoning_effort"], sent["parallel_tool_calls"]) == (effort, False)


def test_system_texts_are_joined_and_a_failed_tool_says_so(send, fake):
    bookkeeping = {"store": True, "include": ["reasoning.encrypted_content"], "metadata": {"a": "b"}}
    send(RESPONSES, instructions="A", input=[{"role": "developer", "content": "B"}, *HI], **bookkeeping)
    assert fake.requests[-1].body["messages"] == [{"role": "system", "content": "A\n\nB"}, *HI]
    system = [{"type": "text", "text": "A", "cache_control": {"type": "ephemeral"}}]
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "No city", "is_error": True}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result, *system]}]
    send(MESSAGES, system=system, messages=[*HI, *turns], metadata={"user_id": "u"})
    contents = [turn.get("content") for turn in fake.requests[-1].body["messages"]]
    assert contents == ["A", "Hi", None, "The tool failed.\n\nNo city", "A"]


def in_turn(path, part):
    return {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [part]}]}


@both
def test_a_picture_arrives_and_has_room_beyond_the_body_limit(path):
    from PIL import Image

    Image.effect_noise((64, 64), 99).save(png := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{(data := base64.b64encode(png.getvalue()).decode())}"
    part = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    part = {"type": "input_image", "image_url": url} if path == RESPONSES else part
    fake = FakeEndpoint()
    with served(fake.async_client("m"), config={"max_body": 1000}) as address:
        assert post(address, path, **in_turn(path, part)).is_success
        assert "limit" in error_message(post(address, path, metadata={"a": "b" * 2000}), 413)
    assert fake.requests[-1].body["messages"][0]["content"][0]["image_url"]["url"] == url


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"truncation": "auto"}, "truncation"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "web_search"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools"}}, "allowed_tools"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"input": [{"type": "mcp_call"}]}, "mcp_call"),
        (RESPONSES, {"input": []}, "input"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"max_tokens": 5}, "max_output_tokens"),
        (RESPONSES, {"response_format": {"type": "json_object"}}, "text.format"),
        (RESPONSES, in_turn(RESPONSES, {"type": "input_file"}), "input_file"),
        (RESPONSES, in_turn(RESPONSES, {"type": "input_image", "file_id": "f"}), "file_id"),
        (RESPONSES, in_turn(RESPONSES, {"type": "input_image", "image_url": "cat.png"}), "fetches no URL"),
        (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "hfclient:e30="}]}, "changed"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
        (RESPONSES, {"input": [{"role": "assistant", "content": None, "tool_calls": [{}]}]}, "tool_calls"),
        (RESPONSES, {"input": [{"role": "assistant", "content": "A", "prefix": True}]}, "prefix"),
        (RESPONSES, {"text": {"format": {"type": "text", "schema": PET}}}, "'schema'"),
        (RESPONSES, {"text": {"format": {}}}, "text.format needs a type"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens"),
        (RESPONSES, {"tools": TOOLS[CHAT]}, "Flatten"),
        (MESSAGES, {"tool_choice": {"type": "any", "name": "zz"}}, "takes none"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "needs a name"),
        (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES, {"container": "c"}, "container"),
        (MESSAGES, {"stop": ["a"]}, "stop_sequences"),
        (MESSAGES, in_turn(MESSAGES, {"type": "document"}), "document"),
        (MESSAGES, in_turn(MESSAGES, {"type": "image", "source": {"type": "url"}}), "'url'"),
        (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "A"}]}, "cannot continue"),
    ],
)
def test_what_is_lacking_is_refused_by_name(send, fake, path, fields, name):
    assert name in error_message(send(path, **fields), 400)
    assert fake.requests == []


def test_a_limit_past_the_context_is_lowered_for_anthropics_api_alone():
    fake = FakeEndpoint("vllm", context_length=50).script("word " * 100, repeat=True)
    with serve(fake.client()) as server:
        url, key = server.base_url.removesuffix("/v1"), {"x-api-key": server.api_key}
        assert post(url, MESSAGES, key, max_tokens=4096).json()["stop_reason"] == "max_tokens"
        assert "context length" in error_message(post(url, RESPONSES, key, max_output_tokens=4096), 400)


def test_access_limits_and_metrics_hold_on_every_route():
    with FakeEndpoint().script(Reply("One two three", stall_after=2)) as fake:
        config = {"key": "server-key", "max_requests": 1, "max_body": 500}
        with served("m", base_url=fake.url, config=config) as url:

            def metrics():
                return http().get(f"{url}/metrics").text

            for path in MORE_BODIES:
                assert "key" in error_message(post(url, path, {"Authorization": "", "x-api-key": "no"}), 401)
                assert "origin" in error_message(post(url, path, {"Origin": "null"}), 403)
                assert "limit" in error_message(post(url, path, model="m" * 500), 413)
            with raw_post(url, f"/v1{MESSAGES}", MORE_BODIES[MESSAGES] | {"stream": True}) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
                for path in MORE_BODIES:
                    assert "at once" in error_message(post(url, path), 429)
            wait_until(lambda: "hfclient_requests_in_flight 0.0" in metrics())
            assert http().get(f"{url}/v1/models/a/b").status_code == 404
            wait_until(lambda: 'route="/v1/models/{id}",status="404"' in metrics())
            assert all(f'route="{path}",status="429"' in metrics() for path in MORE_BODIES)
