"""The error for an answer that the backend itself found invalid."""

from __future__ import annotations

from typing import Any

from hfclient.backends.base import AnswerRejected
from hfclient.client.parameters import Arguments
from hfclient.client.validation import ambiguity_advice, source_of
from hfclient.errors import OutputError, OutputInvalid, OutputTruncated, Violation, summary
from hfclient.structured.formats import ConstraintViolation
from hfclient.types.results import ChatCompletion, Result, TextChoice, TextGeneration


def output_error(arguments: Arguments, chat: ChatCompletion[Any], rejected: AnswerRejected) -> OutputError:
    """`chat` holds as much of the answer as the backend showed."""
    choice = chat.choices[0]
    if rejected.is_truncated:
        choice.finish_reason = "length"
    result: Result = chat
    if arguments.request.task != "chat":
        text = TextChoice(0, chat.text, None, choice.finish_reason, choice.logprobs)
        result = TextGeneration(chat.model, [text], chat.usage, chat.meta)
    if rejected.is_truncated:
        return OutputTruncated(
            "The server rejected the answer, which was cut off before it was complete.",
            result,
            hint="Raise max_tokens, or shorten the prompt.",
        )
    if not rejected.status:  # the local engine, which has its own code and hint
        reason = summary(rejected).rstrip(".")
        violation: Violation = {"loc": (), "msg": reason, "type": rejected.code or "rejected"}
        message = f"The model's answer was rejected. {reason}."
        return OutputInvalid(message, result, [violation], code=rejected.code, hint=rejected.hint)
    reason = " ".join(rejected.message[:1000].split()).rstrip(".")
    kind = "ambiguous_quote" if rejected.code == "ambiguous_quote" else "server_rejected"
    violations = _violations(arguments, chat.text) or [{"loc": (), "msg": reason, "type": kind}]
    hint = "What it showed of it is in .result; chat(..., validation_retries=1) asks again."
    advice = ambiguity_advice(violations) or {"hint": hint}
    return OutputInvalid(f"The server rejected its model's answer: {reason}.", result, violations, **advice)


def _violations(arguments: Arguments, text: str) -> list[Violation]:
    """Our own findings, which say where the fault is. Beside tools, the text may be a failed call."""
    if arguments.format is not None and text and "tools" not in arguments.request.params:
        try:
            arguments.format.read(text, source_of(arguments.request))
        except ConstraintViolation as violation:
            return violation.violations
    return []
