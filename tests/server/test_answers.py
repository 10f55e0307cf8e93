"""Quotes, confidence and closing through `hfclient serve`, in checkpoints, and on real servers."""

import json
import math
from datetime import date
from decimal import Decimal
from typing import Literal

import httpx
import pytest
from pydantic import BaseModel

import hfclient as hf
from hfclient import Client, Quoted
from hfclient.testing import FakeEndpoint, Reply
from tests.support.served import served

TEXT = "Café Ruiz billed 1.542,24 on 03/04/2025."


class Bill(BaseModel):
    vendor: Quoted[str]
    issued: Quoted[date]
    total: Quoted[Decimal]
    kind: Literal["goods", "services"]
    notes: list[str]


SETTINGS = {
    "response_format": Bill,
    "locale": "de",
    "on_limit": "close",
    "confidence": True,
    "max_tokens": 70,
}


@pytest.fixture(scope="module")
def url(tiny_folder):
    with served(tiny_folder, backend="local") as address:
        yield address


def figures(result):
    return {key: (one.span, round(math.log(one.confidence), 1)) for key, one in result.evidence.items()}


@pytest.mark.all_modes
def test_our_client_gets_the_local_result(connect, url, tiny):
    settings = SETTINGS | {"source": TEXT, "show_schema": False}
    local, client = tiny.chat("Read it.", **settings), connect(base_url=url)
    with client.chat_stream("Read it.", **settings) as stream:
        streamed = stream.final()
    for result in (client.chat("Read it.", **settings), streamed):
        assert (result.parsed, result.meta.closed) == (local.parsed, local.meta.closed)
        assert [one.span for one in result.evidence.values()] == [one.span for one in local.evidence.values()]
        assert result.evidence["/kind"].options == pytest.approx(local.evidence["/kind"].options, abs=0.01)
        assert result.meta.unenforced == []
    assert client.text_generation(TEXT, **SETTINGS).evidence["/total"].confidence is not None


def test_any_client_gets_evidence_and_closed_on_each_choice(url):
    schema = {"type": "array", "items": {"type": "number", "x-quoted": True}, "minItems": 1}
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "n": 2}
    plain = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300).json()
    assert "evidence" not in plain["choices"][0]
    body |= {"source": "only 1.542", "locale": "de", "on_limit": "close", "confidence": True}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    for choice in httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300).json()["choices"]:
        assert choice["evidence"]["/0"]["span"] == [5, 10]
        assert 0 <= choice["evidence"]["/0"]["confidence"] <= 1
        assert (choice["finish_reason"], type(choice["closed"])) == ("stop", list)


def test_errors_keep_their_meaning(connect, url):
    client = connect(base_url=url)
    with pytest.raises(hf.OutputInvalid, match="locale") as caught:
        client.chat(TEXT, response_format=Quoted[date], validation_retries=1)
    assert caught.value.code == "ambiguous_quote"
    with pytest.raises(hf.BadRequest, match="too small"):
        client.chat(TEXT, **SETTINGS | {"max_tokens": 2})


def test_a_gateway_validates_quotes_and_cannot_close(connect):
    with FakeEndpoint() as fake, served("m", base_url=fake.url) as url:
        client = connect(base_url=url, dialect="hfclient")
        fake.script(Reply('"Acme"'), Reply('"café ruiz"'))
        result = client.chat(TEXT, response_format=Quoted[str], validation_retries=1)
        assert (result.parsed, result.meta.unenforced) == ("Café Ruiz", ["x-quoted"])
        with pytest.raises(hf.HFClientError, match="cannot end a loop"):
            client.chat(TEXT, on_limit="close")


def test_a_checkpoint_keeps_evidence_and_closed(tiny, tmp_path):
    def run(**changes):
        settings = SETTINGS | {"max_tokens": 55} | changes
        return list(tiny.batch([TEXT], checkpoint=tmp_path / "c", progress=False, **settings))

    ((first,), (again,)) = run(), run()
    assert again.resumed
    assert first.result.meta.closed == again.result.meta.closed != []
    assert (again.result.evidence, again.result.parsed) == (first.result.evidence, first.result.parsed)
    example = [(TEXT, first.result.parsed)]
    changes = {"locale": "fr", "on_limit": None, "confidence": False, "source": TEXT, "examples": example}
    for name, value in (changes | {"show_schema": True}).items():
        with pytest.raises(hf.UsageError, match=f"other settings.*{name}"):
            run(**{name: value})


def test_settings_at_their_defaults_leave_the_fingerprint_alone(tiny, tmp_path):
    unset = {"on_limit": "raise", "confidence": False, "examples": [], "max_examples": 3, "locale": None}
    for settings in ({}, unset):
        (item,) = tiny.batch(["Hi"], checkpoint=tmp_path / "c", progress=False, max_tokens=2, **settings)
    assert item.resumed
    assert "choices" not in json.loads((tmp_path / "c").read_text().splitlines()[1])


def test_llama_server_gives_confidence_from_before_the_mask(llama_url):
    class Facts(BaseModel):
        city: Literal["Quito"]
        big: bool

    settings = {"response_format": Facts, "confidence": True, "temperature": 0, "show_schema": False}
    with Client(base_url=llama_url) as client:
        result = client.chat("Ana lives in Paris.", **settings)
        with client.chat_stream("Ana lives in Paris.", **settings) as stream:
            assert figures(stream.final()).keys() == figures(result).keys()
    assert result.evidence["/city"].confidence < 0.001
    assert result.choices[0].logprobs is None
    options = result.evidence["/big"].options
    assert options is None or sum(options.values()) == pytest.approx(1)


def test_a_real_server_is_held_to_the_source_by_validation(llama_url):
    class Person(BaseModel):
        name: Quoted[str]
        age: Quoted[int]

    examples = [("Bo Li is 52.", Person(name="Bo Li", age=52)), ("Eva is 9.", Person(name="Eva", age=9))]
    with Client(base_url=llama_url) as client:
        result = client.chat(
            "Ana is 31.", response_format=Person, examples=examples, temperature=0, max_tokens=60
        )
    assert result.parsed == Person(name="Ana", age=31)
    assert result.evidence["/age"].span == (7, 9)
