"""`embed` and `rerank` against scripted servers. tests/test_retrieval_servers.py has the real ones."""

import math
import pickle
import random

import httpx
import pytest

import hfclient as hf
from hfclient.client import retrieval
from hfclient.testing import Failure, FakeEndpoint
from hfclient.testing.fake.raw import document
from tests.support.fake import ASLEEP, CUT, Answer
from tests.support.retrieval import numbered, openai_embeddings, openai_reply, play_tei, vector, vectors

LONG = "text 0 " + "word " * 200


def refusal(status, message):
    return document({"error": {"message": message}}, status)


def scores(*values):
    return document({"results": [{"index": at, "relevance_score": one} for at, one in enumerate(values)]})


# Pieces and order


@pytest.mark.all_modes
def test_many_texts_come_back_in_order(client, server):
    server.script(openai_embeddings)
    result = client.embed(text for text in numbered(600))
    assert result.vectors == vectors(600)
    assert [len(post.body["input"]) for post in server.posts] == [256, 256, 88]
    assert (result.usage.prompt_tokens, result.usage.completion_tokens, result.meta.attempts) == (1200, 0, 3)
    assert pickle.loads(pickle.dumps(result)) == result


def test_long_texts_go_in_smaller_pieces(client, server):
    server.script(openai_embeddings)
    texts = [
        f"{text} {'x' * size}"
        for text, size in zip(numbered(4), (70_000, 30_000, 30_000, 30_000), strict=True)
    ]
    assert client.embed(texts).vectors == vectors(4)
    assert [len(post.body["input"]) for post in server.posts] == [1, 2, 1]


def test_one_string_is_one_text_and_no_text_is_no_request(client, server):
    server.script(openai_embeddings)
    assert client.embed([]).vectors == client.rerank("q", []).results == server.seen == []
    assert client.embed("text 7").vectors == [[7.0, 1.0]]


@pytest.mark.parametrize(
    "too_many",
    [
        refusal(400, "batch size is invalid, it should not be larger than 10"),
        refusal(400, "Requested 320000 tokens, max 300000 tokens per request"),
        refusal(400, "at most 10 requests can be in one batch"),
        Answer([b"<html>Request Entity Too Large</html>"], 413),
    ],
)
def test_a_limit_that_a_server_does_not_publish_is_found(client, server, too_many):
    server.script(lambda request: too_many if len(request.body["input"]) > 10 else openai_embeddings(request))
    assert client.embed(numbered(100)).vectors == vectors(100)
    assert sum(len(post.body["input"]) > 10 for post in server.posts) == 4


def test_a_refusal_that_halving_does_not_cure_leaves_no_limit(client, server):
    server.script(refusal(400, "batch size is invalid"))
    with pytest.raises(hf.BadRequest):
        client.embed(numbered(8))
    server.script(openai_embeddings).seen.clear()
    client.embed(numbered(8))
    assert len(server.posts) == 1


def test_any_other_refusal_is_sent_once(client, server):
    server.script(refusal(400, "dimensions is not supported"))
    with pytest.raises(hf.BadRequest, match="dimensions is not"):
        client.embed(numbered(9), dimensions=2)
    assert len(server.posts) == 1


def test_usage_is_unknown_if_any_piece_lacks_it(client, server):
    server.script(openai_reply(vectors(256), usage=None), openai_embeddings)
    assert client.embed(numbered(257)).usage is None


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank"])
def test_base_url_may_be_the_route_itself(connect, server, route):
    server.script(openai_embeddings)
    connect("m", base_url=server.url + route).embed(numbered(1))
    assert server.posts[0].path == "/v1/embeddings"


# Wrong replies


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (openai_reply(vectors(1)), "wrong_count"),
        (openai_reply(vectors(3)), "wrong_count"),
        (document({"data": [{"index": 0, "embedding": [1.0]}] * 2}), "wrong_count"),
        (document({"data": [{"index": at, "embedding": [1.0]} for at in (1, 2)]}), "wrong_count"),
        (openai_reply([[1.0, 2.0], [1.0]]), "wrong_size"),
        *(
            (openai_reply([[1.0], [bad]]), "protocol_error")
            for bad in (math.nan, math.inf, None, "1", True, [1.0])
        ),
        (openai_reply([[], []]), "protocol_error"),
        (document([]), "protocol_error"),
        (Answer([b"<html>Log in</html>"]), "protocol_error"),
    ],
)
def test_a_wrong_count_size_or_number_raises(client, server, reply, code):
    server.script(reply)
    with pytest.raises(hf.ProtocolError) as caught:
        client.embed(numbered(2))
    assert caught.value.code == code


