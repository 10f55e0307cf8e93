"""Each route's replies over the local engine, against the published schemas."""

import json

import pytest

from tests.server.helpers import (
    BODIES,
    CHAT,
    COMPLETIONS,
    PET,
    Pet,
    check_tgi,
    chunks_of,
    constrained,
    error_message,
    events_of,
    http,
    post,
    reasons_of,
    text_of,
)
from tests.support.parts import check_published

GREEDY = {"temperature": 0, "max_tokens": 6}
LETTERS = {"type": "regex", "value": "abcdefgh[ab]{30}"}


def test_chat(local_url, folder):
    asked = {**GREEDY, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = post(local_url, CHAT, **asked).json()
    check_published(whole, "CreateChatCompletionResponse")
    assert whole["model"] == str(folder)
    assert len(whole["choices"][1]["logprobs"]["content"]) == 6

    chunks = chunks_of(post(local_url, CHAT, **asked, stream=True, stream_options={"include_usage": True}))
    assert [text_of(chunks, at) for at in (0, 1)] == [one["message"]["content"] for one in whole["choices"]]
    assert reasons_of(chunks) == ["length", "length"]
    assert sum("role" in choice["delta"] for chunk in chunks for choice in chunk["choices"]) == 2
    assert (chunks[-1]["choices"], chunks[-1]["usage"]["completion_tokens"]) == ([], 12)


def test_usage_is_streamed_only_on_request(local_url):
    assert all(chunk["choices"] for chunk in chunks_of(post(local_url, CHAT, **GREEDY, stream=True)))


def test_nulls_neutral_values_and_bookkeeping_change_nothing(local_url):
    idle = {"stop": None, "tools": [], "user": "u", "store": False, "modalities": ["text"], "audio": None}
    idle |= {"seed": -1, "top_logprobs": 0, "logprobs": False, "response_format": {"type": "text"}}
    plain, dressed = post(local_url, CHAT, **GREEDY), post(local_url, CHAT, top_p=0, max_tokens=6, **idle)
    assert plain.json()["choices"] == dressed.json()["choices"]


def test_completions(local_url):
    asked = {**GREEDY, "prompt": ["Hi", "Say"], "n": 2, "logprobs": 1}
    whole = post(local_url, COMPLETIONS, **asked).json()
    check_published(whole, "CreateCompletionResponse")
    texts = [choice["text"] for choice in whole["choices"]]
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2, 3]
    assert texts[0] == texts[1] != texts[2] == texts[3]
    assert whole["choices"][2]["logprobs"]["text_offset"][0] == len("Say")
    assert whole["usage"]["completion_tokens"] == 24

    *chunks, done = events_of(post(local_url, COMPLETIONS, **asked, stream=True))
    assert ([text_of(chunks, at) for at in range(4)], done) == (texts, "[DONE]")
    assert reasons_of(chunks) == ["length"] * 4
    for chunk in chunks:  # the one schema for both allows no unfinished choice
        finished = [{**choice, "finish_reason": "stop"} for choice in chunk["choices"]]
        check_published({**chunk, "choices": finished}, "CreateCompletionResponse")
    assert post(local_url, COMPLETIONS, **GREEDY, echo=True).json()["choices"][0]["text"] == "Hi" + texts[0]


@pytest.mark.parametrize(
    ("wanted", "answers"),
    [
        ({"regex": "[ab]c"}, {"ac", "bc"}),
        ({"choice": ["yes", "no"]}, {"yes", "no"}),
        ({"grammar": 'root ::= "x" | "y"'}, {"x", "y"}),
    ],
)
def test_constraints_that_openai_lacks(local_url, wanted, answers):
    assert (
        post(local_url, CHAT, structured_outputs=wanted).json()["choices"][0]["message"]["content"] in answers
    )


def test_generate(local_url):
    parameters = {"max_new_tokens": 5, "details": True, "top_n_tokens": 2}
    response = post(local_url, "/generate", parameters=parameters)
    whole = response.json()
    check_tgi(whole, "GenerateResponse")
    details = whole["details"]
    assert (details["finish_reason"], details["generated_tokens"], len(details["tokens"])) == ("length", 5, 5)
    assert [len(top) for top in details["top_tokens"]] == [2] * 5
    assert post(local_url, "/", parameters=parameters).json()[0]["generated_text"] == whole["generated_text"]

    for path, fields in (("/generate_stream", {}), ("/", {"stream": True})):
        events = events_of(post(local_url, path, parameters=parameters, **fields))
        for event in events:
            check_tgi(event, "StreamResponse")
        assert [event["token"]["id"] for event in events] == [token["id"] for token in details["tokens"]]
        assert [event["generated_text"] for event in events] == [None] * 4 + [whole["generated_text"]]
        assert events[-1]["details"]["input_length"] == int(response.headers["x-prompt-tokens"])

    echoed = post(local_url, "/generate", parameters={"max_new_tokens": 5, "return_full_text": True}).json()
    assert echoed == {"generated_text": "Hi" + whole["generated_text"]}


