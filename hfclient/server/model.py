"""The one model that is served: whether it is ready, and its answers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from hfclient import errors
from hfclient.backends.base import AnswerRejected, Event
from hfclient.backends.fallback import Route
from hfclient.backends.runtimes import offload
from hfclient.client.call import Call
from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import Arguments
from hfclient.client.validation import validate_result
from hfclient.limits import Limit
from hfclient.server.errors import PERMANENT_ERRORS, logger, model_loading, to_http_error
from hfclient.server.metrics import ServerMetrics
from hfclient.types.constraints import JsonSchema
from hfclient.types.results import ChatCompletion, Meta, Result, Status
from hfclient.types.wire import ChatChoice

# Each takes some 600 bytes until the answer ends. `max_tokens` is too loose a bound to refuse by in advance.
ANSWER_LOGPROBS = Limit(2_000_000, "log-probabilities", "Lower n, max_tokens or top_logprobs.")
CUT_ARGUMENTS = "{"
"""For a call that was cut before its arguments. Clients read none as `{}`, and run the tool's defaults."""

_T = TypeVar("_T")
_MAX_RETRY_DELAY = 30.0


class ServedModel:
    """Loads or wakes a client's model and its fallbacks, tracks their readiness, and starts generations."""

    def __init__(self, handle: ClientHandle, *, is_lazy: bool = False) -> None:
        """A lazy one counts as ready, and is loaded or woken by its first request, as a client's is."""
        self.handle = handle
        self._is_lazy = is_lazy
        self.defaults = handle.settings.defaults
        if "n" in self.defaults:
            raise errors.UsageError(
                "n cannot be a default of the server.", hint="Let each request ask for it."
            )
        self.created = int(time.time())
        self.metrics = ServerMetrics()
        self.observed_handle = handle.replace(observer=self.metrics.record_wait)
        self._name = handle.info.model if is_lazy else None
        self._fallback_name: str | None = None
        self._permanent_error: errors.HFClientError | None = None
        self._waiting_for_cold_start: set[Call] = set()

    @property
    def name(self) -> str:
        """Raises until the model, or a fallback, has been ready once."""
        if self._name is None and self._fallback_name is None and not self._is_lazy:
            raise to_http_error(self._permanent_error) if self._permanent_error else model_loading()
        return self._name or self.handle.info.model or self._fallback_name or "default"

    async def find_name(self) -> str:
        """As `name`, but a lazy model's server is asked for one that is not yet known."""
        if self._is_lazy and self._name is None:
            self._name = (await self.observed_handle.identify()).model
        return self.name

    async def name_in(self, meta: Meta) -> str:
        """For a reply that has only `meta` to tell which model gave it."""
        own, *others = (route.backend.info for route in self.handle.routes)
        for info in others:
            if meta.answered_by == info.name != own.name:
                return self._record_ready(info.model, is_fallback=True)
        if not (self._name or own.model):
            with contextlib.suppress(errors.HFClientError):  # the answer is good without it
                self._name = (await self.handle.identify()).model
        return self._record_ready(own.model, is_fallback=False)

    def check_ready(self) -> None:
        """Raises as `name` does, and also while a request waits for a cold start that it cannot leave."""
        can_leave = self._fallback_name is not None and self.handle.settings.fallback_after is not None
        if self.name and self._waiting_for_cold_start and not can_leave:
            raise model_loading()

    async def load(self) -> None:
        """Raises on bad options or a local model that cannot load. A failing upstream is retried."""
        if self._is_lazy:
            return
        try:
            async with asyncio.TaskGroup() as tasks:
                for position, route in enumerate(self.handle.routes):
                    tasks.create_task(self._load(route, is_fallback=position > 0))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _load(self, route: Route, *, is_fallback: bool) -> None:
        handle = self.handle.replace(backend=route.backend, settings=route.settings, fallbacks=())
        delay = 1.0
        while True:
            try:
                info = await handle.with_settings(wait_for_model=True).ready()
            except errors.HFClientError as error:
                is_slow = isinstance(error, errors.ModelLoading | errors.RequestTimeout)
                if isinstance(error, errors.UsageError) or (handle.info.is_local and not is_slow):
                    raise
                if not is_fallback:
                    self._permanent_error = error if isinstance(error, tuple(PERMANENT_ERRORS)) else None
                logger.warning("The %s is not ready. %s", "fallback" if is_fallback else "model", error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_RETRY_DELAY)
                if self._name is not None:  # the model serves, and requests will try the rest
                    return
            else:
                if info.model and not is_fallback:
                    self._name = info.model
                logger.info("%s is ready.", self._record_ready(info.model, is_fallback=is_fallback))
                return

    async def offload(self, work: Callable[[], _T]) -> _T:
        """For pure work whose cost the request controls."""
        return await offload(self.handle.runtime, work)

    @contextlib.asynccontextmanager
    async def generate(self, arguments: Arguments) -> AsyncIterator["GenerationStream"]:
        """Make the call. The block is entered at the first event; leaving cancels the call."""

        def on_status(status: Status) -> None:
            self.metrics.record_wait(status)
            if status.kind == "cold":
                self._waiting_for_cold_start.add(call)
            elif status.kind == "fallback":
                self._waiting_for_cold_start.discard(call)

        call, began = self.handle.replace(observer=on_status).call(arguments), time.monotonic()
        try:
            await call.open()
            self._waiting_for_cold_start.discard(call)
            if arguments.request.stream:
                self.metrics.first_token.observe(time.monotonic() - began)
            stream = GenerationStream(call, self)
            first = stream.first_event = await stream.read()
            # An upstream may answer requests although it failed the readiness probe.
            stream.model_name = self._record_ready(
                first.chunk.model if first else None, is_fallback=call.is_fallback
            )
            yield stream
        finally:
            self._waiting_for_cold_start.discard(call)
            self.metrics.record_usage(call.accumulator.usage)
            await call.close()

    def _record_ready(self, reported: str | None, *, is_fallback: bool) -> str:
        """Returns the name for that model's replies."""
        if is_fallback:
            self._fallback_name = self._fallback_name or reported or "default"
            return reported or "default"
        self._name = self._name or reported or "default"
        return self._name


