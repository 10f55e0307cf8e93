"""Inputs on which `re`, jsonschema or Pydantic would run for hours. A test that fails here never ends."""

import json
import re
from typing import Annotated, Literal

import pydantic
import pytest

from hfclient import Grammar, Regex, UsageError, check_schema
from hfclient.structured.formats import ConstraintViolation, resolve_format
from hfclient.structured.grammar.gbnf import matching as gbnf_matching
from hfclient.structured.regex import matching
from hfclient.structured.schema import evaluation
from hfclient.structured.tools import ToolSet

NESTED, FAILS = "^(a+)+$", "a" * 60 + "!"
IRREGULAR = r"^(a+)+\1$"  # only `re` can match a back-reference


def faults(form, value):
    try:
        resolve_format(form).parse(value if isinstance(form, Regex) else json.dumps(value))
    except ConstraintViolation as error:
        return error.violations
    return []


def kinds(form, value):
    return [fault["type"] for fault in faults(form, value)]


@pytest.mark.parametrize(
    ("pattern", "bad", "good"),
    [
        (r".*,.*,.*,.*,.*,.*\.", "ab," * 300, "ab," * 300 + "."),
        (r"(\w+ ?)+\.", "some words " * 200, "some words " * 200 + "."),
        (r"(?!x)(a|aa)+b{e}", "a" * 500, "a" * 500 + "b{e}"),
        (r"(a+)+b|(c{1,9999}){1,9999}|a*", FAILS, "a" * 60),
        (r"(\w{1,50} ?){1,500}", "word " * 30 + "!", "word " * 500),
        (r"\s*\s*\s*\s*x", " " * 5000, " " * 200_000 + "x"),
    ],
    ids=range(6),
)
def test_a_pattern_that_backtracks_gets_its_true_verdict(pattern, bad, good):
    assert faults(Regex(pattern), good) == []
    assert "does not match" in faults(Regex(pattern), bad)[0]["msg"]


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"not": {"pattern": NESTED}}, FAILS, []),
        ({"items": {"not": {"pattern": NESTED}}}, [FAILS] * 200, []),
        ({"propertyNames": {"pattern": NESTED}}, {FAILS: 1}, ["pattern"]),
        ({"patternProperties": {NESTED: False}}, {FAILS: 1}, []),
        (
            {"patternProperties": {NESTED: {}}, "additionalProperties": False},
            {FAILS: 1},
            ["additionalProperties"],
        ),
        (
            {"patternProperties": {NESTED: {}}, "unevaluatedProperties": False},
            {FAILS: 1},
            ["unevaluatedProperties"],
        ),
        ({"format": "uri"}, "data:," + "a%20" * 500, []),
        ({"format": "uri"}, "data:," + "a%20" * 500 + " ", ["format"]),
    ],
    ids=range(8),
)
def test_every_pattern_in_a_schema_is_bounded(schema, value, expected):
    assert kinds(schema, value) == expected


def test_an_enum_is_filtered_by_a_pattern_that_backtracks():
    assert check_schema({"enum": [FAILS, "aa"], "pattern": NESTED}).unenforced == []
    with pytest.raises(UsageError, match="No value can satisfy"):
        check_schema({"enum": [FAILS], "pattern": NESTED})


@pytest.fixture
def little_time(monkeypatch):
    monkeypatch.setattr(matching, "TIMEOUT", 0.2)
    monkeypatch.setattr(matching, "_SECONDS_PER_CHARACTER", 0)


def test_an_answer_that_cannot_be_checked_is_invalid(little_time):
    """Once for all its strings, and although a mismatch would have made it valid."""
    schema = {"items": {"not": {"pattern": IRREGULAR}}}
    assert kinds(schema, ["a!"]) == []
    (fault,) = faults(schema, [FAILS] * 10_000)
    assert "could not be matched" in fault["msg"]


def test_a_union_of_types_does_not_pass_over_a_pattern_that_cannot_be_checked(little_time):
    kind = list[Annotated[str, pydantic.Field(pattern=IRREGULAR)] | str]
    (fault,) = faults(kind, [FAILS] * 10_000)
    assert "could not be matched" in fault["msg"]


def test_a_types_python_pattern_is_bounded_and_means_what_it_did():
    text = Annotated[
        str, pydantic.StringConstraints(pattern=re.compile(NESTED, re.I), to_upper=True, max_length=70)
    ]
    assert resolve_format(text).parse('"aA"') == "AA"
    assert kinds(text, FAILS) == ["string_pattern_mismatch"]
    assert kinds(text, "a" * 71) == ["string_too_long"]


class Sum(pydantic.BaseModel):
    left: "Sum | Product | int"
    operator: Literal["+"]


class Product(pydantic.BaseModel):
    left: "Sum | Product | int"
    operator: Literal["*"]


def expression(depth, leaf=1):
    return {"left": expression(depth - 1, leaf), "operator": "*"} if depth else leaf


