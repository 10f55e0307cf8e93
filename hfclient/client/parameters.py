"""Check what the caller passed, before anything is sent."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hfclient.client.keywords import check_keywords
from hfclient.client.messages import check_messages
from hfclient.client.plain_json import plain_json
from hfclient.client.prompting import Prompting, check_examples, last_user_text
from hfclient.errors import UsageError
from hfclient.isolation import check_time
from hfclient.limits import Limit, abridge, check_size
from hfclient.structured.effort import LEVELS
from hfclient.structured.formats import Format, resolve_format
from hfclient.structured.tools import ToolSet
from hfclient.types.request import PREFIX_KEYS, Params, Request
from hfclient.types.settings import NumericSettings, Settings, check_range

TOOLS = Limit(2_048, "tools", "Offer only the tools that this turn may need.")
TOOL_VALUES = Limit(250_000, "JSON values", "Offer fewer tools, or simplify their schemas.")
TOOL_CHARACTERS = Limit(10_000_000, "characters", "Offer fewer tools, or shorten their descriptions.")
STOPS = Limit(1_000, "strings", "Stop at a part that they share.")
STOP_CHARACTERS = Limit(100_000, "characters", "Stop at shorter strings.")
LOGIT_BIAS = Limit(300_000, "tokens", "To allow only certain answers, use Choice or Regex.")

DEFAULT_EXAMPLES = 5
CHAT_ONLY = ("chat_template_kwargs", "reasoning_effort", "tools", "parallel_tool_calls", "examples")

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")


class Arguments(NamedTuple):
    """A call's checked arguments: the request to send, and what its answer is validated against."""

    request: Request
    format: Format | None
    tools: ToolSet
    validation_retries: int
    input_digest: str = ""
    """Identifies a batch's row in its checkpoint."""
    prompting: Prompting = Prompting()
    """What is added to each conversation."""


def only_one(**names: Any) -> Any:
    """The value of a setting that goes by several names."""
    given = [name for name, value in names.items() if value is not None]
    if len(given) > 1:
        raise UsageError(f"{' and '.join(given)} are names for one setting.", hint="Pass only one.")
    return names[given[0]] if given else None


def check_flag(name: str, value: object) -> bool:
    """The text "false", as from a variable, must not switch anything on."""
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {abridge(value)}.")
    return value


def check_settings(settings: Settings) -> Settings:
    check_range("max_retries", settings.max_retries)
    for name in ("cold_start_timeout", "timeout", "deadline", "fallback_after"):
        if getattr(settings, name) not in (None, math.inf):
            check_range(name, getattr(settings, name))
    if settings.on_status is not None and not callable(settings.on_status):
        raise UsageError("on_status must be a function that takes a Status.")
    # These messages never quote a value, since it may be a secret.
    key = settings.api_key
    if key is not None and not (isinstance(key, str) and _HEADER_VALUE.fullmatch(key.strip())):
        raise UsageError(
            "api_key must be one line of ASCII text.",
            code="invalid_key",
            hint="Check that it was copied whole and alone.",
        )
    if not isinstance(settings.headers, Mapping | None):
        raise UsageError("headers must be a dict of names and values.")
    for name, value in (settings.headers or {}).items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise UsageError(
                "A name in headers is not a valid header name.", hint="Use letters, digits and '-'."
            )
        if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value)):
            raise UsageError(
                f"The header {name} must be one line of ASCII text, with no space at either end."
            )
    return settings


def check_call(method: str, source: Any, response_format: Any, keywords: Params) -> Arguments:
    """The arguments of one of the four generation methods, whose name says which kind of call it is."""
    return split_call(method, source, response_format, keywords)()


def split_call(method: str, source: Any, response_format: Any, keywords: Params) -> Callable[[], Arguments]:
    """Check and copy what is quick. The function returned checks the format and the tools, and is pure."""
    check_keywords(method, keywords, [*Params.__annotations__, "response_format"])
    given: dict[str, Any] = dict(keywords)
    limits = {
        name: given.pop(name, None) for name in ("max_tokens", "max_new_tokens", "max_completion_tokens")
    }
    given["max_tokens"] = only_one(**limits)
    response_format = only_one(response_format=response_format, grammar=given.pop("grammar", None))
    tools, tool_choice = _sized_tools(given.pop("tools", None)), given.pop("tool_choice", None)
    settings = _answer_settings(given)
    examples = check_examples(given.pop("examples", None))
    max_examples = given.pop("max_examples", DEFAULT_EXAMPLES)
    if max_examples is not None:
        max_examples = check_range("max_examples", max_examples)
    params = {name: check_param(name, value) for name, value in given.items() if value is not None}
    if "top_logprobs" in params and not params.setdefault("logprobs", True):
        raise UsageError("top_logprobs needs logprobs=True.")
    retries = params.pop("validation_retries", 0)
    if retries and method != "chat":
        raise UsageError(
            f"validation_retries asks again in a new turn, which {method}() cannot.",
            code="needs_chat",
            hint="Use chat().",
        )
    is_chat = method.startswith("chat")
    if not is_chat and not isinstance(source, str):
        raise UsageError(
            f"{method}() takes a prompt as one string.",
            code="needs_chat",
            hint="For a list of messages, use chat().",
        )
    settings_given = {**params, "tools": tools or None, "examples": examples or None}
    for name in CHAT_ONLY:
        if not is_chat and settings_given.get(name) not in (None, {}):
            raise UsageError(
                f"{method}() applies no chat template.",
                code="needs_chat",
                hint=f"Drop {name}, or use chat().",
            )
    if not (tools or params.get("extra_body", {}).get("tools")):  # OpenAI refuses it without tools
        params.pop("parallel_tool_calls", None)
    request = Request(
        task="chat" if is_chat else "completion",
        prompt="" if is_chat else plain_json("prompt", source),
        stream=method.endswith("_stream"),
        extra_body=params.pop("extra_body", {}),
        params={name: value for name, value in params.items() if value not in ([], {})},
        **settings,
    )
    request = with_messages(request, source) if is_chat else with_prompt(request, request.prompt)

    def finish() -> Arguments:
        form, tool_set = resolve_format(response_format), ToolSet(tools, tool_choice)
        params = request.params | plain_json("tools", tool_set.params())
        whole = dataclasses.replace(
            request,
            constraint=form.constraint if form else None,
            params=params,
            has_quotes=tool_set.has_quotes or (form is not None and form.convert is not None),
        )
        prompting = Prompting.for_call(whole, form, examples, max_examples)
        return Arguments(prompting.apply(whole), form, tool_set, retries, prompting=prompting)

    return finish


