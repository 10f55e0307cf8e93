"""`--schema` and `--regex`: the shape that an answer is held to."""

import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

import pydantic

from hfclient import Choice, Grammar, Guide, Regex, UsageError
from hfclient.cli.decoding import decode
from hfclient.cli.failures import BadInput, explain
from hfclient.cli.jsontext import read_json
from hfclient.structured.formats import resolve_format
from hfclient.structured.schema.traversal import resolve
from hfclient.types.constraints import JsonSchema

_LARGEST_SCHEMA = 16 << 20
_REFERENCE = re.compile(r"(?P<module>.+\.py|\w[\w.]*):(?P<name>\w[\w.]*)")


class Shape:
    def __init__(self, response_format: Any, source: Path | None = None) -> None:
        """`source` is the file that it came from."""
        form = resolve_format(response_format)
        self.response_format = response_format
        self.source = source
        self._schema = form.constraint.schema if form and isinstance(form.constraint, JsonSchema) else None
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(response_format, pydantic.TypeAdapter):
            self._adapter = response_format
        elif not isinstance(response_format, dict | re.Pattern | Regex | Choice | Grammar | Guide | None):
            self._adapter = pydantic.TypeAdapter(response_format)

    @property
    def is_json(self) -> bool:
        return self._schema is not None

    def plain(self, parsed: Any) -> Any:
        """A validated answer as JSON data."""
        return self._adapter.dump_python(parsed, mode="json", by_alias=True) if self._adapter else parsed

    def fields(self) -> list[str]:
        """The keys that an answer may have, if it is an object."""
        root = self._adapter.json_schema(mode="serialization") if self._adapter else self._schema
        names: dict[str, None] = {}
        nodes, seen = [root], set()
        for node in nodes:
            if isinstance(node, dict) and id(node) not in seen:
                seen.add(id(node))
                names |= dict.fromkeys(node.get("properties", ()))
                nodes += [part for keyword in ("allOf", "anyOf", "oneOf") for part in node.get(keyword, ())]
                nodes += [resolve(root or {}, node.get("$ref", "")), node.get("then"), node.get("else")]
        return list(names)


def load_shape(schema: str | None, regex: str | None) -> Shape:
    if schema is not None and regex is not None:
        raise BadInput("An answer has one shape. Pass --schema or --regex, and not both.")
    if schema is None:
        return Shape(None if regex is None else Regex(regex))
    source = None
    if schema.lstrip().startswith("{"):
        value = read_json(schema, "--schema")
    elif (reference := _REFERENCE.fullmatch(schema)) and not os.path.exists(schema):
        value, source = _imported(reference["module"], reference["name"])
    else:
        value, source = _read(schema), Path(schema)
    try:
        return Shape(value, source)
    except UsageError as error:
        raise BadInput(f"--schema {schema[:100]}: {error}") from None


def _read(name: str) -> Any:
    if name.endswith(".py"):
        raise BadInput(f"Name the class too, as in --schema {name}:Person.")
    try:
        with open(name, "rb") as file:
            data = file.read(_LARGEST_SCHEMA + 1)
    except OSError as error:
        raise BadInput(
            f"--schema {name}: {error.strerror}. It takes a JSON Schema file, or module:Class."
        ) from None
    if len(data) > _LARGEST_SCHEMA:
        raise BadInput(f"{name} is over {_LARGEST_SCHEMA >> 20} MiB, which is too large for a schema.")
    value = read_json(decode(data, name).rstrip("\x1a"), name)
    if not isinstance(value, dict):
        raise BadInput(f'{name} is not a JSON Schema, which is an object such as {{"type": "object", ...}}.')
    return value


def _imported(module_name: str, name: str) -> tuple[Any, Path | None]:
    path = Path(module_name) if module_name.endswith(".py") else None
    # As with `python -m` and `python FILE`, whichever way the command was started.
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
        raise BadInput(f"--schema: {module_name} cannot be imported. {explain(error)}") from None
    try:
        value = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        value = None
    if value is None:
        raise BadInput(f"--schema: {module_name} has no class {name}.")
    file = getattr(module, "__file__", None)
    return value, Path(file) if file else None
