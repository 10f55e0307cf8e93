"""The tables of pandas, Polars, Arrow and datasets, each read a slice of some columns at a time.

Each is read through its own library, so that pandas and Polars need no pyarrow, and none is imported here.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hfclient.batch.cells import arrow_values, is_a
from hfclient.errors import UsageError

SLICE_ROWS = 128
Columns = list[list[Any]]


@dataclass(frozen=True)
class Table:
    """`read` takes the positions of some columns, and yields their values for one slice after another."""

    names: list[str]
    length: int | None
    """`None` for a stream, which is read only once."""
    read: Callable[[list[int]], Iterator[Columns]]
    picture_columns: frozenset[str] = field(default_factory=frozenset)
    """Those that the table declares as such."""


@dataclass(frozen=True)
class StoredPicture:
    """A cell of datasets' `Image` feature. It is opened with its row, so that a bad one fails alone."""

    value: Mapping[str, Any]
    feature: Any

    def open(self) -> Any:
        path = self.value.get("path") or ""
        if self.value.get("bytes") is not None:
            return self.value["bytes"]
        if os.path.isfile(path) or not self.feature.decode:
            return path
        try:
            return self.feature.decode_example(self.value)  # which reads from archives and the Hub too
        except (OSError, ValueError) as error:
            problem = f"The picture {path[:200]!r} cannot be read: {error}."
            raise UsageError(problem, code="invalid_image", hint="Check its path.") from None


def open_table(source: Any) -> Table | None:
    """`None` for what is not a table, and yields its rows or values when it is iterated."""
    if is_a(source, "pandas", "DataFrame"):
        return _pandas(source)
    if is_a(source, "polars", "DataFrame"):
        return Table(source.columns, source.height, lambda at: _read_polars(source, at))
    if is_a(source, "polars", "LazyFrame") and hasattr(source, "collect_batches"):
        return Table(source.collect_schema().names(), None, lambda at: _read_polars(source, at))
    if is_a(source, "pyarrow", "Table", "RecordBatch"):
        return Table(source.schema.names, source.num_rows, lambda at: _read_arrow([source], at))
    if is_a(source, "pyarrow", "RecordBatchReader"):
        return Table(source.schema.names, None, lambda at: _read_arrow(source, at))
    if is_a(source, "datasets", "Dataset", "IterableDataset"):
        return _dataset(source)
    _refuse_other_table(source)
    return None


def open_column(source: Any) -> Table | None:
    """A Series or an Arrow array, as a table of one column."""
    if is_a(source, "pandas", "Series"):
        return Table([""], len(source), lambda _: _read_pandas([source.array], len(source)))
    if is_a(source, "polars", "Series"):
        return open_table(source.to_frame())
    if is_a(source, "pyarrow", "Array", "ChunkedArray"):
        return open_table(sys.modules["pyarrow"].table({"": source}))
    return None


def refuse_chunk(row: object) -> None:
    """A chunked reader yields tables, and each would become one prompt."""
    kinds = ("DataFrame", "Table", "RecordBatch", "Dataset")
    if any(is_a(row, library, *kinds) for library in ("pandas", "polars", "pyarrow", "datasets")):
        raise UsageError(
            f"The input yields a whole {type(row).__name__} in place of each row.",
            code="unsupported_table",
            hint="Call batch() for each one, or pass a RecordBatchReader, a LazyFrame or the whole table.",
        )


