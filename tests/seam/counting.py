"""A whole wrapper, as docs/architecture.md describes one."""

from collections import Counter

from hfclient.backends.base import WrapperBackend


class CountingBackend(WrapperBackend):
    """Counts the requests that reach `inner`, by its name and their task."""

    def __init__(self, inner, counts: Counter):
        super().__init__(inner)
        self.counts = counts

    async def run(self, request, context):
        self.counts[self.info.name, request.task] += 1
        return await self.inner.run(request, context)
