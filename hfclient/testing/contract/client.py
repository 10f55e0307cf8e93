"""Send the checks' requests through a user's client, bypassing its repairs, retries and fallbacks."""

import dataclasses
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import anyio
import httpx

from hfclient import errors
from hfclient.backends.base import AnswerRejected, Backend, BackendReply, CallContext, WrapperBackend
from hfclient.backends.http.transport.transports import ResponseBody, Transport
from hfclient.backends.runtimes import run_sync
from hfclient.client.call import Call
from hfclient.client.handle import ClientHandle
from hfclient.client.parameters import check_call
from hfclient.testing.contract.observation import CheckUnsupported, HttpRecording, Observation
from hfclient.types.request import Request
from hfclient.types.wire import FinishReason

_PendingCall = Callable[[], Coroutine[Any, Any, Observation]]

_QUESTION = "What is the capital of France? Answer in one short sentence."
_WAIT_STATUSES = (400, 429, 503)  # cold, rate-limited or busy; a 502 from a warm endpoint is a crash
_MAX_STALE_CONNECTIONS = 20  # as many as an httpx client keeps alive by default


class RecordingTransport:
    """Records the last request of one call, and keeps stale connections from being blamed on the server.

    A server may close a kept-alive connection just as it is reused, which looks the same as a dropped
    request. So these requests leave no connection in the pool, and one that fails on a connection left there
    by others is sent again. A failure on a new connection stands.
    """

    def __init__(self, *, is_async: bool) -> None:
        self._is_async = is_async
        self.last: HttpRecording | None = None

    def wrap(self, inner: Transport) -> Transport:
        self._inner, self.build, self.close = inner, inner.build, inner.close
        return self

    async def send(self, request: httpx.Request, seconds: float) -> ResponseBody:
        await self.release()
        self.last = recording = HttpRecording(request)
        try:
            return recording.wrap(await self._send_past_stale_connections(request, seconds), seconds)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            self.last = None  # the server never saw it
            raise

    async def release(self) -> None:
        if self.last is not None:
            await self.last.release()

    async def _send_past_stale_connections(self, request: httpx.Request, seconds: float) -> ResponseBody:
        steps: list[str] = []

        def trace(step: str, info: object) -> None:
            steps.append(step)

        async def async_trace(step: str, info: object) -> None:
            steps.append(step)

        request.headers["Connection"] = "close"
        request.extensions["trace"] = async_trace if self._is_async else trace
        for _ in range(_MAX_STALE_CONNECTIONS):
            try:
                return await self._inner.send(request, seconds)
            except (httpx.NetworkError, httpx.RemoteProtocolError):
                was_reused = steps[:1] == ["http11.send_request_headers.started"]  # with no step to connect
                if not was_reused:
                    raise
                steps.clear()
        return await self._inner.send(request, seconds)


class _AttemptFailed(Exception):
    """Carries an attempt's error past the retries, which would hide it."""


class _NoRetryBackend(WrapperBackend):
    """Ends a call at its first failure, unless the server asked it to wait or never saw the request."""

    def __init__(self, inner: Backend, transport: RecordingTransport) -> None:
        super().__init__(inner)
        self._transport = transport

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        try:
            return await self.inner.run(request, context)
        except AnswerRejected:  # not retried, and no refusal of the request
            raise
        except errors.HFClientError as error:
            if (last := self._transport.last) and last.status not in _WAIT_STATUSES:
                raise _AttemptFailed(error) from None
            raise


