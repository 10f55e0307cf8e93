"""Arguments in each kind of syntax: any valid value can be written and is read back, and no other can."""

import jsonschema
import pytest

from hfclient.types.constraints import JsonSchema
from tests.support.parts import small_tokenizer
from tests.support.replies import (
    END_TOKENS,
    FAMILIES,
    NO_THINKING,
    QUESTION,
    ScriptedModel,
    calling,
    scripted,
    tool,
    written,
)

STRING, INTEGER, NULL = ({"type": name} for name in ("string", "integer", "null"))
NOT_JSON = ["xml", "pairs", "typed", "python", "delimited"]
NODE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/node"}}, "tag": STRING},
}
TEXTS = [
    "",
    " a ",
    "007",
    "true",
    "None",
    '{"a": [1]}',
    "[x",
    'it\'s "so" \\n\n\t高😀',
    "a </parameter> b</arg_valu",
    "a), b=1}",
]
# A schema, values that fit it, and values that do not.
VALUES = {
    "string": (STRING, TEXTS, []),
    "enum": ({"enum": ["a", "a b", "2", 3, True]}, ["a", "a b", "2", 3, True], ["b", "a ", 4, False]),
    "pattern": (STRING | {"pattern": '^[a-c"\\n]+\\d$'}, ['a"\nb1'], ["d1", "a", "a11"]),
    "lengths": (STRING | {"minLength": 2, "maxLength": 3}, ["\n'", "高高高"], ["a", "abcd"]),
    "date": (STRING | {"format": "date"}, ["2024-02-29"], []),
    "bounds": (INTEGER | {"minimum": -2, "maximum": 11}, [-2, 11], [12, -3, 1.5, "x"]),
    "steps": ({"type": "number", "multipleOf": 0.5}, [2.5, 0], [0.3]),
    "boolean": ({"type": "boolean"}, [True, False], ["yes", None]),
    "optional string": ({"type": ["string", "null"]}, [None, "", "Nonesuch", "nul", "12"], []),
    "optional long string": ({"anyOf": [STRING | {"minLength": 9}, NULL]}, [None, "None of it"], ["Non"]),
    "optional number": ({"type": ["number", "null"]}, [None, -1.5], ["x"]),
    "string or small": ({"anyOf": [STRING, INTEGER | {"maximum": 9}]}, [7, "77", "7 up", "-"], []),
    "string or list": (
        {"anyOf": [STRING, {"type": "array", "items": INTEGER}]},
        [[1, 2], [], "[INFO] x", '["a"]'],
        [],
    ),
    "short or list": (
        {"anyOf": [STRING | {"maxLength": 3}, {"type": "array"}]},
        [[10, 20, 30], "abc"],
        ["abcd"],
    ),
    "anything": ({}, [1.5, None, "text", [{"a": [True]}], {"b": {}}], []),
    "list": ({"type": "array", "items": STRING, "maxItems": 20}, [[], TEXTS], [[1], "x", ["a"] * 21]),
    "recursive": (
        {"$ref": "#/$defs/node"},
        [{}, {"kids": [{"kids": []}, {"tag": "x"}], "tag": "y"}],
        [{"kids": [1]}],
    ),
    "mapping": ({"type": "object", "additionalProperties": INTEGER}, [{"a b": 1, "高": 2}], [{"a": "x"}]),
}


@pytest.fixture(
    params=[(family, markers) for family in NOT_JSON for markers in ("special", "plain")], ids="-".join
)
def speaker(request):
    """Has a model want to make some calls, as its template would write them."""
    family, model = request.param[0], scripted(*request.param)

    def speak(tools, *calls, **options):
        script = written(family, calling(calls))
        return script, model.says(script, tools=tools, **NO_THINKING, **options)

    speak.model = model
    return speak


def check_valid(tools, reply):
    schemas = {one["function"]["name"]: one["function"]["parameters"] for one in tools}
    assert reply.calls
    for name, arguments in reply.calls:
        jsonschema.validate(arguments, schemas[name], format_checker=jsonschema.FormatChecker())


def test_values_keep_their_types_and_are_held_to_their_schemas(speaker):
    for schema, valid, invalid in VALUES.values():
        tools = [tool("f", {"a": schema, "z": INTEGER}, ["a"], **{"$defs": {"node": NODE}})]
        for number, value in enumerate(valid):
            call = "f", {"a": value} | ({"z": 1} if number % 2 else {})
            script, reply = speaker(tools, call)
            assert (reply.written, repr(reply.calls), reply.unenforced) == (script, repr([call]), [])
        for value in invalid:
            if (
                reply := speaker(tools, ("f", {"a": value}))[1]
            ) is not None:  # off its script it may never end
                check_valid(tools, reply)


