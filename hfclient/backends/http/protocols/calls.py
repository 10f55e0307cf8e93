"""Tell apart the tool calls in one choice's deltas, so that each is passed on exactly once.

Servers leave out a call's index or id, give all calls the same one, give each fragment a new one, send `{}`
before the real arguments, and repeat a finished call. A fragment cannot be taken back once it is passed on,
so whatever may still turn out to be one of these waits for the end of the choice.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from hfclient.errors import ProtocolError
from hfclient.structured.streaming.json_text import is_complete_json
from hfclient.types.json import Json
from hfclient.types.wire import FunctionDelta, ToolCallDelta

NO_INDEX = -1
"""Stands for the index that a server left out."""

_BLANK_SO_FAR = re.compile(r"\s*(\{\s*(\}\s*)?)?")
_PLACEHOLDER = re.compile(r"\A(\s*\{\s*\})+\s*(?=\{)")


@dataclass(slots=True, eq=False)
class _TrackedCall:
    """A call as the server has streamed it so far."""

    index: int
    id: str
    name: str = ""
    namesakes: "list[_TrackedCall]" = field(default_factory=list)
    """Earlier calls of the same name and id, or else index, which this one may only repeat or complete."""
    sent: list[str] = field(default_factory=list)
    unsent: list[str] = field(default_factory=list)
    provider_fields: Json = field(default_factory=dict)
    number: int | None = None
    """Its index in what we pass on, once it has begun there."""
    is_id_sent: bool = False

    @property
    def arguments(self) -> str:
        return "".join(self.sent + self.unsent)

    @property
    def is_blank(self) -> bool:
        return "".join(self.arguments.split()) in ("", "{}")

    @property
    def is_complete(self) -> bool:
        # The brace is checked first, to spare joining and parsing at every delta.
        last = next((piece for piece in reversed(self.unsent or self.sent) if piece.strip()), "}")
        return last.rstrip().endswith("}") and is_complete_json(self.arguments)


class CallTracker:
    """Passes on calls numbered from 0, each with its id and its name only once."""

    def __init__(self) -> None:
        self._calls: list[_TrackedCall] = []
        self._waiting: list[_TrackedCall] = []
        self._count = 0
        self._dropped_empty_call = False

    @property
    def has_blank_call(self) -> bool:
        return self._dropped_empty_call or any(call.is_blank for call in self._calls)

    def feed(self, fragments: list[ToolCallDelta]) -> list[ToolCallDelta]:
        """What can be passed on of one delta's fragments."""
        passed = []
        earlier = list(self._calls)
        for fragment in fragments:
            function = fragment.function or FunctionDelta()
            name, text = function.name or "", function.arguments or ""
            call = self._find(fragment.index, fragment.id or "", name, text, earlier)
            call.id, call.name = call.id or fragment.id or "", call.name or name
            call.provider_fields |= fragment.model_extra or {}
            if text:
                call.unsent.append(text)
            # Once a call waits, later ones do too, to keep their order.
            if call.number is not None or (call.name and not call.namesakes and not self._waiting):
                passed += self._send(call, last=False)
            elif call not in self._waiting:
                self._waiting.append(call)
        return passed

    def flush(self) -> list[ToolCallDelta]:
        """All that was held back."""
        waiting, self._waiting = self._waiting, []
        for call in waiting:
            is_empty = not (call.name or call.arguments) and (len(self._calls) > 1 or not call.id)
            self._dropped_empty_call |= is_empty
            namesakes = [other for other in call.namesakes if other in self._calls]
            if is_empty or any(_merge(call, other) for other in namesakes):
                self._calls.remove(call)
            elif namesakes and not call.name:
                raise _ambiguous(namesakes[-1])
        return [fragment for call in self._calls for fragment in self._send(call, last=True)]

    def _find(
        self, index: int, identity: str, name: str, text: str, earlier: list[_TrackedCall]
    ) -> _TrackedCall:
        """The call that a fragment belongs to, which may be a new one."""
        at_index = [call for call in self._calls if NO_INDEX in (index, call.index) or call.index == index]
        same_id = [call for call in self._calls if identity and call.id == identity]
        fits = [call for call in at_index if not (identity and call.id) or call.id == identity]
        if fits and not _begins_call(fits[-1], name, text):
            return fits[-1]
        if not fits and not name:
            for call in reversed(same_id or at_index):
                if not call.is_complete or (text and call.is_blank):
                    return call
        if index != NO_INDEX and at_index and at_index[-1] in earlier and _goes_on(at_index[-1], name, text):
            return at_index[-1]
        # Without ids, two whole calls in one delta are two calls.
        related = same_id or [call for call in fits if call in earlier or not name]
        if name and "".join(text.split()) == "{}":  # listed after a call with arguments, it is no placeholder
            related = [other for other in related if other in earlier or other.is_blank]
        call = _TrackedCall(
            index, identity, namesakes=[other for other in related if name in ("", other.name)]
        )
        self._calls.append(call)
        return call

    def _send(self, call: _TrackedCall, *, last: bool) -> list[ToolCallDelta]:
        fields: Json = call.provider_fields
        function = FunctionDelta(arguments=_take_arguments(call, last=last))
        if call.number is None:
            call.number, self._count = self._count, self._count + 1
            fields["type"], function.name = "function", call.name
        if call.id and not call.is_id_sent:
            fields["id"], call.is_id_sent = call.id, True
        call.provider_fields = {}
        if not (fields or function.arguments):
            return []
        return [ToolCallDelta(index=call.number, function=function, **fields)]


def _begins_call(known: _TrackedCall, name: str, text: str) -> bool:
    """Some servers repeat the name on every fragment, so only a new name, or new arguments, begin a call."""
    if name and known.name:
        return name != known.name or (text.lstrip()[:1] in ("", "{") and known.is_complete)
    return text.lstrip().startswith("{") and known.is_complete and not known.is_blank


def _goes_on(known: _TrackedCall, name: str, text: str) -> bool:
    """Whether a fragment with a new id, and the name again, brings what an unfinished call lacks."""
    if name != known.name or not text or known.is_complete:
        return False
    return not (known.arguments and text.lstrip().startswith("{"))


def _take_arguments(call: _TrackedCall, *, last: bool) -> str:
    text = "".join(call.unsent)
    if not call.sent:
        text = _PLACEHOLDER.sub("", text)
        if not last and _BLANK_SO_FAR.fullmatch(text):
            return ""
    call.unsent = []
    if text:
        call.sent.append(text)
    return text


def _merge(call: _TrackedCall, original: _TrackedCall) -> bool:
    """Makes one call of the two, if that is what they are."""
    before, after = _parse(original.arguments), _parse(call.arguments)
    is_same = json.dumps(before, sort_keys=True) == json.dumps(after, sort_keys=True)  # to Python, 1 == True
    if call.is_blank or (after is not None and is_same):
        if call.arguments.strip() and not original.id:
            raise _ambiguous(original)
    elif original.is_blank:
        if original.sent or not original.id:
            raise _ambiguous(original)
        original.unsent = call.unsent
    else:
        are_objects = isinstance(before, dict) and isinstance(after, dict)
        if are_objects and call.index == original.index and before.items() <= after.items():
            raise _ambiguous(original)  # it may be the same call, grown
        return False
    original.provider_fields |= call.provider_fields
    return True


def _parse(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None


def _ambiguous(call: _TrackedCall) -> ProtocolError:
    return ProtocolError(
        f"choices.delta.tool_calls: {call.name[:100]!r} comes twice under one index or id, "
        "and it is not clear whether that is one call or two.",
        hint="Ask without streaming, or update the server.",
    )
