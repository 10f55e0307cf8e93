"""The rows of an input file, in any of the formats."""

import contextlib
import io
import itertools
import pickle
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from hfclient.cli.errors import CommandError
from hfclient.cli.rows.tables import CsvTable
from hfclient.cli.rows.template import SYSTEM_FIELDS, PromptTemplate, normalize_name
from hfclient.cli.terminal import note
from hfclient.cli.text import LineReader, load_json

FORMATS = ("jsonl", "csv", "tsv", "text")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "tsv"}
_LINE_FIELDS = ("prompt", "line", "text")
_REQUEST_FIELDS = (*SYSTEM_FIELDS, "max_tokens", "temperature", "top_p", "response_format", "tools")
_JSON_START = re.compile(r'\s*((\[|(\[\s*)?\{)\s*"|\[\s*\[\s*(["\d-]|null|true|false))')


class InputRow(NamedTuple):
    """A row and its messages. A row with none fails unsent, but keeps its index in the checkpoint."""

    line: int
    fields: dict[str, Any]
    messages: list[dict[str, Any]]


class RowSpool(Collection[list[dict[str, Any]]]):
    """The conversations of a batch, kept with their rows in a temporary file to save memory."""

    def __init__(self, rows: Iterable[InputRow], file: IO[bytes]) -> None:
        self._file = file
        self._length = 0
        self.columns: dict[str, None] = {}
        for row in rows:
            pickle.dump(row, file)
            self.columns |= dict.fromkeys(row.fields)
            self._length += 1

    def rows(self) -> Iterator[InputRow]:
        """Each pass has its own offset, since the requests run ahead of the answers."""
        offset = 0
        for _ in range(self._length):
            self._file.seek(offset)
            row = pickle.load(self._file)
            offset = self._file.tell()
            yield row

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[dict[str, Any]]]:
        return (row.messages for row in self.rows())

    def __contains__(self, messages: object) -> bool:
        return any(messages == other for other in self)


def read_rows(
    name: str, template: PromptTemplate, input_format: str | None = None, encoding: str | None = None
) -> Iterator[InputRow]:
    with _open_seekable(name) as file:
        hint = "Save it as UTF-8, or name its encoding with --encoding."
        lines = LineReader(file, "Standard input" if name == "-" else name, encoding, hint)
        if not any(lines.nonblank()):
            raise CommandError(f"{lines.name} has no rows.")
        declared = input_format or _SUFFIXES.get(Path(name).suffix.lower())
        input_format = declared or _detect_format(lines, template)
        if input_format == "jsonl":
            records = _read_json_lines(lines)
        elif input_format == "text":
            records = ((number, {"prompt": line.strip()}) for number, line in lines.nonblank())
        else:
            hint = "" if declared else "If each line is a prompt, pass --input-format text."
            records = iter(CsvTable(lines, template, hint))
        has_prompt, columns = False, dict[str, Any]()
        for number, fields in records:
            values = dict.fromkeys(_LINE_FIELDS, fields["prompt"]) if input_format == "text" else fields
            messages = template.render(values, f"{lines.name}, line {number}")
            has_prompt = has_prompt or bool(messages)
            columns |= fields
            yield InputRow(number, fields, messages)
    if not has_prompt:
        raise CommandError(f"{lines.name} has {'only empty prompts' if columns else 'no rows'}.")
    for column in columns:
        if normalize_name(column) in map(normalize_name, _REQUEST_FIELDS) and not template.uses(column):
            note(f'{lines.name}: "{column}" is only copied to the output. It is not sent to the model.')


@contextlib.contextmanager
def _open_seekable(name: str) -> Iterator[IO[bytes]]:
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if name == "-" else stack.enter_context(open(name, "rb"))
        except OSError as error:
            raise CommandError(f"{name}: {error.strerror}.") from None
        if name == "-" or not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            while data := cast(io.BufferedReader, pipe).read1():  # read() would need a second Ctrl-D
                file.write(data)
            file.seek(0)
        yield file


def _detect_format(lines: LineReader, template: PromptTemplate) -> str:
    """A .txt file may be in any format: Excel gives that suffix to its tab-separated "Unicode Text"."""
    head = [line for _, line in itertools.islice(lines.nonblank(), 20)]
    if _JSON_START.match("".join(head[:3])) and head[0].rstrip()[-1] in "{}[],":
        return "jsonl"
    if not template.matches(_LINE_FIELDS) or CsvTable(lines, template).has_header():
        return "csv"
    # A table that lacks the prompt's column must be refused, and not sent line by line.
    tab_counts = {line.strip().count("\t") for line in head}
    is_delimited = any(all(delimiter in line for line in head) for delimiter in ",;")
    name = r'"?\w[\w -]{0,40}"?' if is_delimited else r'"?\w+"?'  # in prose, a space follows a comma
    has_names = re.fullmatch(f"({name}[,;])+{name}", head[0].strip())
    return "csv" if len(head) > 1 and (has_names or (len(tab_counts) == 1 and tab_counts != {0})) else "text"


def _read_json_lines(lines: LineReader) -> Iterator[tuple[int, dict[str, Any]]]:
    (number, first), *others = itertools.islice(lines.nonblank(), 2)
    hint = 'In pandas, use to_json(orient="records", lines=True).'
    if re.match(r"\s*(\[|\{\s*$)", first):
        jq = "`jq -c '.[]'` converts an array, and `jq -c .` objects that span lines."
        raise lines.error(number, f"this is not JSON Lines, with one whole object on each line. {jq} {hint}")
    if not others and _is_data_frame(load_json(first.rstrip(), lines.name, number)):
        raise lines.error(number, f"this is a whole table in one object, and not JSON Lines. {hint}")
    for number, line in lines.nonblank():
        value = load_json(line.rstrip(), lines.name, number)
        if not isinstance(value, dict | str):
            raise lines.error(number, 'a row must be an object, such as {"prompt": "Hi"}.')
        yield number, value if isinstance(value, dict) else {"prompt": value}


def _is_data_frame(value: Any) -> bool:
    """Whether pandas' `to_json()` wrote this, with the orient "split", "table", "columns" or "index"."""
    if not isinstance(value, dict) or not value:
        return False
    if isinstance(value.get("data"), list) and value.keys() - {"index", "data"} in ({"columns"}, {"schema"}):
        return True
    first = next(iter(value.values()))
    if not all(isinstance(part, dict) and part.keys() == first.keys() for part in value.values()):
        return False
    # A lone nested object may well be an ordinary row's field.
    return len(value) > 1 or "prompt" in map(normalize_name, value) or any(map(str.isdigit, [*value, *first]))
