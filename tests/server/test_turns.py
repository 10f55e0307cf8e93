"""What a gateway passes on of tools, reasoning and continued turns, and of an answer that is rejected."""

import json

import openai
import pytest

import hfclient as hf
from tests.server.helpers import CHAT, COMPLETIONS, HI, PET, Pet, chunks_of, error_message, http, post
from tests.support.fake import DONE, Answer, chunk, document, events, says, streams

CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "f", "arguments": '{"kind": "cat", "tame": true}'},
}
TOOL = {"type": "function", "function": {"name": "f", "parameters": PET}}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "done"}
SIGNED = {"google": {"thought_signature": "abc"}}


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "f", "inputSchema": PET}},
        {"type": "function", "function": {"name": "f", "arguments": PET}},
        {"type": "function", "function": {"name": "f"}, "parameters": PET},
        {"type": "function", "function": {"name": "f", "parameters": PET, "server_url": "x"}},
        {"type": "function", "name": "f", "parameters": PET},
        {"name": "f", "input_schema": PET},
    ],
)
def test_a_tools_schema_is_read_wherever_it_is(url, upstream, tool):
    upstream.script(says("Hi"))
    post(url, CHAT, tools=[TOOL])
    post(url, CHAT, tools=[tool])
    usual, other = (seen.body["tools"] for seen in upstream.posts)
    assert other == usual
    assert "tame" in other[0]["function"]["parameters"]["properties"]


@pytest.mark.parametrize(
    ("function", "cause"), [({"params": PET}, "'params'"), ({"parameters": PET, "strict": "yes"}, "strict")]
)
def test_a_tool_that_cannot_be_read_is_a_400(url, upstream, function, cause):
    assert cause in error_message(post(url, CHAT, tools=[{"function": {"name": "f", **function}}]), 400)
    assert not upstream.posts


BEGUN = {"role": "assistant", "content": "One,"}
CONTINUATIONS = [
    {"messages": [*HI, BEGUN | {"prefix": True}]},
    {"messages": [*HI, BEGUN | {"partial": True}]},
    {"messages": [*HI, BEGUN], "continue_final_message": True, "add_generation_prompt": False},
    {"messages": [*HI, BEGUN], "chat_template_kwargs": {"continue_final_message": True}},
]


@pytest.mark.parametrize("fields", CONTINUATIONS)
def test_a_last_turn_is_continued(url, upstream, fields):
    upstream.script(says(" two"))
    assert post(url, CHAT, **fields).json()["choices"][0]["message"]["content"] == " two"
    sent = upstream.posts[0].body
    assert (sent["messages"][-1], sent["continue_final_message"]) == (BEGUN, True)
    assert "chat_template_kwargs" not in sent


def test_the_local_engine_continues_a_turn_in_every_spelling(local_url):
    def prompt_tokens(fields):
        return post(local_url, CHAT, max_tokens=1, **fields).json()["usage"]["prompt_tokens"]

    (continued,) = set(map(prompt_tokens, CONTINUATIONS))
    assert continued < prompt_tokens({"messages": [*HI, BEGUN]})


@pytest.mark.parametrize("fields", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_a_turn_that_cannot_be_continued_is_a_400(url, upstream, fields):
    assert "continue" in error_message(post(url, CHAT, **fields), 400)
    assert not upstream.posts


@pytest.mark.parametrize("half", [b"\\ud83d", b"\\udc4d", b"\xed\xa0\xbd"])
def test_half_of_a_character_is_named(url, half):
    body = b'{"messages": [{"role": "user", "content": "Hi %s"}]}' % half
    assert "lone surrogate \\ud" in error_message(http().post(url + CHAT, content=body), 400)


def test_half_of_a_character_inside_a_schemas_text(url, upstream):
    upstream.script(says('"a"'))
    response = post(url, CHAT, structured_outputs={"json": '{"enum": ["a", "\\ud83d"]}'})
    assert "surrogate" in error_message(response, 400)


def block(text, **more):
    return [{"type": "reasoning.text", "text": text, "format": "x", **more}]


THOUGHTS = {
    "DeepSeek": (
        [chunk(reasoning_content="Let "), chunk(reasoning_content="me.")],
        {"reasoning_content": "Let me."},
    ),
    "OpenRouter": (
        [
            chunk(reasoning="Let ", reasoning_details=block("Let ")),
            chunk(reasoning="me.", reasoning_details=block("me.")),
            chunk(reasoning_details=block("", signature="s")),
        ],
        {"reasoning": "Let me.", "reasoning_details": block("Let me.", signature="s")},
    ),
    "Mistral": (
        [chunk([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}])],
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ),
}


def with_openai(url, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0) as client:
        create = client.chat.completions.create
        if stream:
            with client.chat.completions.stream(model="m", messages=HI, tools=[TOOL]) as answer:
                message = answer.get_final_completion().choices[0].message
        else:
            message = create(model="m", messages=HI, tools=[TOOL]).choices[0].message
        create(model="m", messages=[*HI, message, RESULT])


def with_hfclient(url, stream):
    with hf.Client(base_url=url) as client:
        first = client.chat_stream(HI, tools=[TOOL]).final() if stream else client.chat(HI, tools=[TOOL])
        client.chat([*HI, first.message, RESULT])


