"""Replies through the client, against plain transformers."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any
from unittest import mock

import torch

from gpu import rehearsal
from gpu.bench import Bench, Figures
from hfclient import Client

_END = 2  # the end token, which no reply may have
_SAMPLED: dict[str, Any] = {"temperature": 1, "logit_bias": {_END: -100}}
Reply = tuple[str, list[Any]]
"""A prompt, and the tokens that followed it."""


def _prompt(number: int, sentences: int) -> str:
    """The number comes first, so that prompts share no cached prefix. A sentence is about eight tokens."""
    return f"{number} " + "Write a long story about the tides. " * sentences


def _ask(client: Client, prompts: list[str], callers: int, **settings: Any) -> list[Reply]:
    def ask(seed: int, prompt: str) -> Reply:
        return prompt, list(client.text_generation_stream(prompt, seed=seed, **_SAMPLED | settings).tokens())

    with ThreadPoolExecutor(callers) as pool:
        return list(pool.map(ask, range(len(prompts)), prompts))


@torch.inference_mode()
def _plain_logits(bench: Bench, shape: str, replies: list[Reply]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each reply, the logits at each of its tokens, and those tokens as a column."""
    model, found = bench.model(shape), []
    model.set_attn_implementation("eager")
    for prompt, tokens in replies:
        ids = torch.tensor(bench.tokenizer.encode(prompt) + [token.id for token in tokens]).to(bench.device)
        logits = model(ids[None, :-1], use_cache=False).logits[0, -len(tokens) :, : len(bench.tokenizer)]
        found.append((logits.to(torch.float32, copy=True), ids[-len(tokens) :, None]))
    return found


def _compare(bench: Bench, shape: str, replies: list[Reply]) -> Figures:
    errors = []
    for (_, tokens), (logits, ids) in zip(replies, _plain_logits(bench, shape, replies), strict=True):
        expected = logits.log_softmax(-1).gather(1, ids)[:, 0].cpu()
        found = torch.tensor([token.logprob for token in tokens])
        errors.append(float((found - expected).abs().mean() / logits.std().cpu()))
    allowed = 1e-3 if bench.dtype == torch.float32 else 0.1
    return {"error over the logits' spread": max(errors), "passed": all(one < allowed for one in errors)}


@contextlib.contextmanager
def _counting_replays(bench: Bench) -> Iterator[list[None]]:
    """Gives a list that grows with each replay of a graph that is captured inside."""
    graph = rehearsal.RecordedGraph if bench.is_toy else torch.cuda.CUDAGraph
    replays, replay = list[None](), graph.replay
    with mock.patch.object(graph, "replay", lambda self: replays.append(None) or replay(self)):
        yield replays


def parity(bench: Bench, shape: str) -> Figures:
    """Log-probabilities for one prompt alone, and for long and short ones at once."""
    lengths, count = ((1, 4), 3) if bench.is_toy else ((1, 1, 2, 5, 20, 21, 60, 200), 24)
    prompts = [_prompt(0, length) + str(number) for number, length in enumerate(lengths)]
    with _counting_replays(bench) as replays, bench.client(shape) as client:
        replays.clear()
        replies = _ask(client, prompts[:1], 1, max_tokens=count, top_p=0.95)
        replies += _ask(client, prompts[1:], len(prompts), max_tokens=count, top_p=0.95)
    return _compare(bench, shape, replies) | {"has graphs": bool(replays)}


def top_p(bench: Bench, shape: str) -> Figures:
    """Its speed beside other ways to pick a token, and whether its samples fill the nucleus and no more."""
    nucleus, count = 0.5, 6 if bench.is_toy else 64
    ways = {"greedy": {"temperature": 0}, "temperature": {}, "top_p": {"top_p": nucleus}}
    prompts, figures = [_prompt(number, 1) for number in range(bench.many)], Figures()
    with bench.client(shape) as client:
        for name, settings in ways.items():
            _ask(client, prompts, bench.many, max_tokens=2, **settings)
            started = time.perf_counter()
            replies = _ask(client, prompts, bench.many, max_tokens=count, **settings)
            figures[f"{name}, tokens/s"] = bench.many * count / (time.perf_counter() - started)
    # A token is in the nucleus if the likelier ones together fall short of `top_p`.
    masses = []
    for logits, ids in _plain_logits(bench, shape, replies[:8]):
        probabilities = logits.index_fill(1, ids.new_tensor([_END]), -torch.inf).softmax(-1)
        masses += (probabilities * (probabilities > probabilities.gather(1, ids))).sum(1).tolist()
    # Random weights give flat logits, so that rounding in 16 bits moves a token past much of the mass.
    allowed = nucleus + (1e-3 if bench.dtype == torch.float32 else 0.1)
    return figures | {
        "top_p over greedy": figures["top_p, tokens/s"] / figures["greedy, tokens/s"],
        "most mass above a sample": max(masses),
        "passed": nucleus / 2 < max(masses) < allowed,
    }


def mixed(bench: Bench, shape: str) -> Figures:
    """The time of a step while many streams decode, without and with prompts arriving, and parity of both."""
    longest, steps, arrivals = (4, 2, 1) if bench.is_toy else (250, 32, 8)
    streams = [(_prompt(number, longest * (number + 1) // bench.many), []) for number in range(bench.many)]
    prompts, done = [_prompt(bench.many + number, longest) for number in range(2 * arrivals)], Event()

    def follow(seed: int, prompt: str, tokens: list[Any]) -> None:
        with client.text_generation_stream(prompt, seed=seed, max_tokens=2048, **_SAMPLED) as stream:
            for token in stream.tokens():
                tokens.append(token)
                if done.is_set():
                    return
        raise RuntimeError("A stream ended before the measurement did. The cache may be too small for all.")

    def decode() -> None:
        """Wait until every stream has some more tokens."""
        for tokens, goal in [(tokens, len(tokens) + steps) for _, tokens in streams]:
            while len(tokens) < goal:
                for future in followers:
                    if future.done():
                        future.result()
                time.sleep(0.005)

    def step_time(phase: Callable[[], object]) -> float:
        before, started = sum(len(tokens) for _, tokens in streams), time.perf_counter()
        phase()
        taken = max(1, sum(len(tokens) for _, tokens in streams) - before) / len(streams)
        return 1000 * (time.perf_counter() - started) / taken

    with (
        bench.client(shape, max_batch=bench.many + arrivals) as client,
        ThreadPoolExecutor(bench.many) as pool,
    ):
        followers = [pool.submit(follow, seed, *stream) for seed, stream in enumerate(streams)]
        try:
            decode()
            quiet = step_time(decode)
            busy = step_time(lambda: _ask(client, prompts[:arrivals], arrivals, max_tokens=1))
            replies = _ask(client, prompts[arrivals:], arrivals, max_tokens=steps)
        finally:
            done.set()
    for future in followers:
        future.result()
    figures = {"decoding step, ms": quiet, "step with prompts, ms": busy}
    return figures | _compare(bench, shape, [*streams[:: -max(1, bench.many // 4)], *replies])
