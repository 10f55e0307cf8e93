"""`--examples FILE`: inputs with their answers, in the shapes that people keep them in."""

import contextlib
import re
from collections.abc import Iterator
from typing import IO, Any

from hfclient import UsageError
from hfclient.batch.cells import to_text
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.errors import CommandError, with_hint
from hfclient.cli.rows.answers import field_of, is_blank, read_answer, read_field
from hfclient.cli.rows.columns import NoHeader
from hfclient.cli.rows.example_columns import AnyColumns, ExampleColumns
from hfclient.cli.rows.json_rows import read_json_values
from hfclient.cli.rows.parquet import read_parquet
from hfclient.cli.rows.reader import open_unpacked, source_name, stated_format
from hfclient.cli.rows.tables import CsvTable
from hfclient.cli.rows.template import PromptTemplate
from hfclient.cli.rows.workbook import read_workbook
from hfclient.cli.terminal import note, pluralize
from hfclient.cli.text import LineReader
from hfclient.structured.instructions import text_of
from hfclient.types.request import ExampleInput


class Examples:
    """The pairs of a file, or none. `template` and `labels` are a batch's, whose columns it may have."""

    def __init__(
        self,
        path: str | None,
        answer_format: AnswerFormat,
        template: PromptTemplate | None = None,
        labels: str | None = None,
    ) -> None:
        self._name = source_name(path or "")
        self._format, self._template = answer_format, template
        self._columns = ExampleColumns(answer_format, template, labels)
        self._options = {option.casefold(): option for option in answer_format.options}
        self._places: list[str] = []
        self.pairs: list[tuple[ExampleInput, str]] = []
        if path is not None:
            self._read(path)

    @property
    def params(self) -> dict[str, Any]:
        """The keywords of a call."""
        return {"examples": self.pairs} if self.pairs else {}

    @contextlib.contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Adds the file's row to the error for an example that the client refuses."""
        try:
            yield
        except UsageError as error:
            if (index := getattr(error, "_example_index", None)) is None:
                raise
            raise CommandError(f"{self._name}, {self._places[index]}: {with_hint(error)}") from None

    def _read(self, path: str) -> None:
        with open_unpacked(path) as file:
            rows = self._read_rows(file, stated_format(file, path))
        unanswered = []
        for place, row in rows:
            if pair := self._read_pair(row, f"{self._name}, {place}"):
                self._places.append(place)
                self.pairs.append(pair)
            else:
                unanswered.append(place)
        if not self.pairs:
            raise CommandError(f"{self._name} has no {'row with an answer' if rows else 'rows'}.")
        if unanswered:
            skipped = pluralize(len(unanswered), "row")
            note(f"{self._name}: skipped {skipped} with no answer, the first on {unanswered[0]}.")

    def _read_rows(self, file: IO[bytes], kind: str | None) -> list[tuple[str, Any]]:
        if kind == "parquet":
            return list(read_parquet(file, self._name, AnyColumns()))
        lines = None if kind == "xlsx" else LineReader(file, self._name, None, "Save it as UTF-8.")
        if lines and not any(lines.nonblank()):
            return []
        if lines and (kind in ("json", "jsonl") or (not kind and lines.start().startswith(("[", "{")))):
            return list(read_json_values(lines))

        def read(wanted: AnyColumns) -> list[tuple[str, Any]]:
            if lines is None:
                return list(read_workbook(file, self._name, wanted, None, has_sheet_flag=False))
            return [(f"line {number}", fields) for number, fields in CsvTable(lines, wanted)]

        try:
            return read(self._columns)  # known names find the header under any title
        except NoHeader:
            rows = read(AnyColumns())
        return self._with_first_row(rows) if rows else rows

    def _with_first_row(self, rows: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """In a table of two columns, what was read as the header may be the first example."""
        if len(header := list(rows[0][1])) != 2:
            return rows
        first, second = header
        answers = {*self._options, *(to_text(fields.get(second)).strip().casefold() for _, fields in rows)}
        # A name is a few words, and not a sentence, a number, JSON or one of the answers.
        are_names = all(re.fullmatch(r"[^\W\d][\w.-]*( [\w()]+){0,2}", name) for name in header)
        if second.casefold() not in answers:
            if self._columns.knows(header):
                return rows
            if are_names:
                note(f'{self._name}: read "{first}" as the input, and "{second}" as the answer.')
                return rows
        note(f"{self._name} has no header, so its columns are read as the input and the answer.")
        pairs = [(place, [fields.get(first), fields.get(second)]) for place, fields in rows]
        return [("the first row", header), *pairs]

    def _read_pair(self, row: Any, where: str) -> tuple[ExampleInput, str] | None:
        if isinstance(row, dict) and len(self._columns.candidates(row)) == 1:
            row = _exchange(row.get("messages")) or row
        if isinstance(row, list) and len(row) == 2:
            row = {"input": row[0], "answer": row[1]}
        if not isinstance(row, dict):
            raise CommandError(
                f'{where}: an example is {{"input": ..., "answer": ...}}, or a list of the two.'
            )
        source, columns = self._columns.choose(row, where)
        if all(is_blank(row[column]) for column in columns):
            return None
        return self._prompt(row, source, where), self._answer(row, columns, where)

    def _prompt(self, row: dict[str, Any], source: str | None, where: str) -> ExampleInput:
        """As the batch would word it, so that the examples look like its rows."""
        if source is not None:
            if self._template and (names := self._template.pictures.names):
                raise CommandError(f'{where}: an example needs the columns of a row, such as "{names[0]}".')
            if isinstance(row[source], dict | list):
                raise CommandError(f'{where}: "{source}" is the input, so it must be text.')
            row = {(self._template and self._template.only_column) or "prompt": row[source]}
        template = self._template if self._template and self._template.matches(row) else PromptTemplate(None)
        messages = template.render(row, where).source
        turns = [turn for turn in messages if isinstance(turn, dict) and turn["role"] != "system"]
        if not messages:
            raise CommandError(f"{where}: there is an answer, and no input. Fill it in, or remove the row.")
        if len(turns) == 1 and template.pictures.are_given:  # those for all rows are shown only once
            own, text = template.pictures.own(row, where), text_of(turns[0])
            return (*own, text) if own and text else tuple(own) or text
        if len(turns) != 1 or not isinstance(turns[0].get("content"), str):
            raise CommandError(f"{where}: an example's input must be one message of text.")
        return str(turns[0]["content"])

    def _answer(self, row: dict[str, Any], columns: list[str], where: str) -> str:
        if len(columns) == 1:
            answer = read_answer(row[columns[0]], columns[0], self._format, where)
        else:
            names = {field_of(column, self._format) or column: column for column in columns}
            answer = {name: read_field(row[column], name, self._format) for name, column in names.items()}
            # An empty cell is a null or, where the field takes none, a key that is left out.
            nullable = {name for name in names if "null" in self._format.types_of(name)}
            answer = {name: value for name, value in answer.items() if value is not None or name in nullable}
        text = to_text(answer)
        return text if text in self._format.options else self._options.get(text.strip().casefold(), text)


def _exchange(messages: Any) -> list[Any] | None:
    """The question and the answer in a row of OpenAI's fine-tuning file."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return None
    turns = [message for message in messages if message.get("role") != "system"]
    is_exchange = [turn.get("role") for turn in turns] == ["user", "assistant"]
    return [turn.get("content") for turn in turns] if is_exchange else None
