"""Refuse a prompt that is far too long before it is tokenized whole, which takes 250 bytes a character."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from hfclient.errors import ContextOverflow
from hfclient.isolation import check_stop
from hfclient.limits import Limit
from hfclient.structured.streaming.reasoning import KNOWN_TAGS
from local_backend.chat.template import ChatMessage
from local_backend.tokenizer.vocabulary import Vocabulary

# A template or a tokenizer may drop text, so the context alone does not bound it.
PROMPT_CHARACTERS = Limit(10_000_000, "characters", "Send less in one call.")

_SLICE = 20_000  # characters
_MARGIN = 1.25  # a cut adds a token or two; within this, the prompt is encoded whole and counted exactly


@dataclass(frozen=True)
class LengthCheck:
    """Counts a long text's tokens in slices, and stops once they cannot fit the context."""

    vocabulary: Vocabulary
    context_length: int

    def check_text(self, text: str) -> None:
        if len(text) > max(_SLICE, 2 * self.context_length):
            count = 0
            for start in range(0, min(len(text), PROMPT_CHARACTERS.maximum), _SLICE):
                check_stop()
                count += len(self.vocabulary.encode(text[start : start + _SLICE]))
                if count > _MARGIN * self.context_length:
                    raise self._overflow()
        PROMPT_CHARACTERS.check(len(text), "The prompt")

    def check_chat(self, turns: list[ChatMessage], tools: object, variables: object) -> None:
        """Before the template runs. Only what it must show is counted in tokens."""
        if len(turns) > self.context_length:
            raise self._overflow()
        shown, room = [], PROMPT_CHARACTERS.maximum
        for text in itertools.chain(_strings(list(map(_shown_parts, turns))), _strings(tools)):
            shown.append(text[:room])
            room -= len(shown[-1])
        self.check_text("".join(shown))
        PROMPT_CHARACTERS.check(sum(map(len, _strings([turns, tools, variables], keys=True))), "The prompt")

    def _overflow(self) -> ContextOverflow:
        error = ContextOverflow(
            f"The prompt has far more tokens than the {self.context_length} that the context holds.",
            hint="Shorten the prompt.",
            status=400,
        )
        error.context_length = self.context_length
        return error


def _shown_parts(turn: ChatMessage) -> list[object]:
    content = turn["content"]
    if turn["role"] != "user":  # many templates leave earlier reasoning out
        for tags in KNOWN_TAGS:
            content = content.rpartition(tags.closing)[2]
    return [content, [call["function"] for call in turn.get("tool_calls", ())]]


def _strings(value: object, *, keys: bool = False) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += [*item, *item.values()] if keys else item.values()
        elif isinstance(item, list):
            pending += item
