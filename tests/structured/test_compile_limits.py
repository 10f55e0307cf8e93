"""Constraints that would exhaust a compiler or a grammar engine. A test that fails here may never end."""

import re

import pytest

from hfclient import Choice, Grammar, Regex, UsageError, check_schema
from hfclient.backends.http import servers
from hfclient.backends.http.servers.base import DetectedServer
from hfclient.limits import Limit
from hfclient.structured.formats import resolve_format
from hfclient.structured.grammar import compiler, flatten, lark, normaliser
from hfclient.structured.grammar.gbnf import parse
from hfclient.structured.grammar.gbnf import syntax as gbnf_syntax
from hfclient.structured.grammar.gbnf.matching import matches
from hfclient.structured.regex import syntax
from hfclient.structured.regex.examples import examples
from hfclient.structured.regex.portable import portable_regex
from hfclient.structured.regex.translation import translate
from hfclient.types.request import Request

HUGE = "((a{1000}){1000}){1000}"
FORCED = "200,000 characters of forced text"
CHAIN = "1,000 references in a chain"
REPETITIONS = "1,000,000 required repetitions"
DRAFT = "http://json-schema.org/draft-0{}/schema#"
DOUBLED = "(a?)" + "".join(rf"(\{group}\{group})" for group in range(1, 90))


def rules(length, link):
    links = [f"t{number} ::= " + link.replace("next", f"t{number + 1}") for number in range(length)]
    return Grammar("\n".join(["root ::= t0", *links, f't{length} ::= "a"']))


