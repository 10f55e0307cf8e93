"""Rows with their answers, as the lines of JSON Lines, CSV or TSV."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hfclient.batch.cells import dump_json, to_text
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.terminal import note

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")
# Opened with another separator, a file's quotes no longer hold a cell together. A new cell then begins after
# that separator, and after each line break.
_BREAKS = r"\n\r\v\f\x85\u2028\u2029"
_INNER_FORMULA = re.compile(
    rf"""([,;|\t{_BREAKS}])(
        ["\x20\xa0\ufeff]*+ (?=[=\uff1d])
        | "*+ (?=[@\uff20])
        | "*+ (?=[-+\uff0d\uff0b])
          # Not a number,
          (?! . [0-9]++ (?:[.,][0-9]++)?+ (?:[eE][-+]?[0-9]++)?+ (?:[,;\t\]}}{_BREAKS}]|\Z) )
          # nor a rule in Markdown,
          (?! [-+:\x20]++ (?:[|{_BREAKS}]|\Z) )
          # nor a list's item that calls no function or program.
          (?! (?<=[{_BREAKS}]) .\x20++ (?:\*\*)? (?=[^\W\d])
              (?: (?!\w\(|\("|!\w) [^|{_BREAKS}] )++ (?:[{_BREAKS}]|\Z) )
    )""",
    re.VERBOSE,
)


class RowResult(NamedTuple):
    """The fields that the output adds to a row."""

    text: str | None
    parsed: Any
    error: str | None
    extras: dict[str, Any]
    """Fields that only some rows have, such as the `finish_reason` of one that was cut."""


def format_rows(
    rows: Iterable[tuple[dict[str, Any], RowResult]],
    name: str,
    columns: Collection[str],
    extras: Collection[str],
    answer_format: AnswerFormat,
) -> Iterator[str]:
    """The lines of the format that the suffix of `name` asks for. `columns` are the input's."""
    delimiter = _DELIMITERS.get(Path(name).suffix.lower())
    keys = answer_format.property_names() if delimiter and answer_format.schema is not None else []
    has_parsed_column = not delimiter or (answer_format.schema is not None and not keys)
    parsed_columns = [f"parsed.{key}" if key in ("text", "error") else key for key in keys]
    output_columns = [*(["parsed"] if has_parsed_column else parsed_columns), "text", "error"]
    names = rename_clashes(columns, output_columns, "input")
    # These come last and give way, so that every other column has one name and place in all runs.
    extra_names = rename_clashes(extras, [*names.values(), *output_columns], "output")

    def json_line(fields: dict[str, Any], result: RowResult) -> str:
        row = {names[column]: value for column, value in fields.items()}
        row |= {"text": result.text, "parsed": result.parsed, "error": result.error}
        return dump_json(row | {extra_names[key]: value for key, value in result.extras.items()}) + "\n"

    def cells(fields: dict[str, Any], result: RowResult) -> list[Any]:
        answer = result.parsed if isinstance(result.parsed, dict) else {}
        parsed = [result.parsed] if has_parsed_column else map(answer.get, keys)
        return [*map(fields.get, names), *parsed, result.text, result.error, *map(result.extras.get, extras)]

    if not delimiter:
        yield from itertools.starmap(json_line, rows)
        return
    yield "\ufeff"  # without a byte order mark, Excel misreads UTF-8
    header = [*names.values(), *output_columns, *extra_names.values()]
    for values in itertools.chain([header], itertools.starmap(cells, rows)):
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter).writerow(_escape_formulas(value, delimiter) for value in values)
        yield line.getvalue()


def count_outcomes(path: Path, name: str) -> tuple[int, int] | None:
    """The answered and the failed rows of an earlier output, or `None` if the file is something else."""
    delimiter = _DELIMITERS.get(Path(name).suffix.lower())
    csv.field_size_limit(2**31 - 1)
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file, delimiter=delimiter) if delimiter else map(json.loads, file)
            has_error = Counter(bool(row["error"]) for row in rows)
    except (OSError, ValueError, KeyError, TypeError, RecursionError, csv.Error):
        return None
    return has_error[False], has_error[True]


def _escape_formulas(value: Any, delimiter: str) -> str:
    """An apostrophe makes a spreadsheet show a formula as text."""
    text = to_text(value).replace("\0", "\ufffd")  # many CSV readers refuse or skip a NUL
    text = _INNER_FORMULA.sub(lambda match: match[0] if match[1] == delimiter else f"{match[0]}'", text)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def rename_clashes(columns: Collection[str], taken: Collection[str], side: str) -> dict[str, str]:
    names = {column: column for column in columns}
    for column in columns:
        if column in taken:
            name = column
            while name in taken or name in names.values():
                name = f"{side}_{name}"
            names[column] = name
            note(f'Two columns would be named "{column}", so the {side}\'s is kept as "{name}".')
    return names
