"""The local engine as a `Backend`. Importing this module does not yet import torch."""

from __future__ import annotations

import copy
import functools
import importlib.metadata
import logging
import math
import os
import secrets
import string
import time
import uuid
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, TypeVar, cast

from hfclient.backends.base import (
    AnswerRejected,
    Backend,
    BackendInfo,
    BackendReply,
    CallContext,
    Event,
    Runtime,
    WholeReply,
)
from hfclient.backends.runtimes import offload
from hfclient.errors import ColdStartTimeout, ModelLoading, Unsupported, UsageError, install_hint
from hfclient.forks import current_process, fork_safe_lock, inherited_error
from hfclient.isolation import expect_delay
from hfclient.types import wire
from hfclient.types.constraints import Grammar
from hfclient.types.request import Request, Task
from hfclient.types.results import Meta, ServerInfo
from hfclient.types.settings import LocalOptions
from local_backend.activity import ACTIVITY
from local_backend.engine.outputs import EngineOutput, FinishOutput, OutputQueue, TokenOutput
from local_backend.engine.thread import EngineThread

if TYPE_CHECKING:
    from local_backend.chat.parser import ParsedDelta, ToolCallFragment
    from local_backend.encoders.model import LoadedEncoder
    from local_backend.engine.loaded_model import LoadedModel, RequestGroup
    from local_backend.engine.request import EngineRequest

_T = TypeVar("_T")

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
            ids = await _compute(context, functools.partial(model.count, request))
            return WholeReply(Meta(self.info.name), self._name, len(ids), token_ids=ids)
        # `_load` has checked that the model is of the kind that the task needs.
        if request.task in ("embedding", "rerank"):
            return await self._encode(thread, cast("LoadedEncoder", model), request, context)
        return await self._generate(thread, cast("LoadedModel", model), request, context)

    async def _encode(
        self, thread: EngineThread, model: LoadedEncoder, request: Request, context: CallContext
    ) -> BackendReply:
        work = await _compute(context, functools.partial(model.prepare, request))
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
        group = await _compute(context, functools.partial(model.prepare, request, outputs.put))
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
        if (model := thread.model) is None:
            assert thread.failure is not None
            if thread.failure.code == "wrong_task" and thread.task != task:  # another caller's mistake
                context.stats.attempts -= 1
                return await self._load(context, task)
            raise copy.copy(thread.failure) from thread.failure.__cause__  # each caller gets its own
        return thread, model


async def _compute(context: CallContext, work: Callable[[], _T]) -> _T:
    """Never on an event loop, since the tokenizer, the template and llguidance cannot be interrupted."""

    def run() -> _T:
        expect_delay()
        with ACTIVITY.computing():
            return work()

    return await offload(context.runtime, run, context)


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


