"""A dedicated endpoint's life, as its proxy and the management API report it."""

from hfclient.errors import UsageError
from hfclient.forks import fork_safe_lock
from hfclient.testing.fake.clock import Outage, VirtualClock
from hfclient.testing.fake.raw import RawResponse, document
from hfclient.testing.fake.script import RecordedRequest
from hfclient.types.json import Json

HEALTH_ROUTE = "/health"
PROXY_REFUSALS = {
    "paused": "Bad Request: The endpoint is paused, ask a maintainer to restart it",
    "failed": "Bad Request: Your endpoint is in error, check its status on endpoints.huggingface.co",
}
_CREATED = "2025-01-01T00:00:00.000000000Z"


class Lifecycle:
    """Whether an endpoint sleeps, starts, runs, is paused or has failed. `wall` is as for an `Outage`."""

    def __init__(self, clock: VirtualClock) -> None:
        self.is_paused = False
        self.failure: str | None = None
        self._clock = clock
        self._lock = fork_safe_lock()
        self._wakes_in: float | None = None
        self._start = Outage(clock, 0)

    @property
    def is_cold(self) -> bool:
        return bool(self._wakes_in) or self._start.remaining() > 0

    def state(self, wall: float | None) -> str:
        if self.is_paused:
            return "paused"
        if self._wakes_in is not None:
            return "scaledToZero"
        if self._start.remaining(wall) > 0:
            return "initializing"
        return "running" if self.failure is None else "failed"

    def scale_to_zero(self, seconds: float) -> None:
        self._wakes_in = seconds

    def resume(self) -> None:
        if self.is_paused:
            self._wake()
            self.is_paused = False

    def receive(self, wall: float | None) -> str:
        """The state that a request meets. It wakes the endpoint, unless that is paused."""
        if not self.is_paused:
            self._wake()
        return self.state(wall)

    def _wake(self) -> None:
        with self._lock:
            if self._wakes_in is not None:
                self._start, self._wakes_in = Outage(self._clock, self._wakes_in), None


class FakeManagement:
    """The routes that read, pause, resume and scale down one endpoint."""

    def __init__(self, name: object, model: str, lifecycle: Lifecycle) -> None:
        if not isinstance(name, str) or name.count("/") != 1 or not all(name.split("/")):
            raise UsageError(f'endpoint must be "namespace/name", not {name!r}.')
        self.name = name
        self._model = model
        self._lifecycle = lifecycle

    def handle(self, request: RecordedRequest, url: str, wall: float | None) -> RawResponse:
        route, lifecycle = f"/v2/endpoint/{self.name}", self._lifecycle
        asked = request.method, request.path.partition("?")[0]
        if asked == ("GET", route.rpartition("/")[0]):
            return document({"items": [self._describe(url, wall)]})
        if asked == ("POST", f"{route}/resume"):
            if not lifecycle.is_paused:
                return document({"error": "Bad Request: The endpoint is already running"}, 400)
            lifecycle.resume()
        elif asked == ("POST", f"{route}/pause"):
            lifecycle.is_paused = True
        elif asked == ("POST", f"{route}/scale-to-zero"):
            lifecycle.scale_to_zero(0)
        elif asked != ("GET", route):
            return document({"error": "Not Found: Endpoint not found"}, 404)
        return document(self._describe(url, wall))

    def _describe(self, url: str, wall: float | None) -> Json:
        state = self._lifecycle.state(wall)
        status: Json = {
            "state": state,
            "message": self._lifecycle.failure if state == "failed" else f"Endpoint is {state}",
            "readyReplica": int(state == "running"),
            "targetReplica": int(state not in ("paused", "scaledToZero")),
            "createdAt": _CREATED,
            "updatedAt": _CREATED,
            "url": url,
        }
        return {
            "name": self.name.partition("/")[2],
            "type": "private",
            "healthRoute": HEALTH_ROUTE,
            "compute": {
                "accelerator": "gpu",
                "instanceType": "nvidia-l4",
                "instanceSize": "x1",
                "scaling": {"minReplica": 0, "maxReplica": 1, "scaleToZeroTimeout": 15},
            },
            "model": {
                "repository": self._model,
                "revision": None,
                "task": "text-generation",
                "framework": "pytorch",
                "image": {"huggingface": {}},
                "secrets": {"FAKE_SECRET": "fake-endpoint-secret"},
            },
            "status": status,
        }
