"""`hfclient batch`."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import click

from hfclient import BatchItem, HFClientError, UsageError
from hfclient.cli.errors import FAILED, CommandError, exit_code_for, format_error
from hfclient.cli.options import AnswerFormat, client_options, connect, generation_options, number_option
from hfclient.cli.rows.reader import FORMATS, InputRow, RowSpool, read_rows
from hfclient.cli.rows.template import PromptTemplate
from hfclient.cli.rows.writer import OutputFile, RowResult, row_writer
from hfclient.cli.terminal import note, pluralize

_RETRY_HINT = (
    "Run the same command again to retry the failed rows. For other settings, put those rows in a file of "
    "their own, since a checkpoint keeps to one set."
)


@click.command()
@click.argument("source", metavar="IN")
@click.option("-o", "--output", required=True, metavar="OUT", help="A .csv or .tsv file, or else JSON Lines.")
@click.option("--template", metavar="TEXT", help="Each row's prompt, with {column} for its values.")
@click.option("--system", metavar="TEXT", help="The system message.")
@number_option("--concurrency", "N", "The most requests at once.  [default: 16, and more with --local]")
@number_option("--validation-retries", "N", "Ask again after an invalid answer.")
@click.option("--checkpoint", metavar="FILE", help="Where answers are stored.  [default: OUT.checkpoint]")
@click.option("--input-format", type=click.Choice(FORMATS), help="[default: detected]")
@click.option("--encoding", metavar="NAME", help="That of IN.  [default: detected]")
@generation_options
@client_options
def batch(source: str, answer_format: AnswerFormat, params: Any, settings: Any, **options: Any) -> None:
    """Answer each row of IN: JSON Lines, CSV, TSV, or text with a prompt on each line.

    Rows bring a "prompt" or "messages", or any columns for --template. All are checked before any is sent.
    Run the same command again to resume, or to retry the rows that failed.

    \b
      hfclient batch reviews.csv -o answers.csv --base-url "$URL" \\
          --template "Rate this: {review}" --schema rating.json
    """
    output, checkpoint = OutputFile(options["output"]), options["checkpoint"]
    if checkpoint is None and output.path is not None:
        checkpoint = f"{output.name}.checkpoint"
    input_path = "/dev/stdin" if source == "-" else source
    _check_distinct(input=input_path, schema=answer_format.path, output=output.path, checkpoint=checkpoint)
    template = PromptTemplate(options["template"], options["system"])
    rows = read_rows(source, template, options["input_format"], options["encoding"])
    params |= {name: options[name] for name in ("concurrency", "validation_retries")}
    with (
        output.open() as file,
        connect(settings, has_progress_bar=True) as (client, status),
        tempfile.TemporaryFile() as spool_file,
    ):
        spool = RowSpool(rows, spool_file)
        write_row = row_writer(file, output.name, spool.columns, answer_format)
        stats = _RunStats(len(spool), answer_format)
        items = client.batch(spool, checkpoint=checkpoint, progress=sys.stderr.isatty(), **params)
        try:
            with contextlib.closing(items):
                for row, item in zip(spool.rows(), items, strict=True):
                    write_row(row.fields, stats.record(row, item))
                    status.log(stats.summary(status.elapsed))
        except HFClientError as error:
            if isinstance(error, UsageError) or os.environ.get("HFCLIENT_DEBUG"):
                raise
            resume = " Run the same command again to go on." if checkpoint else ""
            message = f"{format_error(error)} Stopped, with no output yet.{resume}"
            raise CommandError(message, exit_code_for(error)) from None
    note(f"{stats.summary(status.elapsed)} Wrote {output.name}.")
    if stats.truncated:
        note(f"{stats.truncated:,} of the answers reached their token limit. For more, raise --max-tokens.")
    if stats.first_failure:
        failure = f"The first failure is on {stats.first_failure}"
        raise CommandError(f"{failure} {_RETRY_HINT}" if checkpoint else failure, FAILED)


def _check_distinct(**paths: str | Path | None) -> None:
    """No file that is read may be written, even through a link or a redirection."""
    roles: dict[object, str] = {}
    for role, path in paths.items():
        if path is not None:
            stat = os.stat(path) if os.path.exists(path) else None
            identity = (stat.st_dev, stat.st_ino) if stat else os.path.realpath(path)
            if (other := roles.setdefault(identity, role)) != role:
                raise CommandError(f"The {role} {path} is the {other} too. Name another file for it.")


class _RunStats:
    """Turns batch items into output rows, and counts them for the summary line."""

    def __init__(self, total: int, answer_format: AnswerFormat) -> None:
        self._total = total
        self._format = answer_format
        self._answered = self._resumed = self._failed = self._tokens = self.truncated = 0
        self.first_failure: str | None = None

    def record(self, row: InputRow, item: BatchItem[Any]) -> RowResult:
        billed = item.result or getattr(item.error, "result", None)  # an invalid answer costs tokens too
        if billed is not None and billed.usage and not item.resumed:
            self._tokens += billed.usage.total_tokens
        if (result := item.result) is None:
            empty = "UsageError: The row's prompt is empty, so it was not sent."
            return self._fail(row, format_error(item.error) if item.error and row.messages else empty)
        if result.message.refusal and not result.text:
            return self._fail(row, f"The model refused: {result.message.refusal}")
        if result.finish_reason == "content_filter":
            return self._fail(row, "The server's content filter cut the answer short.", result.text)
        self._answered += 1
        if item.resumed:
            self._resumed += 1
        if result.finish_reason == "length" and self._format.response_format is None:
            self.truncated += 1
        return RowResult(result.text, self._format.to_json(result.parsed), None)

    def _fail(self, row: InputRow, error: str, text: str | None = None) -> RowResult:
        self._failed += 1
        self.first_failure = self.first_failure or f"line {row.line}: {error}"
        return RowResult(text, None, error)

    def summary(self, seconds: float) -> str:
        resumed = f" ({self._resumed:,} in an earlier run)" if self._resumed else ""
        rows = f"{self._answered:,} of {pluralize(self._total, 'row')} answered{resumed}"
        return f"{rows}, {self._failed:,} failed; {pluralize(self._tokens, 'token')} in {seconds:.1f} s."
