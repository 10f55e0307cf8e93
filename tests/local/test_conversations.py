"""Every turn reaches the local model, a last one can be continued, and our markup never comes back."""

import json

import pytest

import hfclient as hf
from hfclient import Client, LocalOptions
from tests.support.parts import Person, save_with_tokenizer, weather

# A system turn only at the start, no other role but these two, and turns that alternate and are trimmed.
STRICT = """{% if messages[0].role == 'system' %}S({{ messages[0].content }}){% endif %}
{%- for m in messages if m.role in ('user', 'assistant') %}
{%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('must alternate') }}{% endif %}
{{- m.role[0] | upper }}({{ m.content | trim }}){% endfor %}{{ 'A(' if add_generation_prompt }}"""
FIRST_CALL_ONLY = """{% for m in messages %}{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}
{%- else %}{{ m.content }}{% endif %};{% endfor %}"""


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def call(city):
    return {"id": city, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}


def after_result(result, question="Weather in Paris?"):
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call("Paris")]},
        {"role": "tool", "tool_call_id": "Paris", "content": result},
    ]


@pytest.fixture
def templated(connect, small_folder):
    return lambda template: connect(small_folder, backend="local", local=LocalOptions(chat_template=template))


@pytest.mark.all_modes
def test_roles_that_the_template_would_drop_are_shown(templated, puppet):
    client = templated(STRICT)
    for messages, prompt in [
        ([("system", "s"), ("user", "u")], "S(s)U(u)A("),
        ([("system", "s"), ("developer", "t"), ("user", "u")], "S(s\n\nt)U(u)A("),
        ([("user", "u"), ("assistant", "a"), ("system", "t"), ("user", "v")], "U(u)A(a)U(t\n\nv)A("),
        ([("system", "u"), ("user", "u"), ("system", "u")], "S(u)U(u\n\nu)A("),
        ([("human", "u"), ("ai", "a"), ("User", "v")], "U(u)A(a)U(v)A("),
    ]:
        client.chat(turns(*messages), max_tokens=1)
        assert puppet.prompt == prompt


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (STRICT, [("user", "u"), ("narrator", "It rains.")], "'narrator' message 'It rains.'"),
        ("{{ messages[-1].content }}", [("user", "u"), ("assistant", "a"), ("user", "u")], "'user' message"),
    ],
)
def test_a_turn_that_cannot_be_shown_is_refused(templated, template, messages, lost):
    with pytest.raises(hf.BadRequest, match=f"leaves out the {lost}"):
        templated(template).chat(turns(*messages))


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ({"tool_calls": [call("Oslo"), call("Lima")]}, ["Oslo", "Lima"]),
        ({"tool_calls": [call("Oslo")], "content": "Let me look."}, ["Oslo", "Let me look."]),
        ({"function_call": call("Oslo")["function"]}, ["Oslo"]),
        ({"refusal": "I cannot."}, ["I cannot."]),
    ],
)
def test_every_part_of_an_assistants_turn_is_shown(templated, puppet, turn, words):
    messages = [*turns(("user", "u")), {"role": "assistant", **turn}, *turns(("user", "v"))]
    templated(FIRST_CALL_ONLY).chat(messages, max_tokens=1)
    assert [word for word in words if word not in puppet.prompt] == []


def test_data_beside_a_text_is_shown_or_refused(tiny, puppet):
    data = [{"text": "hit", "price": 3}]
    tiny.chat(after_result(data), max_tokens=1)
    assert json.dumps(data) in puppet.prompt
    with pytest.raises(hf.Unsupported, match="only text parts"):
        tiny.chat(turns(("user", data)))


