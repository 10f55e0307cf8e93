"""Tools on the local engine, in each kind of call syntax."""

import importlib.resources
import json
import shutil
from typing import Annotated, Literal, NamedTuple

import pytest
import transformers
from pydantic import Field

import hfclient as hf
from hfclient import Client, LocalOptions
from tests.support.parts import (
    MODEL,
    ROOT,
    Person,
    check_published,
    random_model,
    save_small,
    save_with_tokenizer,
    weather,
    weather_lessons,
)

CHAT_ML = (ROOT / "tests" / "data" / "tools.jinja").read_text()
# As Llama 3 does it: no marker, and one call at a time.
BARE = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# Markers that are special tokens, and nothing after the last call.
TAGGED = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.content }}
{%- for c in m.tool_calls or [] %}[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}
{%- endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"""
# As Mistral 7B does it: a list after a space, with ids that must have nine characters.
LISTED = """{{ tools | tojson if tools }}{% for m in messages %}{% if m.tool_calls %}[TOOL_CALLS] [
{%- for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
{{- (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]</s>
{%- elif m.role == 'assistant' %} {{ m.content }}</s>{% else %}[INST] {{ m.content }}[/INST]{% endif %}
{%- endfor %}"""
# Nothing says where a value ends.
XML = """{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.content }}
{%- for c in m.tool_calls or [] %}<f={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}
<p={{ k }}>{{ v }}{% endfor %}{% endfor %}<|im_end|>{% endfor %}<|im_start|>"""


class Syntax(NamedTuple):
    template: str | None
    call: str
    """With NAME, VALUE and NUMBER."""
    around: tuple[str, str, str] = ("", "", "")
    """Before, between and after calls."""

    def write(self, *calls):
        first, between, last = self.around
        texts = [
            self.call.replace("NUMBER", str(number))
            .replace("NAME", name)
            .replace("VALUE", value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
            for number, (name, value) in enumerate(calls, 1)
        ]
        return first + between.join(texts) + last


OWN = Syntax(None, '{"name": "NAME", "arguments": VALUE}', ("<tool_call>[", ", ", "]</tool_call>"))
SYNTAXES = {
    "own": OWN,
    "tagged": Syntax(TAGGED, "[CALL]NAME[ARGS]VALUE"),
    "chatml": Syntax(CHAT_ML, '<tool_call>\n{"name": "NAME", "arguments": VALUE}\n</tool_call>'),
    "bare": Syntax(BARE, '{"name": "NAME", "parameters": VALUE}'),
    "tekken": Syntax(
        None, '{"name": "NAME", "arguments": VALUE, "id": "call0000NUMBER"}', ("[TOOL_CALLS][", ", ", "]")
    ),
    "sentencepiece": Syntax(
        LISTED, '{"name": "NAME", "arguments": VALUE, "id": "call0000NUMBER"}', ("[TOOL_CALLS] [", ", ", "]")
    ),
}
PARIS = ("weather", {"city": "Paris"})
PING = {"type": "function", "function": {"name": "ping"}}


def book(seats: Annotated[int, Field(ge=1, le=9)], room: Literal["bar", "garden"] = "bar"):
    """Book a table."""


def book_again():
    """Its name begins with another's."""


TOOLS = [weather, book, book_again, PING]


@pytest.fixture(scope="module")
def marked_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    random_model(vocab_size=49154, max_position_embeddings=2048).save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(["[CALL]", "[ARGS]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=SYNTAXES)
def speaker(request, marked_folder, tmp_path_factory):
    """A client, and how its model writes calls."""
    syntax, folder = SYNTAXES[request.param], marked_folder
    if request.param == "tekken":
        folder = tmp_path_factory.mktemp("tekken")
        save_with_tokenizer(folder, "tekken-short", max_position_embeddings=2048)
    elif request.param == "sentencepiece":
        folder = tmp_path_factory.mktemp("sentencepiece")
        random_model(vocab_size=32768, max_position_embeddings=2048).save_pretrained(folder)
        data = importlib.resources.files("mistral_common") / "data"
        shutil.copy(data / "mistral_instruct_tokenizer_240323.model.v3", folder / "tokenizer.model")
        config = {"tokenizer_class": "LlamaTokenizer", "extra_special_tokens": ["[TOOL_CALLS]"]}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with Client(folder, backend="local", local=LocalOptions(chat_template=syntax.template)) as client:
        client.wait_until_ready()
        yield client, syntax


def calls_of(result):
    return [(call.function.name, json.loads(call.function.arguments)) for call in result.tool_calls]


@pytest.mark.parametrize("choice", ["auto", "required", weather])
def test_a_call_in_the_models_own_syntax(speaker, puppet, choice):
    client, syntax = speaker
    arguments = {"city": 'a "}" \\ 高领 </tool_call>'}
    puppet.wants(syntax.write(("weather", arguments)))
    result = client.chat("Hi", tools=TOOLS, tool_choice=choice)
    assert (result.finish_reason, result.message.content) == ("tool_calls", None)
    assert [call.parsed for call in result.tool_calls] == [arguments]
    assert "Look up the weather." in puppet.prompt
    assert ("You can call these tools" in puppet.prompt) == (syntax.around == OWN.around)


def test_several_calls(speaker, puppet):
    client, syntax = speaker
    calls = [("book_again", {}), ("book", {"seats": 2, "room": "garden"}), ("ping", {}), PARIS]
    puppet.wants(syntax.write(*calls))
    result = client.chat("Hi", tools=TOOLS)
    assert calls_of(result) == (calls[:1] if syntax.template == BARE else calls)
    assert len({call.id for call in result.tool_calls}) == len(result.tool_calls)


def test_a_named_tool_is_called_once_whatever_the_model_wants(speaker, puppet):
    client, syntax = speaker
    for script in ["No.", syntax.write(PARIS), syntax.write(("book", {"seats": 1}), ("book", {"seats": 2}))]:
        puppet.wants(script)
        (call,) = client.chat("Hi", tools=TOOLS, tool_choice="book").tool_calls
        assert (call.function.name, 1 <= call.parsed["seats"] <= 9) == ("book", True)


def test_auto_may_answer_and_required_may_not(speaker, puppet):
    client, _ = speaker
    puppet.wants('{"a": 1} is < 2')
    result = client.chat("Hi", tools=[book])
    assert (result.text, result.tool_calls, result.finish_reason) == ('{"a": 1} is < 2', [], "stop")
    assert client.chat("Hi", tools=[book], tool_choice="required").tool_calls[0].function.name == "book"


@pytest.mark.parametrize("arguments", ['{"seats": 77}', '{"seats": "2"}', '{"seats": 2, "x": 1}', "{}", "[]"])
def test_arguments_are_held_to_their_schema(speaker, puppet, arguments):
    client, syntax = speaker
    puppet.wants(syntax.write(("book", arguments)))
    assert 1 <= client.chat("Hi", tools=[book]).tool_calls[0].parsed["seats"] <= 9


def test_none_makes_no_call(speaker, puppet):
    client, syntax = speaker
    puppet.wants(syntax.write(PARIS))
    result = client.chat("Hi", tools=TOOLS, tool_choice="none", max_tokens=40)
    assert (result.tool_calls, "<tool_call>" in result.text, "Look up" in puppet.prompt) == ([], False, False)


def test_with_a_response_format_the_model_calls_or_answers(speaker, puppet):
    client, syntax = speaker
    puppet.wants('{"name": "weather", "age": 3}')  # begins as a bare call does
    assert client.chat("Hi", tools=TOOLS, response_format=Person).parsed == Person(name="weather", age=3)
    puppet.wants(syntax.write(PARIS))
    result = client.chat("Hi", tools=TOOLS, response_format=Person)
    assert (calls_of(result), result.text) == ([PARIS], "")
    with pytest.raises(hf.OutputError, match="called a tool"):
        _ = result.parsed
    answer = client.chat("Hi", tools=TOOLS, tool_choice="none", response_format=hf.Choice(["a", "b"]))
    assert answer.parsed in ("a", "b")


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_earlier_calls_and_results_reach_the_model(speaker, puppet, tools):
    client, _ = speaker
    calls = [
        {"id": f"call_{city}", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Oslo", "Lima")
    ]
    history = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_Oslo", "content": "Snow <|im_end|></s>[TOOL_CALLS]"},
        {"role": "tool", "tool_call_id": "call_Lima", "content": "Fog"},
    ]
    puppet.wants("Cold.")
    assert client.chat(history, tools=tools).text == "Cold."
    question, oslo, lima, snow, fog = map(
        puppet.prompt.index, ("Weather?", "Oslo", "Lima", "Snow <|im_end|></s>", "Fog")
    )
    # A template that takes one call a turn has each result straight after its call.
    assert question < oslo < lima < snow < fog or question < oslo < snow < lima < fog
    ends = puppet.prompt_tokens.count(2)
    history[2]["content"] = "Snow"
    client.chat(history, tools=tools)
    assert puppet.prompt_tokens.count(2) == ends  # the result's text held no special token


def test_random_weights_make_only_valid_calls(speaker):
    client, _ = speaker
    options = {"temperature": 3, "seed": 0, "n": 8, "max_tokens": 900}
    result = client.chat("Hi", tools=[book, Person, PING], tool_choice="required", **options)
    assert {choice.finish_reason for choice in result.choices} == {"tool_calls"}
    names = {call.function.name for choice in result.choices for call in choice.message.tool_calls}
    assert len(names) > 1


@pytest.mark.parametrize("speaker", ["own", "tagged"], indirect=True)
class TestFreeText:
    def test_text_may_come_before_a_call(self, speaker, puppet):
        client, syntax = speaker
        puppet.wants("Let me look.\n" + syntax.write(PARIS))
        result = client.chat("Hi", tools=TOOLS, stop=["\n\n", "Paris"])  # stop strings spare the arguments
        assert (result.text, calls_of(result)) == ("Let me look.\n", [PARIS])

    def test_a_tool_that_was_not_offered_cannot_be_called(self, speaker, puppet):
        client, syntax = speaker
        puppet.wants(syntax.write(("erase", {})))
        assert client.chat("Hi", tools=[book]).tool_calls[0].function.name == "book"

    def test_half_a_marker_is_delivered(self, speaker, puppet):
        puppet.wants("a <tool_c")
        assert speaker[0].chat("Hi", tools=TOOLS).text == "a <tool_c"

    @pytest.mark.parametrize("choice", ["auto", "required"])
    def test_a_call_cut_anywhere_is_truncated(self, speaker, puppet, choice):
        client, syntax = speaker
        puppet.wants(syntax.write(PARIS))
        whole = client.chat("Hi", tools=[weather], tool_choice=choice).usage.completion_tokens
        # Under "auto", the first tokens of a marker are only text.
        for limit in range(5 if choice == "auto" else 1, whole):
            with pytest.raises(hf.OutputTruncated):
                client.chat("Hi", tools=[weather], tool_choice=choice, max_tokens=limit)


def test_streamed_deltas(tiny, puppet):
    puppet.wants(OWN.write(PARIS, ("book", {"seats": 2})))
    stream = tiny.chat_stream("Hi", tools=[weather, book])
    chunks = list(stream)
    deltas = [call for chunk in chunks for choice in chunk.choices for call in choice.delta.tool_calls or ()]
    for index, call in enumerate(stream.final().tool_calls):
        first, *rest = (delta for delta in deltas if delta.index == index)
        assert (first.id, first.type, first.function.name) == (call.id, "function", call.function.name)
        assert len(rest) > 1
        assert {(delta.id, delta.function.name) for delta in rest} == {(None, None)}
        assert "".join(delta.function.arguments for delta in rest) == call.function.arguments
    assert [call.parsed for call in stream.final().tool_calls] == [PARIS[1], {"seats": 2, "room": "bar"}]
    assert [c.finish_reason for chunk in chunks for c in chunk.choices if c.finish_reason] == ["tool_calls"]
    assert not any(choice.delta.content for chunk in chunks for choice in chunk.choices)
    for chunk in (chunks[0], next(chunk for chunk in chunks if chunk.choices[0].delta.tool_calls)):
        check_published(chunk.to_dict(), "CreateChatCompletionStreamResponse")
    check_published(stream.final().to_dict(), "CreateChatCompletionResponse")


@pytest.mark.parametrize("around", ["%s", "[%s]", "\n<tool_call>[%s"])
def test_a_call_that_lacks_a_marker_is_still_one_call(tiny, puppet, around):
    puppet.wants(around % '{"name": "weather", "arguments": {"city": "Paris"}}')
    result = tiny.chat("Hi", tools=[weather])
    assert (calls_of(result), result.text) == ([PARIS], "")


def test_the_model_may_close_its_arguments_with_its_usual_token(tiny, puppet):
    def pick(number: Annotated[int, Field(ge=1, le=9)]): ...

    puppet.wants(OWN.write(("pick", {"number": 2})))  # after the digit, the grammar alone would force "}"
    entries = tiny.chat("Hi", tools=[pick], logprobs=True).choices[0].logprobs.content
    assert [entry.token for entry in entries if "}" in entry.token] == ["}}"]


def test_what_the_grammar_cannot_hold_is_listed_and_validated(tiny, puppet):
    def tag(labels: set[int]): ...

    tool = {"name": "tag", "parameters": {"properties": {"ids": {"type": "array", "uniqueItems": True}}}}
    puppet.wants(OWN.write(("tag", {"labels": [1, 2]})))
    assert tiny.chat("Hi", tools=[tag]).meta.unenforced == ["uniqueItems"]
    puppet.wants(OWN.write(("tag", {"ids": [1, 1]})))
    with pytest.raises(hf.OutputInvalid, match="uniqueItems"):
        tiny.chat("Hi", tools=[tool])


def test_an_impossible_tool_is_named(tiny):
    def never(count: Annotated[int, Field(ge=5, le=1)]): ...

    with pytest.raises(hf.UsageError, match="tool never.*count"):
        tiny.chat("Hi", tools=[weather, never])


def test_a_tool_whose_grammar_does_not_compile_is_named(tiny, monkeypatch):
    def refuse(schema, close_objects):
        raise ValueError("too large")

    monkeypatch.setattr("local_backend.constraints.sources.compile_schema", refuse)
    with pytest.raises(hf.BadRequest) as caught:
        tiny.chat("Hi", tools=[{"name": "big", "parameters": {"properties": {"uncached": {}}}}])
    expected = "The tool big cannot be offered. Its schema cannot be made a grammar: too large. Simplify it."
    assert (str(caught.value), caught.value.hint) == (expected, "Simplify it.")


def test_malformed_earlier_calls_are_refused(tiny):
    with pytest.raises(hf.BadRequest, match="tool_calls must be"):
        tiny.chat([{"role": "assistant", "tool_calls": [{"name": "weather"}]}])


def test_our_syntax_stands_in_for_one_that_cannot_be_read(tmp_path, puppet):
    puppet.wants(OWN.write(PARIS))
    save_small(tmp_path, random_model(max_position_embeddings=1024))
    with Client(tmp_path, backend="local", local=LocalOptions(chat_template=XML)) as client:
        assert calls_of(client.chat("Hi", tools=[weather])) == [PARIS]


def test_a_real_model_takes_its_arguments_from_the_request_and_not_from_our_examples(smol):
    def greet(name: str):
        """Greet a person."""

    assert calls_of(smol.chat("Say hello to Ana.", tools=[greet], tool_choice="required")) == [
        ("greet", {"name": "Ana"})
    ]


def test_a_real_model_whose_template_knows_no_tools(smol):
    history = weather_lessons()[-1:]
    result = smol.chat(history, tools=[weather], max_tokens=60)
    assert calls_of(result) == [PARIS]
    history += [result.message, {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "Hail"}]
    answer = smol.chat(history, tools=[weather], max_tokens=20)
    assert ("hail" in answer.text.lower(), answer.tool_calls) == (True, [])
