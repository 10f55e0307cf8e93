"""The checking of schemas, and validation, against plain jsonschema."""

import contextlib
import json

import jsonschema
from hypothesis import given
from hypothesis import strategies as st

from hfclient import UsageError
from hfclient.structured.formats import ConstraintViolation, resolve_format

NAMES = st.sampled_from(["a", "b", "ab", "c"])
SCALARS = st.sampled_from([None, True, False, 0, 1, 1.0, 2, -1, 2.5, 10**20, 1e20, "", "a", "ab", "1", "{}"])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = st.sampled_from(["^a", "b$", "^(a|b)+$", "c"])
COUNTS = st.integers(0, 3)
ASSERTIONS = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
    "enum": st.lists(VALUES, min_size=1, max_size=3),
    "const": VALUES,
    "pattern": PATTERNS,
    "required": st.lists(NAMES, min_size=1, max_size=2, unique=True),
    "dependentRequired": st.dictionaries(NAMES, st.lists(NAMES, max_size=1), max_size=2),
    "uniqueItems": st.booleans(),
    "multipleOf": st.sampled_from([2, 5]),
    "$ref": st.sampled_from(["#", "#/definitions/a", "#/definitions/b"]),
    **dict.fromkeys(["minimum", "maximum", "minLength", "maxItems", "minProperties"], COUNTS),
    **dict.fromkeys(["minContains", "maxContains"], COUNTS),
}
ONE = ["not", "if", "then", "else", "items", "contains", "additionalProperties", "propertyNames"]
DRAFTS = [getattr(jsonschema, f"Draft{number}Validator") for number in (202012, 202012, 202012, 7, 6, 4)]


def objects(keywords):
    pairs = st.sampled_from(sorted(keywords)).flatmap(lambda key: st.tuples(st.just(key), keywords[key]))
    return st.lists(pairs, max_size=4).map(dict)


def schemas(depth):
    if not depth:
        return objects(ASSERTIONS)
    inner = st.one_of(schemas(depth - 1), schemas(0), st.booleans())
    return objects(
        ASSERTIONS
        | dict.fromkeys([*ONE, "unevaluatedProperties", "unevaluatedItems"], inner)
        | dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], st.lists(inner, min_size=1, max_size=3))
        | dict.fromkeys(["properties", "dependentSchemas"], st.dictionaries(NAMES, inner, max_size=3))
        | {"patternProperties": st.dictionaries(PATTERNS, inner, max_size=2)}
    )


def is_valid(form, value):
    try:
        form.parse(json.dumps(value))
    except ConstraintViolation:
        return False
    return True


def unique_items(validator, is_wanted, value, schema):
    """jsonschema's own sorts the items, and so misses the pair in `[[1], [true], [1]]`."""
    if is_wanted and isinstance(value, list):
        for at, item in enumerate(value):
            yield from validator.descend(item, {"not": {"enum": value[:at]}})


@given(st.sampled_from(DRAFTS), schemas(2), schemas(1), schemas(1), st.lists(VALUES, min_size=3, max_size=8))
def test_a_value_is_valid_if_jsonschema_says_so(draft, root, first, second, values):
    schema = root | {"definitions": {"a": first, "b": second}}
    is_schema = draft(draft.META_SCHEMA).is_valid(schema)
    try:
        form = resolve_format(schema | {"$schema": draft.META_SCHEMA["$schema"]})
    except UsageError as error:
        # Before 2020, the keywords of later drafts are checked too.
        is_expected = not is_schema or "leads back" in str(error) or draft is not DRAFTS[0]
        assert is_expected, error  # noqa: PT017
        return
    assert is_schema
    oracle = jsonschema.validators.extend(draft, {"uniqueItems": unique_items})(schema)
    for value in values:
        assert is_valid(form, value) == oracle.is_valid(value), value


KEYWORDS = st.sampled_from(
    [
        *ASSERTIONS,
        *ONE,
        *("allOf", "oneOf", "properties", "patternProperties", "dependencies", "dependentSchemas", "$defs"),
        *("additionalItems", "prefixItems", "unevaluatedItems", "exclusiveMinimum", "format", "extends"),
        *("$id", "id", "$anchor", "$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
        *("disallow", "divisibleBy", "a", "("),
    ]
)
WORDS = st.sampled_from(
    ["#", "#/$defs/a", "#/not", "#/enum/0", "#a", "a", "(", "//[", "object", "regex", "any"]
)
JUNK = st.recursive(
    SCALARS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=3),
    max_leaves=8,
)
ALL_DRAFTS = [*DRAFTS[2:], jsonschema.Draft201909Validator, jsonschema.Draft3Validator]


@given(st.sampled_from(ALL_DRAFTS), st.dictionaries(KEYWORDS, JUNK, max_size=3), st.lists(VALUES, min_size=4))
def test_any_dict_is_refused_or_can_validate(draft, schema, values):
    with contextlib.suppress(UsageError):
        form = resolve_format(schema | {"$schema": draft.META_SCHEMA["$schema"]})
        for value in values:
            if is_valid(form, value):
                assert form.parse(json.dumps(value)) == value
