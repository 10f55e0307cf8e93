"""Python types as response formats: where Pydantic alone would be wrong, or raise an error of its own."""

import dataclasses
import datetime
import enum
import json
import pickle
import warnings
from collections.abc import Generator, Iterable
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, TypeAdapter, v1
from typing_extensions import TypedDict

from hfclient import OutputInvalid, UsageError, check_schema
from hfclient.structured.formats import ConstraintViolation, resolve_format
from hfclient.structured.schema.from_type import plain_schema
from tests.support.fake import says


def parse(kind, value):
    return resolve_format(kind).parse(json.dumps(value))


def first_violation(kind, value):
    with pytest.raises(ConstraintViolation) as caught:
        parse(kind, value)
    return caught.value.violations[0]["loc"], caught.value.violations[0]["type"]


def model(**fields):
    return pydantic.create_model("Model", **fields)


class Pet(BaseModel):
    legs: int


class Home(BaseModel):
    pets: Iterable[Pet]


class Findings(BaseModel):
    names: list[str] = []


class Kind(enum.Enum):
    BOOK = "book"
    FILM = "film"
    PAIR = (1, 2)
    DAY = datetime.date(2024, 2, 29)
    ONE = 1


MANY = [{"legs": 4}, {"legs": "many"}]
WRAPPED = {"Findings": {"names": ["Bo"]}}


@pytest.mark.all_modes
@pytest.mark.parametrize(("kind", "answer"), [(Iterable[Pet], MANY), (Findings, WRAPPED)])
def test_the_call_itself_raises(client, server, kind, answer):
    server.script(says(json.dumps(answer)))
    with pytest.raises(OutputInvalid):
        client.chat("Hi", response_format=kind)


@pytest.mark.parametrize(
    ("kind", "value", "violation"),
    [
        (Generator[Pet, None, None], MANY, ((1, "legs"), "int_parsing")),
        (list[Home], [{"pets": MANY}], ((0, "pets", 1, "legs"), "int_parsing")),
        (dict[str, Iterable[Iterable[int]]], {"a": [["x"]]}, (("a", 0, 0), "int_parsing")),
        (Annotated[Iterable[int], Field(max_length=1)], [1, 2], ((), "too_long")),
        (Iterable[str], {"a": 1}, ((), "list_type")),
        (TypeAdapter(Iterable[int], config=ConfigDict(strict=True)), ["1"], ((0,), "int_type")),
    ],
)
def test_an_iterable_is_validated_at_once(kind, value, violation):
    assert first_violation(kind, value) == violation


def test_an_iterable_can_be_read_dumped_and_pickled_again_and_again():
    home = parse(Home, {"pets": [{"legs": 4}]})
    with warnings.catch_warnings(action="error"):
        assert home.model_dump_json() == home.model_dump_json() == '{"pets":[{"legs":4}]}'
    assert list(home.pets) == list(home.pets) == [Pet(legs=4)]
    assert type(pickle.loads(pickle.dumps(home)).pets) is list
    assert next(parse(Generator[int, None, None], [7])) == 7


@dataclasses.dataclass
class Plain:
    names: tuple[str, ...] = ()


@pydantic.dataclasses.dataclass
class Checked:
    names: tuple[str, ...] = ()


class Partial(TypedDict, total=False):
    names: list[str]


class Initialised(Findings):
    def __init__(self, who=None, **fields):
        super().__init__(**fields, **({"names": [who]} if who else {}))


class Deferred(Findings, defer_build=True):
    pass


class Tree(BaseModel):
    names: list[str] = []
    kids: list["Tree"] = []


@pytest.mark.parametrize("kind", [Findings, Plain, Checked, Partial, Initialised, Deferred, Tree])
def test_an_object_needs_a_known_key_or_none(kind):
    assert first_violation(kind, WRAPPED) == ((), "unknown_keys")
    outer = model(found=list[kind | None])
    assert first_violation(outer, {"found": [WRAPPED]}) == (("found", 0), "unknown_keys")
    assert first_violation(kind, {"names": [1]}) == (("names", 0), "string_type")
    for value in ({}, {"names": ["Bo"], "note": 1}):
        assert parse(kind, value) == TypeAdapter(kind).validate_python(value)


class Renamed(Findings):
    @pydantic.model_validator(mode="before")
    @classmethod
    def unwrap(cls, value):
        return value.get("Findings", value)


class Open(Findings, extra="allow"):
    pass


class Strict(BaseModel, strict=True):
    day: datetime.date | None = None
    either: datetime.date | str = ""


class ByName(BaseModel, validate_by_name=True):
    a: int = Field(0, alias="A")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Renamed, WRAPPED),
        (Open, WRAPPED),
        (Initialised, {"who": "Bo"}),
        (ByName, {"a": 1}),
        (model(a=(int, Field(0, validation_alias=AliasChoices("b", AliasPath("c", 0))))), {"c": [1]}),
        (Strict, {"day": "2024-02-29", "either": "2024-02-29"}),
        (Findings | Tree, {"kids": [{}]}),
    ],
)
def test_what_pydantic_reads_rightly_is_read_alike(kind, value):
    assert parse(kind, value) == TypeAdapter(kind).validate_json(json.dumps(value))


def test_an_empty_object_is_not_the_way_out_of_a_union():
    with pytest.raises(ConstraintViolation, match="Partial: .* none of those expected: names; Pet.legs"):
        parse(Partial | Pet, {"legs": "many"})
    assert parse(Findings | dict[str, int], {"a": 1}) == {"a": 1}


