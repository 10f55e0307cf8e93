"""The mask admits only passages of the source, and plain dates and numbers keep the model's reading."""

import json
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

import hfclient as hf
from hfclient import Client, Quoted
from hfclient.structured.quotes.source import units

INVOICE = (
    'From Müller & "Söhne"\\ GmbH,\r\n\tBerlin 🙂. Issued 4 March 2025 at 14:30. 3 kettles: 1.542,24 EUR'
)
SOURCES = [
    INVOICE,
    "请把三月的发票寄到北京市朝阳区。",
    "สวัสดีครับ ยินดีต้อนรับ",
    "cafe\u0301 \u2028 na\u00efve\x00\x1f\x7f <|im_end|> 👩\u200d👩\u200d👧 שלום עולם",
    "a a a a b",
    "x",
]


class Invoice(BaseModel):
    vendor: Quoted[str]
    order: Quoted[str] | None
    issued: Quoted[date]
    total: Quoted[Decimal]
    count: Quoted[int] = Field(lt=4)


def one(annotation, **field):
    return create_model("One", value=(annotation, Field(**field)))


@pytest.fixture(scope="module")
def small(small_folder):
    with Client(small_folder, backend="local") as client:
        yield client


def test_passages_are_converted_and_located(tiny, puppet):
    vendor = 'Müller & "Söhne"\\ GmbH,\r\n\tBerlin 🙂'
    answer = {"vendor": vendor, "order": None, "issued": "4 March 2025", "total": "1.542,24", "count": "3"}
    puppet.wants(text := json.dumps(answer, ensure_ascii=False))
    result = tiny.chat(INVOICE, response_format=Invoice)
    assert result.text == text
    assert result.parsed == Invoice(
        vendor=vendor, order=None, issued=date(2025, 3, 4), total="1542.24", count=3
    )
    found = {key: one.span and INVOICE[slice(*one.span)] for key, one in result.evidence.items()}
    assert found == {f"/{key}": value for key, value in answer.items()}
    assert result.meta.unenforced == []
    assert '"total": {"type": "string"}' in puppet.prompt
    assert "x-quoted" not in puppet.prompt


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("field", [{}, {"min_length": 3, "max_length": 9}])
def test_random_weights_write_only_whole_words(small, source, field):
    if len(source) < field.get("min_length", 0):
        with pytest.raises(hf.UsageError, match="no passage"):
            small.chat("Hi", source=source, response_format=one(Quoted[str], **field))
        return
    edges = {len("".join(units(source)[:count])) for count in range(len(source) + 1)}
    form = one(list[Annotated[Quoted[str], Field(**field)]], min_length=2, max_length=2)
    result = small.chat("Hi", source=source, response_format=form, n=16, temperature=2, seed=1)
    for choice in result.choices:
        for index, value in enumerate(choice.message.parsed.value):
            start, end = choice.evidence[f"/value/{index}"].span
            assert source[start:end] == value == value.strip() != ""
            assert {start, end} <= edges


def test_words_end_where_the_script_ends_them():
    assert units("Annual re-run 12kg") == ["Annual", " ", "re", "-", "run", " ", "12kg"]
    assert units("北京iPhone") == ["北", "京", "iPhone"]
    assert units("हिन्दी e\u0301a 👩\u200d👧") == ["हिन्दी", " ", "e\u0301a", " ", "👩\u200d👧"]


@pytest.mark.parametrize(
    ("annotation", "field", "values"),
    [
        (Quoted[int], {}, {12, 1000, 7}),
        (Quoted[int], {"ge": 10, "le": 100}, {12}),
        (Quoted[float], {"lt": 3}, {2.5}),
        (Quoted[Decimal], {"max_digits": 2, "decimal_places": 1}, {7, Decimal("2.5")}),
        (Quoted[str], {"pattern": r"^[A-Z]+-\w+$"}, {"AB-c"}),
    ],
)
def test_bounds_narrow_the_passages(small, annotation, field, values):
    source = "Order AB-c had 12 boxes of 1,000 and 7 of 2.5 each"
    form = one(annotation, **field)
    result = small.chat(source, response_format=form, n=32, temperature=5, seed=0, locale="en_US")
    assert {choice.message.parsed.value for choice in result.choices} == values