class ContractClient:
    """Makes calls for the checks, and keeps an `Observation` of each that reached the endpoint.

    A fault that the answer to a plain question has too says nothing about a feature. It is left to the checks
    of that answer, and `chat` and `complete` get past it.
    """

    def __init__(self, handle: ClientHandle, max_tokens: int, *, is_async: bool) -> None:
        self._handle = handle.replace(fallbacks=()).with_settings(repair=True, resume=False)
        self._is_async = is_async
        self._answers: dict[bool, Observation] = {}
        self.max_tokens = max_tokens
        self.is_local = handle.info.is_local
        self.observations: list[Observation] = []
        self.reported: set[tuple[str, str]] = set()
        """The keys of the departures that have failed a check."""
        self.skipped_a_stream = False
        """Set when `chat` made a call unstreamed, because no stream works."""

    async def plain_answer(self, *, streamed: bool = False) -> Observation:
        """The greedy answer to an easy question, with all its faults. The checks share it."""
        if streamed not in self._answers:
            self._answers[streamed] = await self.chat_once(_QUESTION, streamed=streamed)
        return self._answers[streamed]

    async def ask_question(self, *, streamed: bool = False, **params: Any) -> Observation:
        if params:
            return await self.chat(_QUESTION, streamed=streamed, **params)
        observed = await self.plain_answer(streamed=streamed)
        if await self._no_stream_works(observed):
            observed = await self.plain_answer()
        return await self._despite_format(observed)

    async def chat(self, messages: Any, *, streamed: bool = False, **params: Any) -> Observation:
        observed = await self.chat_once(messages, streamed=streamed, **params)
        if await self._no_stream_works(observed):
            observed = await self.chat_once(messages, streamed=False, **params)
        return await self._despite_format(observed)

    async def complete(self, prompt: str, **params: Any) -> Observation:
        observed = await self.call("text_generation", prompt, {"temperature": 0, **params})
        return await self._despite_format(observed)

    async def chat_once(self, messages: Any, *, streamed: bool, **params: Any) -> Observation:
        method = "chat_stream" if streamed else "chat"
        return await self.call(method, messages, {"temperature": 0, "max_tokens": self.max_tokens, **params})

    async def _no_stream_works(self, observed: Observation) -> bool:
        if not (observed.streamed and observed.recording and observed.error) or observed.is_unreadable:
            return False
        plain = await self.plain_answer(streamed=True)
        if plain.error is None or plain.is_unreadable:
            return False
        self.skipped_a_stream = True
        return True

    async def _despite_format(self, observed: Observation) -> Observation:
        if observed.is_unreadable and (await self.plain_answer(streamed=observed.streamed)).is_unreadable:
            return dataclasses.replace(observed, error=None)
        return observed

    async def call(self, method: str, source: Any, params: Any, *, retry: bool = False) -> Observation:
        """Cold starts and rate limits are waited out. Other failures are retried only under `retry`."""
        transport = RecordingTransport(is_async=self._is_async)
        handle = self._handle.replace(backend=self._handle.backend.wrap_transport(transport.wrap))
        if not retry:
            handle = handle.wrap_attempts(lambda inner: _NoRetryBackend(inner, transport))
        arguments = check_call(method, source, params.pop("response_format", None), params)
        observed = Observation(arguments.request.stream)
        try:
            await _observe(handle.call(arguments), observed)
            recording, ended = transport.last, False
            if recording and recording.status == 200 and _objects_to_format(observed, recording):
                ended = await recording.read_rest()
        finally:
            await transport.release()
        if not self.is_local:
            observed.recording = recording
            observed.payloads = recording.payloads(streamed=observed.streamed) if recording else []
            observed.is_unreadable = ended and bool(observed.choices) and not observed.has_error
        elif observed.result is not None and method == "chat":
            observed.payloads = [observed.result.to_dict()]
        if observed.recording or observed.result is not None:
            self.observations.append(observed)
        return observed

    async def gather(self, calls: Sequence[_PendingCall]) -> list[Observation]:
        """Make the calls concurrently."""
        if not self._is_async:
            with ThreadPoolExecutor(len(calls)) as pool:
                return list(pool.map(lambda call: run_sync(call()), calls))
        done: dict[int, Observation] = {}

        async def run(index: int) -> None:
            done[index] = await calls[index]()

        async with anyio.create_task_group() as tasks:
            for index in range(len(calls)):
                tasks.start_soon(run, index)
        return [done[index] for index in range(len(calls))]

    def out_of_tokens(self) -> CheckUnsupported:
        return CheckUnsupported(
            f"the model did not get to the end in {self.max_tokens} tokens; allow it more"
        )

    def redact(self, text: str) -> str:
        """Remove the client's key, which a server may have echoed anywhere."""
        recording = next((one.recording for one in self.observations if one.recording), None)
        return recording.redact(text) if recording else text


def _objects_to_format(observed: Observation, recording: HttpRecording) -> bool:
    if isinstance(observed.error, errors.StreamInterrupted):  # as it is for an unknown finish reason
        seen = Observation(observed.streamed, recording.payloads(streamed=observed.streamed))
        return any(reason not in get_args(FinishReason) for reason in seen.finish_reasons)
    return isinstance(observed.error, errors.ProtocolError)


async def _observe(call: Call, observed: Observation) -> None:
    try:
        while event := await call.read():
            observed.payloads.append(event.chunk.to_dict())
        observed.result = await call.final()
    except _AttemptFailed as failed:
        (observed.error,) = failed.args
    except errors.OutputError as error:  # the checks validate the answer themselves
        observed.result = error.result
        if isinstance(error.__cause__, AnswerRejected) and not error.__cause__.is_truncated:
            observed.error = error  # the server sent an error in its place
    except errors.HFClientError as error:
        observed.error = error
