"""The kernels' threads, and how many there are."""

import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from local_backend.kernels.cpu import products, threads
from local_backend.kernels.cpu.matrix import Linear, Matrix
from local_backend.kernels.cpu.pool import Program, Step, ThreadPool


def new_pool(count):
    before = set(threading.enumerate())
    pool = ThreadPool(count)
    return pool, [
        thread for thread in set(threading.enumerate()) - before if thread.name == "hfclient-kernels"
    ]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_every_task_runs_once_and_in_order(count):
    """Each operation adds one to the last one's result, and threads fall asleep between some runs."""
    pool, width = ThreadPool(count), 5 * products.PANEL_ROWS
    layers = [Linear(pool.target, [Matrix.of(torch.eye(width))], [torch.ones(width)]) for _ in range(20)]
    values, packed = torch.zeros(17, width), torch.empty(17, products.packed_stride(width))
    program = Program([operation for layer in layers for operation in layer.bind(values, packed, values)])
    for run in range(150):
        pool.run(program, Step([1, 17, 0][run % 3]))
        time.sleep(0.001 if run % 10 == 0 else 0)
    assert (values[0] == 2000).all()
    assert (values[1:] == 1000).all()


def test_callers_take_turns():
    pool = ThreadPool(2)

    def multiply(number):
        linear = Linear(pool.target, [Matrix.of(torch.ones(256, 64))], [None])
        return all((linear(pool, torch.full((9, 64), float(number))) == 64 * number).all() for _ in range(50))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(multiply, range(4)))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_idle_threads_sleep_and_end_with_their_pool():
    pool, workers = new_pool(3)
    assert len(workers) == 2
    Linear(pool.target, [Matrix.of(torch.ones(512, 64))], [None])(pool, torch.ones(9, 64))

    def is_asleep(thread):
        return "State:\tS" in Path(f"/proc/self/task/{thread.native_id}/status").read_text()

    looks = []
    eventually(lambda: looks.append(all(map(is_asleep, workers))) or looks[-10:] == [True] * 10)
    del pool
    gc.collect()
    eventually(lambda: not any(thread.is_alive() for thread in workers))


V1 = "cpu,cpuacct/"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 32),
        ("0::/", {"cpu.max": "max 100000"}, 32),
        ("0::/", {"cpu.max": "400000 100000\n"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/pods/a:b", {"pods/cpu.max": "300000 100000", "pods/a:b/cpu.max": "max 100000"}, 3),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {f"{V1}cpu.cfs_quota_us": "600000", f"{V1}cpu.cfs_period_us": "100000"},
            6,
        ),
        ("2:cpu,cpuacct:/", {f"{V1}cpu.cfs_quota_us": "-1", f"{V1}cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_the_number_of_threads_respects_the_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(32), raising=False)
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert threads.num_threads(tmp_path) == expected


def test_the_engine_leaves_torchs_threads_alone_elsewhere():
    def on_new_thread(work):
        with ThreadPoolExecutor(1) as one:
            return one.submit(work).result()

    before = torch.get_num_threads(), on_new_thread(torch.get_num_threads), threads.num_threads()
    assert on_new_thread(lambda: threads.set_torch_threads(7) or torch.get_num_threads()) == 7
    assert (torch.get_num_threads(), on_new_thread(torch.get_num_threads), threads.num_threads()) == before


def test_a_thread_that_cannot_start_is_done_without(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        pool = ThreadPool(4)
    assert (
        Linear(pool.target, [Matrix.of(torch.ones(512, 64))], [None])(pool, torch.ones(9, 64)) == 64
    ).all()
