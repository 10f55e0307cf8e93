"""Decode a server's error as one of ours. Proxies mix the protocols' shapes, so one decoder knows all."""

import email.utils
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from hfclient import errors
from hfclient.backends.http.protocols import tgi

_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum context length"
    r"|(exceeds?|longer than) the .{0,30}(context|maximum allowed length)"
    r"|context size has been exceeded|`inputs` (tokens \+|must have less than)",
    re.IGNORECASE,
)
_OVERFLOW_COUNTS = [
    re.compile(r"must be <= (?P<limit>\d+)\. Given: (?P<prompt>\d+)"),
    re.compile(r"less than (?P<limit>\d+) tokens\. Given: (?P<prompt>\d+)"),
    re.compile(
        r"context length is (?P<limit>\d+)(.*?(?P<prompt>\d+) (in |input tokens|tokens\. ))?", re.DOTALL
    ),
]
_LOADING = re.compile(
    r"model_pending_deploy|estimated_time|is currently loading|(^|\x22)loading model", re.IGNORECASE
)
_BUSY = re.compile(r"overloaded|queue is full|server busy|waiting timeout", re.IGNORECASE)
_PAUSED = re.compile(r"endpoint is paused|Bad Request: Invalid state", re.IGNORECASE)

_HINTS: dict[type[errors.APIError], str] = {
    errors.AuthError: "Pass a valid api_key=. For Hugging Face's hosts, setting HF_TOKEN also works.",
    errors.PaymentRequired: "Add credit to the account, or use another endpoint.",
    errors.NotFound: "Check the model's name and base_url.",
    errors.EndpointPaused: "Resume the endpoint in its settings; requests do not wake a paused one.",
    errors.RateLimited: "Send fewer requests at once, or raise max_retries=.",
    errors.ModelLoading: "Try again soon, or let the call wait with wait_for_model=True.",
    errors.ContextOverflow: "Shorten the prompt, or lower max_tokens.",
}
_CONSTRAINT_HINT = (
    "The request carried a grammar (response_format), which servers can fail on, above all in a batch. "
    'Try a simpler one, another server, or backend="local".'
)


def request_id(headers: Mapping[str, str]) -> str | None:
    return headers.get("x-request-id") or headers.get("x-amzn-trace-id") or headers.get("x-amz-cf-id")


def is_error(payload: Any) -> bool:
    return isinstance(payload, dict) and (bool(payload.get("error")) or payload.get("object") == "error")


def decode_error(
    status: int,
    text: str,
    headers: Mapping[str, str],
    *,
    redact: Callable[[str], str],
    can_sleep: bool,
    constrained: bool,
) -> errors.APIError:
    """`text` is the body, or an error event in a 200. With `can_sleep`, a bare 502 or 503 is a cold start."""
    text = redact(text)
    try:
        # Redacted again once decoded, because JSON escapes can hide a key.
        body: Any = json.loads(
            text,
            object_hook=lambda node: {k: redact(v) if isinstance(v, str) else v for k, v in node.items()},
        )
    except (ValueError, RecursionError):
        body = text
    fields: dict[str, Any] = body if isinstance(body, dict) else {}
    if isinstance(fields.get("error"), dict):
        fields = fields["error"]
    said = (
        fields.get("message") or fields.get("error") or fields.get("detail") or headers.get("x-error-message")
    )
    message = said if isinstance(said, str) else text.strip()
    in_band = status < 300
    if in_band:
        status = _status_of_event(fields, message)
    kind = _classify(status, text, fields, can_sleep=can_sleep and not in_band)
    code, hint = None, _HINTS.get(kind)
    if 300 <= status < 400:
        code = "redirect"
        hint = f"Redirects are not followed. If {headers.get('location')} is right, make it the base_url."
    elif kind is errors.ServerError and constrained and status not in (502, 503, 504):
        code, hint = "constraint_failed", _CONSTRAINT_HINT
    shown = " ".join(message[:500].split()).rstrip(".") or "no message"
    text = f"The server {'reported an error' if in_band else 'answered'} ({status}): {shown}."
    retry_after = _retry_after(headers)
    if retry_after and kind in (errors.RateLimited, errors.ServerError):
        text += f" It asked for a wait of {retry_after:g} s."
    error = kind(
        text,
        code=code,
        hint=hint,
        status=status,
        message=message,
        body=body,
        request_id=request_id(headers),
        retry_after=retry_after,
    )
    if isinstance(error, errors.ContextOverflow):
        counts = next((m.groupdict() for pattern in _OVERFLOW_COUNTS if (m := pattern.search(message))), {})
        error.prompt_tokens = _count(fields.get("n_prompt_tokens", counts.get("prompt")))
        error.context_length = _count(fields.get("n_ctx", counts.get("limit")))
    return error


def _count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[0-9]{1,12}", str(value)) else None


def _status_of_event(fields: dict[str, Any], message: str) -> int:
    codes = [
        tgi.event_status(fields.get("error_type"), message),
        *(_count(fields.get(key)) for key in ("code", "http_status_code", "status")),
        400 if fields.get("type") == "invalid_request_error" else None,
        429 if fields.get("code") == "rate_limit_exceeded" else None,
    ]
    return next((code for code in codes if code and 400 <= code < 600), 500)


def _classify(status: int, text: str, fields: dict[str, Any], *, can_sleep: bool) -> type[errors.APIError]:
    text = text[:4000]
    if status in (401, 403):
        return errors.AuthError
    if status == 402 or "insufficient_quota" in (fields.get("code"), fields.get("type")):
        return errors.PaymentRequired
    if status == 429:
        return errors.RateLimited
    if _OVERFLOW.search(text):
        return errors.ContextOverflow
    if _PAUSED.search(text):
        return errors.EndpointPaused
    if fields.get("code") == "model_pending_deploy" or (status >= 500 and _LOADING.search(text)):
        return errors.ModelLoading
    if status in (502, 503) and can_sleep and not _BUSY.search(text):
        return errors.ModelLoading
    if status in (404, 410) or fields.get("code") == "model_not_supported":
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
