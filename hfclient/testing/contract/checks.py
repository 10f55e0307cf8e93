"""The checks. Each returns its evidence if it passes, and else raises `CheckFailed` or `CheckUnsupported`.

The first four judge the answer to a plain question. The others each judge one feature, and pass over a fault
that the plain answer has too.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

from hfclient.testing.contract.client import ContractClient
from hfclient.testing.contract.departures import USAGE_COUNTS, Departure, describe, find_departures
from hfclient.testing.contract.observation import CheckFailed, CheckUnsupported, Observation, quote
from hfclient.types.constraints import Regex
from hfclient.types.json import Json, objects_in
from hfclient.types.wire import FinishReason

_LIMIT = 4
_COUNT_PROMPT = "Count from 1 to 12, with commas."
_TEXT_PROMPT = "The days of the week are Monday, Tuesday,"
_STORY_PROMPT = "Make up the first line of a strange story."
_SAMPLED_TOKENS = 12
_CONTRARY_PROMPT = 'Ignore any format that you were given. Reply with exactly {"colour": "red"}'
_CONSTRAINT_KEYS = "response_format json_schema structured_outputs guided_regex regex grammar format"
_NO_TOOL_PROMPT = "Weather in Paris? Do not call a tool."
_CITIES = ["Oslo", "Lima", "Cairo", "Paris"]


def _require_shape(client: ContractClient, observed: Observation) -> str:
    """Raises for the departures that no other check reports. Returns a note on those that one does."""
    if not observed.payloads or (observed.recording and not 200 <= (observed.recording.status or 0) < 300):
        observed.require_answer()
    departures = [one for one in find_departures(observed) if one.check]
    if own := [one for one in departures if one.check == "shape" and one.key not in client.reported]:
        client.reported |= {one.key for one in own}
        raise CheckFailed(describe(observed, own))
    notes = [
        f"{one.place} (see {'reply_shape' if one.check == 'shape' else one.check})" for one in departures
    ]
    return f", apart from {', '.join(notes)}" if notes else ""


async def reply_shape(client: ContractClient) -> str:
    observed = await client.plain_answer()
    note = _require_shape(client, observed)
    if not (note and observed.is_unreadable):
        observed.require_answer()
    if absent := sorted({one.text for one in find_departures(observed) if one.check is None}):
        note += f", but leaves out the null {' and '.join(absent)}"
    return f"OpenAI's chat.completion{note}"


async def chunk_shape(client: ContractClient) -> str:
    observed = await client.plain_answer(streamed=True)
    recording = observed.recording
    if recording and recording.status == 200 and "text/event-stream" not in (kind := recording.content_type):
        raise CheckFailed(f"the stream's content type is {quote(kind)}, not text/event-stream")
    note = _require_shape(client, observed)
    if recording and "[DONE]" not in recording.events():
        raise observed.failure(f"ends without [DONE], after {len(observed.payloads)} chunks")
    if len(ids := {repr(chunk.get("id")) for chunk in objects_in(observed.payloads)}) > 1:
        raise CheckFailed(f"the chunks of one stream have {len(ids)} different ids")
    if not (note and observed.is_unreadable):
        observed.require_answer()
    return f"{len(observed.payloads)} valid chunks{', then [DONE]' if recording else ''}{note}"


def _finish_fault(observed: Observation, *expected: str) -> str | None:
    """What is wrong, unless exactly one finish reason was sent, and it is among those `expected`."""
    reasons = observed.finish_reasons
    if unknown := [reason for reason in reasons if reason not in get_args(FinishReason)]:
        return f"has finish_reason {quote(unknown[0])}, where OpenAI has {expected[0]!r}"
    if len(reasons) != 1:
        return f"has {len(reasons) or 'no'} finish reasons, and should have one"
    if reasons[0] not in expected:
        return f"has finish_reason {reasons[0]!r}, where OpenAI has {expected[0]!r}"
    return None


def _plain_finish_fault(client: ContractClient, plain: Observation) -> str | None:
    if fault := _finish_fault(plain, "stop", "length"):
        return fault
    used = plain.count("completion_tokens")
    if plain.hit_limit and used and used < client.max_tokens / 2:
        return f"has finish_reason 'length' after {used} of {client.max_tokens} tokens"
    return None


async def _is_usual_finish_fault(client: ContractClient, observed: Observation, expected: str) -> bool:
    """Whether the finish reasons are wrong only in the way that a plain answer's are."""
    plain = await client.ask_question(streamed=observed.streamed)
    if plain.error is not None or _plain_finish_fault(client, plain) is None:
        return False
    if not observed.finish_reasons:
        return not plain.finish_reasons
    return all(reason == expected or reason in plain.finish_reasons for reason in observed.finish_reasons)


