"""The tools of a request, and the syntax of a model's tool calls.

The syntax is detected by having the chat template render some calls. Any syntax will do that gives a tool's
name and then its arguments as one JSON object.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from hfclient.structured.schema.closing import arguments_schema
from hfclient.structured.streaming.reasoning import remove_reasoning_tags
from hfclient.types.constraints import JsonSchema
from local_backend.chat.template import ChatMessage, ChatTemplate, Tool
from local_backend.tokenizer.markers import any_of


class ToolOptions(NamedTuple):
    """What a request's `tools` and `tool_choice` ask of the model."""

    tools: list[Tool]
    choice: str
    """One of "auto", "none", "required", or "named", where `tools` holds only that one."""

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Self:
        tools, choice = params.get("tools", []), params.get("tool_choice", "auto")
        if isinstance(choice, str):
            return cls(tools, choice)
        name = choice["function"]["name"]
        return cls([tool for tool in tools if tool["function"]["name"] == name], "named")

    @property
    def allowed(self) -> list[Tool]:
        return [] if self.choice == "none" else self.tools

    @property
    def must_call(self) -> bool:
        return self.choice in ("required", "named")

    def schemas(self) -> dict[str, JsonSchema]:
        parameters = {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.allowed}
        return {name: JsonSchema(arguments_schema(schema), name) for name, schema in parameters.items()}


CALL_ID = "\0"
"""The placeholder for a call's id in a `ToolCallSyntax`."""


class ToolCallSyntax(NamedTuple):
    """Calls are `first` name `middle` arguments, any number of `between` name `middle` arguments, `last`."""

    first: str
    middle: str
    between: str
    """Empty where a reply holds only one call."""
    last: str

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Each call is its name and its arguments."""
        between = self.between or f"{self.last}\n{self.first}"
        text = ""
        for number, (name, arguments) in enumerate(calls):
            text += with_call_id((between if number else self.first) + name + self.middle, number) + arguments
        return text + with_call_id(self.last, len(calls))


def with_call_id(text: str, number: int) -> str:
    """The model sees fixed ids, so that seeded text is reproducible. Callers get random ones."""
    return text.replace(CALL_ID, f"call{number:05d}")


DEFAULT_SYNTAX = ToolCallSyntax(
    '<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>"
)
"""Used when the template has no tool call syntax that we can parse."""

_QUESTION, _ANSWER = "probe-question", "probe-answer"
_NAMES, _IDS = ("probe_one", "probe_two"), ("probeid01", "probeid02")
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key."}},
    "required": ["probe_key"],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in _NAMES
]
_ARGUMENTS = r"""\{\s*["']probe_key["']\s*:\s*["']probe_value["']\s*\}"""


def detect_syntax(template: ChatTemplate) -> ToolCallSyntax | None:
    """`None` unless the template both shows tools to the model and writes calls that we can parse."""
    one = _delimiters(template, 1)
    if one is None or not one[1].rstrip(" "):  # nothing would say where a name ends
        return None
    first, middle, last = one
    two = _delimiters(template, 2)
    is_regular = two is not None and (two[0], two[1], two[3], two[4]) == (first, middle, middle, last)
    return ToolCallSyntax(first.lstrip(), middle, two[2] if two and is_regular else "", last.rstrip())


def _delimiters(template: ChatTemplate, count: int) -> list[str] | None:
    """The text round the names and arguments of that many calls."""
    try:
        text = _render_calls(template, count)
    except Exception:  # a template is a program, and may raise anything
        return None
    pattern = "(.*?)" + "".join(f"{name}(.*?){_ARGUMENTS}(.*?)" for name in _NAMES[:count])
    found = re.fullmatch(pattern, any_of(_IDS).sub(CALL_ID, text), re.DOTALL)
    return list(found.groups()) if found and "probe" not in "".join(found.groups()) else None


def _render_calls(template: ChatTemplate, count: int) -> str:
    """What the model would generate to make that many calls, or nothing if that is not clear."""

    def after_question(*turns: ChatMessage, generation_prompt: bool = False) -> str:
        text = template.render([question, *turns], _TOOLS, {"add_generation_prompt": generation_prompt})
        return remove_reasoning_tags(text.rpartition(_QUESTION)[2])

    question = {"role": "user", "content": _QUESTION}
    if _NAMES[1] not in template.render([question], _TOOLS, {}):
        return ""
    calls: list[Any] = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": {"probe_key": "probe_value"}}}
        for key, name in zip(_IDS[:count], _NAMES, strict=False)
    ]
    reply = {"role": "assistant", "content": "", "tool_calls": calls}
    try:
        text = after_question(reply)
    except Exception:  # mistral-common lets no chat end with the model's turn
        results = [{"role": "tool", "tool_call_id": call["id"], "content": "0"} for call in calls]
        text = after_question(reply, *results)
    prompt = after_question(generation_prompt=True).rstrip()
    if not text.startswith(prompt):
        return ""
    text, *ended = any_of(template.end_names).split(text.removeprefix(prompt))
    if ended:
        return text
    ending = after_question({"role": "assistant", "content": _ANSWER}).partition(_ANSWER)[2]
    return text.removesuffix(ending)
