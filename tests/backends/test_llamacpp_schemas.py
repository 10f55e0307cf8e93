"""What the llamacpp and ollama dialects send, judged by the grammar that a real llama-server makes of it."""

import json
import random

import httpx
import pytest

from hfclient import Client, OutputTruncated
from hfclient.backends.http.servers import llamacpp, ollama
from hfclient.structured.grammar.gbnf.analysis import is_nullable, parse, rules_where
from hfclient.structured.grammar.gbnf.matching import matches
from hfclient.structured.grammar.gbnf.syntax import Repeat, walk
from hfclient.structured.regex.string_formats import GENERATED, format_keywords
from hfclient.structured.schema.relax import relax, relax_tool
from tests.backends.test_xgrammar import SCHEMAS, encode, holder, is_valid, random_cases

pytestmark = pytest.mark.servers

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
# Its integers have 16 digits, its exponents no leading zero, and its keys one order.
UNWRITABLE = {str(2**64 - 1), str(2**63 - 1), str(-(2**63)), str(2**70), "1e-09", '{"b": 2, "a": 1}'}


@pytest.fixture(scope="module")
def grammar_of(llama_url):
    """The GBNF for a schema, or None if the server failed to build it and so generated freely."""

    def convert(schema):
        body = {"prompt": "a", "n_predict": 1, "logit_bias": [["z", 100]], "json_schema": schema}
        reply = http.post("/completion", json=body).raise_for_status().json()
        return None if reply["content"] == "z" else reply["generation_settings"]["grammar"]

    with httpx.Client(base_url=llama_url, timeout=120, trust_env=False) as http:
        assert convert(STRING | {"maxLength": 5000}) is None
        yield convert


def sent(dialect, form):
    prepared = encode(dialect, form)
    return prepared.body["response_format"]["json_schema"]["schema"], prepared.unenforced


def check(grammar_of, form, values, *, texts=()):
    """Valid values are admitted, and invalid ones only if something is listed as unenforced."""
    schema, unenforced = sent("llamacpp", form)
    grammar = grammar_of(schema)
    assert grammar, form
    rules = parse(grammar)
    for text in {*texts, *(json.dumps(value, ensure_ascii=False) for value in values)} - UNWRITABLE:
        if (valid := is_valid(form, text)) or not unenforced:
            assert matches(rules, text) == valid, (form, text)
    return rules


def test_the_table_of_schemas(grammar_of):
    for form, _, good, bad in SCHEMAS:
        check(grammar_of, form, good + bad)


def test_any_value_tuples_and_empty_containers(grammar_of):
    values = [1, "a", None, {}, {"a": [1]}, [], [1], ["a"], [1, "a"], [1, "a", None]]
    pair = {"type": "array", "prefixItems": [INTEGER, STRING]}
    for schema in [
        *({}, {"description": "Anything"}, holder(a={}), {"type": "object", "additionalProperties": False}),
        *({"type": "array", "maxItems": count} for count in (0, 2)),
        *(pair, pair | {"items": False}),
    ]:
        check(grammar_of, schema, values)


@pytest.mark.parametrize("keyword", ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"])
def test_an_integer_with_one_bound(grammar_of, keyword):
    for bound in (-10_000, 9, 115, 1900):
        values = [bound - 1, bound, bound + 1, bound // 10, bound * 10, 1000, -1000]
        check(grammar_of, INTEGER | {keyword: bound}, values, texts=["-05", "-011111"])


@pytest.mark.parametrize("name", ["é", "a]", "a\\b", "^a", "a-b", "*", "", "$ref", "decimal_part"])
def test_a_key_that_llamacpp_may_misread(grammar_of, name):
    schema = holder(n={"type": "number"}, **{name: {"enum": ["x"]}})
    schema |= {"required": ["n", name], "additionalProperties": True, "default": {"$ref": "data"}}
    check(grammar_of, schema, [{"n": 1.5, name: "x"}, {"n": 1.5, name: 1}, {"n": 1.5}, "x"])


def test_a_definition_is_not_taken_for_the_property_of_another(grammar_of):
    first = holder(b={"enum": [1]}, c={"$ref": "#/$defs/second"}, again={"$ref": "#"}) | {"title": "A"}
    second = holder(again={"$ref": "#/$defs/second"}) | {"title": "A_b"}
    values = [{"again": {"c": {"again": inner}}} for inner in ({}, 1)]
    check(grammar_of, first | {"$defs": {"second": second}}, values)


def test_patterns(grammar_of):
    known = [r"^.{0,500}\Z", r"^(\w*\s?)*\Z", r"^(a|)+\Z", r"^(a{0,900}b{0,900}c{0,900}|)\Z", r"^\Z", "(?=a)"]
    cases = [(pattern, ["", "a", "ab", "é b", "\n", '"']) for pattern in known]
    rng = random.Random(1)
    cases += [(anchors.format(body), rng.sample(texts, 15)) for body, anchors, texts in random_cases(8)]
    for pattern, values in cases:
        rules = check(grammar_of, STRING | {"pattern": pattern}, values)
        loops = [node for node in walk(*rules.values()) if isinstance(node, Repeat) and node.high is None]
        nullable = rules_where(rules, is_nullable)
        assert not any(is_nullable(loop.part, nullable) for loop in loops), pattern  # Ollama would crash


def test_every_format_builds_as_an_answer_and_as_an_argument(grammar_of):
    schema = holder(**{name: STRING | format_keywords(name) for name in GENERATED})
    for fit in relax, relax_tool:
        rules = parse(grammar_of(fit(schema, llamacpp.SCHEMAS)[0]))
        assert matches(rules, '{"date": "2024-02-29", "http-url": "https://example.com/a?b=c"}')
        assert not matches(rules, '{"date": "today"}')


def test_a_recursive_tool_is_enforced_in_full_unless_it_is_cut(grammar_of):
    node = holder(kids={"type": "array", "items": {"$ref": "#/$defs/node"}}) | {"required": ["kids"]}
    parameters = holder(tree={"$ref": "#/$defs/node"}) | {"$defs": {"node": node}}
    for server, is_cut in (llamacpp, False), (ollama, True):
        schema, unenforced = relax_tool(parameters, server.DIALECT.schemas)
        rules = parse(grammar_of(schema))
        texts = [f'{{"tree": {{"kids": [{{"kids": [{leaf}]}}]}}}}' for leaf in ('{"kids": []}', "1")]
        assert [matches(rules, text) for text in texts] == [True, is_cut]
        assert unenforced == ["$ref"] * is_cut


LARGE = {
    "ranges": holder(**{f"p{index}": INTEGER | {"minimum": 1905} for index in range(60)}),
    "keys": holder(**{f"property_number_{index}": INTEGER for index in range(400)}),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_grammar_fits_the_buffer_of_ollama(grammar_of, name):
    def room(dialect):
        return max(2**15, 4 * len(json.dumps(sent(dialect, LARGE[name])[0], separators=(",", ":"))))

    assert room("llamacpp") < len(grammar_of(sent("ollama", LARGE[name])[0])) < room("ollama")
    assert "$comment" not in sent("ollama", holder(a=INTEGER))[0]


def test_ollama_survives_a_large_grammar_and_a_repeat_of_nothing(ollama_url):
    schema = holder(first=STRING | {"pattern": r"^(?=a)(a*\d?)*$"}, **LARGE["ranges"]["properties"])
    schema["required"] = list(schema["properties"])
    with Client("smol", base_url=ollama_url) as client, pytest.raises(OutputTruncated):
        client.text_generation("JSON:", response_format=schema, max_new_tokens=8, temperature=0)
