"""Pydantic as people write it, under random weights: only what is listed as unenforced may be invalid."""

import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import random
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import llguidance
import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, Field, StringConstraints
from typing_extensions import TypedDict

from hfclient import Client, OutputInvalid, OutputTruncated, check_schema
from hfclient.structured.formats import resolve_format
from hfclient.structured.grammar.compiler import compile_schema


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 20


class Colour(enum.Enum):
    RED = "red"
    ODD = 'ro"sé'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    barks: bool
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    value: bool
    children: list["Tree"] = Field([], max_length=2)


class Aliased(BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", str_strip_whitespace=True, str_max_length=3)
    plain: bool = Field(alias="Plain Name")
    either: str = Field(validation_alias=AliasChoices("p", "q"), min_length=1)
    first: bool = Field(validation_alias=AliasPath("pair", 0))
    second: Size = Field(validation_alias=AliasPath("pair", 1, "size"))


class Point(NamedTuple):
    x: int
    y: float = 0


class Row(TypedDict, total=False):
    a: bool
    b: None


@dataclasses.dataclass
class Span:
    start: dt.date
    size: Size = Size.SMALL


def bounded(kind, **limits):
    return Annotated[kind, Field(**limits)]


KEYS = [
    *(str, int, float, bool, Size, Colour, uuid.UUID, dt.date, Decimal, Literal["a", "b"], int | bool),
    *(pydantic.PositiveInt, bounded(int, ge=-3, lt=4), bounded(str, pattern="^k[0-9]+$", max_length=3)),
]
ENFORCED = [
    *(bool, int, float, None, Any, Size, Colour, Literal[1, "x", None], Tree, Aliased, Point, Row, Span),
    *(dt.date, dt.time, dt.datetime, dt.timedelta, pydantic.NaiveDatetime, pydantic.AwareDatetime),
    *(uuid.UUID, pydantic.UUID4, ipaddress.IPv4Address, ipaddress.IPv6Address),
    *(pydantic.HttpUrl, pydantic.AnyUrl, pydantic.WebsocketUrl, pydantic.FileUrl),
    *(Decimal, bounded(Decimal, gt=0, le=5), bounded(Decimal, max_digits=5, decimal_places=2)),
    *(bounded(Decimal, max_digits=3), bounded(Decimal, max_digits=2, decimal_places=2)),
    *(bounded(Decimal, ge=1, max_digits=4, decimal_places=2), bounded(Decimal, gt=0, max_digits=3)),
    *(bounded(int, gt=-7, lt=300, multiple_of=7), bounded(float, gt=0, lt=1), bounded(int | float, ge=3)),
    *(bounded(str, min_length=2, max_length=4), bounded(str, pattern=r"^[A-Z]{2}-\d{3}$")),
    Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2)],
    Annotated[int, pydantic.AfterValidator(int), Field(ge=3)],
    bounded(Cat | Dog, discriminator="kind"),
    Annotated[str, pydantic.BeforeValidator(str), StringConstraints(pattern="^a+$")],
    Annotated[Decimal, pydantic.AfterValidator(abs), Field(max_digits=3, decimal_places=1)],
    Annotated[Decimal, pydantic.AfterValidator(Decimal), Field(gt=Decimal("0.5"))],
    *(bounded(Decimal | float, gt=0), bounded(str, pattern=re.compile("^a b$", re.I | re.X))),
    collections.OrderedDict[int, bool],
    dict[Literal[1, "b"], bool],
    *(dict[key, bool] for key in KEYS),
]
LISTED = {
    bounded(set[bool], min_length=2): ["uniqueItems"],
    bounded(dt.date, ge=dt.date(2020, 1, 1)): ["formatMinimum"],
    pydantic.PastDatetime: ["formatMaximum"],
    dict[bounded(int, ge=500), bool]: ["format"],
    bounded(dict[str, bool], min_length=2): ["minProperties"],
    complex: ["format"],
    pydantic.Json[int]: ["format"],
}


