"""Overlap scheduling on the CPU, with the CPU's own runner."""

import math
from types import SimpleNamespace

from local_backend.engine import engine, sampling


def schedule_as_on_cuda(monkeypatch, *, always_ahead=False):
    as_on_cuda = SimpleNamespace(is_cuda=lambda device: True, can_sample_on=lambda device: True)
    monkeypatch.setattr(engine, "selection", as_on_cuda)
    monkeypatch.setattr(sampling, "_is_sparse", lambda row: False)
    if always_ahead:  # even where forced text makes many of the early launches useless
        monkeypatch.setattr(engine, "_MIN_GAIN", math.inf)
