"""Turn a request into the tokens that the model reads, and the layout that its reply will have."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from hfclient.errors import BadRequest, Unsupported
from hfclient.structured.streaming import reasoning
from hfclient.structured.streaming.reasoning import KNOWN_TAGS, THINK_TAGS, ReasoningTags
from hfclient.types.constraints import Compiled, JsonSchema
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.chat import messages
from local_backend.chat.parser import ReplyLayout
from local_backend.chat.template import ChatMessage, ChatTemplate, Tool
from local_backend.chat.tools import DEFAULT_SYNTAX, ToolCallSyntax, ToolOptions, detect_syntax
from local_backend.tokenizer.markers import MarkerTable
from local_backend.tokenizer.vocabulary import Vocabulary


class PromptBuilder:
    """Builds prompts for one model, working round what its chat template cannot take."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, options: LocalOptions) -> None:
        self._vocabulary = vocabulary
        self._show_schema = options.show_schema
        self._bos: int | None = tokenizer.bos_token_id
        self._adds_bos = tokenizer.encode("a")[:1] == [self._bos]
        self._template = template = ChatTemplate(tokenizer, vocabulary, options.chat_template)
        self._syntax = detect_syntax(template) if template.exists else None
        self._known_tags = [tags for tags in KNOWN_TAGS if template.mentions(tags.opening)]
        # Unconstrained replies of any model are searched for `<think>`, as a server's replies are.
        self._free_text_tags = [tags for tags in KNOWN_TAGS if tags == THINK_TAGS or tags in self._known_tags]
        markers = [*DEFAULT_SYNTAX, *(self._syntax or ()), *(text for tags in KNOWN_TAGS for text in tags)]
        self.markers = MarkerTable(vocabulary, template.special_tokens, markers)

    def build(self, request: Request, tools: ToolOptions) -> tuple[list[int], ReplyLayout]:
        if request.messages is None:
            return self._encode_prompt(request.prompt), ReplyLayout()
        template, constraint = self._template, request.constraint
        if not template.exists:
            raise Unsupported(
                "This model has no chat template.",
                code="no_chat_template",
                hint="Use text_generation(), or pass LocalOptions(chat_template=...).",
            )
        history = template.escape(messages.normalise_messages(request.messages))
        if self._show_schema and isinstance(constraint, JsonSchema) and not tools.must_call:
            history = messages.with_schema(history, template.escape(constraint.schema))
        variables = {
            # A variable such as `bos_token` is meant to be a token. Others, such as `documents`, are text.
            name: value if name.endswith("_token") else template.escape(value)
            for name, value in request.params.get("chat_template_kwargs", {}).items()
        }
        text, syntax = self._render_chat(history, template.escape(tools.allowed), variables)

        strict = constraint is not None or tools.must_call
        opened = reasoning.open_reasoning(text)
        possible = self._known_tags if strict else self._free_text_tags
        is_switched_off = any(variables.get(name) is False for name in ("enable_thinking", "thinking"))
        # A guide applies from the first token, and a pattern that spells a tag wants it in the answer.
        is_guide = constraint is not None and not isinstance(constraint, Compiled)
        if not tools.must_call and (is_guide or reasoning.mentions_reasoning_tag(constraint, brackets=True)):
            opened, possible = None, []
        elif is_switched_off or reasoning.closes_reasoning(text):
            if opened:  # some templates have no switch
                text += opened.closing + opened.separator
            opened, possible = None, [] if strict else possible
        if tools.choice == "named":
            syntax = syntax._replace(between="")
        names = tuple(tool["function"]["name"] for tool in tools.tools)
        mark = self.markers.to_symbols
        layout = ReplyLayout(
            strict=strict,
            opened=opened and ReasoningTags(*map(mark, opened)),
            reasoning_tags=tuple(ReasoningTags(*map(mark, tags)) for tags in possible),
            syntax=ToolCallSyntax(*map(mark, syntax)),
            tools=names if tools.allowed or not strict else (),
            may_call=bool(tools.allowed),
            must_call=tools.must_call,
        )
        return template.encode(text), layout

    def _encode_prompt(self, prompt: str) -> list[int]:
        tokens = self._vocabulary.encode(prompt)
        if self._bos is not None and tokens[:1] != [self._bos] and (self._adds_bos or not tokens):
            tokens.insert(0, self._bos)
        if not tokens:
            raise BadRequest("The prompt is empty, and this model has no token to begin with.", status=400)
        return tokens

    def _render_chat(
        self, history: list[ChatMessage], tools: list[Tool], variables: Mapping[str, Any]
    ) -> tuple[str, ToolCallSyntax]:
        failure = None
        for turns, shown_tools, syntax in self._template_inputs(history, tools):
            try:
                return self._render(turns, shown_tools, variables), syntax
            except Exception as error:  # a template is a program, and may raise anything
                failure = error
        raise BadRequest(
            f"The model's chat template refused the messages: {failure}", status=400
        ) from failure

    def _template_inputs(
        self, history: list[ChatMessage], tools: list[Tool]
    ) -> Iterator[tuple[list[ChatMessage], list[Tool], ToolCallSyntax]]:
        """Ways to pass a conversation and its tools: the model's own first, and the plainest last."""
        if self._syntax or not tools:
            syntax = self._syntax or DEFAULT_SYNTAX
            # Some templates concatenate the description, and fail if it is missing.
            shown = [{**tool, "function": _with_description(tool["function"])} for tool in tools]
            yield history, shown, syntax
            if any(turn["role"] == "tool" or "tool_calls" in turn for turn in history):
                yield messages.with_short_ids(history), shown, syntax
                yield messages.with_calls_as_text(history, syntax), shown, syntax
        if tools:
            as_text = messages.with_calls_as_text(history, DEFAULT_SYNTAX)
            yield messages.with_tools(as_text, tools), [], DEFAULT_SYNTAX

    def _render(self, history: list[ChatMessage], tools: list[Tool], variables: Mapping[str, Any]) -> str:
        """Raises where the template refuses a part of the conversation, or silently drops it."""
        render, text = functools.partial(self._template.render, tools=tools, variables=variables), None
        if len(history) > 1 and history[0]["role"] == "system":
            with contextlib.suppress(Exception):
                text = render(history)
            if text is None or history[0]["content"].strip()[:20] not in text:
                history, text = messages.without_system_role(history), None
        text = render(history) if text is None else text
        for altered in (list(map(_other_calls, history)), list(map(_other_result, history))):
            if altered != history and render(altered) == text:
                raise ValueError("it drops tool calls or their results")
        return text


def _with_description(function: dict[str, Any]) -> dict[str, Any]:
    return {"name": function["name"], "description": "", **function}


def _other_calls(turn: ChatMessage) -> ChatMessage:
    other = {"name": "other", "arguments": {"other": 0}}
    calls = [{**call, "function": other} for call in turn.get("tool_calls", ())]
    return {**turn, "tool_calls": calls} if calls else turn


def _other_result(turn: ChatMessage) -> ChatMessage:
    return {**turn, "content": turn["content"] + "0"} if turn["role"] == "tool" else turn
