"""Mend the known ways in which servers depart from OpenAI's chat format.

Only absences, nulls and known other spellings are mended. A value of the wrong type is left as it is,
for validation to refuse by name.
"""

import time
from typing import get_args

from hfclient.backends.http.protocols.tool_repair import CallRepairer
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


def standard_reason(reason: str) -> str | None:
    return _REASONS.get(reason.lower())


def is_abort(reason: str) -> bool:
    return any(word in reason.lower() for word in _ABORTS)


class Repairer:
    """Mends the chunks of one reply in place."""

    def __init__(self, model: str) -> None:
        self._defaults = {"id": "", "created": int(time.time()), "model": model}
        self._calls: dict[str, CallRepairer] = {}

    def mend(self, chunk: Json) -> None:
        drop_nulls(chunk)
        for key, value in self._defaults.items():
            chunk.setdefault(key, value)
        if chunk.get("object") in _OBJECTS:
            chunk["object"] = "chat.completion.chunk"
        if isinstance(chunk.get("service_tier"), str) and chunk["service_tier"] not in _TIERS:
            del chunk["service_tier"]
        if isinstance(chunk.get("usage"), dict):
            chunk.setdefault("choices", [])
            _mend_usage(chunk)
        for position, choice in enumerate(objects_in(chunk.get("choices"))):
            drop_nulls(choice)
            choice.setdefault("index", position)
            reason = choice.setdefault("finish_reason", None)
            if isinstance(reason, str):
                choice["finish_reason"] = standard_reason(reason)
            if isinstance(choice.get("logprobs"), dict):
                _mend_logprobs(choice["logprobs"])
            if isinstance(delta := choice.setdefault("delta", {}), dict):
                self._mend_delta(delta, choice["index"], choice["finish_reason"])

    def _mend_delta(self, delta: Json, index: object, reason: str | None) -> None:
        drop_nulls(delta)
        if delta.get("role") == "":
            del delta["role"]
        if "reasoning_content" in delta and not delta.get("reasoning"):
            delta["reasoning"] = delta["reasoning_content"]
        if "tool_calls" in delta or str(index) in self._calls:
            self._calls.setdefault(str(index), CallRepairer()).mend(delta, reason)

    @property
    def is_holding(self) -> bool:
        """Whether part of a tool call is waiting for the finish reason."""
        return any(calls.is_holding for calls in self._calls.values())


def _mend_usage(chunk: Json) -> None:
    usage = chunk["usage"]
    drop_nulls(usage)
    for details in objects_in(list(usage.values())):
        drop_nulls(details)
    if "prompt_tokens" not in usage or "completion_tokens" not in usage:
        del chunk["usage"]  # better none than invented
    elif type(usage["prompt_tokens"]) is int and type(usage["completion_tokens"]) is int:
        usage.setdefault("total_tokens", usage["prompt_tokens"] + usage["completion_tokens"])


def _mend_logprobs(logprobs: Json) -> None:
    logprobs.setdefault("refusal", None)
    for entry in objects_in(logprobs.setdefault("content", None)):
        entry["top_logprobs"] = entry.get("top_logprobs") or []
        for token in (entry, *objects_in(entry["top_logprobs"])):
            token.setdefault("bytes", None)
            if token.get("logprob", 0) in (None, float("-inf")):
                token["logprob"] = _LOWEST_LOGPROB
