"""A reply means what the server meant, however it is spelt or cut, or else it raises."""

import copy
import json
import random

import httpx
import pytest

from hfclient import (
    ChatCompletion,
    Client,
    HFClientError,
    OutputTruncated,
    ProtocolError,
    RateLimited,
    ServerError,
    StreamInterrupted,
)
from hfclient.backends.http.protocols.decoder import ChunkDecoder
from hfclient.testing.fake.raw import json_lines
from tests.support.fake import DONE, USAGE, chunk, completion, document, events, says

STOP = chunk(reason="stop")
CALL = {"name": "search", "arguments": '{"query": "cats"}'}


def search(query: str = "everything"): ...


def with_choice(payload, **fields):
    """A field that is `...` is left out."""
    choice = {key: value for key, value in (payload["choices"][0] | fields).items() if value is not ...}
    return payload | {"choices": [choice]}


def snapshot(text, reason=None, **message):
    return with_choice(chunk(reason=reason), delta=..., message={"content": text, **message})


def read(client, server, *parts, **options):
    server.script(events(*parts))
    return client.chat_stream("Hi", **options).final()


@pytest.mark.all_modes
@pytest.mark.parametrize("repair", [True, False])
@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ([chunk("ab"), chunk(reason="length"), STOP], "length"),
        ([chunk("ab", "content_filter"), STOP, STOP], "content_filter"),
        ([chunk("ab", "stop"), chunk(reason="length")], "stop"),
        ([chunk("a", "length"), chunk("b"), STOP], "length"),
    ],
)
def test_the_first_finish_reason_stands(client, server, parts, reason, repair):
    server.script(events(*parts, DONE))
    stream = client.with_options(repair=repair).chat_stream("Hi")
    assert [one for item in stream if (one := item.choices[0].finish_reason)] == [reason]
    result = stream.final()
    assert (result.text, result.finish_reason, result.meta.raw_finish_reason) == ("ab", reason, reason)


def test_a_later_stop_hides_neither_a_cut_call_nor_a_failure(client, server):
    begun = chunk(tool_calls=[{"index": 0, "id": "a", "function": {"name": "search"}}])
    with pytest.raises(OutputTruncated):
        read(client, server, begun, chunk(reason="length"), chunk(reason="tool_calls"), DONE, tools=[search])
    for first, second in (("gone_fishing", "stop"), ("stop", "abort")):
        with pytest.raises(StreamInterrupted):
            read(client, server, chunk("a", first), chunk(reason=second), DONE)


def test_a_stop_that_more_text_follows_was_not_the_end(client, server):
    result = read(client, server, chunk("a", "stop"), chunk("b", "stop"), chunk("c", "length"), DONE)
    assert (result.text, result.finish_reason) == ("abc", "length")
    with pytest.raises(StreamInterrupted):
        read(client, server, chunk("a"), STOP, chunk("b"))


@pytest.mark.parametrize(
    "fields", [{"finish_details": {"type": "max_tokens"}}, {"native_finish_reason": "MAX_TOKENS"}]
)
def test_a_finish_reason_under_another_name(client, server, fields):
    assert read(client, server, chunk("a"), with_choice(chunk("b"), **fields), DONE).finish_reason == "length"


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "parts",
    [
        [snapshot("Hello", "stop")],
        [snapshot("Hello"), STOP],
        [chunk("He"), chunk("l"), snapshot("Hello", "stop")],
        [chunk("He"), chunk("llo"), snapshot("Hello", "stop")],
        [
            with_choice(chunk(now), message={"content": whole})
            for now, whole in (("He", "He"), ("llo", "Hello"))
        ],
        [with_choice(chunk(""), message={"content": "Hello"}), STOP],
        [with_choice(chunk(), delta=..., text=text) for text in ("He", "llo")],
        [with_choice(chunk(text), text=text) for text in ("He", "llo")]
        + [with_choice(chunk(""), text="</s>")],
    ],
)
def test_an_answer_outside_the_delta_is_read_once(client, server, parts):
    assert read(client, server, *parts, DONE).text == "Hello"


