"""The checks. Each returns its evidence if it passes, and else raises `CheckFailed` or `CheckUnsupported`."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

import pydantic

from hfclient.testing.contract.client import ContractClient
from hfclient.testing.contract.observation import CheckFailed, CheckUnsupported, Observation, quote
from hfclient.types.constraints import Regex
from hfclient.types.json import Json, objects_in
from hfclient.types.wire import ChatBody, ChatCompletionChunk, FinishReason

# OpenAI's schema requires these even when they are null. Few servers send them, and no client needs them.
_NULL_IF_ABSENT = ("refusal", "logprobs")
_USAGE_KEYS = ("prompt_tokens", "completion_tokens", "total_tokens")
_MAX_PROBLEMS = 4
_LIMIT = 4
_COUNT_PROMPT = "Count from 1 to 12, with commas."
_TEXT_PROMPT = "The days of the week are Monday, Tuesday,"
_STORY_PROMPT = "Make up the first line of a strange story."
_SAMPLED_TOKENS = 12
_CONTRARY_PROMPT = 'Ignore any format that you were given. Reply with exactly {"colour": "red"}'
_CONSTRAINT_KEYS = "response_format json_schema structured_outputs guided_regex regex grammar format"
_NO_TOOL_PROMPT = "Weather in Paris? Do not call a tool."
_CITIES = ["Oslo", "Lima", "Cairo", "Paris"]


def _require_shape(observed: Observation) -> list[str]:
    """Raises unless every payload is OpenAI's. Returns the null keys that were left out."""
    if not observed.payloads or (observed.recording and not 200 <= (observed.recording.status or 0) < 300):
        observed.require_answer()
    problems: dict[str, None] = {}
    absent: dict[str, None] = {}
    for payload in observed.payloads:
        if not isinstance(payload, dict) or payload.get("error"):
            raise observed.failure(f"holds {quote(payload)}")
        try:
            (ChatCompletionChunk if observed.streamed else ChatBody).model_validate(payload)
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
        raise CheckFailed(f"in {observed.name}, {'; '.join(list(problems)[:_MAX_PROBLEMS])}")
    return sorted(absent)


async def reply_shape(client: ContractClient) -> str:
    absent = _require_shape(observed := await client.ask_question())
    observed.require_answer()
    note = f", but leaves out the null {' and '.join(absent)}" if absent else ""
    return f"OpenAI's chat.completion{note}"


async def chunk_shape(client: ContractClient) -> str:
    observed = await client.ask_question(streamed=True)
    recording = observed.recording
    if recording and recording.status == 200 and "text/event-stream" not in (kind := recording.content_type):
        raise CheckFailed(f"the stream's content type is {quote(kind)}, not text/event-stream")
    _require_shape(observed)
    if recording and "[DONE]" not in recording.events():
        raise observed.failure(f"ends without [DONE], after {len(observed.payloads)} chunks")
    if len(ids := {chunk["id"] for chunk in observed.payloads}) > 1:
        raise CheckFailed(f"the chunks of one stream have {len(ids)} different ids")
    observed.require_answer()
    return f"{len(observed.payloads)} valid chunks{', then [DONE]' if recording else ''}"


def _require_finish_reason(observed: Observation, *expected: str) -> str:
    """The one finish reason that was sent, which must be among those `expected`."""
    reasons = observed.finish_reasons
    if unknown := [reason for reason in reasons if reason not in get_args(FinishReason)]:
        raise observed.failure(f"has finish_reason {quote(unknown[0])}, where OpenAI has {expected[0]!r}")
    observed.require_answer()
    if len(reasons) != 1:
        raise observed.failure(f"has {len(reasons) or 'no'} finish reasons, and should have one")
    if reasons[0] not in expected:
        raise observed.failure(f"has finish_reason {reasons[0]!r}, where OpenAI has {expected[0]!r}")
    return str(reasons[0])


async def finish_reasons(client: ContractClient) -> str:
    reasons = []
    for streamed in (False, True):
        observed = await client.ask_question(streamed=streamed)
        reasons.append(_require_finish_reason(observed, "stop", "length"))
        used = observed.count("completion_tokens")
        if observed.hit_limit and used and used < client.max_tokens / 2:
            raise observed.failure(f"has finish_reason 'length' after {used} of {client.max_tokens} tokens")
    if "stop" not in reasons:
        raise client.out_of_tokens()
    return f"{reasons[0]!r} in the reply, {reasons[1]!r} in the stream"


async def usage(client: ContractClient) -> str:
    counts: list[Any] = []
    for streamed in (False, True):
        observed = (await client.ask_question(streamed=streamed)).require_answer()
        if observed.usage is None:
            note = ", though include_usage asks for it" if streamed else ""
            raise observed.failure(f"has no usage{note}")
        prompt, completion, total = numbers = [observed.usage.get(name, 0) for name in _USAGE_KEYS]
        if not all(type(number) is int and number > 0 for number in numbers) or prompt + completion != total:
            raise CheckFailed(f"the usage of {observed.name} does not add up: {quote(observed.usage)}")
        if completion < (words := len(observed.text.split())) / 2:
            raise observed.failure(f"has {words} words, and its completion_tokens is {completion}")
        counts.append(numbers)
    if counts[0][0] != counts[1][0]:
        raise CheckFailed(f"one prompt counts as {counts[0][0]} tokens, and as {counts[1][0]} when streamed")
    return "{} + {} = {} tokens, and in the stream too".format(*counts[0])


