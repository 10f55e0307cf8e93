"""`on_limit="close"` ends loops, and always finishes a valid answer within `max_tokens`."""

import json
import random
import re
from datetime import date
from decimal import Decimal
from typing import Annotated

import jsonschema
import pytest
from pydantic import BaseModel, Field, FutureDatetime

import hfclient as hf
from hfclient import Client, LocalOptions, Quoted
from tests.support.parts import Say, random_model, save_small

SOURCE = 'Ana "A." Ruiz paid 1,542.24 for 3 lamps on 17 April 2025.\nThanks'
SCALARS = [
    {"type": "null"},
    {"type": "boolean"},
    {"type": "integer"},
    {"type": "integer", "minimum": 1000, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0.5, "exclusiveMaximum": 0.51},
    {"type": "number", "maximum": -3.5},
    {"type": "string"},
    {"type": "string", "minLength": 5, "maxLength": 40},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+x$"},
    {"type": "string", "pattern": "end", "minLength": 6},
    *({"type": "string", "format": name} for name in ("date", "date-time", "email", "uuid", "uri")),
    {"enum": ["red", "a much longer option", 7, "é\n"]},
    {"type": "string", "x-quoted": True},
    {"type": "string", "format": "date", "x-quoted": True},
    {"type": "number", "x-quoted": True},
]


class Report(BaseModel):
    tags: list[str]
    note: str
    count: int
    ok: bool


def random_schema(rng, depth=3):
    kind = rng.choice(["scalar", "scalar", "array", "object", "object", "map", "union", "tuple", "self"])
    if not depth or kind == "scalar":
        return dict(rng.choice(SCALARS))
    parts = [random_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": rng.randint(0, 3)}
    if kind == "tuple":
        return {"type": "array", "prefixItems": parts, "minItems": len(parts), "items": False}
    if kind == "map":
        return {"type": "object", "additionalProperties": parts[0], "minProperties": rng.randint(0, 1)}
    if kind == "union":
        return {"anyOf": parts}
    if kind == "self":
        return {"type": "array", "items": {"anyOf": [{"$ref": "#"}, parts[0]]}}
    properties = dict(zip(rng.sample(["a", "name", "x/y", "é"], len(parts)), parts, strict=True))
    required = [name for name in properties if rng.random() < 0.7]
    return {"type": "object", "properties": properties, "required": required}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = save_small(tmp_path_factory.mktemp("long"), random_model(max_position_embeddings=4096))
    with Client(folder, backend="local") as client:
        yield client


def shortest(client, **settings):
    try:
        client.chat(SOURCE, on_limit="close", max_tokens=1, **settings)
    except hf.UsageError as error:
        if error.code != "limit_too_small":
            raise
        return int(re.search(r"takes (\d+) tokens", str(error))[1])
    return 1


def closed(client, prompt="Hi", **settings):
    """The result, which must be the same when it is streamed."""
    result = client.chat(prompt, on_limit="close", **settings)
    with client.chat_stream(prompt, on_limit="close", **settings) as stream:
        assert "".join(stream.iter_text()) == result.text
        assert stream.final().meta.closed == result.meta.closed
    assert result.usage.completion_tokens <= settings["max_tokens"]
    return result


@pytest.mark.parametrize("seed", range(60))
def test_random_schemas_and_weights_never_truncate(small, seed):
    rng = random.Random(seed)
    schema = random_schema(rng)
    settings = {"response_format": schema}
    if seed % 3 == 0:
        schema = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
        settings = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    least = shortest(small, **settings)
    for spare in (0, rng.randint(1, 10), rng.randint(10, 80)):
        sampling = {"temperature": rng.choice([0, 1]), "seed": seed, "max_tokens": least + spare}
        result = closed(small, SOURCE, confidence=seed % 5 == 0, **sampling, **settings)
        assert result.finish_reason == ("tool_calls" if "tools" in settings else "stop")
        if "x-quoted" not in json.dumps(schema):
            for text in [call.function.arguments for call in result.tool_calls] or [result.text]:
                jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "form",
    [
        hf.Regex(r"[a-z]+@[a-z]+\.(com|org)"),
        hf.Regex(r".*the end"),
        hf.Regex(r"\d+"),
        hf.Choice(["a rather long first option", "and the second one", "no"]),
        hf.Grammar('start: "(" (start | /[a-z]+/) ("+" start)* ")"'),
        hf.Grammar('root ::= "[" [0-9]+ ("," [0-9]+)* "]."'),
    ],
    ids=repr,
)
def test_other_constraints_are_finished_too(small, form):
    for seed, spare in enumerate([0, 3, 20]):
        limit = shortest(small, response_format=form) + spare
        result = closed(small, response_format=form, max_tokens=limit, temperature=1, seed=seed)
        assert result.finish_reason == "stop"
        if isinstance(form, hf.Grammar):
            assert re.fullmatch(r"\(.+\)|\[\d+(,\d+)*\]\.", result.text)
            assert result.text.count("(") == result.text.count(")")


