"""Constrain a chat reply through its stages: reasoning, and then an answer or tool calls.

Free text is only watched for markers. Fixed text follows the tokenizer's own encoding of each alternative:
the tokens that they share are forced, and the model chooses where they differ.
"""

import functools
import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from local_backend.chat.arguments import BraceScanner
from local_backend.chat.formats import ToolCallSyntax
from local_backend.chat.layout import ReplyLayout
from local_backend.chat.parser import Detokenizer
from local_backend.constraints.base import ConstraintFactory, ForcedTokens, TokenConstraint, TokenMask
from local_backend.constraints.dictation import dictate
from local_backend.tensors import Bitmask, BoolMask
from local_backend.tokenizer.markers import MarkerTable
from local_backend.tokenizer.vocabulary import Vocabulary


@dataclass
class ChatConstraint(TokenConstraint):
    """Hands each stage of a reply to the constraint for it: the answer's, or a tool's arguments'."""

    can_rewind = False

    _layout: ReplyLayout
    _markers: MarkerTable
    _make_answer: ConstraintFactory | None
    """For the content of a strict layout. Without it, such a reply must call a tool."""
    _tools: Mapping[str, ConstraintFactory]

    def __post_init__(self) -> None:
        self._vocabulary = self._markers.vocabulary
        self._detokenizer = Detokenizer(self._layout, self._markers.symbols)
        self._parser = self._detokenizer.parser
        self._paths: list[list[int]] | None = None
        """The remaining tokens of each fixed text that is still possible."""
        self._answer = self._new_answer()
        self._arguments: _JsonArguments | TokenConstraint | None = None
        self._named: _Candidate | None = None
        """The arguments of a tool whose name may still grow into another's."""
        self._free_masks: dict[str, TokenMask] = {}
        """By the text that is held back, in the present stage."""
        self._endings = {self._markers.tokens[one] for one in self._layout.markers if self._layout.strict}
        """The special token that ends a constrained answer, if the model has one."""
        self._drafting = TokenConstraint()
        """Drafts go to this alone, so they are only in content that has no marker but the stop."""
        self._stop = self._markers.tokens.get(self._layout.wrapper.stop)
        self._has_markers = any(
            self._markers.tokens.get(one, -1) != self._stop for one in self._layout.markers
        )
        self._thought: list[int] = []

    def next_step(self) -> ForcedTokens | TokenMask | None:
        parser = self._parser
        if parser.stage == "content" and not self._has_markers:
            step = self._in_answer() if self._layout.strict else TokenMask()
            self._drafting = self._answer.constraint if self._answer else self._drafting
            self.can_rewind, self.is_json = self._drafting.can_rewind, self._drafting.is_json
            return step
        if parser.is_free:
            return self._in_free_text()
        if parser.stage == "arguments":
            return self._in_arguments()
        if parser.stage == "content":
            return self._in_answer()
        if self._paths is None:
            self._paths = [self._markers.encode(text) for text in parser.expected_texts()]
        others = {path[0] for path in self._paths if path}
        if self._answer is not None and self._is_at_answer:
            return self._answer.next_step_or(others)
        if (tool := parser.named_tool) is not None:
            self._named = self._named or _Candidate(self._tools[tool](), self._vocabulary)
            return self._named.next_step_or(others)
        return self._in_fixed_text(self._paths)

    def accept_token(self, token: int) -> None:
        parser = self._parser
        stage, start, calls, is_answer = parser.stage, parser.start, parser.calls, self._is_at_answer
        named_tool = parser.named_tool
        if parser.in_thought:
            self._thought.append(token)
        self._detokenizer.feed(token, self._vocabulary.token_bytes[token])
        if parser.stage != stage or parser.start is not start or parser.calls != calls:
            self._paths = self._arguments = None
            self._free_masks = {}
        elif self._arguments is not None:
            self._arguments.accept_token(token)
        elif self._paths is not None:
            self._paths = [path[1:] for path in self._paths if path[:1] == [token]]
        named, self._named = self._named, None
        if named is not None and parser.stage == "arguments" and parser.tool == named_tool:
            self._arguments = named.constraint
            self._arguments.accept_token(token)
        if self._answer is not None and self._answer.constraint is self._drafting:
            self._answer.take(token)  # an accepted draft comes with no step before it
        elif parser.start is not start:  # the old answer may have consumed a part of the opening tag
            self._answer = self._new_answer()
        elif is_answer and self._answer is not None and not self._answer.accept_token(token):
            self._answer = None
        elif not is_answer and self._is_at_answer and parser.held not in ("", start.opening):
            self._answer = None  # the token ran on past the answer's opening, into a call

    def replay_token(self, token: int) -> None:
        """Inside a grammar, the token need not be the one that it would force."""
        arguments = self._arguments
        if self._parser.stage == "content" and self._answer is not None:
            self._answer.forget_step()
        elif arguments is None or (isinstance(arguments, _JsonArguments) and arguments.awaits_space):
            self.next_step()
        self.accept_token(token)

    def lookahead(self) -> AbstractContextManager[None]:
        return self._drafting.lookahead()

    def allows(self, token: int) -> bool:
        return token != self._stop and self._drafting.allows(token)

    def accept_draft(self, token: int) -> list[int] | None:
        return None if token == self._stop else self._drafting.accept_draft(token)

    def replay_draft(self, tokens: list[int]) -> None:
        self._drafting.replay_draft(tokens)

    def forced_bytes(self) -> bytes:
        return self._drafting.forced_bytes()

    def bitmask(self) -> Bitmask | None:
        return self._drafting.bitmask()

    @property
    def _is_at_answer(self) -> bool:
        parser = self._parser
        if parser.stage != "start":
            return parser.stage == "content"
        return not parser.is_free and parser.held.startswith(parser.start.opening)

    def _new_answer(self) -> "_Candidate | None":
        return _Candidate(self._make_answer(), self._vocabulary) if self._make_answer else None

    def _in_answer(self) -> ForcedTokens | TokenMask | None:
        """Where the answer may end, a model that wraps its answers wants the closing, not an end token."""
        assert self._answer is not None
        step = self._answer.next_step()
        allowed = step.allowed if self._endings and isinstance(step, TokenMask) else None
        if allowed is not None and allowed[min(self._vocabulary.end_tokens)]:
            return TokenMask(allowed | self._vocabulary.mask(self._endings))
        return step

    def _in_free_text(self) -> TokenMask:
        """Forbid the tokens that complete a marker and continue with text that cannot follow it."""
        parser = self._parser
        if (mask := self._free_masks.get(parser.held)) is None:
            forbidden = [
                token
                for rest, followers in parser.pending_markers()
                for token, beyond in self._markers.tokens_starting_with(rest)
                if not any(follower.startswith(beyond) for follower in followers)
            ]
            mask = TokenMask(~self._vocabulary.mask(forbidden) if forbidden else None, self._instead_of_end())
            self._free_masks[parser.held] = mask
        return mask

    def _instead_of_end(self) -> ForcedTokens | None:
        """An end token inside a thought closes it instead, so that the answer or the call still follows."""
        parser = self._parser
        if parser.in_thought:
            # A model that wanted to end has no call to make, so the answer's header is written for it too.
            header = "" if self._layout.strict else self._layout.start(parser.thought).opening
            return ForcedTokens(self._markers.encode(parser.thought.closing + header))
        is_empty = (
            parser.stage == "start" and parser.start is not self._layout.start() and not parser.held.strip()
        )
        return self._calls_of_thought if is_empty else None

    @functools.cached_property
    def _calls_of_thought(self) -> ForcedTokens | None:
        """A model that ended its thought with calls, and has no more to say, takes them for made."""
        if not self._thought:
            return None
        thought = self._markers.decode(self._thought).rpartition(self._parser.thought.closing)[0]
        if (found := self._layout.calls_ending(thought)) is None:
            return None
        marker, calls = found
        checker = ChatConstraint(replace(self._layout, opened=None), self._markers, None, self._tools)
        tokens = dictate(checker, self._markers, calls)
        # Calls that are not valid are begun for the model, which then writes them under their grammar.
        is_valid = tokens and checker._parser.stage == "frame" and checker._parser.closing_text() == ""
        return ForcedTokens(tokens if is_valid else self._markers.encode(marker))

    def _in_fixed_text(self, paths: list[list[int]]) -> ForcedTokens | TokenMask | None:
        if not any(paths):
            return None
        agreed = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
        tokens, closing = {path[0] for path in paths if path}, self._parser.closing_text()
        if closing != "" and (shared := [column[0] for column in agreed]):
            return ForcedTokens(shared)
        if closing is None:
            return TokenMask(self._vocabulary.mask(tokens))
        # Allow an end token too, or a model that wants to stop would be forced into another call.
        allowed = self._vocabulary.mask(tokens | self._vocabulary.end_tokens)
        return TokenMask(allowed, ForcedTokens(self._markers.encode(closing)) if closing else None)

    def _in_arguments(self) -> ForcedTokens | TokenMask | None:
        parser = self._parser
        if self._arguments is None and parser.reader is None:
            self._arguments = _JsonArguments(self._tools[parser.tool](), self._markers, self._layout.syntax)
        elif self._arguments is None and parser.reader is not None:
            self._arguments = self._tools[parser.tool]()
            for token in self._markers.encode(parser.reader.written):  # what began the call went this far
                self._arguments.accept_token(token)
        if isinstance(self._arguments, _JsonArguments):
            return self._arguments.next_step(parser.braces)
        assert self._arguments is not None
        return self._arguments.next_step()


