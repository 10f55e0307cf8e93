"""An xlsx workbook, through openpyxl's read-only mode, a row at a time."""

import contextlib
import decimal
import itertools
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

from hfclient.batch.cells import plain_scalar, to_text
from hfclient.cli.errors import CommandError, format_error, missing_extra
from hfclient.cli.rows.columns import NoHeader, WantedColumns
from hfclient.cli.rows.tables import MAX_HEADER_LINE, unique_names
from hfclient.cli.terminal import note, pluralize

_OTHER_ARCHIVES = {
    "content.xml": "an OpenDocument file (.ods). Save it as .xlsx or CSV",
    "xl/workbook.bin": "a binary workbook (.xlsb). Save it as .xlsx or CSV",
    "word/document.xml": "a Word document. Save it as plain text",
}
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-Fa-f])_")  # how Excel stores a carriage return
_DIGIT_FORMAT = re.compile(r"0[0 -]*0")  # as for a postcode: 00000, or 000-0000


def read_workbook(
    file: IO[bytes], name: str, wanted: WantedColumns, sheet_name: str | None, *, has_sheet_flag: bool = True
) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with contextlib.closing(_load(file, name)) as book:
            with zipfile.ZipFile(file) as archive:
                # XlsxWriter, which pandas uses, stores 0 for each formula, and sets this flag.
                has_stub_values = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
            sheets = [_Sheet(sheet, name, wanted, has_stub_values) for sheet in book.worksheets]
            yield from _choose_sheet(sheets, name, sheet_name, has_sheet_flag)
    except CommandError:
        raise
    except Exception as error:  # openpyxl has no class of its own for a damaged file
        cause = format_error(error).rstrip(".")[:300]
        raise CommandError(f"{name} cannot be read as a workbook ({cause}). Is the file whole?") from None


def _load(file: IO[bytes], name: str) -> Any:
    with zipfile.ZipFile(file) as archive:
        parts = archive.namelist()
    if "xl/workbook.xml" not in parts:
        kinds = (kind for part, kind in _OTHER_ARCHIVES.items() if part in parts)
        raise CommandError(f"{name} is {next(kinds, 'a zip archive, and not a workbook. Unpack it')}.")
    try:
        import openpyxl
    except ImportError:
        raise missing_extra(name, "openpyxl") from None
    warnings.filterwarnings("ignore", module="openpyxl")  # they are about what saving it again would lose
    return openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)


def _choose_sheet(sheets: list["_Sheet"], name: str, title: str | None, has_sheet_flag: bool) -> "_Sheet":
    def titles(some: list[_Sheet]) -> str:
        return ", ".join(f'"{sheet.title}"' for sheet in some)

    if title is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == title.strip().casefold():
                return sheet
        raise CommandError(f'{name} has no sheet "{title}". It has: {titles(sheets)}.')
    if not (filled := [sheet for sheet in sheets if sheet.head]):
        raise CommandError(f"{name} has no rows.")
    matching = [sheet for sheet in filled if sheet.matches and sheet.is_visible]
    if len(filled) == 1:
        return filled[0]
    if len(matching) != 1:
        problem = (
            f"The prompt's columns are in {titles(matching)}"
            if matching
            else "No visible one has the prompt's columns"
        )
        hint = "Name one with --sheet." if has_sheet_flag else "Save one as a file of its own."
        error = CommandError if matching else NoHeader
        raise error(f"{name} has the sheets {titles(filled)}. {problem}. {hint}")
    others = titles([sheet for sheet in filled if sheet is not matching[0]])
    hint = "For another, pass --sheet." if has_sheet_flag else ""
    note(f'{name}: read the sheet "{matching[0].title}", and not {others}. {hint}')
    return matching[0]


class _SheetRow(NamedTuple):
    """A row that is not blank. Columns count from 1, and empty cells are left out."""

    number: int
    values: dict[int, Any]
    errors: set[int]

    @property
    def texts(self) -> dict[int, str]:
        return {column: " ".join(to_text(value).split()) for column, value in self.values.items()}


