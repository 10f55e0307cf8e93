"""Run a chat for the Responses and Messages routes, whose answers are blocks that follow one another.

Clients run a tool as soon as its block ends. So the first call stays open until the answer has been
validated, and whatever came after its start is sent then. So is JSON that does not begin as JSON:
validation allows a Markdown fence round it, and clients do not.
"""

import itertools
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Literal

from starlette.types import ASGIApp

from hfclient.client.parameters import Arguments
from hfclient.server.apis.turns import pack_state
from hfclient.server.model import CUT_ARGUMENTS, GenerationStream, is_cut
from hfclient.server.openai_routes import findings
from hfclient.server.responses import EventStreamResponse, json_response
from hfclient.structured.streaming.json_text import extract_json
from hfclient.types.json import Json
from hfclient.types.wire import ChatChoice, Delta, ToolCall

_Generation = AbstractAsyncContextManager[GenerationStream]
_TextKind = Literal["reasoning", "content", "refusal"]
_TEXT_KINDS: tuple[_TextKind, ...] = ("reasoning", "content", "refusal")


@dataclass
class AnswerBlock:
    """A run of one kind of text, a tool call, or the provider's fields from `pack_state`."""

    kind: _TextKind | Literal["call", "state"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """Splits one answer into blocks. A subclass writes them as its API's events and body."""

    keeps_cut_calls = True
    """Whether the API can mark a single call as incomplete."""

    def __init__(self, stream: GenerationStream) -> None:
        self.stream = stream
        self.key = uuid.uuid4().hex
        self.blocks: list[AnswerBlock] = []
        self._sent = dict.fromkeys(_TEXT_KINDS, 0)
        self._first_call: AnswerBlock | None = None
        self._is_holding = self._holds_arguments = False

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, block: AnswerBlock, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, extras: Json) -> Iterator[Json]: ...

    @abstractmethod
    def body(self) -> Json:
        """The whole answer, after `finish`."""

    def feed(self, delta: Delta) -> Iterator[Json]:
        for kind in _TEXT_KINDS:
            if kind == "content" and self.stream.is_json and not self._sent[kind]:
                self._is_holding |= _is_wrapped(delta.content)
            if not self._is_holding:
                yield from self._write_text(kind, getattr(delta, kind))
        for part in delta.tool_calls or ():
            name, arguments = (part.function.name, part.function.arguments) if part.function else ("", "")
            if not self._is_holding and part.index == 0 and part.id and name:
                yield from self._start(AnswerBlock("call", len(self.blocks), part.id, name))
                self._first_call = self.blocks[-1]
            self._is_holding = True
            if self._first_call is not None and part.index == 0:
                self._holds_arguments |= not self._first_call.pieces and _is_wrapped(arguments)
                if not self._holds_arguments:
                    yield from self._write(arguments)

    def finish(self, choice: ChatChoice) -> Iterator[Json]:
        """All of the validated answer that `feed` has not written."""
        message, calls = choice.message, list(choice.message.tool_calls or ())
        was_cut = is_cut(choice)
        if self._first_call is not None:
            yield from self._finish_call(self._first_call, calls.pop(0), was_cut)
        for kind in _TEXT_KINDS:
            text = (getattr(message, kind) or "")[self._sent[kind] :]
            if kind == "content" and self.stream.is_json and not (self._sent[kind] or message.tool_calls):
                text = extract_json(text)
            yield from self._write_text(kind, text)
        for call in calls if self.keeps_cut_calls or not was_cut else ():
            yield from self._start(AnswerBlock("call", len(self.blocks), call.id, call.function.name))
            yield from self._finish_call(self.blocks[-1], call, was_cut)
        if not self.blocks:
            yield from self._start(AnswerBlock("content", 0))
        if not was_cut and (state := pack_state(message)):
            yield from self._start(AnswerBlock("state", len(self.blocks), pieces=[state]))
        self.blocks[-1].is_cut = was_cut
        yield from self.close(self.blocks[-1])

    def _finish_call(self, block: AnswerBlock, call: ToolCall, was_cut: bool) -> Iterator[Json]:
        block.is_cut = was_cut
        arguments = call.function.arguments
        yield from self._write(arguments[len(block.text) :] if block.pieces else extract_json(arguments))
        if was_cut and not block.text.strip():
            yield from self._write(CUT_ARGUMENTS)

    def _write_text(self, kind: _TextKind, text: str | None) -> Iterator[Json]:
        if text:
            if not self.blocks or self.blocks[-1].kind != kind:
                yield from self._start(AnswerBlock(kind, len(self.blocks)))
            self._sent[kind] += len(text)
            yield from self._write(text)

    def _write(self, text: str | None) -> Iterator[Json]:
        if text:
            self.blocks[-1].pieces.append(text)
            yield from self.add(self.blocks[-1], text)

    def _start(self, block: AnswerBlock) -> Iterator[Json]:
        if self.blocks:
            yield from self.close(self.blocks[-1])
        self.blocks.append(block)
        yield from self.open(block)


def _is_wrapped(first_piece: str | None) -> bool:
    return bool(first_piece and not first_piece.lstrip().startswith(("{", "[")))


async def respond(
    generation: _Generation, arguments: Arguments, new_writer: Callable[[GenerationStream], BlockWriter]
) -> ASGIApp:
    if arguments.request.stream:
        return EventStreamResponse(_events(generation, arguments, new_writer), names_events=True)
    async with generation as stream:
        choice = (await stream.final()).choices[0]
    writer = new_writer(stream)
    list(writer.finish(choice))
    body = writer.body() | findings(arguments, choice)
    return json_response(body, headers={"X-Request-Id": body["id"], "Request-Id": body["id"]})


async def _events(
    generation: _Generation, arguments: Arguments, new_writer: Callable[[GenerationStream], BlockWriter]
) -> AsyncGenerator[Json]:
    async with generation as stream:
        writer = new_writer(stream)
        for data in writer.begin():
            yield data
        async for event in stream:
            for delta in event.chunk.choices:
                for data in writer.feed(delta.delta):
                    yield data
    choice = stream.result.choices[0]
    for data in itertools.chain(writer.finish(choice), writer.end(findings(arguments, choice))):
        yield data
