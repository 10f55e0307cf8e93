"""Quotes on a server, which is not held to the source while it writes."""

import json
import pickle
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple

import pytest
from pydantic import BaseModel, ConfigDict, Field, Json

import hfclient as hf
from hfclient import Evidence, Quoted
from hfclient.testing import FakeEndpoint, Reply

SOURCE = "Annual bill from  CAFÉ\nStraße Ltd, 4 March 2025.\nTotal $12,345,678,901,234,567.80 for 1,000 cups"
RIGHT = {
    "vendor": "CAFÉ\nStraße",
    "issued": "4 March 2025",
    "total": "12,345,678,901,234,567.80",
    "cups": ["1,000"],
}


class Bill(BaseModel):
    model_config = ConfigDict(strict=True)

    vendor: Quoted[str] = Field(max_length=20, description="Who sent it.")
    issued: Quoted[date] | None
    total: Quoted[Decimal] = Field(gt=0)
    cups: list[Quoted[int]]


BILL = Bill(
    vendor="CAFÉ\nStraße", issued=date(2025, 3, 4), total=Decimal("12345678901234567.80"), cups=[1000]
)


@pytest.fixture
def ask(connect):
    with FakeEndpoint() as fake:
        client = connect("m", base_url=fake.url)

        def call(*answers, text=SOURCE, **settings):
            fake.script(*(one if isinstance(one, Reply) else Reply(json.dumps(one)) for one in answers))
            return client.chat(text, **{"response_format": Bill} | settings)

        call.requests = lambda: [one.body for one in fake.requests if one.body]
        yield call


def test_outside_a_call_it_is_its_type():
    assert Bill.model_validate_json(BILL.model_dump_json()) == BILL
    assert BILL.model_dump()["issued"] == date(2025, 3, 4)
    assert Bill.model_json_schema()["properties"]["vendor"]["x-quoted"] is True


@pytest.mark.all_modes
def test_passages_are_converted_and_listed_as_unenforced(ask):
    result = ask(RIGHT)
    assert result.parsed == BILL
    assert str(result.parsed.total) == "12345678901234567.80"
    assert json.loads(result.text) == RIGHT
    assert SOURCE[slice(*result.evidence["/cups/0"].span)] == "1,000"
    assert "x-quoted" in result.meta.unenforced
    assert pickle.loads(pickle.dumps(result)).evidence == result.evidence


def test_the_server_is_asked_for_strings(ask):
    ask(RIGHT)
    schema = ask.requests()[-1]["response_format"]["json_schema"]["schema"]
    assert "x-" not in json.dumps(schema)
    vendor, issued, total, cups = schema["properties"].values()
    assert (vendor["maxLength"], vendor["description"]) == (20, "Who sent it. Copied exactly from the text.")
    assert issued["anyOf"][0].keys() == {"type", "description"}
    assert total["type"] == cups["items"]["type"] == "string"


@pytest.mark.parametrize("vendor", ["café strasse", " Cafe\u0301  STRASSE ", "CAFÉStraße"])
def test_a_quote_takes_the_spelling_of_the_source(ask, vendor):
    assert ask(RIGHT | {"vendor": vendor, "issued": "4  MARCH 2025"}).parsed == BILL


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("vendor", "Acme"),
        ("vendor", "Ann"),
        ("vendor", ""),
        ("vendor", "Annual bill from CAFÉ Straße"),
        ("issued", "2025-03-04"),
        ("issued", "March 2025"),
        ("total", "567.80"),
        ("total", 99),
        ("total", True),
        ("cups", ["12,345,678,901,234,567.80"]),
    ],
)
def test_what_is_not_a_fitting_passage_is_invalid(ask, field, value):
    with pytest.raises(hf.OutputInvalid) as caught:
        ask(RIGHT | {field: value})
    assert caught.value.errors[0]["loc"][0] == field


def test_a_retry_mends_a_quote_and_is_not_its_source(ask):
    wrong = RIGHT | {"vendor": "Acme"}
    assert ask(wrong, RIGHT, validation_retries=1).parsed == BILL
    assert "'Acme' is not a passage" in ask.requests()[-1]["messages"][-1]["content"]
    with pytest.raises(hf.OutputInvalid):
        ask(wrong, wrong, validation_retries=1)


