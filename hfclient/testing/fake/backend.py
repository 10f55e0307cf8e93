"""The backend of a fake endpoint's own clients: the real one, on the endpoint's clock."""

import math
from collections.abc import Mapping
from typing import Any

from hfclient.backends.base import CallContext, Reply
from hfclient.backends.cold_start import ColdStartGate
from hfclient.backends.http import unwrap
from hfclient.backends.http.backend import HttpBackend
from hfclient.backends.http.protocols.base import Plan
from hfclient.backends.http.urls import locate
from hfclient.client.base import BaseClient
from hfclient.structured.schema.traversal import wrap_in_object
from hfclient.testing.fake.clock import Clock
from hfclient.testing.fake.generation import MEANT
from hfclient.types.constraints import JsonSchema, Regex
from hfclient.types.request import Request
from hfclient.types.results import ServerInfo


class SimulatedBackend(HttpBackend):
    def __init__(
        self, client: BaseClient, model: str | None, options: Mapping[str, Any], clock: Clock
    ) -> None:
        transport = client._transport(options.get("http_client"))
        super().__init__(locate(model, options["base_url"]), options.get("dialect"), transport)
        self._clock = clock
        self._waker = ColdStartGate(clock.now)

    async def ready(self, budget: CallContext, refused_grace: float = math.inf) -> ServerInfo:
        with self._clock.running(budget):
            return await super().ready(budget, refused_grace)

    async def _begin(self, request: Request, budget: CallContext, refused_grace: float) -> Reply:
        with self._clock.running(budget):
            return await super()._begin(request, budget, refused_grace)

    async def _open(self, plan: Plan, request: Request, budget: CallContext) -> Reply:
        meant = request.constraint if isinstance(request.constraint, JsonSchema | Regex) else None
        if isinstance(meant, JsonSchema) and unwrap.ValueFilter in plan.filters:
            meant = JsonSchema(wrap_in_object(meant.schema, unwrap.KEY), meant.name)
        before = MEANT.set(meant)
        try:
            return await super()._open(plan, request, budget)
        finally:
            MEANT.reset(before)
