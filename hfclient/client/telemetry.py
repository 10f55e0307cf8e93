"""OpenTelemetry spans and metrics, in the GenAI conventions.

The call's span lies above the seam, so that it covers validation. Each attempt's span comes from a wrapper.
Neither holds free text: servers quote prompts in their errors, and we quote answers in ours.
"""

from __future__ import annotations

import functools
import importlib.metadata
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry import metrics, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from hfclient.backends.base import (
    Backend,
    BackendInfo,
    BackendReply,
    CallContext,
    CallStats,
    Event,
    WrapperBackend,
    WrapperReply,
)
from hfclient.client.call import Call
from hfclient.client.parameters import Arguments
from hfclient.errors import APIError, HFClientError, OutputError
from hfclient.types.constraints import JsonSchema
from hfclient.types.request import Request
from hfclient.types.results import Meta, Result, Status
from hfclient.types.wire import Usage

if TYPE_CHECKING:
    from hfclient.client.handle import ClientHandle

_Attributes = dict[str, Any]

_OPERATIONS = {"chat": "chat", "completion": "text_completion", "embedding": "embeddings", "rerank": "rerank"}
# Not `stop`, which is the caller's text.
_SETTINGS = {
    **dict.fromkeys(("max_tokens", "seed", "top_k"), int),
    **dict.fromkeys(("temperature", "top_p", "frequency_penalty", "presence_penalty"), float),
}
_METRIC_ATTRIBUTES = (
    *("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "gen_ai.response.model"),
    *("server.address", "server.port", "error.type"),
)
# The conventions' buckets.
_SECONDS = [0.01 * 2**power for power in range(14)]
_TOKENS = [4**power for power in range(14)]


class _Instruments(NamedTuple):
    """What spans and measurements are made with."""

    tracer: trace.Tracer
    duration: metrics.Histogram
    first_chunk: metrics.Histogram
    tokens: metrics.Histogram


@functools.lru_cache(maxsize=1)
def _instruments(tracers: trace.TracerProvider, meters: metrics.MeterProvider) -> _Instruments:
    version = importlib.metadata.version("hfclient")
    meter = meters.get_meter("hfclient", version)

    def histogram(name: str, unit: str, description: str, buckets: list[Any]) -> metrics.Histogram:
        name = f"gen_ai.client.{name}"
        return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)

    return _Instruments(
        tracers.get_tracer("hfclient", version),
        histogram("operation.duration", "s", "A whole call, with its waits and retries.", _SECONDS),
        histogram(
            "operation.time_to_first_chunk", "s", "From a stream's start to its first token.", _SECONDS
        ),
        histogram("token.usage", "{token}", "The input and output tokens of a call.", _TOKENS),
    )


class TracedCall(Call):
    """A call with a span, which begins when the call is sent and ends with its result, error or closing."""

    def __init__(self, handle: ClientHandle, arguments: Arguments | Callable[[], Arguments]) -> None:
        self._trace = CallTrace(handle)
        super().__init__(self._trace.handle.chain(), self._trace.handle.new_context, arguments)

    async def read(self) -> Event | None:
        event = await super().read()
        if self._result is not None:
            self._end(self._result, None)
        return event

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            self._end(None, None)

    async def _send(self) -> None:
        self._trace.start(self._request)
        await super()._send()
        if self._request.stream:
            self._trace.record_first_chunk()  # a backend returns once the answer has begun

    async def _fail(self, error: BaseException) -> None:
        is_closed = isinstance(error, HFClientError) and error.code == "stream_closed"
        self._end(error.result if isinstance(error, OutputError) else None, None if is_closed else error)
        await super()._fail(error)

    def _end(self, result: Result | None, error: BaseException | None) -> None:
        if result is not None:
            self._trace.record_result(result)
        if self._context is not None:
            self._trace.end(self._context.stats, error=error)


