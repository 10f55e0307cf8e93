"""Repair, strict validation, and telling a whole reply from a cut one."""

import gzip
import json
import subprocess
import sys
import zlib

import pytest

from hfclient import OutputInvalid, OutputTruncated, ProtocolError, Regex, StreamInterrupted
from hfclient.backends.http import exchange
from hfclient.backends.http.protocols.decoder import ChunkDecoder
from tests.support.fake import (
    CUT,
    DONE,
    HOLD,
    USAGE,
    Answer,
    chunk,
    completion,
    document,
    events,
    says,
    streams,
)
from tests.support.parts import Person

ANA = '{"name": "Ana", "age": 31}'


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        ("EOS", "stop"),
        ("stop_sequence", "stop"),
        ("end_turn", "stop"),
        ("COMPLETE", "stop"),
        ("MAX_TOKENS", "length"),
        ("repetition", "length"),
        ("model_length", "length"),
        ("model_context_window_exceeded", "length"),
        ("sensitive", "content_filter"),
        ("SAFETY", "content_filter"),
    ],
)
def test_finish_reasons(client, server, raw, reason):
    server.script(events(chunk("a", ""), chunk("b", raw)))
    result = client.chat_stream("Hi").final()
    assert (result.text, result.finish_reason, result.meta.raw_finish_reason) == ("ab", reason, raw)


@pytest.mark.parametrize(
    "raw", ["abort", "error", "server_interrupted", "insufficient_system_resource", "gone_fishing"]
)
def test_an_abort_or_unknown_reason_is_no_answer(client, server, raw):
    server.script(events(chunk("a"), chunk("b", raw), DONE), says("ab", raw))
    for call in (lambda: client.chat_stream("Hi").final(), lambda: client.chat("Hi")):
        with pytest.raises(StreamInterrupted, match=raw) as caught:
            call()
        assert caught.value.partial_text == "ab"


def test_validation_accepts_an_unknown_reason_but_not_an_abort(client, server):
    server.script(says(ANA, "gone_fishing"), says(ANA, "abort"))
    assert client.chat("Hi", response_format=Person).finish_reason == "stop"
    with pytest.raises(StreamInterrupted):
        client.chat("Hi", response_format=Person)


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "ending", [[DONE], [chunk(reason="stop")], [chunk(reason="stop"), CUT], [DONE, HOLD]]
)
def test_either_marker_completes_a_stream(client, server, ending):
    server.script(events(chunk("a"), *ending))
    assert [item.choices[0].finish_reason for item in client.chat_stream("Hi")] == [None, "stop"]


@pytest.mark.all_modes
@pytest.mark.parametrize("ending", [[], [CUT], [b"data: [DO"]])
def test_a_stream_that_just_stops(client, server, ending):
    server.script(events(chunk("a"), chunk("b"), *ending))
    pieces = []
    with pytest.raises(StreamInterrupted) as caught:
        pieces.extend(client.chat_stream("Hi").iter_text())
    assert (pieces, caught.value.partial_text, len(server.posts)) == (["a", "b"], "ab", 1)


def test_a_timeout_after_the_finish_reason_loses_nothing(client, server, clock):
    server.script(events(chunk("a", "stop"), *[b": ping\n\n"] * 20, HOLD))
    clock.seconds_per_reading = 100
    assert client.chat_stream("Hi").final().text == "a"


def test_every_choice_must_finish(client, server):
    server.script(events(chunk("a", "stop"), chunk("b", index=1)), says("only one"))
    with pytest.raises(StreamInterrupted):
        client.chat_stream("Hi", n=2).final()
    with pytest.raises(ProtocolError, match="asked for 2"):
        client.chat("Hi", n=2)


@pytest.mark.all_modes
def test_bytes_may_arrive_one_at_a_time(client, server):
    data = b"retry: 3000\n\nid: 7\n\n" + b"".join(streams("é\u2028", "🦜").parts)
    server.script(events(*(bytes([byte]) for byte in data)))
    assert client.chat_stream("Hi").final().text == "é\u2028🦜"