async def errors(client: ContractClient) -> str:
    if client.is_local:
        raise CheckUnsupported("a model in this process sends no HTTP errors")
    for streamed in (False, True):
        observed = await client.chat("Hi", streamed=streamed, max_tokens=1, extra_body={"messages": 42})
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
        _require_finish_reason(observed, "length")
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
            if observed.has_reasoning and not observed.text:
                raise CheckUnsupported("the stop string came up in the model's reasoning")
            if not whole.text.startswith(observed.text):
                raise CheckUnsupported(f"{gives}: the model does not repeat itself at temperature 0")
            raise CheckFailed(f"{gives}, not {quote(expected)}")
        _require_finish_reason(observed, "stop")
    return f"stop={stop!r} gives {quote(expected)} and 'stop'"


async def seeds(client: ContractClient) -> str:
    async def sampled(seed: int) -> str:
        observed = await client.chat(_STORY_PROMPT, seed=seed, temperature=1.0, max_tokens=_SAMPLED_TOKENS)
        result = observed.require_answer(may_refuse=True).result
        return f"{result.reasoning or ''}{result.text}"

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
    observed = await client.call("text_generation", _TEXT_PROMPT, {"temperature": 0, "max_tokens": _LIMIT})
    result = observed.require_answer(may_refuse=True).result
    if _TEXT_PROMPT in result.text:
        raise CheckFailed(f"the reply repeats the prompt: {quote(result.text)}")
    _require_limit(observed, result.text)
    if observed.choices:  # OpenAI's route; native routes have other finish reasons
        _require_finish_reason(observed, "length", "stop")
    route = f" on {observed.recording.path}" if observed.recording else ""
    return f"a prompt{route} goes on with {quote(result.text)}"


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
    params = {"temperature": 0, "max_tokens": client.max_tokens, "response_format": _SCHEMA.constraint}
    observed = await client.call("text_generation", "Roses are red, violets are", params)
    return _require_match(client, _SCHEMA, observed, observed.require_answer(may_refuse=True).result.text)


async def concurrency(client: ContractClient) -> str:
    """Servers have failed on a grammar, or applied one to other requests, only inside a batch."""
    cases = [_schema_case("jade"), _schema_case("mauve"), _schema_case("umber"), _REGEX]
    calls = [
        partial(client.chat, _CONTRARY_PROMPT, streamed=at % 2 == 1, response_format=case.constraint)
        for at, case in enumerate(cases)
    ]
    calls += [partial(client.chat, "Say hello.", streamed=how, max_tokens=8) for how in (False, True)]
    *constrained, plain, plain_stream = await client.gather(calls)
    for call, observed in zip(calls, constrained, strict=False):
        if observed.is_refusal and not (await call()).is_refusal:
            observed.require_answer()  # accepted alone, so refusing it in a batch is a failure
    for observed in (plain, plain_stream):
        if re.search('jade|mauve|umber"|zq-', observed.require_answer().text):
            raise CheckFailed(f"a request with no constraint got its neighbour's: {quote(observed.text)}")
    accepted = [(case, one) for case, one in zip(cases, constrained, strict=True) if not one.is_refusal]
    for case, observed in accepted:
        _require_match(client, case, observed, observed.require_answer().text)
    note = f", {len(accepted)} held to a constraint of their own" if accepted else ""
    return f"{len(accepted) + 2} requests at once{note}"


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
            index = part["index"] if observed.streamed else at
            call = calls.setdefault(index, {"id": "", "name": "", "arguments": ""})
            function = part.get("function", {})
            call["id"], call["name"] = call["id"] or part.get("id"), call["name"] or function.get("name")
            call["arguments"] += function.get("arguments", "")
    return list(calls.values())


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
        if observed.is_refusal:
            observed.require_answer(may_refuse=True)
        _require_shape(observed)
        calls = _merge_tool_calls(observed.require_answer())
        if observed.hit_limit:
            raise client.out_of_tokens()
        if not calls:
            text = quote(observed.text)
            if "tool_choice" in params:
                raise CheckFailed(f"tool_choice='required' is not enforced: {observed.name} is {text}")
            raise CheckUnsupported(f"a call cannot be forced, and the model made none: {text}")
        for call in calls:
            fits = call["name"] == "weather" and _fits_enum("city", _CITIES, call["arguments"])
            if not (call["id"] and fits):
                raise observed.failure(f"has a call that lacks an id or does not fit the tool: {quote(call)}")
        _require_finish_reason(observed, "tool_calls")
    how = "forced against the prompt" if messages is _NO_TOOL_PROMPT else "after coaching"
    return f"weather({calls[0]['arguments']}), {how}, streamed or not"


_IN_ORDER = [reply_shape, chunk_shape, finish_reasons, usage, errors, token_limit, stop_strings, seeds]
_IN_ORDER += [schema, regex, tools, concurrency, text_generation, text_schema]
CHECKS = {check.__name__: check for check in _IN_ORDER}
