"""The fakes of servers that the tests cannot run fit the recordings and the published schemas."""

import httpx
import pytest

from hfclient.testing import FakeEndpoint, Reply
from tests.support.parts import check_published, published
from tests.testing.shapes import ask_fake, shape

CHAT = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = Reply(tool_calls=[("weather", {"city": "Paris"})])
COMPLETION = {"prompt": "1, 2, 3,", "max_tokens": 3, "temperature": 0}


def without_nulls(value):
    """The client that recorded the captures added null keys of its own, and dropped [DONE]."""
    if isinstance(value, list):
        return [without_nulls(item) for item in value if item != "[DONE]"]
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return value


WEATHER = Reply(tool_calls=[("get_current_weather", {"format": "celsius", "location": "New York, NY"})])
PLAIN = {"messages": CHAT["messages"]}
SHORT = PLAIN | {"max_tokens": 3}
NATIVE = {"inputs": "Hi", "parameters": {"details": True, "max_new_tokens": 3}}
# A development build behaves as the release that came after it.
CAPTURES = {
    "2.0.1-chat": ("2.0.1", SHORT, Reply()),
    "2.0.1-chat-tool-call": ("2.0.1", PLAIN, WEATHER),
    "2.0.1-chat-last-chunk-tool-call": ("2.0.1", PLAIN | {"stream": True}, WEATHER),
    "2.2.1-chat-stream-usage": ("2.3.0", SHORT | STREAM, Reply()),
    "2.4.1-chat-continued": ("2.4.1", SHORT, Reply()),
    "3.1.2-chat-stream-tool-call": ("3.2.0", PLAIN | {"stream": True}, WEATHER),
    "3.1.2-chat-stream-tools-declined": ("3.2.0", SHORT | {"stream": True}, Reply()),
    "3.1.2-chat-stream-usage": ("3.2.0", PLAIN | STREAM, Reply()),
    "3.1.2-chat-tool-call": ("3.2.0", PLAIN, WEATHER),
    "3.1.2-completion": ("3.2.0", COMPLETION, Reply()),
    "3.1.2-completion-stream-4-prompts": ("3.2.0", COMPLETION | {"stream": True}, Reply()),
    "3.2.1-chat-stream-json-schema": ("3.2.1", PLAIN | {"stream": True}, Reply()),
    "3.3.6-chat-json-schema": (
        "3.3.6",
        PLAIN | {"response_format": {"type": "json", "value": CITY}},
        Reply(),
    ),
    "native-generate-regex": ("3.3.6", NATIVE, Reply()),
    "native-generate-stop-sequence": (
        "3.3.6",
        {"inputs": "Hi", "parameters": {"details": True, "stop": ["reply"], "seed": 0}},
        "This is a reply to you",
    ),
}


def test_no_capture_is_left_out():
    assert sorted(published("tgi-captures/INDEX.json")) == sorted(f"{name}.json" for name in CAPTURES)


@pytest.mark.parametrize("name", CAPTURES)
def test_tgi_against_its_captures(name):
    version, body, reply = CAPTURES[name]
    path = (
        "/generate" if "inputs" in body else "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    )
    faked = without_nulls(ask_fake(FakeEndpoint("tgi", version=version).script(reply), path, body)[2])
    recorded = without_nulls(published(f"tgi-captures/{name}.json"))
    assert shape(faked[-1] if "last-chunk" in name else faked) == shape(recorded)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}},
            "deserialize",
        ),
        ({"response_format": {"type": "json", "value": {"type": "array"}}}, "properties"),
        ({"top_p": 1}, "top_p"),
    ],
)
def test_tgi_refuses_what_the_real_one_does(body, said):
    http = httpx.Client(base_url="http://fake.invalid", transport=FakeEndpoint("tgi").transport)
    whole, streamed = (http.post("/v1/chat/completions", json=CHAT | body | more) for more in ({}, STREAM))
    assert (whole.status_code, streamed.status_code) == (422, 422 if said == "deserialize" else 200)
    assert said in whole.text
    assert said in streamed.text


def test_tgis_own_routes_fit_its_published_schema():
    fake = FakeEndpoint("tgi")
    check_published(ask_fake(fake, "/generate", NATIVE)[2], "GenerateResponse", "tgi-openapi.json")
    for event in ask_fake(fake, "/generate_stream", NATIVE)[2]:
        check_published(event, "StreamResponse", "tgi-openapi.json")


@pytest.mark.parametrize("reply", ["Hi", CALL])
def test_openai_fits_its_published_schema(reply):
    fake, path = FakeEndpoint().script(reply, repeat=True), "/v1/chat/completions"
    check_published(ask_fake(fake, path, CHAT | {"logprobs": True})[2], "CreateChatCompletionResponse")
    for chunk in ask_fake(fake, path, CHAT | STREAM | {"logprobs": True})[2][:-1]:
        check_published(chunk, "CreateChatCompletionStreamResponse")
    check_published(ask_fake(fake, "/v1/completions", COMPLETION)[2], "CreateCompletionResponse")
    check_published(ask_fake(fake, path, {})[2], "ErrorResponse")