def test_a_limit_too_small_for_any_answer_is_refused_at_the_start(tiny):
    with pytest.raises(hf.UsageError, match=r"shortest takes \d+ tokens") as caught:
        tiny.chat("Hi", response_format=Report, on_limit="close", max_tokens=5)
    assert caught.value.code == "limit_too_small"
    with pytest.raises(hf.Unsupported, match="guide"):
        tiny.chat("Hi", response_format=Say("a"), on_limit="close")


def test_an_answer_that_just_fits_is_not_touched(tiny, puppet):
    puppet.wants(text := json.dumps({"tags": ["a"] * 20, "note": "Fine.", "count": 10**20, "ok": True}))
    used = tiny.chat("Hi", response_format=Report).usage.completion_tokens
    result = closed(tiny, response_format=Report, max_tokens=used)
    assert (result.text, result.meta.closed) == (text, [])


LOOPS = {
    "items": ('{"tags": ["a", ' + '"b", "c", ' * 200, "tags", ["a", "b", "c"]),
    "counting": ('{"tags": [' + "".join(f'"item {n}", ' for n in range(1, 300)), "tags", ["item 1"]),
    "sentences": ('{"tags": [], "note": "Well. ' + "I like tea. " * 200, "note", "Well. I like tea"),
    "letters": ('{"tags": [], "note": "w' + "ho" * 900, "note", "who"),
    "zeros": ('{"tags": [], "note": "", "count": 125' + "0" * 36, "count", 1250),
    "digits": ('{"tags": [], "note": "no. ' + "".join(map(str, range(1, 400))), "note", None),
}


@pytest.mark.parametrize("kind", LOOPS)
@pytest.mark.parametrize("limit", [70, 1000])
def test_a_loop_is_ended_without_its_repeats(tiny, puppet, kind, limit):
    script, field, value = LOOPS[kind]
    puppet.wants(script)
    result = closed(tiny, response_format=Report, max_tokens=limit)
    found = getattr(result.parsed, field)
    assert found == value if value is not None else "no. 123456789".startswith(found)
    assert f"/{field}" in result.meta.closed


@pytest.mark.parametrize("kind", sorted(LOOPS.keys() - {"zeros"}))
def test_by_default_a_loop_only_changes_the_error(tiny, puppet, kind):
    puppet.wants(LOOPS[kind][0])
    with pytest.raises(hf.OutputTruncated, match="it loops") as caught:
        tiny.chat("Hi", response_format=Report, max_tokens=80)
    assert caught.value.code == "repetition"
    assert "max_tokens" not in str(caught.value)


def test_the_model_writes_the_fields_after_a_loop(smol):
    prompt = "List many tags, the numbers from 1 up, and a long story."
    settings = {"response_format": Report, "max_tokens": 400}
    with pytest.raises(hf.OutputTruncated, match="it loops"):
        smol.chat(prompt, **settings | {"max_tokens": 100})
    result = closed(smol, prompt, **settings)
    assert result.meta.closed == ["/tags"]
    assert result.parsed.note


def test_a_runaway_string_leaves_room_for_the_other_fields(tiny, puppet):
    class Review(BaseModel):
        note: str
        stars: int = Field(ge=1, le=5)
        ok: bool

    words = random.Random(0).choices(["red", "tea", "old", "map", "sky", "run", "box"], k=300)
    puppet.wants('{"note": "' + " ".join(words))
    result = closed(tiny, response_format=Review, max_tokens=80)
    assert result.meta.closed == ["/note"]
    assert " ".join(words).startswith(result.parsed.note)
    assert len(result.parsed.note) > 100


