"""`hfclient batch`."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import click

from hfclient import Client, HFClientError, UsageError
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.connection import client_options, connect, fallback_options
from hfclient.cli.errors import FAILED, CommandError, exit_code_for, format_error
from hfclient.cli.files import temporary_file
from hfclient.cli.options import examples_option, generation_options, number_option
from hfclient.cli.refusals import RefusalWatch
from hfclient.cli.rows.accuracy import Accuracy
from hfclient.cli.rows.examples import Examples
from hfclient.cli.rows.output import OutputFile, check_distinct
from hfclient.cli.rows.pictures import RowPictures
from hfclient.cli.rows.reader import input_options, read_rows, source_name
from hfclient.cli.rows.requests import Requests
from hfclient.cli.rows.results import Results
from hfclient.cli.rows.template import PromptTemplate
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
@click.option(
    "--image",
    multiple=True,
    metavar="COLUMN|FILE",
    help="A picture: a column of paths, a path with {column} in it, or one file for all. May be repeated.",
)
@examples_option
@click.option("--labels", metavar="COLUMN", help="The right answers. Prints the accuracy of each field.")
@number_option("--concurrency", "N", "The most requests at once.  [default: 16, and more with --local]")
@number_option("--validation-retries", "N", "Ask again after an invalid answer.")
@click.option("--checkpoint", metavar="FILE", help="Where answers are stored.  [default: OUT.checkpoint]")
@click.option("--keep-going", is_flag=True, help="Send every row, even if all get the same refusal.")
@input_options
@generation_options
@client_options
@fallback_options
def batch(source: str, answer_format: AnswerFormat, params: Any, settings: Any, **options: Any) -> None:
    """Answer each row of IN: JSON, JSON Lines, CSV, TSV, Parquet, xlsx, or text with a prompt on each line.

    Rows bring a "prompt" or "messages", or any columns for --template. OpenAI's batch file and gzip are read
    too. All rows are checked before any is sent.
    Run the same command again to resume, or to retry the rows that failed.

    \b
      hfclient batch reviews.csv -o answers.csv --base-url "$URL" \\
          --template "Rate this: {review}" --schema rating.json
    """
    output, checkpoint = OutputFile(options["output"]), options["checkpoint"]
    if (suffix := Path(output.name).suffix.lower()) in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
        raise CommandError(f"{suffix} files are not written. Name a .jsonl, .csv or .tsv file.")
    if checkpoint is None and output.path is not None:
        checkpoint = f"{output.name}.checkpoint"
    input_path = "/dev/stdin" if source == "-" else source
    check_distinct(input=input_path, schema=answer_format.path, **output.paths, checkpoint=checkpoint)
    check_distinct(**{"file of examples": options["examples"]}, **output.paths, checkpoint=checkpoint)
    if source == options["examples"] == "-":
        raise CommandError("Standard input cannot be both IN and --examples. Put one of them in a file.")
    template = PromptTemplate(options["template"], options["system"], RowPictures(options["image"]))
    examples = Examples(options["examples"], answer_format, template, options["labels"])
    rows = read_rows(source, template, options["input_format"], options["encoding"], options["sheet"])
    params |= {"validation_retries": options["validation_retries"], **examples.params}
    accuracy = None
    with examples.naming_rows(), output.scratch_file() as results_file, temporary_file() as rows_file:
        requests = Requests(rows, rows_file, source_name(source), params)
        if options["labels"] is not None:
            accuracy = Accuracy(options["labels"], source_name(source), answer_format, params.get("locale"))
            accuracy.check(requests, template, {text for text, _ in examples.pairs})
        results = Results(
            requests,
            results_file,
            answer_format,
            has_confidence="confidence" in params,
            has_pictures=bool(template.pictures.names),
        )
        settings["model"] = requests.choose_model(settings["model"])
        with connect(settings, has_progress_bar=True) as (client, status):
            run = {"concurrency": options["concurrency"], "checkpoint": checkpoint}
            items = client.batch(
                cast("Iterable[Any]", requests), progress=sys.stderr.isatty(), **run, **params
            )
            watch = RefusalWatch(lambda: _probe(client, requests.neutral(results.last_answered), params))
            with _reporting_stop(results, output, checkpoint), contextlib.closing(items):
                for row, item in zip(requests.rows, items, strict=True):
                    result = results.record(row, item)
                    if accuracy:
                        accuracy.record(row, item, failed=result.error is not None)
                    status.log(results.summary(status.elapsed))
                    may_stop = row.messages and item.index + 1 < len(requests) and not options["keep_going"]
                    if may_stop and (reason := watch.reason_to_stop(item)) and item.error:
                        way_on = "Mend the cause, or pass --keep-going to send every row."
                        raise _SameRefusal(
                            f"{format_error(item.error)} {reason} {way_on}", exit_code_for(item.error)
                        )
        target = results.choose_target(output)
        results.write(target)
    note(f"{results.summary(status.elapsed)} {output.describe_written(target)}")
    if results.truncated:
        hint = f"For more, raise --max-tokens{', with a new checkpoint' if checkpoint else ''}."
        note(f'{results.truncated:,} of the answers reached their token limit (see "finish_reason"). {hint}')
    if results.closed:
        note(f'{results.closed:,} of the answers had a loop or reached their token limit (see "closed").')
    if accuracy:
        accuracy.report()
    if results.first_failure:
        failure = f"The first failure is on {results.first_failure}"
        raise CommandError(f"{failure} {_RETRY_HINT}" if checkpoint else failure, FAILED)


class _SameRefusal(CommandError):
    """Every row is refused alike, so the run stops."""


@contextlib.contextmanager
def _reporting_stop(results: Results, output: OutputFile, checkpoint: str | None) -> Iterator[None]:
    """A run that stops writes no file. A pipe with no checkpoint gets the rows so far, which are paid for."""
    try:
        yield
    except BaseException as error:
        outcome = "Stopped, with no output yet."
        if checkpoint:
            outcome += " Run the same command again to go on."
        elif results.answered:
            results.write(output)
            note(f"Wrote only the first {pluralize(len(results), 'row')}. With --checkpoint, a run resumes.")
            outcome = "Stopped."
        if isinstance(error, _SameRefusal):
            raise CommandError(f"{error.message} Stopped early.", error.exit_code) from None
        if (
            not isinstance(error, HFClientError)
            or isinstance(error, UsageError)
            or os.environ.get("HFCLIENT_DEBUG")
        ):
            raise
        raise CommandError(f"{format_error(error)} {outcome}", exit_code_for(error)) from None


def _probe(client: Client, request: Any, params: dict[str, Any]) -> HFClientError | None:
    (item,) = client.batch([request], progress=False, **params)
    return item.error