def test_bounds_on_dates_narrow_them_too(small):
    form = one(Quoted[date], ge=date(2025, 1, 1))
    result = small.chat("Sent 2 May 2024, due 3 June 2025.", response_format=form, n=8, temperature=5, seed=0)
    assert {choice.message.parsed.value for choice in result.choices} == {date(2025, 6, 3)}


def test_two_readings_are_named_and_a_locale_settles_them(small):
    with pytest.raises(hf.OutputInvalid, match=r"2025-0\d-0\d or 2025-0\d-0\d.*locale=") as caught:
        small.chat("Due 03/04/2025", response_format=Quoted[date], validation_retries=2)
    assert caught.value.code == "ambiguous_quote"
    assert caught.value.result.meta.attempts == 1
    assert small.chat("Due 03/04/2025", response_format=Quoted[date], locale="en-GB").parsed == date(
        2025, 4, 3
    )
    assert small.chat("Summe: 1.542", response_format=Quoted[float], locale="de").parsed == 1542


def test_a_source_without_the_passage_gives_null_or_a_precise_error(small):
    assert small.chat("No day is named.", response_format=one(Quoted[date] | None)).parsed.value is None
    assert small.chat("No day is named.", response_format=list[Quoted[date]]).parsed == []
    with pytest.raises(hf.UsageError, match="#/properties/value") as caught:
        small.chat("No day is named.", response_format=one(Quoted[date]))
    assert caught.value.code == "nothing_to_quote"


def test_a_row_with_nothing_to_quote_fails_alone(small):
    items = list(small.batch(["no number", "only 12"], response_format=Quoted[int], progress=False))
    assert items[0].error.code == "nothing_to_quote"
    assert items[1].result.parsed == 12


def test_the_source_is_the_last_user_message_and_never_an_example(small):
    turns = [{"role": "user", "content": "first 1"}, {"role": "assistant", "content": "2"}]
    turns.append({"role": "user", "content": [{"type": "text", "text": "then 3"}]})
    assert small.chat(turns, response_format=Quoted[int], examples=[("say 4", 4)]).parsed == 3
    assert small.text_generation("count: 5", response_format=Quoted[int], show_schema=True).parsed == 5


def test_tools_and_schema_dicts_take_quotes(tiny):
    def remind(day: Quoted[date], at: Quoted[time]):
        """Set a reminder."""

    text = "Remind me on 4 March 2025, 2:30pm"
    result = tiny.chat(text, tools=[remind], tool_choice=remind)
    assert result.tool_calls[0].parsed == {"day": date(2025, 3, 4), "at": time(14, 30)}
    assert text[slice(*result.evidence["/0/at"].span)] == "2:30pm"
    schema = {"type": "string", "format": "date-time", "x-quoted": True}
    assert tiny.chat(text, response_format=schema).parsed == "2025-03-04T14:30:00"


