"""Keep the fields that we do not read from passing for an empty or a shorter answer.

Servers add metadata freely, so an unknown field is no fault in itself. A field that is known to hold output
raises at once. Any other is remembered, and raises if the answer turns out to be empty.
"""

import re

from hfclient.errors import ProtocolError
from hfclient.types.json import Json, objects_in
from hfclient.types.provider_fields import PROVIDER_FIELDS, REASONING_ALIASES
from hfclient.types.wire import ChunkChoice, Delta, FunctionDelta, ToolCallDelta

_STATUS_NAME = re.compile(
    r"(^|[^a-z])(ping|keep.?alive|heartbeat|progress|status|queued?|meta(data)?|stats|log)([^a-z]|$)",
    re.IGNORECASE,
)
_IS_MORE_THAN_STATUS = re.compile(
    r'"(choices|error|usage|generated_text)"\s*:\s*[\[{"]|:\s*"(failed|error|aborted|cancell?ed)"'
)

_CALLS = {
    "tool_calls",
    "tool_call",
    "toolCalls",
    "function_call",
    "function_calls",
    "functionCall",
    "tool_use",
}
NOT_TEXT = frozenset({*_CALLS, "audio", "image", "images", "video", "videos"})
"""Output that is lost even if text comes with it."""
_TEXTS = {
    *("content", "text", "delta", "message", "parts", "output", "output_text", "response", "answer"),
    *("generated_text", "completion", "candidates", "token", "refusal"),
}
_ERRORS = ("errors", "error_message", "error_msg")
_NOTICES = {"detail", "msg", "exception"}
_METADATA = {
    *("id", "object", "model", "name", "type", "role", "channel", "system_fingerprint", "service_tier"),
    *("stop_reason", "matched_stop", "native_finish_reason", "finish_details", "finishReason"),
    *("content_filter_results", "content_filter_result", "prompt_filter_results", "obfuscation"),
    *("prompt_logprobs", "provider_specific_fields", "description", "cache_control", "usage"),
    *("provider", "x_groq", "metadata", "meta_info", "request_id", "prompt", "prompt_text", "raw_output"),
    *("annotations", "citations", "search_results"),
}
_DELTA_KEYS = Delta.model_fields.keys() | PROVIDER_FIELDS
_CALL_KEYS = ToolCallDelta.model_fields.keys() | PROVIDER_FIELDS
_CHOICE_KEYS = set(ChunkChoice.model_fields)
_FUNCTION_KEYS = set(FunctionDelta.model_fields)
_OUTPUT_KEYS = ("content", "reasoning", "tool_calls", "refusal", *REASONING_ALIASES)


class UnreadFields:
    """Takes the fields that we do not read out of one reply's chunks."""

    def __init__(self) -> None:
        self._in_reply: tuple[str, object] | None = None
        self._beside_usage: tuple[str, object] | None = None
        self._in_choices: dict[str, tuple[str, object]] = {}
        self._in_calls: dict[str, tuple[str, object]] = {}

    def remove_from(self, chunk: Json) -> None:
        choices = objects_in(chunk.get("choices"))
        has_output = [self._remove_from_choice(choice) for choice in choices]
        for key in _ERRORS:
            if key in chunk and holds_text(chunk[key]):
                raise unread_error(key, chunk[key])
        if any(has_output):
            return
        for key, value in chunk.items():
            if key == "choices" or key in _METADATA or not holds_text(value):
                continue
            is_output = key in _TEXTS or key in _CALLS
            if not choices and (is_output or key in _NOTICES):
                raise unread_error(key, value)
            if not choices and chunk.get("usage"):  # where servers put their accounts, and never the answer
                self._beside_usage = self._beside_usage or (key, value)
            elif is_output or not choices:
                self._in_reply = self._in_reply or (key, value)

    def check_empty_answer(self, index: int) -> None:
        if found := self._in_choices.get(str(index)) or self._in_reply:
            raise unread_error(*found)

    def check_empty_arguments(self, index: int) -> None:
        if found := self._in_calls.get(str(index)):
            raise unread_error(*found)

    def check_missing_reason(self) -> None:
        """An event that we skipped may have said why the answer stopped."""
        if found := self._in_reply or self._beside_usage:
            raise unread_error(*found)

    def _remove_from_choice(self, choice: Json) -> bool:
        """Returns whether the choice brings output that we do read."""
        if not isinstance(delta := choice.get("delta"), dict):
            return False
        index = str(choice.get("index"))
        has_output = any(map(delta.get, _OUTPUT_KEYS))
        for prefix, holder, known in (
            ("choices.delta.", delta, _DELTA_KEYS),
            ("choices.", choice, _CHOICE_KEYS),
        ):
            for key, value in _remove_unknown(holder, known).items():
                if key in _CALLS and delta.get("tool_calls"):  # the same calls in another spelling
                    continue
                # Together repeats each token in `text`, even a special one that the delta leaves out.
                is_copy = has_output or (holder is choice and key == "text")
                if key in NOT_TEXT or (key in _TEXTS and not is_copy):
                    raise unread_error(prefix + key, value)
                is_end_token = key == "text" and choice.get("finish_reason") == "eos"
                if not ((has_output and key in _TEXTS) or is_end_token):
                    self._in_choices.setdefault(index, (prefix + key, value))
        for call in objects_in(delta.get("tool_calls")):
            if call.get("name") and not call.get("function"):
                raise unread_error("a call in choices.delta.tool_calls", call)
            unknown = _remove_unknown(call, _CALL_KEYS)
            if isinstance(function := call.get("function"), dict):
                inner = _remove_unknown(function, _FUNCTION_KEYS)
                unknown |= {f"function.{key}": value for key, value in inner.items()}
            for key, value in unknown.items():
                self._in_calls.setdefault(index, (f"choices.delta.tool_calls.{key}", value))
        return has_output


def is_status_event(name: str, data: str) -> bool:
    """Whether an event only tells how the server is doing. `name` is its own, or the `type` in its data."""
    return bool(_STATUS_NAME.search(name)) and not _IS_MORE_THAN_STATUS.search(data)


def holds_text(value: object) -> bool:
    """Whether it could be output. Numbers, such as token ids and timings, are not."""
    if isinstance(value, dict):
        return any(map(holds_text, value.values()))
    if isinstance(value, list):
        return any(map(holds_text, value))
    return isinstance(value, str) and bool(value)


def unread_error(name: str, value: object) -> ProtocolError:
    return ProtocolError(
        f"The reply holds {name[:100]}, which hfclient does not read: {value!r:.300}.",
        hint="It reads text and function calls in OpenAI's format. Check the server's URL and the model.",
    )


def _remove_unknown(holder: Json, known: set[str]) -> Json:
    """Returns those of the removed fields that could be output."""
    for key in PROVIDER_FIELDS.intersection(holder):
        if holder[key] is None:
            del holder[key]
    if known.issuperset(holder):
        return {}
    removed = {key: holder.pop(key) for key in list(holder) if key not in known}
    return {key: value for key, value in removed.items() if key not in _METADATA and _is_output(key, value)}


def _is_output(key: str, value: object) -> bool:
    """A call's arguments may be all numbers."""
    return holds_text(value) or (key in ("args", "arguments", "input", "parameters") and bool(value))