def test_a_recursive_union_of_types_is_bounded(little_time):
    assert isinstance(resolve_format(Sum | Product).parse(json.dumps(expression(3))).left, Product)
    assert {fault["loc"][:2] for fault in faults(Product, expression(1, "x"))} >= {("left", "int")}
    assert kinds(Product, expression(60)) == ["too_costly"]


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_recursive_alternatives_are_not_exponential(keyword):
    branches = [
        {"properties": {"left": {"$ref": "#"}, "operator": {"const": sign}}, "type": "object"}
        for sign in "+-/*"
    ]
    schema = {keyword: [*branches, {"type": "integer"}], "unevaluatedProperties": False}
    assert kinds(schema, expression(200)) == []
    assert kinds(schema, expression(200, "x"))[0] == keyword


def test_a_doubling_of_references_is_not_exponential():
    levels = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(60)}
    schema = {"$ref": "#/$defs/0", "$defs": levels | {"60": {"type": "integer"}}}
    assert kinds(schema, 1) == []
    assert kinds(schema, "1") == ["type"] * evaluation.MAX_VIOLATIONS


@pytest.mark.parametrize(
    ("items", "is_unique"),
    [
        ([1, 1.0], False),
        ([0, -0.0], False),
        ([1, True, "1", [1], [True], 0, False, None, "null"], True),
        ([[1], [True], [1]], False),
        ([{"a": [1], "b": 2}, {"b": 2.0, "a": [1]}], False),
        ([2**53 + 1, float(2**53)], True),
    ],
)
def test_items_are_compared_as_json(items, is_unique):
    assert kinds({"uniqueItems": True}, items) == ([] if is_unique else ["uniqueItems"])
    assert kinds({"enum": items[:-1]}, items[-1]) == (["enum"] if is_unique else [])


def test_a_large_answer_is_not_rejected_for_its_size():
    items = [{"id": at} for at in range(15_000)]
    assert kinds({"uniqueItems": True, "items": {"enum": items}}, items) == []


@pytest.mark.parametrize(
    "text", ["1e999999999", "9" * 100_000, "[" * 100_000, "[" * 300 + "]" * 300], ids=range(4)
)
def test_an_answer_beyond_the_parser_is_invalid_and_prints_nothing(text, capfd):
    with pytest.raises(ConstraintViolation, match="Invalid JSON"):
        resolve_format({"multipleOf": 1e-300, "items": {"$ref": "#"}}).parse(text)
    assert capfd.readouterr() == ("", "")


def chain(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length - 1)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length - 1): {"type": "integer"}}}


def doubled(wrap, value):
    for _ in range(60):
        value = wrap(value)
    return value


def test_a_long_chain_of_references_is_followed():
    assert (kinds(chain(1000), 1), kinds(chain(1000), "1")) == ([], ["type"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: chain(1001), "limit of 1,000 references"),
        (lambda: doubled(lambda one: {"anyOf": [one, one]}, {}), "over the limit"),
        (lambda: {"const": doubled(lambda one: [one] * 1000, 1)}, "limit of 1,000,000 JSON values"),
        (lambda: {"enum": ["a" * 10**6] * 10**4}, "limit of 10,000,000 characters"),
        (lambda: {"properties": {"a" * 10**6: {"anyOf": [{}] * 40_000}}}, "in the paths to its parts"),
    ],
)
def test_a_schema_past_a_limit_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        resolve_format(make())


def test_one_bad_schema_among_a_thousand_tools_is_found():
    tools = [
        {"name": f"t{at}", "parameters": {"properties": {f"a{at}": {"minimum": at}}}} for at in range(1000)
    ]
    with pytest.raises(UsageError, match="#/properties/z/minimum"):
        ToolSet([*tools, {"name": "z", "parameters": {"properties": {"z": {"minimum": "1"}}}}], None)


def test_an_ambiguous_grammar_is_bounded(monkeypatch):
    grammar = Grammar('root ::= root root | "a"')
    assert (gbnf_matching.accepts(grammar, "aaa"), gbnf_matching.accepts(grammar, "aab")) == (True, False)
    monkeypatch.setattr(gbnf_matching, "_MAX_SECONDS", 0.2)
    monkeypatch.setattr(gbnf_matching, "_SECONDS_PER_CHARACTER", 0)
    with pytest.raises(TimeoutError):
        gbnf_matching.accepts(grammar, "a" * 10_000)


def test_draft_3_keeps_its_own_keywords():
    schema = {
        "$schema": "http://json-schema.org/draft-03/schema#",
        "properties": {"a": {"required": True, "type": ["null", {"divisibleBy": 2}], "disallow": "string"}},
        "extends": {"$ref": "#/definitions/b"},
        "definitions": {"b": {"dependencies": {"b": "c"}}},
    }
    values = [{"a": 2}, {}, {"a": 3}, {"a": "x"}, {"a": 2, "b": 1}]
    assert [kinds(schema, one) for one in values] == [
        [],
        ["required"],
        ["type"],
        ["disallow"],
        ["dependencies"],
    ]