def test_a_union_is_checked_as_the_branch_that_it_is(ask):
    class Said(BaseModel):
        text: Quoted[str]
        kind: Literal["said"]

    class Meant(BaseModel):
        text: str
        kind: Literal["meant"]

    form = Annotated[Said | Meant, Field(discriminator="kind")]
    assert ask({"text": "Acme", "kind": "meant"}, response_format=form).evidence["/text"] == Evidence()
    with pytest.raises(hf.OutputInvalid, match="not a passage"):
        ask({"text": "Acme", "kind": "said"}, response_format=form)
    assert ask("n/a", response_format=Quoted[date] | Literal["n/a"]).parsed == "n/a"


def test_a_schema_dict_gives_plain_data(ask):
    fields = {"a/b": {"type": ["integer", "null"], "x-quoted": True}, "t": {"x-quoted": True}}
    result = ask({"a/b": "1,000", "t": "cups"}, response_format={"type": "object", "properties": fields})
    assert result.parsed == {"a/b": 1000, "t": "cups"}
    assert list(result.evidence) == ["/a~1b", "/t"]


def test_a_tool_call_is_checked_too(ask):
    def book(when: Quoted[datetime]):
        """Book it."""

    settings = {"text": "See you 4 March 2025, 14:30", "response_format": None, "tools": [book]}
    result = ask(Reply(tool_calls=[("book", {"when": "4 March 2025, 14:30"})]), **settings)
    assert result.tool_calls[0].parsed == {"when": datetime(2025, 3, 4, 14, 30)}
    assert "x-quoted" not in json.dumps(ask.requests()[-1])
    with pytest.raises(hf.OutputInvalid, match=r"book\.when"):
        ask(Reply(tool_calls=[("book", {"when": "5 March 2025, 14:30"})]), **settings)


@pytest.mark.parametrize(
    "form",
    [
        Quoted[bool],
        Quoted[list[str]],
        Quoted[Literal["a"]],
        Quoted[Bill],
        dict[Quoted[int], int],
        Json[list[Quoted[str]]],
        {"type": "array", "contains": {"type": "string", "x-quoted": True}},
        {"type": "string", "x-quoted": "yes"},
    ],
    ids=str,
)
def test_a_mark_that_would_be_ignored_is_refused(ask, form):
    with pytest.raises(hf.UsageError, match="quoted"):
        ask(response_format=form)


@pytest.mark.parametrize(
    "settings",
    [{"source": b"x"}, {"locale": "xx_YY"}, {"on_limit": "stop"}, {"confidence": 1}, {"max_examples": -1}],
    ids=str,
)
def test_bad_settings_are_refused_before_sending(ask, settings):
    with pytest.raises(hf.UsageError, match=next(iter(settings))):
        ask(**settings)
    assert not ask.requests()


def test_a_server_cannot_close_and_gives_no_made_up_confidence(ask):
    with pytest.raises(hf.Unsupported) as caught:
        ask(on_limit="close")
    assert caught.value.code == "cannot_close"
    result = ask(RIGHT, confidence=True)
    assert {(one.confidence, one.options) for one in result.evidence.values()} == {(None, None)}
    assert ask.requests()[-1].keys().isdisjoint({"confidence", "logprobs", "source"})


class Renamed(BaseModel, populate_by_name=True):
    v: Quoted[str] | None = Field(None, alias="V")


class Pair(NamedTuple):
    v: Quoted[str]


class Counted(BaseModel):
    n: int
    v: Quoted[str]


class Free(BaseModel):
    n: float
    v: str


@pytest.mark.parametrize(
    ("form", "answer"),
    [
        (Renamed, {"v": "Acme"}),
        (Pair, {"v": "Acme"}),
        (dict[int, Quoted[str]], {"01": "Acme"}),
        (Counted | Free, {"n": "3", "v": "Acme"}),
        (Counted | Free, {"n": 3, "v": "Acme"}),
    ],
)
def test_no_shape_that_only_pydantic_takes_hides_an_invention(ask, form, answer):
    with pytest.raises(hf.OutputInvalid):
        ask(answer, response_format=form)


def test_harmless_departures_from_the_schema_pass(ask):
    assert ask({"n": "3", "v": "cups", "note": "Hi"}, response_format=Counted).parsed == Counted(
        n=3, v="cups"
    )
