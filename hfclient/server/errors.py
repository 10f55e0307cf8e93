"""Error responses, in OpenAI's format, Anthropic's or TGI's.

Statuses are chosen for what clients do with them. 502 and 503 are read as a cold start and waited on for
minutes, so a failed upstream is a 500. 401 means the caller's key, so a refused upstream key is a 500 too.
"""

import logging
import math
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import Scope

from hfclient import errors
from hfclient.backends.http.protocols.tgi import ERROR_PREFIXES, ERROR_STATUSES
from hfclient.types.json import Json
from hfclient.types.results import ChatCompletion, Result

logger = logging.getLogger("hfclient.server")

# Only the operator can fix these. The upstream's own message may reveal the key, the account or the address.
PERMANENT_ERRORS: dict[type[Exception], tuple[str, str]] = {
    errors.AuthError: ("upstream_auth", "The upstream refused this server's key. Tell its operator."),
    errors.PaymentRequired: (
        "upstream_payment",
        "The upstream's credit is spent. Tell the server's operator.",
    ),
    errors.EndpointPaused: ("upstream_paused", "The upstream endpoint is paused. Its owner must resume it."),
    errors.EndpointFailed: ("upstream_failed", "The upstream endpoint failed to start. Tell its owner."),
    errors.NotFound: ("upstream_not_found", "The upstream lacks the model or the route for this."),
}
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    **_OPENAI_TYPES,
    **dict.fromkeys((400, 405, 408, 422), "invalid_request_error"),
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
# TGI's clients raise an exception class of their own for each of these types.
_TGI_TYPES = {
    "output_invalid": "generation",
    "ambiguous_quote": "generation",
    "generation_failed": "generation",
    "output_truncated": "incomplete_generation",
    "interrupted": "incomplete_generation",
    "rate_limit_exceeded": "overloaded",
}


@dataclass(eq=False)
class HTTPError(Exception):
    """An error that is sent to the client."""

    status: int
    code: str
    message: str
    param: str | None = None
    headers: dict[str, str] | None = None
    failed_generation: str = ""
    """The answer that was found invalid, so that a client can show it to the model and ask again."""
    details: Json | None = None
    """Anthropic's `error.details`."""

    def render(self, scope: Scope) -> tuple[int, Json]:
        """The status and the body, in the format of the request's API."""
        message = shorten(self.message, 2000)  # it may quote the request
        if is_anthropic(scope):
            if self.code == "context_length_exceeded":
                message = f"prompt is too long. {message}"  # Anthropic's words, which its clients match on
            detail: Json = {"type": _ANTHROPIC_TYPES.get(self.status, "api_error"), "message": message}
            if self.details:
                detail["details"] = self.details
            return self.status, {"type": "error", "error": detail}
        if scope["path"].startswith(("/v1", "/tokenize")):
            default = "invalid_request_error" if self.status < 500 else "server_error"
            error = {"message": message, "type": _OPENAI_TYPES.get(self.status, default)}
            body: Json = {"error": {**error, "param": self.param, "code": self.code}}
            if self.failed_generation:
                body["failed_generation"] = self.failed_generation
            return self.status, body
        if error_type := _TGI_TYPES.get(self.code):
            # TGI's status for an incomplete generation is a 500, but retrying cannot fix a token limit.
            status = 424 if self.code == "output_truncated" else ERROR_STATUSES[error_type]
            return status, {"error": message, "error_type": error_type}
        error_type = "validation" if self.status in (400, 413) else self.code
        return self.status, {"error": message, "error_type": error_type}


def is_anthropic(scope: Scope) -> bool:
    """Whether a request is in Anthropic's API. Only its header tells on a route that OpenAI has too."""
    path: str = scope["path"]
    if path.startswith("/v1/models"):
        return "anthropic-version" in Headers(scope=scope)
    return path.startswith(("/v1/messages", "/v1/v1/"))


