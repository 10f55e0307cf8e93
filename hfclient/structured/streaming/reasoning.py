"""Reasoning tags such as `<think>`, in a stream and in a whole answer."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from hfclient.structured.streaming.stops import StopFilter
from hfclient.types.constraints import Choice, Constraint, Grammar, Regex

MAX_LEADING_SPACE = 64
"""An answer that begins with more white space is no longer held back to see whether a tag follows."""


class ReasoningTags(NamedTuple):
    """The tags around a model's reasoning, and what the model writes between them and its answer."""

    opening: str
    closing: str
    separator: str


THINK_TAGS = ReasoningTags("<think>", "</think>", "\n\n")
KNOWN_TAGS = (THINK_TAGS, ReasoningTags("[THINK]", "[/THINK]", ""))


class ReasoningParser:
    """Splits a leading reasoning block from the answer, however the text is cut into pieces."""

    def __init__(self, candidates: Sequence[ReasoningTags] = (THINK_TAGS,)) -> None:
        self.stage: Literal["start", "reasoning", "separator", "answer"] = "start" if candidates else "answer"
        self.held = ""
        """Text that may be the start of a tag."""
        self._candidates = candidates

    @property
    def is_done(self) -> bool:
        """Whether all further text belongs to the answer."""
        return self.stage == "answer"

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the answer in `text`."""
        reasoning = ""
        if self.stage == "start":
            text = self._read_opening(text, last)
        if self.stage == "reasoning":
            reasoning = self._until_close.feed(text) + (self._until_close.flush() if last else "")
            text, self.held = self._until_close.rest, self._until_close.held
            if self._until_close.stopped:
                self.stage = "separator"
        if self.stage == "separator" and (text := text.lstrip()):
            self.stage = "answer"
        return reasoning, text

    def _read_opening(self, text: str, last: bool) -> str:
        text, self.held = self.held + text, ""
        start = text.lstrip()
        for tags in self._candidates:
            if start.startswith(tags.opening):
                self.stage, self._until_close = "reasoning", StopFilter([tags.closing])
                return start.removeprefix(tags.opening)
        may_open = any(tags.opening.startswith(start) for tags in self._candidates)
        if may_open and not last and (start or len(text) < MAX_LEADING_SPACE):
            self.held = text
            return ""
        self.stage = "answer"
        return text


def strip_reasoning(text: str) -> str:
    """A whole answer without its leading white space and its leading `<think>` block, closed or not."""
    text = text.lstrip()
    # Where the chat template opens the block, the model writes only the closing tag.
    is_json = text.startswith(("{", "[", '"', "```"))
    if text.startswith(THINK_TAGS.opening) or (THINK_TAGS.closing in text and not is_json):
        return text.partition(THINK_TAGS.closing)[2].lstrip()
    return text


def mentions_reasoning_tag(constraint: Constraint | None, words: Sequence[str] = ("think>",)) -> bool:
    """Whether a pattern, choice or grammar contains a reasoning tag, which must then stay in the answer.

    `words` are only parts of tags, as a pattern may escape the rest.
    """
    match constraint:
        case Regex(text) | Grammar(text):
            return any(word in text for word in words)
        case Choice(options):
            return any(word in option for word in words for option in options)
    return False
