"""Tools: their definitions for the model, and the checking of its calls."""

import inspect
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import pydantic

from hfclient.errors import UsageError, Violation
from hfclient.structured.formats import ConstraintViolation, reject, resolve_format
from hfclient.structured.schema.traversal import Schema, inline_root
from hfclient.types.constraints import JsonSchema
from hfclient.types.wire import ToolCall

_MODES = ("auto", "none", "required")
_NO_PARAMETERS: Schema = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Tool:
    definition: dict[str, Any]
    """In OpenAI's form."""
    parse: Callable[[str], Any]

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])


class ToolSet:
    def __init__(self, tools: object, choice: object) -> None:
        if not isinstance(tools, Sequence | None) or isinstance(tools, str):
            raise UsageError("tools must be a list of functions, Pydantic models or OpenAI's tool dicts.")
        listed = [_tool(item) for item in tools or ()]
        self._tools = {tool.name: tool for tool in listed}
        if len(self._tools) < len(listed):
            raise UsageError(f"Two tools have the same name: {', '.join(tool.name for tool in listed)}.")
        self._mode = choice if isinstance(choice, str) and choice in _MODES else None
        self._named = None if choice is None or self._mode else _chosen_name(choice)
        if (self._named is not None and self._named not in self._tools) or (
            self._mode == "required" and not listed
        ):
            known = ", ".join([*_MODES, *self._tools]) if listed else "auto, none (there are no tools)"
            raise UsageError(f"tool_choice must be one of: {known}; not {self._named or self._mode!r}.")

    def params(self) -> dict[str, Any]:
        """`tools` and `tool_choice` in OpenAI's form."""
        if not self._tools:
            return {}
        choice = self._mode or (self._named and {"type": "function", "function": {"name": self._named}})
        definitions = [tool.definition for tool in self._tools.values()]
        return {"tools": definitions, **({"tool_choice": choice} if choice else {})}

    def check(self, calls: list[ToolCall]) -> None:
        """Set each call's `.parsed`, or raise `ConstraintViolation`."""
        if not calls and (self._named or self._mode == "required"):
            raise reject(
                "tool_missing", f"it calls no tool, though tool_choice is {self._named or self._mode!r}"
            )
        for call in calls:
            name = call.function.name
            # Tools that were passed in extra_body are not ours to know.
            tool = self._tools.get(name) if self._tools else _from_dict({"name": "any"})
            if tool is None or not name or self._mode == "none" or self._named not in (None, name):
                raise reject("tool_unknown", f"it calls {name!r}, which is not a tool that it may call")
            try:
                call._parsed = tool.parse(call.function.arguments)
            except ConstraintViolation as rejected:
                raise ConstraintViolation(
                    [
                        Violation(loc=(name, *v["loc"]), msg=v["msg"], type=v["type"])
                        for v in rejected.violations
                    ]
                ) from None


def _chosen_name(choice: Any) -> str:
    if isinstance(choice, Mapping) and isinstance(inner := choice.get("function", choice), Mapping):
        return str(inner.get("name"))
    return choice if isinstance(choice, str) else _tool(choice).name


def _tool(item: Any) -> Tool:
    if isinstance(item, Mapping):
        function = item.get("function", item)
        if isinstance(function, Mapping) and item.get("type", "function") == "function":
            return _from_dict(
                {key: value for key, value in function.items() if key != "type" and value is not None}
            )
    elif isinstance(item, type):
        schema, parse = _schema_of(item)
        return _define(
            re.sub(r"\W+", "_", item.__name__).strip("_"), schema.get("description"), schema, parse
        )
    elif callable(item):
        return _from_function(item)
    raise UsageError(f"A tool is a function, a Pydantic model or OpenAI's function dict, not {item!r:.100}.")


def _schema_of(source: object) -> tuple[Schema, Callable[[str], Any]]:
    form = resolve_format(source)
    if form is None or not isinstance(form.constraint, JsonSchema):
        raise UsageError(f"A tool's parameters must be a JSON schema, not {source!r:.100}.")
    schema = inline_root(form.constraint.schema)
    if schema.get("type", "object") != "object":
        raise UsageError(
            f"A tool's parameters must be an object with named fields, and {source!r:.100} is not."
        )
    return schema, form.parse


def _from_dict(function: dict[str, Any]) -> Tool:
    _check_name(function.get("name"))
    function.setdefault("parameters", _NO_PARAMETERS)
    return Tool({"type": "function", "function": function}, _schema_of(function["parameters"])[1])


def _from_function(function: Callable[..., Any]) -> Tool:
    name = _check_name(getattr(function, "__name__", None))
    try:
        # Of the parameters alone: the return type may be one that only a type checker can see.
        annotations = {key: hint for key, hint in function.__annotations__.items() if key != "return"}
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        hints = typing.get_type_hints(
            SimpleNamespace(__annotations__=annotations), scope, include_extras=True
        )
        fields: dict[str, Any] = {}
        for number, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise TypeError(f"{parameter.name} cannot be passed by name")
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                # Under an alias, because a parameter may have a name that a model's field may not.
                kind = typing.Annotated[hints.get(parameter.name, Any), pydantic.Field(alias=parameter.name)]  # type: ignore[valid-type]
                fields[f"field_{number}"] = (
                    kind,
                    ... if parameter.default is parameter.empty else parameter.default,
                )
        model = pydantic.create_model(name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
    except (AttributeError, NameError, TypeError, ValueError, pydantic.PydanticUserError) as error:
        reason = str(error).partition("\n")[0]
        raise UsageError(
            f"{name}() cannot be a tool: {reason}. Give it parameters with JSON-like types."
        ) from None
    schema, parse = _schema_of(model)
    names = {field: info.alias for field, info in model.model_fields.items()}
    return _define(name, inspect.getdoc(function), schema, lambda text: {names[f]: v for f, v in parse(text)})


def _define(name: str, description: str | None, schema: Schema, parse: Callable[[str], Any]) -> Tool:
    parameters = {key: value for key, value in schema.items() if key not in ("title", "description")}
    described = {"description": description} if description else {}
    return Tool(
        {"type": "function", "function": {"name": _check_name(name), **described, "parameters": parameters}},
        parse,
    )


def _check_name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", name)):
        raise UsageError(f"A tool needs a name of 1 to 64 letters, digits, '_', '.' or '-', not {name!r}.")
    return name
