"""Dynamic references, cycles, and how references read in messages."""

import json
import re

import pytest

from hfclient import OutputInvalid, UsageError, check_schema
from hfclient.structured.formats import ConstraintViolation, resolve_format
from tests.support.fake import says

DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"


def accepts(schema, value):
    try:
        resolve_format(schema).parse(json.dumps(value))
    except ConstraintViolation:
        return False
    return True


def box(anchor="$dynamicAnchor"):
    """A generic list, whose item is anything unless an outer resource says otherwise."""
    return {"$id": "box", "items": {"$dynamicRef": "#item"}, "$defs": {"any": {anchor: "item"}}}


def box_of(kind):
    return {"$id": kind, "$ref": "box", "$defs": {"item": {"$dynamicAnchor": "item", "type": kind}}}


def boxes(anchor="$dynamicAnchor"):
    return {
        "$id": "https://example.test/root",
        "properties": {"words": {"$ref": "string"}, "counts": {"$ref": "integer"}, "rest": {"$ref": "box"}},
        "$defs": {"box": box(anchor), "words": box_of("string"), "counts": box_of("integer")},
    }


def test_a_dynamic_reference_depends_on_the_path_to_it():
    assert accepts(boxes(), {"words": ["a"], "counts": [1], "rest": [None]})
    assert not accepts(boxes(), {"words": [1]})
    assert not accepts(boxes(), {"counts": ["a"]})


def test_the_outermost_anchor_wins():
    schema = boxes()
    schema["$defs"]["item"] = {"$dynamicAnchor": "item", "type": "null"}
    assert accepts(schema, {"words": [None]})
    assert not accepts(schema, {"words": ["a"]})


def test_a_reference_to_a_plain_anchor_is_not_dynamic():
    assert accepts(boxes("$anchor"), {"words": [1]})


@pytest.mark.parametrize(
    ("draft", "anchor", "reference"),
    [
        ({}, {"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
        ({"$schema": DRAFT_2019}, {"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
        ({}, {"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
    ],
)
def test_an_extension_reaches_every_level_of_a_tree(draft, anchor, reference):
    tree = {"$id": "tree", **anchor, "properties": {"name": {}, "kids": {"items": reference}}}
    strict = {"$id": "https://example.test/strict", "$ref": "tree", "unevaluatedProperties": False}
    schema = {**draft, **strict, "$defs": {"tree": tree}}
    misspelt = {"kids": [{"nmae": "a"}]}
    assert accepts(schema | anchor, {"kids": [{"name": "a"}]})
    assert not accepts(schema | anchor, misspelt)
    assert accepts(schema, misspelt)
    assert next(iter(reference)) in check_schema(schema | anchor).unenforced


@pytest.mark.all_modes
def test_a_call_validates_by_the_dynamic_target(client, server):
    server.script(says('{"words": [1]}'))
    with pytest.raises(OutputInvalid, match="words.0"):
        client.chat("Hi", response_format=boxes())


def test_an_old_draft_hides_the_id_beside_a_reference():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": "https://example.test/a/",
        "items": {"$id": "https://example.test/b/", "$ref": "leaf"},
        "definitions": {"a": {"$id": "leaf", "const": "a"}, "b": {"$id": "../b/leaf", "const": "b"}},
    }
    assert (accepts(schema, ["a"]), accepts(schema, ["b"])) == (True, False)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"not": {"$ref": "#"}}, "#/not leads back"),
        ({"allOf": [{"$ref": "#"}]}, "leads back"),
        ({"anyOf": [{"type": "null"}, {"$ref": "#"}]}, "leads back"),
        ({"if": {"$ref": "#"}, "then": True}, "leads back"),
        ({"dependentSchemas": {"a": {"$ref": "#"}}}, "leads back"),
        ({"items": {"oneOf": [{"$ref": "#/items"}]}}, "#/items/oneOf/0 leads back"),
        ({"$dynamicAnchor": "a", "$dynamicRef": "#a"}, "leads back"),
        ({"$recursiveRef": "#"}, "leads back"),
        ({"items": {"$dynamicRef": "#missing"}}, "does not define"),
        ({"items": {"$dynamicRef": "https://example.test/s#a"}}, "never fetched"),
        ({"items": {"$recursiveRef": 1}}, "not a string"),
    ],
)
def test_a_reference_that_describes_no_value_is_refused(schema, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        resolve_format(schema)


def test_a_cycle_that_nothing_uses_does_no_harm():
    assert accepts({"type": "null", "$defs": {"a": {"not": {"$ref": "#/$defs/a"}}}}, None)


def test_an_answer_too_deep_for_the_stack_is_invalid():
    """The stack may run out in Python or in Rust, depending on where it began."""
    form = resolve_format({"items": {"not": {"not": {"$ref": "#"}}}})

    def parse_at(depth):
        return parse_at(depth - 1) if depth else form.parse("[" * 400 + "]" * 400)

    for depth in range(16):
        with pytest.raises(ConstraintViolation, match="Invalid JSON"):
            parse_at(depth)


@pytest.mark.parametrize("rule", [{"not": {"$ref": "#/$defs/n"}}, {"oneOf": [{"$ref": "#/$defs/n"}, {}]}])
def test_a_message_shows_a_reference_as_it_was_written(rule):
    with pytest.raises(ConstraintViolation) as caught:
        resolve_format({**rule, "$defs": {"n": {"type": "integer"}}}).parse("1")
    assert "{'$ref': '#/$defs/n'}" in str(caught.value)
