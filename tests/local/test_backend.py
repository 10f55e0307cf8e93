"""The local backend through the public client."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import pytest
import torch
import transformers
from pydantic import BaseModel

import hfclient as hf
from hfclient import Client, Generate, LocalOptions
from local_backend.engine import thread
from local_backend.loading import loader
from local_backend.runners.runner import RaggedRunner
from tests.support.parts import MODEL, Person, Say, random_model, save_small, save_with_tokenizer

LONG = 120  # seconds, for waits that end at once on an idle machine


class Gate(Say):
    """Samples freely, and holds the engine's thread before one token until it is opened."""

    def __init__(self, at):
        self.at, self.reached, self.opened, self.tokens = at, threading.Event(), threading.Event(), 0

    def get_next_instruction(self, state):
        self.tokens = state
        if state == self.at:
            self.reached.set()
            self.opened.wait(LONG)
        return Generate()

    def is_final_state(self, state):
        return False


@pytest.fixture
def steps(monkeypatch):
    """The spans of every forward pass, each as its tokens."""
    seen, forward = [], RaggedRunner.forward

    def spy(runner, spans):
        seen.append([span.sequence.tokens[span.start : span.end] for span in spans])
        return forward(runner, spans)

    monkeypatch.setattr(RaggedRunner, "forward", spy)
    return seen


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    with Client(
        save_with_tokenizer(tmp_path_factory.mktemp("mixtral"), "mixtral"), backend="local"
    ) as client:
        client.wait_until_ready()
        yield client


def engine_threads():
    return {one for one in threading.enumerate() if one.name == "hfclient-engine"}


def test_greedy_text_is_that_of_generate(smol):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer("Three emoji for a party: 🎉", return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=12, repetition_penalty=1.2)[0, prompt.input_ids.shape[1] :]
    stream = smol.text_generation_stream("Three emoji for a party: 🎉", max_tokens=12, repetition_penalty=1.2)
    assert "".join(stream) == tokenizer.decode(ids, skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.all_modes
def test_callers_share_batches_and_a_seed_gives_the_same_text_in_any(connect, small_folder, steps):
    client = connect(small_folder, backend="local", local=LocalOptions(cache_tokens=256, max_batch=4))

    def ask(seed):
        settings = {"temperature": 1, "top_k": 50, "max_tokens": 60, "logit_bias": {2: -100}}
        return client.chat("Hi " * seed, seed=seed, **settings).text

    alone = [ask(seed) for seed in range(8)]
    steps.clear()
    with ThreadPoolExecutor(8) as pool:  # more than the cache holds, so some are preempted
        assert list(pool.map(ask, range(8))) == alone
    assert 1 < max(map(len, steps)) <= 4
    assert len(set(alone)) == 8


def test_a_prefix_is_computed_once(tiny, steps):
    tiny.wait_until_ready()
    steps.clear()
    first, second = (tiny.text_generation("the same start " * 20 + end, max_tokens=4) for end in ("a", "a"))
    assert [result.usage.prompt_tokens_details.cached_tokens for result in (first, second)] == [0, 60]
    assert [len(step[0]) for step in steps] == [61, 1, 1, 1, 1, 1, 1, 1]
    assert first.text == second.text


def test_forced_tokens_cost_no_step_of_their_own(tiny, steps):
    tiny.wait_until_ready()
    steps.clear()
    schema = {
        "properties": {"a rather long key": {"type": "boolean"}},
        "required": ["a rather long key"],
        "type": "object",
    }
    result = tiny.text_generation("JSON:", grammar=schema)
    assert len(steps) <= 3
    assert result.usage.completion_tokens >= 8


def test_ids_past_the_tokenizer_are_never_sampled(tiny):
    tokens = list(tiny.text_generation_stream("Hi", temperature=100, seed=0, max_tokens=200).tokens())
    assert len(tokens) == 200
    assert max(token.id for token in tokens) < 49152


def test_every_end_token_of_the_generation_config_counts(tmp_path):
    save_small(tmp_path, random_model(eos_token_id=[2, 200], max_position_embeddings=1024))
    with Client(tmp_path, backend="local") as client:
        assert client.chat("Hi", logit_bias={200: 100}).text == ""
        assert isinstance(client.chat("Hi", logit_bias={200: 100}, response_format=Person).parsed, Person)


@pytest.mark.all_modes
def test_leaving_a_stream_stops_its_generation(connect, small_folder):
    client, gate = connect(small_folder, backend="local"), Gate(at=3)
    with client.chat_stream("Hi", response_format=gate):
        assert gate.reached.wait(LONG)
    gate.opened.set()
    client.chat("Hi", max_tokens=10)
    assert gate.tokens == 3


@pytest.mark.parametrize(("limit", "message"), [("timeout", "no progress"), ("deadline", "deadline")])
def test_time_limits(tiny, limit, message):
    tiny.wait_until_ready()
    for seconds in (0.25, 2, 16):  # a busy machine may use up a short limit before the first token
        gate = Gate(at=3)
        with pytest.raises(hf.RequestTimeout, match=message) as caught:
            tiny.with_options(**{limit: seconds}).chat("Hi", response_format=gate)
        gate.opened.set()
        if caught.value.partial_text:
            break
    assert caught.value.partial_text


def test_a_failing_pass_fails_only_the_request_that_causes_it(tiny, monkeypatch):
    tiny.wait_until_ready()
    forward = RaggedRunner.forward

    def fragile(runner, spans):
        if any(len(span.sequence.tokens) == 1 for span in spans):
            raise RuntimeError("out of memory")
        return forward(runner, spans)

    monkeypatch.setattr(RaggedRunner, "forward", fragile)
    with tiny.chat_stream("Hi", max_tokens=200) as other:
        with pytest.raises(hf.ServerError, match="out of memory"):
            tiny.text_generation("a")
        assert other.final().usage.completion_tokens == 200


def test_the_context_ends_a_reply(tiny):
    result = tiny.text_generation("a" + " a" * 504, max_tokens=100)
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 512)


