"""Write an example's answer as the engine would: its separators and key order, and quotes as passages."""

import contextlib
import dataclasses
import enum
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import pydantic
import pydantic_core

from hfclient.errors import Violation
from hfclient.structured.conversion import Kind
from hfclient.structured.formats import ConstraintViolation, Format, reject
from hfclient.structured.grammar.ir import NumberVariant, StringVariant
from hfclient.structured.grammar.outline import (
    ArrayShape,
    ObjectShape,
    SchemaOutline,
    Shape,
    is_optional_quote,
    outline_of,
    read_scalar,
)
from hfclient.structured.quotes import values
from hfclient.structured.quotes.source import Source
from hfclient.structured.streaming.json_text import Path, extract_json
from hfclient.types.constraints import JsonSchema

# The faults of a way to write a value, as weights. Of a union's shapes, the one with the least is meant.
_UNLISTED, _UNQUOTED, _INVALID, _OTHER_TYPE = 1, 2**10, 2**20, 2**30


class _Number(Decimal):
    """A number of a JSON text, with all of its digits."""


@dataclasses.dataclass
class _Written:
    """A value as JSON under one shape."""

    text: str
    faults: int = 0
    violations: list[Violation] = dataclasses.field(default_factory=list)
    unlisted: list[Path] = dataclasses.field(default_factory=list)


class AnswerWriter:
    """Writes and validates the answers of examples under one format."""

    def __init__(self, form: Format | None) -> None:
        self._form = form
        self._outline = None
        if form is not None and isinstance(form.constraint, JsonSchema):
            self._outline = outline_of(json.dumps(form.constraint.schema))

    def write(self, answer: Any, source: Source) -> str:
        """Raises `ConstraintViolation`."""
        if self._outline is not None:
            return self._write_json(answer, source)
        text = answer.value if isinstance(answer, enum.Enum) else answer
        if not isinstance(text, str):
            text = _dumps(answer)
        if self._form is not None:
            self._form.parse(text)
        return text

    def _write_json(self, answer: Any, source: Source) -> str:
        """Text is read as JSON if it is that, and else as a string."""
        if type(answer) is str:
            try:
                data = json.loads(extract_json(answer), parse_float=_Number)
            except (ValueError, RecursionError):
                return self._write_value(answer, source)
            if not isinstance(data, dict | list):  # "12" may be meant as a string
                with contextlib.suppress(ConstraintViolation):
                    return self._write_value(data, source)
                data = answer
            answer = data
        return self._write_value(answer, source)

    def _write_value(self, answer: Any, source: Source) -> str:
        assert self._form is not None
        assert self._outline is not None
        written = _AnswerLayout(self._outline, source).write(answer)
        # The engine never writes such a key, and to drop it would hide a misspelt one.
        unlisted = [
            Violation(loc=path, msg="the schema has no such key", type="extra") for path in written.unlisted
        ]
        if written.violations or unlisted:
            raise ConstraintViolation(written.violations + unlisted)
        self._form.read(written.text, lambda: source)
        return written.text


