"""Replies that stray from their template's form, and histories that a template would show wrongly."""

import random

import pytest

from tests.support.replies import (
    END_TOKENS,
    FAMILIES,
    NO_THINKING,
    QUESTION,
    RAW_QUOTES,
    ScriptedModel,
    calling,
    scripted,
    tool,
    written,
)

STRING = {"type": "string"}
TOOLS, CALL, OTHER = [tool("f", {"a": STRING})], ("f", {"a": "x 高"}), ("f", {"a": "y"})
every_marker = pytest.mark.parametrize("markers", ["special", "added", "plain"])
FINAL, NEXT = "<|channel|>final<|message|>", "<|end|><|start|>assistant"


def result(number, content):
    return {"role": "tool", "tool_call_id": f"random{number:03d}", "content": content}


def test_nested_properties_reach_the_model():
    place = {"type": "object", "properties": {"postcode": STRING}}
    node = {"type": "object", "properties": {"kids": {"$ref": "#/$defs/node"}}}
    nested = tool("ship", {"to": {"$ref": "#/$defs/place"}}, **{"$defs": {"place": place}})
    recursive = tool("walk", {"tree": {"$ref": "#/$defs/node"}}, **{"$defs": {"node": node}})

    def prompt(listing, *tools):
        entry = "{{ t.function.name }} {{ t.function.parameters.properties | X }}"
        loop = "{% for t in tools or [] %}" + entry + "{% endfor %}"
        template = FAMILIES["python"].replace("{{ tools | tojson if tools }}", loop.replace("X", listing))
        return ScriptedModel(template, END_TOKENS).prompt(tools=list(tools))

    inlined = prompt("tojson", nested)
    assert ("postcode" in inlined, "$ref" in inlined, "JSON schema" in inlined) == (True, False, False)
    assert '"$defs": {"node"' in prompt("tojson", recursive)
    names_only = prompt("list", nested, *TOOLS)
    assert ("postcode" in names_only, names_only.count("JSON schema")) == (True, 1)


@every_marker
def test_white_space_after_a_call_forces_no_other(markers):
    script = written("xml", calling([CALL])) + "\n"
    assert scripted("xml", markers).says(script, tools=TOOLS, **NO_THINKING).calls == [CALL]


@every_marker
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_an_answer_ends_with_its_message(markers, tools):
    script = f"{FINAL}Yes{NEXT}<|channel|>analysis<|message|>secret<|return|>"
    reply = scripted("channels", markers).says(script, tools=tools)
    assert (reply.text, reply.reasoning) == ("Yes", "")


@pytest.mark.parametrize("channel", ["analysis", "commentary"])
def test_a_reply_that_ends_in_another_channel_goes_on(channel):
    begun = f"<|channel|>{channel}<|message|>Which city?"
    assert scripted("channels").says(begun + "<|return|>", tools=TOOLS).written == begun + NEXT + FINAL


@every_marker
@pytest.mark.parametrize("closing", ["", "\n</think>\n\n"])
def test_calls_that_end_a_thought_are_made_if_nothing_follows(markers, closing):
    model, calls = scripted("xml", markers), written("xml", calling([CALL, OTHER]))
    assert model.says(f"I call it.\n{calls}{closing}", tools=TOOLS).calls == [CALL, OTHER]
    answered = model.says(f"I could.\n{calls}\n</think>\n\nNo.", tools=TOOLS)
    assert (answered.text, answered.calls) == ("No.", [])
    assert model.says(f"Not {calls}, no.{closing}", tools=TOOLS).calls == []


def test_a_call_in_a_thought_is_held_to_its_schema():
    script = "Hm.\n" + written("xml", calling([("f", {"a": "no"})]))
    assert scripted("xml").says(script, tools=[tool("f", {"a": {"const": 1}})]).calls == [("f", {"a": 1})]


