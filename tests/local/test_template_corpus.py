"""llama.cpp's chat templates: each renders, and nearly all that know tools are spoken in their own syntax."""

import re

import pytest

from tests.support.replies import QUESTION, ScriptedModel, calling, tool
from tests.support.templates import llama_cpp_templates

# The templates come without tokenizers, so these stand for each one's end tokens and special tokens.
ENDS = re.compile(
    r"<\|(ifm\|)?(im_end|END_OF_TURN_TOKEN|end_of_(msg|text)|role_end|return|calls?|eo[tm]_id|eot"
    r"|content_model_end_sampling)\|>|<seed:eos>|<end_of_sentence>|\[e~\[|<SPECIAL_12>|<sep>|<turn\|>"
    r"|<\|tool_response>|<｜end▁of▁sentence｜>|</assistant>"
)
MARKERS = re.compile(
    r"｜DSML｜|<\|[^\s<>{}]+>|<[\w▁]+\|>|<｜[^\s<>]+｜>|\[/?[A-Z_]{4,}\]|</?(\w+[:|])?(think|tool_calls?|arg_\w+)>"
)
EMPTY_THOUGHT = re.compile(r"^(\s*<[^<>]*think[^<>]*>)+\s*", re.IGNORECASE)
OFF = {"chat_template_kwargs": {"enable_thinking": False}}

STOP = {"type": "object", "properties": {"at": {"type": "string"}, "paid": {"type": "boolean"}}}
TRIP = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer", "minimum": 1},
    "fast": {"type": "boolean"},
    "mode": {"type": "string", "enum": ["rail", "road"]},
    "stops": {"type": "array", "items": STOP},
}
TOOLS = [tool("plan", TRIP), tool("plan_again", {})]
STOPS = [{"at": 'a "b"', "paid": False}]
VALUES = {"city": '高 "x" \\ <b>\ny', "code": "007", "days": 3, "fast": True, "mode": "road", "stops": STOPS}
CALLS = [("plan", VALUES), ("plan_again", {})]

NOT_FOR_CHAT = re.compile("tts|translategemma")  # they need variables or content of their own
NOT_OWN = {
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",  # its calls need a null content, which transformers drops
    "MiniMax-M3",  # nested values are XML too
    "CohereForAI-c4ai-command-r-plus-tool_use",  # nested values are indented
    "LFM2.5-Instruct",  # it shows no call, and only its tokenizer has the markers
}


@pytest.fixture(scope="module")
def templates():
    return {name: source for name, source in llama_cpp_templates().items() if not NOT_FOR_CHAT.search(name)}


def model_for(source, special):
    ends = {found[0] for found in ENDS.finditer(source)}
    markers = {found[0] for found in MARKERS.finditer(source)} - ends if special else set()
    return ScriptedModel(source, sorted(ends), sorted(markers))


def as_history(model, turn):
    """What the template writes for a turn of the model, beyond the prompt for it."""
    prompt = model.prompt(tools=TOOLS, **OFF)
    variables = {"enable_thinking": False, "add_generation_prompt": False}
    whole = model.prompt([*QUESTION, turn], tools=TOOLS, chat_template_kwargs=variables)
    prompt, whole = (
        re.findall(r"<[^<>]*>|\w+|.", text.partition("Hello?")[2], re.DOTALL) for text in (prompt, whole)
    )
    shared = next(
        (at for at, pair in enumerate(zip(prompt, whole, strict=False)) if len(set(pair)) > 1), len(prompt)
    )
    return EMPTY_THOUGHT.sub("", "".join(whole[shared:]))


def speaks_its_own_syntax(model):
    syntax = model.prompts.format.syntax
    if syntax is None:
        return False
    calls = CALLS if syntax.between else CALLS[:1]
    for choice in ("auto", "required"):
        reply = model.says(as_history(model, calling(calls)), tools=TOOLS, tool_choice=choice, **OFF)
        if reply is None or (reply.calls, reply.text.strip(), reply.reasoning) != (calls, "", ""):
            return False
        if not as_history(model, calling(reply.calls)).lstrip().startswith(reply.written.strip()):
            return False
    return True


@pytest.mark.parametrize("special", [True, False], ids=["special tokens", "plain text"])
def test_calls_sent_back_render_to_the_text_that_was_generated(templates, special):
    knowing, others = [], set()
    for name, source in templates.items():
        model = model_for(source, special)
        turn = calling(CALLS[:1])
        result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "Booked"}
        assert "Hello?" in model.prompt(), name
        assert re.search(
            "Hello.*007.*Booked", model.prompt([*QUESTION, turn, result], tools=TOOLS), re.DOTALL
        ), name
        if re.search(r"\b(tools|functions)\b.*(%}|}})|tool_calls", source):
            knowing.append(name)
            if not speaks_its_own_syntax(model):
                others.add(name)
    assert others == NOT_OWN
    assert len(knowing) > 65
    assert len(others) <= len(knowing) / 10


def test_thoughts_and_answers_are_told_apart_as_each_template_writes_them(templates):
    thinking = []
    for name, source in templates.items():
        model, variables = model_for(source, True), {"enable_thinking": True, "thinking": True}
        turn = {"role": "assistant", "content": "Paris.", "reasoning": "Hm, France."}
        prompt = model.prompt(chat_template_kwargs=variables)
        whole = model.prompt(
            [*QUESTION, turn], chat_template_kwargs=variables | {"add_generation_prompt": False}
        )
        if "Hm, France." in whole and whole.startswith(prompt) and "ASR" not in name:
            reply = model.says(whole.removeprefix(prompt), chat_template_kwargs=variables)
            assert (reply.reasoning.strip(), reply.text.strip()) == ("Hm, France.", "Paris."), name
            thinking.append(name)
    assert len(thinking) > 25
