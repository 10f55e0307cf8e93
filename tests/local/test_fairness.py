"""Costly calls in the engine: they hold up no other, and their own answers do not change."""

import asyncio
import sys
import threading

import numpy as np
import psutil
import pytest
import torch

from hfclient import AsyncClient, Client, ContextOverflow, LocalOptions
from local_backend.constraints import reply
from local_backend.constraints.base import StepDeferred, TokenConstraint, TokenMask
from local_backend.engine import request
from local_backend.engine.engine import Engine
from local_backend.loading.memory import kv_cache_budget
from tests.support.overlap import schedule_as_on_cuda
from tests.support.parts import SENTENCE, Say, random_model, save_small, small_tokenizer

ENDLESS = {"logit_bias": {2: -100}}
TIME_LIMIT = 120  # seconds; only a test that fails waits this long


class Alternating(TokenConstraint):
    """Allows even and odd tokens in turn. Each step is deferred at `place`, until `compute` has run."""

    can_rewind = False

    def __init__(self, place=None, compute=lambda: None):
        self._place, self._compute = place, compute
        self.count, self._computed = 0, None

    def next_step(self):
        self.defer_at("step")
        return AlternatingMask(self)

    def accept_token(self, token):
        self.count += 1

    def defer_at(self, place):
        def compute():
            self._compute()
            self._computed = self.count

        if place == self._place and self._computed != self.count:
            raise StepDeferred(compute)


class AlternatingMask(TokenMask):
    def __init__(self, constraint):
        self._constraint = constraint

    @property
    def allowed(self):
        self._constraint.defer_at("mask")
        tokens = np.arange(300)
        return (tokens % 2 == self._constraint.count % 2) & (tokens > 2)


@pytest.fixture
def constrain(monkeypatch):
    """Sets the constraint of the calls that are begun from now on, and have none of their own."""
    return lambda make: monkeypatch.setattr(reply, "TokenConstraint", make)


@pytest.fixture
def run(monkeypatch):
    """Runs a coroutine function with a client, and checks that the engine ends idle with every block free."""
    engines, step = set(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: (engines.add(self), step(self)))

    async def main(folder, test, **options):
        async with (
            asyncio.timeout(TIME_LIMIT),
            AsyncClient(folder, backend="local", local=LocalOptions(**options)) as client,
        ):
            result = await test(client)
            engine = engines.pop()
            while engine.busy or engine.scheduler.pool.num_free_blocks < engine.scheduler.pool.num_blocks:
                await asyncio.sleep(0.01)
            return result

    return lambda *arguments, **options: asyncio.run(main(*arguments, **options))


async def texts(client, prompt=SENTENCE, **settings):
    result = await client.chat(prompt, **{"max_tokens": 6, "temperature": 1, "seed": 1} | settings)
    return [choice.message.content for choice in result.choices]


@pytest.mark.filterwarnings("ignore:.*ragged batches")
@pytest.mark.parametrize(("family", "overlaps"), [("Mistral", False), ("Mistral", True), ("Bloom", False)])
def test_a_deferred_step_holds_up_no_other_call_and_changes_no_token(
    tmp_path, run, constrain, monkeypatch, family, overlaps
):
    if overlaps:
        schedule_as_on_cuda(monkeypatch, always_ahead=True)

    async def test(client):
        plain = await texts(client)
        constrain(Alternating)
        expected = await texts(client, n=3)
        for place in ("step", "mask"):
            began, may_end = threading.Event(), threading.Event()
            constrain(lambda: Alternating(place, lambda: (began.set(), may_end.wait(TIME_LIMIT))))  # noqa: B023
            costly = asyncio.create_task(texts(client, n=3))
            await asyncio.to_thread(began.wait, TIME_LIMIT)
            constrain(TokenConstraint)
            assert await texts(client) == plain
            assert not costly.done()
            may_end.set()
            assert await costly == expected

    run(save_small(tmp_path, random_model(family)), test)


@pytest.mark.parametrize("place", ["step", "mask"])
def test_a_deferred_step_that_fails_or_is_left_frees_its_blocks(small_folder, run, constrain, place):
    began, may_end, calls = threading.Event(), threading.Event(), []

    def hold():
        calls.append(threading.current_thread())
        began.set()
        may_end.wait(TIME_LIMIT)

    async def test(client):
        constrain(lambda: Alternating(place, lambda: 1 / 0))
        with pytest.raises(ZeroDivisionError):
            await texts(client, n=3)
        constrain(lambda: Alternating(place, hold))
        costly = asyncio.create_task(texts(client, n=20))
        await asyncio.to_thread(began.wait, TIME_LIMIT)
        costly.cancel()
        await asyncio.wait([costly])
        may_end.set()

    run(small_folder, test)
    assert len(calls) == 1  # a call has one helper at a time, and the other choices were dropped


def test_long_forced_text_is_appended_over_several_steps(small_folder, run, monkeypatch):
    appended, append, step = [0], request.RequestState._append, Engine.step

    def counted(self, *arguments):
        appended[-1] += 1
        append(self, *arguments)

    monkeypatch.setattr(request.RequestState, "_append", counted)
    monkeypatch.setattr("local_backend.engine.backlog._SECONDS_PER_STEP", 1e-4)
    monkeypatch.setattr(Engine, "step", lambda self: (appended.append(0), step(self)))
    tokens = small_tokenizer().encode("x" * 400)
    found = run(small_folder, lambda client: texts(client, n=2, response_format=Say(tokens), max_tokens=450))
    assert found == ["x" * 400] * 2
    assert max(appended) <= 128


def test_costly_calls_together_answer_as_each_does_alone_on_the_plain_path(small_folder, run):
    biases = {token: token % 5 for token in range(3, 300)}
    calls = [
        {"n": 12, "logit_bias": biases, "frequency_penalty": 1},
        {"prompt": SENTENCE * 12},
        {"n": 6, "prompt": SENTENCE * 3, "top_logprobs": 20, "top_k": 250},
        {"stop": [f"{number}x" for number in range(500)], "max_tokens": 30, **ENDLESS},
        *({"prompt": f"Hi {number}", "max_tokens": 20, **ENDLESS} for number in range(5)),
    ]

    async def alone(client):
        return [await texts(client, **call) for call in calls]

    async def together(client):
        return await asyncio.gather(*(texts(client, **call) for call in calls))

    expected = run(small_folder, alone, fast_paths=False)
    assert run(small_folder, together, max_batch=8, cache_tokens=480) == expected


def test_a_far_too_long_prompt_is_told_of_a_small_cache(small_folder):
    with (
        Client(small_folder, backend="local", local=LocalOptions(cache_tokens=64)) as client,
        pytest.raises(
            ContextOverflow, match=r"holds\. Shorten the prompt, or raise .*cache_tokens"
        ) as raised,
    ):
        client.chat(SENTENCE * 10_000)
    assert (raised.value.prompt_tokens, raised.value.context_length) == (None, 64)


@pytest.mark.skipif(sys.platform != "linux", reason="the process's size is read from /proc")
@pytest.mark.parametrize(("kind", "field"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
def test_the_default_cache_leaves_room_under_a_ulimit(monkeypatch, kind, field):
    import resource

    limits = {getattr(resource, kind): getattr(psutil.Process().memory_info(), field) + 2**30}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, resource.RLIM_INFINITY), 0))
    assert kv_cache_budget(torch.device("cpu")) == pytest.approx(2**29, rel=0.25)