@every_marker
@pytest.mark.parametrize("text", ["", "I look.\n"])
def test_a_call_without_its_marker(markers, text):
    script = text + written("xml", calling([CALL])).removeprefix("<tool_call>\n")
    reply = scripted("xml", markers).says(script, tools=TOOLS, **NO_THINKING)
    assert (reply.text, reply.calls) == (text, [CALL])


def test_results_are_shown_in_the_order_of_their_calls():
    model, asked = scripted("xml"), [*QUESTION, calling([CALL, OTHER])]
    first, second = result(0, "first"), result(1, "second")
    prompt = model.prompt([*asked, second, first], tools=TOOLS)
    assert prompt.index("first") < prompt.index("second")


def test_a_turn_is_split_for_a_template_that_takes_one_call_and_no_text():
    model, end = scripted("channels"), [{"role": "assistant", "content": "Done."}, *QUESTION]
    turn = calling([CALL, OTHER], content="I look.")
    first, second = (turn | {"content": "", "tool_calls": [call]} for call in turn["tool_calls"])
    split = [{"role": "assistant", "content": "I look."}, first, result(0, "a"), second, result(1, "b")]
    for tools in (TOOLS, []):
        prompt = model.prompt([*QUESTION, turn, result(1, "b"), result(0, "a"), *end], tools=tools)
        assert prompt == model.prompt([*QUESTION, *split, *end], tools=tools)


def test_no_header_is_written_inside_a_message():
    template = FAMILIES["channels"].replace(
        "m.role != 'assistant' %}", "m.role == 'tool' %}{% elif m.role != 'assistant' %}"
    )
    prompt = ScriptedModel(template, END_TOKENS).prompt(
        [*QUESTION, calling([CALL]), result(0, "sunny")], tools=TOOLS
    )
    assert ("sunny" in prompt, "to=functions" in prompt) == (True, False)


@pytest.mark.parametrize(
    ("schema", "value"), [({"type": ["string", "boolean"]}, True), ({}, True), (STRING, "true")]
)
def test_true_is_a_boolean_where_one_may_stand(schema, value):
    script = written("xml", calling([("f", {"a": "true"})]))
    reply = scripted("xml").says(script, tools=[tool("f", {"a": schema})], **NO_THINKING)
    assert reply.calls == [("f", {"a": value})]


@pytest.fixture(scope="module", params=[["<|calls|>", "<|calls_end|>"], []], ids=["special", "plain"])
def raw_quotes(request):
    return ScriptedModel(RAW_QUOTES, END_TOKENS, request.param)


def test_a_raw_string_ends_only_at_its_real_follower(raw_quotes):
    texts = [
        "print('hi')",
        "g('a', 'b', end='')",
        "[g('x')]",
        "g('a'), h('b')",
        "s.split(',')",
        "dogs', cats",
    ]
    rng, pieces = random.Random(0), ["'", "')", "', ", ",", ")", "]", " ", "b", "x=", "f", "\n"]
    texts += ["".join(rng.choices(pieces, k=6)) for _ in range(40)]
    tools = [tool("f", {"a": STRING, "b": STRING | {"maxLength": 99}}, ["a"])]
    for text in texts:
        script = f"<|calls|>[f(a='{text}'), f(a='{text}', b='{text}')]<|calls_end|>"
        reply = raw_quotes.says(script, tools=tools)
        assert (reply.written, reply.calls) == (script, [("f", {"a": text}), ("f", {"a": text, "b": text})])
    named = raw_quotes.says(script, tools=tools, tool_choice={"function": {"name": "f"}})
    assert (named.calls, named.unenforced) == ([("f", {"a": text})], ["maxLength"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"a\nb it\'s \\n", "a\nb it's \\n"),
        (r"g('a\n')", None),
        (r"C:\new\dir", None),
        ("a\n\\n", None),
        ("a\\", None),
    ],
)
def test_a_raw_string_is_unescaped_only_if_it_is_a_python_literal(raw_quotes, text, value):
    reply = raw_quotes.says(f"<|calls|>[f(a='{text}')]<|calls_end|>", tools=TOOLS)
    assert reply.calls == [("f", {"a": value or text})]
