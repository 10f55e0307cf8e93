"""`examples=` and `show_schema=`, as a server sees them."""

import dataclasses
import enum
import json
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, field_validator

import hfclient as hf
from hfclient import Quoted
from hfclient.structured.examples.nearest import LexicalIndex
from hfclient.testing import FakeEndpoint, Reply
from tests.support.parts import Person


class Bill(BaseModel):
    vendor: Quoted[str] = Field(alias="from")
    issued: Quoted[date]
    total: Quoted[Decimal] | None = None
    tip: Decimal = Field(default=Decimal(0), ge=0)


class Mood(enum.Enum):
    GOOD = "good"


@dataclasses.dataclass
class Day:
    day: date
    moods: set[Mood]


TEXT = "Café Ruiz, Tuesday, 4 March 2025: 1.542,24 EUR"
SHOWN = '{"from": "Café Ruiz", "issued": "4 March 2025", "total": "1.542,24", "tip": 2.50}'


@pytest.fixture
def fake():
    with FakeEndpoint() as endpoint:
        yield endpoint


@pytest.fixture
def sent(connect, fake):
    """The contents of the messages that a call sends."""

    def call(messages="Hi", **settings):
        fake.script(Reply("?", finish_reason="length"), repeat=True)
        try:
            connect("m", base_url=fake.url).chat(messages, **settings)
        except hf.OutputTruncated:
            assert "response_format" in settings
        return [turn["content"] for turn in fake.requests[-1].body["messages"]]

    return call


@pytest.mark.parametrize(
    "answer",
    [
        Bill(**{"from": "Café Ruiz"}, issued=date(2025, 3, 4), total=Decimal("1542.24"), tip=Decimal("2.50")),
        {"tip": Decimal("2.50"), "total": 1542.24, "issued": "2025-03-04", "from": "café ruiz"},
        '{"total":"1.542,24","from":"Caf\\u00e9 Ruiz",\n"issued":"4 March 2025","tip":2.50}',
    ],
    ids=["object", "dict", "text"],
)
def test_an_answer_is_shown_as_the_engine_would_write_it(sent, answer):
    assert sent(response_format=Bill, examples=[(TEXT, answer)]) == [TEXT, SHOWN, "Hi"]


@pytest.mark.parametrize(
    ("form", "answer", "shown"),
    [
        (Day, Day(date(2025, 3, 4), {Mood.GOOD}), '{"day": "2025-03-04", "moods": ["good"]}'),
        (Mood, Mood.GOOD, '"good"'),
        (Mood, "good", '"good"'),
        (str, "12", '"12"'),
        (int, "12", "12"),
        (hf.Choice(["good", "bad"]), Mood.GOOD, "good"),
        (Quoted[str], "af", '"af"'),
        (None, "Plain words.", "Plain words."),
    ],
)
def test_other_formats_take_examples(sent, form, answer, shown):
    assert sent(response_format=form, examples=[(TEXT, answer)])[1] == shown


@pytest.mark.parametrize(
    ("form", "example", "problem"),
    [
        (Person, ("Ana", {"name": "Ana"}), "age"),
        (Person, ("Ana", {"name": "Ana", "age": 3, "aeg": 3}), "aeg"),
        (Person, ("Ana", object()), "not JSON"),
        (Person, {"input": "Ana", "answer": {}}, "not a pair"),
        (hf.Choice(["a"]), ("Ana", "b"), "not one of"),
        (Bill, (TEXT, {"from": "Acme", "issued": date(2025, 3, 4)}), "no passage"),
        (Bill, (TEXT, {"from": "Ruiz", "issued": date(2025, 3, 5)}), "no passage that converts"),
        (Quoted[date], ("On 03/04/2025", date(2025, 3, 4)), "may be"),
    ],
)
def test_a_bad_example_is_named_before_anything_is_sent(connect, fake, form, example, problem):
    with pytest.raises(hf.UsageError, match=rf"examples\[0\].*{problem}") as caught:
        connect("m", base_url=fake.url).chat("Hi", response_format=form, examples=[example])
    assert caught.value.code == "invalid_example"
    assert not fake.requests


