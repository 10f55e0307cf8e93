"""`FakeEndpoint`."""

import json
import math
import threading
from collections.abc import Mapping
from typing import Any, Self, TypeVar, cast

import httpx

from hfclient.backends.resume import ResumeBackend
from hfclient.client.async_client import AsyncClient
from hfclient.client.base import get_handle, set_handle
from hfclient.client.sync_client import Client
from hfclient.errors import UsageError
from hfclient.testing.fake import players
from hfclient.testing.fake.backend import SimulatedBackend
from hfclient.testing.fake.clock import Clock
from hfclient.testing.fake.raw import Raw
from hfclient.testing.fake.script import Failure, RecordedRequest, Reply, Script, check_seconds
from hfclient.testing.fake.sockets import Listener
from hfclient.testing.fake.transport import InProcess

_Client = TypeVar("_Client", Client, AsyncClient)

_IN_PROCESS_URL = "http://fake.invalid"


class FakeEndpoint:
    """Plays a text generation server, in this process or on a loopback port. Threads may share it."""

    def __init__(
        self,
        dialect: players.Name = "openai",
        *,
        model: str | None = None,
        version: str | None = None,
        api_key: str | None = None,
    ) -> None:
        """Without `model` it answers to any name, and without `api_key` to anyone."""
        self.requests: list[RecordedRequest] = []
        """Every POST so far, whatever its answer."""
        self.transport = InProcess(self._receive)
        """For an httpx client of your own, sync or async. It reaches this endpoint whatever the URL."""
        self._player = players.choose(dialect, model, version)
        self._api_key = api_key
        self._script = Script()
        self._clock = Clock()
        self._lock = threading.RLock()
        self._listener: Listener | None = None
        self._needs_to_wake: float | None = None
        self._cold_until = self._limited_until = -math.inf

    def script(self, *replies: object, repeat: bool = False) -> Self:
        """Set the next answers. After them the last one repeats, or else whatever fits a request is sent.

        Each is text, a value to send as JSON, a `Reply`, a `Failure`, an `httpx.Response`, or a function
        that is given the `RecordedRequest` and returns one of those.
        """
        self._script = Script(replies, repeat=repeat)
        return self

    def cold_start(self, seconds: float) -> Self:
        """Fall asleep, and be ready `seconds` after the next request."""
        check_seconds("A cold start", seconds, endless=True)
        self._needs_to_wake = seconds
        return self

    def rate_limit(self, seconds: float) -> Self:
        """Answer 429, with a Retry-After, for the next `seconds`."""
        check_seconds("A rate limit", seconds)
        self._limited_until = self._clock.now() + seconds
        return self

    def client(self, model: str | None = None, **options: Any) -> Client:
        """A `Client` with these arguments, in process unless `base_url` is `url`. Its waits take no time."""
        return self._connect(Client, httpx.Client, model, options)

    def async_client(self, model: str | None = None, **options: Any) -> AsyncClient:
        """`client`, for asyncio and trio."""
        return self._connect(AsyncClient, httpx.AsyncClient, model, options)

    @property
    def url(self) -> str:
        """The address of a loopback port, which is opened when this is first read."""
        with self._lock:
            self._listener = self._listener or Listener(self._receive)
            return self._listener.url

    def close(self) -> None:
        """Close the port, if there is one, and its connections."""
        with self._lock:
            listener, self._listener = self._listener, None
        if listener is not None:
            listener.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<FakeEndpoint {self._player.name}>"

    def _connect(self, kind: type[_Client], http: Any, model: str | None, options: dict[str, Any]) -> _Client:
        if options.get("backend", "remote") != "remote":
            raise UsageError('A FakeEndpoint plays a server. Drop backend=, or use Client(backend="local").')
        if options.get("base_url") is None:
            options["base_url"] = _IN_PROCESS_URL
            options["http_client"] = options.get("http_client") or http(transport=self.transport)
        if "token" not in options:
            options.setdefault("api_key", self._api_key)
        if self._player.name == "router":  # which a client knows by its host, and must name a model to
            model = model or self._player.model
            options.setdefault("dialect", "router")
        client = kind(model, **options)
        handle = get_handle(client)
        # Inside the resuming, so that the request for a continuation runs on this clock too.
        resuming = cast(ResumeBackend, handle.backend)
        set_handle(
            client, handle.replace(backend=ResumeBackend(SimulatedBackend(resuming.inner, self._clock)))
        )
        return client

    def _receive(
        self, method: str, path: str, headers: Mapping[str, str], data: bytes, port: int | None
    ) -> Raw:
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = None
        request = RecordedRequest(method, path, body, httpx.Headers(headers), self._clock.now(), port)
        if method == "POST":
            self.requests.append(request)
        return self._answer(request)

    def _answer(self, request: RecordedRequest) -> Raw:
        player = self._player
        if self._api_key and request.headers.get("authorization") != f"Bearer {self._api_key}":
            return player.sign(player.fail(Failure(401, "Invalid API Key")))
        with self._lock:
            if self._needs_to_wake is not None:
                self._cold_until, self._needs_to_wake = request.at + self._needs_to_wake, None
        if request.at < self._cold_until and (loading := player.loading(request.method)):
            return loading
        if request.method == "POST" and request.at < self._limited_until:
            wait = math.ceil(self._limited_until - request.at)
            return player.sign(player.fail(Failure(429, "Rate limit reached.", retry_after=wait)))
        return player.answer(request, lambda: Reply() if _is_knock(request) else self._script.next(request))


def _is_knock(request: RecordedRequest) -> bool:
    """Whether this is the request for one token that hfclient wakes an endpoint with."""
    is_ours = request.headers.get("user-agent") == "hfclient"
    return is_ours and request.body.get("max_tokens") == 1 and "stream" not in request.body