@pytest.mark.all_modes
def test_a_legacy_function_call_is_a_tool_call(client, server):
    pieces = [{"name": "search", "arguments": ""}, {"arguments": '{"query": '}, {"arguments": '"cats"}'}]
    server.script(
        says(None, "function_call", function_call=CALL),
        events(*(chunk(function_call=piece) for piece in pieces), STOP, DONE),
        events(snapshot(None, "stop", function_call=CALL)),
    )
    for _ in range(3):
        result = client.chat_stream("Hi", tools=[search]).final()
        assert [one.parsed for one in result.tool_calls] == [{"query": "cats"}]
        assert result.finish_reason == "tool_calls"


UNREAD_MESSAGES = [
    ({"content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}, "image_url"),
    ({"content": [{"type": "text", "text": "a"}, {"type": "tool_use", "name": "search"}]}, "tool_use"),
    ({"content": [{"type": "refusal", "refusal": "I cannot."}]}, "I cannot"),
    ({"content": [{"type": "thinking", "thinking": [{"type": "riddle"}]}]}, "riddle"),
    ({"content": [{"type": "text", "text": 7}]}, "part"),
    ({"audio": {"id": "a", "transcript": "Hello"}}, "audio"),
    ({"content": "Here:", "images": [{"image_url": {"url": "data:,"}}]}, "images"),
    ({"text": "Hello"}, "text"),
    ({"parts": [{"text": "Hello"}]}, "parts"),
    ({"content": "\n", "final_words": "Hello"}, "final_words"),
    ({"content": "On it.", "toolCalls": [{"function": CALL}]}, "toolCalls"),
    ({"tool_calls": [{"id": "a", "type": "custom", "custom": {"name": "search", "input": "x"}}]}, "type"),
    ({"tool_calls": [{"id": "a", "function": {"name": "search", "args": {"query": 1}}}]}, "args"),
    ({"tool_calls": [{"id": "a", "function": {"name": "search"}, "input": {"query": "x"}}]}, "input"),
    ({"tool_calls": [CALL]}, "search"),
    ({"tool_calls": [{"custom": {"name": "search"}}]}, "custom"),
]


@pytest.mark.all_modes
@pytest.mark.parametrize(("message", "named"), UNREAD_MESSAGES)
def test_output_that_we_do_not_read_raises(client, server, message, named):
    server.script(
        document(with_choice(completion(None), message=message)),
        events(with_choice(chunk(), delta=message), STOP, DONE),
    )
    for call in (client.chat, lambda *args, **options: client.chat_stream(*args, **options).final()):
        with pytest.raises(ProtocolError, match=named):
            call("Hi", tools=[search])


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ([chunk("c", audio={"data": "AAAA"}), STOP], "audio"),
        ([with_choice(chunk("c"), tool_calls=[{"function": CALL}]), STOP], "tool_calls"),
        ([with_choice(chunk(), delta={"text": "c"}), STOP], "text"),
        ([with_choice(chunk(), content="c"), STOP], "content"),
        ([snapshot("something else", "stop")], "message"),
        ([{"response": "c"}, STOP], "response"),
        ([b'event: content_block_delta\ndata: {"delta": {"text": "c"}}\n\n', STOP], "delta"),
        ([b"event: token\ndata: c\n\n", STOP], "JSON"),
        ([{"code": 500, "message": "Out of memory"}], "Out of memory"),
        ([{**chunk("c"), "errors": [{"message": "Out of memory"}]}], "Out of memory"),
        ([{"base_resp": {"status_code": 1027, "status_msg": "output is sensitive"}}], "sensitive"),
        ([b'event: status\ndata: {"state": "failed"}\n\n'], "failed"),
    ],
)
def test_text_before_it_does_not_hide_what_we_do_not_read(client, server, parts, named):
    with pytest.raises(ProtocolError, match=named) as caught:
        read(client, server, chunk("a"), chunk("b"), *parts, DONE)
    assert caught.value.partial_text == "ab"


def test_messages_alone_may_be_pieces_or_snapshots_and_so_raise(client, server):
    with pytest.raises(ProtocolError, match="message"):
        read(client, server, snapshot("ha"), snapshot("ha", "stop"), DONE)