def test_pieces_must_agree_in_size(client, server):
    server.script(openai_embeddings, openai_reply([[1.0, 2.0, 3.0]]))
    with pytest.raises(hf.ProtocolError, match=r"texts\[256\] has 3 dimensions"):
        client.embed(numbered(257))


def test_pieces_must_name_one_model(client, server):
    server.script(openai_embeddings, openai_reply(vectors(1), model="other"))
    with pytest.raises(hf.ProtocolError, match="by m, and others by other"):
        client.embed(numbered(257))


def test_ignored_dimensions_raise(client, server):
    server.script(openai_embeddings)
    with pytest.raises(hf.ProtocolError, match="asked for 8 dimensions, and gave 2"):
        client.embed(numbered(1), dimensions=8)
    with pytest.raises(hf.Unsupported, match="cannot honour dimensions"):
        FakeEndpoint("llamacpp").client().embed("a", dimensions=8)


def test_a_key_in_a_wrong_reply_is_hidden(connect, server):
    server.script(openai_reply([["sk-secret-key"]]))
    with pytest.raises(hf.ProtocolError, match=r"\*\*\*") as caught:
        connect("m", base_url=server.url, api_key="sk-secret-key").embed("a")
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_damaged_reply_raises_or_is_whole():
    """Whatever byte is changed, the count and the size hold."""
    good, rng = b"".join(openai_reply(vectors(3)).parts), random.Random(0)
    for _ in range(300):
        at = rng.randrange(len(good))
        damaged = (
            good[:at] + rng.choice([b"", b"[", b"]", b",", b"1", b'"', b"e999", b"null"]) + good[at + 1 :]
        )
        client = FakeEndpoint().script(httpx.Response(200, content=damaged)).client("m", max_retries=0)
        try:
            found = client.embed(numbered(3)).vectors
        except (hf.ProtocolError, hf.StreamInterrupted):
            continue
        assert [len(one) for one in found] == [2, 2, 2]
        assert all(math.isfinite(number) for one in found for number in one)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: client.embed(["a", None]), r"texts\[1\] must be a string, not None"),
        (lambda client: client.embed(["a", math.nan]), r"texts\[1\] must be a string, not nan"),
        (lambda client: client.embed([[101, 102]]), r"texts\[0\] must be a string"),
        (lambda client: client.embed(["\ud800"]), r"texts\[0\] holds a lone surrogate"),
        (lambda client: client.embed({"a"}), "list of strings, not a set"),
        (lambda client: client.embed({"a": "b"}), "list of strings, not a dict"),
        (lambda client: client.embed(b"a"), "list of strings, not a bytes"),
        (lambda client: client.embed("a", dimensions=0), "dimensions must be a whole number"),
        (lambda client: client.embed("a", truncate="false"), "truncate must be True or False"),
        (lambda client: client.rerank("q", "one document"), "documents must be a list of strings"),
        (lambda client: client.rerank(["q"], ["a"]), "query must be a string"),
        (lambda client: client.rerank("q", ["a"], top_n=0), "top_n must be a whole number"),
    ],
)
def test_mistakes_raise_before_anything_is_sent(client, server, call, message):
    with pytest.raises(hf.UsageError, match=message):
        call(client)
    assert server.seen == []


def test_an_endless_input_is_refused(client, monkeypatch):
    monkeypatch.setattr(retrieval, "TEXTS", retrieval.Limit(10, "texts", "Send fewer."))
    with pytest.raises(hf.UsageError, match="limit of 10 texts"):
        client.embed(iter(lambda: "a", None))


def test_a_column_is_taken_and_a_table_is_refused(client, server):
    pandas, arrow = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    server.script(openai_embeddings)
    for table in (pandas.DataFrame({"text": numbered(2)}, index=[9, 4]), arrow.table({"text": numbered(2)})):
        assert client.embed(table["text"]).vectors == vectors(2)
        with pytest.raises(hf.UsageError, match="one of its columns"):
            client.embed(table)


# Each server


@pytest.mark.parametrize("dialect", ["openai", "vllm", "sglang", "llamacpp", "ollama", "router"])
def test_nothing_is_truncated_unless_asked(dialect):
    endpoint = FakeEndpoint(dialect, context_length=50)
    client = endpoint.client()
    with pytest.raises(hf.ContextOverflow, match=r"texts\[1\] is the longest.*truncate=True"):
        client.embed(["a", LONG])
    assert len(endpoint.requests) == 1
    if dialect in ("vllm", "ollama", "router"):
        assert len(client.embed(["a", LONG], truncate=True).vectors) == 2
    elif dialect != "llamacpp":
        with pytest.raises(hf.ContextOverflow, match="does not truncate"):
            client.embed(["a", LONG], truncate=True)


