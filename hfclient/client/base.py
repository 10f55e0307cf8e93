"""What the sync and async clients share: their arguments, and the choice of a backend."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Unpack

from hfclient.backends.base import Backend, Runtime
from hfclient.backends.fallback import Route
from hfclient.backends.runtimes import AsyncRuntime
from hfclient.client.call import Call
from hfclient.client.handle import ClientHandle
from hfclient.client.keywords import check_keywords
from hfclient.client.parameters import check_call, check_settings, only_one
from hfclient.errors import UsageError
from hfclient.types.request import Params
from hfclient.types.results import ServerInfo, Status
from hfclient.types.settings import DialectName, LocalOptions, Options, Settings

if TYPE_CHECKING:
    import httpx


class BaseClient:
    """Checks a client's arguments, and builds its chain of backends."""

    _runtime: ClassVar[Runtime]

    def __new__(cls, *args: Any, **keywords: Any) -> Self:
        # Python itself suggests the nearest keyword only from 3.13.
        if cls.__init__ is BaseClient.__init__:
            check_keywords(cls.__name__, keywords, ["model", *(cls.__init__.__kwdefaults__ or ())])
        return super().__new__(cls)

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        base_url: str | None = None,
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
            )
        )
        if not isinstance(model, str | os.PathLike | None):
            raise UsageError(f"model must be a model id, a URL or a folder, not {type(model).__name__}.")
        name = None if model is None else os.fspath(model)
        if not isinstance(local, LocalOptions | None):
            raise UsageError("local must be a LocalOptions(...).")
        if backend == "remote":
            if local not in (None, LocalOptions()):
                raise UsageError(
                    "local= has no effect on a server.",
                    code="needs_local",
                    hint='Pass backend="local" too, or drop it.',
                )
            chain = self._remote_backend(name, base_url, dialect, http_client)
        elif backend == "local":
            if not name or "://" in name or (base_url, dialect, http_client) != (None, None, None):
                raise UsageError(
                    'backend="local" takes a model id or folder, and no URL, dialect or http_client.'
                )
            from local_backend.backend import LocalBackend

            chain = LocalBackend(name, local or LocalOptions())
        else:
            raise UsageError(f'backend must be "remote" or "local", not {backend!r}.')
        self._owns_backend = True
        if not isinstance(fallbacks, Sequence) or not all(
            isinstance(other, BaseClient) and other._runtime is self._runtime for other in fallbacks
        ):
            raise UsageError(f"fallbacks must be a list of other {type(self).__name__} objects.")
        routes: list[Route] = []
        for other in map(get_handle, fallbacks):
            routes += [Route(other.backend, other.settings), *other.fallbacks]
        self._handle = ClientHandle(chain, settings, self._runtime, tuple(routes))

    def with_options(self, **settings: Unpack[Options]) -> Self:
        """A client with other settings that shares this one's connections and model.

        Its `headers` add to this one's. Closing it leaves this one open.
        """
        check_keywords("with_options", settings, Options.__annotations__)
        before = self._handle.settings
        changed = check_settings(dataclasses.replace(before, **settings))
        headers = {**(before.headers or {}), **(changed.headers or {})}
        other = copy.copy(self)
        other._handle = self._handle.replace(settings=dataclasses.replace(changed, headers=headers))
        other._owns_backend = False
        return other

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._handle.info.name}>"

    def _remote_backend(
        self, model: str | None, base_url: str | None, dialect: str | None, http_client: object
    ) -> Backend:
        # Imported only now: a program needs httpx or torch, and seldom both.
        from hfclient.backends.http.backend import HttpBackend
        from hfclient.backends.http.transport.transports import create_transport
        from hfclient.backends.http.urls import resolve_endpoint
        from hfclient.backends.resume import ResumeBackend
        from hfclient.backends.retry import RetryBackend

        transport = create_transport(http_client, is_async=isinstance(self._runtime, AsyncRuntime))
        http = HttpBackend(resolve_endpoint(model, base_url), dialect, transport)
        return ResumeBackend(RetryBackend(http, http.send_warmup))

    def _call(self, method: str, source: object, response_format: object, params: Params) -> Call:
        return self._handle.call(check_call(method, source, response_format, params))

    async def _ready(self) -> ServerInfo:
        return await self._handle.with_settings(wait_for_model=True).ready()

    async def _close(self) -> None:
        if self._owns_backend:
            await self._handle.backend.close(self._runtime)


def get_handle(client: BaseClient) -> ClientHandle:
    return client._handle


def set_handle(client: BaseClient, handle: ClientHandle) -> None:
    """Only for a client that has just been made, and is not yet shared."""
    client._handle = handle
