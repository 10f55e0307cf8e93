"""The wrapper round a fake endpoint's own clients."""

from hfclient.backends.base import Backend, BackendReply, CallContext, WrapperBackend
from hfclient.testing.fake.clock import Clock
from hfclient.testing.fake.generation import MEANT
from hfclient.types.constraints import JsonSchema, Regex
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo


class SimulatedBackend(WrapperBackend):
    """Runs calls on the endpoint's clock, and shows the endpoint their original constraints."""

    def __init__(self, inner: Backend, clock: Clock) -> None:
        super().__init__(inner)
        self._clock = clock

    async def ready(self, context: CallContext) -> ServerInfo:
        with self._clock.running(context) as simulated:
            return await self.inner.ready(simulated)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        before = MEANT.set(request.constraint if isinstance(request.constraint, JsonSchema | Regex) else None)
        try:
            with self._clock.running(context) as simulated:
                return await self.inner.run(request, simulated)
        finally:
            MEANT.reset(before)