def test_generate_samples_only_when_asked(local_url):
    def texts(**parameters):
        asked = [{"max_new_tokens": 8, "seed": seed, **parameters} for seed in (1, 2, 2**64 - 1)]
        return {post(local_url, "/generate", parameters=one).json()["generated_text"] for one in asked}

    assert [len(texts()), len(texts(do_sample=True)), len(texts(top_k=50))] == [1, 3, 3]


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"grammar": {"type": "regex", "value": "abc"}, "stop": ["z"]}, "eos_token"),
        ({"grammar": {"type": "regex", "value": "abc(de){1,2}|abc"}, "stop": ["cx"]}, "eos_token"),
        ({"grammar": LETTERS, "max_new_tokens": 3, "stop": ["abcdefghz"]}, "length"),
    ],
)
def test_streamed_tokens_join_to_the_text(local_url, parameters, reason):
    events = events_of(post(local_url, "/generate_stream", parameters={**parameters, "details": True}))
    text = "".join(event["token"]["text"] for event in events if not event["token"]["special"])
    assert text == events[-1]["generated_text"] != ""
    assert events[-1]["details"]["finish_reason"] == reason


def test_a_stop_string_is_distinguished_from_eos(local_url):
    parameters = {"max_new_tokens": 40, "details": True}
    text = post(local_url, "/generate", parameters=parameters).json()["generated_text"]
    stop = next(letter for letter in text[1:] if letter.isascii() and letter.isalpha())
    cut = post(local_url, "/generate", parameters={**parameters, "stop": [stop]}).json()
    assert (cut["generated_text"], cut["details"]["finish_reason"]) == (text.split(stop)[0], "stop_sequence")


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/generate"])
def test_a_schema(local_url, path):
    body = post(local_url, path, **constrained(path, PET)).json()
    choice = body.get("choices", [{}])[0]
    assert Pet.model_validate_json(
        body.get("generated_text") or choice.get("text") or choice["message"]["content"]
    )


def test_a_truncated_constrained_answer_says_so_or_fails(local_url):
    asked = {**constrained(CHAT, PET), "max_tokens": 3}
    choice = post(local_url, CHAT, **asked).json()["choices"][0]
    assert (choice["finish_reason"], choice["message"]["content"][0]) == ("length", "{")
    assert reasons_of(chunks_of(post(local_url, CHAT, **asked, stream=True))) == ["length"]

    parameters = {"grammar": LETTERS, "max_new_tokens": 3}
    told = post(local_url, "/generate", parameters={**parameters, "details": True}).json()
    assert told["details"]["finish_reason"] == "length"
    assert "max_new_tokens" in error_message(post(local_url, "/generate", parameters=parameters), 424)
    events = events_of(post(local_url, "/generate_stream", parameters=parameters))
    assert events[-1]["error_type"] == "incomplete_generation"
    assert not any(event.get("generated_text") for event in events)


def test_pages(local_url, folder):
    info = http().get(f"{local_url}/info").json()
    check_tgi(info, "Info")
    assert (info["model_id"], info["max_total_tokens"]) == (str(folder), 1024)
    (listed,) = http().get(f"{local_url}/v1/models").json()["data"]
    check_tgi(listed, "ModelInfo")
    assert listed["id"] == str(folder)
    assert http().head(f"{local_url}/health").status_code == 200


@pytest.mark.parametrize("path", BODIES)
def test_a_prompt_past_the_context_keeps_its_status(local_url, path):
    long = json.loads(json.dumps(BODIES[path]).replace("Hi", "x" * 1100))
    response = post(local_url, path, **long, stream=True)
    assert "maximum context length is 1024" in error_message(response, 400)
    if path.startswith("/v1"):
        check_published(response.json(), "ErrorResponse")
    else:
        check_tgi(response.json(), "ErrorResponse")


def test_tgis_details_never_show_a_negative_seed(local_url):
    for seed, shown in [(-1, None), (-2, 2**63 - 2), (7, 7)]:
        parameters = {"seed": seed, "details": True, "max_new_tokens": 1}
        assert post(local_url, "/generate", parameters=parameters).json()["details"]["seed"] == shown
