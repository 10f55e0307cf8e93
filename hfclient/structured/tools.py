"""Tools: their definitions for the model, and the checking of its calls."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_type_hints

import pydantic

from hfclient.errors import UsageError
from hfclient.structured.formats import ConstraintViolation, reject, resolve_format
from hfclient.structured.schema.traversal import Schema, inline_root
from hfclient.types.constraints import JsonSchema
from hfclient.types.wire import ToolCall

_Parser = Callable[[str], Any]
_MODES = ("auto", "none", "required")
_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


class _ResolvedTool(NamedTuple):
    """A tool's name, OpenAI's `function` object for it, and the parser of its arguments."""

    name: str
    function: dict[str, Any]
    parse: _Parser


class ToolSet:
    """The `tools` and `tool_choice` of one request."""

    def __init__(self, tools: object, choice: object) -> None:
        if not isinstance(tools, Sequence | None) or isinstance(tools, str):
            raise UsageError("tools must be a list of functions, Pydantic models or OpenAI's tool dicts.")
        resolved = [_resolve_tool(item) for item in tools or ()]
        self._tools = {tool.name: tool for tool in resolved}
        if len(self._tools) < len(resolved):
            raise UsageError(f"Two tools have the same name: {', '.join(tool.name for tool in resolved)}.")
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

    def check(self, calls: list[ToolCall]) -> None:
        """Set each call's `.parsed`, or raise `ConstraintViolation`."""
        if not calls and (self._named or self._mode == "required"):
            choice = self._named or self._mode
            raise reject("tool_missing", f"it calls no tool, though tool_choice is {choice!r}")
        for call in calls:
            name = call.function.name
            # Tools that were passed in extra_body are unknown here, so any object will do.
            tool = self._tools.get(name) if self._tools else _from_dict({"name": "any"})
            if tool is None or not name or self._mode == "none" or self._named not in (None, name):
                raise reject("tool_unknown", f"it calls {name!r}, which is not a tool that it may call")
            try:
                call._parsed = tool.parse(call.function.arguments)
            except ConstraintViolation as rejected:
                for violation in rejected.violations:
                    violation["loc"] = (name, *violation["loc"])
                raise ConstraintViolation(rejected.violations) from None


def _chosen_name(choice: Any) -> str:
    if isinstance(choice, Mapping) and isinstance(inner := choice.get("function", choice), Mapping):
        return str(inner.get("name"))
    return choice if isinstance(choice, str) else _resolve_tool(choice).name


def _resolve_tool(item: Any) -> _ResolvedTool:
    if isinstance(item, Mapping):
        function = item.get("function", item)
        if isinstance(function, Mapping) and item.get("type", "function") == "function":
            return _from_dict(function)
    elif isinstance(item, type):
        schema, parse = _schema_of(item)
        name = _check_name(re.sub(r"\W+", "_", item.__name__).strip("_"))
        return _define(name, schema.get("description"), schema, parse)
    elif callable(item):
        return _from_function(item)
    raise UsageError(f"A tool is a function, a Pydantic model or OpenAI's function dict, not {item!r:.100}.")


def _schema_of(source: object) -> tuple[Schema, _Parser]:
    form = resolve_format(source)
    if form is None or not isinstance(form.constraint, JsonSchema):
        raise UsageError(f"A tool's parameters must be a JSON schema, not {source!r:.100}.")
    schema = inline_root(form.constraint.schema)
    if schema.get("type", "object") != "object":
        raise UsageError(
            f"A tool's parameters must be an object with named fields, and {source!r:.100} is not."
        )
    return schema, form.parse


def _from_dict(given: Mapping[str, Any]) -> _ResolvedTool:
    function = {key: value for key, value in given.items() if key != "type" and value is not None}
    name = _check_name(function.get("name"))
    return _ResolvedTool(name, function, _schema_of(function.setdefault("parameters", _NO_PARAMETERS))[1])


def _from_function(function: Callable[..., Any]) -> _ResolvedTool:
    name = _check_name(getattr(function, "__name__", None))
    try:
        # Skip the return annotation, which may name a type that is imported only for type checking.
        annotations = {key: hint for key, hint in function.__annotations__.items() if key != "return"}
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        hints = get_type_hints(SimpleNamespace(__annotations__=annotations), scope, include_extras=True)
        fields: dict[str, Any] = {}
        for number, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"{parameter.name} cannot be passed by name")
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                # Aliased, because some parameter names (`_x`, `model_config`) are not valid field names.
                kind = Annotated[hints.get(parameter.name, Any), pydantic.Field(alias=parameter.name)]  # type: ignore[valid-type]
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[f"field_{number}"] = kind, default
        model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
    except (AttributeError, NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        reason = str(error).partition("\n")[0]
        hint = "Give it parameters with JSON-like types."
        raise UsageError(f"{name}() cannot be a tool: {reason}.", hint=hint) from None
    schema, parse = _schema_of(model)
    names = {field: info.alias for field, info in model.model_fields.items()}
    return _define(name, inspect.getdoc(function), schema, lambda text: {names[f]: v for f, v in parse(text)})


def _define(name: str, description: str | None, schema: Schema, parse: _Parser) -> _ResolvedTool:
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    described = {"description": description} if description else {}
    return _ResolvedTool(name, {"name": name, **described, "parameters": parameters}, parse)


def _check_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name)):
        raise UsageError(f"A tool needs a name of 1 to 64 letters, digits, '_', '.' or '-', not {name!r}.")
    return name
