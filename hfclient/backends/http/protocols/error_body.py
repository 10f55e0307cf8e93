"""Find the cause in an error body, whichever server wrote it and however many proxies wrapped it."""

import html
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from hfclient.types.json import Json, objects_in

_MAX_DEPTH = 8
_MESSAGE_KEYS = ("message", "error", "detail", "errors", "msg")
# These quote the request or the model, whose words must not be taken for the server's.
_ECHO_KEYS = ("input", "failed_generation", "flagged_input")
_PAGE = re.compile(r"\s*<(!doctype html|!--|\?xml|html|head|body|title|h1|center|div|p\b)", re.IGNORECASE)
_UNSEEN = re.compile(r"<(script|style|svg)\b.*?(</\1>|\Z)|<!--.*?(-->|\Z)", re.IGNORECASE | re.DOTALL)
_TITLE = re.compile(r"<title\b[^<>]*>([^<]*)", re.IGNORECASE)
_TAG = re.compile(r"<[^<>]*(>|\Z)")
_MAX_PAGE_TEXT = 200


class ErrorBody(NamedTuple):
    """An error body, parsed and with its secrets redacted."""

    data: Any
    """Its JSON, or else its text."""
    fields: Json
    """The object that describes the error."""
    message: str | None
    words: list[str]
    """Every string in it that the server wrote itself, codes included."""


def parse_error_body(text: str, redact: Callable[[str], str]) -> ErrorBody:
    text = redact(text)
    try:
        data = _clean(json.loads(text), redact)
    except (ValueError, RecursionError):
        return ErrorBody(text, {}, page_text(text, redact), [text])
    return ErrorBody(data, _error_object(data), _message(data), _words(data))


def page_text(text: str, redact: Callable[[str], str]) -> str | None:
    """What an HTML page says, in one line: all of it if that is short, and else its title."""
    if not _PAGE.match(text):
        return None
    text = _UNSEEN.sub(" ", text)
    found = _TITLE.search(text)
    title, content = (
        redact(" ".join(html.unescape(_TAG.sub(" ", part)).split()))
        for part in (found[1] if found else "", _TITLE.sub(" ", text))
    )
    if title and len(content) > _MAX_PAGE_TEXT:
        return title
    if title in content:
        return content or None
    return f"{title}: {content}" if content else title


def _clean(value: Any, redact: Callable[[str], str]) -> Any:
    """Redacts again, now that escapes hide nothing, and replaces lone surrogates, which cannot be printed."""
    if isinstance(value, dict):
        return {_clean(key, redact): _clean(item, redact) for key, item in value.items()}
    if isinstance(value, list):
        return [_clean(item, redact) for item in value]
    return redact(value).encode(errors="replace").decode() if isinstance(value, str) else value


def _error_object(data: Any) -> Json:
    if isinstance(data, list):  # Gemini
        data = next(iter(objects_in(data)), None)
    if not isinstance(data, dict):
        return {}
    places = [data, *objects_in(data.get("choices")), *objects_in([data.get("x_groq")])]
    place = next((one for one in places if one.get("error")), data)
    inner = place.get("error") or place.get("detail")
    return inner if isinstance(inner, dict) else place


def _unquoted(value: Any) -> Any:
    """A proxy may pass its upstream's JSON on as a string."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def _message(value: Any, depth: int = 0) -> str | None:
    if depth > _MAX_DEPTH or not isinstance(value, str | list | dict):
        return None
    if isinstance(value, str):
        inner = _unquoted(value)
        return (None if inner is value else _message(inner, depth + 1)) or value or None
    if isinstance(value, list):
        return "; ".join(filter(None, (_message(item, depth + 1) for item in value[:20]))) or None
    fields = _error_object(value)
    message = next(filter(None, (_message(fields.get(key), depth + 1) for key in _MESSAGE_KEYS)), None)
    if message and isinstance(location := fields.get("loc"), list):  # Pydantic's validation errors
        return f"{'.'.join(map(str, location))}: {message}"
    # OpenRouter's own message is only "Provider returned error".
    metadata = fields.get("metadata")
    cause = _message(metadata.get("raw"), depth + 1) if isinstance(metadata, dict) else None
    if message and cause and cause not in message:
        return f"{message.rstrip('.')}: {cause}"
    return message or cause


def _words(value: Any, depth: int = 0) -> list[str]:
    value = _unquoted(value)
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _ECHO_KEYS]
    if isinstance(value, list) and depth <= 2 * _MAX_DEPTH:
        return [word for item in value for word in _words(item, depth + 1)]
    return [value] if isinstance(value, str) else []
