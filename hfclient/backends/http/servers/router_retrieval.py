"""Embeddings and reranking through the router, which has no common route for them: we choose the provider."""

from __future__ import annotations

import dataclasses
import re
from typing import TYPE_CHECKING

import httpx

from hfclient import errors
from hfclient.backends.http.protocols import retrieval
from hfclient.backends.http.protocols.base import Ask, TaskAnswer
from hfclient.limits import abridge
from hfclient.types.json import objects_in
from hfclient.types.request import Request

if TYPE_CHECKING:
    from hfclient.backends.http.servers.base import DetectedServer

POLICIES = ("", "fastest", "cheapest", "preferred")

_HUB = "https://huggingface.co"
_OWN = "hf-inference"  # preferred, since only it can be told not to truncate
_OPENAI_ROUTES = {
    "deepinfra": "/deepinfra/v1/openai/embeddings",
    "together": "/together/v1/embeddings",
    "scaleway": "/scaleway/v1/embeddings",
}
_EMBEDDING_TASKS = ("feature-extraction", "sentence-similarity")
_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


async def embed(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    if ask.endpoint.prefix != "/v1":  # base_url names a provider's own routes
        return await retrieval.embed_openai(request, server, ask)
    model, wanted = _split(server)
    provider, name = (_OWN, model) if wanted == _OWN else await _choose(model, wanted, ask)
    if provider == _OWN:
        return await retrieval.embed_tei(request, server, ask, path=_pipeline(model, "feature-extraction"))
    answer = await retrieval.embed_openai(
        request, server._replace(model=name), ask, path=_OPENAI_ROUTES[provider]
    )
    return answer._replace(model=model)


async def rerank(request: Request, server: DetectedServer, ask: Ask) -> TaskAnswer:
    model, wanted = _split(server)
    refusal = errors.Unsupported(
        f"The router has no reranking for {server.model}: only {_OWN} offers it, and only for some models.",
        code="no_provider",
        hint='Use a dedicated endpoint, or backend="local".',
    )
    if wanted not in (None, _OWN):
        raise refusal
    try:
        return await retrieval.rerank_tei(request, server, ask, path=_pipeline(model, "text-ranking"))
    except errors.NotFound as error:
        raise refusal from error


def _split(server: DetectedServer) -> tuple[str, str | None]:
    """The model's id, which is safe in a path, and the provider if one is named."""
    model, _, provider = (server.model or "").partition(":")
    if not _MODEL_ID.fullmatch(model):
        raise errors.UsageError(
            f"{abridge(model)} is not a model id.", hint='Write it as "organisation/name".'
        )
    return model, None if provider in POLICIES else provider


def _pipeline(model: str, task: str) -> str:
    return f"/{_OWN}/models/{model}/pipeline/{task}"


async def _choose(model: str, wanted: str | None, ask: Ask) -> tuple[str, str]:
    """A provider that embeds with this model, and its own name for it."""
    offers = ask.learnt.get("providers")
    if not isinstance(offers, dict):
        offers = await _read_offers(model, ask)
    for provider in (_OWN, *_OPENAI_ROUTES):
        if provider in offers and wanted in (None, provider):
            ask.learnt["providers"] = offers
            return provider, offers[provider]
    raise errors.Unsupported(
        f"hfclient knows no live provider of embeddings for {model}{f':{wanted}' if wanted else ''}.",
        code="no_provider",
        hint='Use another model, a dedicated endpoint, or backend="local".',
    )


async def _read_offers(model: str, ask: Ask) -> dict[str, str]:
    # A stand-in for the router is asked itself, so that its key goes nowhere else.
    url = httpx.URL(_HUB) if ask.endpoint.is_hosted else ask.endpoint.url
    hub = dataclasses.replace(ask.endpoint, url=url.copy_add_param("expand[]", "inferenceProviderMapping"))
    try:
        payload = (await ask(f"/api/models/{model}", None, at=hub)).payload
    except errors.APIError as error:
        if error.code != "redirect":
            raise
        raise errors.NotFound(
            f"The Hub knows {model} under another name.",
            hint="Use the id that the model's page shows, in the same letter case.",
            **errors.facts_of(error),
        ) from None
    mapping = payload.get("inferenceProviderMapping") if isinstance(payload, dict) else None
    if isinstance(mapping, dict):  # the Hub gives it by name, or as a list
        mapping = [entry | {"provider": name} for name, entry in mapping.items() if isinstance(entry, dict)]
    return {
        str(entry.get("provider")): str(entry.get("providerId") or model)
        for entry in objects_in(mapping)
        if entry.get("status") == "live" and entry.get("task") in _EMBEDDING_TASKS
    }
