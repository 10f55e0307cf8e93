"""Parquet, through pyarrow, a batch of rows at a time."""

import base64
from collections.abc import Iterator
from typing import IO, Any

from hfclient.cli.errors import CommandError
from hfclient.cli.rows.columns import WantedColumns
from hfclient.cli.rows.tables import unique_names
from hfclient.cli.rows.values import missing_extra, plain_scalar
from hfclient.cli.terminal import note

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 16  # without a buffer, pyarrow reads each column of a row group whole


def read_parquet(file: IO[bytes], name: str, wanted: WantedColumns) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        import pyarrow  # type: ignore[import-untyped]
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError:
        raise missing_extra(name, "pyarrow") from None
    number = 0
    try:
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        names = unique_names(table.schema_arrow.names, name, wanted)
        if not wanted.matches(names):
            raise CommandError(f"{name} has {wanted.describe_mismatch(names, 'column')}")
        columns = [_ParquetColumn(name, column, wanted.uses(column, names)) for column in names]
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            # Widened directly, the float32 0.1 would be 0.10000000149011612.
            arrays = [a.cast("string").cast("double") if a.type == "float" else a for a in batch.columns]
            for values in zip(*(array.to_pylist() for array in arrays), strict=True):
                number += 1
                cells = zip(columns, values, strict=True)
                yield f"row {number}", {column.name: column.convert(value, number) for column, value in cells}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        where = f" after row {number}" if number else ""
        cause = str(error).strip().rstrip(".")[:300]
        raise CommandError(f"{name} cannot be read as Parquet{where}: {cause}. Is the file whole?") from None
    if number != table.metadata.num_rows:
        raise CommandError(f"{name} is damaged: it has {number:,} of its {table.metadata.num_rows:,} rows.")


class _ParquetColumn:
    """Turns one column's values into JSON."""

    def __init__(self, file: str, name: str, is_sent: bool) -> None:
        self.name, self._file = name, file
        self._is_sent = is_sent
        self._has_binary = False

    def convert(self, value: Any, row: int) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
            value = dict(value)
        if isinstance(value, dict):
            # A struct has every field that any row has, with null for those that this row lacks.
            given = [(key, item) for key, item in value.items() if item is not None or not self._is_sent]
            return {str(self.convert(key, row)): self.convert(item, row) for key, item in given}
        if isinstance(value, list):
            return [self.convert(item, row) for item in value]
        return self._text(value, row) if isinstance(value, bytes) else plain_scalar(value)

    def _text(self, value: bytes, row: int) -> str:
        """Older writers store strings as bare bytes."""
        try:
            return value.decode()
        except UnicodeDecodeError:
            problem = f'{self._file}, row {row}: "{self.name}" holds bytes that are not UTF-8 text'
        if self._is_sent:
            raise CommandError(f"{problem}. Store it as a string.")
        if not self._has_binary:
            self._has_binary = True
            note(f"{problem}. Such values are copied to the output as base64.")
        return base64.b64encode(value).decode()
