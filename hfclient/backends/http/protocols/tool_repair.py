"""Mend the tool-call deltas of one choice."""

import json
from dataclasses import dataclass, field

from hfclient.errors import ProtocolError
from hfclient.types.json import Json, drop_nulls, objects_in

# TGI before 3.2 declines to call a tool by calling one of these, with its answer as the argument.
_DECLINED = {"no_tool": "content", "notify_error": "error"}


@dataclass
class _Call:
    number: int
    index: int | None
    id: str | None
    name: object = None
    arguments: list[str] = field(default_factory=list)

    def is_whole(self) -> bool:
        if not self.arguments[-1].rstrip().endswith("}"):
            return False
        try:
            json.loads("".join(self.arguments))
        except (ValueError, RecursionError):
            return False
        return True


class CallRepairer:
    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._wrapper: list[str] | None = None

    @property
    def is_holding(self) -> bool:
        return self._wrapper is not None

    def mend(self, delta: Json, reason: str | None) -> None:
        calls = delta.pop("tool_calls", [])
        if isinstance(calls, dict):
            function = calls.get("function")
            if not self._calls and isinstance(function, dict) and not function.get("name"):
                self._wrapper = self._wrapper or []
                self._wrapper.append(str(function.get("arguments") or ""))
                calls = []
            else:
                calls = [calls]
        if reason and self._wrapper is not None:
            calls = self._unwrap(reason)
        if (answer := _declined(calls)) is not None:
            delta["content"], calls = answer, []
        for call in objects_in(calls):
            self._mend_call(call)
        if calls != []:
            delta["tool_calls"] = calls

    def _mend_call(self, call: Json) -> None:
        drop_nulls(call)
        if type(call.get("id")) is int:
            call["id"] = str(call["id"])
        if isinstance(function := call.get("function"), dict):
            drop_nulls(function)
            if "parameters" in function:  # TGI 1.4
                function.setdefault("arguments", function["parameters"])
            if isinstance(function.get("arguments"), dict):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if type(call.get("index", 0)) is int and isinstance(call.get("id", ""), str):
            call["index"] = self._number(call, function if isinstance(function, dict) else {})

    def _number(self, call: Json, function: Json) -> int:
        """Some servers leave out a call's index, give every call the same index, or the same id."""
        index, identity, name = call.get("index"), call.get("id") or None, function.get("name")
        fits = [
            known
            for known in self._calls
            if (index is None or known.index in (None, index))
            and (identity is None or known.id in (None, identity))
        ]
        # A name begins a call, unless the call that it could belong to has that name and is still open.
        known = fits[-1] if fits else None
        if known is None or (
            name and known.name and (name != known.name or (function.get("arguments") and known.is_whole()))
        ):
            self._calls.append(known := _Call(len(self._calls), index, identity))
        known.name = known.name or name
        known.arguments.append(str(function.get("arguments", "")))
        return known.number

    def _unwrap(self, reason: str) -> list[Json]:
        """TGI before 3.2 streams `{"function": {"_name": ..., <arguments>}}`, then its end token."""
        text, self._wrapper = "".join(self._wrapper or ()).lstrip(), None
        try:
            arguments = json.JSONDecoder().raw_decode(text)[0]["function"]
            name = arguments.pop("_name")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            if reason == "length":  # a call without a name, which the client reports as cut off
                return [{"type": "function", "function": {"arguments": text}}]
            raise ProtocolError(
                "choices.delta.tool_calls: the call has no name, and is not in TGI's wrapper."
            ) from None
        return [{"id": "0", "type": "function", "function": {"name": name, "arguments": arguments}}]


def _declined(calls: object) -> object:
    """The text of a call that declines to call. Only old TGI has these ids with an object as arguments."""
    match calls:
        case [{"id": 0 | "0", "function": {"name": str(name), "arguments": dict(arguments)}}] if (
            name in _DECLINED
        ):
            return arguments.get(_DECLINED[name], "")
    return None
