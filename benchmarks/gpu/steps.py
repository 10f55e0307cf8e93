"""What is checked and timed. Each step returns its figures, with `passed` where it has a target."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from speed import contenders, workloads

from gpu import models
from hfclient import Client, LocalOptions
from local_backend.loading import loader, memory

Figures = dict[str, Any]
_TOY_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


class Bench:
    """The steps of the GPU check, on one device."""

    def __init__(self, device: str, folder: str) -> None:
        self.device = torch.device(device)
        self.is_toy = self.device.type == "cpu"
        self.many = 2 if self.is_toy else 64
        self._folder = folder
        self._dtype = loader.choose_dtype(None, self.device)
        # Sampled, because greedy random weights repeat themselves, which would favour speculative decoding.
        self._tickets, self._stories = (
            dataclasses.replace(make(), temperature=1) for make in (workloads.tickets, workloads.stories)
        )
        texts = [self._tickets.system, *(item.text for item in self._tickets.items + self._stories.items)]
        texts += [json.dumps(item.labels) for item in self._tickets.items]
        self._overrides = models.TOY if self.is_toy else {}
        self._tokenizer = models.build_tokenizer(texts, self._overrides.get("vocab_size", 128256))
        if self.is_toy:
            small = {"system": "", "max_tokens": 12, "schema": _TOY_SCHEMA | {"additionalProperties": False}}
            self._tickets = dataclasses.replace(self._tickets, items=self._stories.items, **small)
            self._stories = dataclasses.replace(self._stories, system="", max_tokens=3)

    def parity(self, shape: str) -> Figures:
        """Log-probabilities through the client, for prompts long and short at once, against transformers."""
        lengths, count = ((1, 4), 3) if self.is_toy else ((1, 1, 2, 5, 20, 21, 60, 200), 24)
        prompts = [
            f"{'Write a long story about the tides. ' * length}{n}" for n, length in enumerate(lengths)
        ]

        def ask(prompt: str) -> list[Any]:
            settings: Any = {"max_tokens": count, "temperature": 1, "top_p": 0.95, "logit_bias": {2: -100}}
            return list(client.text_generation_stream(prompt, seed=0, **settings).tokens())

        with (
            self._source(shape),
            Client(self._folder, backend="local", local=LocalOptions(device=str(self.device))) as client,
            ThreadPoolExecutor(len(prompts)) as pool,
        ):
            replies = [ask(prompts[0]), *pool.map(ask, prompts[1:])]
        model, errors = self._model(shape), []
        model.set_attn_implementation("eager")
        for prompt, tokens in zip(prompts, replies, strict=True):
            ids = torch.tensor(
                self._tokenizer.encode(prompt) + [token.id for token in tokens], device=self.device
            )
            with torch.inference_mode():
                logits = model(ids[None, :-1]).logits[0, -count:, : len(self._tokenizer)].float()
            expected = logits.log_softmax(-1).gather(1, ids[-count:, None])[:, 0].cpu()
            found = torch.tensor([token.logprob for token in tokens])
            errors.append(float((found - expected).abs().mean() / logits.std().cpu()))
        allowed = 1e-3 if self._dtype == torch.float32 else 0.1
        return {"error over the logits' spread": max(errors), "passed": all(one < allowed for one in errors)}

    def structured(self, shape: str) -> Figures:
        figures = self._compare(shape, self._tickets, [contenders.generate], "objects/s")
        if "passed" in figures:
            return figures
        ratios = {
            f"ratio at {n}": figures[f"ours at {n}"] / figures[f"generate at {n}"] for n in (1, self.many)
        }
        return figures | ratios | {"target met": min(ratios.values()) >= 5}

    def free_text(self, shape: str) -> Figures:
        return self._compare(shape, self._stories, [contenders.generate, contenders.continuous], "tokens/s")

    def bandwidth(self, shape: str) -> Figures:
        """One stream's tokens against the time that reading the weights once must take."""
        model = self._model(shape)
        weights = sum(one.nbytes for one in model.parameters()) - model.get_input_embeddings().weight.nbytes
        del model
        with (
            self._source(shape),
            contenders.ours(self._folder, self._stories, device=str(self.device)) as ours,
        ):
            work = dataclasses.replace(self._stories, max_tokens=4 * self._stories.max_tokens)
            speed = self._speed(ours, work, 1, "tokens/s")
        limit = self._bytes_per_second()
        share = speed * weights / limit
        return {"tokens/s": speed, "limit, GB/s": limit / 1e9, "share": share, "target met": share >= 0.6}

    def _bytes_per_second(self) -> float:
        if self.is_toy:
            block, started = torch.ones(2**24), time.perf_counter()
            block.sum()
            return block.nbytes / (time.perf_counter() - started)
        card = torch.cuda.get_device_properties(self.device)
        # Its rated bandwidth, at two transfers a cycle.
        return 2 * 1000 * card.memory_clock_rate * card.memory_bus_width / 8

    def _compare(self, shape: str, work: workloads.Workload, peers: list[Any], unit: str) -> Figures:
        with self._source(shape), contenders.ours(self._folder, work, device=str(self.device)) as ours:
            figures: Figures = {f"ours at {n}": self._speed(ours, work, n, unit) for n in (1, self.many)}
        for peer in peers:
            try:
                with peer((self._model(shape), self._tokenizer), work) as other:
                    for n in (1, self.many):
                        figures[f"{peer.__name__} at {n}"] = self._speed(other, work, n, unit)
            except Exception as error:  # our own figures are still worth having
                figures |= {"passed": False, f"error in {peer.__name__}": repr(error)[:500]}
        return {"unit": unit, **figures}

    def _speed(self, who: contenders.Contender, work: workloads.Workload, callers: int, unit: str) -> float:
        items = itertools.islice(itertools.cycle(work.items), max(callers, 1 if self.is_toy else 3))
        texts = [f"{callers}.{number} {item.text}" for number, item in enumerate(items)]
        who.answer([f"{number} Hello" for number in range(callers)], callers, min(work.max_tokens, 16))
        started = time.perf_counter()
        answers = who.answer(texts, callers, work.max_tokens)
        done = sum(answer.tokens for answer in answers) if unit == "tokens/s" else len(answers)
        return done / (time.perf_counter() - started)

    def _model(self, shape: str) -> Any:
        memory.release_unused()
        return models.build_model(shape, self.device, self._dtype, self._overrides)

    @contextlib.contextmanager
    def _source(self, shape: str) -> Iterator[None]:
        """Where the client finds the model: on disk, except the 8B shape, which takes minutes to write."""
        if shape == "8B":
            with mock.patch.object(
                loader, "load", side_effect=lambda *given: (self._model(shape), self._tokenizer)
            ):
                yield
        else:
            self._model(shape).save_pretrained(self._folder)
            self._tokenizer.save_pretrained(self._folder)
            yield
