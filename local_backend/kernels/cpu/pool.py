"""Threads that run a list of operations outside Python.

An operation is a kernel and its arguments, cut into tasks. Each thread is dealt a range of them, and then
steals from the far ends of the others' ranges. Whoever finishes the last task deals the next operation.
So nobody waits for a thread that the system has descheduled, unless that thread is inside a task. A thread
with nothing to do spins for about a tenth of a millisecond, and then sleeps.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Callable
from typing import Any

from local_backend.kernels.cpu import compiler
from local_backend.kernels.cpu.language import (
    I32,
    I64,
    Code,
    Module,
    Processor,
    Record,
    Value,
    Variable,
    structure,
)

ALL_TOKENS = 1 << 40
_SPINS = 4000
_LINE = 128  # bytes; what two threads write is kept this far apart


class Step(ctypes.Structure):
    """What changes from one run to the next. All but `count` are the addresses of arrays.

    `tables` has, for each token, the address of its sequence's block table. `rotations` has, for each
    position, the cosines and then the sines.
    """

    _fields_ = structure("count tokens positions slots tables rotations")


class Operation(ctypes.Structure):
    """It has `repeats` tasks for each `tokens_per_task` tokens, and calls `kernel(operation, step, task)`."""

    _fields_ = structure("kernel following repeats tokens_per_task")


def _padded(integers: str) -> list[tuple[str, Any]]:
    fields = structure(integers)
    return [*fields, (f"after_{fields[0][0]}", ctypes.c_char * (_LINE - 8 * len(fields)))]


class _Shared(ctypes.Structure):
    """`epoch` counts the operations that were dealt. `operation` is 0 between runs."""

    _fields_ = (
        _padded("threads num_threads acquire release stopping")
        + _padded("epoch operation step")
        + _padded("unfinished")
    )


class _Thread(ctypes.Structure):
    """`tasks` is a range, with its end in the high half. Thread 0 is the caller."""

    _fields_ = _padded("tasks") + _padded("sleeping lock")


def token_range(op: Record, step: Record, task: Value) -> tuple[Value, Value]:
    """The tokens are shared out evenly, so that no task is left with a few."""
    part, num_parts = task // op.repeats, step.count.ceil_div(op.tokens_per_task)
    return step.count * part // num_parts, step.count * (part + 1) // num_parts


class Program:
    """Operations, linked in order. Each can be in only one program at a time."""

    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations
        self.address, *later = map(ctypes.addressof, operations)
        for operation, following in zip(operations, [*later, 0], strict=True):
            operation.following = following


class ThreadPool:
    """The caller of `run` is one of its threads. The others end when the pool is dropped."""

    def __init__(self, num_threads: int, target: Processor | None = None) -> None:
        self.target, self.num_threads = target or compiler.host(), num_threads
        address, word = compiler.load(self.target, build), ctypes.c_int64
        self._run = ctypes.CFUNCTYPE(None, word, word, word)(address("run"))
        serve = ctypes.CFUNCTYPE(None, word, word)(address("serve"))
        stop = ctypes.CFUNCTYPE(None, word)(address("stop"))
        # CPython's own locks are portable semaphores that need no GIL.
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
        threads = (_Thread * num_threads)(*(_Thread(lock=allocate()) for _ in range(num_threads)))
        take = ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.c_int)(
            ("PyThread_acquire_lock", ctypes.pythonapi)
        )
        for thread in threads:
            take(thread.lock, 0)
        acquire, release = (_python_api(f"PyThread_{name}_lock") for name in ("acquire", "release"))
        self._shared = _Shared(ctypes.addressof(threads), num_threads, acquire, release)
        self._shared.keeps_alive = threads
        self._lock = threading.Lock()
        weakref.finalize(self, _call, stop, self._shared)
        for index in range(1, num_threads):
            arguments = serve, self._shared, index
            with contextlib.suppress(RuntimeError):  # the others steal the share of one that cannot start
                threading.Thread(target=_call, args=arguments, name="hfclient-kernels", daemon=True).start()

    def run(self, program: Program, step: Step) -> None:
        with self._lock:
            self._run(ctypes.addressof(self._shared), program.address, ctypes.addressof(step))


def _call(function: Callable[..., None], shared: _Shared, *arguments: int) -> None:
    function(ctypes.addressof(shared), *arguments)


def _python_api(name: str) -> int | None:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value


def build(module: Module) -> None:
    with module.function("deal", 2) as code:
        _deal(code, Record(code.arguments[0], _Shared), Variable(code.arguments[1]))
    with module.function("serve", 2) as code:
        _serve(code, Record(code.arguments[0], _Shared), code.arguments[1])
    with module.function("run", 3) as code:
        shared, first, step = code.arguments
        Record(shared, _Shared).place("step")[0] = step
        code.invoke("deal", shared, first)
        code.invoke("serve", shared, code.constant(0, I64))
    with module.function("stop", 1) as code:
        state = Record(code.arguments[0], _Shared)
        state.place("stopping").release(1)
        _announce(code, state, state.num_threads)


def _thread(shared: Record, index: Value) -> Record:
    return Record(shared.threads + index * ctypes.sizeof(_Thread), _Thread)


def _announce(code: Code, shared: Record, num_threads: Value | int) -> None:
    """Start an epoch, and wake the first `num_threads`."""
    shared.place("epoch").atomic("add", 1)
    for index in code.range(0, num_threads):
        thread = _thread(shared, index)
        sleeping = thread.place("sleeping")
        with code.when(sleeping.atomic_load() > 0), code.when(sleeping.atomic("xchg", 0) > 0):
            code.invoke(shared.release, thread.lock)


def _deal(code: Code, shared: Record, address: Variable) -> None:
    """Deal the operation at `address`. Those that have a single task are run here, and skipped."""
    step, num_threads = Record(shared.step, Step), shared.num_threads
    with code.loop(lambda: address.differs(0)):
        op = Record(address.get(), Operation)
        count = op.repeats * step.count.ceil_div(op.tokens_per_task)
        with code.when((count > 1) & (num_threads > 1)):
            shared.place("unfinished").release(count)
            shared.place("operation").release(op.address)
            # No range is empty, so the operation cannot end before the last is written.
            takers = num_threads.min(count)
            for index in code.range(0, takers):
                start, end = count * index // takers, count * (index + 1) // takers
                _thread(shared, index).place("tasks").release(start | end << 32)
            _announce(code, shared, takers)
            code.leave()
        for task in code.range(0, count):
            code.invoke(op.kernel, op.address, step.address, task)
        address.set(op.following)
    shared.place("operation").release(0)
    _announce(code, shared, 1)


def _serve(code: Code, shared: Record, me: Value) -> None:
    """The caller returns at the end of its run, and the others when the pool stops."""
    with code.loop(lambda: me.equals(0) | shared.place("stopping").atomic_load().equals(0)):
        epoch = shared.place("epoch").atomic_load()
        with code.when(me.equals(0) & shared.place("operation").atomic_load().equals(0)):
            code.leave()
        done = _run_tasks(code, shared, me)
        with code.when(done > 0), code.when(shared.place("unfinished").atomic("add", -done).equals(done)):
            code.invoke("deal", shared.address, Record(shared.operation, Operation).following)
        with code.when(me.equals(0) | shared.place("stopping").atomic_load().equals(0)):
            _wait(code, shared, _thread(shared, me), epoch)


def _run_tasks(code: Code, shared: Record, me: Value) -> Value:
    """Returns how many it ran. They are of one operation, which cannot end until they are reported."""
    done = code.zeros(I64)
    for offset in code.range(0, shared.num_threads):
        tasks = _thread(shared, (me + offset) % shared.num_threads).place("tasks")
        seen, is_mine = Variable(tasks.atomic_load()), offset.equals(0)
        with code.loop(lambda pair: (pair & 0xFFFFFFFF) < (pair >> 32), seen):
            with code.when(tasks.compare_and_swap(seen, is_mine.select(seen + 1, seen - (1 << 32)))):
                op = Record(shared.operation, Operation)
                task = is_mine.select(seen & 0xFFFFFFFF, (seen >> 32) - 1)
                code.invoke(op.kernel, op.address, shared.step, task)
                done += 1
            seen.set(tasks.atomic_load())
    return done.get()


def _wait(code: Code, shared: Record, thread: Record, epoch: Value) -> None:
    """Until the epoch has changed. Whoever clears another thread's `sleeping` releases its lock once."""

    def is_unchanged() -> Value:
        return shared.place("epoch").atomic_load().equals(epoch)

    spins = code.zeros(I64)
    with code.loop(lambda: is_unchanged() & (spins < _SPINS)):
        code.pause()
        spins += 1
    with code.when(is_unchanged()):
        sleeping = thread.place("sleeping")
        sleeping.atomic("xchg", 1)
        must_block = Variable(is_unchanged())
        with code.when(must_block.equals(0)):
            must_block.set(sleeping.atomic("xchg", 0).equals(0))  # a waker took the flag, and will release
        with code.when(must_block):
            code.invoke(shared.acquire, thread.lock, code.constant(1, I32))
