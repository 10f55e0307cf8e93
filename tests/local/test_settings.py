"""Each setting of a call takes effect on the local engine."""

import time
import types

import pytest
import torch
import transformers

import hfclient as hf
from hfclient import Client, LocalOptions
from hfclient.backends import base
from hfclient.backends.runtimes import run_sync
from hfclient.types.results import Meta
from local_backend import reply as replies
from local_backend.chat.parser import ParsedDelta
from local_backend.engine.loaded_model import LoadedModel, RequestGroup
from local_backend.engine.outputs import OutputQueue, TokenOutput
from tests.support.parts import small_tokenizer

BASE = {"seed": 1, "temperature": 1.0, "max_tokens": 30, "logit_bias": {2: -100}}


@pytest.fixture(scope="module")
def small(small_folder):
    with Client(small_folder, backend="local") as client:
        yield client


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 2},
        {"temperature": 0.2},
        {"top_p": 0.3},
        {"top_k": 3},
        {"min_p": 0.5},
        {"repetition_penalty": 2},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {2: -100, 50: 5}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_sampling_setting_changes_the_text_and_repeats(small, change):
    plain, changed, again = (small.chat("Hi", **BASE | one).text for one in ({}, change, change))
    assert plain != changed == again


@pytest.mark.parametrize("name", ["max_tokens", "max_new_tokens", "max_completion_tokens"])
def test_the_limit_by_each_name(small, name):
    result = small.chat("Hi", **{name: 5})
    assert (result.usage.completion_tokens, result.finish_reason) == (5, "length")


def test_choices_differ_and_usage_counts_the_prompt_once(connect, small_folder):
    client = connect(small_folder, backend="local")
    one, three = client.chat("Hi", **BASE), client.chat_stream("Hi", n=3, **BASE).final()
    texts = [choice.message.content for choice in three.choices]
    assert (texts[0], len(set(texts))) == (one.text, 3)
    prompt = len(small_tokenizer().encode("<s>Hi</s>"))
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (prompt, 90)
    assert three.usage.total_tokens == prompt + 90


def test_logprobs_are_those_of_the_plain_model(small, small_folder):
    stream = small.text_generation_stream("Hi", top_logprobs=3, **BASE | {"max_tokens": 8})
    tokens, prompt = list(stream.tokens()), small_tokenizer().encode("Hi")
    tokens = [token for token in tokens if token.id is not None]
    model = transformers.AutoModelForCausalLM.from_pretrained(small_folder)
    logits = model(torch.tensor([prompt + [token.id for token in tokens]])).logits[0, len(prompt) - 1 : -1]
    entries = stream.final().choices[0].logprobs.content
    for token, entry, row in zip(tokens, entries, logits.detach().log_softmax(-1), strict=True):
        assert token.logprob == entry.logprob == pytest.approx(float(row[token.id]), abs=1e-4)
        best = [other.logprob for other in entry.top_logprobs]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert len(entries) == 8
    assert small.chat("Hi", max_tokens=1).choices[0].logprobs is None


def test_logprobs_under_a_mask(small):
    result = small.chat("Hi", response_format=hf.Regex("Q[XZ]"), top_logprobs=5)
    forced, chosen = result.choices[0].logprobs.content
    assert (forced.token, forced.bytes, forced.logprob) == ("Q", [81], 0)
    assert {other.token for other in chosen.top_logprobs} == {"X", "Z"}
    assert torch.tensor([other.logprob for other in chosen.top_logprobs]).exp().sum() == pytest.approx(1)


def test_a_template_that_reads_only_content_parts(small_folder, puppet):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %};{% endfor %}"
    with Client(small_folder, backend="local", local=LocalOptions(chat_template=template)) as client:
        client.chat("Hi", max_tokens=1)
    assert puppet.prompt == "Hi;"


def test_template_variables_are_text_unless_they_name_a_token(small_folder, puppet):
    options = LocalOptions(chat_template="{{ bos_token }}{{ documents[0].text }}")
    variables = {"documents": [{"text": "a</s>"}], "bos_token": "<pad>"}
    with Client(small_folder, backend="local", local=options) as client:
        client.chat("Hi", chat_template_kwargs=variables)
    assert puppet.prompt == "<pad>a</s>"
    assert [token for token in puppet.prompt_tokens if token < 3] == [0]


def test_validation_retries_show_the_model_its_mistake(tiny, puppet):
    puppet.wants("[1, 1]")
    with pytest.raises(hf.OutputInvalid) as caught:
        tiny.chat("Hi", response_format={"type": "array", "uniqueItems": True}, validation_retries=1)
    assert "[1, 1]<|im_end|>" in puppet.prompt
    assert "That answer is not valid" in puppet.prompt
    assert caught.value.result.usage.prompt_tokens > len(puppet.prompt_tokens)


class TestWaiting:
    """A caller with `timeout=10` wakes after each 6 seconds of a made-up clock. Its answer takes 60."""

    @pytest.fixture
    def wait(self, monkeypatch):
        clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: 0)
        for module in (replies, base):
            monkeypatch.setattr(module, "time", clock)

        def wait(engine_works_until, deadline=None):
            outputs = OutputQueue()

            async def pass_time(future, seconds):
                clock.now += min(seconds, 6)
                if clock.now >= 60:
                    outputs.put(TokenOutput(0, hf.Token(5, "a"), ParsedDelta(content="a"), None))
                return future.done()

            settings = types.SimpleNamespace(timeout=10, deadline=deadline)
            context = base.CallContext(settings, types.SimpleNamespace(wait=pass_time))
            group = RequestGroup([None], 1, [], last_step_time=lambda: min(clock.now, engine_works_until))
            try:
                reply = replies.LocalReply("m", group, outputs, context, Meta())
                return run_sync(reply.read()).token.text, clock.now
            except hf.RequestTimeout as error:
                return str(error), clock.now

        return wait

    def test_time_behind_other_requests_is_not_a_stall(self, wait):
        assert wait(engine_works_until=60) == ("a", 60)

    def test_a_stalled_engine_is(self, wait):
        message, seconds = wait(engine_works_until=25)
        assert ("no progress" in message, seconds) == (True, 35)

    def test_the_deadline_counts_the_queue(self, wait):
        message, seconds = wait(engine_works_until=60, deadline=45)
        assert ("deadline" in message, seconds) == (True, 45)

    def test_every_step_is_reported_to_every_request(self, small, monkeypatch):
        groups, prepare = [], LoadedModel.prepare
        monkeypatch.setattr(LoadedModel, "prepare", lambda *args: groups.append(prepare(*args)) or groups[-1])
        small.chat("Hi", max_tokens=1)
        between = time.monotonic()
        small.chat("Hi", max_tokens=3)
        assert groups[0].last_step_time() > between
