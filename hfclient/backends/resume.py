"""Continue a plain-text stream that was cut, on a new request."""

import dataclasses
import itertools
from collections.abc import Awaitable, Callable

from hfclient import errors
from hfclient.backends.base import CallContext, Event, Reply
from hfclient.types.request import Request
from hfclient.types.wire import ChatCompletionChunk, ChunkChoice, Delta, FinishReason

_SHORTEST_ECHO = 24


def can_resume(request: Request) -> bool:
    """A constraint would start again from its beginning, and so would a tool call."""
    return request.stream and request.constraint is None and request.n == 1 and "tools" not in request.params


class _Overlap:
    """Drops what a continuation says again of the text that was already delivered."""

    def __init__(self, delivered: str, *, may_echo: bool) -> None:
        # Servers trim a prefix's trailing blanks, so we send none, and the model writes them again.
        sent = delivered.rstrip()
        self._blanks = delivered[len(sent) :]
        # Some servers repeat a chat's prefix. A text that is short or periodic may repeat by itself.
        telling = len(sent) >= _SHORTEST_ECHO and (sent + sent).find(sent, 1) == len(sent)
        self._echo = sent if may_echo and telling else ""
        self._held = ""

    def feed(self, text: str, *, last: bool) -> str:
        if self._echo:
            text, self._held = self._held + text, ""
            if len(text) < len(self._echo) and self._echo.startswith(text) and not last:
                self._held = text
                return ""
            text, self._echo = text.removeprefix(self._echo), ""
        repeated = sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, text, self._blanks)))
        self._blanks = self._blanks[repeated:] if repeated == len(text) else ""
        return text[repeated:]


class ResumingReply:
    def __init__(
        self,
        reply: Reply,
        request: Request,
        budget: CallContext,
        reopen: Callable[[Request], Awaitable[Reply]],
    ) -> None:
        self._reply = reply
        self._request = request
        self._budget = budget
        self._reopen = reopen
        self._pieces: list[str] = []
        self._tokens = 0
        """Servers send a token to a chunk, so this is a close lower bound."""
        self._plain = True
        self._first: ChatCompletionChunk | None = None
        self._overlap: _Overlap | None = None
        self._carried = 0
        self._fruitless = 0
        self._finished = self._closed = False

    async def read(self) -> Event | None:
        while not self._finished:
            try:
                event = await self._reply.read()
            except (errors.StreamInterrupted, errors.ServerError) as cut:
                if (
                    self._closed
                    or not self._plain
                    or self._first is None
                    or self._fruitless > self._budget.settings.max_retries
                ):
                    raise
                if self._tokens >= self._request.params.get("max_tokens", self._tokens + 1):
                    self._finished = True
                    return self._last_event(Delta(), "length")
                await self._continue(cut)
            else:
                if event is not None:
                    return self._join(event)
                self._finished = True
                if self._overlap and (held := self._overlap.feed("", last=True)):
                    return self._last_event(Delta(content=held), None)
        return None

    async def close(self) -> None:
        self._closed = True
        await self._reply.close()

    def _last_event(self, delta: Delta, reason: FinishReason | None) -> Event:
        assert self._first is not None
        choice = ChunkChoice(index=0, delta=delta, finish_reason=reason)
        return Event(self._first.model_copy(update={"choices": [choice], "usage": None}))

    def _join(self, event: Event) -> Event:
        chunk = event.chunk
        self._first = self._first or chunk
        chunk.id = self._first.id
        if chunk.usage and self._carried:  # the server counted the earlier text as prompt
            moved = min(self._carried, chunk.usage.prompt_tokens)
            chunk.usage.prompt_tokens -= moved
            chunk.usage.completion_tokens += moved
        for choice in chunk.choices:
            delta = choice.delta
            # Nothing can be continued from the middle of a thought or a call, nor once it has ended.
            self._plain &= not (delta.reasoning or delta.tool_calls or choice.finish_reason)
            if self._overlap is not None:
                delta.role = event.only_text = None
                delta.content = self._overlap.feed(delta.content or "", last=bool(choice.finish_reason))
                event.token = event.token and dataclasses.replace(event.token, text=delta.content)
            if delta.content:
                self._pieces.append(delta.content)
                self._tokens += 1
                self._fruitless = 0
        return event

    async def _continue(self, cut: errors.HFClientError) -> None:
        await self._reply.close()
        self._fruitless += 1
        text = "".join(self._pieces)
        self._budget.announce("passing", 0, f"The stream was cut after {len(text)} characters. Resuming it.")
        try:
            self._reply = await self._reopen(_continuation(self._request, text.rstrip(), self._tokens))
        except errors.RequestTimeout:
            raise
        except errors.HFClientError as error:
            raise errors.StreamInterrupted(f"{cut} It could not be resumed: {error}") from error
        if self._closed:  # meanwhile, by another thread or task
            raise cut
        self._overlap, self._carried = _Overlap(text, may_echo=self._request.is_chat), self._tokens


def _continuation(request: Request, text: str, tokens: int) -> Request:
    params = dict(request.params)
    if "max_tokens" in params:
        params["max_tokens"] -= tokens
    if request.messages is None or not text:
        return dataclasses.replace(request, params=params, prompt=request.prompt + text)
    if request.messages[-1]["role"] == "assistant":
        raise errors.Unsupported("the conversation already ends with an assistant's turn.")
    messages = [*request.messages, {"role": "assistant", "content": text}]
    return dataclasses.replace(request, params=params, messages=messages, continues=True)
