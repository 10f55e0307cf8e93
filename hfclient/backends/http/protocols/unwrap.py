"""Take an answer back out of the `{"value": ...}`, for servers whose schemas must be objects."""

import json
import re

from hfclient.structured.streaming.json_text import extract_json

KEY = "value"
_OPENING = re.compile(rf'\s*\{{\s*"{KEY}"\s*:\s*(?=\S)')


class ValueFilter:
    """Passes the value on as it arrives. Text without the wrapper is left whole for validation to judge."""

    stopped = False

    def __init__(self) -> None:
        self._held: list[str] = []
        self._inside = False

    def feed(self, text: str) -> str:
        self._held.append(text)
        if not self._inside:
            # The opening comes first or not at all.
            opening = _OPENING.match("".join(self._held)) if len(self._held) < 64 else None
            # A number waits for the closing brace, which alone shows that it is whole.
            if opening is None or opening.string[opening.end()] in "-0123456789":
                return ""
            self._inside, self._held = True, [opening.string[opening.end() :]]
        text = "".join(self._held)
        passed = text.rstrip().removesuffix("}").rstrip()  # the last brace so far may be the wrapper's
        self._held = [text[len(passed) :]]
        return passed

    def flush(self) -> str:
        text, self._held = "".join(self._held), []
        if self._inside:
            return ""
        opening = _OPENING.match(extract_json(text))
        if opening and opening.string.endswith("}"):
            return opening.string[opening.end() :].removesuffix("}").rstrip()
        return text


class StringFilter:
    """The text of a wrapped string, which is only known at its end."""

    stopped = False

    def __init__(self) -> None:
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        self._held.append(text)
        return ""

    def flush(self) -> str:
        text, self._held = "".join(self._held), []
        try:
            value = json.loads(extract_json(text))[KEY]
        except (ValueError, TypeError, KeyError, RecursionError):
            return text
        return value if isinstance(value, str) else text
