"""`FakeEndpoint`, which joins a script, a fake server, a clock and the transports."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import httpx

from hfclient.client.base import get_handle, set_handle
from hfclient.client.clients import AsyncClient, Client
from hfclient.errors import UsageError
from hfclient.forks import fork_safe_lock
from hfclient.testing.fake.clock import CLOCK_HEADER, Outage, VirtualClock, with_virtual_time
from hfclient.testing.fake.management import HEALTH_ROUTE, PROXY_REFUSALS, FakeManagement, Lifecycle
from hfclient.testing.fake.raw import RawResponse, document
from hfclient.testing.fake.script import Failure, RecordedRequest, Reply, Script, ScriptItem, check_seconds
from hfclient.testing.fake.servers import ServerName, create_server
from hfclient.testing.fake.transport import InProcessTransport, LoopbackServer

_Client = TypeVar("_Client", Client, AsyncClient)

_IN_PROCESS_URL = "http://fake.invalid"


class FakeEndpoint:
    """A fake text generation server, in this process or on a loopback port. Threads may share it."""

    def __init__(
        self,
        dialect: ServerName = "openai",
        *,
        model: str | None = None,
        version: str | None = None,
        api_key: str | None = None,
        context_length: int | None = None,
        endpoint: str | None = None,
    ) -> None:
        """Without `model` it answers to any name, and without `api_key` to anyone.

        With `endpoint="namespace/name"` it also plays the management API for that endpoint.
        """
        self.requests: list[RecordedRequest] = []
        """Every POST so far, whatever its answer."""
        self.transport = InProcessTransport(self._receive)
        """For an httpx client of your own, sync or async. It reaches this endpoint whatever the URL."""
        self._server = create_server(dialect, model, version, context_length)
        self._api_key = api_key
        self._script = Script()
        self._clock = VirtualClock()
        self._lock = fork_safe_lock()
        self._loopback: LoopbackServer | None = None
        self._rate_limit = Outage(self._clock, 0)
        self._lifecycle = Lifecycle(self._clock)
        self._management = None
        if endpoint is not None:
            self._management = FakeManagement(endpoint, self._server.model, self._lifecycle)

    def script(self, *replies: object, repeat: bool = False) -> Self:
        """Set the next answers. After them the last one repeats, or else whatever fits a request is sent.

        Each is text, a value to send as JSON, a `Reply`, a `Failure`, an `httpx.Response`, or a function
        that is given the `RecordedRequest` and returns one of those.
        """
        self._script = Script(replies, repeat=repeat)
        return self

    def cold_start(self, seconds: float) -> Self:
        """Scale to zero, and be ready `seconds` after the next request."""
        check_seconds("A cold start", seconds, endless=True)
        self._lifecycle.scale_to_zero(seconds)
        self._server.restart()
        return self

    def pause(self) -> Self:
        """Refuse every request until it is resumed. A cold start that is set then runs from the resume."""
        self._lifecycle.is_paused = True
        return self

    def fail(self, message: str = "Endpoint failed to start") -> Self:
        """Be in error: at once, or at the end of a cold start. The management API gives `message`."""
        if not isinstance(message, str):
            raise UsageError(f"message must be a string, not {type(message).__name__}.")
        self._lifecycle.failure = message
        return self

    def resume(self) -> Self:
        """End a pause or a failure, as its owner would."""
        self._lifecycle.failure = None
        self._lifecycle.resume()
        return self

    def rate_limit(self, seconds: float) -> Self:
        """Answer 429, with a Retry-After, for the next `seconds`."""
        check_seconds("A rate limit", seconds)
        self._rate_limit = Outage(self._clock, seconds)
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
            self._loopback = self._loopback or LoopbackServer(self._receive)
            return self._loopback.url

    def close(self) -> None:
        """Close the port, if there is one, and its connections."""
        with self._lock:
            loopback, self._loopback = self._loopback, None
        if loopback is not None:
            loopback.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<FakeEndpoint {self._server.name}>"

    def _connect(self, kind: type[_Client], http: Any, model: str | None, options: dict[str, Any]) -> _Client:
        if options.get("backend", "remote") != "remote":
            hint = 'Drop backend=, or use Client(backend="local").'
            raise UsageError("A FakeEndpoint plays a server.", hint=hint)
        if self._management is not None:
            options.setdefault("endpoint", self._management.name)
        # The management API has a fixed host, which only the transport stands in for.
        is_managed = options.get("endpoint") is not None
        if is_managed or options.get("base_url") is None:
            if not is_managed:
                options["base_url"] = _IN_PROCESS_URL
            options["http_client"] = options.get("http_client") or http(transport=self.transport)
        if "token" not in options:
            # The management API's host would get the user's own login.
            options.setdefault("api_key", self._api_key or ("" if is_managed else None))
        if self._server.name == "router":  # a client detects the real one by its host, and must name a model
            model = model or self._server.model
            options.setdefault("dialect", "router")
        client = kind(model, **options)
        handle = get_handle(client)
        backend = with_virtual_time(handle.backend, self._clock, self._is_down)
        set_handle(client, handle.replace(backend=backend))
        return client

    def _is_down(self) -> bool:
        return self._lifecycle.is_cold or self._rate_limit.remaining() > 0

    def _receive(
        self, method: str, path: str, headers: Mapping[str, str], data: bytes, port: int | None
    ) -> RawResponse:
        try:
            body = json.loads(data)
        except (ValueError, RecursionError):
            body = None
        headers = httpx.Headers(headers)
        virtual = headers.pop(CLOCK_HEADER, None) == str(id(self._clock))
        request = RecordedRequest(method, path, body, headers, self._clock.timestamp(virtual=virtual), port)
        if method == "POST":
            self.requests.append(request)
        return self._refuse(request, None if virtual else request.at) or self._answer(request)

    def _refuse(self, request: RecordedRequest, wall: float | None) -> RawResponse | None:
        """The response that comes from in front of the server: the proxy's, or the management API's."""
        if self._api_key and request.headers.get("authorization") != f"Bearer {self._api_key}":
            return self._server.fail(Failure(401, "Invalid API Key"))
        if self._management is not None and request.path.startswith("/v2/"):
            url = _IN_PROCESS_URL if request.port is None else self.url
            return self._management.handle(request, url, wall)
        state = self._lifecycle.receive(wall)
        if state in PROXY_REFUSALS:
            return document({"error": PROXY_REFUSALS[state], "code": "BAD_REQUEST"}, 400)
        if state == "initializing" and (cold := self._server.loading(request.method)):
            return cold
        if self._management is not None and request.path == HEALTH_ROUTE:
            return document({})
        if request.method == "POST" and (wait := self._rate_limit.remaining(wall)) > 0:
            return self._server.fail(Failure(429, "Rate limit reached.", retry_after=math.ceil(wait)))
        return None

    def _answer(self, request: RecordedRequest) -> RawResponse:
        return self._server.handle(request, self._next_item)

    def _next_item(self, request: RecordedRequest) -> ScriptItem:
        """hfclient's one-token warm-up request takes nothing from the script."""
        is_ours = request.headers.get("user-agent") == "hfclient"
        is_warmup = is_ours and request.body.get("max_tokens") == 1 and "stream" not in request.body
        return Reply() if is_warmup else self._script.next(request)
