"""Turn a `response_format` into a constraint for the backend and a validator for the answer."""

import functools
import importlib
import json
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import pydantic
import pydantic_core

from hfclient.errors import UsageError, Violation
from hfclient.isolation import expect_delay, uncounted
from hfclient.limits import Limit, check_size
from hfclient.structured.grammar.measures import FORCED_TEXT
from hfclient.structured.quotes.schema import check_quotes, for_converted, has_quotes
from hfclient.structured.regex.foreign import check_pattern
from hfclient.structured.regex.matching import matches
from hfclient.structured.schema.adapter import adapter_for, validator_for, violations
from hfclient.structured.schema.budget import OverBudget
from hfclient.structured.schema.from_type import schema_of
from hfclient.structured.schema.measures import check_limits
from hfclient.structured.schema.traversal import Schema, check_nesting
from hfclient.structured.streaming.json_text import ends_in_number, extract_json
from hfclient.types.constraints import Choice, Constraint, Grammar, Guide, JsonSchema, Regex
from hfclient.types.quoted import QUOTED

if TYPE_CHECKING:
    from hfclient.structured.quotes.answers import Converted
    from hfclient.structured.quotes.source import Source, Span

SCHEMA_CHARACTERS = Limit(10_000_000, "characters", "Shorten its descriptions and enums.")
_BRIEF_CHARACTERS = 100_000

_ACCEPTED = (
    "a Pydantic model or other type, a JSON Schema dict, Regex(...), Choice([...]), Grammar(...) or a guide"
)
_NOT_TYPES = (str, bytes, list, tuple, set, int, float, pydantic.BaseModel, FunctionType, MethodType)
_KEYWORDS = {"type", "properties", "items", "enum", "const", "pattern", "$ref", "anyOf", "oneOf", "allOf"}


class ConstraintViolation(Exception):
    """The text breaks the constraint."""

    def __init__(self, violations: list[Violation]) -> None:
        places = [(".".join(map(str, item["loc"])), item["msg"][:200]) for item in violations[:5]]
        more = f"; and {len(violations) - 5} more" if len(violations) > 5 else ""
        super().__init__("; ".join(f"{place}: {text}" if place else text for place, text in places) + more)
        self.violations = violations


@dataclass(frozen=True)
class Format:
    """A resolved `response_format`: what the backend generates under, and how the answer is parsed."""

    constraint: Constraint
    parse: Callable[[str], Any]
    """Returns the validated value, or raises `ConstraintViolation`."""
    is_whole: Callable[[str], bool] = lambda text: False
    """Whether a valid text has no valid continuation, so that the token limit did not truncate it."""
    validates: bool = True
    convert: "Callable[[str, Source], Converted] | None" = None
    """If the schema has quotes, this gives the text that `parse` takes."""

    def read(self, text: str, source: "Callable[[], Source] | None") -> "tuple[Any, dict[str, Span]]":
        """The validated value, and the span of each quote by its JSON Pointer."""
        if self.convert is None:
            return self.parse(text), {}
        assert source is not None, "quotes need a source"
        converted = self.convert(text, source())
        if converted.violations:
            raise ConstraintViolation(converted.violations)
        value = self.parse(converted.text)
        if converted.doubts:
            raise ConstraintViolation(converted.doubts)
        return value, converted.spans


def resolve_format(value: Any) -> Format | None:
    if value is None:
        return None
    if isinstance(value, re.Pattern):
        value = Regex(value)
    if isinstance(value, Regex):
        check_pattern(value.pattern)
        return Format(value, functools.partial(_parse_regex, value.pattern))
    if isinstance(value, Choice):
        FORCED_TEXT.check(max(map(len, value.options)), "An option of the Choice")
        return _from_choice(value)
    if isinstance(value, Grammar):
        if not value.is_lark:
            from hfclient.structured.grammar.gbnf import check_grammar  # only now, to keep imports quick

            check_grammar(value.source)
        return Format(value, str, validates=False)
    if isinstance(value, Mapping):
        return _from_dict(dict(value))
    if isinstance(value, Guide):
        if isinstance(value, type):
            raise UsageError(f"Pass an instance of the guide, {value.__name__}(), and not its class.")
        return Format(value, str, validates=False)
    if isinstance(value, _NOT_TYPES):
        raise UsageError(f"response_format takes {_ACCEPTED}, not an instance of {type(value).__name__}.")
    try:
        hash(value)
    except TypeError:
        return _from_type.__wrapped__(value, "")
    # Types that differ only in the order of their members compare equal, and their reprs do not.
    return _from_type(value, repr(value))


def reject(kind: str, message: str) -> ConstraintViolation:
    return ConstraintViolation([Violation(loc=(), msg=message, type=kind)])


