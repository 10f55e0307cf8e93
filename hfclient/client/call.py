"""One call, from its first request to its validated result. The same for every backend, sync or async."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from functools import partial
from typing import Any, TypeVar

from hfclient.backends.base import AnswerRejected, Backend, BackendReply, CallContext, Event
from hfclient.backends.runtimes import offload
from hfclient.client.accumulator import ChunkAccumulator, total_usage
from hfclient.client.parameters import Arguments
from hfclient.client.rejection import output_error
from hfclient.client.validation import correction_turns, validate_result
from hfclient.errors import HFClientError, OutputInvalid, StreamInterrupted
from hfclient.types.results import ChatCompletion, Meta, Result
from hfclient.types.wire import Usage

_T = TypeVar("_T")


class Call:
    """Reads a backend's reply, accumulates and validates it, and asks again under `validation_retries`."""

    arguments: Arguments

    def __init__(
        self,
        backend: Backend,
        new_context: Callable[[], CallContext],
        arguments: Arguments | Callable[[], Arguments],
    ) -> None:
        """Arguments that are given as a function are checked by `open`, under the deadline."""
        self._backend = backend
        self._new_context = new_context
        self.accumulator = ChunkAccumulator(1)
        self.pending_check = arguments if callable(arguments) else None
        if not callable(arguments):
            self._accept(arguments)
        self._context: CallContext | None = None
        self._reply: BackendReply | None = None
        self._unknown_finish_reason: str | None = None
        self._earlier_usage: Usage | None = None
        self._result: Result | None = None
        self._error: BaseException | None = None

    @property
    def is_fallback(self) -> bool:
        """Whether the call has gone to one of its client's fallbacks."""
        return self._context is not None and self._context.stats.is_fallback

    async def open(self) -> None:
        """Send the request, unless that has been done. The deadline runs from here."""
        if self._error is not None:
            raise self._error
        if self._context is None:
            self._context = self._new_context()
            try:
                if self.pending_check is not None:
                    self._accept(await self._offload(self.pending_check))
                await self._send()
                if self._error is not None:  # closed meanwhile, by another thread or task
                    raise self._error
            except BaseException as error:
                await self._fail(error)
                raise

    async def read(self) -> Event | None:
        """The next event, or `None` once the answer is complete and valid."""
        if self._reply is None or self._error is not None:
            await self.open()
        try:
            while self._reply is not None and self._result is None:
                try:
                    event = await self._reply.read()
                except AnswerRejected as rejected:
                    await self._reply.close()
                    await self._handle_rejection(rejected, self._reply.meta)
                    await self._send()
                    continue
                if event is not None:
                    if event.only_text is not None:
                        self.accumulator.add_text(event.only_text)
                    else:
                        self.accumulator.add(event.chunk)
                        if event.findings:
                            self.accumulator.findings |= event.findings
                        if self._unknown_finish_reason is None:
                            self._unknown_finish_reason = event.unknown_finish_reason
                    return event
                if closing := await self._finish(self._reply):
                    return closing
        except BaseException as error:
            await self._fail(error)
            raise
        return None

    async def final(self) -> Any:
        while await self.read() is not None:
            pass
        return self._result

    def abandon(self) -> bool:
        """Make further reads fail. Returns whether the answer was still unfinished."""
        if self._result is not None or self._error is not None:
            return False
        self._error = StreamInterrupted(
            "The stream was closed before its end.",
            code="stream_closed",
            hint="To stop a loop early and read on later, keep the stream open in a `with` block.",
        )
        self._error.partial_text = self.accumulator.text()
        if self._context is not None and self._reply is None:
            with contextlib.suppress(InvalidStateError):  # two threads closed it at once
                self._context.closed.set_result(None)
        return True

    async def close(self) -> None:
        self.abandon()
        if self._reply is not None:
            await self._reply.close()

    def _accept(self, arguments: Arguments) -> None:
        self.arguments, self.pending_check = arguments, None
        self._request = arguments.request
        self._retries_left = arguments.validation_retries
        self.accumulator = ChunkAccumulator(self._request.n)

    async def _offload(self, work: Callable[[], _T]) -> _T:
        assert self._context is not None
        return await offload(self._context.runtime, work, self._context)

    async def _fail(self, error: BaseException) -> None:
        if isinstance(error, HFClientError) and not error.partial_text:
            error.partial_text = self.accumulator.text()
        # A cancellation must not be raised a second time, in a task that nobody cancelled.
        if isinstance(error, Exception):
            self._error = error
        await self.close()

    async def _send(self) -> None:
        assert self._context is not None
        while True:
            try:
                self._reply = await self._backend.run(self._request, self._context)
                return
            except AnswerRejected as rejected:
                await self._handle_rejection(rejected, Meta(self._backend.info.name, rejected.request_id))

    async def _finish(self, reply: BackendReply) -> Event | None:
        """Set the result, or ask again. Returns a chunk with any finish reasons that the server left out."""
        await reply.close()
        chat = self._build(reply.meta)
        validate = partial(validate_result, self.arguments, chat, self._unknown_finish_reason)
        try:
            self._result = await self._offload(validate)
        except OutputInvalid as invalid:
            if not self._may_retry(invalid):
                raise
            self._prepare_retry(chat, invalid)
        else:
            closing = self.accumulator.closing_chunk()
            return Event(closing) if closing else None
        await self._send()
        return None

    async def _handle_rejection(self, rejected: AnswerRejected, meta: Meta) -> None:
        """Treat an answer that the server found invalid like one that we did: raise, or prepare a retry."""
        if not self.accumulator.length:
            self.accumulator.add_text(rejected.answer)
        chat = self._build(meta)
        error = await self._offload(partial(output_error, self.arguments, chat, rejected))
        if not (isinstance(error, OutputInvalid) and self._may_retry(error)):
            raise error from rejected
        self._prepare_retry(chat, error)

    def _may_retry(self, invalid: OutputInvalid) -> bool:
        """After an ambiguous quote, the model would leave the right passage for one with a single reading."""
        return self._retries_left > 0 and invalid.code != "ambiguous_quote"

    def _build(self, meta: Meta) -> ChatCompletion[Any]:
        assert self._context is not None
        stats = self._context.stats
        chat = self.accumulator.build(dataclasses.replace(meta, attempts=stats.attempts, waited=stats.waited))
        chat.usage = total_usage(self._earlier_usage, chat.usage)
        return chat

    def _prepare_retry(self, chat: ChatCompletion[Any], invalid: OutputInvalid) -> None:
        answer, complaint = correction_turns(chat, invalid)
        answer["content"] = answer["content"] or "(no answer)"  # some servers refuse an empty turn
        messages = list(self._request.messages or ())
        # A message that is to be continued stays last.
        position = len(messages) - 1 if self._request.continues else len(messages)
        messages[position:position] = [answer, complaint]
        is_needed = self._request.has_own_source or self._request.has_quotes  # the last user turn is now ours
        self._request = dataclasses.replace(self._request, messages=messages, has_own_source=is_needed)
        self._retries_left -= 1
        self._earlier_usage = chat.usage
        self.accumulator, self._unknown_finish_reason = ChunkAccumulator(self._request.n), None
