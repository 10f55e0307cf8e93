"""Rows with their vectors, as JSON Lines or Parquet."""

import importlib.util
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from hfclient.batch.cells import dump_json, to_text
from hfclient.cli.errors import CommandError, missing_extra
from hfclient.cli.rows.output import OutputFile
from hfclient.cli.rows.parquet import open_parquet
from hfclient.cli.rows.writer import count_outcomes, rename_clashes

_ADDED = ("embedding", "error")
_GROUP_ROWS = 1024


class RowVector(NamedTuple):
    """A row of the input, with its vector or its error."""

    fields: dict[str, Any]
    vector: list[float] | None
    error: str | None


class VectorWriter:
    """Notes the input's columns and types, and writes the format that the output's name asks for."""

    def __init__(self, output: OutputFile) -> None:
        suffix = Path(output.name).suffix.lower() if output.path else ""
        if suffix not in ("", ".jsonl", ".ndjson", ".parquet"):
            problem = f"{suffix} files are not written, since they cannot hold rows of vectors as they are"
            raise CommandError(f"{problem}. Name a .jsonl or .parquet file.")
        self._is_parquet = suffix == ".parquet"
        if self._is_parquet and importlib.util.find_spec("pyarrow") is None:
            raise missing_extra(output.name, "pyarrow")
        self._types: dict[str, set[str]] = {}

    def observe(self, fields: dict[str, Any]) -> None:
        for column, value in fields.items():
            types = self._types.setdefault(column, set())
            if value is not None:
                types.add(_type_of(value))

    def count_outcomes(self, path: Path) -> tuple[int, int] | None:
        """The embedded and the failed rows of an earlier output, or `None` if the file is something else."""
        if not self._is_parquet:
            return count_outcomes(path, "")
        import pyarrow.parquet  # type: ignore[import-untyped]

        try:
            errors = pyarrow.parquet.read_table(path, columns=["error"]).column(0)
        except (pyarrow.ArrowException, OSError):
            return None
        return errors.null_count, len(errors) - errors.null_count

    def write(self, output: OutputFile, rows: Iterable[RowVector], parquet_input: IO[bytes] | None) -> None:
        """From Parquet to Parquet, the columns are copied with their own types."""
        names = rename_clashes(self._types, _ADDED, "input")
        if not self._is_parquet:
            output.write(_json_line(row, names) for row in rows)
            return
        import pyarrow.parquet

        tables = self._tables(iter(rows), list(names.values()), parquet_input)
        first = next(tables)
        with output.replacing() as file, pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)

    def _tables(self, rows: Iterator[RowVector], names: list[str], source: IO[bytes] | None) -> Iterator[Any]:
        import pyarrow

        originals = None if source is None else open_parquet(source).iter_batches(_GROUP_ROWS)
        while True:
            original = None if originals is None else next(originals, None)
            group = list(itertools.islice(rows, _GROUP_ROWS if original is None else original.num_rows))
            if not group:
                return
            arrays = (
                [self._array(name, group) for name in self._types] if original is None else original.columns
            )
            vectors = pyarrow.array([row.vector for row in group], pyarrow.list_(pyarrow.float32()))
            errors = pyarrow.array([_utf8(row.error) for row in group], pyarrow.string())
            # The metadata tells pandas its index and datasets its features, by the columns' names.
            keeps_metadata = original is not None and original.schema.names == names
            metadata = original.schema.metadata if original is not None and keeps_metadata else None
            yield pyarrow.table([*arrays, vectors, errors], [*map(_utf8, names), *_ADDED], metadata=metadata)

    def _array(self, column: str, group: list[RowVector]) -> Any:
        """A column of mixed types, or of lists or objects, holds their text."""
        import pyarrow

        types, values = self._types[column], [row.fields.get(column) for row in group]
        for kind, holds in (("bool", {"bool"}), ("int64", {"int", "long"}), ("double", {"int", "float"})):
            if types and types <= holds:
                return pyarrow.array(values, kind)
        return pyarrow.array([None if value is None else _utf8(to_text(value)) for value in values], "string")


def _type_of(value: Any) -> str:
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and abs(value) < 2**63:
        return "int" if abs(value) <= 2**53 else "long"  # which a float would round
    return "float" if isinstance(value, float) else "text"


def _utf8(text: str | None) -> str | None:
    return text and text.encode(errors="backslashreplace").decode()  # JSON may hold lone surrogates


def _json_line(row: RowVector, names: dict[str, str]) -> str:
    """The vector goes through `json` whole, which is many times as fast as number by number."""
    fields = dump_json({names[column]: value for column, value in row.fields.items()})
    return f'{fields[:-1]}, "embedding": {json.dumps(row.vector)}, "error": {dump_json(row.error)}}}\n'
