"""`count_tokens` against scripted servers. tests/test_retrieval_servers.py has the real ones."""

import pytest

import hfclient as hf
from hfclient.testing import FakeEndpoint
from hfclient.testing.fake.raw import document
from tests.support.fake import ASLEEP, Answer


@pytest.mark.all_modes
def test_tgi_is_sent_the_chat_with_the_clients_defaults(connect, server):
    tokens = [{"id": number, "text": "a", "start": 0, "stop": 1} for number in range(7)]
    server.play_tgi().script(ASLEEP, document({"tokenize_response": tokens, "templated_text": "a"}))
    client = connect(base_url=server.url, defaults={"examples": [("Hi", "Hello")]})
    assert client.count_tokens("Hey") == 7
    sent = server.posts[-1]
    assert (sent.path, [turn["content"] for turn in sent.body["messages"]]) == (
        "/chat_tokenize",
        ["Hi", "Hello", "Hey"],
    )


def test_vllm_is_told_the_effort_as_its_chat_route_would_be(client, server):
    server.play("vllm", {"/version": {"version": "0.33.0"}}).script(
        document({"count": 3, "tokens": [1, 2, 3]})
    )
    assert client.count_tokens("Hi", reasoning_effort="none") == 3
    assert server.posts[0].body["chat_template_kwargs"] == {
        "reasoning_effort": "none",
        "enable_thinking": False,
    }


@pytest.mark.parametrize("dialect", ["openai", "router", "ollama", "transformers"])
def test_a_server_that_cannot_count_is_not_guessed_for(dialect):
    endpoint = FakeEndpoint(dialect)
    with pytest.raises(hf.Unsupported) as caught:
        endpoint.client("m").count_tokens("Hi")
    assert (caught.value.code, endpoint.requests) == ("cannot_count", [])


def test_a_missing_route_is_unsupported(client, server):
    server.play_tgi("2.0.1").script(Answer([], 404))
    with pytest.raises(hf.Unsupported, match="no route for counting"):
        client.count_tokens("Hi")


def test_no_fallback_counts(connect, server):
    spare = FakeEndpoint("vllm")
    server.play_tgi().script(Answer([], 500))
    with pytest.raises(hf.ServerError):
        connect(base_url=server.url, max_retries=0, fallbacks=[spare.client()]).count_tokens("Hi")
    assert spare.requests == []


def test_a_wrong_keyword_is_named(client):
    with pytest.raises(TypeError, match=r"count_tokens.*tool"):
        client.count_tokens("Hi", tool=[])
