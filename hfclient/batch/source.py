"""A batch's input, as one conversation for each row. A row that has none comes as its `UsageError`."""

import dataclasses
import functools
import itertools
import json
import operator
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any

import pydantic

from hfclient.batch.cells import is_a, is_record, plain_value, without_progress_bar
from hfclient.batch.tables import (
    SLICE_ROWS,
    Columns,
    StoredPicture,
    Table,
    open_column,
    open_table,
    refuse_chunk,
)
from hfclient.batch.template import RowTemplate, find_column
from hfclient.errors import UsageError
from hfclient.limits import abridge
from hfclient.types.images import Image, headers, is_pillow_image

END = object()
_FILL_IN = "Fill it in, or leave the row out."


class BatchSource:
    """The conversations, read on the caller's own thread or task, which a database cursor may need."""

    def __init__(self, given: Any, template: object, *, may_await: bool) -> None:
        self._template = check_template(template)
        self._rows: Iterator[object] | AsyncIterator[object]
        self._prompts: _RowPrompts | None = None
        self.rereadable: Iterable[object] = ()
        """A second pass over the conversations, if that costs nothing."""
        column = open_column(given)
        if (table := open_table(without_progress_bar(given))) is not None:
            self._open(table, functools.partial(self._table_rows, table, self._choose_columns(table)))
        elif column is not None and template is not None:
            self._open(column, lambda: map(_RowPrompts(self._template).of_item, _values(column)))
        elif column is not None and is_a(given, "pyarrow", "Array", "ChunkedArray"):  # they yield wrappers
            self._open(column, lambda: _values(column))
        else:
            self._open_iterable(given, may_await)
        self._awaits = may_await and isinstance(self._rows, AsyncIterator)

    async def read(self) -> object:
        row = await anext(self._rows, END) if self._awaits else next(self._rows, END)  # type: ignore[arg-type]
        return row if row is END or self._prompts is None else self._prompts.of_item(row)

    def _open(self, table: Table, read: Callable[[], Iterator[object]]) -> None:
        self._rows, self.total = read(), table.length or None
        if table.length is not None:
            self.rereadable = read()

    def _open_iterable(self, given: Any, may_await: bool) -> None:
        is_dataset = is_a(given, "datasets", "Dataset", "IterableDataset")
        if is_a(given, "datasets", "IterableDataset"):
            given = given.with_format(None)
        if may_await and isinstance(given, AsyncIterable):
            self._rows = aiter(given)
        elif isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
            self._rows = iter(given)
        else:
            raise UsageError(
                "batch() takes a table, or a list or other iterable of conversations, each a string or a "
                f"list of messages, and not one {type(given).__name__}."
            )
        try:
            self.total = operator.length_hint(given) or None
        except OverflowError:
            self.total = None
        if _is_collection(given):
            self.rereadable = given
        if self._template.text or is_dataset:
            make = functools.partial(_RowPrompts, self._template, self._has_columns(given))
            self._prompts = make()
            self.rereadable = map(make().of_item, self.rereadable)

    def _has_columns(self, rows: Any) -> bool:
        """Whether some row is known to have them. Refuses a list whose first rows all lack one."""
        if not _is_collection(rows):
            return False
        first = None
        for fields in filter(
            None, (_as_fields(row, self._template) for row in itertools.islice(rows, SLICE_ROWS))
        ):
            if self._template.matches(fields):
                return True
            first = first or fields
        if first:
            raise _missing_column(self._template, first, "The first row")
        return False

    def _choose_columns(self, table: Table) -> list[int]:
        if not self._template.matches(table.names):
            raise _missing_column(self._template, table.names, "The table")
        found = (find_column(table.names, name) for name in self._template.read_names)
        names = [name for name in dict.fromkeys(found) if name is not None]
        for name in names:
            if table.names.count(name) > 1:
                problem = f'The table has two columns named "{name}".'
                raise UsageError(problem, code="ambiguous_column", hint="Rename one.")
        return list(map(table.names.index, names))

    def _table_rows(self, table: Table, positions: list[int]) -> Iterator[object]:
        names = [table.names[at] for at in positions]
        prompts = _RowPrompts(self._template)
        prompts.picture_columns |= table.picture_columns
        for columns in _slices(table, positions):
            for name, cells in zip(names, columns, strict=True):
                if any(map(_picture_sources, cells)):
                    prompts.picture_columns.add(name)
            for row in zip(*columns, strict=True):
                yield prompts.of_fields(dict(zip(names, row, strict=True)), drop_nulls=True)


