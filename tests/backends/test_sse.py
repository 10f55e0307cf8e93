import itertools
import random
import re

import pytest
import sseclient

from hfclient import ProtocolError
from hfclient.backends.http.transport.sse import MAX_EVENT_BYTES, SSEDecoder


def frame(*chunks, **options):
    decoder = SSEDecoder(**options)
    return [tuple(event) for chunk in chunks for event in decoder.feed(chunk)]


def cut_up(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.randrange(12)))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


def random_stream(rng, newlines):
    def line():
        value = "".join(
            rng.choices(
                ["a", " ", ":", "é", "🦜", "\u2028", "\x85", "\x0b", "data", "{}"], k=rng.randrange(5)
            )
        )
        return rng.choice(
            [
                f"data:{value}",
                f"data: {value}",
                f"data: {value}",
                f": {value}",
                f"event: e{value}",
                "data",
                "id: 7",
                "retry: 30",
                f"x: {value}",
            ]
        )

    lines = [
        text for _ in range(rng.randrange(6)) for text in [*(line() for _ in range(rng.randrange(1, 4))), ""]
    ]
    return "".join(text + rng.choice(newlines) for text in lines).encode()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_agrees_with_sseclient(newline):
    """On complete events with one kind of line ending, where the oracle follows the standard."""
    rng, compared = random.Random(1), 0
    for _ in range(500):
        data = random_stream(rng, [newline])
        expected = [(event.event, event.data) for event in sseclient.SSEClient(iter([data])).events()]
        assert frame(*cut_up(data, rng)) == expected, data
        compared += len(expected)
    assert compared > 500


def test_cuts_change_nothing_and_a_cut_tail_is_never_an_event():
    rng = random.Random(2)
    for _ in range(500):
        data = random_stream(rng, ["\n", "\r\n", "\r"])
        whole = frame(data)
        assert frame(*(bytes([byte]) for byte in data)) == whole, data
        partial = frame(data[: rng.randrange(len(data) + 1)])
        assert partial == whole[: len(partial)], data


def test_a_byte_order_mark_counts_only_at_the_start():
    assert frame(b"\xef", b"\xbb\xbfdata: a\n\n\xef\xbb\xbfdata: b\n\n") == [("message", "a")]


@pytest.mark.parametrize(
    "piece", [b"x" * 65536, b"data: " + b"x" * 65529 + b"\n"], ids=["one line", "many lines"]
)
def test_an_endless_event_is_refused_at_the_limit(piece):
    count = MAX_EVENT_BYTES // len(piece)
    assert frame(*[piece] * (count - 1)) == []
    with pytest.raises(ProtocolError, match="limit"):
        frame(*[piece] * (count + 1))


def test_the_limit_is_for_one_event():
    assert len(frame(b": ping\n" * 100 + b"data: 0123456789\n\n" * 100, limit=20)) == 100


def test_the_fast_path_agrees_with_the_general_path():
    rng, taken = random.Random(3), 0
    for _ in range(1500):
        data = random_stream(rng, rng.choice([["\n"], ["\n", "\r", "\r\n"]]))
        chunks = re.split(rb"(?=data)", data)
        decoder, found = SSEDecoder(), []
        for chunk in chunks:
            single = decoder.single_event(chunk)
            taken += single is not None
            found += map(tuple, decoder.feed(chunk)) if single is None else [("message", single.decode())]
        assert found == frame(data), data
    assert taken > 50
