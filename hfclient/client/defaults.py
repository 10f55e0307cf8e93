"""`defaults=`: a client's generation settings, which each call may override."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from hfclient.client.keywords import check_keywords
from hfclient.client.parameters import CHAT_ONLY, check_call, check_param, only_one
from hfclient.client.prompting import check_examples
from hfclient.errors import UsageError
from hfclient.types.request import SAMPLING_KEYS, Params

_ALIASES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "grammar": "response_format",
}
_MERGED = ("extra_body", "chat_template_kwargs")
# These are checked with each call, against its format, its tools and its text.
_CHECKED_LATER = ("response_format", "tools", "tool_choice", "examples")


def check_defaults(given: object, before: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A copy of `given`, on top of those `before`. A value of `None` takes one of those away."""
    if not isinstance(given, Mapping | None):
        raise UsageError('defaults must be a dict of generation settings, such as {"temperature": 0}.')
    keywords = {str(name): value for name, value in (given or {}).items()}
    check_keywords("defaults", keywords, [*Params.__annotations__, "response_format"])
    defaults = dict(before or {})
    for name, value in _under_first_names(keywords).items():
        if _is_unset(name, value):
            defaults.pop(name, None)
        else:
            defaults[name] = _merge(name, defaults.get(name), _own_copy(name, value))
    if defaults:
        plain = {name: value for name, value in defaults.items() if name not in _CHECKED_LATER}
        check_call("chat", "Hi", None, cast(Params, plain))
    return defaults


def with_defaults(
    defaults: Mapping[str, Any], method: str, response_format: object, params: Params
) -> tuple[object, Params]:
    """A call's format and keywords, with the defaults that it leaves unset and that its method can take."""
    given: dict[str, Any] = dict(params)
    own = _under_first_names({**given, "response_format": response_format})
    skipped = set() if method.startswith("chat") else {*CHAT_ONLY, "tool_choice"}
    if method != "chat":
        skipped.add("validation_retries")
    if own.get("logprobs") is False:
        skipped.add("top_logprobs")
    if own.get("tools") is not None:  # the choice may name one of the default tools
        skipped.add("tool_choice")
    for name, default in defaults.items():
        if name not in skipped:
            is_unset = name not in own or _is_unset(name, own[name])
            own[name] = default if is_unset else _merge(name, default, own[name])
    return own.pop("response_format"), cast(Params, own)


def _under_first_names(keywords: Mapping[str, Any]) -> dict[str, Any]:
    names: dict[str, dict[str, Any]] = {}
    for name, value in keywords.items():
        names.setdefault(_ALIASES.get(name, name), {})[name] = value
    return {name: only_one(**spellings) for name, spellings in names.items()}


def _is_unset(name: str, value: object) -> bool:
    return value is None and name != "max_examples"  # for which it means all


def _merge(name: str, default: object, value: object) -> object:
    if name in _MERGED and isinstance(default, Mapping) and isinstance(value, Mapping):
        return {**default, **value}
    return value


def _own_copy(name: str, value: Any) -> object:
    """Checked where a fallback will use it as it is, and safe from later changes to the caller's object."""
    if name in (*SAMPLING_KEYS, *_MERGED):
        return check_param(name, value)
    if name == "examples":
        return check_examples(value)
    return copy.copy(value) if isinstance(value, list | dict) else value
