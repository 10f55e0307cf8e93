"""`hfclient serve`. It has TGI's routes too, but OpenAI's take more settings and every constraint."""

from collections.abc import Awaitable, Callable
from functools import partial

import pydantic

from hfclient.backends.http.protocols import counting, retrieval
from hfclient.backends.http.protocols.base import SCHEMA_MISMATCH, Ask, PreparedRequest, TaskAnswer
from hfclient.backends.http.protocols.constraints import fit_schema, list_unenforced, schema_format
from hfclient.backends.http.servers import vllm
from hfclient.backends.http.servers.base import DetectedServer, Dialect
from hfclient.errors import BadRequest, ProtocolError, Unsupported
from hfclient.structured.schema.relax import BEYOND_GRAMMARS, SchemaSupport
from hfclient.types.constraints import JsonSchema
from hfclient.types.evidence import Findings
from hfclient.types.json import Json, objects_in
from hfclient.types.quoted import QUOTED
from hfclient.types.request import Request
from hfclient.types.wire import ChunkChoice

# Checked by this client and not by the server, so that breaking one is an OutputInvalid, to be retried.
_SCHEMAS = SchemaSupport(lacks=BEYOND_GRAMMARS, fits_tools=False)
# Bounds on dates narrow the passages that may be quoted.
_QUOTING_SCHEMAS = SchemaSupport(lacks=BEYOND_GRAMMARS - {"formatMinimum", "formatMaximum"}, fits_tools=False)


class _OwnFindings:
    """`evidence` and `closed`, which `hfclient serve` puts on each choice."""

    def __init__(self) -> None:
        self._found: dict[str, Findings] = {}

    def take(self, payload: Json) -> None:
        for choice in objects_in(payload.get("choices")):
            if fields := {name: choice.pop(name) for name in ("evidence", "closed") if name in choice}:
                try:
                    self._found[str(choice.get("index"))] = Findings.from_dict(fields)
                except pydantic.ValidationError:
                    raise ProtocolError(
                        f"{SCHEMA_MISMATCH} choices: evidence or closed is malformed."
                    ) from None

    def add(self, choice: ChunkChoice) -> None:
        pass

    def finish(self, index: int, content: str) -> Findings | None:
        return self._found.get(str(index))


def _adapt(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    # Its default source is ours, unless the schema was put into the prompt.
    has_other_source = request.has_own_source or (request.task == "completion" and request.show_schema)
    fields = {
        "source": request.source if has_other_source else None,
        "locale": request.locale,
        "on_limit": "close" if request.closes else None,
        "confidence": request.confidence or None,
        "show_schema": None if request.show_schema is None else False,  # if true, it is in the messages
    }
    prepared.body |= {name: value for name, value in fields.items() if value is not None}
    if request.closes or request.confidence:
        prepared.findings = _OwnFindings
    if request.has_quotes and not server.about.get("local"):
        list_unenforced(prepared, [QUOTED])


def _constrain(prepared: PreparedRequest, request: Request, server: DetectedServer) -> None:
    if isinstance(constraint := request.constraint, JsonSchema):
        fitted = fit_schema(prepared, constraint.schema, _QUOTING_SCHEMAS if request.has_quotes else _SCHEMAS)
        prepared.body["response_format"] = schema_format(constraint.name, fitted, strict=False)
    else:
        prepared.body["structured_outputs"] = vllm.structured_outputs(constraint)


async def _retrieve(
    task: Callable[..., Awaitable[TaskAnswer]], request: Request, server: DetectedServer, ask: Ask
) -> TaskAnswer:
    try:
        return await task(request, server, ask, truncation={"truncate": True})
    except BadRequest as error:
        if error.code != "wrong_task":
            raise
        hint = "Each `hfclient serve` has one model, so start one for each task."
        raise Unsupported(error.message, code="wrong_task", hint=hint) from error


DIALECT = Dialect(
    name="hfclient",
    matches=lambda model: model.get("served_by") == "hfclient",
    about_route="/info",
    needs_model=False,
    completions_need_limit=False,
    schemas=_SCHEMAS,
    adapt=_adapt,
    constrain=_constrain,
    embed=partial(_retrieve, retrieval.embed_openai),
    rerank=partial(_retrieve, retrieval.rerank),
    count=counting.count_vllm,
)