def test_an_answer_beside_an_empty_message_or_completion(client, server):
    server.script(document(with_choice(completion(""), delta={"content": "Hello"})))
    assert client.chat("Hi").text == "Hello"
    for body in (completion("") | {"output_text": "Hello"}, with_choice(completion(None), text="Hello")):
        server.script(document(body))
        with pytest.raises(ProtocolError, match="Hello"):
            client.chat("Hi")
    for answer in (events(snapshot("Hello", "stop")), events(with_choice(chunk("Hello", "stop"), text=""))):
        server.script(answer)
        with pytest.raises(ProtocolError, match="Hello"):
            client.text_generation_stream("Hi").final()


def test_without_repair_unread_output_raises_too(client, server):
    server.script(says("On it.", "function_call", function_call=CALL))
    with pytest.raises(ProtocolError, match="function_call"):
        client.with_options(repair=False).chat("Hi", tools=[search])


@pytest.mark.parametrize("fields", [{"thinking": "Hello"}, {"image": "AAAA"}, {"tool_calls": [CALL]}])
def test_ollamas_route_does_not_drop_output(connect, server, fields):
    client = connect("m", base_url=server.url, dialect="ollama")
    last = {"model": "m", "created_at": "2026-01-01T00:00:00Z", "response": "", "done": True, "context": [1]}
    server.script(document(last), document(last | fields), json_lines(last | fields | {"done": False}, last))
    assert client.text_generation("Hi").text == ""
    for call in (lambda: client.text_generation("Hi"), lambda: client.text_generation_stream("Hi").final()):
        with pytest.raises(ProtocolError, match=next(iter(fields))):
            call()


def test_metadata_is_no_output(client, server):
    empty = completion("", annotations=[], audio=None, function_call=None, channel="final")
    stopped = with_choice(empty, stop_reason="\n", token_ids=[1], content_filter_results={"hate": "safe"})
    cited = completion("Yes", annotations=[{"type": "url_citation"}], novelty="x") | {"images": ["a.png"]}
    server.script(document(stopped | {"provider": "Acme"}), document(cited), says(None, refusal="No."))
    assert [client.chat("Hi").text for _ in range(2)] == ["", "Yes"]
    assert client.chat("Hi").message.refusal == "No."


def test_what_is_quoted_of_a_reply_holds_no_key(connect, server):
    server.script(says("", echo="Bearer sk-secret-0123456789"))
    with pytest.raises(ProtocolError, match="echo") as caught:
        connect("m", base_url=server.url, api_key="sk-secret-0123456789").chat("Hi")
    assert "sk-secret" not in str(caught.value)
    assert caught.value.__context__ is None


FAILURE = {"code": 502, "message": "The provider hung up"}


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "failed",
    [
        with_choice(chunk(""), error=FAILURE),
        with_choice(chunk("c"), error="The provider hung up"),
        with_choice(chunk(reason="error"), error=FAILURE),
        chunk("c", error=FAILURE),
        b"event: response.failed\ndata: %s\n\n" % json.dumps(FAILURE).encode(),
    ],
)
def test_an_error_in_a_choice_is_raised_in_the_servers_words(client, server, failed):
    with pytest.raises(ServerError, match="The provider hung up") as caught:
        read(client, server, chunk("a"), chunk("b"), failed, DONE)
    assert caught.value.partial_text == "ab"


def test_an_error_in_a_bodys_choice_keeps_its_status_and_an_empty_one_is_none(client, server):
    limited = with_choice(completion("Half"), error={"code": 429, "message": "Slow down"})
    server.script(document(limited), document(with_choice(completion("a"), error={"code": 0, "message": ""})))
    with pytest.raises(RateLimited, match="Slow down"):
        client.with_options(max_retries=0).chat("Hi")
    assert client.chat("Hi").text == "a"