@pytest.mark.all_modes
@pytest.mark.parametrize("dialect", ["openai", "vllm", "llamacpp", "router"])
def test_every_server_gives_the_same_scores(connect, dialect):
    documents = ["tea", "a red kettle", "the red kettle leaks"]
    with FakeEndpoint(dialect) as endpoint:
        ranking = connect("org/m", base_url=endpoint.url).rerank("red kettle leaks", documents, top_n=2)
    plain = FakeEndpoint().client("m").rerank("red kettle leaks", documents).results
    assert [one.index for one in ranking.results] == [2, 1]
    assert [one.score for one in ranking.results] == pytest.approx([one.score for one in plain[:2]])


@pytest.mark.parametrize(
    ("dialect", "task"), [("ollama", "rerank"), ("tgi", "embed"), ("transformers", "embed")]
)
def test_a_server_without_the_route_is_not_asked(dialect, task):
    endpoint = FakeEndpoint(dialect)
    with pytest.raises(hf.Unsupported, match=f"{dialect} server has no route"):
        endpoint.client("m").embed("a") if task == "embed" else endpoint.client("m").rerank("q", ["a"])
    assert endpoint.requests == []


def test_tei_is_detected_and_its_limit_kept(connect, server):
    play_tei(server, batch=8)
    client = connect(base_url=server.url)
    result = client.embed(numbered(20))
    assert (result.vectors, result.usage.prompt_tokens) == (vectors(20), 40)
    assert [len(post.body["inputs"]) for post in server.posts] == [8, 8, 4]
    assert client.wait_until_ready() == hf.ServerInfo("tei", "org/m", "1.9.3")
    with pytest.raises(hf.ContextOverflow) as caught:
        client.embed([LONG])
    assert (caught.value.prompt_tokens, caught.value.context_length) == (202, 100)
    assert client.embed([LONG], truncate=True).vectors == [vector(LONG)]
    for wrong in (lambda: client.rerank("q", ["text 1"]), lambda: client.chat("Hi")):
        with pytest.raises(hf.Unsupported) as caught:
            wrong()
        assert caught.value.code == "wrong_task"
    assert [post.path for post in server.posts].count("/rerank") == 1


def test_a_named_tei_states_its_limit_once(connect, server):
    play_tei(server, batch=5)
    client = connect(base_url=server.url, dialect="tei")
    assert client.embed(numbered(12)).vectors == client.embed(numbered(12)).vectors == vectors(12)
    assert [len(post.body["inputs"]) for post in server.posts] == [12, 5, 5, 2, 5, 5, 2]


def test_the_best_of_all_pieces_are_kept(connect, server):
    play_tei(server, "reranker")
    ranking = connect(base_url=server.url).rerank("q", numbered(100), top_n=3)
    assert [(one.index, one.score) for one in ranking.results] == [(49, 0.98), (99, 0.98), (48, 0.96)]


def test_an_unhealthy_tei_is_not_waited_for(connect, server):
    play_tei(server).script(document({"error": "Backend is unhealthy", "error_type": "Unhealthy"}, 503))
    with pytest.raises(hf.ServerError):
        connect(base_url=server.url, max_retries=1).embed("a")


def test_a_failed_detection_does_not_lead_to_a_route_that_truncates(client, server):
    server.script(openai_embeddings).pages["/v1/models"] = Answer([], 500)
    with pytest.raises(hf.ServerError):
        client.embed(numbered(1))
    assert server.posts == []


def test_a_tei_that_was_probed_too_early_is_asked_again(client, server):
    info = play_tei(server).pages.pop("/info")

    def too_early(request):
        server.pages["/info"] = info
        play_tei(server)
        return openai_reply([[0.0, 1.0]])  # of the truncated text

    server.script(too_early)
    with pytest.raises(hf.ContextOverflow):
        client.embed([LONG])
    assert [post.path for post in server.posts] == ["/v1/embeddings", "/embed"]


def test_a_rounding_error_is_no_logit(client, server):
    server.script(scores(1.0000001, 0.02))
    assert [one.score for one in client.rerank("q", ["a", "b"]).results] == [1, 0.02]


