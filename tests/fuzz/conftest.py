"""Each test here is a quick, seeded run by default. scripts/fuzz runs them at length, from fresh seeds."""

import functools
import os
import signal

from hypothesis import HealthCheck, settings

CPU_SECONDS = 20  # for one example

_untimed = settings(deadline=None, suppress_health_check=list(HealthCheck), print_blob=True)
settings.register_profile("quick", _untimed, max_examples=40, derandomize=True, database=None)
settings.register_profile("long", _untimed, max_examples=1000, derandomize=False)
IS_LONG = bool(os.getenv("HFCLIENT_FUZZ"))
settings.load_profile("long" if IS_LONG else "quick")


class OutOfTime(AssertionError):
    """An example used up its CPU time."""


def _out_of_time(*_):
    raise OutOfTime(f"One example took over {CPU_SECONDS} s of CPU time.")


def _capped(test):
    @functools.wraps(test)
    def run(*args, **keywords):
        signal.signal(signal.SIGVTALRM, _out_of_time)
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            return test(*args, **keywords)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    run.is_capped = True
    return run


def pytest_runtest_call(item):
    handle = getattr(item.obj, "hypothesis", None)
    if IS_LONG and handle and not hasattr(handle.inner_test, "is_capped"):
        handle.inner_test = _capped(handle.inner_test)
