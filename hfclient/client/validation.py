"""Judge a finished answer against what was asked."""

from __future__ import annotations

from typing import Any

from hfclient.client.accumulator import as_text_generation
from hfclient.client.parameters import Arguments
from hfclient.errors import OutputInvalid, OutputTruncated, ProtocolError, StreamInterrupted
from hfclient.structured.formats import ConstraintViolation
from hfclient.types.results import ChatCompletion, TextGeneration
from hfclient.types.wire import ChatChoice


class Verdict:
    def __init__(self, arguments: Arguments, chat: ChatCompletion[Any], doubt: str | None) -> None:
        """`doubt` is a finish reason that we do not know."""
        self._arguments = arguments
        self._chat = chat
        self._doubt = doubt
        self.judged: ChatChoice = chat.choices[0]
        """After an error, the choice at fault."""

    def result(self) -> ChatCompletion[Any] | TextGeneration[Any]:
        """The answer with its `.parsed` values, or an error."""
        chat, form = self._chat, self._arguments.format
        for choice in chat.choices:
            self.judged = choice
            self._judge(choice)
        if form is not None and form.validates and not all(c.message.tool_calls for c in chat.choices):
            chat.meta.validated = True
        if self._doubt is not None and not chat.meta.validated:
            raise self._interrupted()
        return self._shaped()

    def _judge(self, choice: ChatChoice) -> None:
        message, ran_out = choice.message, choice.finish_reason == "length"
        if choice.finish_reason == "tool_calls" and not message.tool_calls:
            raise ProtocolError("choices.message.tool_calls: the reply ends for a tool call, and holds none.")
        form = None if message.tool_calls else self._arguments.format
        # Before parsing, which can take a pattern for ever on a cut text. More calls may have been to come.
        if ran_out and (message.tool_calls or (form and not form.is_whole(message.content or ""))):
            raise self._truncated(choice)
        try:
            self._arguments.tools.check(message.tool_calls or [])
            parsed = form.parse(message.content or "") if form else None
        except ConstraintViolation as rejected:
            if self._doubt is not None:
                raise self._interrupted() from None
            if not ran_out:
                raise self._invalid(choice, rejected) from None
            raise self._truncated(choice) from None
        message._parsed = parsed

    def _shaped(self) -> ChatCompletion[Any] | TextGeneration[Any]:
        return self._chat if self._arguments.request.is_chat else as_text_generation(self._chat)

    def _name(self, choice: ChatChoice) -> str:
        return f"Choice {choice.index}" if len(self._chat.choices) > 1 else "The answer"

    def _interrupted(self) -> StreamInterrupted:
        return StreamInterrupted(
            f"The server ended the answer with the unknown finish_reason {self._doubt!r}, so it may be "
            "incomplete. The text so far is in .partial_text."
        )

    def _truncated(self, choice: ChatChoice) -> OutputTruncated:
        looped = self._chat.meta.raw_finish_reason == "repetition"
        advice = (
            "The model kept repeating itself. Set repetition_penalty"
            if looped
            else "Raise max_tokens, shorten the prompt"
        )
        return OutputTruncated(
            f"{self._name(choice)} was cut off before it was complete. "
            f"{advice}, or bound the lengths of strings and lists.",
            self._shaped(),
        )

    def _invalid(self, choice: ChatChoice, rejected: ConstraintViolation) -> OutputInvalid:
        if choice.message.refusal:
            cause = f"The model refused: {choice.message.refusal[:200]!r}"
        elif choice.finish_reason == "content_filter":
            cause = "The server's content filter cut it short"
        elif unenforced := self._chat.meta.unenforced:
            cause = f"Generation could not enforce {', '.join(unenforced)}"
        else:
            cause = "The server may have ignored the constraint, or a validator refused the value"
        return OutputInvalid(
            f"{self._name(choice)} is not what was asked for: {rejected}. {cause}. "
            "It is in .result; chat(..., validation_retries=1) asks again.",
            self._shaped(),
            rejected.violations,
        )
