import time

import pytest

from hfclient.backends import base
from hfclient.backends.http import exchange
from hfclient.testing import FakeEndpoint
from tests.support.wire import Authority


class SkippingClock:
    """Real time plus what the test skips. A limit can be long, so that no busy machine uses it up."""

    def __init__(self):
        self._skipped = 0.0
        self.seconds_per_reading = 0.0
        """Skipped each time the clock is read, and so between the start and the end of each socket read."""

    def skip(self, seconds):
        self._skipped += seconds

    def monotonic(self):
        self.skip(self.seconds_per_reading)
        return time.monotonic() + self._skipped


@pytest.fixture
def clock(monkeypatch):
    """The clock that `timeout`, `deadline` and `cold_start_timeout` are measured on, over real sockets."""
    clock = SkippingClock()
    for module in (base, exchange):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture
def spare():
    with FakeEndpoint() as fake:
        yield fake.script("spare", repeat=True)


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))