def parts_of(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": parts_of("H", "m"), "closed": True},
        {"type": "thinking", "thinking": "Hm"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"text": "Hm", "thought": True},
    ],
)
def test_content_as_parts(client, server, thought):
    server.script(
        says([thought, *parts_of("a", "b")]), events(chunk([thought]), chunk(parts_of("a")), chunk("b"), DONE)
    )
    for result in (client.chat("Hi"), client.chat_stream("Hi").final()):
        assert (result.reasoning, result.text) == ("Hm", "ab")


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "oddity",
    [
        b'event: progress\ndata: {"message": "Loading", "percent": 50}\n\n',
        b"event: agent.tool.progress\ndata: 50%\n\n",
        {"type": "status", "message": "Queued"},
        {"id": "other", "object": "chat.completion.chunk", "created": 1, "model": "other"},
        {"choices": None, "citations": ["https://example.org"]},
        {**chunk(), "created": 1700000000.25},
        {**chunk(), "object": "text.completion"},
        chunk(role="model"),
        with_choice(chunk(), logprobs=0),
        with_choice(chunk(), logprobs=[]),
    ],
)
def test_an_odd_event_is_mended_only_under_repair(client, server, oddity):
    result = read(client, server, oddity, chunk("a"), oddity, chunk("b"), STOP, oddity, DONE)
    assert (result.text, result.id, result.choices[0].logprobs) == ("ab", "c", None)
    with pytest.raises(ProtocolError):
        client.with_options(repair=False).chat_stream("Hi").final()


def test_a_named_event_may_bring_the_answer(client, server):
    named = b"event: progress\ndata: %s\n\n" % json.dumps(chunk("b")).encode()
    assert read(client, server, chunk("a"), named, STOP).text == "ab"


def test_togethers_logprobs(client, server):
    legacy = {"token_ids": [1, 2], "tokens": ["a", "b"], "token_logprobs": [-0.5, -1], "top_logprobs": {}}
    server.script(
        document(with_choice(completion("ab"), logprobs=legacy)),
        events(with_choice(chunk("a"), logprobs=-0.5), with_choice(chunk("b", "eos"), logprobs=-1)),
    )
    for _ in range(2):
        entries = client.chat_stream("Hi", logprobs=True).final().choices[0].logprobs.content
        assert [(entry.token, entry.logprob) for entry in entries] == [("a", -0.5), ("b", -1)]


def test_null_details_of_usage(client, server):
    usage = USAGE | {"prompt_tokens_details": None, "completion_tokens_details": {"reasoning_tokens": None}}
    server.script(document(completion("a") | {"usage": usage}), events(chunk("a", "stop"), {"usage": usage}))
    for _ in range(2):
        assert client.chat_stream("Hi").final().usage.total_tokens == 5


@pytest.mark.all_modes
@pytest.mark.parametrize("repair", [True, False])
def test_a_surrogate_pair_in_two_events_is_one_character(client, server, repair):
    server.script(events(chunk("a"), chunk("b\ud83d"), chunk(""), chunk("\udc4dc"), chunk("d"), STOP, DONE))
    assert list(client.with_options(repair=repair).chat_stream("Hi").iter_text()) == ["a", "b", "👍c", "d"]


def test_surrogates_are_joined_within_each_choice_and_on_every_route(connect, client, server):
    halves = [chunk("\ud83d"), chunk("\ud83e", index=1), chunk("\udc4d"), chunk("\udd9c", index=1)]
    assert [one.message.content for one in read(client, server, *halves, DONE, n=2).choices] == ["👍", "🦜"]
    entry = {"content": [{"token": "\ud83d", "logprob": -1}]}
    assert (
        read(client, server, with_choice(chunk("\ud83d"), logprobs=entry), chunk("\udc4d"), DONE).text == "👍"
    )
    server.script(json_lines({"response": "\ud83d", "done": False}, {"response": "\udc4d", "done": True}))
    assert (
        connect("m", base_url=server.url, dialect="ollama").text_generation_stream("Hi").final().text == "👍"
    )


@pytest.mark.parametrize("texts", [["\ud83d"], ["\ud83d", "b"], ["b\udc4d"], ["\ud83d", "👍"]])
def test_a_lone_surrogate_is_named(client, server, texts):
    with pytest.raises(ProtocolError, match=r"lone surrogate '\\ud"):
        read(client, server, chunk("a"), *map(chunk, texts), STOP, DONE)


