"""Text Embeddings Inference. It has no model list, and generates no text."""

from typing import NoReturn

from hfclient.backends.http.protocols import retrieval
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported
from hfclient.types.request import Request


def _refuse(request: Request, server: DetectedServer) -> NoReturn:
    raise Unsupported("A TEI server generates no text.", code="wrong_task", hint="Use embed() or rerank().")


DIALECT = Dialect(
    name="tei",
    matches=lambda model: not model or model.get("owned_by") == model["id"],
    about_route="/info",
    confirms=lambda model, about: "model_type" in about and "max_total_tokens" not in about,
    needs_model=False,
    native={"chat": _refuse, "completion": _refuse},
    embed=retrieval.embed_tei,
    rerank=retrieval.rerank_tei,
)
