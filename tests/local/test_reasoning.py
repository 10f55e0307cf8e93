"""A model may think freely before a constrained answer."""

import pytest
import transformers

import hfclient as hf
from hfclient import Client, LocalOptions
from tests.support.parts import MODEL, Person, Say, random_model, weather

TURNS = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<|im_start|>"
# As in Qwen3, the model opens the thought. As in DeepSeek-R1, the prompt does, and there is no switch.
MAY_THINK = TURNS + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
THINKS = TURNS + "<think>"
THOUGHT = '\nShe is {not "JSON"} </th 高.\n'
ANA, ANA_JSON = Person(name="Ana", age=31), '{"name": "Ana", "age": 31}'
# The template, how the tokenizer holds the markers, and what the model writes round its thought.
KINDS = {
    "opens-itself": (MAY_THINK, "added", "<think>", "</think>\n\n"),
    "opened-in-text": (THINKS, None, "", "</think>\n\n"),
    "opened-special": (THINKS, "special", "", "</think>\n\n"),
    "brackets": (TURNS, "special", "[THINK]", "[/THINK]"),
}


@pytest.fixture(scope="module", params=KINDS)
def thinker(request, tmp_path_factory):
    """A client, and a function that puts a thought before an answer as its model would."""
    template, tokens, opening, closing = KINDS[request.param]
    folder, tokenizer = tmp_path_factory.mktemp("thinker"), transformers.AutoTokenizer.from_pretrained(MODEL)
    if tokens:
        markers = [opening or "<think>", closing.strip()]
        tokenizer.add_tokens(markers, special_tokens=tokens == "special")
    tokenizer.save_pretrained(folder)
    random_model(vocab_size=len(tokenizer)).save_pretrained(folder)
    with Client(folder, backend="local", local=LocalOptions(chat_template=template)) as client:
        client.wait_until_ready()
        yield client, lambda answer, thought=THOUGHT: opening + thought + closing + answer


@pytest.mark.parametrize(
    ("form", "text", "parsed"),
    [
        (Person, ANA_JSON, ANA),
        (hf.Regex(r"\d\d"), "31", "31"),
        (hf.Choice([" yes", "no"]), " yes", " yes"),
        (hf.Grammar('start: "(" /[0-9]/ ")"'), "(7)", "(7)"),
        (None, "Plain.", None),
    ],
)
def test_the_constraint_starts_after_the_reasoning(thinker, puppet, form, text, parsed):
    client, after_thought = thinker
    puppet.wants(after_thought(text))
    result = client.chat("Hi", response_format=form, stop="JSON")  # stop strings spare the thought
    assert (result.reasoning, result.text, result.parsed) == (THOUGHT, text, parsed)
    assert 10 < result.usage.completion_tokens_details.reasoning_tokens < result.usage.completion_tokens


def test_the_answer_is_constrained_whatever_the_model_wants(thinker, puppet):
    client, after_thought = thinker
    for script in (after_thought("No JSON."), after_thought("").rstrip() + ".", after_thought("<think>")):
        puppet.wants(script)
        result = client.chat("Hi", response_format=Person)
        assert (result.reasoning, type(result.parsed)) == (THOUGHT, Person)


def test_a_model_that_would_stop_while_thinking_still_answers(thinker, puppet):
    client, after_thought = thinker
    puppet.wants(after_thought("").partition("is")[0])
    result = client.chat("Hi", response_format=Person)
    assert (result.reasoning, type(result.parsed)) == ("\nShe ", Person)


def test_the_reasoning_that_uses_up_max_tokens(thinker, puppet):
    client, after_thought = thinker
    puppet.wants(after_thought(ANA_JSON))
    with pytest.raises(hf.OutputTruncated) as caught:
        client.chat("Hi", response_format=Person, max_tokens=6)
    assert (caught.value.result.reasoning[:7], caught.value.result.text) == ("\nShe is", "")


def test_with_thinking_off_the_constraint_starts_at_once(thinker, puppet):
    client, after_thought = thinker
    puppet.wants(after_thought(ANA_JSON))
    result = client.chat("Hi", response_format=Person, chat_template_kwargs={"enable_thinking": False})
    assert (result.reasoning, result.text[:8]) == (None, '{"name":')
    assert puppet.prompt.count("<think>") == puppet.prompt.count("</think>")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_reasoning_before_a_call(thinker, puppet, choice):
    client, after_thought = thinker
    call = '<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>'
    puppet.wants(after_thought(call, thought=f"Perhaps {call.replace('Oslo', 'Lima')}\n"))
    result = client.chat("Hi", tools=[weather], tool_choice=choice)
    assert ([one.parsed for one in result.tool_calls], result.text) == ([{"city": "Oslo"}], "")
    assert "Lima" in result.reasoning


@pytest.mark.parametrize("form", [Say("<think>a</think>b"), hf.Regex("<think>a</think>b")])
def test_a_guide_or_a_pattern_may_write_the_reasoning_itself(thinker, form):
    result = thinker[0].chat("Hi", response_format=form)
    assert (result.text, result.reasoning) == ("<think>a</think>b", None)


@pytest.mark.parametrize("thinker", ["opens-itself", "brackets"], indirect=True)
def test_a_model_that_may_think_need_not(thinker, puppet):
    puppet.wants(ANA_JSON)
    result = thinker[0].chat("Hi", response_format=Person)
    assert (result.reasoning, result.parsed, result.usage.completion_tokens_details) == (None, ANA, None)


def test_a_model_that_knows_no_markers_is_constrained_at_once(tiny, puppet):
    puppet.wants(f"<think>Hm.</think>\n\n{ANA_JSON}")
    assert tiny.chat("Hi", response_format=Person).reasoning is None
    assert tiny.chat("Hi").reasoning == "Hm."
    assert tiny.text_generation("Hi").text.startswith("<think>Hm.")


@pytest.mark.all_modes
def test_streamed(connect, small_folder, puppet):
    client = connect(small_folder, backend="local", local=LocalOptions(chat_template=THINKS))
    puppet.wants(f"{THOUGHT}</think>\n\n{ANA_JSON}")
    stream = client.chat_stream("Hi", response_format=Person)
    deltas = [choice.delta for chunk in stream for choice in chunk.choices]
    thoughts = [delta.reasoning for delta in deltas if delta.reasoning]
    assert len(thoughts) > 5
    assert "".join(thoughts) == stream.final().reasoning == THOUGHT
    assert "".join(delta.content or "" for delta in deltas) == ANA_JSON
    assert list(client.chat_stream("Hi", response_format=Person).partials())[-1] == ANA.model_dump()
