"""Tools: their definitions for the model, and the checking of its calls."""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_origin

import pydantic

from hfclient.errors import UsageError
from hfclient.structured.formats import ConstraintViolation, Format, first_reason, reject, resolve_format
from hfclient.structured.schema.traversal import Schema, inline_root
from hfclient.types.constraints import JsonSchema
from hfclient.types.wire import ToolCall

if TYPE_CHECKING:
    from hfclient.structured.quotes.source import Source, Span

_MODES = ("auto", "none", "required")
_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}
# Where OpenAI, MCP, Anthropic, TGI, Gemini, LangChain and OpenAI's Agents SDK keep a tool's schema.
_SCHEMA_KEYS = (
    *("parameters", "inputSchema", "input_schema", "arguments"),
    *("parametersJsonSchema", "parameters_json_schema", "args_schema", "params_json_schema"),
)
_FUNCTION_KEYS = ("name", "description", "strict")
# Keys that hold a structure, and are known to say nothing about the arguments.
_METADATA_KEYS = {
    *("outputSchema", "output_schema", "response", "responseJsonSchema", "response_json_schema", "returns"),
    *("annotations", "_meta", "meta", "metadata", "icons", "execution", "tags"),
    *("cache_control", "allowed_callers", "examples", "input_examples"),
}


class _ResolvedTool(NamedTuple):
    """A tool's name, OpenAI's `function` object for it, the format of its arguments, and what was passed."""

    name: str
    function: dict[str, Any]
    form: Format
    source: Any = None


class ToolSet:
    """The `tools` and `tool_choice` of one request."""

    def __init__(self, tools: object, choice: object) -> None:
        if not isinstance(tools, Sequence | None) or isinstance(tools, str):
            raise UsageError("tools must be a list of functions, Pydantic models or OpenAI's tool dicts.")
        resolved = [_resolve_tool(item)._replace(source=item) for item in tools or ()]
        self._tools = {tool.name: tool for tool in resolved}
        if len(self._tools) < len(resolved):
            raise UsageError(
                f"Two tools have the same name: {', '.join(tool.name for tool in resolved)}.",
                hint="Rename one. A partial or a callable object takes a name in its __name__.",
            )
        self._mode = choice if isinstance(choice, str) and choice in _MODES else None
        self._named = None if choice is None or self._mode else _chosen_name(choice)
        if self._named not in (None, *self._tools) or (self._mode == "required" and not resolved):
            known = ", ".join([*_MODES, *self._tools]) if resolved else "auto, none (there are no tools)"
            raise UsageError(f"tool_choice must be one of: {known}; not {self._named or self._mode!r}.")

    def params(self) -> dict[str, Any]:
        """`tools` and `tool_choice` in OpenAI's form."""
        if not self._tools:
            return {}
        choice = self._mode or (self._named and {"type": "function", "function": {"name": self._named}})
        definitions = [{"type": "function", "function": tool.function} for tool in self._tools.values()]
        return {"tools": definitions, **({"tool_choice": choice} if choice else {})}

    def released_functions(self) -> list[dict[str, Any]]:
        """The `function` objects as hfclient 0.1.0 made them, which checkpoints have digests of."""
        return [_released_function(tool) for tool in self._tools.values()]

    @property
    def has_quotes(self) -> bool:
        return any(tool.form.convert is not None for tool in self._tools.values())

    def check(self, calls: list[ToolCall], source: "Callable[[], Source] | None" = None) -> "dict[str, Span]":
        """Set each call's `.parsed`, and return the spans of quotes. Raises `ConstraintViolation`."""
        found: dict[str, Span] = {}
        if not calls and (self._named or self._mode == "required"):
            choice = self._named or self._mode
            raise reject("tool_missing", f"it calls no tool, though tool_choice is {choice!r}")
        for number, call in enumerate(calls):
            name = call.function.name
            # Tools that were passed in extra_body are unknown here, so any object will do.
            tool = self._tools.get(name) if self._tools else _from_dict({"name": "any"})
            if tool is None or not name or self._mode == "none" or self._named not in (None, name):
                raise reject("tool_unknown", f"it calls {name!r}, which is not a tool that it may call")
            try:
                call._parsed, spans = tool.form.read(call.function.arguments, source)
            except ConstraintViolation as rejected:
                for violation in rejected.violations:
                    violation["loc"] = (name, *violation["loc"])
                raise ConstraintViolation(rejected.violations) from None
            found |= {f"/{number}{pointer}": span for pointer, span in spans.items()}
        return found


def _chosen_name(choice: Any) -> str:
    if isinstance(choice, Mapping) and isinstance(inner := choice.get("function", choice), Mapping):
        return str(inner.get("name"))
    return choice if isinstance(choice, str) else _resolve_tool(choice).name


def _resolve_tool(item: Any) -> _ResolvedTool:
    if isinstance(item, Mapping):
        return _from_dict(item)
    if isinstance(item, type) or isinstance(get_origin(item), type):
        return _from_class(item)
    if callable(item):
        return _from_function(item)
    raise _not_a_tool(item)


def _not_a_tool(item: object) -> UsageError:
    message = f"A tool is a function, a Pydantic model or OpenAI's function dict, not {item!r:.100}."
    if isinstance(item, pydantic.BaseModel):
        hint = "Pass its class or, if it describes a tool, its .model_dump()."
        return UsageError(message, code="invalid_tool", hint=hint)
    return UsageError(message, code="invalid_tool")


