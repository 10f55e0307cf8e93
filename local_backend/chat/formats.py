"""How a model lays out a reply: its thoughts, the text round its answer, and its tool calls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from hfclient.structured.grammar.notation import MemberSyntax
from hfclient.structured.streaming.reasoning import ReasoningTags

CALL_ID, CALL_NAME, CALL_INDEX = "\0", "\1", "\2"
"""Placeholders in a `ToolCallSyntax`."""
PLACEHOLDER = re.compile("[\0-\2]")
TAG = r"<[^<>\s]{1,60}>|\[/?[A-Z][A-Z_ ]*\]"
"""A marker that is recognisable even where it is not a token."""


@dataclass(frozen=True)
class ToolCallSyntax:
    """Calls are `first` name `middle` arguments, any number of `between` name `middle` arguments, `last`."""

    first: str
    middle: str
    between: str
    """Empty where a reply holds only one call."""
    last: str
    members: MemberSyntax | None = None
    """`None` where the arguments are a JSON object."""
    after_thought: str = ""
    """If known, what stands for `first` straight after a thought's closing tag."""
    after_text: str = ""
    """If known, what stands for `first` straight after some text."""
    variants: tuple[tuple[str, str], ...] = ()
    """Other pairs of `first` and `middle` that the model writes, though its template does not."""
    first_index: int = 0
    counts_all: bool = False
    """Indices go on through the conversation, and do not start again in each reply."""
    num_earlier: int = 0
    """The calls that the conversation already holds."""

    def fill(self, text: str, number: int, name: str = "") -> str:
        """`text` follows `number` calls of the reply. Ids are counted, to keep seeded text the same."""
        index = self.first_index + number + (self.num_earlier if self.counts_all else 0)
        text = text.replace(CALL_ID, f"call{self.num_earlier + number:05d}").replace(CALL_INDEX, str(index))
        return text.replace(CALL_NAME, name)

    def call_id(self, number: int, name: str) -> str | None:
        """The id that the model writes for a reply's call, counted from 0, if it writes one."""
        if self.first.endswith("functions.") and self.middle.startswith(f":{CALL_INDEX}"):
            return self.fill(f"functions.{CALL_NAME}:{CALL_INDEX}", number, name)
        if CALL_ID in self.first + self.middle:
            return self.fill(CALL_ID, number)
        return self.fill(CALL_ID, number + 1) if CALL_ID in self.last else None

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Each call is its name and its arguments as JSON."""
        between = self.between or f"{self.last}\n{self.first}"
        text = ""
        for number, (name, arguments) in enumerate(calls):
            text += self.fill((between if number else self.first) + CALL_NAME + self.middle, number, name)
            is_object = arguments.startswith("{")
            text += self.members.write(arguments) if self.members and is_object else arguments
        return text + self.fill(self.last, len(calls))

    def with_followers(self, tools: tuple[str, ...]) -> Self:
        """Where only what follows the arguments shows that their last string has ended."""
        if self.members is None or not self.members.has_raw_quotes:
            return self
        opening = self.middle + self.members.opening[0]
        texts = [self.last, *(self.between + name + opening for name in tools if self.between)]
        followers = tuple(PLACEHOLDER.split(text)[0] for text in texts)
        return replace(self, members=self.members._replace(followers=followers))

    def map_texts(self, change: Callable[[str], str]) -> Self:
        return replace(
            self,
            first=change(self.first),
            middle=change(self.middle),
            between=change(self.between),
            last=change(self.last),
            members=self.members and self.members.map_texts(change),
            after_thought=change(self.after_thought),
            after_text=change(self.after_text),
            variants=tuple((change(first), change(middle)) for first, middle in self.variants),
        )


DEFAULT_SYNTAX = ToolCallSyntax(
    '<tool_call>[{"name": "', '", "arguments": ', '}, {"name": "', "}]</tool_call>"
)
"""Used when the template has no tool call syntax that we can parse."""


class AnswerWrapper(NamedTuple):
    """The text before and after an answer, such as a channel's header. It is not part of the answer."""

    opening: str = ""
    closing: str = ""
    stop: str = ""
    """With no closing, what ends an answer in a history. A model may write it in place of its end token."""


class ReplyFormat(NamedTuple):
    """All that is known of one model's replies."""

    thoughts: tuple[ReasoningTags, ...] = ()
    wrapper: AnswerWrapper = AnswerWrapper()
    syntax: ToolCallSyntax | None = None
    shows_tools: bool = False
    """The template lists the tools itself."""

    @property
    def texts(self) -> list[str]:
        texts = [*self.wrapper, *(text for tags in self.thoughts for text in tags)]

        def note(text: str) -> str:
            texts.append(text)
            return text

        for syntax in filter(None, (self.syntax, DEFAULT_SYNTAX)):
            syntax.map_texts(note)
        return texts
