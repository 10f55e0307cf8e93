"""Read a request's letters as the chunks that a server would send."""

from __future__ import annotations

import secrets
import string
import time
import uuid
from collections import deque
from typing import TYPE_CHECKING

from hfclient.backends.base import CallContext, Event
from hfclient.types.results import Meta
from hfclient.types.wire import (
    ChatCompletionChunk,
    ChunkChoice,
    CompletionTokensDetails,
    Delta,
    FunctionDelta,
    Logprobs,
    PromptTokensDetails,
    ToolCallDelta,
    Usage,
)
from local_backend.mailbox import Ending, Mailbox, Piece
from local_backend.text.splitting import CallPart, Parts

if TYPE_CHECKING:
    from local_backend.generator import Job


class LocalReply:
    def __init__(self, model: str, job: Job, mailbox: Mailbox, context: CallContext, meta: Meta) -> None:
        self.meta = meta
        self._model = model
        self._job = job
        self._mailbox = mailbox
        self._context = context
        self._id = meta.request_id = f"chatcmpl-{uuid.uuid4().hex}"
        self._created = int(time.time())
        self._begun: set[int] = set()
        self._endings: list[Ending] = []
        self._ready: deque[Event] = deque()

    async def open(self) -> None:
        if (first := await self.read()) is not None:
            self._ready.appendleft(first)

    async def read(self) -> Event | None:
        if self._ready:
            return self._ready.popleft()
        if len(self._endings) == len(self._job.rows):
            return None
        await self._await_letter()
        letter = self._mailbox.letters.popleft()
        if isinstance(letter, BaseException):
            raise letter
        return self._piece(letter) if isinstance(letter, Piece) else self._ending(letter)

    async def close(self) -> None:
        for row in self._job.rows:
            row.done = True

    async def _await_letter(self) -> None:
        """Any step of the engine is progress: it brings this request's turn nearer, or reads its prompt."""
        mailbox, context, began = self._mailbox, self._context, time.monotonic()
        patience = context.next_timeout()
        while not mailbox.letters:
            if not await context.runtime.wait(mailbox.arrival(), patience) and not mailbox.letters:
                patience = context.next_timeout(idle=time.monotonic() - max(began, self._job.last_step()))

    def _piece(self, piece: Piece) -> Event:
        choice = self._choice(piece.choice, piece.parts)
        if piece.logprob is not None:
            choice.logprobs = Logprobs(content=[piece.logprob], refusal=None)
        return Event(self._chunk([choice]), piece.token if piece.choice == 0 else None)

    def _ending(self, ending: Ending) -> Event:
        self._endings.append(ending)
        if ending.choice == 0:
            self.meta.raw_finish_reason = ending.raw_reason
        if ending.cut:  # the masks vouch only for a text that they saw to its end
            self.meta.validated = False
        if len(self._endings) == len(self._job.rows):
            if all(one.reason == "tool_calls" for one in self._endings):
                self.meta.validated = False
            prompt, generated = self._job.prompt_tokens, sum(one.generated for one in self._endings)
            usage = Usage(
                prompt_tokens=prompt,
                completion_tokens=generated,
                total_tokens=prompt + generated,
                prompt_tokens_details=PromptTokensDetails(
                    cached_tokens=min(one.reused for one in self._endings)
                ),
            )
            if reasoned := sum(one.reasoned for one in self._endings):
                usage.completion_tokens_details = CompletionTokensDetails(reasoning_tokens=reasoned)
            self._ready.append(Event(self._chunk([], usage)))
        choice = self._choice(ending.choice, ending.parts)
        choice.finish_reason = ending.reason
        return Event(self._chunk([choice]))

    def _choice(self, index: int, parts: Parts) -> ChunkChoice:
        delta = Delta(content=parts.content or None, reasoning=parts.reasoning or None)
        if parts.calls:
            delta.tool_calls = list(map(_call_delta, parts.calls))
        if index not in self._begun:
            delta.role = "assistant"
            self._begun.add(index)
        return ChunkChoice(index=index, delta=delta, finish_reason=None)

    def _chunk(self, choices: list[ChunkChoice], usage: Usage | None = None) -> ChatCompletionChunk:
        return ChatCompletionChunk(
            id=self._id,
            object="chat.completion.chunk",
            created=self._created,
            model=self._model,
            choices=choices,
            usage=usage,
        )


def _call_delta(part: CallPart) -> ToolCallDelta:
    if part.name is None:
        return ToolCallDelta(index=part.number, function=FunctionDelta(arguments=part.arguments))
    # Nine letters and digits is the one form of id that every chat template takes back.
    key = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    function = FunctionDelta(name=part.name, arguments=part.arguments)
    return ToolCallDelta(index=part.number, id=key, type="function", function=function)