def allows_parallel_calls(arguments: Arguments) -> bool:
    return arguments.request.params.get("parallel_tool_calls") is not False


def is_cut(choice: ChatChoice) -> bool:
    return choice.finish_reason in ("length", "content_filter")


def _mark_cut_calls(choice: ChatChoice) -> None:
    """No call of a cut or refused answer is validated, so none may pass for whole."""
    calls = choice.message.tool_calls or ()
    if calls and choice.message.refusal and not is_cut(choice):
        choice.finish_reason = "content_filter"
    for call in calls if is_cut(choice) else ():
        if call.function.arguments in ("", "{}"):  # the client fills in `{}` for none
            call.function.arguments = CUT_ARGUMENTS


class GenerationStream:
    """One answer's events. When they end without an error, `result` holds the validated answer."""

    first_event: Event | None
    model_name: str
    result: ChatCompletion[Any]

    def __init__(self, call: Call, model: ServedModel) -> None:
        self._call = call
        self.is_json = isinstance(call.arguments.request.constraint, JsonSchema)
        self._model = model
        self._num_logprobs = 0
        self.truncated = False
        """Whether a constrained answer ran out of tokens."""

    async def __aiter__(self) -> AsyncIterator[Event]:
        event = self.first_event
        while event is not None:
            yield event
            await asyncio.sleep(0)  # with a backlog, neither reading nor sending would suspend
            event = await self.read()

    async def final(self) -> ChatCompletion[Any]:
        async for _ in self:
            pass
        return self.result

    async def read(self) -> Event | None:
        try:
            if (event := await self._call.read()) is None:
                self.result = self._as_chat(await self._call.final())
            elif event.only_text is None:
                self._count_logprobs(event)
            return event
        except errors.OutputError as error:
            if isinstance(error.__cause__, AnswerRejected):  # by the upstream, whatever we would make of it
                raise
            self.truncated = isinstance(error, errors.OutputTruncated)
            self.result = self._build(error.result.meta)
        if not allows_parallel_calls(self._call.arguments):  # an upstream may not heed it
            for choice in self.result.choices:
                del (choice.message.tool_calls or [])[1:]
        await self._model.offload(self._validate_whole_choices)
        return None

    def stop_string(self, stops: list[str]) -> tuple[bool, str | None]:
        """Whether one of these is known to have ended the answer, and which, if that is known too."""
        logprobs = self.result.choices[0].logprobs
        entries = (logprobs and logprobs.content) or ()
        text = b"".join(bytes(entry.bytes or ()) for entry in entries).decode(errors="replace")
        if found := [stop for stop in stops if stop and stop in text]:
            return True, min(found, key=lambda stop: text.rfind(stop) + len(stop))
        is_reported = self.result.meta.raw_finish_reason == "stop_sequence"
        return is_reported, stops[0] if is_reported and len(stops) == 1 else None

    def _build(self, meta: Meta) -> ChatCompletion[Any]:
        chat = self._call.accumulator.build(meta)
        for choice in chat.choices:
            _mark_cut_calls(choice)
        return chat

    def _as_chat(self, validated: Result) -> ChatCompletion[Any]:
        chat = self._build(validated.meta)
        for choice in chat.choices:
            choice._evidence = validated.choices[choice.index]._evidence
        return chat

    def _count_logprobs(self, event: Event) -> None:
        for choice in event.chunk.choices:
            if choice.logprobs and choice.logprobs.content:
                self._num_logprobs += sum(1 + len(entry.top_logprobs) for entry in choice.logprobs.content)
                ANSWER_LOGPROBS.check(self._num_logprobs, "The answer")

    def _validate_whole_choices(self) -> None:
        """OpenAI's format can report a cut or refused choice, and its clients look for that.

        Any other invalid choice is an error, and the client has validated only up to the first that failed.
        """
        for choice in self.result.choices:
            if not (is_cut(choice) or choice.message.refusal):
                validate_result(self._call.arguments, self.result.model_copy(update={"choices": [choice]}))
