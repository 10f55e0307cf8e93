"""How a blocked thread waits for a future."""

import signal
import threading
from concurrent.futures import Future

import pytest

from hfclient.backends.runtimes import SyncRuntime, run_sync


def test_it_tells_whether_the_future_ended_however_it_did():
    pending, failed, later = Future(), Future(), Future()
    failed.set_exception(TimeoutError())
    threading.Timer(0.01, later.set_result, [None]).start()
    waits = [(pending, -1), (pending, 0.01), (failed, 0), (later, 100)]
    assert [run_sync(SyncRuntime().wait(*wait)) for wait in waits] == [False, False, True, True]


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="Windows has no such signal")
def test_a_timeout_that_a_signal_handler_raises_comes_through():
    def give_up(number, frame):
        raise TimeoutError

    def wait():
        threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1]).start()
        run_sync(SyncRuntime().wait(Future(), 30))

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread handles signals")
    usual = signal.signal(signal.SIGUSR1, give_up)
    try:
        with pytest.raises(TimeoutError):
            wait()
    finally:
        signal.signal(signal.SIGUSR1, usual)
