"""A request that does not fit the context, in each server's words."""

import pytest

import hfclient as hf
from tests.support.fake import document, events, streams

LONG = "hello " * 1500
MOST = "This model's maximum context length is"


def text_answer(text):
    return document({"choices": [{"index": 0, "text": text, "finish_reason": "stop"}]})


@pytest.mark.parametrize(
    ("message", "prompt_tokens", "context_length"),
    [
        ("prompt is too long: 9000 tokens > 8192 maximum", 9000, 8192),
        ("input length and `max_tokens` exceed context limit: 7000 + 2000 > 8192", 7000, 8192),
        (f"{MOST} 8192 tokens. However, your messages resulted in 8545 tokens.", 8545, 8192),
        (f"{MOST} 128,000 tokens. However, your messages resulted in 130,500 tokens.", 130500, 128000),
        (
            f"{MOST} 4096 tokens. However, you requested 5000 tokens (3900 in the messages, 100 in the "
            "functions, and 1000 in the completion).",
            4000,
            4096,
        ),
        (
            "This endpoint's maximum context length is 8192 tokens. However, you requested about 9100 tokens "
            "(9000 of text input, 100 in the output).",
            9000,
            8192,
        ),
        (f"{MOST} 1024 tokens. However, your prompt contains at least 1025 input tokens.", None, 1024),
        (f"{MOST} 1024 tokens. However, your prompt contains 900000 characters (more than 82944", None, 1024),
        ("max_tokens=5000 cannot be greater than max_model_len=1024.", None, 1024),
        ("The decoder prompt (length 1531) is longer than the maximum model length of 1024.", 1531, 1024),
        (
            "Requested token count exceeds the model's maximum context length of 1024 tokens. You requested "
            "a total of 1035 tokens: 11 tokens from the input messages and 1024 tokens for the completion.",
            11,
            1024,
        ),
        ("The input (1531 tokens) is longer than the model's context length (1024 tokens).", 1531, 1024),
        ("Input length (1531 tokens) exceeds the maximum allowed length (1018 tokens).", 1531, 1018),
        ("The prompt has 1531 tokens, but the model takes at most 1024, prompt and answer.", 1531, 1024),
        ("The input token count (9000) exceeds the maximum number of tokens allowed (8192).", 9000, 8192),
        ("This model's maximum prompt length is 8192 but the request contains 9000 tokens.", 9000, 8192),
        ("Prompt contains 9000 tokens, too large for model with 8192 maximum context length", 9000, 8192),
        ("prompt token count of 9000 exceeds the limit of 8192", 9000, 8192),
        ("Your request exceeded model token limit: 8192 (requested: 9000)", None, 8192),
        ("Please reduce the length of the messages or completion.", None, None),
        ("Input is too long for requested model.", None, None),
        ("Your input exceeds the context window of this model.", None, None),
        ("invalid params, context window exceeds limit (2013)", None, None),
        ("The prompt exceeds the context window of 128k tokens.", None, None),
    ],
)
def test_the_counts_are_right_or_absent(client, server, message, prompt_tokens, context_length):
    server.script(document({"error": {"message": message}}, 400))
    with pytest.raises(hf.ContextOverflow) as caught:
        client.chat("Hi")
    assert (caught.value.prompt_tokens, caught.value.context_length) == (prompt_tokens, context_length)
    assert len(server.posts) == 1


@pytest.mark.parametrize(
    "error",
    [
        {"message": "max_tokens is too large: 9000. This model supports at most 4096 completion tokens, not"},
        {"message": "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000."},
        {"message": "Invalid 'stop': string too long."},
        {"msg": "Input should be a list", "input": "Why is my prompt too long for the context window?"},
    ],
)
def test_other_refusals_are_no_overflow(client, server, error):
    server.script(document({"error": error}, 400))
    with pytest.raises(hf.BadRequest) as caught:
        client.chat("Hi")
    assert type(caught.value) is hf.BadRequest


@pytest.mark.all_modes
@pytest.mark.parametrize(
    ("refusal", "fitted"),
    [
        (f"{MOST} 300 tokens. You requested 1035 tokens (11 in the messages, 1024 in the completion).", 289),
        ("max_tokens={} cannot be greater than max_model_len=300.", 256),
        ("Please reduce the length of the messages or completion.", 256),
        ("`max_tokens` must be less than or equal to `289`", 256),
    ],
)
def test_our_default_limit_is_lowered_until_it_fits(client, server, refusal, fitted):
    def answer(seen):
        if seen.body["max_tokens"] <= 289:
            return text_answer("ok")
        error = {"error": {"message": refusal.format(seen.body["max_tokens"]), "code": 400}}
        return events(error) if seen.body["stream"] else document(error, 400)

    server.script(answer)
    assert client.text_generation("Hi").text == client.text_generation_stream("Hi").final().text == "ok"
    assert server.posts[-1].body["max_tokens"] == fitted


@pytest.mark.parametrize("limit", [{"max_tokens": 1024}, {"extra_body": {"max_tokens": 1024}}])
def test_the_callers_own_limit_is_never_lowered(client, server, limit):
    refusal = document({"error": "max_tokens=1024 cannot be greater than max_model_len=300."}, 400)
    server.script(refusal, streams("no"))
    with pytest.raises(hf.ContextOverflow):
        client.text_generation("Hi", **limit)
    assert len(server.posts) == 1


@pytest.mark.parametrize("fixture", ["vllm_url", "sglang_url", "transformers_url"])
class TestRealServers:
    @pytest.fixture
    def real(self, connect, request, fixture):
        return connect(base_url=request.getfixturevalue(fixture))

    def test_a_long_prompt(self, real, fixture):
        for ask in (real.text_generation, lambda text: real.text_generation_stream(text).final(), real.chat):
            with pytest.raises(hf.ContextOverflow) as caught:
                ask(LONG)
            assert caught.value.context_length == 1024
            if fixture == "vllm_url":  # it stops counting at the limit
                assert caught.value.prompt_tokens is None
            else:
                assert caught.value.prompt_tokens == (1531 if ask == real.chat else 1501)

    def test_our_default_limit_does_not_overflow(self, real):
        assert real.text_generation("1, 2, 3, 4", temperature=0, stop="6").text == ", 5, "


@pytest.mark.parametrize("fixture", ["vllm_url", "sglang_url"])
def test_a_limit_past_a_real_servers_context(connect, request, fixture):
    real = connect(base_url=request.getfixturevalue(fixture))
    for ask in (real.chat, real.text_generation):
        with pytest.raises(hf.ContextOverflow) as caught:
            ask("Hi", max_tokens=5000)
        assert caught.value.context_length == 1024
