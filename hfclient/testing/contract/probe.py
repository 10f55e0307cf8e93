"""Make the contract's requests through a client, but round its repairs, retries and fallbacks."""

from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anyio

from hfclient import errors
from hfclient.backends.http.transport.base import Transport
from hfclient.backends.runtimes import run_sync
from hfclient.client.base import BaseClient, get_handle
from hfclient.client.parameters import check_call
from hfclient.client.sync_client import Client
from hfclient.testing.contract.sighting import Sighting, payloads_of
from hfclient.testing.contract.tap import Tap
from hfclient.types.results import Status

Work = Callable[[], Coroutine[Any, Any, Sighting]]

_QUESTION = "What is the capital of France? Answer in one short sentence."
_NOT_NOW = (400, 429, 503)  # cold, rate-limited or busy; a 502 from an endpoint that is awake is a crash


class _NotRetried(errors.HFClientError):
    """A failure that an ordinary call would have hidden by trying again."""


class Probe:
    def __init__(self, client: BaseClient, max_tokens: int) -> None:
        self._client = client
        self.max_tokens = max_tokens
        self.is_remote = not get_handle(client).info.is_local
        self.sightings: list[Sighting] = []
        self._answers: dict[bool, Sighting] = {}

    async def answer(self, *, streamed: bool = False, **params: Any) -> Sighting:
        """The greedy answer to an easy question. Without `params` it is asked once, for every check."""
        if params:
            return await self.chat(_QUESTION, streamed=streamed, **params)
        if streamed not in self._answers:
            self._answers[streamed] = await self.chat(_QUESTION, streamed=streamed)
        return self._answers[streamed]

    async def chat(self, messages: Any, *, streamed: bool = False, **params: Any) -> Sighting:
        method = "chat_stream" if streamed else "chat"
        return await self.call(method, messages, {"temperature": 0, "max_tokens": self.max_tokens, **params})

    async def call(self, method: str, source: Any, params: Any, *, patient: bool = False) -> Sighting:
        """Cold starts and rate limits are waited out. Other failures are retried only if it is `patient`."""
        handle = get_handle(self._client).replace(fallbacks=()).with_settings(repair=True, resume=False)
        taps: list[Tap] = []

        def record(transport: Transport) -> Transport:
            taps.append(Tap(transport))
            return taps[0]

        backend = handle.backend.wrap_transport(record)
        tap = taps[0] if taps else None

        def observe(status: Status) -> None:
            if not patient and tap and tap.last and tap.last.status not in _NOT_NOW:
                raise _NotRetried(status.message.rpartition(" Trying again")[0])

        arguments = check_call(method, source, params.pop("response_format", None), params)
        call = handle.replace(backend=backend, observer=observe).call(arguments)
        seen = Sighting(arguments.request.stream)
        try:
            while event := await call.read():
                seen.payloads.append(event.chunk.to_dict())
            seen.result = await call.final()
        except errors.OutputError as error:  # an answer came, and it is for the checks to judge
            seen.result = error.result
        except errors.HFClientError as error:
            seen.error = error
        if tap is not None:
            seen.capture = tap.last
            seen.payloads = payloads_of(tap.last, streamed=seen.streamed) if tap.last else []
        elif seen.result is not None and method == "chat":
            seen.payloads = [seen.result.to_dict()]
        if seen.capture or seen.result is not None:
            self.sightings.append(seen)
        return seen

    async def together(self, works: Sequence[Work]) -> list[Sighting]:
        if isinstance(self._client, Client):
            with ThreadPoolExecutor(len(works)) as pool:
                return list(pool.map(lambda work: run_sync(work()), works))
        done: dict[int, Sighting] = {}

        async def run(index: int) -> None:
            done[index] = await works[index]()

        async with anyio.create_task_group() as tasks:
            for index in range(len(works)):
                tasks.start_soon(run, index)
        return [done[index] for index in range(len(works))]

    def redact(self, text: str) -> str:
        """Without the client's key, which a server may have put anywhere."""
        capture = next((seen.capture for seen in self.sightings if seen.capture), None)
        return capture.redact(text) if capture else text
