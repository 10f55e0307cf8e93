"""Mend the known ways in which servers depart from OpenAI's chat format.

Only absences, nulls and known other spellings are mended. A value of the wrong type is left as it is,
for validation to refuse by name.
"""

import json
import time
from dataclasses import dataclass, field
from typing import get_args

from hfclient.errors import ProtocolError
from hfclient.structured.streaming.json_text import is_complete_json
from hfclient.types.json import Json, drop_nulls, objects_in
from hfclient.types.wire import FinishReason, ServiceTier

_REASONS = {
    **{reason: reason for reason in get_args(FinishReason)},
    **dict.fromkeys(("eos", "eos_token", "stop_sequence", "end_turn", "complete"), "stop"),
    **dict.fromkeys(("max_tokens", "repetition"), "length"),
}
_ABORTS = ("abort", "error", "interrupt", "cancel", "timeout", "fail", "unload")
_OBJECTS = (None, "", "text_completion", "chat.completion", "chat.completion.chunk")
_TIERS = get_args(ServiceTier)
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
# TGI before 3.2 declines to call a tool by calling one of these, with its answer as the argument.
_DECLINED = {"no_tool": "content", "notify_error": "error"}


def standard_reason(reason: str) -> str | None:
    return _REASONS.get(reason.lower())


def is_abort(reason: str) -> bool:
    return any(word in reason.lower() for word in _ABORTS)


class ChunkRepairer:
    """Mends the chunks of one reply in place."""

    def __init__(self, model: str) -> None:
        self._defaults = {"id": "", "created": int(time.time()), "model": model}
        self._calls: dict[str, _ToolCallRepairer] = {}

    def repair(self, chunk: Json) -> None:
        drop_nulls(chunk)
        for key, value in self._defaults.items():
            chunk.setdefault(key, value)
        if chunk.get("object") in _OBJECTS:
            chunk["object"] = "chat.completion.chunk"
        if isinstance(chunk.get("service_tier"), str) and chunk["service_tier"] not in _TIERS:
            del chunk["service_tier"]
        if isinstance(chunk.get("usage"), dict):
            chunk.setdefault("choices", [])
            _repair_usage(chunk)
        for position, choice in enumerate(objects_in(chunk.get("choices"))):
            drop_nulls(choice)
            choice.setdefault("index", position)
            reason = choice.setdefault("finish_reason", None)
            if isinstance(reason, str):
                choice["finish_reason"] = standard_reason(reason)
            if isinstance(choice.get("logprobs"), dict):
                _repair_logprobs(choice["logprobs"])
            if isinstance(delta := choice.setdefault("delta", {}), dict):
                self._repair_delta(delta, choice["index"], choice["finish_reason"])

    def _repair_delta(self, delta: Json, index: object, reason: str | None) -> None:
        drop_nulls(delta)
        if delta.get("role") == "":
            del delta["role"]
        if "reasoning_content" in delta and not delta.get("reasoning"):
            delta["reasoning"] = delta["reasoning_content"]
        if "tool_calls" in delta or str(index) in self._calls:
            self._calls.setdefault(str(index), _ToolCallRepairer()).repair(delta, reason)

    @property
    def has_buffered_call(self) -> bool:
        """Whether part of a tool call is waiting for the finish reason."""
        return any(calls.has_buffered_call for calls in self._calls.values())


def _repair_usage(chunk: Json) -> None:
    usage = chunk["usage"]
    drop_nulls(usage)
    for details in objects_in(list(usage.values())):
        drop_nulls(details)
    if "prompt_tokens" not in usage or "completion_tokens" not in usage:
        del chunk["usage"]  # better none than invented
    elif type(usage["prompt_tokens"]) is int and type(usage["completion_tokens"]) is int:
        usage.setdefault("total_tokens", usage["prompt_tokens"] + usage["completion_tokens"])


def _repair_logprobs(logprobs: Json) -> None:
    logprobs.setdefault("refusal", None)
    for entry in objects_in(logprobs.setdefault("content", None)):
        entry["top_logprobs"] = entry.get("top_logprobs") or []
        for token in (entry, *objects_in(entry["top_logprobs"])):
            token.setdefault("bytes", None)
            if token.get("logprob", 0) in (None, float("-inf")):
                token["logprob"] = _LOWEST_LOGPROB


@dataclass
class _StreamedToolCall:
    """A tool call as the server has streamed it so far."""

    number: int
    index: int | None
    id: str | None
    name: object = None
    arguments: list[str] = field(default_factory=list)

    def is_complete(self) -> bool:
        # The brace is checked first, to spare joining and parsing at every delta.
        return self.arguments[-1].rstrip().endswith("}") and is_complete_json("".join(self.arguments))


class _ToolCallRepairer:
    """Mends the tool-call deltas of one choice."""

    def __init__(self) -> None:
        self._calls: list[_StreamedToolCall] = []
        self._wrapper: list[str] | None = None

    @property
    def has_buffered_call(self) -> bool:
        return self._wrapper is not None

    def repair(self, delta: Json, reason: str | None) -> None:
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
            self._repair_call(call)
        if calls != []:
            delta["tool_calls"] = calls

    def _repair_call(self, call: Json) -> None:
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
            name
            and known.name
            and (name != known.name or (function.get("arguments") and known.is_complete()))
        ):
            self._calls.append(known := _StreamedToolCall(len(self._calls), index, identity))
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
