"""Turn one reply's payloads into strict events, and judge whether it was complete. No I/O."""

import dataclasses

from hfclient.backends.base import Event
from hfclient.backends.http.protocols.base import FindingsReader, PreparedRequest, TextFilter, validate
from hfclient.backends.http.protocols.calls import CallTracker
from hfclient.backends.http.protocols.openai import read_chat
from hfclient.backends.http.protocols.repair import ChunkRepairer, is_abort, standard_reason
from hfclient.backends.http.protocols.surrogates import SurrogateJoiner
from hfclient.backends.http.protocols.unread import NOT_TEXT, UnreadFields
from hfclient.errors import PARTIAL_TEXT_HINT, ProtocolError, StreamInterrupted
from hfclient.structured.streaming.reasoning import ReasoningParser
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS, REASONING_SOURCE
from hfclient.types.results import Meta, Token
from hfclient.types.wire import ChatCompletionChunk, ChunkChoice, Delta

# With one of these, a chunk that has text still needs the general path.
_MEANINGFUL = NOT_TEXT | PROVIDER_FIELDS | {"finish_details", "native_finish_reason", "finishReason"}


@dataclasses.dataclass(slots=True)
class _ChoiceState:
    """What has come of one choice."""

    filters: list[TextFilter]
    parser: ReasoningParser | None
    """Until the text is known to be past any reasoning."""
    calls: CallTracker = dataclasses.field(default_factory=CallTracker)
    pieces: list[str] = dataclasses.field(default_factory=list)
    """The content as the server sent it."""
    has_answer: bool = False
    """A call, a refusal, or text other than white space."""
    has_reasoning: bool = False
    has_reasoning_tags: bool = False
    reason: str | None = None
    """In the server's words."""


