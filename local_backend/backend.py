"""The local engine as a `Backend`. Importing this module does not yet import torch."""

from __future__ import annotations

import copy
import functools
import importlib.metadata
import logging
import math
import os
import time
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, cast

from hfclient.backends.base import (
    Backend,
    BackendInfo,
    BackendReply,
    CallContext,
    Runtime,
    WholeReply,
)
from hfclient.errors import ColdStartTimeout, ModelLoading, Unsupported, UsageError, install_hint
from hfclient.forks import fork_safe_lock, inherited_error
from hfclient.types.constraints import Grammar
from hfclient.types.request import Request, Task
from hfclient.types.results import Meta, ServerInfo
from hfclient.types.settings import LocalOptions
from local_backend.activity import ACTIVITY, compute
from local_backend.engine.outputs import OutputQueue
from local_backend.engine.thread import EngineThread
from local_backend.reply import LocalReply

if TYPE_CHECKING:
    from local_backend.encoders.model import LoadedEncoder
    from local_backend.engine.loaded_model import LoadedModel
    from local_backend.engine.request import EngineRequest

_STATUS_SECONDS = 2.0
_CONTINUATION = {"continue_final_message": True, "add_generation_prompt": False}


class LocalBackend(Backend):
    """Runs a model in this process. Its first call starts the engine's thread, which loads the model."""

    def __init__(self, model: str, options: LocalOptions) -> None:
        if missing := [name for name in ("torch", "transformers", "llguidance") if not _is_installed(name)]:
            raise Unsupported(
                f'backend="local" needs {", ".join(missing)}.',
                code="local_extra_missing",
                hint=install_hint("local"),
            )
        self._name = model
        self._options = options
        self._lock = fork_safe_lock()
        self._thread: EngineThread | None = None
        self._closed = False

    @property
    def info(self) -> BackendInfo:
        model = self._thread and self._thread.model
        context_length = model.context_length if model else None
        return BackendInfo(f"{self._name} in this process", self._name, self._options, context_length)

    async def ready(self, context: CallContext) -> ServerInfo:
        await self._load(context, None)
        return ServerInfo("local", self._name, importlib.metadata.version("transformers"))

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        if request.extra_body and not _only_continues(request):
            raise Unsupported(
                "extra_body is for servers.", hint="Locally, pass settings by their own keywords."
            )
        thread, model = await self._load(context, request.task)
        if request.task == "count":
            ids = await compute(context, functools.partial(model.count, request))
            return WholeReply(Meta(self.info.name), self._name, len(ids), token_ids=ids)
        # `_load` has checked that the model is of the kind that the task needs.
        if request.task in ("embedding", "rerank"):
            return await self._encode(thread, cast("LoadedEncoder", model), request, context)
        return await self._generate(thread, cast("LoadedModel", model), request, context)

    async def _encode(
        self, thread: EngineThread, model: LoadedEncoder, request: Request, context: CallContext
    ) -> BackendReply:
        work = await compute(context, functools.partial(model.prepare, request))
        began, timeout = time.monotonic(), context.next_timeout()
        try:
            with ACTIVITY.computing():
                thread.submit([work])
                # Any step of the engine counts as progress, as it does for a reply.
                while not await context.runtime.wait(work.done, timeout):
                    idle = time.monotonic() - max(began, model.engine.last_step_time)
                    timeout = context.next_timeout(idle=idle)
        finally:
            work.finished = True
        if work.error is not None:
            raise work.error
        meta = Meta(self.info.name)
        if request.task == "rerank":
            return WholeReply(meta, self._name, work.prompt_tokens, scores=work.results)
        return WholeReply(meta, self._name, work.prompt_tokens, vectors=work.results)

    async def _generate(
        self, thread: EngineThread, model: LoadedModel, request: Request, context: CallContext
    ) -> BackendReply:
        # The editor must see a loop, or a passage that gives way to null, as it happens.
        outputs = OutputQueue(streamed=request.stream or request.closes or request.has_quotes)
        group = await compute(context, functools.partial(model.prepare, request, outputs.put))
        validated = isinstance(request.constraint, Grammar)  # by the masks, token by token
        meta = Meta(self.info.name, unenforced=group.unenforced, validated=validated)
        submit = functools.partial(_submit, thread)
        reply = LocalReply(self._name, group, outputs, context, meta, submit)
        try:
            submit(group.requests)
            await reply.open()
        except BaseException:
            await reply.close()
            raise
        return reply

    async def close(self, runtime: Runtime) -> None:
        with self._lock:
            self._closed = True
            thread, self._thread = self._thread, None
        if thread is not None and thread.pid == os.getpid():
            thread.request_stop()
            await runtime.compute(thread.stop)

    def _start(self, token: str | None, task: Task | None) -> EngineThread:
        with self._lock:
            if self._closed:
                raise UsageError("This client is closed.", hint="Make a new one.")
            ACTIVITY.check_fork()
            if self._thread is not None and self._thread.pid != os.getpid():
                raise inherited_error("This client's engine", "Make a client in each process.")
            if self._thread is not None and self._thread.needs_reload:
                self._thread.request_stop()
                self._thread, task = None, "chat"
            # A load that failed is tried again by the next call.
            if self._thread is None or self._thread.failure is not None:
                self._thread = EngineThread(self._name, self._options, token, task)
                ACTIVITY.threads.add(self._thread)
                # A client that is dropped without `close()` still ends its thread.
                weakref.finalize(self, self._thread.stop)
            return self._thread

    async def _load(
        self, context: CallContext, task: Task | None
    ) -> tuple[EngineThread, LoadedModel | LoadedEncoder]:
        """Loading is this backend's cold start, under the same settings."""
        settings = context.settings
        thread = self._start(settings.api_key, task)
        context.stats.attempts += 1
        limit = math.inf if settings.cold_start_timeout is None else settings.cold_start_timeout
        while not thread.loaded.done():
            if thread.kind is not None:
                thread.kind.check(task)
            message = f"{self._name} is loading ({thread.stage})."
            if not settings.wait_for_model:
                raise ModelLoading(message, hint="Try again soon, or call wait_until_ready().", status=503)
            if context.elapsed >= limit:
                raise ColdStartTimeout(
                    f"{message} It goes on after these {limit:g} s.",
                    hint="Call again, or raise cold_start_timeout=.",
                    status=503,
                )
            if context.remaining <= 0:
                raise context.timeout_error()
            delay = max(0.0, min(_STATUS_SECONDS, limit - context.elapsed, context.remaining))
            context.announce("cold", delay, message, logging.INFO)  # INFO, since a progress bar is showing
            began = context.elapsed
            await context.runtime.wait(thread.loaded, delay)
            context.stats.waited += context.elapsed - began
        if thread.kind is not None:
            thread.kind.check(task)
        # The model is read first, since another caller's reload may stop this thread.
        model, failure = thread.model, thread.failure
        is_anothers_mistake = failure is not None and failure.code == "wrong_task" and thread.task != task
        if thread.needs_reload or is_anothers_mistake:
            context.stats.attempts -= 1
            return await self._load(context, task)
        if model is None:
            assert failure is not None
            raise copy.copy(failure) from failure.__cause__  # each caller gets its own
        return thread, model


def _submit(thread: EngineThread, requests: Sequence[EngineRequest]) -> None:
    ACTIVITY.requests.update(requests)
    thread.submit(requests)


def _only_continues(request: Request) -> bool:
    """Whether `extra_body` holds nothing but vLLM's way to say what `request.continues` does."""
    extra = dict(request.extra_body)
    nested = extra.pop("chat_template_kwargs", {})
    places = [extra, nested]
    return request.continues and all(
        isinstance(place, dict) and place == {key: _CONTINUATION.get(key) for key in place}
        for place in places
    )


def _is_installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except (ImportError, ValueError):  # an import hook blocks it, or a stub stands in for it
        return False
