"""The schema compiler, and the fitting of schemas to servers."""

import contextlib
import json

from hypothesis import given
from hypothesis import strategies as st

from hfclient import UsageError
from hfclient.structured.formats import resolve_format
from hfclient.structured.grammar.compiler import compile_schema
from tests.fuzz.constraints import encode_for_servers, lark_fault
from tests.fuzz.mutations import JSON

NAMES = st.sampled_from(["a", "b", "", "$ref", "title", 'é\n"', "a/b"])
NUMBERS = st.sampled_from(
    [0, 1, -1, 3, 0.5, -0.0, 1e-7, 5e-324, 1.5e300, 1e308, 2**63, 10**40, 10**400, -(10**400)]
)
COUNTS = st.sampled_from([0, 1, 2, 2.0, 5, 70, 1001, 10**7, 1e30, 10**400])
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PATTERNS = st.sampled_from(
    ["", "^a", "b$", "^(a|b)+$", "^(?!a)", r"(a)\1", "^a{3}$", r"[^\s\S]", '"', "(a*)*"]
)
VALUES = JSON | NUMBERS
ASSERTIONS = {
    "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
    "enum": st.lists(VALUES, max_size=3),
    "pattern": PATTERNS,
    "format": st.sampled_from(["date", "uuid", "time", "email", "unknown"]),
    "required": st.lists(NAMES, min_size=1, max_size=2, unique=True),
    "dependentRequired": st.dictionaries(NAMES, st.lists(NAMES, max_size=1), max_size=2),
    "uniqueItems": st.booleans(),
    "multipleOf": NUMBERS.filter(lambda number: number > 0),
    "$ref": st.sampled_from(["#", "#/$defs/a", "#/definitions/b", "#/$defs/a/not", "#anchor"]),
    "$id": st.sampled_from(["http://example.com/a", "b"]),
    "$anchor": st.just("anchor"),
    **dict.fromkeys(["const", "default", "title", "description", "discriminator"], VALUES),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], NUMBERS),
    **{end + noun: COUNTS for end in ("min", "max") for noun in ("Length", "Items", "Properties")},
}
ONE = ["not", "if", "then", "else", "items", "additionalItems", "additionalProperties", "propertyNames"]
LISTS = ["allOf", "anyOf", "oneOf", "prefixItems"]
DRAFTS = st.sampled_from(
    [{}, {}, *({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (3, 4, 7))]
)


def objects(keywords):
    pairs = st.sampled_from(sorted(keywords)).flatmap(lambda key: st.tuples(st.just(key), keywords[key]))
    typed = st.just({}) | TYPES.map(lambda name: {"type": name})
    return st.builds(dict.__or__, typed, st.lists(pairs, max_size=4).map(dict))


def schemas(depth):
    if not depth:
        return objects(ASSERTIONS)
    inner = st.one_of(schemas(depth - 1), schemas(0), st.booleans())
    return objects(
        ASSERTIONS
        | dict.fromkeys(ONE, inner)
        | dict.fromkeys(LISTS, st.lists(inner, min_size=1, max_size=3))
        | dict.fromkeys(["properties", "dependencies"], st.dictionaries(NAMES, inner, max_size=3))
        | {"patternProperties": st.dictionaries(PATTERNS, inner, max_size=2)}
    )


WELL_FORMED = st.builds(
    lambda root, a, b: root | {"$defs": {"a": a}, "definitions": {"b": b}}, schemas(2), schemas(1), schemas(0)
)
KEYWORDS = st.sampled_from([*ASSERTIONS, *ONE, *LISTS, "properties", "patternProperties", "$defs", "extends"])
JUNK = st.dictionaries(
    KEYWORDS,
    st.recursive(
        VALUES | TYPES,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=3),
        max_leaves=5,
    ),
    min_size=1,
    max_size=2,
)


@given(DRAFTS, st.one_of(WELL_FORMED, WELL_FORMED, JUNK))
def test_any_dict_is_refused_or_compiled_for_every_engine(draft, schema):
    try:
        form = resolve_format({"type": "json_schema", "json_schema": {"name": "a", "schema": draft | schema}})
    except UsageError:
        return
    given = json.dumps(form.constraint.schema)
    with contextlib.suppress(UsageError):
        assert lark_fault(compile_schema(form.constraint.schema).lark) is None
    encode_for_servers(form.constraint)
    if schema.get("type", "object") == "object":
        function = {"name": "f", "parameters": form.constraint.schema, "strict": True}
        encode_for_servers(tools=[{"type": "function", "function": function}])
    assert json.dumps(form.constraint.schema) == given
