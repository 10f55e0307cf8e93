"""`reasoning_effort` and `parallel_tool_calls` on real chat templates."""

import warnings

import pytest

from hfclient import Unsupported
from tests.local.test_template_corpus import CALLS, OFF, TOOLS, as_history, model_for
from tests.support.parts import weather
from tests.support.replies import calling
from tests.support.templates import llama_cpp_templates


def model(name):
    return model_for(llama_cpp_templates()[name], True)


@pytest.mark.filterwarnings("error")
def test_a_template_with_levels():
    harmony = model("openai-gpt-oss-120b")
    assert "Reasoning: high" in harmony.prompt(reasoning_effort="high")
    assert "Reasoning: none" not in harmony.prompt(reasoning_effort="none")
    own = {"reasoning_effort": "brief"}
    assert "Reasoning: brief" in harmony.prompt(reasoning_effort="high", chat_template_kwargs=own)


def test_a_level_that_the_template_refuses():
    hunyuan = model("tencent-Hy3")
    with pytest.raises(Unsupported, match="one of: none, low, high") as caught:
        hunyuan.prompt(reasoning_effort="medium")
    assert caught.value.code == "unsupported_effort"
    assert "reasoning_effort:no_think" in hunyuan.prompt(reasoning_effort="none")


@pytest.mark.parametrize(
    ("name", "switch"), [("Qwen-Qwen3-0.6B", "enable_thinking"), ("deepseek-ai-DeepSeek-V3.1", "thinking")]
)
def test_a_template_with_a_switch(name, switch):
    thinker = model(name)
    on, off = (thinker.prompt(chat_template_kwargs={switch: value}) for value in (True, False))
    assert thinker.prompt(reasoning_effort="none") == off != on
    assert thinker.prompt(reasoning_effort="none", chat_template_kwargs={switch: True}) == on
    with pytest.warns(UserWarning, match="only switches thinking on"):
        assert thinker.prompt(reasoning_effort="low") == on


def test_a_thought_that_the_template_always_opens_is_closed():
    assert model("MiniMax-M2").prompt(reasoning_effort="none").rstrip().endswith("</think>")


def test_a_model_that_never_reasons(tiny):
    with pytest.warns(UserWarning, match="has no effect"):
        tiny.chat("Hi", reasoning_effort="high", max_tokens=1)
    with warnings.catch_warnings(action="error"):
        assert tiny.chat("Hi", reasoning_effort="none", max_tokens=1).reasoning is None


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "Qwen3-Coder", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"])
def test_the_grammar_allows_one_call(name, choice):
    caller = model(name)
    script, options = as_history(caller, calling(CALLS)), {"tools": TOOLS, "tool_choice": choice, **OFF}
    assert caller.says(script, parallel_tool_calls=True, **options).calls == CALLS
    assert caller.says(script, parallel_tool_calls=False, **options).calls == CALLS[:1]


def test_one_call_in_our_own_syntax(tiny, puppet):
    calls = ", ".join(
        f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima")
    )
    for is_parallel, count in ((True, 2), (False, 1)):
        puppet.wants(f"<tool_call>[{calls}]</tool_call>")
        assert len(tiny.chat("Hi", tools=[weather], parallel_tool_calls=is_parallel).tool_calls) == count
