"""What all the choices of one call share, for closing, respelling and scoring."""

import functools
import itertools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hfclient.errors import Unsupported
from hfclient.isolation import isolated
from hfclient.structured.grammar.measures import CPU_SECONDS
from hfclient.structured.grammar.outline import is_optional_quote
from hfclient.structured.quotes.source import Source
from hfclient.structured.regex.examples import examples
from hfclient.structured.regex.matching import matches
from hfclient.structured.streaming.cursor import options_of
from hfclient.types.constraints import Choice, Regex
from hfclient.types.request import Request
from local_backend.answers.endings import Ending, Endings
from local_backend.answers.parts import JsonPart, PatternPart, ReplyPart
from local_backend.chat.layout import ReplyLayout
from local_backend.chat.parser import ParsedDelta, ToolCallFragment
from local_backend.constraints.explore import find_ending
from local_backend.constraints.passages import BoundSchema
from local_backend.constraints.sources import LarkSource
from local_backend.tokenizer.markers import MarkerTable

_MAX_EXAMPLES = 20
_MAX_FAILED_SEARCHES = 3
_MAX_TAIL = 64  # characters


class WholeAnswer(NamedTuple):
    """An answer that is made up from the start: its tokens, what they deliver, and how many values it has."""

    tokens: list[int]
    delta: ParsedDelta
    num_values: int


