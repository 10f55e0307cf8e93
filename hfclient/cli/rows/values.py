"""What the readers of Parquet and xlsx share. Typed values become what a text file would hold."""

import datetime
import decimal
import math
from typing import Any

from hfclient.cli.errors import CommandError
from hfclient.cli.text import ExactFloat


def missing_extra(name: str, package: str) -> CommandError:
    hint = 'In your clone of hfclient, run: pip install ".[tables]"'
    return CommandError(f'{name} needs {package}, of the extra "tables". {hint}')


def plain_scalar(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)  # pandas' gap is NaN
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, decimal.Decimal):
        return ExactFloat(f"{value:f}")
    if isinstance(value, datetime.datetime):  # Excel and pandas store a date as its midnight
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):  # pandas' subclass has another spelling
        return datetime.timedelta.__str__(value)
    return str(value)
