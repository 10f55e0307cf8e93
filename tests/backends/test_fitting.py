"""What each server is sent for a schema, a tool or a regex, and what is listed as unenforced."""

import functools
import json
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, HttpUrl

from hfclient import Client, OutputInvalid, OutputTruncated, Regex, check_schema
from hfclient.structured.grammar.flatten import flatten
from hfclient.structured.schema.references import inline_references
from hfclient.structured.schema.traversal import walk
from tests.support.fake import DONE, chunk, events, says, streams

FITTING = ["openai", "router", "tgi", "ollama", "llamacpp", "vllm", "sglang"]


class Address(BaseModel):
    """Where someone lives."""

    city: str


class Folder(BaseModel):
    folders: list["Folder"]


def ship(to: Annotated[Address, Field(description="The buyer's.")], back: Address | None = None):
    """Send a parcel."""


def weather(city: Literal["Paris", "Oslo"]):
    """Look up the weather."""


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def holder(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture
def send(connect, server):
    """The body that a dialect sends for a chat, and what the call lists as unenforced."""

    def run(dialect, answer="ok", **settings):
        server.script(says(answer))
        result = connect("m", base_url=server.url, dialect=dialect).chat("Hi", **settings)
        return server.posts[-1].body, result.meta.unenforced

    return run


def parameters_in(body):
    functions = [one["function"] for one in body["tools"]]
    return [function.get("parameters") or function["arguments"] for function in functions]


class TestStrict:
    def test_a_reference_with_a_description_is_inlined(self, send):
        class Order(BaseModel):
            to: Address = Field(description="The buyer's.")

        body, unenforced = send("openai", '{"to": {"city": "Oslo"}}', response_format=Order)
        sent = body["response_format"]["json_schema"]
        to = sent["schema"]["properties"]["to"]
        assert (sent["strict"], unenforced, to["description"], to["required"]) == (
            True,
            [],
            "The buyer's.",
            ["city"],
        )

    def test_a_recursive_reference_loses_its_description(self, send):
        class Link(BaseModel):
            rest: list[Annotated["Link", Field(description="More.")]]

        sent = send("openai", '{"rest": []}', response_format=Link)[0]["response_format"]["json_schema"]
        assert sent["strict"]
        assert {len(node) for _, node in walk(sent["schema"]) if "$ref" in node} == {1}

    @pytest.mark.parametrize(
        ("kind", "default", "value"),
        [
            (list, ..., []),
            (Any, ..., 1),
            (dict, ..., {}),
            (tuple[int], ..., [1]),
            (int, 0, 1),
            (list[Any], ..., []),
        ],
    )
    def test_where_it_is_off_that_is_listed(self, send, kind, default, value):
        form = type("Form", (BaseModel,), {"__annotations__": {"a": kind}, "a": default})
        body, unenforced = send("openai", json.dumps({"a": value}), response_format=form)
        assert ("strict" in body["response_format"]["json_schema"], unenforced) == (False, ["strict"])
        assert check_schema(form, dialect="router").unenforced == ["strict"]
        assert check_schema(form, dialect="ollama").unenforced == []

    def test_a_tool_keeps_it_only_if_it_can(self, send):
        optional = holder(a={"type": "integer"})
        tools = [tool(optional | {"required": ["a"]}, strict=True), tool(optional, "g", strict=True)]
        body, unenforced = send("openai", tools=tools)
        assert [one["function"].get("strict") for one in body["tools"]] == [True, None]
        assert (parameters_in(body)[0]["additionalProperties"], unenforced) == (False, ["strict"])


@pytest.mark.parametrize("dialect", FITTING)
class TestTools:
    def test_definitions_are_inlined_with_their_descriptions(self, send, dialect):
        (sent,) = parameters_in(send(dialect, tools=[ship])[0])
        assert "$ref" not in json.dumps(sent)
        assert "$defs" not in sent
        assert sent["properties"]["to"]["description"] == "The buyer's."
        validator = jsonschema.Draft202012Validator(sent)
        assert validator.is_valid({"to": {"city": "Oslo"}, "back": None})
        assert not validator.is_valid({"to": {"city": "Oslo"}, "back": {"city": 1}})

    def test_recursion_is_kept_or_listed(self, send, dialect):
        body, unenforced = send(dialect, tools=[Folder])
        (sent,) = parameters_in(body)
        assert jsonschema.Draft202012Validator(sent).is_valid({"folders": [{"folders": [{"folders": []}]}]})
        is_kept = dialect in ("openai", "router", "vllm", "llamacpp")
        assert ("$ref" in json.dumps(sent)) == is_kept == (unenforced == [])

    def test_a_look_around_is_listed_and_the_callers_dict_is_untouched(self, send, dialect):
        given = tool(holder(name={"type": "string", "pattern": "^(?!admin)[a-z]+$"}))
        before = json.dumps(given)
        body, unenforced = send(dialect, tools=[given])
        assert ("(?!" in json.dumps(body), unenforced, json.dumps(given)) == (False, ["pattern"], before)

    def test_a_bare_object_gets_properties(self, send, dialect):
        (sent,) = parameters_in(send(dialect, tools=[tool({"type": "object"})])[0])
        assert sent["properties"] == {}
        assert jsonschema.Draft202012Validator(sent).is_valid({"any": 1})

    def test_alternatives_at_the_root_keep_their_properties(self, send, dialect):
        either = holder(a={"type": "integer"}, b={}) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
        body, unenforced = send(dialect, tools=[tool(either)])
        (sent,) = parameters_in(body)
        assert (sent["type"], list(sent["properties"])) == ("object", ["a", "b"])
        assert ("anyOf" in sent) != (unenforced == ["anyOf"])


def test_ollama_may_continue_a_message_and_says_so(connect, server):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Go", "prefix": True}]
    with pytest.warns(UserWarning, match="template"):
        assert (
            connect("m", base_url=server.script(says(" on")).url, dialect="ollama").chat(messages).text
            == " on"
        )


def test_a_gateway_gets_tools_as_they_are(send):
    given = tool(holder(a={"not": {"const": 1}}))
    assert send("hfclient", tools=[given])[0]["tools"] == [given]


def test_tools_definitions_do_not_clash_on_vllm(send):
    def tree(leaf):
        node = holder(leaf={"type": leaf}, more={"$ref": "#/$defs/Node"}) | {"title": "Node"}
        return tool(holder(top={"$ref": "#/$defs/Node"}) | {"$defs": {"Node": node}}, leaf)

    first, second = parameters_in(send("vllm", tools=[tree("string"), tree("integer")])[0])
    assert first["$defs"].keys().isdisjoint(second["$defs"])
    assert not jsonschema.Draft202012Validator(second).is_valid({"top": {"more": {"more": {"leaf": "a"}}}})


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
def test_arguments_are_constrained_unless_the_caller_says_not(send, dialect):
    body, _ = send(dialect, tools=[weather, tool(holder(), strict=False)])
    assert [one["function"]["strict"] for one in body["tools"]] == [True, False]


def test_a_format_that_is_not_sent_is_described(send):
    body, unenforced = send("openai", '{"value": "https://example.com"}', response_format=HttpUrl)
    sent = body["response_format"]["json_schema"]["schema"]["properties"]["value"]
    assert (sent["description"], "format" in sent, unenforced) == ("(Format: http-url)", False, ["format"])


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "tgi"])
@pytest.mark.parametrize(
    ("pattern", "text", "sent", "unenforced"),
    [
        (r"[A-Z]{2}-\d+", "AB-1", r"[A-Z]{2}-\d+", []),
        (r"(?i)zq\d", "Zq1", "[Zz][Qq][0-9]", []),
        ("(?P<a>zq)", "zq", "zq", []),
        ("z{,2}q", "q", "z{0,2}q", []),
        (r"\Azq\Z", "zq", "zq", []),
        ("(?!a)[a-c]", "b", "[a-c]", ["pattern"]),
    ],
)
def test_a_regex_is_translated(send, dialect, pattern, text, sent, unenforced):
    body, listed = send(dialect, text, response_format=Regex(pattern))
    field = body.get("regex") or body.get("guided_regex") or body["response_format"]["value"]
    assert (field, listed) == (sent, unenforced)


