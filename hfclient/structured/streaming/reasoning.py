"""Reasoning tags such as `<think>`: in a stream, in a whole answer, and at the end of a prompt."""

import re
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

    def __init__(
        self,
        candidates: Sequence[ReasoningTags] = (THINK_TAGS,),
        *,
        opened: ReasoningTags | None = None,
        exact: bool = False,
    ) -> None:
        """`opened` is a block that the prompt began.

        `exact` is for constrained text: no white space is skipped, only the separator.
        """
        self.stage: Literal["start", "reasoning", "separator", "answer"] = "start" if candidates else "answer"
        self.held = ""
        """Text that may be the start of a tag or of the separator."""
        self.tags = THINK_TAGS
        """The tags of the block, once it has begun."""
        self._candidates = candidates
        self._exact = exact
        if opened:
            self._open(opened)

    @property
    def is_done(self) -> bool:
        """Whether all further text belongs to the answer."""
        return self.stage == "answer"

    @property
    def expected(self) -> list[str]:
        """The fixed texts that `held` may grow into."""
        if self.stage == "start":
            return [tags.opening for tags in self._candidates]
        return {"reasoning": [self.tags.closing], "separator": [self.tags.separator]}.get(self.stage, [])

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
        if self.stage == "separator":
            text = self._skip_separator(text)
        return reasoning, text

    def _open(self, tags: ReasoningTags) -> None:
        self.stage, self.tags, self._until_close = "reasoning", tags, StopFilter([tags.closing])

    def _read_opening(self, text: str, last: bool) -> str:
        text, self.held = self.held + text, ""
        start = text if self._exact else text.lstrip()
        for tags in self._candidates:
            if start == tags.opening or (start.startswith(tags.opening) and not self._exact):
                self._open(tags)
                return start.removeprefix(tags.opening)
        may_open = any(opening.startswith(start) for opening in self.expected)
        if may_open and not last and (start or len(text) < MAX_LEADING_SPACE):
            self.held = text
            return ""
        self.stage = "answer"
        return text

    def _skip_separator(self, text: str) -> str:
        if self._exact:
            self.held += text
            if len(self.held) < len(self.tags.separator):
                return ""
            text, self.held = self.held[len(self.tags.separator) :], ""
        elif not (text := text.lstrip()):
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


def remove_reasoning_tags(prompt: str) -> str:
    """A chat template's text without the empty or open block that it may add."""
    tags = "|".join(re.escape(tag) for known in KNOWN_TAGS for tag in (known.opening, known.closing))
    return re.sub(rf"(?:{tags})\s*", "", prompt)


def open_reasoning(prompt: str) -> ReasoningTags | None:
    """The block that a prompt ends by opening."""
    return next((tags for tags in KNOWN_TAGS if prompt.rstrip().endswith(tags.opening)), None)


def closes_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(tuple(tags.closing for tags in KNOWN_TAGS))


def mentions_reasoning_tag(constraint: Constraint | None, *, brackets: bool = False) -> bool:
    """Whether a pattern, choice or grammar contains a reasoning tag, which must then stay in the answer.

    With `brackets`, `[THINK]` counts too. Only part of a tag is matched, as a pattern may escape the rest.
    """
    words = ("think>", "THINK") if brackets else ("think>",)
    match constraint:
        case Regex(text) | Grammar(text):
            return any(word in text for word in words)
        case Choice(options):
            return any(word in option for word in words for option in options)
    return False
