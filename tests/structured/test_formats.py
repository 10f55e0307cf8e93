import json
import re
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from hfclient import Choice, Grammar, Regex, UsageError
from hfclient.errors import summary
from hfclient.structured.formats import ConstraintViolation, resolve_format
from hfclient.structured.grammar.gbnf import normalise
from hfclient.structured.schema.closing import arguments_schema
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport, relax
from hfclient.structured.schema.traversal import wrap_in_object
from tests.support.fake import says
from tests.support.parts import Person, Say

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
SUPPORT = SchemaSupport(lacks=BEYOND_GRAMMARS, formats=frozenset({"date"}))


@pytest.mark.parametrize(
    "wrapper",
    [
        SCHEMA,
        {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
        {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}},
        {"type": "json", "value": SCHEMA},
        {"name": "x", "strict": True, "schema": SCHEMA},
        {"type": "json_object", "json_schema": {"schema": SCHEMA}},
        {"type": "json_object", "value": SCHEMA},
    ],
)
def test_wrappers(wrapper):
    assert resolve_format(wrapper).constraint.schema == SCHEMA


def test_other_wrappers():
    assert resolve_format({"type": "text"}) is None
    assert resolve_format({"type": "regex", "value": "a+"}).constraint == Regex("a+")
    assert resolve_format({"type": "json_object"}).parse('{"x": 1}') == {"x": 1}
    assert resolve_format(re.compile("a", re.IGNORECASE)).parse("A") == "A"


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (Regex("a+"), "aab"),
        (Regex("a+$"), "aa\n"),
        (Choice(["yes", "no"]), "yes."),
        (SCHEMA, '{"a": "1"}'),
        (SCHEMA, '{"a": 1} and more'),
        ({"type": "number"}, "NaN"),
        ({"type": "string", "format": "date"}, '"2023-02-29"'),
        ({}, "[" * 100_000),
        (Person, ""),
        (float, "NaN"),
        ({"multipleOf": 0.5}, "1e999"),
        ({"multipleOf": 0.01}, "19.999"),
        *[({"format": name}, '"no way"') for name in ("date-time", "time", "duration", "hostname", "uri")],
        ({"format": "date-time"}, '"2023-02-29T10:00:00Z"'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_rejections(form, text):
    with pytest.raises(ConstraintViolation):
        resolve_format(form).parse(text)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"multipleOf": 0.01}, 19.99),
        ({"format": "date-time"}, "2024-02-29T10:00:00.5+01:00"),
        ({"format": "duration"}, "P1DT2H"),
        ({"format": "hostname"}, "a-1.example.test"),
        ({"format": "uri"}, "https://example.test/a%20b?c=d"),
    ],
)
def test_acceptances(schema, value):
    assert resolve_format(schema).parse(json.dumps(value)) == value


