"""Parquet, through pyarrow, a batch of rows at a time."""

import base64
from collections.abc import Iterator
from typing import IO, Any

from hfclient.batch.cells import arrow_values, plain_value
from hfclient.cli.errors import CommandError, missing_extra
from hfclient.cli.rows.columns import WantedColumns
from hfclient.cli.rows.tables import unique_names
from hfclient.cli.terminal import note

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 16  # without a buffer, pyarrow reads each column of a row group whole


def read_parquet(file: IO[bytes], name: str, wanted: WantedColumns) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        import pyarrow.parquet  # type: ignore[import-untyped]
    except ImportError:
        raise missing_extra(name, "pyarrow") from None
    number = 0
    try:
        table = open_parquet(file)
        names = unique_names(table.schema_arrow.names, name, wanted)
        if not wanted.matches(names):
            raise CommandError(f"{name} has {wanted.describe_mismatch(names, 'column')}")
        columns = [_ParquetColumn(name, column, wanted.uses(column, names)) for column in names]
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            for values in zip(*map(arrow_values, batch.columns), strict=True):
                number += 1
                cells = zip(columns, values, strict=True)
                yield f"row {number}", {column.name: column.convert(value, number) for column, value in cells}
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        where = f" after row {number}" if number else ""
        cause = str(error).strip().rstrip(".")[:300]
        raise CommandError(f"{name} cannot be read as Parquet{where}: {cause}. Is the file whole?") from None
    if number != table.metadata.num_rows:
        raise CommandError(f"{name} is damaged: it has {number:,} of its {table.metadata.num_rows:,} rows.")


def open_parquet(file: IO[bytes]) -> Any:
    import pyarrow.parquet

    return pyarrow.parquet.ParquetFile(
        file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )


class _ParquetColumn:
    """Turns one column's values into JSON."""

    def __init__(self, file: str, name: str, is_sent: bool) -> None:
        self.name, self._file = name, file
        self._is_sent = is_sent
        self._has_binary = False

    def convert(self, value: Any, row: int) -> Any:
        return plain_value(value, lambda data: self._binary(data, row), drop_nulls=self._is_sent)

    def _binary(self, value: bytes, row: int) -> str:
        problem = f'{self._file}, row {row}: "{self.name}" holds bytes that are not UTF-8 text'
        if self._is_sent:
            raise CommandError(f"{problem}. Store it as a string.")
        if not self._has_binary:
            self._has_binary = True
            note(f"{problem}. Such values are copied to the output as base64.")
        return base64.b64encode(value).decode()
