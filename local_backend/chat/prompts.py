"""Turn a request into the tokens that the model reads, and the layout that its reply will have."""

from dataclasses import replace
from typing import Any, NamedTuple

from hfclient.errors import BadRequest, Unsupported
from hfclient.structured.effort import THINKING_SWITCHES, with_effort
from hfclient.structured.instructions import with_schema
from hfclient.structured.quotes.schema import tools_as_passages
from hfclient.structured.streaming import reasoning
from hfclient.structured.streaming.reasoning import THINK_TAGS, ReasoningTags
from hfclient.types.constraints import Compiled, Constraint, JsonSchema
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.chat import messages
from local_backend.chat.conversation import ConversationRenderer
from local_backend.chat.effort import EffortVariables
from local_backend.chat.formats import AnswerWrapper
from local_backend.chat.layout import ReplyLayout
from local_backend.chat.learning.replies import learn_format
from local_backend.chat.length import LengthCheck
from local_backend.chat.template import CONTINUATION_FLAGS, ChatMessage, ChatTemplate
from local_backend.chat.tools import ToolOptions
from local_backend.tokenizer.markers import MarkerTable
from local_backend.tokenizer.vocabulary import Vocabulary

_LONGEST_TAG = 1_000  # characters, with any white space after it


class _Beginning(NamedTuple):
    """A prompt, and where it leaves the reply."""

    text: str
    opened: ReasoningTags | None
    possible: list[ReasoningTags]
    """The thoughts that the reply may open."""
    wrapper: AnswerWrapper


