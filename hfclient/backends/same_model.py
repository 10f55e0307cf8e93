"""Keeps an embedding from a fallback with another model, whose vectors would mean something else."""

import re

from hfclient.backends.base import (
    Backend,
    BackendInfo,
    BackendReply,
    CallContext,
    Event,
    WrapperBackend,
    WrapperReply,
)
from hfclient.errors import Unsupported
from hfclient.types.request import Request

_HUB_ID = re.compile(r"[\w-]+/[\w.-]+(?<!\.gguf)")


class SameModelBackend(WrapperBackend):
    """Refuses for `inner`, unless its model is known to be that of `first`. The chain then moves on."""

    def __init__(self, inner: Backend, first: BackendInfo) -> None:
        super().__init__(inner)
        self._wanted = _model(first)

    async def run(self, request: Request, context: CallContext) -> BackendReply:
        if self._wanted is None or _model(self.info) not in (None, self._wanted):
            raise _refusal(self.info.name, self._wanted)
        return _SameModelReply(await self.inner.run(request, context), self.info, self._wanted)


class _SameModelReply(WrapperReply):
    """Judges by the name in the reply. A server may have an alias, so of a named one only a Hub id counts."""

    def __init__(self, inner: BackendReply, info: BackendInfo, wanted: str) -> None:
        super().__init__(inner)
        self._info = info
        self._wanted = wanted

    async def read(self) -> Event | None:
        if (event := await self.inner.read()) is not None:
            named = event.chunk.model
            is_telling = self._info.model is None or all(map(_HUB_ID.fullmatch, (named, self._wanted)))
            if is_telling and not is_same_model(named, self._wanted):
                raise _refusal(f"{self._info.name}, which has {named[:200] or 'no name'}", self._wanted)
        return event


def is_same_model(one: str, other: str) -> bool:
    """Providers differ in letter case. Some leave the organisation out, and a folder is named by its path."""
    if not all(map(_HUB_ID.fullmatch, (one, other))):
        one, other = one.rpartition("/")[2], other.rpartition("/")[2]
    return one.casefold() == other.casefold()


def _model(info: BackendInfo) -> str | None:
    """Without the router's ":provider". Elsewhere a suffix may be a version, as in Ollama's tags."""
    return info.model.partition(":")[0] if info.model and info.provider == "huggingface" else info.model


def _refusal(fallback: str, wanted: str | None) -> Unsupported:
    return Unsupported(
        f"The first server is unavailable, and the fallback ({fallback}) is not known to have "
        f"{wanted or 'the same model'}. One model's vectors cannot be compared with another's.",
        code="fallback_other_model",
        hint="Use a fallback with the same weights, and name them as model= on both clients.",
    )
