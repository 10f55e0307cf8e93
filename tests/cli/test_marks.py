"""A source with its quoted passages marked."""

import pytest

from hfclient.cli.marks import mark_source


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "41")


def marked(source, **passages):
    spans = {name: (source.index(text), source.index(text) + len(text)) for name, text in passages.items()}
    return mark_source(source, spans).split("\n")


def test_marks_share_a_line_where_they_fit():
    assert marked("Ana Ruiz wrote from Oslo.", city="Oslo", person="Ana Ruiz") == [
        "Ana Ruiz wrote from Oslo.",
        "^^^^^^^^ person     ^^^^ city",
    ]


def test_passages_may_overlap_or_be_the_same():
    assert marked("New York Times", city="New York", paper="York Times", place="New York") == [
        "New York Times",
        "^^^^^^^^ city",
        "^^^^^^^^ place",
        "    ^^^^^^^^^^ paper",
    ]


def test_wide_combining_and_control_characters_keep_the_marks_in_place():
    assert marked("東京\te\u0301\x1b[2J 大阪", city="大阪") == [
        "東京 e\u0301\\u001b[2J 大阪",
        " " * 16 + "^^^^ city",
    ]


def test_a_label_cannot_drive_the_terminal():
    assert mark_source("a", {"x\x1b\ny": (0, 1)}) == "a\n^ x\\u001b y"


def test_a_passage_over_several_lines_is_named_at_its_end():
    assert marked("To: 1 High St\r\n\r\nLeeds, by post\n", address="1 High St\r\n\r\nLeeds") == [
        "To: 1 High St",
        "    ^^^^^^^^^",
        "",
        "Leeds, by post",
        "^^^^^ address",
    ]


def test_long_lines_wrap_between_words_and_a_label_at_the_edge_goes_left():
    assert marked("The parcel was sent from our shop, Oslo yesterday.", city="Oslo") == [
        "The parcel was sent from our shop, Oslo",
        "                              city ^^^^",
        "yesterday.",
    ]
    assert marked("語" * 25 + "東京", city="東京") == ["語" * 20, "語" * 5 + "東京", " " * 10 + "^^^^ city"]


def test_of_a_long_source_only_the_lines_around_a_quote_are_shown():
    source = "\n".join(f"line {number}." for number in range(5000))
    assert marked(source, x="line 70.") == [
        "[...]",
        "line 69.",
        "line 70.",
        "^^^^^^^^ x",
        "line 71.",
        "[...]",
    ]


@pytest.mark.parametrize("source", ["", "a", "a\n", "\n\na"])
def test_any_span_of_a_short_source_is_named_once(source):
    for start in range(len(source) + 1):
        for end in range(start, len(source) + 1):
            assert mark_source(source, {"name": (start, end)}).count("name") == 1
