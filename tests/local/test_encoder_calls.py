"""An encoder's calls: limits, sharing, cancelling and closing. And counting tokens, on any model."""

import asyncio
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import hfclient as hf
from hfclient import AsyncClient, LocalOptions
from hfclient.client.base import get_handle
from local_backend.encoders.engine import EncoderEngine
from local_backend.encoders.packed_bert import PackedBert
from local_backend.engine import loaded_model, thread
from local_backend.loading import kinds
from tests.local.encoders import CONTEXT, TEXTS, list_modules, local, save_embedder, save_reranker
from tests.support.parts import SENTENCE, Person, save_small
from tests.support.vision import asking, noise, save_vision_model

LONG = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def embedder(folder):
    with local(folder, max_batch=4) as client:
        client.wait_until_ready()
        yield client


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with local(save_reranker(tmp_path_factory.mktemp("reranker"))) as client:
        yield client


class Steps:
    """Records the lengths in each forward pass, and holds the first until it is released."""

    def __init__(self, monkeypatch):
        self.lengths, self.reached, self.released = [], threading.Event(), threading.Event()
        run = PackedBert.__call__

        def held(runner, inputs):
            self.lengths.append([len(one.ids) for one in inputs])
            self.reached.set()
            assert self.released.wait(LONG)
            return run(runner, inputs)

        monkeypatch.setattr(PackedBert, "__call__", held)


def overflow(call):
    with pytest.raises(hf.ContextOverflow) as caught:
        call()
    assert caught.value.context_length == CONTEXT
    return caught.value


def test_a_text_that_is_too_long_is_named_before_any_is_computed(embedder, monkeypatch):
    assert get_handle(embedder).info.context_length == CONTEXT
    assert embedder.embed(["a " * (CONTEXT - 2), "b"]).usage.prompt_tokens == CONTEXT + 3
    monkeypatch.setattr(EncoderEngine, "add_request", None)
    for words in CONTEXT - 1, 9000:
        error = overflow(lambda words=words: embedder.embed([*["a"] * 300, "a " * words]))
        assert error.prompt_tokens == words + 2
        assert f"index 300 has {words + 2} tokens" in str(error)


def test_a_pair_that_is_too_long(reranker):
    assert reranker.rerank("a " * 20, ["b " * 25]).usage.prompt_tokens == CONTEXT
    error = overflow(lambda: reranker.rerank("a " * 20, ["b", "b " * 26]))
    assert (error.prompt_tokens, "index 1" in str(error)) == (CONTEXT + 1, True)


def test_a_huge_text_is_not_tokenized_whole(embedder, reranker):
    huge = "a b " * 5_000_000
    for call in (
        lambda: embedder.embed(huge),
        lambda: reranker.rerank("a", [huge]),
        lambda: reranker.rerank(huge, ["a"]),
    ):
        error = overflow(call)
        assert CONTEXT < error.prompt_tokens < 200_000
        assert "at least" in str(error)
    with pytest.raises(hf.UsageError, match="limit of 10,000,000 characters"):
        embedder.embed(" " * len(huge))
    assert embedder.embed(huge, truncate=True).vectors == embedder.embed(huge[:92]).vectors


def test_dimensions(embedder, tmp_path):
    whole = np.array(embedder.embed(TEXTS, dimensions=16).vectors)[:, :5]
    expected = whole / np.linalg.norm(whole, axis=1, keepdims=True)
    np.testing.assert_allclose(embedder.embed(TEXTS, dimensions=5).vectors, expected, atol=1e-6)
    with pytest.raises(hf.UsageError, match="vectors have 16"):
        embedder.embed("a", dimensions=17)
    list_modules(save_embedder(tmp_path), "Transformer", "Pooling")
    with local(tmp_path) as plain:
        assert plain.embed("a", dimensions=5).vectors[0] == plain.embed("a").vectors[0][:5]


def test_threads_get_their_own_vectors(embedder):
    expected = embedder.embed(TEXTS).vectors
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda at: embedder.embed(TEXTS[at:], dimensions=16).vectors, [*range(7)] * 4)
        for at, vectors in zip([*range(7)] * 4, results, strict=True):
            np.testing.assert_allclose(vectors, expected[at:], atol=1e-5)


def test_a_small_call_joins_the_next_step_of_a_large_one(embedder, monkeypatch):
    steps, submit = Steps(monkeypatch), thread.EngineThread.submit
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(embedder.embed, ["a b c"] * 40)
        assert steps.reached.wait(LONG)
        monkeypatch.setattr(
            thread.EngineThread, "submit", lambda *args: (submit(*args), steps.released.set())
        )
        embedder.embed("a")
        assert len(large.result().vectors) == 40
    assert steps.lengths[:2] == [[5, 5, 5, 5], [5, 5, 5, 3]]


