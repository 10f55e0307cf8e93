import random

import pytest

from hfclient.structured.streaming.json_text import is_complete_json
from hfclient.structured.streaming.reasoning import MAX_LEADING_SPACE, ReasoningParser
from hfclient.structured.streaming.stops import StopFilter


def test_json_is_complete_only_at_its_last_character():
    text = '{"a": [1, "}"], "b": {"c": true}}'
    assert [end for end in range(len(text) + 1) if is_complete_json(text[:end])] == [len(text)]


@pytest.mark.parametrize("text", ["12", "1.5 ", "{}{", "[" * 100_000], ids=range(4))
def test_a_bare_number_or_broken_json_is_not_complete(text):
    assert not is_complete_json(text)


def test_a_split_tag_is_recognised_after_the_longest_leading_space():
    parser = ReasoningParser()
    assert parser.feed(" " * (MAX_LEADING_SPACE - 1) + "<thi", last=False) == ("", "")
    assert parser.feed("nk>Hm.</think>Yes", last=True) == ("Hm.", "Yes")


def test_a_stop_filter_cuts_at_the_same_place_for_any_chunk_size():
    rng = random.Random(5)
    for _ in range(2000):
        text = "".join(rng.choices("abc", k=12))
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(2)]
        prefixes = (text[:end] for end in range(13))
        first = next((prefix for prefix in prefixes if prefix.endswith(tuple(stops))), None)
        expected = text if first is None else min((first.removesuffix(stop) for stop in stops), key=len)
        size, stop_filter = rng.randint(1, 12), StopFilter(stops)
        assert (
            "".join(stop_filter.feed(text[at : at + size]) for at in range(0, 12, size)) + stop_filter.flush()
            == expected
        )