def _refuse_other_table(source: Any) -> None:
    """Iterating one of these would give the names of its columns or splits."""
    if is_a(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        splits = list(map(str, source))
        problem = f"The dataset has splits: {', '.join(splits)}."
        hint = f'Pass one, as in dataset["{next(iter(splits), "train")}"].'
    elif is_a(source, "ray.data", "Dataset"):
        problem, hint = "batch() does not read a Ray Dataset.", "Use hfclient.map_dataset()."
    elif is_a(source, "polars", "LazyFrame"):
        problem, hint = "This Polars cannot stream a LazyFrame.", "Upgrade it, or pass frame.collect()."
    elif hasattr(type(source), "columns") and hasattr(type(source), "dtypes"):
        problem = f"batch() does not read a {type(source).__name__} of {type(source).__module__}."
        hint = "Convert it to a pandas, Polars or Arrow table."
    else:
        return
    raise UsageError(problem, code="unsupported_table", hint=hint)


def _starts(length: int) -> range:
    return range(0, length, SLICE_ROWS)


def _pandas(frame: Any) -> Table:
    """A named index counts as a column, as it does in a file."""
    frame = frame.copy(deep=False)  # the caller may add the answers' columns while the batch runs
    names = list(map(_column_name, frame.columns))
    width = len(names)
    levels = {
        _column_name(name): level
        for level, name in enumerate(frame.index.names)
        if name is not None and _column_name(name) not in names
    }
    names += levels

    def column(at: int) -> Any:
        return frame.iloc[:, at] if at < width else frame.index.get_level_values(levels[names[at]])

    return Table(names, len(frame), lambda at: _read_pandas([column(one).array for one in at], len(frame)))


def _column_name(label: object) -> str:
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _read_pandas(arrays: list[Any], length: int) -> Iterator[Columns]:
    """By column, since a row would bring ints and floats to one type."""
    for start in _starts(length):
        parts = [array[start : start + SLICE_ROWS] for array in arrays]
        yield [
            arrow_values(part.__arrow_array__()) if hasattr(part.dtype, "pyarrow_dtype") else list(part)
            for part in parts
        ]


def _read_polars(frame: Any, positions: list[int]) -> Iterator[Columns]:
    polars = sys.modules["polars"]
    chosen = frame.select([polars.nth(at) for at in positions])  # a name could pass for a pattern
    if isinstance(chosen, polars.LazyFrame):
        parts = chosen.collect_batches(chunk_size=SLICE_ROWS)
    else:
        parts = chosen.iter_slices(SLICE_ROWS)
    for part in parts:
        # By way of its digits, as in `arrow_values`.
        widened = polars.col(polars.Float32).cast(polars.String).cast(polars.Float64)
        yield [column.to_list() for column in part.with_columns(widened).get_columns()]


def _read_arrow(batches: Iterable[Any], positions: list[int]) -> Iterator[Columns]:
    for batch in batches:
        for start in _starts(batch.num_rows):
            yield [arrow_values(batch.column(at).slice(start, SLICE_ROWS)) for at in positions]


def _dataset(dataset: Any) -> Table | None:
    """Its stored values, whatever its format. Only rows tell the columns of a transform or a generator."""
    is_stream = is_a(dataset, "datasets", "IterableDataset")
    if dataset.features is None or (not is_stream and dataset.format["type"] == "custom"):
        return None
    names = list(dataset.features)

    def read(positions: list[int]) -> Iterator[Columns]:
        wanted = [names[at] for at in positions]
        for table in dataset.with_format("arrow").select_columns(wanted).iter(SLICE_ROWS):
            yield [
                [_decode(cell, dataset.features[name]) for cell in arrow_values(table.column(name))]
                for name in wanted
            ]

    pictures = frozenset(name for name in names if is_a(dataset.features[name], "datasets", "Image"))
    return Table(names, None if is_stream else len(dataset), read, pictures)


def _decode(value: Any, feature: Any) -> Any:
    """A class is stored as its number, with -1 for none."""
    if is_a(feature, "datasets", "ClassLabel") and isinstance(value, int):
        return feature.int2str(value) if value >= 0 else None
    if is_a(feature, "datasets", "Image") and isinstance(value, dict):
        return StoredPicture(value, feature)
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_decode(item, feature.feature) for item in value]
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: _decode(item, feature.get(key)) for key, item in value.items()}
    return value
