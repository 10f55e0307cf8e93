"""The shape of an answer, from `--schema`, `--regex` or `--choice`."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from hfclient import Choice, Grammar, Guide, Regex, UsageError
from hfclient.cli.errors import CommandError, format_error, with_hint
from hfclient.cli.text import decode, load_json
from hfclient.structured.formats import resolve_format
from hfclient.structured.quotes.schema import has_quotes
from hfclient.structured.schema.traversal import resolve
from hfclient.types.constraints import JsonSchema

_MAX_SCHEMA_SIZE = 16 << 20
_JSON_TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_IMPORT_PATH = re.compile(r"(?P<module>.+\.py|\w[\w.]*):(?P<name>\w[\w.]*)")


class AnswerFormat:
    """A `response_format`, the file that it came from, and how to write its answers as JSON."""

    def __init__(self, response_format: Any, path: str | None = None) -> None:
        form = resolve_format(response_format)
        self.response_format = response_format
        self.path = path
        self.schema = form.constraint.schema if form and isinstance(form.constraint, JsonSchema) else None
        self.options = form.constraint.options if form and isinstance(form.constraint, Choice) else ()
        self.has_quotes = has_quotes(self.schema or {})
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(response_format, pydantic.TypeAdapter):
            self._adapter = response_format
        elif not isinstance(response_format, dict | re.Pattern | Regex | Choice | Grammar | Guide | None):
            self._adapter = pydantic.TypeAdapter(response_format)

    def to_json(self, parsed: Any) -> Any:
        return self._adapter.dump_python(parsed, mode="json", by_alias=True) if self._adapter else parsed

    def to_typed(self, parsed: Any) -> Any:
        """As `to_json`, but a `Decimal` is not yet a string."""
        return self._adapter.dump_python(parsed, by_alias=True) if self._adapter else parsed

    def property_names(self) -> list[str]:
        """The keys that an answer may have, if it is an object."""
        return list(self._properties)

    def types_of(self, name: str) -> set[str]:
        """The JSON types that the schema names for that property."""
        types: set[str] = set()
        for node in self._alternatives(*self._properties.get(name, ())):
            kind = node.get("type", ())
            types.update([kind] if isinstance(kind, str) else kind)
            listed = [node["const"]] if "const" in node else node.get("enum", ())
            types.update(_JSON_TYPES.get(type(value), "number") for value in listed)
        return types

    @functools.cached_property
    def _dumped_schema(self) -> Any:
        if self._adapter and self.schema is not None:
            return self._adapter.json_schema(mode="serialization")
        return self.schema

    @functools.cached_property
    def _properties(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for node in self._alternatives(self._dumped_schema):
            for name, schema in node.get("properties", {}).items():
                found.setdefault(name, []).append(schema)
        return found

    def _alternatives(self, *schemas: Any) -> Iterator[dict[str, Any]]:
        """These schemas, and all that they apply to the same value."""
        nodes, seen = list(schemas), set()
        for node in nodes:
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                nodes += [part for keyword in ("allOf", "anyOf", "oneOf") for part in node.get(keyword, ())]
                if "$ref" in node:
                    nodes.append(resolve(self._dumped_schema, node["$ref"]))
                nodes += [node.get("then"), node.get("else")]


def load_format(schema: str | None, regex: str | None, choices: Sequence[str]) -> AnswerFormat:
    shapes = {"--schema": schema, "--regex": regex, "--choice": choices or None}
    if len(given := [flag for flag, value in shapes.items() if value is not None]) > 1:
        raise CommandError(f"An answer has one shape. Pass {given[0]} or {given[1]}, and not both.")
    if choices:
        return AnswerFormat(_read_choice(choices))
    if schema is None:
        return AnswerFormat(None if regex is None else Regex(regex))
    try:
        if schema.lstrip().startswith("{"):
            return AnswerFormat(load_json(schema, "--schema"))
        if (match := _IMPORT_PATH.fullmatch(schema)) and not os.path.exists(schema):
            return _import_format(match["module"], match["name"])
        return AnswerFormat(_read_schema(schema), schema)
    except UsageError as error:
        raise CommandError(f"--schema {schema[:100]}: {with_hint(error)}") from None


def _read_choice(options: Sequence[str]) -> Choice:
    if len(options) == 1:  # one option leaves nothing to choose, so it can only be a list
        options = [option.strip() for option in options[0].split(",")]
    if not all(options):
        raise CommandError("--choice has an empty option. Remove it.")
    if len(set(options)) == 1:
        raise CommandError("--choice has only one option. Give each, as in --choice yes --choice no.")
    return Choice(options)


def _read_schema(name: str) -> Any:
    if name.endswith(".py"):
        raise CommandError(f"Name the class too, as in --schema {name}:Person.")
    try:
        with open(name, "rb") as file:
            data = file.read(_MAX_SCHEMA_SIZE + 1)
    except OSError as error:
        hint = "It takes a JSON Schema file, or module:Class."
        raise CommandError(f"--schema {name}: {error.strerror}. {hint}") from None
    if len(data) > _MAX_SCHEMA_SIZE:
        raise CommandError(f"{name} is over {_MAX_SCHEMA_SIZE >> 20} MiB, which is too large for a schema.")
    value = load_json(decode(data, name), name)
    if not isinstance(value, dict):
        raise CommandError(f'{name} is not a JSON Schema, which is an object such as {{"type": "object"}}.')
    return value


def _import_format(module_name: str, name: str) -> AnswerFormat:
    path = Path(module_name) if module_name.endswith(".py") else None
    # The search path that `python FILE` or `python -m` would have.
    sys.path.insert(0, str(path.absolute().parent) if path else os.getcwd())
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output is for the answer alone
            if path and (spec := importlib.util.spec_from_file_location("_hfclient_schema", path)):
                assert spec.loader is not None
                module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            else:
                module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise CommandError(f"--schema: {module_name} cannot be imported. {format_error(error)}") from None
    value: Any = module
    for part in name.split("."):
        value = getattr(value, part, None)
    if value is None:
        raise CommandError(f"--schema: {module_name} has no class {name}.")
    return AnswerFormat(value, getattr(module, "__file__", None))
