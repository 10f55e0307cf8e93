"""Mend the known ways in which servers depart from OpenAI's chat format.

Only absences, nulls and known other spellings are mended. A value of the wrong type is left as it is,
for validation to refuse by name.
"""

import json
import math
import time
from typing import Any, get_args

from hfclient.backends.http.protocols.calls import NO_INDEX
from hfclient.backends.http.protocols.logprobs import repair_logprobs
from hfclient.backends.http.protocols.unread import unread_error
from hfclient.errors import ProtocolError
from hfclient.types.json import Json, drop_nulls, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS, REASONING_ALIASES
from hfclient.types.wire import FinishReason, ServiceTier

_OTHER_WORDS: dict[FinishReason, str] = {
    "stop": "stop eos eos_token stop_sequence end_turn complete",
    "length": """length max_tokens max_output_tokens model_length context_length model_context_window_exceeded
        repetition""",
    "tool_calls": "tool_calls tool_call tool_use function_call",
    "content_filter": """content_filter content_filtered sensitive safety recitation blocklist spii
        prohibited_content guardrail_intervened""",
}
_REASONS = {word: reason for reason, words in _OTHER_WORDS.items() for word in words.split()}
_ABORTS = ("abort", "error", "interrupt", "cancel", "timeout", "fail", "unload", "insufficient", "malformed")
_TIERS = get_args(ServiceTier)
# TGI before 3.2 declines to call a tool by calling one of these, with its answer as the argument.
_DECLINED = {"no_tool": "content", "notify_error": "error"}


def standard_reason(reason: str) -> FinishReason | None:
    return _REASONS.get(reason.lower())


def is_abort(reason: str) -> bool:
    return any(word in reason.lower() for word in _ABORTS)


class ChunkRepairer:
    """Mends the chunks of one reply in place. Finish reasons stay in the server's words."""

    def __init__(self, model: str, texts: list[list[str]]) -> None:
        """`texts` has the pieces of each choice's content so far, and is kept up by the caller."""
        self._defaults = {"id": "", "created": int(time.time()), "model": model}
        self._choices = {str(index): _ChoiceRepairer(pieces) for index, pieces in enumerate(texts)}

    def repair(self, chunk: Json, *, whole: bool) -> None:
        drop_nulls(chunk)
        for key, value in self._defaults.items():
            chunk.setdefault(key, value)
        if isinstance(chunk["created"], float) and math.isfinite(chunk["created"]):
            chunk["created"] = int(chunk["created"])
        if type(chunk["id"]) is int:
            chunk["id"] = str(chunk["id"])
        if isinstance(chunk.get("object", ""), str):
            chunk["object"] = "chat.completion.chunk"
        if isinstance(chunk.get("service_tier"), str) and chunk["service_tier"] not in _TIERS:
            del chunk["service_tier"]
        if not whole:
            chunk.setdefault("choices", [])
        if isinstance(chunk.get("usage"), dict):
            _repair_usage(chunk)
        for position, choice in enumerate(objects_in(chunk.get("choices"))):
            drop_nulls(choice)
            repairer = self._choices.get(str(choice.setdefault("index", position))) or _ChoiceRepairer([])
            repairer.repair(choice, whole=whole)

    def has_wrapped_call(self, index: int) -> bool:
        """Whether a call in TGI's old wrapper is waiting for the finish reason."""
        return self._choices[str(index)].wrapper is not None

    def has_reasoning_parts(self, index: int) -> bool:
        return self._choices[str(index)].has_reasoning_parts


