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
from hfclient.backends.base import Backend, BackendInfo, BackendReply, CallContext, Runtime
from hfclient.backends.cooldown import Health, WatchedReply, is_down, strikes_for
from hfclient.backends.retry import BUSY_STATUSES
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo

if TYPE_CHECKING:
    from hfclient.backends.http.transport.transports import Transport

_T = TypeVar("_T")
_Step = Callable[[Backend, CallContext], Awaitable[_T]]

_BUSY, _LACKS_MODEL, _COLD, _UNREACHABLE, _OTHER = range(5)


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
        return await self._probe(lambda replica, inner: replica.ready(inner), context)

    async def warm_up(self, context: CallContext) -> None:
        await self._probe(lambda replica, inner: replica.warm_up(inner), context)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        reply, health, release = await self._ask(lambda replica, inner: replica.run(request, inner), context)
        return _CountedReply(reply, health, context, release)

    async def close(self, runtime: Runtime) -> None:
        await next(iter(self._replicas.values())).close(runtime)  # they share one transport

    def wrap_attempts(self, wrap: Callable[[Backend], Backend], *, whole: bool = False) -> Backend:
        return wrap(self) if whole else self._map(lambda replica: replica.wrap_attempts(wrap))

    def wrap_transport(self, wrap: Callable[[Transport], Transport]) -> Backend:
        return self._map(lambda replica: replica.wrap_transport(wrap))

    def _map(self, change: Callable[[Backend], Backend]) -> Backend:
        other = copy.copy(self)
        other._replicas = {state: change(replica) for state, replica in self._replicas.items()}
        return other

    async def _probe(self, step: _Step[_T], context: CallContext) -> _T:
        result, health, release = await self._ask(step, context)
        health.record_success()
        release()
        return result

    async def _ask(self, step: _Step[_T], context: CallContext) -> tuple[_T, Health, Callable[[], None]]:
        """The result, its replica's health, and a function that ends the request's count there."""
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
                    state.health.record_failure(error, context, is_certain=is_absent)
                    failures[state] += 1
                    has_other = any(one.health.is_available(now()) for one in untried)
                    if not (is_absent or _is_turned_away(error)):
                        error._retry_elsewhere = has_other and strikes_for(error) > 0
                        raise
                    refusals.append(error)
                else:
                    return result, state.health, counted.pop_all().close
            best = min(refusals, key=_precedence)
            # Those that cool down are asked only if no live replica has spoken.
            if not (has_other or (untried and _precedence(best)[0] >= _COLD)) or context.closed.done():
                raise best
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
    return is_down(error) or (isinstance(error, errors.APIError) and error.status in BUSY_STATUSES)


def _precedence(error: errors.HFClientError) -> tuple[int, float]:
    """Which refusal stands for all: a live replica's before a dead one's, and then the shortest wait."""
    if isinstance(error, errors.RateLimited | errors.ServerError):
        return _BUSY, error.retry_after or 0.0
    if isinstance(error, errors.NotFound) and "model" in error.message.lower():  # and not a proxy's page
        return _LACKS_MODEL, 0.0
    if isinstance(error, errors.ModelLoading):
        return _COLD, error.retry_after or 0.0
    return _UNREACHABLE if isinstance(error, errors.ConnectionFailed) else _OTHER, 0.0


class _CountedReply(WatchedReply):
    """Keeps its replica busy until it is closed."""

    def __init__(
        self, inner: BackendReply, health: Health, context: CallContext, release: Callable[[], None]
    ) -> None:
        super().__init__(inner, health, context)
        self._release = release

    async def close(self) -> None:
        self._release()
        await super().close()
