"""Read a request's JSON, within limits. The parser holds the GIL, and a value of 3 bytes may take 70."""

import json
import re

import pydantic
import pydantic_core

from hfclient.isolation import expect_delay
from hfclient.limits import Limit
from hfclient.server.errors import HTTPError, invalid_request, shorten
from hfclient.types.json import Json

BODY_VALUES = Limit(300_000, "JSON values", "Send less in one request.")
# The parser enforces these two.
BODY_NESTING = Limit(200, "levels of JSON nesting", "Flatten it. In a schema, use $ref.")
NUMBER_DIGITS = Limit(4_300, "digits", "Send a smaller number.")

_BRIEF_BYTES = 64 * 1024
# A data URL, or Anthropic's bare base64 of a PNG, JPEG, GIF or WebP. In a text that only shows such JSON,
# the quotes are escaped.
_PICTURE = re.compile(
    rb'"(?:image_)?url"\s{0,9}:\s{0,9}"data:image|"data"\s{0,9}:\s{0,9}"(?:iVBOR|/9j/|R0lGOD|UklGR)'
)
_PICTURE_START = 48  # bytes, at least as many as that matches


class PictureBytes:
    """Counts the bytes of a body's pictures while it arrives."""

    def __init__(self) -> None:
        self._total = self._read = 0
        self._is_inside = False

    def count(self, body: bytearray) -> int:
        """`body` has only grown since the last call."""
        while True:
            if self._is_inside:
                quote = body.find(b'"', self._read)
                end = len(body) if quote < 0 else quote
                self._total, self._read, self._is_inside = self._total + end - self._read, end, quote < 0
                if self._is_inside:
                    return self._total
            if not (start := _PICTURE.search(body, self._read)):
                self._read = max(self._read, len(body) - _PICTURE_START)
                return self._total
            self._read, self._is_inside = start.end(), True


def parse_body(body: bytes) -> Json:
    if len(body) > _BRIEF_BYTES:
        expect_delay()
        _check_values(body)
    try:
        data = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise _unreadable(body, str(error)) from None
    if not isinstance(data, dict):
        raise invalid_request("The body must be a JSON object.")
    return data


def invalid_field(error: pydantic.ValidationError, *parents: str) -> HTTPError:
    """The first of Pydantic's complaints. `parents` is the path to what it validated."""
    first = error.errors(include_url=False, include_input=False)[0]
    location = ".".join(map(str, (*parents, *first["loc"])))[:200]
    message = "Input should be an object" if first["type"] == "model_type" else shorten(first["msg"], 300)
    return invalid_request(f"{location}: {message}.", location)


def _check_values(body: bytes) -> None:
    """Count the values without making them. An empty array or object counts as two."""
    if _count_values(body) <= BODY_VALUES.maximum:  # even with the punctuation inside strings
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    BODY_VALUES.check(unescaped.count(b'"') // 4, "The body")  # a value and its key have four at most
    outside_strings = bytearray()
    for piece in unescaped.split(b'"')[::2]:  # `join` would take 80 bytes for each
        outside_strings += piece
    BODY_VALUES.check(_count_values(outside_strings), "The body")


def _count_values(text: bytes | bytearray) -> int:
    """Each value but the outermost follows a comma or an opening bracket."""
    return 1 + sum(map(text.count, (b",", b"[", b"{")))


def _unreadable(body: bytes, reason: str) -> Exception:
    if reason.startswith("recursion limit"):
        return BODY_NESTING.error("The body")
    if reason.startswith("number out of range"):
        return NUMBER_DIGITS.error("A number in the body")
    message = f"The body is not JSON: {reason}."
    # JSON's grammar allows half of a surrogate pair, and JavaScript writes one after slicing an emoji.
    try:
        json.dumps(json.loads(body.decode(errors="surrogatepass")), ensure_ascii=False).encode()
    except UnicodeEncodeError as failure:
        message = (
            f"A JSON string holds the lone surrogate \\u{ord(failure.object[failure.start]):04x}, which is "
            "half of a character. Cut text only between characters, or remove it."
        )
    except (ValueError, RecursionError):
        pass
    return HTTPError(400, "invalid_json", message)
