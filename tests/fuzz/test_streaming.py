"""The parsers of text that is still arriving: however it is cut into pieces, the result is the same."""

import itertools
import json

from hypothesis import example, given
from hypothesis import strategies as st

from hfclient.structured.streaming.json_text import extract_json, is_complete_json
from hfclient.structured.streaming.reasoning import KNOWN_TAGS, ReasoningParser
from hfclient.structured.streaming.stops import StopFilter
from tests.structured.test_partial import leads_to, snapshots

TEXTS = st.lists(st.sampled_from([*'a1e "\\\n\u2028é🦜}`', "```", "true", "</think>"]), max_size=5).map(
    "".join
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)
LAYOUTS = ["{}", " {}\n", "```json\n{}\n```", "```{}```", '<think>A {{ or a "?</think>\n{} ']
FRAGMENTS = [*'{}[]",:\\ \n-1e.\ud800', "```", "json", "tru", "NaN", "\\u", "d83e", "<think>", "</think>"]
CUTS = st.lists(st.integers(1, 9), min_size=1, max_size=5)


def cut(text, sizes):
    ends = itertools.takewhile(lambda end: end < len(text), itertools.accumulate(itertools.cycle(sizes)))
    return [text[start:end] for start, end in itertools.pairwise([0, *ends, len(text)])]


@given(VALUES, st.sampled_from(LAYOUTS), st.booleans(), st.sampled_from([None, 1]), CUTS)
def test_snapshots_only_grow_and_end_at_the_value(value, layout, escapes, indent, sizes):
    text = layout.format(json.dumps(value, ensure_ascii=escapes, indent=indent))
    assert json.loads(extract_json(text)) == value
    drafts = snapshots(cut(text, sizes))
    assert drafts[-1] == value
    assert all(itertools.starmap(leads_to, itertools.pairwise(drafts)))


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20))
@example(['["\ud800'])
def test_any_text_gives_snapshots_or_none(pieces):
    drafts, body = snapshots(pieces), extract_json("".join(pieces))
    if is_complete_json(body) and not any(part in body for part in ("NaN", "\ud800", "\\ud83e")):
        assert drafts[-1] == json.loads(body)


@given(st.lists(st.text("abc", min_size=1, max_size=4), max_size=4), st.text("abc", max_size=20), CUTS)
def test_text_ends_at_the_stop_string_that_is_complete_first(stops, text, sizes):
    stop_filter, delivered = StopFilter(stops), ""
    for piece in cut(text, sizes):
        delivered += stop_filter.feed(piece)
        assert not stop_filter.held or any(stop.startswith(stop_filter.held) for stop in stops)
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert delivered + stop_filter.flush() == (text[: min(found)[1]] if found else text)


@given(st.lists(st.sampled_from([*"a< \n[", "<think>", "</think>", "</th", "[THINK]", "[/THINK]"])), CUTS)
def test_reasoning_is_split_alike_in_any_pieces(parts, sizes):
    text, parser = "".join(parts), ReasoningParser(KNOWN_TAGS)
    results = [parser.feed(piece, last=False) for piece in cut(text, sizes)] + [parser.feed("", last=True)]
    expected = "", text
    for tags in KNOWN_TAGS:
        if text.lstrip().startswith(tags.opening):
            reasoning, _, answer = text.lstrip().removeprefix(tags.opening).partition(tags.closing)
            expected = reasoning, answer.lstrip()
    assert tuple(map("".join, zip(*results, strict=True))) == expected
