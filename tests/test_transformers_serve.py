"""What the dialect reports of `transformers serve`. What it mends is in test_parity.py."""

import json
import warnings

import pytest

from hfclient import (
    Choice,
    Grammar,
    OutputInvalid,
    OutputTruncated,
    Regex,
    Unsupported,
    UsageError,
    check_schema,
)
from tests.support.fake import USAGE, chunk, document, events, says
from tests.support.parts import MODEL, Person, weather, weather_lessons

QUESTION = "What is the capital of France?"
ANSWER = "The capital of France is Paris."
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def real(connect, transformers_url):
    return connect(MODEL, base_url=transformers_url)


@pytest.mark.all_modes
def test_a_first_plain_chat_samples(real):
    assert real.chat(QUESTION, temperature=5, seed=1, max_tokens=3).text != "The capital of"


@pytest.mark.parametrize("setting", [{"top_k": 900}, {"top_p": 0.999}, {"min_p": 0.0001}])
def test_a_sampling_setting_samples_without_a_temperature(real, setting):
    texts = {real.text_generation("My", seed=seed, max_tokens=2, **setting).text for seed in (1, 2)}
    assert len(texts) == 2


@pytest.mark.parametrize(
    "setting", [{"logprobs": True}, {"top_logprobs": 2}, {"presence_penalty": 2}, {"frequency_penalty": 2}]
)
def test_an_ignored_setting_warns(real, setting):
    with pytest.warns(UserWarning, match=f"ignores {next(iter(setting)).removeprefix('top_')}"):
        assert real.chat(QUESTION, **setting, max_tokens=2).text == "The capital"


def test_a_setting_without_effect_is_silent_and_undoes_no_other(real):
    idle = {"logprobs": False, "presence_penalty": 0, "frequency_penalty": 0, "n": 1, "top_k": 0}
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert real.text_generation("1, 2, 3,", repetition_penalty=2, max_tokens=3, **idle).text != " 4,"


def test_the_text_beside_a_past_call_is_not_lost_in_silence(real):
    history = weather_lessons()[:3]
    history[1]["content"] = "Let me look."
    with pytest.warns(UserWarning, match="drops the text"):
        real.chat(history, max_tokens=1)


@pytest.mark.parametrize("given", ['{"min_new_tokens": 12}', {"min_new_tokens": 12}])
def test_the_callers_generation_config_is_joined_with_ours(real, given):
    options = {"top_k": 1, "temperature": 2, "max_tokens": 12}
    result = real.chat(QUESTION, extra_body={"generation_config": given}, **options)
    assert (result.text.startswith(ANSWER), result.finish_reason) == (True, "length")


def test_a_constraint_is_listed_and_validated(real):
    result = real.chat(QUESTION, response_format=Choice([ANSWER, "No idea."]), **GREEDY)
    assert (result.parsed, result.meta.validated, result.meta.unenforced) == (ANSWER, True, ["enum"])
    result = real.text_generation("[1, 2]\n[1, 2]\n[1, 2]\n", response_format=list[int], stop="\n", **GREEDY)
    assert (result.parsed, result.meta.unenforced) == ([1, 2], ["items", "type"])
    with pytest.raises(OutputInvalid, match="could not enforce .*required") as caught:
        real.chat(QUESTION, response_format=Person, **GREEDY)
    assert caught.value.result.meta.unenforced == check_schema(Person, dialect="transformers").unenforced


@pytest.mark.parametrize("choice", ["required", weather])
def test_a_call_that_cannot_be_forced_is_an_error(real, choice):
    with pytest.raises(OutputInvalid, match="calls no tool.*could not enforce tool_choice"):
        real.chat(QUESTION, tools=[weather], tool_choice=choice, stop=" ", **GREEDY)


# The rest needs no server, or a model whose calls the server can parse, which SmolLM2 is not.


@pytest.fixture
def scripted(connect, server):
    return connect("m", base_url=server.url, dialect="transformers")


@pytest.mark.parametrize(
    ("entry", "dialect"),
    [
        ({"id": "org/m", "owned_by": "org", "status": {"value": "unloaded"}}, "transformers"),
        ({"id": "/models/m", "owned_by": "local", "status": {"value": "loaded"}}, "transformers"),
        ({"id": "gpt2", "owned_by": "", "status": {"value": "loaded"}}, "transformers"),
        ({"id": "m", "owned_by": "llamacpp", "status": {"value": "loaded"}}, "llamacpp"),
        ({"id": "m", "owned_by": "llama-swap", "status": {"value": "loaded"}}, "openai"),
        ({"id": "org/m", "owned_by": "org", "status": "loaded"}, "openai"),
    ],
)
def test_detection(connect, server, entry, dialect):
    server.pages["/v1/models"] = document({"data": [entry | {"created": 1}]})
    assert connect(server.url).wait_until_ready().dialect == dialect


@pytest.mark.parametrize(
    ("setting", "error"),
    [
        ({"n": 2}, Unsupported),
        ({"response_format": Regex("a+")}, Unsupported),
        ({"response_format": Grammar('root ::= "a"')}, Unsupported),
        ({"extra_body": {"generation_config": "do_sample"}}, UsageError),
        ({"extra_body": {"generation_config": "[]"}}, UsageError),
    ],
)
def test_refusals_come_before_anything_is_sent(scripted, server, setting, error):
    with pytest.raises(error):
        scripted.chat("Hi", **setting)
    assert server.posts == []


def test_no_schema_is_said_to_be_enforced():
    assert check_schema({"description": "Anything"}, dialect="transformers").unenforced == ["type"]


def test_the_model_sees_only_the_tools_that_it_may_call(scripted, server):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    server.script(says("", "tool_calls", tool_calls=[call]), says("Hello"))
    result = scripted.chat("Hi", tools=[Person, weather], tool_choice=weather)
    assert (result.tool_calls[0].parsed, result.meta.unenforced) == ({"city": "Oslo"}, ["tool_choice"])
    scripted.chat("Hi", tools=[weather], tool_choice="none")
    named, none = (seen.body for seen in server.posts)
    assert ([tool["function"]["name"] for tool in named["tools"]], "tools" in none) == (["weather"], False)


@pytest.mark.all_modes
@pytest.mark.parametrize("streamed", [False, True])
def test_a_dropped_call_after_a_whole_one_is_a_truncation(scripted, server, streamed):
    function = {"name": "weather", "arguments": json.dumps({"city": "Oslo"})}
    calls = [{"index": 0, "id": "1", "type": "function", "function": function}]
    usage = chunk() | {"choices": [], "usage": USAGE}
    stream = events(chunk(tool_calls=calls), chunk(reason="tool_calls"), usage)
    server.script(stream if streamed else says("", "tool_calls", tool_calls=calls))

    def ask(limit):
        if streamed:
            return scripted.chat_stream("Hi", tools=[weather], max_tokens=limit).final()
        return scripted.chat("Hi", tools=[weather], max_tokens=limit)

    result = ask(USAGE["completion_tokens"] + 1)
    assert (result.finish_reason, result.tool_calls[0].parsed) == ("tool_calls", {"city": "Oslo"})
    with pytest.raises(OutputTruncated):
        ask(USAGE["completion_tokens"])
