"""Looking into JSON that has not been validated yet."""

from typing import Any

Json = dict[str, Any]


def objects_in(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def drop_nulls(fields: Json) -> None:
    for key in [key for key, value in fields.items() if value is None]:
        del fields[key]