def test_a_server_may_ignore_the_stream_flag(client, server):
    server.script(says("whole"), streams("in ", "pieces"))
    assert list(client.chat_stream("Hi").iter_text()) == ["whole"]
    assert client.chat("Hi").text == "in pieces"


@pytest.mark.parametrize(
    ("answer", "field"),
    [
        (events(chunk(7)), "choices.0.delta.content"),
        (events({**chunk("a"), "created": "1"}), "created"),
        (events({"id": "c"}), "choices"),
        (events(chunk("a", 3)), "finish_reason"),
        (events(chunk("a", index=5)), "index"),
        (events(b"data: {nope}\n\n"), "JSON"),
        (events(b'data: "\xff"\n\n'), "UTF-8"),
        (document({**completion("a"), "choices": []}), "choices"),
        (document({**completion("a"), "choices": [{"finish_reason": "stop"}]}), "message"),
        (document({**completion("a"), "usage": {**USAGE, "prompt_tokens": "3"}}), "usage.prompt_tokens"),
        (Answer([b"<html>Sign in</html>"]), "Sign in"),
    ],
)
def test_what_repair_cannot_fix_is_named(client, server, answer, field):
    server.script(answer)
    with pytest.raises(ProtocolError, match=field):
        client.chat_stream("Hi").final()


def test_without_repair_only_deviations_from_the_schema_fail(client, server):
    strict = client.with_options(repair=False)
    server.script(says("a"), streams("a"), events(chunk("a", role=None)))
    assert strict.chat("Hi").text == strict.chat_stream("Hi").final().text == "a"
    with pytest.raises(ProtocolError, match="delta.role"):
        strict.chat_stream("Hi").final()


def test_the_last_usage_counts_and_reasoning_is_kept_apart(client, server):
    early = {**chunk(reasoning_content="Hm"), "usage": {"prompt_tokens": 3, "completion_tokens": 1}}
    server.script(
        events(early, chunk(reasoning="m."), {"usage": USAGE}, {**chunk("a", "stop"), "usage": None}, DONE)
    )
    result = client.chat_stream("Hi").final()
    assert (result.text, result.reasoning, result.usage.to_dict()) == ("a", "Hmm.", USAGE)


def test_a_body_is_limited_after_decompression(client, server, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_BODY_BYTES", 10_000)
    packed = gzip.compress(json.dumps(completion("a" * 20_000)).encode())
    server.script(Answer([packed], 200, {"Content-Encoding": "gzip"}))
    with pytest.raises(ProtocolError, match="limit"):
        client.chat("Hi")


def test_iterating_to_the_end_raises_what_final_would(client, server):
    server.script(streams("Sure, ", "here it is"))
    with pytest.raises(OutputInvalid, match="ignored the constraint"):
        list(client.chat_stream("Hi", response_format=Person))


def test_running_out_of_tokens_matters_only_if_more_could_follow(client, server):
    server.play_tgi().script(says(ANA + "\n\n", "length"), says("12", "length"))
    assert client.chat("Hi", response_format=Person).parsed.age == 31
    for form in (int, Regex(r"\d+")):
        with pytest.raises(OutputTruncated):
            client.chat("Hi", response_format=form)


def test_validation_retries_show_the_error_and_sum_usage(client, server):
    server.script(says('{"name": "Ana"}'), says(ANA), says("{", "length"))
    result = client.chat("Hi", response_format=Person, validation_retries=2)
    assert (result.parsed.age, result.usage.total_tokens) == (31, 10)
    wrong, complaint = server.posts[1].body["messages"][1:]
    assert wrong["content"] == '{"name": "Ana"}'
    assert "age: Field required" in complaint["content"]
    with pytest.raises(OutputTruncated):
        client.chat("Hi", response_format=Person, validation_retries=2)
    assert len(server.posts) == 3


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("<think>a </b> c</think>\n\nYes <think>", "a </b> c", "Yes <think>"),
        ("\n<think>cut off </thi", "cut off </thi", ""),
        (" <thin air", None, " <thin air"),
        ("<th", None, "<th"),
    ],
)
def test_a_think_block_becomes_reasoning(client, server, size, text, reasoning, answer):
    server.script(streams(*(text[at : at + size] for at in range(0, len(text), size))), says(text))
    stream = client.chat_stream("Hi")
    assert "".join(stream.iter_text()) == answer
    for result in (stream.final(), client.chat("Hi")):
        assert (result.reasoning, result.text) == (reasoning, answer)


