"""Where a client's calls go, and the chain of backends that takes them there."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from hfclient.backends.base import Backend
from hfclient.backends.per_process import PerProcessBackend
from hfclient.errors import UsageError
from hfclient.forks import PerProcess
from hfclient.limits import abridge
from hfclient.types.results import unpickles_with_defaults
from hfclient.types.settings import LocalOptions


def check_base_url(given: Any) -> Any:
    """One URL as it is, and several as a tuple, which the caller cannot change later."""
    if isinstance(given, str | bytes) or not isinstance(given, Sequence | set | frozenset):
        return given
    if not given or None in given:
        raise UsageError(
            "base_url is an empty list, or holds None.", code="invalid_url", hint="List each replica's URL."
        )
    return tuple(given)


@unpickles_with_defaults
@dataclass(frozen=True, slots=True, repr=False)
class Target:
    """The arguments that choose a client's backend. A pickled client is rebuilt from them."""

    backend: str
    model: str | None
    base_url: str | tuple[str, ...] | None = None
    dialect: str | None = None
    http_client: object = None
    local: LocalOptions | None = None
    endpoint: str | None = None
    resume_paused: bool = False
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None

    def build(self, *, is_async: bool) -> Backend:
        if self.resume_paused and self.endpoint is None:
            raise UsageError(
                "Only an endpoint that is known by name can be resumed.",
                code="needs_endpoint",
                hint='Pass endpoint="namespace/name" too.',
            )
        if self.backend == "local":
            return self._local_chain()
        if self.backend != "remote":
            raise UsageError(f'backend must be "remote" or "local", not {self.backend!r}.')
        if self.local not in (None, LocalOptions()):
            raise UsageError(
                "local= has no effect on a server.",
                code="needs_local",
                hint='Pass backend="local" too, or drop it.',
            )
        return self._with_url_apart()._remote_chain(is_async)

    def with_model(self, model: object) -> Self:
        if not isinstance(model, str | None) or "://" in (model or ""):
            shown = "a URL" if isinstance(model, str) else abridge(model)
            raise UsageError(
                f"model must be a model id, not {shown}.", hint="Another server needs another client."
            )
        return dataclasses.replace(self._with_url_apart(), model=model)

    def _with_url_apart(self) -> Self:
        if self.model is None or "://" not in self.model:
            return self
        if self.base_url is not None:
            raise UsageError("Both model and base_url are URLs.", hint="Pass the URL once.")
        return dataclasses.replace(self, model=None, base_url=self.model)

    def _local_chain(self) -> Backend:
        server_arguments = (self.base_url, self.dialect, self.http_client, self.endpoint)
        if not self.model or "://" in self.model or any(one is not None for one in server_arguments):
            raise UsageError(
                'backend="local" takes a model id or folder, and no URL, endpoint, dialect or http_client.'
            )
        from hfclient.backends.rate_limit import RateLimitBackend, RateLimiter
        from hfclient.backends.waking import WakingBackend
        from local_backend.backend import LocalBackend

        backend: Backend = LocalBackend(self.model, self.local or LocalOptions())
        if self.requests_per_minute or self.tokens_per_minute:
            backend = RateLimitBackend(backend, RateLimiter(self.requests_per_minute, self.tokens_per_minute))
        return WakingBackend(backend)

    def _remote_chain(self, is_async: bool) -> Backend:
        # Imported only now: a program needs httpx or torch, and seldom both.
        from hfclient.client.chain import ChainBuilder

        builders = PerProcess(lambda: ChainBuilder(self, is_async=is_async))
        return PerProcessBackend(lambda model: builders.get().build(model), self.model)