@dataclass
class AnswerPlan:
    """One call's constraints, in the forms that follow its text."""

    request: Request
    source: Source
    layout: ReplyLayout
    markers: MarkerTable
    prompt: list[int]
    max_tokens: int
    is_greedy: bool
    content: BoundSchema | None = None
    tools: dict[str, BoundSchema] = field(default_factory=dict)
    grammar: LarkSource | None = None
    """Of a `Regex` or a `Grammar`."""

    def __post_init__(self) -> None:
        self.vocabulary = self.markers.vocabulary
        self._endings = functools.cache(Endings)
        self._num_failed_searches = 0

    @property
    def needs_editing(self) -> bool:
        schemas = [*self.tools.values(), *filter(None, [self.content])]
        return (
            self.request.closes
            or self.request.confidence
            or self.judges_nulls
            or any(one.spelled for one in schemas)
        )

    @functools.cached_property
    def picks_likeliest(self) -> bool:
        """Whether the answer is one of some options, and is to be the likeliest as a whole."""
        if not (self.request.confidence and self.is_greedy):
            return False
        if self.content is not None:
            return options_of(self.content.outline[0]) is not None
        return isinstance(self.request.constraint, Choice)

    @functools.cached_property
    def judges_nulls(self) -> bool:
        """Only greedy decoding claims to give the likeliest value."""
        content = self.content
        return (
            self.is_greedy
            and content is not None
            and bool(content.fillers)
            and any(map(is_optional_quote, content.outline))
        )

    @functools.cached_property
    def source_words(self) -> str:
        return words_of(self.source.text)

    @property
    def is_constrained(self) -> bool:
        return self.request.constraint is not None or self.layout.must_call

    def schema_of(self, tool: str | None) -> BoundSchema | None:
        return self.content if tool is None else self.tools.get(tool)

    def new_part(self, tool: str | None) -> ReplyPart:
        """For a call's arguments, or with `None` for the content."""
        if (schema := self.schema_of(tool)) is not None:
            return JsonPart(schema, self._endings(schema))
        return (
            ReplyPart()
            if self.request.constraint is None or tool is not None
            else PatternPart(self._text_ending)
        )

    def encode(self, text: str) -> list[int]:
        return self.markers.encode(text)

    def end_of_calls(self, count: int) -> list[int]:
        last = self.layout.syntax.fill(self.layout.syntax.last, count)
        return self.encode(last)

    @functools.cached_property
    def shortest(self) -> WholeAnswer:
        """Raises if none is known. Where the answer is free, it is empty."""
        if self.layout.must_call:
            found = [
                one
                for frame, name in self.layout.frames(0).items()
                if (one := self._shortest_call(frame, name))
            ]
        elif self.content is not None:
            found = [self._whole(ending) for ending in filter(None, [self._endings(self.content).whole])]
        elif self.request.constraint is not None:
            found = [
                WholeAnswer(self._answer_tokens(text), ParsedDelta(content=text), 1)
                for text in self._short_texts
            ]
        else:
            found = [WholeAnswer([], ParsedDelta(), 0)]
        if not found:
            raise Unsupported(
                'on_limit="close" found no way to end an answer under this constraint.',
                code="cannot_close",
                hint="Drop it, or simplify the constraint. A guide cannot be closed.",
            )
        return min(found, key=lambda answer: len(answer.tokens))

    def _answer_tokens(self, text: str) -> list[int]:
        return self.markers.encode(self.layout.wrapper.opening) + self.encode(text)

    def _whole(self, ending: Ending) -> WholeAnswer:
        return WholeAnswer(
            self._answer_tokens(ending.text), ParsedDelta(content=ending.text), count_values(ending)
        )

    def _shortest_call(self, frame: str, name: str | None) -> WholeAnswer | None:
        if name not in self.tools or (ending := self._endings(self.tools[name]).whole) is None:
            return None
        syntax = self.layout.syntax
        space = " " if syntax.middle.endswith(" ") else ""
        written = syntax.members.write(ending.text) if syntax.members else space + ending.text
        tokens = [*self.markers.encode(frame), *self.encode(written), *self.end_of_calls(1)]
        delta = ParsedDelta(
            calls=[ToolCallFragment(0, name, ending.text)], written=written if syntax.members else ""
        )
        return WholeAnswer(tokens, delta, count_values(ending))

    @functools.cached_property
    def _short_texts(self) -> list[str]:
        constraint = self.request.constraint
        if isinstance(constraint, Choice):
            return sorted(constraint.options, key=len)[:100]
        texts = [text for text in [self._search("")] if text is not None]
        if isinstance(constraint, Regex):  # a search is blind to look-arounds, and to the "ab" of `.*ab`
            texts += itertools.islice(examples(constraint.pattern), _MAX_EXAMPLES)
            return sorted((text for text in texts if _matches(constraint, text)), key=len)
        return texts

    def _text_ending(self, text: str) -> str | None:
        constraint = self.request.constraint
        if isinstance(constraint, Choice):
            rests = (option.removeprefix(text) for option in constraint.options if option.startswith(text))
            return min(rests, key=len, default=None)
        if not isinstance(constraint, Regex):
            return self._search(text)
        # The end of the shortest answer is often the end of any.
        tail = self._short_texts[0][-_MAX_TAIL:]
        for start in reversed(range(len(tail) + 1)):
            if _matches(constraint, text + tail[start:]):
                return tail[start:]
        ending = self._search(text)
        return ending if ending is not None and _matches(constraint, text + ending) else None

    def _search(self, text: str) -> str | None:
        """A search that fails is slow, and the next is likely to fail too."""
        if (grammar := self.grammar) is None or self._num_failed_searches >= _MAX_FAILED_SEARCHES:
            return None
        if grammar.placement == "here":
            ending = find_ending(grammar.lark, text)
        else:
            ending = isolated(
                find_ending, grammar.lark, text, subject="Ending the answer", seconds=CPU_SECONDS
            )
        self._num_failed_searches += ending is None
        return ending


def words_of(text: str) -> str:
    """Its words and numbers, whatever stands between them."""
    return " ".join(re.findall(r"\w+", text.replace("\\n", " ")))


def count_values(ending: Ending) -> int:
    """About how many scalars it makes up."""
    return max(len(ending.filled), ending.text.count(": ")) if ending.filled else 0


def _matches(regex: Regex, text: str) -> bool:
    try:
        return matches(regex.pattern, text, whole=True)
    except TimeoutError:
        return False
