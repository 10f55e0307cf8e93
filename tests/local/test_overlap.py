"""Overlap scheduling: a step is launched before the last one's tokens are read, and no answer changes."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import hfclient as hf
from hfclient import Client, Generate, Guide, LocalOptions, Regex, Write
from local_backend.engine import engine, sampling
from local_backend.engine.request import RequestState
from local_backend.runners.runner import RaggedRunner
from tests.support.overlap import schedule_as_on_cuda
from tests.support.parts import SENTENCE, Person, random_model, save_small

ENDLESS = {"logit_bias": {2: -100}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("overlap"), random_model("Llama"))


@pytest.fixture
def events(monkeypatch):
    """Makes the engine act as on a GPU, and lists its launches and its reads."""
    schedule_as_on_cuda(monkeypatch)
    seen, forward = [], RaggedRunner.forward

    def launch(runner, spans):
        seen.append("ahead" if any(span.sequence.in_flight for span in spans) else "launch")
        return forward(runner, spans)

    monkeypatch.setattr(RaggedRunner, "forward", launch)
    monkeypatch.setattr(sampling, "to_host", lambda table: lambda: seen.append("read") or table.tolist())
    return seen


class Alternating(Guide):
    def get_next_instruction(self, state):
        return Write([40, 41]) if state % 7 == 5 else Generate(range(50, 200))

    def get_next_state(self, state, token_id):
        return state + 1

    def is_final_state(self, state):
        return state > 40


CALLS = [
    {},
    {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.4, "frequency_penalty": 0.5},
    {"temperature": 1, "logit_bias": {2: 3}, "n": 3},  # ends early
    {"temperature": 1, "stop": ["a", "in"], "logprobs": True, "top_logprobs": 2},
    {"temperature": 1, "response_format": Person},
    {"response_format": Person, "confidence": True},
    {"temperature": 1, "response_format": Regex("[a-z]{9} and then [0-9]{4,9}!"), "logprobs": True},
    {"temperature": 1, "response_format": Alternating()},
    {"max_tokens": 1},
]


def ask(client, number):
    settings = {"max_tokens": 70, "seed": number} | CALLS[number % len(CALLS)]
    try:
        result = client.chat(f"{SENTENCE * (number % 3)} {number}", **settings)
    except hf.OutputTruncated as error:
        result = error.result
    logprobs = [
        one.logprob for choice in result.choices if choice.logprobs for one in choice.logprobs.content
    ]
    answers = [(choice.message.content, choice.finish_reason) for choice in result.choices]
    return answers, result.usage.completion_tokens, pytest.approx(logprobs, abs=1e-3)


@pytest.fixture(scope="module")
def expected(folder):
    with Client(folder, backend="local", local=LocalOptions(fast_paths=False)) as client:
        return [ask(client, number) for number in range(27)]


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize(("callers", "cache_tokens"), [(1, None), (9, None), (9, 320)])
def test_answers_are_those_of_the_plain_path(
    folder, expected, events, monkeypatch, always, callers, cache_tokens
):
    schedule_as_on_cuda(monkeypatch, always_ahead=always)
    monkeypatch.setattr(engine, "_MANY_STREAMS", 3)  # whose text, and stop strings, wait for several steps
    with (
        Client(folder, backend="local", local=LocalOptions(cache_tokens=cache_tokens)) as client,
        ThreadPoolExecutor(callers) as pool,
    ):
        found = list(pool.map(lambda number: ask(client, number), range(27)))
    assert [(answers, count, near.expected) for answers, count, near in found] == expected
    assert "ahead" in events or (callers > 1 and not always)


def test_free_text_runs_ahead_and_an_answer_with_much_forced_text_does_not(folder, events):
    with Client(folder, backend="local") as client:
        client.wait_until_ready()
        events.clear()
        client.text_generation("Hi", max_tokens=100, temperature=2, seed=0, **ENDLESS)
        assert Counter(events)["ahead"] > 70
        assert all(events[at + 1] == "read" for at, event in enumerate(events[:-1]) if event == "ahead")
        client.text_generation("Hi", max_tokens=1)  # so that no step of the last call is left
        events.clear()
        client.text_generation("Hi", response_format=Regex("([a-z] and so on, ){20}"), max_tokens=400)
        assert "ahead" not in events


def test_text_is_sent_after_the_next_launch(folder, events, monkeypatch):
    send = RequestState._send_token
    monkeypatch.setattr(RequestState, "_send_token", lambda *given: (events.append("text"), send(*given)))
    with Client(folder, backend="local") as client:
        client.wait_until_ready()
        events.clear()
        client.text_generation("Hi", max_tokens=3, temperature=2, seed=0, **ENDLESS)
    assert events == ["launch", "read", *["launch", "text", "read"] * 2, "text"]


def test_an_end_token_that_is_replaced_leaves_no_trace_in_the_cache(folder, events, monkeypatch):
    schedule_as_on_cuda(monkeypatch, always_ahead=True)
    template = "{% for turn in messages %}<s>{{ turn.content }}</s>{% endfor %}<think>"
    replies = []
    for fast_paths in (True, False):
        options = LocalOptions(chat_template=template, fast_paths=fast_paths)
        with Client(folder, backend="local", local=options) as client:
            settings = {"response_format": Regex("[a-z]{30}"), "temperature": 1, "logit_bias": {2: 4}}
            results = [client.chat("Hi", seed=seed, **settings) for seed in range(4)]
            replies.append([(result.reasoning, result.text) for result in results])
    assert replies[0] == replies[1]
    assert "ahead" in events


@pytest.mark.parametrize("part", ["forward", "logits"])
def test_a_pass_that_fails_while_tokens_are_in_flight_is_run_again(folder, events, monkeypatch, part):
    with Client(folder, backend="local") as client:
        settings = {"max_tokens": 60, "temperature": 2, "seed": 0, **ENDLESS}
        expected = client.text_generation("Hi", **settings).text
        work, failures = getattr(RaggedRunner, part), []

        def fragile(*given):
            if events.count("ahead") % 5 == 4 and len(events) not in failures and "ahead" in events[-2:]:
                failures.append(len(events))
                raise RuntimeError("out of memory")
            return work(*given)

        monkeypatch.setattr(RaggedRunner, part, fragile)
        assert client.text_generation("Hi", **settings).text == expected
        assert failures


def test_a_device_that_fails_fails_the_call_and_not_the_engine(folder, events, monkeypatch):
    def to_host(table):
        def read():
            if events[-1] == "ahead":
                raise RuntimeError("an illegal memory access")
            return table.tolist()

        return read

    monkeypatch.setattr(sampling, "to_host", to_host)
    with Client(folder, backend="local") as client:
        with pytest.raises(hf.ServerError, match="illegal memory access"):
            client.text_generation("Hi", max_tokens=60, temperature=2, seed=0, **ENDLESS)
        assert client.text_generation("Hi", max_tokens=2, **ENDLESS).usage.completion_tokens == 2
