"""From a batch's items to the rows of its output."""

from typing import IO, Any

from hfclient import BatchItem, ChatCompletion, OutputError, OutputTruncated
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.errors import format_error
from hfclient.cli.files import Spool
from hfclient.cli.rows.output import OutputFile
from hfclient.cli.rows.reader import InputRow
from hfclient.cli.rows.requests import Requests
from hfclient.cli.rows.writer import RowResult, count_outcomes, format_rows
from hfclient.cli.terminal import pluralize


class Results:
    """Counts the items, and keeps them in a temporary file until the output's columns are known."""

    def __init__(
        self,
        requests: Requests,
        file: IO[bytes],
        answer_format: AnswerFormat,
        *,
        has_confidence: bool,
        has_pictures: bool,
    ) -> None:
        self._requests = requests
        self._results = Spool[RowResult](file)
        self._format = answer_format
        self._has_evidence = has_confidence or answer_format.has_quotes
        self._unsent = "The row names no picture" if has_pictures else "The row's prompt is empty"
        self._extras: set[str] = set()
        self.answered = self._resumed = self._failed = self._tokens = self._cut = 0
        self.truncated = 0
        """The answers that reached their token limit, and did not fail for it."""
        self.closed = 0
        """The answers that `--on-limit close` ended."""
        self.first_failure: str | None = None
        self.last_answered: InputRow | None = None

    def __len__(self) -> int:
        return len(self._results)

    def record(self, row: InputRow, item: BatchItem[Any]) -> RowResult:
        billed = item.result or getattr(item.error, "result", None)  # an invalid answer costs tokens too
        if billed is not None and billed.usage and not item.resumed:
            self._tokens += billed.usage.total_tokens
        result = self._result(row, item)
        if cut := self._cut_reason(item):
            result.extras["finish_reason"] = cut
            self._cut += 1
        if result.error is not None:
            self._failed += 1
            self.first_failure = self.first_failure or f"{row.place}: {result.error}"
        else:
            self.answered += 1
            self.last_answered = row
            if item.resumed:
                self._resumed += 1
            if cut == "length":
                self.truncated += 1
            if "closed" in result.extras:
                self.closed += 1
        self._extras.update(result.extras)
        self._results.append(result)
        return result

    def summary(self, seconds: float) -> str:
        resumed = f" ({self._resumed:,} in an earlier run)" if self._resumed else ""
        rows = f"{self.answered:,} of {pluralize(len(self._requests), 'row')} answered{resumed}"
        cut = f", {self._cut:,} cut short" if self._cut else ""
        return f"{rows}, {self._failed:,} failed{cut}; {pluralize(self._tokens, 'token')} in {seconds:.1f} s."

    def choose_target(self, output: OutputFile) -> OutputFile:
        return output.choose_target(
            self.answered, self._failed, lambda path: count_outcomes(path, output.name)
        )

    def write(self, output: OutputFile) -> None:
        pairs = (
            (row.fields, result) for row, result in zip(self._requests.rows, self._results, strict=False)
        )
        output.write(
            format_rows(pairs, output.name, self._requests.columns, sorted(self._extras), self._format)
        )

    def _result(self, row: InputRow, item: BatchItem[Any]) -> RowResult:
        if (chat := item.result) is None:
            empty = f"UsageError: {self._unsent}, so it was not sent."
            return RowResult(
                None, None, format_error(item.error) if item.error and row.messages else empty, {}
            )
        extras = _requested_extras(chat, row.settings)
        if chat.message.refusal and not chat.text:
            return RowResult(None, None, f"The model refused: {chat.message.refusal}", extras)
        if any(choice.finish_reason == "content_filter" for choice in chat.choices):
            return RowResult(chat.text, None, "The server's content filter cut the answer short.", extras)
        if chat.meta.closed:
            extras["closed"] = list(chat.meta.closed)
        # A row's own settings can ask for quotes or confidence too.
        is_own = row.settings.get("confidence") or (
            row.settings and any(one.span for one in chat.evidence.values())
        )
        if self._has_evidence or is_own:
            extras["evidence"] = {pointer: one.to_dict() for pointer, one in chat.evidence.items()}
        parsed = None if chat.tool_calls else self._format.to_json(chat.message.parsed)
        return RowResult(chat.text, parsed, None, extras)

    def _cut_reason(self, item: BatchItem[Any]) -> str | None:
        if isinstance(item.error, OutputTruncated):
            return "length"
        answer = item.error.result if isinstance(item.error, OutputError) else item.result
        if answer is None:
            return None
        reasons = {choice.finish_reason for choice in answer.choices}
        if "content_filter" in reasons:
            return "content_filter"
        # An answer that was validated is whole, even if its last token was the last allowed.
        return "length" if "length" in reasons and not answer.meta.validated else None


def _requested_extras(chat: ChatCompletion[Any], settings: dict[str, Any]) -> dict[str, Any]:
    """What a row's own settings ask for, and `text` cannot hold."""
    extras: dict[str, Any] = {}
    if chat.tool_calls:
        extras["tool_calls"] = [call.to_dict() for call in chat.tool_calls]
    if len(chat.choices) > 1 or settings.get("logprobs") or settings.get("top_logprobs"):
        extras["choices"] = [choice.to_dict() for choice in chat.choices]
    return extras
