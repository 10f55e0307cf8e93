"""Against the validator, a schema's grammar admits nothing invalid unless `unenforced` says so."""

import json
import random

import llguidance
import pytest

from hfclient import UsageError, check_schema
from hfclient.structured.formats import ConstraintViolation, resolve_format
from hfclient.structured.grammar.compiler import compile_schema

BYTES = llguidance.LLTokenizer("byte")
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 10, 2.5, -0.5, "", "a", "b", "ab", "ba", "abc", 'q"\n', "é1"]
KEYS = ["a", "b", "c", "ab"]


def matcher_for(schema, **options):
    grammar = compile_schema(schema, **options)
    matcher = llguidance.LLMatcher(BYTES, grammar.lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, grammar.unenforced


def admits(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def is_valid(schema, text):
    try:
        resolve_format(schema).parse(text)
    except ConstraintViolation:
        return False
    return True


def random_value(rng, depth=2):
    roll = rng.random()
    if depth and roll < 0.3:
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    if depth and roll < 0.45:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return rng.choice(SCALARS)


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    plain = {
        "type": lambda: rng.choice(["string", "integer", "number", "object", "array", ["string", "null"]]),
        "enum": lambda: [random_value(rng, 1) for _ in range(4)],
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]+$", r"\d", "^(?!ab)"]),
        "required": lambda: rng.sample(KEYS, 1),
        "multipleOf": lambda: rng.choice([2, 0.5]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": ["b"]},
        **dict.fromkeys(
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], lambda: rng.randint(-1, 3)
        ),
        **{
            side + noun: lambda: rng.randrange(3)
            for side in ("min", "max")
            for noun in ("Length", "Items", "Properties")
        },
    }
    nested = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(
            ["not", "if", "then", "else", "items", "additionalProperties", "propertyNames"], inner
        ),
        "properties": lambda: {key: inner() for key in rng.sample(KEYS, 2)},
        "patternProperties": lambda: {"^a": inner(), "b$": inner()},
    }
    makers = plain | nested if depth else plain
    return {keyword: makers[keyword]() for keyword in rng.sample(sorted(makers), rng.randint(1, 3))}