def test_required_and_optional_keys(speaker):
    tools = [tool("f", {"a": INTEGER, "ab": INTEGER, "c": INTEGER}, ["ab"]), tool("g", {"a": INTEGER}, [])]
    for call in [("f", {"ab": 1}), ("f", {"a": 0, "ab": 1, "c": 2}), ("g", {}), ("g", {"a": 1})]:
        assert speaker(tools, call)[1].calls == [call]
    for call in [("f", {}), ("f", {"a": 1}), ("f", {"ab": 1, "d": 1}), ("g", {"b": 1})]:
        reply = speaker(tools, call)[1]
        check_valid(tools, reply)
        assert reply.calls != [call]


def test_unlisted_keys_and_a_union_at_the_root(speaker):
    kinds = [
        tool("", {"kind": {"const": name}, "value": kind})["function"]["parameters"]
        for name, kind in (("text", STRING), ("count", INTEGER))
    ]
    either = {"type": "function", "function": {"name": "either", "parameters": {"anyOf": kinds}}}
    tools = [tool("open", {"a": STRING}, additionalProperties=INTEGER), either]
    calls = [
        ("open", {"a": "1", "b_2": 1}),
        ("either", {"kind": "text", "value": "1"}),
        ("either", {"kind": "count", "value": 1}),
    ]
    assert speaker(tools, *calls)[1].calls == calls


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_parallel_calls_of_tools_whose_names_begin_alike(speaker, choice):
    tools = [tool("book", {"n": INTEGER}, []), tool("book_again", {}), tool("boo", {}), tool("book2", {})]
    calls = [("book", {}), ("book_again", {}), ("book", {"n": 2}), ("boo", {}), ("book2", {})]
    script, reply = speaker(tools, *calls, tool_choice=choice)
    assert (reply.written, reply.calls) == (script, calls)
    named = speaker(tools, calls[2], calls[0], tool_choice={"function": {"name": "book"}})[1]
    assert named.calls == calls[2:3]
    assert speaker(tools, *calls, tool_choice="none")[1].calls == []


def test_with_a_schema_the_model_calls_or_answers(speaker):
    tools, form = [tool("f", {"a": STRING})], JsonSchema({"type": "array", "items": INTEGER}, "list")
    assert speaker(tools, ("f", {"a": "x"}), constraint=form)[1].calls == [("f", {"a": "x"})]
    assert speaker.model.says("[1]", tools=tools, constraint=form, **NO_THINKING).text == "[1]"


def test_random_tokens_make_only_valid_calls(speaker):
    short = STRING | {"maxLength": 6}
    inner = {"type": "object", "properties": {"s": short, "t": {"type": "boolean"}}}
    names = ["enum", "lengths", "bounds", "optional number"]
    tools = [
        tool("f", {name.replace(" ", "_"): VALUES[name][0] for name in names}, ["enum"]),
        tool("g", {"a": {"anyOf": [short, NULL]}, "b": {"type": "array", "items": inner, "maxItems": 2}}),
    ]
    replies = [
        speaker.model.babbles(seed, tools=tools, tool_choice="required", **NO_THINKING) for seed in range(8)
    ]
    whole = [one for one in replies if one is not None]
    assert len(whole) > 4
    for reply in whole:
        check_valid(tools, reply)


def test_what_only_validation_checks_is_listed(speaker):
    tools = [tool("f", {"a": STRING | {"pattern": r"^(.)\1$"}, "b": {"type": "array", "uniqueItems": True}})]
    assert speaker(tools, ("f", {"a": "xx", "b": []}))[1].unenforced == ["pattern", "uniqueItems"]


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_sent_back_is_shown_as_it_was_written(family, markers):
    model, tools, calls = scripted(family, markers), [tool("f", {"a": STRING})], [("f", {"a": "x"})]
    history, script = list(QUESTION), written(family, calling(calls))
    for number in range(2):
        prompt = model.prompt(history, tools=tools, **NO_THINKING)
        reply = model.says(script.replace("0", str(number)), history, tools=tools, **NO_THINKING)
        assert reply.calls == calls
        history += [calling(calls), {"role": "tool", "tool_call_id": "random000", "content": "done"}]
        assert model.prompt(history, tools=tools).startswith(prompt + reply.written)


def test_a_result_is_shown_with_the_id_that_the_model_wrote():
    history = [
        *QUESTION,
        calling([("f", {}), ("g", {})]),
        {"role": "tool", "tool_call_id": "random001", "content": "x"},
    ]
    assert "For functions.g:1: x" in scripted("named_ids").prompt(history)


