"""The same cases, on the same weights: the local engine, llama-server, vLLM, SGLang and transformers."""

import contextlib
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from hfclient import (
    AuthError,
    ChatCompletionChunk,
    Choice,
    Client,
    ContextOverflow,
    Grammar,
    OutputTruncated,
    Regex,
)
from tests.support.parts import MODEL, ROOT, Person, check_published
from tests.support.servers import free_port, llama_server, url_fixture

QUESTION = "What is the capital of France?"
ANA = "Ana is 31 years old."
SEVEN = 39  # the token "7"
GREEDY = {"temperature": 0, "max_tokens": 60}


BACKENDS = ("local", "llamacpp", "vllm", "sglang", "transformers")
XGRAMMAR = ("vllm", "sglang")


def marked(names):
    return [name if name == "local" else pytest.param(name, marks=pytest.mark.servers) for name in names]


def on(*names):
    return pytest.mark.parametrize("backend", marked(names))


def not_on(*names):
    return on(*(name for name in BACKENDS if name not in names))


needs_grammars = not_on("transformers")


@pytest.fixture(params=marked(BACKENDS))
def backend(request):
    return request.param


@pytest.fixture
def real(request, backend, connect, reuse_smol):
    """A client that has not probed its server yet."""
    if backend == "local":
        return connect(MODEL, backend="local")
    return connect(MODEL, base_url=request.getfixturevalue(url_fixture(backend)))


def test_it_is_detected(request, backend, real, connect):
    if backend != "local":
        real = connect(request.getfixturevalue(url_fixture(backend)))  # so the model is found too
    info = real.wait_until_ready()
    assert (info.dialect, "SmolLM2-135M" in info.model) == (backend, True)
    assert bool(info.version) == (backend != "transformers")  # which has no route for it


def test_chat(real):
    result = real.chat(QUESTION, **GREEDY)
    assert str(result) == result.text == "The capital of France is Paris."
    assert (result.finish_reason, result.parsed, result.tool_calls) == ("stop", None, [])
    assert result.usage.prompt_tokens == 37
    assert (result.meta.attempts, result.meta.validated) == (1, False)


@pytest.mark.all_modes
def test_a_stream_gives_what_the_call_gives(real):
    with real.chat_stream(QUESTION, **GREEDY) as stream:
        chunks = list(stream)
        result = stream.final()
        assert stream.final() is result
    assert all(isinstance(chunk, ChatCompletionChunk) for chunk in chunks)
    pieces = [choice.delta.content or "" for chunk in chunks for choice in chunk.choices]
    assert "".join(pieces) == result.text == "The capital of France is Paris."
    assert [c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason] == ["stop"]
    assert result.usage.total_tokens == 37 + result.usage.completion_tokens


def test_results_fit_the_published_schema(real, backend):
    stream = real.chat_stream(QUESTION, max_tokens=2, top_logprobs=None if backend == "transformers" else 2)
    for chunk in stream:
        check_published(chunk.to_dict(), "CreateChatCompletionStreamResponse")
    check_published(stream.final().to_dict(), "CreateChatCompletionResponse")


def test_text_generation(real):
    options = {"temperature": 0, "max_new_tokens": 5}
    result = real.text_generation("1, 2, 3, 4,", **options)
    assert (result.text, result.finish_reason, result.usage.completion_tokens) == (" 5, 6", "length", 5)
    assert "".join(real.text_generation_stream("1, 2, 3, 4,", **options)) == result.text


@not_on("transformers")
def test_logprobs(real):
    options = {"temperature": 0, "max_tokens": 5}
    first = real.chat(QUESTION, top_logprobs=2, **options).choices[0].logprobs.content[0]
    assert (first.token, first.top_logprobs[0].token, len(first.top_logprobs)) == ("The", "The", 2)
    tokens = list(real.text_generation_stream("1, 2, 3, 4,", logprobs=True, **options).tokens())
    assert [token.text for token in tokens] == [" ", "5", ",", " ", "6"]
    assert all(-3 < token.logprob <= 0 for token in tokens)


@pytest.mark.parametrize(("stop", "text"), [("Pari", "The capital of France is "), ("al of Fr", "The capit")])
def test_no_part_of_a_stop_string_is_delivered(real, stop, text):
    stream = real.chat_stream(QUESTION, stop=[stop, "capital of Spain"], **GREEDY)
    assert "".join(stream.iter_text()) == text
    assert stream.final().finish_reason == "stop"


def test_a_returned_message_can_be_sent_back(real):
    first = real.chat(QUESTION, **GREEDY)
    history = [
        {"role": "user", "content": QUESTION},
        first.message,
        {"role": "user", "content": "And of Italy?"},
    ]
    assert "Rome" in real.chat(history, temperature=0, max_tokens=12).text


