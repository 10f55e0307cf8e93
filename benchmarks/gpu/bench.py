"""What the steps share: a device, a tokenizer, workloads, and models that a client can load."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from speed import workloads

from gpu import models
from hfclient import Client, LocalOptions
from local_backend.loading import loader, memory

Figures = dict[str, Any]
"""What a step found. It fails if `passed` is false, and says whether any speed target is met."""
_TOY_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}


class Bench:
    """The setting of the GPU check, on one device."""

    def __init__(self, device: str, folder: Path) -> None:
        self.device = torch.device(device)
        self.is_toy = self.device.type == "cpu"
        self.many = 2 if self.is_toy else 64
        self.dtype = loader.choose_dtype(None, self.device)
        self._folder = folder
        # Sampled, because greedy random weights repeat themselves, which would favour speculative decoding.
        self.tickets, self.stories = (
            dataclasses.replace(make(), temperature=1) for make in (workloads.tickets, workloads.stories)
        )
        texts = [self.tickets.system, *(item.text for item in self.tickets.items + self.stories.items)]
        texts += [json.dumps(item.labels) for item in self.tickets.items]
        self._overrides = models.TOY if self.is_toy else {}
        self.tokenizer = models.build_tokenizer(texts, self._overrides.get("vocab_size", 128256))
        if self.is_toy:
            small = {"system": "", "max_tokens": 12, "schema": _TOY_SCHEMA | {"additionalProperties": False}}
            self.tickets = dataclasses.replace(self.tickets, items=self.stories.items, **small)
            self.stories = dataclasses.replace(self.stories, system="", max_tokens=3)

    def model(self, shape: str) -> Any:
        memory.release_unused()
        return models.build_model(shape, self.device, self.dtype, self._overrides)

    @contextlib.contextmanager
    def source(self, shape: str) -> Iterator[str]:
        """Where a client finds the model: on disk, except the 8B shape, which takes minutes to write."""
        folder = self._folder / shape
        if shape == "8B":
            folder.mkdir(exist_ok=True)
            with mock.patch.object(
                loader, "load", side_effect=lambda *_: (self.model(shape), self.tokenizer)
            ):
                yield str(folder)
        else:
            if not folder.exists():
                self.model(shape).save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)
            memory.release_unused()
            yield str(folder)

    @contextlib.contextmanager
    def client(self, shape: str, **options: Any) -> Iterator[Client]:
        local = LocalOptions(device=str(self.device), **options)
        with self.source(shape) as folder, Client(folder, backend="local", local=local) as client:
            client.wait_until_ready()
            yield client
