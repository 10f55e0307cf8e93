"""Hosted providers' refusals, imitated from their users' reports, and what is done about each."""

import json
import pickle
import random
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

import hfclient as hf
from hfclient.backends.http.protocols.errors import decode_error
from tests.support.fake import ASLEEP, Answer, chunk, document, events, says, streams

CALL = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"codes": ["AB"]}'}}
SIGNED = {"google": {"thought_signature": "abc"}}


class Order(BaseModel):
    code: str = Field(pattern="^[A-Z]{2}$")
    sizes: list[int] = Field(min_length=1)


def find(codes: Annotated[list[str], Field(max_length=2)]):
    """Look codes up."""


def refusal(message, status=400, **fields):
    return document({"error": {"message": message, "type": "invalid_request_error", **fields}}, status)


def refuses(keys, words, answer):
    """A provider that names the first of `keys` that a request holds."""

    def respond(seen):
        found = [key for key in keys if f'"{key}":' in json.dumps(seen.body)]
        if not found:
            return answer
        return document(words(found[0]), 400) if callable(words) else refusal(words.replace("KEY", found[0]))

    return respond


def cerebras(key):
    message = f"Unsupported JSON schema fields: {{'{key}'}}"
    return {"message": message, "param": "response_format", "code": "wrong_api_format"}


def mistral(key):
    fault = {"loc": ["body", "messages", 1, "assistant", key], "msg": "Extra inputs are not permitted"}
    return {"object": "error", "message": {"detail": [{"type": "extra_forbidden", **fault, "input": "x"}]}}


def openrouter(key):
    return {"error": {"message": "Provider returned error", "metadata": {"raw": json.dumps(cerebras(key))}}}


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "words",
    [
        cerebras,
        openrouter,
        "Invalid schema for response_format 'Order': In context=('properties',), 'KEY' is not permitted.",
        "Invalid JSON payload received. Unknown name \"KEY\" at 'response_schema': Cannot find field.",
        "JSON schema keyword KEY is not supported",
    ],
)
def test_a_refused_keyword_is_left_out_listed_and_still_validated(client, server, words):
    server.script(refuses(["pattern", "minItems"], words, says('{"code": "AB", "sizes": [1]}')))
    result = client.chat("Hi", response_format=Order)
    assert (result.parsed.code, result.meta.unenforced) == ("AB", ["minItems", "pattern"])
    assert len(server.posts) == 3

    server.script(refuses(["pattern", "minItems"], words, streams('{"code": "abc", "sizes": [1]}')))
    with pytest.raises(hf.OutputInvalid, match="could not enforce minItems, pattern"):
        client.chat_stream("Hi", response_format=Order).final()
    assert len(server.posts) == 4  # the client remembers


def test_a_refusal_that_names_no_keyword_costs_all_that_can_go(client, server):
    answer = says('{"code": "AB", "sizes": [1]}')
    server.script(refuses(["pattern"], "Unsupported JSON schema fields", answer))
    assert client.chat("Hi", response_format=Order).meta.unenforced == ["minItems", "pattern"]


def test_a_keyword_is_left_out_of_a_tool(client, server):
    server.script(refuses(["maxItems"], cerebras, says(None, "tool_calls", tool_calls=[CALL])))
    result = client.chat("Hi", tools=[find])
    assert result.message.tool_calls[0].parsed == {"codes": ["AB"]}
    assert result.meta.unenforced == ["maxItems"]


class Basket(BaseModel):
    order: Order


class Tree(BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize(
    ("kind", "answer", "unenforced"),
    [
        (Basket, '{"order": {"code": "AB", "sizes": [1]}}', []),
        (Tree, '{"children": [{"children": []}]}', ["$ref"]),
    ],
)
def test_refused_references_are_inlined_and_recursion_is_cut(client, server, kind, answer, unenforced):
    server.script(refuses(["$defs", "$ref"], cerebras, says(answer)))
    result = client.chat("Hi", response_format=kind)
    assert (result.parsed, result.meta.unenforced) == (kind.model_validate_json(answer), unenforced)
    assert ("pattern" in json.dumps(server.posts[-1].body)) == (kind is Basket)


def test_a_property_with_a_keywords_name_stays(client, server):
    schema = {"type": "object", "properties": {"pattern": {"type": "string", "pattern": "^a$"}}}
    server.script(document(cerebras("pattern"), 400), says('{"pattern": "a"}'))
    assert client.chat("Hi", response_format=schema).parsed == {"pattern": "a"}
    sent = server.posts[1].body["response_format"]["json_schema"]["schema"]
    assert sent["properties"] == {"pattern": {"type": "string"}}


def test_another_schema_gets_its_keywords(client, server):
    server.script(
        document(cerebras("pattern"), 400), says('{"code": "AB", "sizes": [1]}'), says('{"a": "a"}')
    )
    client.chat("Hi", response_format=Order)
    other = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^a$"}}, "required": ["a"]}
    assert client.chat("Hi", response_format=other).meta.unenforced == []


def test_strict_mode_is_given_up(client, server):
    words = "Invalid schema for response_format 'Order': a maximum of 5 levels of nesting is exceeded."
    server.script(refuses(["strict"], words, says('{"code": "AB", "sizes": [1]}')))
    assert client.chat("Hi", response_format=Order).meta.unenforced == ["strict"]


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("property 'seed' is unsupported", {"seed": 1}),
        ("property 'top_k' is unsupported", {"top_k": 5}),
        ("property 'top_k' is unsupported", {"extra_body": {"top_k": 0}}),
        ("This model does not support response format `json_schema`.", {"response_format": Order}),
        ("temperature: the minimum is not supported", {"response_format": Annotated[int, Field(ge=1)]}),
    ],
)
def test_what_would_change_the_answer_is_not_given_up(client, server, message, options):
    server.script(refusal(message))
    with pytest.raises(hf.BadRequest) as caught:
        client.chat("Hi", **options)
    assert (caught.value.message, len(server.posts)) == (message, 1)


