"""One call, from its first request to its validated result. The same for every backend, sync or async."""

from __future__ import annotations

import dataclasses
from typing import Any

from hfclient.backends.base import Event, Reply, Runtime
from hfclient.backends.fallback import Route, Routing
from hfclient.client.accumulator import ChunkAccumulator, total_usage
from hfclient.client.parameters import Arguments
from hfclient.client.validation import Verdict
from hfclient.errors import HFClientError, OutputInvalid, StreamInterrupted
from hfclient.structured.formats import ConstraintViolation
from hfclient.types.results import ChatCompletion, TextGeneration
from hfclient.types.wire import Message, Usage


class Call:
    def __init__(self, routes: list[Route], runtime: Runtime, arguments: Arguments) -> None:
        self._routes = routes
        self._runtime = runtime
        self._arguments = arguments
        self._request = arguments.request
        self._retries_left = arguments.validation_retries
        self.format = arguments.format
        self.assembly = ChunkAccumulator(self._request.n)
        self._routing: Routing | None = None
        self._reply: Reply | None = None
        self._doubt: str | None = None
        self._earlier_usage: Usage | None = None
        self._result: ChatCompletion[Any] | TextGeneration[Any] | None = None
        self._error: BaseException | None = None

    async def open(self) -> None:
        """Send the request, unless that has been done."""
        if self._error is not None:
            raise self._error
        if self._routing is None:
            self._routing = Routing(self._routes, self._runtime)
            try:
                self._reply = await self._routing.run(self._request)
                if self._error is not None:  # closed meanwhile, by another thread or task
                    raise self._error
            except BaseException as error:
                await self._fail(error)
                raise

    async def read(self) -> Event | None:
        """The next event, or `None` once the answer is complete and valid."""
        if self._reply is None or self._error is not None:
            await self.open()
        assert self._routing is not None
        try:
            while self._reply is not None and self._result is None:
                try:
                    event = await self._reply.read()
                except HFClientError as error:
                    # Of an unstreamed call, nothing is delivered until its end.
                    if self._request.stream or not self._routing.move_on(error):
                        raise
                    await self._start_over(self._routing)
                    continue
                if event is not None:
                    if event.only_text is not None:
                        self.assembly.add_text(event.only_text)
                    else:
                        self.assembly.add(event.chunk)
                        self._doubt = self._doubt or event.doubt
                    return event
                if closing := await self._conclude(self._routing, self._reply):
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
            "The stream was closed before its end. To stop a loop early and read on later, "
            "keep the stream open in a `with` block."
        )
        self._error.partial_text = self.assembly.text()
        return True

    async def close(self) -> None:
        self.abandon()
        if self._reply is not None:
            await self._reply.close()

    async def _fail(self, error: BaseException) -> None:
        if isinstance(error, HFClientError) and not error.partial_text:
            error.partial_text = self.assembly.text()
        # A cancellation must not be raised a second time, in a task that nobody cancelled.
        if isinstance(error, Exception):
            self._error = error
        await self.close()

    async def _conclude(self, routing: Routing, reply: Reply) -> Event | None:
        """Set the result, or ask again. Returns a chunk with any finish reasons that the server left out."""
        await reply.close()
        chat = self.assembly.build(routing.meta)
        chat.usage = total_usage(self._earlier_usage, chat.usage)
        verdict = Verdict(self._arguments, chat, self._doubt)
        try:
            self._result = verdict.result()
        except OutputInvalid as invalid:
            if not self._retries_left:
                raise
            turns = _correction(verdict.judged.message, invalid)
        else:
            closing = self.assembly.closing_chunk()
            return Event(closing) if closing else None
        self._request = dataclasses.replace(self._request, messages=[*(self._request.messages or ()), *turns])
        self._retries_left -= 1
        self._earlier_usage = chat.usage
        await self._start_over(routing)
        return None

    async def _start_over(self, routing: Routing) -> None:
        if self._reply is not None:
            await self._reply.close()
        self.assembly, self._doubt = ChunkAccumulator(self._request.n), None
        self._reply = await routing.run(self._request)


def _correction(wrong: Message, invalid: OutputInvalid) -> list[dict[str, Any]]:
    """Turns that show the model its answer and what is wrong with it.

    A bad tool call is shown as text, because servers refuse a history whose arguments do not parse.
    """
    calls = [f"{call.function.name}({call.function.arguments})" for call in wrong.tool_calls or ()]
    return [
        {"role": "assistant", "content": "\n".join(calls) or wrong.content or ""},
        {
            "role": "user",
            "content": f"That answer is not valid: {ConstraintViolation(invalid.errors)}. Correct it.",
        },
    ]