def test_tgi_gets_a_pattern_for_the_whole_json_string(send):
    form = holder(url={"type": "string", "pattern": "^https://"})
    body, unenforced = send("tgi", '{"url": "https://a"}', response_format=form)
    pattern = body["response_format"]["value"]["properties"]["url"]["pattern"]
    assert [bool(re.fullmatch(pattern, text)) for text in (r"https://a\"b", 'https://a"', "a")] == [
        True,
        False,
        False,
    ]
    assert unenforced == []


def test_a_schema_too_costly_to_flatten_is_left_to_validation():
    definitions = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}]} for n in range(600)} | {"d600": {}}
    schema = {"type": "object", "$ref": "#/$defs/d0", "$defs": definitions}
    assert "allOf" in check_schema(schema, dialect="vllm").unenforced


@pytest.mark.all_modes
class TestSettings:
    def test_vllm_gets_four_stop_strings_and_the_rest_are_kept_here(self, connect, server):
        client = connect(server.play("vllm", {}).script(streams("one a", "bc")).url)
        assert client.chat_stream("Hi", stop=["bc", "1", "2", "3", "ab"]).final().text == "one "
        assert server.posts[0].body["stop"] == ["bc", "1", "2", "3"]

    def test_sglang_ignores_a_seed_unless_it_is_deterministic(self, connect, server):
        server.play("sglang", {"/server_info": {"version": "0.5.23"}}).script(says("ok"))
        with pytest.warns(UserWarning, match="enable-deterministic-inference"):
            connect(server.url).chat("Hi", seed=1)
        with warnings.catch_warnings(action="error"):
            connect(server.url).chat("Hi", seed=1, temperature=0)
            server.play("sglang", {"/server_info": {"enable_deterministic_inference": True}})
            connect(server.url).chat("Hi", seed=1)

    CALLS = json.dumps([{"name": "weather", "parameters": {"city": city}} for city in ("Oslo", "Paris")])

    def test_sglangs_forced_calls_are_read_from_its_text(self, connect, server):
        client = connect(server.play("sglang", {}).script(says(self.CALLS), streams(*self.CALLS)).url)
        settings = {"tools": [weather], "tool_choice": "required"}
        for result in client.chat("Hi", **settings), client.chat_stream("Hi", **settings).final():
            assert [call.parsed["city"] for call in result.tool_calls] == ["Oslo", "Paris"]
            assert (result.text, result.finish_reason) == ("", "tool_calls")

    def test_other_text_from_sglang_is_no_call(self, connect, server):
        cut = events(chunk(self.CALLS[:60]), chunk(None, "length"), DONE)
        client = connect(server.play("sglang", {}).script(says(self.CALLS), says("[1]"), cut).url)
        assert client.chat("Hi", tools=[weather]).text == self.CALLS
        with pytest.raises(OutputInvalid, match="calls no tool"):
            client.chat("Hi", tools=[weather], tool_choice=weather)
        with pytest.raises(OutputTruncated):
            client.chat_stream("Hi", tools=[weather], tool_choice=weather).final()