def test_a_token_limit_may_cut_a_character_in_two(client, server):
    server.script(says("a\ud83d", "length"), says("a\ud83d"))
    assert client.chat("Hi").text == "a"
    with pytest.raises(ProtocolError, match="surrogate"):
        client.chat("Hi")


@pytest.fixture
def answering():
    """A client that gets the given answer without a socket, for tests that make hundreds of calls."""
    answers = []

    def respond(request):
        return httpx.Response(200, headers=answers[-1].headers, content=iter(answers[-1].parts))

    with httpx.Client(transport=httpx.MockTransport(respond)) as http:
        client = Client("m", base_url="http://127.0.0.1", dialect="openai", http_client=http, max_retries=0)

        def with_answer(answer):
            answers.append(answer)
            return client

        yield with_answer


def random_text(rng):
    return "".join(
        rng.choices(
            ["a", " b", "é", "👍", "\n", '"', "\\", "{", "}", "{}", "<", "error"], k=rng.randrange(1, 9)
        )
    )


def cut(rng, text):
    """Pieces of `text`, cut between UTF-16 code units."""
    units = text.encode("utf-16-le")
    ends = [end for end in range(2, len(units), 2) if rng.random() < 0.4]
    return [
        units[a:b].decode("utf-16-le", "surrogatepass")
        for a, b in zip([0, *ends], [*ends, None], strict=True)
    ]


def random_deltas(rng, thought, text, calls):
    """One of the many ways in which servers stream this message."""
    spelling = rng.choice(["reasoning", "reasoning_content", "tags", "parts"])
    if spelling == "tags":
        deltas = [{"content": piece} for piece in cut(rng, f"<think>{thought}</think>\n\n{text}")]
    elif spelling == "parts":
        deltas = [{"content": [{"type": "thinking", "thinking": parts_of(one)}]} for one in cut(rng, thought)]
        deltas += [{"content": parts_of(piece)} for piece in cut(rng, text)]
    else:
        deltas = [{spelling: piece} for piece in cut(rng, thought)]
        deltas += [{"content": piece, spelling: rng.choice([None, ""])} for piece in cut(rng, text)]
    style = rng.choice(["plain", "no index", "one index", "name again", "new ids", "placeholder", "twice"])
    for number, call in enumerate(calls):
        index = {"no index": None, "one index": 0}.get(style, 2 * number)
        head = {"index": index, "id": call["id"], "type": "function"}
        name, arguments = call["function"].values()
        fragments = [head | {"function": {"name": name, "arguments": "{}" if style == "placeholder" else ""}}]
        for piece in cut(rng, arguments):
            fragment = {"index": index, "function": {"arguments": piece}}
            if style == "name again":
                fragment = head | {"function": {"name": name, "arguments": piece}}
            elif style == "new ids":
                fragment = {
                    "index": index,
                    "id": str(rng.random()),
                    "type": "",
                    "function": {"name": "", "arguments": piece},
                }
            fragments.append(fragment)
        if style == "twice":
            fragments.append(call | {"index": index + rng.randrange(2)})
        deltas += [{"tool_calls": [fragment]} for fragment in fragments]
    return deltas


def meaning(result):
    calls = [(call.id, call.function.name, call.function.arguments) for call in result.tool_calls]
    return result.reasoning, result.text, calls, result.finish_reason, result.usage.to_dict()


