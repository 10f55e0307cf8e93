"""`reasoning_effort` in the body of a chat request."""

import dataclasses

from hfclient.structured.effort import with_effort
from hfclient.types.json import Json
from hfclient.types.request import Request

_VARIABLES = "chat_template_kwargs"


def as_template_variables(request: Request) -> Request:
    """Also ask the chat template for the effort, for a server that may not pass OpenAI's field on to it."""
    if "reasoning_effort" not in request.params:
        return request
    params, extra_body = dict(request.params), dict(request.extra_body)
    # What extra_body holds replaces the field of the same name.
    effort = extra_body.get("reasoning_effort", params["reasoning_effort"])
    holder: Json = extra_body if _VARIABLES in extra_body else params
    if isinstance(effort, str) and isinstance(given := holder.get(_VARIABLES) or {}, dict):
        holder[_VARIABLES] = with_effort(given, effort)
    return dataclasses.replace(request, params=params, extra_body=extra_body)


def as_field_alone(request: Request) -> Request:
    """Drop a template variable that repeats the field, since many servers refuse such variables."""
    params = dict(request.params)
    variables = dict(params.pop(_VARIABLES, {}))
    if "reasoning_effort" not in params or variables.pop("reasoning_effort", 0) != params["reasoning_effort"]:
        return request
    if variables:
        params[_VARIABLES] = variables
    return dataclasses.replace(request, params=params)
