"""What the sync and async clients share: their arguments, their copies and their pickles."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Unpack

from hfclient.backends.base import Backend, Runtime
from hfclient.backends.fallback import Route
from hfclient.backends.runtimes import AsyncRuntime
from hfclient.client.call import Call
from hfclient.client.defaults import check_defaults, with_defaults
from hfclient.client.environment import read_environment
from hfclient.client.handle import ClientHandle, load_tracing
from hfclient.client.keywords import check_keywords
from hfclient.client.parameters import check_flag, check_settings, only_one, split_call
from hfclient.client.target import Target, check_base_url
from hfclient.errors import UsageError
from hfclient.isolation import unless_costly
from hfclient.types.request import Params
from hfclient.types.results import ServerInfo, Status
from hfclient.types.settings import DialectName, LocalOptions, Options, Settings, check_range

if TYPE_CHECKING:
    import httpx

# A subclass's attributes, and the arguments of the client and then of each fallback.
_State = tuple[dict[str, Any], list[tuple[Target, Settings]]]
_REBUILT = ("_handle", "_owns_backend", "_targets")


class BaseClient:
    """Checks a client's arguments, and builds its chain of backends."""

    _runtime: ClassVar[Runtime]
    _handle: ClientHandle

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        # Python itself suggests the nearest keyword only from 3.13.
        if cls.__init__ is BaseClient.__init__:
            check_keywords(cls.__name__, keywords, ["model", *(cls.__init__.__kwdefaults__ or ())])
        return super().__new__(cls)

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        base_url: str | Sequence[str] | None = None,
        endpoint: str | None = None,
        resume_paused: bool = False,
        api_key: str | None = None,
        token: str | None = None,
        backend: Literal["remote", "local"] = "remote",
        dialect: DialectName | None = None,
        wait_for_model: bool = True,
        cold_start_timeout: float | None = 600,
        max_retries: int = 3,
        timeout: float | None = 300,
        deadline: float | None = None,
        repair: bool = True,
        resume: bool = False,
        fallbacks: Sequence[Self] = (),
        fallback_after: float | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        defaults: Mapping[str, Any] | None = None,
        instrument: bool = False,
        on_status: Callable[[Status], object] | None = None,
        headers: Mapping[str, str] | None = None,
        http_client: httpx.Client | httpx.AsyncClient | None = None,
        local: LocalOptions | None = None,
    ) -> None:
        """`model` is a model id, an endpoint's URL or, locally, a folder. Nothing is sent or loaded yet."""
        settings = check_settings(
            Settings(
                api_key=only_one(api_key=api_key, token=token),
                wait_for_model=wait_for_model,
                cold_start_timeout=cold_start_timeout,
                max_retries=max_retries,
                timeout=timeout,
                deadline=deadline,
                repair=repair,
                resume=resume,
                on_status=on_status,
                headers=headers,
                fallback_after=fallback_after,
                defaults=check_defaults(defaults),
                instrument=check_flag("instrument", instrument),
            )
        )
        if not isinstance(model, str | os.PathLike | None):
            raise UsageError(f"model must be a model id, a URL or a folder, not {type(model).__name__}.")
        name = None if model is None else os.fspath(model)
        if not isinstance(local, LocalOptions | None):
            raise UsageError("local must be a LocalOptions(...).")
        if not isinstance(fallbacks, Sequence) or not all(
            isinstance(other, BaseClient) and other._runtime is self._runtime for other in fallbacks
        ):
            raise UsageError(f"fallbacks must be a list of other {type(self).__name__} objects.")
        _check_has_fallback(settings, bool(fallbacks))
        if instrument:
            load_tracing()
        target = Target(
            backend,
            name,
            check_base_url(base_url),
            dialect,
            http_client,
            local,
            endpoint=endpoint,
            resume_paused=check_flag("resume_paused", resume_paused),
            requests_per_minute=_rate("requests_per_minute", requests_per_minute),
            tokens_per_minute=_rate("tokens_per_minute", tokens_per_minute),
        )
        routes: list[Route] = []
        self._targets = [target]
        for other in fallbacks:
            routes += other._handle.routes
            self._targets += other._targets
        self._handle = ClientHandle(self._build(target), settings, self._runtime, tuple(routes))
        self._owns_backend = True

    @classmethod
    def from_env(cls, **overrides: Any) -> Self:
        """A client from HFCLIENT_MODEL, HFCLIENT_BASE_URL, HFCLIENT_API_KEY and HFCLIENT_BACKEND.

        It takes any of the constructor's arguments, which win unless they are `None`.
        """
        arguments = read_environment(overrides)
        if all(arguments.get(name) is None for name in ("model", "base_url", "endpoint")):
            raise UsageError(
                "The environment names neither a model nor a server.",
                code="needs_model",
                hint="Set HFCLIENT_MODEL or HFCLIENT_BASE_URL.",
            )
        return cls(**arguments)

    def with_options(self, **settings: Unpack[Options]) -> Self:
        """A client with other settings that shares this one's connections, rate limits and local model.

        Its `headers` and `defaults` add to this one's. Closing it leaves this one open.
        """
        check_keywords("with_options", settings, Options.__annotations__)
        before = self._handle.settings
        changes: dict[str, Any] = {name: value for name, value in settings.items() if name != "model"}
        if "defaults" in changes:
            changes["defaults"] = check_defaults(changes["defaults"], before.defaults)
        changed = check_settings(dataclasses.replace(before, **changes))
        _check_has_fallback(changed, bool(self._handle.fallbacks))
        headers = {**(before.headers or {}), **(changed.headers or {})}
        other = copy.copy(self)
        other._handle = self._handle.replace(settings=dataclasses.replace(changed, headers=headers))
        other._owns_backend = False
        if "model" in settings:
            other._targets = [self._targets[0].with_model(settings["model"]), *self._targets[1:]]
            other._handle = other._handle.replace(backend=self._handle.backend.with_model(settings["model"]))
        return other

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._handle.info.name}>"

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A client of its own, with the same `http_client` and `on_status`."""
        other = memo[id(self)] = object.__new__(type(self))
        attributes, routes = self._state()
        other.__setstate__((copy.deepcopy(attributes, memo), routes))
        return other

    def __getstate__(self) -> _State:
        attributes, routes = self._state()
        for target, settings in routes:
            _check_picklable(target, settings)
        return attributes, routes

    def __setstate__(self, state: _State) -> None:
        attributes, routes = state
        vars(self).update(attributes)
        self._targets = [target for target, _ in routes]
        own, *fallbacks = (Route(self._build(target), settings) for target, settings in routes)
        self._handle = ClientHandle(own.backend, own.settings, self._runtime, tuple(fallbacks))
        self._owns_backend = True

    def _state(self) -> _State:
        attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        routes = []
        for target, (_, settings) in zip(self._targets, self._handle.routes, strict=True):
            headers = dict(settings.headers or {})  # not every mapping pickles
            routes.append((target, dataclasses.replace(settings, headers=headers)))
        return attributes, routes

    def _build(self, target: Target) -> Backend:
        return target.build(is_async=isinstance(self._runtime, AsyncRuntime))

    def _call(self, method: str, source: object, response_format: object, params: Params) -> Call:
        if defaults := self._handle.settings.defaults:
            response_format, params = with_defaults(defaults, method, response_format, params)
        finish = split_call(method, source, response_format, params)
        if not method.endswith("_stream"):
            return self._handle.call(finish)
        if not isinstance(self._runtime, AsyncRuntime):
            return self._handle.call(finish())
        # This is not awaited, so a mistake raises here unless finding it would hold up the event loop.
        return self._handle.call(unless_costly(finish) or finish)

    async def _ready(self) -> ServerInfo:
        return await self._handle.with_settings(wait_for_model=True).ready()

    async def _close(self) -> None:
        if self._owns_backend:
            await self._handle.backend.close(self._runtime)


def _rate(name: str, value: object) -> float | None:
    return None if value in (None, math.inf) else float(check_range(name, value))


def _check_has_fallback(settings: Settings, has_fallback: bool) -> None:
    if settings.fallback_after is not None and not has_fallback:
        raise UsageError(
            "fallback_after has no effect without a fallback.",
            code="needs_fallback",
            hint="Pass fallbacks=[...] too. To give up on a cold start, use cold_start_timeout=.",
        )


def _check_picklable(target: Target, settings: Settings) -> None:
    """pickle's own errors would name a lock or a lambda, and not the argument."""
    if target.http_client is not None:
        raise UsageError(
            "A client that has an http_client, or whose fallback has, cannot be pickled.",
            code="not_picklable",
            hint="Make the client in the other process, for example in the pool's initializer.",
        )
    if isinstance(settings.on_status, FunctionType) and "<" in settings.on_status.__qualname__:
        raise UsageError(
            "A client whose on_status is a lambda or a nested function cannot be pickled.",
            code="not_picklable",
            hint="Define the function at the top of a module, or leave on_status out, in fallbacks too.",
        )


def get_handle(client: BaseClient) -> ClientHandle:
    return client._handle


def set_handle(client: BaseClient, handle: ClientHandle) -> None:
    """Only for a client that has just been made, and is not yet shared."""
    client._handle = handle