class _RowPrompts:
    """Makes the conversations of one pass over the rows."""

    def __init__(self, template: RowTemplate, has_columns: bool = False) -> None:
        self._template = template
        self._has_columns = has_columns
        self.picture_columns: set[str] = set()

    def of_item(self, row: object) -> object:
        """Of a dict or the like, or of a lone value for a template that names one column."""
        names = self._template.names
        if (fields := _as_fields(row, self._template)) is None:
            is_sequence = isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0
            if len(names) > 1 or (is_sequence and not _picture_sources(row)):
                problem = f"template= needs a dict with {', '.join(names)}, and the row is {abridge(row)}."
                return UsageError(problem, code="invalid_row", hint="Pass a table, or a dict for each row.")
            return self.of_fields({names[0]: row}, drop_nulls=False)
        if not self._template.matches(fields):
            if not self._has_columns:  # a misspelt name, most likely, which every row would lack
                raise _missing_column(self._template, fields, "The first row")
            return _missing_column(self._template, fields, "The row")
        self._has_columns = True
        return self.of_fields(fields, drop_nulls=False)

    def of_fields(self, fields: dict[str, Any], *, drop_nulls: bool) -> object:
        try:
            return self._conversation(fields, drop_nulls)
        except UsageError as error:
            return error
        except RecursionError:
            return UsageError("A cell is nested too deeply.", code="invalid_cell", hint="Flatten it.")

    def _conversation(self, fields: dict[str, Any], drop_nulls: bool) -> list[dict[str, Any]]:
        values: dict[str, Any] = {}
        pictures: list[Image] = []
        for name in dict.fromkeys(find_column(fields, name) for name in self._template.read_names):
            if name is None:
                continue
            if self._template.text and (sources := _picture_sources(fields[name])):
                self.picture_columns.add(name)
                pictures += map(_open_picture, sources)
                values[name] = None
            else:
                opaque = functools.partial(self._opaque, name)
                values[name] = plain_value(fields[name], opaque, drop_nulls=drop_nulls)
        # A model that is asked about a picture, and shown none, makes one up.
        if not pictures and (lacking := self.picture_columns.intersection(values)):
            problem = f'The row has no picture in "{min(lacking)}", so it was not sent.'
            raise UsageError(problem, code="empty_row", hint=_FILL_IN)
        messages = self._template.conversation(values, pictures, _load_messages, is_shown=bool(pictures))
        if not messages:
            problem = "The row's prompt is empty, so it was not sent."
            raise UsageError(problem, code="empty_row", hint=_FILL_IN)
        return messages

    def _opaque(self, name: str, value: object) -> object:
        if isinstance(value, Image) and not self._template.text:  # a part of the row's own messages
            return value
        kind = "bytes that are not UTF-8 text" if isinstance(value, bytes) else f"a {type(value).__name__}"
        hint = "Convert it to a string. A picture needs a column of its own, which template= names."
        raise UsageError(f'"{name}" holds {kind}.', code="invalid_cell", hint=hint)


def check_template(source: object) -> RowTemplate:
    hint = 'Put a column\'s name in single braces, as in "Rate: {text}".'
    if not isinstance(source, str | None):
        problem = f"template must be a string, not {type(source).__name__}."
        raise UsageError(problem, code="invalid_template", hint=hint)
    template = RowTemplate(source)
    if not template.names:
        raise UsageError("template= names no column.", code="invalid_template", hint=hint)
    return template


def _missing_column(template: RowTemplate, columns: Collection[str], subject: str) -> UsageError:
    problem, hint = template.explain_mismatch(columns, "column")
    return UsageError(f"{subject} has {problem}", code="missing_column", hint=hint)


def _slices(table: Table, positions: list[int]) -> Iterator[Columns]:
    done = 0
    try:
        for columns in table.read(positions):
            yield columns
            done += len(columns[0])
    except (OverflowError, ValueError) as error:
        raise UsageError(
            f"One of the table's rows {done} to {done + SLICE_ROWS - 1} cannot be read: {error}.",
            code="invalid_cell",
            hint="If it holds a date past the year 9999, convert that column to strings.",
        ) from error


def _values(column: Table) -> Iterator[object]:
    return (cell for (cells,) in _slices(column, [0]) for cell in cells)


def _as_fields(row: Any, template: RowTemplate) -> dict[str, Any] | None:
    """A dict, a record or a database's row, by name."""
    refuse_chunk(row)
    if hasattr(row, "_asdict"):
        row = row._asdict()
    elif isinstance(row, pydantic.BaseModel):
        row = dict(row)
    elif dataclasses.is_dataclass(row):
        row = {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    elif is_a(row, "numpy", "void") and row.dtype.names:
        row = {name: row[name] for name in row.dtype.names}
    elif not hasattr(row, "keys") and is_record(row):
        names = [
            name for name in (*vars(row), *template.read_names) if hasattr(row, name) and name[:1] != "_"
        ]
        row = {name: getattr(row, name) for name in names}
    if not hasattr(row, "keys") or _picture_sources(row):
        return None
    return {str(key): row[key] for key in list(row.keys())}  # iterating a `sqlite3.Row` gives its values


def _picture_sources(cell: Any) -> list[Any]:
    """Those of a cell that holds a picture, or a list of them."""
    is_list = isinstance(cell, list | tuple) or (is_a(cell, "numpy", "ndarray") and cell.dtype == object)
    sources = []
    for item in cell if is_list else [cell]:
        if isinstance(item, dict) and item.keys() == {"bytes", "path"}:  # as the Hub's Parquet stores one
            item = item["bytes"]
        is_file = isinstance(item, bytes) and headers.read_header(item) is not None
        if not (is_file or isinstance(item, Image | StoredPicture) or is_pillow_image(item)):
            return []
        sources.append(item)
    return sources


def _open_picture(source: Any) -> Image:
    if isinstance(source, Image):
        return source
    return Image(source.open() if isinstance(source, StoredPicture) else source)


def _load_messages(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        problem = f'"messages" is not valid JSON ({error}).'
        raise UsageError(problem, code="invalid_cell", hint="Store a list of messages there.") from None


def _is_collection(value: object) -> bool:
    """Not `isinstance(value, Collection)`, which is also true of a `tqdm` that wraps a generator."""
    declared = isinstance(value, Sequence) or Collection in type(value).__mro__
    return declared or (isinstance(value, Collection) and hasattr(value, "__array__"))
