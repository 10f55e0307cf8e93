"""Embeddings, reranking and counting on real servers, against the local backend on the same weights."""

import math

import pytest

from hfclient import Client, ContextOverflow, OutputTruncated, ProtocolError, Unsupported
from tests.support import servers
from tests.support.parts import Person
from tests.support.retrieval import EMBEDDER, RERANKER

pytestmark = pytest.mark.servers

TEXTS = [f"Order {number} of {'tea ' * (number % 9)}is late." for number in range(260)]
TEXTS += ["", "Tea, 東京"]  # no accents, which Ollama's tokenizer does not strip
LONG = " ".join(f"word {number}" for number in range(600))


def cosine(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True)) / math.hypot(*left) / math.hypot(*right)


@pytest.fixture(scope="module")
def expected():
    with Client(EMBEDDER, backend="local") as local:
        return local.embed(TEXTS)


def check_embeddings(client, expected):
    result = client.embed(TEXTS)
    assert min(map(cosine, result.vectors, expected.vectors)) > 0.9999
    assert (len(result.vectors), result.usage) == (len(TEXTS), expected.usage)
    with pytest.raises(ContextOverflow, match=r"texts\[1\] is the longest"):
        client.embed(["tea", LONG])
    # The ends differ, and are cut off.
    cut = client.embed(["tea", LONG, f"{LONG} and more"], truncate=True)
    assert cut.usage.prompt_tokens == 3 + 2 * 512
    assert cosine(*cut.vectors[1:]) > 0.99999


def test_llama_server_embeds(tmp_path, expected):
    with servers.llama_server(tmp_path / "log", "--embeddings", model=EMBEDDER) as url:
        client = Client(base_url=servers.wait_for(url))
        check_embeddings(client, expected)
        # 510 words and [CLS] and [SEP] are all that fits, so the cut must keep the [SEP].
        whole, cut = (client.embed("tea " * words, truncate=True).vectors[0] for words in (510, 900))
        assert cut == pytest.approx(whole, abs=1e-5)
        with pytest.raises(Unsupported, match="cannot honour dimensions"):
            client.embed("tea", dimensions=64)
        with pytest.raises(Unsupported, match="--reranking"):
            client.rerank("tea", ["tea"])


def test_ollama_embeds(ollama_url, tmp_path, expected):
    with servers.ollama_model(ollama_url, "minilm", EMBEDDER, tmp_path) as name:
        client = Client(name, base_url=ollama_url)
        check_embeddings(client, expected)
        assert len(client.embed("tea", dimensions=64).vectors[0]) == 64


def test_llama_server_reranks(tmp_path):
    documents = [*TEXTS[:258], "Paris is the capital of France.", "Lyon is a city in France."]
    with servers.llama_server(tmp_path / "log", "--reranking", model=RERANKER) as url:
        client = Client(base_url=servers.wait_for(url))
        best, second = client.rerank("What is the capital of France?", documents, top_n=2).results
        assert (best.index, second.index) == (258, 259)
        assert 0 < second.score < best.score < 1
        with pytest.raises(ContextOverflow, match=r"documents\[0\] is too long"):
            client.rerank("tea", [LONG])
        with pytest.raises((Unsupported, ProtocolError)):  # the memory that it sends may also hold a NaN
            client.embed("tea")


def test_a_chat_server_refuses_to_embed(llama_url):
    with pytest.raises(Unsupported, match="--embeddings"):
        Client(base_url=llama_url).embed("tea")


def weather(city: str) -> str:
    """Today's weather."""
    return city


@pytest.mark.parametrize("dialect", ["llamacpp", "vllm", "sglang"])
def test_a_count_is_what_the_chat_is_charged(request, dialect):
    client = Client(base_url=request.getfixturevalue(servers.url_fixture(dialect)))
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,", "prefix": True}]
    for messages, settings in [
        ("Déjà vu <|im_end|> 東京", {}),
        (begun, {}),
        ("Hi", {"tools": [weather], "examples": [("Hey", "Hello")]}),
        ("Ana is 31.", {"response_format": Person, "show_schema": True}),
    ]:
        try:
            usage = client.chat(messages, max_tokens=1, **settings).usage
        except OutputTruncated as error:
            usage = error.result.usage
        assert client.count_tokens(messages, **settings) == usage.prompt_tokens
    assert client.count_tokens("tea " * 5000) > 5000  # past the context
