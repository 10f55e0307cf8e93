"""The one model that is served: whether it is ready, and its answers."""

import contextlib
import time
from collections.abc import AsyncIterator
from typing import Any, cast

import anyio
import anyio.lowlevel
import anyio.to_thread

from hfclient import errors
from hfclient.backends.base import Event
from hfclient.client.async_client import AsyncClient
from hfclient.client.base import get_handle
from hfclient.client.call import Call
from hfclient.client.parameters import Arguments, check_call
from hfclient.client.validation import validate_result
from hfclient.server.faults import Fault, Json, lasting_fault, loading, logger
from hfclient.server.fields import check_self_contained
from hfclient.types.request import Params
from hfclient.types.results import ChatCompletion, Status
from hfclient.types.wire import ChatChoice

_LONGEST_PAUSE = 30.0


class Model:
    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self._handle = get_handle(client)
        self._name: str | None = None
        self._trouble: Fault | None = None
        """Why the last try at loading failed, if waiting will not mend it."""
        self._waking: set[object] = set()
        """The requests that have found the model asleep, and are still waiting."""
        self.is_local = self._handle.info.is_local
        self.secret = self._handle.settings.api_key
        self.started = int(time.time())

    @property
    def name(self) -> str:
        """Raises until the model has been ready once."""
        if self._name is None:
            raise self._trouble.with_traceback(None) if self._trouble else loading()
        return self._name

    def check_ready(self) -> None:
        if self.name and self._waking:
            raise loading()

    @property
    def context_length(self) -> int | None:
        """Only a loaded local model tells."""
        return self._handle.info.context_length

    async def load(self) -> None:
        """Raises only what a restart with other options must mend. An upstream may yet recover."""
        pause = 1.0
        while self._name is None:
            try:
                info = await self._client.wait_until_ready()
                self._name = info.model or self._name or "default"
            except errors.HFClientError as error:
                is_slow = isinstance(error, errors.ModelLoading | errors.RequestTimeout)
                if isinstance(error, errors.UsageError) or (self.is_local and not is_slow):
                    raise
                self._trouble = lasting_fault(error)
                logger.warning("The model is not ready. %s", error)
                await anyio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        logger.info("%s is ready.", self._name)

    @contextlib.asynccontextmanager
    async def generate(
        self, method: str, source: object, constraint: object, params: Json
    ) -> AsyncIterator["Generation"]:
        """The client's method of this name. The block begins when the answer does, and leaving it cancels."""

        def check() -> Arguments:
            arguments = check_call(method, source, constraint, cast(Params, params))
            check_self_contained(arguments)
            return arguments

        def note(status: Status) -> None:
            if status.kind == "cold":
                self._waking.add(note)

        arguments = await anyio.to_thread.run_sync(check)  # a large schema takes a while
        call = self._handle.replace(observer=note).call(arguments)
        try:
            await call.open()
            self._waking.discard(note)
            generation = Generation(call, arguments)
            first = await generation.peek()
            # An upstream may answer requests although it failed the probe.
            self._name = self._name or (first and first.chunk.model) or "default"
            yield generation
        finally:
            self._waking.discard(note)
            await call.close()


class Generation:
    """One answer's events. When they end without an error, `answer` is set and is fit to be sent."""

    answer: ChatCompletion[Any]

    def __init__(self, call: Call, arguments: Arguments) -> None:
        self._call = call
        self._arguments = arguments
        self._ahead: list[Event | None] = []
        self.truncated = False
        """Whether a constrained answer ran out of tokens."""

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> Event:
        if self._ahead:
            event = self._ahead.pop()
        else:
            await anyio.lowlevel.checkpoint()  # with a backlog, neither reading nor sending lets others run
            event = await self._read()
        if event is None:
            raise StopAsyncIteration
        return event

    async def peek(self) -> Event | None:
        self._ahead.append(await self._read())
        return self._ahead[0]

    async def final(self) -> ChatCompletion[Any]:
        event = self._ahead.pop()
        while event is not None:
            event = await self._read()
        return self.answer

    async def _read(self) -> Event | None:
        try:
            if (event := await self._call.read()) is None:
                self.answer = self._call.accumulator.build((await self._call.final()).meta)
            return event
        except errors.OutputError as error:
            self.truncated = isinstance(error, errors.OutputTruncated)
            self.answer = self._call.accumulator.build(error.result.meta)
        # The client stops at the first choice at fault, and a later one may have no excuse.
        for choice in self.answer.choices:
            if not _explains_itself(choice):
                validate_result(self._arguments, self.answer.model_copy(update={"choices": [choice]}))
        return None


def _explains_itself(choice: ChatChoice) -> bool:
    """Whether OpenAI's format has a way to say why this is not what was asked. Its clients look for these."""
    return choice.finish_reason in ("length", "content_filter") or bool(choice.message.refusal)
