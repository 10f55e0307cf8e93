"""How a chat template takes `reasoning_effort`: as a level, as a switch, or not at all."""

import functools
from collections.abc import Mapping
from typing import Any

from hfclient.errors import Unsupported
from hfclient.structured.effort import LEVELS, THINKING_SWITCHES, warn_no_levels, with_effort
from local_backend.chat.template import ChatTemplate

_LEVEL = "reasoning_effort"
_UNKNOWN_LEVEL = "probe_level"


class EffortVariables:
    """Turns an effort into one template's variables. On first need, it tries every effort on the template."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def add(self, given: Mapping[str, Any], effort: str) -> dict[str, Any]:
        """The caller's variables, and those that ask for `effort` where the caller's do not say otherwise."""
        if _LEVEL not in given:
            self._check(effort)
        names = self._names.get(effort, set()) | given.keys()
        return {name: value for name, value in with_effort(given, effort).items() if name in names}

    def _check(self, effort: str) -> None:
        levels = {self._prompts[level] for level in LEVELS[1:]}
        if len(levels) > 1 and not self._prompts.get(effort):
            raise Unsupported(
                f"The model's chat template refuses reasoning_effort={effort!r}.",
                code="unsupported_effort",
                hint=f"Use one of: {', '.join(level for level in LEVELS if self._prompts[level])}.",
            )
        if len(levels) == 1 and effort != "none":
            warn_no_levels(effort, has_switch=self._prompts["none"] not in levels)

    @functools.cached_property
    def _prompts(self) -> dict[str, str]:
        """A sample prompt for each effort, which is empty if the template refuses it."""
        return {effort: self._sample(effort, names) for effort, names in self._names.items()}

    @functools.cached_property
    def _names(self) -> dict[str, set[str]]:
        """The variables to set for each effort. mistral-common refuses those that the model lacks."""
        switches = set(THINKING_SWITCHES)
        if not self._sample("high", switches):
            switches = set()
        is_taken = any(self._sample(level, {*switches, _LEVEL}) for level in LEVELS[1:])
        names = dict.fromkeys(LEVELS, {*switches, _LEVEL} if is_taken else switches)
        # Some templates refuse "none", and gpt-oss's would show it to the model as a level.
        unknown = self._sample("none", names["none"], level=_UNKNOWN_LEVEL).replace(_UNKNOWN_LEVEL, "none")
        if self._sample("none", names["none"]) in ("", unknown):
            names["none"] = switches
        return names

    def _sample(self, effort: str, names: set[str], level: str | None = None) -> str:
        variables = with_effort({_LEVEL: level or effort}, effort)
        return self._template.sample({name: variables[name] for name in names})