def definitions(length, link):
    links = {f"d{number}": link({"$ref": f"#/$defs/d{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def shared(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"allOf": [schema, schema]}
    return schema


def both(inner):
    return {"type": "object", "properties": {"a": inner, "b": inner}, "required": ["a", "b"]}


def array(count, items):
    return {"type": "array", "minItems": count, "items": items}


def body(dialect, constraint=None, **params):
    request = Request("chat", [{"role": "user", "content": ""}], params=params, constraint=constraint)
    return DetectedServer(servers.choose(dialect, host=""), "").encode(request).body


OVER_A_LIMIT = {
    "regex counts": (lambda: Regex(HUGE), FORCED),
    "regex branch": (lambda: Regex(f"b|{HUGE}"), FORCED),
    "regex back-references": (lambda: Regex(DOUBLED.replace("?", "")), FORCED),
    "regex empty repeats": (lambda: Regex(HUGE.replace("a", "(a?)")), REPETITIONS),
    "regex nesting": (lambda: Regex("(" * 201 + ")" * 201), "200 levels"),
    "regex nesting past the stack": (lambda: Regex("(" * 5000 + ")" * 5000), "200 levels"),
    "regex classes": (lambda: Regex("[\0-\uffff]" * 200), "in all of its classes"),
    "regex properties": (lambda: Regex(r"\p{L}" * 300), "properties such as"),
    "choice": (lambda: Choice(["a", "b" * 200_001]), FORCED),
    "gbnf counts": (lambda: Grammar('root ::= "b" | (("a"{1000}){1000}){1000}'), FORCED),
    "gbnf string": (lambda: Grammar(f'root ::= "b" | "{"a" * 200_001}"'), FORCED),
    "gbnf doubling": (lambda: rules(60, "next next"), FORCED),
    "gbnf empty repeats": (lambda: rules(3, "(next?){1000}"), REPETITIONS),
    "gbnf chain": (lambda: rules(1000, '"a" next'), CHAIN),
    "gbnf cycle": (lambda: rules(1000, '"a" next | "b" root'), CHAIN),
    "gbnf nesting": (lambda: Grammar('root ::= "a"' + "*" * 5000), "200 levels"),
    "schema pattern": (lambda: {"pattern": HUGE}, FORCED),
    "schema key pattern": (lambda: {"patternProperties": {HUGE: {}}}, FORCED),
    "schema length": (lambda: {"minLength": 10**400}, FORCED),
    "schema counts": (lambda: array(1000, array(1000, {})), FORCED),
    "schema patterns in an array": (lambda: array(1000, {"type": "string", "pattern": "a{999}"}), FORCED),
    "schema const": (lambda: {"enum": [1, ["a" * 200_001]]}, FORCED),
    "schema doubling": (lambda: definitions(60, both), FORCED),
    "schema anchors": (
        lambda: array(1000, {"$ref": "#row"}) | {"$defs": {"a": array(1000, {}) | {"$anchor": "row"}}},
        FORCED,
    ),
    "schema chain": (lambda: definitions(1000, lambda inner: {"items": inner}), CHAIN),
    "schema shared parts": (lambda: shared(100), "50,000 parts"),
    "schema digits": (lambda: {"maximum": 10**1000}, "1,000 digits"),
}


@pytest.mark.parametrize("name", OVER_A_LIMIT)
def test_a_constraint_over_a_limit_is_refused_before_any_backend_sees_it(name):
    make, limit = OVER_A_LIMIT[name]
    with pytest.raises(UsageError, match=limit) as caught:
        resolve_format(make())
    assert caught.value.code == "limit_exceeded"


WITHIN_THE_LIMITS = {
    "regex counts": lambda: Regex("(a{1000}){200}"),
    "regex upper counts": lambda: Regex(HUGE.replace("{", "{0,")),
    "gbnf counts": lambda: Grammar('root ::= ("a"{1000}){200} | "b"{0,999999999}'),
    "gbnf chain": lambda: rules(998, '"a" next'),
    "gbnf optional doubling": lambda: rules(60, 'next next | "b"'),
    "gbnf unused rule": lambda: Grammar('root ::= "a"\nunused ::= "a"{999999999}'),
    "schema negation": lambda: {"not": {"minLength": 10**9}},
    "schema unused definition": lambda: {"type": "null", "$defs": {"a": {"minLength": 10**9}}},
    "schema other type": lambda: {"type": "null", "minItems": 10**9},
    "schema optional doubling": lambda: definitions(60, lambda inner: {"anyOf": [both(inner), {}]}),
}


@pytest.mark.parametrize("name", WITHIN_THE_LIMITS)
def test_what_is_never_forced_does_not_count(name):
    assert resolve_format(WITHIN_THE_LIMITS[name]())


@pytest.mark.parametrize("name", ["RULES", "SYMBOLS"])
def test_a_grammar_is_refused_as_it_is_read(name, monkeypatch):
    monkeypatch.setattr(gbnf_syntax, name, Limit(5, "things", ""))
    with pytest.raises(UsageError, match="limit of 5 things"):
        gbnf_syntax.read_rules(rules(5, "next").source)


def test_a_long_pattern_is_parsed_by_the_call_and_not_by_its_constructor():
    regex = Regex("a" * 5000 + "(")
    with pytest.raises(UsageError, match="unterminated"):
        resolve_format(regex)


@pytest.mark.parametrize("pattern", [r"\p{Nope}", "(?<=a+)b", "(?a)(?u)", "a{99999999999}"])
def test_a_short_pattern_is_refused_by_its_constructor(pattern):
    with pytest.raises(UsageError, match="not one that `re` accepts"):
        Regex(pattern)


@pytest.mark.parametrize("write", [translate, portable_regex])
@pytest.mark.parametrize("pattern", [DOUBLED, r"\w" * 3000], ids=["back-references", "classes"])
def test_a_pattern_that_grows_in_translation_is_refused(write, pattern):
    with pytest.raises(UsageError, match="4,000,000 characters"):
        write(pattern)


def test_examples_give_up_on_a_pattern_that_would_overflow_the_stack():
    assert next(examples("(?:a" * 199 + ")+" * 199), "a" * 199) == "a" * 199


def test_examples_give_up_on_a_text_that_doubles():
    assert list(examples(DOUBLED.replace("?", ""))) == []


@pytest.mark.parametrize("module", [lark, flatten])
def test_a_schema_that_grows_in_compiling_is_refused(module, monkeypatch):
    monkeypatch.setattr(module, "COMPILED_SCHEMA", Limit(50, "characters", ""))
    write = flatten.flatten if module is flatten else compiler._compile
    with pytest.raises(UsageError, match="limit of 50 characters"):
        write(both({"enum": ["a" * 30]}), close_objects=True)


def test_alternatives_that_double_are_not_written_out(monkeypatch):
    monkeypatch.setattr(normaliser, "STEPS", Limit(1000, "steps", ""))
    with pytest.raises(UsageError, match="steps of merging"):
        compiler._compile(definitions(60, lambda inner: {"anyOf": [inner, dict(inner)]}), close_objects=True)


@pytest.mark.parametrize("dialect", [None, "vllm"])
def test_a_common_multiple_is_limited_too(dialect):
    with pytest.raises(UsageError, match="1,000 digits"):
        check_schema({"allOf": [{"multipleOf": 10**900 + number} for number in range(9)]}, dialect=dialect)


def test_a_long_tuple_is_not_written_once_for_each_length():
    schema = {"type": "array", "prefixItems": [{"const": number} for number in range(70)], "items": False}
    assert check_schema(schema, dialect="llamacpp").unenforced == ["prefixItems"]


def test_a_choice_is_written_without_parsing_it():
    options = ["a b", "a.b", 'é"\\', "x\n\0y", "[^-]", "\U0001f44d\u200b"]
    pattern, grammar = body("sglang", Choice(options))["regex"], body("llamacpp", Choice(options))["grammar"]
    for text in [*options, "a", "axb", "x\n", "^"]:
        assert bool(re.fullmatch(pattern, text)) == matches(parse(grammar), text) == (text in options)
    assert "\0" not in pattern + grammar


def test_a_choice_takes_only_text():
    with pytest.raises(UsageError, match="lone surrogate"):
        Choice(["a", "\ud800"])


def test_a_wide_range_has_the_cases_of_its_characters():
    wide = syntax._other_cases(0x100, 0x2000, re.IGNORECASE)
    assert wide == [one for code in range(0x100, 0x2001) for one in syntax._other_cases(code, code, re.I)]


class TestFoundByFuzzing:
    def test_a_pattern_on_which_a_possessive_group_failed(self):
        assert body("vllm", Regex("[ab][^a]"))["structured_outputs"] == {"regex": "[ab][^a]"}

    def test_nested_counts_whose_translation_doubles(self):
        assert not portable_regex("(" * 70 + "[[:upper:]]" + "){0,2}" * 70).exact

    def test_bounds_too_far_apart_for_a_float(self):
        schema = {"type": "number", "minimum": 0.5, "maximum": 10**400}
        assert check_schema(schema, dialect="vllm").unenforced == ["maximum", "minimum"]

    def test_a_tool_whose_reference_hides_its_type(self):
        schema = {"$schema": DRAFT.format(7), "$ref": "#/$defs/a", "$defs": {"a": {"minLength": 1}}}
        [tool] = body("vllm", tools=[{"function": {"name": "f", "parameters": schema}}])["tools"]
        assert tool["function"]["parameters"]["type"] == "object"

    @pytest.mark.parametrize("dialect", [None, "vllm", "openai"])
    @pytest.mark.parametrize(("draft", "keyword"), [(3, "allOf"), (3, "anyOf"), (3, "oneOf"), (4, "$ref")])
    def test_a_keyword_that_an_old_draft_does_not_check(self, draft, keyword, dialect):
        schema = {"$schema": DRAFT.format(draft), "type": "null", keyword: 1}
        assert keyword not in check_schema(schema, dialect=dialect).unenforced
