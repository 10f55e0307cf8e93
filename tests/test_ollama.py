"""Against a real Ollama."""

import pytest

from hfclient import Choice, ContextOverflow, Image, NotFound, Unsupported
from tests.support.parts import Person, check_published, weather, weather_lessons
from tests.support.vision import asking, noise

GREEDY = {"temperature": 0, "max_tokens": 60}


@pytest.fixture
def ollama(connect, ollama_url):
    return connect(ollama_url)


def test_it_is_detected(ollama):
    info = ollama.wait_until_ready()
    assert (info.dialect, info.model, info.version[0].isdigit()) == ("ollama", "smol:latest", True)


@pytest.mark.all_modes
def test_chat_streamed_or_not(ollama):
    stream = ollama.chat_stream("What is the capital of France?", stop="Paris", top_logprobs=1, **GREEDY)
    chunks, result = list(stream), stream.final()
    assert result.text == ollama.chat("What is the capital of France?", stop="Paris", **GREEDY).text
    assert (result.text, result.usage.prompt_tokens) == ("The capital of France is ", 16)
    assert result.choices[0].logprobs.content[0].top_logprobs[0].token == "The"
    check_published(chunks[0].to_dict(), "CreateChatCompletionStreamResponse")


def test_a_prompt_is_continued_without_the_chat_template(ollama):
    options = {"temperature": 0, "max_new_tokens": 5, "repetition_penalty": 1, "top_k": 5}
    result = ollama.text_generation("1, 2, 3, 4,", **options)
    assert (result.text, result.finish_reason, result.usage.prompt_tokens) == (" 5, 6", "length", 11)
    tokens = list(ollama.text_generation_stream("1, 2, 3, 4,", logprobs=True, **options).tokens())
    assert [token.text for token in tokens] == [" ", "5", ",", " ", "6"]
    assert all(token.logprob <= 0 for token in tokens)


@pytest.mark.parametrize("method", ["chat", "text_generation"])
def test_constraints(ollama, method):
    ask = getattr(ollama, method)
    assert isinstance(ask("Write a poem.", response_format=Person, **GREEDY).parsed, Person)
    assert ask("Write a poem.", response_format=Choice(["north", "south"]), **GREEDY).text in (
        "north",
        "south",
    )


def test_tools(ollama):
    for result in (
        ollama.chat(weather_lessons(), tools=[weather], **GREEDY),
        ollama.chat_stream(weather_lessons(), tools=[weather], **GREEDY).final(),
    ):
        assert [(call.function.name, call.parsed) for call in result.tool_calls] == [
            ("weather", {"city": "Paris"})
        ]


def test_refusals(ollama, connect, ollama_url):
    with pytest.raises(ContextOverflow):
        ollama.text_generation("word " * 2000)
    with pytest.raises(NotFound):
        connect("absent", base_url=ollama_url).text_generation("Hi")
    with pytest.raises(Unsupported, match="reads only text"):
        ollama.chat(asking("What is this?", Image(noise(0))))
    for ignored in ({"top_k": 5}, {"n": 2}, {"tools": [weather], "tool_choice": "required"}):
        with pytest.raises(Unsupported):
            ollama.chat("Hi", **ignored)
