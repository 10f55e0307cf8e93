import datetime
from typing import Annotated, Literal

import pytest
from pydantic import Field

from hfclient import Client, OutputError, OutputInvalid, OutputTruncated, ProtocolError, UsageError
from tests.support.fake import DONE, chunk, events, says
from tests.support.parts import ROOT, Person, check_published, weather, weather_lessons
from tests.support.servers import llama_server, wait_for

PING = {"type": "function", "function": {"name": "ping"}}


def book(
    day: datetime.date,
    json: Annotated[int, Field(ge=1, description="Seats")] = 1,
    *,
    _kind: Literal["a", "b"] = "a",
):
    """Book a table."""
    raise AssertionError("a tool is described, and never called")


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def test_functions_models_and_dicts(client, server):
    calls = [
        call("book", '{"day": "2024-02-29"}', id="a"),
        call("Person", {"name": "A", "age": 1}, id=7),
        call("ping", "", id="c"),
    ]
    server.script(says(None, "stop", tool_calls=calls))
    result = client.chat("Hi", tools=[book, Person, PING])
    assert [one.parsed for one in result.tool_calls] == [
        {"day": datetime.date(2024, 2, 29), "json": 1, "_kind": "a"},
        Person(name="A", age=1),
        {},
    ]
    assert result.finish_reason == "tool_calls"
    with pytest.raises(OutputError, match="tool"):
        _ = result.parsed
    sent = server.posts[0].body["tools"][0]["function"]
    assert (sent["name"], sent["description"], sent["parameters"]["required"]) == (
        "book",
        "Book a table.",
        ["day"],
    )
    assert sent["parameters"]["properties"]["json"]["description"] == "Seats"
    check_published(result.to_dict(), "CreateChatCompletionResponse")
    check_published(server.posts[0].body, "CreateChatCompletionRequest")


def piece(name, arguments, **more):
    return {"function": {"name": name, "arguments": arguments}, **more}


A, B, END = '{"city": "A', '{"city": "B', '"}'


@pytest.mark.parametrize(
    "deltas",
    [
        [
            piece("weather", A, index=0, id="a"),
            piece("weather", B, index=1, id="b"),
            piece(None, END, index=0),
            piece(None, END, index=1),
        ],
        [piece("weather", A, id="a"), piece(None, END), piece("weather", B, id="b"), piece(None, END)],
        [piece("weather", A + END), piece("weather", B), piece(None, END)],
        [
            piece("weather", A, index=0, id="a"),
            piece("weather", B, index=0, id="b"),
            piece(None, END, index=0, id="a"),
            piece(None, END, index=0, id="b"),
        ],
        [
            piece("weather", A, index=0, id="0"),
            piece("weather", END, index=0, id="0"),
            piece("weather", B + END, index=1, id="0"),
        ],
        [piece("weather", A + END, index=0), piece("weather", B + END, index=0)],
        [piece("weather", A + END, id="0"), piece("weather", B + END, id="0")],
    ],
    ids=["standard", "no index", "no index or id", "one index", "one id", "one index alone", "one id alone"],
)
@pytest.mark.parametrize("as_list", [True, False])
def test_streamed_calls_stay_apart(client, server, deltas, as_list):
    server.script(events(*(chunk(tool_calls=[delta] if as_list else delta) for delta in deltas), DONE))
    stream = client.chat_stream("Hi", tools=[weather])
    assert list(stream)[-1].choices[0].finish_reason == "tool_calls"
    assert [one.parsed for one in stream.final().tool_calls] == [{"city": "A"}, {"city": "B"}]


def old_tgi(text, reason="eos_token"):
    deltas = [
        {"index": 0, "id": "", "type": "function", "function": {"name": None, "arguments": part}}
        for part in text
    ]
    return events(
        *(chunk(tool_calls=delta) for delta in deltas[:-1]), chunk(None, reason, tool_calls=deltas[-1])
    )