def test_logits_become_scores_and_keep_their_order(client, server):
    server.script(scores(0.5, 900.0, 901.0, -900.0))
    results = client.rerank("q", list("abcd")).results
    assert [(one.index, round(one.score, 3)) for one in results] == [(2, 1), (1, 1), (0, 0.622), (3, 0)]
    server.script(scores(0.5))
    assert round(client.rerank("q", ["a"]).results[0].score, 3) == 0.622  # the server is known by now


def test_a_tei_score_that_is_out_of_range_raises(connect, server):
    play_tei(server).script(document([{"index": 0, "score": 7.5}]))
    with pytest.raises(hf.ProtocolError, match="not from 0 to 1"):
        connect(base_url=server.url).rerank("q", ["a"])


@pytest.mark.parametrize(("end_token", "score"), [("[SEP]", 0.622), ("<|im_end|>", 0.5)])
@pytest.mark.parametrize("dialect", [None, "llamacpp"])
def test_llamacpp_scores_are_logits_except_for_qwen(connect, server, dialect, end_token, score):
    server.play("llamacpp", {"/props": {"eos_token": end_token}}).script(scores(0.5))
    [only] = connect(base_url=server.url, dialect=dialect).rerank("q", ["a"]).results
    assert round(only.score, 3) == score


def test_a_missing_score_raises(client, server):
    server.script(scores(0.5))
    with pytest.raises(hf.ProtocolError, match="sent 2 texts, and answered for 1"):
        client.rerank("q", ["a", "b"], top_n=1)


# The router


def router(model, mapping, answer):
    seen = []

    def handle(request):
        seen.append(request)
        if request.url.host == "huggingface.co":
            return httpx.Response(200, json={"inferenceProviderMapping": mapping})
        return answer(request)

    return hf.Client(
        model, api_key="hf_key", http_client=httpx.Client(transport=httpx.MockTransport(handle))
    ), seen


def offer(status="live", task="feature-extraction"):
    return {"status": status, "task": task, "providerId": "their/name"}


def any_route(request):
    if "pipeline" in request.url.path:
        return httpx.Response(200, json=[[1.0]])
    return httpx.Response(200, json={"data": [{"index": 0, "embedding": [1.0]}]})


PIPELINE = "/hf-inference/models/org/m/pipeline/feature-extraction"


@pytest.mark.parametrize(
    ("model", "mapping", "path"),
    [
        ("org/m", {"deepinfra": offer(), "hf-inference": offer(task="sentence-similarity")}, PIPELINE),
        ("org/m", {"hf-inference": offer("error"), "deepinfra": offer()}, "/deepinfra/v1/openai/embeddings"),
        ("org/m:fastest", [offer() | {"provider": "scaleway"}], "/scaleway/v1/embeddings"),
        ("org/m:together", {"hf-inference": offer(), "together": offer()}, "/together/v1/embeddings"),
    ],
)
def test_the_router_gets_a_live_provider(model, mapping, path):
    client, seen = router(model, mapping, any_route)
    assert client.embed("a").vectors == client.embed("a").vectors == [[1.0]]
    hub, first, _ = seen
    assert (hub.url.path, dict(hub.url.params)) == (
        "/api/models/org/m",
        {"expand[]": "inferenceProviderMapping"},
    )
    assert str(first.url) == f"https://router.huggingface.co{path}"
    assert (b'"truncate":false' if path == PIPELINE else b'"model":"their/name"') in first.content.replace(
        b" ", b""
    )


@pytest.mark.parametrize(
    "mapping", [{}, {"hf-inference": offer("staging")}, {"together": offer(task="conversational")}]
)
def test_the_router_may_have_no_provider(mapping):
    client, seen = router("org/m", mapping, any_route)
    with pytest.raises(hf.Unsupported, match="no live provider"):
        client.embed("a")
    assert len(seen) == 1


def test_a_models_name_stays_out_of_the_routers_paths():
    client, seen = router("../../v1/x?y", {}, any_route)
    with pytest.raises(hf.UsageError, match="not a model id"):
        client.embed("a")
    assert seen == []


def test_a_vector_for_each_token_raises():
    client, _ = router("org/m:hf-inference", {}, lambda request: httpx.Response(200, json=[[[1.0], [2.0]]]))
    with pytest.raises(hf.ProtocolError, match="for each token"):
        client.embed("a")


def test_the_router_reranks_only_some_models():
    client, seen = router("org/m", {}, lambda request: httpx.Response(404, text="Not Found"))
    with pytest.raises(hf.Unsupported, match="no reranking for org/m"):
        client.rerank("q", ["a"])
    assert seen[0].url.path == "/hf-inference/models/org/m/pipeline/text-ranking"


