"""A local call's reply, in the form that a server's has."""

from __future__ import annotations

import functools
import secrets
import string
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from hfclient.backends.base import (
    AnswerRejected,
    CallContext,
    Event,
)
from hfclient.forks import current_process, inherited_error
from hfclient.types import wire
from hfclient.types.results import Meta
from local_backend.activity import compute
from local_backend.engine.outputs import EngineOutput, FinishOutput, OutputQueue, TokenOutput

if TYPE_CHECKING:
    from local_backend.chat.parser import ParsedDelta, ToolCallFragment
    from local_backend.engine.loaded_model import RequestGroup
    from local_backend.engine.request import EngineRequest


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
            edited, requests = await compute(self._context, functools.partial(editor.edit, outputs))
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
        request = await compute(self._context, functools.partial(self._group.restart, choice))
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
            if await compute(self._context, functools.partial(is_complete, text)):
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
