"""Find a form of a conversation that a chat template shows in full.

Templates refuse some turns, and leave out others in silence. So each form is rendered a second time with a
label in every message and tool call, and is used only if all the labels come out.
"""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hfclient.errors import BadRequest
from hfclient.structured.schema.references import inline_references
from hfclient.structured.schema.traversal import subschemas
from local_backend.chat import messages
from local_backend.chat.formats import DEFAULT_SYNTAX, ReplyFormat, ToolCallSyntax
from local_backend.chat.template import ChatMessage, ChatTemplate, Tool

_LABEL = str(10**14 + secrets.randbelow(10**14))  # digits, which no filter of a template changes
_INLINING_BUDGET = 2_000  # characters of repeated definitions in each tool


@dataclass(frozen=True)
class ConversationRenderer:
    """Renders one request's conversation."""

    template: ChatTemplate
    format: ReplyFormat
    variables: Mapping[str, Any]
    continues: bool
    """The prompt ends inside the last message."""

    def render(self, history: list[ChatMessage], tools: list[Tool]) -> tuple[str, ToolCallSyntax]:
        """The prompt, and the syntax in which it shows tool calls."""
        failure = None
        for turns, shown_tools, syntax in self._tool_forms(history, tools):
            for form in _role_forms(turns):
                try:
                    text = self._render(form, shown_tools)
                    self._check_all_shown(form, shown_tools)
                    return text, syntax
                except Exception as error:  # a template is a program, and may raise anything
                    failure = error
        raise BadRequest(
            f"The model's chat template refused the messages: {str(failure).rstrip('.')}.",
            code="template_refused",
            hint="Use the roles system, user, assistant and tool, or pass LocalOptions(chat_template=...).",
            status=400,
        ) from failure

    def _tool_forms(
        self, history: list[ChatMessage], tools: list[Tool]
    ) -> Iterator[tuple[list[ChatMessage], list[Tool], ToolCallSyntax]]:
        """Ways to pass a conversation and its tools: the model's own first, and the plainest last."""
        own = self.format.syntax
        if (
            own
            and own.members
            and not all(own.members.can_write(one["function"]["parameters"]) for one in tools)
        ):
            own = None
        if own or not tools:
            syntax, turns, shown = own or DEFAULT_SYNTAX, history, []
            if self.format.shows_tools:
                shown = list(map(_for_template, tools))
                turns = messages.with_schemas(history, self._partly_shown(tools, shown))
            elif tools:
                turns = messages.with_tools(history, tools, syntax)
            yield messages.with_own_ids(turns, syntax), shown, syntax
            if messages.has_tool_turns(history):
                yield messages.with_short_ids(turns), shown, syntax
                for keep_text in (True, False):
                    single = messages.with_single_calls(turns, keep_text=keep_text)
                    if own and single != turns:
                        yield messages.with_own_ids(single, syntax), shown, syntax
                # A call that is a message with a header of its own cannot stand inside another message.
                has_headers = any(tags.separator.strip() for tags in self.format.thoughts[:1])
                in_text = DEFAULT_SYNTAX if has_headers and self.format.wrapper.opening else syntax
                if own:
                    yield messages.with_calls_as_text(turns, in_text, keep_results=True), shown, syntax
                yield messages.with_calls_as_text(turns, in_text), shown, syntax
        if tools:
            as_text = messages.with_calls_as_text(history, DEFAULT_SYNTAX)
            yield messages.with_tools(as_text, tools, DEFAULT_SYNTAX), [], DEFAULT_SYNTAX

    def _partly_shown(self, tools: list[Tool], shown: list[Tool]) -> list[Tool]:
        """The tools with a property that the template leaves out. Many show only the outermost ones."""
        labelled, labels = json.loads(json.dumps(shown)), list[set[str]]()
        for tool in labelled:
            labels.append(_label_properties(tool["function"]["parameters"], sum(map(len, labels))))
        if not any(labels):
            return []
        text = ""
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            text = self.template.render([{"role": "user", "content": "a"}], labelled, self.variables)
        found = _labels_in(text)
        return [tool for tool, wanted in zip(tools, labels, strict=True) if not wanted <= found]

    def _render(self, turns: list[ChatMessage], tools: list[Tool]) -> str:
        if not self.continues:
            return self.template.render(turns, tools, self.variables)
        # Cutting at a label keeps the white space at the message's end, which many templates trim.
        end = _label(0)
        turns = [*turns[:-1], {**turns[-1], "content": turns[-1]["content"] + end}]
        text, found, _ = self.template.render(turns, tools, self.variables, continues=True).partition(end)
        if not found:
            raise ValueError("it leaves out the message that is to be continued")
        return text

    def _check_all_shown(self, turns: list[ChatMessage], tools: list[Tool]) -> None:
        labelled, parts = _with_labels(turns)
        shown = _labels_in(self._render(labelled, tools))
        missing = [part for label, part in parts.items() if label not in shown]
        # A template may be written to work from its variables alone.
        if missing and (len(missing) < len(parts) or self.template.reads_messages):
            raise ValueError(f"it leaves out {missing[0]}")


def _role_forms(turns: list[ChatMessage]) -> Iterator[list[ChatMessage]]:
    yield turns
    for keep_system in (True, False):
        if (plainer := messages.with_plain_roles(turns, keep_system=keep_system)) != turns:
            yield (turns := plainer)


def _with_labels(turns: list[ChatMessage]) -> tuple[list[ChatMessage], dict[str, str]]:
    """Also returns what each label stands for."""
    parts: dict[str, str] = {}

    def new_label(part: str) -> str:
        parts[label := _label(len(parts) + 1)] = part
        return label

    labelled = [dict(turn) for turn in turns]
    for turn in labelled:
        if turn["content"].strip() or turn["role"] == "tool":
            turn["content"] += new_label(f"the {turn['role']!r} message {turn['content'][:40]!r}")
        if calls := turn.get("tool_calls"):
            labels = [new_label(f"the call of {call['function']['name']}") for call in calls]
            turn["tool_calls"] = [
                {**call, "function": {"name": f"tool{label}", "arguments": {"label": label}}}
                for call, label in zip(calls, labels, strict=True)
            ]
    return labelled, parts


def _label(number: int) -> str:
    return f"{_LABEL}{number:07d}"


def _labels_in(text: str) -> set[str]:
    return set(re.findall(rf"{_LABEL}\d{{7}}", text))


def _label_properties(schema: dict[str, Any], first: int) -> set[str]:
    """Add a label to each property's name, and return the labels."""
    labels: set[str] = set()
    for node in list(subschemas(schema)):
        if isinstance(properties := node.get("properties"), dict):
            new = {_label(first + len(labels) + number): name for number, name in enumerate(properties)}
            node["properties"] = {name + label: properties[name] for label, name in new.items()}
            if isinstance(required := node.get("required"), list):  # some templates check these
                node["required"] = [name + label for label, name in new.items() if name in required]
            labels.update(new)
    return labels


def _for_template(tool: Tool) -> Tool:
    """Few templates follow a `$ref`. Some concatenate the description, and fail if it is missing."""
    function = tool["function"]
    parameters = inline_references(function["parameters"], budget=_INLINING_BUDGET)
    return tool | {
        "function": {"name": function["name"], "description": "", **function, "parameters": parameters}
    }
