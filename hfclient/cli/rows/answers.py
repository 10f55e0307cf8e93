"""A right answer as a row gives it, for an example or a label."""

import ast
import contextlib
import json
from typing import Any

from hfclient.batch.cells import to_text
from hfclient.batch.template import normalize_name
from hfclient.cli.answer_format import AnswerFormat
from hfclient.cli.errors import CommandError
from hfclient.cli.text import load_json


def is_blank(cell: Any) -> bool:
    return not to_text(cell).strip()


def read_answer(cell: Any, column: str, answer_format: AnswerFormat, where: str) -> Any:
    """Where the answer is an object, this is one too. `where` names the row in errors."""
    names = answer_format.property_names()
    if isinstance(cell, str) and answer_format.schema is not None:
        cell = cell.strip()
        kind = "object" if names else answer_format.schema.get("type")
        if (kind, cell[:1]) in (("object", "{"), ("array", "[")):
            return _read_json(cell, f'{where}: "{column}"')
    if isinstance(cell, dict) or not names:
        return cell
    if (name := field_of(column, answer_format)) is None and len(names) > 1:
        problem = f'"{column}" is {to_text(cell)!r:.50}, and an answer has the fields {", ".join(names[:10])}'
        raise CommandError(
            f"{where}: {problem}. Write it as a JSON object, or name the column after a field."
        )
    name = name or names[0]
    return {name: read_field(cell, name, answer_format)}


def field_of(column: str, answer_format: AnswerFormat) -> str | None:
    """The field of the answer that the column is named after."""
    names = answer_format.property_names()
    alike = (name for name in names if normalize_name(name) == normalize_name(column))
    return column if column in names else next(alike, None)


def read_field(cell: Any, name: str, answer_format: AnswerFormat) -> Any:
    """A table's cells do not keep their types, so the schema tells the number 7 from the text "7"."""
    if is_blank(cell):
        return None
    if not isinstance(cell, str):
        is_number = isinstance(cell, int | float) and not isinstance(cell, bool)
        return to_text(cell) if is_number and answer_format.types_of(name) <= {"string", "null"} else cell
    cell = cell.strip()
    if "string" not in answer_format.types_of(name):
        with contextlib.suppress(CommandError):
            return _read_json(cell.lower() if cell.isalpha() else cell, name)  # a spreadsheet's TRUE
    return cell


def _read_json(text: str, where: str) -> Any:
    """An object or a list may also be in Python's spelling, which pandas writes to a CSV."""
    with contextlib.suppress(CommandError):
        return load_json(text, where)
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if text.startswith(("{", "[")):
            return json.loads(json.dumps(ast.literal_eval(text)))
    raise CommandError(f"{where} is not valid JSON: {text!r:.100}. Mend it, or clear it.")