def test_an_embedding_model_on_the_router_can_be_waited_for():
    def answer(request):
        if request.url.path == "/v1/chat/completions":
            error = {
                "message": "The requested model 'org/m' is not a chat model.",
                "code": "model_not_supported",
            }
            return httpx.Response(400, json={"error": error})
        return any_route(request)

    client, seen = router("org/m", {"hf-inference": offer()}, answer)
    assert client.wait_until_ready().model == "org/m"
    assert seen[-1].url.path == PIPELINE


# Waiting, retries and fallbacks


@pytest.mark.all_modes
def test_only_the_piece_that_failed_is_sent_again(client, server):
    cut = Answer([b'{"data": [', CUT])
    server.script(openai_embeddings, ASLEEP, refusal(500, "oops"), cut, openai_embeddings)
    result = client.embed(numbered(300))
    assert result.vectors == vectors(300)
    assert [len(post.body["input"]) for post in server.posts] == [256, 44, 44, 44, 44]
    assert result.meta.attempts == 5
    assert result.meta.waited > 0


@pytest.mark.parametrize("dialect", ["vllm", "llamacpp", "ollama", "router"])
def test_a_cold_start_is_waited_out(dialect):
    result = FakeEndpoint(dialect).cold_start(60).client().embed("a")
    assert len(result.vectors) == 1
    assert result.meta.waited >= 59


def test_a_token_limit_paces_embeddings():
    endpoint = FakeEndpoint()
    client = endpoint.client("m", tokens_per_minute=600)
    used = sum(client.embed(["word " * 100]).usage.prompt_tokens for _ in range(12))
    assert used >= 1200
    assert 100 < endpoint.requests[-1].at - endpoint.requests[0].at < 160


def down(**options):
    return FakeEndpoint().script(Failure(500, "oops"), repeat=True).client(max_retries=0, **options)


def test_a_fallback_with_the_same_model_answers_for_all_texts():
    spare = FakeEndpoint("ollama")
    first = FakeEndpoint().script("", Failure(500), repeat=True)
    result = first.client("m", max_retries=0, fallbacks=[spare.client("m")]).embed(numbered(300))
    assert result.vectors == FakeEndpoint().client("m").embed(numbered(300)).vectors
    assert [request.body["input"][0] for request in spare.requests] == ["text 256", "text 0", "text 256"]


@pytest.mark.parametrize(("own", "other"), [("m", "other"), ("m:v1", "m:v2"), (None, "m"), (None, None)])
def test_a_fallback_with_another_model_is_refused(own, other):
    spare = FakeEndpoint()
    with pytest.raises(hf.Unsupported, match="cannot be compared") as caught:
        down(model=own, fallbacks=[spare.client(other)]).embed("a")
    assert caught.value.code == "fallback_other_model"
    assert "oops" in caught.value.__notes__[0]
    assert spare.requests == []


def test_an_unnamed_fallback_is_judged_by_its_reply():
    assert down(model="m", fallbacks=[FakeEndpoint(model="m").client()]).embed("a").vectors
    with pytest.raises(hf.Unsupported, match="which has other"):
        down(model="m", fallbacks=[FakeEndpoint(model="other").client()]).embed("a")


def test_the_fallback_that_fits_is_found_behind_one_that_does_not():
    same = FakeEndpoint()
    down(
        model="m",
        fallbacks=[FakeEndpoint().client("other"), FakeEndpoint(model="other").client(), same.client("m")],
    ).embed("a")
    assert len(same.requests) == 1


def test_a_fallback_that_answers_to_any_name_is_judged_by_its_own(server):
    fallback = hf.Client("fork/m", base_url=play_tei(server).url)
    with fallback, pytest.raises(hf.Unsupported, match="which has org/m"):
        down(model="fork/m", fallbacks=[fallback]).embed("text 1")


def test_a_cold_start_is_waited_out_if_no_fallback_fits():
    spare = FakeEndpoint()
    client = FakeEndpoint().cold_start(60).client("m", fallbacks=[spare.client("other")], fallback_after=1)
    assert client.embed("a").meta.waited >= 59
    assert spare.requests == []


def test_any_reranker_may_stand_in():
    ranking = down(model="m", fallbacks=[FakeEndpoint().client("other")]).rerank("a", ["b", "a"])
    assert ranking.results[0].index == 1
    assert ranking.meta.answered_by.startswith("other at")
