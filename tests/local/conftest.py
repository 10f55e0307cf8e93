import gc

import pytest

from local_backend.runners.cpu_kernels import CpuKernels
from tests.local.puppet import puppet

__all__ = ["puppet"]


@pytest.fixture(autouse=True)
def frozen_heap():
    """Closing a local client collects garbage, and scanning transformers' modules would be most of a test."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch):
    """Tests share their models, and some break a path to see the self-checks notice."""
    monkeypatch.setattr(CpuKernels, "recall", lambda kernels: None)


@pytest.fixture(autouse=True, scope="module")
def thawed_heap():
    yield
    gc.unfreeze()
