"""Tell the type of an argument that nothing marks as a string, from its schema."""

import ast
import json
import re
from collections.abc import Iterable

from hfclient.structured.grammar import ir
from hfclient.structured.grammar.notation import (
    PYTHON_WORDS,
    SYMBOL,
    NumberText,
    ValueNotation,
)
from hfclient.structured.grammar.outline import ArrayShape, ObjectShape, SchemaOutline, Shape
from hfclient.structured.streaming.cursor import admitting

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def is_only_strings(shape: Shape) -> bool:
    if isinstance(shape, ir.EnumVariant):
        return all(isinstance(value, str) for value in shape.values)
    return isinstance(shape, ir.StringVariant) or (isinstance(shape, ir.NumberVariant) and bool(shape.quoted))


def has_strings(shape: Shape) -> bool:
    if isinstance(shape, ir.EnumVariant):
        return any(isinstance(value, str) for value in shape.values)
    return is_only_strings(shape)


def as_json(text: str, nested: ValueNotation) -> str | None:
    """The number, array or object that `text` spells, if it does."""
    if _NUMBER.fullmatch(text):
        return text
    if not text.startswith(("[", "{")) or SYMBOL.search(text):
        return None
    for read in (json.loads, ast.literal_eval) if nested.words == PYTHON_WORDS else (json.loads,):
        try:
            value = read(text)
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            if json.loads(written.encode()) == value:  # Python has tuples too, and keys that are numbers
                return written
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def fits(value: object, shapes: Iterable[Shape], outline: SchemaOutline, depth: int = 50) -> bool:
    """Whether it is a value of one of the shapes. What lies below `depth` is left to validation."""
    if not isinstance(value, list | dict):
        return bool(admitting(tuple(shapes), value if isinstance(value, NumberText) else json.dumps(value)))
    for shape in shapes:
        if isinstance(shape, ArrayShape) and isinstance(value, list):
            parts = [(item, shape.rule(index)) for index, item in enumerate(value)]
        elif isinstance(shape, ObjectShape) and isinstance(value, dict) and shape.required <= value.keys():
            parts = [(item, shape.rule(key)) for key, item in value.items()]
        else:
            continue
        if shape.min_size <= len(value) <= shape.max_size and all(
            rule is not None and (not depth or fits(item, outline[rule], outline, depth - 1))
            for item, rule in parts
        ):
            return True
    return False