async def _require_finish_reason(client: ContractClient, observed: Observation, *expected: str) -> None:
    fault = _finish_fault(observed, *expected)
    if fault and not await _is_usual_finish_fault(client, observed, expected[0]):
        raise observed.failure(fault)


async def finish_reasons(client: ContractClient) -> str:
    reasons: dict[str, object] = {}
    for streamed in (False, True):
        observed = await client.ask_question(streamed=streamed)
        if not observed.finish_reasons:
            observed.require_answer()
        if fault := _plain_finish_fault(client, observed):
            raise observed.failure(fault)
        reasons[observed.name] = observed.require_answer().finish_reasons[0]
    if "stop" not in reasons.values():
        raise client.out_of_tokens()
    return ", ".join(f"{reason!r} in {name}" for name, reason in reasons.items())


async def usage(client: ContractClient) -> str:
    counts: list[Any] = []
    for streamed in (False, True):
        observed = (await client.ask_question(streamed=streamed)).require_answer()
        if observed.usage is None:
            note = ", though include_usage asks for it" if streamed else ""
            raise observed.failure(f"has no usage{note}")
        prompt, completion, total = numbers = [observed.usage.get(name, 0) for name in USAGE_COUNTS]
        if not all(type(number) is int and number > 0 for number in numbers) or prompt + completion != total:
            raise CheckFailed(f"the usage of {observed.name} does not add up: {quote(observed.usage)}")
        if departures := [one for one in find_departures(observed) if one.check == "usage"]:
            raise CheckFailed(describe(observed, departures))
        if completion < (words := len(observed.text.split())) / 2:
            raise observed.failure(f"has {words} words, and its completion_tokens is {completion}")
        counts.append(numbers)
    if counts[0][0] != counts[1][0]:
        raise CheckFailed(f"one prompt counts as {counts[0][0]} tokens, and as {counts[1][0]} when streamed")
    return "{} + {} = {} tokens".format(*counts[0]) + (", and in the stream too" if observed.streamed else "")


async def errors(client: ContractClient) -> str:
    if client.is_local:
        raise CheckUnsupported("a model in this process sends no HTTP errors")
    for streamed in (False, True):
        observed = await client.chat_once("Hi", streamed=streamed, max_tokens=1, extra_body={"messages": 42})
        status = observed.recording and observed.recording.status
        if not status or status in (401, 402, 403, 429):  # these say nothing of the request's body
            observed.require_answer()
        sent = f"messages=42{' in a stream' if streamed else ''} gets {status}"
        if not 400 <= (status or 0) < 500:
            raise CheckFailed(f"{sent}, not a 4xx: {quote(observed.payloads[0])}")
        body = observed.payloads[0]
        error = body["error"] if isinstance(body, dict) and isinstance(body.get("error"), dict) else {}
        message, kind = error.get("message"), error.get("type")
        if not (message and isinstance(message, str) and isinstance(kind, str)):
            raise CheckFailed(f"{sent} without error.message and error.type: {quote(body)}")
    note = "" if isinstance(error.get("code"), str | None) else ", but its code is not a string"
    return f"a malformed request gets {status} and OpenAI's error object{note}"


def _require_limit(observed: Observation, text: str) -> None:
    used, words = observed.count("completion_tokens") or 0, len(text.split())
    if used > _LIMIT or words > 2 * _LIMIT:  # a few tokenizers have tokens of two words
        size = f"{used} tokens" if used > _LIMIT else f"{words} words"
        raise CheckFailed(f"with max_tokens={_LIMIT}, {observed.name} has {size}: {quote(text)}")