def test_a_stop_string_is_not_matched_in_the_prompt(real):
    result = real.text_generation("1, 2, 3, 4,", stop=["4, 5", "7"], temperature=0, max_tokens=12)
    assert (result.text, result.finish_reason) == (" 5, 6, ", "stop")


def test_a_temperature_samples_and_top_k_and_min_p_narrow_it(real):
    def ask(**settings):
        return real.text_generation("My", temperature=2, max_tokens=3, **settings).text

    greedy = real.text_generation("My", temperature=0, max_tokens=3).text
    assert any(ask() != greedy for _ in range(8))
    assert ask(top_k=1) == ask(min_p=0.999) == greedy


@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_logit_bias(real, method):
    assert getattr(real, method)("Hi", logit_bias={SEVEN: 100}, temperature=0, max_tokens=2).text == "77"


def test_repetition_penalty(real):
    text = real.text_generation("1, 2, 3, 4,", repetition_penalty=2, temperature=0, max_tokens=5).text
    assert text != " 5, 6"


@not_on("sglang")  # it ignores a seed
def test_seeds(real):
    texts = [real.text_generation("My", temperature=1.0, seed=seed, max_tokens=6).text for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@needs_grammars
def test_several_choices_are_each_validated(real):
    result = real.chat("Pick digits.", response_format=Regex(r"\d{6}"), n=2, temperature=1.0, max_tokens=20)
    assert [len(choice.message.parsed) for choice in result.choices] == [6, 6]


@needs_grammars
def test_a_model_streams_as_partials(real, backend):
    with real.chat_stream(ANA, response_format=Person, **GREEDY) as stream:
        drafts = list(stream.partials())
        result = stream.final()
    assert result.parsed == Person(name="Ana", age=31)
    assert result.meta.validated
    assert result.meta.unenforced == (["maxLength"] if backend in XGRAMMAR else [])
    assert drafts[-1] == {"name": "Ana", "age": 31}
    assert {"name": "Ana"} in drafts
    assert {"name": "Ana", "age": 3} not in drafts
    assert pickle.loads(pickle.dumps(result)).parsed == result.parsed


@dataclass
class Flag:
    on: bool


class Code(BaseModel):
    digits: str = Field(pattern=r"^\d{3}-[A-C]$")


class Word(BaseModel):
    text: str = Field(pattern=r"\S")


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Bill(BaseModel):
    title: Cat | Dog = Field(discriminator="kind")
    amount: Decimal = Field(validation_alias="totalCost")


class Chain(BaseModel):
    step: Literal[1]
    rest: "list[Chain]" = Field(max_length=0)


FORMATS = {
    "list": (
        Annotated[list[Flag], Field(min_length=1, max_length=1)],
        lambda value: isinstance(value[0], Flag),
    ),
    "literal": (Literal["north", "south"], lambda value: value in ("north", "south")),
    "pattern": (Code, lambda value: re.fullmatch(r"\d{3}-[A-C]", value.digits)),
    "recursive": (Chain, lambda value: value == Chain(step=1, rest=[])),
    "dict": ({"type": "integer", "minimum": 7, "maximum": 9}, lambda value: value in (7, 8, 9)),
    "nullable": (
        {"type": ["integer", "null"], "minimum": 7, "maximum": 9},
        lambda value: value in (7, 8, 9, None),
    ),
    "empty": ({"type": "array", "items": False}, lambda value: value == []),
    "regex": (Regex(r"(?i)id-\d{2}\.[^\W\d] é\Z"), lambda value: len(value) == 9),
    "choice": (Choice(['say "a"', "高领 (b)"]), lambda value: value in ('say "a"', "高领 (b)")),
}


def check_bill(real):
    bill = real.chat("The dog's bill has a total cost of 12.50.", response_format=Bill, **GREEDY).parsed
    assert (type(bill.title) in (Cat, Dog), bill.amount) == (True, Decimal("12.5"))


def check_format(ask, name):
    form, check = FORMATS[name]
    result = ask("Write a long poem.", response_format=form, **GREEDY)
    assert check(result.parsed), name
    assert result.meta.validated


@on("local", "llamacpp")
@pytest.mark.parametrize("method", ["chat", "text_generation"])
@pytest.mark.parametrize("name", FORMATS)
def test_formats_hold_against_the_prompt(real, method, name):
    check_format(getattr(real, method), name)


@on(*XGRAMMAR)
def test_formats_hold_side_by_side(real):
    """At once, since a batch takes these servers little longer than one request."""
    cases = [(real.chat, name) for name in FORMATS]
    # On a bare prompt this model writes white space inside JSON for as long as xgrammar allows, without end.
    cases += [(real.text_generation, name) for name in ("literal", "regex", "choice")]
    with ThreadPoolExecutor(len(cases) + 1) as pool:
        checks = [pool.submit(check_bill, real), *(pool.submit(check_format, *case) for case in cases)]
    for check in checks:
        check.result()


@on("local", "llamacpp")
def test_unions_aliases_decimals_and_loose_patterns(real):
    check_bill(real)
    assert real.chat("Reply with the text: hi", response_format=Word, **GREEDY).parsed.text.strip()


@needs_grammars
def test_a_grammar(real):
    source = 'root ::= day_name\n  " " [1-9]\nday_name ::= "Mon" | "Tue"  # two are enough'
    result = real.chat("Write a long poem.", response_format=Grammar(source), **GREEDY)
    assert re.fullmatch("(Mon|Tue) [1-9]", result.parsed)
    assert result.meta.validated == ("in this process" in result.meta.answered_by)


@needs_grammars
def test_nested_counts_still_constrain_and_a_cut_text_is_not_matched(real):
    with pytest.raises(OutputTruncated) as caught:
        real.chat(QUESTION, response_format=Regex(r"([ab]{1,50} ?){40,50}\."), temperature=0, max_tokens=8)
    assert set(caught.value.partial_text) <= set("ab ")


def forecast(city: Literal["Paris", "Oslo"]):
    """Look up tomorrow's weather."""


@not_on("llamacpp", "transformers")  # llama.cpp shows no tools under this model's template
def test_a_forced_call_is_valid(real):
    result = real.chat("Forecast for Oslo?", tools=[forecast], tool_choice=forecast, **GREEDY)
    call = result.tool_calls[0]
    assert (call.function.name, call.parsed["city"] in ("Paris", "Oslo")) == ("forecast", True)
    assert result.text == ""


@needs_grammars
def test_a_cut_object_is_truncated(real):
    with pytest.raises(OutputTruncated, match="max_tokens") as caught:
        real.chat(ANA, response_format=Person, temperature=0, max_tokens=4)
    assert caught.value.partial_text.startswith("{")
    assert caught.value.result.usage.completion_tokens == 4


def test_a_prompt_past_the_context(real, backend):
    with pytest.raises(ContextOverflow) as caught:
        real.chat("word " * 9000)
    error = pickle.loads(pickle.dumps(caught.value))
    assert 1024 <= error.context_length < 9000
    if backend == "vllm":  # it stops counting at the limit
        assert error.prompt_tokens is None
    else:
        assert error.prompt_tokens > 9000
    assert error.status == 400


def test_our_own_token_limit_does_not_overflow(real):
    assert real.text_generation("1, 2, 3, 4,", stop="6", temperature=0).text == " 5, "


@pytest.mark.all_modes
def test_a_stream_left_early_harms_nothing(real):
    with real.text_generation_stream("1, 2, 3,", max_tokens=900, temperature=0) as stream:
        assert next(stream).startswith(" ")
    assert real.chat(QUESTION, **GREEDY).finish_reason == "stop"


@pytest.mark.parametrize(
    ("backend", "mode", "count"),
    [
        ("local", "asyncio", 8),
        pytest.param("llamacpp", "sync", 8, marks=pytest.mark.servers),  # twice its slots
    ],
)
def test_every_ticket_comes_back_valid(real, count):
    workload = json.loads((ROOT / "tests" / "data" / "tickets.json").read_text(encoding="utf-8"))
    items = workload["items"][:count]

    def extract(item):
        messages = [
            {"role": "system", "content": workload["system"]},
            {"role": "user", "content": item["text"]},
        ]
        return real.chat(
            messages, response_format=workload["schema"], temperature=0, max_tokens=workload["max_tokens"]
        )

    with ThreadPoolExecutor(count) as pool:
        results = list(pool.map(extract, items))
    assert len(results) == count
    right = []
    for result, item in zip(results, items, strict=True):
        jsonschema.validate(json.loads(result.text), workload["schema"])
        right += [result.parsed[key] == value for key, value in item["labels"].items()]
    assert sum(right) / len(right) > 0.6  # or replies have gone to the wrong callers


@pytest.mark.servers
@pytest.mark.all_modes
def test_a_call_made_before_llama_server_has_loaded(connect, tmp_path):
    port = free_port()
    with contextlib.ExitStack() as running:

        def start_server(status):
            if status.attempt == 1:
                running.enter_context(llama_server(tmp_path / "server.log", port=port))

        # The default three retries could run out before a slow machine has even opened the port.
        client = connect(f"http://127.0.0.1:{port}", on_status=start_server, max_retries=12)
        stream = client.chat_stream(QUESTION, **GREEDY)
        assert "".join(stream.iter_text()) == "The capital of France is Paris."


@pytest.mark.servers
def test_llama_server_with_a_key(tmp_path):
    with llama_server(tmp_path / "server.log", "--api-key", "the-right-key") as url:
        with Client(url, api_key="the-right-key") as client:
            assert client.wait_until_ready().version
            assert "Paris" in client.chat(QUESTION, **GREEDY).text
        with Client(url, api_key="the-wrong-key") as client, pytest.raises(AuthError):
            client.chat(QUESTION)