def shorten(text: str, length: int) -> str:
    """Drops the middle, since a message ends with its advice."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-(length // 2 - 1) :]}"


def invalid_request(message: str, param: str | None = None) -> HTTPError:
    return HTTPError(400, "invalid_request", message, param)


def retry_later(status: int, code: str, message: str, seconds: float | None = None) -> HTTPError:
    return HTTPError(status, code, message, headers={"Retry-After": str(math.ceil(seconds or 1))})


def model_loading() -> HTTPError:
    return retry_later(503, "model_loading", "The model is currently loading. Try again soon.")


def report_error(error: Exception, *, in_full: bool = False) -> HTTPError:
    """Convert an exception, and log it if the caller cannot fix it. `in_full` is for a caller who can."""
    if isinstance(error, HTTPError):
        return error
    http_error = to_http_error(error)
    if isinstance(error, errors.APIError) and error._should_retry is False:
        http_error.headers = {**(http_error.headers or {}), "X-Should-Retry": "false"}
    if not isinstance(error, errors.HFClientError):
        logger.error("A request failed.", exc_info=error)
    elif http_error.status >= 500:
        logger.warning("A request failed. %s: %s", type(error).__name__, error)
        if in_full:
            http_error.message = f"{type(error).__name__}: {error}"
    return http_error


def to_http_error(error: Exception) -> HTTPError:
    for error_class, (code, message) in PERMANENT_ERRORS.items():
        if isinstance(error, error_class):
            return HTTPError(500, code, message, headers={"X-Should-Retry": "false"})
    match error:
        case errors.Unsupported(code="wrong_task"):
            return HTTPError(400, "wrong_task", str(error))
        case errors.BadRequest(code="wrong_task"):
            return HTTPError(400, "wrong_task", error.message)
        case errors.Unsupported():
            return HTTPError(400, "unsupported", str(error))
        case errors.UsageError(code="limit_exceeded" | "nothing_to_quote" | "limit_too_small" as code):
            return HTTPError(400, code, str(error))
        case errors.OutputInvalid(code="ambiguous_quote"):
            message = f"{errors.summary(error)} Send a locale, such as en_GB."
            return HTTPError(422, "ambiguous_quote", message, failed_generation=_answer(error.result))
        case errors.UsageError():
            return invalid_request(str(error))
        case errors.ContextOverflow():
            return overflow_error(error)
        case errors.BadRequest():
            return invalid_request(error.message)
        case errors.OutputError():
            code = "output_truncated" if isinstance(error, errors.OutputTruncated) else "output_invalid"
            # Its hint is for Python callers.
            return HTTPError(422, code, errors.summary(error), failed_generation=_answer(error.result))
        case errors.RateLimited():
            return retry_later(429, "rate_limit_exceeded", "The upstream is overloaded.", error.retry_after)
        case errors.ModelLoading():
            return model_loading()
        case errors.ConnectionFailed():
            return HTTPError(500, "upstream_unreachable", "The upstream could not be reached.")
        case errors.RequestTimeout():
            return HTTPError(504, "timeout", "The model did not answer within this server's time limits.")
        case errors.StreamInterrupted():
            return HTTPError(500, "interrupted", "The model's answer ended before it was complete.")
        case errors.ServerError():
            return HTTPError(500, "generation_failed", f"{ERROR_PREFIXES['generation']}: {error.message}")
        case errors.HFClientError():
            return HTTPError(500, "upstream_protocol", "The upstream's reply could not be understood.")
    return HTTPError(500, "internal_error", "The server failed. Its log says why.")


def _answer(result: Result) -> str:
    calls = result.choices[0].message.tool_calls if isinstance(result, ChatCompletion) else None
    return (
        "\n".join(f"{call.function.name}({call.function.arguments})" for call in calls or ()) or result.text
    )


def overflow_error(
    error: errors.ContextOverflow, advice: str = "Shorten the prompt, or ask for fewer tokens."
) -> HTTPError:
    """Uses OpenAI's wording, which clients match on, ours included."""
    if error.context_length is None:
        message = f"The request exceeds the model's maximum context length: {error.message}"
    else:
        prompt = f", and the prompt has {error.prompt_tokens} input tokens" if error.prompt_tokens else ""
        message = f"This model's maximum context length is {error.context_length} tokens{prompt}. {advice}"
    return HTTPError(400, "context_length_exceeded", message)
