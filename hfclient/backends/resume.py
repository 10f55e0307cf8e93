"""Continue a plain-text stream that was cut, on a new request."""

import dataclasses
import math
import os.path

from hfclient import errors
from hfclient.backends.base import Backend, BackendReply, CallContext, Event, WrapperBackend
from hfclient.types.request import Request
from hfclient.types.wire import ChatCompletionChunk, ChunkChoice, Delta, FinishReason

_MIN_ECHO = 24
_QUICK_RESTART = 30.0  # seconds for which refused connections are waited out under wait_for_model=False


class ResumeBackend(WrapperBackend):
    """Under `resume=True`, continues a cut stream from the text that was delivered."""

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        reply = await self.inner.run(request, context)
        # A constraint would start again from its beginning, and so would a tool call.
        plain = request.constraint is None and request.n == 1 and "tools" not in request.params
        if context.settings.resume and request.stream and plain:
            return _ResumingReply(self.inner, reply, request, context)
        return reply


class _OverlapTrimmer:
    """Drops what a continuation says again of the text that was already delivered."""

    def __init__(self, delivered: str, *, may_echo: bool) -> None:
        # Servers trim a prefix's trailing blanks, so we send none, and the model writes them again.
        sent = delivered.rstrip()
        self._blanks = delivered[len(sent) :]
        # Some servers repeat a chat's prefix. A text that is short or periodic may repeat by itself.
        distinctive = len(sent) >= _MIN_ECHO and (sent + sent).find(sent, 1) == len(sent)
        self._echo = sent if may_echo and distinctive else ""
        self._held = ""

    def feed(self, text: str, *, last: bool) -> str:
        if self._echo:
            text, self._held = self._held + text, ""
            if len(text) < len(self._echo) and self._echo.startswith(text) and not last:
                self._held = text
                return ""
            text, self._echo = text.removeprefix(self._echo), ""
        repeated = len(os.path.commonprefix([text, self._blanks]))  # noqa: RUF071  # these are not paths
        self._blanks = self._blanks[repeated:] if repeated == len(text) else ""
        return text[repeated:]


class _ResumingReply:
    """Joins a reply and its continuations into one."""

    def __init__(self, backend: Backend, reply: BackendReply, request: Request, context: CallContext) -> None:
        self._backend = backend
        self._reply = reply
        self.meta = reply.meta
        self._request = request
        # A server that cut a stream and now refuses connections is restarting, which is a cold start.
        grace = math.inf if context.settings.wait_for_model else _QUICK_RESTART
        self._context = dataclasses.replace(
            context, connect_grace=grace, has_fallback=False, check_patience=None
        )
        self._pieces: list[str] = []
        self._tokens = 0
        """Servers send a token to a chunk, so this is a close lower bound."""
        self._resumable = True
        self._first: ChatCompletionChunk | None = None
        self._overlap: _OverlapTrimmer | None = None
        self._earlier_tokens = 0
        self._empty_resumes = 0
        self._finished = self._closed = False

    async def read(self) -> Event | None:
        while not self._finished:
            try:
                event = await self._reply.read()
            except (errors.StreamInterrupted, errors.ServerError) as cut:
                if (
                    self._closed
                    or not self._resumable
                    or self._first is None
                    or self._empty_resumes > self._context.settings.max_retries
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
        if chunk.usage and self._earlier_tokens:  # the server counted the earlier text as prompt
            moved = min(self._earlier_tokens, chunk.usage.prompt_tokens)
            chunk.usage.prompt_tokens -= moved
            chunk.usage.completion_tokens += moved
        for choice in chunk.choices:
            delta = choice.delta
            # Nothing can be continued from the middle of a thought or a call, nor once it has ended.
            self._resumable &= not (delta.reasoning or delta.tool_calls or choice.finish_reason)
            if self._overlap is not None:
                delta.role = event.only_text = None
                delta.content = self._overlap.feed(delta.content or "", last=bool(choice.finish_reason))
                event.token = event.token and dataclasses.replace(event.token, text=delta.content)
            if delta.content:
                self._pieces.append(delta.content)
                self._tokens += 1
                self._empty_resumes = 0
        return event

    async def _continue(self, cut: errors.HFClientError) -> None:
        await self._reply.close()
        self._empty_resumes += 1
        text = "".join(self._pieces)
        self._context.announce("passing", 0, f"The stream was cut after {len(text)} characters. Resuming it.")
        try:
            self._reply = await self._backend.run(
                _continuation(self._request, text.rstrip(), self._tokens), self._context
            )
        except errors.RequestTimeout:
            raise
        except errors.HFClientError as error:
            reason = f"{errors.summary(cut)} It could not be resumed: {errors.summary(error)}"
            raise errors.StreamInterrupted(reason, hint=error.hint or cut.hint) from error
        self.meta = self._reply.meta
        if self._closed:  # meanwhile, by another thread or task
            raise cut
        self._overlap = _OverlapTrimmer(text, may_echo=self._request.task == "chat")
        self._earlier_tokens = self._tokens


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