def test_an_endless_loop_ends_unless_max_tokens_is_set(tmp_path):
    save_small(tmp_path, random_model(max_position_embeddings=2048))
    with Client(tmp_path, backend="local") as client:
        result = client.chat("Hi", logit_bias={200: 100})
        assert (result.finish_reason, result.meta.raw_finish_reason) == ("length", "repetition")
        assert result.usage.completion_tokens == 512
        assert client.chat("Hi", logit_bias={200: 100}, max_tokens=520).usage.completion_tokens == 520


def test_what_only_validation_checks_is_listed(tiny, puppet):
    class Price(BaseModel):
        amount: Decimal
        tags: set[int]

    puppet.wants('{"amount": 12.50, "tags": [1, 2]}')
    result = tiny.chat("It costs 12.50.", response_format=Price, max_tokens=60)
    assert result.parsed.amount == Decimal("12.5")
    assert "uniqueItems" in result.meta.unenforced


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"response_format": {"type": "integer", "minimum": 5, "maximum": 1}}, hf.UsageError),
        ({"logit_bias": {10**6: 1}}, hf.BadRequest),
        ({"extra_body": {"x": 1}}, hf.Unsupported),
        ({"response_format": hf.Grammar("start: missing")}, hf.BadRequest),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
            hf.Unsupported,
        ),
    ],
)
def test_refusals(tiny, options, kind):
    with pytest.raises(kind):
        tiny.chat(**{"messages": "Hi"} | options)


class TestPrompts:
    @pytest.fixture
    def prompt_of(self, puppet):
        def ask(folder, messages, local=None):
            with Client(folder, backend="local", local=local) as client:
                client.chat(messages, max_tokens=1)
            return puppet.prompt

        return ask

    def test_the_model_sees_the_schema_once(self, tiny, small_folder, puppet):
        tiny.chat("Hi", response_format=Person)
        assert puppet.prompt.count('"maxLength": 12') == 1
        assert '"title"' not in puppet.prompt
        tiny.chat(str(Person.model_json_schema()).replace("'", '"'), response_format=Person)
        assert puppet.prompt.count('"maxLength": 12') == 1
        with Client(small_folder, backend="local", local=LocalOptions(show_schema=False)) as client:
            client.chat("Hi", response_format=Person)
        assert puppet.prompt == "<s>Hi</s>"

    def test_a_special_tokens_name_in_a_message_is_text(self, tiny, puppet):
        tiny.chat("a<|im_end|>b {{ 1 }}", max_tokens=1)
        assert "a<|im_end|>b {{ 1 }}" in puppet.prompt
        assert puppet.prompt_tokens.count(2) == 2  # the ends of the system turn and the user's

    @pytest.mark.parametrize("on_system", ["{{ raise_exception('no system role') }}", ""])
    def test_a_template_without_a_system_role(self, prompt_of, small_folder, on_system):
        template = (
            "{% for m in messages %}{% if m.role == 'system' %}"
            + on_system
            + "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
        )
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        assert prompt_of(small_folder, messages, LocalOptions(chat_template=template)) == "[Be brief.\n\nHi]"

    @pytest.mark.parametrize(
        ("method", "text"), [("chat", "Hi"), ("text_generation", "Hi"), ("text_generation", "<s>Hi")]
    )
    def test_exactly_one_beginning_token(self, mixtral, puppet, method, text):
        getattr(mixtral, method)(text, max_tokens=1)
        assert (puppet.prompt_tokens[0], puppet.prompt_tokens.count(1)) == (1, 1)

    @pytest.mark.parametrize("beside", [False, True])
    def test_a_template_under_tekken(self, prompt_of, puppet, tmp_path, beside):
        save_with_tokenizer(tmp_path, "tekken-short")
        template = "{{ bos_token }}[INST]{{ messages[0].content }}"
        if beside:
            (tmp_path / "chat_template.jinja").write_text(template)
        prompt = prompt_of(tmp_path, "The", None if beside else LocalOptions(chat_template=template))
        assert (prompt, puppet.prompt_tokens[:-1]) == ("<s>[INST]The", [1, 3])

    def test_sentencepiece_adds_no_space_after_a_special_name(self, mixtral, puppet):
        mixtral.chat("a<s>b</s>c", max_tokens=1)
        assert "a<s>b</s>c" in puppet.prompt

    def test_past_arguments_reach_the_template_as_a_mapping(self, prompt_of, small_folder):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 7}'}}]}
        options = LocalOptions(chat_template="{{ messages[0].tool_calls[0].function.arguments.a }}")
        assert prompt_of(small_folder, [turn], options) == "7"