@pytest.mark.parametrize("limit", ["deadline", "timeout"])
def test_a_call_that_runs_out_of_time_stops_its_work(embedder, monkeypatch, limit):
    steps = Steps(monkeypatch)
    with pytest.raises(hf.RequestTimeout):
        embedder.with_options(**{limit: 0.2}).embed(["a b c"] * 40)
    steps.released.set()
    embedder.embed("a")
    assert steps.lengths in ([[5, 5, 5, 5], [3]], [[3]])


def test_so_does_a_cancelled_task(folder, monkeypatch):
    async def main():
        async with AsyncClient(folder, backend="local", local=LocalOptions(max_batch=4)) as client:
            await client.wait_until_ready()
            steps = Steps(monkeypatch)
            task = asyncio.create_task(client.embed(["a b c"] * 40))
            assert await asyncio.to_thread(steps.reached.wait, LONG)
            task.cancel()
            await asyncio.wait([task])
            steps.released.set()
            await client.embed("a")
            return steps.lengths

    assert asyncio.run(main()) == [[5, 5, 5, 5], [3]]


def test_closing_interrupts_a_call(folder, monkeypatch):
    monkeypatch.setattr(thread, "_JOIN_SECONDS_SERVING", 0.01)
    with local(folder, max_batch=4) as client, ThreadPoolExecutor(1) as pool:
        client.wait_until_ready()
        steps = Steps(monkeypatch)
        call = pool.submit(client.embed, ["a"] * 40)
        assert steps.reached.wait(LONG)
        client.close()
        steps.released.set()
        with pytest.raises(hf.StreamInterrupted, match="closed"):
            call.result()


def test_a_step_that_runs_out_of_memory_is_split(embedder, monkeypatch):
    expected, run = embedder.embed(TEXTS).vectors, PackedBert.__call__

    def cramped(runner, inputs):
        if sum(len(one.ids) for one in inputs) > 25:
            raise torch.OutOfMemoryError
        return run(runner, inputs)

    monkeypatch.setattr(PackedBert, "__call__", cramped)
    with pytest.raises(hf.ServerError, match="index 1 does not fit in memory"):
        embedder.embed(["a", "b " * 30])
    np.testing.assert_allclose(embedder.embed(TEXTS).vectors, expected, atol=1e-5)


def test_weights_that_were_overwritten_are_noticed(tmp_path):
    with local(save_embedder(tmp_path)) as client:
        client.embed("a")
        with (tmp_path / "model.safetensors").open("ab") as file:
            file.write(b" ")
        with pytest.raises(hf.UsageError, match="was written to"):
            client.embed("a")


def test_a_loaded_model_refuses_another_task_and_goes_on(embedder):
    with pytest.raises(hf.Unsupported, match="embedding model"):
        embedder.chat("Hi")
    assert len(embedder.embed("Hi").vectors[0]) == 16


def test_a_wrong_call_does_not_fail_one_that_waits_for_the_same_load(folder, monkeypatch):
    is_waiting, identify = threading.Event(), kinds.identify
    monkeypatch.setattr(kinds, "identify", lambda files: is_waiting.wait(LONG) and identify(files))
    with local(folder) as client:
        with pytest.raises(hf.ModelLoading):
            client.with_options(wait_for_model=False).chat("Hi")
        assert client.with_options(on_status=lambda status: is_waiting.set()).embed("Hi").meta.attempts == 1


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    with local(save_small(tmp_path_factory.mktemp("chat")), fast_paths=False) as client:
        yield client


class TestCounting:
    @pytest.mark.parametrize(
        ("messages", "params"),
        [
            ("Hi <s>", {}),
            ("Hi", {"response_format": Person, "on_limit": "close"}),
            ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho", "prefix": True}], {}),
        ],
    )
    def test_it_is_what_the_chat_reports(self, chatter, messages, params):
        usage = chatter.chat(messages, max_tokens=40, **params).usage
        assert chatter.count_tokens(messages, **params) == usage.prompt_tokens

    def test_pictures_are_counted(self, tmp_path):
        save_vision_model(tmp_path, "Llava")
        messages = asking("What is it?", hf.Image(noise("first")))
        with local(tmp_path, fast_paths=False) as client:
            assert client.count_tokens(messages) == client.chat(messages, max_tokens=1).usage.prompt_tokens

    def test_past_the_context_and_up_to_a_limit(self, chatter, monkeypatch):
        assert chatter.count_tokens("#" * 50_000) == 50_002
        limit = dataclasses.replace(kinds.COUNTED_TOKENS, maximum=10_000)
        monkeypatch.setattr(loaded_model, "COUNTED_TOKENS", limit)
        for size in 9_999, 50_000:
            with pytest.raises(hf.UsageError, match="limit of 10,000 tokens"):
                chatter.count_tokens("#" * size)

    def test_an_encoder_counts_a_text_and_no_conversation(self, embedder):
        assert embedder.count_tokens(SENTENCE) == embedder.embed(SENTENCE).usage.prompt_tokens
        assert embedder.count_tokens("a " * 9000) == 9002
        with pytest.raises(hf.Unsupported, match="conversation"):
            embedder.count_tokens([{"role": "system", "content": "Hi"}, {"role": "user", "content": "Ho"}])