class CallTrace:
    """The span and the measurements of one call, whatever its task. The call must go through `handle`."""

    def __init__(self, handle: ClientHandle) -> None:
        self._instruments = _instruments(trace.get_tracer_provider(), metrics.get_meter_provider())
        self._info = handle.info
        self._observer = handle.observer
        self._span: Span = trace.INVALID_SPAN
        self._attributes: _Attributes = {}
        self._began: float | None = None
        self._first_chunk: float | None = None
        traced = handle.wrap_attempts(lambda inner: _TracingBackend(inner, self._start_attempt))
        self.handle = traced.replace(observer=self._record_wait)

    def start(self, request: Request) -> None:
        """Only the first request starts it."""
        if self._attributes:
            return
        operation, model = _OPERATIONS[request.task], self._info.model
        self._attributes = {"gen_ai.operation.name": operation, **_of_backend(self._info)}
        self._attributes |= _of_request(request, model)
        self._began = time.monotonic()
        self._span = self._instruments.tracer.start_span(
            f"{operation} {model}" if model else operation,
            kind=_kind(self._info),
            attributes=self._attributes,
        )

    def record_first_chunk(self) -> None:
        if self._began is not None and self._first_chunk is None:
            self._first_chunk = time.monotonic() - self._began

    def record_result(self, result: Result) -> None:
        self.record_answer(result.model, result.meta, result.usage, generates=True)
        self._attributes["gen_ai.response.finish_reasons"] = [one.finish_reason for one in result.choices]
        if response_id := getattr(result, "id", None):
            self._attributes["gen_ai.response.id"] = response_id

    def record_answer(self, model: str, meta: Meta, usage: Usage | None, *, generates: bool) -> None:
        attributes: _Attributes = {
            "gen_ai.response.model": model or None,
            "hfclient.answered_by": meta.answered_by,
        }
        if usage is not None:
            prompt, answer = usage.prompt_tokens_details, usage.completion_tokens_details
            attributes |= {
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens if generates else None,
                "gen_ai.usage.cache_read.input_tokens": (prompt and prompt.cached_tokens) or None,
                "gen_ai.usage.reasoning.output_tokens": (answer and answer.reasoning_tokens) or None,
            }
        self._attributes |= {name: value for name, value in attributes.items() if value is not None}

    def end(self, stats: CallStats, *, error: BaseException | None = None) -> None:
        """May be repeated."""
        began, self._began = self._began, None
        if began is None:
            return
        attributes = self._attributes
        attributes |= {"hfclient.attempts": stats.attempts, "hfclient.waited": stats.waited}
        if self._first_chunk is not None:
            attributes["gen_ai.response.time_to_first_chunk"] = self._first_chunk
        if error is not None:
            attributes["error.type"] = type(error).__name__
        self._measure(time.monotonic() - began)
        self._span.set_attributes(attributes)
        _end_span(self._span, error)

    def _start_attempt(self, info: BackendInfo, context: CallContext) -> Span:
        """It has none of the operation's attributes, or tools would count the call and its tokens twice."""
        server = _of_backend(info)
        for name in ("server.address", "server.port"):
            self._attributes.pop(name, None)
        self._attributes |= server  # the metrics go to whoever was asked last
        number = context.stats.attempts + info.is_local  # the local backend counts once it has begun
        attributes = {name: value for name, value in server.items() if name.startswith("server.")}
        return self._instruments.tracer.start_span(
            "attempt",
            trace.set_span_in_context(self._span),
            _kind(info),
            {**attributes, "hfclient.backend": info.name, "hfclient.attempt": number},
        )

    def _record_wait(self, status: Status) -> None:
        facts = {"kind": status.kind, "attempt": status.attempt, "delay": float(status.delay)}
        self._span.add_event("hfclient.wait", {f"hfclient.wait.{name}": facts[name] for name in facts})
        if self._observer is not None:
            self._observer(status)

    def _measure(self, seconds: float) -> None:
        labels = {name: self._attributes[name] for name in _METRIC_ATTRIBUTES if name in self._attributes}
        context = trace.set_span_in_context(self._span)  # for exemplars
        self._instruments.duration.record(seconds, labels, context)
        labels = {name: value for name, value in labels.items() if name != "error.type"}
        if self._first_chunk is not None:
            self._instruments.first_chunk.record(self._first_chunk, labels, context)
        for kind in ("input", "output"):
            if (count := self._attributes.get(f"gen_ai.usage.{kind}_tokens")) is not None:
                self._instruments.tokens.record(count, {**labels, "gen_ai.token.type": kind}, context)


class _TracingBackend(WrapperBackend):
    """Gives each attempt a span, which is the current one for httpx's instrumentation to nest under."""

    def __init__(self, inner: Backend, start_span: Callable[[BackendInfo, CallContext], Span]) -> None:
        super().__init__(inner)
        self._start_span = start_span

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        span = self._start_span(self.inner.info, context)
        try:
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                return _TracedReply(await self.inner.run(request, context), span)
        except BaseException as error:
            _end_span(span, error)
            raise


class _TracedReply(WrapperReply):
    """Ends its attempt's span when it fails or is closed."""

    def __init__(self, inner: BackendReply, span: Span) -> None:
        super().__init__(inner)
        self._span = span

    async def read(self) -> Event | None:
        try:
            return await self.inner.read()
        except BaseException as error:
            _end_span(self._span, error)
            raise

    async def close(self) -> None:
        _end_span(self._span, None)
        await self.inner.close()


def _end_span(span: Span, error: BaseException | None) -> None:
    if not span.is_recording():  # it has ended, or is not sampled
        return
    if error is not None:
        code = error.code if isinstance(error, HFClientError) else None
        span.set_status(StatusCode.ERROR, code)
        span.set_attribute("error.type", type(error).__name__)
        if code is not None:
            span.set_attribute("hfclient.error.code", code)
        if isinstance(error, APIError) and error.status:
            span.set_attribute("http.response.status_code", error.status)
    span.end()


def _kind(info: BackendInfo) -> SpanKind:
    return SpanKind.INTERNAL if info.is_local else SpanKind.CLIENT


def _of_backend(info: BackendInfo) -> _Attributes:
    attributes: _Attributes = {"gen_ai.provider.name": info.provider}
    if info.address is not None:
        attributes["server.address"], attributes["server.port"] = info.address
    return attributes


def _of_request(request: Request, model: str | None) -> _Attributes:
    given = {name: kind(request.params[name]) for name, kind in _SETTINGS.items() if name in request.params}
    given |= {
        "model": model,
        "stream": request.stream or None,
        "choice.count": request.n if request.n > 1 else None,
    }
    attributes = {f"gen_ai.request.{name}": value for name, value in given.items() if value is not None}
    if request.dimensions is not None:
        attributes["gen_ai.embeddings.dimension.count"] = request.dimensions
    if request.constraint is not None:
        attributes["gen_ai.output.type"] = "json" if isinstance(request.constraint, JsonSchema) else "text"
    return attributes
