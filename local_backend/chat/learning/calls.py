"""Learn the text round a model's tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from local_backend.chat.formats import CALL_ID, CALL_INDEX, CALL_NAME, PLACEHOLDER, ToolCallSyntax
from local_backend.chat.learning.members import NUMBER, SAMPLE, MemberLearner
from local_backend.chat.learning.probe import IDS, KEY, NAMES, TemplateProbe, reply, results_of
from local_backend.chat.template import ChatMessage
from local_backend.tokenizer.markers import any_of

_ONE = {KEY: NUMBER}
_JSON = rf"""\{{\s*["']{KEY}["']\s*:\s*{NUMBER}\s*\}}"""
_MEMBER = f"{KEY}.*?{NUMBER}"
# Kimi's own templates write no name, but an id that holds it.
_NAMED_IDS = tuple(f"functions.{name}:{number}" for number, name in enumerate(NAMES))


def with_placeholders(text: str, syntax: ToolCallSyntax | None = None) -> str:
    """With a `syntax` that has indices, the text is of a reply's first call."""
    text = any_of(IDS).sub(CALL_ID, any_of(NAMES).sub(CALL_NAME, text))
    return _with_index(text, syntax.first_index) if syntax and CALL_INDEX in syntax.first else text


def _with_index(text: str, index: int) -> str:
    return re.sub(rf"(?<![\w.]){index}(?![\w.])", CALL_INDEX, text)


class CallLearner:
    """Cuts rendered calls at their arguments, and finds what the pieces have in common."""

    def __init__(self, probe: TemplateProbe, render: Callable[[ChatMessage, list[ChatMessage]], str]) -> None:
        """`render` gives what the model would generate for a turn, after some earlier ones."""
        self._probe = probe
        self._render = render
        self._ids: tuple[str, ...] = IDS
        if CALL_NAME not in self._text(_ONE):
            self._ids = _NAMED_IDS

    def learn(self) -> ToolCallSyntax | None:
        """`None` unless the template writes a tool's name and then its arguments, in a way that we read."""
        is_plain_json = json.dumps(SAMPLE, ensure_ascii=False) in self._text(SAMPLE)
        syntax = (not is_plain_json and self._with_members()) or self._with_json()
        return syntax and replace(syntax, counts_all=self._counts_all(syntax))

    def _text(self, *arguments: Mapping[str, Any]) -> str:
        return with_placeholders(self._render(reply(*arguments, ids=self._ids), []))

    def _with_json(self) -> ToolCallSyntax | None:
        syntax = self._frames(_JSON)
        return (
            syntax if syntax and syntax.middle.rstrip(" ") else None
        )  # or nothing would say where a name ends

    def _with_members(self) -> ToolCallSyntax | None:
        if (around := self._frames(_MEMBER)) is None:
            return None
        # Only what the name needs stays in the frame. The grammar has the rest, so tokens may straddle it.
        opening = PLACEHOLDER.split(around.middle)[-1]
        middle = around.middle.removesuffix(opening)
        endings = [around.last, around.between] if around.between else [around.last]
        end = PLACEHOLDER.split(self._probe.shared_start(*endings))[0]
        syntax = replace(
            around,
            middle=middle,
            between=around.between.removeprefix(end),
            last=around.last.removeprefix(end),
        )
        before, after = syntax.fill(syntax.first + CALL_NAME + middle, 0, CALL_NAME), syntax.last

        def arguments_text(arguments: Mapping[str, Any]) -> str:
            text = syntax.fill(self._text(arguments), 0, CALL_NAME).removeprefix(before)
            return text.removesuffix(after.replace(CALL_ID, syntax.fill(CALL_ID, 0)))

        members = MemberLearner(self._probe, arguments_text, opening, end).learn()
        if members is None or (around.between and not syntax.between):
            return None
        return replace(syntax, members=members)

    def _frames(self, arguments: str) -> ToolCallSyntax | None:
        """The text round each match of the pattern `arguments`."""
        one = re.split(arguments, self._text(_ONE), flags=re.DOTALL)
        if len(one) != 2 or CALL_NAME not in one[0] or CALL_NAME in one[1] or "probe" in "".join(one):
            return None
        first, _, middle = one[0].partition(CALL_NAME)
        *leads, last = re.split(arguments, self._text(_ONE, _ONE, _ONE), flags=re.DOTALL)
        if len(leads) == len(NAMES) and (leads[0], last) == tuple(one):
            for base in (None, 0, 1):
                counted = [
                    lead if base is None else _with_index(lead, base + n) for n, lead in enumerate(leads)
                ]
                befores, _, middles = zip(*(lead.partition(CALL_NAME) for lead in counted), strict=True)
                if len(set(middles)) == 1 and befores[1] == befores[2]:
                    return ToolCallSyntax(befores[0], middles[0], befores[1], last, first_index=base or 0)
        return ToolCallSyntax(first, middle, "", one[1])

    def _counts_all(self, syntax: ToolCallSyntax) -> bool:
        if CALL_INDEX not in syntax.first + syntax.middle:
            return False
        earlier = reply(_ONE, ids=IDS[1:])
        history = [
            {"role": "user", "content": "Hello."},
            earlier,
            *results_of(earlier),
            reply(content="Done."),
        ]
        turn = reply(_ONE, ids=self._ids)
        return self._ids is _NAMED_IDS or self._render(turn, history) != self._render(turn, [])
