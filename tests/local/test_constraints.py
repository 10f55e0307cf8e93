"""Grammars, masks, forced text and stop strings, against a model that wants something else."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import hfclient as hf
from hfclient import Choice, Client, Grammar
from tests.support.parts import Person, random_model, save_small

SUMS = {
    "lark": """
        // One sum, which may hold others.
        start: sum
        sum: "(" term " + " term ")"
        term: NUMBER | sum
        NUMBER: /[1-9][0-9]?/ | "零"
    """,
    "gbnf": """
        # One sum, which may hold others.
        root ::= a_sum
        a_sum ::= "(" term " + "
                  term ")"
        term ::= [1-9] [0-9]? | "零" | a_sum
    """,
}


def is_sum(text):
    text = re.sub("[1-9][0-9]?|零", "n", text)
    while (smaller := text.replace("(n + n)", "n")) != text:
        text = smaller
    return text == "n"


@pytest.fixture(scope="module")
def small(small_folder):
    with Client(small_folder, backend="local") as client:
        yield client


@pytest.mark.parametrize("source", SUMS.values(), ids=SUMS)
class TestGrammars:
    def test_what_it_allows_gets_through(self, tiny, puppet, source):
        puppet.wants("((12 + 零) + (3 + (4 + 5)))")
        result = tiny.chat("Hi", response_format=Grammar(source))
        assert (result.parsed, result.meta.validated) == ("((12 + 零) + (3 + (4 + 5)))", True)

    def test_nothing_else_does(self, small, source):
        result = small.text_generation("Hi", grammar=Grammar(source), temperature=3, seed=0, n=12)
        assert all(is_sum(choice.parsed) for choice in result.choices)
        assert len({choice.parsed for choice in result.choices}) > 6

    def test_a_cut_text_is_not_validated(self, small, source):
        with pytest.raises(hf.OutputTruncated):
            small.chat("Hi", response_format=Grammar(source), max_tokens=3)
        with pytest.raises(hf.OutputInvalid, match="stop string"):
            small.chat("Hi", response_format=Grammar(source), stop=" + ")


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("start: missing", hf.BadRequest, "missing"),
        ('start: ("a"', hf.BadRequest, "cannot be made a grammar"),
        ("root ::= missing", hf.UsageError, "missing"),
        ('root ::= ("a"', hf.UsageError, "never closed"),
    ],
)
def test_a_broken_grammar(small, source, kind, message):
    with pytest.raises(kind, match=message):
        small.chat("Hi", response_format=Grammar(source))


def test_a_model_that_favours_blank_space_still_completes_an_object(tiny):
    blanks = {token.id: 100 for token in tiny.text_generation_stream("Hi", grammar=Choice(["\n"])).tokens()}
    assert tiny.chat("Hi", logit_bias=blanks, max_tokens=3).text == "\n\n\n"
    result = tiny.chat("Hi", response_format=Person, logit_bias=blanks, max_tokens=60)
    assert result.text == json.dumps(result.parsed.model_dump(), ensure_ascii=False)


@pytest.mark.parametrize("end", [2, 0, 299])
def test_any_end_token_is_masked_while_the_answer_is_open_and_ends_it_when_whole(tmp_path, end):
    with Client(save_small(tmp_path, random_model(eos_token_id=[2, 0, 299])), backend="local") as client:
        result = client.chat("Hi", response_format=hf.Regex("[ab]{3,}"), logit_bias={end: 100})
    assert (len(result.parsed), result.finish_reason) == (3, "stop")


@pytest.mark.parametrize("option", ["高领", "高腰", "高"])
def test_forced_bytes_that_end_inside_a_character(small, puppet, option):
    puppet.wants(option)
    stream = small.chat_stream("Hi", response_format=Choice(["高领", "高腰", "高"]))
    assert list(stream.iter_text()) == list(option)
    assert stream.final().usage.completion_tokens == len(option.encode())


def test_forced_tokens_count_and_a_cut_character_is_dropped(small):
    with pytest.raises(hf.OutputTruncated) as caught:
        small.chat("Hi", response_format=Choice(["高领"]), max_tokens=4)
    assert (caught.value.result.text, caught.value.result.usage.completion_tokens) == ("高", 4)


def test_the_mask_wins_over_penalties_and_biases(small):
    against = dict.fromkeys(range(3, 300), -100) | {2: 100}
    options = {"logit_bias": against, "repetition_penalty": 9, "frequency_penalty": 2, "top_k": 1}
    assert small.chat("Hi", response_format=bool, **options).parsed in (True, False)


def test_each_request_of_a_batch_keeps_its_own_rules_and_a_bad_one_fails_alone(small):
    kinds = [
        {"response_format": Person},
        {"response_format": Grammar(SUMS["lark"]), "frequency_penalty": 1},
        {"repetition_penalty": 1.5, "top_p": 0.8, "max_tokens": 20},
        {"response_format": Grammar("start: missing")},
        {"presence_penalty": 2, "min_p": 0.1, "n": 2, "max_tokens": 30},
        {"response_format": Choice(["高领", "高腰"])},
    ]

    def ask(seed):
        try:
            result = small.chat("Hi " * (7 * seed), seed=seed, temperature=1, **kinds[seed % len(kinds)])
        except hf.BadRequest as error:
            return str(error)
        return [choice.message.content for choice in result.choices]

    alone = [ask(seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(12))) == alone
    assert [seed for seed, one in enumerate(alone) if "missing" in one] == [3, 9]


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("DEFGHIJ", "ABC"),
        ("Pari", "ABCDEFGHIJ in "),
        (["Paris 🦜", "in P"], "ABCDEFGHIJ "),
        ("🦜", "ABCDEFGHIJ in Paris "),
        (["GHIX", "🦜!!"], "ABCDEFGHIJ in Paris 🦜!"),
        ("A", ""),
    ],
)
def test_stop_strings(tiny, puppet, stop, text):
    puppet.wants("ABCDEFGHIJ in Paris 🦜!")
    stream = tiny.text_generation_stream("Hi", stop=stop)
    assert "".join(token.text for token in stream.tokens()) == stream.final().text == text
    assert stream.final().finish_reason == "stop"


def test_text_held_for_a_stop_string_is_delivered_at_max_tokens(small, puppet):
    puppet.wants("QXZW")
    result = small.chat("Hi", stop="XZW", max_tokens=3)
    assert (result.text, result.finish_reason) == ("QXZ", "length")