class _AnswerLayout:
    """Writes one answer."""

    def __init__(self, outline: SchemaOutline, source: Source) -> None:
        self._outline = outline
        self._source = source
        self._memo: dict[tuple[int, Path], _Written] = {}

    def write(self, answer: Any) -> _Written:
        try:
            return self._rule(0, answer, ())
        except RecursionError:
            raise reject("too_deep", "it is nested too deeply") from None

    def _rule(self, rule: int | None, value: Any, path: Path) -> _Written:
        if rule is None:
            return _Written(_dumps(value), _INVALID)
        if (rule, path) not in self._memo:
            value = _plain(value)
            ways = [way for shape in self._outline[rule] if (way := self._shape(shape, value, path))]
            best = min(ways, key=lambda way: way.faults) if ways else _Written(_dumps(value), _OTHER_TYPE)
            self._memo[rule, path] = best
        return self._memo[rule, path]

    def _shape(self, shape: Shape, value: Any, path: Path) -> _Written | None:
        if isinstance(shape, ArrayShape) and isinstance(value, list):
            items = [self._rule(shape.rule(index), item, (*path, index)) for index, item in enumerate(value)]
            return _joined(f"[{', '.join(item.text for item in items)}]", items)
        if isinstance(shape, ObjectShape) and isinstance(value, dict):
            return self._object(shape, value, path)
        if isinstance(shape, ArrayShape | ObjectShape) or isinstance(value, list | dict):
            return None
        if isinstance(shape, StringVariant | NumberVariant) and shape.quoted:
            return None if value is None else self._quote(shape, value, path)
        spellings = [_dumps(value)]
        if isinstance(value, Decimal):
            spellings += [f"{value:f}", f'"{value:f}"']
        elif isinstance(value, str) and isinstance(shape, NumberVariant):  # a Decimal, dumped as JSON
            spellings.append(value)
        for faults, text in enumerate(spellings):
            if (scalar := read_scalar(text)) is not None and shape.admits(scalar):
                return _Written(text, faults)
        return None

    def _object(self, shape: ObjectShape, value: dict[str, Any], path: Path) -> _Written:
        # A model that is shown the null writes every key too, and then each can be weighed against null.
        nulls = [key for key in shape.null_by_default if is_optional_quote(self._outline[shape.members[key]])]
        value = dict.fromkeys(set(nulls) - shape.required) | value
        keys = dict.fromkeys([*(key for key in shape.members if key in value), *value])
        members = {
            key: self._rule(rule, value[key], (*path, key))
            for key in keys
            if (rule := shape.rule(key)) is not None
        }
        inside = ", ".join(f"{_dumps(key)}: {member.text}" for key, member in members.items())
        written = _joined(f"{{{inside}}}", list(members.values()))
        unlisted = [(*path, key) for key in keys if key not in members]
        written.unlisted += unlisted
        written.faults += _UNLISTED * len(unlisted) + _INVALID * len(shape.required - value.keys())
        return written

    def _quote(self, leaf: StringVariant | NumberVariant, value: Any, path: Path) -> _Written:
        source, kind, span = self._source, values.kind_of(leaf), None
        if isinstance(value, str):
            span = source.find_mention(kind, value) if kind else source.find_loosely(value)
        if span is None and kind is not None:
            span = _mention_of(leaf, kind, value, source)
        if span is None:
            problem = "converts to" if kind else "reads"
            message = f"its input has no passage that {problem} {_dumps(value)[:80]}"
            return _Written("null", _UNQUOTED, [Violation(loc=path, msg=message, type="not_quoted")])
        return _Written(_dumps(source.text[slice(*span)]))


def _mention_of(leaf: values.Leaf, kind: Kind, value: Any, source: Source) -> tuple[int, int] | None:
    """The shortest passage that converts to `value`. One with other readings is refused later, by name."""
    try:
        wanted = Decimal(str(value)) if kind == "number" else values.TIME_READERS[kind](str(value))
    except (ValueError, ArithmeticError):
        return None
    found = [(values.of_type(leaf, one.readings), one) for one in source.mentions(kind)]
    fitting = [
        (len(readings), one.end - one.start, one.start) for readings, one in found if wanted in readings
    ]
    if not fitting:
        return None
    _, length, start = min(fitting)
    return start, start + length


def _joined(text: str, parts: list[_Written]) -> _Written:
    return _Written(
        text,
        sum(min(part.faults, _INVALID) for part in parts),
        [violation for part in parts for violation in part.violations],
        [path for part in parts for path in part.unlisted],
    )


def _plain(value: Any) -> Any:
    """One level of a value, as a dict, a list or a scalar. Dates and decimals keep their types.

    An object is read by its attributes: a model writes what validation reads, which a dump need not be.
    """
    while isinstance(value, pydantic.RootModel):
        value = value.root
    if isinstance(value, enum.Enum):
        value = value.value
    if fields := getattr(type(value), "__pydantic_fields__", None):
        extras = getattr(value, "__pydantic_extra__", None) or {}
        return {_input_name(name, field): getattr(value, name) for name, field in fields.items()} | extras
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if isinstance(value, Mapping):
        return {key if type(key) is str else _key(key): item for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return list(value) if isinstance(value, list | tuple) else value


def _key(key: Any) -> str:
    return str(next(iter(pydantic_core.to_jsonable_python({key: None}))))


def _input_name(name: str, field: Any) -> str:
    alias = field.validation_alias or field.alias
    return next((one for one in getattr(alias, "choices", [alias]) if isinstance(one, str)), name)


def _dumps(value: Any) -> str:
    if isinstance(value, _Number):
        return str(value)
    try:
        return json.dumps(pydantic_core.to_jsonable_python(value), ensure_ascii=False)
    except ValueError as error:
        raise reject("not_json", f"{str(error)[:200]}, so pass the answer as a dict") from None
