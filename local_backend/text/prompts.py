"""Turn a request into the tokens that the model reads, and the layout that its reply will have."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hfclient.errors import BadRequest, Unsupported
from hfclient.types.constraints import Compiled, JsonSchema
from hfclient.types.request import Request
from hfclient.types.settings import LocalOptions
from local_backend.text import thoughts, turns
from local_backend.text.calls import OWN_SYNTAX, CallSyntax, learn_syntax
from local_backend.text.markup import Markup
from local_backend.text.splitting import Layout
from local_backend.text.template import Template, Turn
from local_backend.text.thoughts import THINK, THOUGHTS, Thought
from local_backend.text.tools import Offer
from local_backend.text.vocabulary import Vocabulary


class Prompt(NamedTuple):
    tokens: list[int]
    layout: Layout


class _Telling(NamedTuple):
    """One way to put a conversation to the template."""

    turns: list[Turn]
    tools: list[dict[str, Any]] | None
    syntax: CallSyntax


class Prompter:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, options: LocalOptions) -> None:
        self._vocabulary = vocabulary
        self._show_schema = options.show_schema
        self._beginning: int | None = tokenizer.bos_token_id
        self._adds_beginning = tokenizer.encode("a")[:1] == [self._beginning]
        self._template = template = Template(tokenizer, vocabulary, options.chat_template)
        self._syntax = learn_syntax(template) if template.exists else None
        self._known = [thought for thought in THOUGHTS if template.knows(thought.opening)]
        # A free reply is searched for `<think>` whatever the model, as a server's reply is.
        self._likely = [thought for thought in THOUGHTS if thought == THINK or thought in self._known]
        markers = [*OWN_SYNTAX, *(self._syntax or ()), *(text for thought in THOUGHTS for text in thought)]
        self.markup = Markup(vocabulary, template.specials, markers)

    def prompt(self, request: Request, offer: Offer) -> Prompt:
        if request.messages is None:
            return Prompt(self._continuation(request.prompt), Layout())
        template, constraint = self._template, request.constraint
        if not template.exists:
            raise Unsupported(
                "This model has no chat template.",
                code="no_chat_template",
                hint="Use text_generation(), or pass LocalOptions(chat_template=...).",
            )
        history = template.disguise(turns.plain_turns(request.messages))
        if self._show_schema and isinstance(constraint, JsonSchema) and not offer.must_call:
            history = turns.with_schema(history, template.disguise(constraint.schema))
        variables = {
            # A variable such as `bos_token` is meant to be a token. Others, such as `documents`, are text.
            name: value if name.endswith("_token") else template.disguise(value)
            for name, value in request.params.get("chat_template_kwargs", {}).items()
        }
        text, syntax = self._chat(history, template.disguise(offer.callable), variables)

        strict = constraint is not None or offer.must_call
        opened, possible = thoughts.left_open(text), self._known if strict else self._likely
        if not offer.must_call and _owns_the_thinking(request):
            opened, possible = None, []
        elif thoughts.is_switched_off(variables) or thoughts.is_closed(text):
            text += opened.closing + opened.gap if opened else ""  # some templates have no switch
            opened, possible = None, [] if strict else possible
        if offer.choice == "named":
            syntax = syntax._replace(between="")
        mark = self.markup.mark
        layout = Layout(
            strict=strict,
            opened=opened and Thought(*map(mark, opened)),
            thoughts=tuple(Thought(*map(mark, thought)) for thought in possible),
            syntax=CallSyntax(*map(mark, syntax)),
            tools=offer.names if offer.callable or not strict else (),
            may_call=bool(offer.callable),
            must_call=offer.must_call,
        )
        return Prompt(template.encode(text), layout)

    def _continuation(self, prompt: str) -> list[int]:
        tokens = self._vocabulary.encode(prompt)
        if (
            self._beginning is not None
            and tokens[:1] != [self._beginning]
            and (self._adds_beginning or not tokens)
        ):
            tokens.insert(0, self._beginning)
        if not tokens:
            raise BadRequest("The prompt is empty, and this model has no token to begin with.", status=400)
        return tokens

    def _chat(
        self, history: list[Turn], tools: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> tuple[str, CallSyntax]:
        refusal = None
        for telling in self._tellings(history, tools):
            try:
                return self._render(telling, variables), telling.syntax
            except Exception as error:  # a template is a program, and may raise anything
                refusal = error
        raise BadRequest(
            f"The model's chat template refused the messages: {refusal}", status=400
        ) from refusal

    def _tellings(self, history: list[Turn], tools: list[dict[str, Any]]) -> Iterator[_Telling]:
        """From the one that the model knows best to the one that asks least of the template."""
        if self._syntax or not tools:
            syntax = self._syntax or OWN_SYNTAX
            # Some templates join the description to other text without looking whether there is one.
            shown = [{**tool, "function": _described(tool["function"])} for tool in tools]
            yield _Telling(history, shown, syntax)
            if any(map(_is_about_tools, history)):
                yield _Telling(turns.with_short_ids(history), shown, syntax)
                yield _Telling(turns.with_calls_as_text(history, syntax), shown, syntax)
        if tools:
            yield _Telling(
                turns.with_tools(turns.with_calls_as_text(history, OWN_SYNTAX), tools), None, OWN_SYNTAX
            )

    def _render(self, telling: _Telling, variables: Mapping[str, Any]) -> str:
        """Raises where the template refuses a part of the conversation, or drops it in silence."""

        def render(history: list[Turn]) -> str:
            return self._template.render(history, telling.tools, variables)

        history, text = telling.turns, None
        if len(history) > 1 and history[0]["role"] == "system":
            with contextlib.suppress(Exception):
                text = render(history)
            if text is None or history[0]["content"].strip()[:20] not in text:
                history, text = turns.without_system_role(history), None
        text = render(history) if text is None else text
        for altered in (list(map(_other_calls, history)), list(map(_other_result, history))):
            if altered != history and render(altered) == text:
                raise ValueError("it drops tool calls or their results")
        return text


def _owns_the_thinking(request: Request) -> bool:
    """A guide steers from the first token, and a pattern that mentions a marker wants it in the answer."""
    constraint = request.constraint
    if constraint is None or isinstance(constraint, JsonSchema):
        return False
    return not isinstance(constraint, Compiled) or any(
        word in repr(constraint) for word in ("think>", "THINK")
    )


def _described(function: dict[str, Any]) -> dict[str, Any]:
    return {"name": function["name"], "description": "", **function}


def _is_about_tools(turn: Turn) -> bool:
    return turn["role"] == "tool" or "tool_calls" in turn


def _other_calls(turn: Turn) -> Turn:
    other = {"name": "other", "arguments": {"other": 0}}
    calls = [{**call, "function": other} for call in turn.get("tool_calls", ())]
    return {**turn, "tool_calls": calls} if calls else turn


def _other_result(turn: Turn) -> Turn:
    return {**turn, "content": turn["content"] + "0"} if turn["role"] == "tool" else turn
