"""Bound Pydantic's validation of one answer.

It may run the user's own validators, so it can neither start again nor move to a worker. Instead, the two
parts that can take exponential time, unions of recursive types and `re` patterns, draw on a budget.
"""

import re
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_core import PydanticKnownError, core_schema

from hfclient.structured.regex.matching import matches, time_limit
from hfclient.types.constraints import Regex

_UNION_VISITS = 100_000
_UNION_VISITS_PER_CHARACTER = 10
_SLACK = 10  # the budget for all patterns is in wall time, on a machine that may be busy


class OverBudget(Exception):
    """Its message reads as the reason for rejecting the answer."""


@dataclass(slots=True)
class _ValidationBudget:
    """What one validation has left."""

    union_visits: int
    match_seconds: float


_budget = ContextVar[_ValidationBudget]("budget")


def within_budget(validate: Callable[[str], Any], text: str) -> Any:
    visits = _UNION_VISITS + _UNION_VISITS_PER_CHARACTER * len(text)
    token = _budget.set(_ValidationBudget(visits, _SLACK * time_limit(text)))
    try:
        return validate(text)
    finally:
        _budget.reset(token)


def counted_union(node: dict[str, Any], tag: str) -> Any:
    """A tagged union of one choice, whose discriminator counts the visits."""

    def visit(_: object) -> str:
        budget = _budget.get()
        budget.union_visits -= 1
        if budget.union_visits < 0:
            raise OverBudget(
                "it could not be matched to the type's nested unions in time, so give them a discriminator"
            )
        return tag

    return core_schema.tagged_union_schema({tag: node}, discriminator=visit)


def bounded_pattern(node: dict[str, Any], config: dict[str, Any]) -> Any:
    """A string schema whose pattern is ours to match. Pydantic changes the case only after the match."""
    given = node["pattern"]
    pattern = Regex(given).pattern if isinstance(given, re.Pattern) else given  # with its flags written in
    to_lower, to_upper = (node.get(name, config.get(f"str_{name}")) for name in ("to_lower", "to_upper"))

    def check(text: str) -> str:
        budget, started = _budget.get(), time.monotonic()
        try:
            is_match = matches(pattern, text, is_python=True)
        except TimeoutError as error:
            raise OverBudget(str(error)) from None
        budget.match_seconds -= time.monotonic() - started
        if budget.match_seconds < 0:
            raise OverBudget("it could not be matched to the type's patterns in time, so simplify them")
        if not is_match:
            shown = given.pattern if isinstance(given, re.Pattern) else given
            raise PydanticKnownError("string_pattern_mismatch", {"pattern": shown})
        if to_lower:
            return text.lower()
        return text.upper() if to_upper else text

    inner = {key: value for key, value in node.items() if key != "pattern"}
    return core_schema.no_info_after_validator_function(check, inner | {"to_lower": False, "to_upper": False})
