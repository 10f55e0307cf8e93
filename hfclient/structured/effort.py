"""`reasoning_effort`: its levels, and the variables through which a chat template takes it."""

import warnings
from collections.abc import Mapping
from typing import Any

LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
THINKING_SWITCHES = ("enable_thinking", "thinking")


def with_effort(variables: Mapping[str, Any], effort: str) -> dict[str, Any]:
    """A template's `variables`, with those that ask for `effort`. The caller's own win."""
    ours: dict[str, Any] = {"reasoning_effort": effort}
    if not variables.keys() & THINKING_SWITCHES:
        ours |= dict.fromkeys(THINKING_SWITCHES, effort != "none")
    return {**ours, **variables}


def warn_no_levels(effort: str, *, has_switch: bool) -> None:
    """For a template that does not read the level. "none" is not a level: it is checked on the answer."""
    outcome = "only switches thinking on" if has_switch else "has no effect"
    warnings.warn(
        f"The model's chat template has no such level, so reasoning_effort={effort!r} {outcome}.",
        stacklevel=1,
    )