def test_a_field_without_effect_is_left_out(client, server):
    server.script(refuses(["stream_options", "n"], "property 'KEY' is unsupported", streams("ok")))
    assert client.chat_stream("Hi", n=1).final().text == "ok"


def conversation(**fields):
    call = CALL | {"extra_content": SIGNED}
    return [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": "c1", "content": "found"},
    ]


@pytest.mark.all_modes
@pytest.mark.parametrize(
    "words",
    [
        "messages.1.assistant.KEY: property 'messages.1.assistant.KEY' is unsupported",
        "'messages.1' : for 'role:assistant' the following must be satisfied"
        "[('messages.1' : property 'KEY' is unsupported)]",
        "Extra inputs are not permitted, field: 'messages[1].KEY'",
        "Invalid parameter: messages[1].KEY",
        mistral,
    ],
)
@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "extra_content"])
def test_refused_reasoning_is_left_out_and_the_rest_kept(client, server, words, key):
    fields = {"reasoning": "Hm."} if key == "reasoning" else {"reasoning_content": "Hm."}
    messages = conversation(**fields, reasoning_details=[{"type": "reasoning.text", "text": "Hm."}])
    before = json.dumps(messages)
    server.script(refuses([key], words, says("ok")))
    assert client.chat(messages).text == client.chat(messages).text == "ok"
    assert len(server.posts) == 3
    assert "reasoning_details" in server.posts[2].body["messages"][1]
    assert json.dumps(messages) == before


@pytest.mark.parametrize("vague", [Answer([], 400), refusal("Input validation error", 422)])
def test_a_refusal_without_a_reason_is_tried_once_without_reasoning(client, server, vague):
    server.script(vague, says("ok"))
    assert client.chat(conversation(reasoning_content="Hm.")).text == "ok"
    assert server.posts[1].body["messages"][1] == {"role": "assistant", "tool_calls": [CALL]}


def test_reasoning_goes_back_to_a_provider_that_misses_it(client, server):
    messages = conversation(reasoning_content="Hm.")
    missed = refusal("The `reasoning_content` in the thinking mode must be passed back to the API.")
    server.script(refusal("property 'reasoning_content' is unsupported"), says("a"), missed, says("b"))
    assert [client.chat(messages).text for _ in range(2)] == ["a", "b"]
    sent = ["reasoning_content" in seen.body["messages"][1] for seen in server.posts]
    assert sent == [True, False, False, True]


FAILED_CALL = {
    "error": {
        "message": "Failed to call a function. Please adjust your prompt.",
        "type": "invalid_request_error",
        "code": "tool_use_failed",
        "failed_generation": "<function=find>the prompt is too long",
    }
}


@pytest.mark.all_modes
def test_a_call_that_the_provider_rejects_is_invalid_output(client, server):
    server.script(document(FAILED_CALL, 400))
    with pytest.raises(hf.OutputInvalid, match="Failed to call a function") as caught:
        client.chat("Hi", tools=[find])
    assert pickle.loads(pickle.dumps(caught.value)).result.text == "<function=find>the prompt is too long"

    server.script(events(chunk("Let me"), FAILED_CALL))
    with pytest.raises(hf.OutputInvalid) as caught:
        client.chat_stream("Hi", tools=[find]).final()
    assert (caught.value.partial_text, len(server.posts)) == ("Let me", 2)


@pytest.mark.all_modes
@pytest.mark.parametrize("rejection", [document(FAILED_CALL, 400), events(chunk("Let me"), FAILED_CALL)])
def test_a_rejected_call_is_asked_for_again(client, server, rejection):
    server.script(rejection, rejection, says(None, "tool_calls", tool_calls=[CALL]))
    result = client.chat("Hi", tools=[find], validation_retries=2)
    assert (result.message.tool_calls[0].parsed, result.meta.attempts) == ({"codes": ["AB"]}, 3)
    assert "Failed to call a function" in server.posts[1].body["messages"][-1]["content"]