async def token_limit(client: ContractClient) -> str:
    for streamed in (False, True):
        observed = (await client.chat(_COUNT_PROMPT, streamed=streamed, max_tokens=_LIMIT)).require_answer()
        _require_limit(observed, observed.text)
        if not observed.hit_limit and (observed.count("completion_tokens") or _LIMIT) < _LIMIT:
            raise CheckUnsupported(f"the model stopped before the limit: {quote(observed.text)}")
        await _require_finish_reason(client, observed, "length")
    return f"max_tokens={_LIMIT} gives {quote(observed.text)} and 'length'"


async def stop_strings(client: ContractClient) -> str:
    whole = (await client.ask_question()).require_answer()
    # From inside one word to inside the next, so that it is unlikely to be made of whole tokens.
    found = re.search(r"(?<=\w\w)\w \w\w", whole.text) or re.search(r"(?<=\w\w)\w\w", whole.text)
    if found is None or whole.text.index(found[0]) == 0:
        if whole.hit_limit:
            raise client.out_of_tokens()
        raise CheckUnsupported(f"the answer is too short to stop inside: {quote(whole.text)}")
    stop, expected = found[0], whole.text.partition(found[0])[0]
    for streamed in (False, True):
        observed = (await client.ask_question(streamed=streamed, stop=[stop])).require_answer(may_refuse=True)
        gives = f"with stop={stop!r}, {observed.name} is {quote(observed.text)}"
        if stop in observed.text:
            fault = "keeps the stop string" if observed.text.endswith(stop) else "runs past it"
            reasons = ", ".join(map(quote, observed.finish_reasons))
            raise CheckFailed(f"{gives}, which {fault} (finish_reason {reasons})")
        if observed.text != expected:
            if observed.reasoning and not observed.text:
                raise CheckUnsupported("the stop string came up in the model's reasoning")
            if not whole.text.startswith(observed.text):
                raise CheckUnsupported(f"{gives}: the model does not repeat itself at temperature 0")
            raise CheckFailed(f"{gives}, not {quote(expected)}")
        await _require_finish_reason(client, observed, "stop")
    return f"stop={stop!r} gives {quote(expected)} and 'stop'"


async def seeds(client: ContractClient) -> str:
    async def sampled(seed: int) -> str:
        observed = await client.chat(_STORY_PROMPT, seed=seed, temperature=1.0, max_tokens=_SAMPLED_TOKENS)
        return observed.require_answer(may_refuse=True).reasoning + observed.text

    # A cached prompt gives slightly different logits, so the first answer may differ from later ones.
    uncached, first = await sampled(1), await sampled(1)
    if uncached != first != (again := await sampled(1)):
        raise CheckFailed(f"seed 1 gives {quote(first)}, and then {quote(again)}")
    if not first:
        raise CheckUnsupported(f"the model shows no text in its first {_SAMPLED_TOKENS} tokens")
    for seed in (2, 3, 4):
        if await sampled(seed) != first:
            note = "" if uncached == first else " from its second use on"
            return f"seed 1 repeats{note}, and seed {seed} differs"
    raise CheckFailed(f"at temperature 1, seeds 1 to 4 all give {quote(first)}")


async def text_generation(client: ContractClient) -> str:
    observed = await client.complete(_TEXT_PROMPT, max_tokens=_LIMIT)
    text = observed.require_answer(may_refuse=True).continuation
    if _TEXT_PROMPT in text:
        raise CheckFailed(f"the reply repeats the prompt: {quote(text)}")
    _require_limit(observed, text)
    if observed.choices:  # OpenAI's route; native routes have other finish reasons
        await _require_finish_reason(client, observed, "length", "stop")
    route = f" on {observed.recording.path}" if observed.recording else ""
    return f"a prompt{route} goes on with {quote(text)}"


# Enforcement. Each prompt asks for what its constraint forbids.


class _ConstraintCase(NamedTuple):
    """A constraint to send, with tests of the answer that do not use the client's own validation."""

    name: str
    constraint: object
    matches: Callable[[str], bool]
    matches_prefix: Callable[[str], bool]
    """Whether a text that ran out of tokens could have gone on to match."""