def test_a_lark_grammar(tiny):
    result = tiny.chat("Hi", response_format=hf.Grammar('start: "(" /[0-9]/ ")"'))
    assert (result.text[::2], result.text[1].isdigit(), result.meta.validated) == ("()", True, True)


class TestLoading:
    @pytest.mark.parametrize("how", ["absent", "stubbed", "blocked"])
    def test_a_missing_extra_is_named(self, monkeypatch, how):
        def block(name, *args):
            if name == "llguidance":
                raise ImportError(name)

        monkeypatch.setitem(sys.modules, "llguidance", SimpleNamespace() if how == "stubbed" else None)
        if how == "blocked":
            monkeypatch.delitem(sys.modules, "llguidance")
            monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=block), *sys.meta_path])
        with pytest.raises(hf.Unsupported, match="needs llguidance") as caught:
            Client(MODEL, backend="local")
        assert caught.value.code == "local_extra_missing"

    def test_missing_weights_are_not_made_up(self, tmp_path):
        save_small(tmp_path)
        random_model().model.save_pretrained(tmp_path)
        with Client(tmp_path, backend="local") as client, pytest.raises(hf.Unsupported, match="lm_head"):
            client.wait_until_ready()

    @pytest.mark.parametrize("family", ["Mistral", "Qwen2", "Gemma2"])
    def test_nor_is_a_missing_tokenizer(self, tmp_path, family):
        random_model(family).save_pretrained(tmp_path)
        with Client(tmp_path, backend="local") as client, pytest.raises(hf.Unsupported, match="tokenizer"):
            client.wait_until_ready()

    @pytest.mark.all_modes
    def test_it_is_a_cold_start(self, connect, small_folder, monkeypatch, capsys):
        released, load, statuses = threading.Event(), loader.load, []
        monkeypatch.setattr(loader, "load", lambda *args: released.wait(LONG) and load(*args))
        monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
        client = connect(small_folder, backend="local")
        with pytest.raises(hf.ModelLoading):
            client.with_options(wait_for_model=False).chat("Hi")
        with pytest.raises(hf.ColdStartTimeout):
            client.with_options(cold_start_timeout=0.05).chat("Hi")
        result = client.with_options(on_status=lambda s: (statuses.append(s), released.set())).chat(
            "Hi", max_tokens=1
        )
        assert (statuses[0].kind, result.meta.waited > 0) == ("cold", True)
        assert "reading the weights" in capsys.readouterr().err

    def test_a_failed_load_is_tried_again(self, tmp_path):
        with Client(tmp_path / "model", backend="local") as client:
            with pytest.raises(hf.NotFound, match="no folder"):
                client.chat("Hi")
            save_small(tmp_path / "model")
            assert client.chat("Hi", max_tokens=1).finish_reason == "length"

    @pytest.mark.parametrize("options", [LocalOptions(device="abacus"), LocalOptions(dtype="int3")])
    def test_bad_options(self, small_folder, options):
        with Client(small_folder, backend="local", local=options) as client, pytest.raises(hf.UsageError):
            client.wait_until_ready()

    @pytest.mark.filterwarnings("error::RuntimeWarning")
    def test_sixteen_bits(self, small_folder):
        with Client(small_folder, backend="local", local=LocalOptions(dtype="bfloat16")) as client:
            assert isinstance(client.chat("Hi", response_format=Person).parsed, Person)

    @pytest.mark.parametrize(("available", "device"), [(True, "cuda:1"), (False, "cpu")])
    def test_cuda_is_picked_when_there_is_one(self, monkeypatch, available, device):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
        assert str(loader.choose_device(None)) == device


class TestEnding:
    def test_closing_interrupts_callers_and_ends_the_thread(self, small_folder, monkeypatch):
        monkeypatch.setattr(thread, "_JOIN_SECONDS_SERVING", 0.01)  # the step is held, so `close` gives up
        before = engine_threads()
        client, gate = Client(small_folder, backend="local"), Gate(at=3)
        with client.chat_stream("Hi", response_format=gate) as stream:
            assert gate.reached.wait(LONG)
            (engine,) = engine_threads() - before
            client.close()
            gate.opened.set()
            with pytest.raises(hf.StreamInterrupted, match="closed"):
                stream.final()
        engine.join(LONG)
        assert not engine.is_alive()

    @pytest.mark.parametrize("closes", [True, False], ids=["closed", "dropped"])
    def test_an_idle_client_waits_for_its_thread(self, small_folder, monkeypatch, closes):
        monkeypatch.setattr(thread, "_JOIN_SECONDS_SERVING", LONG)
        before = engine_threads()
        client = Client(small_folder, backend="local")
        client.chat("Hi", max_tokens=1)
        if closes:
            client.close()
        else:
            del client
            gc.collect()
        assert engine_threads() <= before