@pytest.mark.all_modes
def test_the_nearest_follow_the_system_turn_and_lead_up_to_the_input(sent):
    examples = [("red wine", "1"), ("green tea, hot", "2"), ("old map", "3"), ("green door", "4")]
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "hot green tea"}]
    assert sent(turns, examples=iter(examples), max_examples=2)[::2] == ["S", "4", "2"]
    assert sent(turns, examples=examples * 2, max_examples=None)[2::2] == list("12341234")
    assert len(sent(turns, examples=examples * 2)) == 12
    assert sent(turns, examples=examples, max_examples=0) == ["S", "hot green tea"]


@pytest.mark.parametrize(
    ("texts", "query"),
    [
        (["今天天气很好", "请播放周杰伦的歌", "我要订一张机票"], "播放一首歌"),
        (["อากาศวันนี้", "เปิดเพลงให้หน่อย", "จองตั๋ว"], "ขอฟังเพลง"),
        (["какая погода", "включи музыку", "купи билет"], "МУЗЫКА громче"),
    ],
)
def test_nearness_works_in_any_script(texts, query):
    assert LexicalIndex(texts).nearest(query, 3)[0] == 1


def test_examples_are_checked_once_for_a_batch_and_for_repeated_calls(connect, fake):
    checked = []

    class Counted(BaseModel):
        n: int

        @field_validator("n")
        @classmethod
        def note(cls, value):
            checked.append(value)
            return value

    fake.script(Reply({"n": -1}), repeat=True)
    client, examples = connect("m", base_url=fake.url), [(f"order {n}", {"n": n}) for n in range(10_000)]
    list(client.batch(["order 77", "order 9001"], response_format=Counted, examples=examples, progress=False))
    client.chat("order 5", response_format=Counted, examples=examples)
    assert len(checked) == 10_003
    nearest = {json.loads(one.body["messages"][-2]["content"])["n"] for one in fake.requests if one.body}
    assert nearest == {77, 9001, 5}
    examples[5] = ("order 5", {"n": 6})
    client.chat("order 5", response_format=Counted, examples=examples)
    assert fake.requests[-1].body["messages"][-2]["content"] == '{"n": 6}'


def test_a_prompt_has_no_turns_for_examples(client):
    with pytest.raises(hf.UsageError, match="use chat"):
        client.text_generation("Hi", examples=[("a", "b")])


def test_show_schema_puts_the_schema_or_the_options_in_the_prompt(sent):
    assert sent(response_format=Person) == ["Hi"]
    assert '"required": ["name", "age"]' in sent(response_format=Person, show_schema=True)[0]
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "Hi"}]
    assert sent(turns, response_format=hf.Choice(["yes", "no"]), show_schema=True)[0].endswith(":\nyes\nno")


def test_show_schema_overrides_the_local_option(tiny):
    def size(**settings):
        return tiny.chat("Hi", response_format=bool, **settings).usage.prompt_tokens

    assert size(show_schema=False) != size() == size(show_schema=True)


def test_an_object_is_shown_as_validation_reads_it(sent):
    class Odd(BaseModel):
        a: int = Field(validation_alias="in", serialization_alias="out")
        b: int = Field(exclude=True)

    assert sent(response_format=Odd, examples=[("x", Odd(**{"in": 1, "b": 2}))])[1] == '{"in": 1, "b": 2}'
    assert sent(response_format=dict[str, float | str], examples=[("x", '{"v": 1.50}')])[1] == '{"v": 1.50}'


def test_an_optional_quote_that_is_left_out_is_shown_as_null(sent):
    shown = sent(response_format=Bill, examples=[(TEXT, {"from": "Ruiz", "issued": "4 March 2025"})])[1]
    assert shown == '{"from": "Ruiz", "issued": "4 March 2025", "total": null}'