def test_a_rejected_object_is_located_by_our_own_validation(client, server):
    failed = '{"code": "AB", "sizes": []}'
    server.script(refusal("Failed to validate JSON.", code="json_validate_failed", failed_generation=failed))
    with pytest.raises(hf.OutputInvalid) as caught:
        client.chat("Hi", response_format=Order)
    assert [error["loc"] for error in caught.value.errors] == [("sizes",)]


def test_a_rejected_object_that_ran_out_of_tokens(client, server):
    failed = "max completion tokens reached before generating a valid document"
    server.script(refusal("Failed to generate JSON.", code="json_validate_failed", failed_generation=failed))
    with pytest.raises(hf.OutputTruncated) as caught:
        client.chat("Hi", response_format=Order, validation_retries=1)
    assert (caught.value.partial_text, len(server.posts)) == ("", 1)


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (refusal("No.", code="model_not_found"), hf.NotFound),
        (refusal("No.", 503, code="model_not_found"), hf.NotFound),
        (refusal("It has been decommissioned.", code="model_decommissioned"), hf.NotFound),
        (document({"message": "Invalid model: x", "type": "invalid_model"}, 400), hf.NotFound),
        (document({"detail": "Server is pinned to 'a/b'; requested 'c'."}, 400), hf.NotFound),
        (refusal("x is not a valid model ID"), hf.NotFound),
        (refusal("API key not valid. Please pass a valid API key."), hf.AuthError),
        (refusal("Your credit balance is too low to access the API."), hf.PaymentRequired),
    ],
)
def test_the_cause_decides_the_class(client, server, answer, kind):
    server.script(answer)
    with pytest.raises(kind):
        client.chat("Hi")
    assert len(server.posts) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([{"error": {"code": 400, "message": "The cause"}}], "The cause"),
        ({"error": {"message": "Failed", "metadata": {"raw": "The cause"}}}, "Failed: The cause"),
        ({"error": {"message": "Failed", "metadata": {"raw": '{"error": "Cause"}'}}}, "Failed: Cause"),
        ({"error": {"message": '{"error": {"message": "The cause"}}'}}, "The cause"),
        ({"errors": [{"message": "One"}, {"message": "Two"}]}, "One; Two"),
        ({"detail": [{"loc": ["body", "n"], "msg": "Too large"}]}, "body.n: Too large"),
        ({"detail": {"error": "The cause"}}, "The cause"),
        ({"error": "Half \ud83d"}, "Half ?"),
        ({"why": "The cause"}, '{"why": "The cause"}'),
    ],
)
def test_a_wrapped_cause_is_shown(client, server, body, message):
    server.script(Answer([json.dumps(body).encode()], 400))
    with pytest.raises(hf.BadRequest) as caught:
        client.chat("Hi")
    assert caught.value.message == message
    assert message in str(caught.value)


def test_any_body_decodes_to_an_error_without_the_key():
    rng, secret = random.Random(0), "hf_secret"
    keys = ["error", "errors", "message", "detail", "metadata", "raw", "loc", "code", "choices", "x_groq"]
    keys += ["failed_generation", "n_ctx", "error_type", "type", "status", secret]

    def value(depth):
        leaves = [None, True, 7, 1.5, "", "{", "\ud800", secret, "prompt is too long", "tool_use_failed"]
        match rng.randrange(4) if depth else 0:
            case 0:
                return rng.choice(leaves)
            case 1:
                return [value(depth - 1) for _ in range(rng.randrange(3))]
            case 2:
                return json.dumps(value(depth - 1))
        return {key: value(depth - 1) for key in rng.sample(keys, 3)}

    for _ in range(1000):
        error = decode_error(
            rng.choice([200, 400, 503]),
            json.dumps({key: value(4) for key in rng.sample(keys, 3)}),
            {},
            redact=lambda text: text.replace(secret, "***"),
            can_sleep=True,
            constrained=False,
        )
        assert secret.encode() not in str(error).encode() + pickle.dumps(error)


@pytest.mark.all_modes
@pytest.mark.parametrize(
    ("status", "kind"), [(500, hf.ServerError), (429, hf.RateLimited), (503, hf.ModelLoading)]
)
def test_a_server_may_forbid_a_retry(client, server, status, kind):
    server.script(Answer(ASLEEP.parts, status, {"X-Should-Retry": "false"}), says("no"))
    with pytest.raises(kind):
        client.chat("Hi")
    assert len(server.posts) == 1


def test_a_server_may_ask_for_a_retry(client, server):
    server.script(Answer([], 400, {"X-Should-Retry": "true"}), says("ok"))
    assert client.chat("Hi").meta.attempts == 2
