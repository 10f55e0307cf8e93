import gc

import pytest

from tests.local.puppet import puppet

__all__ = ["puppet"]


@pytest.fixture(autouse=True)
def frozen_heap():
    """Closing a local client collects garbage, and scanning transformers' modules would be most of a test."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def thawed_heap():
    yield
    gc.unfreeze()