def random_text(matcher, rng):
    """A random text that the grammar admits. Punctuation is favoured, so that it ends."""
    text = bytearray()
    while len(text) < 400:
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        assert not matcher.is_error(), matcher.get_error()
        if matcher.is_accepting() and (not allowed or rng.random() < 0.2):
            return text.decode()
        favoured = [byte for byte in allowed if byte in b'"]},: .-/@0']
        text.append(rng.choice(favoured if favoured and rng.random() < 0.3 else allowed))
        matcher.consume_token(text[-1])
    return None


@pytest.mark.parametrize(
    "kind", [kind for kind in ENFORCED if kind is not None], ids=lambda kind: f"{kind!s:.60}"
)
def test_whatever_the_grammar_of_a_type_admits_is_valid(kind):
    form, rng = resolve_format(kind), random.Random(0)
    grammar = compile_schema(form.constraint.schema)
    assert grammar.unenforced == []
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar.lark, log_level=0)
    texts = list(filter(None, (random_text(matcher.deep_copy(), rng) for _ in range(40))))
    assert len(set(texts)) > 1
    for text in texts:
        pydantic.TypeAdapter(kind).validate_json(text)


@pytest.mark.parametrize(("kind", "unenforced"), LISTED.items(), ids=lambda kind: f"{kind!s:.40}")
def test_what_no_grammar_holds_is_listed(kind, unenforced):
    assert check_schema(kind).unenforced == unenforced


def either(value):
    return "b" if "b" in value else "a"


Overlapping = Annotated[
    Annotated[pydantic.create_model("A", a=int), pydantic.Tag("a")]
    | Annotated[pydantic.create_model("B", a=int, b=(int, 0)), pydantic.Tag("b")],
    pydantic.Discriminator(either),
]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (dt.datetime, '"2024-02-29T10:00:00"'),
        (dt.datetime, '"2024-02-29T10:00:00+02:00"'),
        (dt.time, '"10:30:00"'),
        (pydantic.HttpUrl, '"https://my-site.example.org:8080/a?b=c#d"'),
        (bounded(Decimal, gt=0, decimal_places=2), "19.99"),
        (Overlapping, '{"a": 1}'),
        (Annotated[pydantic.NaiveDatetime, pydantic.WithJsonSchema({"type": "string"})], '"x"'),
        (bounded(int, json_schema_extra={"discriminator": "x"}), "1"),
    ],
    ids=range(8),
)
def test_a_natural_answer_is_admitted(kind, text):
    grammar = compile_schema(resolve_format(kind).constraint.schema).lark
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    assert matcher.consume_tokens(list(text.encode()))
    assert matcher.is_accepting()


def random_type(rng, depth):
    def inner():
        return random_type(rng, depth - 1)

    makers = [
        lambda: bounded(list[inner()], max_length=2),
        lambda: tuple[inner(), inner()],
        lambda: bounded(dict[rng.choice(KEYS), inner()], max_length=1),
        lambda: bounded(frozenset[rng.choice(KEYS)], max_length=2),
        lambda: Annotated[inner(), None] | Annotated[inner(), None],
        lambda: random_model(rng, depth - 1),
    ]
    return rng.choice(makers)() if depth and rng.random() < 0.4 else rng.choice([*ENFORCED, *LISTED])


def random_model(rng, depth=2):
    fields = {
        f"f{number}": (
            random_type(rng, depth),
            Field(rng.choice([..., ..., None]), alias=rng.choice([None, f"näme {number}"])),
        )
        for number in range(rng.randint(1, 3))
    }
    return pydantic.create_model(f"Model{rng.randrange(10**9)}", **fields)


def test_random_models_under_random_weights(small_folder):
    rng = random.Random(1)
    models = [random_model(rng) for _ in range(40)]

    def outcome(model):
        listed = check_schema(model).unenforced
        try:
            result = client.text_generation("x", response_format=model, seed=1, temperature=1, max_tokens=200)
        except OutputTruncated:
            return "truncated"
        except OutputInvalid as error:
            if not listed or error.result.meta.unenforced != listed:
                raise
            return "invalid"
        assert isinstance(result.parsed, model)
        assert result.meta.unenforced == listed
        return "valid"

    with Client(small_folder, backend="local") as client, ThreadPoolExecutor(16) as pool:
        outcomes = list(pool.map(outcome, models))
    assert outcomes.count("valid") >= 15
