"""Turn a request into the tokens that the model reads, and the layout that its reply will have."""

from typing import Any

from hfclient.errors import BadRequest, Unsupported
from hfclient.structured.instructions import with_schema
from hfclient.structured.quotes.schema import tools_as_passages
from hfclient.structured.streaming import reasoning
from hfclient.structured.streaming.reasoning import KNOWN_TAGS, THINK_TAGS, ReasoningTags
from hfclient.types.constraints import Compiled, JsonSchema
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.chat import messages
from local_backend.chat.conversation import ConversationRenderer
from local_backend.chat.length import LengthCheck
from local_backend.chat.parser import ReplyLayout
from local_backend.chat.template import CONTINUATION_FLAGS, ChatMessage, ChatTemplate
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
        given = request.params.get("chat_template_kwargs", {})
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
        renderer = ConversationRenderer(template, self._syntax, variables, continues)
        shown = tools_as_passages(tools.allowed) if request.has_quotes else tools.allowed
        text, syntax = renderer.render(history, template.escape(shown))
        length.check_text(template.unescape(text))

        strict = constraint is not None or tools.must_call
        opened = reasoning.open_reasoning(text)
        possible = self._known_tags if strict else self._free_text_tags
        is_switched_off = any(variables.get(name) is False for name in ("enable_thinking", "thinking"))
        # A guide applies from the first token, and a pattern that spells a tag wants it in the answer.
        is_guide = constraint is not None and not isinstance(constraint, Compiled)
        if not tools.must_call and (is_guide or reasoning.mentions_reasoning_tag(constraint, brackets=True)):
            opened, possible = None, []
        elif continues:
            opened, possible = _unclosed_reasoning(history[-1]["content"], self._free_text_tags), []
        elif is_switched_off or reasoning.closes_reasoning(text):
            if opened:  # some templates have no switch
                text += opened.closing + opened.separator
            opened, possible = None, [] if strict else possible
        if tools.choice == "named":
            syntax = syntax._replace(between="")
        names = tuple(tool["function"]["name"] for tool in tools.tools)
        is_free_text = constraint is None or isinstance(constraint, JsonSchema)  # whose strings are free
        mark = self.markers.to_symbols
        layout = ReplyLayout(
            strict=strict,
            opened=opened and ReasoningTags(*map(mark, opened)),
            reasoning_tags=tuple(ReasoningTags(*map(mark, tags)) for tags in possible),
            syntax=ToolCallSyntax(*map(mark, syntax)),
            tools=names if tools.allowed or not strict else (),
            may_call=bool(tools.allowed),
            must_call=tools.must_call,
            markup=_markup(text, history, may_call=bool(tools.allowed)) if is_free_text else (),
        )
        return template.encode(text), layout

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


def _unclosed_reasoning(beginning: str, possible: list[ReasoningTags]) -> ReasoningTags | None:
    """The block that the beginning of a reply is still inside."""
    begun = [tags for tags in possible if beginning.lstrip().startswith(tags.opening)]
    return next((tags for tags in begun if tags.closing not in beginning), None)