@pytest.mark.parametrize("family", [*NOT_JSON, "named_ids"])
def test_text_may_come_before_a_call(family):
    turn = calling([("f", {})], content="Let me look.")
    reply = scripted(family, "added").says(written(family, turn), tools=[tool("f", {})], **NO_THINKING)
    assert (reply.text.strip(), reply.calls) == ("Let me look.", [("f", {})])


@pytest.mark.parametrize("properties", [{"a>b": STRING}, {"a": {"enum": ["x\n</parameter>\n<y"]}}])
def test_our_syntax_stands_in_where_a_schema_would_be_taken_for_markup(properties):
    assert "You can call these tools" in scripted("xml").prompt(tools=[tool("f", properties)])


def test_tags_that_are_spaced_otherwise_do_not_end_up_in_a_string():
    script = written("xml", calling([("f", {"a": "x"})])).replace("</parameter>\n", "</parameter>")
    reply = scripted("xml", "plain").says(
        script, otherwise="<\n", tools=[tool("f", {"a": STRING})], **NO_THINKING
    )
    assert reply.calls == [("f", {"a": "x"})]


def test_null_is_not_taken_for_a_string_where_the_template_writes_none():
    script = written("xml", calling([("f", {"a": "null"})]))
    reply = scripted("xml").says(
        script, tools=[tool("f", {"a": {"type": ["string", "null"]}})], **NO_THINKING
    )
    assert reply.calls == [("f", {"a": None})]


def test_a_template_that_shows_no_call_gets_the_syntax_that_its_tokens_belong_to():
    template = "{{ tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    model = ScriptedModel(template, END_TOKENS, ["<|tool_call_start|>", "<|tool_call_end|>"])
    script, calls = (
        '<|tool_call_start|>[f(a="x\\n", b=True)]<|tool_call_end|>',
        [("f", {"a": "x\n", "b": True})],
    )
    tools = [tool("f", {"a": STRING, "b": {"type": "boolean"}})]
    assert model.says(script, tools=tools).calls == calls
    history = [*QUESTION, calling(calls), {"role": "tool", "tool_call_id": "random000", "content": "done"}]
    assert f"assistant: {script}<|im_end|>tool: done" in model.prompt(history, tools=tools)


def test_our_syntax_stands_in_where_the_name_follows_the_arguments():
    template = FAMILIES["named_ids"].replace(
        "{{ c.id }}<|arguments|>{{ c.function.arguments | tojson }}",
        "{{ c.function | tojson(sort_keys=true) }}",
    )
    script = '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'
    assert ScriptedModel(template, END_TOKENS).says(script, tools=[tool("f", {})]).calls == [("f", {})]


def test_thoughts_that_only_the_tokenizers_response_template_declares(monkeypatch):
    declared = {"fields": {"reasoning_content": {"open": "<hm>", "close": "</hm>"}}}
    monkeypatch.setattr(small_tokenizer(), "response_template", declared)
    reply = ScriptedModel(FAMILIES["python"], END_TOKENS).says("<hm>Well.</hm>Yes.")
    assert (reply.reasoning, reply.text) == ("Well.", "Yes.")


def test_templates_that_need_more_than_the_messages():
    """One loops over the tools though there are none, and one joins the arguments to a string."""
    joined = FAMILIES["named_ids"].replace("c.function.arguments | tojson", "'' + c.function.arguments")
    model = ScriptedModel("{% for t in tools %}{% endfor %}" + joined, END_TOKENS)
    assert '<|arguments|>{"a": "é"}<|done|>' in model.prompt([*QUESTION, calling([("f", {"a": "é"})])])


def test_an_answer_cannot_follow_a_token_that_began_a_call():
    model = ScriptedModel(FAMILIES["xml"], END_TOKENS, added=["\n\n<"])
    form = JsonSchema({"type": "array", "items": INTEGER}, "list")
    reply = model.says("Hm</think>\n\n<[1]", tools=[tool("f", {})], constraint=form)
    assert (reply.text, reply.calls) == ("", [("f", {})])


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_follows_a_thought_is_a_valid_answer_or_call(family, markers):
    tools, form = [tool("f", {"a": {"type": "boolean"}})], JsonSchema({"enum": [1, 12]}, "number")
    for seed in range(6):
        reply = scripted(family, markers).babbles(seed, form, tools=tools)
        if reply is not None and reply.calls:
            check_valid(tools, reply)
        elif reply is not None:
            assert reply.text in ("1", "12", "1.0", "12.0")


def test_half_a_character_before_a_marker_does_not_spoil_the_call():
    model, script = scripted("python"), "\udce9<|calls|>[f()]<|calls_end|>"
    reply = model.says(script, tools=[tool("f", {})])
    assert (reply.text, reply.calls) == ("\ufffd", [("f", {})])
