"""Where a client's calls go, and the chain of backends that takes them there."""

from dataclasses import dataclass

from hfclient.backends.base import Backend
from hfclient.backends.per_process import PerProcessBackend
from hfclient.errors import UsageError
from hfclient.types.results import unpickles_with_defaults
from hfclient.types.settings import LocalOptions


@unpickles_with_defaults
@dataclass(frozen=True, slots=True, repr=False)
class Target:
    """The arguments that choose a client's backend. A pickled client is rebuilt from them."""

    backend: str
    model: str | None
    base_url: str | None = None
    dialect: str | None = None
    http_client: object = None
    local: LocalOptions | None = None

    def build(self, *, is_async: bool) -> Backend:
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
        return self._remote_chain(is_async)

    def _local_chain(self) -> Backend:
        server_arguments = (self.base_url, self.dialect, self.http_client)
        if not self.model or "://" in self.model or server_arguments != (None, None, None):
            raise UsageError(
                'backend="local" takes a model id or folder, and no URL, dialect or http_client.'
            )
        from local_backend.backend import LocalBackend

        return LocalBackend(self.model, self.local or LocalOptions())

    def _remote_chain(self, is_async: bool) -> Backend:
        # Imported only now: a program needs httpx or torch, and seldom both.
        from hfclient.backends.http.backend import HttpBackend
        from hfclient.backends.http.transport.transports import create_transport
        from hfclient.backends.http.urls import resolve_endpoint
        from hfclient.backends.resume import ResumeBackend
        from hfclient.backends.retry import RetryBackend

        endpoint = resolve_endpoint(self.model, self.base_url)

        def build() -> Backend:
            http = HttpBackend(endpoint, self.dialect, create_transport(self.http_client, is_async=is_async))
            return ResumeBackend(RetryBackend(http, http.send_warmup))

        return PerProcessBackend(build)
