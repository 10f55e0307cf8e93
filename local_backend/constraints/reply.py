"""The constraint on a whole reply: its thoughts, its answer and its tool calls."""

import dataclasses
import functools
import json

from hfclient.errors import BadRequest, UsageError, summary
from hfclient.structured.grammar.arguments import ArgumentSyntax
from hfclient.structured.instructions import text_of
from hfclient.structured.quotes.source import Source
from hfclient.types.constraints import Compiled, Constraint, Grammar, JsonSchema, Regex
from hfclient.types.request import Request
from local_backend.answers.plan import AnswerPlan
from local_backend.chat.formats import PLACEHOLDER, ToolCallSyntax
from local_backend.chat.tools import ToolOptions
from local_backend.constraints.base import ConstraintFactory, TokenConstraint
from local_backend.constraints.chat import ChatConstraint
from local_backend.constraints.grammar import MatcherCache
from local_backend.constraints.guide import GuideConstraint
from local_backend.constraints.passages import BoundSchema
from local_backend.tokenizer.markers import SYMBOL, MarkerTable
from local_backend.tokenizer.vocabulary import Vocabulary

_MAX_CONTEXT = 200_000  # characters that are searched for dates and numbers


def _context_of(request: Request) -> Source:
    """What a plain date or number may be copied from: a document may be in any of the caller's turns."""
    texts = [text_of(turn) for turn in request.messages or () if turn["role"] != "assistant"]
    distinct = dict.fromkeys([request.source, request.prompt, *reversed(texts)])
    return Source("\n\n".join(filter(None, distinct))[:_MAX_CONTEXT], request.locale)


def _argument_syntax(syntax: ToolCallSyntax, markers: MarkerTable) -> ArgumentSyntax | None:
    if syntax.members is None:
        return None
    texts = [syntax.last, syntax.between] if syntax.between else [syntax.last]
    followers = tuple(PLACEHOLDER.split(SYMBOL.split(text)[0])[0] for text in texts)
    return ArgumentSyntax(syntax.members, tuple(markers.tokens.items()), followers)


def compile_reply(
    plan: AnswerPlan,
    constraint: Constraint | None,
    tools: ToolOptions,
    matchers: MatcherCache,
    vocabulary: Vocabulary,
    markers: MarkerTable,
) -> tuple[ConstraintFactory, list[str]]:
    """Compile all grammars now, so that a bad one fails early, and add them to the plan.

    Also returns the unenforced keywords.
    """
    context, left_out = _context_of(plan.request), None
    answer: ConstraintFactory | None = None
    arguments, unenforced = {}, list[str]()
    if isinstance(constraint, JsonSchema):
        plan.content = BoundSchema(json.dumps(constraint.schema), plan.source, context)
        answer, unenforced = matchers.compile_bound(plan.content)
    elif isinstance(constraint, Compiled):
        answer, unenforced = matchers.compile(constraint)
        if isinstance(constraint, Regex | Grammar):
            plan.grammar = matchers.source_of(constraint)
    elif constraint is not None:
        answer = functools.partial(GuideConstraint, constraint, vocabulary)
    syntax = _argument_syntax(plan.layout.syntax, markers)
    for name, schema in tools.schemas().items():
        try:
            bound = BoundSchema(json.dumps(schema.schema), plan.source, context, syntax)
            arguments[name], keywords = matchers.compile_bound(bound, "Its schema")
        except (BadRequest, UsageError) as error:
            text = f"The tool {name} cannot be offered. {summary(error)}"
            if isinstance(error, BadRequest):
                raise BadRequest(text, status=400, hint=error.hint) from None
            left_out = type(error)(text, code=error.code, hint=error.hint)
            if error.code != "nothing_to_quote":
                raise left_out from None
        else:
            plan.tools[name] = bound
            unenforced += keywords
    if left_out is not None:  # this turn may well be about something else
        if tools.must_call and not arguments:
            raise left_out
        names = tuple(arguments) or plan.layout.tools
        plan.layout = dataclasses.replace(plan.layout, tools=names, may_call=bool(arguments))
    if syntax is not None:
        outlines = {name: bound.outline for name, bound in plan.tools.items()}
        plan.layout = dataclasses.replace(plan.layout, outlines=outlines)
    layout = plan.layout
    if layout.needs_guiding:
        answer = functools.partial(ChatConstraint, layout, markers, answer, arguments)
    return answer or TokenConstraint, sorted(set(unenforced))
