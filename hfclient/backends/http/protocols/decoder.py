"""Turn one reply's payloads into strict events, and judge whether it was complete. No I/O."""

import dataclasses

from hfclient.backends.base import Event
from hfclient.backends.http.protocols.base import PreparedRequest, validate
from hfclient.backends.http.protocols.openai import read_chat
from hfclient.backends.http.protocols.repair import ChunkRepairer, is_abort, standard_reason
from hfclient.errors import PARTIAL_TEXT_HINT, ProtocolError, StreamInterrupted
from hfclient.structured.streaming.reasoning import ReasoningParser
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS
from hfclient.types.results import Meta, Token
from hfclient.types.wire import ChatCompletionChunk, ChunkChoice, Delta


class ChunkDecoder:
    """Reads, repairs, validates and filters the payloads of one reply."""

    def __init__(self, prepared: PreparedRequest, choices: int, meta: Meta, *, repair: bool) -> None:
        self._prepared = prepared
        self._choices = choices
        self._meta = meta
        self._repair = repair or prepared.native
        self._repairer = ChunkRepairer(prepared.model or "")
        self._filters = [[make() for make in prepared.filters] for _ in range(choices)]
        self._reasoning = {
            index: ReasoningParser() for index in range(choices) if repair and prepared.parses_reasoning
        }
        self._fast_path = prepared.reader is read_chat and choices == 1 and not prepared.filters
        self._misses = 0
        self._answered: set[int] = set()
        self._finished: set[int] = set()
        self._last: ChatCompletionChunk | None = None
        self.made_progress = False
        """Whether the last event brought any of the answer. Some servers send empty ones as keep-alives."""
        self.aborted: StreamInterrupted | None = None
        """Set when the server gave up. It is raised after the text that came with it is delivered."""

    @property
    def finished(self) -> bool:
        return len(self._finished) == self._choices

    def decode_fast(self, data: bytes) -> Event | None:
        """The fast path, for most events: text alone, in a chunk that is valid as it stands."""
        # `find`, because `in` is several times slower on bytes.
        if not (self._fast_path and self._answered) or self._reasoning or data.find(b'"error"') >= 0:
            return None
        if data.find(b"reasoning_content") >= 0 and data.find(b'"reasoning_content":null') < 0:
            return None
        try:
            chunk: ChatCompletionChunk = ChatCompletionChunk.__pydantic_validator__.validate_json(data)
            (choice,) = chunk.choices
        except ValueError:
            self._misses += 1
            self._fast_path = self._misses < 3  # this server's chunks all need mending
            return None
        delta = choice.delta
        text = delta.content
        if not text or choice.index or choice.finish_reason or choice.logprobs or chunk.usage:
            return None
        if delta.tool_calls is not None or delta.reasoning or delta.refusal:
            return None
        if extra := delta.__pydantic_extra__:
            if any(extra.values()):
                return None
            extra.clear()
        self._last = chunk
        return Event(chunk, None, None, text)

    def decode(self, payload: Json, *, whole: bool) -> Event:
        data, token = self._prepared.reader(payload, self._meta.headers, whole=whole, repair=self._repair)
        reasons = [choice.get("finish_reason") for choice in objects_in(data.get("choices"))]
        if self._repair:
            self._repairer.repair(data)
        for one in objects_in(data.get("choices")):
            if isinstance(delta := one.get("delta"), dict):
                for part in (delta, *objects_in(delta.get("tool_calls"))):
                    known = Delta.model_fields if part is delta else ("index", "id", "type", "function")
                    for key in [key for key in part if key not in known]:
                        if part[key] is None or key not in PROVIDER_FIELDS:
                            del part[key]
        chunk = self._last = validate(ChatCompletionChunk, data, repair=self._repair)
        if whole and len(chunk.choices) != self._choices:
            raise ProtocolError(
                f"choices: asked for {self._choices}, and the server sent {len(chunk.choices)}."
            )
        unknown_reason = None
        self.made_progress = any(reasons) or self._repairer.has_buffered_call or Event(chunk).has_content
        for choice, reason in zip(chunk.choices, reasons, strict=True):
            if not 0 <= choice.index < self._choices:
                raise ProtocolError(
                    f"choices.index: asked for {self._choices}, and got number {choice.index}."
                )
            delta = choice.delta
            if reason or delta.content or delta.tool_calls or delta.refusal:
                self._answered.add(choice.index)
            if reason:
                unknown_reason = self._finish(choice.index, reason) or unknown_reason
            if self._prepared.filters or self._reasoning:
                self._filter(choice, last=whole or bool(reason))
            if choice.index == 0:
                token = _token(token, choice)
        return Event(chunk, token, unknown_reason)

    def end(self, *, marked: bool) -> Event | None:
        """The input has ended, with `[DONE]` if `marked`. Returns any text that was still held back."""
        if self.finished:
            return None
        if not marked:
            raise StreamInterrupted(
                "The stream ended before the answer was complete, with neither a finish reason nor [DONE].",
                hint=PARTIAL_TEXT_HINT,
            )
        if self._repairer.has_buffered_call:
            return self.decode({"choices": [{"finish_reason": "stop"}]}, whole=False)
        if self._last is None or len(self._answered) < self._choices:
            raise StreamInterrupted("The server ended the reply without an answer. Check its logs.")
        unfinished = [index for index in range(self._choices) if index not in self._finished]
        choices = [ChunkChoice(index=index, delta=Delta(), finish_reason=None) for index in unfinished]
        for choice in choices:
            self._filter(choice, last=True)
        if not any(choice.delta.content or choice.delta.reasoning for choice in choices):
            return None
        return Event(self._last.model_copy(update={"choices": choices, "usage": None}))

    def _finish(self, index: int, reason: str) -> str | None:
        """Returns the reason if it is an unknown one."""
        self._finished.add(index)
        if index == 0:
            self._meta.raw_finish_reason = reason
        if standard_reason(reason) is not None:
            return None
        if is_abort(reason):
            self.aborted = StreamInterrupted(
                f"The server gave up on the answer, with finish_reason {reason[:100]!r}.",
                hint=PARTIAL_TEXT_HINT,
            )
            return None
        return reason[:100]

    def _filter(self, choice: ChunkChoice, *, last: bool) -> None:
        text = choice.delta.content or ""
        if parser := self._reasoning.get(choice.index):
            thought, text = parser.feed(text, last=last)
            if thought:
                choice.delta.reasoning = (choice.delta.reasoning or "") + thought
            if parser.is_done:
                del self._reasoning[choice.index]
        for step in self._filters[choice.index]:
            text = step.feed(text) + (step.flush() if last else "")
            if step.stopped and choice.finish_reason == "length":
                choice.finish_reason = "stop"
        if text or choice.delta.content:
            choice.delta.content = text


def _token(given: Token | None, choice: ChunkChoice) -> Token | None:
    text = choice.delta.content or ""
    if given is not None:
        return dataclasses.replace(given, text=text)
    entries = choice.logprobs.content if choice.logprobs else None
    return Token(None, text, entries[0].logprob) if entries and len(entries) == 1 and text else None
