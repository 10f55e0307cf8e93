"""Rows with their answers, as JSON Lines, CSV or TSV, in a file that appears whole or not at all."""

import codecs
import contextlib
import csv
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from hfclient.cli.errors import CommandError
from hfclient.cli.options import AnswerFormat
from hfclient.cli.terminal import escape_controls, note
from hfclient.cli.text import dump_json, to_text

_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
# Where the decimal mark is a comma, Excel splits a line at semicolons, whatever the file's delimiter.
_FORMULA_AFTER_SEMICOLON = re.compile(r";(?=[=@]|[-+][^;]{0,200}[(|!])")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


class RowResult(NamedTuple):
    """The fields that the output adds to a row."""

    text: str | None
    parsed: Any
    error: str | None


class OutputFile:
    """The file that `-o` names. `path` is `None` for a pipe or a device, which cannot be replaced."""

    def __init__(self, name: str) -> None:
        self._is_stdout = name in ("-", "/dev/stdout")
        self.name = "standard output" if self._is_stdout else name
        if os.path.isdir(name) or name.endswith(("/", os.sep)) or not name:
            raise CommandError(f"-o {name} is a folder. Name a file, such as answers.jsonl.")
        if (suffix := Path(name).suffix.lower()) in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
            raise CommandError(f"{suffix} files are not written. Name a .jsonl, .csv or .tsv file.")
        if not self._is_stdout and os.path.exists(name) and not os.access(name, os.W_OK):
            raise CommandError(f"{name} is read-only. Name another output.")
        is_stream = self._is_stdout or (os.path.exists(name) and not os.path.isfile(name))
        self.path = None if is_stream else Path(os.path.realpath(name))

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """An unnamed file, which even a killed run cannot leave behind. It is published on success."""
        try:
            buffer = tempfile.TemporaryFile(dir=self.path and self.path.parent)  # noqa: SIM115
        except OSError as error:
            raise CommandError(f"{self.name} cannot be written in its folder: {error.strerror}.") from None
        with buffer:
            yield buffer
            buffer.seek(0)
            if self._is_stdout and sys.stdout.isatty():
                sys.stdout.writelines(escape_controls(line.decode()) for line in buffer)
            elif self._is_stdout:
                shutil.copyfileobj(buffer, sys.stdout.buffer)
            elif self.path is None:
                with open(self.name, "wb") as device:
                    shutil.copyfileobj(buffer, device)
            else:
                _replace_atomically(self.path, buffer)


def _replace_atomically(path: Path, data: IO[bytes]) -> None:
    partial = path.with_name(f".hfclient-{os.urandom(6).hex()}.part")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            shutil.copyfileobj(data, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def row_writer(
    file: IO[bytes], name: str, columns: Collection[str], answer_format: AnswerFormat
) -> Callable[[dict[str, Any], RowResult], object]:
    """A function that writes one row, in the format that the suffix of `name` asks for."""
    text = codecs.getwriter("utf-8")(file, "backslashreplace")  # lone surrogates come out as JSON escapes
    delimiter = {".csv": ",", ".tsv": "\t"}.get(Path(name).suffix.lower())
    keys = answer_format.property_names() if delimiter and answer_format.schema is not None else []
    has_parsed_column = not delimiter or (answer_format.schema is not None and not keys)
    parsed_columns = [f"parsed.{key}" if key in ("text", "error") else key for key in keys]
    output_columns = [*(["parsed"] if has_parsed_column else parsed_columns), "text", "error"]
    names = _rename_clashes(columns, output_columns)

    def write_json(fields: dict[str, Any], result: RowResult) -> None:
        row = {names[column]: value for column, value in fields.items()} | result._asdict()
        text.write(dump_json(row) + "\n")

    def write_cells(fields: dict[str, Any], result: RowResult) -> None:
        answer = result.parsed if isinstance(result.parsed, dict) else {}
        parsed = [result.parsed] if has_parsed_column else map(answer.get, keys)
        table.writerow(map(_escape_formula, [*map(fields.get, names), *parsed, result.text, result.error]))

    if not delimiter:
        return write_json
    text.write("\ufeff")  # without a byte order mark, Excel misreads UTF-8
    table = csv.writer(text, delimiter=delimiter)
    table.writerow(map(_escape_formula, [*names.values(), *output_columns]))
    return write_cells


def _escape_formula(value: Any) -> str:
    """A leading apostrophe makes a spreadsheet show a formula as text."""
    text = to_text(value).replace("\0", "\ufffd")  # many CSV readers refuse or skip a NUL
    text = _FORMULA_AFTER_SEMICOLON.sub(";'", text)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def _rename_clashes(columns: Collection[str], reserved: Collection[str]) -> dict[str, str]:
    """The output name of each input column. The answer's columns always keep their names."""
    names = {column: column for column in columns}
    for column in columns:
        if column in reserved:
            name = column
            while name in reserved or name in names.values():
                name = f"input_{name}"
            names[column] = name
            note(f'The answers need the name "{column}", so the input\'s "{column}" is kept as "{name}".')
    return names
