"""The thread that loads the model and then runs the engine's steps, and how it is stopped at exit."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from tqdm import tqdm

from hfclient.errors import HFClientError, ServerError, StreamInterrupted
from hfclient.forks import reading_other_stacks
from hfclient.types.request import Task
from hfclient.types.settings import LocalOptions

if TYPE_CHECKING:
    from local_backend.encoders.engine import EncoderRequest
    from local_backend.encoders.model import LoadedEncoder
    from local_backend.engine.loaded_model import LoadedModel
    from local_backend.engine.request import EngineRequest
    from local_backend.loading.kinds import ModelKind

_STAGES = 4
# How long closing waits for the thread. One that is still in a step or a download ends by itself later.
_JOIN_SECONDS_SERVING = 2.0
_JOIN_SECONDS_LOADING = 0.5
_GRACE_SECONDS = 0.2  # before the first interrupt, and between repeats, since a library may swallow one
_BLOCKED_SECONDS = 1.0
_STALLED_SECONDS = 0.05  # how often an engine that waits for a helper looks for cancelled requests
_NATIVE_CALLERS = ("torch", "transformers", "local_backend", "importlib", "_frozen_importlib")
_ENGINE_THREADS: weakref.WeakSet[EngineThread] = weakref.WeakSet()


class _SteppedEngine(Protocol):
    """What the thread needs of the engine that generates, and of the one for encoders."""

    @property
    def busy(self) -> bool: ...

    @property
    def is_stalled(self) -> bool: ...

    def add_request(self, request: Any) -> None: ...

    def step(self) -> None: ...

    def fail_all(self, make_error: Callable[[], HFClientError], /) -> None: ...


class EngineThread:
    """Owns a model and its engine. Other threads submit requests to it."""

    def __init__(self, name: str, options: LocalOptions, token: str | None, task: Task | None) -> None:
        """If the model cannot do `task`, the load fails before it reads any weights."""
        self.name, self.task = name, task
        self.kind: ModelKind | None = None
        """Known early in the load."""
        self.pid = os.getpid()
        self.stage = "starting"
        self.loaded: Future[None] = Future()
        """Completes when loading is over, with either `model` or `failure` set."""
        self.model: LoadedModel | LoadedEncoder | None = None
        self.failure: HFClientError | None = None
        self._input_queue: queue.SimpleQueue[EngineRequest | EncoderRequest | None] = queue.SimpleQueue()
        self._wakeup = threading.Event()
        self._lock = threading.RLock()
        self._stopping = False
        self._join_deadline = 0.0
        self.thread = threading.Thread(
            target=self._run, args=(options, token), name="hfclient-engine", daemon=True
        )
        self.thread.start()
        _ENGINE_THREADS.add(self)

    @property
    def needs_reload(self) -> bool:
        return self.loaded.done() and self.kind is not None and self.kind.needs_reload

    def submit(self, requests: Sequence[EngineRequest | EncoderRequest]) -> None:
        with self._lock:
            for request in requests:
                if self._stopping:
                    request.fail(_closed_error())
                else:
                    self._input_queue.put(request)
        self._wakeup.set()

    def request_stop(self) -> None:
        with self._lock:
            if not self._stopping:
                seconds = _JOIN_SECONDS_SERVING if self.loaded.done() else _JOIN_SECONDS_LOADING
                self._join_deadline = time.monotonic() + seconds
            self._stopping = True
            self._input_queue.put(None)

    def stop(self) -> None:
        """Waits a moment for the work in progress, except after Ctrl-C."""
        if self.pid != os.getpid():  # after a fork the thread is gone, and its lock may be held
            return
        self.request_stop()
        # At exit, `_stop_all` ends the thread sooner than it would end by itself.
        is_exiting = isinstance(sys.exception(), KeyboardInterrupt) or not threading.main_thread().is_alive()
        if not is_exiting and threading.current_thread() is not self.thread:
            self.thread.join(max(0.0, self._join_deadline - time.monotonic()))

    def _run(self, options: LocalOptions, token: str | None) -> None:
        try:
            self.model = self._load(options, token)
        except HFClientError as error:
            self.failure = error
        except BaseException as error:
            message = f"{self.name} failed to load: {type(error).__name__}: {error}"
            self.failure = _server_error(message, error)
        self.loaded.set_result(None)
        if self.model is not None:
            self._run_steps(self.model.engine)
            self.failure = _closed_error()  # set first: a caller that finds no model reads it
            self.model = None
            if threading.main_thread().is_alive():
                from local_backend.loading import memory

                memory.release_unused()

    def _load(self, options: LocalOptions, token: str | None) -> LoadedModel | LoadedEncoder:
        quiet = os.environ.get("HF_HUB_DISABLE_PROGRESS_BARS", "").upper() in ("1", "ON", "YES", "TRUE")
        bar_format = "{desc} ({n} of {total}, {elapsed})"
        with tqdm(
            total=_STAGES, desc=f"Loading {self.name}", bar_format=bar_format, leave=False, disable=quiet
        ) as bar:

            def set_stage(name: str) -> None:
                if self._stopping:
                    raise _closed_error()
                self.stage = name
                bar.n += 1
                bar.set_description_str(f"Loading {self.name}: {name}")

            set_stage("importing torch")
            from local_backend.loading import hub, kinds  # these imports are slow, so on this thread

            files = hub.ModelFiles(self.name, options.revision, token)
            self.kind = kind = kinds.identify(files)
            if kind is not None:
                kind.check(self.task)
                if kind.purpose != "generation":
                    from local_backend.encoders.model import LoadedEncoder

                    set_stage("reading the weights")
                    return LoadedEncoder(files, kind, options, set_stage)
            from local_backend.engine.loaded_model import LoadedModel

            set_stage("reading the weights")
            model = LoadedModel(files, options, set_stage)
            model.engine.backlog.wake = self._wakeup.set
            return model

    def _run_steps(self, engine: _SteppedEngine) -> None:
        while True:
            if engine.is_stalled:
                self._wakeup.wait(_STALLED_SECONDS)
                self._wakeup.clear()
            while not (engine.busy and self._input_queue.empty()):
                request = self._input_queue.get()
                if request is None:
                    engine.fail_all(_closed_error)
                    return
                engine.add_request(request)
                del request  # an idle engine must not keep a request alive
            try:
                engine.step()
            except Exception as error:  # a bug in the engine must not leave callers waiting
                engine.fail_all(partial(_server_error, f"The local engine failed: {error!r}", error))


def _server_error(message: str, cause: BaseException) -> ServerError:
    error = ServerError(message, status=500)
    error.__cause__ = cause
    return error


def _closed_error() -> StreamInterrupted:
    return StreamInterrupted("The client was closed before the answer was complete.")


@atexit.register
def _stop_all() -> None:
    """A daemon thread that returns from torch's native code during finalization aborts the process."""
    while True:
        # Returning at a Ctrl-C would turn the exit into an abort.
        with contextlib.suppress(KeyboardInterrupt), reading_other_stacks():
            for engine in list(_ENGINE_THREADS):
                if _current_frame(engine.thread) is not None:
                    engine.request_stop()
                    _interrupt(engine.thread)
            return