class TestContinuing:
    @pytest.mark.all_modes
    def test_in_each_spelling(self, templated, puppet):
        client, flag = templated(STRICT), {"continue_final_message": True}
        for mark, options in [
            ({"prefix": True}, {}),
            ({}, {"chat_template_kwargs": flag}),
            ({}, {"extra_body": flag | {"add_generation_prompt": False}}),
            ({}, {"extra_body": {"chat_template_kwargs": flag}}),
        ]:
            puppet.wants(" <think>red")
            messages = [*turns(("user", "u")), {"role": "assistant", "content": "It is\n", **mark}]
            assert client.chat(messages, **options).text == " <think>red"
            assert puppet.prompt == "U(u)A(It is\n"

    @pytest.mark.parametrize("tokenizer", ["mixtral", "tekken-short"])
    def test_the_space_before_the_next_word_is_kept(self, tmp_path, puppet, tokenizer):
        puppet.wants(" red")
        messages = [*turns(("user", "u")), {"role": "assistant", "content": "It is", "prefix": True}]
        with Client(save_with_tokenizer(tmp_path, tokenizer), backend="local") as client:
            assert client.chat(messages).text == " red"
        assert puppet.prompt.endswith("It is")

    def test_a_thought_goes_on_and_a_constraint_holds_what_is_added(self, tiny, puppet):
        puppet.wants(' 31.</think>\n\n{"name": "Ana", "age": 31}')
        messages = [*turns(("user", "u")), {"role": "assistant", "content": "<think>She is", "prefix": True}]
        result = tiny.chat(messages, response_format=Person)
        assert (result.message.reasoning, result.parsed) == (" 31.", Person(name="Ana", age=31))

    def test_a_turn_with_calls_cannot_be(self, tiny):
        with pytest.raises(hf.BadRequest, match="cannot be continued"):
            tiny.chat(
                [*turns(("user", "u")), {"role": "assistant", "tool_calls": [call("a")], "prefix": True}]
            )

    def test_a_real_model(self, smol):
        messages = turns(
            ("user", "What is the capital of France?"), ("assistant", "The capital of France is")
        )
        flag = {"continue_final_message": True}
        assert smol.chat(messages, chat_template_kwargs=flag, max_tokens=2).text == " Paris."


class TestMarkup:
    @pytest.mark.parametrize("options", [{"tools": [weather]}, {"tools": [weather], "tool_choice": "none"}])
    def test_a_real_model_answers_where_it_would_copy_the_result(self, smol, options):
        result = smol.chat(after_result("18C and sunny"), max_tokens=20, **options)
        assert ("sunny" in result.text, "<" in result.text) == (True, False)

    @pytest.mark.all_modes
    def test_a_reply_that_begins_with_it_leaves_no_trace(self, templated, puppet):
        client = templated(STRICT)
        for copy in ("<tool_response>Hail", "\n</tool_response>", '<tool_call>[{"name": "weather"'):
            puppet.wants(copy)
            stream = client.chat_stream(after_result("Hail"), n=2, logprobs=True, max_tokens=30)
            for choice in stream.final().choices:
                assert "".join(entry.token for entry in choice.logprobs.content).strip()[0] != "<"

    def test_after_some_text_it_is_an_error(self, tiny, puppet):
        puppet.wants("It is <tool_response>Hail")
        stream, pieces = tiny.chat_stream(after_result("Hail"), tools=[weather]), []
        with pytest.raises(hf.OutputInvalid, match="markup"):
            pieces.extend(stream.iter_text())
        assert "".join(pieces) == "It is "

    def test_another_call_and_other_tags_are_not_hindered(self, tiny, puppet):
        puppet.wants('<tool_call>[{"name": "weather", "arguments": {"city": "Oslo"}}]</tool_call>')
        assert tiny.chat(after_result("Hail"), tools=[weather]).tool_calls[0].parsed == {"city": "Oslo"}
        puppet.wants("<b>Hail</b> <tool")
        assert tiny.chat(after_result("Hail")).text == "<b>Hail</b> <tool"

    def test_a_caller_may_ask_about_it(self, tiny, puppet):
        puppet.wants("<tool_response> is a tag.")
        assert tiny.chat(after_result("Hail", "What is <tool_response>?")).text == "<tool_response> is a tag."
