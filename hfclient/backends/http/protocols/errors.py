"""Decode a server's error as one of ours. Proxies mix the protocols' shapes, so one decoder knows all."""

import email.utils
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from hfclient import errors
from hfclient.backends.base import AnswerRejected
from hfclient.backends.http.protocols import overflow, tgi
from hfclient.backends.http.protocols.base import read_count
from hfclient.backends.http.protocols.error_body import ErrorBody, parse_error_body
from hfclient.backends.retry import MAX_RETRY_AFTER
from hfclient.types.json import Json

# Groq's, and that of `hfclient serve`.
_REJECTED_CODES = {
    *("tool_use_failed", "json_validate_failed", "output_parse_failed"),
    *("output_invalid", "output_truncated"),
}
_GROQ_TRUNCATED = "max completion tokens reached"  # it stands in place of the failed answer
_NO_MODEL_CODES = {
    *("model_not_found", "model_not_supported", "model_not_available", "model_decommissioned"),
    *("invalid_model", "unknown_model", "DeploymentNotFound"),
}
# Some providers answer 400 to these too.
_NO_MODEL = re.compile(
    r"\bmodel:? (\S+ )?(is |was |does )?not (found|exist)|not a valid model|no such model"
    r"|(invalid|unknown) model( name\b|:)|server is pinned to",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(r"API key (not valid|expired)|(incorrect|invalid) API key", re.IGNORECASE)
_NO_CREDIT = re.compile(r"credit balance is too low|insufficient (balance|credits)", re.IGNORECASE)
_LOADING = re.compile(
    r"model_pending_deploy|estimated_time|is currently loading|(^|\x22)loading model", re.IGNORECASE
)
_BUSY = re.compile(
    r"overloaded|queue is full|server (is )?(too )?busy|waiting timeout|too many (concurrent )?requests"
    r"|(high|heavy) (demand|traffic|load)|(over|at) capacity|capacity (is )?(exceeded|exhausted)",
    re.IGNORECASE,
)
# llama.cpp sends these with a 500. The second is for a chat with an embedding model.
_NEVER_PASSES = ("image input is not supported", "does not logits computation")
_FAILED = re.compile(r"endpoint is in error", re.IGNORECASE)
_PAUSED = re.compile(r"endpoint is paused|Bad Request: Invalid state", re.IGNORECASE)

_NEEDS_TLS = re.compile(r"HTTP request (was sent )?to (an )?HTTPS|plain HTTP to an SSL", re.IGNORECASE)
_GATEWAY_TIMEOUTS = (504, 524)  # the second is Cloudflare's
SLOW_SECONDS = 1.0  # a gateway that gives up sooner was not waiting for the model

SHORTEN_PROMPT = "Shorten the prompt, or lower max_tokens."
READ_LOGS = "Read the endpoint's logs, mend its settings, and start it again."
_HINTS: dict[type[errors.APIError], str] = {
    errors.EndpointFailed: READ_LOGS,
    errors.AuthError: (
        "Pass a valid api_key=. For Hugging Face's hosts, you can also set HF_TOKEN, or log in again."
    ),
    errors.PaymentRequired: "Add credit to the account, or use another endpoint.",
    errors.NotFound: "Check the model's name and base_url.",
    errors.EndpointPaused: "Resume the endpoint in its settings; requests do not wake a paused one.",
    errors.RateLimited: "Send fewer requests at once, or raise max_retries=.",
    errors.ModelLoading: "Try again soon, or let the call wait with wait_for_model=True.",
    errors.ContextOverflow: SHORTEN_PROMPT,
}
_CONSTRAINT_HINT = (
    "The request carried a grammar (response_format), which servers can fail on, above all in a batch. "
    'Try a simpler one, another server, or backend="local".'
)
_GATEWAY_HINT = (
    "A gateway gave up waiting for the whole answer. Stream it, so that the connection is never silent, "
    "ask for fewer tokens, or raise the gateway's timeout."
)


def request_id(headers: Mapping[str, str]) -> str | None:
    return headers.get("x-request-id") or headers.get("x-amzn-trace-id") or headers.get("x-amz-cf-id")


def is_error(payload: Any) -> bool:
    if not isinstance(payload, dict):
        return False
    if isinstance(groq := payload.get("x_groq"), dict) and groq.get("error"):  # why it stopped a stream
        return True
    return bool(payload.get("error")) or "error" in (payload.get("object"), payload.get("type"))


def says_loading(error: errors.APIError) -> bool:
    """Whether a cold start was told in words, and not inferred from a bare status."""
    return _LOADING.search(str(error.body)[:4000]) is not None


def decode_error(
    status: int,
    text: str,
    headers: Mapping[str, str],
    *,
    redact: Callable[[str], str],
    can_sleep: bool,
    constrained: bool,
    sent: Json | None = None,
    generating: float = 0.0,
) -> errors.APIError:
    """`text` is the body, or an error event in a 200. With `can_sleep`, a bare 502 or 503 is a cold start.

    `sent` is the request's body, and `generating` the seconds that it waited for an unstreamed answer.
    """
    body = parse_error_body(text, redact)
    message = redact(body.message or headers.get("x-error-message") or text.strip())
    message = message.encode(errors="replace").decode()
    in_band = status < 300
    if in_band:
        status = _status_of_event(body.fields, message)
    kind = _classify(status, text, body, can_sleep=can_sleep and not in_band)
    if kind is errors.EndpointFailed and _FAILED.search(str(sent)):  # it only quotes the prompt
        kind = errors.BadRequest
    code, hint = None, _HINTS.get(kind)
    retry_after = _retry_after(headers)
    timed_out = kind is errors.ServerError and status in _GATEWAY_TIMEOUTS and not in_band
    # The same request would take as long again, and each try is generated and paid for.
    is_too_slow = timed_out and generating >= SLOW_SECONDS and retry_after is None
    if 300 <= status < 400:
        code = "redirect"
        hint = f"Redirects are not followed. If {headers.get('location')} is right, make it the base_url."
    elif kind is errors.BadRequest and body.fields.get("code") == "wrong_task":  # `hfclient serve`
        code = "wrong_task"
    elif timed_out and generating:
        code, hint = "gateway_timeout", _GATEWAY_HINT
    elif kind is errors.ServerError and constrained and status not in (502, 503, *_GATEWAY_TIMEOUTS):
        code, hint = "constraint_failed", _CONSTRAINT_HINT
    elif kind is errors.RateLimited and (retry_after or 0) > MAX_RETRY_AFTER:
        hint = "That is too long to retry. Call again after it, or raise the account's quota."
    elif kind is errors.BadRequest and _NEEDS_TLS.search(text[:4000]):
        hint = "This port speaks TLS, so write https:// in its URL."
    elif kind is errors.ContextOverflow or status == 413:
        hint = overflow.blame_definitions(sent or {}) or hint or "Send less, or raise the server's limit."
    shown = " ".join(message[:500].split()).rstrip(".") or "no message"
    text = f"The server {'reported an error' if in_band else 'answered'} ({status}): {shown}."
    if is_too_slow:
        text += f" That was after {generating:.0f} s."
    if retry_after and kind in (errors.RateLimited, errors.ServerError):
        text += f" It asked for a wait of {retry_after:g} s."
    error = kind(
        text,
        code=code,
        hint=hint,
        status=status,
        message=message,
        body=body.data,
        request_id=request_id(headers),
        retry_after=retry_after,
    )
    if not in_band:
        advice = headers.get("x-should-retry", "").lower()
        error._should_retry = {"true": True, "false": False}.get(advice, False if is_too_slow else None)
    if isinstance(error, errors.ContextOverflow):
        prompt_tokens, context_length = overflow.read_counts(message[:4000])
        error.prompt_tokens = read_count(body.fields.get("n_prompt_tokens", prompt_tokens))
        error.context_length = read_count(body.fields.get("n_ctx", context_length))
    if isinstance(error, AnswerRejected):
        answer = _failed_generation(body)
        error.is_truncated = answer.startswith(_GROQ_TRUNCATED) or "output_truncated" in body.words
        error.answer = "" if answer.startswith(_GROQ_TRUNCATED) else answer
        if "ambiguous_quote" in body.words:
            error.code = "ambiguous_quote"
    return error


def _failed_generation(body: ErrorBody) -> str:
    """Groq puts it inside `error`, and `hfclient serve` beside it."""
    outer = body.data if isinstance(body.data, dict) else {}
    answer = body.fields.get("failed_generation") or outer.get("failed_generation") or ""
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def _status_of_event(fields: dict[str, Any], message: str) -> int:
    codes = [
        tgi.event_status(fields.get("error_type"), message),
        *(read_count(fields.get(key)) for key in ("code", "http_status_code", "status_code", "status")),
        400 if fields.get("type") == "invalid_request_error" else None,
        429 if fields.get("code") == "rate_limit_exceeded" else None,
    ]
    return next((code for code in codes if code and 400 <= code < 600), 500)


def _classify(status: int, text: str, body: ErrorBody, *, can_sleep: bool) -> type[errors.APIError]:
    fields, words, said = body.fields, set(body.words), "\n".join(body.words)[:4000]
    if status in (401, 403):
        return errors.AuthError
    if status == 402 or "insufficient_quota" in words:
        return errors.PaymentRequired
    if status == 429:
        return errors.RateLimited
    if words & {*_REJECTED_CODES, "ambiguous_quote"} or "failed_generation" in fields:
        return AnswerRejected
    if overflow.is_overflow(said):
        return errors.ContextOverflow
    if status == 400 and _BAD_KEY.search(said):
        return errors.AuthError
    if status == 400 and _NO_CREDIT.search(said):
        return errors.PaymentRequired
    if any(refusal in said for refusal in _NEVER_PASSES):
        return errors.BadRequest
    text = text[:4000]
    if _PAUSED.search(said):
        return errors.EndpointPaused
    if status >= 400 and _FAILED.search(said):
        return errors.EndpointFailed
    if fields.get("code") == "model_pending_deploy" or (status >= 500 and _LOADING.search(text)):
        return errors.ModelLoading
    if status in (400, 422) and (words & _NO_MODEL_CODES or _NO_MODEL.search(said)):
        return errors.NotFound
    if words & {"model_not_found", "model_not_supported"}:  # proxies send these with a 500 or a 503
        return errors.NotFound
    if status in (502, 503) and can_sleep and not (_BUSY.search(text) or "Unhealthy" in words):  # TEI
        return errors.ModelLoading
    if status in (404, 410):
        return errors.NotFound
    if status >= 500 or status in (408, 409, 424) or fields.get("error_type") == "generation":
        return errors.ServerError
    return errors.BadRequest if status >= 400 else errors.APIError


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if 0 <= seconds < math.inf:
            return seconds
    if date := email.utils.parsedate_tz(headers.get("retry-after", "")):
        try:
            return max(0.0, email.utils.mktime_tz(date) - time.time())
        except (ValueError, OverflowError):
            return None
    return None
