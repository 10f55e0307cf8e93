"""`hfclient embed`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import click

from hfclient import Client, ContextOverflow, HFClientError, UsageError
from hfclient.backends.runtimes import run_sync
from hfclient.batch.fingerprint import local_model
from hfclient.cli.connection import client_options, connect, fallback_options
from hfclient.cli.errors import FAILED, CommandError, exit_code_for, format_error
from hfclient.cli.files import Spool
from hfclient.cli.options import number_option
from hfclient.cli.rows.output import OutputFile, check_distinct
from hfclient.cli.rows.reader import InputRow, input_options, open_unpacked, read_open_rows, stated_format
from hfclient.cli.terminal import StatusLine, note, pluralize
from hfclient.cli.vectors.store import VectorStore, open_store
from hfclient.cli.vectors.texts import TextTemplate
from hfclient.cli.vectors.writer import RowVector, VectorWriter
from hfclient.client.base import get_handle

# For one call: the most that is in memory, or that a crash loses. With its probes, it is one request.
_CALL_ROWS, _CALL_CHARACTERS = 254, 1_000_000
_EMPTY = "UsageError: The row's text is empty, so it was not sent."


@click.command()
@click.argument("source", metavar="IN")
@click.option("-o", "--output", required=True, metavar="OUT", help="A .jsonl or .parquet file.")
@click.option("--column", metavar="NAME", help="The column to embed.  [default: text, or else prompt]")
@click.option("--template", metavar="TEXT", help="Or each row's text, with {column} for its values.")
@number_option("--dimensions", "N", "Shorter vectors, from a model that is trained for them.")
@click.option("--truncate", is_flag=True, help="Cut a text that is too long, instead of failing its row.")
@click.option("--checkpoint", metavar="FILE", help="Where vectors are stored.  [default: OUT.checkpoint]")
@input_options
@client_options
@fallback_options
def embed(source: str, settings: Any, **options: Any) -> None:
    """Add a vector to each row of IN: JSON, JSON Lines, CSV, TSV, Parquet, xlsx, or lines of text.

    All rows are checked before any is sent. Run the same command again to resume.

    \b
      hfclient embed passages.csv -o vectors.parquet --column body --base-url "$URL"
    """
    output, checkpoint = OutputFile(options["output"]), options["checkpoint"]
    writer = VectorWriter(output)
    if checkpoint is None and output.path is not None:
        checkpoint = f"{output.name}.checkpoint"
    check_distinct(input="/dev/stdin" if source == "-" else source, **output.paths, checkpoint=checkpoint)
    template = TextTemplate(options["template"], options["column"])
    with open_unpacked(source) as file, output.scratch_file() as rows_file:
        is_parquet = stated_format(file, source, options["input_format"]) == "parquet"
        rows = Spool[InputRow](rows_file)
        reading = (options["input_format"], options["encoding"], options["sheet"])
        for row in read_open_rows(file, source, template, *reading):
            rows.append(row)
            writer.observe(row.fields)
        with connect(settings) as (client, status):
            identity = [_identify(client), options["dimensions"]]
            with open_store(checkpoint, identity, options["truncate"]) as store:
                run = _EmbeddingRun(client, store, rows, options["dimensions"], options["truncate"])
                try:
                    run.embed_all(status)
                except HFClientError as error:
                    if isinstance(error, UsageError) or os.environ.get("HFCLIENT_DEBUG"):
                        raise
                    way_on = " Run the same command again to go on." if checkpoint else ""
                    message = f"{format_error(error)} Stopped, with no output yet.{way_on}"
                    raise CommandError(message, exit_code_for(error)) from None
                target = output.choose_target(run.embedded, run.failed, writer.count_outcomes)
                writer.write(target, run.results(), file if is_parquet else None)
    note(f"{run.summary(status.elapsed)} {output.describe_written(target)}")
    if run.first_failure:
        raise CommandError(f"The first failure is on {run.first_failure}", FAILED)
    if checkpoint and not options["checkpoint"]:
        os.remove(checkpoint)  # it is as large as the output, and holds nothing more


class _EmbeddingRun:
    """Asks for the vectors that the store lacks. A row that is empty or too long fails alone."""

    def __init__(
        self,
        client: Client,
        store: VectorStore,
        rows: Spool[InputRow],
        dimensions: int | None,
        truncate: bool,
    ) -> None:
        self._client, self._store, self._rows = client, store, rows
        self._dimensions, self._truncate = dimensions, truncate
        advice = (
            "The server does not truncate it, so split it" if truncate else "Split it, or pass --truncate"
        )
        self._too_long = f"ContextOverflow: The row's text is too long for the model. {advice}."
        self._tokens = 0
        self._answered_by: str | None = None
        self._probes = store.probes()
        """Sent along once the source is in doubt: on resuming, or when another server answers."""
        self.embedded = self.failed = 0
        self.first_failure: str | None = None

    def embed_all(self, status: StatusLine) -> None:
        for group in _groups(self._rows):
            texts = dict.fromkeys(str(row.messages) for row in group if row.messages)
            if missing := [text for text in texts if self._store.get(text) is None]:
                self._embed(missing)
            for row in group:
                if error := self._result(row).error:
                    self.failed += 1
                    self.first_failure = self.first_failure or f"{row.place}: {error}"
                else:
                    self.embedded += 1
            status.draw(self.summary(status.elapsed))
            status.log(self.summary(status.elapsed))

    def results(self) -> Iterator[RowVector]:
        return map(self._result, self._rows)

    def summary(self, seconds: float) -> str:
        rows = f"{self.embedded:,} of {pluralize(len(self._rows), 'row')} embedded, {self.failed:,} failed"
        return f"{rows}; {pluralize(self._tokens, 'token')} in {seconds:.1f} s."

    def _embed(self, texts: list[str]) -> None:
        try:
            embeddings = self._client.embed(
                [*texts, *self._probes], dimensions=self._dimensions, truncate=self._truncate
            )
        except ContextOverflow:
            if half := len(texts) // 2:  # a server does not say which text it means
                self._embed(texts[:half])
                self._embed(texts[half:])
            return
        answered_by, vectors = embeddings.meta.answered_by, embeddings.vectors
        if self._answered_by not in (None, answered_by) and not self._probes:
            self._probes = self._store.probes()
            self._embed(texts)
            return
        self._answered_by = answered_by
        for text, vector in zip(self._probes, vectors[len(texts) :], strict=True):
            self._store.check_probe(text, vector, answered_by)
        self._store.add(texts, vectors[: len(texts)])
        self._tokens += embeddings.usage.prompt_tokens if embeddings.usage else 0

    def _result(self, row: InputRow) -> RowVector:
        if not row.messages:
            return RowVector(row.fields, None, _EMPTY)
        vector = self._store.get(str(row.messages))
        return RowVector(row.fields, vector, self._too_long if vector is None else None)


def _groups(rows: Iterable[InputRow]) -> Iterator[list[InputRow]]:
    group: list[InputRow] = []
    characters = 0
    for row in rows:
        if len(group) == _CALL_ROWS or (group and characters + len(row.messages) > _CALL_CHARACTERS):
            yield group
            group, characters = [], 0
        group.append(row)
        characters += len(row.messages)
    yield group


def _identify(client: Client) -> list[object]:
    """Where the model runs counts too, since a server of one model may answer to any name."""
    handle = get_handle(client)
    info = handle.info
    if info.model and info.local_options:
        return [local_model(info.model), info.local_options.quantize]
    return [info.name, info.model or run_sync(handle.identify()).model]
