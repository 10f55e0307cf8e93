"""Have a template render made-up replies, and compare the texts."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hfclient.structured.effort import THINKING_SWITCHES
from local_backend.chat.formats import TAG
from local_backend.chat.template import ChatMessage, ChatTemplate
from local_backend.tokenizer.markers import any_of, common_prefix

QUESTION, ANSWER, THOUGHT = "probe_question", "probe_answer", "probe_thought"
NAMES = ("probe_one", "probe_two", "probe_three")
IDS = ("probeid01", "probeid02", "probeid03")
KEY = "probe_key"
THINKING_ON, THINKING_OFF = (dict.fromkeys(THINKING_SWITCHES, value) for value in (True, False))

_PARAMETERS = {
    "type": "object",
    "properties": {KEY: {"type": "string", "description": "A key."}},
    "required": [KEY],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_ASKED = {"role": "user", "content": QUESTION}
_GO_ON = {"role": "user", "content": "Go on."}


def reply(
    *arguments: Mapping[str, Any], content: str = "", thinks: bool = False, ids: Iterable[str] = IDS
) -> ChatMessage:
    """A turn of the model, with a call for each of `arguments`."""
    turn: ChatMessage = {"role": "assistant", "content": content}
    if arguments:
        turn["tool_calls"] = [
            {"id": key, "type": "function", "function": {"name": name, "arguments": values}}
            for key, name, values in zip(ids, NAMES, arguments, strict=False)
        ]
    return turn | {"reasoning": THOUGHT} if thinks else turn


def results_of(turn: ChatMessage) -> list[ChatMessage]:
    return [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": "done"}
        for call in turn.get("tool_calls", ())
    ]


class TemplateProbe:
    """Gives what a template writes after the user's last question, or nothing where it raises."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._end = any_of(template.end_names)
        special = any_of(template.special_tokens).pattern
        self.tag = re.compile(f"{special}|{TAG}")
        self._tokens = re.compile(f"{special}|.", re.DOTALL)
        self._units = re.compile(rf"{self.tag.pattern}|\w+|.", re.DOTALL)
        self._tools = _TOOLS
        self.tool_prompt = self._render([_ASKED], {"add_generation_prompt": True})
        if not self.tool_prompt:
            self._tools = []

    def prompt(self, variables: Mapping[str, Any] | None = None) -> str:
        return self._after_question([], {"add_generation_prompt": True, **(variables or {})})

    def turn(
        self,
        turn: ChatMessage,
        variables: Mapping[str, Any] | None = None,
        earlier: Iterable[ChatMessage] = (),
    ) -> str:
        variables = {"add_generation_prompt": False, **(variables or {})}
        # mistral-common lets no chat end with the model's turn.
        following = results_of(turn) or [_GO_ON]
        return self._after_question([turn], variables, earlier) or self._after_question(
            [turn, *following], variables, earlier
        )

    def earlier_turn(self, turn: ChatMessage) -> str:
        return self._after_question([turn, _GO_ON], {})

    def until_end(self, text: str) -> tuple[str, bool]:
        """The text before the first end token, and whether there is one."""
        first, *rest = self._end.split(text)
        return first, bool(rest)

    def shared_start(self, *texts: str, in_words: bool = True) -> str:
        """It never ends inside a special token nor, `in_words`, inside a tag or a word."""
        units = self._units if in_words else self._tokens
        return common_prefix(map(units.findall, texts))

    def shared_end(self, *texts: str) -> str:
        return common_prefix([unit[::-1] for unit in self._units.findall(text)[::-1]] for text in texts)[::-1]

    def _after_question(
        self, turns: list[ChatMessage], variables: Mapping[str, Any], earlier: Iterable[ChatMessage] = ()
    ) -> str:
        return self._render([*earlier, _ASKED, *turns], variables).rpartition(QUESTION)[2]

    def _render(self, turns: list[ChatMessage], variables: Mapping[str, Any]) -> str:
        try:
            return self.template.render(turns, self._tools, variables)
        except Exception:  # a template is a program, and may raise anything
            return ""