def test_a_name_is_unknown_where_only_its_alias_is_read():
    assert first_violation(model(a=(int, Field(0, alias="A"))), {"a": 1}) == ((), "unknown_keys")
    assert first_violation(Renamed, {"Other": 1}) == ((), "unknown_keys")


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        (Literal[Kind.BOOK], "book", Kind.BOOK),
        (Literal[Kind.BOOK, "other", None], "other", "other"),
        (Literal[Kind.ONE, True], True, True),
        (Literal[Kind.ONE, True], 1, Kind.ONE),
        (Literal[Kind.PAIR], [1, 2], Kind.PAIR),
        (Literal[b"a"], "a", b"a"),
        (Kind, "2024-02-29", Kind.DAY),
        (dict[Literal[Kind.BOOK], Kind], {"book": [1, 2]}, {Kind.BOOK: Kind.PAIR}),
    ],
)
def test_a_constant_is_read_from_its_json(kind, value, expected):
    assert parse(kind, value) == expected


class Book(BaseModel):
    kind: Literal[Kind.BOOK] = Kind.BOOK


class Film(BaseModel):
    kind: Literal[Kind.FILM]


@pytest.mark.all_modes
@pytest.mark.parametrize("kind", [Book | Film, Annotated[Book | Film, Field(discriminator="kind")]])
def test_a_plain_enum_can_tag_a_union(client, server, kind):
    server.script(says('[{"kind": "film"}, {"kind": "book"}]'), says('[{"kind": "song"}]'))
    assert client.chat("Hi", response_format=list[kind]).parsed == [Film(kind=Kind.FILM), Book()]
    with pytest.raises(OutputInvalid, match="'book'"):
        client.chat("Hi", response_format=list[kind])


class Old(v1.BaseModel):
    a: int


@v1.dataclasses.dataclass
class OldData:
    a: int


@pytest.mark.filterwarnings("ignore:Mixing V1", "ignore:`__get_validators__`")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Old,
        lambda: OldData,
        lambda: list[Old],
        lambda: list[OldData],
        lambda: model(old=Old | None),
        lambda: model(a=(int, v1.Field(1))),
    ],
)
def test_pydantic_1_is_named(make):
    with pytest.raises(UsageError, match="pydantic.v1") as caught:
        resolve_format(make())
    assert caught.value.code == "pydantic_v1"


Password = Annotated[str, Field(pattern=r"^(?=.*\d)\w+$")]


@dataclasses.dataclass
class Login:
    password: Password


def test_a_pattern_may_look_ahead():
    assert parse(Password, "a1") == "a1"
    assert parse(Login, {"password": "a1"}) == Login("a1")
    assert first_violation(Login, {"password": "a"}) == (("password",), "string_pattern_mismatch")
    assert resolve_format(Login).constraint.name == "Login"


def test_a_constraint_that_does_not_fit_the_value_rejects_it():
    assert first_violation(Annotated[int | str, Field(gt=0)], "a") == ((), "constraint")


def with_extra(extra):
    return pydantic.create_model("Model", __config__=ConfigDict(json_schema_extra=extra), a=int)


@pytest.mark.parametrize(
    ("extra", "sent"),
    [
        ({"examples": [{"a": Decimal("1.5")}]}, {"examples": [{"a": 1.5}]}),
        ({"enum": ({"a": 1},)}, {"enum": [{"a": 1}]}),
        ({"maxProperties": Decimal(2)}, {"maxProperties": 2}),
        ({"x-tags": {"b", "a"}, "x-day": Kind.DAY}, {"x-tags": ["a", "b"], "x-day": "2024-02-29"}),
        ({"x-lock": object(), "x-far": float("inf"), "x-nan": Decimal("NaN")}, {}),
        ({"minProperties": "one", "anyOf": 1, "pattern": None}, {}),
    ],
)
def test_extra_keywords_become_json_or_are_left_out(extra, sent):
    kind = with_extra(extra)
    assert resolve_format(kind).constraint.schema == with_extra(sent).model_json_schema()
    assert check_schema(kind).unenforced == []
    assert json.loads(json.dumps(plain_schema(kind)))["required"] == ["a"]


class Lazy(BaseModel):
    items: Iterable[int]

    def __init__(self, **fields):
        super().__init__(**fields)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Annotated[str, Field(pattern="(")], "unterminated"),
        (lambda: with_extra(lambda schema: 1 / 0), "division by zero"),
        (lambda: with_extra({"const": object()}), "const at # is not JSON"),
        (lambda: with_extra({"description": "\ud800"}), "surrogate"),
        (lambda: {"const": "\ud800"}, "surrogate"),
        (lambda: {"minimum": Decimal(1)}, "not JSON"),
        (lambda: list["Undefined"], "Undefined"),  # noqa: F821
        (lambda: Lazy, "__init__"),
    ],
)
def test_a_type_that_cannot_be_used_says_why(make, message):
    with pytest.raises(UsageError, match=message):
        resolve_format(make())


def test_text_in_annotated_describes_a_field():
    @dataclasses.dataclass
    class Wait:
        time: Annotated[int, "in seconds"] | None

    kind = model(
        a=(Annotated[int, "first"], Field(alias="A")),
        b=Annotated[int, "no", Field(description="own")],
        c=Wait,
    )
    schema = resolve_format(kind).constraint.schema
    assert [field.get("description") for field in schema["properties"].values()] == ["first", "own", None]
    assert schema["$defs"]["Wait"]["properties"]["time"]["description"] == "in seconds"
