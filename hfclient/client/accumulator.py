"""Accumulate chunks into a whole answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hfclient.types.evidence import Findings
from hfclient.types.provider_fields import FieldAccumulator
from hfclient.types.results import ChatCompletion, Meta
from hfclient.types.wire import (
    ChatChoice,
    ChatCompletionChunk,
    ChunkChoice,
    Delta,
    Envelope,
    FinishReason,
    Function,
    Logprobs,
    Message,
    TokenLogprob,
    ToolCall,
    Usage,
)


@dataclass(slots=True)
class _PartialToolCall:
    """A tool call's deltas so far."""

    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    provider_fields: FieldAccumulator = field(default_factory=FieldAccumulator)


@dataclass(slots=True)
class _PartialChoice:
    """A choice's deltas so far."""

    content: list[str] = field(default_factory=list)
    length: int = 0
    reasoning: list[str] = field(default_factory=list)
    refusal: list[str] = field(default_factory=list)
    calls: dict[int, _PartialToolCall] = field(default_factory=dict)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    provider_fields: FieldAccumulator = field(default_factory=FieldAccumulator)

    def add(self, choice: ChunkChoice) -> None:
        delta = choice.delta
        if delta.content:
            self.content.append(delta.content)
            self.length += len(delta.content)
        if delta.reasoning:
            self.reasoning.append(delta.reasoning)
        if delta.refusal:
            self.refusal.append(delta.refusal)
        if delta.model_extra:
            self.provider_fields.add(delta.model_extra)
        for part in delta.tool_calls or ():
            call = self.calls.setdefault(part.index, _PartialToolCall())
            call.id = call.id or part.id or ""
            if part.model_extra:
                call.provider_fields.add(part.model_extra)
            if part.function:
                call.name = call.name or part.function.name or ""
                call.arguments.append(part.function.arguments or "")
        if choice.logprobs:
            self.logprobs += choice.logprobs.content or ()
        # A backend gives a second reason only where the answer went on after the first.
        self.finish_reason = choice.finish_reason or self.finish_reason

    @property
    def reason(self) -> FinishReason:
        """Some servers omit the reason on a complete reply, and TGI says "stop" after a tool call."""
        if self.finish_reason in (None, "stop"):
            return "tool_calls" if self.calls else "stop"
        return self.finish_reason

    def build(self, index: int) -> ChatChoice:
        message = Message(
            role="assistant",
            content="".join(self.content) or (None if self.calls or self.refusal else ""),
            refusal="".join(self.refusal) or None,
            reasoning="".join(self.reasoning) or None,
            **(self.provider_fields.build() if self.calls else {}),
        )
        if self.calls:
            # A filter may have cut a call before its arguments, and it must not run with its defaults.
            no_arguments = "" if self.reason == "content_filter" else "{}"
            message.tool_calls = [
                ToolCall(
                    id=call.id or f"call_{number}",
                    type="function",
                    function=Function(name=call.name, arguments="".join(call.arguments) or no_arguments),
                    **call.provider_fields.build(),
                )
                for number, call in sorted(self.calls.items())
            ]
        logprobs = Logprobs(content=self.logprobs, refusal=None) if self.logprobs else None
        return ChatChoice(index=index, message=message, finish_reason=self.reason, logprobs=logprobs)


class ChunkAccumulator:
    """Joins the chunks of one reply into a `ChatCompletion`."""

    def __init__(self, choices: int) -> None:
        self._choices = [_PartialChoice() for _ in range(choices)]
        self._envelope = Envelope(id="", created=0, model="")
        self._lacks_model = True
        self.usage: Usage | None = None
        self.findings: dict[int, Findings] = {}

    def add(self, chunk: ChatCompletionChunk) -> None:
        if self._lacks_model:
            self._envelope, self._lacks_model = chunk, not chunk.model
        # Servers that report usage more than once send running totals, or zeros.
        if chunk.usage is not None and (chunk.usage.total_tokens or self.usage is None):
            self.usage = chunk.usage
        for choice in chunk.choices:
            self._choices[choice.index].add(choice)

    def add_text(self, text: str) -> None:
        choice = self._choices[0]
        choice.content.append(text)
        choice.length += len(text)

    @property
    def length(self) -> int:
        return self._choices[0].length

    def text(self) -> str:
        """The first choice's text so far."""
        return "".join(self._choices[0].content)

    def closing_chunk(self) -> ChatCompletionChunk | None:
        """The finish reasons that the server left out of a complete answer."""
        choices = [
            ChunkChoice(index=index, delta=Delta(), finish_reason=choice.reason)
            for index, choice in enumerate(self._choices)
            if choice.finish_reason is None
        ]
        if not choices:
            return None
        return ChatCompletionChunk(object="chat.completion.chunk", choices=choices, **self._header())

    def build(self, meta: Meta) -> ChatCompletion[Any]:
        choices = [choice.build(index) for index, choice in enumerate(self._choices)]
        result: ChatCompletion[Any] = ChatCompletion(
            object="chat.completion", choices=choices, **self._header()
        )
        result.usage = self.usage
        result._meta = meta
        attach_findings(result, self.findings)
        return result

    def _header(self) -> dict[str, Any]:
        return self._envelope.model_dump(include=set(Envelope.model_fields))


def attach_findings(chat: ChatCompletion[Any], findings: Mapping[int, Findings]) -> None:
    for choice in chat.choices:
        if choice.index in findings:
            choice._evidence = findings[choice.index]
    chat.meta.closed = list(dict.fromkeys(pointer for one in findings.values() for pointer in one.closed))


def total_usage(first: Usage | None, second: Usage | None) -> Usage | None:
    if first is None or second is None:
        return first or second
    return Usage.model_validate(_sum(first.to_dict(), second.to_dict()))


def _sum(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if isinstance(first, dict):
        return {key: _sum(first.get(key), second.get(key)) for key in first | second}
    return first + second
