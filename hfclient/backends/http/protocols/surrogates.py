"""Join UTF-16 surrogate pairs that a server split between two events, as JavaScript and Java ones can."""

import re
from typing import Any

from hfclient.errors import PARTIAL_TEXT_HINT, ProtocolError

_SURROGATE = re.compile("[\ud800-\udfff]")
# A token may be any part of a character, and these hold no part of the answer.
_TOKEN_LISTS = {"logprobs", "top_tokens", "tokens", "prefill"}

_Path = tuple[str, ...]


class SurrogateJoiner:
    """Holds back the half that ends a string, and puts it before the next string at the same place."""

    def __init__(self) -> None:
        self.held: dict[_Path, str] = {}

    def join(self, value: Any, path: _Path = ()) -> Any:
        """A copy of a payload in which every string is valid Unicode."""
        if isinstance(value, dict):
            return {_replaced(key): self.join(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.join(item, (*path, _place(item))) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if not _TOKEN_LISTS.isdisjoint(path):
            return _replaced(value)
        text = self.held.pop(path, "") + value
        if "\ud800" <= text[-1] <= "\udbff":
            text, self.held[path] = text[:-1], text[-1]
        text = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
        if lone := _SURROGATE.search(text):
            raise _lone_surrogate(path, lone[0])
        return text

    def check_complete(self) -> None:
        for path, half in self.held.items():
            raise _lone_surrogate(path, half)


def _place(item: object) -> str:
    """Choices and calls are told apart by their `index`. Content parts continue one another."""
    return str(item.get("index") or 0) if isinstance(item, dict) else "0"


def _replaced(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


def _lone_surrogate(path: _Path, half: str) -> ProtocolError:
    return ProtocolError(
        f"{_replaced('.'.join(path))[:200]}: the lone surrogate {half!a} is only half a character.",
        hint=PARTIAL_TEXT_HINT,
    )
