"""Requests to every route of the server, over the local engine and as a gateway."""

import base64
import json
import socket

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hfclient.testing import FakeEndpoint
from tests.fuzz.mutations import mutated, texts_of
from tests.server.helpers import (
    BODIES,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    MORE_BODIES,
    PET,
    RESPONSES,
    TIME_LIMIT,
    events_of,
    http,
    message_of,
)
from tests.support.parts import random_model, save_small
from tests.support.served import served

CALL = {"id": "1", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"signature": "s"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
TURNS = [
    {"role": "system", "content": "<s>", "name": "a"},
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": [THOUGHT], "tool_calls": [CALL], "reasoning_content": "Hm"},
    {"role": "tool", "tool_call_id": "1", "content": "Sunny"},
]
TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "F", "parameters": PET, "strict": True}},
    {"name": "g", "input_schema": {"type": "object"}},
]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 3, "repetition_penalty": 1.1, "frequency_penalty": 1}
SAMPLING |= {"seed": 1, "stop": ["x"]}
OPENAI = SAMPLING | {"n": 2, "min_p": 0.1, "presence_penalty": 1, "logit_bias": {"5": 1}, "do_sample": True}
OPENAI |= {"stream_options": {"include_usage": True}}
GRAMMARS = [{"type": "json", "value": PET}, {"type": "regex", "value": "[ab]+"}]
CONSTRAINTS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": PET, "strict": True}}},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"json": json.dumps(PET)}},
    {"structured_outputs": {"choice": ["a", "b"]}},
    {"structured_outputs": {"regex": "a?b"}},
    {"structured_outputs": {"grammar": 'root ::= "a" [bc]*'}},
    {"grammar": GRAMMARS[0]},
]
TGI = SAMPLING | {"details": True, "return_full_text": True, "top_n_tokens": 2, "best_of": 1}
SHAPE = {"type": "json_schema", "schema": PET}
STATE = "hfclient:" + base64.b64encode(b'{"message": {"thinking": "Hm"}, "calls": {"1": {}}}').decode()
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "<s>"}]},
    {"role": "user", "content": "Hi"},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": STATE},
    {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Sunny"},
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "s"},
    {"type": "tool_use", "id": "1", "name": "g", "input": {"a": 1}},
    {"type": "redacted_thinking", "data": STATE},
]
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Sunny"}]}
EXCHANGE = [TURNS[1], {"role": "assistant", "content": BLOCKS}, {"role": "user", "content": [RESULT]}]
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
FUNCTION = {"type": "function", "name": "f"}
API_SAMPLES = [
    (RESPONSES, {"input": ITEMS, "tools": [FUNCTION | {"parameters": PET}], "tool_choice": FUNCTION}),
    (RESPONSES, {"input": "Hi", "instructions": "A", "text": {"format": SHAPE}, "include": ["a"]}),
    (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]}),
    (MESSAGES, {"messages": EXCHANGE, "tools": TOOLS[1:], "tool_choice": {"type": "tool", "name": "g"}}),
    (MESSAGES, {"messages": TURNS[1:2], "system": "A", "output_config": {"format": SHAPE}}),
    (MESSAGES, {"messages": [TURNS[1], {"role": "assistant", "content": "A"}], "stop_sequences": ["a"]}),
    (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image", "source": SOURCE}]}]}),
]
SAMPLES = [
    *API_SAMPLES,
    *((CHAT, BODIES[CHAT] | OPENAI | one) for one in CONSTRAINTS),
    *((COMPLETIONS, {"prompt": ["Hi", ""], "logprobs": 2} | OPENAI | one) for one in CONSTRAINTS[::3]),
    (COMPLETIONS, {"prompt": "Hi", "echo": True, "suffix": ""} | OPENAI),
    (CHAT, {"messages": TURNS, "tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": False}),
    (CHAT, {"messages": TURNS[1:], "tools": TOOLS, "tool_choice": {"function": {"name": "f"}}}),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}], "reasoning_effort": "low"}),
    (CHAT, BODIES[CHAT] | {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"thinking": False}}),
    (CHAT, {"messages": [TURNS[1], {"role": "assistant", "content": "A", "prefix": True}]}),
    *(
        (path, {"inputs": "Hi", "parameters": TGI | {"grammar": grammar}})
        for path in ("/", "/generate", "/generate_stream")
        for grammar in (*GRAMMARS, None)
    ),
]
SAMPLED = st.sampled_from(SAMPLES)
REGEXES = texts_of("a", "é", ".", "*", "?", "|", "^", "$", "{0}", "{99}", r"\b", "(?=a)", r"[^\s\S]", "(|a)")
RULES = texts_of('"a"', '""', " root ", "|", "*", "?", "{0}", "{99}", "[^a]", "/a*/", " <[5]> ", " <s> ")
SCHEMA = {
    "type": "object",
    "properties": {
        "a": {"type": "integer", "minimum": 0, "maximum": 9, "multipleOf": 3},
        "b": {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"enum": ["a"]}]}, "maxItems": 2},
    },
    "required": ["a", "b"],
}
MUST_CALL = {"tool_choice": "required"}
BYTES = st.binary(max_size=3) | st.sampled_from([b"\\ud800", b"1e999", b"\\u0000", b"[" * 250, b"9" * 400])


