"""What the fakes play that one request's shape does not show, and that hfclient gets right answers from."""

import datetime
import json
import uuid
from typing import Annotated, Literal

import httpx
import pytest
from pydantic import BaseModel, Field, HttpUrl

import hfclient as hf
from hfclient.testing import FakeEndpoint
from hfclient.testing.fake.engines import llamacpp

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
URL = {"type": "string", "format": "uri", "minLength": 1}


def post(fake, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]} | fields
    return httpx.Client(transport=fake.transport).post("http://fake.invalid/v1/chat/completions", json=body)


def message(fake, **fields):
    return post(fake, **fields).json()["choices"][0]["message"]


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
@pytest.mark.parametrize("strict", [None, False, True])
def test_vllm_constrains_only_a_strict_tools_arguments(choice, strict):
    tool = {"type": "function", "function": {"name": "weather", "parameters": CITY, "strict": strict}}
    (call,) = message(FakeEndpoint("vllm"), tools=[tool], tool_choice=choice)["tool_calls"]
    assert (json.loads(call["function"]["arguments"]) == {"city": "Paris"}) == bool(strict)


def test_the_first_constraint_after_a_start_chooses_vllms_grammar_backend():
    fake = FakeEndpoint("vllm")
    assert [post(fake, **under(schema)).status_code for schema in (URL, CITY)] == [400, 200]
    fake.cold_start(0)
    assert [post(fake, **under(schema)).status_code for schema in (URL, CITY, URL)] == [200, 400, 200]
    assert "already using 'guidance'" in post(fake, **under(CITY)).text
    fake.cold_start(0)
    assert [post(fake, **under(schema)).status_code for schema in (CITY, URL)] == [200, 400]


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"type": "string", "pattern": "^https://"}, "https://"),
        ({"type": "string", "pattern": r"\S"}, "a"),
        ({"type": "string", "pattern": "^[[:upper:]]{3}$"}, "e]]]"),
        ({"type": "string", "maxLength": 9, "examples": ["a\nb"]}, "a"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "type": "string", "pattern": "^z"}, "z"),
        ({"properties": {"a": {"const": 1}}, "required": ["a", "b"]}, {"a": 1}),
        ({"type": "object", "required": ["a"]}, {}),
        (CITY | {"anyOf": [{"type": "object"}]}, {}),
        ({"$ref": "#/$defs/n", "minimum": 5, "$defs": {"n": {"type": "integer"}}}, 1),
        ({"enum": [1], "type": "string"}, 1),
    ],
)
def test_a_made_up_reply_follows_xgrammars_reading(dialect, schema, answer):
    assert json.loads(message(FakeEndpoint(dialect), **under(schema))["content"]) == answer


@pytest.mark.parametrize(
    ("source", "parses"),
    [
        ('root ::= "a_b" [_] # a_b\n\nother ::=\n  "c" |\n  ("d"\n | "e")', True),
        ('root ::= a_b\na_b ::= "a"', False),
        ('root ::= "a"\n | "b"', False),
    ],
)
def test_what_llama_cpp_cannot_parse_is_dropped(source, parses):
    assert llamacpp.parses(source) == parses
    assert ("fake" not in message(FakeEndpoint("llamacpp"), grammar=source)["content"]) == parses


@pytest.mark.parametrize(
    ("dialect", "fields", "texts"),
    [
        ("vllm", {}, 2),
        ("sglang", {}, 3),
        ("transformers", {}, 1),
        ("transformers", {"generation_config": '{"do_sample": true}'}, 2),
    ],
)
def test_whether_a_seed_repeats(dialect, fields, texts):
    fake = FakeEndpoint(dialect)
    assert len({message(fake, seed=seed, temperature=1, **fields)["content"] for seed in (1, 1, 2)}) == texts


@pytest.mark.parametrize("dialect", ["openai", "tgi", "vllm", "sglang", "llamacpp", "transformers"])
def test_a_long_prompt_overflows(dialect):
    with pytest.raises(hf.ContextOverflow):
        FakeEndpoint(dialect, context_length=50).client().chat("word " * 60)


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llamacpp", "transformers"])
def test_an_answer_ends_where_the_context_does(dialect):
    client = FakeEndpoint(dialect, context_length=50).script("word " * 60).client()
    result = client.chat("Hi")
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 50)


def test_ollama_shortens_a_long_prompt_in_silence():
    messages = [{"role": "user", "content": "word " * 60}]
    assert (
        post(FakeEndpoint("ollama", context_length=50), messages=messages).json()["usage"]["prompt_tokens"]
        == 50
    )


class Page(BaseModel):
    link: HttpUrl
    secure: str = Field(pattern="^https://")
    code: str = Field(pattern=r"^[A-Z]+$", min_length=6, max_length=8)
    quoted: str = Field(pattern=r'^"a\\b"\n$')
    capital: str = Field(pattern=r"^\p{Lu}$")
    note: str = Field(max_length=9, examples=["a\nb"])
    size: int = Field(ge=2, le=2**64 - 1)
    day: datetime.date
    key: uuid.UUID
    tags: set[Literal["a", "b"]] = Field(min_length=2)


def visit(
    city: Literal["Paris", "Oslo"],
    code: Annotated[str, Field(pattern=r"\d{3}")],
    day: datetime.date,
    note: Annotated[str, Field(min_length=6)],
): ...


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llamacpp", "ollama"])
def test_hfclient_fits_a_schema_to_the_engine(dialect):
    client = FakeEndpoint(dialect).client()
    assert client.chat("Hi", response_format=Page).parsed.quoted == '"a\\b"\n'
    assert client.text_generation_stream("Hi", response_format=Page).final().parsed.note == "a\nb"


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llamacpp"])
def test_hfclient_fits_tools_and_regexes_to_the_engine(dialect):
    client = FakeEndpoint(dialect).client()
    for choice in ("required", visit):
        assert client.chat("Hi", tools=[visit], tool_choice=choice).tool_calls[0].parsed["city"] == "Paris"
    for pattern, text in {r"(?i)zq\d": "zq1", "(?P<a>zq)": "zq", "z{,2}q": "q", r"\Azq\Z": "zq"}.items():
        assert client.chat("Hi", response_format=hf.Regex(pattern)).text == text


def test_hfclient_gets_round_vllms_limits():
    client = FakeEndpoint("vllm").script("One two three", repeat=True).client()
    assert client.chat("Hi", stop=["v", "x", "y", "z", " three"]).text == "One two"
    assert len(client.chat("Hi", n=2, temperature=0).choices) == 2