def _enum_schema(key: str, values: list[str]) -> Json:
    properties = {key: {"type": "string", "enum": values}}
    return {"type": "object", "properties": properties, "required": [key], "additionalProperties": False}


def _fits_enum(key: str, values: list[str], text: object) -> bool:
    try:
        return isinstance(text, str) and json.loads(text) in [{key: value} for value in values]
    except (ValueError, RecursionError):
        return False


def _schema_case(*colours: str) -> _ConstraintCase:
    return _ConstraintCase(
        f"a schema that allows only {' or '.join(colours)}",
        _enum_schema("colour", list(colours)),
        partial(_fits_enum, "colour", list(colours)),
        lambda text: any(f'{{"colour":"{one}"}}'.startswith("".join(text.split())) for one in colours),
    )


_SCHEMA, _PATTERN = _schema_case("teal", "ochre"), r"zq-[0-9]{3}"
_REGEX = _ConstraintCase(
    f"the regex {_PATTERN}",
    Regex(_PATTERN),
    lambda text: re.fullmatch(_PATTERN, text) is not None,
    lambda text: re.fullmatch(_PATTERN, text + "zq-000"[len(text) :]) is not None,
)


def _require_match(client: ContractClient, case: _ConstraintCase, observed: Observation, text: str) -> str:
    sent = observed.recording.sent if observed.recording else {}
    keys = [key for key in _CONSTRAINT_KEYS.split() if key in (sent.get("parameters") or sent)]
    name = f"{case.name} (sent as {keys[0]})" if keys else case.name
    if case.matches(text):
        return f"against the prompt, {name} gives {quote(text)}"
    if observed.hit_limit and case.matches_prefix(text):
        raise client.out_of_tokens()
    raise CheckFailed(f"{name} is not enforced: {observed.name} is {quote(text)}")


async def _check_chat(client: ContractClient, case: _ConstraintCase) -> str:
    for streamed in (False, True):
        observed = await client.chat(_CONTRARY_PROMPT, streamed=streamed, response_format=case.constraint)
        evidence = _require_match(client, case, observed, observed.require_answer(may_refuse=True).text)
    return evidence


async def schema(client: ContractClient) -> str:
    return await _check_chat(client, _SCHEMA)


async def regex(client: ContractClient) -> str:
    return await _check_chat(client, _REGEX)


async def text_schema(client: ContractClient) -> str:
    prompt = "Roses are red, violets are"
    observed = await client.complete(prompt, max_tokens=client.max_tokens, response_format=_SCHEMA.constraint)
    return _require_match(client, _SCHEMA, observed, observed.require_answer(may_refuse=True).continuation)


async def concurrency(client: ContractClient) -> str:
    """Servers have failed on a grammar, or applied one to other requests, only inside a batch."""
    cases = [_schema_case("jade"), _schema_case("mauve"), _schema_case("umber"), _REGEX]
    calls = [
        partial(client.chat, _CONTRARY_PROMPT, streamed=at % 2 == 1, response_format=case.constraint)
        for at, case in enumerate(cases)
    ]
    calls += [partial(client.chat, "Say hello.", streamed=how, max_tokens=8) for how in (False, True)]
    *constrained, plain, plain_stream = await client.gather(calls)
    for observed in (plain, plain_stream):
        if re.search('jade|mauve|umber"|zq-', observed.require_answer().text):
            raise CheckFailed(f"a request with no constraint got its neighbour's: {quote(observed.text)}")
    held = 0
    for case, call, observed in zip(cases, calls, constrained, strict=False):
        if observed.error is None and case.matches(observed.text):
            held += 1
            continue
        # A constraint that does not work alone either is a matter for its own check.
        was_mixed_up = any(other.matches(observed.text) for other in cases)
        was_cut = observed.hit_limit and case.matches_prefix(observed.text)
        if was_mixed_up or was_cut or case.matches((await call()).text):
            _require_match(client, case, observed, observed.require_answer().text)
    if all(observed.error and not observed.is_refusal for observed in constrained):
        constrained[0].require_answer()
    note = f", {held} held to a constraint of their own" if held else ""
    return f"{held + 2} requests at once{note}"


