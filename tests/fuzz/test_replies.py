"""The parsers of a server's replies, its tool calls and its errors."""

import contextlib
import copy
import itertools
import json

from hypothesis import example, given
from hypothesis import strategies as st

from hfclient import BadRequest, HFClientError
from hfclient.backends.http.protocols import overflow
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.decoder import ChunkDecoder
from hfclient.backends.http.protocols.errors import decode_error
from hfclient.backends.http.protocols.openai import read_chat, read_completion
from hfclient.backends.http.protocols.text_calls import TextCallReader
from hfclient.backends.http.protocols.unwrap import StringFilter, ValueFilter
from hfclient.client.accumulator import ChunkAccumulator
from hfclient.types.results import Meta
from tests.fuzz.mutations import JSON, mutated, pieces_of, texts_of
from tests.support.fake import USAGE, chunk, completion

CALL = {"index": 0, "id": "0", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
ENTRY = {"token": "a", "logprob": -1.0, "bytes": [97], "top_logprobs": [{"token": "b", "logprob": -2.0}]}
LEGACY = {"tokens": ["a"], "token_logprobs": [-1.0], "top_logprobs": [{"a": -1.0}]}
PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "a"}]}, {"type": "text", "text": "b"}]
PAYLOADS = [
    chunk("<think>a</think>b", role="assistant", reasoning_content="a"),
    chunk(PARTS, reasoning_details=[{"type": "reasoning.text", "index": 0, "text": "a"}]),
    chunk('[{"name": "f", "parameters": {}}]', "stop"),
    chunk(tool_calls=[CALL | {"extra_content": {"signature": "s"}}, CALL | {"index": 1, "id": "1"}]),
    chunk(tool_calls={"function": {"arguments": '{"function": {"_name": "no_tool", "content": "a"}}'}}),
    chunk(function_call={"name": "f", "arguments": {"a": 1}}),
    chunk(reason="tool_calls") | {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 1}}},
    {"choices": [{"text": "a", "logprobs": LEGACY, "finish_details": {"type": "stop"}}]},
    {"choices": [{"delta": {"content": "a"}, "logprobs": {"content": [ENTRY]}}]},
    {"choices": [{"delta": {"content": "a"}, "logprobs": -1.0}]},
    completion("ab", tool_calls=[CALL]),
]
OBJECTS = st.dictionaries(st.text(max_size=3), JSON, max_size=3)


def decode(payloads, reader=read_chat, *, whole=False, repair=True, filters=(), fast=False):
    """The message that a reply's payloads come to, and its finish reason."""
    prepared = PreparedRequest("", {}, reader, "m", list(filters), parses_reasoning=True)
    decoder, accumulator = ChunkDecoder(prepared, 1, Meta("m"), repair=repair), ChunkAccumulator(1)
    for payload in payloads:
        event = decoder.decode_fast(json.dumps(payload).encode()) if fast else None
        if event := event or decoder.decode(json.loads(json.dumps(payload)), whole=whole):
            accumulator.add(event.chunk)
    if event := decoder.end(marked=True):
        accumulator.add(event.chunk)
    (choice,) = accumulator.build(Meta("m")).choices
    return choice.message, choice.finish_reason


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@given(
    st.lists(st.sampled_from(PAYLOADS).flatmap(mutated), min_size=1, max_size=4),
    st.sampled_from([lambda: read_chat, lambda: read_completion, TextCallReader]),
    st.booleans(),
    st.sampled_from([True, True, False]),
)
def test_mangled_payloads_raise_only_our_errors(payloads, make_reader, whole, repair):
    with contextlib.suppress(HFClientError):
        message, _ = decode(payloads[: 1 if whole else None], make_reader(), whole=whole, repair=repair)
        assert isinstance(message.content, str | None)


@given(st.lists(mutated(chunk("b")), min_size=1, max_size=3))
def test_the_fast_path_reads_what_the_general_one_does(payloads):
    def outcome(fast):
        try:
            return decode([chunk("a"), *payloads, chunk(reason="stop")], fast=fast)
        except HFClientError as error:
            return type(error)

    assert outcome(fast=True) == outcome(fast=False)


@given(
    st.lists(st.tuples(st.sampled_from("fg"), OBJECTS), min_size=1, max_size=4),
    st.sampled_from(["index", "id", "index and id"]),
    st.sets(st.sampled_from(["name", "id"])),
    st.data(),
)
def test_streamed_calls_come_out_as_they_were_made(calls, marks, repeated, data):
    """Servers tell calls apart by index, id or both, and some repeat the name or the id on each fragment."""
    payloads = []
    for number, (name, arguments) in enumerate(calls):
        for position, piece in enumerate(data.draw(pieces_of(json.dumps(arguments)))):
            fragment = {"function": {"arguments": piece}}
            if "index" in marks:
                fragment["index"] = number
            if "id" in marks and (position == 0 or "id" in repeated):
                fragment["id"] = f"call{number}"
            if position == 0 or "name" in repeated:
                fragment["function"]["name"] = name
            payloads.append(chunk(tool_calls=[fragment]))
    message, reason = decode([*payloads, chunk(reason="tool_calls")])
    assert (calls_in(message), reason) == (calls, "tool_calls")


