"""Work for the isolation worker, in a module that is quick to import."""

import ctypes
import os
import re

from hfclient.isolation import bounded, check_time, isolate, isolated


def pid_after(steps):
    for _ in range(steps):
        check_time()
    return os.getpid()


def pid_elsewhere(parent):
    while os.getpid() == parent:
        try:
            check_time()
        except Exception:
            return parent
    print("not a reply", flush=True)
    return os.getpid()


def pid_isolated():
    isolate()
    return os.getpid()


def nested():
    inner = bounded(pid_after, 1, subject="Inner", seconds=1), isolated(os.getpid, subject="Inner", seconds=1)
    return os.getpid(), *inner


def spin():
    while True:
        check_time()


def backtrack():
    return re.match(r"(a+)+$", "a" * 100 + "!")


def allocate():
    return len(bytearray(2**30))


def segfault():
    ctypes.string_at(0)
