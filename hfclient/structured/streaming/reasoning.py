"""Take a leading `<think>` block out of a stream of text, for servers that leave it in the content."""

from typing import Literal

from hfclient.structured.streaming.stops import StopFilter
from hfclient.types.constraints import Choice, Constraint, Grammar, Regex

_OPEN, _CLOSE = "<think>", "</think>"


class ReasoningParser:
    def __init__(self) -> None:
        self._stage: Literal["start", "thinking", "gap", "answer"] = "start"
        self._held = ""
        self._until_close = StopFilter([_CLOSE])

    @property
    def is_done(self) -> bool:
        """Whether all further text is the answer's."""
        return self._stage == "answer"

    def feed(self, text: str, *, last: bool) -> tuple[str, str]:
        """The reasoning and the answer in `text`."""
        reasoning = ""
        if self._stage == "start":
            text, self._held = self._held + text, ""
            opening = text.lstrip()
            if opening.startswith(_OPEN):
                self._stage, text = "thinking", opening.removeprefix(_OPEN)
            elif _OPEN.startswith(opening) and not last and len(text) < 64:
                self._held, text = text, ""
            else:
                self._stage = "answer"
        if self._stage == "thinking":
            reasoning = self._until_close.feed(text) + (self._until_close.flush() if last else "")
            text = self._until_close.rest
            self._stage = "gap" if self._until_close.stopped else "thinking"
        if self._stage == "gap" and (text := text.lstrip()):
            self._stage = "answer"
        return reasoning, text


def mentions_reasoning_tag(constraint: Constraint | None) -> bool:
    """Whether a pattern, choice or grammar spells a reasoning tag, and so wants it kept in the answer."""
    match constraint:
        case Regex(text) | Grammar(text):
            return "think>" in text
        case Choice(options):
            return any("think>" in option for option in options)
    return False


def strip_reasoning(text: str) -> str:
    """A whole answer without its leading white space and its leading reasoning block, closed or not."""
    text = text.lstrip()
    # Where the chat template opens the block, the model writes only the closing tag.
    is_json = text.startswith(("{", "[", '"', "```"))
    if text.startswith(_OPEN) or (_CLOSE in text and not is_json):
        return text.partition(_CLOSE)[2].lstrip()
    return text