FRAGMENTS = st.builds(
    lambda index, key, name, text: {"index": index, "id": key, "function": {"name": name, "arguments": text}},
    st.sampled_from([None, 0, 1]),
    st.sampled_from([None, "a", "b"]),
    st.sampled_from([None, "f", "g"]),
    st.sampled_from(["", " ", "{", "}", "{}", '"a": 1', '{"a": 1}', '{"a": true}', '{"b": []}']),
)


@given(st.lists(st.lists(FRAGMENTS, min_size=1, max_size=3), min_size=1, max_size=5))
@example(
    [[{"id": "a", "function": {"name": "f", "arguments": text}} for text in ('{"a": 1}', '{"a": true}')]]
)
def test_no_arguments_are_lost_from_any_fragments(deltas):
    with contextlib.suppress(HFClientError):
        message, _ = decode([*(chunk(tool_calls=delta) for delta in deltas), chunk(reason="stop")])
        passed = "".join(call.function.arguments for call in message.tool_calls or ())
        for fragment in itertools.chain(*deltas):
            assert fragment["function"]["arguments"].strip("{} ") in passed


TEXTS = texts_of(
    *("<think>", "</think>", "\n", " ", "a", "{", "}", "[", "]", '"', "1", "-", ",", "```json\n", "\n```"),
    *('{"value":', '{"value": "a"}', '{"name": "f", "parameters": {"a": 1}}'),
)


@given(TEXTS, st.sampled_from([[], [ValueFilter], [StringFilter]]), st.booleans(), st.data())
def test_text_is_read_alike_however_it_is_cut(text, filters, reads_calls, data):
    def read(pieces):
        reader = TextCallReader() if reads_calls else read_chat
        message, reason = decode([*map(chunk, pieces), chunk(reason="stop")], reader, filters=filters)
        return message.content, message.reasoning, calls_in(message), reason

    assert read(data.draw(pieces_of(text))) == read([text])


@given(JSON, st.sampled_from([None, 0, 2]), st.data())
def test_a_wrapped_value_is_unwrapped(value, indent, data):
    pieces = data.draw(pieces_of(json.dumps({"value": value}, indent=indent)))
    message, _ = decode([*map(chunk, pieces), chunk(reason="stop")], filters=[ValueFilter])
    assert json.loads(message.content) == value


MESSAGES = texts_of(
    *("maximum context length is ", "max_tokens is too large", "requested ", " tokens", " in the completion"),
    *(
        "Given: ",
        "prompt has ",
        "must be <= ",
        ". ",
        " ",
        ",",
        "0",
        "4096",
        "1,000",
        "9" * 13,
        "\u0663",
        "\ud83d",
    ),
)
ERRORS = [
    {
        "error": {
            "message": "a",
            "code": 400,
            "type": "b",
            "param": "c",
            "metadata": {"raw": '{"error": "d"}'},
        }
    },
    {"error": {"code": "tool_use_failed", "failed_generation": "a", "message": "b"}},
    {"error": {"type": "exceed_context_size_error", "n_prompt_tokens": 9, "n_ctx": 8, "message": "a"}},
    {"error": "Model is loading", "error_type": "overloaded", "estimated_time": 1.5},
    {"detail": [{"loc": ["body", 0], "msg": "a", "input": "b"}]},
    {"choices": [{"error": {"message": "a", "status": 429}}], "x_groq": {"error": "b"}},
]
ERROR_BODIES = st.one_of(
    st.sampled_from(ERRORS).flatmap(mutated).map(json.dumps),
    MESSAGES.map(lambda message: json.dumps({"error": message})),
    MESSAGES.map(lambda message: json.dumps({"error": json.dumps({"message": message})})),
    JSON.map(json.dumps),
    st.text(),
)


@given(ERROR_BODIES, st.sampled_from([200, 400, 401, 404, 413, 422, 429, 500, 503]), st.integers(1, 5000))
def test_any_error_body_gives_an_error_that_can_be_printed(text, status, limit):
    error = decode_error(status, text, {}, redact=str, can_sleep=True, constrained=True)
    assert isinstance(error, HFClientError)
    assert str(copy.copy(error)).encode()
    if isinstance(error, BadRequest) and (smaller := overflow.smaller_limit(limit, error)) is not None:
        assert 0 < smaller < limit
