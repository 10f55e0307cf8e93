"""What templates do not show. Each piece is picked by the markers that a model has, never by its name."""

import re
from dataclasses import replace

from hfclient.structured.grammar.escaping import Escaping
from hfclient.structured.grammar.notation import PYTHON_WORDS, TYPES, MemberSyntax, StringStyle, ValueNotation
from hfclient.structured.streaming.reasoning import KNOWN_TAGS, ReasoningTags
from local_backend.chat.formats import ReplyFormat, ToolCallSyntax
from local_backend.chat.learning.probe import TemplateProbe
from local_backend.chat.template import ChatTemplate

_THOUGHTS = (
    *KNOWN_TAGS,
    ReasoningTags("<|channel>thought\n", "<channel|>", ""),
    ReasoningTags("<|START_THINKING|>", "<|END_THINKING|>", ""),
    ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>", ""),
    ReasoningTags("\u25c1think\u25b7", "\u25c1/think\u25b7", ""),
)
_PREFIXED_THINK = re.compile(r"</(\w+[:|]think|think:\w+)>")

_ANALYSIS = ReasoningTags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant")
_FINAL = "<|channel|>final<|message|>"
_COMMENTARY = "<|channel|>commentary"

_STRINGS = StringStyle.escaped(Escaping.SINGLE, """^[^']*"[^']*$"""), StringStyle.escaped(Escaping.DOUBLE)
_PYTHON = ValueNotation(_STRINGS, PYTHON_WORDS)
_PYTHON_CALLS = ToolCallSyntax(
    "<|tool_call_start|>[",
    "",
    ", ",
    "]<|tool_call_end|>",
    MemberSyntax("(", ("=",) * len(TYPES), "", ", ", ")", "()", _PYTHON, _PYTHON),
)
_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
# For templates that list tools, and leave it to the caller to write earlier calls into the content.
_CALLS = {
    "<|tool_call_start|>": _PYTHON_CALLS,
    "<|tool_list_start|>": _PYTHON_CALLS,
    "<|tool_call|>": ToolCallSyntax(f"<|tool_call|>[{_NAME}", _ARGUMENTS, f"}}, {_NAME}", "}]"),
    "</tool_call>": ToolCallSyntax(
        f"<tool_call>\n{_NAME}", _ARGUMENTS, f"}}\n</tool_call>\n<tool_call>\n{_NAME}", "}\n</tool_call>"
    ),
}


def thoughts_named_by(template: ChatTemplate) -> list[ReasoningTags]:
    """Many templates leave earlier thoughts out, and so never render one."""
    found = [tags for tags in _THOUGHTS if template.mentions(tags.opening.partition("thought")[0])]
    found += [ReasoningTags(f"<{name}>", f"</{name}>", "") for name in template.find(_PREFIXED_THINK)]
    if template.mentions(_FINAL):
        found.append(_ANALYSIS)
    declared = _declared_thought(template.response_template)
    if declared and declared.closing not in [tags.closing for tags in found]:
        found.append(declared)
    return found


def _declared_thought(response_template: object) -> ReasoningTags | None:
    """From transformers' `response_template`, where that gives plain markers and not patterns."""
    match response_template:
        case {"fields": {"reasoning_content": field}} | {"fields": {"thinking": field}}:
            match field:
                case {"open": str(opening), "close": str(closing)} if opening.strip() and closing.strip():
                    return ReasoningTags(opening, closing, "")
    return None


def completed(learnt: ReplyFormat, probe: TemplateProbe) -> ReplyFormat:
    if learnt.syntax is None and learnt.shows_tools and not probe.template.mentions("tool_calls"):
        named = (syntax for marker, syntax in _CALLS.items() if probe.template.mentions(marker))
        learnt = learnt._replace(syntax=next(named, None))
    return _with_commentary(learnt) if learnt.wrapper.opening == _FINAL else learnt


def _with_commentary(learnt: ReplyFormat) -> ReplyFormat:
    """gpt-oss may announce a call as commentary, and mostly names the recipient after the channel."""
    thoughts = (*learnt.thoughts, _ANALYSIS._replace(opening=f"{_COMMENTARY}<|message|>"))
    if (syntax := learnt.syntax) is not None:
        kinds = (" <|constrain|>json", " json", "")
        syntax = replace(
            syntax, variants=tuple((f"{_COMMENTARY} to=functions.", f"{k}<|message|>") for k in kinds)
        )
    return learnt._replace(thoughts=thoughts, syntax=syntax)