class PromptBuilder:
    """Builds prompts for one model, working round what its chat template cannot take."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, options: LocalOptions) -> None:
        self._vocabulary = vocabulary
        self._show_schema = options.show_schema
        self._bos: int | None = tokenizer.bos_token_id
        self._adds_bos = tokenizer.encode("a")[:1] == [self._bos]
        self._template = template = ChatTemplate(tokenizer, vocabulary, options.chat_template)
        self.format = learn_format(template)
        self._effort = EffortVariables(template)
        # Unconstrained replies of any model are searched for `<think>`, as a server's replies are.
        self._free_text_tags = list(self.format.thoughts)
        if all(tags.closing != THINK_TAGS.closing for tags in self.format.thoughts):
            self._free_text_tags.append(THINK_TAGS)
        self.markers = MarkerTable(vocabulary, template.special_tokens, [*self.format.texts, *THINK_TAGS])

    def build(
        self, request: Request, tools: ToolOptions, context_length: int
    ) -> tuple[list[int], ReplyLayout]:
        """A prompt that is only a little longer than `context_length` is left to the caller to refuse."""
        length = LengthCheck(self._vocabulary, context_length)
        if request.messages is None:
            length.check_text(request.prompt)
            return self._encode_prompt(request.prompt), ReplyLayout()
        template, constraint = self._template, request.constraint
        if not template.exists:
            raise Unsupported(
                "This model has no chat template.",
                code="no_chat_template",
                hint="Use text_generation(), or pass LocalOptions(chat_template=...).",
            )
        history = messages.normalise_messages(request.messages)
        given = asked = request.params.get("chat_template_kwargs", {})
        if effort := request.params.get("reasoning_effort"):
            given, asked = self._effort.add(given, effort), with_effort(given, effort)
        length.check_chat(history, tools.allowed, given)
        history = template.escape(history)
        continues = request.continues
        if continues and history[-1].get("tool_calls"):
            raise BadRequest(
                "A message that holds tool calls cannot be continued.",
                hint="Follow it with the calls' results.",
                status=400,
            )
        if continues and len(history) > 1 and not history[-1]["content"]:  # as any reply begins
            history, continues = history[:-1], False
        shows_schema = self._show_schema and request.show_schema is None and not tools.must_call
        if shows_schema and isinstance(constraint, JsonSchema):
            history = with_schema(history, template.escape(constraint.schema), enforces_quotes=True)
        variables = {
            name: value
            for name, value in given.items()
            if not (request.continues and name in CONTINUATION_FLAGS)
        }
        # A variable such as `bos_token` is meant to be a token. Others, such as `documents`, are text.
        variables |= template.escape(
            {name: value for name, value in variables.items() if not name.endswith("_token")}
        )
        renderer = ConversationRenderer(template, self.format, variables, continues)
        shown = tools_as_passages(tools.allowed) if request.has_quotes else tools.allowed
        text, syntax = renderer.render(history, template.escape(shown))
        length.check_text(template.unescape(text))

        strict = constraint is not None or tools.must_call
        is_off = any(asked.get(name) is False for name in THINKING_SWITCHES)
        text, opened, possible, wrapper = self._beginning(
            text, history[-1] if continues else None, request, tools, is_off
        )
        syntax = replace(syntax, num_earlier=messages.count_calls(history))
        closings = tuple(one.closing for one in self.format.thoughts[:1] if not one.separator.strip())
        if syntax.after_thought and text.endswith(closings):  # the white space after it is left to the model
            syntax = replace(syntax, first=syntax.after_thought)
        names = tuple(tool["function"]["name"] for tool in tools.tools)
        syntax = syntax.with_followers(names)
        if tools.choice == "named" or not tools.is_parallel:
            syntax = replace(syntax, between="")
        is_free_text = constraint is None or isinstance(constraint, JsonSchema)  # whose strings are free
        mark = self.markers.to_symbols
        layout = ReplyLayout(
            strict=strict,
            opened=opened and ReasoningTags(*map(mark, opened)),
            reasoning_tags=tuple(ReasoningTags(*map(mark, tags)) for tags in possible),
            wrapper=AnswerWrapper(*map(mark, wrapper)),
            syntax=syntax.map_texts(mark),
            tools=names if tools.allowed or not strict else (),
            may_call=bool(tools.allowed),
            must_call=tools.must_call,
            markup=_markup(text, history, may_call=bool(tools.allowed)) if is_free_text else (),
        )
        return template.encode(text), layout

    def _beginning(
        self, text: str, continued: ChatMessage | None, request: Request, tools: ToolOptions, is_off: bool
    ) -> _Beginning:
        """`is_off` is for a request that switches thinking off."""
        constraint, wrapper, known = request.constraint, self.format.wrapper, self._free_text_tags
        strict = constraint is not None or tools.must_call
        possible = list(self.format.thoughts) if strict else known
        ending = text[-_LONGEST_TAG:].rstrip()
        opened = next(
            (tags for tags in known if tags.closing and ending.endswith(tags.opening.strip())), None
        )
        if continued is not None:
            opened, possible = _unclosed_reasoning(continued["content"], known), []
        if not opened and (continued is not None or ending.endswith(wrapper.opening.strip())):
            possible, wrapper = [] if wrapper.opening else possible, wrapper._replace(opening="")
        closing = opened.closing + opened.separator if opened else ""
        # A pattern that spells a tag wants it in the answer.
        if not tools.must_call and _mentions_tag(constraint, known):
            return _Beginning(text if opened else text + wrapper.opening, None, [], AnswerWrapper())
        # A guide applies from the first token, so the prompt leads up to the answer.
        if not tools.must_call and constraint is not None and not isinstance(constraint, Compiled):
            return _Beginning(text + closing + wrapper.opening, None, [], AnswerWrapper())
        is_closed = any(t.closing and not t.separator.strip() and ending.endswith(t.closing) for t in known)
        if continued is None and (is_off or is_closed):  # some templates have no switch
            return _Beginning(text + closing, None, [] if strict else possible, wrapper)
        return _Beginning(text, opened, possible, wrapper)

    def _encode_prompt(self, prompt: str) -> list[int]:
        tokens = self._vocabulary.encode(prompt)
        if self._bos is not None and tokens[:1] != [self._bos] and (self._adds_bos or not tokens):
            tokens.insert(0, self._bos)
        if not tokens:
            raise BadRequest("The prompt is empty, and this model has no token to begin with.", status=400)
        return tokens


def _markup(prompt: str, history: list[ChatMessage], *, may_call: bool) -> tuple[str, ...]:
    """The tags that show tool turns in the prompt, unless the caller writes of them too."""
    if not messages.has_tool_turns(history):
        return ()
    tags = [*messages.RESULT_TAGS] if may_call else [*messages.RESULT_TAGS, *messages.CALL_TAGS]
    asked = [turn["content"] for turn in history if turn["role"] not in ("assistant", "tool")]
    return tuple(tag for tag in tags if tag in prompt and not any(tag in text for text in asked))


def _mentions_tag(constraint: Constraint | None, thoughts: list[ReasoningTags]) -> bool:
    words = [tags.opening.strip().lstrip("<[").rstrip("]") for tags in thoughts]
    return reasoning.mentions_reasoning_tag(constraint, words)


def _unclosed_reasoning(beginning: str, possible: list[ReasoningTags]) -> ReasoningTags | None:
    """The block that the beginning of a reply is still inside."""
    begun = [tags for tags in possible if beginning.lstrip().startswith(tags.opening.lstrip())]
    return next((tags for tags in begun if tags.closing not in beginning), None)
