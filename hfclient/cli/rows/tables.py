"""CSV and TSV. Every cell stays text, so `007` and `1,50` come out as they went in.

The header is the first row that has the columns which the prompt needs, and it gives the delimiter.
`csv.Sniffer` would guess that from punctuation, which prompts are full of, and could cut rows.
"""

import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hfclient.batch.template import normalize_name
from hfclient.cli.errors import CommandError
from hfclient.cli.rows.columns import NoHeader, WantedColumns
from hfclient.cli.terminal import note, pluralize
from hfclient.cli.text import MAX_LINE_LENGTH, LineReader

MAX_HEADER_LINE = 50


class _CsvRow(NamedTuple):
    """A row that is not blank. `end` is the line after it, and `values` are its non-empty cells."""

    line: int
    end: int
    delimiter: str
    cells: list[str]
    values: list[str]


class CsvTable:
    """Iterates over the line and fields of each row. A line that could be a header or a row is an error."""

    def __init__(self, lines: LineReader, wanted: WantedColumns, hint: str = "") -> None:
        """`hint` ends the error for a missing column."""
        csv.field_size_limit(MAX_LINE_LENGTH)
        self._lines, self._wanted, self._hint = lines, wanted, hint
        self._text = list(itertools.islice(lines, 2 * MAX_HEADER_LINE))
        declared = re.fullmatch(r'(?i)"?sep=(.)"?\n', self._text[0])
        self._heads = {
            delimiter: list(self._parse(self._text, 2 if declared else 1, delimiter, skipinitialspace=True))
            for delimiter in (declared[1] if declared else ",;\t|")
        }
        rows = (row for head in self._heads.values() for row in head if row.line <= MAX_HEADER_LINE)
        self._candidates = sorted(rows, key=lambda row: (row.line, -len(row.cells)))

    def has_header(self) -> bool:
        """Whether a file of unknown format is a table with the prompt's columns."""
        header = self._find_header()
        if header and len(header.cells) > 1 and self._heads_table(header):
            starts_table = self._follows_blank(header) and not self._wanted.uses(header.cells[0])
            has_numbers = all(any(map(str.isdigit, row.values)) for row in self._below(header))
            if self._is_prose(header) and not (starts_table or has_numbers):
                raise self._lines.error(header.line, "this may be a header or a prompt. Pass --input-format.")
            return True
        if header is None or len(header.values) > 1:
            return False
        top = [row for row in self._candidates if row.line == self._candidates[0].line]
        return header in top or any(self._wanted.matches(row.cells) and len(row.values) == 1 for row in top)

    def __iter__(self) -> Iterator[tuple[int, dict[str, str]]]:
        file = self._lines.name
        if (header := self._find_header()) is None:
            rows = list(filter(self._heads_table, self._candidates)) or self._candidates
            columns = max((row.values for row in rows), key=len, default=[])
            mismatch = self._wanted.describe_mismatch(columns, "column")
            raise NoHeader(f"{file} has {mismatch} {self._hint}")
        if self._text[0].startswith("```") and header.line > 1:  # the closing one would pass for a row
            raise self._lines.error(1, "this is a code fence. Remove it, and the one at the end.")
        self._check_title(header)
        given = [" ".join(cell.split()) for cell in header.cells]
        names = unique_names(given, f"{file}, line {header.line}", self._wanted)
        width, below = len(given), self._below(header)
        has_trailing_delimiters = 2 * sum(len(row.cells) > width for row in below) > len(below) > 1
        named = max(position for position, name in enumerate(given, 1) if name)
        is_padded_alone = named == 1 and any(len(row.cells) == 1 for row in below)
        repeats = short_rows = first_short_row = 0
        for row in self._read_body(header):
            if self._repeats_header(row, header):
                repeats += 1
                continue
            # Under "review,", the rest of an unquoted "Loud, but good" would pass for a column with no name.
            spill = row.cells[named] if named < min(width, len(row.cells)) else ""
            if spill.strip() and (is_padded_alone or spill.startswith(" ")):
                problem = f'{spill.strip()[:40]!r} is past the last named column, "{given[named - 1]}"'
                hint = f"Quote cells that hold {header.delimiter!r}, or name that column"
                raise self._lines.error(row.line, f"{problem}. {hint}.")
            # An unquoted "Good, but late" shifts the later cells, and the one that overflows may be empty.
            shifted = not has_trailing_delimiters and any(cell.startswith(" ") for cell in row.cells[1:width])
            count = len(row.cells)
            is_long = count > width and (shifted or "".join(row.cells[width:]).strip())
            # Some programs omit a row's last empty cells, but a lone cell is more likely a note.
            is_short = any(given[count:])
            if is_long or (is_short and (count == 1 or not self._wanted.matches(names[:count]))):
                problem = f"the row has {pluralize(count, 'cell')}, and the header {width}"
                hint = f"Quote cells that hold {header.delimiter!r} or a line break, and remove any notes"
                raise self._lines.error(row.line, f"{problem}. {hint}.")
            if is_short:
                short_rows, first_short_row = short_rows + 1, first_short_row or row.line
            cells = itertools.zip_longest(names, given, row.cells[:width], fillvalue="")
            yield row.line, {name: cell for name, is_named, cell in cells if is_named or cell.strip()}
        if repeats:
            note(f"{file}: skipped {pluralize(repeats, 'repeat')} of the header.")
        if short_rows:
            note(
                f"{file}: read {pluralize(short_rows, 'short row')} as ending in empty cells, the first on "
                f"line {first_short_row}. If a cell there holds a line break, put it in quotes."
            )

    def _parse(self, text: Iterable[str], start: int, delimiter: str, **dialect: Any) -> Iterator[_CsvRow]:
        reader = csv.reader(itertools.islice(text, start - 1, None), delimiter=delimiter, **dialect)
        line = start
        try:
            for cells in reader:
                if values := [cell.strip() for cell in cells if cell.strip()]:
                    yield _CsvRow(line, start + reader.line_num, delimiter, cells, values)
                line = start + reader.line_num
        except csv.Error:
            problem = "a cell begins with a quote and does not end with one"
            hint = 'Put the whole cell in quotes, and double the quotes in it: "a ""good"" one"'
            raise self._lines.error(line, f"{problem}. {hint}.") from None

    def _below(self, header: _CsvRow) -> list[_CsvRow]:
        return [row for row in self._heads[header.delimiter] if row.line > header.line]

    def _heads_table(self, header: _CsvRow) -> bool:
        """Whether at least half of the rows below are as wide."""
        width, below = len(header.cells), self._below(header)
        return 2 * sum(len(row.values) <= width <= len(row.cells) for row in below) >= len(below) > 0

    def _is_spaced(self, row: _CsvRow) -> bool:
        """Whether a space follows the delimiters."""
        unquoted = re.sub('"[^"]*"', "x", self._text[row.line - 1])
        return unquoted.count(f"{row.delimiter} ") >= max(len(row.values) - 1, 1)

    def _is_prose(self, row: _CsvRow) -> bool:
        """Whether it may be a sentence with a comma or a semicolon, as "review, in short: bad"."""
        return row.delimiter in ",;" and self._is_spaced(row) and self._text[row.line - 1][0] != '"'

    def _follows_blank(self, row: _CsvRow) -> bool:
        return all(other.end != row.line for other in self._heads[row.delimiter])

    def _find_header(self) -> _CsvRow | None:
        """The first row with the prompt's columns, unless it is a title such as "Review, March"."""
        matches = [row for row in self._candidates if self._wanted.matches(row.cells)]
        if not matches:
            return None
        first = matches[0]
        is_table = len(first.values) > 1 and self._heads_table(first)
        for row in matches:
            is_numbered = row.cells[0].isdigit()  # as pandas' rows are
            is_lone_word = len(first.values) == len(row.cells) == 1
            if is_lone_word and self._is_title_over(first, row):
                return row
            if row.line == first.line or is_numbered or is_lone_word or not self._heads_table(row):
                continue
            is_next = not any(first.line < other.line < row.line for other in self._heads[row.delimiter])
            signs = is_next, self._follows_blank(row)
            # Under "review", the line "review,short" is likely a row, so it needs both signs of a header.
            may_be_row = len(first.values) == 1 and row.delimiter == "," and self._wanted.uses(row.cells[0])
            is_header = (all(signs) if may_be_row else any(signs)) and not self._is_prose(row)
            if is_header and (not is_table or self._is_prose(first)):
                return row
            if not is_table:
                hint = "If it is a row, put it in quotes. If not, remove the lines above it."
                raise self._lines.error(row.line, f"this may be the header, as may line {first.line}. {hint}")
        return first

    def _is_title_over(self, title: _CsvRow, word: _CsvRow) -> bool:
        """Whether a lone "review" under "Review" is the header. It needs two signs of one, or it is a row."""
        if word.line == title.line or word.delimiter != title.delimiter:
            return False
        above = [row for row in self._heads[title.delimiter] if title.line <= row.line < word.line]
        is_padded = all(len(row.cells) > len(row.values) for row in above)
        return sum([is_padded, len(above) == 1, self._follows_blank(word)]) >= 2

    def _check_title(self, header: _CsvRow) -> None:
        """The lines above the header are skipped, unless those just above it look like rows."""
        above = [row for row in self._heads[header.delimiter] if row.line < header.line]
        block = [header]
        for row in reversed(above):
            if row.end == block[-1].line and not row.cells[0].startswith("# "):
                block.append(row)
        # With one column, or a header that reads as prose, only their number tells rows from a title.
        longest_title = 3 if len(header.cells) == 1 else MAX_HEADER_LINE
        if self._is_prose(header) and self._wanted.uses(header.cells[0]):
            longest_title = 1
        wide = [row for row in block[1:] if len(row.values) >= len(header.values) > 1]
        # "Sales, March" is as wide as a header of two columns, but is spaced as prose.
        is_title = wide == above[:1] and all(map(self._is_spaced, wide)) and not self._is_spaced(header)
        if (wide and not is_title) or len(block) - 1 > longest_title:
            problem = "this looks like the header, but a line above it looks like a row"
            hint = "Remove the lines above the header, or leave a blank line between"
            raise self._lines.error(header.line, f"{problem}. {hint}.")
        if above:
            skipped = pluralize(len(above), "line")
            note(f"{self._lines.name}: skipped {skipped} above the header, on line {header.line}.")

    def _read_body(self, header: _CsvRow) -> Iterator[_CsvRow]:
        # A file of one column is often saved with its commas unquoted, so nothing splits its rows.
        delimiter, spaced = header.delimiter if len(header.cells) > 1 else "\0", self._is_spaced(header)
        parse = functools.partial(self._parse, self._lines, header.end, delimiter, skipinitialspace=spaced)
        if delimiter == "\t":
            # Spreadsheets quote a TSV's cells and databases do not, so two stray quotes could swallow rows.
            try:
                quoted_rows = sum(1 for _ in parse(strict=True))
            except CommandError:
                return parse(quoting=csv.QUOTE_NONE)
            is_whole = (len(row.cells) == len(header.cells) for row in parse(quoting=csv.QUOTE_NONE))
            if sum(itertools.takewhile(bool, is_whole)) > quoted_rows:
                return parse(quoting=csv.QUOTE_NONE)
        return parse(strict=True)

    def _repeats_header(self, row: _CsvRow, header: _CsvRow) -> bool:
        """Whether the row is the header of a file that was appended. A lone word may be a prompt."""
        if len(header.values) == 1:
            return len(header.cells) > 1 and [*map(str.strip, row.cells)] == [*map(str.strip, header.cells)]
        if len("".join(row.values)) > 2 * len("".join(header.values)) + 100:  # too long to be worth comparing
            return False
        expected, found = list(map(normalize_name, header.values)), list(map(normalize_name, row.values))
        if found != expected and sorted(found) == sorted(expected):
            problem = "the header comes again, with its columns in another order"
            raise self._lines.error(row.line, f"{problem}. Give both parts one order, or run them apart.")
        return found == expected


def unique_names(header: list[str], where: str, wanted: WantedColumns) -> list[str]:
    """Columns with no name, or the same one, are named after their place."""
    names: dict[str, None] = {}
    for position, given in enumerate(header, 1):
        if given in names and wanted.uses(given):
            raise CommandError(f'{where}: two columns are named "{given}". Rename one.')
        name = given
        while not name or name in names or (name != given and name in header):
            name = f"{name or 'column'}_{position}"
        if given and name != given:
            note(f'{where}: two columns are named "{given}". The later one is now "{name}".')
        names[name] = None
    return list(names)