def random_schema(rng, depth=0):
    def part():
        return random_schema(rng, depth + 1)

    leaves = [
        {},
        {"type": rng.choice(["integer", "string", "null", "array", "object"])},
        {"minimum": rng.randrange(3)},
        {"maxLength": rng.randrange(3)},
        {"pattern": "^a"},
        {"enum": rng.sample([0, 1, 2.5, "a", "b", None, [1], {"a": 1}], 3)},
        {"required": [rng.choice("ab")]},
    ]
    if depth > 2 or rng.random() < 0.25:
        return rng.choice(leaves)
    keyword = rng.choice(
        ["allOf", "anyOf", "oneOf", "prefixItems", "not", "items", "additionalProperties", "keys"]
    )
    if keyword == "keys":
        keyword = rng.choice(["properties", "properties", "patternProperties"])
        inner = {rng.choice("ab"): rng.choice([part(), part(), {"$ref": "#"}])}
    else:
        inner = [part(), part()] if keyword.endswith(("Of", "Items")) else part()
    return part() | {keyword: inner}


def test_a_flat_schema_admits_the_same_values_but_for_what_is_listed():
    scalars = [0, 1, 2.5, "", "a", "ba", None, True]
    values = [
        *scalars,
        [],
        {},
        *([one] for one in scalars),
        *({key: one} for key in "abc" for one in scalars),
    ]
    values += [[1, "a"], ["a", 1, 1], {"a": 1, "b": "a"}, {"a": {"a": 1}}, {"b": {"b": "a"}}]
    rng, exact = random.Random(5), 0
    for _ in range(250):
        schema = random_schema(rng)
        valid = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
        if not any(valid):
            continue
        flat, unenforced = flatten(schema, close_objects=False)
        admitted = map(jsonschema.Draft202012Validator(inline_references(flat, budget=200)).is_valid, values)
        exact += not unenforced
        for value, is_valid, is_admitted in zip(values, valid, admitted, strict=True):
            assert is_admitted == is_valid or (is_admitted and unenforced), (schema, value)
    assert exact > 100


@pytest.mark.servers
@pytest.mark.parametrize("name", ["vllm", "sglang"])
def test_on_the_real_server(request, name):
    """Each of these was a 400, or a wrong answer. They are sent at once, since these servers batch them."""

    class Page(BaseModel):
        url: HttpUrl
        size: int = Field(ge=0, le=2**64 - 1)
        code: str = Field(pattern=r"^\p{Lu}[[:digit:]]+$", max_length=3)

    greedy = {"temperature": 0, "max_tokens": 12}
    with Client(request.getfixturevalue(f"{name}_url")) as client, ThreadPoolExecutor(6) as pool:
        ask = functools.partial(pool.submit, client.chat)
        page = ask("Describe https://example.com.", response_format=Page, **greedy)
        lines = ask(
            'Repeat this JSON string: "a\\nb"', response_format=Annotated[str, Field(max_length=9)], **greedy
        )
        regex = ask("Hi", response_format=Regex(r"\A(?i:zq)(?P<n>\d{,2})\Z"), **greedy)
        stopped = ask("What is the capital of France?", stop=["1", "2", "3", "4", " is"], **greedy)
        twice = ask("What is the capital of France?", n=2, **greedy)
        with pytest.raises(OutputTruncated):
            page.result()
        assert lines.result().parsed == "a\nb"
        assert regex.result().text.lower().startswith("zq")
        assert stopped.result().text == "The capital of France"
        assert len({choice.message.content for choice in twice.result().choices}) == 1
        assert (
            client.chat("Hi", response_format=Literal["a"], **greedy).parsed == "a"
        )  # no engine is locked in