def has_one_key_order(value):
    """The grammar fixes the order of keys, so only such values must be admitted exactly as serialised."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return not (isinstance(value, dict) and len(value) > 1) and all(map(has_one_key_order, items))


@pytest.mark.parametrize("seed", range(8))
def test_random_schemas_agree_with_the_validator(seed):
    rng, exact = random.Random(seed), 0
    for _ in range(40):
        schema = {"$comment": "", **random_schema(rng)}
        values = [random_value(rng) for _ in range(40)]
        try:
            matcher, unenforced = matcher_for(schema, close_objects=False)
        except UsageError as error:
            if "No value can satisfy" not in str(error):
                raise
            matcher, unenforced = None, []
        if not unenforced:
            exact += 1
        for value in values:
            text = json.dumps(value, ensure_ascii=False)
            admitted = matcher is not None and admits(matcher, text)
            if is_valid(schema, text):
                assert admitted or not has_one_key_order(value), (schema, text)
            else:
                assert not admitted or unenforced, (schema, text)
    assert exact >= 15


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
        (
            {"type": "number", "exclusiveMaximum": 1},
            ["0.999", "-5e10"],
            ["1", "0.99999999999999999", "-1e999"],
        ),
        ({"type": "integer", "minimum": 17, "maximum": 230}, ["17", "99", "230"], ["16", "231", "020"]),
        ({"type": "number", "multipleOf": 0.01}, ["19.99"], ["19.999"]),
        ({"pattern": r"^(?=.*\d)(?!admin)\w+$"}, ['"bob1"'], ['"bob"', '"admin1"']),
        ({"oneOf": [{"type": "integer"}, {"type": "integer", "minimum": 2}]}, ["1"], ["3", "1.5"]),
        ({"type": "string", "not": {"enum": ["no"]}}, ['"n"', '"not"'], ['"no"']),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, ['{"a": 1}'], ['{"ab": 1}']),
        (
            {"properties": {"a": {}, "b": {}}, "dependencies": {"a": ["b"]}},
            ["{}", '{"b": 1}', '{"a": 1, "b": 1}'],
            ['{"a": 1}', '{"b": 1, "b": 1}'],
        ),
        (
            {"properties": {"a": {}, "b": {}, "c": {}}, "required": ["b", "c"]},
            ['{"a": 1, "b": 1, "c": 1}', '{"b": 1, "c": 1, "a": 1}'],
            ['{"c": 1, "b": 1}', '{"b": 1, "c": 1, "invented": 1}', '{"b":1,"c":1}'],
        ),
    ],
)
def test_what_is_enforced_in_full(schema, good, bad):
    matcher, unenforced = matcher_for(schema)
    assert unenforced == []
    assert [text for text in good + bad if admits(matcher, text)] == good


def chain(length, link):
    links = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def nest(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def with_patterns(number):
    return {"type": "object", "patternProperties": {f"^{letter}": {"const": number} for letter in "abcdef"}}


def requiring(inner):
    return {"type": "object", "properties": {"x": inner}, "required": ["x"]}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (requiring({"type": "integer", "minimum": 3, "maximum": 2}), "No value.*#/properties/x"),
        (requiring({"type": "string", "pattern": "^a$", "minLength": 2}), "No value.*#/properties/x"),
        (requiring({"$ref": "#"}), "contain itself"),
        ({"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}, "leads back to itself"),
        (requiring({"$ref": "http://127.0.0.1:1/s.json"}), "#/properties/x"),
        (requiring({"$ref": "#/$defs/none"}), "#/properties/x"),
        (requiring({"type": "array", "minItems": 10**9}), "#/properties/x.*limit"),
        (nest(200), "128 levels"),
        (chain(600, lambda to: {"allOf": [to]}), "too deeply"),
        ({"anyOf": [requiring({"const": n}) for n in range(30_000)]}, "50,000 parts"),
        ({"properties": {f"{n}": with_patterns(n) for n in range(200)}}, "too costly.*#/properties/"),
    ],
    ids=range(11),
)
def test_an_unusable_schema_is_refused_with_its_place(schema, message):
    with pytest.raises(UsageError, match=message):
        check_schema(schema)


def test_a_constant_too_large_for_a_float():
    assert check_schema({"const": 10**400}).unenforced == []


def test_combinations_that_explode_are_left_to_validation():
    either = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]
    assert check_schema({"type": "object", "allOf": either}).unenforced == ["allOf"]


@pytest.mark.parametrize(
    ("dialect", "unenforced"),
    [
        (None, ["uniqueItems"]),
        *[(name, ["uniqueItems"]) for name in ("llamacpp", "ollama", "vllm", "sglang")],
        ("tgi", ["exclusiveMaximum", "exclusiveMinimum", "format", "minimum", "uniqueItems"]),
        *[(name, ["not", "strict", "uniqueItems"]) for name in ("openai", "router")],
    ],
)
def test_each_backend_has_its_own_report(dialect, unenforced):
    members = {
        "tags": {"type": "array", "uniqueItems": True},
        "mail": {"type": "string", "format": "email"},
        "age": {"type": "integer", "minimum": 0, "not": {"const": 13}},
    }
    assert check_schema({"type": "object", "properties": members}, dialect=dialect).unenforced == unenforced
    assert check_schema(list[int], dialect=dialect).unenforced == []


@pytest.mark.parametrize(
    ("schema", "dialect", "message"),
    [("{}", None, "not an instance"), (None, None, "takes"), (int, "x", "tgi")],
)
def test_check_schema_refuses_what_is_not_a_schema(schema, dialect, message):
    with pytest.raises(UsageError, match=message):
        check_schema(schema, dialect=dialect)


@pytest.mark.parametrize(
    ("draft", "schema", "good", "bad"),
    [
        (3, {"type": "object", "dependencies": {"a": "b"}}, '{"a": 1, "b": 2}', '{"a": 1}'),
        (4, {"type": "integer", "$ref": None}, "1", '"a"'),
        (4, {"type": "integer", "$ref": []}, "1", '"a"'),
    ],
)
def test_forms_that_only_an_old_draft_allows(draft, schema, good, bad):
    schema = schema | {"$schema": f"http://json-schema.org/draft-0{draft}/schema#"}
    matcher, _ = matcher_for(schema, close_objects=False)
    assert [admits(matcher, good), admits(matcher, bad)] == [True, False]
    assert [is_valid(schema, good), is_valid(schema, bad)] == [True, False]