class LocalReply:
    """Reads a call's engine outputs as the chunks that a server would send."""

    def __init__(
        self,
        model: str,
        group: RequestGroup,
        outputs: OutputQueue,
        context: CallContext,
        meta: Meta,
        submit: Callable[[Sequence[EngineRequest]], None] | None = None,
    ) -> None:
        self._submit = submit
        self._process = current_process()
        self._is_closed = False
        self._texts: dict[int, list[str]] = defaultdict(list)
        self.meta = meta
        self._name = model
        self._group = group
        self._outputs = outputs
        self._context = context
        self._id = meta.request_id = f"chatcmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._started: set[int] = set()
        self._finishes: list[FinishOutput] = []
        self._pending: deque[Event] = deque()
        self._edited: deque[EngineOutput] = deque()
        self._requests: list[EngineRequest] = list(group.requests)

    async def open(self) -> None:
        """Wait for the first event, and keep it for `read`."""
        if (first := await self.read()) is not None:
            self._pending.appendleft(first)

    async def read(self) -> Event | None:
        if self._process is not current_process():
            raise inherited_error("This stream", "Read it there.")
        if self._pending:
            return self._pending.popleft()
        if len(self._finishes) == len(self._group.requests):
            return None
        while True:
            output = await self._next_output()
            if isinstance(output, BaseException):
                raise output
            if isinstance(output, TokenOutput | FinishOutput):
                break
            await self._restart(output.choice)
        self._texts[output.choice].append(output.delta.content)
        if isinstance(output, TokenOutput):
            return self._token_event(output)
        await self._check_cut(output)
        return self._finish_event(output)

    async def close(self) -> None:
        self._is_closed = True
        for request in self._requests:
            request.finished = True

    async def _next_output(self) -> EngineOutput:
        items, editor = self._outputs.items, self._group.editor
        if editor is None:
            await self._wait_for_output()
            return items.popleft()
        while not self._edited:
            await self._wait_for_output()
            outputs = [items.popleft() for _ in range(len(items))]
            edited, requests = await _compute(self._context, functools.partial(editor.edit, outputs))
            self._edited += edited
            self._add_requests(requests)
        return self._edited.popleft()

    def _add_requests(self, requests: Sequence[EngineRequest]) -> None:
        for request in requests:  # each goes on from the call's prompt
            request.images = self._group.requests[0].images
        self._requests += requests
        if requests and not self._is_closed:
            assert self._submit is not None
            self._submit(requests)

    async def _restart(self, choice: int) -> None:
        assert self._group.restart is not None
        request = await _compute(self._context, functools.partial(self._group.restart, choice))
        if self._group.editor is not None:
            self._group.editor.restarted(request)
        self._add_requests([request])

    async def _check_cut(self, output: FinishOutput) -> None:
        """Raise if the choice ended where it was cut, and is not whole there."""
        text, is_complete = "".join(self._texts[output.choice]), self._group.is_complete
        if output.hit_markup:
            error = AnswerRejected(
                "It goes on with the markup in which the prompt shows tool calls and their results",
                code="tool_markup",
                hint="Ask again, or use a larger model.",
            )
        elif output.hit_stop_string and is_complete is not None:
            if await _compute(self._context, functools.partial(is_complete, text)):
                return
            error = AnswerRejected(
                "A stop string cut it short of the grammar's end",
                code="cut_by_stop",
                hint="Drop stop: a grammar ends the answer by itself.",
            )
        else:
            return
        self.meta.validated = False
        error.answer = text
        raise error

    async def _wait_for_output(self) -> None:
        """Any step of the engine counts as progress, so that queueing and prefill are not a timeout."""
        outputs, context, began = self._outputs, self._context, time.monotonic()
        timeout = context.next_timeout()
        while not outputs.items:
            if not await context.runtime.wait(outputs.not_empty(), timeout) and not outputs.items:
                last_progress = max(began, self._group.last_step_time())
                timeout = context.next_timeout(idle=time.monotonic() - last_progress)

    def _token_event(self, output: TokenOutput) -> Event:
        choice = self._choice(output.choice, output.delta)
        if output.logprob is not None:
            choice.logprobs = wire.Logprobs(content=[output.logprob], refusal=None)
        return Event(self._chunk([choice]), output.token if output.choice == 0 else None)

    def _finish_event(self, output: FinishOutput) -> Event:
        self._finishes.append(output)
        if output.choice == 0:
            self.meta.raw_finish_reason = output.raw_reason
        if len(self._finishes) == len(self._group.requests):
            if all(one.reason == "tool_calls" for one in self._finishes):
                self.meta.validated = False
            self._pending.append(Event(self._chunk([], self._usage())))
        choice = self._choice(output.choice, output.delta)
        choice.finish_reason = output.reason
        findings = {output.choice: output.findings} if output.findings else None
        return Event(self._chunk([choice]), findings=findings)

    def _usage(self) -> wire.Usage:
        prompt, generated = self._group.prompt_tokens, sum(one.completion_tokens for one in self._finishes)
        usage = wire.Usage(prompt_tokens=prompt, completion_tokens=generated, total_tokens=prompt + generated)
        cached = min(one.cached_tokens for one in self._finishes)
        usage.prompt_tokens_details = wire.PromptTokensDetails(cached_tokens=cached)
        if reasoning := sum(one.reasoning_tokens for one in self._finishes):
            usage.completion_tokens_details = wire.CompletionTokensDetails(reasoning_tokens=reasoning)
        return usage

    def _choice(self, index: int, parsed: ParsedDelta) -> wire.ChunkChoice:
        delta = wire.Delta(content=parsed.content or None, reasoning=parsed.reasoning or None)
        if parsed.calls:
            delta.tool_calls = list(map(_call_delta, parsed.calls))
        if index not in self._started:
            delta.role = "assistant"
            self._started.add(index)
        return wire.ChunkChoice(index=index, delta=delta, finish_reason=None)

    def _chunk(
        self, choices: list[wire.ChunkChoice], usage: wire.Usage | None = None
    ) -> wire.ChatCompletionChunk:
        return wire.ChatCompletionChunk(
            id=self._id,
            object="chat.completion.chunk",
            created=self._created,
            model=self._name,
            choices=choices,
            usage=usage,
        )


def _call_delta(fragment: ToolCallFragment) -> wire.ToolCallDelta:
    if fragment.name is None:
        function = wire.FunctionDelta(arguments=fragment.arguments)
        return wire.ToolCallDelta(index=fragment.number, function=function)
    # Nine letters and digits is the only id format that every chat template accepts.
    key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = wire.FunctionDelta(name=fragment.name, arguments=fragment.arguments)
    return wire.ToolCallDelta(index=fragment.number, id=key, type="function", function=function)