@pytest.mark.parametrize("seed", range(4))
def test_a_reply_means_the_same_however_it_is_cut_into_events(answering, monkeypatch, seed):
    rng, decode_fast, fast_events = random.Random(seed), ChunkDecoder.decode_fast, []

    def counted(decoder, data):
        fast_events.append(decode_fast(decoder, data))
        return fast_events[-1]

    for _ in range(30):
        thought, text = random_text(rng), "a" + random_text(rng)
        queries = [
            json.dumps({"query": random_text(rng)}, ensure_ascii=False) for _ in range(rng.randrange(4))
        ]
        calls = [{"id": f"id{at}", "function": CALL | {"arguments": one}} for at, one in enumerate(queries)]
        reason = "tool_calls" if calls else rng.choice(["stop", "length", "content_filter"])
        parts = [with_choice(chunk(), delta=delta) for delta in random_deltas(rng, thought, text, calls)]
        if rng.random() < 0.5:
            parts.append(chunk())
        parts[-1] = with_choice(parts[-1], finish_reason=reason)
        parts += [*rng.choice([[], [STOP]]), {"usage": USAGE}, *rng.choice([[], [DONE]])]
        parts.insert(rng.randrange(len(parts)), rng.choice([chunk(""), {"id": "c"}, b": ping\n\n"]))

        client = answering(says(text, reason, reasoning=thought, tool_calls=calls))
        whole = meaning(client.chat("Hi", tools=[search]))
        assert whole == (thought, text, [(c["id"], *c["function"].values()) for c in calls], reason, USAGE)
        client = answering(events(*parts))
        seen = []
        for path in (counted, lambda decoder, data: None):
            monkeypatch.setattr(ChunkDecoder, "decode_fast", path)
            stream = client.chat_stream("Hi", tools=[search])
            seen.append([item.model_dump(exclude={"created"}) for item in stream])
            assert meaning(stream.final()) == whole, parts
        assert seen[0] == seen[1], parts
    assert any(fast_events)


def places(value):
    """Each container in a JSON value, with each of its keys or positions."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


@pytest.mark.parametrize("seed", range(2))
def test_any_json_in_any_field_is_read_or_raises_one_of_our_errors(answering, seed):
    rng, outcomes = random.Random(seed), set()
    values = [None, True, -1, 0.5, "", "x", "\ud83d", [], [None], ["x"], {}, {"type": []}, [{"index": []}]]
    logprobs = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}]}
    for _ in range(150):
        deltas = random_deltas(rng, "Hm", "ab", [{"id": "a", "function": CALL}])
        parts = [with_choice(chunk(), delta=delta) for delta in deltas]
        parts += [with_choice(snapshot("ab", function_call=CALL), logprobs=logprobs), STOP | {"usage": USAGE}]
        parts = json.loads(json.dumps(parts))
        for _ in range(rng.choice([1, 2])):
            holder, key = rng.choice(list(places(rng.choice([*parts, parts[-2], parts[-1]]))))
            holder[key] = copy.deepcopy(rng.choice(values))
        try:
            outcomes.add(type(answering(events(*parts, DONE)).chat_stream("Hi", tools=[search]).final()))
        except HFClientError as error:
            outcomes.add(type(error))
    assert {ChatCompletion, ProtocolError} <= outcomes


@pytest.mark.all_modes
@pytest.mark.parametrize("text", ["", "\n"])
@pytest.mark.parametrize("fields", [{"provider": "Groq"}, {"x_groq": {"id": "req_1"}}, {"region": "eu"}])
def test_a_blank_answer_is_not_blamed_on_the_usage_event(client, server, text, fields):
    accounts = chunk() | {"choices": [], "usage": USAGE} | fields
    server.script(events(chunk(text) | fields, STOP | fields, accounts, DONE))
    result = client.chat_stream("Hi").final()
    assert (result.text, result.finish_reason) == (text, "stop")


def test_only_an_unknown_field_beside_the_usage_may_hide_a_missing_reason(client, server):
    accounts = chunk() | {"choices": [], "usage": USAGE}
    server.script(events(chunk("Hi"), accounts | {"provider": "Groq"}, DONE))
    assert client.chat_stream("Hi").final().text == "Hi"
    server.script(events(chunk("Hi"), accounts | {"base_resp": {"status_msg": "overloaded"}}, DONE))
    with pytest.raises(ProtocolError, match="overloaded"):
        client.chat_stream("Hi").final()


def test_an_answer_of_only_togethers_end_token_is_empty(client, server):
    server.script(events(with_choice(chunk("", "eos"), text="</s>"), DONE))
    assert client.chat_stream("Hi").final().text == ""


def test_token_counts_may_be_whole_floats(client, server):
    server.script(document(completion("Hi") | {"usage": {"prompt_tokens": 3.0, "completion_tokens": 1.0}}))
    assert client.chat("Hi").usage.total_tokens == 4