def test_reasoning_stays_apart_under_a_schema(client, server):
    server.script(streams("<think>{maybe}</think>", '{"value"', ": [1]}"))
    stream = client.chat_stream("Hi", response_format=list[int])
    assert list(stream.partials()) == [[1]]
    assert (stream.final().reasoning, stream.final().text) == ("{maybe}", "[1]")


def test_the_fast_path_gives_what_the_general_path_gives(client, server, monkeypatch):
    plain = [chunk("a", role="assistant"), chunk("é\n"), {**chunk("b"), "usage": USAGE, "extra": 1}]
    quirky = [
        chunk("c", reasoning_content="r"),
        chunk("d", reasoning="s"),
        chunk("e", tool_calls=[]),
        chunk("f", role=None),
    ]
    server.script(events(*plain, *quirky, *plain, chunk("g", "stop")))
    decode_fast, taken = ChunkDecoder.decode_fast, []
    monkeypatch.setattr(
        ChunkDecoder, "decode_fast", lambda *args: taken.append(decode_fast(*args)) or taken[-1]
    )

    def read():
        stream = client.chat_stream("Hi")
        return [item.to_dict() for item in stream], stream.final().to_dict()

    fast = read()
    assert sum(event is not None for event in taken) >= 3
    monkeypatch.setattr(ChunkDecoder, "decode_fast", lambda *args: None)
    assert fast == read()


def test_zeros_do_not_replace_real_usage(client, server):
    server.script(events({**chunk("a", "stop"), "usage": USAGE}, {"usage": dict.fromkeys(USAGE, 0)}, DONE))
    assert client.chat_stream("Hi").final().usage.total_tokens == 5


def test_a_body_with_neither_text_nor_reason_is_no_answer(client, server):
    server.script(says(None, None))
    with pytest.raises(StreamInterrupted):
        client.chat("Hi")


@pytest.mark.all_modes
@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
    ],
)
def test_compressed_streams(client, server, encoding, pack):
    packed = pack(b"".join(streams("a" * 600_000, "b").parts))
    server.script(Answer([packed[:5], packed[5:]], 200, {"Content-Encoding": encoding}))
    assert client.chat_stream("Hi").final().text == "a" * 600_000 + "b"
    assert server.posts[0].headers["Accept-Encoding"] == "gzip"


@pytest.mark.parametrize("encoding", ["gzip", "gzip, gzip", "br", "deflate"])
def test_a_body_that_cannot_be_unpacked(client, server, encoding):
    server.script(Answer([b"not packed"], 200, {"Content-Encoding": encoding}))
    with pytest.raises(ProtocolError, match="content-encoding"):
        client.chat("Hi")


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced limit on address space")
@pytest.mark.parametrize("start", [b'{"id": "', b"data: "], ids=["body", "event"])
def test_the_size_limits_hold_under_a_memory_cap(server, start):
    """Two gigabytes arrive as two megabytes, in a process that may use one."""
    bomb = [gzip.compress(start), gzip.compress(b"a" * 2**24) * 128]
    server.script(Answer(bomb, 200, {"Content-Encoding": "gzip"}))
    code = """
import resource, sys, hfclient
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
try:
    hfclient.Client("m", base_url=sys.argv[1]).chat_stream("Hi").final()
except hfclient.ProtocolError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", code, server.url], capture_output=True, text=True)
    assert "past the limit" in done.stdout, done.stderr
