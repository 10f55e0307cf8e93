"""Validate a finished answer against what was asked."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hfclient import errors
from hfclient.client.parameters import Arguments
from hfclient.structured.formats import ConstraintViolation, reject
from hfclient.structured.streaming.loops import ends_in_loop
from hfclient.types.constraints import Grammar, JsonSchema
from hfclient.types.evidence import Evidence, Findings
from hfclient.types.request import Request
from hfclient.types.results import ChatCompletion, Result, TextChoice, TextGeneration
from hfclient.types.wire import ChatChoice

if TYPE_CHECKING:
    from hfclient.structured.quotes.source import Source

_LOOP_HINT = (
    'Locally, on_limit="close" ends a loop. Or bound the lengths of strings and lists, or give examples=.'
)


def validate_result(
    arguments: Arguments, chat: ChatCompletion[Any], unknown_finish_reason: str | None = None
) -> Result:
    """The result of the request's task, with its `.parsed` values. Raises for the first choice at fault."""
    source = source_of(arguments.request)
    for choice in chat.choices:
        try:
            _parse_choice(arguments, chat, choice, source)
        except ConstraintViolation as violation:
            if unknown_finish_reason is not None:
                raise _interrupted(unknown_finish_reason) from None
            if choice.finish_reason == "length":
                raise _truncated(arguments, chat, choice) from None
            raise _invalid(arguments, chat, choice, violation) from None
    _warn_of_reasoning(arguments.request, chat)
    form = arguments.format
    if form is not None and form.validates and not all(c.message.tool_calls for c in chat.choices):
        chat.meta.validated = True
    if unknown_finish_reason is not None and not chat.meta.validated:
        raise _interrupted(unknown_finish_reason)
    return _as_result(arguments, chat)


def source_of(request: Request) -> Callable[[], Source]:
    """Made on first need: few calls have quotes."""

    @functools.cache
    def source() -> Source:
        from hfclient.structured.quotes.source import Source

        return Source(request.source, request.locale)

    return source


def ambiguity_advice(violations: list[errors.Violation]) -> dict[str, str] | None:
    """The code and the hint, if a quote has several readings and nothing else is wrong."""
    if not violations or any(one["type"] != "ambiguous_quote" for one in violations):
        return None
    return {"code": "ambiguous_quote", "hint": 'Say how the source writes them, as in locale="en_GB".'}


def correction_turns(chat: ChatCompletion[Any], invalid: errors.OutputInvalid) -> list[dict[str, Any]]:
    """Turns that show the model its answer and what is wrong with it."""
    wrong = chat.choices[invalid._choice_index].message
    # A bad tool call is shown as text, because servers refuse a history whose arguments do not parse.
    calls = [f"{call.function.name}({call.function.arguments})" for call in wrong.tool_calls or ()]
    problems = ConstraintViolation(invalid.errors)
    return [
        {"role": "assistant", "content": "\n".join(calls) or wrong.content or ""},
        {"role": "user", "content": f"That answer is not valid: {problems}. Correct it."},
    ]


def _parse_choice(
    arguments: Arguments, chat: ChatCompletion[Any], choice: ChatChoice, source: Callable[[], Source]
) -> None:
    message, text = choice.message, choice.message.content or ""
    if choice.finish_reason == "tool_calls" and not message.tool_calls:
        raise errors.ProtocolError(
            "choices.message.tool_calls: the reply ends for a tool call, and holds none."
        )
    form = None if message.tool_calls else arguments.format
    # Checked before parsing, since a pattern can backtrack for long on a cut text. After a complete tool
    # call, more calls may have been cut off.
    if choice.finish_reason == "length" and (message.tool_calls or (form and not form.is_whole(text))):
        raise _truncated(arguments, chat, choice)
    if (
        len(calls := message.tool_calls or []) > 1
        and _setting(arguments.request, "parallel_tool_calls") is False
    ):
        raise reject("tool_count", f"it makes {len(calls)} tool calls, and only one is allowed in a turn")
    spans = arguments.tools.check(calls, source)
    if form and isinstance(form.constraint, Grammar) and not chat.meta.validated:
        _check_grammar(form.constraint, arguments.request, choice)
    if form:
        message._parsed, spans = form.read(text, source)
    known, closed = choice._evidence.evidence, choice._evidence.closed
    quoted = {key: dataclasses.replace(known.get(key, Evidence()), span=span) for key, span in spans.items()}
    is_json = isinstance(form.constraint, JsonSchema) if form else bool(message.tool_calls)
    choice._evidence = Findings({**known, **quoted}, closed, is_json)