class ChunkDecoder:
    """Reads, repairs, validates and filters the payloads of one reply."""

    def __init__(self, prepared: PreparedRequest, choices: int, meta: Meta, *, repair: bool) -> None:
        self._prepared = prepared
        self._meta = meta
        self._repair = repair or prepared.native
        self._choices = [
            _ChoiceState(
                [make() for make in prepared.filters],
                ReasoningParser() if repair and prepared.parses_reasoning else None,
            )
            for _ in range(choices)
        ]
        self._repairer = ChunkRepairer(prepared.model or "", [state.pieces for state in self._choices])
        self._surrogates = SurrogateJoiner()
        self._unread = UnreadFields()
        self._findings = prepared.findings() if prepared.findings else None
        self._may_be_fast = prepared.reader is read_chat and choices == 1 and not prepared.filters
        self._is_fast = False
        self._misses = 0
        self._skipped_any = False
        self._last: ChatCompletionChunk | None = None
        self.made_progress = False
        """Whether the last event brought any of the answer. Some servers send empty ones as keep-alives."""
        self.aborted: StreamInterrupted | None = None
        """Set when the server gave up. It is raised after the text that came with it is delivered."""

    @property
    def finished(self) -> bool:
        return all(state.reason for state in self._choices)

    def decode_fast(self, data: bytes) -> Event | None:
        """The fast path, for most events: text alone, in a chunk that is valid as it stands."""
        # `find`, because `in` is several times slower on bytes.
        if not self._is_fast or data.find(b'"error') >= 0:
            return None
        try:
            chunk: ChatCompletionChunk = ChatCompletionChunk.__pydantic_validator__.validate_json(data)
            (choice,) = chunk.choices
        except ValueError:
            self._misses += 1
            self._is_fast = self._may_be_fast = self._misses < 3  # this server's chunks all need mending
            return None
        delta = choice.delta
        text = delta.content
        if not text or choice.index or choice.finish_reason or choice.logprobs or chunk.usage:
            return None
        if delta.tool_calls is not None or delta.reasoning or delta.refusal:
            return None
        for extra in (delta.__pydantic_extra__, choice.__pydantic_extra__):
            if extra:
                for key, value in extra.items():
                    if value is not None and key in _MEANINGFUL:
                        return None
                extra.clear()
        self._choices[0].pieces.append(text)
        self._last = chunk
        return Event(chunk, None, None, text)

    def decode(self, payload: Json, *, whole: bool, has_surrogates: bool = False) -> Event | None:
        """`None` for an event that has neither choices nor usage."""
        if has_surrogates or self._surrogates.held:
            payload = self._surrogates.join(payload)
        data, token = self._prepared.reader(payload, self._meta.headers, whole=whole, repair=self._repair)
        if self._findings is not None:
            self._findings.take(data)
        lacks_choices = data.get("choices") is None
        chunk, reasons = self._validate(data, whole=whole)
        if lacks_choices and chunk.usage is None:
            self._skipped_any = True
            return None
        self._last = chunk
        if whole and len(chunk.choices) != len(self._choices):
            raise ProtocolError(
                f"choices: asked for {len(self._choices)}, and the server sent {len(chunk.choices)}."
            )
        event = Event(chunk)
        self.made_progress = any(reasons) or event.has_content
        for choice, reason in zip(chunk.choices, reasons, strict=True):
            if not 0 <= choice.index < len(self._choices):
                raise ProtocolError(
                    f"choices.index: asked for {len(self._choices)}, and got number {choice.index}."
                )
            if not self.made_progress:
                has_fields = any((choice.delta.model_extra or {}).values())
                self.made_progress = has_fields or self._repairer.has_wrapped_call(choice.index)
            self._record(choice)
            if self._findings is not None:
                self._read_findings(self._findings, event, choice, is_last=whole or bool(reason))
            if reason:
                event.unknown_finish_reason = self._finish(choice, reason) or event.unknown_finish_reason
            self._filter(choice, last=whole or bool(reason))
            if choice.index == 0:
                token = _token(token, choice)
        event.token, first = token, self._choices[0]
        is_mid_answer = first.has_answer and first.parser is None and first.reason is None
        self._is_fast = self._may_be_fast and is_mid_answer and not self._surrogates.held
        return event

    def end(self, *, marked: bool) -> Event | None:
        """The input has ended, with `[DONE]` if `marked`. Returns whatever was still held back."""
        if self.aborted is not None:
            return None
        if self._last is None and self._skipped_any:
            raise ProtocolError("No event of the reply has choices.", hint="Check the server's URL.")
        if not (marked or self.finished):
            raise StreamInterrupted(
                "The stream ended before the answer was complete, with neither a finish reason nor [DONE].",
                hint=PARTIAL_TEXT_HINT,
            )
        event = None if self.finished else self._flush()
        reasons = [standard_reason(state.reason or "") for state in self._choices]
        if "length" not in reasons:  # a token limit may well cut a character in two
            self._surrogates.check_complete()
        for index, (state, reason) in enumerate(zip(self._choices, reasons, strict=True)):
            is_explained = reason == "content_filter" or (reason == "length" and state.has_reasoning)
            if not (state.has_answer or is_explained):
                self._unread.check_empty_answer(index)
            if state.calls.has_blank_call:
                self._unread.check_empty_arguments(index)
            if state.reason is None:
                self._unread.check_missing_reason()
                if not (state.has_answer or state.pieces):
                    raise StreamInterrupted("The server ended the reply without an answer. Check its logs.")
        return event

    def _validate(self, data: Json, *, whole: bool) -> tuple[ChatCompletionChunk, list[str | None]]:
        """The chunk, and its finish reasons in the server's words."""
        if self._repair:
            self._repairer.repair(data, whole=whole)
        self._unread.remove_from(data)
        choices = objects_in(data.get("choices"))
        reasons = [choice.get("finish_reason") for choice in choices]
        for choice, reason in zip(choices, reasons, strict=True):
            if self._repair and isinstance(reason, str):
                choice["finish_reason"] = standard_reason(reason)
        return validate(ChatCompletionChunk, data, repair=self._repair), reasons

    def _record(self, choice: ChunkChoice) -> None:
        state, delta = self._choices[choice.index], choice.delta
        if delta.content:
            state.pieces.append(delta.content)
        state.has_reasoning |= bool(delta.reasoning)
        functions = [call.function for call in delta.tool_calls or () if call.function]
        if (delta.content or "").strip() or delta.refusal or any(f.name or f.arguments for f in functions):
            state.has_answer = True
            # Some servers say "stop" after each piece or call. Then it was not the end.
            if standard_reason(state.reason or "") in ("stop", "tool_calls"):
                state.reason = None

    def _read_findings(
        self, reader: FindingsReader, event: Event, choice: ChunkChoice, *, is_last: bool
    ) -> None:
        reader.add(choice)
        if is_last and (found := reader.finish(choice.index, "".join(self._choices[choice.index].pieces))):
            event.findings = (event.findings or {}) | {choice.index: found}

    def _finish(self, choice: ChunkChoice, reason: str) -> str | None:
        """Returns the reason if it is an unknown one."""
        if is_abort(reason):
            self.aborted = StreamInterrupted(
                f"The server gave up on the answer, with finish_reason {reason[:100]!r}.",
                hint=PARTIAL_TEXT_HINT,
            )
        state = self._choices[choice.index]
        if state.reason is not None:  # proxies add a "stop" of their own, so the first reason stands
            choice.finish_reason = None
            return None
        state.reason = reason
        if choice.index == 0:
            self._meta.raw_finish_reason = reason
        return None if standard_reason(reason) or is_abort(reason) else reason[:100]

    def _flush(self) -> Event | None:
        """What is held back of the choices that got no finish reason."""
        unfinished = [index for index, state in enumerate(self._choices) if state.reason is None]
        if any(map(self._repairer.has_wrapped_call, unfinished)):
            endings = [{"index": index, "finish_reason": "stop"} for index in unfinished]
            return self.decode({"choices": endings}, whole=False)
        choices = [ChunkChoice(index=index, delta=Delta(), finish_reason=None) for index in unfinished]
        for choice in choices:
            self._filter(choice, last=True)
        if self._last is None:
            return None
        event = Event(self._last.model_copy(update={"choices": choices, "usage": None}))
        return event if event.has_content else None

    def _filter(self, choice: ChunkChoice, *, last: bool) -> None:
        state, delta = self._choices[choice.index], choice.delta
        text = delta.content or ""
        if state.parser is not None:
            thought, text = state.parser.feed(text, last=last)
            if thought:
                delta.reasoning = (delta.reasoning or "") + thought
                state.has_reasoning = state.has_reasoning_tags = True
            if state.parser.is_done:
                state.parser = None
        for step in state.filters:
            text = step.feed(text) + (step.flush() if last else "")
            if step.stopped and choice.finish_reason == "length":
                choice.finish_reason = "stop"
        if text or delta.content:
            delta.content = text
        if delta.tool_calls or last:
            self._pass_calls(choice, last=last)

    def _pass_calls(self, choice: ChunkChoice, *, last: bool) -> None:
        state, delta = self._choices[choice.index], choice.delta
        calls = state.calls.feed(delta.tool_calls or []) + (state.calls.flush() if last else [])
        delta.tool_calls = calls or None
        # The reasoning goes back with the calls, in the form that it came in. The first call says which.
        if any(call.index == 0 and call.type for call in calls):
            if self._repairer.has_reasoning_parts(choice.index):
                setattr(delta, REASONING_SOURCE, "parts")
            elif state.has_reasoning_tags:
                setattr(delta, REASONING_SOURCE, "tags")


def _token(given: Token | None, choice: ChunkChoice) -> Token | None:
    text = choice.delta.content or ""
    if given is not None:
        return dataclasses.replace(given, text=text)
    entries = choice.logprobs.content if choice.logprobs else None
    return Token(None, text, entries[0].logprob) if entries and len(entries) == 1 and text else None
