"""Gives each forked child a chain of its own: connections, threads, detection and the cold-start gate."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from hfclient.backends.base import Backend, BackendInfo, BackendReply, CallContext, Event, Runtime
from hfclient.errors import UsageError
from hfclient.forks import PerProcess, after_fork, current_process, inherited_error, keep_forever
from hfclient.types.request import Request
from hfclient.types.results import Meta, ServerInfo

if TYPE_CHECKING:
    from hfclient.backends.http.transport.transports import Transport


class PerProcessBackend(Backend):
    """Passes everything to the chain that `build` made in this process."""

    def __init__(
        self,
        build: Callable[[str | None], Backend],
        model: str | None,
        original: PerProcessBackend | None = None,
    ) -> None:
        """`build` makes the chain for a model. A variant of `original` is closed when that is."""
        self._build = build
        self._model = model
        self._chains = PerProcess(dict[str | None, Backend])
        self._original = original
        self._source: PerProcessBackend | None = None
        """Whose chains it borrows, if it differs only in its model."""
        self._closed = False
        self._info = original.info if original and original._model == model else self._chain(model).info

    @property
    def info(self) -> BackendInfo:
        return self._info

    async def ready(self, context: CallContext) -> ServerInfo:
        return await self._chain(self._model).ready(context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        reply = await self._chain(self._model).run(request, context)
        # Any other reply is read at once by its caller, whose thread or task a child does not have.
        return _ProcessBoundReply(reply) if request.stream else reply

    async def close(self, runtime: Runtime) -> None:
        self._closed = True
        if chains := self._chains.peek():
            await next(iter(chains.values())).close(runtime)  # all models share what there is to close
        if self._original is not None:
            await self._original.close(runtime)

    async def warm_up(self, context: CallContext) -> None:
        await self._chain(self._model).warm_up(context)

    def with_model(self, model: str | None) -> Backend:
        source = self._source or self
        other = PerProcessBackend(source._chain, model, source)
        other._source = source
        return other

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Backend:
        return PerProcessBackend(
            lambda model: self._chain(model).wrap_attempts(wrap, whole=whole), self._model, self
        )

    def wrap_transport(self, wrap: Callable[[Transport], Transport]) -> Backend:
        return PerProcessBackend(lambda model: self._chain(model).wrap_transport(wrap), self._model, self)

    def _chain(self, model: str | None) -> Backend:
        if self._closed:
            raise UsageError("This client is closed.", code="client_closed", hint="Make a new one.")
        chains = self._chains.get()
        return chains.get(model) or chains.setdefault(model, self._build(model))


class _ProcessBoundReply:
    """A stream that only the process that opened it can read or close."""

    def __init__(self, reply: BackendReply) -> None:
        self._reply = reply
        self._process = current_process()
        self.read = reply.read  # a fork replaces it, so that a token costs no check
        after_fork(self, _ProcessBoundReply._disown)

    @property
    def meta(self) -> Meta:
        return self._reply.meta

    async def close(self) -> None:
        if self._process is current_process():
            await self._reply.close()

    def _disown(self) -> None:
        keep_forever(self._reply)
        self.read = _refuse_read


async def _refuse_read() -> Event | None:
    raise inherited_error("This stream", "Read it there, or make the call again here.")
