"""The routes that generate nothing: /v1/embeddings, /v1/rerank and /tokenize."""

import pytest

from hfclient import AsyncClient, Client, ContextOverflow, Unsupported, serve
from hfclient.testing import Failure, FakeEndpoint
from tests.server.helpers import CHAT, COMPLETIONS, HI, KEY, PET, error_message, http, post
from tests.support.served import served

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = ["A cat sleeps.", "Berlin is the capital of Germany.", "Tea"]
LONG = "word " * 3000


def keywords(server):
    return {"base_url": server.base_url, "api_key": server.api_key}


def test_the_openai_package_gets_the_clients_vectors(embedded, fake):
    import openai

    expected = fake.client("org/m").embed(TEXTS, dimensions=8)
    with openai.OpenAI(**keywords(embedded)) as sdk:
        for form in ({}, {"encoding_format": "float"}):  # its default is base64
            reply = sdk.embeddings.create(model="any", input=TEXTS, dimensions=8, **form)
            assert [item.index for item in reply.data] == [0, 1, 2]
            assert [item.embedding for item in reply.data] == [pytest.approx(v) for v in expected.vectors]
            assert (reply.model, reply.usage.prompt_tokens) == ("org/m", expected.usage.prompt_tokens)
        for ids in ([1, 2], [[1, 2]]):  # as LangChain sends them, which would download tiktoken's tables
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                sdk.embeddings.create(model="any", input=ids)


def test_langchain_embeds_with_that_setting(embedded, fake):
    from langchain_openai import OpenAIEmbeddings

    vectors = OpenAIEmbeddings(check_embedding_ctx_length=False, **keywords(embedded)).embed_documents(TEXTS)
    assert vectors == [pytest.approx(vector) for vector in fake.client("org/m").embed(TEXTS).vectors]


def test_a_reply_names_the_fallback_that_ranked():
    down = FakeEndpoint("vllm").script(Failure(500, "No"), repeat=True)
    with serve(down.client("one", fallbacks=[FakeEndpoint("vllm").client("two")])) as server:
        reply = post(server.base_url.removesuffix("/v1"), RERANK, {"x-api-key": server.api_key}).json()
    assert (reply["model"], len(reply["results"])) == ("two", 2)


@pytest.mark.parametrize(
    ("path", "field", "most"), [(EMBEDDINGS, "input", 2048), (RERANK, "documents", 10_000)]
)
def test_too_many_texts_are_refused(url, upstream, path, field, most):
    assert f"limit of {most:,}" in error_message(post(url, path, **{field: [""] * (most + 1)}), 400)
    assert upstream.seen == []


def test_a_local_embedding_model():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with Client(name, backend="local") as local, serve(local) as server, Client(**keywords(server)) as client:
        expected, through = local.embed(TEXTS), client.embed(TEXTS)
        assert through.vectors == [pytest.approx(vector, abs=1e-5) for vector in expected.vectors]
        assert through.usage == expected.usage
        with pytest.raises(ContextOverflow) as caught:
            client.embed(LONG)
        assert caught.value.context_length == 256
        assert len(client.embed(LONG, truncate=True).vectors[0]) == 384
        with pytest.raises(Unsupported, match="embedding model") as refused:
            client.rerank("Hi", TEXTS)
        assert refused.value.code == "wrong_task"


def test_a_local_reranker():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    with served(AsyncClient(name, backend="local")) as url:
        documents = [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]
        fields = {"query": "Where is Berlin?", "documents": documents, "return_documents": True}
        reply = post(url, RERANK, top_n=2, **fields).json()
        best, second = reply["results"]
        assert (reply["model"], best["index"], best["document"]) == (name, 1, {"text": TEXTS[1]})
        assert 1 >= best["relevance_score"] > second["relevance_score"] >= 0
        assert reply["usage"]["total_tokens"] > 0
        assert len(post(url, RERANK, top_n=0, **fields).json()["results"]) == 3
        assert post(url, RERANK, documents=[LONG]).json()["error"]["code"] == "context_length_exceeded"
        assert post(url, RERANK, documents=[LONG], truncate=True).is_success
        assert http().get(f"{url}/v1/models/{name}").json()["id"] == name
        assert post(url, CHAT).json()["error"]["code"] == "wrong_task"
        with Client(base_url=url) as client, pytest.raises(Unsupported, match="reranker"):
            client.embed("Hi")


def test_a_count_is_that_of_the_request(local_url):
    def count(**body):
        return http().post(f"{local_url}/tokenize", json=body)

    chat = {"messages": HI, "tools": [{"name": "f", "parameters": PET}], "max_tokens": 1}
    for path, body in ((CHAT, chat), (COMPLETIONS, {"prompt": "Hi there", "max_tokens": 1})):
        counted, usage = count(**body).json(), post(local_url, path, **body).json()["usage"]
        assert counted["count"] == len(counted["tokens"]) == usage["prompt_tokens"]
        assert counted["max_model_len"] == 1024
    with Client(base_url=local_url, api_key=KEY) as client:
        assert client.count_tokens("Hi", tools=chat["tools"]) == count(**chat).json()["count"]
    assert "Send prompt or messages" in error_message(count(inputs="Hi"), 400)
    assert "add_special_tokens" in error_message(count(prompt="Hi", add_special_tokens=False), 400)
    assert "prompt" in error_message(count(prompt=["a", "b"]), 400)
