"""Ollama. Prompts take its own route, because its /v1/completions wraps them in the chat template."""

import dataclasses
import json

from hfclient.backends.http.protocols import constraints, ollama, retrieval
from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.servers import llamacpp
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import Unsupported
from hfclient.structured.schema.traversal import Schema, walk
from hfclient.types.request import Request

# Its buffer for a grammar holds four times the schema's bytes, within these limits.
_LEAST_BUFFER, _MOST_BUFFER = 2**15, 2**20


def _make_room(schema: Schema) -> None:
    """Pad a schema whose grammar may overrun the buffer. Ollama cuts it short, and the runner crashes."""
    size = len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
    needed = 3 * size
    for pointer, node in walk(schema):
        if needed >= _MOST_BUFFER:
            break
        needed += _rules_size(pointer, node)
    if needed > max(_LEAST_BUFFER, 4 * size):
        schema["$comment"] = " " * (min(needed, _MOST_BUFFER) // 4 - size)


def _rules_size(pointer: str, node: Schema) -> int:
    """A generous guess. Rules are named by their paths, and a range is spelled out digit by digit."""
    size = 100 + len(pointer) * (10 + 3 * str(node.get("pattern")).count("{"))
    digits = [len(str(node[key])) for key in llamacpp.BOUNDS if key in node]
    size += sum(40 + 15 * count * count for count in digits)
    if node.get("additionalProperties"):  # a trie of the listed keys
        size += 30 * sum(map(len, node.get("properties", ())))
    return size


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    constraints.constrain(prepared, request, server)
    if named := prepared.body["response_format"].get("json_schema"):
        _make_room(named["schema"])


def _encode_completion(request: Request, server: DetectedServer) -> PreparedRequest:
    prepared = ollama.encode(request, server)
    if request.constraint is not None and "format" not in request.extra_body:
        _make_room(prepared.body["format"])
    return prepared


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
    capabilities_route="/api/show",
    native={"completion": _encode_completion},
    unsupported=ollama.UNSUPPORTED
    | dict.fromkeys(("top_k", "min_p", "repetition_penalty"), "needs_modelfile"),
    ignores_parallel_tool_calls=True,
    completions_need_limit=False,
    # It builds grammars with llama.cpp's code, and drops a `$ref` in a tool.
    schemas=dataclasses.replace(llamacpp.SCHEMAS, keeps_tool_definitions=False),
    adapt=_adapt,
    constrain=_constrain,
    embed=retrieval.embed_ollama,
    rerank=None,
)