class _Candidate:
    """A constraint that is followed token by token while the reply may still become something else."""

    def __init__(self, constraint: TokenConstraint, vocabulary: Vocabulary) -> None:
        self.constraint = constraint
        self._vocabulary = vocabulary
        self._forced: list[int] = []
        self._mask = TokenMask()

    def next_step(self) -> ForcedTokens | TokenMask | None:
        # Use up the forced tokens before asking the constraint for another step.
        step = ForcedTokens(self._forced) if self._forced else self.constraint.next_step()
        self._forced = step.tokens if isinstance(step, ForcedTokens) else []
        self._mask = step if isinstance(step, TokenMask) else TokenMask()
        return step

    def forget_step(self) -> None:
        self._forced, self._mask = [], TokenMask()

    def next_step_or(self, others: set[int]) -> ForcedTokens | TokenMask | None:
        step = self.next_step()
        if not others or (isinstance(step, TokenMask) and step.allowed is None):
            return step
        if step is None:
            self._mask = TokenMask(self._vocabulary.mask(self._vocabulary.end_tokens))
        elif isinstance(step, ForcedTokens):
            self._mask = TokenMask(self._vocabulary.mask(step.tokens[:1]))
        assert self._mask.allowed is not None
        return TokenMask(self._mask.allowed | self._vocabulary.mask(others))

    def accept_token(self, token: int) -> bool:
        """Whether the answer can go on with this token."""
        allowed = self._mask.allowed
        if not (token == self._forced[0] if self._forced else allowed is None or allowed[token]):
            return False
        self.take(token)
        return True

    def take(self, token: int) -> None:
        self._forced = self._forced[1:]
        self.constraint.accept_token(token)


