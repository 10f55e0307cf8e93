"""Checks of what replies look like: OpenAI's objects, finish reasons, usage and errors."""

from typing import Any, get_args

import pydantic

from hfclient.testing.contract.outcomes import Failed, NotSupported, answered, out_of_tokens, quote
from hfclient.testing.contract.probe import Probe
from hfclient.testing.contract.sighting import Sighting
from hfclient.types.json import objects_in
from hfclient.types.wire import ChatBody, ChatCompletionChunk, FinishReason

# The schema wants these even when they are null. Hardly a server sends them, and no client needs them.
_NULL_IF_ABSENT = ("refusal", "logprobs")
_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
_MOST_PROBLEMS = 4


def check_shape(seen: Sighting) -> list[str]:
    """Raises unless every payload is OpenAI's. Returns the null keys that were left out."""
    if not seen.payloads or (seen.capture and not 200 <= (seen.capture.status or 0) < 300):
        answered(seen)
    problems: dict[str, None] = {}
    absent: dict[str, None] = {}
    for payload in seen.payloads:
        if not isinstance(payload, dict) or payload.get("error"):
            raise Failed(f"{seen.name} holds {quote(payload)}")
        try:
            (ChatCompletionChunk if seen.streamed else ChatBody).model_validate(payload)
        except pydantic.ValidationError as error:
            for found in error.errors():
                place = ".".join(str(step) for step in found["loc"] if isinstance(step, str))
                if found["type"] != "missing":
                    problems[f"{place} is {quote(found['input'])} ({found['msg']})"] = None
                elif found["loc"][-1] in _NULL_IF_ABSENT:
                    absent[str(found["loc"][-1])] = None
                else:
                    problems[f"{place} is missing"] = None
    if problems:
        raise Failed(f"in {seen.name}, {'; '.join(list(problems)[:_MOST_PROBLEMS])}")
    return sorted(absent)


async def reply_shape(probe: Probe) -> str:
    absent = check_shape(seen := await probe.answer())
    answered(seen)
    return "OpenAI's chat.completion" + f", but leaves out the null {' and '.join(absent)}" * bool(absent)


async def chunk_shape(probe: Probe) -> str:
    seen = await probe.answer(streamed=True)
    capture = seen.capture
    if capture and capture.status == 200 and "text/event-stream" not in capture.content_type:
        raise Failed(f"the stream's content type is {quote(capture.content_type)}, not text/event-stream")
    check_shape(seen)
    if capture and "[DONE]" not in capture.events():
        raise Failed(f"the stream ends without [DONE], after {len(seen.payloads)} chunks")
    if len(ids := {chunk["id"] for chunk in seen.payloads}) > 1:
        raise Failed(f"the chunks of one stream have {len(ids)} different ids")
    answered(seen)
    return f"{len(seen.payloads)} valid chunks" + ", then [DONE]" * bool(capture)


def check_reason(seen: Sighting, *expected: str) -> str:
    """The one finish reason that was sent, which must be among those `expected`."""
    if unknown := [reason for reason in seen.reasons if reason not in get_args(FinishReason)]:
        raise Failed(f"{seen.name} has finish_reason {quote(unknown[0])}, where OpenAI has {expected[0]!r}")
    answered(seen)
    if len(seen.reasons) != 1:
        raise Failed(f"{seen.name} has {len(seen.reasons) or 'no'} finish reasons, and should have one")
    if seen.reasons[0] not in expected:
        raise Failed(f"{seen.name} has finish_reason {seen.reasons[0]!r}, where OpenAI has {expected[0]!r}")
    return str(seen.reasons[0])


async def finish_reasons(probe: Probe) -> str:
    reasons = []
    for streamed in (False, True):
        seen = await probe.answer(streamed=streamed)
        reasons.append(check_reason(seen, "stop", "length"))
        used = seen.count("completion_tokens")
        if seen.ran_out and used and used < probe.max_tokens / 2:
            raise Failed(f"{seen.name} has finish_reason 'length' after {used} of {probe.max_tokens} tokens")
    if "stop" not in reasons:
        raise out_of_tokens(probe.max_tokens)
    return f"{reasons[0]!r} in the reply, {reasons[1]!r} in the stream"


async def usage(probe: Probe) -> str:
    counts: list[Any] = []
    for streamed in (False, True):
        seen = answered(await probe.answer(streamed=streamed))
        if seen.usage is None:
            raise Failed(f"{seen.name} has no usage" + ", though include_usage asks for it" * streamed)
        prompt, completion, total = numbers = [seen.usage.get(name, 0) for name in _COUNTS]
        if not all(type(number) is int and number > 0 for number in numbers) or prompt + completion != total:
            raise Failed(f"the usage of {seen.name} does not add up: {quote(seen.usage)}")
        if completion < (words := len(seen.text.split())) / 2:
            raise Failed(f"{seen.name} has {words} words, and its completion_tokens is {completion}")
        counts.append(numbers)
    if counts[0][0] != counts[1][0]:
        raise Failed(f"one prompt counts as {counts[0][0]} tokens, and as {counts[1][0]} when streamed")
    return "{} + {} = {} tokens, and in the stream too".format(*counts[0])


async def errors(probe: Probe) -> str:
    if not probe.is_remote:
        raise NotSupported("a model in this process sends no HTTP errors")
    for streamed in (False, True):
        seen = await probe.chat("Hi", streamed=streamed, max_tokens=1, extra_body={"messages": 42})
        status = seen.capture and seen.capture.status
        if not status or status in (401, 402, 403, 429):  # which say nothing of the request
            answered(seen)
        sent = f"messages=42{' in a stream' * streamed} gets {status}"
        if not 400 <= (status or 0) < 500:
            raise Failed(f"{sent}, not a 4xx: {quote(seen.payloads[0])}")
        (body,) = seen.payloads[:1]
        (error,) = objects_in([body.get("error")] if isinstance(body, dict) else []) or [{}]
        if not (
            isinstance(error.get("message"), str) and error["message"] and isinstance(error.get("type"), str)
        ):
            raise Failed(f"{sent} without error.message and error.type: {quote(body)}")
    note = ", but its code is not a string" * (not isinstance(error.get("code"), str | None))
    return f"a malformed request gets {status} and OpenAI's error object{note}"
