"""Each call that the model made is run once, whatever the server does to its fragments."""

import pytest

from hfclient import OutputInvalid, ProtocolError
from tests.support.fake import DONE, chunk, events, says

A, B = '{"query": "A"}', '{"query": "B"}'
ENDINGS = [[chunk(reason="tool_calls")], [DONE]]


def search(query: str = "everything", page: int = 1): ...


def piece(arguments, index=0, identity="a", name="search", **more):
    fields = {"index": index, "id": identity, "function": {"name": name, "arguments": arguments}, **more}
    return {key: value for key, value in fields.items() if value is not None}


def rest(arguments, index=0):
    return {"index": index, "function": {"arguments": arguments}}


def deltas(fragments):
    return [chunk(tool_calls=[fragment]) for fragment in fragments]


def queries(result):
    return [call.parsed["query"] for call in result.tool_calls]


ONE_CALL = {
    "again at the next index": [piece(A), piece(A, 1)],
    "again at the same index": [piece(A), piece(A)],
    "again without its id": [piece(A), piece(A, identity=None)],
    "again without its name": [piece(A), rest(A)],
    "again with other spaces": [piece(A), piece('{"query":"A"}', 1)],
    "whole after its pieces": [piece(A[:5]), rest(A[5:]), piece(A)],
    "twice in step": [piece(""), piece("", 1), rest(A[:5]), rest(A[:5], 1), rest(A[5:]), rest(A[5:], 1)],
    "placeholder": [piece("{}"), piece(A)],
    "placeholder at another index": [piece("{}"), piece(A[:5], 1), rest(A[5:], 1)],
    "placeholder, then no name": [piece("{"), rest("}"), rest(A[:1]), rest(A[1:])],
    "placeholder last": [piece(A), piece("{}")],
    "no arguments, then at another index": [piece(""), piece(A, 1)],
    "its name once more": [piece(A, identity=None), piece("", identity=None)],
    "empty type": [piece(A[:5]), piece(A[5:], identity="", name="", type="")],
    "new ids": [piece(A[:5]), piece(A[5:], identity="b", name=""), piece("", identity="c", name="")],
    "new ids, and the name again": [piece(A[:5]), piece(A[5:], identity="b")],
    "its name, then all under a new id": [piece(""), piece(A, identity="b")],
    "new indexes": [piece(A[:5]), piece(A[5:], 1, name=None)],
    "name last": [piece(A, name=None), piece("")],
    "an empty fragment": [piece(A), piece("", 1, "", "")],
}


@pytest.mark.all_modes
@pytest.mark.parametrize("fragments", ONE_CALL.values(), ids=ONE_CALL)
def test_one_call_stays_one(client, server, fragments):
    for ending in ENDINGS:
        server.script(events(*deltas(fragments), *ending))
        stream = client.chat_stream("Hi", tools=[search])
        passed = [call for item in stream for call in item.choices[0].delta.tool_calls or ()]
        assert queries(stream.final()) == ["A"]
        # Other SDKs join every string of the chunks, and see them through `hfclient serve`.
        assert {call.index for call in passed} == {0}
        assert "".join(call.function.name or "" for call in passed) == "search"
        assert "".join(call.id or "" for call in passed) == fragments[0].get("id", "")
        assert "".join(call.function.arguments for call in passed) == A


@pytest.mark.parametrize("repair", [True, False])
def test_a_repeated_call_is_one_in_a_body_and_without_repair(client, server, repair):
    calls = [piece(A, type="function"), piece(A, 1, type="function")]
    server.script(says(None, "tool_calls", tool_calls=calls), events(*deltas(calls), DONE))
    for _ in range(2):
        assert queries(client.with_options(repair=repair).chat_stream("Hi", tools=[search]).final()) == ["A"]


def test_a_closing_message_does_not_repeat_the_calls(client, server):
    closing = chunk(reason="tool_calls")
    closing["choices"][0]["message"] = {"tool_calls": [piece(A, None, "x"), piece(B, None, "y")]}
    server.script(events(*deltas([piece(A), piece(B, 1, "b")]), closing))
    assert queries(client.chat_stream("Hi", tools=[search]).final()) == ["A", "B"]


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        (deltas([piece(A), piece(A, 1, "b")]), ["A", "A"]),
        (deltas([piece(A), piece(A, 0, "b")]), ["A", "A"]),
        (deltas([piece(A, identity=None), piece(A, 1, None)]), ["A", "A"]),
        ([chunk(tool_calls=[piece(A, None, None)] * 2)], ["A", "A"]),
        ([chunk(tool_calls=[piece(A), piece("{}", 1)])], ["A", "everything"]),
        (deltas([piece("{}"), piece(A, 1, "b")]), ["everything", "A"]),
        (deltas([piece(A), piece(B, 1), piece(A, 2), piece("{}", 3, "b")]), ["A", "B", "everything"]),
        (deltas([piece(A, None, None), piece("", None, None), piece(B, None, None, None)]), ["A", "B"]),
    ],
)
def test_two_calls_stay_two(client, server, chunks, expected):
    server.script(events(*chunks, DONE))
    assert queries(client.chat_stream("Hi", tools=[search]).final()) == expected


@pytest.mark.parametrize(
    "chunks",
    [
        deltas([piece(A, identity=None)] * 2),
        deltas([piece("{}", identity=None), piece(A, identity=None)]),
        deltas([piece(A), piece('{"query": "A", "page": 2}')]),
        deltas([piece(A), rest(B)]),
        [chunk(None, "tool_calls", tool_calls=[piece(arguments)]) for arguments in ("{}", A)],
    ],
)
def test_what_could_be_one_call_or_two_raises(client, server, chunks):
    server.script(events(*chunks, DONE))
    with pytest.raises(ProtocolError, match="one call or two"):
        client.chat_stream("Hi", tools=[search]).final()


def test_a_call_without_a_name_is_no_empty_answer(client, server):
    server.script(events(*deltas([piece("", name="")]), chunk(reason="stop")))
    with pytest.raises(OutputInvalid):
        client.chat_stream("Hi", tools=[search]).final()


def test_arguments_are_passed_on_as_they_come(client, server):
    server.script(events(*deltas([piece(""), rest(A[:5]), rest(A[5:]), piece(B, 1, "b")]), DONE))
    chunks = list(client.chat_stream("Hi", tools=[search]))[:4]
    assert [item.choices[0].delta.tool_calls[0].function.arguments for item in chunks] == [
        "",
        A[:5],
        A[5:],
        B,
    ]


@pytest.mark.all_modes
def test_a_call_that_a_filter_cut_does_not_run_with_its_defaults(client, server):
    server.script(events(*deltas([piece("")]), chunk(reason="content_filter"), DONE))
    with pytest.raises(OutputInvalid, match="content filter"):
        client.chat_stream("Hi", tools=[search]).final()
