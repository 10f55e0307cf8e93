"""Spread attempts over the replicas of one model: each goes to the least busy of the healthy ones."""

from __future__ import annotations

import contextlib
import copy
import itertools
import logging
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from hfclient import errors
from hfclient.backends.base import Backend, BackendInfo, BackendReply, CallContext, Runtime, WrapperReply
from hfclient.backends.cooldown import Health, is_down, strikes_for
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

if TYPE_CHECKING:
    from hfclient.backends.http.transport.transports import Transport

_T = TypeVar("_T")

# When every replica refuses, the error that gives most reason to wait is raised.
_MOST_HOPEFUL_FIRST = (errors.ModelLoading, errors.RateLimited, errors.ServerError, errors.ConnectionFailed)


@dataclass(eq=False)
class ReplicaState:
    """What all callers know of one replica."""

    health: Health = field(default_factory=Health)
    requests: set[object] = field(default_factory=set)
    """Those in flight, open streams included. A set, because a finalizer may end one at any moment."""
    last_turn: int = -1


class ReplicaBackend(Backend):
    """One attempt, which moves on to the next replica as long as each refuses it without generating."""

    def __init__(self, replicas: Sequence[Backend]) -> None:
        self._replicas = {ReplicaState(): replica for replica in replicas}
        self._lock = threading.Lock()
        self._turns = itertools.count()
        first = replicas[0].info
        others = f"{len(replicas) - 1} more replica{'s' if len(replicas) > 2 else ''}"
        self._info = first._replace(name=f"{first.name} and {others}", address=None)

    @property
    def info(self) -> BackendInfo:
        return self._info

    async def ready(self, context: CallContext) -> ServerInfo:
        info, release = await self._ask(lambda replica, inner: replica.ready(inner), context)
        release()
        return info

    async def warm_up(self, context: CallContext) -> None:
        _, release = await self._ask(lambda replica, inner: replica.warm_up(inner), context)
        release()

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        return _CountedReply(*await self._ask(lambda replica, inner: replica.run(request, inner), context))

    async def close(self, runtime: Runtime) -> None:
        await next(iter(self._replicas.values())).close(runtime)  # they share one transport

    def wrap_attempts(self, wrap: Callable[[Backend], Backend]) -> Backend:
        return self._map(lambda replica: replica.wrap_attempts(wrap))

    def wrap_transport(self, wrap: Callable[[Transport], Transport]) -> Backend:
        return self._map(lambda replica: replica.wrap_transport(wrap))

    def _map(self, change: Callable[[Backend], Backend]) -> Backend:
        other = copy.copy(self)
        other._replicas = {state: change(replica) for state, replica in self._replicas.items()}
        return other

    async def _ask(
        self, step: Callable[[Backend, CallContext], Awaitable[_T]], context: CallContext
    ) -> tuple[_T, Callable[[], None]]:
        """The result, and a function that ends the request's count on its replica."""
        context, now = context.without_hold(), context.stopwatch.now  # while one is held, another may wake
        failures = context.stats.failures = context.stats.failures or Counter()
        untried, refusals = list(self._replicas), []
        while True:
            with contextlib.ExitStack() as counted, contextlib.ExitStack() as trial:
                with self._lock:
                    state = min(untried, key=lambda one: _rank(one, failures, now()))
                    state.last_turn = next(self._turns)
                    state.requests.add(ticket := object())
                    counted.callback(state.requests.discard, ticket)
                    trial.enter_context(state.health.admit(now()))
                untried.remove(state)
                try:
                    result = await step(self._replicas[state], context)
                except errors.HFClientError as error:
                    is_absent = isinstance(error, errors.ModelLoading | errors.NotFound)
                    state.health.record_failure(error, now(), is_certain=is_absent)
                    failures[state] += 1
                    has_other = any(one.health.is_available(now()) for one in untried)
                    if not (is_absent or _is_turned_away(error)):
                        error._retry_elsewhere = has_other and strikes_for(error) > 0
                        raise
                    refusals.append(error)
                else:
                    state.health.record_success()
                    return result, counted.pop_all().close
            if not untried or context.closed.done():
                raise min(refusals, key=_hopelessness)
            if has_other:  # or else the retries announce how the whole round went
                self._announce(state, refusals[-1], context)
            context.stats.attempts += 1

    def _announce(self, state: ReplicaState, error: errors.HFClientError, context: CallContext) -> None:
        name, cause = self._replicas[state].info.name, errors.summary(error)
        message = f"{name} failed with {type(error).__name__}: {cause} Asking another replica."
        level = logging.INFO if isinstance(error, errors.ModelLoading) else logging.WARNING
        context.announce("passing", 0, message, level)


def _rank(state: ReplicaState, failures: Counter[object], now: float) -> tuple[bool, int, int, int]:
    """Healthy, then least failed for this call, then least busy, then longest unused."""
    return not state.health.is_available(now), failures[state], len(state.requests), state.last_turn


def _is_turned_away(error: errors.HFClientError) -> bool:
    """Whether nothing was generated, so that asking elsewhere need not spend a retry."""
    return is_down(error) or (isinstance(error, errors.APIError) and error.status in (429, 503, 529))


def _hopelessness(error: errors.HFClientError) -> int:
    ranks = (rank for rank, kind in enumerate(_MOST_HOPEFUL_FIRST) if isinstance(error, kind))
    return next(ranks, len(_MOST_HOPEFUL_FIRST))


class _CountedReply(WrapperReply):
    """Keeps its replica busy until it is closed."""

    def __init__(self, inner: BackendReply, release: Callable[[], None]) -> None:
        super().__init__(inner)
        self._release = release

    async def close(self) -> None:
        self._release()
        await self.inner.close()