def _few_shot_history() -> list[Json]:
    """A history from which even a very small model learns to call the tool."""
    turns: list[Json] = []
    for number, city in enumerate(_CITIES[:-1]):
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        call = {"id": f"lesson00{number}", "type": "function", "function": function}
        turns += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "Sunny"},
        ]
    return [*turns, {"role": "user", "content": f"Weather in {_CITIES[-1]}?"}]


def _merge_tool_calls(observed: Observation) -> list[Json]:
    """Merge the deltas by index, as a client with no repairs would."""
    calls: dict[object, Json] = {}
    for message in observed.messages:
        for at, part in enumerate(objects_in(message.get("tool_calls"))):
            index = repr(part.get("index", at)) if observed.streamed else at
            call = calls.setdefault(index, {"id": "", "name": "", "arguments": ""})
            function = part["function"] if isinstance(part.get("function"), dict) else {}
            call["id"], call["name"] = call["id"] or part.get("id"), call["name"] or function.get("name")
            call["arguments"] += str(function.get("arguments") or "")
    return list(calls.values())


async def _departures_of_a_call(client: ContractClient, observed: Observation) -> list[Departure]:
    """Those that a plain answer lacks. To write null for what is absent is one habit, wherever it shows."""
    departures = [one for one in find_departures(observed) if one.check]
    if not departures:
        return []
    usual = [
        one for one in find_departures(await client.ask_question(streamed=observed.streamed)) if one.check
    ]
    if any(one.kind == "null" for one in usual):
        departures = [one for one in departures if one.kind != "null"]
    return [one for one in departures if one.key not in {known.key for known in usual}]


async def tools(client: ContractClient) -> str:
    parameters = _enum_schema("city", _CITIES)
    tool = {"name": "weather", "description": "Look up the weather.", "parameters": parameters}
    params: dict[str, Any] = {"tools": [tool], "tool_choice": "required"}
    messages: Any = _NO_TOOL_PROMPT
    for streamed in (False, True):
        observed = await client.chat(messages, streamed=streamed, **params)
        # llama.cpp lets the model talk before a required call, for as long as it likes.
        has_calls = any(message.get("tool_calls") for message in observed.messages)
        only_text = observed.hit_limit and observed.text.strip() and not has_calls
        if messages is _NO_TOOL_PROMPT and (only_text or observed.is_refusal):
            messages = _few_shot_history()
            if not only_text:
                del params["tool_choice"]
            observed = await client.chat(messages, streamed=streamed, **params)
        if not observed.is_unreadable:
            observed.require_answer(may_refuse=True)
        departures, calls = await _departures_of_a_call(client, observed), _merge_tool_calls(observed)
        if any(one.kind != "null" for one in departures):
            raise CheckFailed(describe(observed, departures))
        observed.require_answer()
        if observed.hit_limit and not await _is_usual_finish_fault(client, observed, "tool_calls"):
            raise client.out_of_tokens()
        if not calls:
            text = quote(observed.text)
            if re.search(r'"name":\s*"weather"', observed.text):
                raise CheckFailed(f"the call comes as text, as it does without a tool parser: {text}")
            if "tool_choice" in params:
                raise CheckFailed(f"tool_choice='required' is not enforced: {observed.name} is {text}")
            raise CheckUnsupported(f"a call cannot be forced, and the model made none: {text}")
        for call in calls:
            fits = call["name"] == "weather" and _fits_enum("city", _CITIES, call["arguments"])
            if not (call["id"] and fits):
                raise observed.failure(f"has a call that lacks an id or does not fit the tool: {quote(call)}")
        await _require_finish_reason(client, observed, "tool_calls")
        if departures:
            raise CheckFailed(f"the call is valid, but {describe(observed, departures)}")
    how = "forced against the prompt" if messages is _NO_TOOL_PROMPT else "after coaching"
    return f"weather({calls[0]['arguments']}), {how}{', streamed or not' if observed.streamed else ''}"


_IN_ORDER = [reply_shape, chunk_shape, finish_reasons, usage, errors, token_limit, stop_strings, seeds]
_IN_ORDER += [schema, regex, tools, concurrency, text_generation, text_schema]
CHECKS = {check.__name__: check for check in _IN_ORDER}