class _JsonArguments:
    """A call's arguments under their schema, joined to the text round them as the model would join them.

    A tokenizer writes `": {"` and `"}}` with tokens that straddle the object's edges. A grammar of the object
    alone forbids those, and a model that may not close a string in its usual way tends to go on with it.
    """

    def __init__(self, grammar: TokenConstraint, markers: MarkerTable, syntax: ToolCallSyntax) -> None:
        self._grammar = grammar
        self._markers = markers
        self._vocabulary = markers.vocabulary
        self._token_bytes = markers.vocabulary.token_bytes
        self.awaits_space = syntax.middle.endswith(" ")
        self._straddling = markers.straddling_tokens((syntax.last, syntax.between))
        self._substitutes: dict[int, int | None] = {}

    def next_step(self, braces: BraceScanner) -> ForcedTokens | TokenMask:
        step = self._grammar.next_step()
        assert step is not None, "an object's grammar ends where the object does"
        if self.awaits_space:
            step = self._with_space(step)  # first, since it may be deferred and asked again
            self.awaits_space = False
            return step
        if isinstance(step, TokenMask):
            return step if step.allowed is None else self._with_straddling(step.allowed, braces) or step
        if len(step.tokens) > 1:  # the last may close the object, where a straddling token is allowed too
            return ForcedTokens(step.tokens[:-1])
        return self._with_straddling(self._vocabulary.mask(step.tokens), braces) or step

    def accept_token(self, token: int) -> None:
        """Not for the token that ends the object."""
        inner, self._substitutes = self._substitutes.get(token, token), {}
        if inner is not None:
            self._grammar.accept_token(inner)

    def _with_straddling(self, allowed: BoolMask, braces: BraceScanner) -> TokenMask | None:
        """`allowed`, plus the tokens that extend one of those past the object's end, if there are any."""
        possible = allowed[[stem for _, stem in self._straddling]].tolist()
        closing = [
            token
            for (token, stem), is_allowed in zip(self._straddling, possible, strict=True)
            if is_allowed and braces.scan(self._token_bytes[stem].decode(errors="replace"))[1] is not None
        ]
        return TokenMask(allowed | self._vocabulary.mask(closing)) if closing else None

    def _with_space(self, step: ForcedTokens | TokenMask) -> ForcedTokens | TokenMask:
        if isinstance(step, ForcedTokens):
            firsts = step.tokens[:1]
        else:
            assert step.allowed is not None
            firsts = np.flatnonzero(step.allowed).tolist()
        joined = {self._markers.single_token(b" " + self._token_bytes[token]): token for token in firsts}
        self._substitutes = {token: inner for token, inner in joined.items() if token is not None}
        if not self._substitutes:
            self._substitutes = dict.fromkeys(self._markers.encode(" "))
        tokens = list(self._substitutes)
        return ForcedTokens(tokens) if len(tokens) == 1 else TokenMask(self._vocabulary.mask(tokens))