@pytest.fixture(scope="module", params=["local", "vllm", "tgi"])
def url(request, tmp_path_factory):
    if request.param == "local":
        folder = save_small(tmp_path_factory.mktemp("fuzzed"), random_model(max_position_embeddings=1024))
        with served(folder, backend="local") as url:
            yield url
    else:
        upstream = FakeEndpoint(request.param).script("ab", repeat=True)
        with upstream, served("org/m", base_url=upstream.url, max_retries=0) as url:
            yield url


def few_tokens(path, body):
    """Random weights would talk until the context is full."""
    if path.startswith("/v1"):
        return body | {"max_output_tokens" if path == RESPONSES else "max_tokens": 3}
    parameters = body.get("parameters") or {}
    return body | {"parameters": parameters | {"max_new_tokens": 3}} if isinstance(parameters, dict) else body


def check_reply(response):
    """An answer, or an error in the route's format that does not blame the server."""
    path = response.url.path
    if response.headers["content-type"].startswith("text/event-stream"):
        last = events_of(response)[-1]
        if last != "[DONE]" and "error" in last:
            assert "Its log says why" not in response.text
            message = message_of(last, path)
            assert "server_error" not in response.text, message
            assert last.get("error_type") in (None, "generation", "incomplete_generation"), message
    elif response.is_success:
        assert response.json()
    else:
        message = message_of(response.json(), path)
        assert response.status_code in (400, 422, 424), message
    assert "failed during generation" not in response.text.lower()


@given(data=st.data())
def test_mutated_fields(url, data):
    path, sample = data.draw(SAMPLED)
    body = few_tokens(path, data.draw(mutated(sample | {"stream": data.draw(st.booleans())})))
    check_reply(http().post(url + path, json=body))


@given(data=st.data())
def test_mutated_requests_that_generate_nothing(url, data):
    path = data.draw(st.sampled_from(sorted(MORE_BODIES.keys() - {RESPONSES, MESSAGES})))
    response = http().post(url + path, json=data.draw(mutated(MORE_BODIES[path])))
    if "upstream_not_found" not in response.text:  # a server that lacks the route
        check_reply(response)


@given(data=st.data())
def test_extreme_settings(url, data):
    path, sample = data.draw(SAMPLED)
    extremes = st.sampled_from([0, 5e-324, 1e-40, 1e-5, 1, 2, 1e38, 1e308, 2**31, 2**64, 10**400])
    settings = data.draw(
        st.dictionaries(st.sampled_from(sorted(SAMPLING.keys() - {"stop"})), extremes, max_size=2)
    )
    body = sample | (settings if path.startswith("/v1") else {"parameters": sample["parameters"] | settings})
    check_reply(http().post(url + path, json=few_tokens(path, body)))


@given(
    text=texts_of("a", " ", "é", "\0", "<s>", "</s>", "<think>", "</think>", "<tool_response>", "{{"),
    fields=st.one_of(
        REGEXES.map(lambda regex: {"structured_outputs": {"regex": regex}}),
        REGEXES.map(lambda regex: {"structured_outputs": {"json": {"type": "string", "pattern": regex}}}),
        RULES.map(lambda rule: {"structured_outputs": {"grammar": f"root ::= {rule}"}}),
        RULES.map(
            lambda rule: {"structured_outputs": {"grammar": f"start: {rule.replace('root', 'start')}"}}
        ),
        mutated(SCHEMA).map(lambda schema: {"structured_outputs": {"json": schema}}),
        mutated(SCHEMA).map(lambda schema: {"tools": [{"name": "f", "parameters": schema}], **MUST_CALL}),
    ),
    role=st.sampled_from(["user", "assistant"]),
)
def test_odd_prompts_and_constraints(url, text, fields, role):
    messages = [*BODIES[CHAT]["messages"], {"role": role, "content": text, "prefix": role == "assistant"}]
    check_reply(http().post(url + CHAT, json={"messages": messages, "max_tokens": 12, **fields}))


@given(data=st.data())
def test_mutated_bytes(url, data):
    path, sample = data.draw(SAMPLED)
    body = json.dumps(few_tokens(path, sample)).encode()
    start = data.draw(st.integers(0, len(body)))
    body = body[:start] + data.draw(BYTES) + body[start + data.draw(st.integers(0, 3)) :]
    check_reply(http().post(url + path, content=body))


@given(
    method=st.sampled_from(["GET", "POST", "HEAD", "PUT"]),
    path=st.sampled_from([*BODIES, "/health", "/info", "/v1/models", "/v1/models/org", "/v1/v1/messages"]),
    suffix=texts_of("/", "%", "%ff", "%00", "%0a", "?", "#", "..", "a"),
    headers=st.dictionaries(
        st.sampled_from(["Host", "Origin", "Authorization", "Content-Length", "Sec-Fetch-Site"]),
        texts_of("localhost", "[", "]", ":", ".", "0", "00", "é", "²", ",", " ", "-", "%"),
        max_size=2,
    ),
)
def test_paths_and_headers(url, method, path, suffix, headers):
    headers = {"Host": "localhost", "Connection": "close"} | headers
    lines = [f"{method} {path}{suffix} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), TIME_LIMIT) as connection:
        connection.sendall("\r\n".join([*lines, "", ""]).encode("latin-1"))
        assert connection.recv(12) in {b"HTTP/1.1 %d" % status for status in (200, 400, 403, 404, 405)}
