"""The rows of an input file, in any of the formats."""

import contextlib
import gzip
import io
import itertools
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import click

from hfclient.batch.template import SYSTEM_FIELDS, normalize_name
from hfclient.cli.errors import CommandError
from hfclient.cli.files import temporary_file
from hfclient.cli.rows.json_rows import read_json
from hfclient.cli.rows.parquet import read_parquet
from hfclient.cli.rows.tables import CsvTable
from hfclient.cli.rows.template import PromptTemplate
from hfclient.cli.rows.workbook import read_workbook
from hfclient.cli.terminal import note
from hfclient.cli.text import START_LENGTH, LineReader

FORMATS = ("jsonl", "json", "csv", "tsv", "text", "parquet", "xlsx")
_SUFFIXES = {f".{name}": name for name in FORMATS if name != "text"} | {".ndjson": "jsonl"}
_SIGNATURES = {b"PAR1\x15": "parquet", b"PK\x03\x04": "xlsx", b"PK\x05\x06": "xlsx"}
_GZIP = b"\x1f\x8b"
_LINE_FIELDS = ("prompt", "line", "text")
_SETTING_FIELDS = (*SYSTEM_FIELDS, "max_tokens", "temperature", "top_p", "response_format", "tools")
_JSON_START = re.compile(r'\s*((\[|(\[\s*)?\{)\s*"|\[\s*\[\s*(["\d{-]|null|true|false)|\[\s*\]\s*$)')


class InputRow(NamedTuple):
    """A row and its request. A row with no messages fails unsent, but keeps its index in the checkpoint."""

    place: str
    """As in "line 3"."""
    fields: dict[str, Any]
    messages: list[dict[str, Any]] | str
    """Or a prompt to continue."""
    settings: dict[str, Any]
    model: str | None


def input_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options that say how IN is read."""
    for option in (
        click.option("--encoding", metavar="NAME", help="That of IN.  [default: detected]"),
        click.option(
            "--sheet", metavar="NAME", help="That of a workbook.  [default: the one with the columns]"
        ),
        click.option("--input-format", type=click.Choice(FORMATS), help="[default: detected]"),
    ):
        function = option(function)
    return function


def source_name(path: str) -> str:
    return "Standard input" if path == "-" else path


def read_rows(
    path: str,
    template: PromptTemplate,
    input_format: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Iterator[InputRow]:
    with open_unpacked(path) as file:
        yield from read_open_rows(file, path, template, input_format, encoding, sheet)


def read_open_rows(
    file: IO[bytes],
    path: str,
    template: PromptTemplate,
    input_format: str | None,
    encoding: str | None,
    sheet: str | None,
) -> Iterator[InputRow]:
    name = source_name(path)
    input_format = stated_format(file, path, input_format)
    if sheet is not None and input_format != "xlsx":
        raise CommandError(f"{name} is not a workbook, so it has no sheets. Drop --sheet.")
    if input_format == "parquet":
        records = read_parquet(file, name, template)
    elif input_format == "xlsx":
        records = read_workbook(file, name, template, sheet)
    else:
        lines = LineReader(file, name, encoding, "Save it as UTF-8, or name its encoding with --encoding.")
        input_format, records = _read_text(lines, template, input_format)
    has_prompt, columns = False, dict[str, Any]()
    for place, fields in records:
        values = dict.fromkeys(_LINE_FIELDS, fields["prompt"]) if input_format == "text" else fields
        row = InputRow(place, fields, *template.render(values, f"{name}, {place}"))
        has_prompt = has_prompt or bool(row.messages)
        columns |= fields
        yield row
    if not has_prompt:
        raise CommandError(f"{name} has {'only empty prompts' if columns else 'no rows'}.")
    for column in columns:
        if normalize_name(column) in map(normalize_name, _SETTING_FIELDS) and not template.uses(column):
            note(f'{name}: "{column}" is only copied to the output. It is not sent to the model.')


def stated_format(file: IO[bytes], path: str, given: str | None = None) -> str | None:
    """The format that the file's signature gives, or else the user, or else its name."""
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    signed = (kind for signature, kind in _SIGNATURES.items() if _starts_with(file, signature))
    return next(signed, given or _SUFFIXES.get(suffix))


def _read_text(
    lines: LineReader, template: PromptTemplate, declared: str | None
) -> tuple[str, Iterator[tuple[str, dict[str, Any]]]]:
    """The format, and the place and fields of each row."""
    if not lines.start().strip("\x1a").strip() and not any(lines.nonblank()):
        raise CommandError(f"{lines.name} has no rows.")
    kind = declared or _detect_format(lines, template)
    if kind in ("json", "jsonl"):
        return kind, read_json(lines)
    if kind == "text":
        return kind, ((f"line {number}", {"prompt": line.strip()}) for number, line in lines.nonblank())
    hint = "" if declared else "If each line is a prompt, pass --input-format text."
    return kind, ((f"line {number}", fields) for number, fields in CsvTable(lines, template, hint))


@contextlib.contextmanager
def open_unpacked(path: str) -> Iterator[IO[bytes]]:
    """A seekable file. What comes from a pipe or from gzip is copied to a temporary one."""
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise CommandError(f"{path}: {error.strerror}.") from None
        if path == "-" or not file.seekable():
            pipe, file = file, stack.enter_context(temporary_file())
            while data := cast(io.BufferedReader, pipe).read1():  # read() would need a second Ctrl-D
                file.write(data)
        if _starts_with(file, _GZIP):
            packed, file = file, stack.enter_context(temporary_file())
            try:
                with gzip.GzipFile(fileobj=packed, mode="rb") as unpacked:
                    shutil.copyfileobj(unpacked, file)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                problem = f"{source_name(path)} is gzip that is cut or damaged ({error})"
                raise CommandError(f"{problem}. Copy or download it again.") from None
        file.seek(0)
        yield file


def _starts_with(file: IO[bytes], signature: bytes) -> bool:
    file.seek(0)
    start = file.read(len(signature))
    file.seek(0)
    return start == signature


def _detect_format(lines: LineReader, template: PromptTemplate) -> str:
    """A .txt file may be in any format: Excel gives that suffix to its tab-separated "Unicode Text"."""
    start = lines.start()
    first_line = start.partition("\n")[0].rstrip()
    # A prompt may begin with JSON. An array on one line may be cut, or longer than what is read here.
    is_open = len(first_line) > START_LENGTH // 2 or (start.startswith("[{") and "}]" not in first_line)
    if _JSON_START.match(start) and (is_open or first_line[-1] in "{}[],"):
        return "json"
    head = [line for _, line in itertools.islice(lines.nonblank(), 20)]
    if not template.matches(_LINE_FIELDS) or CsvTable(lines, template).has_header():
        return "csv"
    # A table that lacks the prompt's column must be refused, and not sent line by line.
    tab_counts = {line.strip().count("\t") for line in head}
    is_delimited = any(all(delimiter in line for line in head) for delimiter in ",;")
    name = r'"?\w[\w -]{0,40}"?' if is_delimited else r'"?\w+"?'  # in prose, a space follows a comma
    has_names = re.fullmatch(f"({name}[,;])+{name}", head[0].strip())
    return "csv" if len(head) > 1 and (has_names or (len(tab_counts) == 1 and tab_counts != {0})) else "text"