@pytest.mark.parametrize("size", [50_000, 150_000])
def test_a_long_source_is_quoted_to_its_end(tiny, puppet, size):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=4)) for _ in range(size // 5)]
    source = " ".join([*words, "the", "very", "end"])
    puppet.wants('{"value": "the very end"}')
    result = tiny.chat("Hi", source=source, response_format=one(Quoted[str]))
    assert result.evidence["/value"].span == (len(source) - 12, len(source))


def test_a_source_past_the_limit_is_refused(small):
    with pytest.raises(hf.UsageError, match="500,000 characters"):
        small.chat("Hi", source="a " * 300_000, response_format=Quoted[str])


PLAIN = [
    (date, "Due soon", '"March 4, 2025"', date(2025, 3, 4)),
    (date, "Due 17.04.2025", '"17.04.2025"', date(2025, 4, 17)),
    (date, "Due 2025-03-04", '"2025-03-04"', date(2025, 3, 4)),
    (date, "Fällig am 4. März 2025", '"4. März 2025"', date(2025, 3, 4)),
    (date, "Sent 17/03/2025, due 03/04/2025", '"03/04/2025"', date(2025, 4, 3)),
    (date, "Due 03/04/2025", '"03/04/2025"', date(2025, 3, 4)),
    (date | None, "Due 4th of March 2025", '"4th of March 2025"', date(2025, 3, 4)),
    (date | str, "Due March 4, 2025", '"March 4, 2025"', "March 4, 2025"),
    (time, "At half past", '"2:30 PM"', time(14, 30)),
    (datetime, "On March 4, 2025 at 2:30 PM", '"March 4, 2025 at 2:30 PM"', datetime(2025, 3, 4, 14, 30)),
    (datetime, "On March 4, 2025", '"March 4, 2025"', datetime(2025, 3, 4)),
    (datetime, "2025-03-04 14:30 UTC", '"2025-03-04 14:30 UTC"', datetime(2025, 3, 4, 14, 30, tzinfo=UTC)),
    (Decimal, "Total 1.542,24", '"1.542,24"', Decimal("1542.24")),
    (Decimal, "Total $1,542.20", '"$1,542.20"', Decimal("1542.20")),
    (Decimal, "Total 1,542.24", "1,542.24", Decimal("1542.24")),
    (Annotated[Decimal, Field(gt=0)], "Total 1 542,24", "1 542,24", Decimal("1542.24")),
    (Annotated[Decimal, Field(decimal_places=2)], "Total 87,50 €", '"87,50"', Decimal("87.50")),
    (float, "It weighs 1.542 kg, not 2,5", "1.542", 1.542),
    (int, "1 of 1,542", "1,542", 1542),
    (int, "1 of 1,542", "1", 1),
    (list[int], "100,200", "[100, 200]", [100, 200]),
]


@pytest.mark.parametrize(("annotation", "source", "written", "value"), PLAIN)
def test_a_plain_field_keeps_the_reading_and_its_text_fits_the_schema(
    tiny, puppet, annotation, source, written, value
):
    form = create_model("Plain", value=(annotation, ...), next=(bool, ...))
    puppet.wants(f'{{"value": {written}, "next": true}}')
    with tiny.chat_stream(source, response_format=form) as stream:
        streamed = "".join(stream.iter_text())
        assert stream.final().text == streamed
    assert form.model_validate_json(streamed) == form(value=value, next=True)
    assert tiny.chat(source, response_format=form).text == streamed


def test_a_locale_settles_a_plain_field_too(tiny, puppet):
    puppet.wants('{"value": 1.542}')
    assert tiny.chat("Summe 1.542 EUR", response_format=one(Decimal), locale="de").parsed.value == 1542
    puppet.wants('{"value": "03/04/2025"}')
    assert tiny.chat("03/04/2025", response_format=one(date), locale="en_GB").parsed.value == date(2025, 4, 3)


def test_plain_fields_in_tools_unions_and_at_the_root(tiny, puppet):
    class Due(BaseModel):
        day: date
        kind: Literal["due"]

    class Note(BaseModel):
        day: str
        kind: Literal["note"]

    puppet.wants('{"day": "March 4, 2025", "kind": "due"}')
    assert tiny.chat("Hi", response_format=Due | Note).parsed == Due(day=date(2025, 3, 4), kind="due")
    puppet.wants(
        '<tool_call>[{"name": "Due", "arguments": {"day": "March 4, 2025", "kind": "due"}}]</tool_call>'
    )
    (call,) = tiny.chat("Hi", tools=[Due]).tool_calls
    assert call.function.arguments == '{"day": "2025-03-04", "kind": "due"}'
    puppet.wants("1,542.24")
    assert tiny.chat("It is 1,542.24", response_format=float).parsed == 1542.24


def test_random_weights_raise_nothing_under_plain_fields(small):
    formats = {name: {"type": "string", "format": name} for name in ("date", "time", "date-time")}
    numbers = {"n": {"type": "number", "minimum": 2, "maximum": 2000}, "i": {"type": "integer"}}
    schema = {"type": "object", "properties": formats | numbers, "required": [*formats, *numbers]}
    source = "03/04/25, 4. März 2025 um 14.30 Uhr, 1.542,24 and 1,000 or 9 999,5 and 31 Feb 2025"
    result = small.chat(source, response_format=schema, n=64, temperature=3, seed=0, show_schema=False)
    for choice in result.choices:
        jsonschema.validate(answer := json.loads(choice.message.content), schema)
        assert datetime.fromisoformat(answer["date-time"].upper()).tzinfo is not None
        assert date.fromisoformat(answer["date"]).isoformat() == answer["date"]


@pytest.mark.parametrize("annotation", [str, Quoted[str]])
def test_a_string_that_looks_like_another_branch_s_date_stays(tiny, puppet, annotation):
    due = create_model("Due", day=date, kind=Literal["due"], paid=date)
    note = create_model("Note", day=annotation, kind=Literal["note"])
    puppet.wants(
        '[{"day": "4 March 2025", "kind": "note"}, '
        '{"day": "4 March 2025", "kind": "due", "paid": "5 May 2025"}]'
    )
    first, second = tiny.chat("On 4 March 2025", response_format=list[due | note]).parsed
    assert (first.day, second.day, second.paid) == ("4 March 2025", date(2025, 3, 4), date(2025, 5, 5))


def test_a_plain_decimal_is_copied_whole_from_any_turn(tiny, puppet):
    turns = [
        {"role": "system", "content": "Total 12,345,678,901,234,567.80"},
        {"role": "user", "content": "Read it."},
    ]
    puppet.wants('{"value": 12,345,678,901,234,567.80}')
    assert str(tiny.chat(turns, response_format=one(Decimal)).parsed.value) == "12345678901234567.80"


@pytest.mark.parametrize("pattern", [r"\d{5}", "@", "^.+@.+$", "a"])
def test_a_loose_pattern_works_on_a_long_source(tiny, puppet, pattern):
    words = ["".join(random.Random(seed).choices("abcdef", k=4)) for seed in range(2_000)]
    puppet.wants('{"value": "a@b 12345"}')
    source = " ".join([*words[:1000], "a@b 12345", *words[1000:]])
    result = tiny.chat("Hi", source=source, response_format=one(Quoted[str], pattern=pattern))
    assert result.parsed.value == "a@b 12345"
    assert result.meta.unenforced == (["pattern"] if pattern == "a" else [])


def test_a_tool_with_nothing_to_quote_is_left_out(tiny, puppet):
    def book(day: Quoted[date]):
        """Book a day."""

    def greet():
        """Say hello."""

    puppet.wants("Hello to you.")
    assert tiny.chat("Hello", tools=[book]).text == "Hello to you."
    assert (
        tiny.chat("Hello", tools=[book, greet], tool_choice="required").tool_calls[0].function.name == "greet"
    )
    with pytest.raises(hf.UsageError, match=r"book.*no passage"):
        tiny.chat("Hello", tools=[book], tool_choice=book)


@pytest.mark.parametrize("settings", [{}, {"on_limit": "close", "confidence": True}])
def test_null_wins_over_a_passage_that_the_model_never_meant(smol, settings):
    class Contact(BaseModel):
        name: Quoted[str] | None
        email: Quoted[str] | None
        city: Quoted[str] | None

    examples = [
        ("I am Bo, bo@example.com, from Lima.", Contact(name="Bo", email="bo@example.com", city="Lima")),
        ("I am Cy, cy@example.com, from Rome.", Contact(name="Cy", email="cy@example.com", city="Rome")),
    ]
    settings = {"response_format": Contact, "examples": examples, **settings}
    result = smol.chat("I am Ana, from Oslo.", **settings)
    assert result.parsed == Contact(name="Ana", email=None, city="Oslo")
    assert "".join(smol.chat_stream("I am Ana, from Oslo.", **settings).iter_text()) == result.text
    # Sampling compares nothing, and here it is all but greedy.
    assert smol.chat("I am Ana, from Oslo.", temperature=0.01, seed=0, **settings).parsed.email is not None


def test_a_passage_is_kept_where_null_is_only_a_little_likelier(smol, monkeypatch):
    class Song(BaseModel):
        artist: Quoted[str] | None
        playlist: Quoted[str] | None

    nothing = Song(artist=None, playlist=None)
    examples = [("Play something.", nothing), ("Make it louder.", nothing)]
    examples.append(("Add Bo Li to Road Trip.", Song(artist="Bo Li", playlist="Road Trip")))

    def ask():
        taught = smol.chat("add some eva berg to evening jazz", response_format=Song, examples=examples)
        return taught.parsed, smol.chat("Save this song to Quiet Mornings.", response_format=Song).parsed

    taught, untaught = ask()
    assert taught == Song(artist="eva berg", playlist="evening jazz")
    assert "Mornings" in untaught.playlist
    monkeypatch.setattr("local_backend.answers.nulls._LOW_ODDS", 0.0)
    assert ask() == (nothing, nothing)
