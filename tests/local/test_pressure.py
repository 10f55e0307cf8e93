"""The engine when memory runs out, and after a great many requests."""

import asyncio
import gc
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hfclient as hf
from hfclient import AsyncClient, Client, Generate, LocalOptions
from local_backend.engine import engine
from local_backend.engine.engine import Engine
from local_backend.engine.scheduler import Scheduler
from local_backend.runners.batch import KVCache
from tests.support.parts import SENTENCE, Say, random_model, save_small

LONG_PROMPT = SENTENCE * 10


def exhaust_memory():
    torch.empty(2**60, dtype=torch.uint8)  # for the allocator's own error


class MemoryLimit:
    """Lets a forward pass have only so many `tokens`, and fails it half way through the layers."""

    def __init__(self):
        self.tokens, self.failures, self.sizes = 10**6, 0, []

    def __call__(self, module, args, output):
        if type(module).__name__.endswith("MLP"):
            if args[0].shape[1] > self.tokens:
                self.failures += 1
                exhaust_memory()
            self.sizes.append(args[0].shape[1])


@pytest.fixture
def memory_limit():
    with torch.nn.modules.module.register_module_forward_hook(hook := MemoryLimit()):
        yield hook


@pytest.mark.filterwarnings("ignore:.*ragged batches")
@pytest.mark.parametrize("family", ["Phi3", "Bloom"])
def test_running_out_of_memory_shrinks_the_pass(tmp_path, memory_limit, family):
    save_small(tmp_path, random_model(family))

    def ask(client, seed):
        return client.text_generation(f"{seed}{LONG_PROMPT}", max_tokens=6, temperature=1, seed=seed).text

    with Client(tmp_path, backend="local") as client:
        expected = [ask(client, seed) for seed in range(5)]
    with Client(tmp_path, backend="local") as client, ThreadPoolExecutor(4) as pool:
        client.wait_until_ready()
        memory_limit.tokens = 40
        assert ask(client, 0) == expected[0]
        failures = memory_limit.failures
        assert list(pool.map(lambda seed: ask(client, seed), range(1, 5))) == expected[1:]
        assert 0 < failures == memory_limit.failures  # it remembered

        memory_limit.tokens = 0
        with pytest.raises(hf.ServerError, match="ran out of memory.*Shorten"):
            ask(client, 1)
        memory_limit.tokens = 10**6
        assert ask(client, 1) == expected[1]


def test_passes_grow_again_when_memory_is_back(tmp_path, memory_limit, monkeypatch):
    monkeypatch.setattr(engine, "_OOM_RECOVERY_STEPS", 8)
    with Client(save_small(tmp_path, random_model("Phi3")), backend="local") as client:
        client.wait_until_ready()
        memory_limit.tokens = 10
        client.text_generation(LONG_PROMPT, max_tokens=1)
        memory_limit.tokens = 10**6
        client.text_generation("Hi", max_tokens=60, logit_bias={2: -100})
        client.text_generation("A" + LONG_PROMPT, max_tokens=1)
    assert max(memory_limit.sizes) > 200


@pytest.mark.filterwarnings("ignore:.*ragged batches")
def test_a_prompt_that_cannot_be_split_fails_alone(tmp_path, memory_limit):
    with Client(save_small(tmp_path, random_model("OpenAIGPT")), backend="local") as client:
        expected = client.text_generation("Hi", max_tokens=20).text
        memory_limit.tokens = 40
        with client.text_generation_stream("Hi", max_tokens=20) as other:
            with pytest.raises(hf.ServerError, match="ran out of memory"):
                client.text_generation(LONG_PROMPT, max_tokens=1)
            assert other.final().text == expected


def test_a_cache_that_does_not_fit_is_shrunk_or_refused_at_load(small_folder, monkeypatch):
    layer = KVCache.layer
    monkeypatch.setattr(
        KVCache,
        "layer",
        lambda store, *args: exhaust_memory() if store.padding_block > 12 else layer(store, *args),
    )
    with Client(small_folder, backend="local") as client:
        assert client.text_generation("a", max_tokens=500, logit_bias={2: -100}).usage.total_tokens == 128
    with (
        Client(small_folder, backend="local", local=LocalOptions(cache_tokens=512)) as client,
        pytest.raises(hf.UsageError, match="cache_tokens"),
    ):
        client.wait_until_ready()