@pytest.mark.parametrize(
    "layout",
    ["```json\n%s\n```\nEnjoy!", "Hm.</think>%s", "```%s```", "<think>```?</think>\n\n```\n%s\n```\n"],
)
def test_reasoning_and_fences_are_removed_only_around_the_json(layout):
    assert resolve_format(Person).parse(layout % '{"name": "```a``` ", "age": 1}').name == "```a``` "


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Regex("("), "unterminated"),
        (lambda: Choice([]), "non-empty"),
        (lambda: Choice("yes"), "list"),
        (lambda: "json", "instance of str"),
        (lambda: Person(name="a", age=1), "instance of Person"),
        (lambda: Say, "instance of the guide"),
        (lambda: type("Plain", (), {}), "no JSON schema"),
        (lambda: {"type": "json_schema"}, "holds no schema"),
        (lambda: {"properties": {"a": {"type": "not-a-type"}}}, "#/properties/a/type"),
        (lambda: {"enum": [{1, 2}]}, "not JSON"),
        (lambda: {"items": {"$ref": "https://example.test/s.json"}}, "never fetched"),
        (lambda: {"items": {"$ref": "#/$defs/missing"}}, "does not define"),
        (lambda: {"$ref": "#"}, "itself"),
        (lambda: {"name": "string", "age": "integer"}, "no JSON Schema keyword"),
        (lambda: {"$schema": 5}, "$schema"),
        (lambda: {"$ref": "#/parts/a", "parts": {"a": {"type": "x"}}}, "#/parts/a/type"),
        (lambda: nested, "instance of function"),
        (lambda: Grammar(" "), "text of"),
        (lambda: Grammar('root ::= "a'), "line 1"),
        (lambda: Grammar("root ::= a\na ::= [\\d]"), "line 2"),
        (lambda: Grammar('root ::= ("a"'), "never closed"),
        (lambda: Grammar("root ::= word"), "does not define word"),
        (lambda: Grammar('top ::= "a"'), "does not define root"),
        (lambda: nested(5000), "128 levels"),
    ],
)
def test_a_bad_format_says_why(make, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        resolve_format(make())


def test_a_schema_at_the_nesting_limit_works():
    form = resolve_format(nested(127))
    assert relax(form.constraint.schema, SUPPORT) == (nested(127), [])


def test_the_cache_keeps_the_order_of_members():
    assert resolve_format(Literal["a", "b"]).constraint.schema["enum"] == ["a", "b"]
    assert resolve_format(Literal["b", "a"]).constraint.schema["enum"] == ["b", "a"]


class Node(BaseModel):
    title: str = Field(validation_alias="not")
    extra: dict[str, Any]
    kids: list[Annotated["Node", Field(description="child")]]


def test_rewriting_keeps_the_meaning_and_the_original():
    original = resolve_format(Node).constraint.schema
    relaxed, unenforced = relax(original, SUPPORT)
    assert (list(relaxed["properties"]), unenforced) == (["not", "extra", "kids"], [])
    assert original == Node.model_json_schema()
    leaf = {"not": "a", "extra": {"k": 1}, "kids": []}
    validator = jsonschema.Draft202012Validator(relaxed)
    assert validator.is_valid({**leaf, "kids": [leaf]})
    assert not validator.is_valid({**leaf, "kids": [{**leaf, "invented": 1}]})


def test_parts_of_a_combination_stay_open():
    parts = [{"$ref": "#/$defs/a"}, {"properties": {"b": {}}, "required": ["b"]}]
    relaxed, _ = relax({"allOf": parts, "$defs": {"a": SCHEMA}}, SUPPORT)
    assert jsonschema.Draft202012Validator(relaxed).is_valid({"a": 1, "b": 2})


def test_what_is_loosened_is_listed():
    branches = [{"type": "string", "format": "colour"}, {"minLength": 2}]
    relaxed, unenforced = relax({"uniqueItems": True, "items": {"oneOf": branches}}, SUPPORT)
    assert relaxed == {
        "items": {"anyOf": [{"type": "string", "description": "(Format: colour)"}, {"minLength": 2}]}
    }
    assert unenforced == ["format", "oneOf", "uniqueItems"]


def test_wrapping_moves_references_along():
    validator = jsonschema.Draft202012Validator(
        wrap_in_object({"type": "array", "items": {"$ref": "#"}}, "v")
    )
    assert validator.is_valid({"v": [[[]]]})
    assert not validator.is_valid({"v": [{"v": []}]})


def test_gbnf_gets_a_rule_to_a_line_and_distinct_names_without_underscores():
    source = 'root ::= a_b # why\n  | a-b{1,2}\n\na_b ::= "#_"\na-b ::= [_]'
    assert normalise(source) == 'root ::= a-u-b | a-b{1,2}\na-u-b ::= "#_"\na-b ::= [_]'


def test_a_non_finite_default_is_not_sent(client, server):
    class Range(BaseModel):
        low: float = 0
        high: float = float("inf")

    server.script(says('{"low": 1}'))
    assert client.chat("Hi", response_format=Range).parsed == Range(low=1)


def test_openais_envelope_is_never_taken_for_the_schema():
    def given(**more):
        return {"type": "json_schema", "json_schema": {"name": "a", "description": "d", **more}}

    assert resolve_format(given(title="t", schema={"const": 7})).constraint.schema == {"const": 7}
    assert resolve_format(given(type="integer")).constraint.schema["type"] == "integer"
    with pytest.raises(UsageError, match="holds no schema"):
        resolve_format(given(parameters={"const": 7}))


@pytest.mark.parametrize(
    ("target", "reference"),
    [
        ({"id": "#age", "type": "integer"}, "#age"),
        ({"$id": "#age", "type": "integer"}, "#age"),
        ({"id": "age.json", "type": "integer"}, "age.json"),
        ({"type": "integer"}, "#/definitions/age"),
    ],
)
def test_references_resolve_in_any_draft(target, reference):
    items = {"$id": "items.json", "$ref": reference} if "/" in reference else {"$ref": reference}
    form = resolve_format({"items": items, "definitions": {"age": target}})
    assert form.parse("[1]") == [1]
    with pytest.raises(ConstraintViolation):
        form.parse('["1"]')


@pytest.mark.parametrize(
    ("parameters", "additional"),
    [
        ({"properties": {}, "required": [], "description": "None."}, False),
        ({"properties": {}, "additionalProperties": True}, True),
        ({"properties": {}, "minProperties": 1}, None),
        ({}, None),
    ],
)
def test_a_tool_with_empty_properties_takes_no_arguments(parameters, additional):
    schema = arguments_schema(parameters)
    assert (schema["type"], schema.get("additionalProperties")) == ("object", additional)


def test_the_next_step_is_the_hint():
    with pytest.raises(UsageError) as caught:
        resolve_format(nested(200))
    assert summary(caught.value) == "The schema is over the limit of 128 levels of nested schemas."
    assert caught.value.hint == "Flatten it, or use $ref."
