"""`Quoted[T]`. It changes only a type's JSON schema: a call converts each passage before Pydantic sees it."""

from datetime import date, time
from decimal import Decimal
from typing import Annotated, Any, TypeAlias, TypeVar

from hfclient.types.json import Json

QUOTED = "x-quoted"
EXACT = "x-decimal"
"""Beside `QUOTED`: the number is a `Decimal`, so it must never pass through a float."""

_T = TypeVar("_T", bound=str | int | float | Decimal | date | time | None)


class QuoteMarker:
    """The annotation that `Quoted` adds. Users' pickles of generic models name this class."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Json:
        inner = core_schema
        while "schema" in inner:  # optional, or under a validator
            inner = inner["schema"]
        return {**handler(core_schema), QUOTED: True, **({EXACT: True} if inner["type"] == "decimal" else {})}

    def __repr__(self) -> str:
        return "Quoted"


Quoted: TypeAlias = Annotated[_T, QuoteMarker()]
"""A value that the model copies from the source, and that is then converted to `T`."""