@pytest.mark.parametrize("loop", [with_openai, with_hfclient])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("provider", THOUGHTS)
def test_reasoning_goes_back_as_it_came(url, upstream, provider, stream, loop):
    chunks, fields = THOUGHTS[provider]
    call = CALL | {"extra_content": SIGNED}
    repeated = chunk(tool_calls=[{"index": 0, "extra_content": SIGNED}], reason="tool_calls")
    upstream.script(events(*chunks, chunk(tool_calls=[call | {"index": 0}]), repeated, DONE), says("ok"))
    loop(url, stream)
    sent = {key: value for key, value in upstream.posts[1].body["messages"][1].items() if value}
    assert sent == {"role": "assistant", "tool_calls": [call], **fields}


def test_reasoning_without_a_call_is_not_sent_back(url, upstream):
    upstream.script(events(chunk(reasoning_content="Hm."), chunk("Hi", "stop"), DONE))
    turn = {"role": "assistant", "content": "Hi", "reasoning": "Hm.", "reasoning_content": "Hm."}
    assert chunks_of(post(url, CHAT, messages=[*HI, turn, *HI], stream=True))
    assert upstream.posts[0].body["messages"][1] == {"role": "assistant", "content": "Hi"}


def test_an_unknown_upstream_gets_the_effort_in_openais_field_alone(server, gateway):
    server.script(says("Hi"))
    assert post(gateway(), CHAT, reasoning_effort="low").is_success
    sent = server.posts[-1].body
    assert (sent["reasoning_effort"], sent.get("chat_template_kwargs")) == ("low", None)


def test_a_providers_own_effort_is_passed_on(server, gateway):
    url = gateway()
    server.script(says("Hi"))
    assert post(url, CHAT, reasoning_effort="default").is_success
    assert server.posts[-1].body["reasoning_effort"] == "default"


def test_an_engine_that_refuses_an_effort_still_gets_the_switch(server, gateway):
    fault = {"loc": ["body", "reasoning_effort"], "msg": "Input should be 'low', 'medium' or 'high'"}
    url = gateway(dialect="vllm")
    server.script(document({"detail": [fault]}, 400), says("Hi"))
    assert post(url, CHAT, reasoning_effort="minimal").is_success
    sent = server.posts[-1].body
    assert (sent.get("reasoning_effort"), sent["chat_template_kwargs"]["reasoning_effort"]) == (
        None,
        "minimal",
    )


@pytest.mark.parametrize(
    ("path", "fields", "advice"),
    [
        (CHAT, {"guided_choice": ["a"]}, "structured_outputs.choice"),
        (CHAT, {"guided_regex": "a"}, "structured_outputs.regex"),
        (CHAT, {"guided_json": {}}, "response_format"),
        (COMPLETIONS, {"ebnf": 'root ::= "a"'}, "structured_outputs.grammar"),
        (COMPLETIONS, {"max_new_tokens": 5}, "as max_tokens"),
        (CHAT, {"enable_thinking": False}, "chat_template_kwargs.enable_thinking"),
        (CHAT, {"functions": []}, "as tools"),
        (CHAT, {"extra_body": {"top_k": 1}}, "the fields that it holds"),
        ("/generate", {"temperature": 1}, "parameters.temperature"),
        ("/generate", {"parameters": {"max_tokens": 5}}, "as max_new_tokens"),
        ("/generate", {"parameters": {"guided_regex": "a"}}, "as grammar"),
        ("/generate", {"parameters": {"guided_choice": ["a"]}}, "/v1/completions"),
    ],
)
def test_a_field_that_has_another_name_here(url, path, fields, advice):
    assert advice in error_message(post(url, path, **fields), 400)


@pytest.mark.all_modes
def test_our_client_gets_an_invalid_answer_and_can_ask_again(connect, url, upstream):
    client, wrong = connect(base_url=url), '{"kind": "cow", "tame": true}'
    upstream.script(streams(wrong))
    for ask in (client.chat, lambda *args, **options: client.chat_stream(*args, **options).final()):
        with pytest.raises(hf.OutputInvalid, match="cow") as caught:
            ask("Hi", response_format=Pet)
        assert (caught.value.result.text, caught.value.errors[0]["loc"]) == (wrong, ("kind",))

    upstream.script(streams(wrong), streams('{"kind": "cat", "tame": true}'))
    assert client.chat("Hi", response_format=Pet, validation_retries=1).parsed.kind == "cat"
    assert upstream.posts[-1].body["messages"][1]["content"] == wrong


def test_an_invalid_call_is_shown_to_the_client(url, upstream):
    call = CALL | {"function": {"name": "f", "arguments": "{}"}}
    upstream.script(says(None, "tool_calls", tool_calls=[call]))
    response = post(url, CHAT, tools=[TOOL])
    assert (response.status_code, response.json()["failed_generation"]) == (422, "f({})")


@pytest.mark.parametrize("begun", [[], [chunk("Let me")]])
def test_an_answer_that_the_upstream_rejects_is_never_a_success(url, upstream, begun):
    error = {"message": "Failed to call a function.", "code": "tool_use_failed", "failed_generation": "<f>"}
    upstream.script(events(*begun, {"error": error}))
    assert "Failed to call" in error_message(post(url, CHAT, tools=[TOOL]), 422)


def test_an_upstreams_word_against_retrying_is_passed_on(url, upstream):
    upstream.script(Answer([json.dumps({"error": "Boom"}).encode()], 500, {"X-Should-Retry": "false"}))
    assert post(url, CHAT).headers["X-Should-Retry"] == "false"