class _Layout:
    """What the read-only mode does not tell: merged cells, hidden rows, and formulas with no value."""

    def __init__(self, source: IO[bytes], has_stub_values: bool) -> None:
        from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

        self.merges: defaultdict[int, list[tuple[int, int, int]]] = defaultdict(list)
        """By its top row, each range's left column, right column and bottom row."""
        self.uncalculated: defaultdict[int, list[int]] = defaultdict(list)
        self.hidden: set[int] = set()
        row = 0
        for _, element in ElementTree.iterparse(source):
            if element.tag.endswith("}row"):
                row, column = int(float(element.get("r", row + 1))), 0
                if element.get("hidden") in ("1", "true"):
                    self.hidden.add(row)
                for cell in element:
                    column = coordinate_to_tuple(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                    parts = {part.tag.rpartition("}")[2]: part.text or "" for part in cell}
                    value = parts.get("v")
                    is_missing = value is None or (not value and cell.get("t") != "str")
                    if "f" in parts and (is_missing or (has_stub_values and value == "0")):
                        self.uncalculated[row].append(column)
                element.clear()
            elif element.tag.endswith("}mergeCell"):
                left, top, right, bottom = (edge or 0 for edge in range_boundaries(element.attrib["ref"]))
                self.merges[top].append((left, right, bottom))


class _Sheet:
    """Iterates over the place and fields of each row under the header."""

    def __init__(self, sheet: Any, file: str, wanted: WantedColumns, has_stub_values: bool) -> None:
        sheet.reset_dimensions()  # some writers store wrong ones, and the rest would be left out
        self._sheet, self._wanted, self._has_stub_values = sheet, wanted, has_stub_values
        self.title: str = sheet.title
        self.is_visible = sheet.sheet_state == "visible"
        self._name = f'{file}, sheet "{self.title}"'
        self._noted: set[str] = set()
        self.head = list(itertools.islice((row for row in self._rows() if row.values), MAX_HEADER_LINE))
        self.matches = [row for row in self.head if wanted.matches(row.texts.values())]

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._sheet._get_source() as source:
            layout = _Layout(source, self._has_stub_values)
        header = self._find_header()
        titles = header.texts
        given = [titles.get(column, "") for column in range(1, max(titles) + 1)]
        names = dict(enumerate(unique_names(given, self._name, self._wanted), 1))
        sent = {column for column, title in titles.items() if self._wanted.uses(title, given)}
        header_end = max([header.number, *(bottom for *_, bottom in layout.merges.get(header.number, ()))])
        merged: dict[int, tuple[int, _SheetRow]] = {}  # by column, a range's bottom row and its top one
        for row in self._rows():
            if row.number <= header_end:
                continue
            self._clear_uncalculated(row, layout.uncalculated.get(row.number, []), sent)
            if not row.values:
                continue
            if len(titles) > 1 and row.texts == titles:
                self._note_once(row, "skipped a repeat of the header.")
                continue
            if len(titles) > 1 and sorted(row.texts.values()) == sorted(titles.values()):
                raise self._error(row, "the header comes again, in other columns. Give both parts one order.")
            for left, right, bottom in layout.merges.get(row.number, ()):
                covered = {column for column in titles if left <= column <= right}
                if len(covered) > 1 and covered & sent:
                    raise self._error(row, "a merged cell joins the prompt's column to another. Unmerge it.")
                merged[left] = bottom, row
            for column, (bottom, top) in merged.items():
                if row.number <= bottom and column in top.values:
                    row.values[column] = top.values[column]
            for column in sorted(row.errors & sent):
                raise self._error(
                    row, f'"{names[column]}" is the error {row.values[column]}. Mend or clear it.'
                )
            if row.number in layout.hidden:
                self._note_once(row, "hidden and filtered rows, like this one, are sent too.")
            fields = {}
            for column in sorted({*titles, *row.values}):
                name = names.get(column, f"column_{column}")
                while column not in names and name in given:
                    name += f"_{column}"
                fields[name] = row.values.get(column)
            yield f"row {row.number}", fields

    def _rows(self) -> Iterator[_SheetRow]:
        for number, cells in enumerate(self._sheet.iter_rows(), 1):
            filled = [cell for cell in cells if cell.value is not None and str(cell.value).strip()]
            errors = {cell.column for cell in filled if cell.data_type == "e"}
            yield _SheetRow(number, {cell.column: _shown_value(cell) for cell in filled}, errors)

    def _find_header(self) -> _SheetRow:
        """The first row with the prompt's columns, unless it is a title such as "Review"."""
        if not self.matches:
            widest = max((list(row.texts.values()) for row in self.head), key=len, default=[])
            raise NoHeader(f"{self._name} has {self._wanted.describe_mismatch(widest, 'column')}")
        header, *others = self.matches
        if others:
            other, width = others[0], len(header.values)
            follows_blank = all(row.number != other.number - 1 for row in self.head)
            begins_table = follows_blank or other.number == header.number + 1
            is_wider = all(
                len(row.values) < len(other.values) for row in self.head if row.number < other.number
            )
            is_next = self.head.index(other) == self.head.index(header) + 1
            if (is_wider and (begins_table or width == 1)) or (width == 1 and is_next and follows_blank):
                header = other
            elif begins_table and width == 1:
                problem = f"this may be the header, as may row {header.number}"
                raise self._error(other, f"{problem}. Remove the title, or rename the column.")
        above = [row for row in self.head if row.number < header.number]
        block = [header]
        for row in reversed(above):
            if row.number == block[-1].number - 1:
                block.append(row)
        # With one column, only their number tells rows from a title.
        is_wide = any(len(row.values) >= len(header.values) > 1 for row in block[1:])
        if is_wide or (len(header.values) == 1 and len(block) > 4):
            problem = "this looks like the header, but a row above it looks like data"
            raise self._error(
                header, f"{problem}. Remove the rows above the header, or leave a blank one between."
            )
        if above:
            skipped = pluralize(len(above), "row")
            note(f"{self._name}: skipped {skipped} above the header, in row {header.number}.")
        return header

    def _clear_uncalculated(self, row: _SheetRow, columns: list[int], sent: set[int]) -> None:
        problem = "a formula has no stored value"
        if sent.intersection(columns):
            raise self._error(
                row, f"{problem}. Open and save the file in a spreadsheet, or store it as text."
            )
        for column in columns:
            row.values.pop(column, None)
            self._note_once(row, f"{problem}. Such cells are empty in the output.")

    def _note_once(self, row: _SheetRow, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            note(f"{self._name}, row {row.number}: {message}")

    def _error(self, row: _SheetRow, message: str) -> CommandError:
        return CommandError(f"{self._name}, row {row.number}: {message}")


def _shown_value(cell: Any) -> Any:
    """A number format counts only where it changes the meaning: leading zeros, and percentages."""
    value = cell.value
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # Excel's precision, at which 0.1 + 0.2 is 0.3
        if value.is_integer() and abs(value) < 1e15:
            value = int(value)
    if type(value) not in (int, float):
        return plain_scalar(value)
    pattern = re.sub(r'["\\]', "", cell.number_format)
    if cell.number_format.endswith("0%"):
        return f"{decimal.Decimal(repr(value)).scaleb(2):f}%"
    if isinstance(value, int) and _DIGIT_FORMAT.fullmatch(pattern) and 0 <= value < 10 ** pattern.count("0"):
        return pattern.replace("0", "{}").format(*str(value).zfill(pattern.count("0")))
    return plain_scalar(value)
