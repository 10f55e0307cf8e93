"""Replies recorded from real TGI servers. Each is named here with what it must decode to."""

import json

import pytest

from tests.support.fake import DONE, chunk, document, events
from tests.support.parts import check_published, published

BROOKLYN = {"location": "Brooklyn, NY", "format": "fahrenheit"}
NEW_YORK = {"format": "celsius", "location": "New York, NY"}
CHATS = {
    "2.0.1-chat": ("As of today", "length", 160, None),
    "2.0.1-chat-tool-call": ("", "tool_calls", 368, NEW_YORK),
    "2.0.1-chat-last-chunk-tool-call": ("", "tool_calls", None, NEW_YORK),
    "2.2.1-chat-stream-usage": ("**", "length", 50, None),
    "2.4.1-chat-continued": (" the royal mouse?", "length", 103, None),
    "3.1.2-chat-stream-tool-call": ("", "tool_calls", None, BROOKLYN),
    "3.1.2-chat-stream-tools-declined": ("I", "length", None, None),
    "3.1.2-chat-stream-usage": ("OK", "stop", 42, None),
    "3.1.2-chat-tool-call": ("", "tool_calls", 530, BROOKLYN),
    "3.2.1-chat-stream-json-schema": ("{", "stop", None, None),
    "3.3.6-chat-json-schema": ('{"firstName":"David"', "stop", 67, None),
}
OTHERS = [
    "3.1.2-completion",
    "3.1.2-completion-stream-4-prompts",
    "native-generate-regex",
    "native-generate-stop-sequence",
]


def capture(name):
    return published(f"tgi-captures/{name}.json")


def get_current_weather(location: str, format: str): ...


def test_none_is_left_out():
    assert sorted(capture("INDEX")) == sorted(f"{name}.json" for name in [*CHATS, *OTHERS])


@pytest.mark.parametrize("name", CHATS)
def test_chats(client, server, name):
    start, reason, tokens, arguments = CHATS[name]
    recorded = capture(name)
    if "last-chunk" in name:  # the rest of that stream was not recorded
        wrapper = json.dumps({"function": {"_name": "get_current_weather", **arguments}})
        recorded = [
            chunk(tool_calls={"index": 0, "id": "", "function": {"name": None, "arguments": wrapper}}),
            recorded,
        ]
    streamed = isinstance(recorded, list)
    server.play_tgi(name[:5]).script(events(*recorded, DONE) if streamed else document(recorded))
    stream = client.chat_stream("Hi", tools=[get_current_weather])
    chunks, result = list(stream), stream.final()

    choices = [choice for item in (recorded if streamed else [recorded]) for choice in item["choices"]]
    assert result.text == "".join(
        choice["delta" if streamed else "message"]["content"] or "" for choice in choices
    )
    assert (result.text[: len(start)], result.finish_reason, result.usage and result.usage.total_tokens) == (
        start,
        reason,
        tokens,
    )
    assert [call.parsed for call in result.tool_calls] == ([arguments] if arguments else [])
    check_published(chunks[-1].to_dict(), "CreateChatCompletionStreamResponse")
    check_published(result.to_dict(), "CreateChatCompletionResponse")


def test_completions(connect, server):
    recorded = capture(OTHERS[1])
    server.script(document(capture(OTHERS[0])), events(*recorded, DONE))
    client = connect("m", base_url=server.url, dialect="openai")
    result = client.text_generation("Hi")
    assert (result.text, result.usage.total_tokens) == (" A Beginner’s Guide\nDeep learning is a subset", 16)
    choices = [choice for item in recorded for choice in item["choices"]]
    texts = ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(4)]
    assert [choice.text for choice in client.text_generation_stream("Hi", n=4).final().choices] == texts


def test_native_generations(client, server):
    server.play_tgi().script(*(document(capture(name), x_prompt_tokens="2") for name in OTHERS[2:]))
    result = client.text_generation("Hi", logprobs=True)
    assert (result.text, result.finish_reason, result.usage.total_tokens) == ("42.1.1.101", "length", 12)
    assert result.choices[0].logprobs.content[0].logprob == -1.4765625
    result = client.text_generation("Test request", stop="test")
    assert (result.text, result.finish_reason) == ("Test request failed: Error in ", "stop")
