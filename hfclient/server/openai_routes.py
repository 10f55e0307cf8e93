"""OpenAI's routes.

Replies get an id, a time and a name of our own, since upstreams leave them empty or change them between
chunks. Finish reasons are sent last, once the answer has been validated.
"""

import itertools
import time
import uuid
from collections.abc import Iterator

import anyio.to_thread

from hfclient.client.accumulator import total_usage
from hfclient.server.faults import Fault, Json
from hfclient.server.fields import parse
from hfclient.server.model import Model
from hfclient.server.openai_requests import ChatRequest, CompletionRequest, OpenAIRequest
from hfclient.server.outlet import Outlet
from hfclient.types.wire import ChatChoice, ChunkChoice, Logprobs, ToolCallDelta, Usage


def models(model: Model) -> Json:
    # TGI names the model as its own owner, and clients tell from this that TGI's routes are here too.
    entry = {"id": model.name, "object": "model", "created": model.started, "owned_by": model.name}
    return {"object": "list", "data": [{**entry, "served_by": "hfclient"}]}


async def chat(body: bytes, model: Model, outlet: Outlet) -> None:
    asked = await anyio.to_thread.run_sync(parse, ChatRequest, body)
    messages = [turn.plain() for turn in asked.messages]
    most_calls = None if asked.parallel_tool_calls else 1
    if asked.stream:
        await _stream_chat(asked, messages, most_calls, model, outlet)
        return
    async with model.generate("chat", messages, asked.constraint(), asked.params()) as generation:
        answer = await generation.final()
    for message in (choice.message for choice in answer.choices):
        message.tool_calls = message.tool_calls and message.tool_calls[:most_calls]
    head = _head("chatcmpl", "chat.completion", model)
    await _send_whole(outlet, head, [choice.to_dict() for choice in answer.choices], answer.usage)


async def _stream_chat(
    asked: ChatRequest, messages: list[Json], most_calls: int | None, model: Model, outlet: Outlet
) -> None:
    async with model.generate("chat_stream", messages, asked.constraint(), asked.params()) as generation:
        head = _head("chatcmpl", "chat.completion.chunk", model)
        writers = [_DeltaWriter(index, most_calls) for index in range(asked.n or 1)]
        async for event in generation:
            for piece in event.chunk.choices:
                if written := writers[piece.index].write(piece):
                    await outlet.event({**head, "choices": [written]})
    for writer, choice in zip(writers, generation.answer.choices, strict=True):
        for written in writer.finish(choice):
            await outlet.event({**head, "choices": [written]})
    await _end_stream(outlet, head, asked, generation.answer.usage)


class _DeltaWriter:
    """One choice's deltas. Clients join whatever strings they get, so a role, id or name is sent once."""

    def __init__(self, index: int, most_calls: int | None) -> None:
        self._index = index
        self._most_calls = most_calls
        self._begun = False
        self._calls: dict[int, set[str]] = {}
        """What has been sent of each tool call."""

    def write(self, piece: ChunkChoice) -> Json | None:
        texts = {name: getattr(piece.delta, name) for name in ("content", "reasoning", "refusal")}
        calls = [call for part in piece.delta.tool_calls or () if (call := self._call(part))]
        delta = {name: value for name, value in {**texts, "tool_calls": calls}.items() if value}
        logprobs = piece.logprobs.to_dict() if piece.logprobs and piece.logprobs.content else None
        return self._choice(delta, logprobs) if delta or logprobs else None

    def finish(self, choice: ChatChoice) -> Iterator[Json]:
        if not self._begun:
            yield self._choice({"content": ""})
        for index, sent in self._calls.items():
            if "arguments" not in sent and choice.finish_reason != "length":
                yield self._choice({"tool_calls": [{"index": index, "function": {"arguments": "{}"}}]})
        yield self._choice({}) | {"finish_reason": choice.finish_reason}

    def _choice(self, delta: Json, logprobs: Json | None = None) -> Json:
        role = {} if self._begun else {"role": "assistant"}
        self._begun = True
        return {"index": self._index, "delta": role | delta, "logprobs": logprobs, "finish_reason": None}

    def _call(self, part: ToolCallDelta) -> Json | None:
        if self._most_calls is not None and part.index >= self._most_calls:
            return None
        call: Json = {"index": part.index}
        if part.index not in self._calls:
            call |= {"id": part.id or f"call_{part.index}", "type": "function"}
        sent = self._calls.setdefault(part.index, set())
        function = {"arguments": (part.function and part.function.arguments) or ""}
        if part.function and part.function.name and "name" not in sent:
            function["name"] = part.function.name
        sent.update(name for name, text in function.items() if text)
        return call | {"function": function}


