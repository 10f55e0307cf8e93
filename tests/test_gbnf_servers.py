"""One GBNF text has one language on llama-server, vLLM and SGLang."""

import json

import pytest

import hfclient as hf
from hfclient import Client, Grammar
from hfclient.structured.grammar.gbnf import normalise
from tests.support import servers
from tests.support.grammars import EXAMPLES, LONGEST, random_grammars
from tests.support.parts import ROOT

pytestmark = pytest.mark.servers

PROMPTS = {
    "json": "Give Ana's name and age, 31, as JSON.",
    "arithmetic": "Write the equation one plus one equals two.",
    "c": "Write a C function main that returns 0.",
}
# Each of these crashed an engine, had another language in one, or made llama-server answer in free text.
AWKWARD = {
    'root ::= x "a"\nx ::= x{0,2}': (["a"], ["", "aa"]),
    'root ::= x{0,2}\nx ::= "a"{2}': (["", "aaaa"], ["a", "aaa"]),
    'root ::= ("a"{2,}){2}': (["aaaa", "aaaaa"], ["aaa"]),
    "root ::= [^я]": (["ю", "a"], ["я"]),
    'root ::= Token ("b") true 7\nToken ::= "a"\ntrue ::= "c"\n7 ::= "d"': (["abcd"], ["a"]),
    'root ::= "a"{0,2001}': (["a" * 2001], ["a" * 2002]),
}


@pytest.fixture(params=["llama", "vllm", "sglang"])
def real(request):
    with Client(base_url=request.getfixturevalue(f"{request.param}_url"), timeout=300) as client:
        yield client


@pytest.fixture
def llama(llama_url):
    with Client(base_url=llama_url, timeout=300) as client:
        yield client


@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_the_masks_of_each_servers_xgrammar(name):
    cases = [(one.source, list(one.texts()), one.language) for one in random_grammars(range(200, 260))]
    cases += [(one.source, one.valid + one.invalid, set(one.valid)) for one in EXAMPLES.values()]
    cases += [(source, valid + invalid, set(valid)) for source, (valid, invalid) in AWKWARD.items()]
    sent = json.dumps([(normalise(source), texts) for source, texts, _ in cases])
    found = servers.run_script(name, ROOT / "tests" / "support" / "xgrammar_languages.py", stdin=sent)
    for (source, _, language), allowed in zip(cases, json.loads(found), strict=True):
        assert set(allowed) == language, (source, allowed)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_on_llama_server(llama, name):
    source, is_valid, *_ = EXAMPLES[name]
    result = llama.chat(
        PROMPTS.get(name, "Hi"), response_format=Grammar(source), temperature=0, max_tokens=150
    )
    assert is_valid(result.parsed), result.parsed


def test_llama_server_writes_only_what_the_reference_allows(llama):
    judged = 0
    for seed, grammar in enumerate(random_grammars(range(300, 340), left_recursion=False)):
        # If the model prefers the alphabet and the end token, 2, most samples are short enough to judge.
        bias = {"logit_bias": [[piece, 200] for piece in (*grammar.alphabet, 2)]}
        options = {"temperature": 10, "seed": seed, "max_tokens": LONGEST + 1, "extra_body": bias}
        try:
            text = llama.text_generation("A", grammar=Grammar(grammar.source), **options).text
        except hf.OutputTruncated:
            continue
        if len(text) <= LONGEST and set(text) <= set(grammar.alphabet):
            assert text in grammar.language, grammar.source
            judged += 1
    assert judged >= 8


@pytest.mark.parametrize(
    "source",
    [
        'root ::= "zq" "!"{0,3000}',
        'root ::= "zq" ("!"{0,50} "?"){0,50}',
        r'root ::= ""* [z\-z] "q" .*',
        'root ::= "zq" gap*\ngap ::= " " | ""',
    ],
)
def test_llama_server_is_sent_nothing_that_it_would_ignore(llama, source):
    try:
        text = llama.chat("Hi", response_format=Grammar(source), temperature=0, max_tokens=3).text
    except hf.OutputTruncated as error:
        text = error.partial_text
    assert text.startswith(("zq", "-q"))


def test_escapes_and_names(real):
    for name in ("escapes", "no-lexer"):
        source, is_valid, *_ = EXAMPLES[name]
        text = real.chat("Hi", response_format=Grammar(source), temperature=0, max_tokens=60).parsed
        assert is_valid(text), text


def test_a_stop_string_cuts_no_answer_in_silence(real):
    with pytest.raises(hf.OutputInvalid, match="stop string"):
        real.chat("Hi", response_format=Grammar(r'root ::= "x=1" "\n" "y=2"'), stop="\n", max_tokens=20)


def test_lark_on_vllm_is_whole_despite_a_stop_string(vllm_url):
    with Client(base_url=vllm_url, timeout=300) as client:
        result = client.chat("Hi", response_format=Grammar(r'?start: "x=1\ny=2"'), stop="\n", max_tokens=20)
    assert result.parsed == "x=1\ny=2"
