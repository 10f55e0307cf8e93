"""Costly work runs where it can be killed."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hfclient import UsageError
from hfclient.isolation import NotBrief, bounded, briefly, check_time, isolated, pool, uncounted, until
from tests.support import costly_work as work

CAPS = {"subject": "The work", "seconds": 30}


def test_quick_work_stays_here_and_slow_work_moves():
    assert bounded(work.pid_after, 10, **CAPS) == os.getpid()
    worker = bounded(work.pid_elsewhere, os.getpid(), **CAPS)
    assert worker != os.getpid()
    assert bounded(work.pid_isolated, **CAPS) == worker
    assert bounded(work.nested, **CAPS) == (worker, worker, worker)
    assert work.pid_isolated() == os.getpid()


def one_off():
    with uncounted():
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            check_time()
    return work.pid_after(10)


def test_an_event_loop_keeps_only_brief_work():
    assert briefly(lambda: bounded(work.pid_after, 10, **CAPS), 30) == os.getpid()
    with pytest.raises(NotBrief):
        briefly(lambda: bounded(work.spin, **CAPS))
    for slow in (one_off, lambda: isolated(os.getpid, **CAPS)):
        with pytest.raises(NotBrief):
            briefly(slow, 30)
    assert bounded(one_off, **CAPS) == os.getpid()


def test_the_works_own_error_comes_back():
    with pytest.raises(json.JSONDecodeError, match="Expecting value"):
        isolated(json.loads, "[", **CAPS)


@pytest.mark.parametrize(
    ("function", "seconds", "limit"),
    [
        (work.backtrack, 0.1, "0.1 s of CPU time"),
        (work.allocate, 30, "512 MB"),
        (work.segfault, 30, "overflows the stack"),
    ],
)
def test_work_past_a_cap_is_refused_by_name(function, seconds, limit):
    with pytest.raises(UsageError, match=f"The work is over the limit of .*{limit}") as caught:
        isolated(function, subject="The work", seconds=seconds)
    assert caught.value.code == "limit_exceeded"


def test_waiting_is_not_cpu_time_but_the_caller_can_give_up():
    worker = isolated(os.getpid, **CAPS)
    assert isolated(time.sleep, 0.2, subject="The work", seconds=0.1) is None
    with pytest.raises(TimeoutError), until(lambda: True):
        isolated(time.sleep, 3600, **CAPS)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_a_worker_that_ended_while_idle_is_replaced():
    worker = isolated(os.getpid, **CAPS)
    os.kill(worker, signal.SIGALRM)
    assert isolated(os.getpid, **CAPS) not in (worker, os.getpid())


def test_threads_get_their_own_results():
    texts = [str(number) * 100_000 for number in range(40)]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda text: isolated(str, text, **CAPS), texts)) == texts
    assert len(pool._idle.get()) <= pool.MAX_WORKERS


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_its_own_workers():
    worker = isolated(os.getpid, **CAPS)
    if (child := os.fork()) == 0:
        try:
            is_own = isolated(os.getppid, **CAPS) == os.getpid()
            pool.close_idle()
            os._exit(0 if is_own else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert isolated(os.getpid, **CAPS) == worker


def test_a_frozen_program_does_the_work_itself(monkeypatch, caplog):
    pool.close_idle()
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert bounded(work.pid_isolated, **CAPS) == os.getpid()
    assert "runs in this process" in caplog.text
    with pytest.raises(UsageError, match="0.1 s of CPU time"):
        bounded(work.spin, subject="The work", seconds=0.1)
