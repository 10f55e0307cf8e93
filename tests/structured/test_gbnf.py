"""GBNF without a model: how it is read, matched, written for servers, and guarded against stop strings."""

import logging

import pytest

import hfclient as hf
from hfclient import Grammar
from hfclient.structured.grammar.gbnf import normalise, parse
from hfclient.structured.grammar.gbnf.matching import matches
from hfclient.testing import FakeEndpoint, Reply
from tests.support.grammars import EXAMPLES, random_grammars

TWO_LINES = Grammar(r'root ::= "x=1" "\n" "y=2"')


@pytest.mark.parametrize(("written", "seeds"), [(str, range(25)), (normalise, range(25, 50))])
def test_random_grammars_have_the_references_language(written, seeds):
    for grammar in random_grammars(seeds):
        rules = parse(written(grammar.source))
        assert {text for text in grammar.texts() if matches(rules, text)} == grammar.language, grammar.source


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_examples(example):
    texts = example.valid + example.invalid
    assert list(filter(example.is_valid, texts)) == example.valid
    for source in (example.source, normalise(example.source)):
        assert [text for text in texts if matches(parse(source), text)] == example.valid


@pytest.mark.parametrize(("low", "high"), [(0, 2000), (2001, 2001), (999, 3001), (2000, None)])
def test_a_large_count_keeps_its_bounds(low, high):
    rules = parse(normalise(f'root ::= "a"{{{low},{high or ""}}}'))
    for length in (998, 999, 1999, 2000, 2001, 3001, 3002):
        assert matches(rules, "a" * length) == (low <= length <= (high or length))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r'root ::= "\q"', "on line 1"),
        (r'root ::= "\u12"', "on line 1"),
        ('root ::= "a"{3,2}', "greater number first"),
        ('root ::= "a" root', "No text fits"),
        (r'root ::= "\ud83d\udc4d"', "surrogate pair"),
        ("root ::= " + '("a" ' * 300 + ")" * 300, "200 levels"),
    ],
)
def test_a_grammar_that_cannot_work_is_refused_before_sending(source, message):
    fake = FakeEndpoint("llamacpp")
    with pytest.raises(hf.UsageError, match=message):
        fake.client().chat("Hi", response_format=Grammar(source))
    assert not fake.requests


@pytest.mark.parametrize(
    ("source", "is_lark"),
    [
        ('?start: "a"', True),
        ('!start : "a"', True),
        ('// why\nword: "::="\nstart.2: word', True),
        ('start ::= "a"\nroot ::= start', False),
        ('# start: here\nroot ::= "\nstart: a"', False),
    ],
)
def test_lark_is_told_from_gbnf(source, is_lark):
    assert Grammar(source).is_lark == is_lark


@pytest.mark.parametrize(
    ("dialect", "source", "message"),
    [
        ("llamacpp", 'root ::= root "+1" | "1"', "left recursion"),
        ("llamacpp", 'root ::= gap sum\nsum ::= gap root "+" | "1"\ngap ::= " "?', "left recursion"),
        ("llamacpp", "root ::= <[7,9]>", "one id"),
        ("vllm", 'root ::= <think> "a"', "cannot refer to a token"),
        ("sglang", "root ::= !<[7]>", "cannot refer to a token"),
    ],
)
def test_what_a_servers_engine_cannot_build_is_not_sent(dialect, source, message):
    fake = FakeEndpoint(dialect)
    with pytest.raises(hf.Unsupported, match=message):
        fake.client().chat("Hi", response_format=Grammar(source))
    assert not fake.requests


@pytest.mark.all_modes
@pytest.mark.parametrize("dialect", ["llamacpp", "vllm", "sglang"])
class TestStopStrings:
    @pytest.fixture
    def fake(self, dialect):
        with FakeEndpoint(dialect) as fake:
            yield fake

    def test_a_cut_answer_is_an_error(self, connect, fake):
        client = connect("m", base_url=fake.script("x=1\ny=2", repeat=True).url)
        with pytest.raises(hf.OutputInvalid, match="A stop string may have cut it") as caught:
            client.chat("Hi", response_format=TWO_LINES, stop=["\n"])
        assert caught.value.result.text == "x=1"
        with pytest.raises(hf.OutputInvalid):
            client.text_generation_stream("Hi", grammar=TWO_LINES, stop="=2").final()
        with pytest.raises(hf.OutputInvalid):
            client.chat("Hi", response_format=TWO_LINES, extra_body={"stop": ["\n"]})

    def test_a_whole_answer_is_kept(self, connect, fake):
        client = connect("m", base_url=fake.script("x=1\ny=2", "ab\ncd").url)
        assert client.chat("Hi", response_format=TWO_LINES, stop="z").parsed == "x=1\ny=2"
        assert client.chat("Hi", response_format=Grammar(r"root ::= [a-z\n]+"), stop="\n").parsed == "ab"


@pytest.mark.parametrize(
    ("dialect", "source"), [("vllm", r'start: "x=1\ny=2"'), ("llamacpp", r'root ::= !<[0]> "=1\ny=2"')]
)
def test_stop_strings_are_withheld_where_a_cut_could_not_be_seen(dialect, source, caplog):
    client = FakeEndpoint(dialect).script("x=1\ny=2").client()
    with caplog.at_level(logging.WARNING, "hfclient"):
        assert client.chat("Hi", response_format=Grammar(source), stop="\n").parsed == "x=1\ny=2"
    assert "stop is not applied" in caplog.text


@pytest.mark.parametrize("grammar", [TWO_LINES, Grammar(r'start: "x=1\ny=2"')])
def test_an_answer_that_a_content_filter_cut_is_an_error(grammar):
    client = FakeEndpoint("vllm").script(Reply("x=1", finish_reason="content_filter")).client()
    with pytest.raises(hf.OutputInvalid, match="content filter"):
        client.chat("Hi", response_format=grammar)