async def completions(body: bytes, model: Model, outlet: Outlet) -> None:
    """Several prompts are answered in turn, as they share one place in the queue."""
    asked = await anyio.to_thread.run_sync(parse, CompletionRequest, body)
    echo = asked.echo or asked.return_full_text
    if echo and asked.logprobs is not None:
        raise Fault(400, "unsupported", "There are no logprobs for a prompt. Drop echo.", param="echo")
    method, count = "text_generation_stream" if asked.stream else "text_generation", asked.n or 1
    head: Json = {}
    usage: Usage | None = None
    choices: list[Json] = []
    for number, prompt in enumerate(asked.prompt):
        async with model.generate(method, prompt, asked.constraint(), asked.params()) as generation:
            head = head or _head("cmpl", "text_completion", model)
            writers = [_TextWriter(number * count + index, prompt, echo) for index in range(count)]
            if asked.stream:
                async for event in generation:
                    for piece in event.chunk.choices:
                        if piece.delta.content or piece.logprobs:
                            written = writers[piece.index].write(piece.delta.content, piece.logprobs)
                            await outlet.event({**head, "choices": [written]})
            answer = generation.answer if asked.stream else await generation.final()
        usage = total_usage(usage, answer.usage)
        for writer, choice in zip(writers, answer.choices, strict=True):
            rest = (None, None) if asked.stream else (choice.message.content, choice.logprobs)
            reason = choice.finish_reason if choice.finish_reason in ("length", "content_filter") else "stop"
            choices.append(writer.write(*rest) | {"finish_reason": reason})
    if not asked.stream:
        await _send_whole(outlet, head, choices, usage)
        return
    for ending in choices:
        await outlet.event({**head, "choices": [ending]})
    await _end_stream(outlet, head, asked, usage)


class _TextWriter:
    def __init__(self, index: int, prompt: str, echo: bool) -> None:
        self._index = index
        self._unsent = prompt if echo else ""
        self._offset = len(prompt)

    def write(self, text: str | None, logprobs: Logprobs | None) -> Json:
        text, self._unsent = self._unsent + (text or ""), ""
        return {"index": self._index, "text": text, "logprobs": self._legacy(logprobs), "finish_reason": None}

    def _legacy(self, logprobs: Logprobs | None) -> Json | None:
        if logprobs is None or not (entries := logprobs.content):
            return None
        lengths = [len(entry.token) for entry in entries]
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [{top.token: top.logprob for top in entry.top_logprobs} for entry in entries],
            "text_offset": offsets,
        }


def _head(prefix: str, kind: str, model: Model) -> Json:
    identity = f"{prefix}-{uuid.uuid4().hex}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": model.name}


async def _send_whole(outlet: Outlet, head: Json, choices: list[Json], usage: Usage | None) -> None:
    counted = {"usage": usage.to_dict()} if usage else {}
    await outlet.document({**head, "choices": choices, **counted}, headers={"X-Request-Id": head["id"]})


async def _end_stream(outlet: Outlet, head: Json, asked: OpenAIRequest, usage: Usage | None) -> None:
    if usage is not None and asked.stream_options.include_usage:
        await outlet.event({**head, "choices": [], "usage": usage.to_dict()})
    await outlet.event(b"[DONE]", last=True)
