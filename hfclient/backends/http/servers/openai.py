"""An unknown OpenAI-like server, and OpenAI's own service."""

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.types.request import Request

# Settings that OpenAI lacks, such as top_k, are common extensions, so an unknown server gets them.
DIALECT = Dialect(name="openai")


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    if request.task == "chat" and "max_tokens" in prepared.body:  # its reasoning models refuse the older name
        prepared.body["max_completion_tokens"] = prepared.body.pop("max_tokens")


SERVICE = Dialect(
    name="openai",
    host="api.openai.com",
    unsupported=dict.fromkeys(
        ("top_k", "min_p", "repetition_penalty", "chat_template_kwargs"), "needs_local"
    ),
    adapt=_adapt,
    rerank=None,
)