def test_the_wrapper_of_old_tgi(client, server):
    server.script(old_tgi('{"function": {"city": "}", "_name": "weather"}}</s>'))
    (one,) = client.chat_stream("Hi", tools=[weather]).final().tool_calls
    assert (one.function.name, one.function.arguments) == ("weather", '{"city": "}"}')
    server.script(old_tgi('{"function": {"_name": "no_tool", "content": "Hello"}}<|eot_id|>'))
    assert client.chat_stream("Hi", tools=[weather]).final().text == "Hello"
    server.script(says(None, tool_calls=[call("notify_error", {"error": "Hello"}, id=0)]))
    assert client.chat("Hi", tools=[weather]).text == "Hello"
    server.script(old_tgi('{"function": {"_na', "length"))
    with pytest.raises(OutputTruncated):
        client.chat_stream("Hi", tools=[weather]).final()


@pytest.mark.parametrize(
    ("calls", "choice", "message"),
    [
        ([call("weather", '{"city": 5}')], None, "weather.city"),
        ([call("weather", '{"city": "A", "x": 1}')], None, "weather.x"),
        ([call("weather", '{"city": ')], None, "Invalid JSON"),
        ([call("erase", "{}")], None, "'erase'"),
        ([call("ping", "{}")], weather, "'ping'"),
        ([call("ping", "{}")], "none", "'ping'"),
        (None, "required", "calls no tool"),
    ],
)
def test_a_wrong_call_is_invalid(client, server, calls, choice, message):
    server.script(says("", tool_calls=calls))
    with pytest.raises(OutputInvalid, match=message):
        client.chat("Hi", tools=[weather, PING], tool_choice=choice)


def test_a_wrong_call_can_be_asked_again_and_the_right_one_sent_back(client, server):
    server.script(
        says(None, tool_calls=[call("weather", "{")]), says(None, tool_calls=[call("weather", A + END)])
    )
    result = client.chat("Hi", tools=[weather], validation_retries=1)
    assert server.posts[1].body["messages"][1] == {"role": "assistant", "content": "weather({)"}
    client.chat([result.message, {"role": "assistant", "content": "x", "tool_calls": []}], tools=[weather])
    assert [sorted(sent) for sent in server.posts[2].body["messages"]] == [
        ["role", "tool_calls"],
        ["content", "role"],
    ]
    check_published(server.posts[2].body, "CreateChatCompletionRequest")


def test_a_reply_that_ends_for_a_call_must_hold_one(client, server):
    server.script(says("", "tool_calls"))
    with pytest.raises(ProtocolError, match="tool_calls"):
        client.chat("Hi", tools=[weather])


def test_annotations_may_be_strings_and_the_return_type_unknown(client, server):
    def since(day: "datetime.date") -> "Unknown": ...  # noqa: F821

    server.script(says(None, tool_calls=[call("since", '{"day": "2024-02-29"}')]))
    assert client.chat("Hi", tools=[since]).tool_calls[0].parsed == {"day": datetime.date(2024, 2, 29)}


def opaque(lock: type("Lock", (), {})): ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": weather}, "list"),
        ({"tools": [lambda: 1]}, "name"),
        ({"tools": ["weather"]}, "A tool is"),
        ({"tools": [weather, weather]}, "same name"),
        ({"tools": [opaque]}, "opaque"),
        ({"tools": [int]}, "object"),
        ({"tools": [weather], "tool_choice": "wether"}, "weather"),
        ({"tool_choice": "required"}, "no tools"),
    ],
)
def test_bad_tools(options, message):
    with pytest.raises(UsageError, match=message):
        Client("org/m").chat_stream("Hi", **options)


@pytest.fixture(scope="module")
def llama_with_tools(tmp_path_factory):
    log = tmp_path_factory.mktemp("tools") / "server.log"
    with llama_server(log, "--chat-template-file", ROOT / "tests" / "data" / "tools.jinja") as url:
        yield wait_for(url)


@pytest.mark.servers
def test_on_a_real_llama_server(connect, llama_with_tools):
    client, history = connect(llama_with_tools), weather_lessons()
    options = {"tools": [PING, weather], "tool_choice": weather, "temperature": 0, "max_tokens": 60}
    for result in (client.chat(history, **options), client.chat_stream(history, **options).final()):
        assert (result.tool_calls[0].parsed, result.finish_reason) == ({"city": "Paris"}, "tool_calls")
    answer = {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "Rain"}
    later = client.chat(
        [*history, result.message, answer, {"role": "user", "content": "Weather in Rome?"}], **options
    )
    assert later.tool_calls[0].parsed == {"city": "Rome"}