class Mixed(Say):
    def get_next_instruction(self, state):
        return Generate([70, 71]) if state else super().get_next_instruction(state)

    def is_final_state(self, state):
        return state > 2


class Broken(Mixed):
    def is_final_state(self, state):
        return 1 / (state - 2) > 1


def some_request(rng):
    return rng.choice(
        [
            {},
            {"n": 2, "temperature": 1},
            {"stop": "a", "logprobs": True},
            {"max_tokens": 20},
            {"response_format": {"type": "integer", "minimum": 0, "maximum": rng.randint(1, 9)}},
            {"response_format": hf.Regex(f"[ab]{{{rng.randint(1, 5)}}}")},
            {"response_format": hf.Choice(["a", "b"])},
            {"response_format": Mixed("a")},
            {"response_format": Broken("a")},
            {"response_format": hf.Grammar("start: missing")},
            {"logit_bias": {10**6: 1}},
        ]
    )


def test_requests_keep_their_own_settings_through_queueing_and_preemption(small_folder, monkeypatch):
    remove, preempted = Scheduler.remove, []
    monkeypatch.setattr(
        Scheduler,
        "remove",
        lambda self, request: (preempted.append(not request.finished), remove(self, request)),
    )
    kinds = [
        {},
        {"frequency_penalty": 2},
        {"repetition_penalty": 1.8},
        {"temperature": 1, "seed": 7},
        {"response_format": hf.Regex("[a-z]{40}"), "presence_penalty": 2},
        {"response_format": {"type": "array", "items": {"type": "boolean"}, "minItems": 6, "maxItems": 6}},
        {"response_format": hf.Grammar("start: missing")},
    ]
    requests = [(prompt, {"max_tokens": 60} | kind) for prompt in ("a", SENTENCE * 2) for kind in kinds]

    async def ask(client, prompt, settings):
        try:
            return (await client.text_generation(prompt, **settings)).text
        except hf.BadRequest:
            return None

    async def main():
        async with AsyncClient(small_folder, backend="local", local=LocalOptions(cache_tokens=192)) as client:
            alone = [await ask(client, *request) for request in requests]
            assert not any(preempted)
            return alone, await asyncio.gather(*(ask(client, *request) for request in requests))

    alone, together = asyncio.run(main())
    assert together == alone
    assert alone.count(None) == 2
    assert len(set(alone[:7])) == 7
    assert any(preempted)


def count_objects():
    gc.collect()
    return Counter(type(thing) for thing in gc.get_objects())


def test_nothing_leaks_in_thousands_of_requests(small_folder, monkeypatch):
    engines, outcomes, step = set(), Counter(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: (engines.add(self), step(self)))
    rng, threads = random.Random(0), set(threading.enumerate())

    async def request(client):
        prompt, settings = SENTENCE[: rng.randint(1, 40)], {"max_tokens": 3} | some_request(rng)
        leaving = rng.random() < 0.2
        try:
            async with asyncio.timeout(rng.choice([0, rng.random() / 20, *[None] * 8])):
                async with client.text_generation_stream(prompt, **settings) as stream:
                    if not leaving:
                        await stream.final()
        except (TimeoutError, ZeroDivisionError, hf.BadRequest, hf.OutputTruncated) as error:
            outcomes[type(error).__name__] += 1
        else:
            outcomes["left" if leaving else "answered"] += 1

    async def load(client, count):
        async def caller():
            for _ in range(count // 50):
                await request(client)

        await asyncio.gather(*(caller() for _ in range(50)))
        (scheduler,) = (one.scheduler for one in engines)
        async with asyncio.timeout(60):
            while (
                scheduler.running
                or scheduler.waiting
                or scheduler.pool.num_free_blocks < scheduler.pool.num_blocks
            ):
                await asyncio.sleep(0.01)
        return count_objects()

    async def main():
        options = LocalOptions(cache_tokens=640, max_batch=32)
        async with AsyncClient(small_folder, backend="local", local=options) as client:
            warm = await load(client, 600)
            return await load(client, 2400) - warm

    grown = asyncio.run(main())
    assert outcomes.total() == 3000
    assert len(outcomes) == 6
    # Bounded pools, such as that of threads, may differ a little. Each kind of request is sent 200 times.
    assert {kind: more for kind, more in grown.items() if more > 150} == {}
    for thread in set(threading.enumerate()) - threads:
        thread.join(120)
        assert not thread.is_alive()
