"""Request in, chunks out. Importing this module does not yet import torch."""

from __future__ import annotations

import copy
import functools
import importlib.metadata
import importlib.util
import logging
import math
import os
import threading
import weakref
from typing import TYPE_CHECKING

from hfclient.backends.base import Backend, BackendInfo, BackendReply, CallContext, Runtime
from hfclient.errors import ColdStartTimeout, ModelLoading, Unsupported, UsageError
from hfclient.types.constraints import Grammar
from hfclient.types.request import Request
from hfclient.types.results import Meta, ServerInfo
from hfclient.types.settings import LocalOptions
from local_backend.mailbox import Mailbox
from local_backend.reply import LocalReply
from local_backend.worker import Worker

if TYPE_CHECKING:
    from local_backend.generator import Generator

_STATUS_SECONDS = 2.0


class LocalBackend(Backend):
    def __init__(self, model: str, options: LocalOptions) -> None:
        if missing := [name for name in ("torch", "transformers", "llguidance") if not _installed(name)]:
            raise Unsupported(
                f'backend="local" needs {", ".join(missing)}. Install the extra: '
                'pip install "hfclient[local]", or in a clone, pip install ".[local]".'
            )
        self._model = model
        self._options = options
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._closed = False

    @property
    def info(self) -> BackendInfo:
        generator = self._worker and self._worker.generator
        context_length = generator.context_length if generator else None
        return BackendInfo(f"{self._model} in this process", self._model, self._options, context_length)

    async def ready(self, context: CallContext) -> ServerInfo:
        await self._load(context)
        return ServerInfo("local", self._model, importlib.metadata.version("transformers"))

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        if request.extra_body:
            raise Unsupported("extra_body is for servers. Locally, pass settings by their own keywords.")
        worker, generator = await self._load(context)
        mailbox = Mailbox(streamed=request.stream)
        job = await context.runtime.compute(functools.partial(generator.prepare, request, mailbox.post))
        # The masks validate a Grammar, token by token.
        meta = Meta(
            self.info.name, unenforced=job.unenforced, validated=isinstance(request.constraint, Grammar)
        )
        reply = LocalReply(self._model, job, mailbox, context, meta)
        try:
            worker.submit(job.rows)
            await reply.open()
        except BaseException:
            await reply.close()
            raise
        return reply

    async def close(self, runtime: Runtime) -> None:
        with self._lock:
            self._closed = True
            worker, self._worker = self._worker, None
        if worker is not None:
            worker.ask_to_stop()
            await runtime.compute(worker.stop)

    def _start(self, token: str | None) -> Worker:
        with self._lock:
            if self._closed:
                raise UsageError("This client is closed. Make a new one.")
            if self._worker is not None and self._worker.process != os.getpid():
                raise UsageError(
                    "This client's engine stayed behind in a fork. Make a client in each process."
                )
            # A load that failed is tried again by the next call.
            if self._worker is None or self._worker.failure is not None:
                self._worker = Worker(self._model, self._options, token)
                # Also runs at exit, where a thread that is still inside torch would abort the process.
                weakref.finalize(self, self._worker.stop)
            return self._worker

    async def _load(self, context: CallContext) -> tuple[Worker, Generator]:
        """Loading is this backend's cold start, under the same settings."""
        settings = context.settings
        worker = self._start(settings.api_key)
        context.stats.attempts += 1
        limit = math.inf if settings.cold_start_timeout is None else settings.cold_start_timeout
        while not worker.loaded.done():
            news = f"{self._model} is loading ({worker.stage})."
            if not settings.wait_for_model:
                raise ModelLoading(f"{news} Try again soon, or call wait_until_ready().", status=503)
            if context.elapsed >= limit:
                raise ColdStartTimeout(
                    f"{news} It goes on after these {limit:g} s. Call again, or raise cold_start_timeout=.",
                    status=503,
                )
            if context.remaining <= 0:
                raise context.timeout_error()
            delay = max(0.0, min(_STATUS_SECONDS, limit - context.elapsed, context.remaining))
            context.announce("cold", delay, news, logging.INFO)  # the worker's progress bar is on show
            await context.runtime.wait(worker.loaded, delay)
            context.stats.waited = context.elapsed
        if (generator := worker.generator) is None:
            assert worker.failure is not None
            raise copy.copy(worker.failure) from worker.failure.__cause__  # each caller gets its own
        return worker, generator


def _installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False
