"""Quotes, confidence and `on_limit` on a server that knows none of them."""

import dataclasses

from hfclient.backends.http.protocols.base import PreparedRequest
from hfclient.backends.http.protocols.constraints import list_unenforced
from hfclient.errors import Unsupported
from hfclient.isolation import uncounted
from hfclient.structured.quotes.schema import as_passages, tools_as_passages
from hfclient.types.constraints import JsonSchema
from hfclient.types.quoted import QUOTED
from hfclient.types.request import Request

_TOP_LOGPROBS = 20


def plain_request(request: Request, server: str, *, has_raw_logprobs: bool) -> Request:
    """The request in terms that the server has."""
    if request.closes:
        raise Unsupported(
            f'This {server} server cannot end a loop or finish an answer, as on_limit="close" asks.',
            code="cannot_close",
            hint='Drop it, or use backend="local" or `hfclient serve --local`.',
        )
    constraint, params = request.constraint, dict(request.params)
    if request.has_quotes and isinstance(constraint, JsonSchema):
        constraint = JsonSchema(as_passages(constraint.schema), constraint.name)
    if request.has_quotes and "tools" in params:
        params["tools"] = tools_as_passages(params["tools"])
    if has_raw_logprobs and _is_scored(request):
        params |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
    return dataclasses.replace(request, constraint=constraint, params=params)


def read_findings(prepared: PreparedRequest, request: Request, *, has_raw_logprobs: bool) -> None:
    """`request` is the caller's own."""
    if request.has_quotes:
        list_unenforced(prepared, [QUOTED])
    if has_raw_logprobs and _is_scored(request):
        with uncounted():  # few programs need it
            from hfclient.backends.http.protocols.findings import scoring_reader
        prepared.findings = scoring_reader(request, is_wrapped=bool(prepared.filters))


def _is_scored(request: Request) -> bool:
    """Beside tools, servers refuse log-probabilities or do not say which belong to a call."""
    return request.confidence and request.constraint is not None and "tools" not in request.params