def test_repeats_stay_if_the_schema_or_the_source_has_them(tiny, puppet):
    puppet.wants(json.dumps([0] * 100))
    zeros = Annotated[list[int], Field(min_length=100)]
    assert closed(tiny, response_format=zeros, max_tokens=500).parsed == [0] * 100
    result = closed(tiny, source="0 " * 100, response_format=list[int], max_tokens=500)
    assert (result.parsed, result.meta.closed) == ([0] * 100, [])


def test_a_quote_is_cut_between_words(tiny, puppet):
    source = "Extraordinarily uncharacteristic miscommunications notwithstanding, we shipped."
    puppet.wants(json.dumps(source))
    for limit in range(3, 12):
        result = closed(tiny, source, response_format=Quoted[str], max_tokens=limit)
        assert result.evidence[""].span is not None


def test_free_text_loses_its_loop_and_is_otherwise_cut_as_ever(tiny, puppet):
    puppet.wants("Hello. " + "I like tea. " * 200)
    result = closed(tiny, max_tokens=500)
    assert (result.text, result.finish_reason, result.meta.closed) == ("Hello. I like tea", "stop", [""])
    puppet.wants("One two three four five six")
    result = closed(tiny, max_tokens=3)
    assert (result.text, result.finish_reason, result.meta.closed) == ("One two three", "length", [])


def test_a_tool_call_that_loops_is_finished(tiny, puppet):
    puppet.wants('<tool_call>[{"name": "Report", "arguments": {"tags": [' + '"b", ' * 300)
    result = closed(tiny, tools=[Report], max_tokens=600)
    assert (result.finish_reason, result.tool_calls[0].parsed.tags) == ("tool_calls", ["b"])
    assert result.meta.closed[0] == "/0/tags"


@pytest.mark.parametrize(
    "thought", ["Hmm, wait. " * 300, " ".join(map(str, random.Random(0).sample(range(999), 300)))]
)
def test_endless_reasoning_is_ended_for_the_answer(tiny_folder, puppet, thought):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
    with Client(tiny_folder, backend="local", local=LocalOptions(chat_template=template)) as client:
        puppet.wants(thought)
        result = closed(client, response_format=Report, max_tokens=300)
    assert isinstance(result.parsed, Report)
    assert thought.startswith(result.reasoning)
    assert "" in result.meta.closed


@pytest.mark.all_modes
def test_each_choice_is_closed_by_itself(connect, small_folder):
    client = connect(small_folder, backend="local")
    settings = {"response_format": list[str], "max_tokens": 20, "n": 8, "temperature": 1, "seed": 0}
    result = client.chat("Hi", on_limit="close", confidence=True, logprobs=True, **settings)
    assert {choice.finish_reason for choice in result.choices} == {"stop"}
    assert (
        set(result.meta.closed)
        == {pointer for choice in result.choices for pointer in choice.closed}
        != set()
    )
    for choice in result.choices:
        assert (
            bytes(byte for one in choice.logprobs.content for byte in one.bytes).decode()
            == choice.message.content
        )
        assert all(one.confidence is not None for one in choice.evidence.values())


@pytest.mark.parametrize(
    "form",
    [
        Annotated[set[int], Field(min_length=3)],
        Annotated[set[str], Field(min_length=2)],
        Annotated[date, Field(ge=date(2020, 1, 1))],
        Annotated[date, Field(gt=date(2020, 1, 1), lt=date(2020, 2, 1))],
        FutureDatetime,
        Annotated[Decimal, Field(decimal_places=2)],
    ],
    ids=str,
)
def test_made_up_values_meet_what_only_validation_checks(tiny, puppet, form):
    class Late(BaseModel):
        note: str
        value: form

    puppet.wants('{"note": "' + "one two three four five six seven eight nine ten " * 2)
    result = closed(tiny, response_format=Late, max_tokens=shortest(tiny, response_format=Late))
    assert "/value" in result.meta.closed or result.meta.closed == [""]


def test_a_stop_string_inside_the_answer_closes_it(tiny, puppet):
    puppet.wants('{"tags": ["a"], "note": "one END')
    result = closed(tiny, response_format=Report, stop="END", max_tokens=100)
    assert (result.parsed.tags, result.parsed.note.strip()) == (["a"], "one")
    assert {"/note", "/count", "/ok"} <= set(result.meta.closed)


def test_a_pattern_keeps_what_was_written_before_its_tail(tiny, puppet):
    puppet.wants("Once upon a time there was a long story that went on")
    assert closed(tiny, response_format=hf.Regex(".*the end"), max_tokens=8).text.startswith("Once upon")
