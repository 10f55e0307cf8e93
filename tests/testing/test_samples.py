"""Made-up replies fit their constraint, as judged by `jsonschema`, Pydantic and `re`."""

import datetime
import decimal
import enum
import gzip
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from hfclient import Grammar, OutputInvalid, Regex, UsageError
from hfclient.structured.formats import resolve_format
from hfclient.testing import FakeEndpoint
from hfclient.testing.fake.samples import sample
from hfclient.types.constraints import JsonSchema
from tests.support.parts import ROOT


class Cat(BaseModel):
    kind: Literal["cat"]
    friend: "Cat | None"


class Dog(BaseModel):
    kind: Literal["dog"]


class Picky(BaseModel):
    iban: str = Field(examples=["NO9386011117947"])

    @pydantic.field_validator("iban")
    @classmethod
    def is_norwegian(cls, value):
        assert value.startswith("NO")
        return value


TYPES = [
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, bytes),
    *(pydantic.AwareDatetime, pydantic.NaiveDatetime, pydantic.UUID4, pydantic.UUID1, pydantic.HttpUrl),
    *(
        pydantic.AnyUrl,
        pydantic.IPvAnyAddress,
        ipaddress.IPv6Address,
        ipaddress.IPv4Network,
        pydantic.NegativeInt,
    ),
    *(Cat, Picky, Any, None | int, dict[str, int], tuple[int, str], enum.Enum("Size", "S M")),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[dict[Literal["a", "b"], int], Field(min_length=2)],
    Annotated[dict[int, str], Field(min_length=2)],
    Annotated[set[int], Field(min_length=30)],
    Annotated[frozenset[str], Field(min_length=30)],
    Annotated[float, Field(gt=0, lt=1e-6)],
    Annotated[int, Field(gt=100, multiple_of=7)],
    Annotated[decimal.Decimal, Field(max_digits=4, decimal_places=2, gt=3)],
    Annotated[str, Field(min_length=300)],
    Annotated[str, Field(max_length=2)],
    Annotated[str, Field(min_length=12, max_length=12, pattern=r"^[A-Z]+-\d+$")],
]


@pytest.mark.parametrize("kind", TYPES, ids=range(len(TYPES)))
def test_pydantic_types(kind):
    pydantic.TypeAdapter(kind).validate_json(sample(resolve_format(kind).constraint))


@pytest.mark.parametrize("dialect", ["openai", "llamacpp", "vllm"])
@pytest.mark.parametrize("kind", TYPES, ids=range(len(TYPES)))
def test_through_a_client_a_reply_fits_all_that_the_server_enforces(kind, dialect):
    assert_valid_or_unenforced(FakeEndpoint(dialect).client("m"), kind)


@pytest.mark.parametrize("dialect", ["openai", "tgi", "llamacpp", "vllm"])
def test_a_format_that_only_the_description_tells_of(dialect):
    kinds = pydantic.HttpUrl, pydantic.UUID4, pydantic.NaiveDatetime, pydantic.IPvAnyAddress
    assert FakeEndpoint(dialect).client().chat("Hi", response_format=tuple[kinds]).meta.validated


def assert_valid_or_unenforced(client, form):
    try:
        meta = client.chat("Hi", response_format=form).meta
    except OutputInvalid as error:
        meta = error.result.meta
    assert meta.validated or meta.unenforced


def sampled(schema):
    return json.loads(sample(JsonSchema(schema, "answer")))


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "contains": {"const": 7}, "minContains": 2, "items": {"type": "integer"}},
        {"type": "integer", "not": {"enum": [0, 1, 2]}, "minimum": 0},
        {"type": "integer", "not": {"multipleOf": 2}, "minimum": 10},
        {"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 5}]},
        {"type": "object", "minProperties": 2, "propertyNames": {"pattern": "^x[0-9]$"}},
        {
            "type": "object",
            "minProperties": 1,
            "patternProperties": {"^id_": {}},
            "additionalProperties": False,
        },
        {"required": ["a"], "type": "object", "dependentRequired": {"a": ["b"]}},
        {"type": "object", "required": ["a"], "if": {"required": ["a"]}, "then": {"required": ["b"]}},
        {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}], "minLength": 5},
        {"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d)(?=.*[!@#])\S{8,}$"},
        {"type": "string", "pattern": "^[\u4e00-\u9fff]{2}$"},
        {"anyOf": [{"type": "array", "minItems": 1, "items": {"$ref": "#"}}, {"const": {"end": [None]}}]},
        {"type": "number", "multipleOf": 0.25, "exclusiveMinimum": -1, "exclusiveMaximum": -0.5},
    ],
)
def test_schemas(schema):
    jsonschema.validate(sampled(schema), schema)


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {}},
        {"type": "object", "required": ["next"], "properties": {"next": {"$ref": "#"}}},
        {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3},
        {"type": "array", "minItems": 10**9},
        {"type": "string", "minLength": 10**9},
        {"type": "string", "pattern": "^a{999999999}$"},
    ],
)
def test_no_value_or_none_of_a_sane_size(schema):
    with pytest.raises(UsageError, match="script"):
        sampled(schema)


def test_real_schemas():
    path = ROOT.parent / "shared" / "workloads" / "maskbench-sample.jsonl.gz"
    if not path.exists():
        pytest.skip("the sample of real schemas is not in ../shared/workloads")
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        cases = [case for case in map(json.loads, lines) if any(test["valid"] for test in case["tests"])]
    for case in random.Random(0).sample(cases, 60):
        assert_valid_or_unenforced(FakeEndpoint("vllm").client(), case["schema"])


def random_pattern(rng, depth=0):
    atoms = ["a", r"\.", r"\d", r"\W", "[^a-y]", "[é-ü]", ".", "高", r"\s"]
    parts = []
    for _ in range(rng.randint(1, 3)):
        atom = rng.choice(atoms)
        if depth < 2 and rng.random() < 0.4:
            atom = f"({'|'.join(random_pattern(rng, depth + 1) for _ in range(rng.randint(1, 2)))})"
        parts.append(atom + rng.choice(["", "", "?", "*", "+", "{2}", "{1,3}?"]))
    return "".join(parts)


def test_random_patterns_directly_and_as_llama_cpps_grammars():
    rng = random.Random(0)
    with FakeEndpoint("llamacpp") as fake, fake.client(base_url=fake.url) as client:
        for pattern in [random_pattern(rng) for _ in range(40)]:
            assert re.fullmatch(pattern, sample(Regex(pattern)))
            assert re.fullmatch(pattern, client.text_generation("Hi", response_format=Regex(pattern)).text)


@pytest.mark.parametrize(
    "pattern", [r"(\w{2})-\1", r"(?!a)\w+", r"(?i)^ID\b.\d$", r"(a)?(?(1)b|c)", r"\w+(?<=\d)", ""]
)
def test_patterns_beyond_grammars(pattern):
    assert re.fullmatch(pattern, sample(Regex(pattern)))


def test_samples_keep_the_values_that_users_tests_rely_on():
    assert sampled(Cat.model_json_schema()) == {"kind": "cat", "friend": {"kind": "cat", "friend": None}}
    unique = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True, "minItems": 3}
    assert sampled(unique) == [1, 82, 48]
    assert sample(Regex(r"(?=.*[A-Z])(?=.*\d)\w{6}")) == "4oZ9fU"


def test_a_recursive_grammar():
    source = 'root ::= "(" sum ")\\n"\nsum ::= sum "+" sum | ("\\u00e9" | "ee") [^a-z]{2,} "!"?  # a comment'
    assert sample(Grammar(source)) == "(é11)\n"