def _answer_settings(given: dict[str, Any]) -> dict[str, Any]:
    """Take out the keywords that are fields of the `Request`, and never sent as they are."""
    source, locale, on_limit = (given.pop(name, None) for name in ("source", "locale", "on_limit"))
    flags = {name: given.pop(name, None) for name in ("show_schema", "confidence")}
    for name, value in flags.items():
        if value is not None:
            check_flag(name, value)
    if not (on_limit is None or (isinstance(on_limit, str) and on_limit in ("raise", "close"))):
        raise UsageError(f'on_limit must be "raise" or "close", not {abridge(on_limit)}.')
    if not isinstance(source, str | None):
        raise UsageError(f"source must be the text that is quoted from, not {type(source).__name__}.")
    if locale is not None:
        from hfclient.structured.conversion import check_locale  # few programs need it

        locale = check_locale(locale)
    return {
        "source": "" if source is None else plain_json("source", source),
        "has_own_source": source is not None,
        "locale": locale,
        "show_schema": flags["show_schema"],
        "closes": on_limit == "close",
        "confidence": bool(flags["confidence"]),
    }


def _sized_tools(tools: object) -> object:
    if not isinstance(tools, Sequence) or isinstance(tools, str):
        return tools
    TOOLS.check(len(tools), "tools")
    check_size("tools", listed := list(tools), TOOL_VALUES, TOOL_CHARACTERS)
    return listed


def check_param(name: str, value: Any) -> Any:
    if name in NumericSettings.model_fields:
        return check_range(name, value)
    if name == "stop":
        return _stops(value)
    if name == "logprobs":
        if not isinstance(value, bool):
            raise UsageError("logprobs must be True or False. The number of alternatives is top_logprobs.")
        return value
    if name == "parallel_tool_calls":
        return check_flag(name, value)
    if name == "reasoning_effort":
        return _effort(value)
    if not isinstance(value, Mapping):
        raise UsageError(f"{name} must be a dict, not {type(value).__name__}.")
    if name == "logit_bias":
        return _logit_bias(value)
    return plain_json(name, value)


def _effort(value: object) -> str:
    """A chat template would take a misspelt level in silence."""
    if not (isinstance(value, str) and value in LEVELS):
        raise UsageError(
            f"reasoning_effort must be one of {', '.join(LEVELS)}; not {abridge(value)}.",
            code="out_of_range",
            hint="Pass a level of a server's own in extra_body, or of a template's in chat_template_kwargs.",
        )
    return LEVELS[LEVELS.index(value)]  # a plain string, if it was an enum's member


def _stops(value: object) -> Any:
    stops = [value] if isinstance(value, str) else value
    if isinstance(stops, Sequence):
        STOPS.check(len(stops), "stop")
    if not isinstance(stops, Sequence) or not all(isinstance(stop, str) and stop for stop in stops):
        raise UsageError(f"stop must be a non-empty string, or a list of them, not {abridge(value)}.")
    STOP_CHARACTERS.check(sum(map(len, stops)), "stop")
    return plain_json("stop", list(stops))


def _logit_bias(given: Mapping[Any, Any]) -> dict[str, float]:
    LOGIT_BIAS.check(len(given), "logit_bias")
    biases = {}
    for token, bias in given.items():
        check_time()
        key = (
            "" if isinstance(token, int) and abs(token) >= 10**19 else str(token)
        )  # str() refuses a huge int
        if not (len(key) < 20 and key.isdecimal() and isinstance(bias, int | float) and -100 <= bias <= 100):
            entry = f"{abridge(token)}: {abridge(bias)}"
            raise UsageError(f"logit_bias maps token ids to numbers from -100 to 100, not {entry}.")
        biases[key] = bias
    return biases


def with_messages(request: Request, source: object) -> Request:
    """`request` for this conversation."""
    messages = check_messages(source)
    last, extra = messages[-1], request.extra_body
    places = (request.params.get("chat_template_kwargs"), extra, extra.get("chat_template_kwargs"))
    flags = [place.get("continue_final_message") for place in places if isinstance(place, Mapping)]
    flags += [last.get(key) for key in PREFIX_KEYS]
    continues = last["role"] == "assistant" and any(flag is True for flag in flags)
    return with_turns(request, messages, continues=continues)


def with_turns(request: Request, messages: list[dict[str, Any]], *, continues: bool) -> Request:
    """`request` for messages that have been checked."""
    source = request.source if request.has_own_source else last_user_text(messages)
    return dataclasses.replace(request, messages=messages, continues=continues, source=source)


def with_prompt(request: Request, prompt: str) -> Request:
    return dataclasses.replace(
        request, prompt=prompt, source=request.source if request.has_own_source else prompt
    )