class _ChoiceRepairer:
    """Mends the deltas of one choice."""

    def __init__(self, pieces: list[str]) -> None:
        self._pieces = pieces
        self._began_with_message = self._has_calls = self._has_calls_in_deltas = False
        self._has_reasoning = self.has_reasoning_parts = False
        self.wrapper: list[str] | None = None

    def repair(self, choice: Json, *, whole: bool) -> None:
        if choice.setdefault("finish_reason", None) in (None, ""):
            choice["finish_reason"] = _reason_elsewhere(choice)
        if choice.setdefault("delta", {}) == {} and isinstance(choice.get("text"), str):
            choice["delta"] = {"content": choice.pop("text")}
        if not isinstance(delta := choice["delta"], dict):
            return
        self._repair_message(delta)
        has_output = delta.get("content") or delta.get("reasoning") or delta.get("tool_calls")
        self._has_calls_in_deltas |= bool(delta.get("tool_calls"))
        if isinstance(message := choice.get("message"), dict) and not has_output:
            del choice["message"]
            self._repair_message(message)
            delta |= self._news_in(message)
        self._has_reasoning |= bool(delta.get("reasoning"))
        if "tool_calls" in delta or self.wrapper is not None:
            self._repair_calls(delta, choice["finish_reason"], last=whole)
        if "logprobs" in choice:
            repair_logprobs(choice, whole=whole)

    def _repair_message(self, message: Json) -> None:
        drop_nulls(message)
        if message.get("role") in ("", "model"):
            del message["role"]
        for alias in REASONING_ALIASES:
            if isinstance(message.get(alias), str) and not message.get("reasoning"):
                message["reasoning"] = message[alias]
        if isinstance(content := message.get("content"), list | dict):
            thought, message["content"] = _split_parts(content)
            if thought and not message.get("reasoning"):
                message["reasoning"], self.has_reasoning_parts = thought, True
        if isinstance(function := message.get("function_call"), dict) and not message.get("tool_calls"):
            del message["function_call"]
            if any(function.values()):
                message["tool_calls"] = [{"function": function}]

    def _news_in(self, message: Json) -> Json:
        """An event's `message` is the answer so far, of which we may have had some or all."""
        if self._has_reasoning:
            message = {key: message[key] for key in message.keys() - PROVIDER_FIELDS - {"reasoning"}}
        if self._has_calls_in_deltas:  # their ids may be new, so only name and arguments can show a repeat
            for call in objects_in(message.get("tool_calls")):
                call["id"] = call["index"] = None
        text = message.get("content")
        if not (isinstance(text, str) and text):
            return message
        if not (known := "".join(self._pieces)):
            self._began_with_message = True
            return message
        if not self._began_with_message:  # or this one could as well be the next piece
            if text.startswith(known):
                return message | {"content": text.removeprefix(known)}
            if text.strip() == known.strip():
                return message | {"content": ""}
        raise unread_error("choices.message in place of a delta", text)

    def _repair_calls(self, delta: Json, reason: object, *, last: bool) -> None:
        calls = delta.pop("tool_calls", [])
        if isinstance(calls, dict):
            function = calls.get("function")
            if not self._has_calls and isinstance(function, dict) and not function.get("name"):
                self.wrapper = self.wrapper or []
                self.wrapper.append(str(function.get("arguments") or ""))
                calls = []
            else:
                calls = [calls]
        if (reason or last) and self.wrapper is not None:
            calls = _unwrap("".join(self.wrapper), is_cut=standard_reason(str(reason)) == "length")
            self.wrapper = None
        if (answer := _declined(calls)) is not None:
            delta["content"], calls = answer, []
        for call in objects_in(calls):
            _repair_call(call)
            self._has_calls = True
        if calls != []:
            delta["tool_calls"] = calls


def _reason_elsewhere(choice: Json) -> str | None:
    details = choice.get("finish_details")  # OpenAI's and Azure's first vision models
    others = [details.get("type") if isinstance(details, dict) else None]
    others += [choice.get(key) for key in ("native_finish_reason", "finishReason")]
    return next((reason for reason in others if reason and isinstance(reason, str)), None)


def _split_parts(content: Any) -> tuple[str, str]:
    """The reasoning and the text in content that is a list of parts."""
    thought = text = ""
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "thinking", "thinking": inner} | {"type": "reasoning", "summary": inner}:
                thought += "".join(_split_parts(inner))  # Mistral's and Claude's; Databricks's
            case {"type": "reasoning" | "thinking", "text": str(piece)} | {
                "thought": True,
                "text": str(piece),
            }:
                thought += piece
            case {"type": "text" | "output_text" | "summary_text", "text": str(piece)} | str(piece):
                text += piece
            case {"text": str(piece)} if "type" not in part:
                text += piece
            case {"type": "reference"}:  # Mistral's citations, which are metadata like `annotations`
                pass
            case _:
                raise unread_error("a part of choices.delta.content", part)
    return thought, text


def _repair_usage(chunk: Json) -> None:
    usage = chunk["usage"]
    drop_nulls(usage)
    for name, count in usage.items():
        if name.endswith("_tokens") and isinstance(count, float) and count.is_integer():
            usage[name] = int(count)
    for details in objects_in(list(usage.values())):
        drop_nulls(details)
    if "prompt_tokens" not in usage or "completion_tokens" not in usage:
        del chunk["usage"]  # better none than invented
    elif type(usage["prompt_tokens"]) is int and type(usage["completion_tokens"]) is int:
        usage.setdefault("total_tokens", usage["prompt_tokens"] + usage["completion_tokens"])


def _repair_call(call: Json) -> None:
    drop_nulls(call)
    call.setdefault("index", NO_INDEX)
    if type(call.get("id")) is int:
        call["id"] = str(call["id"])
    if call.get("type") == "":
        del call["type"]
    if isinstance(function := call.get("function"), dict):
        drop_nulls(function)
        if "parameters" in function and "arguments" not in function:  # TGI 1.4
            function["arguments"] = function.pop("parameters")
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _unwrap(text: str, *, is_cut: bool) -> list[Json]:
    """TGI before 3.2 streams `{"function": {"_name": ..., <arguments>}}`, then its end token."""
    try:
        arguments = json.JSONDecoder().raw_decode(text.lstrip())[0]["function"]
        name = arguments.pop("_name")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        if is_cut:  # a call without a name, which the client reports as cut off
            return [{"type": "function", "function": {"arguments": text.lstrip()}}]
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
