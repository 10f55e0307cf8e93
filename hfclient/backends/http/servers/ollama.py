"""Ollama. Prompts take its own route, because its /v1/completions wraps them in the chat template."""

from hfclient.backends.http.protocols import ollama
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.servers import llamacpp
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported
from hfclient.types.request import Request


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    choice = prepared.body.pop("tool_choice", "auto")
    if choice == "none":
        del prepared.body["tools"]
    elif choice != "auto":
        raise Unsupported(
            "Ollama cannot be made to call a tool.",
            code="unsupported_tools",
            hint="Pass the tool's model as response_format.",
        )


DIALECT = Dialect(
    name="ollama",
    matches=lambda model: True,
    about_route="/api/version",
    confirms=lambda model, about: isinstance(about.get("version"), str) or model.get("owned_by") == "library",
    native={"completion": ollama.encode},
    unsupported=ollama.UNSUPPORTED
    | dict.fromkeys(("top_k", "min_p", "repetition_penalty"), "needs_modelfile"),
    reasoning_effort_only=True,
    completions_need_limit=False,
    schemas=llamacpp.SCHEMAS,  # it builds grammars with llama.cpp's code
    adapt=_adapt,
)
