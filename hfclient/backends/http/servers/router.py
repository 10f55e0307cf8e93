"""Hugging Face's serverless router, which passes OpenAI's format on to a provider."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.servers import router_retrieval
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported
from hfclient.types.request import Request

HOST = "router.huggingface.co"
_COMPLETIONS_PROVIDER = "featherless-ai"
COMPLETIONS_PATH = f"/{_COMPLETIONS_PROVIDER}/v1/completions"


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    if request.task == "chat":
        return
    model, _, provider = (server.model or "").partition(":")

    def unavailable() -> PreparedRequest:
        raise Unsupported(
            f"The router has no plain text generation for {server.model}: only {_COMPLETIONS_PROVIDER} "
            "offers it, and only for its own models.",
            code="needs_chat",
            hint="Use chat(), or a dedicated endpoint.",
        )

    prepared.if_not_found = unavailable
    if provider not in (*router_retrieval.POLICIES, _COMPLETIONS_PROVIDER):
        unavailable()
    prepared.path, prepared.body["model"] = COMPLETIONS_PATH, model


DIALECT = Dialect(
    name="router",
    host=HOST,
    matches=lambda model: "providers" in model,
    adapt=_adapt,
    embed=router_retrieval.embed,
    rerank=router_retrieval.rerank,
)