def _schema_of(source: object) -> tuple[Schema, Format]:
    form = None if isinstance(source, str | list | tuple) else resolve_format(source)
    if form is None or not isinstance(form.constraint, JsonSchema):
        raise UsageError(f"A tool's parameters must be a JSON schema, not {source!r:.100}.")
    if inline_root(form.constraint.schema).get("type", "object") != "object":
        raise UsageError(
            f"A tool's parameters must be an object with named fields, and {source!r:.100} is not."
        )
    return form.constraint.schema, form


def _from_dict(given: Mapping[str, Any]) -> _ResolvedTool:
    inner = given.get("function", given)
    if not isinstance(inner, Mapping):
        raise _not_a_tool(given)
    # Fields are read from beside `function` too.
    beside = [] if inner is given else [(key, value) for key, value in given.items() if key != "function"]
    fields = [(key, value) for key, value in (*beside, *inner.items()) if key != "type" and value is not None]
    has_schema = any(key in _SCHEMA_KEYS for key, _ in fields)
    kind = given.get("type") or "function"
    if kind != "function" and not (kind == "custom" and has_schema):  # Anthropic's word for a function
        raise _not_a_tool(given)
    function = {key: value for key, value in fields if key in _FUNCTION_KEYS}
    name = _check_name(function.get("name"))
    if not isinstance(function.get("description", ""), str):
        raise UsageError(f"The description of the tool {name} must be a string.")
    schema, form = _schema_of(_find_schema(name, fields))
    # A provider's own keys in OpenAI's form are sent. Those of another form would mean nothing to it.
    if not any(key in _SCHEMA_KEYS[1:] for key, _ in fields):
        function = {
            key: value for key, value in inner.items() if key != "type" and value is not None
        } | function
    return _ResolvedTool(name, function | {"parameters": schema}, form)


def _find_schema(name: str, fields: list[tuple[str, Any]]) -> Any:
    """Raises where a schema might otherwise be dropped, and the tool offered with no parameters."""
    given = [(key, value) for key, value in fields if key in _SCHEMA_KEYS]
    filled = [(key, value) for key, value in given if not _lists_nothing(value)]
    if any(value != filled[0][1] for _, value in filled):
        raise UsageError(
            f"The tool {name} has different schemas, in {' and '.join(key for key, _ in filled)}.",
            code="invalid_tool",
            hint="Keep one, as function.parameters.",
        )
    if filled:
        return filled[0][1]
    for key, value in fields:
        if key not in (*_FUNCTION_KEYS, *_SCHEMA_KEYS, *_METADATA_KEYS) and _may_be_schema(value):
            raise UsageError(
                f"The tool {name} has no parameters, and has {key!r}, which hfclient does not read.",
                code="invalid_tool",
                hint="Put the JSON schema of its arguments in function.parameters, or remove that key.",
            )
    return given[-1][1] if given else _NO_PARAMETERS


def _lists_nothing(schema: object) -> bool:
    """Whether it is the placeholder that converters write when they find no schema."""
    return isinstance(schema, Mapping) and all(
        key == "type" or (key in ("properties", "required") and not value) for key, value in schema.items()
    )


def _may_be_schema(value: object) -> bool:
    if isinstance(value, str):
        return value.lstrip().startswith("{")
    return isinstance(value, type) or (isinstance(value, Mapping | Sequence) and len(value) > 0)


def _from_class(kind: Any) -> _ResolvedTool:
    from hfclient.structured.docstrings import parse_docstring  # only now, to keep `import hfclient` quick

    schema, form = _schema_of(kind)
    schema = copy.deepcopy(inline_root(schema))  # the original is cached
    for key, text in parse_docstring(schema.get("description")).parameters.items():
        if isinstance(field := schema.get("properties", {}).get(key), dict):
            field.setdefault("description", text)
    name = _check_name(re.sub(r"\W+", "_", kind.__name__).strip("_"))
    return _define(name, schema.get("description"), schema, form)


def _from_function(function: Callable[..., Any]) -> _ResolvedTool:
    from hfclient.structured import functions  # only now, to keep `import hfclient` quick

    name, docstring = _check_name(functions.name_of(function)), functions.docstring_of(function)
    try:
        schema, form = _schema_of(functions.arguments_type(function, name, docstring.parameters))
    except Exception as error:  # an annotation is any expression
        if isinstance(error, UsageError) and error.code != "no_schema":
            raise
        cause = error.__cause__ if isinstance(error, UsageError) else error
        raise UsageError(
            f"{name}() cannot be a tool: {first_reason(cause or error).rstrip('.')}.",
            code="invalid_tool",
            hint="Give its parameters names and JSON-like types, or fill them with functools.partial.",
        ) from None
    return _define(name, docstring.prose, inline_root(schema), form)


def _define(name: str, description: str | None, schema: Schema, form: Format) -> _ResolvedTool:
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    described = {"description": description} if description else {}
    return _ResolvedTool(name, {"name": name, **described, "parameters": parameters}, form)


def _released_function(tool: _ResolvedTool) -> dict[str, Any]:
    """A tool that 0.1.0 refused is in none of its checkpoints, and keeps today's form."""
    from hfclient.structured import functions

    if isinstance(tool.source, Mapping):
        inner = tool.source.get("function", tool.source)
        if inner.get("name") and isinstance(parameters := inner.get("parameters") or {}, dict):
            return {"name": tool.name, "description": inner.get("description"), "parameters": parameters}
    elif not isinstance(tool.source, type) and hasattr(tool.source, "__name__"):
        with contextlib.suppress(Exception):
            parameters = _schema_of(functions.released_arguments_type(tool.source))[0]
            description = inspect.getdoc(tool.source) or None
            return {"name": tool.name, "description": description, "parameters": parameters}
    return tool.function


def _check_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name)):
        raise UsageError(f"A tool needs a name of 1 to 64 letters, digits, '_', '.' or '-', not {name!r}.")
    return name
