"""Check schema dicts, and answers against them. Imported late, because jsonschema is slow to load."""

import json
import math
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import referencing
import referencing.exceptions

from hfclient.errors import UsageError, Violation
from hfclient.structured.regex.ecma import for_python, is_readable
from hfclient.structured.regex.matching import TooSlow, matches
from hfclient.structured.schema.document import Document
from hfclient.structured.schema.string_formats import ACCEPTED
from hfclient.structured.schema.traversal import Schema, shallow

_ANNOTATIONS = {
    *("title", "description", "default", "examples"),
    *("$schema", "$id", "$comment", "$defs", "definitions"),
}
_TARGETS = "$targets"


def _format_checker() -> jsonschema.FormatChecker:
    """jsonschema's own checks depend on which further packages are installed."""
    checker = jsonschema.FormatChecker(formats=["idn-email"])
    checker.checks("regex")(lambda value: not isinstance(value, str) or is_readable(value))
    for name, pattern in ACCEPTED.items():

        def check(value: object, pattern: str = pattern) -> bool:
            return not isinstance(value, str) or re.fullmatch(pattern, value) is not None

        checker.checks(name)(check)
    return checker


def _multiple_of(
    validator: Any, step: float, value: Any, schema: Any
) -> Iterator[jsonschema.ValidationError]:
    """In decimal, as the numbers were written: as floats, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[jsonschema.ValidationError]:
    if isinstance(value, str) and not matches(pattern, value, whole=False):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


class Validator:
    def __init__(self, source: str) -> None:
        schema = json.loads(source)
        document = Document(schema)
        _check(schema, document)
        _settle_references(schema, document)
        ours = {
            "multipleOf": _multiple_of,
            "pattern": _pattern,
            "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
        }
        exact = jsonschema.validators.extend(document.draft, ours)  # type: ignore[no-untyped-call]
        # An empty registry, because the default one fetches references over the network.
        self._validator = exact(schema, registry=referencing.Registry(), format_checker=_format_checker())

    def read(self, text: str) -> tuple[Any, list[Violation]]:
        try:
            value = json.loads(text, parse_constant=_finite, parse_float=_finite)
            errors = list(self._validator.iter_errors(value))
        except (ValueError, RecursionError) as error:
            return None, [Violation(loc=(), msg=f"Invalid JSON: {error}", type="json_invalid")]
        except TooSlow as error:
            return None, [Violation(loc=(), msg=str(error), type="pattern")]
        except referencing.exceptions.Unresolvable as error:
            raise UsageError(f"The schema refers to {error.ref!r}, which it does not define.") from None
        return value, [
            Violation(loc=tuple(e.absolute_path), msg=e.message, type=str(e.validator)) for e in errors
        ]


def _check(schema: Schema, document: Document) -> None:
    draft = document.draft
    if schema and not schema.keys() & {*draft.VALIDATORS, *_ANNOTATIONS, "required", "dependencies"}:
        raise UsageError(
            f"The dict has no JSON Schema keyword, only {', '.join(list(schema)[:5])}, "
            "so it would constrain nothing. "
            'Write it as {"type": "object", "properties": ...}, or pass a Pydantic model.'
        )
    # Node by node, because checking a deep schema whole overflows the stack.
    checked = set()
    for place, node in document.nodes.values():
        _modernise(node, draft)
        bare = {key: value for key, value in shallow(node).items() if not _is_plainly_right(key, value)}
        if (spelling := repr(bare)) in checked:
            continue
        checked.add(spelling)
        try:
            draft.check_schema(bare)
        except jsonschema.SchemaError as error:
            place = "/".join([place, *map(str, error.absolute_path)])
            raise UsageError(f"The schema is not valid at {place}: {error.message[:300]}.") from None
        except OverflowError as error:  # from compiling a pattern
            raise UsageError(f"The schema is not valid at {place}: {error}.") from None
        for pattern in node.get("patternProperties", ()):
            if not is_readable(pattern):
                raise UsageError(f"The schema is not valid at {place}: {pattern[:200]!r} is not a pattern.")


def _is_plainly_right(keyword: str, value: Any) -> bool:
    """Leaving these out makes most nodes alike, and jsonschema takes a third of a millisecond for each."""
    match keyword, value:
        case ("title" | "description" | "const" | "default", _) | ("$ref" | "$comment", str()):
            return True
        case "properties" | "$defs" | "definitions", dict():
            return all(inner == {} for inner in value.values())
        case "required" | "enum", [_, *_]:
            return all(isinstance(name, str) for name in value) and len(set(value)) == len(value)
    return False


def _modernise(node: Schema, draft: Any) -> None:
    """Many schemas name no draft, or the wrong one, and use an older spelling."""
    for keyword in ("$schema", "$id", "id"):  # the document has read these
        node.pop(keyword, None)
    if isinstance(node.get("pattern"), str):
        node["pattern"] = for_python(node["pattern"])
    if isinstance(node.get("patternProperties"), dict):
        node["patternProperties"] = {for_python(key): one for key, one in node["patternProperties"].items()}
    if "prefixItems" in draft.VALIDATORS and isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    for plain, strict in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_flag = strict in draft.VALIDATORS and isinstance(node.get(strict), bool)
        if is_flag and node.pop(strict) and plain in node:
            node[strict] = node.pop(plain)


def _settle_references(schema: Schema, document: Document) -> None:
    """Point each `$ref` straight at what the document found, so that jsonschema cannot read it otherwise."""
    schema[_TARGETS] = targets = {}
    for number, target in document.targets.items():
        if target is not schema:
            targets[str(id(target))] = target
        document.nodes[number][1]["$ref"] = "#" if target is schema else f"#/{_TARGETS}/{id(target)}"


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value