def _setting(request: Request, name: str) -> object:
    """The keyword's value, unless `extra_body` replaces it: then the server alone answers for it."""
    return None if name in request.extra_body else request.params.get(name)


def _warn_of_reasoning(request: Request, chat: ChatCompletion[Any]) -> None:
    """A server does not say whether its model can do without reasoning, so only the answer shows it."""
    if _setting(request, "reasoning_effort") != "none":
        return
    if any((choice.message.reasoning or "").strip() for choice in chat.choices):
        message = 'The model reasoned despite reasoning_effort="none". Its chat template may have no switch.'
        warnings.warn(message, stacklevel=1)


def _check_grammar(grammar: Grammar, request: Request, choice: ChatChoice) -> None:
    """A server is trusted to follow a grammar, but not to reach its end if something can cut the answer."""
    from hfclient.structured.grammar.gbnf.matching import accepts, can_match  # few programs need it

    is_refused = choice.finish_reason == "content_filter" or bool(choice.message.refusal)
    if not can_match(grammar):  # then the server was not given the stop strings
        if is_refused:
            raise reject("grammar", "it may stop short of the grammar's end")
    elif is_refused or _has_stops(request):
        try:
            if not accepts(grammar, choice.message.content or ""):
                raise reject("grammar", "it does not match the grammar in full")
        except TimeoutError as error:
            raise reject("grammar", str(error)) from None


def _has_stops(request: Request) -> bool:
    """Servers have kinds of their own, such as `stop_token_ids` and `stop_regex`."""
    return any(name.startswith("stop") for name in (*request.params, *request.extra_body))


def _as_result(arguments: Arguments, chat: ChatCompletion[Any]) -> Result:
    if arguments.request.task == "chat":
        return chat
    choices = [
        TextChoice(
            c.index, c.message.content or "", c.message.parsed, c.finish_reason, c.logprobs, c._evidence
        )
        for c in chat.choices
    ]
    return TextGeneration(chat.model, choices, chat.usage, chat.meta)


def _name(chat: ChatCompletion[Any], choice: ChatChoice) -> str:
    return f"Choice {choice.index}" if len(chat.choices) > 1 else "The answer"


def _interrupted(reason: str) -> errors.StreamInterrupted:
    return errors.StreamInterrupted(
        f"The server ended the answer with the unknown finish_reason {reason!r}, so it may be incomplete.",
        hint=errors.PARTIAL_TEXT_HINT,
    )


def _truncated(arguments: Arguments, chat: ChatCompletion[Any], choice: ChatChoice) -> errors.OutputTruncated:
    text, result = f"{_name(chat, choice)} was cut off before it was complete.", _as_result(arguments, chat)
    calls = choice.message.tool_calls
    last = calls[-1].function.arguments if calls else choice.message.content or choice.message.reasoning or ""
    if chat.meta.raw_finish_reason == "repetition" or ends_in_loop(last):
        message = f"{text} The model kept repeating itself: it loops."
        return errors.OutputTruncated(message, result, code="repetition", hint=_LOOP_HINT)
    return errors.OutputTruncated(
        text, result, hint="Raise max_tokens, shorten the prompt, or bound the lengths of strings and lists."
    )


def _invalid(
    arguments: Arguments, chat: ChatCompletion[Any], choice: ChatChoice, violation: ConstraintViolation
) -> errors.OutputInvalid:
    if advice := ambiguity_advice(violation.violations):
        message = f"{_name(chat, choice)} quotes a passage with more than one reading: {violation}."
        return errors.OutputInvalid(message, _as_result(arguments, chat), violation.violations, **advice)
    if choice.message.refusal:
        cause = f"The model refused: {choice.message.refusal[:200]!r}"
    elif choice.finish_reason == "content_filter":
        cause = "The server's content filter cut it short"
    elif unenforced := chat.meta.unenforced:
        cause = f"Generation could not enforce {', '.join(unenforced)}"
    elif _has_stops(arguments.request) and not choice.message.tool_calls:
        cause = "A stop string may have cut it short"
    else:
        cause = "The server may have ignored the constraint, or a validator refused the value"
    error = errors.OutputInvalid(
        f"{_name(chat, choice)} is not what was asked for: {violation}. {cause}.",
        _as_result(arguments, chat),
        violation.violations,
        hint="It is in .result; chat(..., validation_retries=1) asks again.",
    )
    error._choice_index = choice.index
    return error