def first_reason(error: BaseException) -> str:
    """One line of an error of Pydantic's. A `SchemaError` begins with the path to its cause."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1].strip() if isinstance(error, pydantic_core.SchemaError) else lines[0]


def _check_text(source: str) -> str:
    if re.search("[\ud800-\udfff]", source):
        raise UsageError(
            "The schema holds a lone surrogate, which is not text.", hint="Check how it was decoded."
        )
    return source


def _parse_regex(pattern: str, text: str) -> str:
    try:
        if not matches(pattern, text, whole=True):
            raise reject("pattern", f"it does not match {pattern[:2000]!r} in full")
    except TimeoutError as error:
        raise reject("pattern", str(error)) from None
    return text


def _from_choice(choice: Choice) -> Format:
    def parse(text: str) -> str:
        if text not in choice.options:
            raise reject("enum", f"it is not one of {list(choice.options)}")
        return text

    return Format(choice, parse, lambda text: sum(option.startswith(text) for option in choice.options) == 1)


def _from_json(schema: Schema, name: object, parse: Callable[[str], Any]) -> Format:
    # OpenAI refuses other characters in a name, such as the brackets of `Page[int]`.
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", str(name or "")).strip("_")[:64] or "answer"
    return Format(
        JsonSchema(schema, safe_name),
        lambda text: parse(extract_json(text)),
        is_whole=lambda text: not ends_in_number(extract_json(text)),
    )


def _with_quotes(form: Format, schema_json: str, *, is_typed: bool) -> Format:
    assert isinstance(form.constraint, JsonSchema)
    if QUOTED not in schema_json:
        return form
    check_quotes(form.constraint.schema)
    if not has_quotes(form.constraint.schema):
        return form
    with uncounted():  # only now, since they need jsonschema and regex
        from hfclient.structured.grammar.outline import outline_of
        from hfclient.structured.quotes import answers
    outline = outline_of(schema_json, close_objects=False)

    def convert(text: str, source: "Source") -> "Converted":
        return answers.convert(outline, extract_json(text), source, is_typed=is_typed)

    return replace(form, convert=convert)


@functools.lru_cache(maxsize=256)
def _from_type(kind: Any, _repr: str) -> Format:
    try:
        with uncounted():  # it runs the type's own hooks, and is cached
            adapter = adapter_for(kind)
            validate, schema = validator_for(adapter), schema_of(adapter)
    except UsageError:
        raise
    except Exception as error:  # Pydantic has no one class for these, and runs the type's own hooks
        hint = f"response_format takes {_ACCEPTED}."
        message = f"{kind!r:.200} has no JSON schema: {first_reason(error)}"
        raise UsageError(message, code="no_schema", hint=hint) from error
    check_limits(source := _check_text(json.dumps(schema, ensure_ascii=False)))

    def parse(text: str) -> Any:
        if "NaN" in text or "Infinity" in text:  # Pydantic reads these, and JSON has neither
            try:
                pydantic_core.from_json(text.encode(), allow_inf_nan=False)
            except ValueError as error:
                raise reject("json_invalid", f"Invalid JSON: {error}") from None
        try:
            return validate(text)
        except pydantic.ValidationError as error:
            raise ConstraintViolation(violations(error)) from None
        except OverBudget as error:
            raise reject("too_costly", str(error)) from None
        except (TypeError, pydantic_core.SchemaError) as error:
            # Pydantic's own, as for a string under `Annotated[int | str, Field(gt=0)]`, and not a user's bug.
            if isinstance(error, TypeError) and not str(error).startswith("Unable to apply constraint"):
                raise
            raise reject("constraint", first_reason(error)) from None

    return _with_quotes(_from_json(schema, schema.get("title"), parse), source, is_typed=True)


def _from_dict(value: dict[str, Any]) -> Format | None:
    """A schema, or one of OpenAI's and TGI's wrappers. Their `type`s are not JSON Schema's."""
    kind, name = value.get("type"), None
    schema: Any = value
    if kind == "text":
        return None
    if kind == "regex":
        return resolve_format(Regex(value.get("value")))  # type: ignore[arg-type]
    if kind in ("json", "json_object", "json_schema"):
        anything = {"type": "object"} if kind == "json_object" else None
        schema = next((value[key] for key in ("json_schema", "value", "schema") if key in value), anything)
    if isinstance(schema, Mapping) and _is_envelope(schema, wrapped=schema is not value):
        name, schema = schema.get("name"), schema.get("schema")
    try:
        if isinstance(schema, str):
            SCHEMA_CHARACTERS.check(len(schema), "The schema")
            schema = json.loads(schema)
        if not isinstance(schema, dict):
            message = f"The response_format of type {kind!r} holds no schema."
            raise UsageError(message, hint="Pass the schema itself.")
        check_nesting(schema)
        if check_size("The schema", schema, characters=SCHEMA_CHARACTERS) > _BRIEF_CHARACTERS:
            expect_delay()
        source = _check_text(json.dumps(schema, allow_nan=False, ensure_ascii=False))
        return _from_schema(source, str(name or schema.get("title", "")))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The schema is not JSON: {error}.") from None
    except RecursionError:
        message = "The schema is nested too deeply to check."
        raise UsageError(message, hint="Flatten it, or use $ref.") from None


def _is_envelope(value: Mapping[str, Any], *, wrapped: bool) -> bool:
    """Whether it is OpenAI's `{"name", "schema"}`, which as a schema would allow anything."""
    return ("schema" in value or (wrapped and "name" in value)) and not value.keys() & _KEYWORDS


@functools.lru_cache(maxsize=256)
def _from_schema(source: str, name: str) -> Format:
    if "hfclient.structured.schema.validator" not in sys.modules:  # jsonschema is slow to load
        with uncounted():
            importlib.import_module("hfclient.structured.schema.validator")
    from hfclient.structured.schema.validator import SchemaValidator

    validator = SchemaValidator(source)
    check_limits(source)
    schema = json.loads(source)
    if QUOTED in source:
        validator = SchemaValidator(json.dumps(for_converted(schema), ensure_ascii=False))

    def parse(text: str) -> Any:
        value, found = validator.validate(text)
        if found:
            raise ConstraintViolation(found)
        return value

    return _with_quotes(_from_json(schema, name, parse), source, is_typed=False)
