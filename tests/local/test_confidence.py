"""Confidence is the model's own probability, before the mask. transformers' forward pass is the reference."""

import math
from typing import Literal

import pytest
import torch
import transformers
from pydantic import BaseModel

import hfclient as hf
from hfclient import Client, LocalOptions, Quoted

LABELS = ["card", "card lost", "card stolen", "cash", "é"]
QUESTION = [{"role": "user", "content": "My card was stolen."}]


class Person(BaseModel):
    name: Quoted[str]
    city: str
    age: int
    mood: Literal["happy", "happy enough", "sad"] | None
    adult: bool


@pytest.fixture(scope="module")
def reference(tiny_folder):
    """The probability that the reply begins with `tokens` and then one of `ends`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_folder)
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    )

    def logprob(before, value, is_end):
        start, tokens = len(prompt) + len(tokenizer.encode(before)), prompt + tokenizer.encode(before + value)
        with torch.no_grad():
            logprobs = model(torch.tensor([tokens])).logits[0, :, : len(tokenizer)].log_softmax(-1)
        ends = [token for name, token in tokenizer.get_vocab().items() if is_end(name)]
        own = sum(logprobs[at - 1, tokens[at]].item() for at in range(start, len(tokens)))
        return own + logprobs[-1, ends].logsumexp(0).item()

    return logprob


@pytest.mark.parametrize("fast_paths", [True, False])
def test_whole_labels_are_scored_as_the_plain_forward_pass_does(tiny_folder, reference, fast_paths):
    logprobs = {label: reference("", label, lambda name: name == "<|im_end|>") for label in LABELS}
    total = sum(map(math.exp, logprobs.values()))
    with Client(tiny_folder, backend="local", local=LocalOptions(fast_paths=fast_paths)) as client:
        result = client.chat(QUESTION, response_format=hf.Choice(LABELS), confidence=True)
    evidence = result.evidence[""]
    expected = {label: math.exp(logprob) / total for label, logprob in logprobs.items()}
    assert evidence.options == pytest.approx(expected, rel=0.02, abs=0)
    assert result.parsed == max(expected, key=expected.get)
    assert math.log(evidence.confidence) == pytest.approx(logprobs[result.parsed], abs=0.02)


def test_a_value_is_scored_with_every_token_that_would_end_it(tiny, reference):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string", "pattern": "^lost card$"}},
        "required": ["a"],
    }
    result = tiny.chat(QUESTION, response_format=schema, confidence=True, show_schema=False)
    expected = reference('{"a":', ' "lost card', lambda name: name.startswith('"'))
    assert math.log(result.evidence["/a"].confidence) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    "form", [hf.Choice(["no way at all", "yes"]), Literal["no way at all", "yes"]], ids=str
)
def test_the_likeliest_whole_label_beats_the_greedy_one(tiny, puppet, form):
    """The model begins "no", and would never go on as the label does."""
    puppet.wants("no" if isinstance(form, hf.Choice) else '"no')
    assert tiny.chat("Hi", response_format=form).parsed == "no way at all"
    with tiny.chat_stream("Hi", response_format=form, confidence=True) as stream:
        text, result = "".join(stream.iter_text()), stream.final()
    options = result.evidence[""].options
    assert result.parsed == max(options, key=options.get) == text.strip('"')


def test_a_forced_value_scores_low(smol):
    def confidence(city):
        schema = {"type": "object", "properties": {"city": {"type": "string", "pattern": f"^{city}$"}}}
        form = schema | {"required": ["city"]}
        result = smol.chat("Ana lives in Paris.", response_format=form, confidence=True, show_schema=False)
        return result.evidence["/city"].confidence

    assert confidence("Paris") > 0.1
    assert confidence("Quito") < 0.001


def test_every_scalar_has_evidence_and_the_answer_is_unchanged(smol):
    text = "Ana Ruiz, 31, lives happily in Oslo."
    plain, scored = (smol.chat(text, response_format=Person, confidence=flag) for flag in (False, True))
    assert scored.text == plain.text
    assert scored.usage.completion_tokens == plain.usage.completion_tokens
    assert list(plain.evidence) == list(scored.evidence) == [f"/{name}" for name in Person.model_fields]
    assert {(one.confidence, one.options) for one in plain.evidence.values()} == {(None, None)}
    assert scored.evidence["/name"].span == plain.evidence["/name"].span is not None
    assert all(0 < one.confidence <= 1 for one in scored.evidence.values())
    assert set(scored.evidence["/mood"].options) == {"happy", "happy enough", "sad", "null"}
    assert sum(scored.evidence["/adult"].options.values()) == pytest.approx(1)
    assert scored.evidence["/age"].options is None


def test_text_generation_and_free_text_are_scored_at_the_root(smol):
    prompt = "The capital of France is"
    result = smol.text_generation(prompt, response_format=hf.Choice([" Rome", " Paris"]), confidence=True)
    assert result.parsed == " Paris"
    assert result.evidence[""].options[" Paris"] > 0.95
    assert 0 < smol.chat("Say hi.", confidence=True, max_tokens=20).evidence[""].confidence < 1


def test_too_many_options_get_no_figures_of_their_own(tiny):
    result = tiny.chat("Hi", response_format=hf.Choice(map(str, range(1001))), confidence=True)
    assert result.evidence[""].options is None
    assert result.evidence[""].confidence is not None