def _current_frame(thread: threading.Thread) -> FrameType | None:
    """`None` if the thread has ended. `is_alive` is wrong after a `join` that Ctrl-C interrupted."""
    return sys._current_frames().get(thread.ident or 0) if thread in threading.enumerate() else None


def _interrupt(thread: threading.Thread) -> None:
    """Raise `SystemExit` in the thread, so that exit waits only for its current operation.

    A join could take minutes, because no stop flag reaches into `from_pretrained`, a download or a forward
    pass. An interrupt can leave a library half imported, so `close()` never uses one.
    """
    began = interrupted = time.monotonic()
    while (frame := _current_frame(thread)) is not None:
        now, module = time.monotonic(), frame.f_globals.get("__name__", "")
        if now - began > _BLOCKED_SECONDS and not module.startswith(_NATIVE_CALLERS):
            return  # blocked on a socket or in a user's guide, where it is safe to leave it
        if _imports_torch(frame):
            began = now
        elif now - interrupted > _GRACE_SECONDS:
            ident = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))
            interrupted = now
        time.sleep(0.005)


def _imports_torch(frame: FrameType) -> bool:
    """Whether `import torch` is running, whose native start-up code aborts on an exception."""
    return any(
        caller.f_code.co_name == "<module>" and caller.f_globals.get("__name__") == "torch"
        for caller, _ in traceback.walk_stack(frame)
    )
